"""Why a run has ended, or what it waits for and what happens then."""

from collections.abc import Iterator

from msgspec import Struct

from waypost.history import calls, transitions, undos
from waypost.history.checkpoint import FINISHED
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.paths import around, is_undo, made_in, record_kind, record_label, split_number
from waypost.history.records import PENDING, Node, Wait
from waypost.history.run import Run
from waypost.scheduler.waits import is_over

_CONDITIONS = {
    "edges": "a condition on the way to {}",
    "onward": "a condition or the route after {}",
    "stop": "the stop condition of {}",
    "retry": "the retry_if of {}",
}


class Ending(Struct):
    """Why a run failed or was cancelled, as a clause, and the step at which that happened."""

    status: str
    summary: str
    path: str | None = None
    call: int | None = None  # Of that step, if its failure was a call's.


class Awaited(Struct, omit_defaults=True):
    """Something that a step waits for, other than an answer. `then` tells what happens at `at_ms`."""

    path: str
    what: str
    then: str
    at_ms: int | None = None
    signal: str | None = None
    child: str | None = None


def ending_of(run: Run) -> Ending | None:
    """Also of a run that has yet to end, since it first undoes its work."""
    last = run.last or Change("")
    end = run.ending or undos.Ending(last.type, run.status, run.failure, last.detail)
    if end.status == "failed" and end.failure:
        error, told = f"{end.failure.type}: {end.failure.message}", end.detail or {}
        if condition := _CONDITIONS.get(told.get("condition", "")):
            summary = f"{condition.format(told['path'] or 'the loop')} raised {error}"
            return Ending(end.status, summary, told["path"] or None)
        culprit = _culprit(run, end.failure)
        return Ending(end.status, f"step {culprit} raised {error}" if culprit else error, culprit)
    if end.status != "cancelled":
        return None
    refusals = (each for each in reversed(run.answers.values()) if not (each.approved or is_undo(each.path)))
    if (refusal := next(refusals, None)) and end.transition != transitions.CANCELLED:
        by, reason = f" by {refusal.by}" if refusal.by else "", f" ({refusal.reason})" if refusal.reason else ""
        how = "expired" if refusal.expired else f"was rejected{by}{reason}"
        return Ending(end.status, f"the question at {refusal.path} {how}", refusal.path)
    return Ending(end.status, end.failure.message) if end.failure else None


def _culprit(run: Run, failure: WorkflowFailure) -> str | None:
    """The innermost step with the run's own failure, where nothing around it has handled that."""
    suspects = [
        path
        for path, node in run.nodes.items()
        if node.failure == failure
        and not is_undo(path)
        and not any(run.nodes.get(each, PENDING).handled for each in (path, *around(path)))
    ]
    return max(suspects, key=lambda path: len(list(around(path))), default=None)


def shown_status(run: Run) -> str:
    """To people, a run that no process has begun is queued, and one that has stopped but for its undos is undoing."""
    if run.ending and run.status == "running":
        return "undoing"
    return "queued" if run.sequence == 0 and run.owner is None and run.status not in FINISHED else run.status


def awaited_in(run: Run) -> list[Awaited]:
    if run.status == "suspended" and not run.nodes and not run.interrupts and run.due_at_ms is not None:
        return [Awaited("", "its start", "the run starts.", run.due_at_ms)]
    if run.status == "running" and not run.owned and run.header.thread_id is not None and not run.joined_thread:
        then = "It starts when the thread's earlier runs have ended, and a worker has room."
        return [Awaited("", f"its turn on the thread {run.header.thread_id!r}", then)]
    turn = [Awaited("", "its turn", "It goes on when a worker has room.")] * (run.status == "running" and not run.owned)
    waiting = [(path, node) for path, node in run.nodes.items() if node.waits or node.due_at_ms]
    return turn + [each for path, node in waiting for each in _awaited_by(run, path, node)]


def _awaited_by(run: Run, path: str, node: Node) -> Iterator[Awaited]:
    if node.status == "pending":
        yield Awaited(path, "a retry", f"attempt {node.attempt + 1} starts.", node.due_at_ms)
    for wait in node.waits:
        if is_over(run, path, wait):
            continue
        if wait.signal and not run.signals.get(wait.signal):
            then = "the wait times out, and raises an error in the step." if wait.due_at_ms else "It has no timeout."
            yield Awaited(path, object_of(wait), then, wait.due_at_ms, wait.signal)
        elif wait.limits:
            yield Awaited(path, object_of(wait), "It goes on when there is room.")
        elif wait.kind == "child":
            yield Awaited(path, object_of(wait), "It goes on when that has ended.", child=wait.child)
        elif is_backoff_of_call(wait):
            yield Awaited(path, object_of(wait), f"attempt {split_number(wait.name)[1] + 1} starts.", wait.due_at_ms)
        elif wait.kind == "deadline":
            yield Awaited(path, object_of(wait), "the calls inside it are cut short.", wait.due_at_ms)
        elif wait.kind == "sleep":
            yield Awaited(path, object_of(wait), "the step goes on.", wait.due_at_ms)


def object_of(wait: Wait) -> str:
    """What completes "It waits for"."""
    if wait.kind == "signal":
        return f"the signal {wait.signal!r}"
    if wait.limits:
        return f"the limit{'s' * (len(wait.limits) > 1)} {' and '.join(map(repr, wait.limits))}"
    if wait.kind == "undo":
        return "its undos"
    if wait.kind == "child":
        return "a child run"
    if is_backoff_of_call(wait):
        return f"a retry of {record_label(made_in(wait.name))}"
    if wait.kind in ("sleep", "deadline"):
        return f"the {'timer' if wait.kind == 'sleep' else 'timeout'} {record_label(wait.name)!r}"
    return "a higher budget" if wait.kind == "budget" else "an answer"


def is_backoff_of_call(wait: Wait) -> bool:
    return (record_kind(wait.name), record_label(wait.name)) == ("pause", "backoff")


def standing_failures(run: Run) -> list[str]:
    """The calls whose failures a retry would replay, since the code went on from them."""
    records = run.records.values() if run.status == "failed" else ()
    return sorted({record_label(name) for each in records for name in calls.followers(each) if name in each})
