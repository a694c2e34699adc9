"""Moving a run to another definition of its workflow.

Work that has begun must fit the new definition as it stands, or the upgrade is refused. For a step that has not
begun, whatever was decided or approved under other circumstances is forgotten, and the scheduler decides it again.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.definition.shape import Shape
from waypost.definition.steps import WorkflowEdge, WorkflowGate
from waypost.definition.topology import Cycle
from waypost.errors import ValidationError, WorkflowDefinitionMismatchError
from waypost.history.checkpoint import FINISHED
from waypost.history.paths import (
    around,
    gate_id,
    indexed,
    inside,
    is_indexed,
    is_undo,
    parent,
    prefix_of,
    split_edge,
    split_gate,
    static,
)
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.values import JsonObject
from waypost.scheduler.backtracking import Backtracking
from waypost.scheduler.edits import update_state
from waypost.scheduler.first_visits import with_first_visits
from waypost.scheduler.gates import gated_steps, is_handled
from waypost.scheduler.queries import prefixes
from waypost.scheduler.redoing import with_undos_of
from waypost.scheduler.renaming import Renaming, gates_of, has_new_route, is_rerouted
from waypost.scheduler.visits import step_name, taken_back, visits_of


def upgraded(source: Run, old: Shape | None, plan: Plan, renamed: Mapping[str, str], state_updates: JsonObject) -> Run:
    """`renamed` is from an old step's static path, such as `review/draft`, to its new name."""
    run = with_undos_of(plan, _Upgrade(source, old, plan, renamed, state_updates).result())
    run.header = replace(run.header, definition_version=plan.version, definition_digest=plan.digest, steps=plan.names)
    run.schema_version = 2
    return run


