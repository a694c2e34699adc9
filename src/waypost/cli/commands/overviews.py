"""The commands that only read. They create no store, and need no workflow's code."""

import contextlib
import re
import sys
from typing import Annotated

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.questions import place_of
from waypost.cli.selection import Filters
from waypost.cli.session import Session
from waypost.cli.terminal import Part, Terminal, relative, short, status
from waypost.definition.mermaid import to_mermaid
from waypost.errors import WorkflowRunNotFoundError
from waypost.history.paths import indexed
from waypost.inspection.questions import title_of


async def runs(
    workflow: opt.WorkflowName = None,
    statuses: opt.Statuses = None,
    tenant: opt.OnlyTenant = None,
    metadata: opt.OnlyMetadata = None,
    thread: opt.OnlyThread = None,
    parent: opt.OnlyChildren = None,
    search: opt.Search = None,
    since: opt.Since = None,
    until: opt.Until = None,
    limit: opt.Limit = 20,
    after: opt.After = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """List runs, newest first."""
    async with Session.open(store, as_json) as session:
        filters = Filters(workflow, statuses, tenant, metadata, thread, parent, search, since, until)
        page = await filters.page(session.client, after, limit)
    terminal = session.terminal
    if as_json:
        terminal.json(list(page))
    elif page:
        rows: list[list[Part]] = [
            [
                short(run.run_id),
                status("queued" if run.queued else run.status),
                run.workflow_name,
                relative(run.updated_at_ms),
                run.tenant or "",
                run.thread_id or "",
                (run.idempotency_key or "", "dim"),
            ]
            for run in page
        ]
        terminal.table(rows, ["RUN", "STATUS", "WORKFLOW", "UPDATED", "TENANT", "THREAD", "KEY"])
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
            statuses |= {step: statuses.get(indexed(step, latest), "pending") for step, latest in run.visits.items()}
    if svg:
        from waypost.inspection.svg import to_svg

        terminal.datum(to_svg(shape, statuses))
    else:
        terminal.datum(to_mermaid(shape))
