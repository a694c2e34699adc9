"""Waiting workflow functions, kept in memory so that waking one replays nothing. Any of them may be dropped."""

import asyncio
import collections
from typing import NamedTuple

from waypost.calls.execution import Execution, State
from waypost.history.run import Run
from waypost.history.values import JsonObject, same
from waypost.scheduler.jobs import Execute

_MOST_PARKED = 1000


class _Parked(NamedTuple):
    execution: Execution
    digest: str
    view: JsonObject  # The state that it took its arguments from.


class Parking:
    """A driver has one of its own, and a worker one for all its runs. What is here holds no lease."""

    def __init__(self, size: int = _MOST_PARKED) -> None:
        self._room = size
        self._by_run: collections.OrderedDict[str, dict[str, _Parked]] = collections.OrderedDict()

    def park(self, run: Run, job: Execute, execution: Execution) -> None:
        """Each start of the step has taken its earlier one out."""
        parked = _Parked(execution, run.header.definition_digest, job.state)
        self._by_run.setdefault(run.run_id, {})[job.place.path] = parked
        self._by_run.move_to_end(run.run_id)
        self._room -= 1
        if self._room < 0:
            oldest, steps = next(iter(self._by_run.items()))
            self._remove(oldest, next(iter(steps))).execution.close()

    def _remove(self, run_id: str, path: str) -> _Parked:
        parked = self._by_run[run_id].pop(path)
        if not self._by_run[run_id]:
            del self._by_run[run_id]
        self._room += 1
        return parked

    def take(self, run: Run, job: Execute) -> Execution | None:
        """The parked execution that the job wakes, unless another process has had a turn at the step meanwhile."""
        if job.place.path not in self._by_run.get(run.run_id, ()):
            return None
        parked = self._remove(run.run_id, job.place.path)
        execution = parked.execution
        unchanged = parked.digest == run.header.definition_digest and same(parked.view, job.state)
        if unchanged and execution.state is State.PARKED and execution.journal.turn == job.wakes:
            return execution
        execution.close()
        return None

    async def drop(self, run_id: str | None = None) -> None:
        """Those of one run, or all."""
        run_ids = list(self._by_run) if run_id is None else [run_id] * (run_id in self._by_run)
        dropped = [self._remove(each, path).execution for each in run_ids for path in list(self._by_run[each])]
        for execution in dropped:
            execution.close()
        if unwinding := [task for execution in dropped for task in execution.tasks]:
            await asyncio.wait(unwinding)
