"""What the API works with: a store, the workflows whose code is at hand, and the runs that it read last."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias, TypeVar

from waypost.errors import ValidationError, WorkflowDefinitionMismatchError
from waypost.history.records import Header
from waypost.history.snapshot import latest_id
from waypost.history.values import JsonObject, same
from waypost.inspection.story import Story
from waypost.runtime.client import WorkflowClient
from waypost.stores.store import Store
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
        self._stories: dict[object, Story] = {}

    @property
    def store_name(self) -> str:
        """A file below the working directory goes by its path from there."""
        return self.client.store.database.label.removeprefix(f"{Path.cwd()}{os.sep}")

    async def story(self, run_id: str, at: int | None = None) -> Story:
        """One page asks for several parts of the same story, so the last few are kept."""
        log = await self.client.store.journal.log(run_id, whole=True)
        at = log.head if at is None else at
        key = run_id, at, tuple(entry.checksum for entry in log.entries if entry.previous < at)
        story = self._stories.pop(key, None) or await worked_out(lambda: Story(log, at))
        self._stories[key] = story
        if len(self._stories) > _KEPT_STORIES:
            del self._stories[next(iter(self._stories))]
        return story

    async def fork(self, run_id: str, at: int | None, edited: JsonObject | None) -> str:
        source = (await self.story(run_id, at)).run
        workflow = self._workflow_of(source.header)
        updates = None if edited is None else _updates(source.state, edited)
        fork = await fork_workflow(workflow, run_id, checkpoint_id=latest_id(source), state_updates=updates, queue=True)
        return fork.run_id

    async def retry(self, run_id: str) -> str:
        workflow = self._workflow_of((await self.story(run_id)).run.header)
        return (await retry_workflow(workflow, run_id, queue=True)).run_id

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
