"""The journal on a user's own store, which has only the five methods and takes whole checkpoints."""

import contextlib
from collections.abc import Collection, Iterator

from waypost.definition.shape import Shape
from waypost.errors import ValidationError, WaypostError, WorkflowConflictError, WorkflowStoreError
from waypost.history.checkpoint import (
    WorkflowCheckpoint,
    stored_checkpoint,
    stored_payload,
)
from waypost.history.format import decode_changes
from waypost.history.records import Header
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.snapshot import from_checkpoint
from waypost.stores.commit import Commit
from waypost.stores.journal import KeyTaken, Outdated
from waypost.stores.protocols import WorkflowCheckpointStore
from waypost.stores.runs import Decision, no_such_checkpoint, no_such_run


class ForeignJournal:
    """A commit becomes one append for each change. A crash may come between them, which any checkpoint survives."""

    recall = None

    def __init__(self, store: WorkflowCheckpointStore) -> None:
        self._store = store
        self._label = f"the store {type(store).__name__}"

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except WaypostError:
            raise
        except Exception as error:
            raise WorkflowStoreError(f"The store {type(self._store).__name__} failed: {error!r}") from error

    async def load(self, run_id: str) -> Run:
        with self._calling():
            checkpoint = await self._store.load_latest(run_id)
        if checkpoint is None:
            raise no_such_run(run_id, self._label)
        return _as_run(checkpoint)

    load_working = load

    async def load_at(self, checkpoint_id: str) -> Run:
        with self._calling():
            checkpoint = await self._store.load_checkpoint(checkpoint_id)
        if checkpoint is None:
            raise no_such_checkpoint(checkpoint_id)
        return _as_run(checkpoint)

    async def find(self, idempotency_key: str) -> str | None:
        with self._calling():
            checkpoint = await self._store.find_by_idempotency_key(idempotency_key)
        return checkpoint.run_id if checkpoint else None

    async def commit(self, commit: Commit) -> None:
        run_id, key = commit.run_id, commit.header.idempotency_key
        if commit.header.thread_id is not None:
            await self.thread_state(commit.header)
        if brought := next((each for each in commit.attachments if each.content is not None), None):
            raise ValidationError(f"{brought!r} needs a built-in store; {self._label} has no place for its bytes.")
        replay = Replay(await self.load(run_id) if commit.previous >= 0 else None)
        if replay.sequence != commit.previous:
            raise Outdated(f"Run {run_id} has moved on from sequence {commit.previous}.", run_id=run_id)
        for change in decode_changes(commit.data, run_id):
            expected = replay.sequence if replay.sequence >= 0 else None
            replay.apply(change)
            try:
                with self._calling():
                    await self._store.append(replay.checkpoint(), expected_sequence=expected)
            except WorkflowConflictError as conflict:
                if expected is None and key is not None and (holder := await self.find(key)):
                    raise KeyTaken(str(conflict), run_id=holder) from None
                if expected is None or (await self.load(run_id)).sequence == expected:
                    raise  # Nobody else wrote, so deciding again would not help.
                raise Outdated(str(conflict), run_id=run_id) from None

    async def amend(self, run: Run, decide: Decision) -> Run:
        while True:
            latest = await self.load(run.run_id)
            with contextlib.suppress(Outdated):
                if changes := decide(latest):
                    await self.commit(Commit.of(latest, changes))
                return latest

    async def sequences(self, run_ids: Collection[str]) -> dict[str, int]:
        with self._calling():
            latest = [await self._store.load_latest(run_id) for run_id in run_ids]
        return {checkpoint.run_id: checkpoint.sequence for checkpoint in latest if checkpoint}

    async def shape(self, digest: str) -> Shape | None:
        return None

    async def define(self, digest: str, shape: Shape) -> None:
        """It has nowhere to keep one."""

    async def check_thread_unmoved(self, header: Header) -> None:
        await self.thread_state(header)

    async def stopped_turns(self, header: Header) -> list[str]:
        return []

    async def thread_state(self, header: Header) -> None:
        raise ValidationError(f"thread_id needs a built-in store; {self._label} cannot look up a thread's runs.")


def _as_run(checkpoint: WorkflowCheckpoint) -> Run:
    """Through a copy, since the store may hand out the very object that it keeps."""
    return from_checkpoint(stored_checkpoint(stored_payload(checkpoint)))
