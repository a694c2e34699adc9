"""Reading runs from an export, or from lines that are whole checkpoints, as other programs write them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec
from msgspec import Struct

from waypost.definition.shape import Shape
from waypost.errors import ValidationError, WorkflowConflictError
from waypost.history import children
from waypost.history.attachments import MAX_ATTACHMENT_BYTES, digest_of
from waypost.history.checkpoint import (
    FINISHED,
    WorkflowCheckpoint,
    WorkflowInterrupt,
    deserialize_workflow_checkpoint,
)
from waypost.history.format import decode_changes, encode_changes
from waypost.history.records import Header
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.values import JsonObject, check_count, check_name, fingerprint
from waypost.stores import attachments, family, journal, leases, remains
from waypost.stores.commit import Commit
from waypost.stores.database import Transaction
from waypost.stores.log import fetch_log, locate
from waypost.stores.store import Store, as_document, write_document
from waypost.stores.transfer.lines import (
    FORMAT,
    ChunkLine,
    DefinitionLine,
    EntryLine,
    HeadingLine,
    RunLine,
    decode_line,
)

_NOT_UTF8 = "it is not UTF-8. Windows PowerShell's > writes UTF-16, so export with --output FILE, or save it as UTF-8"


class _LineTag(Struct):
    waypost: Any = None


class _QuestionMetadata(Struct):
    """What Waypost reads in an interrupt's metadata."""

    kind: str = "gate"
    schema: JsonObject | None = None
    deadline_ms: int | None = None


@dataclass(slots=True)
class Imported:
    added: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)  # The store already had all that the file has of these.


async def import_runs(store: Store, file: IO[bytes], check_schema: Callable[[JsonObject], object]) -> Imported:
    """Add all that is in a file that can seek, or nothing. What the store already has is passed over.

    `check_schema` raises for a question's schema that no answer could be checked against.
    """

    async def read(tx: Transaction) -> Imported:
        file.seek(0)
        reader, number = _Reader(tx, store.namespace, check_schema), 0
        for number, line in enumerate(file, 1):
            with _errors_naming(f"Line {number}"):
                if text := line.decode("utf-8-sig").strip():
                    await reader.take(text)
        with _errors_naming(f"Line {number}, the last," if number else "The input"):
            return await reader.finish()

    return await store.database.write(read)


