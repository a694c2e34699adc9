"""The waits inside a step: opening them, and telling when they are over."""

import dataclasses

from msgspec.structs import replace

from waypost.history import transitions
from waypost.history.calls import Ask
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.format import Change
from waypost.history.paths import is_undo
from waypost.history.records import Answer, Effect, Mark, Node, Record, Wait
from waypost.history.run import Run
from waypost.scheduler.jobs import Waiting
from waypost.scheduler.ledger import Ledger

_ASKS_A_PERSON = ("question", "suspension", "changed")


def answered(interrupt: WorkflowInterrupt, answer: Answer, at_ms: int) -> Change:
    """The change that closes an interrupt. A step's own question gets a record for the step to replay."""
    detail = {
        "interrupt_id": answer.interrupt_id,
        "approved": answer.approved,
        "by": answer.by,
        "reason": answer.reason,
    }
    change = Change(
        transitions.RESUME, answer.path, detail=detail, answer=answer, interrupts={answer.interrupt_id: None}
    )
    if name := interrupt.metadata.get("record"):
        record = Record(interrupt.metadata["hash"], answer.value, reason=answer.reason, by=answer.by, at_ms=at_ms)
        if not answer.approved:
            record = replace(record, refusal="expired" if answer.expired else "rejected")
        change.effect = Effect(name, record)
    return change


def expire_if_due(ledger: Ledger, interrupt: WorkflowInterrupt) -> bool:
    if interrupt.deadline_ms is None or interrupt.deadline_ms > ledger.now_ms:
        return False
    answer = Answer(interrupt.interrupt_id, interrupt.node_name, False, True, reason="The deadline passed.")
    ledger.add(answered(interrupt, answer, interrupt.deadline_ms))
    return True


def suspend_step(ledger: Ledger, path: str, node: Node, waiting: Waiting) -> None:
    change = _opening(ledger, path, waiting.asks, transitions.STEP_SUSPENDED)
    asked = {ask.wait.name for ask in waiting.asks}
    if settled := tuple(wait for wait in node.waits if wait.kind == "changed" and wait.name not in asked):
        change.waits = (change.waits or {}) | dict.fromkeys(wait.name for wait in settled)  # The old code is back.
        change.interrupts = (change.interrupts or {}) | (withdrawn(ledger.run, settled) or {}) or None
    change.node = replace(node, status="suspended", waits=(), spent_ms=node.spent_ms + waiting.spent_ms)
    ledger.add(change)


def open_waits(ledger: Ledger, path: str, asks: list[Ask]) -> None:
    """For a step that goes on running meanwhile."""
    change = _opening(ledger, path, asks, transitions.WAIT_START)
    if change.waits:
        ledger.add(change)


def _opening(ledger: Ledger, path: str, asks: list[Ask], kind: str) -> Change:
    """A wait that the step has already keeps its interrupt and its deadline. Those that it has seen end are dropped."""
    run, asked = ledger.run, {ask.wait.name for ask in asks}
    earlier = {wait.name: wait for wait in run.nodes[path].waits}
    waits: dict[str, Wait | None] = {
        name: None for name, wait in earlier.items() if name not in asked and is_over(run, path, wait)
    }
    interrupts: dict[str, WorkflowInterrupt | None] = {}
    for ask in asks:
        wait, before = ask.wait, earlier.get(ask.wait.name)
        if wait.kind == "changed":
            wait = replace(wait, found_by=_owner(run))
        if before and before.hash == wait.hash:
            if before.found_by != wait.found_by:
                waits[wait.name] = replace(before, found_by=wait.found_by)
            continue
        if before and before.interrupt_id:
            interrupts[before.interrupt_id] = None
        waits[wait.name] = wait if is_over(run, path, wait) else _begun(ledger, path, ask, wait, interrupts)
    kind = transitions.INTERRUPT if any(interrupts.values()) else kind
    return Change(kind, path, waits=waits, interrupts=interrupts or None)


def _begun(ledger: Ledger, path: str, ask: Ask, wait: Wait, interrupts: dict[str, WorkflowInterrupt | None]) -> Wait:
    """The wait with its deadline and its question, which is added to `interrupts`."""
    if ask.timeout_ms is not None:
        wait = replace(wait, due_at_ms=ledger.now_ms + ask.timeout_ms)
    # An undo asks for a budget by itself, since the run's question may be the very reason for it.
    if wait.kind in _ASKS_A_PERSON or (wait.kind == "budget" and is_undo(path)):
        metadata = {**ask.metadata, "kind": wait.kind, "record": wait.name, "hash": wait.hash}
        interrupt = ledger.interrupt(path, ask.reason, ask.payload, metadata, ask.timeout_ms)
        interrupts[interrupt.interrupt_id] = interrupt
        wait = replace(wait, interrupt_id=interrupt.interrupt_id)
    elif wait.kind == "budget":
        interrupts |= _ask_for_budget(ledger, path, ask)
    return wait


