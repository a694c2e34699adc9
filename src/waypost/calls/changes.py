"""The question that a run asks when its code no longer makes the calls that it has on record."""

from collections.abc import Mapping

from waypost.calls.call import Call
from waypost.calls.waits import Pause
from waypost.history.calls import Ask
from waypost.history.paths import numbered, record_base, record_kind, record_label
from waypost.history.records import Record, Wait
from waypost.history.values import JsonObject, fingerprint

_MOST_SHOWN = 20


def question_name(within: str) -> str:
    return numbered(record_base("pause", "changed", within or None), 1)


def question(path: str, passed_over: Mapping[str, Record], new: list[Call]) -> Pause:
    """It is known by what was passed over alone, since arguments that come of chance differ on every replay."""
    recorded = [
        _shown(record_kind(name), record_label(name), record.start.preview if record.start else "")
        | {"status": "begun" if record.open else "failed" if record.failure else "finished"}
        for name, record in list(passed_over.items())[:_MOST_SHOWN]
    ]
    asked = [_shown(call.kind, call.label, call.preview) for call in new[:_MOST_SHOWN]]
    reason = (
        f"The code of step {path!r} has changed: it now makes {_in_words(asked[0])}, where the run has "
        f"{_in_words(recorded[0])} on record. Nothing was called. Put the old code back, and the run goes on by "
        "itself; approve, to go on with the new code; or refuse, to cancel the run."
    )
    wait = Wait("changed", "", fingerprint([[name, record.hash] for name, record in sorted(passed_over.items())]))
    pause = Pause("changed", "The changed code", Ask(wait, None, reason, {"recorded": recorded, "asked": asked}))
    pause.in_background, pause.future = True, new[0].future.get_loop().create_future()
    return pause


def _shown(kind: str, label: str, preview: str) -> JsonObject:
    return {"kind": kind, "name": label, "arguments": preview}


def _in_words(call: JsonObject) -> str:
    nouns = {"ask": "the question", "sleep": "the sleep", "signal": "a wait for the signal", "timer": "the timeout"}
    if noun := nouns.get(call["kind"]):
        return f"{noun} {call['name']!r}"
    return f"the call {call['name']}({call['arguments']})"
