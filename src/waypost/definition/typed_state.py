"""Which types hold where in a workflow, and the checks of what is written to its state.

A nested workflow shares the state of the one around it, so several `state_type`s may apply to one step. The step sees
the innermost. Each key is stored as the outermost type that declares it says, since that one's steps read it too.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

from waypost.calls.bodies import Body
from waypost.calls.views import StateView
from waypost.definition.state_type import StateType
from waypost.definition.steps import WorkflowStep
from waypost.errors import ValidationError
from waypost.history.codecs import Codec, codec_for
from waypost.history.codecs.classes import no_such
from waypost.history.values import JsonObject, JsonValue, is_json, to_json

JSON = codec_for(Any)
_PLAIN_TURN: JsonValue = [{"role": "user", "content": ""}]  # Any history may be given one, to close a stopped turn.


class Workflow(Protocol):
    """As much of a `Plan` as is needed here."""

    state_type: StateType | None
    body: Body | None

    @property
    def reducers(self) -> Mapping[str, object]: ...

    @property
    def vertices(self) -> Mapping[str, Any]: ...


@dataclasses.dataclass(frozen=True, eq=False)
class ScopeTypes:
    """The types of one workflow's steps, where that workflow stands in its run."""

    plan: Workflow | None = None
    seen_as: StateType | None = None
    codecs: Mapping[str, Codec] = dataclasses.field(default_factory=dict)
    closed: bool = False  # Whether a key outside `codecs` is a mistake.
    with_own_checks: tuple[StateType, ...] = ()
    reduced: frozenset[str] = frozenset()
    item: Codec = JSON  # Of the input of a step that has none of its own.
    result: Codec = JSON  # Of the output that the workflow passes on.
    _steps: "dict[str, StepTypes]" = dataclasses.field(default_factory=dict, init=False)

    def entering(self, plan: Workflow) -> Self:
        """These types, and inside them those of `plan`."""
        inner = dataclasses.replace(self, plan=plan, reduced=self.reduced | set(plan.reducers))
        if (own := plan.state_type) is None:
            return inner
        return dataclasses.replace(
            inner,
            seen_as=own,
            codecs={**{key: field.codec for key, field in own.fields.items()}, **self.codecs},
            closed=True,
            with_own_checks=tuple(dict.fromkeys([*self.with_own_checks, *[own] * own.has_own_checks])),
        )

    def of_step(self, name: str) -> "StepTypes":
        if name not in self._steps:
            assert self.plan is not None
            self._steps[name] = StepTypes(self, self.plan.vertices[name])
        return self._steps[name]

    def view(self, stored: JsonObject) -> Any:
        return self.seen_as.view(stored) if self.seen_as else StateView(stored)

    def codec(self, key: str, what: str) -> Codec:
        if self.closed and self.seen_as and key not in self.codecs:
            raise ValidationError(f"{what}: {no_such('field', key, self.codecs, self.seen_as.name)}")
        return self.codecs.get(key, JSON)


