"""What a store and a lease manager must do, as test classes for pytest with pytest-asyncio.

Subclass one, and give it the fixture that it names:

    class TestMyStore(CheckpointStoreContract):
        @pytest.fixture
        def store(self, tmp_path):
            return MyStore(tmp_path)
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Iterable
from typing import Any

import pytest

from waypost.definition.steps import WorkflowStep
from waypost.errors import WorkflowConflictError
from waypost.history import transitions
from waypost.history.checkpoint import (
    FINISHED,
    WorkflowCheckpoint,
    WorkflowInterrupt,
    WorkflowNodeCheckpoint,
    WorkflowTransition,
    workflow_checkpoint_to_json,
)
from waypost.stores.protocols import (
    CheckpointStorage,
    WorkflowCheckpointStore,
    WorkflowExecutionLease,
    WorkflowLeaseManager,
)
from waypost.workflows.actions import fork_workflow, resume_workflow
from waypost.workflows.builder import WorkflowBuilder

_RIVALS = 8
_ALIKE_NAMES = ("run", "RUN", "run ", "r_n", "r%", "run'; --", 'run"', "run\\", "../run", "<b>run", "rün 🧭", "run@0")
_AWKWARD_VALUES = {
    "z": "before a, since order counts",
    "a": [1, 1.0, True, None, -0.0, 1e300, 2**80],
    "text": "NUL \0, quotes ' \", \\u0000, %s, Zoë 🧭",
    "\0": {"": [[], {}]},
}


def _checkpoint(sequence: int = 0, run_id: str = "run", **fields: Any) -> WorkflowCheckpoint:
    state = {"log": list(range(sequence))}
    made = WorkflowCheckpoint(f"{run_id}#{sequence}", run_id, "flow", "1", "digest", sequence, state=state)
    return dataclasses.replace(made, **fields)


def _awkward_checkpoint() -> WorkflowCheckpoint:
    return _checkpoint(
        status="suspended",
        session_id="session",
        parent_run_id="parent",
        idempotency_key="key",
        state=_AWKWARD_VALUES,
        nodes={"b": WorkflowNodeCheckpoint("b", "completed", 2, output=[1.0]), "a": WorkflowNodeCheckpoint("a")},
        edge_decisions={"b->a": True},
        ready_nodes=["a"],
        pending_interrupt=WorkflowInterrupt("interrupt", "a", "Why?", {"amount": 1}),
        transition=WorkflowTransition(transitions.INTERRUPT, 2, "a", detail={"phase": "before"}),
        forked_from_run_id="source",
        forked_from_checkpoint_id="source#1",
        resume_values={"b": None},
        created_at_ms=1,
        updated_at_ms=2,
        metadata={"mine": _AWKWARD_VALUES},
    )


def _text(checkpoint: WorkflowCheckpoint | None) -> str | None:
    """`==` would take 1, 1.0 and True for the same, and ignore the order of keys."""
    return workflow_checkpoint_to_json(checkpoint) if checkpoint else None


async def _append_run(store: WorkflowCheckpointStore, *checkpoints: WorkflowCheckpoint) -> list[WorkflowCheckpoint]:
    for each in checkpoints:
        await store.append(each, expected_sequence=each.sequence - 1 if each.sequence else None)
    return list(checkpoints)


async def _save_all(storage: CheckpointStorage, *checkpoints: WorkflowCheckpoint) -> list[WorkflowCheckpoint]:
    for each in checkpoints:
        await storage.save(each)
    return list(checkpoints)


async def _only_winner(tries: Iterable[Awaitable[Any]]) -> Any:
    outcomes = await asyncio.gather(*tries, return_exceptions=True)
    others = [each for each in outcomes if not isinstance(each, WorkflowConflictError)]
    assert len(others) == 1 and not isinstance(others[0], BaseException), f"One must win and all others lose: {others}"
    return others[0]


@pytest.mark.asyncio
class CheckpointStoreContract:
    """For a `WorkflowCheckpointStore`. It needs a fixture `store`, which is empty."""

    async def test_what_was_never_stored_is_not_found(self, store: WorkflowCheckpointStore) -> None:
        await store.append(_checkpoint())
        assert await store.load_latest("other") is None
        assert await store.load_checkpoint("other#0") is None
        assert await store.find_by_idempotency_key("other") is None
        assert await store.list_checkpoints("other") == []

    async def test_a_checkpoint_comes_back_exactly(self, store: WorkflowCheckpointStore) -> None:
        given = _awkward_checkpoint()
        assert _text(await store.append(given)) == _text(given)
        assert _text(await store.load_latest("run")) == _text(given)
        assert _text(await store.load_checkpoint("run#0")) == _text(given)
        assert _text(await store.find_by_idempotency_key("key")) == _text(given)
        assert [_text(each) for each in await store.list_checkpoints("run")] == [_text(given)]

    async def test_values_that_python_takes_for_equal_stay_apart(self, store: WorkflowCheckpointStore) -> None:
        states = [{"a": 1, "b": 0}, {"a": 1.0, "b": 0}, {"a": True, "b": 0}, {"b": 0, "a": True}]
        given = await _append_run(store, *(_checkpoint(number, state=each) for number, each in enumerate(states)))
        assert list(map(_text, await store.list_checkpoints("run"))) == list(map(_text, given))

    async def test_version_1_stays_version_1(self, store: WorkflowCheckpointStore) -> None:
        given = await _append_run(store, _checkpoint(0, schema_version=1), _checkpoint(1))
        assert await store.list_checkpoints("run") == given

    async def test_history_is_ordered_by_sequence_whatever_the_clock(self, store: WorkflowCheckpointStore) -> None:
        given = await _append_run(store, *(_checkpoint(number, updated_at_ms=99 - number) for number in range(12)))
        assert await store.list_checkpoints("run") == given
        assert await store.load_latest("run") == given[-1]
        assert [await store.load_checkpoint(each.checkpoint_id) for each in given] == given

    async def test_a_key_finds_the_latest_of_its_run(self, store: WorkflowCheckpointStore) -> None:
        given = await _append_run(store, *(_checkpoint(number, idempotency_key="key") for number in range(3)))
        await store.append(_checkpoint(0, "other", idempotency_key="other key"))
        assert await store.find_by_idempotency_key("key") == given[-1]

    async def test_names_are_taken_literally(self, store: WorkflowCheckpointStore) -> None:
        for given in await _append_run(store, *(_checkpoint(0, name, idempotency_key=name) for name in _ALIKE_NAMES)):
            assert await store.list_checkpoints(given.run_id) == [given]
            assert await store.load_checkpoint(given.checkpoint_id) == given
            assert await store.find_by_idempotency_key(given.run_id) == given

    async def test_changing_a_checkpoint_changes_nothing_stored(self, store: WorkflowCheckpointStore) -> None:
        given = _checkpoint()
        handed_out = [await store.append(given), await store.load_latest("run"), await store.load_checkpoint("run#0")]
        for each in (given, *handed_out, *await store.list_checkpoints("run")):
            assert each is not None
            each.state["log"].append("changed")
        assert await store.load_latest("run") == _checkpoint()

    @pytest.mark.parametrize(("sequence", "expected"), [(1, None), (1, 0), (0, 0)])
    async def test_a_run_starts_at_0(self, store: WorkflowCheckpointStore, sequence: int, expected: int | None) -> None:
        with pytest.raises(WorkflowConflictError):
            await store.append(_checkpoint(sequence), expected_sequence=expected)
        assert await store.load_latest("run") is None

    @pytest.mark.parametrize(("sequence", "expected"), [(0, None), (2, None), (1, 0), (2, 0), (1, 1), (3, 1), (3, 2)])
    async def test_only_the_next_after_the_latest_is_appended(
        self, store: WorkflowCheckpointStore, sequence: int, expected: int | None
    ) -> None:
        given = await _append_run(store, _checkpoint(0), _checkpoint(1))
        with pytest.raises(WorkflowConflictError):
            await store.append(_checkpoint(sequence, checkpoint_id="new"), expected_sequence=expected)
        assert await store.list_checkpoints("run") == given
        assert await store.load_checkpoint("new") is None

    async def test_a_checkpoint_id_is_used_once(self, store: WorkflowCheckpointStore) -> None:
        first = await store.append(_checkpoint())
        with pytest.raises(WorkflowConflictError):
            await store.append(_checkpoint(1, checkpoint_id="run#0"), expected_sequence=0)
        with pytest.raises(WorkflowConflictError):
            await store.append(_checkpoint(0, "other", checkpoint_id="run#0"))
        assert await store.load_checkpoint("run#0") == await store.load_latest("run") == first
        assert await store.load_latest("other") is None

    @pytest.mark.parametrize("status", sorted(FINISHED))
    async def test_a_finished_run_takes_no_more(self, store: WorkflowCheckpointStore, status: str) -> None:
        given = await _append_run(store, _checkpoint(0), _checkpoint(1, status=status))
        with pytest.raises(WorkflowConflictError):
            await store.append(_checkpoint(2), expected_sequence=1)
        assert await store.list_checkpoints("run") == given

    @pytest.mark.parametrize("sequence", [0, 1])
    async def test_one_of_many_rival_appends_wins(self, store: WorkflowCheckpointStore, sequence: int) -> None:
        before = await _append_run(store, *map(_checkpoint, range(sequence)))
        rivals = [_checkpoint(sequence, checkpoint_id=f"rival {number}") for number in range(_RIVALS)]
        [winner] = await _only_winner(_append_run(store, each) for each in rivals)
        assert await store.list_checkpoints("run") == [*before, winner]

    async def test_one_of_many_runs_gets_a_key(self, store: WorkflowCheckpointStore) -> None:
        rivals = [_checkpoint(0, f"run {number}", idempotency_key="key") for number in range(_RIVALS)]
        winner = await _only_winner(map(store.append, rivals))
        assert await store.find_by_idempotency_key("key") == winner
        assert [each for each in rivals if await store.load_latest(each.run_id)] == [winner]

    async def test_a_workflow_waits_resumes_and_forks(self, store: WorkflowCheckpointStore) -> None:
        flow = (
            WorkflowBuilder("flow")
            .add_step(WorkflowStep("draft", executor=lambda ctx: "Hello", output_key="draft"))
            .add_step(WorkflowStep("send", executor=lambda ctx: f"Sent {ctx.state['draft']}"), after="draft")
            .interrupt_before("send")
            .build(checkpoint_store=store)
        )
        waiting = await flow.run(idempotency_key="key")
        assert waiting.status == "suspended" and waiting.checkpoint
        assert (await flow.run(idempotency_key="key")).run_id == waiting.run_id
        at = waiting.checkpoint.checkpoint_id
        fork = await fork_workflow(flow, waiting.run_id, checkpoint_id=at, state_updates={"draft": "Bye"})
        for run, text in ((waiting, "Sent Hello"), (fork, "Sent Bye")):
            assert (await resume_workflow(flow, run.run_id, interrupt_id=run.interrupts[0].interrupt_id)).text == text


@pytest.mark.asyncio
class CheckpointStorageContract:
    """For a `CheckpointStorage`. It needs a fixture `store`, which is empty."""

    async def test_a_saved_checkpoint_loads_exactly(self, store: CheckpointStorage) -> None:
        given = _awkward_checkpoint()
        assert await store.save(given) == given.checkpoint_id
        assert _text(await store.load(given.checkpoint_id)) == _text(given)
        assert await store.load("other") is None

    async def test_saving_allows_gaps_but_never_goes_back(self, store: CheckpointStorage) -> None:
        given = await _save_all(store, _checkpoint(3), _checkpoint(7))
        for sequence in (0, 5, 7):
            with pytest.raises(WorkflowConflictError):
                await store.save(_checkpoint(sequence, checkpoint_id="new"))
        assert await store.list("run") == given

    async def test_saving_the_same_again_changes_nothing(self, store: CheckpointStorage) -> None:
        given = [_checkpoint(0), _checkpoint(1, status="completed")]
        for each in given * 2:
            assert await asyncio.gather(*map(store.save, [each] * 3)) == [each.checkpoint_id] * 3
        assert await store.list() == given

    async def test_other_content_under_a_used_id_is_refused(self, store: CheckpointStorage) -> None:
        given = await _save_all(store, _checkpoint(state={"a": 1}))
        for other in (_checkpoint(state={"a": True}), _checkpoint(0, "other", checkpoint_id="run#0")):
            with pytest.raises(WorkflowConflictError):
                await store.save(other)
        assert await store.list() == given

    async def test_nothing_is_saved_after_the_finish(self, store: CheckpointStorage) -> None:
        given = await _save_all(store, _checkpoint(status="completed"))
        with pytest.raises(WorkflowConflictError):
            await store.save(_checkpoint(1))
        assert await store.list() == given

    async def test_listing_is_by_run_or_workflow_and_oldest_first(self, store: CheckpointStorage) -> None:
        b0, a0, c0, b1 = await _save_all(
            store, _checkpoint(0, "b"), _checkpoint(0, "a"), _checkpoint(0, "c", workflow_name="%"), _checkpoint(1, "b")
        )
        assert await store.list() == [b0, a0, c0, b1]
        assert await store.list("flow") == [b0, a0, b1]
        assert await store.list("b") == [b0, b1]
        assert await store.list("%") == [c0]
        assert await store.list("other") == []

    @pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 1, 0, 3), (1, 0, 2, 3)])
    async def test_deleting_leaves_all_others_readable(self, store: CheckpointStorage, order: tuple[int, ...]) -> None:
        left = await _save_all(store, _checkpoint(0, "other"), *map(_checkpoint, range(4)))
        for doomed in map(_checkpoint, order):
            assert await store.delete(doomed.checkpoint_id) is True
            assert await store.delete(doomed.checkpoint_id) is False
            assert await store.load(doomed.checkpoint_id) is None
            left.remove(doomed)
            assert await store.list() == [await store.load(each.checkpoint_id) for each in left] == left

    async def test_deleting_never_rewinds_a_run(self, store: CheckpointStorage) -> None:
        given = await _save_all(store, _checkpoint(0), _checkpoint(1))
        with pytest.raises(WorkflowConflictError):
            await store.delete("run#1")
        assert await store.list() == given

    async def test_a_run_that_is_wholly_deleted_frees_its_key(self, store: CheckpointStorage) -> None:
        await store.delete(await store.save(_checkpoint(idempotency_key="key")))
        given = await _save_all(store, _checkpoint(0, "other", idempotency_key="key"))
        assert await store.list() == given


async def _acquired(manager: WorkflowLeaseManager, now_ms: int = 1000, run_id: str = "run") -> WorkflowExecutionLease:
    lease = await manager.acquire(run_id, owner_id="owner", ttl_ms=100, now_ms=now_ms)
    assert lease is not None
    return lease


async def _is_valid(manager: WorkflowLeaseManager, lease: WorkflowExecutionLease, now_ms: int | None = 1000) -> bool:
    return await manager.validate(lease.run_id, token=lease.token, fencing_token=lease.fencing_token, now_ms=now_ms)


@pytest.mark.asyncio
class LeaseManagerContract:
    """For a `WorkflowLeaseManager`. It needs a fixture `lease_manager`, which has no leases."""

    async def test_a_lease_tells_its_owner_and_its_time(self, lease_manager: WorkflowLeaseManager) -> None:
        assert await lease_manager.get("run") is None
        lease = await _acquired(lease_manager)
        assert lease == WorkflowExecutionLease("run", "owner", lease.token, 1, 1000, 1000, 1100)
        assert await lease_manager.get("run") == lease

    async def test_a_lease_keeps_everyone_out_until_it_expires(self, lease_manager: WorkflowLeaseManager) -> None:
        lease = await _acquired(lease_manager)
        for owner_id in ("owner", "rival"):
            assert await lease_manager.acquire("run", owner_id=owner_id, ttl_ms=100, now_ms=1099) is None
        assert await _is_valid(lease_manager, lease, 1099)
        assert not await _is_valid(lease_manager, lease, 1100)
        assert (await _acquired(lease_manager, 1100)).fencing_token == 2

    async def test_a_replaced_owner_can_do_nothing(self, lease_manager: WorkflowLeaseManager) -> None:
        old, new = await _acquired(lease_manager), await _acquired(lease_manager, 1100)
        assert not await _is_valid(lease_manager, old, 1100)
        assert await lease_manager.renew("run", token=old.token, ttl_ms=100, now_ms=1101) is None
        assert await lease_manager.release("run", token=old.token) is False
        assert await lease_manager.get("run") == new

    async def test_validating_needs_both_tokens(self, lease_manager: WorkflowLeaseManager) -> None:
        lease = await _acquired(lease_manager)
        assert not await _is_valid(lease_manager, dataclasses.replace(lease, token="guess"))
        assert not await _is_valid(lease_manager, dataclasses.replace(lease, fencing_token=2))

    async def test_renewing_extends_only_a_live_lease(self, lease_manager: WorkflowLeaseManager) -> None:
        lease = await _acquired(lease_manager)
        renewed = await lease_manager.renew("run", token=lease.token, ttl_ms=200, now_ms=1050)
        assert renewed == dataclasses.replace(lease, renewed_at_ms=1050, expires_at_ms=1250)
        assert await _is_valid(lease_manager, lease, 1249)
        assert await lease_manager.renew("run", token=lease.token, ttl_ms=200, now_ms=1250) is None

    async def test_the_fencing_token_grows_across_releases(self, lease_manager: WorkflowLeaseManager) -> None:
        for count in (1, 2, 3):
            lease = await _acquired(lease_manager)
            assert lease.fencing_token == count
            assert await lease_manager.release("run", token=lease.token) is True
            assert await lease_manager.release("run", token=lease.token) is False
            assert await lease_manager.get("run") is None
            assert not await _is_valid(lease_manager, lease)

    async def test_each_run_has_a_lease_of_its_own(self, lease_manager: WorkflowLeaseManager) -> None:
        leases = [await _acquired(lease_manager, run_id=name) for name in _ALIKE_NAMES]
        assert [await lease_manager.get(name) for name in _ALIKE_NAMES] == leases
        assert {lease.fencing_token for lease in leases} == {1}
        assert await lease_manager.release(leases[0].run_id, token=leases[1].token) is False

    async def test_one_of_many_rivals_gets_the_lease(self, lease_manager: WorkflowLeaseManager) -> None:
        for now_ms in (1000, 2000):  # A new lease, then an expired one.
            tries = [lease_manager.acquire("run", owner_id=f"o{n}", ttl_ms=100, now_ms=now_ms) for n in range(_RIVALS)]
            assert list(filter(None, await asyncio.gather(*tries))) == [await lease_manager.get("run")]

    async def test_without_a_time_it_goes_by_its_own_clock(self, lease_manager: WorkflowLeaseManager) -> None:
        await _acquired(lease_manager)  # It expired in 1970.
        lease = await lease_manager.acquire("run", owner_id="owner", ttl_ms=3_600_000)
        assert lease is not None and not lease.is_expired()
        assert await _is_valid(lease_manager, lease, None)
        assert await lease_manager.acquire("run", owner_id="rival", ttl_ms=100) is None
