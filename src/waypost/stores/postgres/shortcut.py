"""A connection on the caller's own event loop, for a run whose steps are about as quick as its commits.

There, passing each commit to another thread and back would double its cost. Only single statements go this way, so
a step that blocks the loop leaves no row locked. Whatever fails here is sent again the usual way.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncGenerator
from typing import Any

from waypost.errors import WorkflowStoreError
from waypost.stores.journal import Commit
from waypost.stores.postgres.commits import write_one
from waypost.stores.postgres.pool import FAILURES, Server
from waypost.threads import call_soon

STREAK = 64  # So many commits in quick succession are worth the cost of connecting.
QUICK_SECONDS = 0.02
IDLE_SECONDS = 10
_MAX_BYTES = 64 * 1024


class _Link:
    """A connection that ends with its event loop, or once it is idle, and needs no task on that loop to do so."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.loop = asyncio.get_running_loop()
        self.used = True
        self.ended = False
        self._life = self._live()

    async def _live(self) -> AsyncGenerator[None, None]:
        """A loop that shuts down closes its generators."""
        try:
            self._end_if_idle()
            yield
        finally:
            self.ended = True
            self._timer.cancel()
            self.connection.terminate()

    async def begin(self) -> None:
        await anext(self._life)

    def end(self) -> None:
        with contextlib.suppress(StopIteration):
            self._life.aclose().send(None)

    def _end_if_idle(self) -> None:
        if self.used:
            self.used = False
            self._timer = self.loop.call_later(IDLE_SECONDS, self._end_if_idle)
        else:
            self.end()


class Shortcut:
    """It serves one event loop, and one commit, at a time."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._link: _Link | None = None
        self._busy = threading.Lock()
        self._streak = 0
        self._last_at = 0.0

    def takes(self, commit: Commit) -> bool:
        """If it does, `commit` must be called next."""
        if commit.previous < 0 or len(commit.data) > _MAX_BYTES or not self._busy.acquire(blocking=False):
            return False
        if self._link and (self._link.ended or self._link.loop.is_closed()):
            self._link = None
        if self._link:
            taken = self._link.loop is asyncio.get_running_loop()
        else:
            before, self._last_at = self._last_at, time.monotonic()
            self._streak = self._streak + 1 if self._last_at - before < QUICK_SECONDS else 0
            taken = self._streak >= STREAK
        if not taken:
            self._busy.release()
        return taken

    async def commit(self, namespace: str, commit: Commit) -> bool:
        """Return whether it is known to be stored."""
        try:
            if self._link is None:
                self._streak = 0
                self._link = _Link(await self._server.connect())
                await self._link.begin()
            self._link.used = True
            return await write_one(self._link.connection, self._server.prefix, namespace, commit)
        except BaseException as error:
            if self._link:
                self._link.end()
            if not isinstance(error, (*FAILURES, WorkflowStoreError)):
                raise
            return False
        finally:
            self._busy.release()

    def close_soon(self) -> None:
        """From any thread."""
        if link := self._link:
            call_soon(link.loop, link.end)
