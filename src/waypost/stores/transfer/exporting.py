"""Writing a store's runs to a file."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import IO

import msgspec

from waypost.definition.shape import Shape
from waypost.stores import attachments
from waypost.stores.database import Row, Transaction
from waypost.stores.journal import retry_of
from waypost.stores.log import Log, fetch_entries
from waypost.stores.runs import no_such_run
from waypost.stores.store import Store
from waypost.stores.transfer.lines import (
    FORMAT,
    ChunkLine,
    DefinitionLine,
    EntryLine,
    HeadingLine,
    Line,
    RunLine,
    encode_line,
)


async def export_runs(
    store: Store,
    file: IO[bytes],
    run_ids: Collection[str] = (),
    *,
    workflow: str | None = None,
    statuses: Sequence[str] = (),
) -> list[str]:
    """Write the runs that match, as of one moment, to an empty file that can seek. Return their ids.

    A run of a thread brings the whole thread, since each turn starts from the one before. A parent brings
    its children.
    """
    namespace = store.namespace

    def write(line: Line) -> None:
        file.write(encode_line(line))

    def matches(row: Row) -> bool:
        return (not wanted or row[0] in wanted) and workflow in (None, row[1]) and (not statuses or row[2] in statuses)

    async def export(tx: Transaction) -> list[str]:
        file.seek(0)  # A lost connection starts it again.
        file.truncate()
        sql = """SELECT run_id, workflow_name, status, thread_id, digest, sequence, inherits, parent_id, forked_from
                 FROM waypost_runs WHERE namespace = $1 ORDER BY position"""
        rows = await tx.rows(sql, namespace)
        for missing in wanted - {row[0] for row in rows}:
            raise no_such_run(missing, store.database.label)
        rows = _with_relatives(rows, {row[0] for row in rows if matches(row)})
        sql = "SELECT digest, shape FROM waypost_definitions WHERE namespace = $1"
        shapes = {row[0]: row[1] for row in await tx.rows(sql, namespace)}

        write(HeadingLine(FORMAT, len(rows)))
        exported: set[str] = set()
        for run_id, _, status, _, digest, sequence, inherits, *_ in rows:
            log = Log(tx.sealer, run_id, sequence, await fetch_entries(tx, namespace, run_id, -1))
            given_ids = await _checkpoint_ids(tx, namespace, run_id)
            with log.reading():
                entries = [
                    EntryLine(each.previous, changes, given_ids.get(each.sequence)) for each, changes in log.changes()
                ]
                bases = [change.base for entry in entries for change in entry.changes if change.base]
                for each in [*(base.run.header.definition_digest for base in bases), digest]:
                    if each in shapes:
                        shape = tx.sealer.open(shapes.pop(each), "waypost_definitions", each)
                        write(DefinitionLine(each, msgspec.json.decode(shape, type=Shape)))
            retry = await retry_of(tx, namespace, run_id) if status in ("failed", "cancelled") else None
            used = await attachments.used_by(tx, namespace, [run_id])
            for each in sorted(used - exported):
                await _write_attachment(tx, namespace, each, write)
            exported |= used
            for line in [RunLine(run_id, sequence, inherits, retry, sorted(used)), *entries]:
                write(line)
        return [row[0] for row in rows]

    wanted = set(run_ids)
    return await store.database.read(export)


def _with_relatives(rows: Sequence[Row], chosen: set[str]) -> list[Row]:
    """A fork or a retry goes on with its source's children, so it brings those too."""
    by_id = {row[0]: row for row in rows}
    turns, children = defaultdict(list), defaultdict(list)
    for run_id, _, _, thread_id, *_, parent_id, _ in rows:
        if thread_id is not None:
            turns[thread_id].append(run_id)
        children[parent_id].append(run_id)
    unread, sources = list(chosen), set()
    while unread:
        source: str | None = unread.pop()
        relatives = turns.pop(by_id[source][3], [])
        while source is not None and source not in sources:
            sources.add(source)
            relatives += children[source]
            source = by_id[source][-1] if source in by_id else None
        unread += set(relatives) - chosen
        chosen.update(relatives)
    return [row for row in rows if row[0] in chosen]


async def _checkpoint_ids(tx: Transaction, namespace: str, run_id: str) -> dict[int, str | None]:
    sql = "SELECT sequence, checkpoint_id FROM waypost_entries WHERE namespace = $1 AND run_id = $2"
    return {row[0]: row[1] for row in await tx.rows(sql, namespace, run_id)}


async def _write_attachment(tx: Transaction, namespace: str, digest: str, write: Callable[[Line], None]) -> None:
    number, chunk = 0, await attachments.get_chunk(tx, namespace, digest, 0)
    while chunk is not None:
        number += 1
        following = await attachments.get_chunk(tx, namespace, digest, number)
        write(ChunkLine(digest, chunk, last=following is None))
        chunk = following
