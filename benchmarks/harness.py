"""What a suite is made of: workloads, and the bench on which one contestant runs one of them."""

import cProfile
import gc
import pstats
import reprlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from benchmarks.stores import Store

# A figure is named by its table's heading, and less is always better.
TIME = "Time, ms"
CONTINUE = "Time to continue, ms"
DISK = "On disk, KiB"
MEMORY = "Peak memory, MiB"

# The contestant that shows what a workload costs without any engine.
FLOOR = "floor"

BUDGET_S = 30


@dataclass(frozen=True)
class Workload:
    name: str
    title: str  # formatted with `size`
    sizes: Sequence[int]  # growth is reckoned from the first
    entries: Mapping[str, Callable[["Bench"], Awaitable[None]]]  # by contestant
    expected: Callable[[int], object] = lambda size: size  # the right result
    stores: Sequence[str | None] = ("sqlite", "postgres")  # [None] if it needs none


class Bench:
    """All that an entry needs: its `size` and its empty `store`, and somewhere to put its figures."""

    def __init__(self, workload: Workload, size: int, store: Store | None, repeats: int, profile: bool):
        self.size = size
        self.store = store
        self.repeats = repeats
        self.samples = defaultdict(list)
        self._expected = workload.expected
        self._profiler = cProfile.Profile() if profile else None

    def record(self, figure, value):
        """Add a sample. The report shows each figure's median."""
        self.samples[figure].append(value)

    def check(self, result):
        expected = self._expected(self.size)
        if result != expected:
            raise AssertionError(f"expected {reprlib.repr(expected)}, got {reprlib.repr(result)}")

    async def measure(self, run, resume=None):
        """Time `await run()` and check its result. With `resume`, the result is `await resume(that)`.

        The first run warms up, and shows what a run adds to the disk. Repeats end early after BUDGET_S.
        """
        empty = self.store.size()
        self.check(await resume(await run()) if resume else await run())
        self.record(DISK, (self.store.size() - empty) / 1024)

        deadline = time.monotonic() + BUDGET_S
        for _ in range(self.repeats):
            result = await self._timed(TIME, run)
            self.check(await self._timed(CONTINUE, resume, result) if resume else result)
            del result
            if time.monotonic() > deadline:
                break
        if self._profiler:
            pstats.Stats(self._profiler).strip_dirs().sort_stats("tottime").print_stats(40)

    async def _timed(self, figure, function, *args):
        gc.collect()
        with self._profiler or nullcontext():
            start = time.perf_counter()
            result = await function(*args)
            self.record(figure, (time.perf_counter() - start) * 1000)
        return result
