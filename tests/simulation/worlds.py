"""Random workflows, each with a fixed fate for every step, gate and condition, and a model of how it must end."""

import operator
import random
import zlib
from dataclasses import dataclass, field

from waypost import (
    CallbackWorkflowAdapter,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowStepOutcome,
)
from waypost.history.paths import indexed, prefix_of

LISTS = {"none": [], "one": [0], "three": [0, 1, 2]}

FATES = {
    "fine": 6,
    "flaky": 3,  # Fails its first attempt.
    "shaky": 3,  # Fails in its container's first attempt.
    "sleeps": 3,
    "pays": 3,
    "asks": 3,
    "catches": 1,  # Asks, and goes on from a refusal.
    "forgets": 1,  # Asks, and its replay returns before it gets to the answer.
    "stumbles": 1,  # Asks, and its replay fails before it gets to the answer.
    "gives up": 1,  # Asks while it sleeps, and fails when either ends.
}
ASKING = ("asks", "catches", "forgets", "stumbles", "gives up")


class World:
    """`work` is every leaf's function. A fate depends on the seed and the path alone, never on timing.

    Worlds that differ only in their `version` have the same steps and edges, and other gates.
    """

    def __init__(self, seed, work, size=6, version=1):
        self.seed, self.version = seed, version
        self._random = random.Random(seed)
        self._work = work
        self._names = (f"s{number}" for number in range(10_000))
        self._misfortune = self._random.choice([0, 0.05, 0.15])
        self._distrust = self._random.choice([0, 0.05, 0.15, 0.3])
        skips = CallbackWorkflowAdapter("skips", lambda sent: WorkflowStepOutcome.for_request(sent, status="skipped"))
        self.workflow = self._workflow(size, depth=0).with_adapter(skips)
        self.state = {**LISTS, "log": []}

    def chance(self, *about):
        return random.Random(zlib.crc32(repr((self.seed, about)).encode())).random()

    def fate(self, path):
        if self.chance("broken", path) < self._misfortune:
            return "broken"
        fates = [fate for fate, weight in FATES.items() for _ in range(weight)]
        return fates[int(self.chance("fate", path) * len(fates))]

    def approves(self, path, phase):
        return self.chance("approves", path, phase) >= self._distrust

    def answer(self, interrupt):
        """A gate that the definition does not have stands in for other questions, and is approved."""
        path = interrupt.node_name
        if interrupt.kind != "gate":
            return self.approves(path, "question")
        drawn = not path.endswith("]") and getattr(locate(self.workflow.plan, path)[0], interrupt.phase)
        return not drawn or self.approves(path, interrupt.phase)

    def takes(self, source, target):
        return self.chance("takes", source, target) < 0.6

    def fails(self, vertex, path, attempt, holder, holder_attempt):
        fate = self.fate(path)
        if fate == "flaky":
            return attempt == 1 and vertex.step.retry_policy is not None
        if fate == "shaky" and holder and holder.step.retry_policy and not vertex.step.for_each:
            return holder_attempt == 1 and not vertex.has_handler
        return fate == "broken"

    def _workflow(self, size, depth):
        draw = self._random
        steps = [self._step(size, depth) for _ in range(draw.randint(1, size))]
        options = {
            "name": next(self._names),
            "steps": steps,
            "definition_version": str(self.version),
            "interrupt_before": [
                step.name for step in steps if self.chance("before", step.name, str(self.version)) < 0.15
            ],
            "interrupt_after": [
                step.name for step in steps if self.chance("after", step.name, str(self.version)) < 0.1
            ],
            "max_concurrency": draw.choice([None, None, 1, 2]),
            "reducers": {"log": operator.add},
        }
        kind = draw.choice(["graph", "graph", "graph", "chain", "fan", "loop"])
        if kind == "loop":
            stop = draw.choice([None, lambda result: result.step_results[-1].iteration == 2])
            return LoopAgent(max_iterations=draw.randint(1, 3), stop_condition=stop, **options)
        if kind != "graph":
            return (SequentialAgent if kind == "chain" else ParallelAgent)(**options)
        edges = [
            WorkflowEdge(
                source.name,
                target.name,
                (lambda ctx: self.takes(ctx.source, ctx.target)) if draw.random() < 0.3 else None,
                on_error=draw.random() < 0.12,
            )
            for index, target in enumerate(steps)
            for source in steps[:index]
            if draw.random() < 0.45
        ]
        return WorkflowGraph(edges=edges, **options)

    def _step(self, size, depth):
        draw, name = self._random, next(self._names)
        nests = depth < 2 and draw.random() < 0.25
        return WorkflowStep(
            name,
            self._workflow(max(size // 2, 2), depth + 1) if nests else self._work,
            output_key=name,
            executor_ref="skips" if not nests and draw.random() < 0.12 else None,
            error_policy=draw.choice(["fail_fast", "continue", "capture"]),
            retry_policy=draw.choice([None, WorkflowRetryPolicy(2, backoff_ms=draw.choice([0, 2]))]),
            timeout_ms=draw.choice([None, 10**9]),
            for_each=draw.choice(list(LISTS)) if draw.random() < 0.2 else None,
            max_concurrency=draw.choice([1, 2, 16]),
            max_failures=draw.choice([0, 1]),
        )


def locate(plan, path):
    """The step at a path, and the nested workflow that holds it, with that one's path."""
    vertex = holder = None
    for segment in path.split("/"):
        if name := segment.partition("[")[0]:
            holder, vertex = vertex, (vertex.plan if vertex else plan).vertices[name]
    holder_path = path.rpartition("/")[0]
    return vertex, holder, holder_path.rpartition("[")[0] if holder and holder.plan.loop else holder_path


@dataclass
class Model:
    """The rules, written again as plainly as can be. `statuses` leaves out whatever timing may decide."""

    world: World
    statuses: dict = field(default_factory=dict)
    timing_decides: bool = False
    refusals: int = 0  # Of questions inside steps, caught or not.

    def status(self):
        plan = self.world.workflow.plan
        failed, refused, _ = self._workflow(plan, "", self.statuses)
        return "failed" if failed else "cancelled" if refused else "completed"

    def _workflow(self, plan, path, statuses):
        loop, inner = plan.loop, {}
        laps = [None] if not loop else range(1, min(loop.max_iterations, 2 if loop.stop_condition else 9) + 1)
        failed = refused = aborted = False
        for lap in laps:
            if not (refused or aborted):
                lap_failed, refused, aborted = self._graph(plan, prefix_of(indexed(path, lap) if lap else path), inner)
                failed |= lap_failed
        if not aborted:
            statuses |= inner
        return failed, refused, aborted

    def _graph(self, plan, prefix, statuses):
        world, blocked, failed, aborted = self.world, set(), False, False

        def taken(edge):
            status = statuses[prefix + edge.source]
            handled = status == "failed" and plan.vertices[edge.source].has_handler
            holds = not edge.condition or world.takes(edge.source, edge.target)
            return status != "skipped" and edge.on_error == handled and holds

        for name in plan.order:
            vertex, path = plan.vertices[name], prefix + name
            unreached = False
            if any(edge.source in blocked for edge in vertex.incoming):
                status = "cancelled"
            elif unreached := (vertex.incoming and not any(map(taken, vertex.incoming))):
                status = "skipped"
            elif vertex.before and not world.approves(path, "before"):
                status = "cancelled"
            else:
                status = (self._items if vertex.step.for_each else self._one)(vertex, path, statuses)
            statuses[path] = status
            aborted |= status == "failed" and vertex.step.error_policy == "fail_fast" and not vertex.has_handler
            if status == "cancelled" or (not unreached and vertex.after and not world.approves(path, "after")):
                blocked.add(name)
        for name, vertex in plan.vertices.items():
            if statuses[prefix + name] == "failed":
                handlers = [edge for edge in vertex.outgoing if edge.on_error]
                undecided = [e for e in handlers if {s.source for s in plan.vertices[e.target].incoming} & blocked]
                failed |= not undecided and not any(map(taken, handlers))
        return failed, bool(blocked), aborted

    def _one(self, vertex, path, statuses):
        if vertex.step.executor_ref:
            return "skipped"
        if vertex.plan is None:
            fate = self.world.fate(path)
            refused = fate in ASKING and not self.world.approves(path, "question")
            self.timing_decides |= refused and fate == "gives up"
            self.refusals += refused
            if refused and fate != "catches":
                return "cancelled"
            return "failed" if fate in ("broken", "stumbles", "gives up") else "completed"
        refusals = self.refusals
        failed, refused, aborted = self._workflow(vertex.plan, path, statuses)
        # Which comes first, a refusal or the failure that ends all waiting, is a race.
        self.timing_decides |= (refused or self.refusals > refusals) and (
            aborted or vertex.step.retry_policy is not None
        )
        return "cancelled" if refused else "failed" if failed else "completed"

    def _items(self, vertex, path, statuses):
        inner, refusals = {}, self.refusals
        for index in LISTS[vertex.step.for_each]:
            inner[indexed(path, index)] = self._one(vertex, indexed(path, index), inner)
        ends = [inner[indexed(path, index)] for index in LISTS[vertex.step.for_each]]
        if ends.count("failed") > vertex.step.max_failures:
            self.timing_decides |= "cancelled" in ends or self.refusals > refusals
            return "failed"
        statuses |= inner
        return "cancelled" if "cancelled" in ends else "completed"


def check_end(world, run):
    model = Model(world)
    status = model.status()
    passed_over = any(node.status == "skipped" and node.failure for node in run.nodes.values())  # By a loop's retry.
    if not (model.timing_decides or passed_over):
        assert run.status == status
        assert {path: run.nodes[path].status for path in model.statuses} == model.statuses
    assert not run.interrupts
    assert not [path for path, node in run.nodes.items() if node.status in ("running", "suspended")]
    log = run.state["log"]
    assert len(log) == len(set(log)), "a step's write was applied twice"
    assert all(run.nodes[path].status == "completed" for path in log)
