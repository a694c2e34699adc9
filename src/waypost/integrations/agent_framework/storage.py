"""The framework's `CheckpointStorage` protocol."""

import os
from collections import OrderedDict
from collections.abc import Iterable
from typing import Self, TypeVar

from agent_framework import WorkflowCheckpoint, WorkflowCheckpointException

from waypost.errors import ValidationError, WorkflowStoreError
from waypost.history.values import check_name
from waypost.integrations.agent_framework.codec import Codec
from waypost.integrations.agent_framework.table import Table
from waypost.stores.database import Operation, Transaction, ever_true
from waypost.stores.store import Store
from waypost.stores.urls import open_store

T = TypeVar("T")

_RUNS_AT_HAND = 16


class CheckpointNotSaved(BaseException):
    """A save failed. It is no `Exception`, since the framework would log that and run on with nothing saved."""


class WaypostCheckpointStorage:
    """`store` is a built-in store, or what `open_store` takes; without one, the default store.

    Your own classes in a checkpoint must be in `allowed_checkpoint_types`, as classes or as "module:Class".
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str] | None = None,
        *,
        allowed_checkpoint_types: Iterable[type | str] = (),
    ) -> None:
        if not isinstance(store, Store | str | os.PathLike | None):
            raise ValidationError(f"store must be a built-in store, a path or a URL, not a {type(store).__name__}.")
        self._store = store if isinstance(store, Store) else open_store(store)
        self._owns_store = self._store is not store
        self._codec = Codec(allowed_checkpoint_types)
        self._has_table = False
        self._at_hand: OrderedDict[str | None, bytes] = OrderedDict()  # The newest of each recent run, by its id.

    async def save(self, checkpoint: WorkflowCheckpoint) -> str:
        """Return once it is synced. Under an id that is in use, it takes the other's place."""
        try:
            await self._save(checkpoint)
        except Exception as error:
            raise CheckpointNotSaved(f"A checkpoint of {checkpoint.workflow_name!r} was not saved: {error}") from error
        return checkpoint.checkpoint_id

    async def _save(self, checkpoint: WorkflowCheckpoint) -> None:
        checkpoint_id = check_name(checkpoint.checkpoint_id, "checkpoint_id")
        name = check_name(checkpoint.workflow_name, "workflow_name")
        previous_id, content = checkpoint.previous_checkpoint_id, self._codec.encode(checkpoint)
        previous = self._at_hand.pop(previous_id, None)
        await self._write(lambda tx: self._table(tx).save(checkpoint_id, name, content, previous_id, previous))
        self._at_hand[checkpoint_id] = content
        if len(self._at_hand) > _RUNS_AT_HAND:
            self._at_hand.popitem(last=False)

    async def load(self, checkpoint_id: str) -> WorkflowCheckpoint:
        check_name(checkpoint_id, "checkpoint_id")
        if content := await self._read(lambda tx: self._table(tx).load(checkpoint_id)):
            return self._codec.decode(content)
        raise WorkflowCheckpointException(f"There is no checkpoint {checkpoint_id!r} in {self._store.database.label}.")

    async def get_latest(self, *, workflow_name: str) -> WorkflowCheckpoint | None:
        """The one that was saved last, whatever the clocks said."""
        check_name(workflow_name, "workflow_name")
        content = await self._read(lambda tx: self._table(tx).latest(workflow_name))
        return self._codec.decode(content) if content else None

    async def list_checkpoints(self, *, workflow_name: str) -> list[WorkflowCheckpoint]:
        """In the order of their saving."""
        check_name(workflow_name, "workflow_name")
        return list(map(self._codec.decode, await self._read(lambda tx: self._table(tx).contents(workflow_name))))

    async def list_checkpoint_ids(self, *, workflow_name: str) -> list[str]:
        """In the order of their saving."""
        check_name(workflow_name, "workflow_name")
        return await self._read(lambda tx: self._table(tx).ids(workflow_name))

    async def delete(self, checkpoint_id: str) -> bool:
        """Leave every other readable. Return whether it existed."""
        check_name(checkpoint_id, "checkpoint_id")
        self._at_hand.pop(checkpoint_id, None)
        return await self._write(ever_true(lambda tx: self._table(tx).delete(checkpoint_id)))

    async def close(self) -> None:
        """A store that the caller gave stays open."""
        if self._owns_store:
            await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _table(self, tx: Transaction) -> Table:
        return Table(tx, self._store.namespace)

    async def _read(self, operation: Operation[T]) -> T:
        await self._set_up()
        return await self._store.database.read(operation)

    async def _write(self, operation: Operation[T]) -> T:
        await self._set_up()
        return await self._store.database.write(operation)

    async def _set_up(self) -> None:
        """Where the table is there, this only reads, and so needs no right to create one."""
        if not self._has_table:
            try:
                await self._store.database.read(lambda tx: self._table(tx).probe())
            except WorkflowStoreError:
                await self._store.database.write(lambda tx: self._table(tx).create())
            self._has_table = True
