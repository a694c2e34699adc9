"""What is left to do in a run, found by walking its plan. `rewind.py` makes that start afresh.

Of a step, `behind` says that work before it restarts, and `followed` that work after it is left to do.

The chosen edges out of one step are its choice. They are kept or decided again together, since an if/else that was
decided in halves could take both arms, or neither. A step that runs again chooses again. One that stays chooses again
if the state was edited, or if a restart comes before every arm, but never once an arm that it took has finished work.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.definition.steps import WorkflowEdge
from waypost.definition.topology import Cycle
from waypost.history.format import Change
from waypost.history.hops import Backtrack, Hop
from waypost.history.paths import gate_id, indexed, is_indexed
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.scheduler.backtracking import Backtracking
from waypost.scheduler.gates import gated_steps, is_handled
from waypost.scheduler.queries import prefixes, step_has_finished_work
from waypost.scheduler.visits import begins_lap, failed_visits, step_name, taken_back, visits_of


@dataclass
class _Lap:
    """One pass through a graph, by step name. The steps of a cycle all have the same entries."""

    plan: Plan
    prefix: str
    again: dict[str, bool] = field(default_factory=dict)  # It is left to do.
    after_restart: dict[str, bool] = field(default_factory=dict)  # So is a step or a choice that leads to it.
    leads_on: dict[str, bool] = field(default_factory=dict)  # So is something that it leads to.
    cycles: dict[str, Backtracking] = field(default_factory=dict)  # By head.
    barred: int = 0  # The steps that are guarded by a refusal that stays.


def _arms(source: Vertex) -> list[WorkflowEdge]:
    return [edge for edge in source.outgoing if edge.is_chosen and not edge.on_reject]


class Survey:
    def __init__(self, run: Run, plan: Plan, path: str = "", *, forking: bool = False, edited: bool = False) -> None:
        self.run = run
        self._forking, self._edited = forking, edited
        self.restarts: list[str] = []
        self.unbegun: list[str] = []  # Those restarts that have no finished work inside.
        self.stale: list[str] = []  # Restarts behind another restart, whose writes they must see.
        self.passed: list[str] = []  # Failures in earlier laps, which are skipped rather than tried again.
        self.edges: list[str] = []  # To be decided again.
        self.late_edges: list[str] = []  # Undecided, in a choice that stands although the state was edited.
        self.maps: dict[str, str] = {}  # The restarts that have fixed a for_each list, each with that list's key.
        self.handlers: list[str] = []  # Error handlers that have run.
        self.refusals: set[str] = set()  # Steps whose refusal stays, since the run has gone on from it.
        # The gates that guard work that is left to do, and the finished steps with such gates inside. Each says
        # whether it is behind a restart: a retry asks only those again, and a fork asks all.
        self.gates: dict[str, bool] = {}
        self.regates: dict[str, bool] = {}
        self._backtracks: list[Backtrack] = []
        self._gated = gated_steps(run)
        self._workflow(plan, path, behind=False, followed=False)

    def passed_nodes(self) -> dict[str, Node]:
        return {path: replace(self.run.nodes[path], status="skipped") for path in self.passed}

    def backtrack(self) -> Backtrack:
        return Backtrack(
            tuple(visit for each in self._backtracks for visit in each.undecided),
            tuple(visit for each in self._backtracks for visit in each.unvisited),
            tuple(visit for each in self._backtracks for visit in each.rechecks),
        )

    def again(self, change: Change) -> Change:
        """Have `change` restart it all. Keys stay, and so do inputs and approvals that no restart can outdate."""
        nodes, stale = self.run.nodes, set(self.stale)
        change.nodes = self.passed_nodes() | {
            path: Node(key=nodes[path].key, input=None if path in stale else nodes[path].input)
            for path in self.restarts
        }
        change.edges = dict.fromkeys(self.edges)
        # The view of a function that has continued as new holds its arguments. Without those it would repeat its work.
        change.drop_views = tuple(path for path in self.stale if path not in self.run.generations)
        change.drop_gates = tuple(gate for gate, outdated in self.gates.items() if outdated and gate in self.run.gates)
        change.regates = tuple(path for path, outdated in self.regates.items() if outdated)
        change.backtrack = self.backtrack() if self._backtracks else None
        return change

    def _workflow(self, plan: Plan, path: str, *, behind: bool, followed: bool) -> bool:
        """Return whether anything in it stays."""
        laps, loop = list(prefixes(self.run, plan, path)), plan.loop
        followed = followed or (loop is not None and len(laps) < loop.max_iterations)
        kept = False
        for prefix in laps:
            restarts, latest = len(self.restarts), prefix == laps[-1]
            lap = self._look_at(plan, prefix, behind, latest and followed)
            if latest or not (loop and loop.stop_condition):
                kept |= self._mend(lap, behind, latest and followed)
            else:  # The loop has already tried again in a later lap, and its stop condition sees only the latest.
                self.passed += [prefix + name for name in plan.names if lap.again[name]]
                kept = True
            behind = behind or len(self.restarts) > restarts
        return kept

    # What is left to do

    def _look_at(self, plan: Plan, prefix: str, behind: bool, followed: bool) -> _Lap:
        """A gate that asks again may now be refused. That puts its handlers in question, and they may lead on."""
        reopened: set[str] = set()
        while True:
            lap = _Lap(plan, prefix)
            self._forwards(lap, set(reopened))
            self._backwards(lap, followed)
            handlers = self._handlers_in_question(lap) if self._forking or behind else set()
            if handlers <= reopened:
                return lap
            reopened |= handlers

    def _forwards(self, lap: _Lap, reopened: set[str]) -> None:
        """`reopened` are the steps whose edges are in question, though their sources stay."""
        for name in lap.plan.order:
            vertex = lap.plan.vertices[name]
            cycle = vertex.cycle
            if cycle and name != cycle.head:
                continue
            names, edges = (cycle.members, cycle.entries) if cycle else ((name,), vertex.incoming)
            after_restart = not reopened.isdisjoint(names) or any(
                lap.again[edge.source] or lap.after_restart[edge.source] for edge in edges
            )
            if cycle:
                again = self._look_at_cycle(lap, cycle, after_restart)
            else:
                again = self._look_at_step(lap, vertex, after_restart, reopened)
            lap.again |= dict.fromkeys(names, again)
            lap.after_restart |= dict.fromkeys(names, after_restart)

    def _look_at_step(self, lap: _Lap, vertex: Vertex, after_restart: bool, reopened: set[str]) -> bool:
        run, prefix, name = self.run, lap.prefix, vertex.step.name
        node = run.nodes.get(prefix + name, PENDING)
        if node.attempt and any(edge.on_error and run.edges.get(prefix + edge.id) for edge in vertex.incoming):
            self.handlers.append(prefix + name)
        if is_handled(run, prefix, vertex):
            self.refusals.add(prefix + name)
            lap.barred |= lap.plan.topology.guarded[name]
            return False
        if node.status == "cancelled" and lap.barred and lap.barred & lap.plan.topology.bits[name]:
            return False
        # A failure whose `on_error` edges were all left untaken was not handled after all.
        verdicts = [run.edges.get(prefix + edge.id) for edge in vertex.outgoing if edge.on_error]
        stays = node.status == "completed" or (node.handled and set(verdicts) != {False})
        if self._edited and stays:
            if self._has_acted_on_choice(lap, vertex):
                self.late_edges += [prefix + edge.id for edge in _arms(vertex) if prefix + edge.id not in run.edges]
            else:
                reopened.update(edge.target for edge in _arms(vertex))
        return not stays and (node.status != "skipped" or after_restart)

    def _has_acted_on_choice(self, lap: _Lap, source: Vertex) -> bool:
        taken = (edge.target for edge in _arms(source) if self.run.edges.get(lap.prefix + edge.id))
        return any(step_has_finished_work(self.run, lap.plan, lap.prefix, name) for name in taken)

    def _look_at_cycle(self, lap: _Lap, cycle: Cycle, after_restart: bool) -> bool:
        run, plan, prefix = self.run, lap.plan, lap.prefix
        way = lap.cycles[cycle.head] = Backtracking(run, plan, prefix, cycle)
        if after_restart and not step_has_finished_work(run, plan, prefix, cycle.head):
            way.start_over()
        for name, visit, hop in way.latest_lap():
            vertex, node = plan.vertices[name], run.nodes[visit]
            if _came_to_nothing(node, hop):
                if not way.undecide(name) and node.status == "failed":
                    way.rechecks.append(visit)
            elif node.handled:
                self.handlers += self._handlers_after(lap, name, hop)
            elif self._edited and not hop.refusal and _reads_state_to_go_on(vertex):
                way.undecide(name)
        for name, (_, hop) in way.left.items():
            lap.barred |= plan.topology.guarded[name] if hop.refusal else 0
        if way.open or way.left:
            return bool(way.open or way.rechecks)
        # It has not been entered. An edge out of another cycle has no decision unless it was taken.
        decisions = (run.edges.get(prefix + edge.id, not plan.vertices[edge.source].cycle) for edge in cycle.entries)
        return after_restart or cycle.head in plan.entrypoints or any(decisions)

    def _handlers_after(self, lap: _Lap, name: str, hop: Hop) -> list[str]:
        """An error that only leads back to the head of its cycle has had no handler: the cycle just goes on."""
        heads = lap.plan.topology.heads[name]
        visits = (target for target in hop.targets if is_indexed(target) and step_name(target) not in heads)
        return [visit for visit in visits if self.run.nodes.get(visit, PENDING).attempt]

    def _backwards(self, lap: _Lap, followed: bool) -> None:
        for name in reversed(lap.plan.order):
            vertex = lap.plan.vertices[name]
            if (cycle := vertex.cycle) is None or name == cycle.head:
                names, edges = (cycle.members, cycle.exits) if cycle else ((name,), vertex.outgoing)
                leads_on = followed or any(lap.again[edge.target] or lap.leads_on[edge.target] for edge in edges)
                lap.leads_on |= dict.fromkeys(names, leads_on)

    def _handlers_in_question(self, lap: _Lap) -> set[str]:
        handlers: set[str] = set()
        for name, vertex in lap.plan.vertices.items():
            if vertex.on_reject and lap.leads_on[name] and lap.prefix + name not in self.refusals:
                # A refusal in a cycle may send the run round again, and out by any exit.
                handlers.update(edge.target for edge in (vertex.cycle.exits if vertex.cycle else vertex.on_reject))
        return handlers

    # What restarts

    def _mend(self, lap: _Lap, behind: bool, followed: bool) -> bool:
        """Return whether anything in it stays."""
        kept = False
        for name in reversed(lap.plan.order):
            vertex, path, stale = lap.plan.vertices[name], lap.prefix + name, behind or lap.after_restart[name]
            if vertex.cycle:
                kept |= name in lap.cycles and self._mend_cycle(lap, lap.cycles[name], stale, followed)
            elif path in self.refusals:
                kept = True
                if self.run.nodes[path].status == "failed":  # Its result was refused too, so it is not tried again.
                    self.passed.append(path)
            else:
                self._reopen_edges(lap, vertex)
                if lap.again[name] or lap.leads_on[name]:
                    self._ask_again(path, stale, runs_again=lap.again[name])
                if lap.again[name]:
                    kept |= self._restart(vertex, path, stale, lap.leads_on[name], item=False)
                elif self.run.nodes[path].attempt:
                    kept = True
        return kept

    def _reopen_edges(self, lap: _Lap, source: Vertex) -> None:
        chooses_again = lap.again[source.step.name] or (
            all(lap.after_restart[edge.target] for edge in _arms(source)) and not self._has_acted_on_choice(lap, source)
        )
        for edge in source.outgoing:
            cycle = lap.plan.vertices[edge.target].cycle
            is_under_way = cycle and (lap.cycles[cycle.head].open or lap.cycles[cycle.head].left)
            in_question = lap.again[edge.target] and lap.after_restart[edge.target] and not is_under_way
            if in_question and (chooses_again or edge.on_reject or not edge.is_chosen):
                self.edges.append(lap.prefix + edge.id)

    def _ask_again(self, path: str, behind: bool, *, runs_again: bool) -> None:
        self.gates |= {gate_id("before", path): behind, gate_id("after", path): behind or runs_again}
        if path in self._gated and not runs_again:
            self.regates[path] = behind

    def _mend_cycle(self, lap: _Lap, way: Backtracking, behind: bool, followed: bool) -> bool:
        run, plan = self.run, lap.plan
        steps = [lap.prefix + name for name in way.cycle.members]
        for visit in (*way.unvisited, *(visit for step in steps for visit in taken_back(run, step))):
            self._mend_visit(plan.vertices[step_name(visit)], visit, behind=True)
        mended = {*way.rechecks, *way.open.values()}
        relied_on = dict(way.relied_on(lambda name: lap.again[name] or lap.leads_on[name], followed=followed))
        restarting = 0  # The steps that run again in this lap.
        for name, step in zip(way.cycle.members, steps, strict=True):
            vertex, bit = plan.vertices[name], plan.topology.bits[name]
            follows_restart = bool(restarting & plan.topology.earlier[name])
            if name in way.left:
                visit, stale = way.left[name][0], behind or (follows_restart and way.is_in_latest_lap(name))
                if visit in mended:
                    restarting |= bit if self._mend_visit(vertex, visit, behind=stale) else 0
                elif name in relied_on and self._has_asked(vertex, visit):
                    self._ask_again(visit, stale, runs_again=False)
                    way.rechecks.append(visit)
            if name in way.open:
                runs_again = self._mend_visit(vertex, way.open[name], behind=behind or follows_restart)
                restarting |= bit if runs_again and not begins_lap(run, plan, name, way.open[name]) else 0
            self.passed += [
                each for each in failed_visits(run, step) if each not in mended and each not in way.undecided
            ]
            left = (each for each in visits_of(run, step) if each in run.departures and each not in way.undecided)
            self.refusals.update(each for each in left if run.departures[each].refusal)
        self.edges += way.exits_taken_back()
        self._backtracks.append(way.result())
        return bool(way.left) or step_has_finished_work(run, plan, lap.prefix, way.cycle.head)

    def _has_asked(self, vertex: Vertex, visit: str) -> bool:
        return bool(vertex.before or vertex.after or visit in self._gated or self.run.nodes[visit].waits)

    def _mend_visit(self, vertex: Vertex, visit: str, *, behind: bool) -> bool:
        """Return whether it runs again."""
        node, hop = self.run.nodes.get(visit, PENDING), self.run.departures.get(visit)
        stays = node.status in ("completed", "skipped") or (node.handled and (hop is None or bool(hop.targets)))
        # One that a refusal kept from running is rechecked only for its gates.
        stays |= node.status == "cancelled" and not node.attempt and visit in self.run.rechecks
        self._ask_again(visit, behind, runs_again=not stays)
        if not stays:
            self.gates[gate_id("visits", visit)] = behind
            self._restart(vertex, visit, behind, followed=True, item=False)
        return not stays

    def _restart(self, vertex: Vertex, path: str, behind: bool, followed: bool, *, item: bool) -> bool:
        if path not in self.run.nodes:
            return False
        self.restarts.append(path)
        if behind:
            self.stale.append(path)
        kept = False
        if vertex.step.for_each and not item:
            if path in self.run.items:
                self.maps[path] = vertex.step.for_each
            for each in (indexed(path, index) for index in range(len(self.run.items.get(path, ())))):
                if not self.run.nodes.get(each, PENDING).done:
                    kept |= self._restart(vertex, each, behind, followed, item=True)
                    continue
                kept = True
                if followed and each in self._gated:
                    self.regates[path] = behind
        elif vertex.plan:
            kept = self._workflow(vertex.plan, path, behind=behind, followed=followed)
        else:  # A function's earlier rounds are finished work, which came of the item and the state that it had.
            kept = path in self.run.generations and not behind
        if not kept:
            self.unbegun.append(path)
        return kept


def _came_to_nothing(node: Node, hop: Hop) -> bool:
    """Whether a visit failed or was refused without a handler, or was cancelled."""
    if node.status == "failed" and not node.handled:
        return not hop.refusal or not hop.targets
    return not hop.targets and (node.status in ("failed", "cancelled") or hop.refusal == "unhandled")


def _reads_state_to_go_on(vertex: Vertex) -> bool:
    return any(edge.condition for edge in vertex.unrouted) or bool(vertex.route and vertex.route.choose)
