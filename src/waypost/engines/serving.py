"""The worker's side that all engines share: answer a request, and show signs of life meanwhile."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from waypost.adapters import WorkflowStepRequest
from waypost.engines.loops import run_on
from waypost.engines.wire import Wire
from waypost.errors import ValidationError
from waypost.runtime.jobs.step_host import StepHost

HEARTBEAT_S = 1.0

logger = logging.getLogger("waypost.engines")


class Responder:
    """Request text in, reply text out. A step's own failure is a reply, so that no engine retries it."""

    def __init__(
        self, wire: Wire, workflows: Iterable[Any], deps: Any, *, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        self._wire = wire
        self._host = StepHost(workflows, deps=deps)
        self._loop = loop  # Where the steps run, if not where they are asked for.

    async def reply_to(self, text: str | bytes) -> str:
        try:
            request = WorkflowStepRequest.from_json(text)
        except ValidationError as error:
            return self._wire.write_refusal(error)
        step = self._host.dispatch(request)
        return self._wire.write_reply(await (run_on(self._loop, step) if self._loop else step), request)


async def with_heartbeat(work: Coroutine[Any, Any, str], beat: Callable[[], Awaitable[bool]]) -> str:
    """Await `work`, and cancel it when `beat` says that the step is no longer this worker's.

    The beats go on until it has ended, which tells its caller to hold back the retry.
    """
    task = asyncio.create_task(work)

    async def keep_beating() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            try:
                if not await beat() and not task.cancelling():
                    task.cancel()
            except Exception as error:
                # The engine may be back before anyone gives this worker up, so the step goes on.
                logger.warning("A step's heartbeat failed with %s.", type(error).__name__)

    heart = asyncio.create_task(keep_beating())
    try:
        return await task
    finally:
        heart.cancel()


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
