"""A run's prompt: text, or a list of texts and files."""

from collections.abc import Sequence
from typing import TypeAlias

from waypost.errors import ValidationError
from waypost.history.attachments import Attachment, from_part
from waypost.history.values import JsonValue, to_json

# A part is text, an `Attachment`, or an agent library's own kind of part.
Prompt: TypeAlias = str | Attachment | Sequence[object]


def stored_prompt(prompt: object) -> str | list[JsonValue] | None:
    stored = to_json(prompt, "prompt")
    if isinstance(stored, Attachment):
        return [stored]
    if isinstance(stored, str | None):
        return stored
    if isinstance(stored, list) and stored and all(isinstance(part, str | dict) for part in stored):
        return [from_part(part) or part for part in stored]
    raise ValidationError(f"prompt must be a string, or a list of texts and Attachments; got {type(prompt).__name__}.")
