import collections

from tests.children import program
from tests.workers.kit import until
from tests.workers.processes import Fleet
from waypost import Context, WorkflowClient, current_step, start_workflow, task, workflow
from waypost.testing import crash_at_every_commit, note_effect

KILLS = 3


async def test_a_tree_of_children_outlives_workers_that_are_killed(store_url, tmp_path):
    async with WorkflowClient(store_url) as client:
        run_id = await start_workflow(program.split.with_store(client.store).with_args(list(range(64))))

        async def has_grown(size):
            return len(await client.runs(limit=100)) + len(fleet.notes()) >= size

        with Fleet(program.__name__, tmp_path, store_url) as fleet:
            fleet.start()
            for size in (10, 60, 110):  # While children are started, and while they end.
                fleet.start()
                await until(lambda: has_grown(size))  # noqa: B023
                fleet.processes[-2].kill()
            assert (await client.wait(run_id, timeout_ms=60_000)).value == sum(range(64))
        assert [each.status for each in await client.runs(limit=100)] == ["completed"] * (1 + 4 + 16 + 64)
    payments = collections.Counter((each.what, each.run_id, each.key) for each in fleet.notes())
    assert len(payments) == 64
    assert payments.total() <= 64 + KILLS * 2  # Only those in flight repeat.


async def test_crash_at_every_commit_covers_children_and_answers_them():
    @task
    async def send(name: str) -> str:
        note_effect("mail", key=current_step().effect_key)
        return name

    @workflow
    async def child(ctx: Context) -> str:
        return await send(await ctx.interrupt("name") + await ctx.wait_for_signal("mark"))

    @workflow
    async def parent(ctx: Context) -> str:
        return await (await ctx.start(child)).result()

    results = await crash_at_every_commit(parent, answers={"name": "Ada"}, signals={"mark": "!"})
    assert len(results) > 10
    assert {each.value for each in results} == {"Ada!"}
