"""What a database gives the stores: transactions, in which the shared SQL runs.

That SQL is Postgres's, with tables named `waypost_...` and two functions that each database supplies:
`now_ms()`, its clock, and `owner_is_gone(owner_id)`, true only if it can prove that.
"""

import asyncio
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from waypost.errors import ValidationError
from waypost.history.values import check_name
from waypost.stores.commit import Commit, CommitRow
from waypost.stores.sealing.keyring import Keyring
from waypost.stores.sealing.sealer import CLEAR, Sealer

T = TypeVar("T")
Row = Sequence[Any]

BATCH_BYTES = 2 * 1024 * 1024


class Transaction(Protocol):
    repeated: bool  # The operation ran before, and a lost connection left it unknown whether that committed.
    sealer: Sealer  # All text goes through it, on its way into a table and out again.

    @property
    def format_version(self) -> int:
        """Of the tables as they are stored. Queries are always written for the current format."""

    async def rows(self, sql: str, *args: object) -> Sequence[Row]: ...

    async def execute(self, sql: str, *args: object) -> int:
        """Return how many rows it changed."""

    async def lock(self, name: str) -> None:
        """Lock a name until the transaction ends. It stands in for a row that may not exist yet."""

    async def notify(self) -> None:
        """On commit, wake the listeners: a run may have become claimable."""

    def array(self, values: Iterable[str]) -> object:
        """The argument for `= ANY($n)`."""


# It awaits nothing but the transaction's methods, and may be called on another thread.
Operation = Callable[[Transaction], Awaitable[T]]


def ever_true(operation: Operation[bool]) -> Operation[bool]:
    """Wrap an operation that removes something and returns whether it did.

    After a lost reply it runs again and finds nothing left to remove. The answer must still be True.
    """
    found = False

    async def remembering(tx: Transaction) -> bool:
        nonlocal found
        found = await operation(tx) or found
        return found

    return remembering


async def _format_version(tx: Transaction) -> int:
    return tx.format_version


class Database(ABC):
    label: str  # For messages, so without any password.
    identity: Hashable  # Equal for two that hold the same tables.
    any_loop = True  # Whether it may be used from another event loop than the caller's.

    def __init__(self) -> None:
        self.keyring: Keyring | None = None  # Its store sets it. Leases alone need none.
        self._owner: tuple[int, str] | None = None

    def admitted(self, operation: Operation[T], *, writes: bool) -> Operation[T]:
        """Every operation is wrapped in this, which refuses a process that lacks the store's key."""

        async def checked(tx: Transaction) -> T:
            tx.sealer = await self.keyring.admit(tx, writes=writes) if self.keyring else CLEAR
            return await operation(tx)

        return checked

    def fast_row(self, namespace: str, commit: Commit) -> CommitRow | None:
        """The commit as a row for the fast path, if it can take that. Call it on the committing thread."""
        sealer = self.keyring.likely_sealer if self.keyring else CLEAR
        return commit.as_row(namespace, sealer) if sealer and commit.is_common else None

    @abstractmethod
    def read(self, operation: Operation[T]) -> Awaitable[T]:
        """Run it on one consistent view. A store in an older format is left as it is; see `migrations.older`."""

    @abstractmethod
    def write(self, operation: Operation[T]) -> Awaitable[T]:
        """Run it all or not at all, and return once that is on disk. An older store is migrated first."""

    @abstractmethod
    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        """The hot path: `journal.write_commit`, sharing a transaction with others that wait."""

    @abstractmethod
    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake`, from any thread, when there may be work. Return the function that stops this."""

    async def make_room(self) -> int:
        """Call it before each batch of a long job. Others go first; then it returns how many bytes may be rewritten."""
        await asyncio.sleep(0)
        return BATCH_BYTES

    @abstractmethod
    async def reclaim(self) -> None:
        """Give back the space of deleted rows, and leave nothing of them to be read."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of threads and connections. Using it again opens new ones."""

    async def back_up(self, target: Path) -> None:
        raise ValidationError(f"Only a SQLite store is copied to a file. For {self.label}, use pg_dump or export.")

    async def check(self) -> list[str]:
        """What the database's own check of its files finds wrong."""
        return []

    async def migrate(self) -> int:
        """Bring the store to the current format now, as its first write would. Return the format that it was in."""
        found = await self.read(_format_version)
        await self.write(_format_version)
        return found

    @property
    def home_loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that its connections belong to, if that is the application's."""
        return None

    @property
    def owner_id(self) -> str:
        """The name under which this process holds leases here."""
        if self._owner is None or self._owner[0] != os.getpid():
            self._owner = os.getpid(), f"waypost-{os.getpid()}-{secrets.token_hex(6)}"
        return self._owner[1]


class OnDatabase:
    """One namespace of a database."""

    def __init__(self, database: Database, namespace: str = "default") -> None:
        self.database = database
        self.namespace = check_name(namespace, "namespace")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.database.label!r}, namespace={self.namespace!r})"

    async def close(self) -> None:
        await self.database.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
