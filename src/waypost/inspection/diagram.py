"""A definition as boxes and lines with their places."""

import functools
import itertools
from collections.abc import Collection
from typing import Literal, NamedTuple

from msgspec import Struct

from waypost.definition.shape import EdgeShape, Shape, StepShape
from waypost.history.paths import edge_name
from waypost.inspection.labels import columns, note, shortened, told_apart
from waypost.inspection.layers import Cell, Link, arrange

_MARGIN = 20
_STEP_HEIGHT = 46
_MIN_STEP_WIDTH = 156
_GATE_WIDTH, _GATE_HEIGHT, GATE_GAP = 104, 24, 12
_HEADER_HEIGHT = 54
_LOOP_ROOM = 30
_SIDE_ROOM = 18  # Beside a step, for an edge that comes back to it or leaves it backwards.
_COUNT_WIDTH = 34  # For how often a step or an edge in a cycle was passed.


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
    cyclic: bool = False  # Its paths in a run are those of its visits.
    entry: bool = False  # A run starts here, though edges lead here too.


class Line(Struct, omit_defaults=True, gc=False):
    """`scope` is the path of the group that holds it, and `id` its edge's. A loop's way back has no id.

    Between two steps on cycles, `hop` is the name under which a run's progress counts it.
    """

    id: str
    curve: str  # SVG path data.
    bounds: tuple[int, int, int, int]  # Left, top, right and bottom.
    scope: str = ""
    dashed: bool = False
    label: str | None = None
    label_at: tuple[int, int] | None = None
    hop: str | None = None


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
        self.names = told_apart([step.name for step in shape.steps])
        self.cells = {step.name: self._measure(step) for step in shape.steps}
        self.steps = {step.name: step for step in shape.steps}
        self.links = [self._link(edge) for edge in shape.edges]
        self.sides: dict[str, float] = {}  # The room on each side of a step that is not its own.
        for edge, link in zip(shape.edges, self.links, strict=True):
            room = _SIDE_ROOM + (link.label_width if link.source is link.target else 0)
            for name in (edge.source, edge.target) if link.around else ():
                self.sides[name] = max(room, self.sides.get(name, 0))
        for name, room in self.sides.items():
            self.cells[name].width += 2 * room
        between = [link for link in self.links if link.source is not link.target]
        self.width, self.height = arrange(list(self.cells.values()), between)
        self.indent = _LOOP_ROOM if shape.loop else 0
        self.width += 2 * self.indent

    def _measure(self, step: StepShape) -> Cell:
        length = max(columns(self.names[step.name]), columns(note(step.for_each, False)) * 0.8)
        cell = Cell(
            max(_MIN_STEP_WIDTH, length * 8 + (88 if step.workflow else 56) + _COUNT_WIDTH * step.cyclic), _STEP_HEIGHT
        )
        if inner := self.inner.get(step.name):
            cell = Cell(max(cell.width + 40, inner.width + 2 * _MARGIN), _HEADER_HEIGHT + inner.height + _MARGIN)
        cell.height += (step.gate_before + step.gate_after) * (_GATE_HEIGHT + GATE_GAP)
        cell.face = (_GATE_WIDTH if step.gate_before or step.gate_after else cell.width) - _MARGIN
        return cell

    def _link(self, edge: EdgeShape) -> Link:
        source, target, label = self.steps[edge.source], self.steps[edge.target], _label(edge)
        width = (columns(label) * 6.5 + 12 if label else 0) + _COUNT_WIDTH * (source.cyclic and target.cyclic)
        if not edge.closes:
            return Link(self.cells[edge.source], self.cells[edge.target], width)
        # Straight back to the step before, unless it would seem to pass through a gate, or to miss one.
        is_gated = (
            target.gate_before or target.gate_after or source.gate_after or (source.gate_before and not edge.on_reject)
        )
        around = is_gated or source is target or (edge.target, edge.source) not in self._pairs
        return Link(self.cells[edge.target], self.cells[edge.source], width, returns=True, around=around)

    @functools.cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return {(edge.source, edge.target) for edge in self.shape.edges}

    def draw(self, diagram: Diagram, left: float, top: float) -> None:
        left += self.indent
        bodies = {step.name: self._draw_step(diagram, step, left, top) for step in self.shape.steps}
        for edge, link in zip(self.shape.edges, self.links, strict=True):
            points = [(round(left + x), round(top + y)) for x, y in link.points]
            label_at = round(left + link.label_at[0]), round(top + link.label_at[1])
            if link.around:
                start = _side_of(bodies[edge.source], self.steps[edge.source], "after", at_gate=edge.on_reject)
                end = _side_of(bodies[edge.target], self.steps[edge.target], "before", at_gate=True)
                if not points:  # From a step to itself.
                    lane = round(left + link.source.x) + bodies[edge.source].width // 2 + _SIDE_ROOM
                    points, label_at = [(lane, end.y)], (round(lane + link.label_width / 2), (start.y + end.y) // 2)
                curve = _around(start, points[::-1], end)
                points = [(min(start.left, end.left), end.y), *points, (max(start.right, end.right), start.y)]
            else:
                curve = _curve(points[::-1] if link.returns else points)
            line = Line(edge.id, curve, (min(points)[0], points[0][1], max(points)[0], points[-1][1]), self.scope)
            line.dashed = edge.conditional or edge.on_error or edge.on_reject or edge.routed
            if link.label_width:
                line.label, line.label_at = _label(edge) or None, label_at
            if self.steps[edge.source].cyclic and self.steps[edge.target].cyclic:
                line.hop = edge_name(edge.source, edge.target, on_reject=edge.on_reject)
            diagram.lines.append(line)
        if self.shape.loop:
            lane = round(left + self.width - self.indent - 6)
            diagram.lines.append(
                _way_back(bodies[self.shape.steps[-1].name], bodies[self.shape.steps[0].name], lane, self.scope)
            )

    def _draw_step(self, diagram: Diagram, step: StepShape, left: float, top: float) -> Box:
        cell, path, inner = self.cells[step.name], self.prefix + step.name, self.inner.get(step.name)
        middle, head, gate_room = left + cell.x, round(top + cell.y), _GATE_HEIGHT + GATE_GAP
        width = cell.width - 2 * self.sides.get(step.name, 0)
        box = Box(
            path,
            "group" if inner else "folded" if step.workflow else "step",
            self.names[step.name],
            round(middle - width / 2),
            head + step.gate_before * gate_room,
            round(width),
            round(cell.height) - (step.gate_before + step.gate_after) * gate_room,
            step.for_each,
            step.workflow is not None and step.workflow.loop,
            step.cyclic,
            step.entry,
        )
        x = round(middle - _GATE_WIDTH / 2)
        if step.gate_before:
            diagram.boxes.append(
                Box(path, "before", "approval", x, head, _GATE_WIDTH, _GATE_HEIGHT, cyclic=step.cyclic)
            )
        diagram.boxes.append(box)
        if inner:
            inner.draw(diagram, middle - inner.width / 2, box.y + _HEADER_HEIGHT)
        if step.gate_after:
            foot = box.y + box.height + GATE_GAP
            diagram.boxes.append(Box(path, "after", "approval", x, foot, _GATE_WIDTH, _GATE_HEIGHT, cyclic=step.cyclic))
        return box


def _label(edge: EdgeShape) -> str:
    kind = "on error" if edge.on_error else "on reject" if edge.on_reject else "if" if edge.conditional else ""
    return shortened(edge.name or kind)


def _curve(points: list[tuple[int, int]]) -> str:
    return f"M{points[0][0]} {points[0][1]}{_onwards(points)}"


def _onwards(points: list[tuple[int, int]]) -> str:
    """Up or down, with an S wherever it moves sideways. Each S ends in a straight piece, to carry an arrowhead."""
    pieces = []
    for (x0, y0), (x, y) in itertools.pairwise(points):
        middle, straight = (y0 + y) // 2, 4 if y > y0 else -4
        pieces.append(f"V{y}" if x == x0 else f"C{x0} {middle} {x} {middle - straight} {x} {y - straight}V{y}")
    return "".join(pieces)


class _Side(NamedTuple):
    """The height at which an edge meets the side of a step or a gate, and where those sides are."""

    left: int
    right: int
    y: int

    def facing(self, x: int) -> tuple[int, int]:
        """The side towards `x`, and its direction."""
        return (self.right, 1) if x > self.left else (self.left, -1)


def _side_of(body: Box, step: StepShape, end: Literal["before", "after"], *, at_gate: bool) -> _Side:
    """An edge comes in through the gate before, and goes out through the gate after, or the one that refused."""
    left = body.x + (body.width - _GATE_WIDTH) // 2
    if end == "after" and step.gate_after:
        return _Side(left, left + _GATE_WIDTH, body.y + body.height + GATE_GAP + _GATE_HEIGHT // 2)
    if at_gate and step.gate_before:
        return _Side(left, left + _GATE_WIDTH, body.y - GATE_GAP - _GATE_HEIGHT // 2)
    return _Side(body.x, body.x + body.width, body.y + _STEP_HEIGHT // 2 + (10 if end == "after" else -10))


def _around(start: _Side, upwards: list[tuple[int, int]], end: _Side) -> str:
    """Out of one side, up along the points, and into the other."""
    (first, _), (last, _) = upwards[0], upwards[-1]
    (source, out), (target, back) = start.facing(first), end.facing(last)
    between = [(x, y) for x, y in upwards if end.y + 8 < y < start.y - 8]
    rising = _onwards([(first, start.y - 8), *between, (last, end.y + 8)])
    return f"M{source} {start.y}H{first - 8 * out}q{8 * out} 0 {8 * out}-8{rising}q0-8 {-8 * back}-8H{target}"


def _way_back(last: Box, first: Box, lane: int, scope: str) -> Line:
    start, end = last.y + _STEP_HEIGHT // 2 + 10, first.y + _STEP_HEIGHT // 2 - 10
    curve = f"M{last.x + last.width} {start}H{lane - 8}q8 0 8-8V{end + 8}q0-8-8-8H{first.x + first.width}"
    return Line("", curve, (first.x, end, lane, start), scope, dashed=True)
