"""The commands that look after a store: moving, migrating and deleting runs."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from waypost import clock
from waypost.calls.schemas import json_schema
from waypost.cli import options as opt
from waypost.cli.session import Session
from waypost.cli.terminal import Terminal, counted, short
from waypost.errors import ValidationError
from waypost.history.checkpoint import WORKFLOW_CHECKPOINT_SCHEMA_VERSION
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.removal import Remover
from waypost.stores.retention import Removal
from waypost.stores.transfer import export_runs, import_runs
from waypost.workflows.actions import migrate_workflow_run_checkpoint

DryRun = Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")]


async def export(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Without any, every run.")] = None,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="A new file to write.")] = "-",
    workflow: opt.WorkflowName = None,
    statuses: opt.Statuses = None,
    store: opt.StoreUrl = None,
) -> None:
    """Write runs, with all their history, as JSON Lines."""
    path = Path(output).expanduser()
    if output != "-" and os.path.lexists(path):
        raise ValidationError(f"{output} is there already, and was left as it is. Name a new file.")
    async with Session.open(store, as_json=output == "-") as session:
        await session.client.runs(workflow=workflow, status=statuses, limit=1)  # It refuses a mistyped filter.
        run_ids = [await session.client.resolve(prefix) for prefix in runs or ()]
        with tempfile.TemporaryFile() as whole:  # So that a damaged run leaves no partial export.
            done = await export_runs(session.client.store, whole, run_ids, workflow=workflow, statuses=statuses or ())
            whole.seek(0)
            if output == "-":
                shutil.copyfileobj(whole, sys.stdout.buffer)
                sys.stdout.buffer.flush()
            else:
                # As private as the store that it copies.
                with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    shutil.copyfileobj(whole, file)
                    file.flush()
                    os.fsync(file.fileno())
        session.terminal.say(f"Exported {counted(len(done), 'run')}{'' if output == '-' else f' to {output}'}.")
        if (keyring := session.client.store.database.keyring) and keyring.keys:
            session.terminal.say(("The store is encrypted, but this export is in the clear.", "yellow"))
        if not (runs or workflow or statuses):  # All of it, as for a move to another store.
            for schedule in await session.client.schedules.all():
                if schedule.paused:
                    warning = f"Schedule {schedule.name} is paused here only. In another store, pause it again."
                    session.terminal.say((warning, "yellow"))


async def import_(
    file: Annotated[str, Argument(metavar="FILE", help="JSON Lines, or - for standard input.")],
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Add the runs in an export, or in a file of checkpoints: all of them or none."""
    with contextlib.ExitStack() as stack:
        lines = sys.stdin.buffer if file == "-" else stack.enter_context(Path(file).expanduser().open("rb"))
        if not lines.seekable():  # Read a pipe first, so that a slow one does not keep the store locked.
            source, lines = lines, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, lines)
        async with Session.open(store, as_json, create=True) as session:
            imported = await import_runs(session.client.store, lines, json_schema)
            if as_json:
                session.terminal.json(imported)
            present = f" It already had {counted(len(imported.present), 'other')}." if imported.present else ""
            label = session.client.store.database.label
            session.terminal.say(f"Imported {counted(len(imported.added), 'run')} into {label}.{present}")


async def migrate(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Without one, the store's tables.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Bring the store's tables, or an unfinished run's checkpoint, up to the current version."""
    async with Session.open(store, as_json) as session:
        if run is None:
            return await _migrate_store(session)
        before = await session.load(run)
        after = await migrate_workflow_run_checkpoint(session.client.store, before.run_id)
        if as_json:
            versions = {"from_version": before.schema_version, "to_version": after.schema_version}
            session.terminal.json({"run_id": after.run_id, **versions})
        when = "already" if before.schema_version == after.schema_version else "now"
        session.terminal.say(f"Run {short(after.run_id)} is {when} in version {WORKFLOW_CHECKPOINT_SCHEMA_VERSION}.")


async def _migrate_store(session: Session) -> None:
    database = session.client.store.database
    found = await database.migrate()
    if session.terminal.as_json:
        session.terminal.json({"from_version": found, "to_version": FORMAT_VERSION})
    if found == FORMAT_VERSION:
        session.terminal.say(f"The store {database.label} is already in format {found}.")
    else:
        session.terminal.say(f"Migrated from format {found} to {FORMAT_VERSION}: {database.label}")


async def delete(
    run: opt.RunId,
    force: Annotated[bool, Option("--force", help="Even if it is unfinished, or holds a thread's state.")] = False,
    dry_run: DryRun = False,
    yes: opt.Yes = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Delete a run and its history."""
    async with Session.open(store, as_json) as session:
        client = session.client
        run_id = await client.resolve(run)
        removal = await client.delete(run_id, force=force, dry_run=True)
        if not dry_run and (yes or await _confirmed(session.terminal, removal)):
            removal = await client.delete(run_id, force=force)
        _report(session.terminal, removal)


async def prune(
    older_than: Annotated[str | None, Option(metavar="AGE", help="Untouched for this long, such as 30d.")] = None,
    statuses: opt.Statuses = None,
    workflow: opt.WorkflowName = None,
    threads: Annotated[bool, Option("--threads", help="Also the runs that hold a thread's state.")] = False,
    dry_run: DryRun = False,
    yes: opt.Yes = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Delete the finished runs that match."""
    if older_than is None and not statuses:
        raise ValidationError("prune needs --older-than or --status. For every finished run: --older-than 0s")
    before_ms = clock.now_ms() - (0 if older_than is None else opt.read_duration_ms(older_than, "--older-than"))
    async with Session.open(store, as_json) as session:

        async def remove(*, dry_run: bool) -> Removal:
            # Fix the cut-off now, so that a run which finishes while the person thinks is not deleted unseen.
            age_ms = max(0, clock.now_ms() - before_ms)
            return await session.client.prune(
                older_than_ms=age_ms, status=statuses or None, workflow=workflow, threads=threads, dry_run=dry_run
            )

        removal = await remove(dry_run=True)
        if removal.run_ids and not dry_run and (yes or await _confirmed(session.terminal, removal)):
            removal = await remove(dry_run=False)
        elif not (removal.run_ids or dry_run):  # An earlier one may have been cut short after its last run.
            await Remover(session.client.store.database, session.client.store.namespace).finish()
        _report(session.terminal, removal)


def _described(removal: Removal) -> str:
    ids = [short(run_id) for run_id in removal.run_ids]
    named = ", ".join(ids[:3]) + (", …" if len(ids) > 3 else "")
    return f"{counted(len(ids), 'run')} ({named}; {decimal(removal.bytes)})"


async def _confirmed(terminal: Terminal, removal: Removal) -> bool:
    if not terminal.asks:
        raise ValidationError(f"This would delete {_described(removal)}. With no terminal to ask at, it needs --yes.")
    with contextlib.suppress(EOFError):
        return (await terminal.ask(f"Delete {_described(removal)} for good? [y/N]")).lower() in opt.YES
    return False


def _report(terminal: Terminal, removal: Removal) -> None:
    if terminal.as_json:
        terminal.json(removal)
    elif not removal.run_ids:
        terminal.say("No run matches, so nothing was deleted.")
    elif removal.dry_run:
        terminal.say(f"Nothing was deleted. It would have been {_described(removal)}.")
    else:
        terminal.say(f"Deleted {_described(removal)}.")
