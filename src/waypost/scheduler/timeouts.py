"""The timeouts of containers: nested workflows, and steps with `for_each`.

A container is *awake* while something inside it works, and suspended while all of it waits. Its timeout runs only
while it is awake, so a person who takes a day to answer uses none of it.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from waypost.history.records import Node
from waypost.scheduler.jobs import CheckStop, Job
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.timers import Timers
from waypost.scheduler.tree import Place


class ContainerTimeouts:
    def __init__(self, ledger: Ledger, deadlines: Timers) -> None:
        self._ledger = ledger
        self._deadlines = deadlines
        self.awake: dict[Place, None] = {}
        self.timed: dict[Place, None] = {}

    def track(self, place: Place, node: Node) -> None:
        self.awake[place] = None
        if node.due_at_ms is not None:
            self.timed[place] = None
            self._deadlines.set(place, node.due_at_ms)

    def forget(self, place: Place) -> None:
        self.awake.pop(place, None)
        self.timed.pop(place, None)
        self._deadlines.clear(place)

    def wake(self, place: Place, node: Node) -> Node:
        timeout_ms = None if place.maps else place.vertex.step.timeout_ms  # A for_each times each item.
        due_at_ms = None if timeout_ms is None else self._ledger.now_ms + timeout_ms - node.spent_ms
        node = replace(node, status="running", due_at_ms=due_at_ms)
        self.track(place, node)
        return node

    def wake_around(self, place: Place) -> dict[str, Node] | None:
        """The nodes of whatever contains the place and was suspended."""
        woken = {}
        while (parent := place.parent) and parent not in self.awake:
            woken[parent.path] = self.wake(parent, self._ledger.run.nodes[parent.path])
            place = parent
        return woken or None

    def put_to_sleep(self, places: Iterable[Place]) -> dict[str, Node]:
        nodes = {}
        for place in list(places):
            node = replace(self._ledger.run.nodes[place.path], status="suspended")
            if node.due_at_ms is not None:
                left_ms = node.due_at_ms - self._ledger.now_ms
                node = replace(node, due_at_ms=None, spent_ms=(place.vertex.step.timeout_ms or 0) - left_ms)
            self.forget(place)
            nodes[place.path] = node
        return nodes

    def idle(self, jobs: Iterable[Job]) -> list[Place]:
        """Those with a timeout and no job inside, and all that they contain."""
        inmost = (job.scope.holder if isinstance(job, CheckStop) else job.place for job in jobs)
        idle = self.timed.keys() - {outer for place in inmost if place for outer in place.lineage()}
        return [place for place in self.awake if not idle.isdisjoint(place.lineage())] if idle else []
