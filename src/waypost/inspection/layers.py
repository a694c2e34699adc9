"""Placing an acyclic graph in rows, from the top down, after Sugiyama: rank, order, then position."""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

Point: TypeAlias = tuple[float, float]

_ROW_GAP = 34
_LABEL_GAP = 16
_LABEL_HEIGHT = 18
_COLUMN_GAP = 26
_MAX_SPAN = 24  # A longer link takes a lane at the side, so that the work stays in step with the graph's size.


@dataclass(slots=True, eq=False)
class Cell:
    """Room for a node, a label or a bend. `x` is its middle and `y` its top."""

    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    row: int = 0
    above: "list[Cell]" = field(default_factory=list)
    below: "list[Cell]" = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Link:
    source: Cell
    target: Cell
    label_width: float = 0
    bends: list[Cell] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)  # From the source's foot to the target's head.
    label_at: Point = (0, 0)


def arrange(cells: Sequence[Cell], links: Sequence[Link]) -> Point:
    """Give each cell its place and each link its points. Return the size of the whole."""
    rows = _rank(cells, links)
    long = [not _thread(link, rows) for link in links]
    _order_and_position(rows)

    left = min(row[0].x - row[0].width / 2 for row in rows)
    width = max(row[-1].x + row[-1].width / 2 for row in rows) - left
    feet: list[float] = []
    top, gap = 0.0, 0
    for row in rows:
        height = max(cell.height for cell in row)
        own_gap = _LABEL_GAP if height <= _LABEL_HEIGHT else _ROW_GAP
        top += min(gap, own_gap) + (gap and min(len(row) * 2, 30))  # A wide fan needs room to spread.
        for cell in row:
            cell.x, cell.y = cell.x - left, top
        top, gap = top + height, own_gap
        feet.append(top)

    lane = width + _COLUMN_GAP
    for link in links:
        _trace(link, rows, feet, lane)
    return (lane if any(long) else width), top


def _rank(cells: Sequence[Cell], links: Sequence[Link]) -> list[list[Cell]]:
    """Each cell goes below all its sources. A row for labels follows each row that has a labelled link."""
    sources: dict[Cell, list[Cell]] = {cell: [] for cell in cells}
    for link in links:
        sources[link.target].append(link.source)
    for cell in graphlib.TopologicalSorter(sources).static_order():
        cell.row = max([source.row + 1 for source in sources[cell]], default=0)
    labelled = {link.source.row for link in links if link.label_width}
    numbers = [0]
    for rank in range(max(cell.row for cell in cells)):
        numbers.append(numbers[-1] + 1 + (rank in labelled))
    rows: list[list[Cell]] = [[] for _ in range(numbers[-1] + 1)]
    for cell in cells:
        cell.row = numbers[cell.row]
        rows[cell.row].append(cell)
    return rows


def _thread(link: Link, rows: list[list[Cell]]) -> bool:
    """Give a link a bend in each row that it crosses, the first with its label. False if it is too long for that."""
    crossed = range(link.source.row + 1, link.target.row)
    short = len(crossed) <= _MAX_SPAN
    last = link.source
    for number in crossed if short else crossed[: bool(link.label_width)]:
        bend = Cell(row=number)
        if link.label_width and not link.bends:
            bend.width, bend.height = link.label_width, _LABEL_HEIGHT
        link.bends.append(bend)
        rows[number].append(bend)
        _join(last, bend)
        last = bend
    if short:
        _join(last, link.target)
    return short


def _join(upper: Cell, lower: Cell) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _order_and_position(rows: list[list[Cell]]) -> None:
    """Sweep down and up, moving each cell towards the middle of its neighbours in the row just left."""
    if all(len(row) == 1 for row in rows):
        return
    for row in rows:
        _pack(row, dict.fromkeys(row, 0))
    for downwards, reorder in ((True, True), (False, True), (True, True), (False, False), (True, False)):
        for row in rows if downwards else reversed(rows):
            wanted = {}
            for cell in row:
                near = cell.above if downwards else cell.below
                wanted[cell] = sum([each.x for each in near]) / len(near) if near else cell.x
            if reorder:
                row.sort(key=wanted.__getitem__)
            _pack(row, wanted)


def _pack(row: list[Cell], wanted: dict[Cell, float]) -> None:
    """As near to where they want to be as their order and widths allow: cells that collide move as one block."""
    blocks: list[tuple[float, int]] = []  # The sum of the shifts that its cells want, and their number.
    edge = 0.0
    for cell in row:
        cell.x = edge + cell.width / 2
        edge += cell.width + _COLUMN_GAP
        total, count = wanted[cell] - cell.x, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            earlier = blocks.pop()
            total, count = total + earlier[0], count + earlier[1]
        blocks.append((total, count))
    shifts = (total / count for total, count in blocks for _ in range(count))
    for cell, shift in zip(row, shifts, strict=True):
        cell.x += shift


def _trace(link: Link, rows: list[list[Cell]], feet: list[float], lane: float) -> None:
    """A link runs straight down through a row, and moves sideways only between rows."""
    source, target = link.source, link.target
    points = link.points = [(source.x, source.y + source.height)]
    if points[0][1] < feet[source.row]:
        points.append((source.x, feet[source.row]))
    for bend in link.bends:
        points += [(bend.x, bend.y), (bend.x, feet[bend.row])]
    reached = source.row + len(link.bends)
    if reached + 1 < target.row:
        points += [(lane, rows[reached + 1][0].y), (lane, feet[target.row - 1])]
    points.append((target.x, target.y))
    if link.label_width:
        link.label_at = link.bends[0].x, link.bends[0].y + _LABEL_HEIGHT / 2
