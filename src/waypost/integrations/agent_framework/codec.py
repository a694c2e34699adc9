"""The framework's checkpoints as bytes. This is the only code in Waypost that unpickles.

The framework's own form has a pickle for each object, in base64. There, a shift by one byte hides all that two
checkpoints have in common, so this keeps one raw pickle, and reads it with the framework's restricted unpickler.
"""

import pickle
from collections.abc import Iterable

from agent_framework import WorkflowCheckpoint, WorkflowCheckpointException
from agent_framework._workflows._checkpoint_encoding import _REGISTERED_CHECKPOINT_TYPE_KEYS, _RestrictedUnpickler

from waypost.errors import ValidationError


class Codec:
    def __init__(self, allowed_types: Iterable[type | str]) -> None:
        self._allowed = frozenset(map(_type_key, allowed_types))

    def encode(self, checkpoint: WorkflowCheckpoint) -> bytes:
        content = pickle.dumps(checkpoint.to_dict(), protocol=5)
        self.decode(content)  # What could not be loaded is refused now, not on the day when it is needed.
        return content

    def decode(self, content: bytes) -> WorkflowCheckpoint:
        try:
            fields = _RestrictedUnpickler(content, self._allowed | _REGISTERED_CHECKPOINT_TYPE_KEYS).load()
        except Exception as error:
            raise WorkflowCheckpointException(f"The checkpoint cannot be restored: {error}") from error
        return WorkflowCheckpoint.from_dict(fields)


def _type_key(allowed: type | str) -> str:
    if isinstance(allowed, type):
        return f"{allowed.__module__}:{allowed.__qualname__}"
    if isinstance(allowed, str) and ":" in allowed:
        return allowed
    raise ValidationError(f"allowed_checkpoint_types is a list of classes or 'module:Class' names; got {allowed!r}.")
