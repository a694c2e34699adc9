"""What can be read from a run with the help of its plan."""

import itertools
from collections.abc import Iterator

from waypost.definition import template
from waypost.definition.plan import Plan, Vertex
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import indexed, prefix_of
from waypost.history.records import PENDING, Reply
from waypost.history.run import Run
from waypost.history.shedding import at_hand
from waypost.history.values import JsonObject, JsonValue, as_text
from waypost.scheduler.tree import Place
from waypost.scheduler.visits import failed_visits, visits_of


def prefixes(run: Run, plan: Plan, path: str) -> Iterator[str]:
    """The prefix of the workflow at `path`, or of each lap that it has begun and not shed."""
    if plan.loop:
        yield from (prefix_of(indexed(path, lap)) for lap in sorted(at_hand(run, path, run.laps.get(path, 0))))
    else:
        yield prefix_of(path)


def next_lap(run: Run, plan: Plan, path: str, after: int) -> int:
    """The first lap after `after` with work left in it, or else the latest."""
    latest = run.laps[path]
    for lap in sorted(itertools.takewhile(lambda lap: lap > after, at_hand(run, path, latest - 1))):
        nodes = (run.nodes.get(prefix_of(indexed(path, lap)) + name, PENDING) for name in plan.names)
        if any(node.status not in ("completed", "failed", "skipped") for node in nodes):
            return lap
    return latest


def first_failure(run: Run, plan: Plan, path: str) -> WorkflowFailure | None:
    """A failure that nothing made up for. Having `on_error` edges is not enough: one must have been taken."""
    for prefix in prefixes(run, plan, path):
        for name, vertex in plan.vertices.items():
            if vertex.cycle:
                if failed := failed_visits(run, prefix + name):
                    return run.nodes[failed[-1]].failure
            elif (node := run.nodes[prefix + name]).status == "failed" and not any(
                edge.on_error and run.edges.get(prefix + edge.id, True) for edge in vertex.outgoing
            ):
                return node.failure
    return None


def last_completed(run: Run, plan: Plan, prefix: str) -> str | None:
    outputs = run.outputs
    completed: list[str] = []
    for name, vertex in plan.vertices.items():
        paths = visits_of(run, prefix + name) if vertex.cycle else (prefix + name,)
        completed += itertools.islice((path for path in paths if path in outputs), 1)
    return max(completed, key=lambda path: run.nodes[path].turn, default=None)


def step_has_finished_work(run: Run, plan: Plan, prefix: str, name: str) -> bool:
    """For a step on a cycle, whether any visit in that cycle has."""
    if (cycle := plan.vertices[name].cycle) is None:
        return has_finished_work(run, plan.vertices[name], prefix + name)
    visits = ((plan.vertices[each], visit) for each in cycle.members for visit in visits_of(run, prefix + each))
    return any(has_finished_work(run, vertex, visit) for vertex, visit in visits)


def has_finished_work(run: Run, vertex: Vertex, path: str) -> bool:
    """Whether the step, visit or item at `path` has finished, or anything inside it has."""
    node = run.nodes.get(path, PENDING)
    if node.done or (node.status == "skipped" and node.attempt):
        return True
    if path in run.items:
        return any(has_finished_work(run, vertex, indexed(path, index)) for index in range(len(run.items[path])))
    if (plan := vertex.plan) is None or path not in run.nodes:
        return False
    steps = [name for name, each in plan.vertices.items() if each.cycle is None or each.cycle.head == name]
    return any(step_has_finished_work(run, plan, lap, name) for lap in prefixes(run, plan, path) for name in steps)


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


def text_of(output: JsonValue, reply: Reply | None = None) -> str:
    if reply and reply.text is not None:
        return reply.text
    return "" if output is None else as_text(output)


def timed_out(path: str, timeout_ms: int | None) -> WorkflowFailure:
    return WorkflowFailure(f"Step {path!r} timed out after {timeout_ms} ms.", "TimeoutError")
