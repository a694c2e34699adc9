"""Creating a child run, and finding the run that does its work after its parent was retried or forked."""

import contextlib
import hashlib
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from waypost.calls.children import Lineage, StartOptions
from waypost.errors import ValidationError, WorkflowConflictError, WorkflowRunNotFoundError
from waypost.history import transitions
from waypost.history.checkpoint import FINISHED
from waypost.history.children import was_cancelled_with_parent
from waypost.history.records import Header, StartingCall
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue, copy
from waypost.runtime import events
from waypost.runtime.answers import Response, amend
from waypost.runtime.checking import children_met
from waypost.runtime.driving.setup import Setup
from waypost.runtime.operations import Operations, as_state, given_state, new_run
from waypost.scheduler import commands
from waypost.stores import children as reading
from waypost.stores.children import Head
from waypost.stores.journal import Outdated
from waypost.stores.store import Store

Value = TypeVar("Value")


def _id_from(*parts: object) -> str:
    return f"wf_{hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()}"


class ChildRequest(Generic[Value]):
    """`setup` is the child's workflow on its parent's store."""

    def __init__(self, setup: Setup, store: Store, parent: Header, detached: bool, options: StartOptions) -> None:
        if parent.thread_id is not None and options.get("thread_id") == parent.thread_id:
            raise ValidationError(
                f"A child cannot use its parent's thread {parent.thread_id!r}, where it would wait for the parent to "
                "end. Give it a thread of its own, or call the workflow in the same run."
            )
        self.name, self.detached = setup.plan.name, detached
        self._setup, self._store, self._parent, self._options = setup, store, parent, options
        self._operations = Operations(setup)
        self._new: Run | None = (new := self._new_run())
        stated = as_state(setup.plan, options.get("state"), "state")
        given = {"prompt": new.header.prompt, "key": new.header.idempotency_key, "thread": new.header.thread_id}
        self.inputs: JsonObject = given_state(setup, options.get("session"), stated) | {
            f"({name})": value for name, value in given.items() if value is not None
        }

    def _new_run(self) -> Run:
        options, parent = self._options, self._parent
        return new_run(
            self._setup,
            session=options.get("session"),
            prompt=options.get("prompt"),
            parent_run_id=parent.run_id,
            idempotency_key=options.get("idempotency_key"),
            metadata=options.get("metadata"),
            state=options.get("state"),
            thread_id=options.get("thread_id"),
            priority=options.get("priority", parent.priority),
            tenant=options.get("tenant", parent.tenant),
            timeout_ms=options.get("timeout_ms"),
        )

    def load(self, value: JsonValue) -> Value:
        body = self._setup.plan.body
        loaded: Value = body.signature.result.load(value, f"The result of {self.name}") if body else copy(value)
        return loaded

    async def drive(self, run_id: str, deps: Any) -> None:
        listening = events.listener.set(None)  # It is no part of its parent's stream.
        try:
            with contextlib.suppress(WorkflowConflictError, WorkflowRunNotFoundError):  # Another process has it.
                response = Response.of(None, None, approved=True, reason=None, by=None)
                await Operations(self._setup, deps).resume(run_id, response)
        finally:
            events.listener.reset(listening)

    # Creating

    async def create(self, key: str, start: StartingCall) -> tuple[str, bool]:
        run_id, new = _id_from(key), self._new or self._new_run()
        self._new = None
        # On a thread, a repeated start would take the child itself for the run that it must reject or supersede.
        if new.header.thread_id is not None and await self._is_taken(run_id):
            return run_id, True
        if new.header.thread_id is not None and not self.detached:
            await self._check_thread(new.header.thread_id)
        stored = await self._queue(new, run_id, start, transitions.START, self._options.get("if_busy", "queue"))
        if stored and stored.run_id != run_id:
            await self._check_not_above(stored)
        return (stored or new).run_id, stored is not new

    async def _check_not_above(self, keyed: Run) -> None:
        """The child's idempotency key belongs to this run, or to its retry if it has one."""
        child_id, _ = await self._latest(keyed.run_id)
        above_id: str | None = self._parent.run_id
        while above_id and (above := await self._head(above_id)):
            if (await self._latest(above_id))[0] == child_id:
                whose = "its parent" if above_id == self._parent.run_id else "which it descends from"
                raise ValidationError(
                    f"A child cannot have the idempotency key {keyed.header.idempotency_key!r} of run {above_id}, "
                    f"{whose}, since that run would then wait for itself. Give it a key of its own, or none."
                )
            above_id = above.parent_id

    async def _check_thread(self, thread_id: str) -> None:
        below: Header | Head = self._parent
        above_id = self._parent.parent_run_id
        while above_id and below.tie == "attached" and (above := await self._head(above_id)):
            if above.thread_id == thread_id:
                raise ValidationError(
                    f"A child cannot use the thread {thread_id!r} of run {above_id}, which it descends from, since "
                    "each would wait for the other. Give it a thread of its own, or detach it and do not wait for it."
                )
            below, above_id = above, above.parent_id

    async def _queue(self, new: Run, run_id: str, start: StartingCall, kind: str, if_busy: Any = "queue") -> Run | None:
        """The run that is now stored under that id or under its idempotency key, or None if its id was taken."""
        tie = "detached" if self.detached else "attached"
        new.header = replace(new.header, run_id=run_id, parent_run_id=self._parent.run_id, tie=tie, started_by=start)
        start_at_ms = None if new.nodes else self._options.get("start_at_ms")
        with contextlib.suppress(Outdated):
            return await self._operations.enqueue(new, kind, start_at_ms, if_busy)
        return None

    # After a retry or a fork of the parent

    async def successor(self, lineage: Lineage, *, retry_failed: bool) -> str:
        """A completed child stays, as does one that somebody cancelled on purpose.

        One that was cancelled with its parent goes on as a retry, and with `retry_failed` so does one that failed, once
        for each attempt of the parent's. A fork leaves its source's attached children alone, and forks them instead.
        """
        own_id = _id_from(lineage.key)
        is_own = not lineage.forked or await self._is_taken(own_id)
        run_id, head = await self._latest(own_id if lineage.forked and is_own else lineage.run_id)
        if head is None:
            return run_id if is_own or not retry_failed else (await self.create(lineage.key, lineage.start))[0]
        if head.status == "completed" or (head.status == "failed" and not retry_failed):
            return run_id
        if head.status == "cancelled" and not await self._ended_with_parent(run_id):
            return run_id
        if not is_own and head.tie == "attached":
            return await self._fork(run_id, own_id, lineage.start)
        retry_id = _id_from(lineage.key, self._parent.run_id, lineage.attempt)
        is_of_this_attempt = run_id == retry_id or (head.parent_id == self._parent.run_id and lineage.attempt == (1, 1))
        if head.status not in FINISHED or is_of_this_attempt:
            return run_id
        try:
            retry = await self._operations.retry(run_id, cancelled_too=True)
            return (await self._queue(retry, retry_id, lineage.start, transitions.RETRY) or retry).run_id
        except WorkflowConflictError:  # It must not be retried, so its failure stands.
            return run_id

    async def _fork(self, run_id: str, own_id: str, start: StartingCall) -> str:
        source = await self._store.journal.load(run_id)
        if source.nodes:
            try:
                fork = await self._operations.fork(run_id, None, {}, None)
            except WorkflowConflictError:  # It must not be forked, so its failure stands.
                return run_id
            await self._queue(fork, own_id, start, transitions.FORK)
        else:  # It has not begun. Its key and its thread are the source's.
            new = self._new_run()
            new.header = replace(new.header, idempotency_key=None, thread_id=None)
            await self._queue(new, own_id, start, transitions.START)
        return own_id

    async def _latest(self, run_id: str) -> tuple[str, Head | None]:
        while (head := await self._head(run_id)) and head.retried_as:
            run_id = head.retried_as
        return run_id, head

    async def _head(self, run_id: str) -> Head | None:
        return await self._store.database.read(lambda tx: reading.head(tx, self._store.namespace, run_id))

    async def _is_taken(self, run_id: str) -> bool:
        return await self._store.database.read(lambda tx: reading.is_taken(tx, self._store.namespace, run_id))

    async def _ended_with_parent(self, run_id: str) -> bool:
        return was_cancelled_with_parent(await self._store.journal.load(run_id))

    async def cancel(self, lineage: Lineage, reason: str | None) -> None:
        journal = self._store.journal
        with contextlib.suppress(WorkflowRunNotFoundError):
            child = await journal.load(await self.successor(lineage, retry_failed=False))
            await amend(journal, child, lambda ledger: commands.cancel(ledger, reason))


async def undo_children(setup: Setup, run_id: str, deps: Any) -> None:
    """For a run that has failed or been cancelled: carry out the undos of its descendants that no worker serves.

    Their code is learnt by replaying the functions that started them.
    """
    store = setup.storage.store
    if not isinstance(store, Store):
        return
    if not (run_ids := await store.database.read(lambda tx: reading.unserved(tx, store.namespace, run_id))):
        return
    run = await store.journal.load(run_id)
    if run.header.definition_digest != setup.plan.digest:
        return
    met = await children_met(store, run, setup.plan, deps)
    async for child_id, child in reading.load_each(store, run_ids):
        request = child and (met.by_id.get(child_id) or met.inherited.get(child.header.workflow_name))
        if child and request and was_cancelled_with_parent(child):
            if child.ending and child.header.definition_digest == request._setup.plan.digest:
                await request.drive(child_id, deps)
            await undo_children(request._setup, child_id, deps)
