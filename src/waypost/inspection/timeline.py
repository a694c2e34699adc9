"""A run's spans in rows, each step followed by the steps and calls inside it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from waypost import clock
from waypost.history.paths import around, inside, is_undo
from waypost.history.records import PENDING
from waypost.inspection.call_tree import heading_of, status_of
from waypost.inspection.calls import Call
from waypost.inspection.spans import Span, with_outage
from waypost.inspection.story import Story
from waypost.inspection.undos import undo_rows


class Lane(Struct, omit_defaults=True, gc=False):
    """`worked_ms` is the time in which it, or anything inside it, was at work. While it is `working`, that grows."""

    path: str
    name: str
    depth: int
    status: str
    spans: list[Span]
    worked_ms: int | None = None
    working: bool = False
    call: int | None = None  # If it is a call in the step at `path`.


class Timeline(Struct):
    now_ms: int
    lanes: list[Lane]


def timeline_of(story: Story, *, stranded: bool = False, within: str = "") -> Timeline:
    """In a run that is `stranded`, nothing is at work, whatever its log says."""
    rows = _Rows(story, stranded, within)
    for path in rows.inner[""]:
        rows.add_step(path, "", 0)
    return Timeline(rows.now_ms, rows.lanes)


class _Rows:
    """Each `add` returns the work in and inside what it has added."""

    def __init__(self, story: Story, stranded: bool, within: str) -> None:
        self.story, self.stranded = story, stranded
        self.now_ms = clock.now_ms() if story.is_latest else story.moments[-1].at_ms
        self.lanes: list[Lane] = []
        self.undos = {row.undo_path: f"undo {row.what}" for row in undo_rows(story)}
        self.spans: dict[str, list[Span]] = defaultdict(list)
        for span in story.spans.all:
            if span.path == within or inside(span.path, within):
                self.spans[span.path].append(span)
        self.inner: dict[str, list[str]] = defaultdict(list)  # By the nearest step around them that has a row.
        for path in self.spans:
            holders = [each for each in around(path) if each in self.spans] if _may_be_held(path) else ()
            self.inner[holders[-1] if holders else ""].append(path)

    def add_step(self, path: str, holder: str, depth: int) -> list[Span]:
        rest = path[len(holder) :]
        is_item = rest.startswith("[") and rest.endswith("]")
        name = self.undos.get(path) or (path if is_item else rest.lstrip("/"))
        own = list(_as_holder(self.spans[path])) if path in self.inner else self.spans[path]
        lane = self._add(Lane(path, name, depth, self.story.run.nodes.get(path, PENDING).status, own))
        work = [span for each in self.inner.get(path, ()) for span in self.add_step(each, path, depth + 1)]
        if calls := self.story.calls.by_step.get(path):
            made: dict[int | None, list[Call]] = defaultdict(list)
            for call in calls:
                made[call.within].append(call)
            work += self._add_calls(made, None, depth + 1)
        return self._total(lane, work)

    def _add_calls(self, made: dict[int | None, list[Call]], outer: int | None, depth: int) -> list[Span]:
        work: list[Span] = []
        for call in made.get(outer, ()):
            if call.spans:
                own = list(_as_holder(call.spans)) if call.kind == "workflow" else call.spans
                lane = self._add(Lane(call.path, heading_of(call), depth, status_of(call), own, call=call.index))
                work += self._total(lane, self._add_calls(made, call.index, depth + 1))
        return work

    def _add(self, lane: Lane) -> Lane:
        if self.stranded:
            lane.spans = with_outage(lane.spans, self.story.spans.alive_ms)
            lane.status = "interrupted" if lane.status == "running" else lane.status
        self.lanes.append(lane)
        return lane

    def _total(self, lane: Lane, inner_work: list[Span]) -> list[Span]:
        if work := [span for span in lane.spans if span.kind == "work"] + inner_work:
            lane.worked_ms, lane.working = _covered_ms(work, self.now_ms), any(span.end_ms is None for span in work)
        return work


def _may_be_held(path: str) -> bool:
    """An undo has its row where it happened, after all the work."""
    return ("/" in path or "[" in path) and not is_undo(path)


def _as_holder(spans: Iterable[Span]) -> Iterator[Span]:
    """A nested workflow or a map does no work of its own. Its gates and its backoffs are its own, though."""
    for span in spans:
        is_own = span.kind == "backoff" or not span.attempt
        yield span if is_own else replace(span, kind="holds")


def _covered_ms(spans: list[Span], now_ms: int) -> int:
    """Time in which several were at work counts once."""
    total = reached = 0
    for span in sorted(spans, key=lambda span: span.start_ms) if len(spans) > 1 else spans:
        end = now_ms if span.end_ms is None else span.end_ms
        total += max(0, end - max(span.start_ms, reached))
        reached = max(reached, end)
    return total
