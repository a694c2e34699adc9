"""Routes: one decision that chooses among a step's next steps."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from waypost.calls.user_code import check_callable
from waypost.definition.steps import WorkflowContext, WorkflowEdge, as_names
from waypost.errors import ValidationError
from waypost.history.values import JsonValue, as_text, check_name

WorkflowRouteChooser: TypeAlias = Callable[["WorkflowContext[Any]"], Any]

_SHOWN_CHARS = 200


class Arm(WorkflowEdge):
    """The edge to one of a route's targets."""

    __slots__ = ()
    routed: ClassVar[bool] = True


@dataclass(frozen=True, slots=True)
class WorkflowRoute:
    """After `source`, go to the target or targets that `choose` names. Without it, the step's output names them."""

    source: str
    targets: Sequence[str]
    choose: WorkflowRouteChooser | None = None
    definition_revision: str | None = None
    arms: dict[str, Arm] = field(init=False, repr=False, compare=False)  # By target.

    def __post_init__(self) -> None:
        what = f"The route from {check_name(self.source, 'The source of a route')!r}"
        check_callable(self.choose, f"{what}: choose")
        if isinstance(self.targets, dict):
            raise ValidationError(f"{what} takes a list of steps, not a mapping. Have choose return a step's name.")
        targets = as_names(self.targets, f"the targets of the route from {self.source!r}")
        if not targets:
            raise ValidationError(f"{what} has no targets. List the steps that it may lead to.")
        arms = {target: Arm(self.source, target, definition_revision=self.definition_revision) for target in targets}
        object.__setattr__(self, "targets", tuple(arms))
        object.__setattr__(self, "arms", arms)

    def chosen(self, choice: JsonValue) -> list[Arm]:
        """The arms that a choice takes: a target's name, a list of them, or None."""
        names = choice if type(choice) is list else [] if choice is None else [choice]
        for name in names:
            if type(name) is not str or name not in self.arms:
                raise self._no_such_target(name)
        return [self.arms[name] for name in dict.fromkeys(names)]

    def _no_such_target(self, name: JsonValue) -> ValidationError:
        shown = (repr(name) if type(name) is str else as_text(name))[:_SHOWN_CHARS]
        if close := difflib.get_close_matches(name[:_SHOWN_CHARS], self.arms, n=1) if type(name) is str else None:
            advice = f"Did you mean {close[0]!r}?"
        elif self.choose:
            advice = "Have choose return one of them, a list of them, or None."
        else:
            advice = "Have the step return one of them, a list of them, or None; or give the route a choose=."
        return ValidationError(
            f"The route from {self.source!r} was told to go to {shown}, which is not among {list(self.arms)}. {advice}"
        )
