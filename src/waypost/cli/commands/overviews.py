"""The commands that only read. They create no store, and need no workflow's code."""

import collections
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.questions import place_of, show_commands, show_question
from waypost.cli.reports import run_as_json, say_what_continues, verdict, why
from waypost.cli.session import Session
from waypost.cli.terminal import Part, Terminal, brief, consumed, duration, moment, relative, short, status
from waypost.definition.mermaid import to_mermaid
from waypost.errors import ValidationError, WorkflowRunNotFoundError
from waypost.history.paths import is_indexed, parent
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.inspection.questions import title_of


async def runs(
    workflow: opt.WorkflowName = None,
    statuses: opt.Statuses = None,
    thread: Annotated[str | None, Option(metavar="ID", help="Only this thread's.")] = None,
    search: Annotated[str | None, Option(metavar="TEXT", help="The start of an id or of a key.")] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Started since this time, or this long ago.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Started before it.")] = None,
    limit: opt.Limit = 20,
    after: opt.After = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """List runs, newest first."""
    async with Session.open(store, as_json) as session:
        page = await session.client.runs(
            workflow=workflow,
            status=statuses or None,
            thread_id=thread,
            search=search,
            since_ms=None if since is None else opt.read_time_ms(since, "--since"),
            until_ms=None if until is None else opt.read_time_ms(until, "--until"),
            after=after,
            limit=limit,
        )
    terminal = session.terminal
    if as_json:
        terminal.json(list(page))
    elif page:
        rows: list[list[Part]] = [
            [
                short(run.run_id),
                status(run.status),
                run.workflow_name,
                relative(run.updated_at_ms),
                run.thread_id or "",
                (run.idempotency_key or "", "dim"),
            ]
            for run in page
        ]
        terminal.table(rows, ["RUN", "STATUS", "WORKFLOW", "UPDATED", "THREAD", "KEY"])
    else:
        terminal.say(f"No run in {session.client.store.database.label} matches.")
    _say_more(terminal, page.next)


def _say_more(terminal: Terminal, after: int | None) -> None:
    if after is not None:
        terminal.say((f"There are more. Add --after {after}, or raise --limit.", "dim"))


async def inbox(
    workflow: opt.WorkflowName = None,
    limit: opt.Limit = 50,
    after: opt.After = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """List the open questions of all runs, oldest first."""
    async with Session.open(store, as_json) as session:
        page = await session.client.inbox(workflow=workflow, after=after, limit=limit)
    terminal = session.terminal
    if as_json:
        terminal.json(list(page))
    elif page:
        rows: list[list[Part]] = [
            [
                short(item.run_id),
                item.workflow_name,
                place_of(asked := item.interrupt),
                relative(asked.created_at_ms) if asked.created_at_ms else "",
                relative(asked.deadline_ms) if asked.deadline_ms else "",
                title_of(asked),
            ]
            for item in page
        ]
        terminal.table(rows, ["RUN", "WORKFLOW", "STEP", "ASKED", "DEADLINE", "QUESTION"])
        terminal.say(("To see all of one, and how to answer: ", "dim"), session.command("show", short(page[0].run_id)))
    else:
        terminal.say("No question is open.")
    _say_more(terminal, page.next)


async def show(
    run: opt.Checkpoint,
    step: Annotated[str | None, Option(metavar="PATH", help="All of one step: output, error and items.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Show a run's steps, state and open questions, now or at a checkpoint."""
    async with Session.open(store, as_json) as session:
        run_id, sequence = await session.locate(run)
        found, terminal = (await session.replay(run_id, sequence)).run(), session.terminal
        if step is not None and step not in found.nodes:
            raise ValidationError(f"Run {run_id} has not reached a step {step!r}. Leave out --step to see its steps.")
        if as_json:
            whole = run_as_json(found)
            terminal.json(whole if step is None else whole["steps"][step])
        elif step is not None:
            _show_step(terminal, found, step)
        else:
            _show_run(terminal, found)
            for interrupt in found.interrupts.values():
                show_question(terminal, interrupt)
                if sequence is None:
                    terminal.say()
                    show_commands(session, found, interrupt, continues=False)
            if sequence is None:
                if found.status not in ("completed", "cancelled") and not found.interrupts:
                    terminal.say()
                await say_what_continues(session, found)


def _show_run(terminal: Terminal, run: Run) -> None:
    header = run.header
    terminal.say((header.workflow_name, "bold"), " ", status(run.status), f": {reason}" if (reason := why(run)) else "")
    about = {
        "run": run.run_id,
        "checkpoint": str(run.sequence),
        "started": header.created_at_ms and moment(header.created_at_ms),
        "updated": run.updated_at_ms and f"{moment(run.updated_at_ms)} ({relative(run.updated_at_ms)})",
        "key": header.idempotency_key,
        "thread": header.thread_id,
        "forked from": short(header.forked_from_checkpoint_id or header.forked_from_run_id or ""),
        "prompt": header.prompt,
        "used": consumed(run.usage),
    }
    terminal.table([[(name, "dim"), value] for name, value in about.items() if value], indent="  ")
    answers: list[list[Part]] = [
        [each.path, verdict(each.approved, each.expired, each.by, each.reason), _unless_none(each.value)]
        for each in run.answers.values()
    ]
    state: list[list[Part]] = [[key, (brief(value), "dim")] for key, value in run.state.items()]
    for title, rows in ("Steps", list(_step_rows(run, ""))), ("Answers", answers), ("State", state):
        if rows:
            terminal.say()
            terminal.say((title, "bold"))
            terminal.table(rows, indent="  ")


def _unless_none(value: object) -> Part:
    return "" if value is None else (brief(value), "dim")


def _step_rows(run: Run, within: str) -> Iterator[list[Part]]:
    """The items of a for_each are one count, apart from those that failed or wait, unless it is what was asked for."""
    listed = list(dict.fromkeys([*(() if "" in run.laps else run.header.steps), *run.nodes]))
    items: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    inner: dict[str, list[str]] = collections.defaultdict(list)
    for path in listed:
        holder = parent(path)
        if is_indexed(path):
            items[holder][run.nodes[path].status] += 1
        elif holder not in run.nodes:  # A lap has no node of its own.
            holder = parent(holder)
        inner[holder].append(path)
    asking = {interrupt.node_name for interrupt in run.interrupts.values()}

    def walk(path: str) -> Iterator[list[Part]]:
        node = run.nodes.get(path, PENDING)
        took = duration(node.finished_at_ms - node.started_at_ms) if node.finished_at_ms and node.started_at_ms else ""
        notes = [f"{node.attempt} attempts" * (node.attempt > 1), "waits for an answer" * (path in asking)]
        if path in items:
            total = len(run.items[path]) if path in run.items else items[path].total()
            notes.append(f"{items[path]['completed']:,}/{total:,} items")
        if path in run.step_usage:
            notes.append(consumed(run.step_usage[path]))
        result = (
            (f"{node.failure.type}: {node.failure.message}", "red")
            if node.failure
            else _unless_none(run.outputs.get(path))
        )
        yield [path, status(node.status), took, ", ".join(filter(None, notes)), result]
        for each in inner[path]:
            if path == within or path not in items or run.nodes[each].status != "completed":
                yield from walk(each)

    for path in [within] if within else inner[""]:
        yield from walk(path)


def _show_step(terminal: Terminal, run: Run, path: str) -> None:
    terminal.table(list(_step_rows(run, path)))
    if failure := run.nodes[path].failure:
        terminal.say()
        terminal.block(failure.traceback or failure.message, indent="")
    elif (output := run.outputs.get(path)) is not None:
        terminal.say()
        terminal.block(
            output if isinstance(output, str) else json.dumps(output, indent=2, ensure_ascii=False), indent=""
        )


async def graph(
    target: Annotated[str, Argument(metavar="FILE.py[:NAME]|RUN[@N]", help="A workflow's file or module, or a run.")],
    svg: Annotated[bool, Option("--svg", help="Draw it as SVG, with a run's steps coloured by status.")] = False,
    store: opt.StoreUrl = None,
) -> None:
    """Print a workflow's graph as Mermaid or SVG."""
    terminal, statuses = Terminal(), None
    if re.search(r"[.:/\\]", target):
        from waypost.cli.source import Source

        with contextlib.redirect_stdout(sys.stderr):
            shape = Source(target).only().plan.shape
    else:
        async with Session.open(store) as session:
            run = (await session.replay(*await session.locate(target))).run()
            if (stored := await session.client.shape(run.header.definition_digest)) is None:
                raise WorkflowRunNotFoundError(f"The store has no definition for run {run.run_id}. Name its FILE.py.")
            shape, statuses = stored, {path: node.status for path, node in run.nodes.items()}
    if svg:
        from waypost.inspection.diagram import to_svg

        terminal.datum(to_svg(shape, statuses))
    else:
        terminal.datum(to_mermaid(shape))
