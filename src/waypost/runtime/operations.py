"""Starting, continuing, forking and cancelling runs. All of them end in the same driver."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from msgspec.structs import replace

from waypost import clock
from waypost.definition.agents import AgentSession, new_session_id
from waypost.definition.plan import Plan
from waypost.definition.prompts import Prompt, stored_prompt
from waypost.definition.results import WorkflowRunResult
from waypost.definition.shape import differences
from waypost.definition.typed_state import check_parameters
from waypost.errors import (
    ValidationError,
    WorkflowConflictError,
    WorkflowDefinitionMismatchError,
    WorkflowRunNotFoundError,
    WorkflowStoreError,
)
from waypost.history import transitions
from waypost.history.checkpoint import FINISHED, RESERVED, WorkflowRunStatus
from waypost.history.format import Change
from waypost.history.records import Header
from waypost.history.run import Run
from waypost.history.snapshot import LEASE, checkpoint_id, latest_id, take_snapshot
from waypost.history.values import JsonObject, check_count, check_name, fingerprint
from waypost.runtime import events
from waypost.runtime.answers import Response, amend, optional_object, send_cancel
from waypost.runtime.driving.driver import Driver, can_move, opening
from waypost.runtime.driving.setup import Setup
from waypost.runtime.lost_children import check_children_go_on
from waypost.runtime.results import Exceptions, LazyResult
from waypost.runtime.stopped_turns import check_is_last_turn
from waypost.scheduler import commands, redoing, replays, rewind
from waypost.scheduler.edits import update_state
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.origins import with_origins
from waypost.scheduler.upgrade import upgraded
from waypost.stores.commit import Commit, retry_key
from waypost.stores.journal import KeyTaken, RetryDeleted
from waypost.stores.protocols import WorkflowExecutionLease

logger = logging.getLogger("waypost")

_POLL_SECONDS = 0.05
_UNDO_SECONDS = 5  # In an outage, a cancelled call does not wait for the store.

IfBusy = Literal["queue", "reject", "supersede"]
MaybeLease = TypeVar("MaybeLease", bound=WorkflowExecutionLease | None)

_undoing: set["asyncio.Task[None]"] = set()  # The loop alone would let them vanish.


def _new_run_id() -> str:
    return f"wf_{secrets.token_hex(16)}"


def _optional_name(value: str | None, what: str) -> str | None:
    return None if value is None else check_name(value, what)


def _check_session(session: object) -> None:
    if session is not None and not isinstance(session, AgentSession):
        raise ValidationError(f"session must be an AgentSession; got {type(session).__name__}. For a dict, use state=.")


def check_terms(priority: int, tenant: str | None, timeout_ms: int | None) -> None:
    if type(priority) is not int or abs(priority) >= 2**53:
        raise ValidationError(f"priority must be a whole number, and higher goes first; got {priority!r}.")
    _optional_name(tenant, "tenant")
    if timeout_ms is not None:
        check_count(timeout_ms, "timeout_ms")


def as_state(plan: Plan, given: object, what: str) -> JsonObject:
    """A first state or `state_updates`, checked against the workflow's `state_type` and its parameters."""
    if given is None:
        return {}
    if plan.body is None or not isinstance(given, Mapping):
        return plan.types.accept(given, what) if plan.types else optional_object(given, what)
    rest = {key: value for key, value in given.items() if key not in plan.body.signature.parameters}
    arguments = plan.body.signature.accept(plan.body.own_part(given), complete=False)
    check_parameters(plan, arguments)
    return (plan.types.accept(rest, what) if plan.types else optional_object(rest, what)) | arguments


def needs_upgrade(run: Run, plan: Plan) -> bool:
    if run.header.definition_digest != plan.digest:
        return True
    if run.status in FINISHED or not _has_state(run):
        return False
    try:
        _check_arguments(run, plan)
    except ValidationError:
        return True
    return plan.types is not None and plan.types.is_outdated(run.state)


def _check_arguments(run: Run, plan: Plan) -> None:
    """A function's parameters, like a `state_type`, are no part of its digest."""
    if plan.body:
        types, signature = plan.types_at(plan.body.name), plan.body.signature
        signature.load(types.recode_arguments(run.state, signature.codecs) if types else run.state)


