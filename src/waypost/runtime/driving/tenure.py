"""One process's ownership of one run: its lease, the run as it was last loaded, and the commits made under both."""

import asyncio
import contextlib
import enum
from collections.abc import Awaitable, Callable

from waypost import clock
from waypost.errors import WaypostError, WorkflowRunNotFoundError
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change, encode_changes
from waypost.history.records import Owner
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.shedding import shed
from waypost.runtime.driving.bell import Bell
from waypost.runtime.driving.setup import Setup
from waypost.runtime.driving.storage import Holding
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.spent import looks_back, spent
from waypost.stores.commit import Commit
from waypost.stores.journal import lease_lost
from waypost.stores.protocols import WorkflowExecutionLease

_SECOND_TRY_SECONDS = 5
WHOLE_TRANSITIONS = 1000  # A shorter run sheds nothing.
SHEDDING_BYTES = 16 * 1024  # Of the log, between one shedding and the next.


class Standing(enum.Enum):
    LEASED = enum.auto()  # It has the lease, but the run's log does not name it yet.
    ESTABLISHED = enum.auto()
    RELEASED = enum.auto()  # Its last commit gave the lease back.


class Tenure:
    ledger: Ledger

    def __init__(self, setup: Setup, lease: WorkflowExecutionLease, bell: Bell) -> None:
        self.lease = lease
        self.owner = Owner(lease.owner_id, lease.fencing_token)
        self.standing = Standing.LEASED
        self.committed = -1  # The run's sequence in the store, as far as this owner knows.
        self.before_commit: Callable[[], Awaitable[None]] | None = None
        self._setup, self._storage = setup, setup.storage
        self._bell = bell
        self._holding: Holding | None = None
        self._written_bytes = 0
        self._next_look_bytes = 0  # Having found nothing to shed, it looks again when the log has doubled.

    def hold(self) -> None:
        """Have the lease renewed, and the run watched, from now on."""
        setup = self._setup
        self._holding = Holding(
            self.lease,
            setup.lease_ttl_ms,
            setup.lease_heartbeat_ms,
            asyncio.get_running_loop(),
            lambda: 2**62 if self.standing is Standing.LEASED else self.ledger.run.sequence,
            self._bell.note_change,
            self._bell.note_loss,
        )
        self._storage.hold(self._holding)

    async def load(self, at_hand: Run | None) -> int:
        """Begin a new ledger on the run as it is now. Return how many changes others have made meanwhile."""
        run_id, was_established = self.lease.run_id, self.standing is not Standing.LEASED
        try:
            run = at_hand or await self._storage.journal.load_working(run_id)
            if run.shed and looks_back(self._setup.plan):  # It has been given a retry policy since.
                run = await self._storage.journal.load(run_id)
        except WorkflowRunNotFoundError:
            if was_established:
                raise lease_lost(run_id) from None
            raise
        missed = run.sequence - self.committed if self.committed >= 0 else 0
        self.ledger, self.committed = Ledger(run, clock.now_ms()), run.sequence
        if run.owner == self.owner:
            self.standing = Standing.ESTABLISHED
        elif was_established:
            raise lease_lost(run_id)
        return missed

    async def commit(self) -> list[Change]:
        """Store the ledger's changes, and return them."""
        storage, plan, run, changes = self._storage, self._setup.plan, self.ledger.run, self.ledger.take()
        commit = Commit.of(run, changes)
        if run.sequence >= WHOLE_TRANSITIONS and run.status not in FINISHED:
            self._shed(run, commit)
        if commit.previous < 0:
            commit.definition = plan.digest, plan.shape
        if storage.fenced:
            commit.lease, commit.releases = self.lease, not run.owned
        elif not await storage.holds(self.lease):
            raise lease_lost(run.run_id)
        if self.before_commit:
            await self.before_commit()
        try:
            await storage.journal.commit(commit)
        except asyncio.CancelledError:
            if commit.previous < 0 and commit.lease:
                # A run's first commit takes the lease, and could still land after `end` has given that back. So it
                # is sent again: once the store has answered the second, the first is no longer on its way.
                with contextlib.suppress(WaypostError, TimeoutError):
                    await asyncio.wait_for(storage.journal.commit(commit), _SECOND_TRY_SECONDS)
            raise
        self.committed = commit.sequence
        self.standing = Standing.RELEASED if commit.releases else Standing.ESTABLISHED
        if self._holding is None and run.owned:
            self.hold()
        return changes

    def _shed(self, run: Run, commit: Commit) -> None:
        """Now and then, drop the spent laps and visits, and store what is left for the next load to start from."""
        recall = self._storage.journal.recall
        worth_bytes = run.snapshot_bytes // 2 if run.shed else 0  # A large state is not stored again for a few laps.
        self._written_bytes += len(commit.data)
        ends_long_stint = not run.owned and self._written_bytes >= SHEDDING_BYTES  # Then the next owner folds nothing.
        stride_bytes = 0 if ends_long_stint else SHEDDING_BYTES
        if recall is None or run.log_bytes < max(stride_bytes, worth_bytes, self._next_look_bytes):
            return
        if found := spent(run, self._setup.plan, commit.changes):
            shed(run, found)
            run.recall = recall
            commit.add_snapshot(run, encode_changes([Replay(run).whole()]))
        self._next_look_bytes = 2 * run.log_bytes

    async def end(self) -> None:
        if self._holding:
            self._storage.drop(self._holding)
            self._holding = None
        if self.standing is not Standing.RELEASED:
            await self._storage.release(self.lease)
