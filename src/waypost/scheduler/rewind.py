"""Making a run's unfinished work start afresh: for a fork, a retry, or a nested workflow's next attempt."""

from msgspec.structs import replace

from waypost.definition.plan import Plan
from waypost.errors import WorkflowConflictError
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.paths import around, is_indexed, parent, suspension_key
from waypost.history.records import PENDING, Header
from waypost.history.run import Run
from waypost.history.tables import for_fork, for_retry
from waypost.history.values import JsonObject
from waypost.scheduler import redoing, replays
from waypost.scheduler.edits import alters, hide_from_edges, update_state, with_edited_lists
from waypost.scheduler.survey import Survey


def restart_inside(run: Run, plan: Plan, path: str, change: Change) -> None:
    """Have `change` restart what failed or did not finish in a nested workflow."""
    Survey(run, plan, path).again(change)


def retried(source: Run, plan: Plan, header: Header) -> Run:
    """A failed run again, with its step keys, recorded effects and approvals."""
    survey = Survey(source, plan)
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
    """A new run from this point. Unfinished work gets new keys, and has none of the source's approvals."""
    edited = alters(source, state_updates)
    if state_updates and source.items:
        source = with_edited_lists(source, Survey(source, plan).maps, state_updates)
    survey = Survey(source, plan, forking=True, edited=edited)
    run = _restarted(for_fork(source, survey.unbegun), header, survey)
    run.regates |= dict.fromkeys(survey.regates)
    run.backtrack(survey.backtrack())
    run.nodes |= survey.passed_nodes() | dict.fromkeys(survey.restarts, PENDING)
    # A handled failure stays, but a retry of the workflow around it may yet run it.
    run.nodes |= {path: replace(node, key=None) for path, node in run.nodes.items() if node.handled}
    # Forget the keys of consumed signals, so that one can be sent again to a step that starts afresh.
    run.signal_keys = {each.key: None for kept in run.signals.values() for each in kept if each.key is not None}
    _drop_answers(run, survey)
    replays.keep_finished_calls(source, run, plan, set(survey.stale))
    redoing.inherit(source, run, plan)
    hide_from_edges(run, survey.late_edges, state_updates)
    update_state(run, state_updates)
    return run


def _drop_answers(run: Run, survey: Survey) -> None:
    answers = ((gate, run.answers[asked]) for gate, asked in run.gates.items() if asked in run.answers)
    refused = [
        gate
        for gate, answer in answers
        if not answer.approved and survey.refusals.isdisjoint((answer.path, *around(answer.path)))
    ]
    restarts, gates = set(survey.restarts), {run.gates.pop(gate, None) for gate in (*survey.gates, *refused)}
    for answer in list(run.answers.values()):
        if answer.interrupt_id in gates or answer.path in restarts:
            del run.answers[answer.interrupt_id]
            for key in (answer.interrupt_id, answer.path, suspension_key(answer.path)):
                run.resume_values.pop(key, None)
            if is_indexed(answer.path) and parent(answer.path) in run.visits:
                run.resume_values.pop(parent(answer.path), None)
    for answer in run.answers.values():
        if answer.approved:
            run.resume_values[answer.path] = answer.value


def _restarted(run: Run, header: Header, survey: Survey) -> Run:
    run.header = header
    # The new run counts its changes from 0, and what has finished must still come before them.
    past = max((node.turn for node in run.nodes.values()), default=0)
    run.nodes = {
        path: replace(node, turn=node.turn - past - 1) if node.turn else node for path, node in run.nodes.items()
    }
    for edge_id in survey.edges:
        run.edges.pop(edge_id, None)
        run.unedited.pop(edge_id, None)
    for path in survey.stale:
        run.ready.pop(path, None)
    return run
