"""The calls and waits inside steps, read from the log: each with its arguments, attempts, backoffs and outcome."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from waypost.history import transitions
from waypost.history.calls import WAIT_KINDS, is_spent
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.paths import made_in, record_kind, record_label
from waypost.history.records import Effect, Record, Wait
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonValue
from waypost.inspection.spans import Span, SpanKind, cut_by_takeover
from waypost.inspection.standing import is_backoff_of_call, object_of


class Call(Struct, omit_defaults=True, gc=False):
    """`index` is its place among its step's calls, and `within` that of the call that it was made in.

    `began` and `ended` are checkpoints. A call that the run was given, as a fork or a retry is, has neither.
    """

    path: str
    index: int
    record: str
    kind: str
    name: str
    arguments: str  # As they would be written in the call, cut short.
    status: str
    spans: list[Span]
    within: int | None = None
    generation: int = 0  # How often the function had continued as new.
    attempts: int = 0
    began: int | None = None
    ended: int | None = None
    result: JsonValue = None
    failure: WorkflowFailure | None = None
    usage: WorkflowUsage | None = None
    by: str | None = None
    reason: str | None = None
    child: str | None = None  # The run that it started or waits for.


class Calls:
    """It is shown each change in turn."""

    def __init__(self) -> None:
        self.by_step: dict[str, list[Call]] = {}
        self._named: dict[tuple[str, str], tuple[str, Call]] = {}  # By step and record: the hash, and the call.
        self._unfinished: dict[str, dict[int, Call]] = defaultdict(dict)
        self._passed_ms: dict[str, int] = {}  # When each step's latest pass began.
        self._heard_ms: dict[str, int] = {}  # When each last had an outcome.
        self._replied_ms: dict[tuple[str, str], int] = {}  # By step and an agent's turn.

    def tree(self, path: str) -> Iterator[tuple[Call, int]]:
        """Each call with its depth, followed by those that were made in it."""
        inner: dict[int | None, list[Call]] = defaultdict(list)
        for call in self.by_step.get(path, ()):
            inner[call.within].append(call)
        unvisited = [(call, 0) for call in reversed(inner[None])]
        while unvisited:
            yield (visited := unvisited.pop())
            unvisited += [(call, visited[1] + 1) for call in reversed(inner.get(visited[0].index, ()))]

    def find(self, path: str, record_name: str) -> Call | None:
        return self._named[path, record_name][1] if (path, record_name) in self._named else None

    def note(self, change: Change, run: Run, alive_ms: int) -> None:
        """`alive_ms` is the last sign, before this change, of the run's process."""
        path = change.path or ""
        if change.base or change.document:
            self._note_whole(change, run)
        if change.type in (transitions.RECOVERED, transitions.CLAIMED):
            self._note_takeover(change, alive_ms)
        if change.node:
            self._note_step(path, change, run)
        for other in change.nodes or ():
            self._note_step(other, change, run)
        for wait in filter(None, (change.waits or {}).values()):
            self._note_wait(path, wait, change, run)
        if change.effect:
            self._note_effect(path, change.effect, change, run)
        if change.mark and change.mark.abandoned and (call := self.find(path, change.mark.name)):
            self._end(call, "abandoned", change)

    def _call(self, path: str, name: str, digest: str, run: Run) -> Call:
        """The same name with other arguments is another call, as after an approved change of code."""
        known = self._named.get((path, name))
        generation = run.generations.get(path, 0)
        if known and known[0] == digest and known[1].generation == generation:
            return known[1]
        records, outer = run.records.get(path, {}), made_in(name)
        within = self._call(path, outer, records[outer].hash, run).index if outer in records else None
        start = records[name].start if name in records else None
        calls = self.by_step.setdefault(path, [])
        kind, arguments = record_kind(name), start.preview if start else ""
        calls.append(
            Call(path, len(calls), name, kind, record_label(name), arguments, "running", [], within, generation)
        )
        self._named[path, name] = digest, calls[-1]
        self._unfinished[path][calls[-1].index] = calls[-1]
        return calls[-1]

    def _note_whole(self, change: Change, run: Run) -> None:
        for path, records in run.records.items():
            for name, record in records.items():
                stands = not (record.is_redo or record_kind(name) == "pause" or is_spent(records, name))
                if stands and (path, name) not in self._named:
                    call = self._call(path, name, record.hash, run)
                    if record.open:
                        call.status = "suspended" if call.kind in WAIT_KINDS else "running"
                    else:
                        self._settle(call, record)
                        del self._unfinished[path][call.index]

    def _note_takeover(self, change: Change, alive_ms: int) -> None:
        for path, calls in self._unfinished.items():
            self._passed_ms[path] = change.at_ms
            for call in calls.values():
                if (span := _open_span(call)) and span.kind == "work":
                    call.spans.append(cut_by_takeover(span, alive_ms, change))
                    _begin(call, "work", f"Attempt {call.attempts}, begun again", change)

    def _note_step(self, path: str, change: Change, run: Run) -> None:
        status = run.nodes[path].status
        if status == "running":
            self._passed_ms[path] = change.at_ms
        for call in list(self._unfinished[path].values()) if path in self._unfinished else ():
            span = _open_span(call)
            if status not in ("running", "suspended") or change.type == transitions.CONTINUED:
                self._end(call, "cancelled", change)
            elif status == "suspended" and span and span.kind == "work":  # It waits for something inside it.
                call.status, span.status, span.end_ms = "suspended", "paused", change.at_ms
            elif status == "suspended" and not span and call.status == "running":  # So does one that a fork re-enters.
                call.status = "suspended"

    def _note_wait(self, path: str, wait: Wait, change: Change, run: Run) -> None:
        if record_kind(wait.name) != "pause":
            call = self._call(path, wait.name, wait.hash, run)
            call.child = wait.child
        elif (call_within := self.find(path, made_in(wait.name))) and wait.kind != "changed":
            call = call_within
        else:
            return
        if (span := _open_span(call)) and span.kind != "work":
            return
        if span:
            span.status, span.end_ms = "paused", change.at_ms
        call.status, self._unfinished[path][call.index] = "suspended", call
        if is_backoff_of_call(wait):
            _begin(call, "backoff", f"Backoff before attempt {call.attempts + 1}", change)
        else:
            _begin(call, "wait", f"Waiting for {object_of(wait)}", change)

    def _note_effect(self, path: str, effect: Effect, change: Change, run: Run) -> None:
        record = effect.record
        if record_kind(effect.name) == "pause":
            if (call := self.find(path, made_in(effect.name))) and (span := _open_span(call)) and span.kind != "work":
                span.end_ms = change.at_ms
                self._attempt(call, change, is_new=span.kind == "backoff" or not call.attempts)
            return
        call = self._call(path, effect.name, record.hash, run)
        if record.open and not effect.tries_again:
            if not _open_span(call):
                self._attempt(call, change, is_new=True)
            return
        is_logged_in_full = (known := run.records.get(path, {}).get(effect.name)) and known.start
        if not _open_span(call) and call.kind not in WAIT_KINDS and is_logged_in_full and call.status != "abandoned":
            last = call.spans[-1] if call.spans else None
            self._attempt(call, change, is_new=not last or last.status != "paused")
            call.spans[-1].start_ms = self._unsaved_start_ms(call, last, change)
        if span := _open_span(call):
            span.end_ms = change.at_ms
            if span.kind == "work":
                span.status, span.failure = "failed" if record.failure else "completed", record.failure
        self._heard_ms[path] = change.at_ms
        if call.name.endswith("/request"):
            self._replied_ms[path, _turn_of(call)] = change.at_ms
        if not effect.tries_again:
            call.usage = call.usage + effect.usage if call.usage and effect.usage else call.usage or effect.usage
            self._settle(call, record)
            self._end(call, call.status, change)

    def _unsaved_start_ms(self, call: Call, last: Span | None, change: Change) -> int:
        """A call that is taken up again saves no second start, and an agent's call saves none, so it is inferred.

        The former began with the step's pass. A tool began with the reply that called it, and a request once the
        step had heard of all before it.
        """
        passed_ms = self._passed_ms.get(call.path, change.at_ms)
        if last:
            return max(passed_ms, last.end_ms or 0)
        replied_ms = None if call.name.endswith("/request") else self._replied_ms.get((call.path, _turn_of(call)))
        return max(passed_ms, replied_ms or self._heard_ms.get(call.path, 0))

    def _attempt(self, call: Call, change: Change, *, is_new: bool) -> None:
        call.attempts += is_new
        call.status, self._unfinished[call.path][call.index] = "running", call
        _begin(call, "work", f"Attempt {call.attempts}{'' if is_new else ', continued'}", change)

    def _settle(self, call: Call, record: Record) -> None:
        call.result = None if record.failure else record.value
        if call.kind == "start" and isinstance(call.result, dict):
            call.child, call.result = call.result.get("run_id"), None
        call.failure, call.by, call.reason = record.failure, record.by, record.reason
        if call.status != "abandoned":
            call.status = (
                "abandoned" if record.abandoned else record.refusal or ("failed" if record.failure else "completed")
            )

    def _end(self, call: Call, status: str, change: Change) -> None:
        call.status, call.ended = status, change.sequence
        self._unfinished[call.path].pop(call.index, None)
        if span := _open_span(call):
            span.end_ms, span.status = change.at_ms, span.status and "cancelled"


def _turn_of(call: Call) -> str:
    return call.record.rpartition("/")[0]


def _open_span(call: Call) -> Span | None:
    return call.spans[-1] if call.spans and call.spans[-1].end_ms is None else None


def _begin(call: Call, kind: SpanKind, label: str, change: Change) -> None:
    call.began = change.sequence if call.began is None else call.began
    status = "running" if kind == "work" else None
    call.spans.append(Span(call.path, kind, label, call.attempts, change.sequence, change.at_ms, None, status))
