"""Reading a run's way through its cycles. `step` is a step's own path, and `step[3]` its third visit."""

import itertools
from collections.abc import Iterator

from waypost.definition.plan import Plan
from waypost.history.hops import Hop
from waypost.history.paths import indexed, is_indexed, last_name, parent
from waypost.history.run import Run
from waypost.history.shedding import at_hand


def visits_of(run: Run, step: str) -> Iterator[str]:
    """Latest first, and without those that have been shed."""
    return (indexed(step, number) for number in at_hand(run, step, run.visits.get(step, 0)))


def taken_back(run: Run, step: str) -> Iterator[str]:
    """The visits that a retry has taken back. Their nodes keep their keys, in case the run comes that way again."""
    later = (indexed(step, number) for number in itertools.count(run.visits.get(step, 0) + 1))
    return itertools.takewhile(run.nodes.__contains__, later)


def open_visit(run: Run, step: str) -> str | None:
    """The visit that something has led to, and that has not yet led on. A step has at most one."""
    latest = next(visits_of(run, step), None)
    return None if latest in run.departures else latest


def last_departure(run: Run, step: str) -> tuple[str, Hop] | None:
    return next(((visit, run.departures[visit]) for visit in visits_of(run, step) if visit in run.departures), None)


def failed_visits(run: Run, step: str) -> list[str]:
    """Those that have led on from a failure without taking an `on_error` edge. Latest first."""
    ended = ((visit, run.nodes[visit], hop) for visit in visits_of(run, step) if (hop := run.departures.get(visit)))
    return [visit for visit, node, hop in ended if node.status == "failed" and not (node.handled and hop.targets)]


def step_name(source: str) -> str:
    """Of a visit, or of a step that is on no cycle."""
    return last_name(parent(source) if is_indexed(source) else source)


def begins_lap(run: Run, plan: Plan, name: str, visit: str) -> bool:
    """Whether only edges that close a cycle have led to the visit."""
    body, bits, sources = plan.topology.bodies.get(name), plan.topology.bits, run.arrivals[visit]
    return bool(body and sources and all(body & bits.get(step_name(source), 0) for source in sources))


def is_in_latest_lap(run: Run, plan: Plan, prefix: str, name: str, hop: Hop, shared_with: str | None = None) -> bool:
    """Whether no cycle around the step, or around it and another, has begun a lap since this hop of it."""
    heads = plan.topology.heads
    left = (last_departure(run, prefix + head) for head in heads[name] if head in heads[shared_with or name])
    return all(latest.number <= hop.number for _, latest in filter(None, left))
