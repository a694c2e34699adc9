"""Steps on Restate: each is a call to one handler, with the step's key as its idempotency key.

Restate pushes work: a worker is an HTTP/2 server that Restate must be able to reach.
"""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, cast
from urllib.parse import urlsplit

import httpx
import hypercorn.asyncio
import restate
from restate.exceptions import RetryableError, TerminalError
from restate.serde import BytesSerde

from waypost.engines.calling import MAX_DELIVERIES, EngineAdapter, StepLost
from waypost.engines.serving import Responder, cancel_and_wait, logger
from waypost.engines.urls import DEFAULT_CONCURRENCY, DEFAULT_QUEUE, EngineUrl, RestateOptions
from waypost.engines.wire import Wire
from waypost.errors import ValidationError, WorkflowEngineError

_HANDLER = "step"
_KEY_VARIABLE = "RESTATE_AUTH_TOKEN"  # As for Restate's own command line.
# A replay holds a request and its result together, in the 32 MiB that Restate gives an invocation.
WIRE = Wire("restate", 10 * 2**20)
_FAULTS = (httpx.HTTPError, httpx.InvalidURL)
_NO_LIMIT = timedelta(days=365)  # By default Restate starts a step again after eleven minutes.


class _Server:
    """Restate's ingress and admin APIs. A connection for each call, so any event loop can make one."""

    def __init__(self, url: EngineUrl) -> None:
        self._url = url
        self._tls = httpx.create_ssl_context()
        credentials, at, host = url.parts.netloc.rpartition("@")
        admin = cast(RestateOptions, url.options).admin or f"{host.removesuffix(f':{url.parts.port}')}:9070"
        self._key = os.environ.get(_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # httpx would quote it in its error.
            raise ValidationError(f"{_KEY_VARIABLE} holds a character that no API key has. Copy the key again.")
        # The variable may be meant for another Restate, so it never travels unencrypted beyond this machine.
        hosts = {url.parts.hostname, urlsplit(f"//{admin}").hostname}
        if credentials or not (url.parts.scheme == "https" or hosts <= {"localhost", "127.0.0.1", "::1"}):
            self._key = ""
        self.ingress = url.target.rstrip("/")
        self.admin = f"{url.parts.scheme}://{credentials}{at}{admin}"

    async def call(self, method: str, url: str, *, read_s: float = 60, **arguments: Any) -> httpx.Response:
        timeout = httpx.Timeout(60, connect=10, read=read_s)
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        async with httpx.AsyncClient(verify=self._tls, timeout=timeout, headers=headers) as client:
            return await client.request(method, url, **arguments)

    def checked(self, response: httpx.Response) -> httpx.Response:
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            advice = (
                f"it refused the key in {_KEY_VARIABLE}"
                if self._key
                else f"set {_KEY_VARIABLE}, and use restate+https://"
            )
            raise self._url.failure(f"it answered {response.status_code}; {advice}")
        if not response.is_success:
            raise self._url.failure(f"it answered {response.status_code} {response.text[:500]}")
        return response


class RestateAdapter(EngineAdapter):
    """For `restate://HOST:8080`, the ingress. Cancelling also needs the admin API."""

    backend = "restate"
    _wire = WIRE
    _faults = _FAULTS

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._server = _Server(self._url)

    async def _start(self, key: str, request: str) -> None:
        url = f"{self._server.ingress}/{self._queue}/{_HANDLER}/send"
        headers = {"idempotency-key": key, "content-type": "application/json"}
        self._server.checked(await self._server.call("POST", url, content=request, headers=headers))

    async def _wait(self, key: str) -> str:
        while (reply := await self._attach(key)) is None:
            await self._move_if_stranded(key)
        return reply

    async def _stop(self, key: str) -> None:
        response = await self._manage(key, "cancel")
        if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.CONFLICT):  # Unknown, or ended.
            return
        self._server.checked(response)
        # Restate needs a worker even to cancel, but the next one that it finds will not start the step.
        while await self._attach(key) is None and not await self._move_if_stranded(key):
            pass

    async def _attach(self, key: str) -> str | None:
        """The reply, or None if there is none within the worker timeout."""
        url = f"{self._server.ingress}/restate/invocation/{self._queue}/{_HANDLER}/{key}/attach"
        try:
            response = await self._server.call("GET", url, read_s=self._worker_timeout_s)
        except httpx.ReadTimeout:
            return None
        match response.status_code:
            case httpx.codes.GATEWAY_TIMEOUT:  # A proxy's limit on waiting.
                return None
            case httpx.codes.CONFLICT:
                raise StepLost("it was cancelled or killed there")
            case httpx.codes.GONE:
                raise StepLost.with_every_worker()
        return self._server.checked(response).text

    async def _move_if_stranded(self, key: str) -> bool:
        """Restate retries a step only at the address where it began, so move it to the newest worker.

        That is refused while the step runs, and is not needed if a worker comes back at that address.
        """
        with contextlib.suppress(WorkflowEngineError, *_FAULTS):
            return (await self._manage(key, "resume?deployment=latest")).is_success
        return False

    async def _manage(self, key: str, action: str) -> httpx.Response:
        server = self._server
        target = {"target": "idempotentInvocation", "service": self._queue, "handler": _HANDLER}
        found = await server.call("POST", f"{server.ingress}/restate/lookup", json=target | {"idempotencyKey": key})
        invocation = server.checked(found).json()["invocationId"]
        return await server.call("PATCH", f"{server.admin}/invocations/{invocation}/{action}")


