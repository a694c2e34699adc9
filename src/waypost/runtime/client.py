"""Seeing and steering runs from any process, with nothing but their store."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Self, get_args

import msgspec

from waypost import clock
from waypost.definition.results import WorkflowRunResult
from waypost.definition.shape import Shape
from waypost.definition.steps import as_names
from waypost.errors import ValidationError, WorkflowRunNotFoundError, WorkflowTimeoutError
from waypost.history.attachments import Attachment, from_reference, is_reference
from waypost.history.checkpoint import FINISHED, WorkflowRunStatus
from waypost.history.values import check_count, check_name, fingerprint, to_json
from waypost.runtime import links
from waypost.runtime.answers import Response, amend, optional_object, send_cancel
from waypost.runtime.events import WorkflowEvent
from waypost.runtime.fleet import FleetStatus, fleet_status
from waypost.runtime.results import LazyResult
from waypost.runtime.schedules.controls import Schedules
from waypost.scheduler import commands
from waypost.scheduler.ledger import Ledger
from waypost.stores import backfill, leases, link_keys, listing, presence, retention, spending
from waypost.stores.conversations import WorkflowThread, read_thread
from waypost.stores.database import Database, Transaction
from waypost.stores.listing import InboxItem, Page, RunSummary
from waypost.stores.log import Log, fetch_entries
from waypost.stores.removal import Remover
from waypost.stores.resealing import Resealed, reseal
from waypost.stores.retention import Removal, Selection
from waypost.stores.runs import SqlJournal, no_such_run
from waypost.stores.spending import Spending
from waypost.stores.store import Store
from waypost.stores.urls import default_url, open_store
from waypost.stores.verification import Verification, verify

_BRISKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 0.25
_MAX_PAGE = 10_000
_STATUSES = get_args(WorkflowRunStatus)


class AmbiguousRunError(WorkflowRunNotFoundError):
    """A prefix begins the ids of several runs."""


class WorkflowClient:
    def __init__(self, store: Store | str | os.PathLike[str] | None = None) -> None:
        """`store` is a built-in store or its URL; without one, the default store."""
        if not isinstance(store, Store | str | os.PathLike | None):
            raise ValidationError(
                f"WorkflowClient needs a built-in store, since a {type(store).__name__} cannot list runs."
            )
        self._default_url = default_url() if store is None else None
        self._store = store if isinstance(store, Store) else open_store(store)

    @property
    def store(self) -> Store:
        """The default store follows `WAYPOST_STORE`, as it does for a workflow."""
        if self._default_url not in (None, default_url()):
            self._default_url, self._store = default_url(), open_store()
        return self._store

    @property
    def _database(self) -> Database:
        return self.store.database

    @property
    def _namespace(self) -> str:
        return self.store.namespace

    @property
    def _journal(self) -> SqlJournal:
        return self.store.journal

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.store.close()

    @property
    def schedules(self) -> Schedules:
        return Schedules(self.store)

    # Seeing

    async def runs(
        self,
        *,
        workflow: str | None = None,
        status: str | Sequence[str] | None = None,
        thread_id: str | None = None,
        tenant: str | None = None,
        metadata: Mapping[str, object] | None = None,
        queued: bool = False,
        parent: str | None = None,
        forked_from: str | None = None,
        search: str | None = None,
        containing: str | None = None,
        since_ms: int | None = None,
        until_ms: int | None = None,
        after: int | None = None,
        limit: int = 50,
    ) -> Page[RunSummary]:
        """Newest first. `search` is the beginning of an idempotency key, or of an id with or without its `wf_`.

        `containing` also finds any part of a key, in any case, but has no index to help it.
        """
        _check_names(forked_from=forked_from, containing=containing, tenant=tenant)
        _check_names(workflow=workflow, thread_id=thread_id, parent=parent, search=search)
        _check_numbers(since_ms=since_ms, until_ms=until_ms, after=after)
        _check_limit(limit)
        statuses = _statuses(status, ("running", "suspended") if queued else _STATUSES)
        if labels := optional_object(metadata, "metadata"):
            if any(isinstance(value, list | dict) for value in labels.values()):
                raise ValidationError("Runs are listed by metadata that is text, a number, a boolean or None.")
            await backfill.catch_up(self._database, self._namespace)

        async def find(start: str | None) -> Page[RunSummary]:
            return await self._database.read(
                lambda tx: listing.runs(
                    tx,
                    self._namespace,
                    workflow=workflow,
                    statuses=statuses,
                    thread_id=thread_id,
                    tenant=tenant,
                    metadata=labels,
                    queued=queued,
                    parent=parent,
                    forked_from=forked_from,
                    search=start,
                    containing=containing,
                    since_ms=since_ms,
                    until_ms=until_ms,
                    after=after,
                    limit=limit,
                )
            )

        page = await find(search)
        return page if page or search is None else await find(f"wf_{search}")

    async def inbox(self, *, workflow: str | None = None, after: int | None = None, limit: int = 50) -> Page[InboxItem]:
        """The open interrupts of all runs, oldest first."""
        _check_names(workflow=workflow)
        _check_numbers(after=after)
        _check_limit(limit)
        return await self._database.read(
            lambda tx: listing.inbox(
                tx, self._namespace, workflow=workflow, after=after, limit=limit, source=self._journal.attachments
            )
        )

    async def count_questions(self, *, workflow: str | None = None) -> int:
        """How many the inbox has, on all its pages."""
        _check_names(workflow=workflow)
        return await self._database.read(lambda tx: listing.count_questions(tx, self._namespace, workflow))

    async def spending(
        self,
        *,
        by: str | Sequence[str] = ("workflow", "tenant", "day"),
        workflow: str | None = None,
        tenant: str | None = None,
        since_ms: int = 0,
        until_ms: int | None = None,
    ) -> list[Spending]:
        """What the stored runs have consumed, by the time of each request. Days are those of UTC."""
        _check_names(workflow=workflow, tenant=tenant)
        _check_numbers(since_ms=since_ms, until_ms=until_ms)
        groups = as_names(by, "by")
        if unknown := set(groups) - spending.GROUPS.keys():
            raise ValidationError(f"Spending is summed by workflow, tenant or day; got {unknown.pop()!r}.")
        await backfill.catch_up(self._database, self._namespace)
        return await self._database.read(
            lambda tx: spending.summed(
                tx, self._namespace, groups, workflow=workflow, tenant=tenant, since_ms=since_ms, until_ms=until_ms
            )
        )

    async def status(self) -> FleetStatus:
        """The live workers, the unfinished runs by workflow and tenant, the limits and the schedules."""
        return await self._database.read(lambda tx: fleet_status(tx, self._namespace))

    async def workflows(self) -> list[str]:
        """The names of the workflows that have runs."""
        return await self._database.read(lambda tx: listing.workflow_names(tx, self._namespace))

    async def resolve(self, prefix: str) -> str:
        """The id of the one run that begins with `prefix`, with or without its `wf_`."""
        check_name(prefix, "A run's id")
        for start in (prefix, f"wf_{prefix}"):
            ids = await self._database.read(lambda tx: listing.ids_starting(tx, self._namespace, start, 3))  # noqa: B023
            if len(ids) == 1 or start in ids:
                return ids[0]
            if ids:
                raise AmbiguousRunError(f"{prefix!r} begins more than one run's id: {', '.join(ids)}. Give more of it.")
        raise no_such_run(prefix, self._database.label)

    async def summary(self, run_id: str) -> RunSummary:
        check_name(run_id, "run_id")
        if summary := await self._database.read(lambda tx: listing.summary(tx, self._namespace, run_id)):
            return summary
        raise no_such_run(run_id, self._database.label)

    async def get(self, run_id: str) -> WorkflowRunResult:
        return LazyResult(await self._journal.load_working(run_id))

    async def thread(self, thread_id: str) -> WorkflowThread:
        """A conversation's state and turns. One that has had no run is empty."""
        return await read_thread(self.store, check_name(thread_id, "thread_id"))

    def attachment(self, reference: Mapping[str, object]) -> Attachment:
        """The attachment in this store for a reference that came as JSON."""
        if not (isinstance(reference, Mapping) and is_reference(reference)):
            raise ValidationError("An attachment's reference has the keys $attachment, size, media_type and name.")
        return from_reference(reference, self._journal.attachments)

    async def shape(self, digest: str) -> Shape | None:
        """The steps and edges of a definition that has had a run."""
        return await self._journal.shape(check_name(digest, "digest"))

    async def is_served(self, digest: str) -> bool:
        """Whether a live worker has this definition."""
        check_name(digest, "digest")
        return await self._database.read(lambda tx: presence.is_served(tx, self._namespace, digest))

    async def is_stranded(self, run_id: str) -> bool:
        """Whether the run is unfinished, with neither a live owner nor a live worker that could continue it."""
        summary = await self.summary(run_id)
        if summary.status in FINISHED or await self._database.read(
            lambda tx: leases.is_owned(tx, self._namespace, run_id)
        ):
            return False
        if not await self.is_served(summary.definition_digest):
            return True
        if summary.status == "suspended" and (summary.due_at_ms is None or summary.due_at_ms > clock.now_ms()):
            return False  # Its backend takes a load to learn, and matters only once it can move.
        backend = (await self._journal.load_working(run_id)).backend
        return backend is not None and not await self.is_served(served_as(summary.definition_digest, backend))

    async def wait(
        self, run_id: str, *, timeout_ms: int | None = None, until_finished: bool = False
    ) -> WorkflowRunResult:
        """Return when the run has finished, or, unless `until_finished`, is suspended with a question open."""
        _check_numbers(timeout_ms=timeout_ms)

        async def asks() -> bool:
            """A parent suspends for each child that it awaits, and loading it each time would cost ever more."""
            return await self._database.read(lambda tx: listing.has_questions(tx, self._namespace, run_id))

        began = moved = time.monotonic()
        sequence = -1
        while True:
            head = await self.summary(run_id)
            if head.sequence != sequence:
                sequence, moved = head.sequence, time.monotonic()
                if head.status in FINISHED or (head.status == "suspended" and not until_finished and await asks()):
                    result = await self.get(run_id)
                    if result.status in FINISHED or (result.status == "suspended" and result.interrupts):
                        return result
                    continue
            if timeout_ms is not None and (time.monotonic() - began) * 1000 >= timeout_ms:
                advice = " No live worker has its definition." if await self.is_stranded(run_id) else ""
                raise WorkflowTimeoutError(f"Run {run_id} is still {head.status} after {timeout_ms} ms.{advice}")
            clock.skip_to(head.due_at_ms)
            await _rest(since=moved)

    async def follow(
        self, run_id: str, after: int | None = None, *, until_finished: bool = True
    ) -> AsyncIterator[WorkflowEvent]:
        """Every transition after the position `after`, once and in order, until the run finishes.

        Tokens and data that a worker emits while it follows come between them, as best they can.
        Without `until_finished`, it also ends when the run is suspended.
        """
        check_name(run_id, "run_id")
        position = -1 if after is None else after
        check_count(position, "after", least=-1)
        # A follower that reconnects may have had some of what was emitted at its last position.
        emitted, emitted_after, moved = 0, position, time.monotonic()

        async def fetch(tx: Transaction) -> tuple[RunSummary, Log, list[tuple[int, bytes]]]:
            head = await listing.summary(tx, self._namespace, run_id)
            if head is None:
                raise no_such_run(run_id, self._database.label)
            entries = await fetch_entries(tx, self._namespace, run_id, position) if head.sequence > position else []
            start = min(position, entries[0].previous if entries else head.sequence)
            log = Log(tx.sealer, run_id, head.sequence, entries, start)
            return head, log, await presence.emissions(tx, self._namespace, run_id, emitted)

        while True:
            head, log, batches = await self._database.read(fetch)
            with log.reading():
                changes = [change for _, each in log.changes() for change in each if change.sequence > position]
                opened = (log.sealer.open(blob, "waypost_emissions", run_id) for _, blob in batches)
                sent = [event for data in opened for event in msgspec.json.decode(data, type=list[WorkflowEvent])]
            events = [WorkflowEvent.of(run_id, change) for change in changes]
            events += [event for event in sent if event.position > emitted_after]
            for event in sorted(events, key=lambda event: (event.position, event.kind != "transition")):
                yield event
                moved = time.monotonic()
            if head.status in FINISHED or (head.status == "suspended" and not until_finished):
                return
            position, emitted, emitted_after = max(position, head.sequence), batches[-1][0] if batches else emitted, -1
            await _rest(since=moved)

    # Steering

    async def answer(
        self,
        run_id: str,
        interrupt_id: str,
        value: object = None,
        *,
        approved: bool = True,
        reason: str | None = None,
        by: str | None = None,
    ) -> None:
        """Record the answer. A worker, or the next call that drives the run, continues it."""
        response = Response.of(interrupt_id, value, approved=approved, reason=reason, by=by)
        await response.send_to(self._journal, run_id)

    async def signal(self, run_id: str, name: str, value: object = None, *, idempotency_key: str | None = None) -> bool:
        """Send a signal, which is kept until a step waits for it. Return False if its key was sent before."""
        check_name(name, "A signal's name")
        key = None if idempotency_key is None else check_name(idempotency_key, "idempotency_key")
        sent, fresh = to_json(value, "The signal's value"), False

        def send(ledger: Ledger) -> None:
            nonlocal fresh
            fresh = commands.send_signal(ledger, name, sent, key)

        await amend(self._journal, await self._journal.load_working(run_id), send)
        return fresh

    async def cancel(self, run_id: str, *, reason: str | None = None, undo: bool = True) -> WorkflowRunResult:
        """A run with work to undo stays `running` until a worker has done that. With `undo=False` it stops at once."""
        return LazyResult(await send_cancel(self._journal, await self._journal.load(run_id), reason, undo=undo))

    # Links

    async def question_link(
        self, run_id: str, interrupt_id: str, base_url: str, by: str | None = None, expires_ms: int = links.WEEK_MS
    ) -> str:
        """A signed link to a page with this one question. With `by`, its answer is recorded under that name."""
        return await links.make_link(self.store, run_id, interrupt_id, base_url, by, expires_ms)

    async def rotate_link_key(self, *, grace_ms: int = 0) -> None:
        """Sign later links with a new key. All earlier ones stop working, at once or after `grace_ms`."""
        check_count(grace_ms, "grace_ms", least=0)
        await self._database.write(lambda tx: link_keys.retire(tx, self._namespace, clock.now_ms(), grace_ms))

    # Retention

    async def delete(self, run_id: str, *, force: bool = False, dry_run: bool = False) -> Removal:
        """Without `force`, it refuses an unfinished run, and one that holds its thread's state."""
        await self.summary(run_id)
        return await self._remover.together(
            lambda tx: retention.lock_run(tx, self._namespace, run_id, force=force), dry_run=dry_run
        )

    async def delete_thread(self, thread_id: str, *, force: bool = False, dry_run: bool = False) -> Removal:
        """Delete every turn of a conversation. Without `force`, it refuses while one is unfinished."""
        check_name(thread_id, "thread_id")
        return await self._remover.together(
            lambda tx: retention.lock_turns(tx, self._namespace, thread_id, force=force),
            dry_run=dry_run,
        )

    async def prune(
        self,
        *,
        older_than_ms: int | None = None,
        status: str | Sequence[str] | None = None,
        workflow: str | None = None,
        threads: bool = False,
        dry_run: bool = False,
    ) -> Removal:
        """Delete the finished runs that match. An unfinished `status`, or `threads`, includes what it would spare."""
        if older_than_ms is None and status is None:
            raise ValidationError(
                "prune needs older_than_ms or a status. For every finished run, pass older_than_ms=0."
            )
        _check_names(workflow=workflow)
        _check_numbers(older_than_ms=older_than_ms)
        statuses = _statuses(status, tuple(FINISHED))
        before_ms = 2**62 if older_than_ms is None else clock.now_ms() - older_than_ms
        return await self._remover.prune(Selection(before_ms, statuses, workflow, threads), dry_run=dry_run)

    async def compact(self, run_id: str, *, force: bool = False, dry_run: bool = False) -> Removal:
        """Keep only the run's latest checkpoint. Without `force`, it refuses an unfinished run."""
        await self.summary(run_id)
        return await self._remover.compact(run_id, force=force, dry_run=dry_run)

    # Keeping the store

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy a SQLite store, with all its namespaces, to a new file. Runs go on meanwhile, and no key is needed."""
        await self._database.back_up(Path(path).expanduser().absolute())

    async def verify(self) -> Verification:
        """Read every run's records, and name the damaged ones."""
        return await verify(self.store)

    async def encrypt(self) -> Resealed:
        """Bring the store under the first of its keys, from the clear or from another. It can be stopped and rerun."""
        return await reseal(self.store)

    @property
    def _remover(self) -> Remover:
        return Remover(self._database, self._namespace)


