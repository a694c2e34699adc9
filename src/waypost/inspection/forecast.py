"""What a fork or a retry would do, told before it is started."""

from collections import Counter

from msgspec import Struct

from waypost import clock
from waypost.definition.plan import Plan
from waypost.history.calls import for_next_attempt, is_spent
from waypost.history.checkpoint import FINISHED
from waypost.history.paths import around, is_undo, static
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.tables import clone
from waypost.history.usage import NO_USAGE, WorkflowUsage
from waypost.inspection.call_tree import row_of
from waypost.inspection.story import Story
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.scheduler import Scheduler


class Repeat(Struct):
    """A step that has run and may run again, with the calls that it made and the usage that it had."""

    path: str
    calls: dict[str, int]  # By name, how many are made again.
    usage: WorkflowUsage
    replayed: int = 0  # The calls that are not.
    times: int = 1  # In all its laps and items.


class Forecast(Struct):
    """`fresh` are the steps that the source never began, and `kept` counts those that stay done."""

    nothing_runs: bool
    again: list[Repeat]
    fresh: list[str]
    kept: int
    usage: WorkflowUsage


def forecast(source: Story, new: Run, plan: Plan) -> Forecast:
    """`source` is told to its end, and `new` is the run that would start. It assumes that the same way is taken."""
    run = source.run
    nodes = {path: node for path, node in run.nodes.items() if not is_undo(path)}
    holders = {holder for path in nodes for holder in around(path)}
    begun = [path for path, node in nodes.items() if node.attempt and path not in holders]
    repeats = [_repeat(source, new, path) for path in begun if not _stays(new, path)]
    again = _by_step(repeats)
    fresh = [
        name
        for name in ([] if "" in run.laps else run.header.steps)
        if not run.nodes.get(name, PENDING).attempt and name not in holders and not _stays(new, name)
    ]
    usage = sum((each.usage for each in again), NO_USAGE)
    return Forecast(_ends_at_once(new, plan), again, fresh, len(begun) - len(repeats), usage)


def _ends_at_once(new: Run, plan: Plan) -> bool:
    """The scheduler itself tells, on a copy: it does no I/O, and only hands out what it would run."""
    trial = clone(new)
    Scheduler(plan, Ledger(trial, clock.now_ms())).advance((), clock.now_ms())
    return trial.status in FINISHED


def _by_step(repeats: list[Repeat]) -> list[Repeat]:
    """Laps and items count as their step. Those that cost something come first."""
    steps: dict[str, Repeat] = {}
    for each in repeats:
        step = steps.setdefault(static(each.path), Repeat(static(each.path), {}, NO_USAGE, times=0))
        step.calls = Counter(step.calls) + Counter(each.calls)
        step.usage += each.usage
        step.replayed += each.replayed
        step.times += 1
    return sorted(steps.values(), key=lambda step: step.usage == NO_USAGE and not step.calls)


def _stays(new: Run, path: str) -> bool:
    nodes = (new.nodes.get(each, PENDING) for each in (path, *around(path)))
    return any(node.done or node.status == "skipped" for node in nodes)


def _repeat(source: Story, new: Run, path: str) -> Repeat:
    """A finished call that the new run has on record is replayed, and costs nothing."""
    records, generation = for_next_attempt(new.records.get(path, {})), new.generations.get(path, 0)
    kept = {name for name, record in records.items() if not (record.open or is_spent(records, name))}
    calls = [call for call in source.calls.by_step.get(path, ()) if call.generation >= generation]
    lost = [call for call in calls if call.generation > generation or call.record not in kept]
    usage = sum((call.usage for call in lost if call.usage), NO_USAGE)
    rows = [row_of(call) for call in lost if call.status in ("completed", "failed", "abandoned")]
    made = Counter(row.name for row in rows if row.kind in ("task", "once", "tool", "start"))
    return Repeat(
        path, made, usage if kept or generation else source.run.step_usage.get(path, NO_USAGE), len(calls) - len(lost)
    )
