"""The bytes of attachments: stored once in a namespace, in chunks, for as long as a run refers to them.

Whoever adds a use of an attachment first locks its chunk 0 against deletion. Whoever removes uses locks that chunk
too, and only then looks whether any use is left. So the bytes never go from under a run that was just stored.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import TypeVar

from waypost.blocking import running_loop
from waypost.errors import ValidationError, WorkflowConflictError, WorkflowStoreError
from waypost.history.attachments import Attachment, in_hand
from waypost.stores.database import Database, Transaction
from waypost.threads import in_background

CHUNK_BYTES = 1024 * 1024

T = TypeVar("T")


class AttachmentGoneError(WorkflowStoreError):
    """The store is sound, and does not have an attachment's bytes."""


class _InAnotherStore(WorkflowConflictError):
    """A transaction cannot wait for another store, so it is tried again once these have been fetched."""

    def __init__(self, attachments: list[Attachment]) -> None:
        super().__init__("The attachments of another store have not been fetched.")
        self.attachments = attachments


class StoredAttachments:
    """The `Source` of the attachments in one namespace."""

    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    async def read(self, attachment: Attachment) -> bytes:
        home = self._database.home_loop
        if home is not None and home is not asyncio.get_running_loop():
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.read(attachment), home))
        # A read for each chunk, so that a large file keeps neither the store nor the event loop from other work.
        chunks, hashed = [], hashlib.sha256()
        for number in chunk_numbers(attachment.size):
            chunk = await self._chunk(attachment.digest, number)
            if chunk is None:
                raise gone(attachment)
            chunks.append(chunk)
            hashed.update(chunk)
        if hashed.hexdigest() != attachment.digest:
            raise WorkflowStoreError(f"{attachment!r} is damaged in {self._database.label}. Restore it from a backup.")
        return b"".join(chunks)

    def _chunk(self, digest: str, number: int) -> Awaitable[bytes | None]:
        return self._database.read(lambda tx: get_chunk(tx, self._namespace, digest, number))

    def read_sync(self, attachment: Attachment) -> bytes:
        if running_loop():
            raise ValidationError("read_sync would stop the event loop. In async code, use await attachment.read().")
        return in_background(self.read(attachment)).result()

    async def storing(self, write: Callable[[], Awaitable[T]]) -> T:
        """Do a write whose commits may refer to attachments that another store has."""
        while True:
            try:
                return await write()
            except _InAnotherStore as elsewhere:
                fetched: dict[str, bytes | None] = {}
                for each in elsewhere.attachments:
                    if each.digest not in fetched:
                        fetched[each.digest] = None if self._is_source_of(each) else await each.read()
                    each.content = fetched[each.digest]

    def _is_source_of(self, attachment: Attachment) -> bool:
        source = attachment.content
        return isinstance(source, StoredAttachments) and source._place == self._place

    @property
    def _place(self) -> object:
        return self._database.identity, self._namespace

    def adopt(self, attachments: Iterable[Attachment]) -> None:
        """Once they are stored, they need not keep their bytes in memory."""
        for each in attachments:
            each.content = self

    async def add(self, run_id: str, attachments: Sequence[Attachment]) -> bool:
        """Store them for a commit that the run's owner will make. Return False if no such run is running here."""

        async def add(tx: Transaction) -> bool:
            if running := await is_running(tx, self._namespace, run_id):
                await link(tx, self._namespace, run_id, attachments, await hold(tx, self._namespace, attachments))
            return running

        if added := await self.storing(lambda: self._database.write(add)):
            self.adopt(attachments)
        return added


def gone(attachment: Attachment) -> AttachmentGoneError:
    return AttachmentGoneError(
        f"The bytes of {attachment!r} are not in the store: they were deleted with the last run that referred to "
        "them, or only the reference was copied here. Attach the file again."
    )


async def is_running(tx: Transaction, namespace: str, run_id: str) -> bool:
    sql = "SELECT 1 FROM waypost_runs WHERE namespace = $1 AND run_id = $2 AND status = 'running' FOR SHARE"
    return bool(await tx.rows(sql, namespace, run_id))


