"""Transactions on one event loop's connections, tried again when a connection is lost or a row stays locked."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import asyncpg

from waypost.errors import WaypostError, WorkflowStoreError
from waypost.stores.database import Operation
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.migrations.older import as_current
from waypost.stores.postgres import tables
from waypost.stores.postgres.server import FAILURES, Server, discard, is_open, is_pooled
from waypost.stores.postgres.transaction import PostgresTransaction
from waypost.stores.postgres.watchdog import READER, WRITER, Marker, SilentConnectionError, WatchedConnection

T = TypeVar("T")

REPLY_SECONDS = 5  # For a statement outside a transaction, which has no reason to be slow.
OUTAGE_SECONDS = 60  # For how long a server that has answered before is tried again.
STALL_SECONDS = 10  # For how long a client may leave its transaction waiting, with rows locked.

# The planner overrates a claim, and would spend far longer compiling it than running it.
_READ = """BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off;
    {hold_format} SELECT pg_advisory_xact_lock({0}, {1})"""
# It must come before the first query, or the view could be older than a migration that this waited for.
_HOLD_FORMAT = "LOCK TABLE {prefix}_format IN ACCESS SHARE MODE;"
_WRITE = """BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL jit = off;
    SET LOCAL idle_in_transaction_session_timeout = {idle_ms}; SET LOCAL lock_timeout = {lock_ms};
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock({0}, {1})"""

# The server's idle timeout misses a client that was paused in the middle of a statement.
_END_STALLED = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND state = 'active' AND wait_event_type = 'Client'
    AND state_change < now() - make_interval(secs => $1)
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {WRITER} AND objsubid = 2)"""

# A wait for a lock ends with one of these: by our lock_timeout, or by a shorter statement_timeout of the server's.
_BLOCKED = (asyncpg.LockNotAvailableError, asyncpg.QueryCanceledError)
_TEMPORARY = (
    *_BLOCKED,
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    asyncpg.CannotConnectNowError,
    asyncpg.TooManyConnectionsError,
    asyncpg.IdleSessionTimeoutError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.TransactionRollbackError,  # Deadlocks among them.
    asyncpg.InternalClientError,  # asyncpg raises it when the server ends an idle connection with a message.
)


