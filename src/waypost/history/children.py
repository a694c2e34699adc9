"""What a run knows of the child runs that it has started."""

from waypost.history.run import Run

CANCELLED_WITH_PARENT = "CancelledWithParent"  # The type of such a run's failure. Its parent's retry revives it.


def awaited(run: Run) -> list[str]:
    """The ids of the runs whose ends its steps are waiting for."""
    return list({wait.child: None for node in run.nodes.values() for wait in node.waits if wait.child})
