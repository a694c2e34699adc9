"""The rule of approvals, written again apart from the scheduler: what must be on record before a step runs."""

from tests.simulation.graphs import closes, guarded_by, holds_for_gates
from waypost.history.paths import around, indexed, inside, split_index, static
from waypost.history.records import PENDING


def levels(plan, path):
    """From the outside in: each plan on the way to `path`, its prefix, and the name and path of its step on the way."""
    prefix = ""
    for segment in path.split("/"):
        name, *indexes = segment.replace("]", "").split("[")
        if name:
            vertex = plan.vertices[name]
            yield plan, prefix, name, indexed(prefix + name, indexes[0]) if vertex.cycle and indexes else prefix + name
            plan = vertex.plan
        prefix += f"{segment}/"


def has_asked_or_run(run, path):
    return run.nodes.get(path, PENDING).attempt or any(f"{each}:{path}" in run.gates for each in ("before", "visits"))


def guards(plan, run, prefix, name):
    """The name and path of each step whose gates guard this one. Of a step on a cycle, the latest visit counts."""
    for other, vertex in plan.vertices.items():
        if name in guarded_by(plan, other):
            visits = (indexed(prefix + other, number) for number in range(run.visits.get(prefix + other, 0), 0, -1))
            if not vertex.cycle:
                yield other, prefix + other
            elif visit := next((each for each in visits if has_asked_or_run(run, each)), None):
                yield other, visit


def led_here(plan, run, prefix, name, path):
    """The names of the steps that have led to this one, leaving out earlier laps and refusals."""
    found, queue = set(), [(name, path)]
    for each, at in queue:
        for edge in plan.vertices[each].incoming:
            source = prefix + edge.source
            if plan.vertices[edge.source].cycle:
                target = at if plan.vertices[edge.source].cycle is plan.vertices[each].cycle else prefix + each
                led = [v for v, hop in run.departures.items() if split_index(v)[0] == source and target in hop.targets]
                source = led[-1] if led else None
            if source and closes(plan, edge):  # What led to the first lap leads to them all.
                queue.append((each, indexed(prefix + each, split_index(at)[1] - 1)))
            elif source and not edge.on_reject and (edge.source, source) not in queue:
                found.add(edge.source)
                queue.append((edge.source, source))
    return found


def gates_before(plan, run, path):
    """Every gate, as `phase:path`, whose approval the step at `path` rests on."""
    for level, prefix, name, own in levels(plan, path):
        if level.vertices[name].before:
            yield f"before:{own}"
        before = led_here(level, run, prefix, name, own) if any(v.cycle for v in level.vertices.values()) else None
        for other, at in guards(level, run, prefix, name):
            vertex = level.vertices[other]
            if reached(run, at) and (not vertex.cycle or other in before):
                if vertex.cycle:  # A fork asks at the latest visit, even at one that a refusal kept from running.
                    count = run.visits[prefix + other]
                    later = (indexed(prefix + other, number) for number in range(count, split_index(at)[1], -1))
                    at = next((each for each in later if f"after:{each}" in run.gates), at)
                yield from (f"{phase}:{at}" for phase in ("before", "after") if getattr(vertex, phase))


def steps_before(plan, run, path):
    """The steps that `path` follows. A handler does not follow the step that failed."""
    for level, prefix, name, _ in levels(plan, path):
        for other, at in guards(level, run, prefix, name):
            onward = (e.target for e in level.vertices[other].outgoing if holds_for_gates(level, e) and not e.on_error)
            if any(target == name or name in guarded_by(level, target) for target in onward):
                yield at


def reached(run, path):
    """Whether an edge led to the step. One that its engine skipped was reached."""
    node = run.nodes.get(path, PENDING)
    return node.status != "skipped" or node.attempt > 0


def approved(run, gate):
    answer = run.answers.get(run.gates.get(gate))
    return answer is not None and answer.approved


def check_gates(plan, run, path):
    assert run.nodes[path].status == "running"
    for gate in gates_before(plan, run, path):
        assert approved(run, gate), f"{path} ran without {gate}"
    for level, _, name, own in levels(plan, path):
        if level.vertices[name].cycle and split_index(own)[1] % level.max_visits == 0 and f"visits:{own}" in run.gates:
            assert approved(run, f"visits:{own}"), f"{path} ran past max_visits"


def check_inner_gates(plan, run, path):
    """A gate inside a finished step was approved there, or after that step, whichever definition it ran under."""
    causes = {at for level, prefix, name, own in levels(plan, path) for at in _causes(level, run, prefix, name, own)}
    for before in causes.intersection(steps_before(plan, run, path)):
        asked = {static(gate) for gate in run.gates if inside(gate.partition(":")[2], before) and approved(run, gate)}
        for inner, node in run.nodes.items():
            if inside(inner, before) and node.status == "completed":
                if static(inner) not in _static_paths(plan):
                    continue  # It ran under another definition.
                way = list(levels(plan, inner))
                if any(level.vertices[name].cycle for level, _, name, at in way if inside(at, before)):
                    continue  # An earlier lap stays as it ran.
                level, _, name, own = way[-1]
                stand_ins = {static(f"before:{inner}"), *(static(f"after:{outer}") for outer in around(inner))}
                if own == inner and level.vertices[name].before and stand_ins.isdisjoint(asked):
                    assert any(approved(run, f"after:{outer}") for outer in around(inner)), (
                        f"{path} ran without the gate before {inner}"
                    )


def _static_paths(plan, prefix=""):
    for name, vertex in plan.vertices.items():
        yield prefix + name
        if vertex.plan:
            yield from _static_paths(vertex.plan, f"{prefix}{name}/")


def _causes(plan, run, prefix, name, own):
    before = led_here(plan, run, prefix, name, own)
    return [at for other, at in guards(plan, run, prefix, name) if other in before or not plan.vertices[other].cycle]


class Questions:
    """All that a run has ever asked, whatever became of it."""

    def __init__(self, world):
        self._world = world
        self._latest = {}

    def note(self, interrupts):
        for interrupt in filter(None, interrupts):
            phase = interrupt.phase if interrupt.kind == "gate" else interrupt.kind
            self._latest[phase, interrupt.node_name] = interrupt.interrupt_id

    def check(self, run, path):
        for before in steps_before(self._world.workflow.plan, run, path):
            for (phase, asker), asked in self._latest.items():
                if asker == before or inside(asker, before):
                    assert self._cleared(run, phase, asker, asked, before), f"{path} ran without {phase}:{asker}"

    def _cleared(self, run, phase, asker, interrupt_id, before):
        if answer := run.answers.get(interrupt_id):
            caught = phase == "question" and self._world.fate(asker) == "catches"
            return answer.approved or caught or self._may_be_handled_inside(asker, before)
        if interrupt_id in run.interrupts:
            return False
        if run.nodes.get(asker, PENDING).status == "cancelled" and self._may_be_handled_inside(asker, before):
            return True  # It went with its step, which another question's refusal cancelled.
        # It was withdrawn. Then a gate has stood in for it, or a later attempt has done without its step.
        return any(
            approved(run, f"after:{outer}") or (run.nodes.get(outer, PENDING).attempt > 1 and outer in run.outputs)
            for outer in (asker, *around(asker))
        )

    def _may_be_handled_inside(self, asker, before):
        way = (
            level.vertices[name]
            for level, _, name, at in levels(self._world.workflow.plan, asker)
            if inside(at, before)
        )
        return any(vertex.on_reject or vertex.cycle for vertex in way)
