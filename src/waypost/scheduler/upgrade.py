"""Moving a run to another definition of its workflow."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace as replace_field
from typing import TypeVar

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.definition.shape import Shape, StepShape
from waypost.errors import WorkflowDefinitionMismatchError
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt
from waypost.history.paths import indexed, static
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.snapshot import clone
from waypost.history.values import JsonObject
from waypost.scheduler.reading import prefixes

T = TypeVar("T")


def upgraded(source: Run, old: Shape | None, plan: Plan, renamed: Mapping[str, str], state_updates: JsonObject) -> Run:
    """`renamed` is from an old step's static path, such as `review/draft`, to its new name."""
    run = _Renaming(renamed).of(source)
    upgrade = _Upgrade(run, source, old, renamed)
    upgrade.check(plan)
    run.header = replace(run.header, definition_version=plan.version, definition_digest=plan.digest, steps=plan.names)
    run.schema_version = 2
    run.state |= state_updates
    run.views = {path: view | state_updates for path, view in run.views.items()}
    run.private = {path: state | state_updates for path, state in run.private.items()}
    return run


class _Renaming:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed

    def path(self, path: str) -> str:
        def rename(name: re.Match[str]) -> str:
            return self._renamed.get(static(path[: name.end()]), name[0]).rpartition("/")[2]

        return re.sub(r"(?:^|(?<=/))[^/\[]+", rename, path)

    def _table(self, table: dict[str, T]) -> dict[str, T]:
        return {self.path(path): entry for path, entry in table.items()}

    def _edge(self, edge_id: str) -> str:
        prefix, slash, name = edge_id.rpartition("/")
        ends = [self.path(prefix + slash + end).rpartition("/")[2] for end in name.split("->")]
        return self.path(prefix) + slash + ("->".join(ends) if len(ends) == 2 else name)

    def of(self, source: Run) -> Run:
        run = clone(source)
        for name in (
            "private",
            "views",
            "nodes",
            "outputs",
            "records",
            "items",
            "laps",
            "ready",
            "regates",
            "step_usage",
            "resume_values",
        ):
            setattr(run, name, self._table(getattr(run, name)))
        run.edges = {self._edge(edge_id): taken for edge_id, taken in run.edges.items()}
        run.writers = {
            self.path(space): {key: self.path(path) for key, path in writers.items()}
            for space, writers in run.writers.items()
        }
        run.gates = {
            f"{phase}:{self.path(path)}": interrupt_id
            for gate, interrupt_id in run.gates.items()
            for phase, _, path in [gate.partition(":")]
        }
        run.answers = {key: replace(each, path=self.path(each.path)) for key, each in run.answers.items()}
        run.interrupts = {
            key: replace_field(each, node_name=self.path(each.node_name)) for key, each in run.interrupts.items()
        }
        return run


