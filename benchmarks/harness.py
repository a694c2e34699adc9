"""What a suite is made of: workloads, and the bench on which one contestant runs one of them."""

import cProfile
import gc
import pstats
import reprlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from benchmarks.stores import Store

# A figure is named by its table's heading, and less is always better.
TIME = "Time, ms"
CONTINUE = "Time to continue, ms"
DISK = "On disk, KiB"
MEMORY = "Peak memory, MiB"

# The contestant that shows what a workload costs without any engine.
FLOOR = "floor"

Entry = Callable[["Bench"], Awaitable[None]]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str  # formatted with `size`
    sizes: Sequence[int]  # growth is reckoned from the first
    entries: Mapping[str, Entry]  # by contestant
    expected: Callable[[int], object] = lambda size: size  # the right result
    stores: Sequence[str | None] = ("sqlite", "postgres")  # [None] if it needs none
    # Peers with storage of their own. They are slow, so they enter only at the first size, beside the first store.
    servers: Mapping[str, Entry] = field(default_factory=dict)

    def entrants(self, size, store):
        return {**self.entries, **(self.servers if (size, store) == (self.sizes[0], self.stores[0]) else {})}


class Bench:
    """All that an entry needs: its `size` and its empty `store`, and somewhere to put its figures."""

    def __init__(self, workload: Workload, size: int, store: Store | None, repeats: int, seconds: float, profile=False):
        self.size = size
        self.store = store
        self.repeats = repeats
        self.seconds = seconds
        self.samples = defaultdict(list)
        self._expected = workload.expected
        self._profiler = cProfile.Profile() if profile else None

    def record(self, figure, value):
        """Add a sample. The report shows each figure's median."""
        self.samples[figure].append(round(value, 3))

    def check(self, result):
        expected = self._expected(self.size)
        if result != expected:
            raise AssertionError(f"expected {reprlib.repr(expected)}, got {reprlib.repr(result)}")

    def rounds(self):
        """Go round `repeats` times, or until `seconds` have passed."""
        deadline = time.monotonic() + self.seconds
        for number in range(self.repeats):
            yield number
            if time.monotonic() > deadline:
                return

    async def measure(self, run, resume=None):
        """Time `await run()` and check its result. With `resume`, the result is `await resume(that)`.

        The first run shows what a run adds to the disk. It is a warm-up, unless it takes all of `seconds` by itself.
        """
        empty = self.store.size()
        first = await self._sample(run, resume)
        self.record(DISK, (self.store.size() - empty) / 1024)

        if sum(first.values()) > self.seconds * 1000:
            samples = [first]
        else:
            if self._profiler:
                self._profiler.clear()
            samples = [await self._sample(run, resume) for _ in self.rounds()]
        for sample in samples:
            for figure, value in sample.items():
                self.record(figure, value)
        if self._profiler:
            pstats.Stats(self._profiler).strip_dirs().sort_stats("tottime").print_stats(40)

    async def _sample(self, run, resume):
        times = {}
        times[TIME], result = await self._timed(run)
        if resume:
            times[CONTINUE], result = await self._timed(resume, result)
        self.check(result)
        return times

    async def _timed(self, function, *args):
        gc.collect()
        with self._profiler or nullcontext():
            return await timed(function, *args)


async def timed(function, *args):
    """How many milliseconds `await function(*args)` took, and its result."""
    start = time.perf_counter()
    result = await function(*args)
    return (time.perf_counter() - start) * 1000, result
