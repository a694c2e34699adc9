"""What the API works with: a store, the workflows whose code is at hand, and the runs that it read last."""

import asyncio
import gc
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

from waypost.definition.shape import Shape
from waypost.errors import (
    ValidationError,
    WorkflowConflictError,
    WorkflowDefinitionMismatchError,
    WorkflowRunNotFoundError,
)
from waypost.history.records import Header
from waypost.history.run import Run
from waypost.history.snapshot import latest_id
from waypost.history.values import JsonObject, same, to_json_object
from waypost.inspection.changes import MarkedDifference, differences, marked
from waypost.inspection.forecast import Forecast, forecast
from waypost.inspection.story import Story
from waypost.inspection.subjects import lacks_subject
from waypost.runtime.client import WorkflowClient
from waypost.runtime.operations import Operations
from waypost.stores.journal import retry_of
from waypost.stores.sqlite import SQLiteDatabase
from waypost.stores.store import Store
from waypost.ui.inbox import Inbox
from waypost.workflows.actions import fork_workflow, retry_workflow
from waypost.workflows.base import Workflow

StoreOrUrl: TypeAlias = Store | str | os.PathLike[str] | None

T = TypeVar("T")

_KEPT_STORIES = 4


async def worked_out(function: Callable[[], T]) -> T:
    """Off the event loop, and with the cycle collector at rest: it would scan a long run over and over."""

    def undisturbed() -> T:
        if not gc.isenabled():
            return function()
        gc.disable()
        try:
            return function()
        finally:
            gc.enable()

    return await asyncio.to_thread(undisturbed)


