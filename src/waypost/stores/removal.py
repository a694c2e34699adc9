"""Deleting runs from a store that is in use: in short transactions, each of which leaves every run whole or gone."""

from collections.abc import Awaitable, Collection

from waypost.stores import attachments, remains, retention
from waypost.stores.database import Database, Operation, Transaction
from waypost.stores.handover import Handover, heirs_of
from waypost.stores.log import fetch_log
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.retention import Removal, Selection
from waypost.threads import in_thread

_HEAD_BYTES = 24 * 1024  # What deleting a run's head rewrites: a page in each of several indexes.


class Remover:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    async def together(self, choose: Operation[list[str]], *, dry_run: bool) -> Removal:
        """Delete the runs that `choose` returns and locks, all at one moment."""
        run_ids = await self._database.read(choose)
        if dry_run:
            return await self._foresee(run_ids)
        removal = await self._remove(choose, (await self._plan(run_ids))[1])
        await self.finish()
        return removal

    async def prune(self, selection: Selection, *, dry_run: bool) -> Removal:
        if dry_run:
            return await self._foresee(await self._matching(selection))
        removal = await self.remove_matching(selection)
        await self.finish()
        return removal

    def _matching(self, selection: Selection) -> Awaitable[list[str]]:
        return self._database.read(lambda tx: retention.in_order_of_removal(tx, self._namespace, selection))

    async def remove_matching(self, selection: Selection) -> Removal:
        """`finish` must follow."""
        namespace, matching = self._namespace, await self._matching(selection)
        removed, size, done = [], 0, 0
        while done < len(matching):
            room = await self._database.make_room()
            batch, handovers = await self._plan(matching[done : done + room // _HEAD_BYTES + 1], room)
            # Each is chosen again, since it may have changed.
            removal = await self._remove(lambda tx: retention.lock_matching(tx, namespace, selection, batch), handovers)  # noqa: B023
            await self._sweep()
            removed += removal.run_ids
            size, done = size + removal.bytes, done + len(batch)
        return Removal(sorted(removed), size)

    async def compact(self, run_id: str, *, force: bool, dry_run: bool) -> Removal:
        tries: list[Removal] = []

        async def compact(tx: Transaction) -> Removal:
            # After a lost reply it runs again, and finds nothing left if the first try was stored.
            removal = await retention.compact(tx, self._namespace, run_id, force=force, dry_run=dry_run)
            tries.append(tries[-1] if tx.repeated and not removal.bytes else removal)
            return tries[-1]

        if dry_run:  # A write would migrate an older store.
            return await self._database.read(compact)
        removal = await self._database.write(compact)
        await self.finish()
        return removal

    async def finish(self) -> None:
        """Erase all that is left of deleted runs, also of those whose deletion was cut short."""

        async def is_current(tx: Transaction) -> bool:
            return tx.format_version == FORMAT_VERSION

        if await self._database.read(is_current):
            await self._sweep()
            await self._database.reclaim()

    async def _sweep(self) -> None:
        more = await self._database.read(lambda tx: remains.exist(tx, self._namespace))
        while more:
            room = await self._database.make_room()
            more = await self._database.write(lambda tx: remains.sweep(tx, self._namespace, room))  # noqa: B023

    async def _plan(self, run_ids: list[str], room: int = 2**62) -> tuple[list[str], dict[str, Handover]]:
        """The first of these runs whose handovers fit, and those. Working one out is slow, so it holds no lock."""
        heirs = await self._database.read(lambda tx: heirs_of(tx, self._namespace, run_ids))
        handovers: dict[str, Handover] = {}
        for count, run_id in enumerate(run_ids, 1):
            for heir in heirs.get(run_id, ()):
                log = await self._database.read(lambda tx: fetch_log(tx, self._namespace, heir, whole=True))  # noqa: B023
                if log and (handover := await in_thread(Handover.of, log)):
                    handovers[heir] = handover
                    room -= handover.size + _HEAD_BYTES
            if room <= 0:
                return run_ids[:count], handovers
        return run_ids, handovers

    async def _remove(self, choose: Operation[list[str]], handovers: dict[str, Handover]) -> Removal:
        tried: list[str] = []

        async def remove(tx: Transaction) -> list[str]:
            # After a lost reply it runs again, and finds nothing left if the first try was stored.
            if (run_ids := await choose(tx)) or not tx.repeated:
                tried[:] = run_ids
                await retention.remove(tx, self._namespace, run_ids, handovers)
            return sorted(tried)

        run_ids = await self._database.write(remove)
        return Removal(run_ids, await self._size(run_ids))

    async def _foresee(self, run_ids: list[str]) -> Removal:
        handed_over: set[str] = set()
        used = await self._database.read(lambda tx: attachments.used_by(tx, self._namespace, run_ids))
        if used:
            handed_over.update(*(each.attachments for each in (await self._plan(run_ids))[1].values()))
        return Removal(sorted(run_ids), await self._size(run_ids, handed_over), dry_run=True)

    async def _size(self, run_ids: list[str], kept_attachments: Collection[str] = ()) -> int:
        async def size(tx: Transaction) -> int:
            files = await attachments.release(tx, self._namespace, run_ids, keep=kept_attachments, dry_run=True)
            return files + await remains.log_bytes(tx, self._namespace, run_ids)

        return await self._database.read(size) if run_ids else 0
