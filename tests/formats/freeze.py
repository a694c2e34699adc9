"""Writes the stores of the current format, unless they exist: `python -m tests.formats.freeze`."""

import asyncio
import contextlib
import hashlib
import json
import logging
import re
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from tests.formats import agents, features, flows
from tests.servers.postgres import Postgres
from waypost import WorkflowClient, cancel_workflow, fork_workflow, open_store, resume_workflow, start_workflow
from waypost.stores import commit
from waypost.stores.migrations import FORMAT_VERSION


async def fill(store):
    """Make a run of each kind, with its kind as its key."""
    refund, reminder, book, counter, chat = (
        flow.with_store(store) for flow in (flows.refund, flows.reminder, flows.book, flows.counter, flows.chat)
    )
    for key, shares in ("finished", 1), ("failed", 0), ("cancelled", 1), ("waiting", 2):
        run_id = (await refund.run(idempotency_key=key, state={"shares": shares}, deps=[])).run_id
        if key == "cancelled":
            await cancel_workflow(refund, run_id, reason="Withdrawn")
        elif key != "waiting":
            await resume_workflow(refund, run_id, node_name="pay", by="finance", deps=[])
    await fork_workflow(refund, run_id, state_updates={"shares": 4}, idempotency_key="forked", deps=[])
    await start_workflow(refund, idempotency_key="queued", state={"shares": 5})
    sleeping = await reminder.run(idempotency_key="sleeping", deps=[])
    await WorkflowClient(store).signal(sleeping.run_id, "reply", "early")
    await book.run(idempotency_key="nested", state={"topics": ["bees", "moss"]}, deps=[])
    early_snapshots = mock.patch.multiple(commit, _SNAPSHOT_FLOOR_BYTES=4096, _SNAPSHOT_GAIN=1)
    with contextlib.suppress(flows.Crash), early_snapshots:
        await counter.run(idempotency_key="crashed", deps=[])
    for word in "one", "two":
        await chat.run(idempotency_key=f"turn {word}", prompt=word, thread_id="chat")


async def contents(store):
    """By key, how many checkpoints a run has, and a hash of what they show."""
    found = {}
    for run in await WorkflowClient(store).runs():
        told = [
            (each.transition.type, each.status, each.state, each.edge_decisions, list(each.resume_values.values()))
            for each in await store.list_checkpoints(run.run_id)
        ]
        nodes = (await store.load_latest(run.run_id)).nodes.values()
        ended = [(node.node_name, node.status, node.attempt, node.output, node.error) for node in nodes]
        found[run.idempotency_key or run.run_id] = [
            len(told),
            hashlib.sha256(json.dumps([told, ended]).encode()).hexdigest(),
        ]
    return found


async def written(url):
    async with open_store(url) as store:
        await fill(store)
        return await contents(store)


async def features_written(url):
    found = {}
    for namespace in features.NAMESPACES:
        async with features.opened(url, namespace) as store:
            found[namespace] = {"link": await features.fill(store), "runs": await contents(store)}
    async with features.opened(url, "agents") as store:
        await agents.fill(store)
    return found


def without_folders(stack, frame, format_frame=traceback.StackSummary.format_frame_summary, **options):
    """Tracebacks are stored."""
    return format_frame(stack, frame, **options).replace(frame.filename, Path(frame.filename).name)


@mock.patch.object(traceback.StackSummary, "format_frame_summary", without_folders)
def freeze(folder):
    with tempfile.TemporaryDirectory() as scratch, Postgres() as postgres:
        path, dsn = f"{scratch}/waypost.db", postgres.create_database()
        expected = {"sqlite": asyncio.run(written(path)), "postgres": asyncio.run(written(dsn))}
        added = {"sqlite": asyncio.run(features_written(path)), "postgres": asyncio.run(features_written(dsn))}
        folder.mkdir()
        (folder / "features.json").write_text(json.dumps(added, indent=1) + "\n")
        with contextlib.closing(sqlite3.connect(path)) as live:
            live.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (folder / "sqlite.db").write_bytes(Path(path).read_bytes())
        dump = subprocess.check_output([postgres.bin / "pg_dump", "--no-owner", "--inserts", dsn], text=True)
    # Without comments and psql's own commands, any client can load it.
    (folder / "postgres.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", dump))
    (folder / "contents.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    target = Path(__file__).parent / str(FORMAT_VERSION)
    if target.exists():
        sys.exit(f"Format {FORMAT_VERSION} is frozen already. Its stores stand for what users have on disk.")
    logging.disable()  # Some runs fail, as they are meant to.
    freeze(target)