def chunk_numbers(size: int) -> range:
    """An empty file has one chunk too."""
    return range(max(1, -(-size // CHUNK_BYTES)))


async def get_chunk(tx: Transaction, namespace: str, digest: str, number: int) -> bytes | None:
    sql = "SELECT data FROM waypost_attachment_chunks WHERE namespace = $1 AND digest = $2 AND number = $3"
    for (blob,) in await tx.rows(sql, namespace, digest, number):
        try:
            return tx.sealer.open(blob, "waypost_attachment_chunks", digest, number)
        except ValueError as error:
            message = f"The attachment {digest} is damaged in the store: {error}. Restore it from a backup."
            raise WorkflowStoreError(message) from None
    return None


async def put_chunk(tx: Transaction, namespace: str, digest: str, number: int, data: bytes) -> bool:
    """Return False if it was there already."""
    sql = "INSERT INTO waypost_attachment_chunks VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"
    blob = tx.sealer.seal(data, "waypost_attachment_chunks", digest, number)
    return bool(await tx.execute(sql, namespace, digest, number, blob))


async def put(tx: Transaction, namespace: str, digest: str, data: bytes) -> None:
    """Store a file, or hold the copy that is there."""
    while not await lock_stored(tx, namespace, [digest]):
        await _lock_digest(tx, namespace, digest)
        if await put_chunk(tx, namespace, digest, 0, data[:CHUNK_BYTES]):
            for number in chunk_numbers(len(data))[1:]:
                await put_chunk(tx, namespace, digest, number, data[number * CHUNK_BYTES : (number + 1) * CHUNK_BYTES])
            return


async def lock_stored(tx: Transaction, namespace: str, digests: Iterable[str]) -> set[str]:
    """Return those of them that the store has. They stay until the transaction ends."""
    sql = """SELECT digest FROM waypost_attachment_chunks
             WHERE namespace = $1 AND digest = ANY($2) AND number = 0 ORDER BY digest FOR SHARE"""
    return {row[0] for row in await tx.rows(sql, namespace, tx.array(digests))}


async def hold(tx: Transaction, namespace: str, attachments: Sequence[Attachment]) -> set[str]:
    """The half of storing attachments that writes nothing, and may raise a conflict. Give its result to `link`."""
    held = await lock_stored(tx, namespace, {each.digest for each in attachments})
    available = held | in_hand(attachments).keys()
    if elsewhere := [each for each in attachments if each.digest not in available and each.content is not None]:
        raise _InAnotherStore(elsewhere)
    return held


async def link(tx: Transaction, namespace: str, run_id: str, attachments: Sequence[Attachment], held: set[str]) -> None:
    """Store the bytes that are new, and note that the run refers to them all."""
    for digest, data in sorted(in_hand(attachments).items()):
        if digest not in held:
            await put(tx, namespace, digest, data)
    await add_uses(tx, namespace, run_id, {each.digest for each in attachments})


async def add_uses(tx: Transaction, namespace: str, run_id: str, digests: Collection[str]) -> None:
    sql = """INSERT INTO waypost_attachment_uses SELECT namespace, $2, digest FROM waypost_attachment_chunks
             WHERE namespace = $1 AND digest = ANY($3) AND number = 0 ON CONFLICT DO NOTHING"""
    await tx.execute(sql, namespace, run_id, tx.array(digests))


async def used_by(tx: Transaction, namespace: str, run_ids: Collection[str]) -> set[str]:
    sql = "SELECT digest FROM waypost_attachment_uses WHERE namespace = $1 AND run_id = ANY($2)"
    return {row[0] for row in await tx.rows(sql, namespace, tx.array(run_ids))}


async def release(
    tx: Transaction, namespace: str, run_ids: Collection[str], *, keep: Collection[str] = (), dry_run: bool = False
) -> int:
    """These runs no longer refer to any attachment but those in `keep`. Return how many bytes go with that."""
    digests = await used_by(tx, namespace, run_ids) - {*keep}
    if digests and not dry_run:
        sql = "DELETE FROM waypost_attachment_uses WHERE namespace = $1 AND run_id = ANY($2) AND digest = ANY($3)"
        await tx.execute(sql, namespace, tx.array(run_ids), tx.array(digests))
    return await drop_unused(tx, namespace, digests, but_by=run_ids, dry_run=dry_run) if digests else 0


async def release_some(tx: Transaction, namespace: str, run_ids: Collection[str], digest: str, room: int) -> int:
    """Release one attachment for runs that are gone, deleting about `room` bytes of it. Return the room that is left.

    Chunk 0 goes first, so nobody takes the rest for a whole file. Their uses go last, and so say what is left to do.
    """
    await _lock_digest(tx, namespace, digest)
    chunks = "FROM waypost_attachment_chunks WHERE namespace = $1 AND digest = $2"
    sizes = await tx.rows(f"SELECT number, LENGTH(data) {chunks} ORDER BY number FOR UPDATE", namespace, digest)
    uses = "FROM waypost_attachment_uses WHERE namespace = $1 AND digest = $2"
    if not await tx.rows(f"SELECT 1 {uses} AND NOT (run_id = ANY($3)) LIMIT 1", namespace, digest, tx.array(run_ids)):
        for number, size in sizes:
            await tx.execute(f"DELETE {chunks} AND number = $3", namespace, digest, number)
            if (room := room - int(size)) <= 0:
                return room
    await tx.execute(f"DELETE {uses} AND run_id = ANY($3)", namespace, digest, tx.array(run_ids))
    return room


async def _lock_digest(tx: Transaction, namespace: str, digest: str) -> None:
    """A file that is stored again keeps the chunks that are left of it, so those may not be deleted meanwhile."""
    await tx.lock(f"attachment {namespace} {digest}")


async def drop_unused(
    tx: Transaction, namespace: str, digests: Collection[str], *, but_by: Collection[str] = (), dry_run: bool = False
) -> int:
    """Delete those of them that no run uses, not counting the runs in `but_by`. Return their size."""
    chunks = "FROM waypost_attachment_chunks WHERE namespace = $1 AND digest = ANY($2)"
    await tx.rows(f"SELECT 1 {chunks} AND number = 0 ORDER BY digest FOR UPDATE", namespace, tx.array(digests))
    sql = f"""SELECT digest {chunks} AND number = 0 AND NOT EXISTS (
                  SELECT 1 FROM waypost_attachment_uses u WHERE u.namespace = $1
                  AND u.digest = waypost_attachment_chunks.digest AND NOT (u.run_id = ANY($3)))"""
    unused = tx.array(row[0] for row in await tx.rows(sql, namespace, tx.array(digests), tx.array(but_by)))
    size = int((await tx.rows(f"SELECT SUM(LENGTH(data)) {chunks}", namespace, unused))[0][0] or 0)
    if not dry_run:
        await tx.execute(f"DELETE {chunks}", namespace, unused)
    return size
