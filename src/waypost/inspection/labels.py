"""The words on a diagram, cut to fit."""

import os
import unicodedata

_MAX_COLUMNS = 32


def note(each: str | None, loop: bool) -> str:
    return f"for each of {shortened(each)}" if each else "loop" if loop else ""


def shortened(text: str) -> str:
    """Also without the control characters that XML cannot hold."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else "\ufffd" for each in text)
    return text if len(text) <= _MAX_COLUMNS else f"{text[: _MAX_COLUMNS // 2 - 1]}…{text[-_MAX_COLUMNS // 2 :]}"


def told_apart(names: list[str]) -> dict[str, str]:
    """Each name shortened. Those that would then read alike show the place where they first differ."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(shortened(name), []).append(name)
    labels = {}
    for label, group in alike.items():
        if len(group) == 1:
            labels[group[0]] = label
            continue
        shared = len(os.path.commonprefix(group))  # noqa: RUF071
        rests = told_apart([name[shared:] for name in group]) if shared else {}
        labels |= {name: f"{label[:8]}…{rests.get(name[shared:], label)}" for name in group}
    return labels


def columns(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
