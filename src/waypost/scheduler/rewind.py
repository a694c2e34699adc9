"""Making a run's unfinished work start afresh: for a fork, a retry, or a nested workflow's next attempt."""

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.definition.steps import WorkflowEdge
from waypost.errors import WorkflowConflictError
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.paths import around, gate_id, indexed, split_gate, suspension_key
from waypost.history.records import PENDING, Header, Node
from waypost.history.run import Run
from waypost.history.tables import for_fork, for_retry
from waypost.history.values import JsonObject
from waypost.scheduler.edits import alters, hide_from_edges, update_state, with_edited_lists
from waypost.scheduler.queries import prefixes


def gated_steps(run: Run) -> set[str]:
    """The nested workflows, maps and items in which a gate has asked."""
    return {outer for gate in run.gates for outer in around(split_gate(gate)[1])}


def _arms(source: Vertex) -> list[WorkflowEdge]:
    return [edge for edge in source.outgoing if edge.condition]


class _Survey:
    """What is left to do in a run, found by walking its plan.

    Of a step, `behind` says that work before it restarts, and `followed` that work after it is left to do.

    The conditional edges out of one step are its choice. They are kept or decided again together, since an if/else
    that was decided in halves could take both arms, or neither. A step that runs again chooses again. One that stays
    chooses again if the state was `edited`, or if a restart comes before every arm, but never once an arm that it took
    has finished work.
    """

    def __init__(self, run: Run, plan: Plan, path: str = "", *, edited: bool = False) -> None:
        self.run = run
        self._edited = edited
        self.restarts: list[str] = []
        self.unbegun: list[str] = []  # Those restarts that have no finished work inside.
        self.stale: list[str] = []  # Restarts behind another restart, whose writes they must see.
        self.passed: list[str] = []  # Failures in earlier laps, which are skipped rather than tried again.
        self.edges: list[str] = []  # To be decided again.
        self.late_edges: list[str] = []  # Undecided, in a choice that stands although the state was edited.
        self.maps: dict[str, str] = {}  # The restarts that have fixed a for_each list, each with that list's key.
        self.handlers: list[str] = []  # Error handlers that have run.
        # The gates that guard work that is left to do, and the finished steps with such gates inside. Each says
        # whether it is behind a restart: a retry asks only those again, and a fork asks all.
        self.gates: dict[str, bool] = {}
        self.regates: dict[str, bool] = {}
        self._gated = gated_steps(run)
        self._workflow(plan, path, behind=False, followed=False)

    def _workflow(self, plan: Plan, path: str, *, behind: bool, followed: bool) -> bool:
        """Return whether anything in it stays."""
        laps, loop = list(prefixes(self.run, plan, path)), plan.loop
        followed = followed or (loop is not None and len(laps) < loop.max_iterations)
        kept = False
        for prefix in laps:
            restarts, latest = len(self.restarts), prefix == laps[-1]
            again, after_restart = self._forwards(plan, prefix)
            if latest or not (loop and loop.stop_condition):
                kept |= self._backwards(plan, prefix, again, after_restart, behind, latest and followed)
            else:  # The loop has already tried again in a later lap, and its stop condition sees only the latest.
                self.passed += [prefix + name for name in plan.names if again[name]]
                kept = True
            behind = behind or len(self.restarts) > restarts
        return kept

    def _forwards(self, plan: Plan, prefix: str) -> tuple[dict[str, bool], dict[str, bool]]:
        """Of each step: whether it is left to do, and whether a step or a choice that leads to it is."""
        run = self.run
        again: dict[str, bool] = {}
        after_restart: dict[str, bool] = {}
        reopened: set[str] = set()  # The arms of the choices that an edit has put in question.
        for name in plan.order:
            vertex, node = plan.vertices[name], run.nodes.get(prefix + name, PENDING)
            after_restart[name] = name in reopened or any(
                again[edge.source] or after_restart[edge.source] for edge in vertex.incoming
            )
            # A failure whose `on_error` edges were all left untaken was not handled after all.
            verdicts = [run.edges.get(prefix + edge.id) for edge in vertex.outgoing if edge.on_error]
            stays = node.status == "completed" or (node.handled and set(verdicts) != {False})
            again[name] = not stays and (node.status != "skipped" or after_restart[name])
            if node.attempt and any(edge.on_error and run.edges.get(prefix + edge.id) for edge in vertex.incoming):
                self.handlers.append(prefix + name)
            if self._edited and stays:
                if self._has_acted_on_choice(plan, prefix, vertex):
                    self.late_edges += [prefix + edge.id for edge in _arms(vertex) if prefix + edge.id not in run.edges]
                else:
                    reopened.update(edge.target for edge in _arms(vertex))
        return again, after_restart

    def _has_acted_on_choice(self, plan: Plan, prefix: str, source: Vertex) -> bool:
        taken = (edge.target for edge in _arms(source) if self.run.edges.get(prefix + edge.id))
        return any(self._has_finished_work(plan.vertices[name], prefix + name) for name in taken)

    def _has_finished_work(self, vertex: Vertex, path: str) -> bool:
        node = self.run.nodes.get(path, PENDING)
        if node.done or (node.status == "skipped" and node.attempt):
            return True
        if path in self.run.items:
            items = range(len(self.run.items[path]))
            return any(self._has_finished_work(vertex, indexed(path, index)) for index in items)
        if (plan := vertex.plan) is None or path not in self.run.nodes:
            return False
        laps = prefixes(self.run, plan, path)
        return any(self._has_finished_work(plan.vertices[name], lap + name) for lap in laps for name in plan.names)

    def _backwards(
        self,
        plan: Plan,
        prefix: str,
        again: dict[str, bool],
        after_restart: dict[str, bool],
        behind: bool,
        followed: bool,
    ) -> bool:
        kept = False
        leads_on: dict[str, bool] = {}
        for name in reversed(plan.order):
            vertex, path, stale = plan.vertices[name], prefix + name, behind or after_restart[name]
            leads_on[name] = followed or any(again[edge.target] or leads_on[edge.target] for edge in vertex.outgoing)
            if again[name] or leads_on[name]:
                self.gates |= {gate_id("before", path): stale, gate_id("after", path): stale or again[name]}
            chooses_again = again[name] or (
                all(after_restart[edge.target] for edge in _arms(vertex))
                and not self._has_acted_on_choice(plan, prefix, vertex)
            )
            self.edges += [
                prefix + edge.id
                for edge in vertex.outgoing
                if again[edge.target] and after_restart[edge.target] and (chooses_again or not edge.condition)
            ]
            if again[name]:
                kept |= self._restart(vertex, path, stale, leads_on[name], item=False)
            elif self.run.nodes[path].attempt:
                kept = True
                if leads_on[name] and path in self._gated:
                    self.regates[path] = stale
        return kept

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
        if not kept:
            self.unbegun.append(path)
        return kept

    def passed_nodes(self) -> dict[str, Node]:
        return {path: replace(self.run.nodes[path], status="skipped") for path in self.passed}

    def again(self, change: Change) -> Change:
        """Have `change` make the restarts. Keys stay, and so do the inputs and approvals that are not behind one."""
        nodes, stale = self.run.nodes, set(self.stale)
        change.nodes = self.passed_nodes() | {
            path: Node(key=nodes[path].key, input=None if path in stale else nodes[path].input)
            for path in self.restarts
        }
        change.edges = dict.fromkeys(self.edges)
        change.drop_views = tuple(self.stale)
        change.drop_gates = tuple(gate for gate, outdated in self.gates.items() if outdated and gate in self.run.gates)
        change.regates = tuple(path for path, outdated in self.regates.items() if outdated)
        return change