class StepTypes:
    """Turns what one step gets and gives from and into JSON."""

    def __init__(self, scope: ScopeTypes, vertex: Any) -> None:
        step: WorkflowStep = vertex.step
        self.scope, self._step, self._plan = scope, step, vertex.plan
        item = scope.codecs.get(step.for_each, JSON).item if step.for_each else scope.item
        self.input = item if step.prompt is None and step.input_template is None else JSON
        key = step.output_key or ""
        self._output = scope.codecs.get(key, JSON).item if step.for_each else scope.codecs.get(key, JSON)
        # A function that was added without a WorkflowStep writes to its own name, whether or not that was wanted.
        self.has_no_field = scope.closed and key == step.name and key not in scope.codecs
        self._is_read_elsewhere = step.nested or any(edge.is_chosen for edge in vertex.outgoing)
        self._is_passed_on = not vertex.outgoing and not step.for_each and scope.result.is_typed
        self._inside: ScopeTypes | None = None

    @property
    def inside(self) -> ScopeTypes:
        """For the workflow that the step nests."""
        if self._inside is None:
            result = self._output if self._output.is_typed or not self._is_passed_on else self.scope.result
            around = dataclasses.replace(self.scope, item=self.input, result=result)
            if self._step.for_each:  # An item's state is a private copy, so it may hold keys of its own.
                governing = {} if self._plan.state_type else around.codecs
                around = dataclasses.replace(around, codecs=governing, closed=False, with_own_checks=())
            self._inside = around.entering(self._plan)
        return self._inside

    def output(self, value: object, what: str, *, replaces: bool = False) -> JsonValue:
        key = self._step.output_key or ""
        if self._is_passed_on and not self._output.is_typed:
            with contextlib.suppress(ValidationError):  # Another step may finish later, and give the output.
                return self.scope.result.dump(value, what)
        if not self._output.is_typed:
            return to_json(value, what)
        what = f"{what}, for the state's {key!r},"
        if self._step.for_each:
            return self._output.accept(value, what)
        return self._written(key, self._output, value, what, replaces)

    def takes_output(self, value: object) -> bool:
        """Whether the value is of the type that is declared for where it goes."""
        return any(codec.takes(value) for codec in self._output_codecs)

    def recode_output(self, stored: JsonValue, wanted: Codec) -> JsonValue:
        source = next((codec for codec in self._output_codecs if codec.is_typed and codec.fits(stored)), JSON)
        return wanted.recode(stored, source)

    @property
    def _output_codecs(self) -> tuple[Codec, ...]:
        if self._is_passed_on and not self._output.is_typed:
            return (self.scope.result,)
        is_reduced = self._step.output_key in self.scope.reduced and not self._step.for_each
        return (self._output, self._output.item) if is_reduced else (self._output,)

    def recode_arguments(self, stored: JsonObject, wanted: Mapping[str, Codec]) -> JsonObject:
        """From the state, for the parameters of a workflow function."""
        assert self.scope.plan is not None
        check_parameters(self.scope.plan, stored)
        sources = {**self.scope.codecs, "item": self.input} if self._step.for_each else self.scope.codecs
        return {key: wanted[key].recode(stored[key], sources.get(key, JSON)) for key in wanted if key in stored}

    def load_output(self, stored: JsonValue, what: str) -> Any:
        """What a reducer takes need not be of its key's type, and then stays JSON."""
        for codec in (self._output, self._output.item):
            with contextlib.suppress(ValidationError):
                return codec.load(stored, what)
        return JSON.load(stored, what)

    def write(self, key: str, value: object, what: str, *, replaces: bool = False) -> JsonValue:
        return self._written(key, self.scope.codec(key, what), value, f"{what}[{key!r}]", replaces)

    def _written(self, key: str, codec: Codec, value: object, what: str, replaces: bool) -> JsonValue:
        try:
            return codec.accept(value, what)
        except ValidationError:
            if replaces or key not in self.scope.reduced:
                raise
            # A reducer may take one item of its list, or something else altogether. Its result is checked.
            with contextlib.suppress(ValidationError):
                if codec.item.is_typed:
                    return codec.item.dump(value, what)
            if not is_json(value):
                raise
        return to_json(value, what)

    def writes_output(self, output: JsonValue, has_patch: bool) -> bool:
        """Whether the output goes to the step's `output_key`."""
        if self.has_no_field:
            return not (output is None or self._is_read_elsewhere or self._is_passed_on)
        return not (output is None and has_patch and not self._output.fits(None))


def check_parameters(plan: Workflow, stored: JsonObject) -> None:
    """A function's arguments are stored as its parameters say, and its own `state_type` must read them too."""
    if not (plan.body and plan.state_type):
        return
    for key, parameter in plan.body.signature.codecs.items():
        if key in stored and parameter.is_typed and (field := plan.state_type.fields.get(key)):
            own, other = parameter.form.name, field.codec.form.name
            if own != other and parameter.fits(stored[key]) and not field.codec.fits(stored[key]):
                raise ValidationError(
                    f"The parameter {key!r} of {plan.body.name} is declared as {own}, but {plan.state_type.name}.{key} "
                    f"as {other}, which cannot read this argument. They are one key of the state: give them one type."
                )


def _scopes(scope: ScopeTypes, *, items: bool) -> Iterator[ScopeTypes]:
    """Itself and those nested in it, outermost first. With `items`, also those that have a private state."""
    yield scope
    assert scope.plan is not None
    for name, vertex in scope.plan.vertices.items():
        if vertex.plan and (items or not vertex.step.for_each):
            yield from _scopes(scope.of_step(name).inside, items=items)


