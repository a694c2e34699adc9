"""The calls that wait: questions, sleeps and signals, and the pauses that Waypost itself makes."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from waypost.calls.call import Call, Progress
from waypost.calls.journal import Journal
from waypost.errors import WorkflowRejectedError, WorkflowTimeoutError
from waypost.history.calls import Ask
from waypost.history.records import Record, Wait
from waypost.history.values import JsonObject, JsonValue, check_count, copy, fingerprint


class Waiting(Call):
    """`what` names it in an error. The wait in `ask` gets its name from the frame."""

    def __init__(self, kind: str, label: str, what: str, ask: Ask) -> None:
        super().__init__(kind, label, ask.wait.hash)
        if ask.timeout_ms is not None:
            check_count(ask.timeout_ms, "A wait's time in milliseconds", least=0)
        self.what, self.ask = what, ask

    def start(self) -> None:
        self.caller.move(self, Progress.WAITING)
        wait = replace(self.ask.wait, name=self.name, start=self.describe_start())
        self.journal.open_wait(replace(self.ask, wait=wait), lambda record: self.caller.arrive(self, record))

    def result(self, record: Record) -> Any:
        if record.refusal:
            raise refusal_error(self.journal, self.what, record)
        return copy(record.value)

    def give_up(self, *, questions: bool) -> bool:
        self.journal.close_wait(self.name)
        self.journal.withdrawn_questions += questions and self.kind == "ask"
        return True


def refusal_error(journal: Journal, what: str, record: Record) -> BaseException:
    what = f"{what} of step {journal.path!r}"
    if record.refusal == "expired":
        return journal.as_refusal(WorkflowTimeoutError(f"{what} passed its deadline."))
    by, why = f" by {record.by}" if record.by else "", f": {record.reason}" if record.reason else "."
    return WorkflowRejectedError(f"{what} was refused{by}{why}", reason=record.reason, by=record.by)


def question(
    name: str,
    payload: JsonValue,
    *,
    reason: str | None = None,
    schema: JsonObject | None = None,
    timeout_ms: int | None = None,
    metadata: JsonObject | None = None,
) -> Waiting:
    """With another payload, reason or schema it is asked anew. `metadata` has no part in that."""
    wait = Wait("question", "", fingerprint([payload, reason, schema]))
    more = {"name": name, **({} if schema is None else {"schema": schema}), **(metadata or {})}
    return Waiting("ask", name, f"Question {name!r}", Ask(wait, timeout_ms, reason, payload, more))


def sleep(name: str, duration_ms: int) -> Waiting:
    return Waiting("sleep", name, name, Ask(Wait("sleep", ""), duration_ms))


def signal(name: str, timeout_ms: int | None) -> Waiting:
    return Waiting("signal", name, f"Signal {name!r}", Ask(Wait("signal", "", signal=name), timeout_ms))


class Timer(Waiting):
    """A deadline around other calls. When it passes, `expire` cuts those short."""

    in_background = True

    def __init__(self, name: str, duration_ms: int, expire: Callable[[], object]) -> None:
        super().__init__("timer", name, name, Ask(Wait("deadline", ""), duration_ms))
        self._expire = expire

    def result(self, record: Record) -> None:
        self._expire()


class Pause(Waiting):
    """A wait that the code did not ask for, such as a backoff. It is found by its name, and has no turn in a replay."""

    def __init__(self, label: str, what: str, ask: Ask) -> None:
        super().__init__("pause", label, what, ask)
