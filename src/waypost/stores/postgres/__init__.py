"""The Postgres store. Its own connections live on Waypost's background loop, which outlasts any caller's loop."""

import asyncio
import importlib.util
import os
import re
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from waypost.errors import ValidationError, WorkflowStoreError
from waypost.history.values import check_count
from waypost.stores.commit import Commit
from waypost.stores.database import Database, Operation
from waypost.stores.journal import write_commit
from waypost.stores.leases import SqlLeaseManager
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.migrations.older import columns_by_table
from waypost.stores.postgres.url import PostgresUrl
from waypost.stores.sealing.keys import GivenKeys
from waypost.stores.store import Store
from waypost.threads import background_loop, call_soon, in_background

if TYPE_CHECKING:
    from waypost.stores.postgres.dispatcher import Dispatcher

T = TypeVar("T")

_VACUUM_SECONDS = 600
_PREFIX = re.compile(r"[a-z_][a-z0-9_]{0,31}")  # Postgres folds capitals, and cuts names off at 63 bytes.


class PostgresDatabase(Database):
    def __init__(
        self, url: PostgresUrl | None, prefix: str, pool: Any, min_size: int, max_size: int, *, create: bool = True
    ) -> None:
        super().__init__()
        if url is None and pool is None:
            raise ValidationError("A Postgres store needs a dsn, such as postgresql://user@host/database, or a pool.")
        if pool is not None and not hasattr(pool, "get_max_size"):
            raise ValidationError(f"pool must be an asyncpg pool, not a {type(pool).__name__}.")
        if not isinstance(prefix, str) or not _PREFIX.fullmatch(prefix):
            raise ValidationError(
                f"The table_prefix {prefix!r} is not safe. Use up to 32 of a-z, 0-9 and _, with no digit first."
            )
        check_count(min_size, "pool_min_size", least=0)
        check_count(max_size, "pool_max_size", least=max(min_size, 1))
        if importlib.util.find_spec("asyncpg") is None:
            raise WorkflowStoreError("A Postgres store needs asyncpg. Install it: pip install 'waypost[postgres]'")
        from waypost.stores.postgres.server import Server

        place = url.label if url else "postgresql (the given pool)"
        self.label = place if prefix == "waypost" else f"{place} (table_prefix {prefix})"
        self.identity = url.label if url else id(pool), prefix
        self.any_loop = url is not None
        self._server = Server(url.options if url else None, self.label, prefix, min_size, max_size, create)
        self._given = pool
        self._given_dispatcher: Dispatcher | None = None
        # By process id: a forked child must leave its parent's alone.
        self._own_dispatchers: dict[int, Dispatcher] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _abandon, self._own_dispatchers).atexit = False

    @property
    def home_loop(self) -> asyncio.AbstractEventLoop | None:
        return self._given_dispatcher.loop if self._given_dispatcher else None

    def _dispatcher(self) -> "Dispatcher":
        with self._lock:
            if self._given is None or (self.any_loop and asyncio.get_running_loop() is background_loop()):
                if (pid := os.getpid()) not in self._own_dispatchers:
                    self._own_dispatchers[pid] = self._new_dispatcher(background_loop())
                return self._own_dispatchers[pid]
            loop = asyncio.get_running_loop()
            self._given_dispatcher = self._given_dispatcher or self._new_dispatcher(loop, self._given)
        if self._given_dispatcher.loop is not loop:
            raise WorkflowStoreError(
                "The pool that the store was given belongs to another event loop. To use one store from several "
                "loops or threads, give it a dsn instead."
            )
        return self._given_dispatcher

    def _new_dispatcher(self, loop: asyncio.AbstractEventLoop, given: Any = None) -> "Dispatcher":
        from waypost.stores.postgres.dispatcher import Dispatcher
        from waypost.stores.postgres.pool import Pool

        return Dispatcher(loop, Pool(self._server, given))

    def read(self, operation: Operation[T]) -> Awaitable[T]:
        dispatcher = self._dispatcher()
        return dispatcher.submit(lambda: dispatcher.pool.read(self.admitted(operation, writes=False)))

    def write(self, operation: Operation[T]) -> Awaitable[T]:
        dispatcher = self._dispatcher()
        return dispatcher.submit(lambda: dispatcher.pool.write(self.admitted(operation, writes=True)))

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        operation = self.admitted(lambda tx: write_commit(tx, namespace, commit), writes=True)
        return self._dispatcher().commit(self.fast_row(namespace, commit), operation)

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        dispatcher = self._dispatcher()
        listening = asyncio.run_coroutine_threadsafe(dispatcher.pool.listen(wake), dispatcher.loop)

        def stop() -> None:
            listening.cancel()

        return stop

    async def reclaim(self) -> None:
        names = (name.replace("waypost", self._server.prefix, 1) for name in columns_by_table(FORMAT_VERSION))
        # Cutting a table's file short would lock every commit out meanwhile.
        sql = f"VACUUM (SKIP_LOCKED, TRUNCATE FALSE) {', '.join(names)}"
        pool = (dispatcher := self._dispatcher()).pool
        await dispatcher.submit(lambda: pool.run(lambda watched: watched.raw.execute(sql, timeout=_VACUUM_SECONDS)))

    async def close(self) -> None:
        """A pool that the caller gave stays open."""
        with self._lock:
            dispatcher = self._own_dispatchers.pop(os.getpid(), None)
        if dispatcher:
            await asyncio.shield(asyncio.wrap_future(in_background(dispatcher.close())))


