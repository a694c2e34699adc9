"""A run that sheds all that it may, as soon as it may, decides exactly as the whole run does."""

import dataclasses
import os

from msgspec.structs import replace

from tests.simulation import test_scheduler
from tests.simulation.worlds import World
from waypost import WorkflowConflictError
from waypost.history.format import decode_changes, encode_changes
from waypost.history.records import Header
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.shedding import shed
from waypost.history.tables import clone
from waypost.runtime.driving.driver import opening
from waypost.scheduler import rewind, spent
from waypost.scheduler.jobs import CheckStop, Execute, Verdict
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.scheduler import Scheduler
from waypost.scheduler.surroundings import surroundings

SEEDS = int(os.environ.get("WAYPOST_SEEDS", "150"))
LAPS = 6


class LongWorld(World):
    """Its loops and cycles go round often enough to shed some."""

    def __init__(self, seed):
        super().__init__(seed, work=print)
        plans = [self.workflow.plan]
        for plan in plans:
            plan.loop = plan.loop and dataclasses.replace(plan.loop, max_iterations=LAPS)
            plans += [vertex.plan for vertex in plan.vertices.values() if vertex.plan]

    def takes(self, source, target, iteration):
        return super().takes(source, target, iteration and (1 + iteration % 2 if iteration < LAPS else 3))


class Twins:
    """Stands in for a scheduler, and gives all that happens to a second one too, whose run sheds."""

    def __init__(self, run):
        self.lean, self.sheddings = Ledger(clone(run)), 0

    def load(self, plan, ledger, running):
        self.plan, self.whole = plan, ledger
        for change in ledger.changes[len(self.lean.changes) :]:  # Answers and takeovers.
            self.lean.add(replace(change))
            self.lean.run.updated_at_ms = change.at_ms
        stored = Replay()
        stored.apply(*decode_changes(encode_changes([Replay(self.lean.run).whole()])))
        self.lean.run = stored.run()
        self.schedulers = Scheduler(plan, ledger, running), Scheduler(plan, self.lean, running)
        return self

    def advance(self, reports, now_ms):
        known = len(self.whole.changes)
        orders, twin = (each.advance(reports, now_ms) for each in self.schedulers)
        assert self.lean.changes[known:] == self.whole.changes[known:]
        if found := spent.spent(self.lean.run, self.plan, self.lean.changes[known:]):
            shed(self.lean.run, found)
            self.sheddings += 1
        assert told(self.lean.run, twin) == told(self.whole.run, orders)
        return orders

    def suspend(self):
        for each in self.schedulers:
            each.suspend()


def told(run, orders):
    steps = [(job.input, job.state, surroundings(run, job.place)) for job in orders.start if isinstance(job, Execute)]
    return [job.key for job in orders.start], orders.stop, steps, run.outputs.get(next(reversed(run.outputs), ""))


class Simulation(test_scheduler.Simulation):
    def _do(self, job):
        return [Verdict([job.scope.lap == LAPS - 1])] if isinstance(job, CheckStop) else super()._do(job)


def test_shedding_changes_no_decision(monkeypatch):
    monkeypatch.setattr(spent, "FEWEST_LAPS", 0)
    kinds = set()

    def to_the_end(world, run, seed, *, mended=False):
        twins, simulation = Twins(run), Simulation(world, run, seed)
        simulation.mended = mended
        monkeypatch.setattr(test_scheduler, "Scheduler", twins.load)
        try:
            simulation.to_the_end()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        kinds.update("lap" if path in run.laps else "visit" for path in twins.lean.run.shed)
        kinds.update("kept" for each in twins.lean.run.shed.values() if each.kept)
        return run

    for seed in range(SEEDS):
        world = LongWorld(seed)
        plan = world.workflow.plan
        if spent.looks_back(plan) or not spent.looks_back(plan, restarts=True):
            continue
        header = Header("run", plan.name, plan.version, plan.digest, 0, plan.names)
        run = Run(header, state=dict(world.state), laps={"": 1} if plan.loop else {})
        opening(run, "workflow-start")
        if to_the_end(world, run, seed).status == "failed":
            try:
                again = rewind.retried(run, plan, replace(header, run_id="retry"))
            except WorkflowConflictError:
                continue
            opening(again, "workflow-retry")
            to_the_end(world, again, seed, mended=True)
    assert kinds == {"lap", "visit", "kept"}
