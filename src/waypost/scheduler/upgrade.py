"""Moving a run to another definition of its workflow.

Work that has begun must fit the new definition as it stands, or the upgrade is refused. For a step that has not
begun, whatever was decided or approved under other circumstances is forgotten, and the scheduler decides it again.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.definition.shape import Shape, StepShape
from waypost.definition.steps import WorkflowGate
from waypost.errors import WorkflowDefinitionMismatchError
from waypost.history.checkpoint import FINISHED
from waypost.history.paths import indexed, inside, static
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.snapshot import clone
from waypost.history.values import JsonObject
from waypost.scheduler.reading import prefixes

_BY_PATH = ("private", "views", "nodes", "outputs", "records", "items", "laps", "ready", "regates", "step_usage")


def upgraded(source: Run, old: Shape | None, plan: Plan, renamed: Mapping[str, str], state_updates: JsonObject) -> Run:
    """`renamed` is from an old step's static path, such as `review/draft`, to its new name."""
    run = _Upgrade(source, old, plan, renamed, state_updates).result()
    run.header = replace(run.header, definition_version=plan.version, definition_digest=plan.digest, steps=plan.names)
    run.schema_version = 2
    return run


class _Step(NamedTuple):
    shape: StepShape
    incoming: set[tuple[object, ...]]  # All that its routing depends on.

    @property
    def kind(self) -> object:
        return self.shape.for_each, self.shape.workflow and self.shape.workflow.loop


class _Renaming:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed

    def path(self, path: str) -> str:
        def rename(name: re.Match[str]) -> str:
            return self._renamed.get(static(path[: name.end()]), name[0]).rpartition("/")[2]

        return re.sub(r"(?:^|(?<=/))[^/\[]+", rename, path)

    def steps(self, shape: Shape, prefix: str = "") -> Iterator[tuple[str, _Step]]:
        """Every step at any depth, by its static path."""
        steps = {step.name: _Step(step, set()) for step in shape.steps}
        for edge in shape.edges:
            facts = self.path(prefix + edge.source), edge.name, edge.on_error, edge.definition_revision
            steps[edge.target].incoming.add(facts)
        for name, step in steps.items():
            yield self.path(prefix + name), step
            if step.shape.workflow:
                yield from self.steps(step.shape.workflow, f"{prefix}{name}/")

    def run(self, source: Run) -> Run:
        run = clone(source)
        run.views = {path: view.copy() for path, view in run.views.items()}
        for table in _BY_PATH:
            setattr(run, table, {self.path(path): entry for path, entry in getattr(run, table).items()})
        run.edges = {self._edge(edge_id): taken for edge_id, taken in run.edges.items()}
        run.gates = {self._labelled(gate): interrupt_id for gate, interrupt_id in run.gates.items()}
        run.resume_values = {self._labelled(key): value for key, value in run.resume_values.items()}
        run.writers = {
            self.path(space): {key: self.path(path) for key, path in writers.items()}
            for space, writers in run.writers.items()
        }
        run.answers = {key: replace(each, path=self.path(each.path)) for key, each in run.answers.items()}
        run.interrupts = {
            key: dataclasses.replace(each, node_name=self.path(each.node_name)) for key, each in run.interrupts.items()
        }
        return run

    def _labelled(self, key: str) -> str:
        label = next((label for label in ("before:", "after:", "step:") if key.startswith(label)), "")
        return label + self.path(key.removeprefix(label))

    def _edge(self, edge_id: str) -> str:
        prefix, slash, name = edge_id.rpartition("/")
        ends = [self.path(prefix + slash + end).rpartition("/")[2] for end in name.split("->")]
        return self.path(prefix) + slash + ("->".join(ends) if len(ends) == 2 else name)


