"""The JSON API. Its docstrings are its OpenAPI description."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Query, Request, params
from msgspec import Struct
from pydantic import BaseModel, ConfigDict

from waypost.definition.shape import Shape, StepShape
from waypost.history.checkpoint import WorkflowRunStatus
from waypost.inspection import reports
from waypost.inspection.comparison import Comparison, compare
from waypost.inspection.diagram import Diagram, layout
from waypost.inspection.questions import Question
from waypost.inspection.story import Moment, Span
from waypost.stores.listing import RunSummary
from waypost.ui.inspector import Inspector, worked_out
from waypost.ui.routing import Routes

_RUN = "/runs/{run_id:path}"  # An imported run's id may hold a slash.

At = Annotated[int | None, Query(ge=0, description="A checkpoint's sequence; by default the latest.")]


class About(Struct):
    store: str
    read_only: bool
    user: str | None
    workflows: list[str]
    loaded_digests: list[str]


class RunPage(Struct):
    runs: list[RunSummary]
    next: int | None


class InboxEntry(Struct):
    run_id: str
    workflow_name: str
    definition_digest: str
    interrupt: Question


class InboxPage(Struct):
    items: list[InboxEntry]
    stranded_run_ids: list[str]
    next: int | None


class Head(Struct):
    """A run is `stranded` if it is unfinished, and no process is there to continue it."""

    run_id: str
    sequence: int
    status: WorkflowRunStatus
    stranded: bool


class _Body(BaseModel):
    # A misspelt `approved` must not approve.
    model_config = ConfigDict(extra="forbid", strict=True)


class AnswerBody(_Body):
    interrupt_id: str
    approved: bool
    value: Any = None
    reason: str | None = None
    by: str | None = None


class CancelBody(_Body):
    reason: str | None = None


class ForkBody(_Body):
    """`state` is the whole state at that checkpoint, as edited."""

    at: int | None = None
    state: dict[str, Any] | None = None


async def _head(inspector: Inspector, run_id: str) -> Head:
    stranded = await inspector.client.is_stranded(run_id)
    summary = await inspector.client.summary(run_id)
    return Head(run_id, summary.sequence, summary.status, stranded)


async def _bare(inspector: Inspector, run_id: str) -> Shape:
    header = (await inspector.story(run_id)).run.header
    return Shape(header.workflow_name, "", tuple(map(StepShape, header.steps)))


def add_lists(routes: Routes, inspector: Inspector, read_only: bool) -> None:
    client = inspector.client

    @routes.add("GET", "/about")
    async def about(request: Request) -> About:
        """The store, the workflows that have runs in it, and the definitions that can be forked and retried."""
        user = request.state.waypost_user
        return About(inspector.store_name, read_only, user, await client.workflows(), list(inspector.workflows))

    @routes.add("GET", "/runs")
    async def runs(
        workflow: str | None = None,
        status: WorkflowRunStatus | None = None,
        search: str | None = None,
        since_ms: int | None = None,
        until_ms: int | None = None,
        after: int | None = None,
        limit: int = 50,
    ) -> RunPage:
        """Newest first. `search` begins an id, with or without its `wf_`, or a key. `after` is a page's `next`."""
        page = await client.runs(
            workflow=workflow,
            status=status,
            search=search or None,
            since_ms=since_ms,
            until_ms=until_ms,
            after=after,
            limit=limit,
        )
        return RunPage(list(page), page.next)

    @routes.add("GET", "/inbox")
    async def inbox(workflow: str | None = None, after: int | None = None, limit: int = 50) -> InboxPage:
        """The open questions, oldest first, and those of their runs that nothing would continue."""
        page = await client.inbox(workflow=workflow, after=after, limit=limit)
        served = {digest for digest in {item.definition_digest for item in page} if await client.is_served(digest)}
        unserved = dict.fromkeys(item.run_id for item in page if item.definition_digest not in served)
        items = [
            InboxEntry(item.run_id, item.workflow_name, item.definition_digest, Question.of(item.interrupt))
            for item in page
        ]
        return InboxPage(items, [run_id for run_id in unserved if await client.is_stranded(run_id)], page.next)

    @routes.add("GET", "/comparison")
    async def comparison(left: str, right: str) -> Comparison:
        """How two runs differ, at their latest checkpoints."""
        logs = [await client.store.journal.log(run_id) for run_id in (left, right)]
        return await worked_out(lambda: compare(*(log.run() for log in logs)))