class _Upgrade:
    """Checks that the begun work fits the new plan, and forgets the decisions that no longer do."""

    def __init__(self, run: Run, source: Run, old: Shape | None, renamed: Mapping[str, str]) -> None:
        self._run = run
        self._source = source
        self._renamed = renamed
        self._old = dict(_steps(old, "")) if old else {}
        self._old_by_new_path = {_Renaming(renamed).path(path): step for path, step in self._old.items()}
        self._seen: set[str] = set()
        self._past: set[str] = set()  # Finished laps, items and nested workflows, which stay as they ran.
        self._gates: set[str] = set()
        self._edges: set[str] = set()
        self._loop = old.loop if old else "" in source.laps

    def _refusal(self, problem: str) -> WorkflowDefinitionMismatchError:
        return WorkflowDefinitionMismatchError(f"Run {self._run.run_id} cannot be upgraded: {problem}")

    def check(self, plan: Plan) -> None:
        run = self._run
        known = self._old or {static(path) for path in self._source.nodes}
        if unknown := [path for path in self._renamed if path not in known]:
            raise self._refusal(f"renamed= names {unknown[0]!r}, which is no step of its old definition.")
        if len(run.nodes) < len(self._source.nodes):
            raise self._refusal("renamed= gives two steps one name.")
        if self._loop != (plan.loop is not None):
            raise self._refusal("one of the two definitions is a loop, and the other is not.")
        self._workflow(plan, "")
        for path in [path for path in run.nodes if path not in self._seen and not self._is_past(path)]:
            if run.nodes.pop(path).attempt:
                raise self._refusal(
                    f"step {path!r} has run, and the new definition does not have it. "
                    f"If it was renamed, pass renamed={{{static(path)!r}: 'its new name'}}."
                )
        run.edges = {edge: taken for edge, taken in run.edges.items() if edge in self._edges or self._is_past(edge)}
        run.ready = {path: None for path in run.ready if path in self._seen}
        run.interrupts = {key: each for key, each in run.interrupts.items() if self._still_asked(each)}

    def _still_asked(self, interrupt: WorkflowInterrupt) -> bool:
        return interrupt.kind != "gate" or f"{interrupt.phase}:{interrupt.node_name}" in self._gates

    def _workflow(self, plan: Plan, path: str) -> None:
        *earlier, latest = prefixes(self._run, plan, path)
        for prefix in earlier:
            self._past.add(prefix[:-1])
            for name in plan.names:
                self._run.nodes.setdefault(prefix + name, Node("skipped"))
        for name in plan.order:
            self._step(plan.vertices[name], latest, latest + name)

    def _is_past(self, path: str) -> bool:
        return any(path[: cut.start()] in self._past for cut in re.finditer(r"[/\[]", path))

    def _step(self, vertex: Vertex, prefix: str, path: str) -> None:
        run = self._run
        node = run.nodes.get(path, PENDING)
        self._seen.add(path)
        sources = {edge.source: run.nodes.get(prefix + edge.source, PENDING) for edge in vertex.incoming}
        unfinished = [name for name, source in sources.items() if source.status in ("pending", "running", "suspended")]
        edges = [prefix + edge.id for edge in vertex.incoming]
        if node.attempt:
            if unfinished:
                raise self._refusal(
                    f"step {path!r} has run, but now comes after {unfinished[0]!r}, which has not finished."
                )
            self._begun(vertex, path)
        elif unfinished or any(edge_id not in run.edges for edge_id in edges):
            # It has new sources. Whether it runs, and what its gate shows, is decided again.
            run.nodes.pop(path, None)
            run.ready.pop(path, None)
            run.gates.pop(f"before:{path}", None)
            return
        self._edges.update(edges)
        if vertex.before:
            self._gates.add(f"before:{path}")
        if vertex.after or path in run.regates:
            self._gates.add(f"after:{path}")

    def _begun(self, vertex: Vertex, path: str) -> None:
        step, old = vertex.step, self._old_by_new_path.get(static(path))
        if old and (old.for_each, old.workflow and old.workflow.loop) != (
            step.for_each,
            vertex.plan and vertex.plan.shape.loop,
        ):
            raise self._refusal(f"step {path!r} has run, and is now another kind of step.")
        state = self._run.space(self._run.space_of(path))
        if old and step.output_key and step.output_key not in (old.output_key, *state) and path in self._run.outputs:
            # As when a function, and with it its key, was renamed: later steps will look under the new key.
            state[step.output_key] = self._run.outputs[path]
        items = [indexed(path, index) for index in range(len(self._run.items.get(path, ())))]
        self._seen.update(items)
        for each in (path, *items):
            node = self._run.nodes.get(each, PENDING)
            if node.status in FINISHED:
                self._past.add(each)
            elif vertex.plan and node.attempt and not (step.for_each and each == path):
                self._workflow(vertex.plan, each)


def _steps(shape: Shape, prefix: str) -> Iterator[tuple[str, StepShape]]:
    for step in shape.steps:
        yield prefix + step.name, step
        if step.workflow:
            yield from _steps(step.workflow, f"{prefix}{step.name}/")
