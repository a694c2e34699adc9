"""Connections to Postgres on one event loop: opening them, and trying again when one is lost."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import asyncpg

from waypost.errors import WaypostError, WorkflowStoreError
from waypost.stores.database import Operation
from waypost.stores.postgres.transaction import PostgresTransaction, set_up
from waypost.stores.postgres.url import PostgresUrl

T = TypeVar("T")

CONNECT_SECONDS = 5
REPLY_SECONDS = 30  # For a statement that has no reason to be slow.
OUTAGE_SECONDS = 60  # For how long a server that has answered before is tried again.
STALL_SECONDS = 10  # For how long a client may leave its transaction waiting, with rows locked.

_MARK = int.from_bytes(b"WAYP")  # Every writing transaction holds an advisory lock of this class.
_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_WRITE = """BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = {idle_ms}; SET LOCAL lock_timeout = {lock_ms};
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock({mark}, {number})"""

# The server's idle timeout misses a client that was paused in the middle of a statement.
_END_STALLED = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND state = 'active' AND wait_event_type = 'Client'
    AND state_change < now() - make_interval(secs => $1)
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {_MARK} AND objsubid = 2)"""

FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_PASSING = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    asyncpg.CannotConnectNowError,
    asyncpg.TooManyConnectionsError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.TransactionRollbackError,  # Deadlocks among them.
    asyncpg.LockNotAvailableError,
    asyncpg.InternalClientError,  # What asyncpg makes of a server's farewell on an idle connection.
)


@dataclass(slots=True)
class Server:
    """Where a store is, and what has been learnt of it."""

    url: PostgresUrl | None
    label: str
    prefix: str
    min_size: int
    max_size: int
    create: bool
    reached: bool = False
    pooled: bool = False  # Behind a pooler, such as PgBouncer, a session and its prepared statements are not ours.

    async def connect(self, *_: object, **__: object) -> "asyncpg.Connection[Any]":
        assert self.url
        pooled = self.pooled
        try:
            connection: asyncpg.Connection[Any] = await asyncpg.connect(
                self.url.for_asyncpg(),
                timeout=CONNECT_SECONDS,
                statement_cache_size=0 if pooled else 200,
                max_cached_statement_lifetime=0,
            )
        except (ValueError, OverflowError) as error:
            raise WorkflowStoreError(f"The DSN of the store {self.label} is wrong: {error}") from None
        try:
            if pooled or not await _is_pooled(connection):
                return connection
        except BaseException:
            connection.terminate()
            raise
        connection.terminate()
        self.pooled = True
        return await self.connect()


