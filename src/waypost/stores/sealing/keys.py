"""Encryption keys, as people hold them and as a store uses them."""

import importlib.util
import os
import re
import secrets
from collections.abc import Sequence

from waypost.errors import ValidationError, WorkflowStoreError

KEY_VARIABLE = "WAYPOST_KEY"
ID_BYTES = 4

_KEY = re.compile(r"wpk_([0-9a-f]{64})")

# One key, or several while they are rotated: a sequence, or text with commas. None means those in the variable.
GivenKeys = str | Sequence[str] | None


def new_key() -> str:
    """A key for `open_store(key=...)` or `WAYPOST_KEY`."""
    return f"wpk_{secrets.token_hex(32)}"


class Key:
    """Its `id` names it in the store and in messages, and tells nothing about it."""

    def __init__(self, secret: bytes, namespace: str) -> None:
        if importlib.util.find_spec("cryptography") is None:
            raise WorkflowStoreError("A key needs cryptography. Install it: pip install 'waypost[encryption]'")
        from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        def derived(purpose: str, length: int) -> bytes:
            return HKDF(SHA256(), length, None, purpose.encode()).derive(secret)

        self.id = derived("waypost id", ID_BYTES).hex()
        # With random nonces, plain GCM allows 2**32 messages under one key, and a busy store writes as many in weeks.
        self.cipher = AESGCMSIV(derived(f"waypost blobs {namespace}", 32))


def read_keys(given: GivenKeys, namespace: str) -> list[Key]:
    """No message repeats what was given, since a mistyped key is nearly the key."""
    where = "The key"
    if given is None:
        where, given = KEY_VARIABLE, os.environ.get(KEY_VARIABLE, ())
    if not (isinstance(given, str | list | tuple) and all(isinstance(each, str) for each in given)):
        raise ValidationError(f"A key is text, or several in a list; got {type(given).__name__}.")
    keys = []
    for text in given.split(",") if isinstance(given, str) else given:
        if not text.strip():  # As a secret that was never set becomes. The store must not then be written in the clear.
            raise ValidationError(f"{where} is empty. Give the store's key; for a store in the clear, give none.")
        if not (found := _KEY.fullmatch(text.strip())):
            raise ValidationError(f"{where} is not a Waypost key: wpk_ and 64 hex digits. Make one: waypost key new")
        keys.append(Key(bytes.fromhex(found[1]), namespace))
    return keys
