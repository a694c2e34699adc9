"""Random workflows, each with a fixed fate for every step, gate and condition."""

import contextlib
import operator
import random
import re
import zlib

from waypost import (
    CallbackWorkflowAdapter,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    ValidationError,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowRetryPolicy,
    WorkflowRoute,
    WorkflowStep,
    WorkflowStepOutcome,
)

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
            return self.approves(path, interrupt.kind)
        vertex = locate(self.workflow.plan, path)[0]
        is_item = path.rpartition("/")[2].count("[") > bool(vertex.cycle)
        return is_item or not getattr(vertex, interrupt.phase) or self.approves(path, interrupt.phase)

    def takes(self, source, target, iteration):
        """Steps are numbered, and no choice leads back from a third visit."""
        leads_back = _number(target) <= _number(source)
        return self.chance("takes", source, target, str(iteration)) < 0.6 and not (leads_back and (iteration or 0) >= 3)

    def chooses(self, source, targets, iteration):
        return [target for target in targets if self.takes(source, target, iteration)]

    def output(self, vertex, path, iteration):
        return self.chooses(vertex.step.name, vertex.route.targets, iteration) if _routes_by_output(vertex) else [path]

    def fails(self, vertex, path, attempt, holder, holder_attempt):
        fate = self.fate(path)
        if fate == "flaky":
            return attempt == 1 and vertex.step.retry_policy is not None
        if fate == "shaky" and holder and holder.step.retry_policy and not vertex.step.for_each:
            return holder_attempt == 1 and not vertex.has_handler and not _routes_by_output(vertex)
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
        kind = draw.choice(["graph", "graph", "graph", "chain", "fan", "loop", "cycles", "cycles", "cycles"])
        if kind == "cycles" or (depth == 0 and self.seed % 3 == 0):
            return self._with_cycles(options)
        if kind == "loop":
            stop = draw.choice([None, lambda result: result.step_results[-1].iteration == 2])
            return LoopAgent(max_iterations=draw.randint(1, 3), stop_condition=stop, **options)
        if kind != "graph":
            return (SequentialAgent if kind == "chain" else ParallelAgent)(**options)
        edges = [
            WorkflowEdge(
                source.name,
                target.name,
                self._condition if draw.random() < 0.3 else None,
                on_error=draw.random() < 0.12,
            )
            for index, target in enumerate(steps)
            for source in steps[:index]
            if draw.random() < 0.45
        ]
        return WorkflowGraph(edges=edges, **options)

    def _condition(self, ctx):
        return self.takes(ctx.source, ctx.target, ctx.iteration)

    def _with_cycles(self, options):
        """Also with routes and rejections. Its cycles may nest, overlap, and be entered in the middle."""
        draw, steps = self._random, options["steps"]
        back = draw.choice([0, 0.2, 0.35, 0.5])
        while True:
            edges = []
            for index, step in enumerate(steps):
                sources = [each for each in steps[:index] if draw.random() < 0.35] or steps[:index][-1:]
                edges += [self._edge(source, step, plain=0.6) for source in sources]
                edges += [self._edge(source, step, plain=0) for source in steps[index:] if draw.random() < back]
            for step in steps:
                arms = [edge for edge in edges if edge.source == step.name and not (edge.on_error or edge.on_reject)]
                if arms and draw.random() < 0.4:
                    edges = [*(edge for edge in edges if edge not in arms), self._route(step, [e.target for e in arms])]
            with contextlib.suppress(ValidationError):  # A handler that its own refusal guards.
                return WorkflowGraph(
                    edges=edges, entrypoints=[steps[0].name], max_visits=draw.choice([2, 100, 100]), **options
                )

    def _edge(self, source, target, plain):
        draw = self._random
        kind = draw.choice([{}] * 5 + [{"on_error": True}] + [{"on_reject": True}] * 2)
        always = draw.random() < (0.8 if kind else plain)
        return WorkflowEdge(source.name, target.name, None if always else self._condition, **kind)

    def _route(self, step, targets):
        if step.nested or step.for_each or self._random.random() < 0.5:
            return WorkflowRoute(step.name, targets, lambda ctx: self.chooses(ctx.source, targets, ctx.iteration))
        return WorkflowRoute(step.name, targets)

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


def _number(name):
    return int(re.sub(r"\D", "", name))


def _routes_by_output(vertex):
    return vertex.route is not None and vertex.route.choose is None


def locate(plan, path):
    """The step at a path, and the nested workflow that holds it, with that one's path."""
    vertex = holder = None
    for segment in path.split("/"):
        if name := segment.partition("[")[0]:
            holder, vertex = vertex, (vertex.plan if vertex else plan).vertices[name]
    holder_path = path.rpartition("/")[0]
    return vertex, holder, holder_path.rpartition("[")[0] if holder and holder.plan.loop else holder_path
