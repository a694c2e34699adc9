"""Serving the inspector on a port of its own, beside a worker."""

import asyncio
import contextlib
import socket
from collections.abc import Iterable
from typing import Any

import uvicorn
from fastapi import FastAPI

from waypost.errors import ValidationError
from waypost.runtime.workers.worker import Worker
from waypost.ui.app import create_app
from waypost.ui.inspector import Inspector, StoreOrUrl
from waypost.ui.question_page import create_question_app
from waypost.workflows.base import Workflow

DEFAULT_PORT = 7878
DEFAULT_QUESTIONS_PORT = 7879


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, companions: contextlib.AsyncExitStack) -> None:
        super().__init__(config)
        self.companions = companions

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self.companions.aclose()  # Uvicorn is about to raise the signal again, which may end the process.


async def serve(
    store: StoreOrUrl = None,
    *,
    workflows: Iterable[Workflow] | Workflow = (),
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    read_only: bool = False,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    deps: Any = None,
) -> None:
    """Print the inspector's link, and serve until cancelled or interrupted. Port 0 takes any free one.

    Unless it is `read_only`, a worker continues the runs of `workflows`, with `deps`.
    """
    names = [host, *([allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)]
    app = create_app(store, workflows=workflows, token=token, read_only=read_only, allowed_hosts=names)
    inspector: Inspector = app.state.inspector
    async with contextlib.AsyncExitStack() as companions:
        if inspector.client.store is not store:
            await companions.enter_async_context(inspector.client)
        listener = companions.enter_context(_listen(host, port))
        if inspector.workflows and not read_only:
            await companions.enter_async_context(Worker(inspector.workflows.values(), deps=deps))
        await inspector.client.workflows()  # A wrong store is an error now, not on the first page.

        print(f"Waypost inspector: {_url(host, listener)}/#token={app.state.token}", flush=True)
        await _serve(app, listener, companions)


async def serve_questions(
    store: StoreOrUrl = None, *, host: str = "127.0.0.1", port: int = DEFAULT_QUESTIONS_PORT
) -> None:
    """Serve the pages of `question_link`, and nothing else, until cancelled or interrupted."""
    app = create_question_app(store)
    async with contextlib.AsyncExitStack() as companions:
        if app.state.client.store is not store:
            await companions.enter_async_context(app.state.client)
        listener = companions.enter_context(_listen(host, port))
        await app.state.client.workflows()
        print(f"Serving linked questions, with the base_url {_url(host, listener)}", flush=True)
        await _serve(app, listener, companions)


async def _serve(app: FastAPI, listener: socket.socket, companions: contextlib.AsyncExitStack) -> None:
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none", lifespan="off"), companions)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving


def _url(host: str, listener: socket.socket) -> str:
    name = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    return f"http://{name}:{listener.getsockname()[1]}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ValidationError(
            f"The inspector cannot listen on {host}, port {port}: {error}. Choose another, or port 0 for any."
        ) from None
