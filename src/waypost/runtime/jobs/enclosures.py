"""Attachments on their way to a step on an engine, and back.

A request has only references. A worker whose workflow is on the run's store reads from there, and puts large new
files there. Any other worker answers, before the step runs, that it wants the bytes, and is sent the request again with
as many as the engine takes.
"""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NoReturn

from waypost.adapters import WorkflowAdapter, WorkflowStepOutcome, WorkflowStepRequest
from waypost.adapters.envelopes import WITH_FILES
from waypost.calls.user_code import PassThrough
from waypost.errors import ValidationError, WorkflowStoreError
from waypost.history.attachments import Attachment, Content, in_hand, revive
from waypost.history.values import to_json
from waypost.stores.attachments import AttachmentGoneError, StoredAttachments, is_running
from waypost.stores.sqlite import SQLiteDatabase
from waypost.stores.store import Store

_WANTED = "AttachmentsWanted"
_SMALL_BYTES = 64 * 1024  # A reply takes this much along, without a look at the store.
_ENVELOPE_BYTES = 128  # What an enclosed file adds beside its bytes.


class Courier:
    """The calling side: an adapter, for one request."""

    def __init__(self, adapter: WorkflowAdapter) -> None:
        self._adapter = adapter
        self._resent: WorkflowStepRequest | None = None

    async def dispatch(self, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        outcome = await self._adapter.dispatch(request)
        if isinstance(outcome, WorkflowStepOutcome) and outcome.error and outcome.error.get("type") == _WANTED:
            try:
                self._resent = await _with_files(request, getattr(self._adapter, "max_request_bytes", math.inf))
            except WorkflowStoreError as error:  # No fault of the step's.
                raise PassThrough from error
            outcome = await self._adapter.dispatch(self._resent)
        if returned := revive(outcome):
            given = {each.digest: each.content for each in revive(request)}
            revive(returned, given.get)
        return outcome

    async def cancel(self, request: WorkflowStepRequest) -> None:
        if cancel := getattr(self._adapter, "cancel", None):
            await cancel(self._resent or request)


async def _with_files(request: WorkflowStepRequest, max_bytes: float) -> WorkflowStepRequest:
    """The input's files go first, and then the others from the smallest up."""
    copied = {
        name: to_json(getattr(request, name), max_bytes=math.inf, depth=-8) for name in ("input", "state", "metadata")
    }
    copied["metadata"][WITH_FILES] = True
    request = replace(request, **copied)
    room = max_bytes - 2 * len(request.to_json().encode())  # Twice, since an engine may count escapes.
    files, loaded = revive(request), dict[str, bytes | None]()
    for each in [*revive([request.input]), *sorted(files, key=lambda each: each.size)]:
        size = each.size * 4 // 3 + _ENVELOPE_BYTES
        if each.digest not in loaded and size <= room:
            loaded[each.digest] = await _bytes_of(each)
            room -= size
    for each in files:
        each.content = loaded.get(each.digest)
    return request


async def _bytes_of(attachment: Attachment) -> bytes | None:
    with contextlib.suppress(AttachmentGoneError):
        return None if attachment.content is None else await attachment.read()
    return None


class _NotSent:
    """The `Source` of a file that a worker has no way to."""

    async def read(self, attachment: Attachment) -> NoReturn:
        self.read_sync(attachment)

    def read_sync(self, attachment: Attachment) -> NoReturn:
        raise ValidationError(
            f"{attachment!r} is too large for the engine to bring, or is gone. "
            "Give the engine's worker the run's store, with WAYPOST_STORE or with_store."
        )


async def with_attachments(
    request: WorkflowStepRequest, workflow: object, run_step: Callable[[], Awaitable[WorkflowStepOutcome]]
) -> WorkflowStepOutcome:
    """The worker's side: run a step of the workflow so that it can read its files, and return new ones."""
    run_id, given = request.current.workflow_run_id, revive(request)
    if unread := [each for each in given if each.content is None]:
        source: Content = _NotSent() if request.metadata.get(WITH_FILES) else await _shared_store(workflow, run_id)
        if source is None:
            wanted = {"type": _WANTED, "message": "This worker is not on the run's store, and needs its attachments."}
            return WorkflowStepOutcome.for_request(request, status="failed", error=wanted)
        for each in unread:
            each.content = source

    outcome = await run_step()
    returned, brought = revive(outcome), {each.digest for each in given}
    for each in returned:
        if each.digest in brought:  # The caller has it.
            each.content = None
        else:
            each.content = await _bytes_of(each)
    if sum(map(len, in_hand(returned).values())) > _SMALL_BYTES and (store := await _shared_store(workflow, run_id)):
        with contextlib.suppress(WorkflowStoreError):  # Then they go with the reply, if they fit.
            await store.add(run_id, [each for each in returned if isinstance(each.content, bytes)])
    return outcome


async def _shared_store(workflow: object, run_id: str) -> StoredAttachments | None:
    with contextlib.suppress(WorkflowStoreError):
        store = getattr(workflow, "checkpoint_store", None)
        if not isinstance(store, Store):
            return None
        if isinstance(store.database, SQLiteDatabase) and not os.path.exists(store.database.label):
            return None  # A look would create it.
        if await store.database.read(lambda tx: is_running(tx, store.namespace, run_id)):
            return store.journal.attachments
    return None
