"""A definition as boxes and lines with their places, and as an SVG picture."""

import html
import itertools
import os
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from waypost.definition.shape import Shape, StepShape
from waypost.history.paths import is_indexed, static
from waypost.inspection.layers import Cell, Link, Point, arrange

_MARGIN = 20
_STEP_HEIGHT = 46
_MIN_STEP_WIDTH = 156
_GATE_WIDTH, _GATE_HEIGHT, _GATE_GAP = 104, 24, 12
_HEADER_HEIGHT = 54
_LOOP_ROOM = 30
_MAX_COLUMNS = 32


class Box(Struct, omit_defaults=True, gc=False):
    """`path` is the step's place in the definition, such as `review/draft`. A group comes before what it holds."""

    path: str
    kind: Literal["step", "group", "folded", "before", "after"]  # The last two are its gates.
    label: str
    x: int
    y: int
    width: int
    height: int
    each: str | None = None  # The key of its `for_each`.
    loop: bool = False


class Line(Struct, omit_defaults=True, gc=False):
    """`scope` is the path of the group that holds it, and `id` its edge's. A loop's way back has no id."""

    id: str
    curve: str  # SVG path data.
    bounds: tuple[int, int, int, int]  # Left, top, right and bottom.
    scope: str = ""
    dashed: bool = False
    label: str | None = None
    label_at: tuple[int, int] | None = None


class Diagram(Struct):
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]


def layout(shape: Shape, folded: Collection[str] = ()) -> Diagram:
    """The nested workflows at the paths in `folded` take one box each."""
    whole = _Graph(shape, "", folded)
    diagram = Diagram(round(whole.width) + 2 * _MARGIN, round(whole.height) + 2 * _MARGIN, [], [])
    whole.draw(diagram, _MARGIN, _MARGIN)
    return diagram


class _Graph:
    """One workflow, measured from the inside out and then drawn from the outside in."""

    def __init__(self, shape: Shape, scope: str, folded: Collection[str]) -> None:
        self.shape, self.scope = shape, scope
        self.prefix = f"{scope}/" if scope else ""
        self.inner = {
            step.name: _Graph(step.workflow, self.prefix + step.name, folded)
            for step in shape.steps
            if step.workflow and self.prefix + step.name not in folded
        }
        self.names = _told_apart([step.name for step in shape.steps])
        self.cells = {step.name: self._measure(step) for step in shape.steps}
        self.labels = [
            _shortened(edge.name or ("on error" if edge.on_error else "if" if edge.conditional else ""))
            for edge in shape.edges
        ]
        self.links = [
            Link(self.cells[edge.source], self.cells[edge.target], _columns(label) * 6.5 + 12 if label else 0)
            for edge, label in zip(shape.edges, self.labels, strict=True)
        ]
        self.width, self.height = arrange(list(self.cells.values()), self.links)
        self.indent = _LOOP_ROOM if shape.loop else 0
        self.width += 2 * self.indent

    def _measure(self, step: StepShape) -> Cell:
        columns = max(_columns(self.names[step.name]), _columns(_note(step.for_each, False)) * 0.8)
        cell = Cell(max(_MIN_STEP_WIDTH, columns * 8 + (88 if step.workflow else 56)), _STEP_HEIGHT)
        if inner := self.inner.get(step.name):
            cell = Cell(max(cell.width + 40, inner.width + 2 * _MARGIN), _HEADER_HEIGHT + inner.height + _MARGIN)
        cell.height += (step.gate_before + step.gate_after) * (_GATE_HEIGHT + _GATE_GAP)
        return cell

    def draw(self, diagram: Diagram, left: float, top: float) -> None:
        left += self.indent
        bodies = [self._draw_step(diagram, step, left, top) for step in self.shape.steps]
        for edge, label, link in zip(self.shape.edges, self.labels, self.links, strict=True):
            points = [(round(left + x), round(top + y)) for x, y in link.points]
            bounds = min(points)[0], points[0][1], max(points)[0], points[-1][1]
            line = Line(edge.id, _curve(points), bounds, self.scope)
            line.dashed = edge.conditional or edge.on_error
            if label:
                line.label, line.label_at = label, (round(left + link.label_at[0]), round(top + link.label_at[1]))
            diagram.lines.append(line)
        if self.shape.loop:
            lane = round(left + self.width - self.indent - 6)
            diagram.lines.append(_way_back(bodies[-1], bodies[0], lane, self.scope))

    def _draw_step(self, diagram: Diagram, step: StepShape, left: float, top: float) -> Box:
        cell, path, inner = self.cells[step.name], self.prefix + step.name, self.inner.get(step.name)
        middle, head, gate_room = left + cell.x, round(top + cell.y), _GATE_HEIGHT + _GATE_GAP
        box = Box(
            path,
            "group" if inner else "folded" if step.workflow else "step",
            self.names[step.name],
            round(middle - cell.width / 2),
            head + step.gate_before * gate_room,
            round(cell.width),
            round(cell.height) - (step.gate_before + step.gate_after) * gate_room,
            step.for_each,
            step.workflow is not None and step.workflow.loop,
        )
        x = round(middle - _GATE_WIDTH / 2)
        if step.gate_before:
            diagram.boxes.append(Box(path, "before", "approval", x, head, _GATE_WIDTH, _GATE_HEIGHT))
        diagram.boxes.append(box)
        if inner:
            inner.draw(diagram, middle - inner.width / 2, box.y + _HEADER_HEIGHT)
        if step.gate_after:
            foot = box.y + box.height + _GATE_GAP
            diagram.boxes.append(Box(path, "after", "approval", x, foot, _GATE_WIDTH, _GATE_HEIGHT))
        return box


