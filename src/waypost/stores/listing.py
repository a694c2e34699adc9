"""Pages of runs and of open questions, from indexes alone: no run is folded, so none can spoil a list."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from waypost.history.attachments import MARK, Source, revive
from waypost.history.checkpoint import WorkflowInterrupt, WorkflowRunStatus
from waypost.history.values import JsonObject
from waypost.stores.database import Row, Transaction
from waypost.stores.labels import label

T = TypeVar("T")

_AFTER_ALL_TEXT = "\U0010ffff"


class Page(list[T], Generic[T]):
    """A list. Pass its `next` as `after=` for the page that follows; it is None on the last."""

    next: int | None = None


@dataclass(frozen=True, slots=True)
class RunSummary:
    run_id: str
    workflow_name: str
    definition_digest: str
    status: WorkflowRunStatus
    sequence: int
    created_at_ms: int
    updated_at_ms: int
    due_at_ms: int | None
    idempotency_key: str | None
    thread_id: str | None
    forked_from_run_id: str | None
    parent_run_id: str | None = None  # Of a run that another started with `ctx.start`.
    priority: int = 0
    tenant: str | None = None
    queued: bool = False  # No process has begun it.


@dataclass(frozen=True, slots=True)
class InboxItem:
    run_id: str
    workflow_name: str
    definition_digest: str
    interrupt: WorkflowInterrupt
    position: int = 0  # As `after=`, it gives the questions that follow this one.


_QUEUED = """CASE WHEN sequence = 0 AND status IN ('running', 'suspended') THEN (
    SELECT 1 FROM waypost_leases l WHERE l.namespace = r.namespace AND l.run_id = r.run_id) IS NULL END"""
_RUNS = f"""SELECT position, run_id, workflow_name, digest, status, sequence, created_at_ms, updated_at_ms,
    CASE WHEN status = 'suspended' THEN due_at_ms END, idempotency_key, thread_id, forked_from, parent_id,
    priority, NULLIF(tenant, ''), {_QUEUED} FROM waypost_runs r"""
_ITS_RUN = "FROM waypost_runs r WHERE r.namespace = i.namespace AND r.run_id = i.run_id"


class _Where:
    """Conditions with `?` for their argument. Only those given reach the planner, which can then pick an index."""

    def __init__(self, namespace: str) -> None:
        self.args: list[object] = [namespace]
        self.sql = ""

    def add(self, condition: str, value: object) -> None:
        if value is not None:
            self.sql += " AND " + condition.replace("?", self.argument(value))

    def argument(self, value: object) -> str:
        self.args.append(value)
        return f"${len(self.args)}"


async def runs(
    tx: Transaction,
    namespace: str,
    *,
    workflow: str | None = None,
    statuses: Sequence[str],
    thread_id: str | None = None,
    tenant: str | None = None,
    metadata: JsonObject | None = None,
    queued: bool = False,
    parent: str | None = None,
    forked_from: str | None = None,
    search: str | None = None,
    containing: str | None = None,
    since_ms: int | None = None,
    until_ms: int | None = None,
    after: int | None = None,
    limit: int,
) -> Page[RunSummary]:
    """Newest first. One query for each status, or for each searched column, lets every one walk an index."""
    rows: list[Row] = []
    for column in ("run_id", "idempotency_key") if search else statuses:
        where = _Where(namespace)
        if search:
            where.add(f"{column} >= ?", search)
            where.add(f"{column} < ?", search + _AFTER_ALL_TEXT)
            where.add("status || '' = ANY(?)", tx.array(statuses))
        else:
            where.add("status = ?", column)
        where.add("workflow_name = ?", workflow)
        where.add("thread_id = ?", thread_id)
        where.add("tenant = ? AND tenant <> ''", tenant)
        for key, value in (metadata or {}).items():
            blind, clear = tx.sealer.blinded(label(key, value))
            labelled = (
                f"SELECT run_id FROM waypost_labels WHERE namespace = $1 AND label IN (?, {where.argument(clear)})"
            )
            where.add(f"run_id IN ({labelled})", blind)
        where.add(f"{_QUEUED} = ?", queued or None)
        where.add("parent_id = ?", parent)
        where.add("forked_from = ?", forked_from)
        if containing:
            _add_containing(where, containing)
        where.add("created_at_ms >= ?", since_ms)
        where.add("created_at_ms < ?", until_ms)
        where.add("position < ?", after)
        order = "position + 0" if search else "position"
        sql = f"{_RUNS} WHERE namespace = $1{where.sql} ORDER BY {order} DESC LIMIT {limit + 1}"
        rows += await tx.rows(sql, *where.args)
    newest = sorted({row[0]: row for row in rows}.items(), reverse=True)
    page = Page(_summary(row) for _, row in newest[:limit])
    page.next = newest[limit - 1][0] if len(newest) > limit else None
    return page


def _summary(row: Row) -> RunSummary:
    *fields, queued = row[1:]
    return RunSummary(*fields, queued=bool(queued))  # type: ignore[misc]


def _add_containing(where: _Where, text: str) -> None:
    """Any part of the key in any case, or the beginning of the id. No index serves that."""
    wanted, key = text.lower(), "lower(idempotency_key)"
    # SQLite, and Postgres in some locales, lower only ASCII. Any other letter that matters is replaced by name.
    for letter in sorted(set(wanted)):
        if not letter.isascii() and len(letter.upper()) == 1 and letter.upper() != letter:
            key = f"replace({key}, {where.argument(letter.upper())}, {where.argument(letter)})"
    pattern = re.sub(r"[!%_]", r"!\g<0>", wanted) + "%"
    anywhere, start, own_start = (where.argument(each + pattern) for each in ("%", "", "wf!_"))
    likes = [f"{key} LIKE {anywhere}", f"lower(run_id) LIKE {start}", f"run_id LIKE {own_start}"]
    where.sql += " AND (" + " OR ".join(f"{each} ESCAPE '!'" for each in likes) + ")"


async def summary(tx: Transaction, namespace: str, run_id: str) -> RunSummary | None:
    rows = await tx.rows(f"{_RUNS} WHERE namespace = $1 AND run_id = $2", namespace, run_id)
    return _summary(rows[0]) if rows else None


async def ids_starting(tx: Transaction, namespace: str, prefix: str, limit: int) -> list[str]:
    sql = """SELECT run_id FROM waypost_runs WHERE namespace = $1 AND run_id >= $2 AND run_id < $3
             ORDER BY run_id LIMIT $4"""
    return [row[0] for row in await tx.rows(sql, namespace, prefix, prefix + _AFTER_ALL_TEXT, limit)]


async def workflow_names(tx: Transaction, namespace: str) -> list[str]:
    names = [""]
    sql = """SELECT workflow_name FROM waypost_runs WHERE namespace = $1 AND workflow_name > $2
             ORDER BY workflow_name LIMIT 1"""
    while rows := await tx.rows(sql, namespace, names[-1]):
        names.append(rows[0][0])
    return names[1:]


async def inbox(
    tx: Transaction,
    namespace: str,
    *,
    workflow: str | None,
    after: int | None,
    limit: int,
    source: Source | None = None,
) -> Page[InboxItem]:
    """Oldest first. With a join, a planner that lacks statistics would sort every question to find the first."""
    where = _Where(namespace)
    where.add(f"EXISTS (SELECT 1 {_ITS_RUN} AND r.workflow_name = ?)", workflow)
    where.add("i.position > ?", after)
    rows = await tx.rows(
        f"""SELECT i.position, i.run_id, (SELECT workflow_name {_ITS_RUN}), (SELECT digest {_ITS_RUN}), i.data
            FROM waypost_interrupts i WHERE i.namespace = $1{where.sql} ORDER BY i.position LIMIT {limit + 1}""",
        *where.args,
    )
    page: Page[InboxItem] = Page()
    for position, run_id, name, digest, data in rows[:limit]:
        interrupt = _interrupt(tx, run_id, data, source) or WorkflowInterrupt(
            "", "", "The inbox's copy of this question is damaged. Open the run to see it."
        )
        page.append(InboxItem(run_id, name, digest, interrupt, position))
    page.next = rows[limit - 1][0] if len(rows) > limit else None
    return page


async def question(
    tx: Transaction, namespace: str, run_id: str, interrupt_id: str, source: Source
) -> WorkflowInterrupt | None:
    """One open question, without a load of its run."""
    sql = "SELECT data FROM waypost_interrupts WHERE namespace = $1 AND run_id = $2 AND interrupt_id = $3"
    rows = await tx.rows(sql, namespace, run_id, interrupt_id)
    return _interrupt(tx, run_id, rows[0][0], source) if rows else None


def _interrupt(tx: Transaction, run_id: str, blob: bytes, source: Source | None) -> WorkflowInterrupt | None:
    try:
        data = tx.sealer.open(blob, "waypost_interrupts", run_id)
        interrupt = msgspec.json.decode(data, type=WorkflowInterrupt)
    except (ValueError, msgspec.DecodeError):
        return None
    if MARK in data:
        revive(interrupt, lambda digest: source)
    return interrupt


async def count_questions(tx: Transaction, namespace: str, workflow: str | None) -> int:
    where = _Where(namespace)
    where.add(f"EXISTS (SELECT 1 {_ITS_RUN} AND r.workflow_name = ?)", workflow)
    rows = await tx.rows(f"SELECT count(*) FROM waypost_interrupts i WHERE i.namespace = $1{where.sql}", *where.args)
    return int(rows[0][0])


async def has_questions(tx: Transaction, namespace: str, run_id: str) -> bool:
    sql = "SELECT 1 FROM waypost_interrupts WHERE namespace = $1 AND run_id = $2 LIMIT 1"
    return bool(await tx.rows(sql, namespace, run_id))