def _has_state(run: Run) -> bool:
    """A queued run on a thread has only a part of its state, until its turn comes."""
    return run.joined_thread or run.header.thread_id is None


def given_state(setup: Setup, session: AgentSession | None, stated: JsonObject) -> JsonObject:
    """As much of a first state as the caller gave: in its session, through `with_args`, and in `state=`."""
    _check_session(session)
    check_parameters(setup.plan, setup.arguments or {})
    return as_state(setup.plan, session and session.state, "session.state") | (setup.arguments or {}) | stated


def new_run(
    setup: Setup,
    *,
    session: AgentSession | None,
    prompt: Prompt | None,
    parent_run_id: str | None,
    idempotency_key: str | None,
    metadata: Mapping[str, object] | None,
    state: object,
    thread_id: str | None,
    priority: int = 0,
    tenant: str | None = None,
    timeout_ms: int | None = None,
) -> Run:
    plan, now_ms = setup.plan, clock.now_ms()
    check_terms(priority, tenant, timeout_ms)
    given = given_state(setup, session, stated := as_state(plan, state, "state"))
    if plan.body and thread_id is None:  # A thread has keys of its own, and may supply arguments.
        plan.body.signature.accept(plan.body.own_part(given) | ({} if plan.types else stated))
    first = given
    if plan.types and thread_id is None:  # A run on a thread gets the rest when it joins that.
        first = given | plan.types.defaults(given)
        plan.types.check(first, "Pass it in state=.")
    about = optional_object(metadata, "metadata")
    if reserved := about.keys() & {RESERVED, LEASE}:
        raise ValidationError(f"The metadata key {reserved.pop()!r} is Waypost's own. Choose another.")
    header = Header(
        _new_run_id(),
        plan.name,
        plan.version,
        plan.digest,
        now_ms,
        plan.names,
        stored_prompt(prompt),
        fingerprint(given) if given and idempotency_key is not None else None,
        check_name(session.id, "session.id") if session else new_session_id(),
        _optional_name(parent_run_id, "parent_run_id"),
        _optional_name(idempotency_key, "idempotency_key"),
        _optional_name(thread_id, "thread_id"),
        metadata=about,
        priority=priority,
        tenant=tenant,
        timeout_ms=timeout_ms,
        deadline_ms=timeout_ms and now_ms + timeout_ms,
    )
    if plan.loop:
        return Run(header, state=first, laps={"": 1})
    return Run(header, state=first, ready=dict.fromkeys(plan.entrypoints))


