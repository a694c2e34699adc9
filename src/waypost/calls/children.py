"""Child runs, as a step sees them: `ctx.start` is a recorded call, and `child.result()` a wait.

A child's id derives from the key of the call that starts it, so however often a crash repeats that call, there is one
child. A retry or a fork of the parent replays the call, and so *inherits* the child. The run that then does the
child's work may be a retry or a fork of it in turn: its *successor*.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypedDict, TypeVar

from msgspec.structs import replace

from waypost.calls.call import Progress
from waypost.calls.journal import Journal
from waypost.calls.pending import CallSite
from waypost.calls.user_code import PassThrough
from waypost.calls.waits import Waiting
from waypost.calls.work import Work, preview
from waypost.errors import ValidationError, WorkflowRunError, WorkflowStoreError
from waypost.history.calls import Ask
from waypost.history.records import Record, StartingCall, Wait
from waypost.history.values import JsonObject, JsonValue, fingerprint

T = TypeVar("T")
Value_co = TypeVar("Value_co", covariant=True)


class StartOptions(TypedDict, total=False):
    """Those of `start_workflow`. A child has its parent's `priority` and `tenant`, unless it is given others."""

    start_at_ms: int | None
    session: Any
    prompt: Any
    idempotency_key: str | None
    metadata: Mapping[str, object] | None
    state: object
    thread_id: str | None
    if_busy: Literal["queue", "reject", "supersede"]
    priority: int
    tenant: str | None
    timeout_ms: int | None


class Lineage(NamedTuple):
    """What it takes to find the run that does a child's work."""

    run_id: str  # The child's, as it was first started.
    key: str  # Of the call that started it. In a fork it is another than on record.
    attempt: tuple[int, int]  # The step's, and that of the task that the call is made in.
    forked: bool
    start: StartingCall


class Request(Protocol[Value_co]):
    """A child that is asked for: its workflow and options, checked, and bound to its parent's store."""

    name: str
    detached: bool
    inputs: JsonObject  # What tells it from other children of that workflow.

    async def create(self, key: str, start: StartingCall) -> tuple[str, bool]:
        """The child's id, and whether an earlier call with this key had created it."""

    async def successor(self, lineage: Lineage, *, retry_failed: bool) -> str: ...

    async def cancel(self, lineage: Lineage, reason: str | None) -> None: ...

    async def drive(self, run_id: str, deps: Any) -> None: ...

    def load(self, value: JsonValue) -> Value_co: ...


class Startable(Protocol[Value_co]):
    """Any workflow."""

    def _as_child(self, parent: Any, detached: bool, options: StartOptions) -> Request[Value_co]: ...


class Children(Protocol):
    """What the owner of a run does for its children."""

    def request(self, workflow: Startable[T], detached: bool, options: StartOptions) -> Request[T]: ...

    def generation(self, path: str) -> int:
        """How often the step has continued as new."""

    def meet(self, run_id: str, request: Request[Any]) -> None:
        """Now the owner has the child's code, should it have to drive it."""

    def inherit(self, lineage: Lineage, request: Request[Any]) -> None:
        """Have an attached child go on, if it ended with an earlier parent or belongs to a fork's source."""

    async def successor(self, lineage: Lineage, request: Request[Any]) -> str: ...


def _children_of(journal: Journal) -> Children:
    children: Children | None = journal.host.children
    if children is None:
        raise ValidationError(
            f"Step {journal.path!r} runs apart from its run's store, as on an engine or in step_context, so it cannot "
            "start a child. Start it from a workflow function's body, or from a step that runs locally."
        )
    return children


async def _storing(work: Awaitable[T]) -> T:
    """A store that fails stops the run. That is no failure of the call's, for the code to catch."""
    try:
        return await work
    except WorkflowStoreError as error:
        raise PassThrough from error


class ChildRun(Generic[Value_co]):
    """A run that `ctx.start` has queued. Its `run_id` is the same on every replay and retry."""

    def __init__(
        self, site: Callable[[], CallSite], request: Request[Value_co], lineage: Lineage, *, inherited: bool
    ) -> None:
        self.run_id = lineage.run_id
        self._site, self._request, self._lineage, self._inherited = site, request, lineage, inherited

    def __repr__(self) -> str:
        return f"ChildRun({self._request.name!r}, run_id={self.run_id!r})"

    def result(self) -> Coroutine[Any, Any, Value_co]:
        """Wait for its value. If it fails or is cancelled, this raises `WorkflowRunError`."""
        site, wait = self._site(), _Result(self._request, self._lineage, inherited=self._inherited)
        result: Coroutine[Any, Any, Value_co] = site.dispatch("child.result()", site.make(wait))
        return result

    def cancel(self, reason: str | None = None) -> Coroutine[Any, Any, None]:
        """Cancel it, unless it has finished."""
        if not isinstance(reason, str | None):
            raise ValidationError(f"reason must be a string; got {type(reason).__name__}.")
        site, call = self._site(), _Stop(self._request, self._lineage, self.run_id, reason)
        cancelled: Coroutine[Any, Any, None] = site.dispatch("child.cancel()", site.make(call))
        return cancelled


