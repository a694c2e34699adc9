"""What a step is told of where it stands: its visit or lap, its item, and what went wrong before it."""

from collections.abc import Iterator

from waypost.history.failure import WorkflowFailure
from waypost.history.paths import inside, is_indexed
from waypost.history.records import Answer
from waypost.history.run import Run
from waypost.scheduler.gates import refusal_at
from waypost.scheduler.tree import Place
from waypost.scheduler.visits import step_name, visits_of


def surroundings(run: Run, place: Place) -> tuple[int | None, int | None, dict[str, WorkflowFailure]]:
    """A step's iteration, its item's index, and its sources' failures and refusals by name.

    The steps around it have these too, and the nearest wins.
    """
    iteration = item_index = None
    errors: dict[str, WorkflowFailure] = {}
    for outer in place.lineage():
        iteration = iteration or outer.visit or outer.scope.lap
        if outer.fan:
            item_index = outer.index if item_index is None else item_index
        elif outer.vertex.incoming:
            for name, source in _sources(run, outer):
                if error := _error_for(run, outer, name, source):
                    errors.setdefault(name, error)
    return iteration, item_index, errors


def iteration_of(place: Place) -> int | None:
    return next(filter(None, (outer.visit or outer.scope.lap for outer in place.lineage())), None)


def _sources(run: Run, place: Place) -> Iterator[tuple[str, str]]:
    """The name and path of each step that comes straight before it. Of a cycle, only the visits that led to it do."""
    scope = place.scope
    if place.visit:
        sources = run.arrivals[place.path]
        yield from ((step_name(source), source) for source in sources if is_indexed(source))
        names = [step_name(source) for source in sources if not is_indexed(source)]
    else:
        names = [edge.source for edge in place.vertex.incoming]
    for name in names:
        if scope.plan.vertices[name].cycle is None:
            yield name, scope.prefix + name
            continue
        step = scope.prefix + place.vertex.step.name
        led = (visit for visit in visits_of(run, scope.prefix + name) if step in run.departures[visit].targets)
        if visit := next(led, None):
            yield name, visit


def _error_for(run: Run, place: Place, name: str, source: str) -> WorkflowFailure | None:
    vertex, node = place.scope.plan.vertices[name], run.nodes[source]
    for edge in vertex.unrouted:
        if edge.on_reject and edge.target == place.vertex.step.name:
            hop = run.departures.get(source)
            if hop.refusal if hop else run.edges.get(place.scope.prefix + edge.id):
                return _refusal(run, name, source) or node.failure
    return node.failure if node.status == "failed" else None


def _refusal(run: Run, name: str, path: str) -> WorkflowFailure | None:
    """The refusal of one of the step's gates, or else the latest of any question inside it."""

    def within() -> Iterator[Answer]:
        return (each for each in reversed(run.answers.values()) if each.path == path or inside(each.path, path))

    answer = refusal_at(run, "after", path) or refusal_at(run, "before", path)
    if (answer := answer or next((each for each in within() if not each.approved), None)) is None:
        return None
    return failure_of_refusal(answer, name)


def failure_of_refusal(answer: Answer, name: str) -> WorkflowFailure:
    if answer.expired:
        message, kind = f"Nobody answered at step {name!r} before the deadline.", "WorkflowTimeoutError"
    else:
        by, why = f" by {answer.by}" if answer.by else "", f": {answer.reason}" if answer.reason else "."
        message, kind = f"Step {name!r} was refused{by}{why}", "WorkflowRejectedError"
    return WorkflowFailure(message, kind, reason=answer.reason, by=answer.by)
