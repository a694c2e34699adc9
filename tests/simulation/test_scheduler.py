"""The scheduler alone, with plain values: any order of events, and a crash or a fork after any single change."""

import collections
import itertools
import os
import random

import pytest
from msgspec.structs import replace

from tests.simulation.approvals import Questions, check_gates, check_inner_gates, gates_before
from tests.simulation.model import check_end
from tests.simulation.worlds import ASKING, World
from waypost import (
    WorkflowConflictError,
    WorkflowDefinitionMismatchError,
    workflow_checkpoint_from_json,
    workflow_checkpoint_to_json,
)
from waypost.history.checkpoint import FINISHED
from waypost.history.failure import WorkflowFailure
from waypost.history.format import decode_changes, encode_changes
from waypost.history.paths import around
from waypost.history.records import PENDING, Answer, Effect, Header, Owner, Record, Wait
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.snapshot import from_checkpoint, to_checkpoint
from waypost.history.tables import clone
from waypost.runtime.driving.driver import opening
from waypost.scheduler import commands, ownership, rewind, upgrade
from waypost.scheduler.jobs import Ask, CheckStop, Completed, Execute, Failed, Refused, Verdict, Waiting
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.scheduler import Scheduler
from waypost.scheduler.surroundings import iteration_of, surroundings

SEEDS = range(int(os.environ.get("WAYPOST_SEEDS", "60")))