class _Upgrade:
    def __init__(
        self, source: Run, old: Shape | None, plan: Plan, renamed: Mapping[str, str], state_updates: JsonObject
    ) -> None:
        renaming = _Renaming(renamed)
        self._source, self._plan, self._renamed, self._updates = source, plan, renamed, state_updates
        self._run = renaming.run(source)
        self._old_shape = old  # A store of the user's own keeps none.
        self._old = dict(renaming.steps(old)) if old else {}
        self._new = dict(_Renaming({}).steps(plan.shape))

        # What the walk through the new plan finds to keep.
        self._paths: set[str] = set()
        self._edges: set[str] = set()
        self._gates: set[str] = set()
        self._past: set[str] = set()  # Finished laps, items and nested workflows, which stay as they ran.

    def result(self) -> Run:
        self._check_whole()
        self._workflow(self._plan, "")
        self._drop_the_rest()
        self._write_state()
        return self._run

    def _refusal(self, problem: str) -> WorkflowDefinitionMismatchError:
        return WorkflowDefinitionMismatchError(f"Run {self._run.run_id} cannot be upgraded: {problem}")

    def _check_whole(self) -> None:
        source, old = self._source, self._old_shape
        begun = {static(path) for path, node in source.nodes.items() if node.key}
        known = {path for path, _ in _Renaming({}).steps(old)} if old else {*map(static, source.nodes)}
        for path in self._renamed:
            if path not in known:
                raise self._refusal(f"renamed= names {path!r}, which is no step of its old definition.")
            if path in begun and path in self._new and _Renaming(self._renamed).path(path) != path:
                raise self._refusal(
                    f"the new step {path!r} would get the renamed one's idempotency key. Rename it too."
                )
        if len(self._old if old else self._run.nodes) < len(known if old else source.nodes):
            raise self._refusal("renamed= gives two steps one name.")
        if ("" in source.laps) != (self._plan.loop is not None):
            raise self._refusal("one of the two definitions is a loop, and the other is not.")
        for answer in map(source.answers.get, source.gates.values()):
            if answer and not answer.approved:
                raise self._refusal(f"its gate at {answer.path!r} was refused. Let it end, or cancel it.")

    def _workflow(self, plan: Plan, path: str) -> None:
        *earlier, latest = prefixes(self._run, plan, path)
        for prefix in earlier:
            self._past.add(prefix[:-1])
            for name in plan.names:
                self._run.nodes.setdefault(prefix + name, Node("skipped"))
        for name in plan.order:
            self._step(plan.vertices[name], latest, latest + name)

    def _step(self, vertex: Vertex, prefix: str, path: str) -> None:
        run = self._run
        node, old, new = run.nodes.get(path, PENDING), self._old.get(static(path)), self._new[static(path)]
        self._paths.add(path)
        edges = [prefix + edge.id for edge in vertex.incoming]
        unfinished = [
            edge.source
            for edge in vertex.incoming
            if run.nodes.get(prefix + edge.source, PENDING).status in ("pending", "running", "suspended")
        ]
        if node.attempt:
            if unfinished:
                raise self._refusal(f"step {path!r} has run, but now comes after the unfinished {unfinished[0]!r}.")
            if old and old.kind != new.kind:
                raise self._refusal(f"step {path!r} has run, and is now another kind of step.")
            self._inside(vertex, path)
        elif unfinished or not run.edges.keys() >= set(edges) or (old and old.incoming != new.incoming):
            run.ready.pop(path, None)
            if run.nodes.pop(path, PENDING).key:  # From the run that this one retries, and its effects go by it.
                run.nodes[path] = Node(key=node.key)
            return
        self._edges.update(edges)
        if self._stands(vertex.before):
            self._gates.add(f"before:{path}")
        if self._stands(vertex.after) or path in run.regates:
            self._gates.add(f"after:{path}")

    def _stands(self, gate: WorkflowGate | None) -> bool:
        """An approval covers only what was shown."""
        return gate is not None and self._updates.keys().isdisjoint(gate.show)

    def _inside(self, vertex: Vertex, path: str) -> None:
        items = [indexed(path, index) for index in range(len(self._run.items.get(path, ())))]
        self._paths.update(items)
        for each in (path, *items):
            node = self._run.nodes.get(each, PENDING)
            if node.status in FINISHED:
                self._past.add(each)
            elif vertex.plan and node.key and not (vertex.step.for_each and each == path):
                self._workflow(vertex.plan, each)

    def _drop_the_rest(self) -> None:
        run = self._run
        for path in [path for path in run.nodes if path not in self._paths and not self._is_past(path)]:
            if run.nodes.pop(path).attempt:
                raise self._refusal(
                    f"step {path!r} has run, and the new definition does not have it. "
                    f"If it was renamed, pass renamed={{{static(path)!r}: 'its new name'}}."
                )
        run.ready = {path: None for path in run.ready if path in self._paths}
        run.edges = {edge: taken for edge, taken in run.edges.items() if edge in self._edges or self._is_past(edge)}
        for gate in list(run.gates):
            if gate not in self._gates and not self._is_past(gate.partition(":")[2]):
                run.interrupts.pop(run.gates.pop(gate), None)

    def _is_past(self, path: str) -> bool:
        return any(path[: cut.start()] in self._past for cut in re.finditer(r"[/\[]", path))

    def _write_state(self) -> None:
        run = self._run
        for path in reversed(run.outputs):
            # As when a function, and with it its key, was renamed: later steps will look under the new key.
            old, new = self._old.get(static(path)), self._new.get(static(path))
            if old and new and (key := new.shape.output_key) and key != old.shape.output_key:
                for state in self._states_that_see(path):
                    state.setdefault(key, run.outputs[path])
        for state in (run.state, *run.private.values(), *run.views.values()):
            state.update(self._updates)

    def _states_that_see(self, path: str) -> list[JsonObject]:
        """The state that the step wrote to, and the copies of it that unfinished steps have."""
        run, space = self._run, ""
        for cut in re.finditer(r"\]", path):
            if (outer := self._new.get(static(path[: cut.end()]))) and outer.shape.for_each:
                space = path[: cut.end()]
                if space not in run.private:
                    return []
        copies = [state for table in (run.private, run.views) for at, state in table.items() if inside(at, space)]
        return [run.space(space), *copies]
