"""A run changes hands: an owner takes it, or lets it go."""

from msgspec.structs import replace

from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.records import Owner
from waypost.scheduler.ledger import Ledger

MAX_TAKEOVERS = 10


def take_over(ledger: Ledger, owner: Owner, span: str | None = None) -> None:
    run = ledger.run
    change = Change(
        transitions.RECOVERED if run.owned else transitions.CLAIMED, owner=owner, span=span, status="running"
    )
    # The time that nobody ran it counts against no nested workflow's timeout.
    gap_ms = max(0, ledger.now_ms - (run.updated_at_ms or 0))
    running = {path: node for path, node in run.nodes.items() if node.status == "running"}
    change.nodes = {
        path: replace(node, due_at_ms=node.due_at_ms + gap_ms) for path, node in running.items() if node.due_at_ms
    } or None
    if run.owned:
        change.takeovers = run.takeovers + 1
        if change.takeovers >= MAX_TAKEOVERS and all(each.kind != "crashes" for each in run.interrupts.values()):
            reason = f"The run's process has died {change.takeovers} times in a row without progress. Go on?"
            steps = [path for path in running if path in run.views]
            interrupt = ledger.interrupt(next(iter(steps), ""), reason, {"steps": steps}, {"kind": "crashes"})
            change.interrupts = {interrupt.interrupt_id: interrupt}
    ledger.add(change)


def hand_back(ledger: Ledger) -> None:
    ledger.add(Change(transitions.RELEASED, released=True))
