"""Ending a step's wait for a child run, with the child's value or its failure."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from waypost.history import transitions
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.records import Effect, Record, Wait
from waypost.history.run import Run
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.surroundings import failure_of_refusal
from waypost.scheduler.waits import is_over


def open_waits(run: Run) -> Iterator[tuple[str, str, Wait]]:
    """Each with its step's path and its child's id."""
    for path, node in run.nodes.items():
        for wait in node.waits:
            if wait.child and not is_over(run, path, wait):
                yield path, wait.child, wait


def outcome_of(child_id: str, child: Run | None) -> Record:
    """For a child that has finished, or None if it is gone. The parent keeps a copy, so it can outlast the child."""
    if child is not None and child.status == "completed":
        last = next(reversed(child.outputs), None)
        return Record(value=None if last is None else child.outputs[last], at_ms=child.updated_at_ms or 0)
    why = child.failure if child else None
    failure = WorkflowFailure(why.message, why.type) if why else WorkflowFailure(_refusal_in(child), "Cancelled")
    about = {"run_id": child_id, "status": child.status if child else "deleted"}
    return Record("", about, failure, per_attempt=True, at_ms=(child.updated_at_ms or 0) if child else 0)


def _refusal_in(child: Run | None) -> str:
    """A run that a refusal has ended has no failure to tell why."""
    is_refused = child and child.trace and child.trace[-1].type == transitions.FINISH
    answers = reversed(child.answers.values()) if child and is_refused else ()
    return next((failure_of_refusal(each, each.path).message for each in answers if not each.approved), "")


def deliver(ledger: Ledger, outcomes: Mapping[str, Record]) -> None:
    for path, child_id, wait in list(open_waits(ledger.run)):
        if outcome := outcomes.get(child_id):
            effect = Effect(wait.name, replace(outcome, hash=wait.hash))
            ledger.add(Change(transitions.EFFECT, path, detail={"name": wait.name}, effect=effect))
