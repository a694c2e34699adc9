"""From a step's result to patches of the state."""

from typing import Literal

from waypost.calls.returns import Replace
from waypost.definition.plan import Plan
from waypost.definition.typed_state import JSON
from waypost.errors import ValidationError
from waypost.history.codecs import Codec
from waypost.history.codecs.containers import Items
from waypost.history.failure import WorkflowFailure
from waypost.history.patch import Patch, Splice, diff_member, patched
from waypost.history.paths import parent, prefix_of, segments
from waypost.history.records import Node
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue, same
from waypost.scheduler.jobs import Completed
from waypost.scheduler.queries import text_of
from waypost.scheduler.reducers import Reducing
from waypost.scheduler.tree import Place
from waypost.scheduler.visits import is_in_latest_lap


class RacingWrites(ValidationError):
    """Two steps write a key in no definite order. No error policy passes over this."""


class Appended(Replace):
    """Messages for the end of a history key."""


def writes_of_result(place: Place, node: Node, result: Completed) -> JsonObject:
    """An item writes only its own patch; the step's keys are for the whole `for_each`."""
    step = place.vertex.step
    writes = dict(result.writes or ())
    if result.messages is not None and step.history_key:
        writes[step.history_key] = Appended(result.messages)
    if not place.fan:
        is_wanted = place.types is None or place.types.writes_output(result.output, bool(result.writes))
        if step.output_key and is_wanted and (result.output is not None or step.output_key not in writes):
            writes[step.output_key] = Replace(result.output) if result.replace_output else result.output
        if step.metadata_key:
            writes[step.metadata_key] = _summary(step.name, node, result, None)
    return writes


def writes_of_failure(place: Place, node: Node, failure: WorkflowFailure) -> JsonObject:
    step = place.vertex.step
    writes: JsonObject = {}
    if step.output_key and step.error_policy == "capture":
        writes[step.output_key] = {"error": failure.message, "step": step.name}
    if step.metadata_key:
        writes[step.metadata_key] = _summary(step.name, node, Completed(), failure)
    return writes


def _summary(name: str, node: Node, result: Completed, failure: WorkflowFailure | None) -> JsonObject:
    """What a step's `metadata_key` receives."""
    reply = result.reply
    return {
        "name": name,
        "status": "failed" if failure else "completed",
        "run_id": result.child_run_id,
        "agent_name": reply.agent_name if reply else None,
        "text": text_of(result.output, reply),
        "attempts": node.attempt,
        "error": failure.message if failure else None,
    }


class Writer:
    def __init__(self, plan: Plan, run: Run) -> None:
        self._plan = plan
        self._run = run
        self.reducing = Reducing()

    def patches(self, place: Place, writes: JsonObject) -> dict[str, Patch | None]:
        space = place.scope.space
        state = self._run.space(space)
        patches: dict[str, Patch | None] = {}
        for key, value in writes.items():
            reducer = place.scope.reducers.get(key)
            codec = _codec_of(place, key)
            if reducer is None:
                self._check_order(space, key, place.path)
            if type(value) is Appended and type(state.get(key)) is list:
                patches[key] = Splice(len(state[key]), len(state[key]), value.value)
            elif isinstance(value, Replace):
                patches[key] = diff_member(state, key, value.value)
            elif reducer is None or key not in state:
                patches[key] = diff_member(state, key, value)
            else:
                patches[key] = self.reducing.patch(reducer, space, key, state[key], value, codec)
            if codec.is_typed:
                _check_patch(codec, state.get(key), patches[key], f"What step {place.path!r} wrote to {key!r}")
        for state_type in place.scope.types.with_own_checks if place.scope.types else ():
            state_type.load(state | {key: patched(state.get(key), patch) for key, patch in patches.items()})
        return patches

    def _check_order(self, space: str, key: str, path: str) -> None:
        # The last writer stands for all earlier ones: each was checked against the one before it.
        writers = self._run.writers.get(space)
        if writers and (other := writers.get(key)) and not _ordered(self._run, self._plan, other, path):
            first, second = sorted((other, path))
            raise RacingWrites(
                f"Steps {first!r} and {second!r} both write {key!r}, and neither leads to the other, so the "
                f"result would depend on timing. Use two keys, add an edge, or add reducers={{{key!r}: ...}}."
            )


def _codec_of(place: Place, key: str) -> Codec:
    if (types := place.types) is None:
        return JSON
    try:
        return types.scope.codec(key, f"Step {place.path!r} wrote to the state")
    except ValidationError as error:
        if not (types.has_no_field and key == place.vertex.step.name):
            raise
        raise ValidationError(
            f"{error} A bare function's output goes to its name. To write other keys, return "
            f"WorkflowFunctionResult(state_patch=...); to write none, add it as WorkflowStep({key!r}, function)."
        ) from None


def _check_patch(codec: Codec, old: JsonValue, patch: Patch | None, what: str) -> None:
    """A function's writes have been checked as they became JSON, but not an engine's, a reducer's or a `for_each`'s."""
    if isinstance(patch, Splice) and isinstance(codec.form, Items) and codec.fits(patch.added):
        return  # The other items were checked when they came.
    if patch is not None:
        codec.check(patched(old, patch), what)


def _ordered(run: Run, root: Plan, one: str, other: str) -> bool:
    """Whether the step at `one`, which wrote first, comes before the other. It is settled where their paths part."""
    if one in root.vertices and other in root.vertices:
        return one == other or root.topology.ordered(one, other)
    plan: Plan | None = root
    indexes: list[bool] = []  # Of those that come next in the paths, whether each is ordered. Only items are not.
    first = segments(one)
    for depth, (a, b) in enumerate(zip(first, segments(other), strict=False)):
        if isinstance(a, int) or isinstance(b, int):
            is_ordered = indexes.pop(0) if indexes else True
            if a != b:
                return is_ordered
        elif plan is None or a not in plan.vertices:
            break  # An upgrade has removed that step.
        elif a != b:
            return plan.topology.ordered(a, b) or _is_from_earlier_lap(run, plan, one, depth, b)
        else:
            vertex = plan.vertices[a]
            indexes, plan = [True] * bool(vertex.cycle) + [False] * bool(vertex.step.for_each), vertex.plan
    return True


def _is_from_earlier_lap(run: Run, plan: Plan, path: str, depth: int, other: str) -> bool:
    """Two branches of a cycle race only within one lap. The branch's name is the segment of `path` at `depth`."""
    name, *rest = segments(path)[depth:]
    cycle = plan.vertices[str(name)].cycle
    if cycle is None or cycle is not plan.vertices[other].cycle or not rest:
        return False
    for _ in rest[1:]:
        path = parent(path)
    hop, prefix = run.departures.get(path), prefix_of(parent(parent(path)))
    return hop is not None and not is_in_latest_lap(run, plan, prefix, str(name), hop, shared_with=other)


def shared_with_state(
    output: JsonValue, writes: JsonObject, patches: dict[str, Patch | None], place: Place, state: JsonObject
) -> tuple[str, Literal["whole", "added", "last"]] | None:
    """Where the output will stand in the state once the patches apply, so that it need not be stored twice."""
    if not isinstance(output, str | list | dict):
        return None
    for key, value in writes.items():
        as_written = type(value) is Replace or key not in state or key not in place.scope.reducers
        if as_written and same(value.value if type(value) is Replace else value, output):
            return key, "whole"
        patch = patches[key]
        if isinstance(patch, Splice) and patch.start == len(state[key]):
            if same(patch.added, output):
                return key, "added"
            if type(patch.added) is list and patch.added and same(patch.added[-1], output):
                return key, "last"
    return None
