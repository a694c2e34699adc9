"""A checked definition, in the form that the scheduler reads. Every kind of workflow is one of these."""

import difflib
import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import msgspec

from waypost.calls.bodies import Body
from waypost.calls.registry import WITH_UNDO
from waypost.calls.user_code import check_callable
from waypost.definition.routes import WorkflowRoute
from waypost.definition.shape import EdgeShape, Shape, StepShape
from waypost.definition.state_type import StateType
from waypost.definition.steps import (
    Nestable,
    WorkflowEdge,
    WorkflowFunctionExecutor,
    WorkflowGate,
    WorkflowReducer,
    WorkflowStep,
    WorkflowStopCondition,
    as_list,
    as_names,
)
from waypost.definition.topology import Cycle, Topology
from waypost.definition.typed_state import RunTypes, StepTypes, check_keys
from waypost.errors import ValidationError
from waypost.history.undos import Undo
from waypost.history.values import check_count, check_name

MAX_NESTING = 50
DEFAULT_MAX_VISITS = 100


@dataclass(frozen=True, slots=True)
class Loop:
    max_iterations: int
    stop_condition: WorkflowStopCondition | None = None
    on_exhausted: Literal["complete", "fail"] = "complete"

    def __post_init__(self) -> None:
        check_count(self.max_iterations, "max_iterations")
        check_callable(self.stop_condition, "stop_condition")
        if self.on_exhausted not in ("complete", "fail"):
            raise ValidationError(f"on_exhausted is 'complete' or 'fail'; got {self.on_exhausted!r}.")


@dataclass(slots=True, eq=False)
class Vertex:
    """A step with its place in the graph."""

    step: WorkflowStep
    function: WorkflowFunctionExecutor | None
    plan: "Plan | None"  # The workflow that it nests.
    incoming: list[WorkflowEdge] = field(default_factory=list)
    outgoing: list[WorkflowEdge] = field(default_factory=list)
    before: WorkflowGate | None = None
    after: WorkflowGate | None = None
    route: WorkflowRoute | None = None
    unrouted: list[WorkflowEdge] = field(default_factory=list)  # Its outgoing edges that are no arms of its route.
    cycle: Cycle | None = None  # The outermost one that it lies on.
    undoes: Undo | None = None  # If it is no step of the user's, but stands for an undo.
    undoable_tasks: dict[str, Any] = field(default_factory=dict)  # Those that it has called in this process.
    _names_undoable: bool | None = None

    @property
    def body(self) -> Body | None:
        """If it is a workflow function."""
        return self.function if type(self.function) is Body else None

    @property
    def may_hide_undoable_calls(self) -> bool:
        """On an engine, a step tells of its calls only as it ends. So such a step must not be cut off there."""
        if self._names_undoable is None:
            self._names_undoable = not self.undoes and WITH_UNDO.has_one_named_in(self.function)
        return self._names_undoable

    @property
    def has_handler(self) -> bool:
        return any(edge.on_error for edge in self.unrouted)

    @property
    def on_reject(self) -> list[WorkflowEdge]:
        return [edge for edge in self.unrouted if edge.on_reject]