def _owner(run: Run) -> str:
    return f"{run.owner.owner_id} {run.owner.fencing_token}" if run.owner else ""


def marking(run: Run, path: str, mark: Mark) -> Change:
    """A wait that the code has given up is withdrawn, and with it its question."""
    change = Change(transitions.CALL_MARKED, path, detail={"name": mark.name}, mark=mark)
    if mark.abandoned and (given_up := tuple(wait for wait in run.nodes[path].waits if wait.name == mark.name)):
        change.waits, change.interrupts = {mark.name: None}, withdrawn(run, given_up)
    return change


def _ask_for_budget(ledger: Ledger, path: str, ask: Ask) -> dict[str, WorkflowInterrupt | None]:
    """The question is the run's: the first step to reach a budget opens it, and no step's end withdraws it."""
    run, interrupt_id = ledger.run, _budget_question(ledger, ask.wait)
    if interrupt_id in run.interrupts or _budget_refusal(run, interrupt_id) or is_over(run, path, ask.wait):
        return {}
    interrupt = ledger.interrupt(path, ask.reason, ask.payload, {**ask.metadata, "kind": "budget"})
    return {interrupt_id: dataclasses.replace(interrupt, interrupt_id=interrupt_id)}


def _budget_question(ledger: Ledger, wait: Wait) -> str:
    return ledger.mint("wfi", f"budget\0{wait.hash}")


def _budget_refusal(run: Run, interrupt_id: str) -> Answer | None:
    """An approval would have ended the wait. A snapshot of format 1 has a refusal only among its answers."""
    refusal = run.budget_refusal
    return refusal if refusal and refusal.interrupt_id == interrupt_id else run.answers.get(interrupt_id)


def serve_waits(ledger: Ledger, path: str, node: Node) -> bool:
    """Deliver the signals, deadlines and refusals that are due. Return whether the step has a reason to run again."""
    run = ledger.run
    for wait in node.waits:
        if is_over(run, path, wait):
            continue
        signals = run.signals.get(wait.signal) if wait.signal else None
        if signals and (wait.due_at_ms is None or signals[0].at_ms <= wait.due_at_ms):
            effect = Effect(wait.name, Record(wait.hash, signals[0].value, at_ms=signals[0].at_ms))
            ledger.add(Change(transitions.SIGNAL_RECEIVED, path, effect=effect, consumed=wait.signal))
        elif wait.interrupt_id:
            expire_if_due(ledger, run.interrupts[wait.interrupt_id])
        elif wait.kind == "budget":
            if refusal := _budget_refusal(run, _budget_question(ledger, wait)):
                record = Record(wait.hash, refusal="rejected", reason=refusal.reason, by=refusal.by)
                ledger.add(
                    Change(transitions.EFFECT, path, detail={"name": wait.name}, effect=Effect(wait.name, record))
                )
        elif wait.due_at_ms is not None and wait.due_at_ms <= ledger.now_ms:
            record = Record(wait.hash, refusal="expired" if wait.signal else None, at_ms=wait.due_at_ms)
            ledger.add(Change(transitions.TIMER, path, effect=Effect(wait.name, record)))
    # Each new owner of the run replays a step that found its code changed, since the old code may be back.
    return not node.waits or any(
        is_over(run, path, wait) or (wait.kind == "changed" and wait.found_by != _owner(run)) for wait in node.waits
    )


def is_over(run: Run, path: str, wait: Wait) -> bool:
    if wait.kind == "budget" and run.budget and run.budget.hash != wait.hash:
        return True  # Raised in answer to any step, it is raised for all.
    record = run.records.get(path, {}).get(wait.name)
    return record is not None and not record.open and record.hash == wait.hash


def withdrawn(run: Run, waits: tuple[Wait, ...]) -> dict[str, WorkflowInterrupt | None] | None:
    """The entries that close whichever interrupts of these waits are still open."""
    return {wait.interrupt_id: None for wait in waits if wait.interrupt_id in run.interrupts} or None
