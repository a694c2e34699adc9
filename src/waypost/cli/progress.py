"""A run's progress by step and call: rows that update at a terminal, and plain lines anywhere else."""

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
from waypost.history.calls import is_spent
from waypost.history.paths import is_indexed, is_undo, made_in, parent, record_kind, record_label, static, undone_step
from waypost.history.run import Run
from waypost.runtime.events import WorkflowEvent

_MARKS = {"completed": "✓", "failed": "✗", "suspended": "?", "cancelled": "⊘", "skipped": "-", "pending": "·"}
_LEFT = {"suspended": "suspended", "pending": "pending"}  # What becomes of the open calls of a step that stops.
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR = 20
_FEWEST = 25  # Without a terminal, a for_each prints a line at most every so many items.
_IN_FULL = 10  # And a task has lines for this many calls. After that it is counted, like items.
_SHOWN_CALLS = {"task": "{}", "workflow": "{}", "start": "start {}"}  # By the kind of their records.


@dataclass(slots=True)
class _Row:
    """One step of the definition, with all of its laps and items, or all the calls of one name in such a row."""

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
    heard: int = 0  # How many calls this process has seen.
    earlier: bool = False  # It finished before this process took the run.
    calls: dict[str, "_Row"] = field(default_factory=dict)

    def with_calls(self) -> Iterator["_Row"]:
        yield self
        for row in self.calls.values():
            yield from row.with_calls()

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


@dataclass(slots=True)
class _OpenCall:
    row: _Row
    text: str  # As it would be written.
    began_ms: int | None
    has_lines: bool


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
        self._open_calls: dict[str, dict[str, _OpenCall]] = collections.defaultdict(dict)  # By step and record.
        self._undos: dict[str, str] = {}  # By path, what the undo of a call goes by, such as `undo charge`.
        self._live: Live | None = None
        if run:
            self.catch_up(run)
            self._recall(run)
            for row in self._all_rows():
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
            for call in row.calls.values() if self._recap else ():
                if call.earlier:
                    self._line(path, call.label.strip(), call.counts, "finished earlier")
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

    def _recall(self, run: Run) -> None:
        for path, records in run.records.items():
            for name, record in records.items():
                stands = not (record.open or record.failure or is_spent(records, name))
                if stands and (row := self._call_row(path, name)):
                    row.status = "completed"
                    row.times["completed"] += 1

    def _all_rows(self) -> Iterator[_Row]:
        return (each for row in self._rows.values() for each in row.with_calls())

    def _step_row(self, path: str) -> _Row | None:
        return self._rows.get(self._undos.get(path) or static(path))

    def _move(self, path: str, status: str) -> _Row | None:
        if status != "running":
            for call in self._open_calls.pop(path, {}).values():
                call.row.times["running"] -= 1
                call.row.status = "running" if call.row.times["running"] else _LEFT.get(status, "cancelled")
        if row := self._step_row(path):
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
        if event.path and is_undo(event.path):
            self._add_undo(event.path, event.data.get("undoes") if event.type == transitions.STEP_START else None)
        if not event.path or not (row := self._step_row(event.path)):
            return
        if event.kind == "token":
            row.note = (row.note + " ".join(str(event.data).split("\n")))[-60:]
        elif event.kind == "data":
            row.note = brief(event.data)
            self._line(event.path, row.note)
        elif event.type in (transitions.CALL_START, transitions.EFFECT):
            self._hear_call(event.path, event)
        elif event.status and event.type in transitions.OF_STEPS and self._move(event.path, event.status):
            self._moved(row, event.path, event.status, event)

    def _add_undo(self, path: str, call: str | None) -> None:
        if call:
            self._undos[path] = f"undo {record_label(call)}"
        label = self._undos.get(path) or f"undo {undone_step(static(path))}"
        self._rows.setdefault(self._undos.get(path) or static(path), _Row(label, maps=False))
        self._width = max(self._width, len(label))

    def _call_row(self, path: str, name: str) -> _Row | None:
        """It stands under that of the nearest call around it that is shown, or else under its step's."""
        if record_kind(name) not in _SHOWN_CALLS:
            return None
        outer = made_in(name)
        while outer and record_kind(outer) not in _SHOWN_CALLS:
            outer = made_in(outer)
        if not (holder := self._call_row(path, outer) if outer else self._step_row(path)):
            return None
        label = _SHOWN_CALLS[record_kind(name)].format(record_label(name))
        if label not in holder.calls:
            indent = len(holder.label) - len(holder.label.lstrip()) + 2
            holder.calls[label] = _Row(" " * indent + label, maps=False)
            self._width = max(self._width, indent + len(label))
        return holder.calls[label]

    def _hear_call(self, path: str, event: WorkflowEvent) -> None:
        name, error, open_calls = event.data["name"], event.data.get("error"), self._open_calls[path]
        if not (row := self._call_row(path, name)):
            return
        is_start = event.type == transitions.CALL_START
        if not (call := open_calls.get(name)):  # One that is taken up again is first heard of as it ends.
            text = row.label.strip() + (f"({event.data.get('arguments', '')})" if is_start else "")
            call = open_calls[name] = _OpenCall(row, text, event.at_ms if is_start else None, row.heard < _IN_FULL)
            row.heard += 1
            row.times["running"] += 1
            row.status, row.earlier, row.started_at_ms = "running", False, row.started_at_ms or call.began_ms
            if is_start and call.has_lines:
                self._line(path, text, "started")
        if is_start:
            return
        if event.data.get("tries_again"):
            row.note = f"failed, and is tried again: {error}"
            self._line(path, call.text, row.note)
            return
        del open_calls[name]
        status = "completed" if error is None else "failed"
        row.times.update({"running": -1, status: 1})
        row.status, row.finished_at_ms, row.note = (
            "running" if row.times["running"] else status,
            event.at_ms,
            error or "",
        )
        done = row.times["completed"]
        if call.has_lines or error is not None:
            took = duration(max(0, event.at_ms - call.began_ms)) if event.at_ms and call.began_ms else ""
            self._line(path, call.text, status, took, row.note)
        elif not done % max(_FEWEST, 10 ** (len(str(done)) - 1)):
            self._line(path, row.label.strip(), row.counts)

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
            self._terminal.say(
                "  ", f"{self._undos.get(path, path):{self._path_width}}  ", "  ".join(filter(None, words))
            )

    def _render(self) -> Group:
        rows = [row for row in self._all_rows() if self._recap or not row.earlier]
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
