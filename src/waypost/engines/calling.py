"""The calling side that all engines share: start a step once for each key, then wait for it."""

import abc
import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import ClassVar

from waypost.adapters import WorkflowAdapterCapabilities, WorkflowStepOutcome, WorkflowStepRequest
from waypost.adapters.envelopes import WITH_FILES
from waypost.engines.urls import EngineUrl
from waypost.engines.wire import Wire
from waypost.errors import WorkflowEngineError
from waypost.history.values import fingerprint
from waypost.runtime.jobs import losses

# A step that kills every worker that takes it must not go round the cluster for ever.
MAX_DELIVERIES = 10


class StepLost(Exception):
    """The engine ended the step without an outcome."""

    def __init__(self, how: str, *, retryable: bool = True) -> None:
        super().__init__(how)
        self.retryable = retryable

    @classmethod
    def with_every_worker(cls) -> "StepLost":
        return cls(f"{MAX_DELIVERIES} workers in a row stopped while running it", retryable=False)


class EngineAdapter(abc.ABC):
    """An engine adds three calls by key: `_start`, `_wait` and `_stop`."""

    takes_every_step = True
    capabilities = WorkflowAdapterCapabilities(durable_steps=True, cancellation=True)
    backend: ClassVar[str]
    _wire: ClassVar[Wire]
    _faults: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, url: str) -> None:
        self._url = EngineUrl.parse(url, self.backend)
        self._queue = self._url.options.queue
        self._worker_timeout_s = self._url.options.worker_timeout_ms / 1000

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self._url}, queue {self._queue!r}>"

    @property
    def max_request_bytes(self) -> int:
        return self._wire.max_bytes

    async def dispatch(self, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        """Cancelling this call leaves the step running, and the same request attaches to it again."""
        key, text = _key_of(request), self._wire.write_request(request)
        with self._url.reporting(*self._faults):
            await _to_the_end(self._start(key, text))
            try:
                reply = await self._wait(key)
            except StepLost as lost:
                message = f"Step {request.node_id!r} ended on {self._url} without a result: {lost}."
                return losses.lost(request, WorkflowEngineError(message), retryable=lost.retryable)
        return self._wire.read_reply(reply, request)

    async def cancel(self, request: WorkflowStepRequest) -> None:
        """Stop the step, and wait until it has ended or its worker is gone, so that no retry runs beside it."""
        with self._url.reporting(*self._faults), contextlib.suppress(StepLost):
            await self._stop(_key_of(request))

    @abc.abstractmethod
    async def _start(self, key: str, request: str) -> None:
        """Queue the request, unless the engine has that key already."""

    @abc.abstractmethod
    async def _wait(self, key: str) -> str:
        """The worker's reply, or `StepLost`."""

    @abc.abstractmethod
    async def _stop(self, key: str) -> None:
        """Cancel the step if there is one, and return when it has ended or its worker is gone."""


def _key_of(request: WorkflowStepRequest) -> str:
    """An engine remembers a key's first outcome, so each attempt and resumption needs a key of its own.

    The turn tells those apart within a run. A retried run counts its turns from the start again, so it adds its id.
    """
    key = f"{request.step_idempotency_key}-{request.metadata.get('workflow_turn', request.attempt)}"
    if request.metadata.get(WITH_FILES):
        key += "-files"
    run_id = request.current.workflow_run_id
    return key if run_id == request.workflow_run_id else f"{key}-{fingerprint(run_id)[:16]}"


async def _to_the_end(call: Awaitable[None]) -> None:
    """Finish the call even if cancelled. An abandoned start could reach the engine after the step's cancellation."""
    task = asyncio.ensure_future(call)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


async def polls(first_s: float, longest_s: float) -> AsyncIterator[None]:
    """Yield for ever: soon at first, for short steps, and then less often."""
    pause_s = first_s
    while True:
        await asyncio.sleep(pause_s)
        yield
        pause_s = min(pause_s * 1.3, longest_s)


class Silence:
    """Times a worker's silence on the caller's own clock, so that the machines' clocks need not agree."""

    def __init__(self) -> None:
        self._sign: object = None
        self._since = time.monotonic()

    def seconds(self, sign_of_life: object) -> float:
        if sign_of_life != self._sign:
            self._sign, self._since = sign_of_life, time.monotonic()
        return time.monotonic() - self._since


class Watchdog:
    """Hands a silent worker's step to another, on an engine that does not do so itself."""

    def __init__(self, requeue: Callable[[], Awaitable[object]]) -> None:
        self._requeue = requeue
        self._deliveries = 1
        self._silence = Silence()

    async def observe(self, sign_of_life: object, patience_s: float) -> None:
        if self._silence.seconds(sign_of_life) < patience_s:
            return
        if self._deliveries == MAX_DELIVERIES:
            raise StepLost.with_every_worker()
        self._deliveries += 1
        await self._requeue()
        self._silence = Silence()
