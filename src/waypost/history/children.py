"""What a run knows of the child runs that it has started."""

from waypost.history.paths import around, made_in
from waypost.history.records import PENDING, StartingCall
from waypost.history.run import Run

CANCELLED_WITH_PARENT = "CancelledWithParent"  # The type of such a run's failure. Its parent's retry revives it.


def awaited(run: Run) -> list[str]:
    """The ids of the runs whose ends its steps are waiting for."""
    return list({wait.child: None for node in run.nodes.values() for wait in node.waits if wait.child})


def was_cancelled_with_parent(run: Run) -> bool:
    """It may still be undoing its work."""
    failure = run.ending.failure if run.ending else run.failure
    return failure is not None and failure.type == CANCELLED_WITH_PARENT


def is_past(run: Run, start: StartingCall) -> bool:
    """Whether the code that made this call has finished, so that the run will never replay it."""
    nodes = (run.nodes.get(path, PENDING) for path in (start.path, *around(start.path)))
    if any(node.done or node.status == "skipped" for node in nodes):
        return True
    if run.generations.get(start.path, 0) > start.generation:
        return True
    records, name = run.records.get(start.path, {}), start.call
    while name := made_in(name):
        if (outer := records.get(name)) and not (outer.open or outer.failure or outer.per_attempt or outer.undone):
            return True
    return False
