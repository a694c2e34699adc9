"""A store with each kind of record, and all the ways to read it."""

import asyncio
import contextlib
import io

from hypothesis import settings

from tests.attachments.kit import note
from tests.ui.cycles import sent_back
from tests.undo.shop import Shop
from tests.workers.kit import chain
from waypost import Attachment, LoopAgent, WaypostError, WorkflowClient, WorkflowStep, fork_workflow, task, workflow
from waypost.history.attachments import revive
from waypost.stores.transfer import export_runs

quickly = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@task
async def scan(text: str) -> Attachment:
    return note(text * 20)


@workflow
async def file_away(ctx, text: str) -> Attachment:
    return await scan(text)


@workflow
async def sign(ctx) -> bool:
    pages = await asyncio.gather(scan("front "), file_away("back "))
    await (await ctx.start(file_away.with_args("copy "))).result()
    async with ctx.timeout("patience", 3_600_000):
        return await ctx.interrupt("signed", pages, schema=bool)


async def slide(ctx):
    return [*ctx.state["window"][1:], f"line {ctx.iteration} of the window"]


async def fill(store):
    """Return the ids of a run and of its open question, which shows attachments."""
    shop = Shop()
    shop.broken.add("ship")
    await chain(store, shop.step("charge"), shop.step("ship"), name="shop").run()
    await sent_back.build(checkpoint_store=store).run(prompt="Publish.")
    window = LoopAgent(name="window", steps=[WorkflowStep("slide", slide, output_key="window")], max_iterations=2)
    first = await window.with_store(store).run(state={"window": [f"line {n} at first" for n in range(9)]})
    await WorkflowClient(store).compact((await fork_workflow(window.with_store(store), first.run_id)).run_id)
    asking = await sign.with_store(store).run()
    return asking.run_id, asking.interrupts[0].interrupt_id


async def read_everything(store, run_ids):
    """Each reader may refuse, but only with an error of Waypost's."""
    client = WorkflowClient(store)

    async def read_run(run_id):
        result = await client.get(run_id)
        for each in revive([result.state, *(question.payload for question in result.interrupts)]):
            await each.read()
        await client.shape((await client.summary(run_id)).definition_digest)
        for question in result.interrupts:
            await client.question_link(run_id, question.interrupt_id, "https://example.com")

    readers = [client.inbox(), client.verify(), export_runs(store, io.BytesIO())]
    for reader in [*readers, *map(read_run, run_ids), *map(store.list_checkpoints, run_ids)]:
        with contextlib.suppress(WaypostError):
            await reader


def damaged(data, random):
    """Other bytes, mostly like these."""
    at = random.randrange(len(data))
    return random.choice(
        [
            data[:at],
            data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :],
            data[:at] + random.randbytes(random.randint(1, 8)) + data[at:],
            data[: random.choice([1, 5, 17])] + random.randbytes(random.randint(1, 40)),
        ]
    )
