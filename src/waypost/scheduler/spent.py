"""Which laps and visits the scheduler will never look at again, so that a working run can do without them.

Forks, retries and upgrades do look back, and are given the whole run.
"""

import itertools
from collections.abc import Iterable, Iterator

from waypost.definition.plan import Plan
from waypost.history.format import Change
from waypost.history.paths import indexed, indexed_around, is_indexed, prefix_of, step_names
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.shedding import at_hand
from waypost.scheduler.visits import failed_visits, open_visit

LATEST_KEPT = 2
FEWEST_LAPS = 8  # It is not worth shedding from a run whose loops and cycles are all shorter.


def looks_back(plan: Plan, *, restarts: bool = False) -> bool:
    """Whether a nested workflow's next attempt may have to go over earlier laps or visits."""
    if restarts and (plan.loop or plan.topology.cycles):
        return True
    return any(
        looks_back(vertex.plan, restarts=restarts or vertex.step.retry_policy is not None)
        for vertex in plan.vertices.values()
        if vertex.plan
    )


def spent(run: Run, plan: Plan, uncommitted: list[Change]) -> dict[str, set[int]]:
    """Their numbers, by the path of their loop or step."""
    counts = itertools.chain(run.laps.values(), run.visits.values())
    if run.rechecks or max(counts, default=0) < FEWEST_LAPS or looks_back(plan):
        return {}
    needed = {each for path in _in_use(run, uncommitted) for each in (path, *indexed_around(path))}
    found = {path: _spent_laps(run, plan, path) for path in run.laps}
    found |= {step: _spent_visits(run, step) for step in run.visits}
    free = {path: {each for each in numbers if indexed(path, each) not in needed} for path, numbers in found.items()}
    return {path: numbers for path, numbers in free.items() if numbers}


def _in_use(run: Run, uncommitted: list[Change]) -> Iterator[str]:
    """The paths that something other than the walk refers to."""
    for change in uncommitted:
        yield from (change.path or "", *(change.nodes or ()))
    yield next(reversed(run.outputs), "")  # The run's result so far.
    yield from (interrupt.node_name for interrupt in run.interrupts.values())
    yield from run.undos
    for writers in run.writers.values():
        yield from writers.values()
    for step in run.visits:
        yield from run.arrivals.get(open_visit(run, step) or "", ())


def _spent_laps(run: Run, plan: Plan | None, path: str) -> Iterable[int]:
    """One in which a step did not complete stays, since it decides how the loop ends."""
    for name in step_names(path):
        plan = plan.vertices[name].plan if plan and name in plan.vertices else None
    if plan is None:  # An upgrade has removed it.
        return
    for lap in at_hand(run, path, run.laps[path]):
        nodes = (run.nodes.get(prefix_of(indexed(path, lap)) + name, PENDING) for name in plan.names)
        if lap <= run.laps[path] - LATEST_KEPT and all(node.status in ("completed", "skipped") for node in nodes):
            yield lap


def _spent_visits(run: Run, step: str) -> Iterable[int]:
    """Those stay that failed, that the run entered the cycle by, and the latest to complete or to take each way out."""
    latest, failed = run.visits[step], set(failed_visits(run, step))
    seen: set[str | None] = set()
    for number in at_hand(run, step, latest):
        visit = indexed(step, number)
        if hop := run.departures.get(visit):
            feats = {*itertools.filterfalse(is_indexed, hop.targets), *[None] * (visit in run.outputs)}
            is_entry = not all(map(is_indexed, run.arrivals[visit]))
            if number <= latest - LATEST_KEPT and feats <= seen and not is_entry and visit not in failed:
                yield number
            seen |= feats
