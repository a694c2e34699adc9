"""The commands that read a run through time."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Annotated

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.reports import headline, say_what_continues, verdict
from waypost.cli.session import Session
from waypost.cli.terminal import Exit, Part, brief, moment, short, status
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.paths import made_in, record_kind, record_label
from waypost.history.records import Record
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.values import JsonObject
from waypost.inspection.standing import object_of
from waypost.runtime.events import WorkflowEvent


async def history(run: opt.RunId, store: opt.StoreUrl = None, as_json: opt.Json = False) -> None:
    """List a run's checkpoints. N in RUN@N is the first column."""
    async with Session.open(store, as_json) as session:
        log = await session.client.store.journal.log(await session.client.resolve(run), whole=True)
    events, rows = [], []
    for _, change, replay in log.steps():
        events.append(event := _event_of(change, replay))
        rows.append([*_event_row(event), f"wrote {', '.join(change.state)}" if change.state else ""])
        if (named := change.effect or change.mark) and not change.answer:
            rows[-1][-2] = _call_note(change, replay.run().records.get(change.path or "", {}), named.name)
        elif change.waits and any(change.waits.values()):
            rows[-1][-2] = ", ".join(object_of(wait) for wait in change.waits.values() if wait)
    if as_json:
        session.terminal.json(events)
    else:
        merged = [[*row[:-2], row[-2] or row[-1]] for row in rows]
        session.terminal.table(merged, ["N", "TIME", "EVENT", "STEP", "STATUS", "NOTE"])


def _call_note(change: Change, records: Mapping[str, Record], name: str) -> str:
    """The call as the code wrote it, and what this change tells of it."""
    if record_kind(name) == "pause":
        return f"the {record_label(name)} of {record_label(made_in(name)) or change.path}"
    start = records[name].start if name in records else None
    call = f"{record_label(name)}({start.preview})" if start and start.preview else record_label(name)
    if change.effect is None:
        return f"{call} was given up" if change.mark and change.mark.abandoned else call
    record = change.effect.record
    if record.failure:
        attempt = f" in attempt {record.tries}" if record.open else ""
        return f"{call} raised {record.failure.type}{attempt}: {record.failure.message}"
    return call if record.open or record.value is None else f"{call} → {brief(record.value)}"


def _event_of(change: Change, replay: Replay) -> WorkflowEvent:
    event = WorkflowEvent.of(replay.run().run_id, change)
    if change.document and (moved := replay.document()["transition"]):  # It was written whole, by another program.
        return dataclasses.replace(event, status=moved["to_status"], data=moved["detail"])
    return event


def _event_row(event: WorkflowEvent) -> list[Part]:
    data, kind = event.data, transitions.label(event.type or event.kind)
    if event.kind != "transition":
        note = brief(data)
    elif "approved" in data:
        note = verdict(data["approved"], False, data.get("by"), data.get("reason"))
    else:
        note = str(data.get("error") or data.get("reason") or _subject(event) or data.get("stop_reason") or "")
    time = moment(event.at_ms) if event.at_ms else ""
    return [str(event.position), (time, "dim"), kind, event.path or "", status(event.status or ""), note]


def _subject(event: WorkflowEvent) -> str:
    """The signal or the call that a transition is about, by the name that the user's code has for it."""
    name = str(event.data.get("name") or "")
    if event.type == transitions.SIGNAL:
        return name
    label = record_label(name) or name
    return f"{label}({event.data['arguments']})" if "arguments" in event.data else label


async def follow(
    run: opt.RunId,
    after: opt.After = None,
    until_finished: Annotated[bool, Option("--until-finished", help="Keep following while it waits.")] = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Print a run's events as they happen, until it finishes or waits."""
    async with Session.open(store, as_json) as session:
        found, terminal = await session.load(run), session.terminal
        if found.status == "running" and await session.client.is_stranded(found.run_id):
            await say_what_continues(session, found)
        width = max(map(len, found.header.steps), default=0)
        speaker = None  # The step whose tokens are on the current line.
        async for event in session.client.follow(found.run_id, after, until_finished=until_finished):
            if as_json:
                terminal.json(event, indent=None)
                continue
            was, speaker = speaker, event.path if event.kind == "token" else None
            if was not in (None, speaker):
                terminal.say()
            if speaker is None:
                number, time, kind, path, moved, note = _event_row(event)
                gap = " " * (11 - len(event.status or ""))
                terminal.say(f"{number:>4}  ", time, f"  {kind:14}  {path:{width}}  ", moved, gap, note)
            else:
                terminal.append(f"{'' if was == speaker else f'      {speaker}: '}{event.data}")
        found = await session.load(found.run_id)
        terminal.say(*headline(found))
        return Exit.of(found.status)


async def diff(
    before: opt.Checkpoint,
    after: Annotated[str | None, Argument(metavar="[RUN[@N]]", help="What to compare it with.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Compare two runs or checkpoints. Alone, RUN@N is compared with the one before, and RUN with its first."""
    from waypost.inspection.changes import differences

    async with Session.open(store, as_json) as session:
        run_id, sequence = await session.locate(before)
        sides = [(await session.replay(run_id, sequence)).run()]
        if after is not None:
            sides.append((await session.replay(*await session.locate(after))).run())
        else:
            log = await session.client.store.journal.log(run_id, whole=True)
            earlier = [each.sequence for _, changes in log.changes() for each in changes]
            earlier = earlier[:1] if sequence is None else earlier[: earlier.index(sequence)] or [sequence]
            sides.insert(0, (await session.replay(run_id, earlier[-1])).run())
    found, terminal = differences(*map(_comparable, sides)), session.terminal
    if as_json:
        terminal.json(found)
        return
    terminal.say((" → ".join(f"{short(side.run_id)}@{side.sequence}" for side in sides), "bold"))
    for each in found:
        if each.kind == "added":
            terminal.say((f"+ {each.path}", "green"), f"  {brief(each.after, 400)}")
        elif each.kind == "removed":
            terminal.say((f"- {each.path}", "red"), f"  {brief(each.before, 400)}")
        elif each.kind == "changed":
            old, new = _from_first_difference(each.before, each.after)
            terminal.say((f"~ {each.path}", "yellow"), f"  {old} → {new}")
        else:
            terminal.say((f"~ {each.path}", "yellow"), "  has its keys in another order")
    if not found:
        terminal.say("The state and the steps' statuses are the same.")


def _from_first_difference(before: object, after: object) -> list[str]:
    texts = [json.dumps(value, ensure_ascii=False) for value in (before, after)]
    start = max(0, len(os.path.commonprefix(texts)) - 40)  # noqa: RUF071
    return ["…" * bool(start) + text[start : start + 200] + "…" * (len(text) > start + 200) for text in texts]


def _comparable(run: Run) -> JsonObject:
    statuses = dict.fromkeys(run.header.steps, "pending") | {path: node.status for path, node in run.nodes.items()}
    return {"status": run.status, "steps": dict(sorted(statuses.items())), "state": run.state}