def _curve(points: list[tuple[int, int]]) -> str:
    pieces = [f"M{points[0][0]} {points[0][1]}"]
    for (x0, y0), (x, y) in itertools.pairwise(points):
        pieces.append(f"V{y}" if x == x0 else f"C{x0} {(y0 + y) // 2} {x} {(y0 + y) // 2 - 4} {x} {y - 4}V{y}")
    return "".join(pieces)


def _way_back(last: Box, first: Box, lane: int, scope: str) -> Line:
    start, end = last.y + _STEP_HEIGHT // 2 + 10, first.y + _STEP_HEIGHT // 2 - 10
    curve = f"M{last.x + last.width} {start}H{lane - 8}q8 0 8-8V{end + 8}q0-8-8-8H{first.x + first.width}"
    return Line("", curve, (first.x, end, lane, start), scope, dashed=True)


def _note(each: str | None, loop: bool) -> str:
    return f"for each of {_shortened(each)}" if each else "loop" if loop else ""


def _shortened(text: str) -> str:
    """Also without the control characters that XML cannot hold."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else "\ufffd" for each in text)
    return text if len(text) <= _MAX_COLUMNS else f"{text[: _MAX_COLUMNS // 2 - 1]}…{text[-_MAX_COLUMNS // 2 :]}"


def _told_apart(names: list[str]) -> dict[str, str]:
    """Each name shortened. Those that would then read alike show the place where they first differ."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(_shortened(name), []).append(name)
    labels = {}
    for label, group in alike.items():
        if len(group) == 1:
            labels[group[0]] = label
            continue
        shared = len(os.path.commonprefix(group))  # noqa: RUF071
        rests = _told_apart([name[shared:] for name in group]) if shared else {}
        labels |= {name: f"{label[:8]}…{rests.get(name[shared:], label)}" for name in group}
    return labels


def _columns(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


# The outline and the fill of a box.
_COLOURS = {
    "running": ("#2563eb", "#eff6ff"),
    "completed": ("#15803d", "#f0fdf4"),
    "failed": ("#dc2626", "#fef2f2"),
    "suspended": ("#b45309", "#fffbeb"),
    "cancelled": ("#6b7280", "#e5e7eb"),
    "skipped": ("#d1d5db", "#f9fafb"),
}
_PLAIN = ("#9ca3af", "#ffffff")


def to_svg(shape: Shape, statuses: Mapping[str, str] | None = None) -> str:
    """`statuses` colours the steps, by their paths in a run. Of a step's laps or items, the last one given shows."""
    diagram = layout(shape)
    shown = {static(path): status for path, status in (statuses or {}).items() if not is_indexed(path)}
    size = f'width="{diagram.width}" height="{diagram.height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {diagram.width} {diagram.height}" '
            'font-family="system-ui, sans-serif" font-size="13" text-anchor="middle">',
            f"<title>{html.escape(_shortened(shape.name))}</title>",
            '<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="5" markerHeight="5" orient="auto">'
            '<path d="M0 0L8 4L0 8z" fill="#6b7280"/></marker>',
            f'<rect {size} fill="#ffffff"/>',
            *(part for box in diagram.boxes for part in _svg_box(box, shown.get(box.path, ""))),
            *(part for line in diagram.lines for part in _svg_line(line)),
            "</svg>\n",
        ]
    )


def _svg_box(box: Box, status: str) -> Iterator[str]:
    middle, gate = box.x + box.width / 2, box.kind in ("before", "after")
    stroke, fill = _COLOURS["suspended"] if gate else _COLOURS.get(status, _PLAIN)
    yield (
        f'<rect x="{box.x}" y="{box.y}" width="{box.width}" height="{box.height}" rx="{12 if gate else 8}" '
        f'stroke="{stroke}" fill="{"none" if box.kind == "group" else fill}"/>'
    )
    if gate:
        top = box.y + box.height if box.kind == "before" else box.y - _GATE_GAP
        yield f'<path d="M{middle:g} {top}v{_GATE_GAP}" stroke="#6b7280" stroke-width="1.5"/>'
        yield _svg_text(box.label, (middle, box.y + 16), small=True)
        return
    note = ", ".join(filter(None, [_note(box.each, box.loop), status]))
    yield _svg_text(box.label, (middle, box.y + (20 if note else 27)))
    if note:
        yield _svg_text(note, (middle, box.y + 36), small=True)


def _svg_line(line: Line) -> Iterator[str]:
    dashes = ' stroke-dasharray="5 4"' if line.dashed else ""
    yield f'<path d="{line.curve}" fill="none" stroke="#6b7280" stroke-width="1.5" marker-end="url(#arrow)"{dashes}/>'
    if line.label and line.label_at:
        (x, y), width = line.label_at, _columns(line.label) * 6.5 + 8
        yield f'<rect x="{x - width / 2:g}" y="{y - 8}" width="{width:g}" height="16" fill="#ffffff"/>'
        yield _svg_text(line.label, (x, y + 4), small=True)


def _svg_text(text: str, at: Point, *, small: bool = False) -> str:
    style = 'font-size="11" fill="#4b5563"' if small else 'font-weight="600" fill="#111827"'
    return f'<text x="{at[0]:.0f}" y="{at[1]:.0f}" {style}>{html.escape(text)}</text>'
