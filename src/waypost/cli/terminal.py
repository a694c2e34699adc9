"""All that the command line prints and reads. Whatever passes through here stays text."""

import asyncio
import contextlib
import datetime
import enum
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from waypost import clock
from waypost.errors import ValidationError
from waypost.history.usage import WorkflowUsage
from waypost.threads import in_thread

Part: TypeAlias = str | tuple[str, str]  # Text, or text and its style.

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
STYLES = {"completed": "green", "failed": "red", "suspended": "yellow", "running": "cyan", "cancelled": "magenta"}


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    WAITING = 3
    CANCELLED = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141

    @classmethod
    def of(cls, status: str) -> "Exit":
        return {"completed": cls.OK, "failed": cls.FAILED, "cancelled": cls.CANCELLED}.get(status, cls.WAITING)


@contextlib.contextmanager
def exits_refused() -> Iterator[None]:
    """Keep a step's `sys.exit` from setting the exit code, which must tell how the run ended."""
    try:
        yield
    except SystemExit as error:
        raise ValidationError(
            f"Async code called sys.exit({error.code!r}), which leaves its run unfinished. Raise an exception instead."
        ) from None


def safe(text: str) -> str:
    """One line, with control characters spelled out, so that no terminal obeys them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def lines_of(text: str) -> list[str]:
    return [safe(line.expandtabs(4)) for line in re.split(r"\r?\n", text.rstrip("\r\n"))]


def styled(*parts: Part) -> Text:
    return Text.assemble(*(safe(part) if isinstance(part, str) else (safe(part[0]), part[1]) for part in parts))


def _bare(part: Part) -> str:
    return safe(part if isinstance(part, str) else part[0])


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit as though the run had failed.


class Terminal:
    """With `as_json`, standard output carries nothing but the data, and words for people go to standard error."""

    def __init__(self, *, as_json: bool = False, asks: bool = True) -> None:
        self.as_json = as_json
        self._data = sys.stdout
        self.console = _Console(file=sys.stderr if as_json else sys.stdout, markup=False, highlight=False, emoji=False)
        self.asks = asks and not as_json and sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
        self._reading: asyncio.Future[bytes] | None = None

    def say(self, *parts: Part, crop: bool = False) -> None:
        """A long line is left to the terminal to wrap, so that a command in it can be copied."""
        if self.console.is_terminal:
            self.console.print(styled(*parts), soft_wrap=not crop, no_wrap=True, overflow="ellipsis" if crop else None)
        else:
            # In one write, so that what a step's thread prints cannot split the line.
            print("".join(map(_bare, parts)).rstrip() + "\n", end="", file=self.console.file, flush=True)

    def append(self, text: str) -> None:
        """Continue the current line."""
        print("\n".join(map(safe, text.split("\n"))), end="", file=self.console.file, flush=True)

    def block(self, text: str, *, style: str = "", indent: str = "  ") -> None:
        for line in lines_of(text):
            if self.console.is_terminal:
                for piece in Text(line).wrap(self.console, max(10, self.console.width - len(indent))):
                    self.say((indent, "dim"), (piece.plain.rstrip(), style))
            else:
                self.say(indent, line)

    def table(self, rows: Sequence[Sequence[Part]], header: Sequence[str] = (), *, indent: str = "") -> None:
        """A narrow terminal loses the ends of the rows, so the columns come in order of importance."""
        used = [index for index, column in enumerate(zip(*rows, strict=True)) if any(map(_bare, column))]
        everything = [[(name, "dim") for name in header], *rows] if header else rows
        widths = {index: max(cell_len(_bare(row[index])) for row in everything) for index in used}
        for row in everything:
            parts: list[Part] = [indent]
            for index in used:
                parts += [row[index], " " * (widths[index] + 2 - cell_len(_bare(row[index])))]
            while parts and not _bare(parts[-1]).strip():
                parts.pop()
            self.say(*parts, crop=True)

    def json(self, value: object, *, indent: int | None = 2) -> None:
        self.datum(json.dumps(msgspec.to_builtins(value), indent=indent))

    def datum(self, text: str) -> None:
        print(*lines_of(text), sep="\n", file=self._data, flush=True)

    async def ask(self, *prompt: Part) -> str:
        """A line from the person. It can be cancelled, unlike `input`. Raises `EOFError` at the end of input."""
        _discard_typed_ahead()
        self.console.print(styled(*prompt), end=" ", soft_wrap=True)
        if self._reading is None or self._reading.done():  # A line typed for an abandoned prompt answers no other.
            self._reading = in_thread(os.read, sys.stdin.fileno(), 65536)
        try:
            if line := await asyncio.shield(self._reading):
                return line.decode(sys.stdin.encoding, errors="replace").strip()
            raise EOFError
        except (EOFError, asyncio.CancelledError):
            self.say()
            raise


def _discard_typed_ahead() -> None:
    """Discard what was typed before the question was shown, so that it cannot count as the answer."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


class LogLines(logging.Handler):
    """Waypost's log on standard error, as safe as all other output."""

    def emit(self, record: logging.LogRecord) -> None:
        print(*lines_of(self.format(record)), sep="\n", file=sys.stderr, flush=True)


def status(name: str) -> Part:
    return name, STYLES.get(name, "dim")


def short(identifier: str) -> str:
    """The start of one of Waypost's own ids, long enough to name it in a command."""
    found = re.fullmatch(r"(wfi?_[0-9a-f]{8})[0-9a-f]{24}(@\d+)?", identifier)
    return found[1] + (found[2] or "") if found else identifier


def brief(value: object, most: int = 100) -> str:
    # An attachment's digest would leave no room for its name.
    text = re.sub(r'\{"\$attachment": "\w{64}", ', "{", json.dumps(value, ensure_ascii=False))
    return text if len(text) <= most else f"{text[: most - 1]}…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(ms: int) -> str:
    for unit, size in ("d", 86_400_000), ("h", 3_600_000), ("min", 60_000):
        if ms >= 2 * size:
            return f"{round(ms / size)} {unit}"
    return f"{ms} ms" if ms < 1000 else f"{ms / 1000:.{1 if ms < 10_000 else 0}f} s"


def relative(at_ms: int) -> str:
    gap_ms = at_ms - clock.now_ms()
    return (
        "just now" if -10_000 < gap_ms <= 0 else f"in {duration(gap_ms)}" if gap_ms > 0 else f"{duration(-gap_ms)} ago"
    )


def moment(at_ms: int) -> str:
    """In local time."""
    try:
        return datetime.datetime.fromtimestamp(at_ms / 1000).isoformat(" ", "seconds")
    except (OverflowError, OSError, ValueError):
        return f"{at_ms} ms after 1970"


def consumed(usage: WorkflowUsage) -> str:
    cost = f", ${usage.cost_usd:.4f}" if usage.cost_usd else ""
    return f"{counted(usage.total_tokens, 'token')}{cost}" if usage.requests or usage.total_tokens else ""