class Simulation:
    """Stands in for the driver, the steps and the people."""

    mended = False

    def __init__(self, world, run, seed):
        self.world, self.plan = world, world.workflow.plan
        self.random = random.Random(seed)
        self.ledger = Ledger(run, run.updated_at_ms or 0)
        self.finished = {path for path, node in run.nodes.items() if node.status == "completed"}
        self.keys = {path: node.key for path, node in run.nodes.items() if node.key}
        self.views = {path: list(view["log"]) for path, view in run.views.items()}
        self.executed, self.asked, self.rested_on = [], [], set()
        self.questions, self._noted = Questions(world), 0
        self.questions.note(run.interrupts.values())

    def to_the_end(self):
        run, ledger, scheduler, reports, running = self.ledger.run, self.ledger, None, [], {}
        while run.status not in FINISHED:
            if not run.owned:
                ownership.take_over(ledger, Owner("simulated", 1))
            scheduler = scheduler or Scheduler(self.plan, ledger, running)
            orders = scheduler.advance(reports, ledger.now_ms + self.random.randint(0, 1))
            for key in (*orders.stop, *(key for key, report in reports if not isinstance(report, Effect))):
                running.pop(key, None)
            running |= {job.key: job for job in orders.start}
            assert orders.idle == (not running)
            self._check_limits(running.values())
            for change in ledger.changes[self._noted :]:
                self.questions.note((change.interrupts or {}).values())
            self._noted = len(ledger.changes)
            jobs, reports = list(running.values()), []
            if run.status in FINISHED:
                break
            if jobs and (not run.interrupts or self.random.random() < 0.8):
                chosen = self.random.sample(jobs, min(len(jobs), 2))
                reports = [(job.key, report) for job in chosen for report in self._do(job)]
                continue
            if not jobs:
                scheduler.suspend()
            if run.interrupts and (run.due_at_ms is None or self.random.random() < 0.5):
                self._answer(self.random.choice(list(run.interrupts.values())))
            else:
                assert run.due_at_ms is not None, "the run waits for nothing"
                ledger.now_ms = run.due_at_ms
            scheduler = None
        return run

    def _check_limits(self, jobs):
        executing = [job.place for job in jobs if isinstance(job, Execute)]
        for place in executing:
            for outer in place.lineage():
                inside = [other for other in executing if other.path.startswith(outer.scope.prefix)]
                assert len(inside) <= (outer.scope.plan.max_concurrency or len(inside))
                items = {each for other in executing for each in other.lineage() if each.fan and each.fan is outer.fan}
                assert len(items) <= outer.vertex.step.max_concurrency

    def _answer(self, interrupt):
        phase = interrupt.phase if interrupt.kind == "gate" else interrupt.kind
        self.asked.append(f"{phase}:{interrupt.node_name}")
        answer = Answer(interrupt.interrupt_id, interrupt.node_name, self.world.answer(interrupt))
        commands.give_answer(self.ledger, interrupt, answer, {})

    def _do(self, job):
        if isinstance(job, Execute):
            return self._execute(job)
        if isinstance(job, CheckStop):
            return [Verdict([job.scope.lap == 2])]
        taken = [self.world.takes(edge.source, edge.target, iteration_of(source)) for edge, source in job.edges]
        route = job.place.vertex.route
        choice = self.world.chooses(route.source, route.targets, iteration_of(job.place)) if job.choose else None
        return [Verdict(taken, choice)]

    def _execute(self, job):
        run, place, path = self.ledger.run, job.place, job.place.path
        check_gates(self.plan, run, path)
        check_inner_gates(self.plan, run, path)
        self.questions.check(run, path)
        self.rested_on.update(gates_before(self.plan, run, path))
        assert path not in self.finished, "a finished step ran again"
        assert self.keys.setdefault(path, job.node.key) == job.node.key
        holder = place.scope.holder
        if not any(run.nodes[outer.path].attempt > 1 for outer in place.lineage() if outer is not place):
            assert self.views.setdefault(path, list(job.state["log"])) == job.state["log"], "its view changed"
        self.executed.append(path)

        holder_attempt = holder and run.nodes[holder.path].attempt
        if place.vertex.step.executor_ref:
            return [Completed(skipped=True)]
        if self.world.fails(place.vertex, path, job.node.attempt, holder and holder.vertex, holder_attempt):
            return [Failed(WorkflowFailure(f"{path} failed"), retry=True)]
        output = self.world.output(place.vertex, path, surroundings(run, place)[0])
        return self._act_out(self.world.fate(path), path, output, run.records.get(path, {}))

    def _act_out(self, fate, path, output, records):
        question, nap = Ask(Wait("question", "it")), Ask(Wait("sleep", "nap"), 5)
        completed, record = Completed(output, {"log": [path]}), records.get("it")
        if not records and fate == "pays":
            return [Effect("it", Record())]
        if not records and fate in ("sleeps", *ASKING):
            return [Waiting({"sleeps": [nap], "gives up": [question, nap]}.get(fate, [question]))]
        if fate in ("stumbles", "gives up") and not self.mended:
            return [Failed(WorkflowFailure(f"{path} failed"), retry=True)]
        if fate == "gives up" and not record:
            return [Waiting([question])]
        if record and record.refusal and fate == "catches":
            return [Effect("it", replace(record, caught=True)), completed]
        return [Refused(WorkflowFailure("refused")) if record and record.refusal and fate == "asks" else completed]


def begin(seed):
    world = World(seed, work=print)
    plan = world.workflow.plan
    header = Header("run", plan.name, plan.version, plan.digest, 0, plan.names)
    run = Run(header, state=dict(world.state), laps={"": 1} if plan.loop else {})
    first = opening(run, "workflow-start").changes
    simulation = Simulation(world, run, seed)
    simulation.to_the_end()
    changes, run_id = first + simulation.ledger.changes, run.header.run_id
    stored = decode_changes(encode_changes(changes, run_id), run_id)
    assert [each.node for each in stored] == [each.node for each in changes]
    return world, run, stored


def lasting_approvals(run):
    """The gates that were answered before any step failed or was cancelled. No restart can come before those."""
    calm = itertools.takewhile(lambda event: event.status not in ("failed", "cancelled"), run.trace)
    answered = collections.Counter(event.path for event in calm if event.type == "workflow-resume")
    answers = collections.Counter(answer.path for answer in run.answers.values())
    gates = {gate: run.answers[asked].path for gate, asked in run.gates.items() if asked in run.answers}
    return {gate for gate, path in gates.items() if answered[path] == answers[path]}


