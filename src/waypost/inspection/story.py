"""A run's log, read for what a folded run forgets: each attempt, call and question, and what the last change did."""

from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import WorkflowRunNotFoundError
from waypost.history import transitions
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.format import Change
from waypost.history.paths import is_indexed, made_in, parent, record_kind, split_index, split_number
from waypost.history.records import Effect, Record
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.calls import Calls
from waypost.inspection.changes import Difference, differences
from waypost.inspection.questions import Decision, Question, title_of
from waypost.inspection.spans import Spans
from waypost.stores.log import Log


class Moment(Struct, omit_defaults=True, gc=False):
    """One checkpoint, as short as a list needs it. `keys` are the state keys that it wrote."""

    sequence: int
    type: str
    at_ms: int
    path: str | None = None
    status: str | None = None
    keys: tuple[str, ...] = ()
    call: str | None = None  # The call or wait that it is about, as the code would write it.
    targets: tuple[str, ...] | None = None  # Of a hop in a cycle.


class Recorded(Struct, gc=False):
    """An effect or an answer. `at_ms` is None if it came with the run, as it does in a retry."""

    effect: Effect
    attempt: int
    at_ms: int | None


class LastWords(Struct):
    """An agent's last request and response, where they went straight into its history and have no record."""

    request: JsonObject
    response: JsonObject
    usage: WorkflowUsage


