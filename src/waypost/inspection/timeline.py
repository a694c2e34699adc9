"""A run's spans in rows, each step followed by what is inside it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from waypost import clock
from waypost.history.paths import around, inside
from waypost.history.records import PENDING
from waypost.inspection.spans import DIED, Span, outage_after
from waypost.inspection.story import Story


class Lane(Struct, omit_defaults=True, gc=False):
    """`worked_ms` is the time in which it, or anything inside it, was at work. While it is `working`, that grows."""

    path: str
    name: str
    depth: int
    status: str
    spans: list[Span]
    worked_ms: int | None = None
    working: bool = False


class Timeline(Struct):
    now_ms: int
    lanes: list[Lane]


def timeline_of(story: Story, *, stranded: bool = False, within: str = "") -> Timeline:
    """In a run that is `stranded`, nothing is at work, whatever its log says."""
    now_ms = clock.now_ms() if story.is_latest else story.moments[-1].at_ms
    spans: dict[str, list[Span]] = defaultdict(list)
    for span in story.spans.all:
        if span.path == within or inside(span.path, within):
            if stranded and span.kind == "work" and span.end_ms is None:
                cut = replace(span)
                spans[span.path] += [cut, outage_after(cut, story.spans.alive_ms, None, DIED)]
            else:
                spans[span.path].append(span)
    inner: dict[str, list[str]] = defaultdict(list)
    for path in spans:
        holders = [each for each in around(path) if each in spans] if "/" in path or "[" in path else ()
        inner[holders[-1] if holders else ""].append(path)
    lanes: list[Lane] = []

    def add(path: str, holder: str, depth: int) -> list[Span]:
        """Return the work in and inside it."""
        own = list(_as_holder(spans[path])) if path in inner else spans[path]
        status = story.run.nodes.get(path, PENDING).status
        name = path if depth == 0 or (path[len(holder)] == "[" and path[-1] == "]") else path[len(holder) :].lstrip("/")
        lanes.append(
            lane := Lane(path, name, depth, "interrupted" if stranded and status == "running" else status, own)
        )
        work = [span for span in own if span.kind == "work"]
        for each in inner.get(path, ()):
            work += add(each, path, depth + 1)
        if work:
            lane.worked_ms, lane.working = _covered_ms(work, now_ms), any(span.end_ms is None for span in work)
        return work

    for path in inner[""]:
        add(path, "", 0)
    return Timeline(now_ms, lanes)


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