class Inspector:
    def __init__(self, store: StoreOrUrl, workflows: Iterable[Workflow] | Workflow) -> None:
        self.client = WorkflowClient(store)
        given = list(workflows) if isinstance(workflows, Iterable) else [workflows]
        if not all(isinstance(workflow, Workflow) for workflow in given):
            raise ValidationError("workflows must be built workflows. For a builder, pass builder.build().")
        self.workflows = {each.definition_digest: each.with_store(self.client.store) for each in given}
        self.inbox = Inbox(self.client)
        self._reading: dict[tuple[str, int], asyncio.Task[Story]] = {}
        self._functions: dict[str, bool] = {}
        self._stories: dict[object, Story] = {}

    @property
    def store_name(self) -> str:
        """A file below the working directory goes by its path from there."""
        return self.client.store.database.label.removeprefix(f"{Path.cwd()}{os.sep}")

    @property
    def store_option(self) -> str:
        """What a command needs to reach this store. A server's URL may hold a password, so it stays a placeholder."""
        store = self.client.store
        is_path = isinstance(store.database, SQLiteDatabase) and store.namespace == "default"
        return shlex.join(["--store", store.database.label if is_path else "URL"])

    async def story(self, run_id: str, at: int | None = None) -> Story:
        """One page asks for several parts of the same story. Those that ask at once share one reading of the log."""
        if at is None:  # The latest must not be older than the request.
            return await self._story(run_id, None)
        if (run_id, at) not in self._reading:
            reading = self._reading[run_id, at] = asyncio.create_task(self._story(run_id, at))
            reading.add_done_callback(lambda _: self._reading.pop((run_id, at)))
        return await asyncio.shield(self._reading[run_id, at])

    async def _story(self, run_id: str, at: int | None) -> Story:
        """The last few are kept."""
        log = await self.client.store.journal.log(run_id, whole=True)
        at = log.head if at is None else at
        key = run_id, at, at == log.head, tuple(entry.checksum for entry in log.entries if entry.previous < at)
        story = self._stories.pop(key, None) or await worked_out(lambda: Story(log, at))
        self._stories[key] = story
        if len(self._stories) > _KEPT_STORIES:
            del self._stories[next(iter(self._stories))]
        return story

    async def shape(self, run: Run) -> Shape | None:
        """A definition is large, and is needed only to find what a gate is about."""
        if any(map(lacks_subject, run.interrupts.values())):
            return await self.client.shape(run.header.definition_digest)
        return None

    async def is_function(self, digest: str) -> bool:
        """Whether the definition is a workflow function's. It is asked on every poll, and never changes."""
        if digest not in self._functions and (shape := await self.client.shape(digest)):
            self._functions[digest] = len(shape.steps) == 1 and shape.steps[0].orchestrates
        return self._functions.get(digest, False)

    async def fork(
        self,
        run_id: str,
        at: int | None,
        *,
        state: JsonObject | None = None,
        updates: JsonObject | None = None,
        idempotency_key: str | None = None,
    ) -> str:
        """It takes the whole edited `state`, or `updates` to some keys, or both."""
        source = (await self.story(run_id, at)).run
        fork = await fork_workflow(
            self._workflow_of(source.header),
            run_id,
            checkpoint_id=latest_id(source),
            state_updates=({} if state is None else _updates(source.state, state)) | (updates or {}),
            idempotency_key=idempotency_key,
            queue=True,
        )
        return fork.run_id

    async def retry(self, run_id: str, again: Sequence[str] = ()) -> str:
        workflow = self._workflow_of((await self.story(run_id)).run.header)
        await self._check_retry_is_not_gone(run_id)
        return (await retry_workflow(workflow, run_id, queue=True, again=again)).run_id

    async def _check_retry_is_not_gone(self, run_id: str) -> None:
        """`retry_workflow` would only log that, and start nothing."""
        store = self.client.store
        retry_id = await store.database.read(lambda tx: retry_of(tx, store.namespace, run_id))
        if retry_id and not await self.client.runs(forked_from=run_id, search=retry_id):
            raise WorkflowConflictError(
                f"Run {run_id} was retried as {retry_id}, which has since been deleted. A run is retried once, so that "
                "nothing is paid twice. Fork it instead.",
                run_id=run_id,
            )

    async def forecast(
        self, run_id: str, action: Literal["fork", "retry"], at: int | None, updates: JsonObject, again: Sequence[str]
    ) -> Forecast:
        """The new run is made as for the real thing, so it is refused for the same reasons, but it is not stored."""
        source = (await self.story(run_id, at)).run
        operations = Operations(self._workflow_of(source.header).setup)
        if action == "retry":
            await self._check_retry_is_not_gone(run_id)
            new = await operations.retry(run_id, tuple(again))
        else:
            new = await operations.fork(run_id, latest_id(source), to_json_object(updates, "updates"), None)
        story = await self.story(run_id)
        return await worked_out(lambda: forecast(story, new, operations.setup.plan))

    async def edits(self, run_id: str) -> list[MarkedDifference] | None:
        """How a fork's first state differs from its source's, or None if either is gone."""
        journal = self.client.store.journal
        try:
            first = (await self.story(run_id, 0)).run
            source = await journal.load_at(first.header.forked_from_checkpoint_id or f"{run_id}@0")
        except WorkflowRunNotFoundError:
            return None
        return await worked_out(lambda: marked(differences(source.state, first.state)))

    def _workflow_of(self, header: Header) -> Workflow:
        """Failing that, one of the same name, whose refusal will say what differs."""
        namesakes = (each for each in self.workflows.values() if each.name == header.workflow_name)
        if workflow := self.workflows.get(header.definition_digest) or next(namesakes, None):
            return workflow
        raise WorkflowDefinitionMismatchError(
            f"The code of workflow {header.workflow_name!r} is not loaded. Start the inspector as: waypost ui FILE.py"
        )


def _updates(state: JsonObject, edited: JsonObject) -> JsonObject:
    if removed := [key for key in state if key not in edited]:
        raise ValidationError(f"A fork cannot remove the state's key {removed[0]!r}. Set it to null instead.")
    return {key: value for key, value in edited.items() if key not in state or not same(state[key], value)}
