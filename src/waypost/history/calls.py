"""The records of the calls and waits inside a step: how they are written, and what a retry or a fork makes of them.

A call's record is saved twice: `open` before the call runs, and again with its outcome. What is learnt after that,
such as that the code gave up on the call, is a `Mark`.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from waypost.history.paths import made_in, record_kind, record_label, split_number
from waypost.history.records import Effect, Mark, Record, Wait
from waypost.history.values import JsonObject, JsonValue

Records: TypeAlias = dict[str, Record]  # One step's, by name.

WAIT_KINDS = frozenset({"ask", "sleep", "signal", "timer", "child", "pause"})
_SPENT = "undone"  # A hash that no call's arguments have.


class Ask(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A wait as a step asks for it. The scheduler gives it a deadline and an interrupt."""

    wait: Wait
    timeout_ms: int | None = None
    reason: str | None = None
    payload: JsonValue = None
    metadata: JsonObject = {}


Entry: TypeAlias = Effect | Mark | list[Ask]  # What a running step tells its run.
ENTRY_TYPES = (Effect, Mark, list)


def write(records: Records, effect: Effect) -> None:
    """An outcome does not repeat what was saved at the call's start."""
    record, before = effect.record, records.get(effect.name)
    if before and record.start is None:
        record = replace(record, start=before.start, undone=before.undone)
    records[effect.name] = record
    if effect.tries_again:
        records.update(for_next_attempt(records, within=effect.name))


def spender_of(effect: Effect) -> str | None:
    """The name of the task or the `once` that has used what the effect reports. An agent's request has none."""
    name = made_in(effect.name) if record_kind(effect.name) == "usage" else effect.name
    is_agents = record_kind(name) == "once" and "#" in record_label(name)
    return record_label(name) if effect.usage and name and not is_agents else None


def open_wait(records: Records, wait: Wait) -> None:
    before = records.get(wait.name)
    if wait.start and not (before and not before.open and before.hash == wait.hash):
        redone = before is not None and before.is_redo
        records[wait.name] = Record(wait.hash, start=wait.start, open=True, optional=redone)


def amend(records: Records, mark: Mark) -> None:
    if record := records.get(mark.name):
        if mark.abandoned and record_kind(mark.name) == "signal":  # Its signal goes back to the run.
            record = Record(record.hash, start=record.start, open=True)
        changed = {field: value for field in Mark.__struct_fields__[1:] if (value := getattr(mark, field)) is not None}
        records[mark.name] = replace(record, **changed)


def is_setback(name: str, record: Record) -> bool:
    """Whether the call failed, timed out or was given up, so that a retry may have it go otherwise."""
    if record.abandoned:
        return True
    return not record.open and (record.per_attempt if record.failure else record_kind(name) == "timer")


def is_uncaught_refusal(record: Record) -> bool:
    """Whether it was refused or has expired, and the code has not gone on from that."""
    return record.refusal is not None and not (record.caught or record.abandoned)


def uncaught_refusals(records: Mapping[str, Record]) -> list[str]:
    """Those that no function around them has gone on from either."""
    return [
        name
        for name, record in records.items()
        if is_uncaught_refusal(record)
        and all(
            outer.open or is_uncaught_refusal(outer) for outer in filter(None, map(records.get, _calls_around(name)))
        )
    ]


def followers(records: Mapping[str, Record]) -> dict[str, str]:
    """From each setback that the code went on from, to the first lasting call that followed it.

    Say a step calls `send` until it succeeds. The good call counts as following the failed ones, so a retry replays
    them all, and nothing is sent twice.
    """
    found: dict[str, str] = {}
    failed: dict[tuple[str, str], list[str]] = {}
    for name, record in records.items():
        for setback in record.start.follows if record.start else ():
            found.setdefault(setback, name)
        if record.failure and not record.open:
            failed.setdefault((split_number(name)[0], record.hash), []).append(name)
    for name, record in records.items() if failed else ():
        if not (record.open or record.per_attempt):
            base, count = split_number(name)
            for earlier in failed.get((base, record.hash), ()):
                if split_number(earlier)[1] < count:
                    found.setdefault(earlier, name)
    return found


