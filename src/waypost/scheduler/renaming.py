"""For an upgrade: the old definition and its run under the new names, so that they compare with the new one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from waypost.definition.plan import Vertex
from waypost.definition.shape import Shape, StepShape
from waypost.history.paths import (
    edge_name,
    gate_id,
    last_name,
    prefix_of,
    static,
    with_names,
)
from waypost.history.run import Run


class StepFacts(NamedTuple):
    shape: StepShape
    incoming: set[tuple[object, ...]]  # All that its routing depends on.
    outgoing: set[tuple[object, ...]]  # All that a hop from it depends on.
    route: set[tuple[str, str | None]]  # Its arms' targets and revision.

    @property
    def sources(self) -> set[object]:
        return {facts[0] for facts in self.incoming}

    @property
    def kind(self) -> object:
        return self.shape.for_each, self.shape.workflow and self.shape.workflow.loop


def is_rerouted(old: StepFacts | None, new: StepFacts, vertex: Vertex) -> bool:
    """Without the old shape, any revision may be a new one."""
    return old.incoming != new.incoming if old else any(edge.definition_revision for edge in vertex.incoming)


def has_new_route(old: StepFacts | None, new: StepFacts, vertex: Vertex) -> bool:
    return old.route != new.route if old else bool(vertex.route and vertex.route.definition_revision)


def gates_of(steps: Mapping[str, StepFacts]) -> set[str]:
    before = {gate_id("before", path) for path, step in steps.items() if step.shape.gate_before}
    return before | {gate_id("after", path) for path, step in steps.items() if step.shape.gate_after}


class Renaming:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed

    def path(self, path: str) -> str:
        return with_names(path, lambda step: last_name(self._renamed.get(step, step)))

    def steps(self, shape: Shape, prefix: str = "") -> Iterator[tuple[str, StepFacts]]:
        """Every step at any depth, by its static path."""
        steps = {step.name: StepFacts(step, set(), set(), set()) for step in shape.steps}
        for edge in (edge for edge in shape.edges if edge.routed):
            steps[edge.source].route.add((self.path(prefix + edge.target), edge.definition_revision))
        for edge in shape.edges:
            route = edge.routed and frozenset(steps[edge.source].route)
            facts = edge.name, edge.on_error, edge.on_reject, route, edge.definition_revision
            steps[edge.target].incoming.add((self.path(prefix + edge.source), *facts))
            steps[edge.source].outgoing.add((self.path(prefix + edge.target), *facts))
        for name, step in steps.items():
            yield self.path(prefix + name), step
            if step.shape.workflow:
                yield from self.steps(step.shape.workflow, f"{prefix}{name}/")

    def run(self, source: Run, old: Shape | None, new: Shape) -> Run:
        """Without the old shape, the new one tells what its edges were called."""
        if old:
            names = dict(self._edge_names(old))
        else:
            back = Renaming({self.path(path): path for path in self._renamed})
            names = {(back.path(holder), was): name for (holder, name), was in back._edge_names(new)}
        run = source.renamed(self.path, lambda holder, name: names.get((static(holder), name), name))
        run.views = {path: view.copy() for path, view in run.views.items()}  # An upgrade writes to them.
        return run

    def _edge_names(self, shape: Shape, holder: str = "") -> Iterator[tuple[tuple[str, str], str]]:
        """The new name of each edge that is named after its ends, by its workflow's static path and its old name."""
        prefix = prefix_of(holder)
        for edge in shape.edges:
            if edge.name is None:
                source, target = (last_name(self.path(prefix + end)) for end in (edge.source, edge.target))
                yield (holder, edge.id), edge_name(source, target, on_reject=edge.on_reject)
        for step in shape.steps:
            if step.workflow:
                yield from self._edge_names(step.workflow, prefix + step.name)
