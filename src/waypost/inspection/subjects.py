"""What a gate can be judged by, where its `show` names nothing."""

from waypost.definition.shape import Shape
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.paths import indexed, last_name, parent, prefix_of, static
from waypost.history.run import Run
from waypost.inspection.questions import Subject

_MOST_SOURCES = 5


def lacks_subject(interrupt: WorkflowInterrupt) -> bool:
    return interrupt.kind == "gate" and interrupt.payload is None


def subjects_of(interrupt: WorkflowInterrupt, run: Run, shape: Shape | None) -> list[Subject]:
    """The item that it is about, and the result of its step or else of the steps that lead there."""
    if not lacks_subject(interrupt):
        return []
    path = interrupt.node_name
    space = run.space_of(path)
    found = [Subject("Item", run.space(space).get("item"))] if space else []
    for source in [path] if interrupt.phase == "after" else _sources(path, run, shape)[:_MOST_SOURCES]:
        if source in run.outputs:
            found.append(Subject(f"Result of {last_name(source)}", run.outputs.get(source)))
        elif source in run.nodes and (failure := run.nodes[source].failure):
            found.append(Subject(f"Error of {last_name(source)}", failure.message))
    if found:
        return found
    started_with = {"Prompt": run.header.prompt, "State": run.state}
    return [Subject(label, value) for label, value in started_with.items() if value]


def _sources(path: str, run: Run, shape: Shape | None) -> list[str]:
    if path in run.arrivals:
        return list(run.arrivals[path])
    *outer, name = static(path).split("/")
    for holder in outer:
        shape = next((step.workflow for step in shape.steps if step.name == holder), None) if shape else None
    edges = shape.edges if shape else ()
    steps = dict.fromkeys(prefix_of(parent(path)) + edge.source for edge in edges if edge.target == name)
    return [indexed(step, run.visits[step]) if step in run.visits else step for step in steps]