@dataclass(frozen=True, slots=True)
class Operations:
    """One caller's dealings with one workflow."""

    setup: Setup
    deps: Any = None
    session: AgentSession | None = None

    def __post_init__(self) -> None:
        _check_session(self.session)

    async def run(self, new: Run, kind: str = transitions.START, *, recover: bool = True) -> WorkflowRunResult:
        """Drive a new run, or the one that already has its idempotency key."""
        setup, key = self.setup, new.header.idempotency_key
        known = await setup.storage.journal.find(key) if key is not None else None
        if known is None:
            try:
                first = setup.storage.first_lease(new.run_id, setup.lease_ttl_ms)
                # Where the store fences, nothing is taken before the driver's first commit.
                return await self._drive(await (first if setup.storage.fenced else self._taking(first)), new, kind)
            except KeyTaken as taken:
                known = taken.run_id or ""
        run = await self._same_run(known, new.header)
        if not can_move(run):
            return await self.result(run)
        await self.check_definition(run)
        if run.status == "running" and not recover:
            raise WorkflowConflictError(f"Run {known} is unfinished, and recover_running is False.", run_id=known)
        return await self._drive(await self._lease(known), run)

    async def enqueue(
        self, new: Run, kind: str = transitions.START, start_at_ms: int | None = None, if_busy: IfBusy = "queue"
    ) -> Run:
        commit = self.queueing(new, kind, start_at_ms, if_busy)
        try:
            await self.setup.storage.journal.commit(commit)
        except KeyTaken as taken:
            return await self._same_run(taken.run_id or "", new.header)
        return new

    def queueing(
        self, new: Run, kind: str = transitions.START, start_at_ms: int | None = None, if_busy: IfBusy = "queue"
    ) -> Commit:
        """The commit that stores a new run for a worker."""
        if if_busy not in get_args(IfBusy):
            raise ValidationError(f"if_busy is 'queue', 'reject' or 'supersede'; got {if_busy!r}.")
        if if_busy != "queue" and new.header.thread_id is None:
            raise ValidationError(f"if_busy={if_busy!r} is for a thread that has an unfinished run. Pass a thread_id.")
        if start_at_ms is not None:
            check_count(start_at_ms, "start_at_ms", least=0)
        later = start_at_ms is not None and start_at_ms > clock.now_ms()
        if later and start_at_ms and new.header.timeout_ms:
            new.header = replace(new.header, deadline_ms=start_at_ms + new.header.timeout_ms)
        ledger = opening(new, kind, status="suspended" if later else None, due_at_ms=start_at_ms if later else None)
        commit = Commit.of(new, ledger.changes)
        commit.definition = self.setup.plan.digest, self.setup.plan.shape
        commit.queues, commit.supersedes = if_busy != "reject" and not new.joined_thread, if_busy == "supersede"
        return commit

    async def _same_run(self, run_id: str, wanted: Header) -> Run:
        """What a repeated call leaves out, it does not contradict."""
        run = await self.setup.storage.journal.load_working(run_id)
        for name, label in (
            ("workflow_name", "another workflow"),
            ("forked_from_run_id", "another source"),
            ("prompt", "another prompt"),
            ("first_state", "another first state"),
            ("thread_id", "another thread"),
        ):
            if getattr(wanted, name) not in (None, getattr(run.header, name)):
                raise WorkflowConflictError(
                    f"The idempotency key {wanted.idempotency_key!r} belongs to run {run_id}, which has {label}. "
                    "Use a new key for new work.",
                    run_id=run_id,
                )
        return run

    async def resume(self, run_id: str, response: Response) -> WorkflowRunResult:
        storage = self.setup.storage
        run = await response.load(storage.journal, run_id)
        await self.check_definition(run)
        if not response.given:
            return await (self._drive(await self._lease(run_id), run) if can_move(run) else self.result(run))
        commands.find_interrupt(run, response.interrupt_id, response.node_name)
        self._check_edit(run, response.state_updates)
        self.setup.check_backend(run)
        # The lease first, so that the caller, with its deps, continues the run rather than some worker.
        lease = await self._acquire(run_id)
        try:
            run = await response.send(storage.journal, run)
        except BaseException:
            if lease:
                await storage.release(lease)
            raise
        events.tell_latest(run)
        if lease:
            return await self._drive(lease, run)
        while lease is None:  # The owner will see the answer. Its next stop, or its death, frees the lease.
            await asyncio.sleep(_POLL_SECONDS)
            lease = await self._acquire(run_id)
        return await self._drive(lease)

    async def fork(self, run_id: str, at: str | None, state_updates: JsonObject, idempotency_key: str | None) -> Run:
        journal = self.setup.storage.journal
        latest = await journal.load(run_id)
        source = latest if at is None else await journal.load_at(at)
        if source.run_id != run_id:
            raise WorkflowRunNotFoundError(f"Checkpoint {at} belongs to run {source.run_id}, not to {run_id}.")
        await self.check_definition(source)
        header = replace(
            self._offspring(source, at),
            tie=None,
            started_by=None,
            idempotency_key=_optional_name(idempotency_key, "idempotency_key"),
            first_state=fingerprint([at, state_updates]),
            thread_id=None,
        )
        if latest.undos:
            source = await self._before_undone_work(latest, source)
        self._check_edit(source, state_updates)
        new = rewind.forked(source, self.setup.plan, header, state_updates)
        if source.header.thread_id is not None and not source.joined_thread:
            raise ValidationError(
                f"Run {run_id} did not yet have its thread's state at that checkpoint. Fork from a later one."
            )
        await check_children_go_on(self.setup.storage.store, latest, new, forking=True)
        return new

    async def _before_undone_work(self, latest: Run, source: Run) -> Run:
        plan = self.setup.plan
        if latest.header.definition_digest != plan.digest:  # It was upgraded after that checkpoint.
            latest = redoing.under_old_names(latest, source)
        while (sequence := redoing.way_back(latest, source, plan)) is not None:
            try:
                source = await self.setup.storage.journal.load_at(checkpoint_id(source.run_id, sequence))
            except WorkflowRunNotFoundError:
                raise WorkflowConflictError(
                    f"Run {source.run_id} cannot be forked: to redo its undone work, the fork would start from "
                    f"checkpoint {sequence}, which has been compacted or deleted. Start a new run.",
                    run_id=source.run_id,
                ) from None
            await self.check_definition(source)
        return redoing.without_undone_work(latest, source, plan)

    async def retry(self, run_id: str, again: tuple[str, ...] = (), *, cancelled_too: bool = False) -> Run:
        journal, key = self.setup.storage.journal, retry_key(run_id)
        source = await journal.load(run_id)
        if source.status != "failed" and not (cancelled_too and source.status == "cancelled"):
            raise WorkflowConflictError(
                f"Run {run_id} is {source.status}. Only a failed run can be retried.", run_id=run_id
            )
        await self.check_definition(source)
        redoing.check_not_undone(source)
        if source.header.thread_id is not None and not await journal.find(key):
            await journal.check_thread_unmoved(source.header)
            await check_is_last_turn(journal, source, self.setup.plan)
        header = replace(self._offspring(source, None), idempotency_key=key, again=again)
        new = rewind.retried(with_origins(source), self.setup.plan, header)
        replays.try_again(source, new, again)
        redoing.forget_waived(new)
        await check_children_go_on(self.setup.storage.store, source, new, forking=False)
        return new

    async def begin(self, new: Run, kind: str, *, queue: bool) -> WorkflowRunResult:
        try:
            return (
                LazyResult(await self.enqueue(new, kind), None, self.session, self.setup.plan)
                if queue
                else await self.run(new, kind)
            )
        except RetryDeleted as refusal:  # Not raised, so that a job which retries every failed run goes on to the next.
            logger.warning("%s", refusal)
            return await self.result(await self.setup.storage.journal.load(new.header.forked_from_run_id or ""))

    def _offspring(self, source: Run, at: str | None) -> Header:
        return replace(
            source.header,
            run_id=_new_run_id(),
            created_at_ms=clock.now_ms(),
            session_id=self.session.id if self.session else source.header.session_id,
            deadline_ms=source.header.timeout_ms and clock.now_ms() + source.header.timeout_ms,
            again=(),
            forked_from_run_id=source.run_id,
            forked_from_checkpoint_id=at or latest_id(source),
            tie=source.header.tie and "detached",  # Its parent may have ended.
        )

    async def cancel(self, run_id: str, reason: str | None, *, undo: bool = True) -> WorkflowRunResult:
        """The caller has the code, so it carries out the undos, unless the run has a live owner."""
        storage = self.setup.storage
        run = await storage.journal.load(run_id)
        self._check_name(run)
        may_drive = run.undos and run.status not in FINISHED and run.header.definition_digest == self.setup.plan.digest
        lease = await self._acquire(run_id) if may_drive else None
        try:
            run = await send_cancel(storage.journal, run, reason, undo=undo)
        except BaseException:
            if lease:
                await storage.release(lease)
            raise
        return await (self._drive(lease, run) if lease else self.result(run))

    async def upgrade(
        self, run_id: str, renamed: Mapping[str, str], state_updates: JsonObject, *, dry_run: bool = False
    ) -> WorkflowRunResult:
        storage, plan = self.setup.storage, self.setup.plan
        run = await storage.journal.load(run_id)
        self._check_name(run)
        digest = run.header.definition_digest
        if not needs_upgrade(run, plan):
            return await self.result(run)
        old = await storage.journal.shape(digest)

        def move(ledger: Ledger) -> None:
            latest = ledger.run
            if latest.status in FINISHED or latest.header.definition_digest != digest:
                raise WorkflowConflictError(
                    f"Run {run_id} is {latest.status} or was just upgraded; it cannot be upgraded.", run_id=run_id
                )
            moved = upgraded(with_origins(latest), old, plan, renamed, state_updates)
            if plan.types and _has_state(moved):
                update_state(moved, plan.types.defaults(moved.state))
                plan.types.check(moved.state, "Pass it in state_updates=.")
            if _has_state(moved):
                try:
                    _check_arguments(moved, plan)
                except ValidationError as error:
                    raise ValidationError(f"{error} Pass it in state_updates=.") from None
            # A run that only waits for its start has nothing to reconsider.
            status: WorkflowRunStatus | None = "running" if latest.nodes or latest.interrupts else None
            detail: JsonObject = {"from": digest, "to": plan.digest, "renamed": dict(renamed)}
            change = Change(transitions.UPGRADE, detail=detail, base=take_snapshot(moved), status=status, released=True)
            for name in Run.__struct_fields__:
                setattr(latest, name, getattr(moved, name))
            ledger.add(change)

        if dry_run:
            move(Ledger(run, clock.now_ms()))
            return LazyResult(run)
        lease = await self._lease(run_id)
        try:
            await storage.journal.define(plan.digest, plan.shape)
            return await self.result(await amend(storage.journal, run, move))
        finally:
            await storage.release(lease)

    async def _lease(self, run_id: str) -> WorkflowExecutionLease:
        if lease := await self._acquire(run_id):
            return lease
        raise WorkflowConflictError(
            f"Run {run_id} is being run by a live owner. Wait for it with WorkflowClient.wait, or cancel it.",
            run_id=run_id,
        )

    async def _acquire(self, run_id: str) -> WorkflowExecutionLease | None:
        return await self._taking(self.setup.storage.acquire(run_id, self.setup.lease_ttl_ms))

    async def _taking(self, request: Coroutine[Any, Any, MaybeLease]) -> MaybeLease:
        """A store grants a lease even if the caller is cancelled meanwhile, so that one is given back."""
        taking = asyncio.create_task(request)

        async def undo() -> None:
            with contextlib.suppress(Exception):  # Then it expires.
                lease: WorkflowExecutionLease | None = await taking
                if lease:
                    await self.setup.storage.release(lease)

        try:
            return await asyncio.shield(taking)
        except asyncio.CancelledError:
            _undoing.add(undoing := asyncio.create_task(undo()))
            undoing.add_done_callback(_undoing.discard)
            await asyncio.wait([undoing], timeout=_UNDO_SECONDS)
            raise

    async def _drive(
        self, lease: WorkflowExecutionLease, run: Run | None = None, kind: str = transitions.START
    ) -> WorkflowRunResult:
        driver = Driver(self.setup, lease, self.deps, drives_children=True)
        run = await driver.drive(run, kind)
        if run.status == "running":
            await self.check_definition(run)  # It was upgraded at the last moment.
        return await self.result(run, driver.runner.exceptions)

    async def result(self, run: Run, exceptions: Exceptions | None = None) -> WorkflowRunResult:
        result = LazyResult(run, exceptions, self.session, self.setup.plan)
        if self.setup.run_store is not None and result.state_snapshot:
            try:
                await self.setup.run_store.save(result.state_snapshot)
            except Exception as error:
                raise WorkflowStoreError(
                    f"Run {run.run_id} is {run.status}, but the run store failed: {error!r}"
                ) from error
        return result

    def _check_edit(self, run: Run, state_updates: JsonObject) -> None:
        plan = self.setup.plan
        if state_updates and plan.types:
            plan.types.check_own(run.state | state_updates)
        elif plan.body:  # A key that is no parameter, and that the run does not have, is mistyped.
            new = {key: value for key, value in state_updates.items() if key not in run.state}
            plan.body.signature.accept(new, complete=False)

    def _check_name(self, run: Run) -> None:
        if run.header.workflow_name != self.setup.plan.name:
            raise WorkflowDefinitionMismatchError(
                f"Run {run.run_id} belongs to workflow {run.header.workflow_name!r}, not to {self.setup.plan.name!r}."
            )

    async def check_definition(self, run: Run) -> None:
        header, plan = run.header, self.setup.plan
        if header.definition_digest == plan.digest:
            return
        self._check_name(run)
        if old := await self.setup.storage.journal.shape(header.definition_digest):
            found = differences(old, plan.shape)
        else:
            found = [f"step {name!r} was removed" for name in header.steps if name not in plan.vertices]
            found += [f"step {name!r} was added" for name in plan.names if name not in header.steps]
            found += [f"its version was {header.definition_version!r}"] * (header.definition_version != plan.version)
        raise WorkflowDefinitionMismatchError(
            f"Workflow {plan.name!r} has changed since run {run.run_id} began: "
            f"{'; '.join(found[:10]) or 'its edges, keys or gates differ'}. "
            "Use the old definition, or move the run with upgrade_workflow."
        )
