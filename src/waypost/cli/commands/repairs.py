"""The commands that act on one run, or on all that match the filters of `waypost runs`."""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator
from typing import Annotated

from typer import Option

from waypost.cli import options as opt
from waypost.cli.reports import headline, report_standing
from waypost.cli.runner import on_store, runner_for, shared_store
from waypost.cli.selection import Filters, act_on_many
from waypost.cli.session import Session
from waypost.cli.source import Source
from waypost.cli.terminal import Exit, Terminal, short
from waypost.errors import ValidationError, WorkflowConflictError
from waypost.history.checkpoint import FINISHED
from waypost.history.values import JsonObject
from waypost.runtime.client import WorkflowClient
from waypost.runtime.operations import Operations, as_state, needs_upgrade
from waypost.stores.journal import retry_of
from waypost.stores.listing import RunSummary
from waypost.workflows.actions import retry_workflow, upgrade_workflow
from waypost.workflows.base import Workflow

_UNFINISHED = ("running", "suspended")

DryRun = Annotated[bool, Option("--dry-run", help="Only say what would be done to each run, or why not.")]
Again = Annotated[
    list[str] | None, Option(metavar="CALL", help="Try this failed call too, though the code went on. Repeatable.")
]


def _split(words: list[str]) -> tuple[str | None, str]:
    if len(words) > 2:
        raise ValidationError("Name one run and then its file. For many runs, name the file alone, with filters.")
    return words[0] if len(words) == 2 else None, words[-1]


@contextlib.asynccontextmanager
async def _with_code(code: str, url: str | None, terminal: Terminal) -> AsyncIterator[tuple[Session, Source]]:
    with contextlib.redirect_stdout(sys.stderr) if terminal.as_json else contextlib.nullcontext():
        source = Source(code)
        async with Session(WorkflowClient(shared_store([source], url, create=False)), terminal, url) as session:
            yield session, source