def add_views(routes: Routes, inspector: Inspector) -> None:
    @routes.add("GET", f"{_RUN}/head")
    async def head(run_id: str) -> Head:
        """How far a run has come. It is cheap enough to poll."""
        return await _head(inspector, run_id)

    @routes.add("GET", f"{_RUN}/diagram")
    async def diagram(
        run_id: str, digest: str | None = None, folded: Annotated[list[str] | None, Query()] = None
    ) -> Diagram:
        """The run's definition, laid out. `digest` names an earlier one, from before an upgrade.

        Where the store lacks the definition, as for an imported run, it has the steps alone.
        """
        summary = await inspector.client.summary(run_id)
        shape = await inspector.client.shape(digest or summary.definition_digest) or await _bare(inspector, run_id)
        return await worked_out(lambda: layout(shape, folded or ())) if shape.steps else Diagram(0, 0, [], [])

    @routes.add("GET", f"{_RUN}/timeline")
    async def timeline(run_id: str, at: At = None) -> list[Span]:
        """Every attempt and every wait, in the order that they began."""
        return (await inspector.story(run_id, at)).spans

    @routes.add("GET", f"{_RUN}/checkpoints")
    async def checkpoints(run_id: str, at: At = None) -> list[Moment]:
        """Every checkpoint up to `at`, oldest first."""
        return (await inspector.story(run_id, at)).moments

    @routes.add("GET", f"{_RUN}/checkpoint")
    async def checkpoint(run_id: str, at: At = None) -> reports.CheckpointReport:
        """The state and the open questions at one checkpoint, and what it changed."""
        return reports.checkpoint_report(await inspector.story(run_id, at))

    @routes.add("GET", f"{_RUN}/step")
    async def step(run_id: str, path: str, at: At = None) -> reports.StepReport:
        """The step at a path such as `review[2]/draft`: its input, output, attempts, effects and usage."""
        return reports.step_report(await inspector.story(run_id, at), path)

    @routes.add("GET", _RUN)  # Last, since it matches all the others' paths too.
    async def run(run_id: str, at: At = None) -> reports.RunReport:
        """A run, and where each of its steps, edges and gates stands."""
        return reports.run_report(await inspector.story(run_id, at))


def add_actions(routes: Routes, inspector: Inspector, guards: Sequence[params.Depends]) -> None:
    client = inspector.client

    @routes.add("POST", f"{_RUN}/answer", guards)
    async def answer(request: Request, run_id: str, body: AnswerBody) -> Head:
        """Approve or reject an open question. A signed-in user's name takes the place of `by`."""
        by = request.state.waypost_user or body.by
        await client.answer(run_id, body.interrupt_id, body.value, approved=body.approved, reason=body.reason, by=by)
        return await _head(inspector, run_id)

    @routes.add("POST", f"{_RUN}/cancel", guards)
    async def cancel(run_id: str, body: CancelBody) -> Head:
        """Cancel a run for good. One that has finished stays as it is."""
        await client.cancel(run_id, reason=body.reason)
        return await _head(inspector, run_id)

    @routes.add("POST", f"{_RUN}/retry", guards)
    async def retry(run_id: str) -> Head:
        """Queue a failed run's retry for a worker, and return the new run's head."""
        return await _head(inspector, await inspector.retry(run_id))

    @routes.add("POST", f"{_RUN}/fork", guards)
    async def fork(run_id: str, body: ForkBody) -> Head:
        """Queue a fork for a worker, and return the new run's head."""
        return await _head(inspector, await inspector.fork(run_id, body.at, body.state))
