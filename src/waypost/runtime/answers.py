"""Changing a run from outside, without its lease or its code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from waypost import clock
from waypost.errors import ValidationError
from waypost.history.format import Change
from waypost.history.records import Answer
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue, check_name, to_json, to_json_object
from waypost.scheduler import commands
from waypost.scheduler.corrections import corrected
from waypost.scheduler.ledger import Ledger
from waypost.stores.runs import Decision, Journal, SqlJournal


async def amend(journal: Journal, run: Run, change: Callable[[Ledger], object]) -> Run:
    return await journal.amend(run, _deciding(change))


def _deciding(change: Callable[[Ledger], object]) -> Decision:
    def decide(latest: Run) -> list[Change]:
        ledger = Ledger(latest, clock.now_ms())
        change(ledger)
        return ledger.changes

    return decide


async def send_cancel(journal: Journal, run: Run, reason: str | None, *, undo: bool) -> Run:
    if not isinstance(undo, bool):
        raise ValidationError(f"undo must be True or False; got {undo!r}.")
    reason = optional_text(reason, "reason")
    return await amend(journal, run, lambda ledger: commands.cancel(ledger, reason, undo=undo))


def optional_text(value: object, what: str) -> str | None:
    text = to_json(value, what)
    if not isinstance(text, str | None):
        raise ValidationError(f"{what} must be a string; got {type(value).__name__}.")
    return text


def optional_object(value: object, what: str) -> JsonObject:
    return {} if value is None else to_json_object(value, what)


@dataclass(frozen=True, slots=True)
class Response:
    """An answer as a caller gives it, checked but not yet matched to its interrupt."""

    interrupt_id: str | None
    node_name: str | None
    value: JsonValue
    approved: bool
    reason: str | None
    by: str | None
    state_updates: JsonObject

    @classmethod
    def of(
        cls,
        interrupt_id: str | None,
        value: object,
        *,
        approved: bool,
        reason: str | None,
        by: str | None,
        node_name: str | None = None,
        state_updates: Mapping[str, object] | None = None,
    ) -> "Response":
        if not isinstance(approved, bool):
            raise ValidationError(f"approved must be True or False; got {approved!r}.")
        return cls(
            optional_text(interrupt_id, "interrupt_id"),
            optional_text(node_name, "node_name"),
            to_json(value, "The answer"),
            approved,
            optional_text(reason, "reason"),
            optional_text(by, "by"),
            optional_object(state_updates, "state_updates"),
        )

    @property
    def given(self) -> bool:
        named = (self.interrupt_id, self.node_name, self.value, self.reason)
        return any(part is not None for part in named) or not self.approved or bool(self.state_updates)

    def record(self, ledger: Ledger, interrupt_id: str | None = None) -> None:
        interrupt = commands.find_interrupt(ledger.run, interrupt_id or self.interrupt_id, self.node_name)
        where = f"Interrupt {interrupt.interrupt_id} of run {ledger.run.run_id}"
        value = corrected(interrupt, self.value, where) if self.approved else self.value
        answer = Answer(interrupt.interrupt_id, interrupt.node_name, self.approved, False, value, self.reason, self.by)
        commands.give_answer(ledger, interrupt, answer, self.state_updates)

    async def load(self, journal: Journal, run_id: str) -> Run:
        """The run to answer. Only the whole one can say what became of an old question."""
        run = await journal.load_working(run_id)
        is_unknown = self.interrupt_id is not None and self.interrupt_id not in run.interrupts
        return await journal.load(run_id) if is_unknown and run.shed else run

    async def send_to(self, journal: SqlJournal, run_id: str) -> None:
        """For a caller that has no use for the run, which most answers then need not load."""
        check_name(run_id, "run_id")
        interrupt_id = self.interrupt_id or ""
        is_plain = interrupt_id.isprintable() and self.node_name is None and not self.state_updates
        if not (is_plain and await journal.amend_question(run_id, interrupt_id, _deciding(self.record))):
            await self.send(journal, await self.load(journal, run_id))

    async def send(self, journal: Journal, run: Run) -> Run:
        # Pinned to the interrupt that the caller could have seen, whatever the run has asked since.
        interrupt_id = commands.find_interrupt(run, self.interrupt_id, self.node_name).interrupt_id
        return await amend(journal, run, lambda ledger: self.record(ledger, interrupt_id))
