"""What happens in a run, as it happens."""

import asyncio
import collections
import contextvars
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal, Self

from waypost.blocking import keep_running, running_loop
from waypost.definition.results import WorkflowRunResult
from waypost.errors import ValidationError
from waypost.history.format import Change
from waypost.history.run import Run
from waypost.history.values import JsonValue, copy

_MAX_WAITING_EVENTS = 100_000


@dataclass(frozen=True, slots=True)
class WorkflowEvent:
    kind: Literal["transition", "token", "data"]
    run_id: str
    position: int  # A transition's sequence; for other kinds, that of the transition before.
    path: str | None = None
    attempt: int | None = None
    data: JsonValue = None  # What was emitted, or a transition's detail.
    type: str | None = None  # A transition's, such as "workflow-step-finish".
    status: str | None = None  # What a transition moved the step to, or without a path, the run.
    at_ms: int | None = None

    @classmethod
    def of(cls, run_id: str, change: Change) -> "WorkflowEvent":
        node = change.node
        data = copy(change.detail or {})
        record = change.effect and change.effect.record
        if record and record.start and record.start.preview:
            data["arguments"] = record.start.preview
        if change.effect and change.effect.tries_again:
            data["tries_again"] = True
        if failure := (node or record or change).failure:
            data["error"] = failure.message
        attempt = node.attempt if node else None
        return cls(
            "transition",
            run_id,
            change.sequence,
            change.path,
            attempt,
            data,
            change.type,
            node.status if node else change.status,
            change.at_ms,
        )


Listener = Callable[[WorkflowEvent], None]

# Set by `stream_events` for the call that it wraps, and taken by that call's driver.
listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("waypost_listener", default=None)

_running: set["asyncio.Task[WorkflowRunResult]"] = set()  # The loop alone would let a departed reader's run vanish.


def tell_latest(run: Run) -> None:
    """Stream a change that the call made before it had a driver."""
    if (tell := listener.get()) and run.last:
        tell(WorkflowEvent.of(run.run_id, run.last))


class WorkflowStream:
    """Iterate it for events, then `await stream.result()`. The run goes on whether or not anyone reads."""

    def __init__(self, call: Coroutine[Any, Any, WorkflowRunResult]) -> None:
        if not asyncio.iscoroutine(call):
            raise ValidationError("stream_events takes a call without await: stream_events(resume_workflow(...)).")
        self._events: collections.deque[WorkflowEvent] = collections.deque()
        self._arrived = asyncio.Event()
        self._call = call
        self._context = contextvars.copy_context()
        self._context.run(listener.set, self._add)
        self._task: asyncio.Task[WorkflowRunResult] | None = None
        if running_loop():  # In synchronous code, the run starts when the stream is first read.
            self._started()

    def _started(self) -> "asyncio.Task[WorkflowRunResult]":
        loop = asyncio.get_running_loop()
        if self._task is None:
            self._task = loop.create_task(self._call, context=self._context)
            _running.add(self._task)
            self._task.add_done_callback(self._ended)
            keep_running(self._task)
        elif self._task.get_loop() is not loop and not self._task.done():
            raise ValidationError("This stream runs on another event loop. In async code or a notebook, use async for.")
        return self._task

    def _add(self, event: WorkflowEvent) -> None:
        # Transitions are bounded by the run's own size. Tokens that nobody reads are not, so they give way.
        if event.kind == "transition" or len(self._events) < _MAX_WAITING_EVENTS:
            self._events.append(event)
            self._arrived.set()

    def _ended(self, task: "asyncio.Task[WorkflowRunResult]") -> None:
        _running.discard(task)
        self._arrived.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> WorkflowEvent:
        task = self._started()
        while not self._events:
            if task.done():
                task.result()
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        return self._events.popleft()

    async def result(self) -> WorkflowRunResult:
        return await asyncio.shield(self._started())


def stream_events(call: Coroutine[Any, Any, WorkflowRunResult]) -> WorkflowStream:
    """Stream any call that drives a run: `stream_events(resume_workflow(workflow, run_id, ...))`."""
    return WorkflowStream(call)
