"""Every column that holds users' or models' text, or a hash of it."""

from typing import NamedTuple


class Column(NamedTuple):
    table: str
    name: str
    row: tuple[str, ...]  # The columns that find a row within its namespace, in the order of an index.
    place: tuple[str, ...] = ()  # What `Sealer.seal` is given after the table's name.
    checksum: bool = False  # Whether the row has one of the blob.


SEALED = (
    Column("waypost_entries", "data", ("run_id", "sequence"), ("run_id", "previous_sequence", "sequence"), True),
    Column("waypost_snapshots", "changes", ("run_id",), ("run_id", "sequence"), True),
    Column("waypost_interrupts", "data", ("run_id", "interrupt_id"), ("run_id",)),
    Column("waypost_emissions", "data", ("run_id", "position"), ("run_id",)),
    Column("waypost_attachment_chunks", "data", ("digest", "number"), ("digest", "number")),
    Column("waypost_definitions", "shape", ("digest",), ("digest",)),
    Column("waypost_link_keys", "signing_key", ("signing_key",)),
    Column("waypost_framework", "data", ("checkpoint_id",), ("checkpoint_id",)),
)

BLINDED = (
    Column("waypost_labels", "label", ("run_id", "label")),
    Column("waypost_framework", "checksum", ("checkpoint_id",)),
)
