"""The rules, written again as plainly as can be: how a world must end, whatever the order of events."""

from dataclasses import dataclass, field

from tests.simulation.graphs import components, guarded_by
from tests.simulation.worlds import ASKING, LISTS, World
from waypost.history.paths import indexed, prefix_of


@dataclass
class Model:
    """`statuses` leaves out whatever timing may decide."""

    world: World
    statuses: dict = field(default_factory=dict)
    timing_decides: bool = False
    refusals: int = 0  # So far, whether or not they were caught or handled.

    def status(self):
        failed, refused, _ = self.workflow(self.world.workflow.plan, "", self.statuses, None)
        return "failed" if failed else "cancelled" if refused else "completed"

    def workflow(self, plan, path, statuses, iteration):
        loop, inner = plan.loop, {}
        laps = [None] if not loop else range(1, min(loop.max_iterations, 2 if loop.stop_condition else 9) + 1)
        failed = refused = aborted = False
        for lap in laps:
            if not (refused or aborted):
                graph = Graph(self, plan, prefix_of(indexed(path, lap) if lap else path), inner, lap or iteration)
                lap_failed, refused, aborted = graph.run()
                failed |= lap_failed
        if not aborted:
            statuses |= inner
        return failed, refused, aborted

    def approves(self, path, phase):
        approved = self.world.approves(path, phase)
        self.refusals += not approved
        return approved

    def one(self, vertex, path, statuses, iteration):
        if vertex.step.executor_ref:
            return "skipped"
        if vertex.plan is None:
            fate = self.world.fate(path)
            refused = fate in ASKING and not self.approves(path, "question")
            self.timing_decides |= refused and fate == "gives up"
            if refused and fate != "catches":
                return "cancelled"
            return "failed" if fate in ("broken", "stumbles", "gives up") else "completed"
        refusals = self.refusals
        failed, refused, aborted = self.workflow(vertex.plan, path, statuses, iteration)
        # Which comes first, a refusal or the failure that ends all waiting, is a race.
        self.timing_decides |= self.refusals > refusals and (aborted or vertex.step.retry_policy is not None)
        return "cancelled" if refused else "failed" if failed else "completed"

    def items(self, vertex, path, statuses, iteration):
        inner, refusals = {}, self.refusals
        for index in LISTS[vertex.step.for_each]:
            inner[indexed(path, index)] = self.one(vertex, indexed(path, index), inner, iteration)
        ends = [inner[indexed(path, index)] for index in LISTS[vertex.step.for_each]]
        if ends.count("failed") > vertex.step.max_failures:
            self.timing_decides |= self.refusals > refusals
            return "failed"
        statuses |= inner
        return "cancelled" if "cancelled" in ends else "completed"


