"""A schedule, as a program defines it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from waypost.definition.plan import Plan
from waypost.errors import ValidationError
from waypost.history.run import Run
from waypost.history.values import check_name
from waypost.runtime.answers import optional_object
from waypost.runtime.driving.setup import Runnable
from waypost.runtime.operations import as_state, check_terms, new_run
from waypost.runtime.schedules.cron import Cron

Missed = Literal["latest", "all", "none"]
Overlap = Literal["skip", "wait", "allow"]


@dataclass(frozen=True, slots=True)
class Schedule:
    """Workers that have it start one run for each tick, with the tick's time in `state["tick"]`."""

    name: str
    workflow: Runnable
    cron: str
    _: KW_ONLY
    timezone: str = "UTC"
    missed: Missed = "latest"  # Which of the ticks that passed without a worker are run.
    overlap: Overlap = "skip"  # What a tick does while the last one's run is unfinished.
    prompt: str | None = None
    state: Mapping[str, object] | None = None
    metadata: Mapping[str, object] | None = None
    priority: int = 0
    tenant: str | None = None
    timeout_ms: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A schedule's name")
        if not hasattr(type(self.workflow), "setup"):
            raise ValidationError(f"Schedule {self.name!r} needs a built workflow: Schedule(name, workflow, cron).")
        Cron(self.cron, self.timezone)
        check_terms(self.priority, self.tenant, self.timeout_ms)
        for what, given, kinds in ("missed", self.missed, Missed), ("overlap", self.overlap, Overlap):
            if given not in get_args(kinds):
                raise ValidationError(f"{what} is one of {', '.join(get_args(kinds))}; got {given!r}.")

    def run_for(self, tick: str) -> Run:
        setup = self.workflow.setup
        state = as_state(setup.plan, self.state, f"The state of schedule {self.name!r}")
        return new_run(
            setup,
            session=None,
            prompt=self.prompt,
            parent_run_id=None,
            idempotency_key=None,
            metadata={**optional_object(self.metadata, "metadata"), "schedule": self.name, "tick": tick},
            state={**state, "tick": tick} if _takes_tick(setup.plan) else state,
            thread_id=None,
            priority=self.priority,
            tenant=self.tenant,
            timeout_ms=self.timeout_ms,
        )


def _takes_tick(plan: Plan) -> bool:
    """A workflow that declares its state or its parameters would refuse a key that is not among them."""
    declared = [
        *(plan.state_type.fields if plan.state_type else ()),
        *(plan.body.signature.parameters if plan.body else ()),
    ]
    return "tick" in declared or not (plan.state_type or plan.body)
