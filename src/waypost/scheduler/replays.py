"""What a fork or a retry does with the calls inside its source's steps."""

from collections.abc import Collection, Sequence

from waypost.definition.plan import Plan
from waypost.errors import ValidationError, WorkflowConflictError
from waypost.history import calls
from waypost.history.paths import made_in, record_label, static
from waypost.history.records import PENDING
from waypost.history.run import Run


def keep_finished_calls(source: Run, fork: Run, plan: Plan, stale: Collection[str]) -> None:
    """A graph's unfinished step starts afresh in a fork. A workflow function goes on from the call that it was at.

    But if it is `stale` and has continued as new, it starts afresh too: its arguments came of work that is redone.
    """
    bodies = {path for path, vertex in plan.leaves() if vertex.body}
    for path, node in fork.nodes.items() if bodies else ():
        if node == PENDING and static(path) in bodies and not (path in stale and path in source.generations):
            if records := source.records.get(path):
                fork.records[path] = calls.for_fork(records)
            if path in source.generations:  # Its arguments are those that it last gave `continue_as_new`.
                fork.generations[path] = source.generations[path]
                fork.views[path] = dict(source.views[path])


def try_again(source: Run, retry: Run, again: Sequence[str]) -> None:
    """Reopen the failures of the calls named in `again`. Without any, refuse a retry that could only fail again."""
    failures = [node.failure for node in source.nodes.values() if node.status == "failed" and not node.handled]
    if not again and failures and all(failure and failure.dead_end for failure in failures):
        assert failures[0] is not None
        raise WorkflowConflictError(
            f"Run {source.run_id} has nothing to try again. {failures[0].dead_end}", run_id=source.run_id
        )
    unmatched, failed = set(again), set()
    for path, records in retry.records.items() if again else ():
        setbacks = {name for name, record in records.items() if calls.is_setback(name, record)}
        failed |= set(map(record_label, setbacks))
        chosen = [name for name in setbacks if name in again or record_label(name) in again]
        unmatched -= {*chosen, *map(record_label, chosen)}
        for name in chosen:  # A call that failed because of one of them must be made again too.
            if made_in(name) in setbacks:
                chosen.append(made_in(name))
        retry.records[path] = calls.for_next_attempt(records, again=set(chosen))
    if unmatched:
        known = f"Those that did are {', '.join(map(repr, sorted(failed)))}." if failed else "None of its calls did."
        raise ValidationError(f"again= names {min(unmatched)!r}, but no such call failed in the run. {known}")
