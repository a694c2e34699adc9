"""The way from a worker's steps to followers in other processes."""

import asyncio
import contextlib

import msgspec

from waypost.errors import WorkflowStoreError
from waypost.runtime.events import WorkflowEvent
from waypost.stores import presence
from waypost.stores.store import Store

_RELAY_SECONDS = 0.05


class Relay:
    """Takes what steps emit to the store, in batches, for followers in other processes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, list[WorkflowEvent]] = {}
        self._sending: dict[str, bytes] = {}
        self._heard = asyncio.Event()
        self._in_order = asyncio.Lock()

    def hear(self, event: WorkflowEvent) -> None:
        if event.kind != "transition":
            self._waiting.setdefault(event.run_id, []).append(event)
            self._heard.set()

    async def keep_sending(self) -> None:
        while True:
            await self._heard.wait()
            self._heard.clear()
            await self._send()
            await asyncio.sleep(_RELAY_SECONDS)

    async def catch_up(self, run_id: str) -> None:
        """A step's tokens go before its result, since a follower may leave once it has that."""
        if run_id in self._waiting or run_id in self._sending:
            await self._send()

    async def _send(self) -> None:
        async with self._in_order:
            batches = self._sending = {run_id: msgspec.json.encode(each) for run_id, each in self._waiting.items()}
            self._waiting = {}
            if batches:
                with contextlib.suppress(WorkflowStoreError):  # They are passing news, and no part of any run.
                    await self._store.database.write(lambda tx: presence.publish(tx, self._store.namespace, batches))
            self._sending = {}
