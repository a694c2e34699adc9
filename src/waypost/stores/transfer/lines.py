"""The lines of an export.

It holds the journal's own entries, so it is as large as what is stored. A heading comes first, and then for each
run in the order of creation: any definition and attachment that is new, the run, and its entries.
"""

import re
from typing import TypeAlias

import msgspec
from msgspec import Struct

from waypost.definition.shape import Shape
from waypost.history import unknown_fields
from waypost.history.format import Change

FORMAT = 2  # Each format only adds to the one before, so all are read alike.

# In UTF-8, what JSON allows as it is, but a terminal would obey or an editor take for the end of a line.
_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xd8\x9c|\xe2\x80[\x8e\x8f\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


class Line(Struct, tag_field="waypost", omit_defaults=True, forbid_unknown_fields=True):
    pass


class HeadingLine(Line, tag="export"):
    format: int
    runs: int  # So that a file which was cut short between two runs is noticed.


class DefinitionLine(Line, tag="definition"):
    digest: str
    shape: Shape


class ChunkLine(Line, tag="chunk"):
    """A part of an attachment, in base64. The parts of one follow each other."""

    digest: str
    data: bytes
    last: bool = False


class RunLine(Line, tag="run"):
    run_id: str
    sequence: int
    inherits: str | None = None
    retried_as: str | None = None
    attachments: list[str] = []  # Their digests, so that a file which lacks one is noticed.


class EntryLine(Line, tag="entry"):
    previous: int
    changes: list[Change]
    checkpoint_id: str | None = None


def encode_line(line: Line) -> bytes:
    return _CONTROLS.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), msgspec.json.encode(line)) + b"\n"


AnyLine: TypeAlias = HeadingLine | DefinitionLine | ChunkLine | RunLine | EntryLine
_decode = msgspec.json.Decoder(AnyLine).decode


def decode_line(text: str) -> AnyLine:
    line: AnyLine = _decode(text)
    if isinstance(line, EntryLine):
        unknown_fields.check_json(text)
    return line
