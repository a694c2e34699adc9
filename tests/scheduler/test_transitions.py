"""The scheduler by example: one transition at a time, with plain values, and no store, clock or event loop."""

from tests.graphs.kit import graph
from waypost import LoopAgent, WorkflowEdge, WorkflowRetryPolicy, WorkflowStep
from waypost.history import transitions
from waypost.history.calls import Ask
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Answer, Header, Wait
from waypost.history.run import Run
from waypost.history.tables import clone
from waypost.scheduler import commands
from waypost.scheduler.jobs import Completed, Failed, Verdict, Waiting
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.scheduler import Scheduler

DOWN = WorkflowFailure("down")


def step(name, **settings):
    return WorkflowStep(name, print, output_key=name, **settings)


class Desk:
    """A started run. After each move, `changes` and `starts` are what the scheduler made of it."""

    def __init__(self, workflow, **state):
        self.plan, self.jobs = workflow.plan, {}
        self.run = Run(Header("run", "flow", "1", ""), sequence=0, state=state, laps={"": 1} if self.plan.loop else {})
        self.reload()

    def reload(self):
        self.run = clone(self.run)
        self.ledger = Ledger(self.run)
        self.scheduler = Scheduler(self.plan, self.ledger, [job.key for job in self.jobs.values()])
        self.advance()

    def advance(self, *reports, at_ms=0, **options):
        self.orders = self.scheduler.advance(reports, at_ms, **options)
        self.changes = [(transitions.label(change.type), change.path) for change in self.ledger.take()]
        self.starts = [job.key[:2] for job in self.orders.start]
        self.jobs |= {job.key[1]: job for job in self.orders.start}

    def report(self, path, result, **options):
        self.advance((self.jobs.pop(path).key, result), **options)

    def answer(self, **verdict):
        [asked] = self.run.interrupts.values()
        commands.give_answer(self.ledger, asked, Answer(asked.interrupt_id, asked.node_name, **verdict), {})
        self.reload()


def test_a_run_begins_with_the_steps_that_have_no_source():
    desk = Desk(graph([step("a"), step("b"), step("c")], "a>c"))
    assert desk.changes == [("step-start", "a"), ("step-start", "b")]
    assert desk.starts == [("step", "a"), ("step", "b")]


def test_a_finish_its_edge_and_the_next_start_are_made_together():
    desk = Desk(graph([step("a"), step("b")], "a>b"))
    desk.report("a", Completed(7))
    assert desk.changes == [("step-finish", "a"), ("edge-decisions", "b"), ("step-start", "b")]
    assert desk.jobs["b"].state == {"a": 7}


def test_the_last_finish_ends_the_run():
    desk = Desk(graph([step("a")]))
    desk.report("a", Completed())
    assert (desk.changes, desk.run.status) == ([("step-finish", "a"), ("finish", None)], "completed")


def test_a_condition_is_a_job_and_its_no_skips_the_step():
    desk = Desk(graph([step("a"), step("b")], WorkflowEdge("a", "b", bool)))
    desk.report("a", Completed())
    assert (desk.changes, desk.starts) == ([("step-finish", "a")], [("edges", "b")])
    desk.report("b", Verdict([False]))
    assert desk.changes == [("edge-decisions", "b"), ("step-skipped", "b"), ("finish", None)]


def test_a_failure_stops_the_steps_beside_it():
    desk = Desk(graph([step("a"), step("b")]))
    desk.report("a", Failed(DOWN))
    assert (desk.run.status, desk.orders.stop) == ("failed", [desk.jobs["b"].key])


def test_a_retry_starts_when_its_backoff_is_over():
    desk = Desk(graph([step("a", retry_policy=WorkflowRetryPolicy(2, backoff_ms=100, max_backoff_ms=100))]))
    desk.report("a", Failed(DOWN, retry=True))
    assert (desk.changes, desk.orders.idle, desk.scheduler.next_pause()) == ([("step-retry", "a")], True, 100)
    desk.advance(at_ms=100)
    assert (desk.changes, desk.jobs["a"].node.attempt) == ([("step-start", "a")], 2)


def test_a_gate_asks_and_its_approval_starts_the_step():
    desk = Desk(graph([step("a")], interrupt_before=["a"]))
    assert (desk.changes, desk.orders.idle) == ([("interrupt", "a")], True)
    desk.answer(approved=True)
    assert desk.changes == [("step-start", "a")]


def test_a_refusal_cancels_all_that_the_gate_guards():
    desk = Desk(graph([step("a"), step("b")], "a>b", interrupt_before=["a"]))
    desk.answer(approved=False)
    assert desk.changes == [("step-cancelled", "a"), ("step-cancelled", "b"), ("finish", None)]


def test_a_sleeping_step_runs_again_when_its_timer_is_due():
    desk = Desk(graph([step("a")]))
    desk.report("a", Waiting([Ask(Wait("sleep", "nap"), 50)]))
    assert desk.changes == [("step-suspended", "a")]
    desk.advance(at_ms=50)
    assert desk.changes == [("timer", "a"), ("step-start", "a")]


def test_an_item_starts_when_another_frees_its_slot():
    desk = Desk(graph([step("each", for_each="items", max_concurrency=1)]), items=["x", "y"])
    assert desk.starts == [("step", "each[0]")]
    desk.report("each[0]", Completed())
    assert (desk.starts, desk.jobs["each[1]"].input) == ([("step", "each[1]")], "y")


def test_a_nested_workflow_finishes_with_its_last_step():
    desk = Desk(graph([graph([step("a")], name="inner")]))
    desk.report("inner/a", Completed(7))
    assert (desk.changes[:2], desk.run.outputs["inner"]) == ([("step-finish", "inner/a"), ("step-finish", "inner")], 7)


def test_a_loop_opens_its_next_lap():
    desk = Desk(LoopAgent(name="loop", steps=[step("a")], max_iterations=2))
    desk.report("[1]/a", Completed())
    assert desk.changes == [("step-finish", "[1]/a"), ("loop-lap", None), ("step-start", "[2]/a")]


def test_a_driver_that_is_leaving_gets_no_new_step():
    desk = Desk(graph([step("a"), step("b")], "a>b"))
    desk.report("a", Completed(), start_steps=False)
    assert (desk.changes, desk.starts) == ([("step-finish", "a"), ("edge-decisions", "b")], [])


def test_a_loaded_run_asks_for_the_same_job_again_and_changes_nothing():
    desk = Desk(graph([step("a"), step("b")], "a>b"))
    desk.report("a", Completed())
    key = desk.jobs["b"].key
    desk.reload()
    assert (desk.changes, [job.key for job in desk.orders.start], desk.orders.stop) == ([], [key], [])


def test_a_job_that_the_loaded_run_no_longer_wants_is_stopped():
    desk = Desk(graph([step("a")]))
    commands.cancel(desk.ledger, None)
    desk.reload()
    assert desk.orders.stop == [desk.jobs["a"].key]
