"""`waypost show`: one run, or one of its steps, from the same account that the inspector draws."""

import collections
import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from typer import Option

from waypost.cli import options as opt
from waypost.cli.questions import show_commands, show_question
from waypost.cli.reports import run_as_json, say_what_continues, why
from waypost.cli.session import Session
from waypost.cli.terminal import Part, Terminal, brief, consumed, duration, moment, relative, short, status
from waypost.errors import ValidationError
from waypost.history.checkpoint import FINISHED
from waypost.history.paths import indexed, is_indexed, parent
from waypost.history.records import PENDING
from waypost.history.values import as_text
from waypost.inspection.call_tree import CallRow, call_rows, heading_of
from waypost.inspection.conversations import Conversation, Utterance
from waypost.inspection.questions import Decision
from waypost.inspection.reports import progress_of, step_report
from waypost.inspection.standing import awaited_in, shown_status
from waypost.inspection.story import Story
from waypost.inspection.subjects import subjects_of
from waypost.inspection.undos import undo_rows

_MOST_CALLS = 50
_MOST_CALLING_STEPS = 10  # Beyond that, a step's calls show only with --step.


async def show(
    run: opt.Checkpoint,
    step: Annotated[str | None, Option(metavar="PATH", help="All of one step: attempts, calls and output.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Show a run's steps, state and open questions, now or at a checkpoint."""
    async with Session.open(store, as_json) as session:
        run_id, sequence = await session.locate(run)
        story = Story(await session.client.store.journal.log(run_id, whole=True), sequence)
        found, terminal = story.run, session.terminal
        if step is not None and step not in found.nodes and (as_json or step not in found.visits):
            raise ValidationError(f"Run {run_id} has not reached a step {step!r}. Leave out --step to see its steps.")
        if as_json:
            whole = run_as_json(found)
            terminal.json(whole if step is None else whole["steps"][step])
            return
        stranded = sequence is None and await session.client.is_stranded(run_id)
        if step is not None:
            _show_step(terminal, story, step, stranded)
            return
        _show_run(terminal, story, stranded)
        await _show_family(session, run_id)
        shape = await session.client.shape(found.header.definition_digest) if found.interrupts else None
        for interrupt in found.interrupts.values():
            show_question(terminal, interrupt, subjects_of(interrupt, found, shape))
            if sequence is None:
                terminal.say()
                show_commands(session, found, interrupt, continues=False)
        if sequence is None:
            if found.status not in ("completed", "cancelled") and not found.interrupts:
                terminal.say()
            await say_what_continues(session, found)


async def _show_family(session: Session, run_id: str) -> None:
    client, terminal = session.client, session.terminal
    children = await client.runs(parent=run_id, limit=20)
    for title, runs in ("Retries and forks", await client.runs(forked_from=run_id)), ("Children", children):
        rows: list[list[Part]] = [
            [
                short(run.run_id),
                status("queued" if run.queued else run.status),
                run.workflow_name,
                (moment(run.created_at_ms), "dim"),
            ]
            for run in runs
        ]
        _section(terminal, title, rows)
    if children.next is not None:
        terminal.say(("  There are more: ", "dim"), session.command("runs", "--parent", short(run_id)))


def _section(terminal: Terminal, title: str, rows: Iterable[list[Part]]) -> None:
    if rows := list(rows):
        terminal.say()
        terminal.say((title, "bold"))
        terminal.table(rows, indent="  ")


def _show_run(terminal: Terminal, story: Story, stranded: bool) -> None:
    run, header = story.run, story.run.header
    terminal.say(
        (header.workflow_name, "bold"), " ", status(shown_status(run)), f": {reason}" if (reason := why(run)) else ""
    )
    about = {
        "run": run.run_id,
        "checkpoint": str(run.sequence),
        "started": header.created_at_ms and moment(header.created_at_ms),
        "updated": run.updated_at_ms and f"{moment(run.updated_at_ms)} ({relative(run.updated_at_ms)})",
        "key": header.idempotency_key,
        "thread": header.thread_id,
        "tenant": header.tenant,
        "priority": header.priority and str(header.priority),
        "times out": run.status not in FINISHED and header.deadline_ms and moment(header.deadline_ms),
        "forked from": short(header.forked_from_checkpoint_id or header.forked_from_run_id or ""),
        "parent": short(header.parent_run_id or ""),
        "prompt": header.prompt and as_text(header.prompt),
        "used": consumed(run.usage),
    }
    terminal.table([[(name, "dim"), value] for name, value in about.items() if value], indent="  ")
    _section(terminal, "Steps", _step_rows(story, "", stranded))
    for path, calls in story.calls.by_step.items():
        if run.header.steps == (path,) or (
            len(story.calls.by_step) <= _MOST_CALLING_STEPS and any(call.kind == "task" for call in calls)
        ):
            rows = list(call_rows(story, path, stranded=stranded))
            _section(terminal, f"Calls of {path}", _call_rows(story, rows[-_MOST_CALLS:]))
            if len(rows) > _MOST_CALLS:
                terminal.say((f"  These are the last of {len(rows):,}. For all of them, add --step {path}", "dim"))
    undos: list[list[Part]] = [[row.what, row.standing, (row.undo_path or "", "dim")] for row in undo_rows(story)]
    _section(terminal, "Undo", undos)
    _section(terminal, "Answers", map(_decision_row, story.decisions.values()))
    coming: list[list[Part]] = [
        [each.path, f"waits for {each.what}", f"At {moment(each.at_ms)} {each.then}" if each.at_ms else each.then]
        for each in awaited_in(run)
    ]
    _section(terminal, "What happens next", coming)
    _section(terminal, "State", ([key, (brief(value), "dim")] for key, value in run.state.items()))


def _decision_row(decision: Decision) -> list[Part]:
    when = moment(decision.at_ms) if decision.at_ms else ""
    return [decision.path, (when, "dim"), str(decision), _unless_none(decision.value)]


def _unless_none(value: object) -> Part:
    return "" if value is None else (brief(value), "dim")


def _step_rows(story: Story, within: str, stranded: bool) -> Iterator[list[Part]]:
    """Items and visits are one count, apart from those that need attention, unless they are what was asked for."""
    run, progress = story.run, progress_of(story.run, stranded=stranded)
    listed = list(
        dict.fromkeys([*(() if "" in run.laps else run.header.steps), *run.visits, *run.nodes, *run.arrivals])
    )
    inner: dict[str, list[str]] = collections.defaultdict(list)
    for path in listed:
        holder = parent(path)
        is_lap = holder not in run.nodes and holder not in run.arrivals and is_indexed(holder)
        inner[parent(holder) if is_lap else holder].append(path)
    asking = {interrupt.node_name for interrupt in run.interrupts.values()}

    def walk(path: str) -> Iterator[list[Part]]:
        if visits := run.visits.get(path):
            yield [path, "", "", f"{visits:,} visit{'s' * (visits > 1)}", ""]
            for each in inner[path]:
                if path == within or each == indexed(path, visits) or each in progress.failed.get(path, ()):
                    yield from walk(each)
            return
        node, is_map = run.nodes.get(path, PENDING), path in progress.items
        took = duration(progress.durations_ms[path]) if path in progress.durations_ms else ""
        notes = [f"{node.attempt} attempts" * (node.attempt > 1), "waits for an answer" * (path in asking)]
        if is_map:
            done = sum(run.nodes[each].status == "completed" for each in inner[path])
            notes.append(f"{done:,}/{progress.items[path]:,} items")
        if path in run.step_usage:
            notes.append(consumed(run.step_usage[path]))
        result = (
            (f"{node.failure.type}: {node.failure.message}", "red")
            if node.failure
            else _unless_none(run.outputs.get(path))
        )
        yield [path, status(progress.steps.get(path, "pending")), took, ", ".join(filter(None, notes)), result]
        for each in inner[path]:
            if path == within or not is_map or run.nodes[each].status != "completed" or each in progress.failed:
                yield from walk(each)

    for path in [within] if within else inner[""]:
        yield from walk(path)


def _show_step(terminal: Terminal, story: Story, path: str, stranded: bool) -> None:
    report = step_report(story, path, stranded=stranded)
    terminal.table(list(_step_rows(story, path, stranded)))
    spans: list[list[Part]] = [
        [
            (moment(span.start_ms), "dim"),
            span.label,
            "until now" if span.end_ms is None else duration(span.end_ms - span.start_ms),
            (span.failure.message, "red") if span.failure else "",
        ]
        for span in report.spans
    ]
    _section(terminal, "Attempts and waits", spans if len(spans) > 1 else ())
    for conversation in report.conversations:
        _section(terminal, f"Conversation of {conversation.name}", _conversation_rows(conversation))
    _section(terminal, "Calls", _call_rows(story, report.calls))
    _section(terminal, "Answers", map(_decision_row, report.decisions))
    if failure := report.node.failure:
        terminal.say()
        terminal.block(failure.traceback or failure.message, indent="")
    elif (output := report.output) is not None:
        terminal.say()
        text = output if isinstance(output, str) else json.dumps(output, indent=2, ensure_ascii=False)
        terminal.block(text, indent="")


def _conversation_rows(conversation: Conversation) -> Iterator[list[Part]]:
    for turn in conversation.turns:
        yield from map(_part_row, turn.told)
        yield [
            ("model", "dim"),
            (turn.failure.message, "red") if turn.failure else consumed(turn.usage) if turn.usage else "",
        ]
        yield from map(_part_row, turn.said)
        for call in turn.tools:
            yield [("tool", "dim"), f"{call.name} {brief(call.ran_with or call.arguments, 400)}"]
            if call.decision:
                yield ["", str(call.decision)]
            if call.failure or call.outcome:
                yield [
                    "",
                    (call.failure.message, "red") if call.failure else f"{call.outcome}: {brief(call.content, 400)}",
                ]


def _part_row(part: Utterance) -> list[Part]:
    return [(part.kind, "dim"), brief(part.content, 400)]


def _call_rows(story: Story, rows: Iterable[CallRow]) -> Iterator[list[Part]]:
    """`@N` is the checkpoint before a call, from which a fork makes it again."""
    generation = 0
    for row in rows:
        call = story.calls.by_step[row.path][row.index]
        if row.generation > generation:
            yield ["", ("continued as new", "dim"), "", "", "", ""]
        generation = max(generation, row.generation)
        backoffs = [span.end_ms - span.start_ms for span in call.spans if span.kind == "backoff" and span.end_ms]
        notes = [
            f"{row.attempts} attempts" * (row.attempts > 1),
            f"{duration(sum(backoffs))} of backoff" * bool(backoffs),
        ]
        yield [
            ("kept" if call.began is None else f"@{call.began - 1}", "dim"),
            "  " * row.depth + heading_of(call),
            status(row.status),
            "" if row.took_ms is None else duration(row.took_ms),
            ", ".join(filter(None, notes)),
            (row.outcome or short(row.child_run_id or ""), "red" if call.failure else "dim"),
        ]