class _Upgrade:
    def __init__(
        self, source: Run, old: Shape | None, plan: Plan, renamed: Mapping[str, str], state_updates: JsonObject
    ) -> None:
        renaming = Renaming(renamed)
        self._source, self._plan, self._renamed, self._updates = source, plan, renamed, state_updates
        self._run = renaming.run(source, old, plan.shape)
        self._old_shape = old  # A store of the user's own keeps none.
        self._old = dict(renaming.steps(old)) if old else {}
        self._new = dict(Renaming({}).steps(plan.shape))
        self._run = with_first_visits(self._run, plan, self._refusal)
        ran = [path for path, node in self._run.nodes.items() if node.attempt]
        self._gated = gated_steps(self._run)
        self._begun = {*ran, *(outer for path in ran for outer in around(path))}

        # What the walk through the new plan finds to keep.
        self._paths: set[str] = set()
        self._edges: set[str] = set()
        self._gates: set[str] = set()
        self._past: set[str] = set()  # Finished laps, items and nested workflows, which stay as they ran.
        self._refusals: set[str] = set()  # Steps that were refused, and that the run has gone on from.
        self._unsettled: set[str] = set()  # Steps on a cycle that goes on, and those that have a gate to ask again.
        self._misplaced: list[str] = []

    def result(self) -> Run:
        self._check_whole()
        self._workflow(self._plan, "")
        self._check_refusals()
        self._drop_the_rest()
        if self._misplaced:  # Checked last: a forgotten rename causes this too, and has a better message.
            raise self._refusal(self._misplaced[0])
        self._move_outputs()
        update_state(self._run, self._updates)
        return self._run

    def _refusal(self, problem: str) -> WorkflowDefinitionMismatchError:
        return WorkflowDefinitionMismatchError(f"Run {self._run.run_id} cannot be upgraded: {problem}")

    def _check_whole(self) -> None:
        source, old = self._source, self._old_shape
        begun = {static(path) for path, node in source.nodes.items() if node.key}
        reached = (*source.nodes, *source.visits, *(split_gate(gate)[1] for gate in source.gates))
        known = {path for path, _ in Renaming({}).steps(old)} if old else {*map(static, reached)}
        for path, name in self._renamed.items():
            new_path = Renaming(self._renamed).path(path)
            if path not in known:
                raise self._refusal(f"renamed= names {path!r}, which is no step of its old definition.")
            if new_path not in self._new:
                raise self._refusal(
                    f"renamed= gives {path!r} the name {name!r}, which is no step of the new definition."
                )
            if path in begun and path in self._new and new_path != path:
                raise self._refusal(
                    f"the new step {path!r} would get the renamed one's idempotency key. Rename it too."
                )
        if len(self._old if old else self._run.nodes) < len(known if old else source.nodes):
            raise self._refusal("renamed= gives two steps one name.")
        if ("" in source.laps) != (self._plan.loop is not None):
            raise self._refusal("one of the two definitions is a loop, and the other is not.")

    def _check_refusals(self) -> None:
        """Only a refusal that an `on_reject` edge has dealt with can go along."""
        run = self._run
        for answer in map(run.answers.get, run.gates.values()):
            if answer and not answer.approved:
                paths = answer.path, *around(answer.path)
                if self._refusals.isdisjoint(paths) and not any(outer in run.outputs for outer in paths[1:]):
                    raise self._refusal(f"its gate at {answer.path!r} was refused. Let it end, or cancel it.")

    def _workflow(self, plan: Plan, path: str, *, afresh: bool = False) -> None:
        *earlier, latest = prefixes(self._run, plan, path)
        for prefix in earlier:
            self._past.add(prefix[:-1])
            for name in plan.names:
                self._run.nodes.setdefault(prefix + name, Node("skipped"))
        for name in plan.order:
            if (cycle := plan.vertices[name].cycle) is None:
                self._step(plan, latest, name, afresh=afresh)
            elif name == cycle.head:
                self._cycle(plan, latest, cycle, afresh=afresh)

    def _step(self, plan: Plan, prefix: str, name: str, *, afresh: bool) -> None:
        run, vertex, path = self._run, plan.vertices[name], prefix + name
        old, new = self._old.get(static(path)), self._new[static(path)]
        if path in run.visits:
            raise self._refusal(f"step {path!r} has been visited on a cycle, and is now on none.")
        self._take_over(vertex, path)
        if is_handled(run, prefix, vertex):
            self._refusals.add(path)
            self._gates |= {gate_id("before", path), gate_id("after", path)}
            self._edges.update(prefix + edge.id for edge in vertex.on_reject)
            self._begun.add(path)
        arms = {prefix + edge.id for edge in vertex.outgoing if edge.routed}
        if path in self._begun and run.edges.keys() >= arms and not has_new_route(old, new, vertex):
            self._edges |= arms
        else:
            self._check_route(vertex, path)
        unfinished = self._unfinished_sources(plan, prefix, vertex.incoming)
        if path in self._begun:
            afresh = False
            self._misplaced += [
                f"step {path!r} has run, but now comes after the unfinished {source!r}."
                for source in unfinished
                if not (old and static(prefix + source) in old.sources)
            ]
        elif unfinished or not self._are_decided(plan, prefix, vertex.incoming) or is_rerouted(old, new, vertex):
            afresh = True
        self._inside(vertex, path, afresh=afresh)
        if afresh:
            self._forget(path)
        else:
            self._edges.update(prefix + edge.id for edge in vertex.incoming)
            if self._keep_gates(vertex, path) and path not in self._refusals:
                self._unsettled.add(path)

    def _take_over(self, vertex: Vertex, path: str) -> None:
        old, new = self._old.get(static(path)), self._new[static(path)]
        self._paths.add(path)
        has_run = self._run.nodes.get(path, PENDING).key or path in self._begun
        if has_run and not (old.kind == new.kind if old else self._fits(vertex, path)):
            raise self._refusal(f"step {path!r} has run, and is now another kind of step.")

    def _check_route(self, vertex: Vertex, path: str) -> None:
        """A route that has yet to be decided by its step's output must still have the targets which that names."""
        if vertex.route and vertex.route.choose is None:
            try:
                vertex.route.chosen(self._run.outputs.get(path))
            except ValidationError:
                self._misplaced.append(f"the output of {path!r} names a step that its route does not lead to.")

    def _forget(self, path: str) -> None:
        """A step with a key and no attempt waits to be retried. It keeps the key, since its effects go by that."""
        self._run.ready.pop(path, None)
        if key := self._run.nodes.pop(path, PENDING).key:
            self._run.nodes[path] = Node(key=key)

    def _unfinished_sources(self, plan: Plan, prefix: str, edges: Iterable[WorkflowEdge]) -> list[str]:
        def is_unfinished(edge: WorkflowEdge) -> bool:
            if plan.vertices[edge.source].cycle:
                return prefix + edge.source in self._unsettled
            status = self._run.nodes.get(prefix + edge.source, PENDING).status
            return status not in (*FINISHED, "skipped") or (edge.on_reject and prefix + edge.source in self._unsettled)

        return [edge.source for edge in edges if is_unfinished(edge)]

    def _are_decided(self, plan: Plan, prefix: str, edges: Iterable[WorkflowEdge]) -> bool:
        """An edge out of a cycle has no decision unless it was taken."""
        return all(prefix + edge.id in self._run.edges or plan.vertices[edge.source].cycle for edge in edges)

    def _keep_gates(self, vertex: Vertex, path: str) -> bool:
        """Keep the questions and approvals of the step's gates that still count. Return whether any must ask anew."""
        run = self._run
        self._gates.add(gate_id("visits", path))
        if self._stands(vertex.before):
            self._gates.add(gate_id("before", path))
        outdated = vertex.plan and path in self._gated and not all(map(self._stands, vertex.plan.gates()))
        if outdated or (vertex.plan and self._has_passed_new_gate(path)):
            run.regates[path] = None
        elif self._stands(vertex.after) or path in run.regates:
            self._gates.add(gate_id("after", path))
        wanted = {"before": vertex.before, "after": vertex.after or path in run.regates}
        gates = [gate_id(phase, path) for phase, gate in wanted.items() if gate]
        return not all(gate in self._gates and gate in run.gates for gate in gates)

    def _cycle(self, plan: Plan, prefix: str, cycle: Cycle, *, afresh: bool) -> None:
        run = self._run
        way, steps = Backtracking(run, plan, prefix, cycle), [prefix + name for name in cycle.members]
        hops = {
            visit: run.departures[visit] for step in steps for visit in visits_of(run, step) if visit in run.departures
        }
        for visit, hop in hops.items():
            if any(is_indexed(target) and parent(target) not in steps for target in hop.targets):
                self._misplaced.append(f"visit {visit!r} has led to a step that is no longer on a cycle with it.")
                self._paths.update(steps)
                self._past.update(steps)
                return
        if not self._begun.isdisjoint(steps) or any(hop.refusal for _, hop in way.left.values()):
            self._take_back_hops(way, prefix)
            run.edges |= {prefix + edge.id: False for edge in cycle.entries if prefix + edge.id not in run.edges}
        elif afresh or self._is_entered_anew(plan, prefix, cycle):
            way.start_over()
        self._misplaced += [
            f"visit {visit!r} has left its cycle for {target!r}, which is now on that cycle."
            for visit, hop in hops.items()
            for target in hop.targets
            if target in steps and visit not in way.undecided
        ]
        if way.open or way.left:
            self._edges.update(prefix + edge.id for edge in (*cycle.entries, *cycle.exits))
            self._edges.difference_update(way.exits_taken_back())
        for visit in (*way.unvisited, *(visit for step in steps for visit in taken_back(run, step))):
            self._take_over(plan.vertices[step_name(visit)], visit)
            self._inside(plan.vertices[step_name(visit)], visit, afresh=True)
            self._forget(visit)

        relied_on = dict(way.relied_on(lambda name: self._is_left_to_do(plan, prefix, name), followed=bool(prefix)))
        current = {*way.open.values(), *way.rechecks, *relied_on.values()}
        for name, step in zip(cycle.members, steps, strict=True):
            self._paths.add(step)
            for visit in (visit for visit in visits_of(run, step) if visit not in way.unvisited):
                self._visit(plan.vertices[name], visit, way, is_current=visit in current)
        if way.open or way.rechecks or not way.left:
            self._unsettled.update(steps)
        run.backtrack(way.result())

    def _take_back_hops(self, way: Backtracking, prefix: str) -> None:
        """Where the edges out of a step have changed, and nothing that they led to has begun."""
        for name, _, hop in way.latest_lap():
            old, new = self._old.get(static(prefix + name)), self._new[static(prefix + name)]
            if old and old.outgoing != new.outgoing and self._begun.isdisjoint(hop.targets):
                way.undecide(name)

    def _is_entered_anew(self, plan: Plan, prefix: str, cycle: Cycle) -> bool:
        def has_changed(name: str) -> bool:
            old, new = self._old.get(static(prefix + name)), self._new[static(prefix + name)]
            return is_rerouted(old, new, plan.vertices[name]) or bool(old and old.shape.entry != new.shape.entry)

        return any(map(has_changed, cycle.members)) or bool(self._unfinished_sources(plan, prefix, cycle.entries))

    def _is_left_to_do(self, plan: Plan, prefix: str, name: str) -> bool:
        """Whether it may be, or a step that it guards."""
        topology = plan.topology
        guarded = (each for each in plan.names if topology.guarded[name] & topology.bits[each])
        return any(self._run.nodes.get(prefix + each, PENDING).status not in (*FINISHED, "skipped") for each in guarded)

    def _visit(self, vertex: Vertex, visit: str, way: Backtracking, *, is_current: bool) -> None:
        hop = None if visit in way.undecided else self._run.departures.get(visit)
        self._take_over(vertex, visit)
        if not is_current:
            self._past.add(visit)
            self._gates.update(gate_id(which, visit) for which in ("visits", "before", "after"))
            if hop and hop.refusal:
                self._refusals.add(visit)
            return
        if hop is None:
            self._check_route(vertex, visit)
        self._inside(vertex, visit, afresh=False)
        if self._keep_gates(vertex, visit) and hop and visit not in way.rechecks:
            way.rechecks.append(visit)

    def _has_passed_new_gate(self, path: str) -> bool:
        """Whether the step, or an item of it, has finished without a gate that is now inside it."""
        items = (indexed(path, index) for index in range(len(self._run.items.get(path, ()))))
        if self._past.isdisjoint((path, *items)):
            return False
        # Without the old shape, only the gates that have asked are known.
        asked = (gate_id(phase, static(step)) for phase, step in map(split_gate, self._run.gates))
        old = gates_of(self._old) if self._old else set(asked)
        return any(inside(split_gate(gate)[1], static(path)) for gate in gates_of(self._new) - old)

    def _fits(self, vertex: Vertex, path: str) -> bool:
        """Without the old shape, what a step left in the run tells its kind."""
        if vertex.step.for_each:
            return path in self._run.items or self._run.nodes[path].status in FINISHED
        return path not in self._run.items and (path in self._run.laps) == bool(vertex.plan and vertex.plan.loop)

    def _stands(self, gate: WorkflowGate | None) -> bool:
        """Whether an earlier approval still counts. It does not if the upgrade edits a key that the gate shows."""
        return gate is not None and self._updates.keys().isdisjoint(gate.show)

    def _inside(self, vertex: Vertex, path: str, *, afresh: bool) -> None:
        items = [indexed(path, index) for index in range(len(self._run.items.get(path, ())))]
        self._paths.update(items)
        for each in (path, *items):
            node = self._run.nodes.get(each, PENDING)
            if afresh and each not in self._run.generations:  # Such a view holds a function's latest arguments.
                self._run.views.pop(each, None)
            if node.status in FINISHED:
                self._past.add(each)
            elif vertex.plan and (node.key or each in self._begun) and not (vertex.step.for_each and each == path):
                self._workflow(vertex.plan, each, afresh=afresh)

    def _drop_the_rest(self) -> None:
        run = self._run
        for step in run.visits:
            if step not in self._paths and not self._is_past(step):
                raise self._missing(step)
        for path in [path for path in run.nodes if path not in self._paths and not self._is_past(path)]:
            if not is_undo(path) and run.nodes.pop(path).attempt:
                raise self._missing(path)
        run.ready = {path: None for path in run.ready if path in self._paths}
        run.edges = {
            edge: taken
            for edge, taken in run.edges.items()
            if edge in self._edges or self._is_past(prefix_of(split_edge(edge)[0]))
        }
        for gate in list(run.gates):
            if gate not in self._gates and not self._is_past(split_gate(gate)[1]):
                run.interrupts.pop(run.gates.pop(gate), None)

    def _missing(self, path: str) -> WorkflowDefinitionMismatchError:
        return self._refusal(
            f"step {path!r} has run, and the new definition does not have it. "
            f"If it was renamed, pass renamed={{{static(path)!r}: 'its new name'}}."
        )

    def _is_past(self, path: str) -> bool:
        return not self._past.isdisjoint(around(path))

    def _move_outputs(self) -> None:
        """Put each output under its step's new output key, which changes when a step's function is renamed."""
        in_use = {step.shape.output_key for step in self._new.values()}
        for path in reversed(self._run.outputs):
            old, new = self._old.get(static(path)), self._new.get(static(path))
            old_key, key = old.shape.output_key if old else None, new.shape.output_key if new else None
            if not key or key == old_key:
                continue
            for state in self._states_that_see(path):
                if old_key is None or old_key in in_use:
                    state.setdefault(key, self._run.outputs[path])
                elif old_key in state:  # The key itself was renamed, with whatever has been written to it since.
                    state.setdefault(key, state[old_key])

    def _states_that_see(self, path: str) -> list[JsonObject]:
        """The state that the step wrote to, and the copies of it that unfinished steps have."""
        run, space = self._run, ""
        for item in filter(is_indexed, (*around(path), path)):
            if (outer := self._new.get(static(item))) and outer.shape.for_each and item not in run.arrivals:
                space = item
                if space not in run.private:
                    return []
        copies = [state for table in (run.private, run.views) for at, state in table.items() if inside(at, space)]
        return [run.space(space), *copies]
