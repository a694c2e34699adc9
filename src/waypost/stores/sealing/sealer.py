"""From content to the blob that a table holds, and back.

An encrypted blob is a mark, its key's id, a random nonce, and the compressed content under AES-256-GCM-SIV. Its `place`
is authenticated with it: the table, and the columns that say which row it is. So it opens nowhere else.
"""

import hashlib
import os
from collections.abc import Sequence

import msgspec

from waypost.errors import WorkflowStoreError
from waypost.stores.sealing.compression import ENCRYPTED, compress, decompress
from waypost.stores.sealing.keys import ID_BYTES, KEY_VARIABLE, Key

HEADING_BYTES = len(ENCRYPTED) + ID_BYTES
_NONCE_BYTES = 12


class Sealer:
    """For a store in the clear."""

    key_id: str | None = None

    def seal(self, content: bytes, *place: str | int) -> bytes:
        return compress(content)

    def open(self, blob: bytes, *place: str | int) -> bytes:
        """Raises `ValueError` if it is damaged."""
        if not isinstance(blob, bytes):
            raise ValueError("it is no blob")
        if blob.startswith(ENCRYPTED):
            raise WorkflowStoreError(
                f"The store has been encrypted, with key {blob[1:HEADING_BYTES].hex()}, since this process opened it. "
                f"Start it again with that key in {KEY_VARIABLE}."
            )
        return decompress(blob)

    def blind(self, number: int) -> int:
        """What to store for a hash of users' text, so that nobody without the key can test a guess against it."""
        return number

    def blinded(self, number: int) -> tuple[int, int]:
        """The forms in which that hash may be stored."""
        return number, number


CLEAR = Sealer()


class EncryptingSealer(Sealer):
    """It writes with the first key. It opens what is in the clear only while an older store is being encrypted."""

    def __init__(self, keys: Sequence[Key], hash_key: bytes = b"", *, has_clear: bool = False) -> None:
        self.key_id = keys[0].id
        self._ciphers = {ENCRYPTED + bytes.fromhex(key.id): key.cipher for key in keys}
        self.heading = next(iter(self._ciphers))
        self._hash_key = hash_key
        self._has_clear = has_clear

    def seal(self, content: bytes, *place: str | int) -> bytes:
        return self._encrypt(compress(content), place)

    def open(self, blob: bytes, *place: str | int) -> bytes:
        return decompress(self._decrypt(blob, place))

    def reseal(self, blob: bytes, *place: str | int) -> bytes:
        return self._encrypt(self._decrypt(blob, place), place)

    def _encrypt(self, data: bytes, place: tuple[str | int, ...]) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return self.heading + nonce + self._ciphers[self.heading].encrypt(nonce, data, msgspec.json.encode(place))

    def _decrypt(self, blob: bytes, place: tuple[str | int, ...]) -> bytes:
        if not isinstance(blob, bytes):
            raise ValueError("it is no blob")
        if self._has_clear and not blob.startswith(ENCRYPTED):
            return blob
        if (cipher := self._ciphers.get(blob[:HEADING_BYTES])) is None:
            raise ValueError("it is not encrypted with the store's key")
        start = HEADING_BYTES + _NONCE_BYTES
        try:
            return cipher.decrypt(blob[HEADING_BYTES:start], blob[start:], msgspec.json.encode(place))
        except Exception as error:
            from cryptography.exceptions import InvalidTag

            if isinstance(error, InvalidTag):
                raise ValueError("it was altered, or moved from another row") from None
            raise

    def blind(self, number: int) -> int:
        """It is negative, which tells it from one that is still in the clear."""
        hashed = hashlib.blake2b(number.to_bytes(8), digest_size=8, key=self._hash_key)
        return ~(int.from_bytes(hashed.digest()) >> 1)

    def blinded(self, number: int) -> tuple[int, int]:
        blind = self.blind(number)
        return blind, number if self._has_clear else blind
