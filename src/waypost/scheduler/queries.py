"""What can be read from a run with the help of its plan."""

from collections.abc import Iterator

from waypost.definition import template
from waypost.definition.plan import Plan
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import indexed, prefix_of
from waypost.history.records import PENDING, Reply
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue, as_text
from waypost.scheduler.tree import Place


def prefixes(run: Run, plan: Plan, path: str) -> Iterator[str]:
    """The prefix of the workflow at `path`, or of each lap that it has begun."""
    if plan.loop:
        yield from (prefix_of(indexed(path, lap)) for lap in range(1, run.laps.get(path, 0) + 1))
    else:
        yield prefix_of(path)


def next_lap(run: Run, plan: Plan, path: str, after: int) -> int:
    """The first lap after `after` with work left in it, or else the latest."""
    latest = run.laps[path]
    for lap in range(after + 1, latest):
        nodes = (run.nodes.get(prefix_of(indexed(path, lap)) + name, PENDING) for name in plan.names)
        if any(node.status not in ("completed", "failed", "skipped") for node in nodes):
            return lap
    return latest


def first_failure(run: Run, plan: Plan, path: str) -> WorkflowFailure | None:
    """A failure that nothing made up for. Having `on_error` edges is not enough: one must have been taken."""
    for prefix in prefixes(run, plan, path):
        for name, vertex in plan.vertices.items():
            node = run.nodes[prefix + name]
            if node.status == "failed" and not any(
                edge.on_error and run.edges.get(prefix + edge.id, True) for edge in vertex.outgoing
            ):
                return node.failure
    return None


def last_completed(run: Run, plan: Plan, prefix: str) -> str | None:
    completed = (prefix + name for name in plan.names if prefix + name in run.outputs)
    return max(completed, key=lambda path: run.nodes[path].turn, default=None)


def input_of(run: Run, place: Place, state: JsonObject, *, own: bool = False) -> JsonValue:
    """A step's template filled, or its prompt or item; unless `own`, else that of what contains it."""
    step = place.vertex.step
    if place.fan:
        item = run.items[place.fan.place.path][place.index or 0]
        return item if step.input_template is None else template.render(step.input_template, {**state, "item": item})
    if step.input_template is not None:
        return template.render(step.input_template, state)
    if step.prompt is not None or own:
        return step.prompt
    for outer in place.scope.holder.lineage() if place.scope.holder else ():
        given = run.nodes[outer.path].input
        if given is not None:
            return given
        if outer.fan:
            return run.items[outer.fan.place.path][outer.index or 0]
    return run.header.prompt


def surroundings(run: Run, place: Place) -> tuple[int | None, int | None, dict[str, WorkflowFailure]]:
    """A step's iteration, its item's index, and its sources' errors by name.

    The steps around it have these too, and the nearest wins.
    """
    iteration = item_index = None
    errors: dict[str, WorkflowFailure] = {}
    for outer in place.lineage():
        iteration = iteration or outer.scope.lap
        item_index = outer.index if item_index is None else item_index
        for edge in outer.vertex.incoming:
            source = run.nodes[outer.scope.prefix + edge.source]
            if source.failure and source.status == "failed":
                errors.setdefault(edge.source, source.failure)
    return iteration, item_index, errors


def text_of(output: JsonValue, reply: Reply | None = None) -> str:
    if reply and reply.text is not None:
        return reply.text
    return "" if output is None else as_text(output)


def timed_out(path: str, timeout_ms: int | None) -> WorkflowFailure:
    return WorkflowFailure(f"Step {path!r} timed out after {timeout_ms} ms.", "TimeoutError")
