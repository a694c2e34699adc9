"""Calling a worker's `on_question` and `on_finish`, at least once for each notice in its store."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from waypost import clock
from waypost.calls.user_code import call
from waypost.definition.results import WorkflowRunResult
from waypost.errors import ValidationError, WorkflowRunNotFoundError, WorkflowStoreError
from waypost.history.checkpoint import WorkflowInterrupt, WorkflowRunStatus
from waypost.runtime.client import WorkflowClient
from waypost.runtime.driving.setup import Setup
from waypost.runtime.links import find_question
from waypost.stores import notices
from waypost.stores.notices import Kind, Untold
from waypost.stores.store import Store

logger = logging.getLogger("waypost.worker")

_AT_ONCE = 10
_LOOK_SECONDS = 0.5
_CONTENDED_SECONDS = 0.02
_TIMEOUT_SECONDS = 60
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 500, 600_000
_DRAIN_SECONDS, _FAREWELL_SECONDS = 5, 2
# The first renewal comes soon: it finds any question whose commit overlapped with the very first subscribing.
_FIRST_RENEWAL_SECONDS, _RENEWAL_SECONDS = 10, 3600


@dataclass(frozen=True, slots=True)
class _Notice:
    key: str  # The same for every attempt, on every worker.
    run_id: str
    workflow_name: str
    attempt: int
    client: WorkflowClient = field(repr=False)
    deps: Any = field(repr=False)


@dataclass(frozen=True, slots=True)
class QuestionNotice(_Notice):
    """What `on_question` is given."""

    interrupt: WorkflowInterrupt
    is_open: bool  # False if it was closed before the hook could be told.

    @property
    def interrupt_id(self) -> str:
        return self.interrupt.interrupt_id


@dataclass(frozen=True, slots=True)
class FinishNotice(_Notice):
    """What `on_finish` is given."""

    result: WorkflowRunResult

    @property
    def status(self) -> WorkflowRunStatus:
        return self.result.status


OnQuestion = Callable[[QuestionNotice], object]
OnFinish = Callable[[FinishNotice], object]


def checked_hooks(on_question: OnQuestion | None, on_finish: OnFinish | None) -> dict[Kind, Callable[[Any], object]]:
    given: dict[Kind, Any] = {"question": on_question, "finish": on_finish}
    for kind, hook in given.items():
        if hook is not None and not callable(hook):
            raise ValidationError(f"on_{kind} must be a function that takes a notice; got {type(hook).__name__}.")
    return {kind: hook for kind, hook in given.items() if hook is not None}


class Hooks:
    """For one worker, while it serves. Without any hook, it never touches the store."""

    def __init__(
        self, hooks: Mapping[Kind, Callable[[Any], object]], store: Store, setups: Collection[Setup], deps: Any
    ) -> None:
        self._hooks = hooks
        self._client, self._database, self._namespace = WorkflowClient(store), store.database, store.namespace
        self._workflows = {setup.plan.name for setup in setups}
        self._deps = deps
        self._hold_ms = min(setup.lease_ttl_ms for setup in setups)
        self._telling: dict[asyncio.Task[None], Untold] = {}
        self._claiming: asyncio.Task[float] | None = None
        self._wanted = asyncio.Event()
        self._idle = asyncio.Event()
        self._leave_by = math.inf

    async def subscribe(self) -> None:
        if self._hooks:
            await self._database.write(lambda tx: notices.subscribe(tx, self._namespace, self._workflows, self._hooks))

    def wake(self) -> None:
        self._wanted.set()

    async def keep_telling(self) -> None:
        if not self._hooks:
            return
        renewing = asyncio.create_task(self._keep_subscribing())
        try:
            while True:
                self._wanted.clear()
                rest_seconds = _LOOK_SECONDS
                with contextlib.suppress(WorkflowStoreError):  # Claiming runs reports the outage.
                    self._claiming = asyncio.create_task(self._claim())
                    rest_seconds = await asyncio.shield(self._claiming)  # The store would grant it even so.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(rest_seconds):
                        await self._wanted.wait()
        finally:
            renewing.cancel()
            await self._hand_back()

    def leave(self, grace_seconds: float) -> None:
        self._leave_by = time.monotonic() + grace_seconds
        self._idle.set()  # A second, shorter grace ends a `drain`.

    async def drain(self) -> None:
        """For a worker that stops: first tell what is due, such as the end of its last run."""
        if self._hooks:
            self._idle.clear()
            self.wake()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._leave_by - time.monotonic(), _DRAIN_SECONDS)):
                    await self._idle.wait()

    async def _keep_subscribing(self) -> None:
        for seconds in itertools.chain([_FIRST_RENEWAL_SECONDS], itertools.repeat(_RENEWAL_SECONDS)):
            await asyncio.sleep(seconds)
            with contextlib.suppress(WorkflowStoreError):
                await self.subscribe()

    async def _claim(self) -> float:
        """Return how long there will be nothing more to claim, unless word comes."""
        room, owner_id = _AT_ONCE - len(self._telling), self._database.owner_id
        wanted = self._namespace, self._workflows, self._hooks, clock.now_ms()
        if not room or not await self._database.read(lambda tx: notices.any_due(tx, *wanted)):
            if not self._telling and not self._wanted.is_set():
                self._idle.set()
            return _LOOK_SECONDS
        claimed = await self._database.write(
            lambda tx: notices.claim(tx, *wanted, owner_id=owner_id, hold_ms=self._hold_ms, limit=room)
        )
        for untold in claimed:
            task = asyncio.create_task(self._tell(untold))
            self._telling[task] = untold
            task.add_done_callback(self._finished)
        return 0 if claimed else _CONTENDED_SECONDS

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._telling.pop(task, None)
        self.wake()

    async def _hand_back(self) -> None:
        """So that another worker need not wait for the holds to lapse."""
        with contextlib.suppress(WorkflowStoreError, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                try:
                    if self._claiming:
                        await self._claiming
                finally:
                    unfinished = self._telling.copy()
                    for task in unfinished:
                        task.cancel()
                await asyncio.gather(*unfinished, return_exceptions=True)
                for untold in unfinished.values():
                    await self._put_off(untold, 0)

    async def _tell(self, untold: Untold) -> None:
        holding = asyncio.create_task(self._keep_holding(untold))
        try:
            with contextlib.suppress(WorkflowStoreError):  # Then its hold lapses, and it is told again.
                if await self._call(untold):
                    await self._database.write(lambda tx: notices.mark_told(tx, self._namespace, untold))
                else:
                    await self._put_off(untold, _pause_ms(untold))
        finally:
            holding.cancel()

    async def _call(self, untold: Untold) -> bool:
        """Return whether the notice is dealt with."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                if notice := await self._notice(untold):
                    await call(self._hooks[untold.kind], notice)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            message = "on_%s failed for run %s on attempt %d, and is tried again in %g s."
            logger.error(message, untold.kind, untold.run_id, untold.attempt, _pause_ms(untold) / 1000, exc_info=error)
            return False
        return True

    async def _notice(self, untold: Untold) -> QuestionNotice | FinishNotice | None:
        """None if what it is about has been deleted."""
        client, run_id = self._client, untold.run_id
        key = ":".join(filter(None, [untold.kind, run_id, untold.interrupt_id]))
        shared = key, run_id, untold.workflow_name, untold.attempt, client, self._deps
        with contextlib.suppress(WorkflowRunNotFoundError):
            if untold.kind == "finish":
                return FinishNotice(*shared, await client.get(run_id))
            if found := await find_question(client.store, run_id, untold.interrupt_id):
                return QuestionNotice(*shared, *found)
        return None

    async def _keep_holding(self, untold: Untold) -> None:
        while True:
            await asyncio.sleep(self._hold_ms / 3000)
            with contextlib.suppress(WorkflowStoreError):
                await self._database.write(lambda tx: notices.keep_holding(tx, self._namespace, untold, self._hold_ms))

    async def _put_off(self, untold: Untold, pause_ms: int) -> None:
        due_at_ms = clock.now_ms() + pause_ms
        await self._database.write(lambda tx: notices.put_off(tx, self._namespace, untold, due_at_ms))


def _pause_ms(untold: Untold) -> int:
    return min(_FIRST_PAUSE_MS << min(untold.attempt - 1, 20), _LONGEST_PAUSE_MS)
