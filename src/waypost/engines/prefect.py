"""Steps on Prefect: each is a run of one deployment, with the step's key as its idempotency key.

Prefect keeps results in files on the worker, so the reply is stored as an input of the flow run. And it
leaves a dead worker's runs running, so a worker writes a heartbeat into the run's labels, and the
caller schedules the run again when that stops.

Prefect's cloud counts requests. So a process reads all of its flow runs with one, less often the longer nothing
happens, and a heartbeat comes only as often as the caller's timeout needs it.
"""

import asyncio
import collections
import contextlib
import functools
import json
import math
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Any
from urllib.parse import unquote
from uuid import UUID

import httpx
from prefect import states
from prefect.client.orchestration import PrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, FlowRunFilterIdempotencyKey
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.responses import SetStateStatus
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound, PrefectException, PrefectHTTPStatusError
from prefect.settings import get_current_settings

from waypost.engines.calling import EngineAdapter, Silence, StepLost, Watchdog, polls
from waypost.engines.readings import Readings
from waypost.engines.serving import Responder, cancel_and_wait, logger, with_heartbeat
from waypost.engines.urls import EngineUrl
from waypost.engines.wire import Wire
from waypost.errors import ValidationError

FLOW_NAME = "waypost-step"

_REPLY = "waypost-reply"
_HEARTBEAT = "waypost.heartbeat"
_TIMEOUT = "waypost.worker-timeout-s"
# The server takes 512 KiB of parameters, counted as ASCII JSON. A request goes as one string, since
# Prefect would expand the templates and block references that it found in an object.
WIRE = Wire("prefect", 520_000, measure=lambda text: len(json.dumps(text)))
_FAULTS = (httpx.HTTPError, httpx.InvalidURL, PrefectException)
_PAGE = 200  # The most flow runs that the server lists at once.
_SLOWEST_POLL_S = 2
_SLOWEST_QUEUE_POLL_S = 3

# For how many worker timeouts a flow run may stay unchanged in a state.
_PATIENCE: dict[StateType | None, float] = {
    StateType.SCHEDULED: math.inf,
    StateType.PAUSED: math.inf,
    StateType.PENDING: 10,  # A work pool may be starting a machine.
    StateType.RUNNING: 1,
    StateType.CRASHED: 0,
}


class PrefectAdapter(EngineAdapter):
    """For `prefect://HOST:4200/api`."""

    backend = "prefect"
    _wire = WIRE
    _faults = _FAULTS

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._clients: dict[asyncio.AbstractEventLoop, PrefectClient] = {}
        self._readings: dict[asyncio.AbstractEventLoop, Readings[str, FlowRun]] = {}
        self._users: collections.Counter[asyncio.AbstractEventLoop] = collections.Counter()

    @contextlib.asynccontextmanager
    async def _shared_client(self) -> AsyncIterator[PrefectClient]:
        """A loop's calls share one client, whose limit on connections keeps them from swamping the server."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients[loop] = _client(self._url)
            self._readings[loop] = Readings(functools.partial(_runs_by_key, self._clients[loop]))
        async with self._clients[loop] as client:  # The last to leave closes it.
            self._users[loop] += 1
            try:
                yield client
            finally:
                self._users[loop] -= 1
                if not self._users[loop]:
                    del self._clients[loop], self._readings[loop], self._users[loop]

    async def _polled(self, key: str) -> AsyncGenerator[FlowRun, None]:
        """The step's flow run, again and again. Use it inside `_shared_client`."""
        readings, since = self._readings[asyncio.get_running_loop()], time.monotonic()
        with readings.following(key):
            async for _ in polls(0.1, min(_SLOWEST_POLL_S, self._worker_timeout_s / 3)):
                if (run := await readings.read(key, since)) is None:
                    raise StepLost("its flow run was deleted")
                yield run
                since = time.monotonic()

    def _timeout_s(self, run: FlowRun) -> float:
        """The worker goes by the timeout of the caller that started the step, which may have been a longer one."""
        return max(self._worker_timeout_s, float(run.labels.get(_TIMEOUT, 0)))

    async def _start(self, key: str, request: str) -> None:
        async with self._shared_client() as client:
            if (deployment := await _find_deployment(client, self._queue)) is None:
                raise self._url.failure(f"it has no deployment {FLOW_NAME}/{self._queue}")
            await client.create_flow_run_from_deployment(
                deployment,
                parameters={"request": request},
                idempotency_key=key,
                name=key,
                labels={_TIMEOUT: self._worker_timeout_s},
            )

    async def _wait(self, key: str) -> str:
        async with self._shared_client() as client, contextlib.aclosing(self._polled(key)) as polled:
            watchdog = Watchdog(lambda: client.set_flow_run_state(run.id, states.Scheduled(), force=True))
            async for run in polled:
                if run.state_type not in _PATIENCE:
                    break
                patience_s = _PATIENCE[run.state_type] * self._timeout_s(run)
                await watchdog.observe((run.state_id, run.labels.get(_HEARTBEAT)), patience_s)
            for reply in await client.filter_flow_run_input(run.id, _REPLY, limit=1, exclude_keys=set()):
                return reply.value
        raise StepLost(f"its flow run is {run.state_name}")

    async def _stop(self, key: str) -> None:
        async with self._shared_client() as client, contextlib.aclosing(self._polled(key)) as polled:
            await client.set_flow_run_state((await anext(polled)).id, states.Cancelling())
            silence = Silence()
            async for run in polled:
                if run.state_type != StateType.CANCELLING:
                    return
                if silence.seconds(run.labels.get(_HEARTBEAT)) >= self._timeout_s(run):
                    await client.set_flow_run_state(run.id, states.Cancelled())


