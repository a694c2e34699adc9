"""What a request told the model, kept beside its response so that people can read the conversation.

No replay uses it. Tools' results are left out, since they have records of their own.
"""

from collections.abc import Iterable

from waypost.calls.places import estimate_tokens
from waypost.history.values import JsonObject, printable

_PREVIEW_CHARS = 2000
_FILE_KEYS = frozenset({"base64", "image_url", "file_data", "input_audio", "source"})


def summary(instructions: str | None, prompts: Iterable[object]) -> JsonObject:
    """`instructions` are given only if they are new. A prompt is a message's content: text, or a list of parts."""
    told: JsonObject = {"instructions": preview(instructions)} if instructions else {}
    if parts := [{"part_kind": "user-prompt", "content": preview(_text_of(each))} for each in prompts]:
        told["parts"] = parts
    return told


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(map(_text_of, content))
    if isinstance(content, dict):
        return str(content.get("text") or f"[{content.get('type')}]")
    return str(content)


def preview(text: str) -> str:
    cut = len(text) > _PREVIEW_CHARS
    return printable(f"{text[:_PREVIEW_CHARS]} [... {len(text):,} characters in all]" if cut else text)


def estimate(sent: object, max_tokens: int | None) -> int:
    """The tokens that a request may come to, with its reply. A file counts as one, whatever its size."""
    texts, files, pending = [], 0, [sent]
    while pending:
        value = pending.pop()
        if isinstance(value, dict) and "type" in value and not _FILE_KEYS.isdisjoint(value):
            files += 1
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
        else:
            texts.append(printable(str(value)))
    return estimate_tokens(texts, max_tokens=max_tokens, files=files)
