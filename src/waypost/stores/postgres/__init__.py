"""The Postgres store. Its own connections live on the background loop, which outlasts any caller's."""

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
from waypost.stores.database import Database, Operation, schema
from waypost.stores.journal import Commit
from waypost.stores.leases import SqlLeaseManager
from waypost.stores.postgres.transaction import translated
from waypost.stores.postgres.url import PostgresUrl
from waypost.stores.store import Store
from waypost.threads import background_loop, call_soon, in_background

if TYPE_CHECKING:
    from waypost.stores.postgres.lane import Lane

T = TypeVar("T")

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
        from waypost.stores.postgres.pool import Server

        place = url.label if url else "postgresql (the given pool)"
        self.label = place if prefix == "waypost" else f"{place} (table_prefix {prefix})"
        self.identity = url.label if url else id(pool), prefix
        self.any_loop = url is not None
        self._server = Server(url, self.label, prefix, min_size, max_size, create)
        self._given = pool
        self._given_lane: Lane | None = None
        self._own_lanes: dict[int, Lane] = {}  # By process id: a forked child must leave its parent's alone.
        self._lock = threading.Lock()
        weakref.finalize(self, _abandon, self._own_lanes).atexit = False

    def _lane(self) -> "Lane":
        with self._lock:
            if self._given is None or (self.any_loop and asyncio.get_running_loop() is background_loop()):
                pid = os.getpid()
                return self._own_lanes.get(pid) or self._own_lanes.setdefault(pid, self._new_lane(background_loop()))
            loop = asyncio.get_running_loop()
            self._given_lane = self._given_lane or self._new_lane(loop, self._given)
        if self._given_lane.loop is not loop:
            raise WorkflowStoreError(
                "The pool that the store was given belongs to another event loop. To use one store from several "
                "loops or threads, give it a dsn instead."
            )
        return self._given_lane

    def _new_lane(self, loop: asyncio.AbstractEventLoop, given: Any = None) -> "Lane":
        from waypost.stores.postgres.lane import Lane
        from waypost.stores.postgres.pool import Pool
        from waypost.stores.postgres.shortcut import Shortcut

        return Lane(loop, Pool(self._server, given), Shortcut(self._server) if self._given is None else None)

    def read(self, operation: Operation[T]) -> Awaitable[T]:
        lane = self._lane()
        return lane.submit(lambda: lane.pool.read(operation))

    def write(self, operation: Operation[T]) -> Awaitable[T]:
        lane = self._lane()
        return lane.submit(lambda: lane.pool.write(operation))

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        return self._lane().commit(namespace, commit)

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        lane = self._lane()
        listening = asyncio.run_coroutine_threadsafe(lane.pool.listen(wake), lane.loop)

        def stop() -> None:
            listening.cancel()

        return stop

    async def reclaim(self) -> None:
        tables = re.findall(r"CREATE TABLE (\w+)", "".join(schema()))
        sql = translated(f"VACUUM (SKIP_LOCKED) {', '.join(tables)}", self._server.prefix)
        lane = self._lane()
        await lane.submit(lambda: lane.pool.run(lambda connection: connection.execute(sql)))

    async def close(self) -> None:
        """A pool that the caller gave stays open."""
        with self._lock:
            lane = self._own_lanes.pop(os.getpid(), None)
        if lane:
            await asyncio.shield(asyncio.wrap_future(in_background(lane.close())))


def _abandon(lanes: "dict[int, Lane]") -> None:
    if lane := lanes.get(os.getpid()):
        call_soon(lane.loop, lambda: in_background(lane.close()))


def _opened(
    dsn: str | None, prefix: str, namespace: str, pool: Any, min_size: int, max_size: int, *, create: bool = True
) -> tuple[Database, str]:
    url = None if dsn is None else PostgresUrl(dsn)
    if url:
        prefix = _either("table_prefix", url.table_prefix, prefix, "waypost")
        namespace = _either("namespace", url.namespace, namespace, "default")
    return PostgresDatabase(url, prefix, pool, min_size, max_size, create=create), namespace


def _either(name: str, in_url: str | None, given: str, default: str) -> str:
    if in_url is not None and given not in (in_url, default):
        raise ValidationError(f"The DSN has {name}={in_url!r}, and the argument is {given!r}. Give only one of them.")
    return given if in_url is None else in_url


def open_postgres(url: str, *, create: bool = True) -> Store:
    return Store(*_opened(url, "waypost", "default", None, 1, 5, create=create))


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
    ) -> None:
        super().__init__(*_opened(dsn, table_prefix, namespace, pool, pool_min_size, pool_max_size))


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
