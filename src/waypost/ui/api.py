"""The JSON API. Its docstrings are its OpenAPI description."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response, params
from msgspec import Struct
from pydantic import BaseModel, ConfigDict

from waypost.definition.shape import Shape, StepShape
from waypost.history.attachments import KEY
from waypost.history.checkpoint import WorkflowRunStatus
from waypost.inspection import reports
from waypost.inspection.call_tree import CallReport, CallRow, call_report, call_rows
from waypost.inspection.changes import MarkedDifference
from waypost.inspection.comparison import Comparison, compare, lineage
from waypost.inspection.diagram import Diagram, layout
from waypost.inspection.forecast import Forecast
from waypost.inspection.questions import Decision
from waypost.inspection.story import Moment
from waypost.inspection.timeline import Timeline, timeline_of
from waypost.stores.listing import RunSummary
from waypost.ui import files
from waypost.ui.answers import give_answer
from waypost.ui.inbox import InboxPage
from waypost.ui.inspector import Inspector, worked_out
from waypost.ui.routing import Routes

_RUN = "/runs/{run_id:path}"  # An imported run's id may hold a slash.
_MOST_RELATIVES = 200

At = Annotated[int | None, Query(ge=0, description="A checkpoint's sequence; by default the latest.")]
Stranded = Annotated[bool, Query(description="As its head says. Steps that were running then show as interrupted.")]


class About(Struct):
    store: str
    store_option: str
    read_only: bool
    user: str | None
    workflows: list[str]
    loaded_digests: list[str]
    open_questions: int


class RunPage(Struct):
    runs: list[RunSummary]
    next: int | None


class Family(Struct):
    """The runs that a run has led to: its retry and forks, and its newest children."""

    offspring: list[RunSummary]
    children: list[RunSummary]
    has_more_children: bool


class Edits(Struct):
    """What a fork changed in its source's state. It is null if the history of either is gone."""

    changes: list[MarkedDifference] | None


class Head(Struct):
    """A run is `stranded` if it is unfinished, and no process is there to continue it."""

    run_id: str
    sequence: int
    status: WorkflowRunStatus
    stranded: bool
    definition_digest: str
    is_function: bool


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
    """Without `undo`, the run stops at once, and its finished work stays as it is."""

    reason: str | None = None
    undo: bool = True


class ForkBody(_Body):
    """`state` is the whole state at that checkpoint, as edited, and `updates` are new values for some keys.

    A request that is repeated with its `idempotency_key` gives the same fork.
    """

    at: int | None = None
    state: dict[str, Any] | None = None
    updates: dict[str, Any] | None = None
    idempotency_key: str | None = None


class RetryBody(_Body):
    """`again` names calls to try again, though the code went on from their failures."""

    again: list[str] = []


class ForecastBody(RetryBody):
    action: Literal["fork", "retry"] = "fork"
    at: int | None = None
    updates: dict[str, Any] | None = None


class SignalBody(_Body):
    name: str
    value: Any = None
    idempotency_key: str | None = None


async def _head(inspector: Inspector, run_id: str) -> Head:
    stranded = await inspector.client.is_stranded(run_id)
    summary = await inspector.client.summary(run_id)
    digest = summary.definition_digest
    return Head(run_id, summary.sequence, summary.status, stranded, digest, await inspector.is_function(digest))


async def _bare(inspector: Inspector, run_id: str) -> Shape:
    header = (await inspector.story(run_id)).run.header
    return Shape(header.workflow_name, "", tuple(map(StepShape, header.steps)))