async def run_step(request: str, workflows: Iterable[Any], *, deps: Any = None) -> None:
    """The body of your own flow, to run steps in a work pool or beside the other flows that you serve."""
    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        raise ValidationError(f"Call run_step inside a @flow named {FLOW_NAME!r} that takes `request: str`.")
    async with get_client() as client:
        readings = Readings(functools.partial(_runs_by_id, client))
        await _hold(client, readings, context.flow_run.id, Responder(WIRE, workflows, deps), request)


async def _hold(
    client: PrefectClient, readings: Readings[UUID, FlowRun], run_id: UUID, responder: Responder, request: str
) -> None:
    """Run the step for as long as this delivery of it is the current one, and store the reply."""
    mine, beaten_at = await client.read_flow_run(run_id), time.monotonic()
    if mine.state_type != StateType.RUNNING:
        raise asyncio.CancelledError
    beat_s = float(mine.labels.get(_TIMEOUT, 0)) / 3

    async def beat() -> bool:
        nonlocal beaten_at
        if time.monotonic() >= beaten_at + beat_s:
            beaten_at = time.monotonic()
            await client.update_flow_run_labels(run_id, {_HEARTBEAT: time.time()})
        latest = await readings.read(run_id, since=time.monotonic() - _SLOWEST_POLL_S)
        return latest is not None and latest.state_id == mine.state_id

    with readings.following(run_id):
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
        readings = Readings(functools.partial(_runs_by_id, client))
        logger.info("Taking steps from %s.", where)
        try:
            while True:  # The pauses are short again whenever a step begins or ends, since more may follow.
                before = set(running)
                async for _ in polls(0.25, _SLOWEST_QUEUE_POLL_S):
                    running = {run_id: task for run_id, task in running.items() if not task.done()}
                    room = where.options.concurrency - len(running)
                    for run in await _scheduled(where, client, deployment, room) if room else ():
                        if run.id not in running:
                            running[run.id] = asyncio.create_task(_take(where, client, readings, run, responder))
                    if running.keys() != before:
                        break
        finally:
            await cancel_and_wait(running.values())


async def _scheduled(url: EngineUrl, client: PrefectClient, deployment: UUID, limit: int) -> list[FlowRun]:
    try:
        return await client.get_scheduled_flow_runs_for_deployments([deployment], limit=min(limit, 100))
    except _FAULTS as fault:
        logger.warning("%s", url.failure(fault))
        await asyncio.sleep(5)
        return []


async def _take(
    url: EngineUrl, client: PrefectClient, readings: Readings[UUID, FlowRun], run: FlowRun, responder: Responder
) -> None:
    async def move(state: State[Any]) -> bool:
        return (await client.set_flow_run_state(run.id, state)).status == SetStateStatus.ACCEPT

    try:
        if not await move(states.Pending()):  # The server lets one worker alone make this move.
            return
        try:
            await move(states.Running())
            await _hold(client, readings, run.id, responder, run.parameters.get("request", ""))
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


async def _runs_by_key(client: PrefectClient, keys: list[str]) -> dict[str, FlowRun]:
    filters = [FlowRunFilter(idempotency_key=FlowRunFilterIdempotencyKey(any_=page)) for page in _pages(keys)]
    return {
        run.idempotency_key or "": run
        for each in filters
        for run in await client.read_flow_runs(flow_run_filter=each, limit=_PAGE)
    }


async def _runs_by_id(client: PrefectClient, ids: list[UUID]) -> dict[UUID, FlowRun]:
    filters = [FlowRunFilter(id=FlowRunFilterId(any_=page)) for page in _pages(ids)]
    return {run.id: run for each in filters for run in await client.read_flow_runs(flow_run_filter=each, limit=_PAGE)}


def _pages(keys: list[Any]) -> list[list[Any]]:
    return [keys[start : start + _PAGE] for start in range(0, len(keys), _PAGE)]
