"""Making a run's unfinished work start afresh: for a fork, a retry, or a nested workflow's next attempt."""

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.errors import WorkflowConflictError
from waypost.history.paths import indexed
from waypost.history.records import PENDING, Header, Node
from waypost.history.run import Change, Run
from waypost.history.snapshot import clone
from waypost.history.usage import NO_USAGE
from waypost.history.values import JsonObject
from waypost.scheduler.reading import prefixes


class _Survey:
    """What is left to do in a run, found by walking its plan."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.restarts: list[str] = []
        self.unbegun: list[str] = []  # Those restarts that have no finished work inside.
        self.stale: list[str] = []  # Restarts behind another restart, whose writes they must see.
        self.edges: list[str] = []
        self.gates: list[str] = []  # Those that guard something that is left to do.
        self.regates: list[str] = []
        self.handlers: list[str] = []

    def workflow(self, plan: Plan, path: str, *, behind: bool = False, followed: bool = False) -> bool:
        """Return whether anything in it stays. `followed` says that work after it is left to do."""
        laps = list(prefixes(self.run, plan, path))
        kept = False
        for prefix in laps:
            restarts = len(self.restarts)
            latest = prefix == laps[-1]
            kept |= self._graph(plan, prefix, behind, latest and (followed or plan.loop is not None))
            behind = behind or len(self.restarts) > restarts
        return kept

    def _graph(self, plan: Plan, prefix: str, behind: bool, followed: bool) -> bool:
        run = self.run
        again: dict[str, bool] = {}
        after_restart: dict[str, bool] = {}
        for name in plan.order:
            vertex, node = plan.vertices[name], run.nodes.get(prefix + name, PENDING)
            after_restart[name] = any(again[edge.source] or after_restart[edge.source] for edge in vertex.incoming)
            # A failure whose `on_error` edges were all left untaken was not handled after all.
            verdicts = [run.edges.get(prefix + edge.id) for edge in vertex.outgoing if edge.on_error]
            stays = node.status == "completed" or (node.handled and set(verdicts) != {False})
            again[name] = not stays and (node.status != "skipped" or after_restart[name])
            if node.attempt and any(edge.on_error and run.edges.get(prefix + edge.id) for edge in vertex.incoming):
                self.handlers.append(prefix + name)

        kept = False
        leads_on: dict[str, bool] = {}
        for name in reversed(plan.order):
            vertex, path = plan.vertices[name], prefix + name
            leads_on[name] = followed or any(again[edge.target] or leads_on[edge.target] for edge in vertex.outgoing)
            if again[name] or leads_on[name]:
                self.gates += [f"before:{path}", f"after:{path}"]
            if again[name]:
                if after_restart[name]:
                    self.edges += [prefix + edge.id for edge in vertex.incoming]
                kept |= self._restart(vertex, path, behind or after_restart[name], leads_on[name], item=False)
            elif run.nodes[path].attempt:
                kept = True
                if leads_on[name] and vertex.plan and not vertex.step.for_each and self._gated(vertex.plan, path):
                    self.regates.append(path)
        return kept

    def _restart(self, vertex: Vertex, path: str, behind: bool, followed: bool, *, item: bool) -> bool:
        if path not in self.run.nodes:
            return False
        self.restarts.append(path)
        if behind:
            self.stale.append(path)
        kept = False
        if vertex.step.for_each and not item:
            for index in range(len(self.run.items.get(path, ()))):
                if self.run.nodes.get(indexed(path, index), PENDING).done:
                    kept = True
                else:
                    kept |= self._restart(vertex, indexed(path, index), behind, followed, item=True)
        elif vertex.plan:
            kept = self.workflow(vertex.plan, path, behind=behind, followed=followed)
        if not kept:
            self.unbegun.append(path)
        return kept

    def _gated(self, plan: Plan, path: str) -> bool:
        """Whether a finished nested workflow passed a gate, in its last lap if it has laps."""
        *_, prefix = "", *prefixes(self.run, plan, path)
        return any(
            f"before:{prefix}{name}" in self.run.gates
            or f"after:{prefix}{name}" in self.run.gates
            or (vertex.plan and not vertex.step.for_each and self._gated(vertex.plan, prefix + name))
            for name, vertex in plan.vertices.items()
        )


def restart_inside(run: Run, plan: Plan, path: str, change: Change) -> None:
    """Have `change` restart what failed or did not finish in a nested workflow. Keys and approvals stay."""
    survey = _Survey(run)
    survey.workflow(plan, path)
    change.nodes = {inner: Node(key=run.nodes[inner].key) for inner in survey.restarts}
    change.edges = dict.fromkeys(survey.edges)
    change.drop_views = tuple(survey.stale)


def retried(source: Run, plan: Plan, header: Header) -> Run:
    """A failed run again, with its step keys, recorded effects and approvals."""
    survey = _Survey(source)
    survey.workflow(plan, "")
    if survey.handlers:
        raise WorkflowConflictError(
            f"Run {source.run_id} cannot be retried: its error handler {survey.handlers[0]!r} has run, and may have "
            "undone finished work. Fork it from an earlier checkpoint, or start a new run.",
            run_id=source.run_id,
        )
    run = _restarted(source, header, survey)
    run.nodes |= {path: Node(key=source.nodes[path].key) for path in survey.restarts}
    for path in survey.stale:
        run.views.pop(path, None)
    return run


def forked(source: Run, plan: Plan, header: Header, state_updates: JsonObject) -> Run:
    """A new run from this point. What has not finished owes nothing to the source, not even an approval."""
    survey = _Survey(source)
    survey.workflow(plan, "")
    run = _restarted(source, header, survey)
    run.views, run.records = {}, {}
    run.regates |= dict.fromkeys(survey.regates)
    for path in survey.restarts:
        run.nodes[path] = PENDING
    for path in survey.unbegun:
        for table in (run.items, run.private, run.writers):
            table.pop(path, None)

    refused = [gate for gate, asked in run.gates.items() if asked in run.answers and not run.answers[asked].approved]
    restarts, gates = set(survey.restarts), {run.gates.pop(gate, None) for gate in survey.gates + refused}
    for answer in source.answers.values():
        if answer.interrupt_id in gates or answer.path in restarts:
            del run.answers[answer.interrupt_id]
            for key in (answer.interrupt_id, answer.path, f"step:{answer.path}"):
                run.resume_values.pop(key, None)
    for answer in run.answers.values():
        if answer.approved:
            run.resume_values[answer.path] = answer.value

    run.state |= state_updates
    for state in run.private.values():
        state |= {key: value for key, value in state_updates.items() if key != "item"}
    run.usage, run.step_usage, run.budget = NO_USAGE, {}, None
    return run


def _restarted(source: Run, header: Header, survey: _Survey) -> Run:
    run = replace(
        clone(source),
        header=header,
        sequence=-1,
        status="running",
        due_at_ms=None,
        failure=None,
        stop_reason=None,
        owner=None,
        owned=False,
        takeovers=0,
        schema_version=2,
        interrupts={},
        trace=[],
        last=None,
    )
    for edge_id in survey.edges:
        run.edges.pop(edge_id, None)
    for path in survey.stale:
        run.ready.pop(path, None)
    return run