def served_as(digest: str, backend: str | None) -> str:
    """What a worker announces: that it has a definition, and that it can send that one's steps to a backend."""
    return digest if backend is None else fingerprint([digest, backend])


async def _rest(*, since: float) -> None:
    """The longer a run has been still, the less often it is looked at."""
    await asyncio.sleep(min(max(_BRISKEST_POLL_SECONDS, (time.monotonic() - since) / 10), _SLOWEST_POLL_SECONDS))


def _statuses(given: str | Sequence[str] | None, default: Sequence[str]) -> Sequence[str]:
    statuses = default if given is None else as_names(given, "status")
    for status in statuses:
        if status not in _STATUSES:
            raise ValidationError(f"A run's status is one of {', '.join(_STATUSES)}; got {status!r}.")
    return statuses


def _check_names(**names: str | None) -> None:
    for what, name in names.items():
        if name is not None:
            check_name(name, what)


def _check_numbers(**numbers: int | None) -> None:
    for what, number in numbers.items():
        if number is not None:
            check_count(number, what, least=0)


def _check_limit(limit: int) -> None:
    check_count(limit, "limit")
    if limit > _MAX_PAGE:
        raise ValidationError(f"A page holds at most {_MAX_PAGE:,}. Ask for the rest with after=page.next.")
