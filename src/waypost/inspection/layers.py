"""Placing a graph in rows, from the top down, after Sugiyama: rank, order, then position.

Every link is laid out downwards. One that closes a cycle is given with its ends swapped, and is drawn back to front.
"""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

Point: TypeAlias = tuple[float, float]

_ROW_GAP = 34
_LABEL_GAP = 16
_LABEL_HEIGHT = 18
_COLUMN_GAP = 26
_PORT_GAP = 60  # As far apart as two counts, so that a pair of links runs straight.
_MAX_SPAN = 24  # A longer link takes a lane at the side, so that the work stays in step with the graph's size.


@dataclass(slots=True, eq=False)
class Cell:
    """Room for a node, a label or a bend. `x` is its middle and `y` its top."""

    width: float = 0
    height: float = 0
    x: float = 0
    y: float = 0
    row: int = 0
    face: float = 0  # The width of its top and bottom that links can attach to.
    weight: float = 1  # How hard it holds its place against its neighbours in the row.
    lean: float = 0  # How far to the right of the cells that it is linked to it wants to be.
    above: "list[Cell]" = field(default_factory=list)
    below: "list[Cell]" = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Link:
    """One that `returns` has its own place on each face, so as not to hide the link that it answers.

    If it also goes `around`, it passes to one side of the cells between its ends, and ends beside its own.
    """

    source: Cell
    target: Cell
    label_width: float = 0
    returns: bool = False
    around: bool = False
    bends: list[Cell] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)  # From the source's foot to the target's head.
    label_at: Point = (0, 0)


def arrange(cells: Sequence[Cell], links: Sequence[Link]) -> Point:
    """Give each cell its place and each link its points. Return the size of the whole."""
    rows = _rank(cells, links)
    long = [not _thread(link, rows) for link in links]
    _order_and_position(rows)
    has_cycle = any(link.returns for link in links)
    if has_cycle:
        _settle_bends(links, rows)

    left = min(row[0].x - row[0].width / 2 for row in rows)
    width = max(row[-1].x + row[-1].width / 2 for row in rows) - left
    feet: list[float] = []
    top, gap = 0.0, 0
    for row in rows:
        height = max(cell.height for cell in row)
        own_gap = _LABEL_GAP if height <= _LABEL_HEIGHT else _ROW_GAP
        top += min(gap, own_gap) + (
            gap and min(len(row) * (5 if has_cycle else 2), 30)
        )  # A wide fan needs room to spread.
        for cell in row:
            cell.x, cell.y = cell.x - left, top
        top, gap = top + height, own_gap
        feet.append(top)

    lane = width + _COLUMN_GAP
    for link in links:
        _trace(link, rows, feet, lane)
    if has_cycle:
        _spread_ends([link for link in links if not link.around])
        for link in links:
            if link.around:
                _end_beside(link, rows)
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
        if link.around:  # It follows its first end, and draws nothing towards itself.
            bend.weight, bend.lean = 0.001, max(link.source.width, link.target.width) / 2 + len(crossed)
            bend.above = bend.below = [link.source]
        else:
            _join(last, bend)
        last = bend
    if short and not link.around:
        _join(last, link.target)
    return short


def _join(upper: Cell, lower: Cell) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _order_and_position(rows: list[list[Cell]]) -> None:
    """Sweep down and up, moving each cell towards the middle of its neighbours in the row just left."""
    if all(len(row) == 1 and not row[0].lean for row in rows):
        return
    for row in rows:
        _pack(row, dict.fromkeys(row, 0))
    for downwards, reorder in ((True, True), (False, True), (True, True), (False, False), (True, False)):
        for row in rows if downwards else reversed(rows):
            wanted = {}
            for cell in row:
                near = cell.above if downwards else cell.below
                wanted[cell] = sum([each.x for each in near]) / len(near) + cell.lean if near else cell.x
            if reorder:
                row.sort(key=wanted.__getitem__)
            _pack(row, wanted)


def _pack(row: list[Cell], wanted: dict[Cell, float]) -> None:
    """As near to where they want to be as their order and widths allow: cells that collide move as one block."""
    blocks: list[tuple[float, float, int]] = []  # The weighted sum of the shifts that it wants, its weight, its cells.
    edge = 0.0
    for cell in row:
        cell.x = edge + cell.width / 2
        edge += cell.width + _COLUMN_GAP
        total, weight, count = (wanted[cell] - cell.x) * cell.weight, cell.weight, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / weight:
            earlier = blocks.pop()
            total, weight, count = total + earlier[0], weight + earlier[1], count + earlier[2]
        blocks.append((total, weight, count))
    shifts = (total / weight for total, weight, count in blocks for _ in range(count))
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


def _settle_bends(links: Sequence[Link], rows: list[list[Cell]]) -> None:
    """A hub has two links to each step below it. Their labels go over those steps, where there is room for them."""
    for row in rows:
        if all(cell.height <= _LABEL_HEIGHT for cell in row):
            _pack(row, {cell: cell.x if cell.lean or not cell.below else cell.below[0].x for cell in row})
    for link in links:
        if link.around:
            _straighten(link, rows)


def _straighten(link: Link, rows: list[list[Cell]]) -> None:
    """Move its bends out to the furthest of them, wherever nothing is in the way."""
    furthest = max((bend.x for bend in link.bends), default=0)
    for bend in link.bends:
        row = rows[bend.row]
        following = row[row.index(bend) + 1 :][:1]
        if all(each.x - (each.width + bend.width) / 2 - _LABEL_GAP >= furthest for each in following):
            bend.x = furthest


def _spread_ends(links: Sequence[Link]) -> None:
    """On a face that a returning link touches, all links end side by side, in the order that they come in."""
    for end, inner in (0, 1), (-1, -2):
        faces: dict[Cell, list[Link]] = {}
        for link in links:
            faces.setdefault(link.target if end else link.source, []).append(link)
        for cell, meeting in faces.items():
            if not any(link.returns for link in meeting):
                continue
            other = {link: (link.bends or [link.source if end else link.target])[end].x for link in meeting}
            gap = min(_PORT_GAP, cell.face / len(meeting))
            for index, link in enumerate(sorted(meeting, key=other.__getitem__)):
                x = cell.x + (index - (len(meeting) - 1) / 2) * gap
                if not end and link.points[inner][1] < _first_turn(link):
                    link.points[inner] = x, link.points[inner][1]
                link.points[end] = x, link.points[end][1]


def _end_beside(link: Link, rows: list[list[Cell]]) -> None:
    """It keeps its line as far as its cell's side, or failing room for that, comes in along the cell's edge."""
    for cell, foot in (link.source, True), (link.target, False):
        ends = [index for index, (_, y) in enumerate(link.points) if (y < _first_turn(link) if foot else y == cell.y)]
        x = link.points[ends[-1] + 1 if foot else ends[0] - 1][0]
        side = 1 if x >= cell.x else -1
        edge = cell.x + side * cell.width / 2
        others = (each for each in rows[cell.row] if each is not cell and each.width)
        is_blocked = any(0 < side * (each.x - cell.x) <= abs(x - cell.x) + each.width / 2 for each in others)
        for index in ends:
            link.points[index] = edge if is_blocked or side * (x - edge) < 0 else x, link.points[index][1]


def _first_turn(link: Link) -> float:
    """The top of the first row that it reaches."""
    return (link.bends[0] if link.bends else link.target).y