@contextlib.contextmanager
def _errors_naming(line: str) -> Iterator[None]:
    def message(fault: object) -> str:
        return f"{line} cannot be imported: {str(fault).rstrip('.')}. Nothing was imported."

    try:
        yield
    except WorkflowConflictError as error:
        raise WorkflowConflictError(message(error), run_id=error.run_id) from None
    except UnicodeDecodeError:
        raise ValidationError(message(_NOT_UTF8)) from None
    except (ValidationError, msgspec.DecodeError) as error:
        raise ValidationError(message(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, RecursionError, OverflowError) as error:
        raise ValidationError(message(f"it does not fit the lines before it ({error!r})")) from None


@dataclass(slots=True)
class _IncomingRun:
    """The run whose entries are being read."""

    line: RunLine
    replay: Replay
    stored: dict[int, bytes] | None  # Its entries by sequence, if the store has it already.
    header: Header | None = None
    log_bytes: int = 0


class _Reader:
    def __init__(self, tx: Transaction, namespace: str, check_schema: Callable[[JsonObject], object]) -> None:
        self._tx = tx
        self._namespace = namespace
        self._check_schema = check_schema
        self._good_schemas: set[str] = set()  # Checking is slow, and runs share them.
        self._added: dict[str, bool] = {}  # Every run in the file.
        self._runs_due: int | None = None
        self._incoming: _IncomingRun | None = None
        self._threads: set[str] = set()
        self._states: dict[str, JsonObject] = {}  # Of each thread's last completed run, so that none is read again.
        self._questions: list[tuple[str, WorkflowInterrupt]] = []
        self._attachment = bytearray()  # The one whose chunks are being read.
        self._attachments: set[str] = set()
        self._awaits: dict[str, list[str]] = {}  # By suspended run. Its children come after it in the file.

    async def take(self, text: str) -> None:
        try:
            tag = msgspec.json.decode(text, type=_LineTag).waypost
        except msgspec.DecodeError as error:
            raise ValidationError(f"each line must be one whole JSON object ({error})") from None
        if tag is None:
            self._require_whole_run()
            await self._take_checkpoint(deserialize_workflow_checkpoint(msgspec.json.decode(text)))
            return
        line = decode_line(text)
        if isinstance(line, EntryLine):
            await self._take_entry(line)
            return
        self._require_whole_run()
        if isinstance(line, HeadingLine):
            if not 1 <= line.format <= FORMAT:
                raise ValidationError(
                    f"it is in format {line.format}, and this Waypost reads up to {FORMAT}. Upgrade it"
                )
            self._runs_due = (self._runs_due or 0) + line.runs
        elif isinstance(line, DefinitionLine):
            _check_shape(line.shape)
            await journal.write_definition(self._tx, self._namespace, check_name(line.digest, "A digest"), line.shape)
        elif isinstance(line, ChunkLine):
            await self._take_chunk(line)
        else:
            await self._begin_run(line)

    async def _take_chunk(self, line: ChunkLine) -> None:
        self._attachment += line.data
        if len(self._attachment) > MAX_ATTACHMENT_BYTES:
            raise ValidationError(f"an attachment is over the limit of {MAX_ATTACHMENT_BYTES >> 20} MiB")
        if line.last:
            data, self._attachment = bytes(self._attachment), bytearray()
            if digest_of(data) != line.digest:
                raise ValidationError("an attachment's bytes do not match its digest. Export it again")
            await attachments.put(self._tx, self._namespace, line.digest, data)
            self._attachments.add(line.digest)

    async def finish(self) -> Imported:
        self._require_whole_run()
        if self._runs_due is None and not self._added:
            raise ValidationError("the file is empty")
        if self._runs_due:
            raise ValidationError(f"the file lacks {self._runs_due} of the runs that it announces. Export it again")
        # Last, so that the inbox has them in the order in which they were asked.
        for run_id, interrupt in sorted(self._questions, key=lambda each: each[1].created_at_ms or 0):
            await journal.add_to_inbox(self._tx, self._namespace, run_id, interrupt.interrupt_id, interrupt)
        for run_id, child_ids in self._awaits.items():
            if child_ids:
                await family.await_children(self._tx, self._namespace, run_id, child_ids)
        await attachments.drop_unused(self._tx, self._namespace, self._attachments)
        await self._tx.notify()
        imported = Imported()
        for run_id, added in self._added.items():
            (imported.added if added else imported.present).append(run_id)
        return imported

    def _require_whole_run(self) -> None:
        if incoming := self._incoming:
            raise ValidationError(f"run {incoming.line.run_id} lacks its entries after {incoming.replay.sequence}")

    async def _take_checkpoint(self, checkpoint: WorkflowCheckpoint) -> None:
        document = as_document(checkpoint)
        run_id, tx = checkpoint.run_id, self._tx
        head = await journal.lock_head(tx, self._namespace, run_id)
        if head and checkpoint.sequence <= head[0] and await self._holds(document):
            self._added.setdefault(run_id, False)
            return
        if await leases.is_owned(tx, self._namespace, run_id):
            raise WorkflowConflictError(f"run {run_id} has a live owner", run_id=run_id)
        alone = Replay()
        alone.apply(alone.change_to(document))
        _check_run(alone)
        self._check_questions(alone.run().interrupts.values())
        await write_document(tx, self._namespace, document)
        self._added[run_id] = True
        self._note_awaits(alone.run())

    async def _holds(self, document: JsonObject) -> bool:
        log = await fetch_log(self._tx, self._namespace, document["run_id"], whole=True)
        for _, change, replay in log.steps() if log else ():
            if change.sequence == document["sequence"]:
                return fingerprint(replay.document()) == fingerprint(document)
        return False

    async def _begin_run(self, line: RunLine) -> None:
        check_name(line.run_id, "A run's id")
        if not self._runs_due:
            raise ValidationError(f"no heading announces run {line.run_id}")
        self._runs_due -= 1
        if not self._attachments.issuperset(line.attachments):
            raise ValidationError(f"the file lacks an attachment of run {line.run_id}. Export it again")
        stored = None
        if await journal.lock_head(self._tx, self._namespace, line.run_id):
            log = await fetch_log(self._tx, self._namespace, line.run_id, whole=True)
            assert log is not None
            with log.reading():
                stored = {each.sequence: log.content(each) for each in log.entries}
        await remains.sweep_all(self._tx, self._namespace)
        self._added.setdefault(line.run_id, stored is None)
        inherited = None if line.inherits is None else await self._last_state(line.inherits)
        self._incoming = _IncomingRun(line, Replay(inherited=inherited), stored)

    async def _last_state(self, run_id: str) -> JsonObject:
        if run_id in self._states:
            return self._states[run_id]
        log = await fetch_log(self._tx, self._namespace, check_name(run_id, "A run's id"))
        if log is None:
            raise ValidationError(f"it continues from run {run_id}, which is neither above it nor in the store")
        return log.run().state

    async def _take_entry(self, entry: EntryLine) -> None:
        if (incoming := self._incoming) is None:
            raise ValidationError("it is an entry that follows no run")
        replay, run_id = incoming.replay, incoming.line.run_id
        if entry.previous != replay.sequence or not entry.changes:
            raise ValidationError(f"run {run_id} lacks its entry after {replay.sequence}")
        for change in entry.changes:
            if not replay.sequence < change.sequence <= min(incoming.line.sequence, 2**53):
                raise ValidationError(f"sequence {change.sequence} of run {run_id} is out of order")
            if change.inherits not in (None, incoming.line.inherits):
                raise ValidationError(f"run {run_id} continues from another run than its own line says")
            replay.apply(change)
            self._check_questions(filter(None, (change.interrupts or {}).values()))
        ends = replay.sequence == incoming.line.sequence
        if ends:
            _check_run(replay)
            self._check_questions(replay.run().interrupts.values())
        if incoming.stored is None:
            await self._store_entry(incoming, entry, ends=ends)
        elif not _is_same(incoming.stored.get(replay.sequence), entry, run_id):
            raise WorkflowConflictError(
                f"the store has run {run_id} with another history. Delete it there first", run_id=run_id
            )
        if ends:
            await self._end_run(incoming)

    async def _store_entry(self, incoming: _IncomingRun, entry: EntryLine, *, ends: bool) -> None:
        run = incoming.replay.run()
        if run.header is not incoming.header:
            await self._check_header(incoming, run.header)
        run.log_bytes = incoming.log_bytes
        commit = Commit.of(run, entry.changes, previous=entry.previous, replay=incoming.replay)
        incoming.log_bytes = run.log_bytes
        for time in commit.updated_at_ms, commit.due_at_ms:
            check_count(time or 0, "A time", least=0)
        if entry.checkpoint_id is not None:
            commit.checkpoint_id = check_name(entry.checkpoint_id, "A checkpoint's id")
            if await locate(self._tx, self._namespace, commit.checkpoint_id):
                raise WorkflowConflictError(f"another checkpoint has the id {commit.checkpoint_id}", run_id=run.run_id)
        commit.interrupts, commit.rebased = None, False  # `finish` fills the inbox.
        commit.queues = commit.copied = True
        commit.moved = commit.moved or ends
        await journal.write_commit(self._tx, self._namespace, commit)

    async def _check_header(self, incoming: _IncomingRun, header: Header) -> None:
        if header.run_id != incoming.line.run_id:
            raise ValidationError(f"it belongs to run {header.run_id!r}, not to {incoming.line.run_id}")
        _check_indexed(header)
        incoming.header, thread_id = header, header.thread_id
        if thread_id is not None and thread_id not in self._threads:
            self._threads.add(thread_id)
            sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2"
            for (other,) in await self._tx.rows(sql, self._namespace, thread_id):
                if other not in self._added:  # The imported turns would silently take the place of its own.
                    raise WorkflowConflictError(
                        f"the store has a thread {thread_id!r} of its own, with run {other}", run_id=other
                    )

    def _note_awaits(self, run: Run) -> None:
        awaited = children.awaited(run) if run.status == "suspended" else []
        self._awaits[run.run_id] = [check_name(child_id, "A child's id") for child_id in awaited]

    def _check_questions(self, interrupts: Iterable[WorkflowInterrupt]) -> None:
        for interrupt in interrupts:
            schema = msgspec.convert(interrupt.metadata, _QuestionMetadata).schema
            if schema is not None and (known := fingerprint(schema)) not in self._good_schemas:
                self._check_schema(schema)
                self._good_schemas.add(known)

    async def _end_run(self, incoming: _IncomingRun) -> None:
        run, self._incoming = incoming.replay.run(), None
        if run.status in ("failed", "cancelled"):
            retry = incoming.line.retried_as or await journal.retry_of(self._tx, self._namespace, run.run_id)
            if retry:
                await journal.remember_retry(self._tx, self._namespace, run.run_id, check_name(retry, "A run's id"))
        if incoming.stored is None and run.status not in FINISHED:
            self._questions += [(run.run_id, interrupt) for interrupt in run.interrupts.values()]
            self._note_awaits(run)
        if run.header.thread_id is not None and run.status == "completed":
            self._states.pop(incoming.line.inherits or "", None)
            self._states[run.run_id] = run.state


def _is_same(stored: bytes | None, entry: EntryLine, run_id: str) -> bool:
    return stored is not None and encode_changes(decode_changes(stored, run_id)) == encode_changes(entry.changes)


def _check_run(replay: Replay) -> None:
    """What is stored must be readable as a run and as a checkpoint."""
    run = replay.run()
    _check_indexed(run.header)
    check_count(run.due_at_ms or 0, "A time", least=0)
    if "" in run.nodes or "" in run.header.steps:
        raise ValidationError("a step has no name")
    if any(key != interrupt.interrupt_id for key, interrupt in run.interrupts.items()):
        raise ValidationError("an interrupt is filed under another's id")
    as_document(replay.checkpoint())


def _check_indexed(header: Header) -> None:
    for name in "workflow_name", "definition_digest", "idempotency_key", "thread_id", "forked_from_run_id":
        if (value := getattr(header, name)) is not None:
            check_name(value, f"The run's {name}")
    if header.tie:
        check_name(header.parent_run_id, "The run's parent_run_id")
    check_count(header.created_at_ms or 0, "A time", least=0)
    check_count(abs(header.priority), "A priority", least=0)
    if header.tenant is not None:
        check_name(header.tenant, "The run's tenant")


def _check_shape(shape: Shape) -> None:
    names = {step.name for step in shape.steps}
    if not names or any(edge.source not in names or edge.target not in names for edge in shape.edges):
        raise ValidationError(f"the definition of {shape.name!r} lacks some of its steps")
    for step in shape.steps:
        if step.workflow:
            _check_shape(step.workflow)
