"""For an upgrade that puts steps on a cycle: what each has done so far becomes its first visit."""

from collections.abc import Callable, Iterator

from waypost.definition.plan import Plan
from waypost.definition.topology import Cycle
from waypost.history.checkpoint import FINISHED
from waypost.history.hops import Hop
from waypost.history.paths import around, indexed, split_gate
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.scheduler.queries import prefixes
from waypost.scheduler.visits import visits_of


def with_first_visits(run: Run, plan: Plan, refusal: Callable[[str], Exception]) -> Run:
    """The run as if it had been on its new cycles from the start. `refusal` makes the error if it cannot be."""
    return _Conversion(run, refusal).workflow(plan, "")


def _has_begun(run: Run, step: str) -> bool:
    node = run.nodes.get(step, PENDING)
    return bool(node.key or node.attempt)


class _Conversion:
    def __init__(self, run: Run, refusal: Callable[[str], Exception]) -> None:
        self._run, self._refusal = run, refusal

    def workflow(self, plan: Plan, path: str) -> Run:
        for prefix in list(prefixes(self._run, plan, path))[-1:]:
            for name, vertex in plan.vertices.items():
                if vertex.cycle and name == vertex.cycle.head:
                    self._cycle(plan, prefix, vertex.cycle)
            for name, vertex in plan.vertices.items():
                if vertex.plan:
                    for each in list(self._unfinished(prefix + name, maps=bool(vertex.step.for_each))):
                        self.workflow(vertex.plan, each)
        return self._run

    def _unfinished(self, step: str, *, maps: bool) -> Iterator[str]:
        """The step, or its visits or items, as far as they are under way."""
        run = self._run
        for path in (step, *visits_of(run, step)):
            for each in (indexed(path, index) for index in range(len(run.items.get(path, ())))) if maps else (path,):
                if each in run.nodes and run.nodes[each].status not in (*FINISHED, "skipped"):
                    yield each

    def _cycle(self, plan: Plan, prefix: str, cycle: Cycle) -> None:
        run = self._run
        asked = {split_gate(gate)[1] for gate in run.gates}
        steps = [prefix + name for name in cycle.members]
        reached = {step for step in steps if _has_begun(run, step) or step in asked}
        if not reached:
            return
        if not run.visits.keys().isdisjoint(steps):
            raise self._refusal(f"step {min(reached)!r} has run outside a cycle that is under way, and is now on it.")
        if any(
            not answer.approved and not reached.isdisjoint((answer.path, *around(answer.path)))
            for answer in run.answers.values()
        ):
            raise self._refusal(f"a question was refused on the way through the new cycle at {prefix + cycle.head!r}.")

        def first_visit(path: str) -> str:
            step = next((each for each in (*around(path), path) if each in reached), None)
            return path if step is None else indexed(step, 1) + path[len(step) :]

        answered = {step: run.resume_values[step] for step in reached if step in run.resume_values}
        run = self._run = run.renamed(first_visit)
        run.resume_values |= answered
        for step in reached:
            run.visits[step], run.arrivals[indexed(step, 1)] = 1, ()
        for edge in cycle.entries:
            if run.edges.get(prefix + edge.id):
                run.take_hop(prefix + edge.source, Hop(targets=(indexed(prefix + edge.target, 1),)))
        for number, name in enumerate(cycle.members, 1):
            if prefix + name in reached and (targets := self._targets(plan, prefix, name, reached)) is not None:
                run.take_hop(indexed(prefix + name, 1), Hop(number, targets))

    def _targets(self, plan: Plan, prefix: str, name: str, reached: set[str]) -> tuple[str, ...] | None:
        """Where a step has led. None if nothing after it has been reached, so that it can decide by its new edges."""
        run, vertex, topology = self._run, plan.vertices[name], plan.topology
        later = (prefix + each for each in plan.names if topology.earlier[each] & topology.bits[name])
        if not any(step in reached or _has_begun(run, step) for step in later):
            for edge in vertex.outgoing:
                run.edges.pop(prefix + edge.id, None)
            return None
        node, targets = run.nodes.get(indexed(prefix + name, 1), PENDING), []
        if node.status not in (*FINISHED, "skipped"):
            raise self._refusal(f"a step that has run now comes after the unfinished {name!r}.")
        for edge in vertex.outgoing:
            if edge.id in topology.closing or edge.on_reject:
                continue
            # An edge into a join is decided only once all its sources have settled.
            if (taken := run.edges.get(prefix + edge.id)) is None and edge.is_chosen:
                raise self._refusal(f"edge {edge.id!r} is undecided, yet the run has gone on from its source.")
            if taken or (taken is None and node.status != "skipped" and edge.on_error == node.handled):
                stays = plan.vertices[edge.target].cycle is vertex.cycle
                targets.append(indexed(prefix + edge.target, 1) if stays else prefix + edge.target)
                run.edges[prefix + edge.id] = True
        return tuple(dict.fromkeys(targets))
