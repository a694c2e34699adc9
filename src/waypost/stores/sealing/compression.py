"""Compressing one blob by itself, so that any row can be read, rewritten or deleted alone.

Most entries are a few hundred bytes, too few to repeat themselves. So they are compressed against a dictionary of what
entries have in common, which Zstandard's trainer made from generated logs and common English words. It is part of the
stored format and never changes; a better one would need a first byte of its own.
"""

import functools
import threading
from importlib import resources

import zstandard

# A blob's first byte. With any other than these, such as the `[` of format 1, the blob is its own content.
_ESCAPED, _COMPRESSED, ENCRYPTED = b"\0", b"\1", b"\2"

_FRAMES = zstandard.FORMAT_ZSTD1_MAGICLESS
_SHORT_BYTES, _LONG_BYTES = 512, 32 * 1024


@functools.cache
def _dictionary() -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(resources.files(__package__).joinpath("dictionary.zstd").read_bytes())


def _compressor(level: int, *, usual_bytes: int = 0) -> zstandard.ZstdCompressor:
    dictionary = _dictionary() if usual_bytes else None
    settings = zstandard.ZstdCompressionParameters.from_level(
        level, source_size=usual_bytes, dict_size=len(dictionary or ""), format=_FRAMES, write_dict_id=False
    )
    return zstandard.ZstdCompressor(dict_data=dictionary, compression_params=settings)


class _Codecs(threading.local):
    """They are slow to make, and two threads may not use one at once."""

    @functools.cached_property
    def short(self) -> zstandard.ZstdCompressor:
        return _compressor(3, usual_bytes=4096)

    @functools.cached_property
    def medium(self) -> zstandard.ZstdCompressor:
        """From this level on, text gets a code of its own where the dictionary's fits it badly."""
        return _compressor(6, usual_bytes=_LONG_BYTES)

    @functools.cached_property
    def long(self) -> zstandard.ZstdCompressor:
        return _compressor(3)

    @functools.cached_property
    def reader(self) -> zstandard.ZstdDecompressor:
        return zstandard.ZstdDecompressor(_dictionary(), format=_FRAMES)


_codecs = _Codecs()


def compress(data: bytes) -> bytes:
    size = len(data)
    compressor = _codecs.short if size <= _SHORT_BYTES else _codecs.medium if size <= _LONG_BYTES else _codecs.long
    frame = compressor.compress(data)
    if len(frame) + 1 < size:
        return _COMPRESSED + frame
    return data if data[:1] > ENCRYPTED else _ESCAPED + data


def decompress(blob: bytes) -> bytes:
    if not blob.startswith(_COMPRESSED):
        return blob.removeprefix(_ESCAPED)
    try:
        return _codecs.reader.decompress(blob[1:])
    except (zstandard.ZstdError, MemoryError, OverflowError):  # A damaged frame can claim any size.
        raise ValueError("it cannot be decompressed") from None
