"""From commits to release notes in Markdown."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from waypost.demo.git import Commit, Release, one_line

SECTIONS = ("Breaking changes", "Added", "Changed", "Fixed", "Removed", "Performance", "Documentation", "Maintenance")
_MOST_NAMES = 20

_CONVENTIONAL = re.compile(r"(?P<type>[a-zA-Z]+)(\((?P<scope>[^)]+)\))?(?P<breaks>!)?: +(?P<subject>.+)")
_BREAKING = re.compile(r"^BREAKING[ -]CHANGE: *(.+?)(\n\n|\Z)", re.MULTILINE | re.DOTALL)
_TYPES = {
    "feat": "Added",
    "fix": "Fixed",
    "perf": "Performance",
    "docs": "Documentation",
    "revert": "Removed",
    **dict.fromkeys(("build", "chore", "ci", "refactor", "style", "test"), "Maintenance"),
}
_PATHS = {
    "Documentation": r"docs?/.*|.*\.(md|rst|adoc)",
    "Maintenance": r"(.*/)?(tests?|benchmarks?)/.*|\..*|.*[.-]lock(\.\w+)?",
}
_FIRST_WORDS = {
    "Added": "add|allow|create|implement|introduce|let|new|offer|provide|support",
    "Fixed": "avoid|correct|fix|handle|mend|prevent|refuse|repair|resolve|stop",
    "Removed": "delete|deprecate|drop|remove|revert",
    "Performance": "cache|optimi[sz]e|speed",
    "Maintenance": "bump|clean|format|refactor|rename|test|tidy",
}


class Entry(TypedDict):
    section: str
    text: str
    hash: str


def to_entry(commit: Commit) -> Entry:
    """A Conventional Commit says its kind. For another, the files that it touched do, or else its first word."""
    text, section = commit.subject or "(no message)", None
    breaking = _BREAKING.search(commit.body)
    if (found := _CONVENTIONAL.fullmatch(text)) and (found["breaks"] or found["type"].lower() in _TYPES):
        section = "Breaking changes" if found["breaks"] else _TYPES[found["type"].lower()]
        text = f"{found['scope']}: {found['subject']}" if found["scope"] else found["subject"]
    if breaking:
        section, text = "Breaking changes", f"{text.rstrip('.')}. {one_line(breaking[1])}"
    return {"section": section or _guess_section(commit), "text": text, "hash": commit.hash}


def _guess_section(commit: Commit) -> str:
    for section, pattern in _PATHS.items():
        if commit.paths and all(re.fullmatch(pattern, path) for path in commit.paths):
            return section
    for section, words in _FIRST_WORDS.items():
        if re.match(rf"({words})(e?s|e?d)?\b", commit.subject, re.IGNORECASE):
            return section
    return "Changed"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summary(commits: int, authors: Mapping[str, int], folders: Mapping[str, int]) -> str:
    sentence = f"{counted(commits, 'commit')} by {counted(len(authors), 'contributor')}"
    sentence += f" changed {counted(sum(folders.values()), 'file')}."
    busiest = sorted((folder for folder in folders if folder != "."), key=lambda folder: -folders[folder])[:3]
    named = ", ".join(f"{folder} ({folders[folder]:,})" for folder in busiest)
    return f"{sentence} The busiest folders: {named}." if len(busiest) > 1 else sentence


def to_markdown(
    release: Release, opening: str, entries: Sequence[Entry], authors: Mapping[str, int], *, cut_short: bool
) -> str:
    title = f"{Path(release.repository).name} {release.tag or f'at {release.head[:7]}'}"
    since = f" since {_literal(release.base_name)}" if release.base_name else ""
    parts = [f"# Release notes: {_literal(one_line(title))}"]
    parts += [_literal(paragraph) for paragraph in opening.split("\n\n") if paragraph.strip()]
    if cut_short:
        parts.append(f"These are the newest {counted(len(entries), 'commit')}{since}; there are more.")
    elif since:
        parts.append(f"These are the changes{since}.")
    for section in SECTIONS:
        if lines := [f"- {_literal(each['text'])} ({each['hash']})" for each in entries if each["section"] == section]:
            parts += [f"## {section}", "\n".join(reversed(lines))]
    names = sorted(authors, key=lambda name: (-authors[name], name))
    others = [counted(len(names) - _MOST_NAMES, "other")] if len(names) > _MOST_NAMES else []
    parts += ["## Contributors", ", ".join([*map(_literal, names[:_MOST_NAMES]), *others])]
    return "\n\n".join(parts) + "\n"


def _literal(text: str) -> str:
    """Text that cannot become HTML, a link or a heading. A plain `code span` is safe, and stays."""
    printable = " ".join(filter(None, map(one_line, text.split())))
    return re.sub(r"(`[^`]+`(?!`))|[\\`<\[*]|^#", lambda found: found[1] or f"\\{found[0]}", printable)
