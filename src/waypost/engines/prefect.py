"""Steps on Prefect: each is a run of one deployment, with the step's key as its idempotency key.

Prefect keeps results in files on the worker, so the reply is stored as an input of the flow run. And it
leaves a dead worker's runs running, so a worker writes a heartbeat into the run's labels, and the
caller schedules the run again when that stops.
"""

import asyncio
import collections
import contextlib
import functools
import json
import math
import ssl
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any
from urllib.parse import unquote
from uuid import UUID

import httpx
from prefect import states
from prefect.client.orchestration import PrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterIdempotencyKey
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.responses import SetStateStatus
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound, PrefectException, PrefectHTTPStatusError
from prefect.settings import get_current_settings

from waypost.engines.calling import EngineAdapter, Silence, StepLost, Watchdog, polls
from waypost.engines.serving import Responder, cancel_and_wait, logger, with_heartbeat
from waypost.engines.urls import EngineUrl
from waypost.engines.wire import Wire
from waypost.errors import ValidationError

FLOW_NAME = "waypost-step"

_REPLY = "waypost-reply"
_HEARTBEAT = "waypost.heartbeat"
# The server takes 512 KiB of parameters, counted as ASCII JSON. A request goes as one string, since
# Prefect would expand the templates and block references that it found in an object.
WIRE = Wire("prefect", 520_000, measure=lambda text: len(json.dumps(text)))
_FAULTS = (httpx.HTTPError, httpx.InvalidURL, PrefectException)
_QUEUE_POLL_S = 0.25


