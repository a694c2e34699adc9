"""What the tests of attachments share."""

import random

from waypost import Attachment
from waypost.stores import attachments

PHOTO_BYTES = random.Random(1).randbytes(2 * attachments.CHUNK_BYTES + 17)


def photo():
    return Attachment(PHOTO_BYTES, name="cat.png")


def note(text):
    return Attachment(text.encode(), name="note.txt")


async def _total(store, table):
    sql = f"SELECT SUM(LENGTH(data)) FROM waypost_{table} WHERE namespace = $1"
    return (await store.database.read(lambda tx: tx.rows(sql, store.namespace)))[0][0] or 0


async def stored_bytes(store):
    return await _total(store, "attachment_chunks")


async def log_bytes(store):
    return await _total(store, "entries")


def count_reads(monkeypatch):
    """A list that gains an item for each chunk that is read from any store."""
    reads, get_chunk = [], attachments.get_chunk

    def counting(*args):
        reads.append(args[2:])
        return get_chunk(*args)

    monkeypatch.setattr(attachments, "get_chunk", counting)
    return reads