class Pool:
    """The caller's asyncpg pool, or else one of its own, opened on first use."""

    def __init__(self, server: Server, given: Any = None) -> None:
        self.server = server
        self._given = given
        self._pool = given
        self._ready = False
        self._spare: Any = None
        self._acquiring = 0
        self._opening: asyncio.Task[None] | None = None
        self._anchor: asyncio.TimerHandle | None = None

    async def read(self, operation: Operation[T]) -> T:
        async def read(connection: Any) -> T:
            await connection.execute(_READ, timeout=REPLY_SECONDS)
            result = await operation(PostgresTransaction(connection, self.server.prefix))
            await connection.execute("COMMIT", timeout=REPLY_SECONDS)
            return result

        return await self.run(read)

    async def write(self, operation: Operation[T], *, repeated: bool = False) -> T:
        # Each try takes the same lock, and so waits for one before it that the server is still committing.
        number, tries = secrets.randbits(31), 0

        async def write(connection: Any) -> T:
            nonlocal repeated, tries
            tries += 1
            await connection.execute(_begin(number, tries), timeout=REPLY_SECONDS)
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

    async def run(self, use: Callable[[Any], Awaitable[T]]) -> T:
        """Call `use` with a connection; and again with another, for as long as the failure may pass."""
        give_up_at, pause, blocked, renewed = math.inf, 0.01, False, False
        while True:
            try:
                if not self._ready:
                    await self._open()
                async with self._connection() as connection:
                    if blocked:
                        await _end_stalled_clients(connection)
                    return await use(connection)
            except FAILURES as error:
                if isinstance(error, asyncpg.ReadOnlySQLTransactionError) and not (renewed or self._given):
                    renewed = True
                    await self._renew()
                    continue
                give_up_at = min(give_up_at, time.monotonic() + OUTAGE_SECONDS)
                if not (self.server.reached and isinstance(error, _PASSING) and time.monotonic() < give_up_at):
                    raise self._described(error) from error
                blocked = isinstance(error, asyncpg.LockNotAvailableError)
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)

    async def listen(self, wake: Callable[[], None]) -> None:
        """Until cancelled. Whatever is wrong, the listener's own next query will meet and report."""
        if self._given and self._given.get_max_size() < 2:
            return  # Its one connection is needed for the work.
        while True:
            with contextlib.suppress(*FAILURES, WorkflowStoreError):
                connection = await (self._given.acquire() if self._given else self.server.connect())
                try:
                    await self._listen_on(connection, wake)
                finally:
                    _discard(connection)
            await asyncio.sleep(0.5)

    async def _listen_on(self, connection: Any, wake: Callable[[], None]) -> None:
        lost = asyncio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        if not await _is_pooled(connection):
            await connection.add_listener(f"{self.server.prefix}_work", lambda *_: wake())
        wake()  # For what was announced while nobody listened.
        while not lost.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STALL_SECONDS):
                    await lost.wait()
            # Workers pass over locked runs, and so would never meet a stalled client. This also tests the connection.
            await _end_stalled_clients(connection)

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator[Any]:
        connection = await self._acquire()
        try:
            yield connection
        except WaypostError:
            try:
                await connection.execute("ROLLBACK", timeout=REPLY_SECONDS)
            except FAILURES:
                _discard(connection)
            raise
        except BaseException as error:
            was_open = _is_open(connection)
            _discard(connection)  # Its state is unknown, and a session that began read-only would stay so.
            if not was_open and isinstance(error, asyncpg.InterfaceError):
                raise ConnectionError("the connection was closed") from error
            raise
        finally:
            await self._release(connection)

    async def _acquire(self) -> Any:
        spare, self._spare = self._spare, None
        if spare is not None:
            if _is_open(spare):
                return spare
            await self._pool.release(spare)
        self._acquiring += 1
        try:
            return await self._pool.acquire()
        finally:
            self._acquiring -= 1

    async def _release(self, connection: Any) -> None:
        """One of its own is kept at hand, since passing through the pool costs as much as a query."""
        wanted = self._given is None and self.server.min_size and self._spare is None and not self._acquiring
        if wanted and _is_open(connection):
            self._spare = connection
            return
        with contextlib.suppress(*FAILURES):  # The work is done, or has an error of its own.
            await self._pool.release(connection)

    async def _renew(self) -> None:
        """A session stays read-only after the database is mended, or another server has become the primary."""
        await self._pool.expire_connections()
        spare, self._spare = self._spare, None
        if spare is not None:
            await self._pool.release(spare)

    async def _open(self) -> None:
        """Callers that come together share one try, and so its failure."""
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._set_up())
        await self._opening

    async def _set_up(self) -> None:
        server = self.server
        if self._pool is None:
            pool = asyncpg.create_pool(
                min_size=server.min_size, max_size=server.max_size, connect=server.connect, reset=_leave_as_it_is
            )
            try:
                await pool
            except BaseException:
                pool.terminate()
                raise
            self._pool = pool
            # The loop keeps the connections alive. Collected in a forked child, they would end the parent's sessions.
            self._anchor = asyncio.get_running_loop().call_at(math.inf, self.terminate)
        async with self._connection() as connection:
            await connection.execute(_begin(secrets.randbits(31), 1), timeout=REPLY_SECONDS)
            server.reached = True
            tx = PostgresTransaction(connection, server.prefix)
            await set_up(tx, server.label, create=server.create)
            await tx.commit()
        self._ready = True

    def terminate(self) -> None:
        if self._anchor:
            self._anchor.cancel()
            self._pool.terminate()

    def _described(self, error: Exception) -> WorkflowStoreError:
        label, cause = self.server.label, (str(error) or "no answer in time").rstrip(".")
        if not self.server.reached:
            return WorkflowStoreError(f"The store {label} cannot be reached: {cause}. Check the DSN and the server.")
        if isinstance(error, asyncpg.DuplicateTableError):
            return WorkflowStoreError(f"{label} is not a Waypost store: {cause}. Choose another table_prefix.")
        return WorkflowStoreError(f"The store {label} failed: {cause}. Once that is mended, its runs can continue.")


def _begin(number: int, tries: int) -> str:
    """An operation that was cut off for thinking too long gets longer the next time."""
    stall_ms = int(STALL_SECONDS * 1000)
    return _WRITE.format(idle_ms=stall_ms * tries**2, lock_ms=stall_ms, mark=_MARK, number=number)


async def _is_pooled(connection: Any) -> bool:
    """A pooler makes up the process id that it reports."""
    sql = f"SELECT WHERE pg_backend_pid() <> {connection.get_server_pid()}"
    return bool(await connection.execute(sql, timeout=REPLY_SECONDS) == "SELECT 1")


async def _end_stalled_clients(connection: Any) -> None:
    await connection.execute(_END_STALLED, STALL_SECONDS, timeout=REPLY_SECONDS)


def _is_open(connection: Any) -> bool:
    with contextlib.suppress(asyncpg.InterfaceError):  # A pool takes a closed connection back by itself.
        return not connection.is_closed()
    return False


def _discard(connection: Any) -> None:
    with contextlib.suppress(asyncpg.InterfaceError):
        connection.terminate()


async def _leave_as_it_is(connection: object) -> None:
    """Nothing here changes a session, so the round trip that resets one is spared."""
