"""What a database gives the stores: transactions, in which the shared SQL runs.

That SQL is Postgres's, with tables named `waypost_...` and two functions that each database supplies:
`now_ms()`, its clock, and `owner_is_gone(owner_id)`, true only if it can prove that.
"""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from waypost.errors import WorkflowStoreError
from waypost.history.values import check_name

if TYPE_CHECKING:
    from waypost.stores.journal import Commit

FORMAT_VERSION = 1

T = TypeVar("T")
Row = Sequence[Any]


class Transaction(Protocol):
    repeated: bool  # The operation ran before, and a lost connection left it unknown whether that committed.

    async def rows(self, sql: str, *args: object) -> Sequence[Row]: ...

    async def execute(self, sql: str, *args: object) -> int:
        """Return how many rows it changed."""

    async def lock(self, name: str) -> None:
        """Wait for other transactions that hold this name, for what has no row to lock yet."""

    async def notify(self) -> None:
        """On commit, wake the listeners: a run may have become claimable."""

    def array(self, values: Iterable[str]) -> object:
        """The argument for `= ANY($n)`."""


# It awaits nothing but the transaction's methods, and may be called on another thread.
Operation = Callable[[Transaction], Awaitable[T]]


def ever_true(operation: Operation[bool]) -> Operation[bool]:
    """For one that removes something and says whether it did: repeated, it finds that it has already."""
    found = False

    async def remembering(tx: Transaction) -> bool:
        nonlocal found
        found = await operation(tx) or found
        return found

    return remembering


class Database(ABC):
    label: str  # For messages, so without any password.
    identity: Hashable  # Equal for two that hold the same tables.
    any_loop = True  # Whether it may be used from another event loop than the caller's.

    def __init__(self) -> None:
        self._owner: tuple[int, str] | None = None

    @abstractmethod
    def read(self, operation: Operation[T]) -> Awaitable[T]:
        """Run it on one consistent view."""

    @abstractmethod
    def write(self, operation: Operation[T]) -> Awaitable[T]:
        """Run it all or not at all, and return once that is on disk."""

    @abstractmethod
    def commit(self, namespace: str, commit: "Commit") -> Awaitable[None]:
        """The hot path: `journal.write_commit`, sharing a transaction with others that wait."""

    @abstractmethod
    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake`, from any thread, when there may be work. Return the function that stops this."""

    @abstractmethod
    async def reclaim(self) -> None:
        """Give back the space of deleted rows, and leave nothing of them to be read."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of threads and connections. Using it again opens new ones."""

    @property
    def owner_id(self) -> str:
        """The name under which this process holds leases here."""
        if self._owner is None or self._owner[0] != os.getpid():
            self._owner = os.getpid(), f"waypost-{os.getpid()}-{secrets.token_hex(6)}"
        return self._owner[1]


def check_format(label: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise WorkflowStoreError(
            f"The store {label} is in format {version}, and this Waypost reads up to format "
            f"{FORMAT_VERSION}. Upgrade Waypost."
        )


def schema() -> list[str]:
    """The statements that create the tables."""
    return resources.files(__package__).joinpath("schema.sql").read_text("utf-8").split(";\n")[:-1]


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