async def retry(
    words: opt.RunAndCode,
    again: Again = None,
    workflow: opt.WorkflowName = None,
    statuses: opt.Statuses = None,
    tenant: opt.OnlyTenant = None,
    metadata: opt.OnlyMetadata = None,
    thread: opt.OnlyThread = None,
    parent: opt.OnlyChildren = None,
    search: opt.Search = None,
    since: opt.Since = None,
    until: opt.Until = None,
    dry_run: DryRun = False,
    yes: opt.Yes = False,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    no_input: opt.NoInput = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Continue a failed run as a new one, keeping its finished steps and approvals. Many are queued for workers."""
    (run, code), terminal = _split(words), Terminal(as_json=as_json, asks=not no_input)
    filters = Filters(workflow, statuses, tenant, metadata, thread, parent, search, since, until)
    filters.check(run, "retry, and then its file", dry_run=dry_run)
    if run is not None:
        async with runner_for(code, run, store, terminal, deps, engine) as runner:
            retried = retry_workflow(runner.workflow, runner.run_id, deps=runner.deps, again=again or ())
            return await runner.finish(retried)
    if deps or engine:
        raise ValidationError("Many runs are retried by workers, so --deps and --engine do not apply.")

    async def retry_one(failed: RunSummary) -> str:
        known = session.client.store
        if earlier := await known.database.read(lambda tx: retry_of(tx, known.namespace, failed.run_id)):
            return f"was retried before, as {short(earlier)}"
        flow = on_store(source.of_run(failed.workflow_name, failed.definition_digest), known)
        if dry_run:
            await Operations(flow.setup).retry(failed.run_id, tuple(again or ()))
            return "would be retried"
        queued = await retry_workflow(flow, failed.run_id, again=again or (), queue=True)
        return f"queued as {short(queued.run_id)}"

    async with _with_code(code, store, terminal) as (session, source):
        chosen = await filters.all(session.client, ["failed"])
        return await act_on_many(session, chosen, "retry", retry_one, dry_run=dry_run, yes=yes)


async def upgrade(
    words: opt.RunAndCode,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="A step's new name. Repeatable.")] = None,
    state: opt.State = None,
    settings: opt.Settings = None,
    workflow: opt.WorkflowName = None,
    statuses: opt.Statuses = None,
    tenant: opt.OnlyTenant = None,
    metadata: opt.OnlyMetadata = None,
    thread: opt.OnlyThread = None,
    parent: opt.OnlyChildren = None,
    search: opt.Search = None,
    since: opt.Since = None,
    until: opt.Until = None,
    dry_run: DryRun = False,
    yes: opt.Yes = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Move unfinished runs to a changed definition of their workflow."""
    (run, code), terminal = _split(words), Terminal(as_json=as_json)
    filters = Filters(workflow, statuses, tenant, metadata, thread, parent, search, since, until)
    filters.check(run, "upgrade, and then its file", dry_run=dry_run)
    renamed = opt.pairs(rename, "--rename OLD=NEW")
    if run is not None:
        async with runner_for(code, run, store, terminal) as runner:
            updates = opt.read_state(state, settings, runner.workflow.plan)
            session, before = runner.session, await runner.session.load(run)
            if not needs_upgrade(before, runner.workflow.plan):
                terminal.say(f"Run {short(before.run_id)} has this definition already, so nothing was changed.")
            else:
                await upgrade_workflow(runner.workflow, before.run_id, renamed=renamed, state_updates=updates)
                terminal.say(f"Run {short(before.run_id)} now follows {session.code[0]}.")
            return await report_standing(session, before.run_id)

    @functools.cache  # Standard input can be read only once.
    def updates_for(flow: Workflow) -> JsonObject:
        return as_state(flow.plan, opt.read_state(state, settings, flow.plan), "--state")

    async def upgrade_one(old: RunSummary) -> str:
        flow = source.of_run(old.workflow_name, old.definition_digest)
        if not needs_upgrade(latest := await session.client.store.journal.load(old.run_id), flow.plan):
            return "has this definition already"
        if dry_run and latest.owned and not await session.client.is_stranded(old.run_id):
            raise WorkflowConflictError(f"Run {old.run_id} is being run by a live owner. Try again once it waits.")
        operations = Operations(on_store(flow, session.client.store).setup)
        await operations.upgrade(old.run_id, renamed, updates_for(flow), dry_run=dry_run)
        return "would be upgraded" if dry_run else "upgraded"

    async with _with_code(code, store, terminal) as (session, source):
        chosen = await filters.all(session.client, _UNFINISHED)
        return await act_on_many(session, chosen, "upgrade", upgrade_one, dry_run=dry_run, yes=yes)


async def cancel(
    run: opt.OptionalRunId = None,
    reason: opt.Reason = None,
    no_undo: Annotated[bool, Option("--no-undo", help="Stop at once, and leave finished work as it is.")] = False,
    workflow: opt.WorkflowName = None,
    statuses: opt.Statuses = None,
    tenant: opt.OnlyTenant = None,
    metadata: opt.OnlyMetadata = None,
    thread: opt.OnlyThread = None,
    parent: opt.OnlyChildren = None,
    search: opt.Search = None,
    since: opt.Since = None,
    until: opt.Until = None,
    dry_run: DryRun = False,
    yes: opt.Yes = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Cancel runs for good."""
    filters = Filters(workflow, statuses, tenant, metadata, thread, parent, search, since, until)
    filters.check(run, "cancel", dry_run=dry_run)

    async def cancel_one(chosen: RunSummary) -> str:
        status = chosen.status
        if not dry_run:
            status = (await session.client.cancel(chosen.run_id, reason=reason, undo=not no_undo)).status
        if status in FINISHED and status != "cancelled":
            raise WorkflowConflictError(f"Run {chosen.run_id} has already {status}, so it stays as it is.")
        return "would be cancelled" if dry_run else "cancelled" if status in FINISHED else "is being undone"

    async with Session.open(store, as_json) as session:
        if run is None:
            runs = await filters.all(session.client, _UNFINISHED)
            # Newest first, or each cancel would let the next run of its thread begin.
            return await act_on_many(session, runs[::-1], "cancel", cancel_one, dry_run=dry_run, yes=yes)
        await cancel_one(one := await session.client.summary(await session.client.resolve(run)))
        session.terminal.say(*headline(await session.load(one.run_id)))
        return await report_standing(session, one.run_id)
