"""A turn that failed or was cancelled, read back from its step's records so that the next turn knows what it did."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from waypost.history.paths import numbered, record_base
from waypost.history.records import Record
from waypost.history.values import JsonObject
from waypost.integrations.recorder.approvals import refusal_text
from waypost.integrations.recorder.records import REQUEST, WAITING, Spot
from waypost.integrations.recorder.steps import STEP_AGENT

_RUN = numbered(STEP_AGENT, 1)


class Exchange(NamedTuple):
    """One response of the model."""

    turn: int
    response: JsonObject
    records: Mapping[str, Record]

    def has_call(self, tool: str, call_id: str) -> bool:
        place = Spot(self.turn, tool, call_id).within(_RUN)
        return any(_last(self.records, kind, place) for kind in ("once", "ask"))

    def outcome(self, tool: str, call_id: str) -> JsonObject | str:
        """The record of a call's result, or what to tell the model in its place. Every provider insists on one."""
        place = Spot(self.turn, tool, call_id).within(_RUN)
        made, asked = _last(self.records, "once", place), _last(self.records, "ask", place)
        if made and made.failure:
            return "The call failed."
        if made and not made.open and made.value.get("kind") not in WAITING:
            return dict(made.value)
        if asked and asked.refusal:
            return refusal_text(asked.reason)
        if asked and asked.open:
            return "The call was not made: the turn was stopped while it waited for a person."
        if _response(self.records, self.turn + 1):
            return "The call's result was not kept."
        return "The turn was stopped before the call finished. It may or may not have taken effect."


def exchanges(records: Mapping[str, Record]) -> Iterator[Exchange]:
    for turn in itertools.count(1):
        if (response := _response(records, turn)) is None:
            return
        yield Exchange(turn, response, records)


def _response(records: Mapping[str, Record], turn: int) -> JsonObject | None:
    record = _last(records, "once", Spot(turn).within(_RUN) + REQUEST)
    return None if record is None or record.open or record.failure else dict(record.value)


def _last(records: Mapping[str, Record], kind: str, place: str) -> Record | None:
    """A place has several if a request was tried again, or a tool was called again after its approval."""
    names = (numbered(record_base(kind, place), count) for count in itertools.count(1))
    found = [records[name] for name in itertools.takewhile(records.__contains__, names)]
    succeeded = [record for record in found if not (record.open or record.failure)]
    candidates = succeeded if kind == "once" and succeeded else found
    return candidates[-1] if candidates else None
