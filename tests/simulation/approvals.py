"""The rule of approvals, written again apart from the scheduler: what must be on record before a step runs."""

from waypost.history.paths import around, inside, static
from waypost.history.records import PENDING


def levels(plan, path):
    """From the outside in: each plan on the way to `path`, its prefix, and the step in it that the way goes through."""
    prefix = ""
    for segment in path.split("/"):
        if name := segment.partition("[")[0]:
            yield plan, prefix, name
            plan = plan.vertices[name].plan
        prefix += f"{segment}/"


def leading_to(plan, name):
    behind, queue = set(), [name]
    for each in queue:
        sources = {edge.source for edge in plan.vertices[each].incoming} - behind
        behind |= sources
        queue += sources
    return behind


def gates_before(plan, path):
    """Every gate, as `phase:path`, that stands between the start of its graph and the step at `path`."""
    for level, prefix, name in levels(plan, path):
        for each in (name, *leading_to(level, name)):
            if level.vertices[each].before:
                yield f"before:{prefix}{each}"
            if level.vertices[each].after and each != name:
                yield f"after:{prefix}{each}"


def steps_before(plan, path):
    """The steps that `path` follows, each with its vertex. A handler does not follow the step that failed."""
    for level, prefix, name in levels(plan, path):
        behind = leading_to(level, name)
        for each in behind:
            if any(not edge.on_error and edge.target in (name, *behind) for edge in level.vertices[each].outgoing):
                yield prefix + each, level.vertices[each]


def reached(run, path):
    """Whether an edge led to the step. One that its engine skipped was reached."""
    node = run.nodes.get(path, PENDING)
    return node.status != "skipped" or node.attempt > 0


def approved(run, gate):
    answer = run.answers.get(run.gates.get(gate))
    return answer is not None and answer.approved


def check_gates(plan, run, path):
    assert run.nodes[path].status == "running"
    for gate in gates_before(plan, path):
        if reached(run, gate.partition(":")[2]):
            assert approved(run, gate), f"{path} ran without {gate}"


def check_inner_gates(plan, run, path):
    """A gate inside a finished step was approved there, or after that step, whichever definition it ran under."""
    for before, _ in steps_before(plan, path):
        asked = {static(gate) for gate in run.gates if inside(gate.partition(":")[2], before) and approved(run, gate)}
        for inner, node in run.nodes.items():
            if inside(inner, before) and node.status == "completed" and not inner.endswith("]"):
                *_, (level, _, name) = levels(plan, inner)
                if level.vertices[name].before and static(f"before:{inner}") not in asked:
                    assert any(approved(run, f"after:{outer}") for outer in around(inner)), (
                        f"{path} ran without the gate before {inner}"
                    )


class Questions:
    """All that a run has ever asked, whatever became of it."""

    def __init__(self, world):
        self._world = world
        self._latest = {}

    def note(self, interrupts):
        for interrupt in filter(None, interrupts):
            phase = interrupt.phase if interrupt.kind == "gate" else "question"
            self._latest[phase, interrupt.node_name] = interrupt.interrupt_id

    def check(self, run, path):
        earlier = [before for before, _ in steps_before(self._world.workflow.plan, path)]
        for (phase, asker), interrupt_id in self._latest.items():
            if any(asker == before or inside(asker, before) for before in earlier):
                assert self._cleared(run, phase, asker, interrupt_id), f"{path} ran without {phase}:{asker}"

    def _cleared(self, run, phase, asker, interrupt_id):
        if answer := run.answers.get(interrupt_id):
            return answer.approved or (phase == "question" and self._world.fate(asker) == "catches")
        if interrupt_id in run.interrupts:
            return False
        # It was withdrawn. Then a gate has stood in for it, or a later attempt has done without its step.
        return any(
            approved(run, f"after:{outer}") or (run.nodes.get(outer, PENDING).attempt > 1 and outer in run.outputs)
            for outer in (asker, *around(asker))
        )
