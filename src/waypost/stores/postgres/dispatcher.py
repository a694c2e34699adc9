"""Doing a Postgres store's work on one event loop, for callers on any."""

import asyncio
import contextvars
import functools
import itertools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from waypost.errors import WorkflowStoreError
from waypost.stores.commit import CommitRow
from waypost.stores.database import Operation
from waypost.stores.postgres.commits import Waiting, take_group, write_group
from waypost.stores.postgres.pool import Pool
from waypost.stores.postgres.watchdog import WatchedConnection
from waypost.stores.replies import CommitReplies, Reply, deliver

T = TypeVar("T")

_CLOSING_SECONDS = 5


class Dispatcher:
    """Runs each request as a task of its own, which goes on to its end even if the caller is cancelled."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: Pool) -> None:
        self.loop = loop
        self.pool = pool
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = threading.Lock()
        self._waiting: list[Waiting] = []
        self._committing = False
        self._commit_replies = CommitReplies()

    def submit(self, work: Callable[[], Awaitable[T]]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._start(self._answer, future, work)
        return future

    def commit(self, row: CommitRow | None, general_path: Operation[None]) -> "asyncio.Future[None]":
        if row is None:
            return self.submit(lambda: self.pool.write(general_path))
        send = functools.partial(self._line_up, row, general_path)
        if asyncio.get_running_loop() is not self.loop:
            return self._commit_replies.await_one(row.run_id, send)
        send(reply := self.loop.create_future())
        return reply

    def _line_up(self, row: CommitRow, general_path: Operation[None], reply: Reply) -> None:
        with self._lock:
            self._waiting.append(Waiting(row, general_path, reply))
            idle, self._committing = not self._committing, True
        if idle:
            self._start(self._commit_groups)

    def _start(self, work: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        def start() -> None:
            task = self.loop.create_task(work(*args))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self.loop.call_soon_threadsafe(start, context=contextvars.Context())

    async def _answer(self, future: "asyncio.Future[T]", work: Callable[[], Awaitable[T]]) -> None:
        try:
            _settle_all([future], await work(), None)
        except Exception as error:
            _settle_all([future], None, error)
        except asyncio.CancelledError:
            _settle_all([future], None, self._closed())
            raise

    async def _commit_groups(self) -> None:
        while True:
            with self._lock:
                if not (group := take_group(self._waiting)):
                    self._committing = False
                    return
            try:
                await self._commit_group(group)
            except asyncio.CancelledError:
                with self._lock:
                    group, self._waiting, self._committing = group + self._waiting, [], False
                _settle_all([each.future for each in group], None, self._closed())
                raise

    async def _commit_group(self, group: list[Waiting]) -> None:
        tries = 0

        async def send(connection: WatchedConnection) -> list[bool]:
            nonlocal tries
            tries += 1
            stored = await write_group(connection, self.pool.server.prefix, group)
            # The runs need not wait until the pool has its connection back.
            _settle_all([each.future for each in itertools.compress(group, stored)], None, None)
            return stored

        try:
            await self.pool.prepare_for_writing()
            stored = await self.pool.run(send) if self.pool.server.has_commit_function else [False] * len(group)
        except Exception as error:
            if len(group) == 1 or not tries or isinstance(error.__cause__, OSError):
                return _settle_all([each.future for each in group], None, error)
            stored = [False] * len(group)
        for each, was_stored in zip(group, stored, strict=True):
            if not was_stored:  # The general path finds out why, or that an earlier try stored it.
                alone = functools.partial(self.pool.write, each.general_path, repeated=tries > 1)
                self._start(self._answer, each.future, alone)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        for task in self._tasks:
            task.cancel()
        self.pool.terminate()

    def _closed(self) -> WorkflowStoreError:
        return WorkflowStoreError(f"The store {self.pool.server.label} was closed while it was in use.")


def _settle_all(futures: "list[asyncio.Future[Any]]", result: object, error: Exception | None) -> None:
    deliver((future, (result, error)) for future in futures)