def for_next_attempt(records: Records, *, within: str = "", again: Collection[str] = ()) -> Records:
    """The records as a retry finds them: all of a step's, or those `within` one call.

    Results stay. A setback stays if a lasting call followed it, unless it is named in `again`. Other setbacks, and
    `per_attempt` results, are opened, so that they are made again under the same key. The retry may then take another
    way, so the waits that came after them become optional.
    """
    prefix = f"{within}/" if within else ""
    own = {name: each for name, each in records.items() if name.startswith(prefix) and not _is_spent_pause(name, each)}
    standing = followers(own).keys() - again
    reopened = {
        name: record
        for name, record in own.items()
        if name not in standing and (record.per_attempt or is_setback(name, record) or name in again)
    }
    first_order: dict[str, int] = {}  # By the call that they were made in.
    for name, record in reopened.items():
        if record.order:
            first_order[made_in(name)] = min(record.order, first_order.get(made_in(name), record.order))
    overridden = {made_in(name) for name in again}
    for name, record in own.items():
        if name in reopened:
            own[name] = _reopened(record)
        elif (first := first_order.get(made_in(name))) and (record.order or first) >= first:
            if record_kind(name) in WAIT_KINDS or made_in(name) in overridden:
                own[name] = replace(record, optional=True)
            if record.start and not set(again).isdisjoint(record.start.follows):
                follows = tuple(each for each in record.start.follows if each not in again)
                own[name] = replace(own[name], start=replace(record.start, follows=follows))
    if undone := {name for name, each in own.items() if each.undone and not (name in standing or each.refusal)}:
        own |= {name: replace(record, optional=True) for name, record in own.items() if made_in(name) in undone}
        own |= {name: _to_be_redone(own[name]) for name in undone}
    return own


def _to_be_redone(record: Record) -> Record:
    """A service has spent the key of a call that was undone. So its record only keeps that name from being reused."""
    if record.has_undo and record.start:
        return Record(_SPENT, start=replace(record.start, undo=None), optional=True)
    return Record(record.hash, start=record.start, open=True, optional=True, order=record.order)


def is_spent(records: Mapping[str, Record], name: str) -> bool:
    """Whether the call, or one around it, was undone, and will be made anew instead of being replayed."""
    return any(each in records and records[each].hash == _SPENT for each in (name, *_calls_around(name)))


def _is_spent_pause(name: str, record: Record) -> bool:
    return not record.open and not record.refusal and record_kind(name) == "pause"


def _reopened(record: Record) -> Record:
    if record.abandoned and (record.open or not record.per_attempt):
        return replace(record, optional=True)  # A result that came too late for the last attempt serves this one.
    return Record(record.hash, start=record.start, open=True, optional=True, order=record.order)


def for_fork(records: Records) -> Records:
    """A workflow function's records as a fork takes them over.

    Finished calls replay where they still match, and the code is free to pass over any, since the fork may have other
    arguments. Questions are asked again, as an approval covers one run. What was unfinished starts afresh, and so does
    a call that a refusal ended.
    """
    forked: Records = {}
    refused = {made_in(name) for name, record in records.items() if is_uncaught_refusal(record)}
    entered = _finished_with_questions(for_next_attempt(records))
    for name, record in for_next_attempt(_with_standing_setbacks(records, entered)).items():
        is_refused = name in refused or (record.refusal and record_kind(name) not in WAIT_KINDS)
        if record_kind(name) == "ask" or name in entered or is_refused:
            record = Record(record.hash, start=record.start, open=True, order=record.order, abandoned=record.abandoned)
        if record.start and record.start.undo:  # A fork does not undo what it has inherited.
            record = replace(record, start=replace(record.start, undo=None))
        if record_kind(name) != "pause":
            forked[name] = replace(record, optional=True, tries=0, failure=None if record.open else record.failure)
    return forked


def _finished_with_questions(records: Records) -> set[str]:
    """The called workflows that a fork must enter again, to ask anew. Not a task, which would repeat its own work."""
    found: set[str] = set()
    for name, record in records.items():
        if record_kind(name) == "ask" and not record.abandoned:
            finished = [outer for outer in _calls_around(name) if outer in records and not records[outer].open]
            if all(record_kind(outer) == "workflow" and not is_setback(outer, records[outer]) for outer in finished):
                found.update(finished)
    return found


def _with_standing_setbacks(records: Records, finished: set[str]) -> Records:
    """A workflow that finished has gone on from all its setbacks. No call may say so, so each names itself."""
    return records | {
        name: replace(record, start=replace(record.start, follows=(*record.start.follows, name)))
        for name, record in records.items()
        if record.start and is_setback(name, record) and not finished.isdisjoint(_calls_around(name))
    }


def _calls_around(name: str) -> Iterator[str]:
    while name := made_in(name):
        yield name