class Pool:
    """The caller's asyncpg pool, or else one of its own, opened on first use."""

    def __init__(self, server: Server, given: Any = None) -> None:
        self.server = server
        self._given = given
        self._pool = given
        self._ready = False
        self._shared_tasks: dict[object, asyncio.Task[None]] = {}
        self._anchor: asyncio.TimerHandle | None = None

    async def read(self, operation: Operation[T]) -> T:
        server = self.server

        async def read(connection: WatchedConnection) -> T:
            older = server.format_version < FORMAT_VERSION
            hold_format = _HOLD_FORMAT.format(prefix=server.prefix) if older else ""
            connection.marker = Marker.new(READER)
            await connection.execute(_READ.format(*connection.marker, hold_format=hold_format))
            tx = PostgresTransaction(connection, server.prefix, read_only=True)
            version = await tables.stored_format(tx, server.label) if older else FORMAT_VERSION
            server.format_version = max(server.format_version, version)
            result = await operation(as_current(tx, version, tables.COLLATION))
            await tx.commit()
            return result

        return await self.run(read)

    async def write(self, operation: Operation[T], *, repeated: bool = False) -> T:
        await self.prepare_for_writing()
        return await self._write(operation, repeated=repeated)

    async def prepare_for_writing(self) -> None:
        if not self.server.writable:
            await self._shared(self._migrate)

    async def _migrate(self) -> None:
        server = self.server
        server.has_commit_function = await self._write(lambda tx: tables.prepare_for_writing(tx, server.label))
        server.format_version, server.writable = FORMAT_VERSION, True

    async def _write(self, operation: Callable[[PostgresTransaction], Awaitable[T]], *, repeated: bool = False) -> T:
        # All tries take the same lock, so each waits for an earlier one that the server is still committing.
        marker = Marker.new(WRITER)

        async def write(connection: WatchedConnection) -> T:
            nonlocal repeated
            await _begin_writing(connection, marker)
            tx = PostgresTransaction(connection, self.server.prefix, repeated=repeated)
            result = await operation(tx)
            repeated = True
            await tx.commit()
            return result

        try:
            return await self.run(write)
        except WorkflowStoreError as error:
            if repeated:
                error.add_note("The last write may have been stored. Load the run to see.")
            raise

    async def run(self, use: Callable[[WatchedConnection], Awaitable[T]]) -> T:
        """Call `use` with a connection, and again with another for as long as the failure may be temporary."""
        give_up_at, pause, cut_off, blocked, renewed = math.inf, 0.01, 0, False, False
        while True:
            try:
                if not self._ready:
                    await self._shared(self._set_up)
                async with self._connection(tries=cut_off + 1) as connection:
                    if blocked:
                        await connection.execute(_END_STALLED, STALL_SECONDS)
                    return await use(connection)
            except FAILURES as error:
                # A session stays read-only after the database is mended, or another server has become the primary.
                if isinstance(error, asyncpg.ReadOnlySQLTransactionError) and not (renewed or self._given):
                    renewed = True
                    await self._pool.expire_connections()
                    continue
                give_up_at = min(give_up_at, time.monotonic() + OUTAGE_SECONDS)
                if not (self.server.reached and isinstance(error, _TEMPORARY) and time.monotonic() < give_up_at):
                    raise self.server.described(error) from error
                blocked = isinstance(error, _BLOCKED)
                cut_off += isinstance(error, SilentConnectionError | asyncpg.IdleInTransactionSessionTimeoutError)
                if isinstance(error, SilentConnectionError):
                    await self._pool.expire_connections()  # What silenced one has likely silenced all.
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)

    async def listen(self, wake: Callable[[], None]) -> None:
        """Runs until it is cancelled. It reports no errors, since the worker's own queries meet the same ones."""
        if self._given and self._given.get_max_size() < 2:
            return  # Its one connection is needed for the work.
        while True:
            with contextlib.suppress(*FAILURES, WorkflowStoreError):
                connection = await (self._given.acquire() if self._given else self.server.connect())
                try:
                    await self._listen_on(connection, wake)
                finally:
                    discard(connection)
            await asyncio.sleep(0.5)

    async def _listen_on(self, connection: Any, wake: Callable[[], None]) -> None:
        lost = asyncio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        if not await is_pooled(connection):
            async with asyncio.timeout(REPLY_SECONDS):
                await connection.add_listener(f"{self.server.prefix}_work", lambda *_: wake())
        wake()  # For what was announced while nobody listened.
        while not lost.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STALL_SECONDS):
                    await lost.wait()
            # Workers skip locked runs, so they never wait for a stalled client. This also tests the connection.
            await connection.execute(_END_STALLED, STALL_SECONDS, timeout=REPLY_SECONDS)

    @contextlib.asynccontextmanager
    async def _connection(self, *, tries: int) -> AsyncIterator[WatchedConnection]:
        raw = await self._pool.acquire()
        connection = WatchedConnection(raw, self._inquire, tries)
        try:
            yield connection
        except WaypostError:
            try:
                await connection.execute("ROLLBACK")
            except FAILURES:
                discard(raw)
            raise
        except BaseException as error:
            was_open = is_open(raw)
            discard(raw)  # Its state is unknown.
            if not was_open and isinstance(error, asyncpg.InterfaceError):
                raise ConnectionError("the connection was closed") from error
            raise
        finally:
            with contextlib.suppress(*FAILURES):  # The work is done, or has an error of its own.
                await self._pool.release(raw, timeout=REPLY_SECONDS if self._given else None)

    async def _inquire(self, sql: str, *args: object) -> list[Any]:
        """On a new connection if possible, since those in the pool may all be busy or silent."""
        connection = await (self.server.connect() if self.server.options else self._given.acquire())
        try:
            return list(await connection.fetch(sql, *args))
        finally:
            discard(connection)

    async def _shared(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Callers that arrive together share one try, and its failure."""
        if work not in self._shared_tasks or self._shared_tasks[work].done():
            self._shared_tasks[work] = asyncio.create_task(work())
        await self._shared_tasks[work]

    async def _set_up(self) -> None:
        server = self.server
        if self._pool is None:
            assert server.options
            sizes: dict[str, Any] = {"min_size": server.min_size, "max_size": server.max_size}
            arguments = server.options.pool_arguments | sizes
            pool = asyncpg.create_pool(connect=server.connect, reset=_leave_as_it_is, **arguments)
            try:
                await pool
            except BaseException:
                pool.terminate()
                raise
            self._pool = pool
            # This timer never fires. Through it the loop refers to the connections, so that a forked child's garbage
            # collector cannot close them, which would end the parent's sessions.
            self._anchor = asyncio.get_running_loop().call_at(math.inf, self.terminate)
        async with self._connection(tries=1) as connection:
            server.reached = True
            await _begin_writing(connection, Marker.new(WRITER))
            tx = PostgresTransaction(connection, server.prefix)
            server.format_version = await tables.find_or_create(tx, server.label, create=server.create)
            await tx.commit()
        self._ready = True

    def terminate(self) -> None:
        if self._anchor:
            self._anchor.cancel()
            self._pool.terminate()


async def _begin_writing(connection: WatchedConnection, marker: Marker) -> None:
    """An operation that was cut off for pausing too long between statements gets longer the next time."""
    stall_ms, connection.marker = int(STALL_SECONDS * 1000), marker
    await connection.execute(_WRITE.format(*marker, idle_ms=stall_ms * connection.tries**2, lock_ms=stall_ms))


async def _leave_as_it_is(connection: object) -> None:
    """Nothing here changes a session, so the round trip that resets one is spared."""
