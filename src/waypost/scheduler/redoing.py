"""What a fork, a retry and an upgrade make of work that has an undo."""

from collections.abc import Iterator

from msgspec.structs import replace

from waypost.definition.plan import Plan, Vertex
from waypost.errors import WorkflowConflictError, WorkflowDefinitionMismatchError
from waypost.history.paths import (
    around,
    indexed_around,
    is_indexed,
    is_undo,
    made_in,
    split_edge,
    step_names,
    undo_path,
    undone_step,
)
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.undos import OWN, Undo, each_undo, undo_id
from waypost.scheduler.survey import Survey

_CANCELLED = Node("cancelled", 1)


def check_not_undone(source: Run) -> None:
    if any(map(is_undo, source.nodes)):
        raise WorkflowConflictError(
            f"Run {source.run_id} cannot be retried, since its work was undone. "
            "Fork it, which does that work again, or start a new run.",
            run_id=source.run_id,
        )


def forget_waived(retry: Run) -> None:
    """The retry makes such work again under the same key, and may then finish it."""
    retry.undos = {
        path: {key: undo for key, undo in undos.items() if undo.state != "waived"}
        for path, undos in retry.undos.items()
    }


# Forks


def _undone(latest: Run) -> Iterator[tuple[str, str, Undo]]:
    """Also what is about to be. Work that a person has chosen to leave counts as kept."""
    is_ending = latest.ending is not None and latest.ending.status != "completed"
    for path, key, undo in each_undo(latest.undos):
        if undo.state == "undone" or (undo.is_open and (undo.due or is_ending)):
            yield path, key, undo


def _to_redo(latest: Run, source: Run, plan: Plan) -> Iterator[tuple[str, str, Undo]]:
    """Of that, what a fork from `source` would rely on. It does not on the work of a failure that was handled."""
    restarts: set[str] | None = None
    for path, key, undo in _undone(latest):
        node = source.nodes.get(path)
        is_on_record = node and key == undo_id(node.key, undo.call) and undo.call in source.records.get(path, ())
        if node and (not undo.call or is_on_record or undo.began <= source.sequence):
            restarts = set(Survey(source, plan, forking=True).restarts) if restarts is None else restarts
            outer = (each for each in (*around(path), path) if each in source.nodes and each not in restarts)
            was_unwanted = undo.call and (earlier := source.undos.get(path, {}).get(key)) and earlier.due
            if not was_unwanted and all(source.nodes[each].status == "completed" for each in outer):
                yield path, key, undo


def under_old_names(latest: Run, source: Run) -> Run:
    """For a source from before an upgrade. A step keeps its key when it is renamed."""
    by_key = {node.key: path for path, node in source.nodes.items() if node.key}
    old = {path: by_key.get(latest.nodes[path].key or "", path) for path in latest.undos if path in latest.nodes}
    return replace(latest, undos={old.get(path, path): undos for path, undos in latest.undos.items()})


def way_back(latest: Run, source: Run, plan: Plan) -> int | None:
    """The sequence that a fork must go back to, if some undone work cannot be redone where it stands.

    A lap, a visit or an item is over once the run has left it, a reducer would take a write twice, and a workflow
    function that has finished or started over has no records left.
    """
    earlier = []
    for path, key, undo in _to_redo(latest, source, plan):
        node, vertex = source.nodes[path], _vertex(plan, path)
        assert vertex is not None
        if undo.call and vertex.body and node.status != "completed":
            if key != undo_id(node.key, undo.call):
                earlier.append(undo.ended or undo.began)
        elif node.status == "completed":
            is_over = is_indexed(path) or any(indexed_around(path))
            if is_over or plan.reducers or vertex.step.history_key or (undo.call and vertex.body):
                earlier.append(node.turn)
    return max(0, min(earlier) - 1) if earlier and min(earlier) <= source.sequence and source.sequence else None


def without_undone_work(latest: Run, source: Run, plan: Plan) -> Run:
    """The source as if that work had not finished, and with no trace of its undos."""
    redone = list(_to_redo(latest, source, plan))
    whole = {path for path, _, undo in redone if not undo.call or source.nodes[path].status == "completed"}
    run = source.renamed(lambda path: None if is_undo(path) or not whole.isdisjoint(around(path)) else path)
    for path in whole & run.nodes.keys():
        for table in (run.records, run.generations, run.laps, run.undos):
            table.pop(path, None)
        for each in (path, *around(path)):
            if each in run.nodes and run.nodes[each].status == "completed":
                run.nodes[each] = _CANCELLED
                run.completed.pop(each, None)
    run.edges = {edge: taken for edge, taken in run.edges.items() if split_edge(edge)[0] not in whole}
    for path, key, undo in redone:
        run.undos.get(path, {}).pop(key, None)
        records, name = run.records.get(path, {}), undo.call
        while name in records:
            records[name], name = replace(records[name], undone=True), made_in(name)
    return run


def inherit(source: Run, fork: Run, plan: Plan) -> None:
    """The fork must know this work, so that no undo of something around it takes it back."""
    for path, key, undo in each_undo(source.undos):
        vertex, is_finished = _vertex(plan, path), fork.nodes.get(path, PENDING).status == "completed"
        is_kept = is_finished or (undo.call and vertex and vertex.body)
        if is_kept and undo.state in ("owed", "inherited", "waived") and not undo.due:
            fork.undos.setdefault(path, {})[key] = Undo("inherited", call=undo.call)


# Upgrades


def with_undos_of(plan: Plan, upgraded: Run) -> Run:
    """A finished step that has gained an undo now owes it, and one that has lost its undo does not."""
    lost = set()
    for path, key, undo in each_undo(upgraded.undos):
        vertex = _vertex(plan, path)
        if undo.is_open and vertex is None:
            raise WorkflowDefinitionMismatchError(
                f"Run {upgraded.run_id} cannot be upgraded: {undo.describe(path)} may have to be undone, and the new "
                "definition does not have that step. If it was renamed, say so in renamed=."
            )
        if undo.is_open and key == OWN and vertex and vertex.step.undo is None and undo.state != "working":
            lost.add(undo_path(path))
    run = upgraded.renamed(lambda path: None if path in lost else path)
    for path in lost:
        del run.undos[undone_step(path)][OWN]
    covered = {outer for path, undos in run.undos.items() if undos for outer in (*around(path), path)}
    for path in reversed(list(run.outputs)):  # A workflow finishes after its steps, so it comes first.
        vertex, node = _vertex(plan, path), run.nodes[path]
        if vertex and vertex.step.undo and node.turn >= 0 and path not in covered:
            is_item = is_indexed(path) and path not in run.arrivals
            is_replaced = any(OWN in run.undos.get(outer, ()) for outer in around(path))
            if not is_replaced and (is_item or not vertex.step.for_each):
                run.undos[path] = {OWN: Undo("owed", node.turn, node.turn)}
    return run


def _vertex(plan: Plan, path: str) -> Vertex | None:
    vertex: Vertex | None = None
    inner: Plan | None = plan
    for name in step_names(path):
        if (vertex := inner.vertices.get(name) if inner else None) is None:
            return None
        inner = vertex.plan
    return vertex
