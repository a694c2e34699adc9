import itertools
import random
import re
from xml.etree import ElementTree

import pytest

from waypost.definition.shape import EdgeShape, Shape, StepShape
from waypost.inspection.diagram import layout
from waypost.inspection.svg import to_svg

LOOP = Shape("laps", "1", (StepShape("draft"), StepShape("judge")), (EdgeShape("draft", "judge"),), loop=True)
NESTED = Shape(
    "outer",
    "1",
    (StepShape("plan"), StepShape("review", workflow=LOOP), StepShape("send", for_each="to", gate_before=True)),
    (EdgeShape("plan", "review"), EdgeShape("review", "send", "good", conditional=True)),
)


def random_shape(seed):
    rng = random.Random(seed)
    names = [f"{'s' * rng.randint(1, 40)}{number}" for number in range(rng.randint(1, 40))]
    pairs = [pair for pair in itertools.combinations(names, 2) if rng.random() < 0.08]
    if seed % 2:
        pairs += itertools.pairwise(names)
    edges = [EdgeShape(*pair, on_error=rng.random() < 0.2) for pair in dict.fromkeys(pairs)]
    return Shape("w", "1", tuple(StepShape(name, gate_after=rng.random() < 0.2) for name in names), tuple(edges))


def overlap(a, b):
    return a.x < b.x + b.width and b.x < a.x + a.width and a.y < b.y + b.height and b.y < a.y + a.height


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_fit_the_picture_without_overlap_and_edges_lead_down(seed):
    shape = random_shape(seed)
    diagram = layout(shape)
    assert not any(overlap(a, b) for a, b in itertools.combinations(diagram.boxes, 2))
    assert all(0 < box.x < diagram.width - box.width and box.y + box.height < diagram.height for box in diagram.boxes)
    tops = {box.path: box.y for box in diagram.boxes if box.kind == "step"}
    for edge, line in zip(shape.edges, diagram.lines, strict=True):
        assert tops[edge.source] < line.bounds[1] < line.bounds[3] == tops[edge.target]


def test_branches_do_not_cross_whatever_the_order_of_their_steps():
    steps = tuple(map(StepShape, ["a", "b", "under_b", "under_a"]))
    diagram = layout(Shape("w", "1", steps, (EdgeShape("a", "under_a"), EdgeShape("b", "under_b"))))
    x = {box.path: box.x for box in diagram.boxes}
    assert x["a"] == x["under_a"] < x["b"] == x["under_b"]


def test_a_nested_workflow_lies_inside_its_group_until_it_is_folded():
    boxes = {box.path: box for box in layout(NESTED).boxes}
    group, inner = boxes["review"], boxes["review/judge"]
    assert group.x < inner.x < inner.x + inner.width < group.x + group.width
    assert group.y < inner.y < inner.y + inner.height < group.y + group.height
    assert [(box.path, box.kind) for box in layout(NESTED, ["review"]).boxes] == [
        ("plan", "step"),
        ("review", "folded"),
        ("send", "before"),
        ("send", "step"),
    ]


def test_a_long_chain_with_one_error_handler_takes_short_lines():
    names = [f"s{number}" for number in range(1000)]
    edges = [EdgeShape(*pair) for pair in itertools.pairwise(names)]
    edges += [EdgeShape(name, "undo", on_error=True) for name in names]
    diagram = layout(Shape("w", "1", tuple(map(StepShape, [*names, "undo"])), tuple(edges)))
    assert max(len(line.curve) for line in diagram.lines) < 2000


def test_the_picture_shows_the_last_lap_and_a_map_as_a_whole():
    statuses = {"review[1]/draft": "completed", "review[2]/draft": "failed", "send": "running", "send[0]": "completed"}
    shown = texts(to_svg(NESTED, statuses))
    assert shown[shown.index("draft") + 1] == "failed"
    assert shown[shown.index("send") + 1] == "for each of to, running"


def test_names_stay_text_in_the_picture():
    shape = Shape("<w>", "1", (StepShape("<script>&\x1b"),))
    assert texts(to_svg(shape)) == ["<script>&\ufffd"]


def test_long_names_are_told_apart_wherever_they_differ():
    start, end = "reconcile_the_monthly_ledger_for_", "_against_the_statement_of_the_bank"
    names = [f"{start}north", f"{start}south", *(f"{start}{middle}{end}" for middle in ("ab", "ac", "b"))]
    labels = [box.label for box in layout(Shape("long", "1", tuple(map(StepShape, names)))).boxes]
    assert (len(set(labels)), max(map(len, labels)) < 45) == (5, True)


def points_on(curve):
    """Points along SVG path data, closely spaced."""
    x = y = 0
    for command, numbers in re.findall(r"([MVHCq])([-\d ]+)", curve):
        n = [int(each) for each in re.findall(r"-?\d+", numbers)]
        ends = {"M": n, "V": [x, *n], "H": [*n, y], "C": n}.get(command) or [x + n[2], y + n[3]]
        controls = [(x, y), *zip(ends[::2], ends[1::2], strict=True)]
        x, y = controls[-1]
        for step in range(21) if command != "M" else ():
            level = controls
            while len(level) > 1:
                level = [
                    (a + (c - a) * step / 20, b + (d - b) * step / 20) for (a, b), (c, d) in itertools.pairwise(level)
                ]
            yield level[0]


@pytest.mark.parametrize("seed", range(25))
def test_in_a_graph_with_cycles_each_edge_joins_its_own_steps_and_crosses_none(seed):
    rng = random.Random(seed)
    names = [f"s{index}" for index in range(rng.randint(2, 8))]
    steps = [
        StepShape(name, cyclic=True, gate_before=rng.random() < 0.2, gate_after=rng.random() < 0.2) for name in names
    ]
    pairs = {(rng.choice(names[:index]), name) for index, name in enumerate(names) if index}
    pairs |= {(rng.choice(names), rng.choice(names)) for _ in range(4)}
    reaches = {name: {name} for name in names}
    for source, target in sorted(pairs, reverse=True):
        reaches[source] |= reaches[target] if source < target else set()
    edges = [EdgeShape(a, b, closes=a >= b) for a, b in sorted(pairs) if a < b or a in reaches[b]]
    diagram = layout(Shape("cyclic", "1", tuple(steps), tuple(edges)))

    def within(point, margin):
        x, y = point
        boxes = diagram.boxes
        return {b.path for b in boxes if -margin < x - b.x < b.width + margin and -margin < y - b.y < b.height + margin}

    for edge, line in zip(edges, diagram.lines, strict=True):
        points = list(points_on(line.curve))
        assert (within(points[0], 2), within(points[-1], 2)) == ({edge.source}, {edge.target})
        assert not any(within(point, -2) for point in points), edge
        assert all(0 <= x <= diagram.width and 0 <= y <= diagram.height for x, y in points)
