"""Where a Postgres store is, and opening one connection to it."""

import contextlib
import functools
import random
import socket
import ssl
from dataclasses import dataclass
from typing import Any

import asyncpg

from waypost.errors import WorkflowStoreError
from waypost.stores.postgres.parameters import ConnectOptions

CONNECT_SECONDS = 5

FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_WRONG_HOST = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)


@dataclass
class Server:
    options: ConnectOptions | None  # None if the store has only the caller's pool.
    label: str
    prefix: str
    min_size: int
    max_size: int
    create: bool

    # What has been learnt of it:
    reached: bool = False
    pooled: bool = False  # Behind a pooler, such as PgBouncer, the session changes, so statements cannot be cached.
    format_version: int = 0
    writable: bool = False  # `tables.prepare_for_writing` has run.
    has_commit_function: bool = False

    async def connect(self, *_: object, **__: object) -> Any:
        """asyncpg's pool passes its own arguments, which are not needed."""
        assert self.options
        pooled = self.pooled or self.options.pooled
        try:
            connection = await self._connect_to_any(self.options, pooled)
        except (ValueError, OverflowError) as error:
            if not isinstance(error, ssl.SSLError):  # A failed certificate check is a ValueError too.
                raise WorkflowStoreError(f"The DSN of the store {self.label} is wrong: {error}") from None
            raise
        try:
            _set_socket_options(connection, self.options)
            if pooled or not await is_pooled(connection):
                return connection
        except BaseException:
            connection.terminate()
            raise
        connection.terminate()
        self.pooled = True
        return await self.connect()

    async def _connect_to_any(self, options: ConnectOptions, pooled: bool) -> Any:
        seconds = CONNECT_SECONDS if options.timeout is None else options.timeout
        arguments = {"statement_cache_size": 200, "max_cached_statement_lifetime": 0, **options.arguments}
        arguments |= {"timeout": seconds if seconds > 0 else None, "ssl": self._tls_context}
        if pooled:
            arguments["statement_cache_size"] = 0
        addresses = random.sample(options.addresses, len(options.addresses)) if options.shuffles else options.addresses
        kinds = ["standby", "any"] if options.session_kind == "prefer-standby" else [options.session_kind]
        *earlier, last = (
            functools.partial(asyncpg.connect, options.dsn(address), target_session_attrs=kind, **arguments)
            for kind in kinds
            for address in addresses
        )
        for connect in earlier:
            with contextlib.suppress(*_WRONG_HOST):
                return await connect()
        return await last()

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext | None:
        return self.options.tls_context() if self.options else None

    def described(self, error: Exception) -> WorkflowStoreError:
        label, cause = self.label, (str(error) or "no answer in time").rstrip(".")
        if not self.reached:
            advice = "Check the DSN and the server."
            if self.options and self.options.binds_channel and (isinstance(error, ssl.SSLError) or "SSL" in cause):
                advice = (
                    "For channel_binding=require, Waypost checks the server's certificate and name instead. "
                    "Name the certificate's authority in sslrootcert=FILE, or remove channel_binding."
                )
            return WorkflowStoreError(f"The store {label} cannot be reached: {cause}. {advice}")
        if isinstance(error, asyncpg.DuplicateTableError):
            return WorkflowStoreError(f"{label} is not a Waypost store: {cause}. Choose another table_prefix.")
        return WorkflowStoreError(f"The store {label} failed: {cause}. Once that is mended, its runs can continue.")


def _set_socket_options(connection: Any, options: ConnectOptions) -> None:
    tcp = connection._transport.get_extra_info("socket")  # asyncpg has no public way to its socket.
    if tcp.family in (socket.AF_INET, socket.AF_INET6):
        for name, option in options.socket_options.items():
            try:
                tcp.setsockopt(*option)
            except (OSError, OverflowError, TypeError) as error:
                raise WorkflowStoreError(f"This system does not take that value of {name}: {error}") from None


async def is_pooled(connection: Any) -> bool:
    """A pooler makes up the process id that it reports."""
    sql = f"SELECT WHERE pg_backend_pid() <> {connection.get_server_pid()}"
    return bool(await connection.execute(sql, timeout=CONNECT_SECONDS) == "SELECT 1")


def is_open(connection: Any) -> bool:
    with contextlib.suppress(asyncpg.InterfaceError):  # A pool takes a closed connection back by itself.
        return not connection.is_closed()
    return False


def discard(connection: Any) -> None:
    with contextlib.suppress(asyncpg.InterfaceError):
        connection.terminate()
