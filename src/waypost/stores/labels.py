"""Finding runs by their metadata. The store keeps a hash of each entry, and so no second copy of what users wrote."""

import hashlib

import msgspec

from waypost.history.values import JsonObject, JsonValue
from waypost.stores.sealing.sealer import Sealer


def label(key: str, value: JsonValue) -> int:
    """A number and its text have one label, since a command line cannot tell them apart."""
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return int.from_bytes(hashlib.blake2b(msgspec.json.encode([key, text]), digest_size=8).digest()) >> 1


def encode_labels(metadata: JsonObject, sealer: Sealer) -> str | None:
    """As a JSON array. Lists and objects get none."""
    found = [sealer.blind(label(key, value)) for key, value in metadata.items() if not isinstance(value, list | dict)]
    return msgspec.json.encode(found).decode() if found else None
