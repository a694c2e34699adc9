"""Random workflows, upgraded at any checkpoint, and then run to their end by the scheduler alone."""

import contextlib
import re

import pytest

from tests.simulation.model import check_end
from tests.simulation.test_scheduler import SEEDS, Simulation, begin, history, lasting_approvals
from tests.simulation.worlds import World
from waypost import WorkflowDefinitionMismatchError
from waypost.history.checkpoint import FINISHED
from waypost.history.snapshot import to_checkpoint
from waypost.scheduler.upgrade import upgraded


def new_name(path):
    return re.sub(r"s(?=\d)", "renamed", path)


class Renamed(World):
    """The same workflow and fates, with another name for every step."""

    def _workflow(self, size, depth):
        if not depth:
            self._names = map(new_name, self._names)
        return super()._workflow(size, depth)

    def chance(self, *about):
        return super().chance(*(each.replace("renamed", "s") for each in about))


class Unlimited(Simulation):
    def _check_limits(self, scheduler):
        """All steps that were in flight go on, though the new workflow may allow fewer at a time."""


def paths(shape, prefix=""):
    for step in shape.steps:
        yield prefix + step.name
        if step.workflow:
            yield from paths(step.workflow, f"{prefix}{step.name}/")


def unfinished(changes, seed):
    return (run for run in history(changes, seed, most=8) if run.status not in FINISHED)


@pytest.mark.parametrize("seed", sorted({*SEEDS, 74, 106, 153}))  # These three retry a nested workflow.
def test_with_every_step_renamed_a_run_ends_as_it_would_have_and_asks_nothing_twice(seed):
    world, _, changes = begin(seed)
    old, renamed = world.workflow.plan.shape, Renamed(seed, work=print)
    names = {path: new_name(path.rpartition("/")[2]) for path in paths(old)}
    for source in unfinished(changes, seed):
        before, updates = to_checkpoint(source), {"log": [new_name(path) for path in source.state["log"]]}
        answered = {gate: source.answers[asked] for gate, asked in source.gates.items() if asked in source.answers}
        if not all(answer.approved for answer in answered.values()):
            continue
        try:
            simulation = Simulation(renamed, upgraded(source, old, renamed.workflow.plan, names, updates), seed)
        except WorkflowDefinitionMismatchError as refusal:
            assert "names a step that its route does not lead to" in str(refusal)  # By its old name.
            continue
        assert simulation.finished == set(map(new_name, source.outputs))
        check_end(renamed, simulation.to_the_end())
        assert not set(map(new_name, lasting_approvals(source))) & set(simulation.asked)
        assert to_checkpoint(source) == before


@pytest.mark.parametrize("seed", SEEDS)
def test_an_upgrade_to_any_other_workflow_is_refused_or_ends_without_a_repeat_or_a_missed_gate(seed):
    world, _, changes = begin(seed)
    others = [World(seed + step, work=print) for step in range(1, 4)]
    for source in unfinished(changes, seed):
        for other in others:
            with contextlib.suppress(WorkflowDefinitionMismatchError):
                run = upgraded(source, world.workflow.plan.shape, other.workflow.plan, {}, {})
                run_outputs = set(run.outputs)  # A step that is now on a cycle has its output at its first visit.
                end = Unlimited(other, run, seed).to_the_end()
                assert end.outputs.keys() >= run_outputs and len(run_outputs) == len(source.outputs)
                assert not end.interrupts