def _abandon(dispatchers: "dict[int, Dispatcher]") -> None:
    if dispatcher := dispatchers.get(os.getpid()):
        call_soon(dispatcher.loop, lambda: in_background(dispatcher.close()))


def _opened(
    dsn: str | None, prefix: str, namespace: str, pool: Any, min_size: int, max_size: int, *, create: bool = True
) -> tuple[Database, str]:
    url = None if dsn is None else PostgresUrl(dsn)
    if url:
        prefix = _either("table_prefix", url.table_prefix, prefix, "waypost")
        namespace = _either("namespace", url.namespace, namespace, "default")
        max_size = _either("max_size", url.options.pool_arguments.get("max_size"), max_size, 5)
        min_size = _either("min_size", url.options.pool_arguments.get("min_size"), min_size, 1)
    return PostgresDatabase(url, prefix, pool, min_size, max_size, create=create), namespace


def _either(name: str, in_url: T | None, given: T, default: T) -> T:
    if in_url is not None and given not in (in_url, default):
        raise ValidationError(f"The DSN has {name}={in_url!r}, and the argument is {given!r}. Give only one of them.")
    return given if in_url is None else in_url


def open_postgres(url: str, *, create: bool = True, key: GivenKeys = None) -> Store:
    return Store(*_opened(url, "waypost", "default", None, 1, 5, create=create), key)


class PostgresWorkflowCheckpointStore(Store):
    """It connects, and creates its tables, on first use."""

    def __init__(
        self,
        dsn: str | None = None,
        *,
        table_prefix: str = "waypost",
        namespace: str = "default",
        pool: Any | None = None,
        pool_min_size: int = 1,
        pool_max_size: int = 5,
        key: GivenKeys = None,
    ) -> None:
        super().__init__(*_opened(dsn, table_prefix, namespace, pool, pool_min_size, pool_max_size), key)


class PostgresWorkflowLeaseManager(SqlLeaseManager):
    def __init__(
        self,
        dsn: str | None = None,
        *,
        table_prefix: str = "waypost",
        namespace: str = "default",
        pool: Any | None = None,
        pool_min_size: int = 1,
        pool_max_size: int = 5,
    ) -> None:
        super().__init__(*_opened(dsn, table_prefix, namespace, pool, pool_min_size, pool_max_size))


create_postgres_workflow_checkpoint_store = PostgresWorkflowCheckpointStore
create_postgres_workflow_lease_manager = PostgresWorkflowLeaseManager
