"""Steps on DBOS: each is a queued workflow, whose id is the step's key.

DBOS leaves a dead worker's workflows pending. So a worker writes a heartbeat into the workflow's
attributes, and the caller queues the workflow again when that stops.
"""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from dbos import (
    DBOS,
    DBOSClient,
    DBOSConfig,
    DBOSPortableJSONSerializer,
    EnqueueOptions,
    WorkflowSerializationFormat,
    WorkflowStatus,
)
from dbos import error as dbos_error
from sqlalchemy.exc import SQLAlchemyError

from waypost.engines.calling import EngineAdapter, Silence, StepLost, Watchdog, polls
from waypost.engines.serving import Responder, cancel_and_wait, logger, with_heartbeat
from waypost.engines.urls import EngineUrl
from waypost.engines.wire import Wire

_WORKFLOW = "waypost_step"
WIRE = Wire("dbos", 32 * 2**20)
_FAULTS = (dbos_error.DBOSException, SQLAlchemyError)
_JSON = WorkflowSerializationFormat.PORTABLE  # The default is pickle.
_QUEUE_POLL_S = 0.02


class DBOSAdapter(EngineAdapter):
    """For `dbos+postgresql://...` or `dbos+sqlite:///PATH`: DBOS's system database."""

    backend = "dbos"
    _wire = WIRE
    _faults = _FAULTS

    def __init__(self, url: str) -> None:
        super().__init__(url)
        with self._url.reporting(*_FAULTS):
            self._client = DBOSClient(
                system_database_url=self._url.target,
                serializer=DBOSPortableJSONSerializer(),
                lazy=True,
                retry_connection_errors=False,
            )
        weakref.finalize(self, self._client.destroy)

    async def _start(self, key: str, request: str) -> None:
        options = EnqueueOptions(
            workflow_name=_WORKFLOW, queue_name=self._queue, workflow_id=key, serialization_type=_JSON
        )
        await self._client.enqueue_async(options, request)

    async def _wait(self, key: str) -> str:
        watchdog = Watchdog(lambda: self._client.resume_workflow_async(key, queue_name=self._queue))
        async for _ in polls(0.01, 0.25):
            found = await self._status(key)
            if found.status == "SUCCESS":
                break
            if found.status not in ("ENQUEUED", "PENDING"):
                raise StepLost(f"its workflow is {found.status}")
            patience_s = self._worker_timeout_s if found.status == "PENDING" else math.inf
            await watchdog.observe((found.status, found.dequeued_at, found.attributes), patience_s)
        return str(found.output)

    async def _stop(self, key: str) -> None:
        await self._client.cancel_workflow_async(key)
        silence = Silence()
        async for _ in polls(0.01, 0.25):
            found = await self._status(key)
            # `recovery_attempts` counts the workers that have taken it since it was last queued.
            if found.status != "CANCELLED" or not found.recovery_attempts or "ended" in (found.attributes or {}):
                return
            if silence.seconds(found.attributes) >= self._worker_timeout_s:
                return

    async def _status(self, key: str) -> WorkflowStatus:
        for found in await self._client.list_workflows_async(workflow_ids=[key], load_input=False):
            return found
        raise StepLost("its workflow was deleted")


def register_steps(workflows: Iterable[Any], *, deps: Any = None) -> None:
    """Add the steps to your own DBOS application, before `DBOS.launch()`."""
    _register(Responder(WIRE, workflows, deps))


def _register(responder: Responder) -> set[asyncio.Task[str]]:
    """Returns the live set of the running steps."""
    running: set[asyncio.Task[str]] = set()

    @DBOS.workflow(name=_WORKFLOW, serialization_type=_JSON)
    async def run_step(request: str) -> str:
        # Outside the workflow's context, where DBOS would record each heartbeat as a step, by pickle.
        work = _hold(str(DBOS.workflow_id), responder, request)
        task = asyncio.create_task(work, context=contextvars.Context())
        running.add(task)
        task.add_done_callback(running.discard)
        return await task

    return running


async def _hold(key: str, responder: Responder, request: str) -> str:
    """Run the step for as long as this delivery of it is the current one."""

    async def delivery() -> tuple[str, int | None]:
        found = await DBOS.list_workflows_async(workflow_ids=[key], load_input=False, load_output=False)
        return (found[0].status, found[0].dequeued_at) if found else ("DELETED", None)

    async def stamp(attribute: str) -> None:
        with contextlib.suppress(dbos_error.DBOSNonExistentWorkflowError):
            await DBOS.update_workflow_attributes_async(key, {attribute: time.time()}, merge=True)

    async def beat() -> bool:
        await stamp("heartbeat")
        return await delivery() == mine

    try:
        if "PENDING" not in (mine := await delivery()):
            raise asyncio.CancelledError
        return await with_heartbeat(responder.reply_to(request), beat)
    finally:
        # DBOS shows a workflow as cancelled at once; this tells the caller that it has really ended.
        if "CANCELLED" in await delivery():
            await stamp("ended")


async def take_steps(where: EngineUrl, responder: Responder) -> None:
    """A process can have only one DBOS. If yours has its own, use `register_steps` instead."""
    queue = where.options.queue
    config = DBOSConfig(
        name=f"waypost-{uuid.uuid5(uuid.NAMESPACE_URL, queue).hex[:12]}",
        system_database_url=where.target,
        serializer=DBOSPortableJSONSerializer(),
        # Workers that share an executor id take over each other's live steps when they start.
        executor_id=uuid.uuid4().hex,
        # A step is tied to the version that first took it, and the default changes with the source.
        application_version=f"waypost-{queue}",
        enable_otlp=False,
        log_level="WARNING",
    )
    running = _register(responder)
    try:
        with where.reporting(*_FAULTS), _quiet_on_failure():
            DBOS(config=config)
            DBOS.listen_queues([queue])
            DBOS.launch()
            await DBOS.register_queue_async(
                queue, worker_concurrency=where.options.concurrency, polling_interval_sec=_QUEUE_POLL_S
            )
        logger.info("Taking steps from %s.", where)
        await asyncio.Future()
    finally:
        await cancel_and_wait(running)
        DBOS.destroy(destroy_registry=True)


@contextlib.contextmanager
def _quiet_on_failure() -> Iterator[None]:
    """Hold DBOS's log back, since it writes out the whole traceback of an error that it then raises."""
    theirs = logging.getLogger("dbos")
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    theirs.addFilter(hold)
    try:
        yield
    finally:
        theirs.removeFilter(hold)
    for record in held:
        theirs.handle(record)