class Plan:
    def __init__(
        self,
        name: str,
        steps: Sequence[WorkflowStep],
        edges: Sequence[WorkflowEdge | WorkflowRoute],
        *,
        version: str,
        entrypoints: Sequence[str] | None = None,
        before: Mapping[str, WorkflowGate],
        after: Mapping[str, WorkflowGate],
        max_concurrency: int | None = None,
        reducers: Mapping[str, WorkflowReducer],
        loop: Loop | None = None,
        state_type: type | None = None,
        max_visits: int = DEFAULT_MAX_VISITS,
        body: Body | None = None,
    ) -> None:
        self.body = body  # If the workflow is a function, which is then its one step.
        self.name = check_name(name, "A workflow's name")
        self.version = check_name(version, "definition_version")
        self.edges = tuple(as_list(edges, "edges"))
        self._edges: list[WorkflowEdge] = []  # With each route as its arms.
        check_count(max_visits, "max_visits")
        self.max_visits = max_visits
        self.loop = loop
        self.max_concurrency = max_concurrency
        if max_concurrency is not None:
            check_count(max_concurrency, "max_concurrency")
        self.vertices: dict[str, Vertex] = {}
        self._add_steps(steps)
        self.names = tuple(self.vertices)
        self.depth: int = 1 + max(vertex.plan.depth if vertex.plan else 0 for vertex in self.vertices.values())
        if self.depth > MAX_NESTING:
            raise self._refusal(f"nests workflows over {MAX_NESTING} deep. To repeat steps, use a LoopAgent.")
        self._add_edges()
        for step_name, gate in before.items():
            self._vertex(step_name, "interrupt_before").before = gate
        for step_name, gate in after.items():
            self._vertex(step_name, "interrupt_after").after = gate
        self.entrypoints = self._entrypoints(entrypoints)
        self.topology = Topology(self.names, self._edges, (*self.entrypoints, *self.names))
        self._check_topology()
        self.order = self.topology.order
        for step_name, cycle in self.topology.cycles.items():
            self.vertices[step_name].cycle = cycle
        self.reducers = self._merged(reducers)
        self.state_type = None if state_type is None else StateType(state_type)
        is_typed = self.state_type or any(each.plan and each.plan.types for each in self.vertices.values())
        self.types: RunTypes | None = RunTypes(self) if is_typed else None
        if self.types:
            check_keys(self.types.scope)

    def _refusal(self, problem: str) -> ValidationError:
        return ValidationError(f"Workflow {self.name!r} {problem}")

    def _add_steps(self, steps: Sequence[WorkflowStep]) -> None:
        if not steps:
            raise self._refusal("has no steps. Add one, and keep the result: builder = builder.add_step(...).")
        key_names: set[str] = set()
        for step in steps:
            if step.name in self.vertices:
                raise self._refusal(f"has two steps named {step.name!r}. Rename one.")
            if (key_name := step.idempotency_key or step.name) in key_names:
                raise self._refusal(f"has two steps whose idempotency_key is {key_name!r}. Change one.")
            key_names.add(key_name)
            self.vertices[step.name] = Vertex(step, step.function, step.agent.plan if step.nested else None)

    def _add_edges(self) -> None:
        for given in self.edges:
            if isinstance(given, WorkflowRoute):
                self._add_route(given)
            elif isinstance(given, WorkflowEdge):
                self._edges.append(given)
            else:
                raise self._refusal(f"has {given!r} among its edges. Use WorkflowEdge(source, target).")
        ids: set[str] = set()
        for edge in self._edges:
            if edge.id in ids:
                raise self._refusal(f"has edge {edge.id!r} twice. Remove one, or give each a name= of its own.")
            ids.add(edge.id)
            source = self._vertex(edge.source, f"edge {edge.id!r}")
            source.outgoing.append(edge)
            if not edge.routed:
                source.unrouted.append(edge)
            self._vertex(edge.target, f"edge {edge.id!r}").incoming.append(edge)

    def _add_route(self, route: WorkflowRoute) -> None:
        source = self._vertex(route.source, "a route")
        if source.route:
            raise self._refusal(f"has two routes from {route.source!r}. Make them one, which may choose several steps.")
        for target in route.targets:
            self._vertex(target, f"the route from {route.source!r}")
        source.route = route
        self._edges += route.arms.values()

    def _vertex(self, name: str, used_by: str) -> Vertex:
        if name in self.vertices:
            return self.vertices[name]
        close = difflib.get_close_matches(str(name), self.vertices, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Add the step."
        raise self._refusal(f"has no step {name!r}, which {used_by} names. {advice}")

    def _entrypoints(self, named: Sequence[str] | None) -> tuple[str, ...]:
        if not named:
            return tuple(name for name, vertex in self.vertices.items() if not vertex.incoming) or self.names[:1]
        chosen = tuple(dict.fromkeys(as_names(named, "entrypoints")))
        for name in chosen:
            self._vertex(name, "entrypoints")
        return chosen

    def _check_topology(self) -> None:
        topology = self.topology
        if way_round := topology.endless_cycle():
            raise self._refusal(
                f"has a cycle: {' -> '.join(way_round)}, which can never end. "
                "Give one of its edges a condition=, use add_route, or put its steps in a LoopAgent."
            )
        for name in self.entrypoints:
            for edge in self.vertices[name].incoming:
                if edge.id not in topology.closing:
                    raise self._refusal(
                        f"starts at {name!r}, yet edge {edge.id!r} leads there, so {edge.source!r} "
                        "is unreachable or would come too late. Remove the edge or the entrypoint."
                    )
        reachable = max(topology.reached[name].stop for name in self.entrypoints)
        for name, vertex in self.vertices.items():
            unreachable = topology.reached[name].start >= reachable
            if unreachable and all(edge.id in topology.closing for edge in vertex.incoming):
                raise self._refusal(f"has the unreachable step {name!r}. Add an edge, or make it an entrypoint.")
        for edge in (edge for edge in self._edges if edge.on_reject and edge.target != edge.source):
            if topology.guarded[edge.source] & topology.bits[edge.target]:
                raise self._refusal(
                    f"sends a refusal at {edge.source!r} to {edge.target!r}, which could never run: it also follows "
                    f"{edge.source!r} by other edges, so the refusal cancels it. Give the handler a step of its own."
                )

    def _merged(self, reducers: Mapping[str, WorkflowReducer]) -> dict[str, WorkflowReducer]:
        """Nested workflows write the same state, so their reducers are this one's too."""
        if not isinstance(reducers, Mapping):
            raise self._refusal("needs its reducers by key, as in reducers={'messages': operator.add}.")
        merged = dict(reducers)
        for key, reducer in merged.items():
            check_name(key, "A reducer's key")
            if not callable(reducer) or inspect.iscoroutinefunction(reducer):
                raise self._refusal(f"needs a plain function (current, written) -> new as the reducer of {key!r}.")
        for vertex in self.vertices.values():
            if isinstance(inner := vertex.step.agent, Nestable) and not (vertex.plan and vertex.step.for_each):
                for key, reducer in inner.plan.reducers.items():
                    if merged.setdefault(key, reducer) != reducer:
                        raise self._refusal(
                            f"and its step {vertex.step.name!r} have different reducers for {key!r}. Use one function."
                        )
        return merged

    def keys_of(self, name: str) -> Iterator[str]:
        """The keys of this workflow's state that a step is known to write."""
        vertex = self.vertices[name]
        yield from vertex.step.keys
        if vertex.plan and not vertex.step.for_each:
            for inner in vertex.plan.names:
                yield from vertex.plan.keys_of(inner)

    def leaves(self, prefix: str = "") -> Iterable[tuple[str, Vertex]]:
        """The steps that execute, by their static paths."""
        for name, vertex in self.vertices.items():
            if vertex.plan:
                yield from vertex.plan.leaves(f"{prefix}{name}/")
            else:
                yield prefix + name, vertex

    def steps(self, prefix: str = "") -> Iterable[tuple[str, Vertex]]:
        """Likewise, with the nested workflows too."""
        for name, vertex in self.vertices.items():
            yield prefix + name, vertex
            if vertex.plan:
                yield from vertex.plan.steps(f"{prefix}{name}/")

    def types_at(self, static_path: str) -> StepTypes | None:
        if self.types is None:
            return None
        scope, (*holders, name) = self.types.scope, static_path.split("/")
        for holder in holders:
            scope = scope.of_step(holder).inside
        return scope.of_step(name)

    def gates(self) -> Iterator[WorkflowGate]:
        """At any depth."""
        for vertex in self.vertices.values():
            yield from filter(None, (vertex.before, vertex.after))
            if vertex.plan:
                yield from vertex.plan.gates()

    @cached_property
    def gates_as_one(self) -> WorkflowGate:
        gates = list(self.gates())
        shown = dict.fromkeys(key for gate in gates for key in gate.show)
        return WorkflowGate(gates[0].reason, list(shown), gates[0].timeout_ms) if gates else WorkflowGate()

    @cached_property
    def shape(self) -> Shape:
        steps = tuple(
            StepShape(
                name,
                vertex.step.output_key,
                vertex.step.metadata_key,
                vertex.step.history_key,
                vertex.step.for_each,
                vertex.step.executor_ref,
                vertex.step.definition_revision,
                gate_before=vertex.before is not None,
                gate_after=vertex.after is not None,
                workflow=vertex.plan.shape if vertex.plan else None,
                cyclic=vertex.cycle is not None,
                entry=vertex.cycle is not None and name in self.entrypoints,
                orchestrates=vertex.body is not None,
                undo=vertex.step.undo is not None,
            )
            for name, vertex in self.vertices.items()
        )
        edges = tuple(
            EdgeShape(
                edge.source,
                edge.target,
                edge.name,
                edge.on_error,
                edge.definition_revision,
                conditional=edge.condition is not None,
                on_reject=edge.on_reject,
                routed=edge.routed,
                closes=edge.id in self.topology.closing,
            )
            for edge in self._edges
        )
        return Shape(self.name, self.version, steps, edges, self.loop is not None, tuple(sorted(self.reducers)))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(dict(self.shape.facts()), order="sorted")).hexdigest()
