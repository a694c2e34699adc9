"""Telling a pass through a step about its calls with an undo that an earlier owner left unfinished."""

import logging
from typing import Any

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.execution import Execution, State
from waypost.calls.undoable import finish_calls
from waypost.definition.undos import task_of
from waypost.errors import ValidationError
from waypost.history.run import Run
from waypost.history.undos import Undo, unfinished
from waypost.scheduler.jobs import Execute
from waypost.scheduler.undo_book import runs_to_its_end

logger = logging.getLogger("waypost")


def prepare_shield(
    run: Run, job: Execute, execution: Execution, context: WorkflowFunctionContext, *, is_remote: bool
) -> None:
    shield, vertex = execution.journal.shield, job.place.vertex
    shield.tasks, shield.is_remote = vertex.undoable_tasks, is_remote
    if job.place.path not in run.undos or execution.state is State.PARKED:
        return

    async def adopt() -> None:
        while orphans := shield.unwanted_orphans():
            await finish(orphans)

    async def finish(orphans: list[Undo]) -> None:
        calls: list[Any] = []
        for undo in orphans:
            assert undo.task is not None
            try:
                calls.append((undo, task_of(vertex, undo.task).new_call(context, undo.task.arguments)))
            except ValidationError as error:  # It stays unfinished, so a person will be asked about it.
                logger.error("Run %s cannot finish %s. %s", run.run_id, undo.describe(job.place.path), error)
                del shield.orphans[undo.call]
        await finish_calls(execution.journal, calls)

    shield.covers_step = runs_to_its_end(job.place)
    shield.orphans = {undo.call: undo for undo in unfinished(run.undos[job.place.path], job.node) if undo.call}
    shield.adopt = lambda: execution.journal.loop.create_task(adopt())
    if job.halted:
        execution.halt()
