"""Reading a git repository. Nothing here writes to one, or needs the contents of its files."""

import collections
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from waypost.errors import ValidationError

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LONGEST_LINE = 300


@dataclass(frozen=True)
class Release:
    """The commits to describe, pinned by hash, so that a run reads the same ones however late it continues."""

    repository: str
    head: str
    tag: str | None
    base: str | None
    base_name: str | None
    limit: int

    @property
    def commits(self) -> list[str]:
        """As arguments of `git log` and its kin."""
        return ["--no-merges", self.head, *([f"^{self.base}"] if self.base else []), "--"]


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str
    body: str
    paths: list[str]


def _git(repository: str | Path, *arguments: str, quiet: bool = False) -> str:
    """With `quiet`, a failure is an empty answer."""
    settings = ["-c", "log.showSignature=false", "-c", "i18n.logOutputEncoding=UTF-8"]
    try:
        done = subprocess.run(
            ["git", "-C", repository, *settings, *arguments], capture_output=True, stdin=subprocess.DEVNULL
        )
    except FileNotFoundError:
        raise ValidationError("The demo reads commits with git, which is not installed. Install it.") from None
    if done.returncode and not quiet:
        raise ValidationError(f"git cannot read {repository}: {one_line(done.stderr.decode(errors='replace'))}")
    return "" if done.returncode else done.stdout.decode(errors="replace").removesuffix("\n")


def one_line(text: str) -> str:
    line = _UNPRINTABLE.sub("", " ".join(_ESCAPE_SEQUENCE.sub("", text).split()))
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…"


def find_release(folder: Path, since: str | None, limit: int) -> Release:
    """What came after `since`, or else after the last tag before the newest commit."""
    try:
        git_folder = _git(folder, "rev-parse", "--absolute-git-dir")
    except ValidationError as error:
        raise ValidationError(f"{str(error).rstrip('.')}. Name a git repository: waypost demo PATH") from None
    root = _git(folder, "rev-parse", "--show-toplevel", quiet=True) or git_folder  # A bare one has no top level.

    def commit_of(name: str) -> str | None:
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", quiet=True) or None

    if not (head := commit_of("HEAD")):
        raise ValidationError(f"{root} has no commits yet. Make one, or name another repository: waypost demo PATH")
    tag = _git(root, "describe", "--tags", "--exact-match", head, quiet=True) or None
    base_name = since or _git(root, "describe", "--tags", "--abbrev=0", f"{head}^", quiet=True) or None
    base = commit_of(base_name) if base_name else None
    if since and not base:
        raise ValidationError(f"{root} has no tag, branch or commit {since!r}. Check --since.")
    release = Release(root, head, tag, base, base_name, limit)
    if not list_commits(release, 1):
        raise ValidationError(f"{root} has no commits after {base_name}. Start earlier with --since.")
    return release


def list_commits(release: Release, most: int) -> list[str]:
    """Their hashes, newest first."""
    return _git(release.repository, "rev-list", f"--max-count={most}", *release.commits).split()


def read_commit(release: Release, commit: str) -> Commit:
    shown = _git(
        release.repository,
        *("diff-tree", "--always", "--root", "-r", "-z", "--name-only", "--abbrev"),
        *("--format=%h%x00%s%x00%b", commit, "--"),
    )
    short, subject, body, *paths = shown.split("\0")
    return Commit(short, one_line(subject), body, [path.removeprefix("\n") for path in paths if path])


def count_authors(release: Release) -> collections.Counter[str]:
    names = _git(release.repository, "log", f"--max-count={release.limit}", "--format=%aN", *release.commits)
    return collections.Counter(one_line(name) or "Unknown" for name in names.split("\n"))


def count_folders(release: Release) -> collections.Counter[str]:
    """How many of its files changed, for each folder. The top one is `.`."""
    listed = _git(
        release.repository,
        *("log", f"--max-count={release.limit}", "--root", "--no-renames", "-z", "--name-only", "--format="),
        *release.commits,
    )
    paths = sorted({path for path in listed.split("\0") if path})
    return collections.Counter(one_line(str(PurePosixPath(path).parent)) for path in paths)