def start(
    site: Callable[[], CallSite], run_id: str, attempt: int, workflow: object, detached: bool, options: StartOptions
) -> Coroutine[Any, Any, ChildRun[Any]]:
    here = site()
    if not hasattr(type(workflow), "_as_child"):
        if isinstance(workflow, Coroutine):
            workflow.close()
        raise ValidationError(f"ctx.start takes a workflow, as in ctx.start(flow.with_args(x)); got {workflow!r}.")
    if not isinstance(detached, bool):
        raise ValidationError(f"detached must be True or False; got {detached!r}.")
    if unknown := options.keys() - StartOptions.__annotations__.keys():
        known = ", ".join(StartOptions.__annotations__)
        raise ValidationError(f"ctx.start has no option {min(unknown)!r}. Beside detached, it has {known}.")
    startable: Any = workflow
    call = _Start(site, _children_of(here.frame.journal).request(startable, detached, options), run_id, attempt)
    started: Coroutine[Any, Any, ChildRun[Any]] = here.dispatch(f"ctx.start({call.label})", here.make(call))
    return started


class _Stop(Work):
    def __init__(self, request: Request[Any], lineage: Lineage, run_id: str, reason: str | None) -> None:
        super().__init__("stop", request.name, run_id, per_attempt=False)
        self._request, self._lineage, self._reason, self.preview = request, lineage, reason, run_id

    async def _perform(self, frame: object) -> None:
        await _storing(self._request.cancel(self._lineage, self._reason))


class _Start(Work):
    outlives_interest = True

    def __init__(self, site: Callable[[], CallSite], request: Request[Any], parent_id: str, attempt: int) -> None:
        digest = fingerprint([request.inputs, request.detached])
        super().__init__("start", request.name, digest, per_attempt=False)
        self._site, self._request, self._parent_id, self._own_attempt = site, request, parent_id, attempt
        self.preview = preview((), request.inputs)

    @property
    def _starter(self) -> str:
        return f"{self._parent_id} {self.journal.attempt} {self._own_attempt}"

    @property
    def _where(self) -> StartingCall:
        path = self.journal.path
        return StartingCall(path, self.name, _children_of(self.journal).generation(path))

    async def _perform(self, frame: object) -> JsonValue:
        run_id, existed = await _storing(self._request.create(self.key, self._where))
        return {"run_id": run_id, "key": self.key, "by": None if existed else self._starter}

    def load(self, value: JsonValue) -> ChildRun[Any]:
        key, request, children = self.key, self._request, _children_of(self.journal)
        attempt = self.journal.attempt, self._own_attempt
        lineage = Lineage(value["run_id"], key, attempt, value["key"] != key, self._where)
        if inherited := value["by"] != self._starter:
            children.inherit(lineage, request)
        else:
            children.meet(lineage.run_id, request)
        return ChildRun(self._site, request, lineage, inherited=inherited)


class _Result(Waiting):
    def __init__(self, request: Request[Any], lineage: Lineage, *, inherited: bool) -> None:
        wait = Wait("child", "", lineage.run_id, child=lineage.run_id)
        super().__init__("child", request.name, request.name, Ask(wait))
        self._request, self._lineage, self._inherited = request, lineage, inherited
        self._finding: asyncio.Task[None] | None = None

    def start(self) -> None:
        if not self._inherited:
            super().start()
            return
        self.caller.move(self, Progress.RUNNING)
        self._finding = self.journal.loop.create_task(self._wait_for_successor())

    async def _wait_for_successor(self) -> None:
        try:
            successor = await _children_of(self.journal).successor(self._lineage, self._request)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self.caller.abort(self, PassThrough.of(error))
        else:
            self.ask = Ask(replace(self.ask.wait, child=successor))
            super().start()

    def result(self, record: Record) -> Any:
        if record.failure is None:
            try:
                return self._request.load(record.value)
            except ValidationError as error:
                raise self.journal.refuse(f"{error} Let its return type take the old results too, and retry.") from None
        run_id, status = record.value["run_id"], record.value["status"]
        fate = "failed" if status == "failed" else f"was {status}"
        why = f": {record.failure.message}" if record.failure.message else "."
        cause = record.failure.to_exception() if status == "failed" else None
        raise WorkflowRunError(f"Run {run_id} of {self.label!r} {fate}{why}", run_id=run_id, status=status) from cause

    def give_up(self, *, questions: bool) -> bool:
        self.close()
        return super().give_up(questions=questions)

    def close(self) -> None:
        if self._finding:
            self._finding.cancel()

    unwind = close