def restart_inside(run: Run, plan: Plan, path: str, change: Change) -> None:
    """Have `change` restart what failed or did not finish in a nested workflow."""
    _Survey(run, plan, path).again(change)


def retried(source: Run, plan: Plan, header: Header) -> Run:
    """A failed run again, with its step keys, recorded effects and approvals."""
    survey = _Survey(source, plan)
    if survey.handlers:
        raise WorkflowConflictError(
            f"Run {source.run_id} cannot be retried: its error handler {survey.handlers[0]!r} has run, and may have "
            "undone finished work. Fork it from an earlier checkpoint, or start a new run.",
            run_id=source.run_id,
        )
    run, change = _restarted(for_retry(source), header, survey), survey.again(Change(transitions.RETRY))
    run.nodes |= change.nodes or {}
    run.forget(change)
    return run


def forked(source: Run, plan: Plan, header: Header, state_updates: JsonObject) -> Run:
    """A new run from this point. Unfinished work gets new keys, and has none of the source's records or approvals."""
    edited = alters(source, state_updates)
    if state_updates and source.items:
        source = with_edited_lists(source, _Survey(source, plan).maps, state_updates)
    survey = _Survey(source, plan, edited=edited)
    run = _restarted(for_fork(source, survey.unbegun), header, survey)
    run.regates |= dict.fromkeys(survey.regates)
    run.nodes |= survey.passed_nodes() | dict.fromkeys(survey.restarts, PENDING)
    # Forget the keys of consumed signals, so that one can be sent again to a step that starts afresh.
    run.signal_keys = {each.key: None for kept in run.signals.values() for each in kept if each.key is not None}
    _drop_answers(run, survey)
    hide_from_edges(run, survey.late_edges, state_updates)
    update_state(run, state_updates)
    return run


def _drop_answers(run: Run, survey: _Survey) -> None:
    refused = [gate for gate, asked in run.gates.items() if asked in run.answers and not run.answers[asked].approved]
    restarts, gates = set(survey.restarts), {run.gates.pop(gate, None) for gate in (*survey.gates, *refused)}
    for answer in list(run.answers.values()):
        if answer.interrupt_id in gates or answer.path in restarts:
            del run.answers[answer.interrupt_id]
            for key in (answer.interrupt_id, answer.path, suspension_key(answer.path)):
                run.resume_values.pop(key, None)
    for answer in run.answers.values():
        if answer.approved:
            run.resume_values[answer.path] = answer.value


def _restarted(run: Run, header: Header, survey: _Survey) -> Run:
    run.header = header
    for edge_id in survey.edges:
        run.edges.pop(edge_id, None)
        run.unedited.pop(edge_id, None)
    for path in survey.stale:
        run.ready.pop(path, None)
    return run
