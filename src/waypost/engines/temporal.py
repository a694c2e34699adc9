"""Steps on Temporal: each is a standalone activity, whose id is the step's key."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from temporalio import activity, exceptions
from temporalio.api.common.v1 import Payload
from temporalio.client import ActivityFailureError, Client
from temporalio.common import ActivityIDConflictPolicy, ActivityIDReusePolicy, RawValue, RetryPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from waypost.engines.calling import MAX_DELIVERIES, EngineAdapter, StepLost
from waypost.engines.serving import HEARTBEAT_S, Responder, logger, with_heartbeat
from waypost.engines.urls import EngineUrl
from waypost.engines.wire import Wire

_ACTIVITY = "waypost_step"
WIRE = Wire("temporal", 2_000_000)  # The server takes 2 MiB, its own framing included.
_NO_LIMIT = timedelta(days=365)  # Temporal wants one; a step's own is `timeout_ms`.


class TemporalAdapter(EngineAdapter):
    """For `temporal://HOST:7233/NAMESPACE`. With your own `client`, only the URL's options count."""

    backend = "temporal"
    _wire = WIRE
    _faults = (RPCError,)

    def __init__(self, url: str = "temporal://", *, client: Client | None = None) -> None:
        super().__init__(url)
        self._client = client

    async def _connected(self) -> Client:
        if self._client is None:
            self._client = await _connect(self._url)
        return self._client

    async def _start(self, key: str, request: str) -> None:
        client = await self._connected()
        with contextlib.suppress(exceptions.ActivityAlreadyStartedError):
            await client.start_activity(
                _ACTIVITY,
                _raw(request),
                id=key,
                task_queue=self._queue,
                id_reuse_policy=ActivityIDReusePolicy.REJECT_DUPLICATE,
                id_conflict_policy=ActivityIDConflictPolicy.USE_EXISTING,
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=self._worker_timeout_s),
                retry_policy=RetryPolicy(backoff_coefficient=1, maximum_attempts=MAX_DELIVERIES),
            )

    async def _wait(self, key: str) -> str:
        handle = (await self._connected()).get_activity_handle(key, result_type=RawValue)
        try:
            reply: RawValue = await handle.result()
        except ActivityFailureError as error:
            if isinstance(error.cause, exceptions.TimeoutError):
                raise StepLost.with_every_worker() from None
            raise StepLost(str(error.cause)) from None
        return reply.payload.data.decode()

    async def _stop(self, key: str) -> None:
        try:
            await (await self._connected()).get_activity_handle(key).cancel()
        except RPCError as error:
            if error.status in (RPCStatusCode.NOT_FOUND, RPCStatusCode.FAILED_PRECONDITION):
                return  # It never started, or has ended.
            raise
        await self._wait(key)


def step_activity(workflows: Iterable[Any], *, deps: Any = None) -> Callable[[RawValue], Awaitable[RawValue]]:
    """The activity to add to your own worker: `Worker(client, activities=[..., step_activity([flow])])`."""
    return _activity(Responder(WIRE, workflows, deps))


def _activity(responder: Responder) -> Callable[[RawValue], Awaitable[RawValue]]:
    async def beat() -> bool:
        activity.heartbeat()  # Temporal answers by cancelling the activity if it is no longer wanted.
        return True

    @activity.defn(name=_ACTIVITY)
    async def run_step(request: RawValue) -> RawValue:
        return _raw(await with_heartbeat(responder.reply_to(request.payload.data), beat))

    return run_step


async def take_steps(where: EngineUrl, responder: Responder) -> None:
    worker = Worker(
        await _connect(where),
        task_queue=where.options.queue,
        activities=[_activity(responder)],
        max_concurrent_activities=where.options.concurrency,
        # A cancellation arrives with a heartbeat, and by default most heartbeats are held back.
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_S),
    )
    with where.reporting(RuntimeError):
        async with worker:
            logger.info("Taking steps from %s.", where)
            await asyncio.Future()


async def _connect(url: EngineUrl) -> Client:
    # TLS and API keys come from Temporal's own environment variables and profile.
    with url.reporting(RuntimeError, ValueError):
        config = ClientConfig.load_client_connect_config()
        config["target_host"] = url.host or config.get("target_host", "localhost:7233")
        config["namespace"] = unquote(url.parts.path.strip("/")) or config.get("namespace", "default")
        return await Client.connect(**config)


def _raw(text: str) -> RawValue:
    """Wrap the text so that it bypasses the client's payload converter, and stays readable in Temporal's UI."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=text.encode()))