class Graph:
    """One pass through a graph, a step at a time. A cycle is a loop of laps, and so is each cycle inside it."""

    def __init__(self, model, plan, prefix, statuses, iteration):
        self.model, self.plan, self.prefix, self.statuses, self.iteration = model, plan, prefix, statuses, iteration
        self.due = set(plan.entrypoints)
        self.led_by = {name: [] for name in plan.names}
        self.visits = dict.fromkeys(plan.names, 0)
        self.refusals = {}  # Those that stand, by step: whether it took an edge.
        self.stopped = set()  # Steps whose latest visit was refused at max_visits.
        self.failures = []  # Each with its step, and the edges that it took.
        self.aborted = False

    def run(self):
        for names, head in components(self.plan, self.plan.names):
            if head:
                self.due -= {name for name in names if self.led_by[name] and all(map(self._is_held, self.led_by[name]))}
                self._cycle(names, head)
            else:
                self._step(names[0], self.prefix + names[0], self.iteration)
        failed = any(not self._is_made_up_for(vertex, taken) for vertex, taken in self.failures)
        refused = any(not self._is_handled(name, taken) for name, taken in self.refusals.items())
        return failed, refused, self.aborted

    def _cycle(self, names, head):
        while self.due.intersection(names):
            for inner, inner_head in components(self.plan, names, without_edges_to=head):
                if inner_head:
                    self._cycle(inner, inner_head)
                elif (name := inner[0]) in self.due:
                    self.visits[name] += 1
                    self._step(name, indexed(self.prefix + name, self.visits[name]), self.visits[name])

    def _is_barred(self, name):
        return any(name in guarded_by(self.plan, other) for other in self.refusals)

    def _is_held(self, edge):
        """Whether a refusal has come in the way of an edge that an earlier visit took."""
        return not edge.on_reject and (edge.source in self.refusals or self._is_barred(edge.source))

    def _is_never_decided(self, edge):
        """Off the cycles, the edges into a step that a refusal guards."""
        return not self.plan.vertices[edge.source].cycle and not edge.routed and self._is_barred(edge.target)

    def _is_made_up_for(self, vertex, taken):
        handlers = [edge for edge in vertex.outgoing if edge.on_error]
        to_steps = [edge for edge in handlers if not self.plan.vertices[edge.target].cycle]
        return bool(handlers and taken) or any(map(self._is_never_decided, to_steps))

    def _is_handled(self, name, taken):
        return any(self.plan.vertices[edge.target].cycle or not self._is_never_decided(edge) for edge in taken)

    def _step(self, name, path, iteration):
        vertex, is_due = self.plan.vertices[name], name in self.due
        self.due.discard(name)
        if self._is_barred(name):
            self.statuses[path] = "cancelled"
            self.stopped.discard(name)
        elif not is_due:
            self.statuses[path] = "skipped"
        elif vertex.cycle and not self._may_go_on(name, path, iteration):
            self.statuses[path], self.refusals[name] = "cancelled", []
        else:
            self._work(vertex, path, iteration)

    def _may_go_on(self, name, path, visit):
        asks = visit % self.plan.max_visits == 0 or name in self.stopped
        self.stopped.discard(name)
        if asks and not self.model.approves(path, "visits"):
            self.stopped.add(name)
        return name not in self.stopped

    def _work(self, vertex, path, iteration):
        model, world, name = self.model, self.model.world, vertex.step.name
        if vertex.before and not model.approves(path, "before"):
            status = "cancelled"
        else:
            status = (model.items if vertex.step.for_each else model.one)(vertex, path, self.statuses, iteration)
        self.statuses[path] = status
        handled = status == "failed" and vertex.has_handler
        self.aborted |= status == "failed" and vertex.step.error_policy == "fail_fast" and not handled
        refused = status == "cancelled" or (vertex.after is not None and not model.approves(path, "after"))

        def is_taken(edge):
            if (edge.on_reject, edge.on_error) != (refused, handled and not refused):
                return False
            if status == "skipped" and not refused:
                return False
            if edge.routed:
                has_choice = vertex.route.choose or status == "completed"
                return has_choice and edge.target in world.chooses(name, vertex.route.targets, iteration)
            return not edge.condition or world.takes(name, edge.target, iteration)

        taken = [edge for edge in vertex.outgoing if is_taken(edge)]
        for edge in taken:
            self.due.add(edge.target)
            self.led_by[edge.target].append(edge)
        if refused:
            self.refusals[name] = taken
        elif status == "completed" or vertex.before or vertex.after:
            self.refusals.pop(name, None)
        if status == "failed":
            self.failures.append((vertex, taken))


def check_end(world, run):
    model = Model(world)
    status = model.status()
    passed_over = any(node.status == "skipped" and node.failure for node in run.nodes.values())  # By a loop's retry.
    if not (model.timing_decides or passed_over):
        assert {path: run.nodes[path].status for path in model.statuses if path in run.nodes} == model.statuses
        assert run.status == status
        if status != "failed":
            assert {visit for visit in run.arrivals if "/" not in visit} <= model.statuses.keys()
    check_closed(run)


def check_closed(run):
    assert not run.interrupts
    assert not [path for path, node in run.nodes.items() if node.status in ("running", "suspended")]
    log = run.state["log"]
    assert len(log) == len(set(log)), "a step's write was applied twice"
    assert all(run.nodes[path].status == "completed" for path in log)
