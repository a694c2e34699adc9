"""Refusing a retry or a fork that would go on without the work of a child which was cancelled with its source."""

from waypost.errors import WorkflowConflictError
from waypost.history.children import is_past, was_cancelled_with_parent
from waypost.history.paths import is_undo
from waypost.history.run import Run
from waypost.stores import children as reading
from waypost.stores.store import Store


async def check_children_go_on(store: object, source: Run, new: Run, *, forking: bool) -> None:
    """A child goes on only when the call that started it is replayed, since that is where its code comes from."""
    if not isinstance(store, Store) or not (source.ending or source.status in ("failed", "cancelled")):
        return
    refusal = f"Run {source.run_id} cannot be {'forked from there' if forking else 'retried'}"
    parents = [(source.run_id, new)]
    while parents:
        parent_id, parent = parents.pop()
        async for child_id, child in reading.load_each(store, await reading.stopped(store, parent_id)):
            if child is None or not was_cancelled_with_parent(child):
                continue
            what = f"{refusal}: the child run {child_id} of {child.header.workflow_name!r} was cancelled with it"
            if (origin := child.header.started_by) and is_past(parent, origin):
                raise WorkflowConflictError(
                    f"{what}, and would not go on, since the code that started it in step {origin.path!r} has "
                    "finished. Fork that child first, or delete it with force, or fork from before its start.",
                    run_id=source.run_id,
                )
            if not forking and (child.ending or any(map(is_undo, child.nodes))):
                raise WorkflowConflictError(
                    f"{what}, and its work was undone. Fork the run, which does that work again, or start a new one.",
                    run_id=source.run_id,
                )
            parents.append((child_id, child))
