"""Random workflows, each with a fixed fate for every step, gate and condition, and a model of how it must end."""

import operator
import random
import zlib
from dataclasses import dataclass, field

from waypost import (
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowRetryPolicy,
    WorkflowStep,
)
from waypost.history.paths import indexed, prefix_of

LISTS = {"none": [], "one": [0], "three": [0, 1, 2]}


class World:
    """`work` is every leaf's function. A fate depends on the seed and the path alone, never on timing."""

    def __init__(self, seed, work, size=6):
        self.seed = seed
        self._random = random.Random(seed)
        self._work = work
        self._names = (f"s{number}" for number in range(10_000))
        self._misfortune = self._random.choice([0, 0.05, 0.15])
        self.workflow = self._workflow(size, depth=0)
        self.state = {**LISTS, "log": []}

    def chance(self, *about):
        return random.Random(zlib.crc32(repr((self.seed, about)).encode())).random()

    def fate(self, path):
        """broken: always fails. flaky: fails its first attempt. shaky: fails in its container's first attempt."""
        if self.chance("broken", path) < self._misfortune:
            return "broken"
        return ["fine", "fine", "flaky", "shaky", "asks", "sleeps", "pays"][int(self.chance("fate", path) * 7)]

    def approves(self, path, phase):
        return self.chance("approves", path, phase) >= self._misfortune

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
            "interrupt_before": [step.name for step in steps if draw.random() < 0.15],
            "interrupt_after": [step.name for step in steps if draw.random() < 0.1],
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
            error_policy=draw.choice(["fail_fast", "continue", "capture"]),
            retry_policy=draw.choice([None, WorkflowRetryPolicy(2, backoff_ms=draw.choice([0, 2]))]),
            timeout_ms=draw.choice([None, 10**9]),
            for_each=draw.choice(list(LISTS)) if draw.random() < 0.2 else None,
            max_concurrency=draw.choice([1, 2, 16]),
            max_failures=draw.choice([0, 1]),
        )


@dataclass
class Model:
    """The rules, written again as plainly as can be. `statuses` leaves out whatever timing may decide."""

    world: World
    statuses: dict = field(default_factory=dict)
    timing_decides: bool = False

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
            if any(edge.source in blocked for edge in vertex.incoming):
                status = "cancelled"
            elif vertex.incoming and not any(map(taken, vertex.incoming)):
                status = "skipped"
            elif vertex.before and not world.approves(path, "before"):
                status = "cancelled"
            else:
                status = (self._items if vertex.step.for_each else self._one)(vertex, path, statuses)
            statuses[path] = status
            aborted |= status == "failed" and vertex.step.error_policy == "fail_fast" and not vertex.has_handler
            if status == "cancelled" or (status != "skipped" and vertex.after and not world.approves(path, "after")):
                blocked.add(name)
        for name, vertex in plan.vertices.items():
            if statuses[prefix + name] == "failed":
                handlers = [edge for edge in vertex.outgoing if edge.on_error]
                undecided = [e for e in handlers if {s.source for s in plan.vertices[e.target].incoming} & blocked]
                failed |= not undecided and not any(map(taken, handlers))
        return failed, bool(blocked), aborted

    def _one(self, vertex, path, statuses):
        if vertex.plan is None:
            fate = self.world.fate(path)
            refused = fate == "asks" and not self.world.approves(path, "question")
            return "cancelled" if refused else "failed" if fate == "broken" else "completed"
        failed, refused, aborted = self._workflow(vertex.plan, path, statuses)
        # Which comes first, a refusal or the failure that ends all waiting, is a race.
        self.timing_decides |= refused and (aborted or vertex.step.retry_policy is not None)
        return "cancelled" if refused else "failed" if failed else "completed"

    def _items(self, vertex, path, statuses):
        inner = {}
        for index in LISTS[vertex.step.for_each]:
            inner[indexed(path, index)] = self._one(vertex, indexed(path, index), inner)
        ends = [inner[indexed(path, index)] for index in LISTS[vertex.step.for_each]]
        if ends.count("failed") > vertex.step.max_failures:
            self.timing_decides |= "cancelled" in ends
            return "failed"
        statuses |= inner
        return "cancelled" if "cancelled" in ends else "completed"


def gates_before(plan, path):
    """Every gate, as `phase:path`, that stands between the start of its graph and the step at `path`."""
    prefix = ""
    for segment in path.split("/"):
        name = segment.partition("[")[0]
        if name:
            behind, queue = set(), [name]
            for each in queue:
                sources = {edge.source for edge in plan.vertices[each].incoming} - behind
                behind |= sources
                queue += sources
            for each in (name, *behind):
                if plan.vertices[each].before:
                    yield f"before:{prefix}{each}"
                if plan.vertices[each].after and each != name:
                    yield f"after:{prefix}{each}"
            plan = plan.vertices[name].plan
        prefix += f"{segment}/"


def check_start(plan, run, path):
    """What must be on record before a step runs."""
    assert run.nodes[path].status == "running"
    for gate in gates_before(plan, path):
        if run.nodes.get(gate.partition(":")[2], run.nodes[path]).status != "skipped":
            assert run.answers[run.gates[gate]].approved, f"{path} ran without {gate}"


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
