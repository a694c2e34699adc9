"""A run's progress by step: rows that update at a terminal, and plain lines anywhere else."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from waypost import clock
from waypost.cli.terminal import STYLES, Part, Terminal, brief, duration, styled
from waypost.definition.shape import Shape
from waypost.history import transitions
from waypost.history.paths import is_indexed, is_undo, parent, static, undone_step
from waypost.history.run import Run
from waypost.runtime.events import WorkflowEvent

_MARKS = {"completed": "✓", "failed": "✗", "suspended": "?", "cancelled": "⊘", "skipped": "-", "pending": "·"}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR = 20
_FEWEST = 25  # Without a terminal, a for_each prints a line at most every so many items.


@dataclass(slots=True)
class _Row:
    """One step of the definition, with all of its laps and items."""

    label: str
    maps: bool
    status: str = "pending"
    started_at_ms: int | None = None
    finished_at_ms: int | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # Of each list that it maps over.
    total: int = 0
    items: collections.Counter[str] = field(default_factory=collections.Counter)  # By status.
    times: collections.Counter[str] = field(default_factory=collections.Counter)  # Likewise, of its laps.
    note: str = ""
    earlier: bool = False  # It finished before this process took the run.

    @property
    def done(self) -> int:
        return self.items["completed"] + self.items["failed"]

    @property
    def counts(self) -> str:
        if not self.maps:
            return f"{self.times['completed']:,} times" if self.times["completed"] > 1 else ""
        failed = f", {self.items['failed']:,} failed" if self.items["failed"] else ""
        return f"{self.done:,}/{max(self.total, self.done):,}{failed}" if self.status != "pending" else ""

    @property
    def time(self) -> str:
        if self.earlier:
            return "finished earlier"
        end_ms = clock.now_ms() if self.status == "running" else self.finished_at_ms
        return duration(max(0, end_ms - self.started_at_ms)) if self.started_at_ms and end_ms else ""


def _rows(shape: Shape, prefix: str = "") -> Iterator[tuple[str, _Row]]:
    for step in shape.steps:
        yield prefix + step.name, _Row("  " * prefix.count("/") + step.name, step.for_each is not None)
        if step.workflow:
            yield from _rows(step.workflow, f"{prefix}{step.name}/")


def _path_widths(shape: Shape) -> Iterator[int]:
    for step in shape.steps:
        width = len(step.name) + len("[1]") * bool(step.workflow and (step.for_each or step.workflow.loop))
        yield width + (1 + max(_path_widths(step.workflow)) if step.workflow else 0)


class Progress:
    def __init__(self, terminal: Terminal, shape: Shape, run: Run | None, *, recap: bool) -> None:
        """`run` is where it stood when it was taken up. Without `recap`, what had finished by then is left out."""
        self._terminal = terminal
        self._rows = dict(_rows(shape))
        self._recap = recap
        self._width = max(len(row.label) for row in self._rows.values())
        self._path_width = max(_path_widths(shape))
        self._statuses: dict[str, str] = {}
        self._live: Live | None = None
        if run:
            self.catch_up(run)
            for row in self._rows.values():
                row.earlier = row.status == "completed"
                row.started_at_ms = clock.now_ms() if row.status == "running" else None

    def __enter__(self) -> Self:
        console = self._terminal.console
        if console.is_interactive:
            self._live = Live(console=console, get_renderable=self._render, refresh_per_second=12)
            self._live.start()
            return self
        for path, row in self._rows.items():
            if self._recap and (row.earlier or row.done):
                self._line(path, row.counts, "finished earlier")
            elif row.status == "running":
                self._line(path, "started again")
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def catch_up(self, run: Run) -> None:
        """Correct the rows from the run itself, since a step that stops along with another gets no event."""
        for path, node in run.nodes.items():
            if (row := self._move(path, node.status)) and row.maps and not is_indexed(path):
                self._size(row, path, len(run.items.get(path) or run.outputs.get(path) or ()))
        for interrupt in run.interrupts.values():
            if row := self._rows.get(static(interrupt.node_name)):
                row.status = row.status if row.status == "completed" else "suspended"
                row.note = "waits for an answer"

    def _move(self, path: str, status: str) -> _Row | None:
        if row := self._rows.get(static(path)):
            is_item = row.maps and is_indexed(path)
            tally = row.items if is_item else row.times
            tally[self._statuses.get(path, "pending")] -= 1
            tally[status] += 1
            self._statuses[path] = status
            if not is_item:
                row.status = "running" if row.times["running"] else status
        return row

    def _size(self, row: _Row, path: str, size: int) -> None:
        row.total += size - row.sizes.get(path, 0)
        row.sizes[path] = size

    def hear(self, event: WorkflowEvent) -> None:
        if event.path and is_undo(event.path) and (name := static(event.path)) not in self._rows:
            self._rows[name] = _Row(f"undo {undone_step(name)}", maps=False)
            self._width = max(self._width, len(self._rows[name].label))
        if not event.path or not (row := self._rows.get(static(event.path))):
            return
        if event.kind == "token":
            row.note = (row.note + " ".join(str(event.data).split("\n")))[-60:]
        elif event.kind == "data":
            row.note = brief(event.data)
            self._line(event.path, row.note)
        elif event.status and event.type in transitions.OF_STEPS and self._move(event.path, event.status):
            self._moved(row, event.path, event.status, event)

    def _moved(self, row: _Row, path: str, status: str, event: WorkflowEvent) -> None:
        error = str(event.data.get("error", ""))
        if event.type == transitions.STEP_RETRY:
            row.note = f"attempt {event.attempt} failed, again in {duration(event.data['delay_ms'])}: {error}"
            self._line(path, row.note)
        elif row.maps and is_indexed(path):
            if status == "failed":
                self._line(path, status, error)
            elif status == "completed" and row.done < row.total and not row.done % max(_FEWEST, row.total // 10):
                self._line(parent(path), row.counts)
        elif status == "running":
            row.started_at_ms, row.earlier, row.note = event.at_ms, False, ""
            if "items" in event.data:
                self._size(row, path, event.data["items"])
            self._line(path, "started")
        else:
            row.finished_at_ms, row.note = event.at_ms, error
            self._line(
                path, status, row.counts if row.maps else "", row.time if row.times["running"] == 0 else "", error
            )

    def _line(self, path: str, *words: str) -> None:
        if not self._live:
            self._terminal.say("  ", f"{path:{self._path_width}}  ", "  ".join(filter(None, words)))

    def _render(self) -> Group:
        rows = [row for row in self._rows.values() if self._recap or not row.earlier]
        room = max(3, self._terminal.console.height - 3)
        if hidden := max(0, len(rows) - room):  # Keep the work in view.
            first = next((index for index, row in enumerate(rows) if row.status not in ("completed", "skipped")), None)
            start = len(rows) - room if first is None else max(0, min(first - 2, len(rows) - room))
            rows = rows[start : start + room]
        return Group(*map(self._render_row, rows), *([Text(f"  and {hidden} more", "dim")] if hidden else []))

    def _render_row(self, row: _Row) -> Text:
        mark = _MARKS.get(row.status) or _SPINNER[clock.now_ms() // 80 % len(_SPINNER)]
        label = f" {row.label:{self._width}}"
        parts: list[Part] = ["  ", (mark, STYLES.get(row.status, "dim")), (label, "dim" * (row.status == "pending"))]
        if row.status == "running" and row.total and self._terminal.console.width > self._width + _BAR + 25:
            filled = min(_BAR, _BAR * row.done // row.total)
            parts += ["  ", ("━" * filled, "cyan"), ("─" * (_BAR - filled), "dim")]
        parts += [(f"  {text}", style) for text, style in [(row.counts, ""), (row.time, "dim"), (row.note, "")] if text]
        line = styled(*parts)
        line.no_wrap, line.overflow = True, "ellipsis"
        return line
