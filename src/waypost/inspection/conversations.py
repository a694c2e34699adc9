"""An agent's records, put back together as the conversation that they were.

integrations/recorder names them by agent and turn: `once:agent#1/3/request#1` for a request,
`once:agent#1/3/find_order-5d41402abc4b#1` for a tool's result, and the same with `ask:` for its approval.
"""

import contextlib
import re
from typing import Literal

import msgspec
from msgspec import Struct

from waypost.history.failure import WorkflowFailure
from waypost.history.records import Record
from waypost.history.usage import NO_USAGE, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, fingerprint
from waypost.inspection.questions import Decision, Verdict
from waypost.inspection.responses import model_of, parts_of
from waypost.inspection.story import LastWords, Recorded, Story

_NAME = re.compile(
    r"(?P<within>.*/)?(?P<kind>once|ask):(?P<agent>[^/]*#\d+)/\d+/(?P<what>request|[^/]+-[0-9a-f]{12})#\d+", re.DOTALL
)
_TOLD = {"system-prompt": "instructions", "user-prompt": "prompt", "retry-feedback": "retry prompt"}


class Utterance(Struct):
    kind: str
    content: JsonValue


class ToolCall(Struct, omit_defaults=True):
    """`arguments` are the model's. If a person changed them, `ran_with` has those that the tool got."""

    name: str
    arguments: JsonValue
    ran_with: JsonValue = None
    decision: Decision | None = None
    outcome: Literal["result", "retry", "failed", "denied", "waiting"] | None = None
    content: JsonValue = None
    failure: WorkflowFailure | None = None


class Turn(Struct):
    """One request: what the model was newly `told`, what it `said`, and its tool calls in its own order."""

    attempt: int
    model: str
    told: list[Utterance]
    said: list[Utterance]
    tools: list[ToolCall]
    usage: WorkflowUsage | None
    failure: WorkflowFailure | None


class Conversation(Struct):
    name: str
    turns: list[Turn]
    usage: WorkflowUsage = NO_USAGE


def is_in_conversation(record_name: str) -> bool:
    return _NAME.fullmatch(record_name) is not None


def as_in_conversation(record_name: str, value: JsonValue) -> tuple[str, str, JsonValue] | None:
    """If it is an agent's record: its kind, its name and its result, as a list of calls shows them."""
    if not (name := _NAME.fullmatch(record_name)):
        return None
    stored = value if isinstance(value, dict) else {}
    if name["what"] == "request":
        texts = [part["content"] for part in parts_of(stored) if part["part_kind"] == "text"]
        return "model", model_of(stored) or "request", "".join(texts) or None
    tool = name["what"].rpartition("-")[0]
    return (
        ("question", tool, value) if name["kind"] == "ask" else ("tool", tool, _outcome(stored)[1] if stored else None)
    )


def conversations_in(story: Story, path: str) -> list[Conversation]:
    readers: dict[str, _Reader] = {}

    def reader_of(name: re.Match[str]) -> _Reader:
        key = f"{name['within'] or ''}{name['agent']}"
        return readers.get(key) or readers.setdefault(key, _Reader(re.sub(r"once:|#1\b|-[0-9a-f]{12}", "", key)))

    for recorded in story.effects.get(path, ()):
        if name := _NAME.fullmatch(recorded.effect.name):
            reader_of(name).read(name["kind"], name["what"], recorded)
    for interrupt in story.run.interrupts.values():
        name = _NAME.fullmatch(interrupt.metadata.get("record", "")) if interrupt.node_name == path else None
        if name and (call := reader_of(name).calls.get(name["what"])):
            call.outcome = "waiting"
    if last_words := story.last_words.get(path):
        readers.setdefault("agent#1", _Reader("agent")).read_last(last_words, story.run.nodes[path].attempt)
    return [reader.conversation for reader in readers.values()]


class _Reader:
    def __init__(self, name: str) -> None:
        self.conversation = Conversation(name, [])
        self.calls: dict[str, ToolCall] = {}  # By the name that their records have. Some providers reuse ids.
        self._instructions: JsonValue = None

    def read(self, kind: str, what: str, recorded: Recorded) -> None:
        record = recorded.effect.record
        value = record.value if isinstance(record.value, dict) and not record.failure else {}
        if what == "request":
            self._add_turn(value.get("request", {}), value, recorded.attempt, recorded.effect.usage, record.failure)
        elif call := self.calls.get(what):
            if kind == "ask":
                _note_answer(call, record, recorded.at_ms)
            else:
                call.failure = record.failure
                call.outcome, call.content = ("failed", None) if record.failure else _outcome(value)

    def read_last(self, words: LastWords, attempt: int) -> None:
        self._add_turn(words.request, words.response, attempt, words.usage, None)

    def _add_turn(
        self,
        request: JsonObject,
        response: JsonObject,
        attempt: int,
        usage: WorkflowUsage | None,
        failure: WorkflowFailure | None,
    ) -> None:
        turn = Turn(attempt, model_of(response), self._told(request), [], [], usage, failure)
        for part in parts_of(response):
            if part["part_kind"] == "tool-call":
                turn.tools.append(call := ToolCall(part["tool_name"], _arguments(part.get("args"))))
                self.calls[_call_name(part)] = call
            else:
                turn.said.append(Utterance(part["part_kind"], part.get("content", part)))
        self.conversation.turns.append(turn)
        self.conversation.usage += usage or NO_USAGE

    def _told(self, request: JsonObject) -> list[Utterance]:
        told = []
        if request.get("instructions") not in (None, self._instructions):
            self._instructions = request["instructions"]
            told.append(Utterance("instructions", self._instructions))
        for part in request.get("parts", ()):
            if part.get("outcome") == "retried" and (call := self.calls.get(_call_name(part))):
                call.outcome, call.content, call.failure = "retry", part["content"], None
            elif part["part_kind"] in _TOLD:
                told.append(Utterance(_TOLD[part["part_kind"]], part["content"]))
        return told


def _call_name(part: JsonObject) -> str:
    return f"{part.get('tool_name')}-{fingerprint(part.get('tool_call_id'))[:12]}"


def _arguments(given: JsonValue) -> JsonValue:
    """Some models send them as JSON text, which may be broken."""
    if isinstance(given, str):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(given)
    return given


def _outcome(result: JsonObject) -> tuple[Literal["result", "retry", "failed", "waiting"], JsonValue]:
    match result.get("kind"):
        case "tool_return" | "tool_content_result" | "tool_return_with_raw_content" | "commands":
            return "result", result.get("result")
        case "validation_error":
            return "retry", result.get("errors")
        case "model_retry":
            return "retry", result.get("message")
        case "tool_failed":
            return "failed", result.get("message")
        case "approval_required" | "call_deferred":
            return "waiting", None
    return "result", result


def _note_answer(call: ToolCall, record: Record, at_ms: int | None) -> None:
    """A later record of the tool's result replaces the outcome, which stands only where a person gave the result."""
    corrected = isinstance(record.value, dict) and record.value
    verdict: Verdict = record.refusal or ("approved with changes" if corrected else "approved")
    call.decision = Decision("", "", "", verdict, record.by, record.reason, at_ms=at_ms)
    call.ran_with = corrected or None
    call.outcome = "denied" if record.refusal else None