def history(changes, seed, most=40):
    """The run after each change, or after some where there are very many."""
    chosen, replay = set(random.Random(seed).sample(range(len(changes)), min(most, len(changes)))), Replay()
    for change in changes:
        replay.apply(change)
        if change.sequence in chosen:
            yield clone(replay.run())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_ends_as_the_rules_say_and_its_log_replays_to_the_same(seed):
    world, run, changes = begin(seed)
    check_end(world, run)
    replay = Replay()
    for change in changes:
        replay.apply(change)
    assert replay.checkpoint() == to_checkpoint(run)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_checkpoint_is_a_safe_place_to_continue_from(seed):
    world, _, changes = begin(seed)
    for run in history(changes, seed):
        checkpoint = to_checkpoint(run)
        if run.sequence % 2:
            loaded = from_checkpoint(workflow_checkpoint_from_json(workflow_checkpoint_to_json(checkpoint)))
        else:
            replay = Replay()
            replay.apply(*decode_changes(encode_changes([Replay(run).whole()])))
            loaded = replay.run()
        assert (loaded.nodes | run.nodes, loaded.views, loaded.private) == (loaded.nodes, run.views, run.private)
        assert to_checkpoint(loaded).metadata.keys() == checkpoint.metadata.keys()
        assert (loaded.outputs, loaded.state, loaded.records) == (run.outputs, run.state, run.records)
        check_end(world, Simulation(world, loaded, run.sequence).to_the_end())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fork_keeps_finished_work_and_owes_no_key_or_approval_to_its_source(seed):
    world, _, changes = begin(seed)
    for source in history(changes, seed, most=15):
        before = to_checkpoint(source)
        edits = {"edited": True} if source.sequence % 2 else {}
        fork = rewind.forked(source, world.workflow.plan, replace(source.header, run_id="fork"), edits)
        simulation = Simulation(world, fork, source.sequence)
        simulation.questions.note(each for each in source.interrupts.values() if stays(fork, each.node_name))
        assert simulation.finished == set(source.outputs)
        end = simulation.to_the_end()
        assert to_checkpoint(source) == before
        assert len(end.state["log"]) == len(set(end.state["log"]))
        old_keys = {node.key for node in source.nodes.values()}
        for path in simulation.executed:
            assert end.nodes[path].key not in old_keys
        assert simulation.rested_on <= set(simulation.asked)


def stays(fork, path):
    """Whether the fork keeps a failed step that contains `path`. It then owes the answers that were still out."""
    return any(fork.nodes.get(each, PENDING).handled for each in (path, *around(path)))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_upgrade_that_moves_the_gates_lets_nothing_past_one(seed):
    old, _, changes = begin(seed)
    new = World(seed, work=print, version=2)
    for source in history(changes, seed, most=15):
        if source.status in FINISHED:
            continue
        try:
            run = upgrade.upgraded(source, old.workflow.plan.shape, new.workflow.plan, {}, {})
        except WorkflowDefinitionMismatchError:
            assert not all(answer.approved for answer in source.answers.values())
            continue
        simulation = Simulation(new, run, source.sequence)
        simulation._check_limits = lambda _: None  # A step in flight that a new gate holds up goes on when approved.
        end = simulation.to_the_end()
        assert end.outputs.keys() >= source.outputs.keys()
        assert len(end.state["log"]) == len(set(end.state["log"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_retry_keeps_keys_and_approvals_and_completes_once_the_fault_is_mended(seed):
    world, source, _ = begin(seed)
    try:
        again = rewind.retried(source, world.workflow.plan, replace(source.header, run_id="retry"))
    except WorkflowConflictError:
        assert any(node.handled for node in source.nodes.values())
        return
    world.fails = lambda *_: False
    simulation = Simulation(world, again, seed)
    simulation.views, simulation.mended = {}, True
    end = simulation.to_the_end()
    assert not lasting_approvals(source) & set(simulation.asked)
    assert all(
        end.nodes[path].key == node.key for path, node in source.nodes.items() if node.key and end.nodes[path].key
    )
    assert end.status != "failed" or any(node.handled for node in source.nodes.values())
