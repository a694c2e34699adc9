"""What a caller can do to a run: answer, signal and cancel. None needs the plan, so any process can do them."""

import msgspec
from msgspec.structs import replace

from waypost.errors import WorkflowConflictError, WorkflowInterruptError
from waypost.history import transitions
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.patch import diff_member
from waypost.history.paths import is_undo, parent
from waypost.history.records import Answer, Signal
from waypost.history.run import Run
from waypost.history.undos import Ending
from waypost.history.usage import WorkflowBudget
from waypost.history.values import JsonObject, JsonValue, as_text
from waypost.scheduler.endings import run_ending, run_stopping
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.waits import answered, withdrawn


def cancel(ledger: Ledger, reason: str | None, failure_type: str = "Cancelled", *, undo: bool = True) -> None:
    """A run that has finished stays as it is. So does one that is being undone, unless that is to stop too."""
    run = ledger.run
    if run.status in FINISHED or (undo and run.ending and run.ending.status != "completed"):
        return
    failure = WorkflowFailure(reason, failure_type) if reason else None
    detail: JsonObject = {"reason": reason} if undo else {"reason": reason, "undo": False}
    ledger.add(
        (run_stopping if undo else run_ending)(ledger, Ending(transitions.CANCELLED, "cancelled", failure, detail))
    )


def _cut_off(ledger: Ledger, paths: list[str]) -> None:
    """These steps must not run again, even for an undo's sake. A person is then asked about their work."""
    nodes = {path: ledger.run.nodes[path] for path in paths}
    change = Change(transitions.UNDO_MARKED)
    change.nodes = {path: replace(node, status="cancelled", waits=()) for path, node in nodes.items()}
    change.interrupts = withdrawn(ledger.run, tuple(wait for node in nodes.values() for wait in node.waits))
    ledger.add(change)


def send_signal(ledger: Ledger, name: str, value: JsonValue, key: str | None) -> bool:
    """Return False for a signal that the run has had before."""
    run = ledger.run
    if key is not None and key in run.signal_keys:
        return False
    if run.status in FINISHED:
        raise WorkflowConflictError(f"Run {run.run_id} is {run.status}, and takes no more signals.", run_id=run.run_id)
    change = Change(transitions.SIGNAL, detail={"name": name}, signal=Signal(name, ledger.now_ms, value, key))
    if run.status == "suspended" and any(wait.signal == name for node in run.nodes.values() for wait in node.waits):
        change.status = "running"
    ledger.add(change)
    return True


def find_interrupt(run: Run, interrupt_id: str | None, node_name: str | None = None) -> WorkflowInterrupt:
    """The open interrupt that a caller means."""
    if earlier := run.answers.get(interrupt_id or ""):
        verdict = (
            "expired" if earlier.expired else "was already approved" if earlier.approved else "was already refused"
        )
        by = f" by {earlier.by}" if earlier.by else ""
        raise WorkflowInterruptError(
            f"Interrupt {interrupt_id} of run {run.run_id} {verdict}{by}. An answer counts once."
        )
    found = [
        interrupt
        for interrupt in run.interrupts.values()
        if interrupt_id in (None, interrupt.interrupt_id) and node_name in (None, *_names_of(run, interrupt.node_name))
    ]
    if len(found) == 1 and (interrupt_id or node_name):
        return found[0]
    if not run.interrupts:
        raise WorkflowInterruptError(f"Run {run.run_id} is {run.status} and has no open interrupt to answer.")
    listed = ", ".join(f"{each.interrupt_id} (step {each.node_name!r})" for each in list(run.interrupts.values())[:10])
    if found:
        raise WorkflowInterruptError(f"An answer to run {run.run_id} must name its interrupt_id. Open: {listed}.")
    wanted = " ".join([repr(interrupt_id)] * bool(interrupt_id) + [f"at step {node_name!r}"] * bool(node_name))
    raise WorkflowInterruptError(f"Run {run.run_id} has no open interrupt {wanted}. Open: {listed}.")


def _names_of(run: Run, path: str) -> tuple[str, ...]:
    """A visit also goes by its step's name, since a step has only one open at a time."""
    return (path, parent(path)) if path in run.arrivals else (path,)


def give_answer(ledger: Ledger, interrupt: WorkflowInterrupt, answer: Answer, state_updates: JsonObject) -> None:
    run = ledger.run
    where = f"Interrupt {interrupt.interrupt_id} of run {run.run_id}"
    if interrupt.deadline_ms is not None and interrupt.deadline_ms <= ledger.now_ms:
        raise WorkflowInterruptError(f"{where} expired before this answer came.")
    change = answered(interrupt, answer, ledger.now_ms)
    if answer.approved:
        if answer.value is False and interrupt.is_approval:
            raise WorkflowInterruptError(f"{where} was answered False, yet approved. To refuse, pass approved=False.")
        if interrupt.schema is not None:
            _check_schema(interrupt.schema, answer.value, where)
        if interrupt.kind == "budget":
            change.budget = _new_budget(run, interrupt, answer.value)
            change.interrupts = {key: None for key, each in run.interrupts.items() if each.kind == "budget"}
    change.space = run.space_of(interrupt.node_name)
    state = run.space(change.space)
    change.state = {key: diff_member(state, key, value) for key, value in state_updates.items()} or None
    if run.status == "suspended":
        change.status = "running"
    ledger.add(change)
    if interrupt.kind in ("crashes", "changed") and not answer.approved:
        if is_undo(interrupt.node_name) and interrupt.kind == "changed":
            _cut_off(ledger, [interrupt.node_name])
            return
        if run.undos and interrupt.kind == "crashes":
            _cut_off(ledger, [path for path in run.views if path in run.nodes and run.nodes[path].status == "running"])
        cancel(ledger, answer.reason)


def _check_schema(schema: JsonObject, value: JsonValue, where: str) -> None:
    # Imported here: it takes longer than all of Waypost, and most runs never need it.
    import jsonschema
    import referencing

    # An empty registry, so that a stored `$ref` can never make the reader fetch a URL.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        raise WorkflowInterruptError(
            f"{where} is still open, since the answer does not fit at {error.json_path}: {error.message[:500]}"
        )


def _new_budget(run: Run, interrupt: WorkflowInterrupt, value: JsonValue) -> WorkflowBudget:
    limits = msgspec.to_builtins(run.budget) if run.budget else (interrupt.payload or {})["budget"]
    if value is None:
        return WorkflowBudget(**limits).raised(run.usage)
    budget = WorkflowBudget(**limits | value)
    if reason := budget.reached(run.usage):
        raise WorkflowInterruptError(f"The budget {as_text(value)} leaves no room. {reason} Give a higher one.")
    return budget
