"""An undo that does not do what its author meant."""

from waypost import SequentialAgent, WorkflowStep


async def test_an_undo_that_returns_its_work_unawaited_has_not_done_it(memory):
    async def refund(): ...

    async def undo(ctx, output):
        return refund()

    steps = [WorkflowStep("charge", lambda ctx: 1, undo=undo), WorkflowStep("ship", lambda ctx: 1 / 0)]
    [question] = (await SequentialAgent(name="order", steps=steps, checkpoint_store=memory).run()).interrupts
    assert (question.kind, "await" in question.reason) == ("undo", True)
