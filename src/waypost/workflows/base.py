"""What every kind of workflow can do."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, Self, TypedDict, Unpack

from waypost.adapters import WorkflowAdapter
from waypost.blocking import run_sync
from waypost.calls.children import StartOptions
from waypost.definition.agents import AgentObserver, AgentRunStore, AgentSession
from waypost.definition.mermaid import to_mermaid
from waypost.definition.plan import Plan
from waypost.definition.prompts import Prompt
from waypost.definition.results import Value, WorkflowRunResult
from waypost.definition.routes import WorkflowRoute
from waypost.definition.steps import Nestable, WorkflowEdge, WorkflowStep
from waypost.errors import ValidationError
from waypost.history.records import Header
from waypost.history.usage import WorkflowBudget
from waypost.history.values import JsonObject, check_count
from waypost.runtime.children import ChildRequest, undo_children
from waypost.runtime.driving.setup import Setup
from waypost.runtime.driving.storage import Storage
from waypost.runtime.events import WorkflowStream
from waypost.runtime.operations import Operations, new_run
from waypost.stores.protocols import WorkflowCheckpointStore, WorkflowLeaseManager
from waypost.stores.store import Store
from waypost.stores.urls import default_store, default_url, open_store

StoreLike = WorkflowCheckpointStore | str | os.PathLike[str]


class WorkflowAgent(Protocol):
    """Anything with a name that can be run."""

    @property
    def name(self) -> str: ...

    async def run(
        self, *, session: AgentSession | None = None, prompt: Any = None, parent_run_id: str | None = None
    ) -> WorkflowRunResult: ...


class RunInputs(TypedDict, total=False):
    session: AgentSession | None
    prompt: Prompt | None
    parent_run_id: str | None
    deps: Any
    idempotency_key: str | None
    metadata: Mapping[str, object] | None
    recover_running: bool
    state: object
    thread_id: str | None
    priority: int
    tenant: str | None
    timeout_ms: int | None


@dataclass(frozen=True, slots=True)
class Options:
    """Where and how a workflow runs. None of it is part of its definition."""

    store: WorkflowCheckpointStore | None
    run_store: AgentRunStore | None
    adapter: WorkflowAdapter | None
    lease_manager: WorkflowLeaseManager | None
    lease_ttl_ms: int
    lease_heartbeat_ms: int | None
    observer: AgentObserver | None
    budget: WorkflowBudget | None
    arguments: JsonObject | None = None

    def __post_init__(self) -> None:
        check_count(self.lease_ttl_ms, "lease_ttl_ms")
        if self.lease_heartbeat_ms is not None:
            check_count(self.lease_heartbeat_ms, "lease_heartbeat_ms")
            if self.lease_heartbeat_ms >= self.lease_ttl_ms:
                raise ValidationError("lease_heartbeat_ms must be less than lease_ttl_ms, or the lease would lapse.")
        if not isinstance(self.budget, WorkflowBudget | None):
            raise ValidationError("budget must be a WorkflowBudget(max_tokens=..., max_cost_usd=...).")
        for what, given, methods in (
            (
                "checkpoint_store",
                self.store,
                "append load_latest load_checkpoint find_by_idempotency_key list_checkpoints",
            ),
            ("lease_manager", self.lease_manager, "acquire renew release validate"),
            ("run_store", self.run_store, "save"),
            ("adapter", self.adapter, "dispatch"),
            ("observer", self.observer, "start_span"),
        ):
            if given is not None and (missing := [name for name in methods.split() if not hasattr(given, name)]):
                raise ValidationError(f"A {type(given).__name__} is no {what}: it lacks {', '.join(missing)}.")


def as_store(store: StoreLike | None) -> WorkflowCheckpointStore | None:
    return open_store(store) if isinstance(store, str | os.PathLike) else store


class Workflow(Nestable, Generic[Value]):
    plan: Plan
    _options: Options

    def __init__(self, plan: Plan, options: Options) -> None:
        for vertex in plan.vertices.values():
            if isinstance(inner := vertex.step.agent, Workflow):
                inner._check_as_step(vertex.step.name, plan, options)
        self.plan = plan
        self._options = options
        self._setup: tuple[tuple[int, str | None], Setup] | None = None

    def _check_as_step(self, name: str, outer: Plan, options: Options) -> None:
        """Refuse the settings that would have no effect there."""
        if self._options.budget not in (None, options.budget):
            raise ValidationError(f"Step {name!r} has a budget, but a run has one: give it to {outer.name!r}.")
        if self._options.arguments:
            raise ValidationError(
                f"Step {name!r} has with_args, but a step takes its arguments from the state. Put them there, or "
                "call the function from a step."
            )
        own = self.body and self.plan.state_type
        if own and not (outer.state_type and outer.state_type.cls is own.cls):
            raise ValidationError(
                f"Step {name!r} is a workflow function with the state_type {own.name}, but sees the state of its "
                f"graph: give that type to {outer.name!r}."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r}, steps={list(self.plan.names)})"

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def definition_version(self) -> str:
        return self.plan.version

    @property
    def definition_digest(self) -> str:
        return self.plan.digest

    @property
    def steps(self) -> tuple[WorkflowStep, ...]:
        return tuple(vertex.step for vertex in self.plan.vertices.values())

    @property
    def edges(self) -> tuple[WorkflowEdge | WorkflowRoute, ...]:
        return self.plan.edges

    @property
    def entrypoints(self) -> tuple[str, ...]:
        return self.plan.entrypoints

    @property
    def checkpoint_store(self) -> WorkflowCheckpointStore:
        return self.setup.storage.store

    @property
    def lease_manager(self) -> WorkflowLeaseManager:
        given = self._options.lease_manager
        return self.setup.storage.manager if given is None else given

    @property
    def setup(self) -> Setup:
        """Made on first use, and again in a forked process or if `WAYPOST_STORE` changes."""
        options = self._options
        circumstances = os.getpid(), default_url() if options.store is None else None
        if self._setup is None or self._setup[0] != circumstances:
            storage = Storage.of(default_store() if options.store is None else options.store, options.lease_manager)
            heartbeat_ms = options.lease_heartbeat_ms or max(1, options.lease_ttl_ms // 3)
            setup = Setup(
                self.plan,
                storage,
                options.run_store,
                options.adapter,
                options.observer,
                options.budget,
                options.lease_ttl_ms,
                heartbeat_ms,
                options.arguments,
            )
            self._setup = circumstances, setup
        return self._setup[1]

    def with_store(self, store: StoreLike) -> Self:
        """The same workflow on another store, or the URL of one, with that store's own leases."""
        return self._with(replace(self._options, store=as_store(store), lease_manager=None))

    def with_adapter(self, adapter: WorkflowAdapter | None) -> Self:
        """The same workflow with its steps on another engine."""
        return self._with(replace(self._options, adapter=adapter))

    def _with_arguments(self, arguments: JsonObject) -> Self:
        """It shares this one's store, also where that is a default one in memory."""
        setup, other = replace(self.setup, arguments=arguments), self._with(replace(self._options, arguments=arguments))
        other._setup = self._setup and (self._setup[0], setup)
        return other

    def _as_child(self, parent: tuple[Store, Header], detached: bool, options: StartOptions) -> ChildRequest[Value]:
        store, header = parent
        return ChildRequest(self.with_store(store).setup, store, header, detached, options)

    def _with(self, options: Options) -> Self:
        other = copy.copy(self)
        other._options, other._setup = options, None
        return other

    def state_of(self, result: WorkflowRunResult) -> Any:
        """A result's state as an instance of `state_type`. `result.state` itself is JSON, as the store has it."""
        return self.plan.state_type.load(result.state) if self.plan.state_type else result.state

    def to_mermaid(self) -> str:
        return to_mermaid(self.plan.shape)

    async def run(
        self,
        *,
        session: AgentSession | None = None,
        prompt: Prompt | None = None,
        parent_run_id: str | None = None,
        deps: Any = None,
        idempotency_key: str | None = None,
        metadata: Mapping[str, object] | None = None,
        recover_running: bool = True,
        state: object = None,
        thread_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        timeout_ms: int | None = None,
    ) -> WorkflowRunResult[Value]:
        """Run until it finishes or waits. With a known `idempotency_key`, return or continue that run instead."""
        setup = self.setup
        new = new_run(
            setup,
            session=session,
            prompt=prompt,
            parent_run_id=parent_run_id,
            idempotency_key=idempotency_key,
            metadata=metadata,
            state=state,
            thread_id=thread_id,
            priority=priority,
            tenant=tenant,
            timeout_ms=timeout_ms,
        )
        result = await Operations(setup, deps, session).run(new, recover=recover_running)
        if result.run_id != new.run_id and result.status in ("failed", "cancelled"):  # It may have ended unreplayed.
            await undo_children(setup, result.run_id, deps)
        return result

    def run_sync(self, **inputs: Unpack[RunInputs]) -> WorkflowRunResult[Value]:
        """`run`, for synchronous code."""
        return run_sync(self.run(**inputs))

    def stream(self, **inputs: Unpack[RunInputs]) -> WorkflowStream:
        """`run`, with its transitions, tokens and emitted data as they happen."""
        return WorkflowStream(self.run(**inputs))