def step_service(
    workflows: Iterable[Any],
    *,
    deps: Any = None,
    queue: str = DEFAULT_QUEUE,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> restate.Service:
    """The service to add to your own endpoint: `restate.app([..., step_service([flow])])`."""
    return _Steps(Responder(WIRE, workflows, deps), queue, concurrency).service


class _Steps:
    def __init__(self, responder: Responder, queue: str, concurrency: int) -> None:
        self._responder = responder
        self._slots = asyncio.Semaphore(concurrency)
        self._handlers: set[asyncio.Task[Any]] = set()
        # Restate counts each call to an absent worker as an attempt, and by default pauses after 70.
        retries = restate.InvocationRetryPolicy(max_interval=timedelta(seconds=5), max_attempts=2**31 - 1)
        self.service = restate.Service(
            queue, inactivity_timeout=_NO_LIMIT, abort_timeout=_NO_LIMIT, invocation_retry_policy=retries
        )
        self.service.handler(_HANDLER, input_serde=BytesSerde(), output_serde=BytesSerde())(self._handle)

    def hand_back(self) -> None:
        for handler in self._handlers:
            handler.cancel()

    async def _handle(self, context: restate.Context, request: bytes) -> bytes:
        work: list[asyncio.Task[Any]] = []

        async def run() -> bytes:
            work.append(_this_task())
            if len(work) == 1:
                return b""
            async with self._slots:
                return (await self._responder.reply_to(request)).encode()

        self._handlers.add(handler := _this_task())
        try:
            # Each delivery adds an empty entry to the invocation's journal before it runs the step, and
            # Restate replays those of earlier deliveries. So this loop counts them across workers.
            for _ in range(MAX_DELIVERIES + 1):
                if reply := await context.run_typed("step", run, restate.RunOptions(serde=BytesSerde())):
                    return reply
            raise TerminalError(str(StepLost.with_every_worker()), status_code=httpx.codes.GONE.value)
        except asyncio.CancelledError:
            raise RetryableError("The worker is stopping.") from None
        finally:
            self._handlers.discard(handler)
            # Restate's cancellation ends only the wait, and would report the step ended while it runs.
            await cancel_and_wait(work)


def _this_task() -> asyncio.Task[Any]:
    return cast(asyncio.Task[Any], asyncio.current_task())


async def take_steps(where: EngineUrl, responder: Responder) -> None:
    options = cast(RestateOptions, where.options)
    steps = _Steps(responder, options.queue, options.concurrency)
    endpoint = restate.app([steps.service], identity_keys=[options.identity_key] if options.identity_key else None)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":  # The SDK refuses that one, and Hypercorn would warn of it.
            await endpoint(scope, receive, send)

    listener = _listen(options.listen)
    address = options.advertise or f"http://{options.listen.rpartition(':')[0]}:{listener.getsockname()[1]}"
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logger.getChild("hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    config.graceful_timeout = _NO_LIMIT.total_seconds()  # A plain function cannot be stopped.
    config.keep_alive_max_requests = sys.maxsize  # Closing a connection would cut off the steps on it.

    stop = asyncio.Event()
    serving = asyncio.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=stop.wait))
    try:
        server = _Server(where)
        with where.reporting(*_FAULTS):
            deployment = {"uri": address, "force": True}
            server.checked(await server.call("POST", f"{server.admin}/deployments", json=deployment))
        logger.info("Taking steps from %s, on %s.", where, address)
        await asyncio.shield(serving)
    finally:
        stop.set()
        steps.hand_back()
        await asyncio.shield(serving)  # A second cancellation need not wait for Hypercorn.


def _listen(address: str) -> socket.socket:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or parts.port is None:
            raise ValueError("it needs a host and a port")
        family = socket.AF_INET6 if ":" in parts.hostname else socket.AF_INET
        return socket.create_server((parts.hostname, parts.port), family=family)
    except (OSError, ValueError) as error:
        raise ValidationError(
            f"The worker cannot listen on {address!r}: {error}. Add ?listen=HOST:PORT to the engine's URL."
        ) from None
