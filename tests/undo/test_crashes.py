import pytest

from tests.graphs.kit import until
from tests.processes.test_signals import end_of
from tests.workers.processes import Fleet
from waypost import SequentialAgent, WorkflowClient, WorkflowStep, current_step, open_store, task, workflow
from waypost.testing import crash_at_every_commit, note_effect

IN_ORDER = ["reserve", "charge1", "charge2", "-charge2", "-charge1", "-reserve"]


@pytest.mark.parametrize(("held", "status"), [("-charge1", "failed"), ("charge2", "cancelled")])
async def test_after_sigkill_only_what_was_in_flight_repeats_with_its_key(tmp_path, store_url, held, status):
    acts = tmp_path / "acts"
    acts.touch()
    (tmp_path / "hold").write_text(held)
    with Fleet("tests.undo.program", tmp_path, store_url, 1000) as fleet:
        owner = fleet.start()
        await until(lambda: f"\n{held} " in acts.read_text())
        owner.kill()
        owner.wait()
        if status == "cancelled":
            async with open_store(store_url) as store:
                client = WorkflowClient(store)
                await client.cancel((await client.runs())[0].run_id)
        assert await end_of(fleet) == {"status": status}
    lines = acts.read_text().splitlines()
    assert [line.split()[0] for line in dict.fromkeys(lines)] == IN_ORDER
    assert len(lines) == len(IN_ORDER) + 1


def order(refund):
    @task
    async def charge(cents: int) -> str:
        note_effect("charge", key=current_step().effect_key)
        return "payment"

    charge.undo(refund)

    @workflow
    async def checkout(ctx):
        await charge(5)
        await ctx.interrupt("ship")

    return checkout


async def test_a_crash_test_passes_an_undo_that_uses_its_key():
    refunds = []

    def refund(payment, cents):
        refunds.append(cents)
        note_effect("refund", key=current_step().effect_key)

    results = await crash_at_every_commit(order(refund), answers={"ship": True})
    assert {each.status for each in results} == {"completed"}
    assert len(refunds) > 3


@pytest.mark.parametrize(
    ("refund", "complaint"),
    [
        (lambda payment, cents: note_effect("refund"), "a cancel at commit .* an undo in step 'checkout' repeated"),
        (lambda payment, cents: payment.id, "cannot be undone. The undo of the call 'charge'"),
    ],
)
async def test_a_crash_test_finds_a_bad_undo_in_a_run_that_completes(refund, complaint):
    with pytest.raises(AssertionError, match=complaint):
        await crash_at_every_commit(order(refund), answers={"ship": True})


async def test_a_crash_test_checks_the_undos_of_a_run_that_fails():
    charge = WorkflowStep("charge", lambda ctx: 1, undo=lambda ctx, output: note_effect("refund"))
    flow = SequentialAgent(name="order", steps=[charge, WorkflowStep("ship", lambda ctx: 1 / 0)])
    with pytest.raises(AssertionError, match="an undo in step 'charge' repeated 'refund'"):
        await crash_at_every_commit(flow, may_fail=True)