class RunTypes:
    """Checks what callers put into the state of a workflow that has a `state_type` at some depth."""

    def __init__(self, plan: Workflow) -> None:
        self.scope = ScopeTypes().entering(plan)
        self._plan = plan
        shared = list(_scopes(self.scope, items=False))
        self._types = list(dict.fromkeys(each.seen_as for each in shared if each.seen_as))
        self._written = {key for each in shared for vertex in _vertices(each) for key in vertex.step.keys}
        codecs: dict[str, Codec] = {}
        for each in (*shared, *_scopes(self.scope, items=True)):
            codecs = {**each.codecs, **codecs}
        self._known = dataclasses.replace(self.scope, codecs=codecs)

    def accept(self, given: object, what: str) -> JsonObject:
        """The stored form of a first state or of `state_updates`. Each value may be of its type, or that as JSON."""
        root = self._plan.state_type
        if root and not root.is_dict and isinstance(given, root.cls):
            given = {key: getattr(given, key) for key in root.fields}
        if not isinstance(given, Mapping):
            raise ValidationError(f"{what} must be a mapping with string keys, not {type(given).__name__}.")
        named = {self._name(key): value for key, value in given.items()}
        stored = {key: self._known.codec(key, what).accept(value, f"{what}[{key!r}]") for key, value in named.items()}
        return to_json(stored, what)  # type: ignore[no-any-return]

    def codec(self, key: str) -> Codec:
        return self._known.codecs.get(self._name(key), JSON)

    def _name(self, key: str) -> str:
        root = self._plan.state_type
        return root.aliases.get(key, key) if root and key not in root.fields else key

    def defaults(self, state: JsonObject) -> JsonObject:
        """For the fields that `state` lacks. They are stored, so that each is made once and reducers start from it."""
        found: JsonObject = {}
        for each in self._types:
            for key, field in each.fields.items():
                if field.default and key not in state and key not in found and self._governs(each, key):
                    found[key] = field.codec.dump(each.read(state | found, key), f"The default of {each.name}.{key}")
        return found

    def _governs(self, state_type: StateType, key: str) -> bool:
        return self._known.codecs[key] is state_type.fields[key].codec

    def check(self, state: JsonObject, advice: str) -> None:
        """That a whole state fits the workflow's own type."""
        if (root := self._plan.state_type) is None:
            return
        check_parameters(self._plan, state)
        for key, field in root.fields.items():
            if key in state:
                field.codec.check(state[key], f"The state's {key!r}")
            # A TypedDict has no defaults, so it is enough that a step will write the key.
            elif field.required and not (root.is_dict and key in self._written):
                raise ValidationError(f"The state lacks {key!r}, which {root.name} requires. {advice}")
        self.check_own(state)

    def is_outdated(self, state: JsonObject) -> bool:
        """Whether the type has changed since this state was stored. The definition's digest does not tell."""
        try:
            self.check(state, "")
        except ValidationError:
            return True
        return bool(self.defaults(state))

    def check_own(self, state: JsonObject) -> None:
        for each in self.scope.with_own_checks:
            each.load(state)


def _vertices(scope: ScopeTypes) -> Iterator[Any]:
    assert scope.plan is not None
    return iter(scope.plan.vertices.values())


def check_keys(root: ScopeTypes) -> None:
    """When a workflow is built: each state key that its definition names is a field, and of a fitting type."""
    for scope in _scopes(root, items=True):
        assert scope.plan is not None
        for key in scope.plan.reducers:
            if scope.plan.state_type and not any(key in each.codecs for each in _scopes(scope, items=False)):
                scope.codec(key, "In reducers")
        if scope.plan.state_type:
            _check_annotated_reducers(scope, scope.plan.state_type)
        for vertex in _vertices(scope):
            _check_step(scope, vertex)


def _check_annotated_reducers(scope: ScopeTypes, state_type: StateType) -> None:
    """LangGraph reads reducers from annotations. Passing over one would replace what its author meant to add to."""
    for key, function in state_type.annotated_reducers().items():
        if not any(key in each.reduced for each in _scopes(scope, items=False)):
            raise ValidationError(
                f"{state_type.name}.{key} is annotated with the function {function}, but has no reducer, so each write "
                f"would replace its value. Pass reducers={{{key!r}: ...}}, or remove the annotation."
            )


def _check_step(scope: ScopeTypes, vertex: Any) -> None:
    step: WorkflowStep = vertex.step
    where = f"of step {step.name!r}"
    if step.output_key and not scope.of_step(step.name).has_no_field:
        codec = scope.codec(step.output_key, f"The output_key {where}")
        if step.error_policy == "capture" and not codec.fits({"error": "", "step": step.name}):
            raise ValidationError(
                f"Step {step.name!r} captures its error as a dict in {step.output_key!r}, which is declared as "
                f"{codec.form.name}. Declare it as {codec.form.name} | dict[str, str], or use an on_error edge."
            )
        may_hold_errors = step.for_each and step.max_failures and step.output_key not in scope.reduced
        if may_hold_errors and not codec.item.fits({"error": "", "step": step.name}):
            raise ValidationError(
                f"Step {step.name!r} has max_failures, so a failed item leaves a dict in {step.output_key!r}, which is "
                f"declared as {codec.form.name}. Declare its items as {codec.item.form.name} | dict[str, str]."
            )
    for setting in ("metadata_key", "history_key", "for_each"):
        if key := getattr(step, setting):
            scope.codec(key, f"The {setting} {where}")
    if step.history_key and not (codec := scope.codec(step.history_key, where)).fits(_PLAIN_TURN):
        raise ValidationError(
            f"Step {step.name!r} keeps its messages as JSON in {step.history_key!r}, which is declared as "
            f"{codec.form.name}. Declare it as list[dict[str, Any]]."
        )
    for gate in filter(None, (vertex.before, vertex.after)):
        for key in gate.show:
            if not (vertex.plan and key in scope.of_step(step.name).inside.codecs):
                scope.codec(key, f"The gate {where}")
