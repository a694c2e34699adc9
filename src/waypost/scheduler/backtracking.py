"""Taking back the end of a run's way through a cycle, for a fork, a retry or an upgrade.

Earlier laps are history, and stay. In the latest lap, a hop can be decided again as long as nothing after it has
finished work. Where it cannot, its visit can still be *rechecked*: it asks or runs again, and its hop stands.
"""

from collections.abc import Callable, Iterator

from waypost.definition.plan import Plan
from waypost.definition.topology import Cycle
from waypost.history.hops import Backtrack, Hop
from waypost.history.paths import is_indexed
from waypost.history.run import Run
from waypost.scheduler.queries import has_finished_work, step_has_finished_work
from waypost.scheduler.visits import begins_lap, is_in_latest_lap, last_departure, open_visit, step_name, visits_of


class Backtracking:
    """It changes nothing in the run. `open` and `left` say how the cycle will stand, by step name."""

    def __init__(self, run: Run, plan: Plan, prefix: str, cycle: Cycle) -> None:
        self._run, self._plan, self._prefix, self.cycle = run, plan, prefix, cycle
        self.open = {name: visit for name in cycle.members if (visit := open_visit(run, prefix + name))}
        self.left = {name: left for name in cycle.members if (left := last_departure(run, prefix + name))}
        self.undecided: dict[str, None] = {}
        self.unvisited: list[str] = []
        self.rechecks = [visit for visit, _ in self.left.values() if visit in run.rechecks]

    def result(self) -> Backtrack:
        return Backtrack(tuple(self.undecided), tuple(self.unvisited), tuple(self.rechecks))

    def start_over(self) -> None:
        """Take back every visit."""
        self.unvisited = [visit for name in self.cycle.members for visit in visits_of(self._run, self._prefix + name)]
        self.undecided = {visit: None for visit in self.unvisited if visit in self._run.departures}
        self.open, self.left, self.rechecks = {}, {}, []

    def latest_lap(self) -> Iterator[tuple[str, str, Hop]]:
        """The name, visit and hop of each step that has been left in it. Later steps come first."""
        for name in reversed(self.cycle.members):
            if name in self.left and self.is_in_latest_lap(name):
                yield name, *self.left[name]

    def is_in_latest_lap(self, name: str) -> bool:
        """Of the step's last hop. Another lap counts from when its head has finished work."""
        run, plan = self._run, self._plan
        heads = ((plan.vertices[head], self.open[head]) for head in plan.topology.heads[name] if head in self.open)
        goes_round = any(has_finished_work(run, head, visit) and visit not in self.undecided for head, visit in heads)
        return not goes_round and is_in_latest_lap(run, plan, self._prefix, name, self.left[name][1])

    def undecide(self, name: str) -> bool:
        """Take back the step's last hop if that is possible, and the visits that only it has led to."""
        run, (visit, hop) = self._run, self.left[name]
        again = self.open.get(name)
        if self._has_moved_on(name, hop) or (again and run.arrivals[again] != (visit,)):
            return False
        self.undecided[visit] = None
        for target in filter(is_indexed, hop.targets):
            if all(source in self.undecided for source in run.arrivals[target]):
                self.unvisited.append(target)
                del self.open[step_name(target)]
        self.open[name] = visit
        self.rechecks = [each for each in self.rechecks if each != visit]
        del self.left[name]
        for earlier in visits_of(run, self._prefix + name):
            if earlier in run.departures and earlier not in self.undecided:
                self.left[name] = earlier, run.departures[earlier]
                break
        return True

    def _has_moved_on(self, name: str, hop: Hop) -> bool:
        """Whether anything that comes after the hop has been left, or has finished work."""
        run, plan, topology = self._run, self._plan, self._plan.topology
        for other in self.cycle.members:
            if (topology.earlier[other] | topology.bodies.get(other, 0)) & topology.bits[name]:
                if other in self.left and self.left[other][1].number > hop.number:
                    return True
                if other in self.open and has_finished_work(run, plan.vertices[other], self.open[other]):
                    return True
        return any(step_has_finished_work(run, plan, self._prefix, edge.target) for edge in self.cycle.exits)

    def exits_taken_back(self) -> list[str]:
        """The ids of the edges out of the cycle that only undecided hops have taken."""
        run, prefix = self._run, self._prefix

        def still_led_to(source: str, target: str) -> bool:
            left = (visit for visit in visits_of(run, source) if visit in run.departures)
            return any(target in run.departures[visit].targets for visit in left if visit not in self.undecided)

        taken = (edge for edge in self.cycle.exits if self.undecided and prefix + edge.id in run.edges)
        return [prefix + edge.id for edge in taken if not still_led_to(prefix + edge.source, prefix + edge.target)]

    def relied_on(self, is_left_to_do: Callable[[str], bool], *, followed: bool) -> Iterator[tuple[str, str]]:
        """The name and visit of each step that has been left, and whose gates guard something that may yet run.

        `is_left_to_do` tells that of a step after the cycle, and `followed` of whatever follows the workflow.
        """
        run, topology, taken_back = self._run, self._plan.topology, self.exits_taken_back()
        taken = {edge.id for edge in self.cycle.exits if run.edges.get(self._prefix + edge.id)}
        ways_on = 0
        for edge in self.cycle.exits:
            counts = not self.open or (edge.id in taken and self._prefix + edge.id not in taken_back)
            if counts and not edge.on_reject and is_left_to_do(edge.target):
                ways_on |= topology.bits[edge.source]
        under_way = {**{step_name(visit): visit for visit in self.rechecks}, **self.open}
        for name, (visit, hop) in self.left.items():
            ahead = (
                topology.guarded[other]
                for other, each in under_way.items()
                if not (begins_lap(run, self._plan, other, each) and topology.bodies[other] & topology.bits[name])
            )
            guards = (followed and not self.open) or any(steps & topology.guarded[name] for steps in ahead)
            if not hop.refusal and (topology.guarded[name] & ways_on or (guards and self.is_in_latest_lap(name))):
                yield name, visit