class PrefectAdapter(EngineAdapter):
    """For `prefect://HOST:4200/api`."""

    backend = "prefect"
    _wire = WIRE
    _faults = _FAULTS

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._clients: dict[asyncio.AbstractEventLoop, PrefectClient] = {}
        self._users: collections.Counter[asyncio.AbstractEventLoop] = collections.Counter()

    @contextlib.asynccontextmanager
    async def _shared_client(self) -> AsyncIterator[PrefectClient]:
        """A loop's calls share one client, whose limit on connections keeps them from swamping the server."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients[loop] = _client(self._url)
        async with self._clients[loop] as client:  # The last to leave closes it.
            self._users[loop] += 1
            try:
                yield client
            finally:
                self._users[loop] -= 1
                if not self._users[loop]:
                    del self._clients[loop], self._users[loop]

    async def _start(self, key: str, request: str) -> None:
        async with self._shared_client() as client:
            if (deployment := await _find_deployment(client, self._queue)) is None:
                raise self._url.failure(f"it has no deployment {FLOW_NAME}/{self._queue}")
            await client.create_flow_run_from_deployment(
                deployment, parameters={"request": request}, idempotency_key=key, name=key
            )

    async def _wait(self, key: str) -> str:
        patience_s = {
            StateType.SCHEDULED: math.inf,
            StateType.PAUSED: math.inf,
            StateType.PENDING: 10 * self._worker_timeout_s,  # A work pool may be starting a machine.
            StateType.RUNNING: self._worker_timeout_s,
            StateType.CRASHED: 0,
        }
        async with self._shared_client() as client:
            watchdog = Watchdog(lambda: client.set_flow_run_state(run.id, states.Scheduled(), force=True))
            async for _ in polls(0.1, 1):
                run = await _find_run(client, key)
                if run.state_type not in patience_s:
                    break
                await watchdog.observe((run.state_id, run.labels.get(_HEARTBEAT)), patience_s[run.state_type])
            for reply in await client.filter_flow_run_input(run.id, _REPLY, limit=1, exclude_keys=set()):
                return reply.value
        raise StepLost(f"its flow run is {run.state_name}")

    async def _stop(self, key: str) -> None:
        async with self._shared_client() as client:
            await client.set_flow_run_state((await _find_run(client, key)).id, states.Cancelling())
            silence = Silence()
            async for _ in polls(0.1, 1):
                if (run := await _find_run(client, key)).state_type != StateType.CANCELLING:
                    return
                if silence.seconds(run.labels.get(_HEARTBEAT)) >= self._worker_timeout_s:
                    await client.set_flow_run_state(run.id, states.Cancelled())


async def run_step(request: str, workflows: Iterable[Any], *, deps: Any = None) -> None:
    """The body of your own flow, to run steps in a work pool or beside the other flows that you serve."""
    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        raise ValidationError(f"Call run_step inside a @flow named {FLOW_NAME!r} that takes `request: str`.")
    async with get_client() as client:
        await _hold(client, context.flow_run.id, Responder(WIRE, workflows, deps), request)


async def _hold(client: PrefectClient, run_id: UUID, responder: Responder, request: str) -> None:
    """Run the step for as long as this delivery of it is the current one, and store the reply."""

    async def delivery() -> UUID | None:
        run = await client.read_flow_run(run_id)
        return run.state_id if run.state_type == StateType.RUNNING else None

    async def beat() -> bool:
        await client.update_flow_run_labels(run_id, {_HEARTBEAT: time.time()})
        return await delivery() == mine

    if (mine := await delivery()) is None:
        raise asyncio.CancelledError
    reply = await with_heartbeat(responder.reply_to(request), beat)
    try:
        await client.create_flow_run_input(run_id, _REPLY, reply)
    except PrefectHTTPStatusError as error:
        if error.response.status_code != httpx.codes.CONFLICT:  # An earlier delivery's reply stands.
            raise


async def take_steps(where: EngineUrl, responder: Responder) -> None:
    """Take the deployment's runs as Prefect's own runner does, but without a new process for each."""
    queue = where.options.queue
    running: dict[UUID, asyncio.Task[None]] = {}
    async with _client(where) as client:
        with where.reporting(*_FAULTS):
            deployment = await _find_deployment(client, queue) or await client.create_deployment(
                await client.create_flow_from_name(FLOW_NAME), queue, enforce_parameter_schema=False
            )
        logger.info("Taking steps from %s.", where)
        try:
            async for _ in polls(_QUEUE_POLL_S, _QUEUE_POLL_S):
                running = {run_id: task for run_id, task in running.items() if not task.done()}
                if room := where.options.concurrency - len(running):
                    for run in await _scheduled(where, client, deployment, room):
                        if run.id not in running:
                            running[run.id] = asyncio.create_task(_take(where, client, run, responder))
        finally:
            await cancel_and_wait(running.values())


async def _scheduled(url: EngineUrl, client: PrefectClient, deployment: UUID, limit: int) -> list[FlowRun]:
    try:
        return await client.get_scheduled_flow_runs_for_deployments([deployment], limit=min(limit, 100))
    except _FAULTS as fault:
        logger.warning("%s", url.failure(fault))
        await asyncio.sleep(5)
        return []


async def _take(url: EngineUrl, client: PrefectClient, run: FlowRun, responder: Responder) -> None:
    async def move(state: State[Any]) -> bool:
        return (await client.set_flow_run_state(run.id, state)).status == SetStateStatus.ACCEPT

    try:
        if not await move(states.Pending()):  # The server lets one worker alone make this move.
            return
        try:
            await move(states.Running())
            await _hold(client, run.id, responder, run.parameters.get("request", ""))
            await move(states.Completed())
        finally:
            if (await client.read_flow_run(run.id)).state_type == StateType.CANCELLING:
                await move(states.Cancelled())
    except _FAULTS as fault:
        logger.warning("%s", url.failure(fault))  # Its heartbeat has stopped, so its caller sends it again.


def _client(url: EngineUrl) -> PrefectClient:
    settings, parts = get_current_settings().api, url.parts
    login = settings.auth_string.get_secret_value() if settings.auth_string else None
    return PrefectClient(
        f"{parts.scheme}://{url.host}{parts.path.rstrip('/') or '/api'}",
        auth_string=unquote(f"{parts.username}:{parts.password}") if parts.password else login,
        api_key=settings.key.get_secret_value() if settings.key else None,
        httpx_settings={"verify": _tls(settings.ssl_cert_file, verify=not settings.tls_insecure_skip_verify)},
    )


@functools.cache
def _tls(cert_file: str | None, *, verify: bool) -> ssl.SSLContext:
    """Made once, since each new client would otherwise block the event loop to read the certificates."""
    return ssl.create_default_context(cafile=cert_file) if cert_file and verify else httpx.create_ssl_context(verify)


async def _find_deployment(client: PrefectClient, queue: str) -> UUID | None:
    with contextlib.suppress(ObjectNotFound):
        return (await client.read_deployment_by_name(f"{FLOW_NAME}/{queue}")).id
    return None


async def _find_run(client: PrefectClient, key: str) -> FlowRun:
    by_key = FlowRunFilter(idempotency_key=FlowRunFilterIdempotencyKey(any_=[key]))
    for run in await client.read_flow_runs(flow_run_filter=by_key, limit=1):
        return run
    raise StepLost("its flow run was deleted")