def add_lists(routes: Routes, inspector: Inspector, read_only: bool) -> None:
    client = inspector.client

    @routes.add("GET", "/about")
    async def about(request: Request) -> About:
        """The store, the workflows that have runs in it, and the definitions that can be forked and retried."""
        user = request.state.waypost_user
        names, digests, asking = await client.workflows(), list(inspector.workflows), await client.count_questions()
        return About(inspector.store_name, inspector.store_option, read_only, user, names, digests, asking)

    @routes.add("GET", "/runs")
    async def runs(
        workflow: str | None = None,
        status: WorkflowRunStatus | Literal["queued"] | None = None,
        tenant: str | None = None,
        parent: str | None = None,
        search: str | None = None,
        since_ms: int | None = None,
        until_ms: int | None = None,
        after: int | None = None,
        limit: int = 50,
    ) -> RunPage:
        """Newest first. `search` is the beginning of an id or any part of a key. `after` is a page's `next`."""
        page = await client.runs(
            workflow=workflow,
            status=None if status == "queued" else status,
            queued=status == "queued",
            tenant=tenant,
            parent=parent,
            containing=search or None,
            since_ms=since_ms,
            until_ms=until_ms,
            after=after,
            limit=limit,
        )
        return RunPage(list(page), page.next)

    @routes.add("GET", "/inbox")
    async def inbox(
        workflow: str | None = None, search: str | None = None, after: int | None = None, limit: int = 50
    ) -> InboxPage:
        """The open questions, oldest first, and those of their runs that nothing would continue.

        Each word of `search` must be in what a question shows, in any case, or begin its run's id.
        """
        return await inspector.inbox.page(workflow, search, after, limit)

    @routes.router.get("/attachments/{digest}", operation_id="attachment", response_class=Response)
    async def attachment(digest: str, size: int) -> Response:
        """An attachment's bytes, by its reference's `$attachment` and `size`."""
        return await files.download(
            client.attachment({KEY: digest, "size": size, "media_type": "application/octet-stream", "name": None})
        )

    @routes.add("GET", "/comparison")
    async def comparison(left: str, right: str) -> Comparison:
        """How two runs differ, at their latest checkpoints."""
        logs = [await lineage(client.store.journal, run_id) for run_id in (left, right)]
        return await worked_out(lambda: compare(*logs))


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
    async def timeline(run_id: str, at: At = None, stranded: Stranded = False) -> Timeline:
        """For each step, its stretches of work, waiting, backoff and outage."""
        story = await inspector.story(run_id, at)
        return await worked_out(lambda: timeline_of(story, stranded=stranded))

    @routes.add("GET", f"{_RUN}/calls")
    async def calls(run_id: str, at: At = None, stranded: Stranded = False) -> list[CallRow]:
        """The calls and waits inside each step, each followed by those that were made in it."""
        story = await inspector.story(run_id, at)
        return await worked_out(lambda: list(call_rows(story, stranded=stranded)))

    @routes.add("GET", f"{_RUN}/call")
    async def call(run_id: str, path: str, index: int, at: At = None, stranded: Stranded = False) -> CallReport:
        """One call of the step at `path`: its arguments, its result or error, and its attempts and backoffs."""
        return call_report(await inspector.story(run_id, at), path, index, stranded=stranded)

    @routes.add("GET", f"{_RUN}/family")
    async def family(run_id: str) -> Family:
        """The runs that this one has led to."""
        offspring = await inspector.client.runs(forked_from=run_id, limit=_MOST_RELATIVES)
        children = await inspector.client.runs(parent=run_id, limit=_MOST_RELATIVES)
        return Family(list(offspring), list(children), children.next is not None)

    @routes.add("GET", f"{_RUN}/edits")
    async def edits(run_id: str) -> Edits:
        """What was edited when this run was forked."""
        return Edits(await inspector.edits(run_id))

    @routes.add("GET", f"{_RUN}/decisions")
    async def decisions(run_id: str, ids: Annotated[list[str] | None, Query(alias="id")] = None) -> list[Decision]:
        """How the run's questions were closed: all of them, or those with an `id` that is given."""
        made = (await inspector.story(run_id)).decisions
        return [made[each] for each in ids or made if each in made]

    @routes.add("GET", f"{_RUN}/checkpoints")
    async def checkpoints(run_id: str, at: At = None) -> list[Moment]:
        """Every checkpoint up to `at`, oldest first."""
        return (await inspector.story(run_id, at)).moments

    @routes.add("GET", f"{_RUN}/checkpoint")
    async def checkpoint(run_id: str, at: At = None) -> reports.CheckpointReport:
        """The state and the open questions at one checkpoint, and what it changed."""
        story = await inspector.story(run_id, at)
        shape = await inspector.shape(story.run)
        return await worked_out(lambda: reports.checkpoint_report(story, shape))

    @routes.add("GET", f"{_RUN}/step")
    async def step(run_id: str, path: str, at: At = None, stranded: Stranded = False) -> reports.StepReport:
        """The step at a path such as `review[2]/draft`: its input, output, attempts, calls and usage."""
        story = await inspector.story(run_id, at)
        shape = await inspector.shape(story.run)
        return await worked_out(lambda: reports.step_report(story, path, shape, stranded=stranded))

    @routes.add("GET", _RUN)  # Last, since it matches all the others' paths too.
    async def run(run_id: str, at: At = None, stranded: Stranded = False) -> reports.RunReport:
        """A run, and where each of its steps, edges and gates stands."""
        return reports.run_report(await inspector.story(run_id, at), stranded=stranded)


def add_actions(routes: Routes, inspector: Inspector, guards: Sequence[params.Depends]) -> None:
    client = inspector.client

    @routes.add("POST", f"{_RUN}/answer", guards)
    async def answer(request: Request, run_id: str, body: AnswerBody) -> Head:
        """Approve or reject an open question. A signed-in user's name takes the place of `by`."""
        by = request.state.waypost_user or body.by
        await give_answer(client, run_id, body.interrupt_id, body.value, body.approved, body.reason, by)
        return await _head(inspector, run_id)

    @routes.add("POST", f"{_RUN}/signal", guards)
    async def signal(run_id: str, body: SignalBody) -> Head:
        """Send a signal. One that is repeated with its `idempotency_key` counts once."""
        await client.signal(run_id, body.name, body.value, idempotency_key=body.idempotency_key)
        return await _head(inspector, run_id)

    @routes.add("POST", f"{_RUN}/cancel", guards)
    async def cancel(run_id: str, body: CancelBody) -> Head:
        """Cancel a run for good. One that has finished stays as it is."""
        await client.cancel(run_id, reason=body.reason, undo=body.undo)
        return await _head(inspector, run_id)

    @routes.add("POST", f"{_RUN}/forecast", guards)
    async def forecast(run_id: str, body: ForecastBody) -> Forecast:
        """What a fork or a retry would run and pay again, or why it cannot be made. It changes nothing."""
        return await inspector.forecast(run_id, body.action, body.at, body.updates or {}, body.again)

    @routes.add("POST", f"{_RUN}/retry", guards)
    async def retry(run_id: str, body: RetryBody | None = None) -> Head:
        """Queue a failed run's retry for a worker, and return the new run's head."""
        return await _head(inspector, await inspector.retry(run_id, body.again if body else ()))

    @routes.add("POST", f"{_RUN}/fork", guards)
    async def fork(run_id: str, body: ForkBody) -> Head:
        """Queue a fork for a worker, and return the new run's head."""
        fork_id = await inspector.fork(
            run_id, body.at, state=body.state, updates=body.updates, idempotency_key=body.idempotency_key
        )
        return await _head(inspector, fork_id)