class Story:
    """A run up to the checkpoint `at`, by default its latest. The log must be a whole one."""

    def __init__(self, log: Log, at: int | None = None) -> None:
        self.is_latest = at in (None, log.head)
        self.moments: list[Moment] = []
        self.spans = Spans()
        self.calls = Calls()
        self.effects: dict[str, list[Recorded]] = {}
        self.last_words: dict[str, LastWords] = {}
        self.inputs: dict[str, JsonValue] = {}
        self.decisions: dict[str, Decision] = {}  # By interrupt, in the order that they were made.
        self._asked: dict[str, WorkflowInterrupt] = {}  # Those that are open.
        self._answered: dict[tuple[str, str], Decision] = {}  # By step and name, the latest to a step's own question.
        self._records: dict[tuple[str, str], Record] = {}
        with log.reading():
            run = self._read(log, log.head if at is None else at)
        if run is None:
            compacted = " Its history was compacted." if at is not None and 0 <= at < log.head else ""
            raise WorkflowRunNotFoundError(
                f"Run {log.run_id} has no checkpoint {at}.{compacted} Its latest is {log.head}."
            )
        self.run = run

    def changed(self) -> list[Difference]:
        """What the last checkpoint did to the state in `space`: the run's, or an item's own."""
        return differences(self._before, self.run.private.get(self.space, {}) if self.space else self.run.state)

    def _read(self, log: Log, at: int) -> Run | None:
        replay, run = Replay(inherited=log.inherited()), None
        for _, changes in log.changes():
            for change in changes:
                if change.sequence == at:
                    self.space = change.space if change.state and run and change.space in run.private else ""
                    self._before: JsonObject = dict(run.space(self.space)) if run else {}
                replay.apply(change)
                run = replay.run()
                self._note(change, run)
                if change.sequence >= at:
                    return run if change.sequence == at else None
        return None

    def _note(self, change: Change, run: Run) -> None:
        path, node = change.path or "", change.node
        status: str | None = node.status if node else change.status
        is_repeat = change.effect is not None and self._is_repeat(path, change.effect)
        if not is_repeat:
            self.calls.note(change, run, self.spans.alive_ms)
        self.spans.note(change, run)
        if change.effect and not node:
            record = change.effect.record
            status = "failed" if record.failure else "running" if record.open else status or "completed"
        if change.base or change.document:
            status = run.nodes[path].status if path in run.nodes else run.status
            self._note_whole(change, run)
        if node and node.status == "running" and (change.view or path not in self.inputs):
            told = change.detail or {}
            self.inputs[path] = told["input"] if "input" in told else _input_of(run, path)
        if change.interrupts:
            self._note_questions(change, run, list(change.interrupts))
        if change.effect and not (change.effect.record.open or is_repeat):
            self.effects.setdefault(path, []).append(Recorded(change.effect, run.nodes[path].attempt, change.at_ms))
        if change.usage and change.state and change.type == transitions.STEP_FINISH:
            self._note_last_words(path, change.usage, [run.space(change.space)[key] for key in change.state])
        keys = tuple(change.state) if change.state else ()
        targets = change.hop.targets if change.hop and change.hop.number else None
        self.moments.append(
            Moment(
                change.sequence, change.type, change.at_ms, change.path, status, keys, self._call_of(change), targets
            )
        )

    def _call_of(self, change: Change) -> str | None:
        about = change.effect or change.mark or (change.waits and next(filter(None, change.waits.values()), None))
        if not about or change.node:
            return None
        name = made_in(about.name) if record_kind(about.name) == "pause" else about.name
        if not (call := self.calls.find(change.path or "", name)):
            return None
        return f"{call.name}({call.arguments})" if call.kind in ("task", "workflow") else call.name

    def _is_repeat(self, path: str, effect: Effect) -> bool:
        """Format 1 stores a record again once it is settled whether a retry keeps it. That is no second call."""
        record, earlier = effect.record, self._records.get((path, effect.name))
        self._records[path, effect.name] = record
        return earlier is not None and earlier == replace(record, per_attempt=not record.per_attempt)

    def _note_last_words(self, path: str, usage: WorkflowUsage, written: list[JsonValue]) -> None:
        for value in written:
            match value:
                case [*_, {"kind": "request"} as request, {"kind": "response"} as response]:
                    self.last_words[path] = LastWords(request, response, usage)

    def _note_whole(self, change: Change, run: Run) -> None:
        """A first, imported or upgraded checkpoint has records and answers, but not when they came."""
        for path, records in run.records.items():
            known = self.effects.setdefault(path, [])
            names = {each.effect.name for each in known}
            known += [
                Recorded(Effect(name, each), 0, None)
                for name, each in records.items()
                if not (each.open or name in names)
            ]
        self._note_questions(change, run, [*self._asked, *run.interrupts])
        for key, answer in run.answers.items():
            self.decisions.setdefault(key, Decision.of(answer, None, None))

    def _note_questions(self, change: Change, run: Run, ids: list[str]) -> None:
        for key in ids:
            if interrupt := run.interrupts.get(key):
                self._asked[key] = interrupt
                if "refused" in interrupt.metadata and (last := self._answered.pop(_topic(interrupt), None)):
                    last.verdict, last.asked_again = "not accepted", Question.of(interrupt)
            elif interrupt := self._asked.pop(key, None):
                if answer := run.answers.get(key):
                    self.decisions[key] = self._answered[_topic(interrupt)] = Decision.of(
                        answer, interrupt, change.at_ms
                    )
                else:
                    reason = f"The run {_ENDED[run.status]}." if run.status in _ENDED else None
                    self.decisions[key] = Decision(
                        key, interrupt.node_name, title_of(interrupt), "withdrawn", reason=reason, at_ms=change.at_ms
                    )


_ENDED = {"completed": "completed", "failed": "failed", "cancelled": "was cancelled"}


def _topic(interrupt: WorkflowInterrupt) -> tuple[str, str]:
    """What a question has in common with itself, asked anew."""
    return interrupt.node_name, split_number(interrupt.metadata.get("record", ""))[0]


def _input_of(run: Run, path: str) -> JsonValue:
    """For a step without a template of its own: its list or item, else the input of what contains it."""
    if path in run.items:
        return run.items[path]
    while path:
        if path in run.nodes and run.nodes[path].input is not None:
            return run.nodes[path].input
        if is_indexed(path) and parent(path) in run.items:
            holder, index = split_index(path)
            return run.items[holder][index]
        path = parent(path)
    return run.header.prompt
