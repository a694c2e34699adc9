"""The runs that hold what format 2 added. They lie in a namespace in the clear, and in one that is encrypted.

Their shapes and their calls must not change.
"""

import asyncio
import contextlib
import operator
from dataclasses import dataclass
from decimal import Decimal

from tests.formats.flows import WEEK_MS, Crash, did
from tests.workers.kit import until
from waypost import (
    Attachment,
    Limit,
    LoopAgent,
    Replace,
    Schedule,
    SequentialAgent,
    Worker,
    WorkflowBudget,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowRejectedError,
    WorkflowRetryPolicy,
    WorkflowStep,
    current_step,
    open_store,
    resume_workflow,
    retry_workflow,
    start_workflow,
    task,
    upgrade_workflow,
    workflow,
)

KEY = "wpk_e9d213cb43c62b7c439a490307d43c12cc8f19afb28b038057cb7cf2fdec4db2"  # It guards nothing but these stores.
NAMESPACES = {"features": (), "encrypted": KEY}
CENTURY_MS = 5200 * WEEK_MS
SCAN = bytes(range(256)) * 4


def opened(url, namespace):
    url = url if "://" in url else f"sqlite:///{url}"
    return open_store(f"{url}{'&' if '?' in url else '?'}namespace={namespace}", key=NAMESPACES.get(namespace, ()))


@dataclass
class Price:
    amount: Decimal
    tags: set[str]


@task
async def act(what: str) -> str:
    await asyncio.sleep(0.05 if what == "slow" else 0)
    if what == "broken" and "mended" not in current_step().deps:
        raise ExceptionGroup("no truck", [ConnectionError("down")])
    if what == "fatal" and "alive" not in current_step().deps:
        raise Crash
    return did(current_step(), what)


@task
async def price() -> Price:
    current_step().add_usage(input_tokens=20, output_tokens=5, cost_usd=0.25)
    return Price(Decimal("1.10"), {did(current_step(), "price")})


@task
async def charge(cents: int) -> str:
    return did(current_step(), f"charge {cents}")


@charge.undo
async def refund(payment: str, cents: int) -> None:
    if cents == 13 and "mended" not in current_step().deps:
        raise ConnectionError("no bank")
    did(current_step(), f"refund {payment}")


@task(retry_policy=WorkflowRetryPolicy(2, backoff_ms=WEEK_MS, max_backoff_ms=WEEK_MS))
async def flaky() -> str:
    if current_step().attempt == 1:
        raise ConnectionError("not yet")
    return did(current_step(), "flaky")


@task(limit=Limit("slow lane", requests_per_minute=1))
async def limited(number: int) -> str:
    return did(current_step(), f"limited {number}")


@workflow
async def pricing(ctx) -> Price:
    return await price()


@workflow
async def racing(ctx) -> list[str]:
    async with ctx.timeout("race", WEEK_MS):
        order = [await each for each in asyncio.as_completed([act("slow"), act("fast")])]
    quoted = await pricing()
    loser = asyncio.create_task(ctx.interrupt("never"))
    with contextlib.suppress(TimeoutError):
        async with ctx.timeout("short", 5):
            await loser
    try:
        await act("broken")
    except* ConnectionError:
        order.append(await act("instead"))
    order.append(str(await ctx.patched("new")))
    async with ctx.timeout("long", CENTURY_MS):
        return [*order, str(quoted.amount), *quoted.tags, await act(await ctx.interrupt("last"))]


@workflow
async def meter(ctx, total: int = 0) -> int:
    if not (reading := await ctx.wait_for_signal("reading")):
        return total
    await ctx.continue_as_new(total + reading)


@workflow(budget=WorkflowBudget(max_tokens=10))
async def thrifty(ctx, rounds: int = 0) -> str:
    with contextlib.suppress(WorkflowRejectedError):
        await price()
    if rounds < 30:
        await ctx.continue_as_new(rounds + 1)
    await ctx.interrupt("again")
    try:
        return str(await price())
    except WorkflowRejectedError:
        return "still refused"


@workflow
async def child(ctx, name: str) -> str:
    return await act(name if name == "quick" else await ctx.interrupt("name"))


@workflow
async def parent(ctx, names: list[str]) -> list[str]:
    children = [await ctx.start(child.with_args(name), idempotency_key=name) for name in names]
    return [await each.result() for each in children]


@workflow
async def order(ctx, cents: int) -> None:
    await charge(cents)
    await (ctx.interrupt("ship") if cents == 40 else act("broken"))


@workflow
async def shipping(ctx) -> str:
    try:
        return await act("broken")
    except Exception:
        await act("apology")
        raise


@workflow
async def interrupted(ctx) -> list[str]:
    return [await act("first"), await act("fatal")]


@workflow
async def patient(ctx) -> list[str]:
    return [await limited(1), *await asyncio.gather(limited(2), flaky())]


@task(limit=Limit("one desk", concurrency=1))
async def at_the_desk() -> None:
    await asyncio.sleep(0.5)


@workflow
async def queueing(ctx) -> None:
    await at_the_desk()


@workflow
async def scanned(ctx, scan: Attachment) -> int:
    await ctx.interrupt("read", scan)
    return await size(scan)


@task
async def size(scan: Attachment) -> int:
    return len(await scan.read())


def edited(*calls):
    @workflow
    async def edited(ctx) -> list[str]:
        return [*[await act(what) for what in calls], await ctx.wait_for_signal("go")]

    return edited


@dataclass
class Draft:
    draft: str = ""
    publish: str = ""


def draft(ctx):
    return did(ctx, f"draft {ctx.iteration}")


def publish(ctx):
    return did(ctx, f"publish {ctx.state.draft}")


cycle = (
    WorkflowBuilder("cycle")
    .add_step(WorkflowStep("draft", draft, output_key="draft", undo=lambda ctx, text: did(ctx, f"shred {text}")))
    .add_step(publish)
    .add_route("draft", ["draft", "publish"], choose=lambda ctx: "draft" if ctx.iteration == 1 else "publish")
    .add_edge("publish", "draft", on_reject=True)
    .interrupt_before("publish")
    .build(state_type=Draft)
)


async def slide(ctx):
    if ctx.iteration == 400:
        await ctx.interrupt("more")
    return Replace([*ctx.state.get("slide", [])[-4:], f"reading number {ctx.iteration} of this long-lived run"])


window = LoopAgent(name="window", steps=[slide], max_iterations=401, reducers={"slide": operator.add})
report = SequentialAgent(name="report", steps=[WorkflowStep("write", lambda ctx: "written")])
gated = WorkflowBuilder("gated").add_step(WorkflowStep("pay", lambda ctx: "paid")).interrupt_before("pay").build()
renamed = WorkflowBuilder("gated").add_step(WorkflowStep("wire", lambda ctx: "wired")).interrupt_before("wire").build()
yearly = ("yearly", report, "0 2 1 1 *")


async def fill(store):
    """Make a run of each kind, with its kind as its key. Return a link to a question."""
    client = WorkflowClient(store)

    async def run(flow, key, **options):
        return await flow.with_store(store).run(idempotency_key=key, deps=[], **options)

    async def resume(flow, result, **options):
        return await resume_workflow(flow.with_store(store), result.run_id, deps=[], **options)

    raced = await run(racing, "racing", tenant="acme", priority=2, metadata={"team": "ops"}, timeout_ms=CENTURY_MS)
    await asyncio.sleep(0.01)
    await resume(racing, raced)
    await run(parent.with_args(["quick", "asking"]), "parent")
    await run(parent.with_args(["cancelled"]), "woken")
    await client.cancel(await store.journal.find("cancelled"))
    await resume(
        order,
        left := await run(order.with_args(13), "left"),
        interrupt_id=left.interrupts[0].interrupt_id,
        approved=False,
    )
    await run(window, "window")
    await run(scanned.with_args(Attachment(SCAN, name="scan.bin")), "scanned")
    for key, cents in ("charged", 40), ("undone", 7), ("undoing", 13):
        await run(order.with_args(cents), key)
    await retry_workflow(shipping.with_store(store), (await run(shipping, "stands")).run_id, again=["act"], deps=[])
    with contextlib.suppress(Crash):
        await run(interrupted, "interrupted")
    metered = await run(meter, "meter")
    await client.signal(metered.run_id, "reading", 5, idempotency_key="first")
    await resume(meter, metered)
    spent = await run(thrifty, "thrifty")
    await resume(thrifty, spent, interrupt_id=spent.interrupts[0].interrupt_id, approved=False)
    await client.compact(spent.run_id, force=True)
    changed = await run(edited("old"), "changed")
    await client.signal(changed.run_id, "go", "gone")
    await resume(edited("new"), changed)
    await resume(cycle, await run(cycle, "cycle"), node_name="publish", approved=False, reason="Too long", by="editor")
    await upgrade_workflow(renamed.with_store(store), (await run(gated, "upgraded")).run_id, renamed={"pay": "wire"})

    async def has_ticked():
        return await client.runs(metadata={"schedule": "yearly"}, status="completed")

    async def only_waits():
        return (await client.summary(waiting)).status == "suspended"

    def is_down(notice):
        raise ConnectionError("The chat is down.")

    name, flow, cron = yearly
    served, schedule = (
        [each.with_store(store) for each in (patient, gated, queueing)],
        Schedule(name, flow.with_store(store), cron),
    )
    async with Worker(served, schedules=schedule, on_question=is_down, deps=[], grace_ms=100):
        waiting = await start_workflow(served[0], idempotency_key="patient")
        [question] = (untold := await client.wait(await start_workflow(served[1], idempotency_key="untold"))).interrupts
        for run_id in [await start_workflow(served[2], idempotency_key=each, tenant=each) for each in ("ant", "bee")]:
            await client.wait(run_id)
        await client.schedules.trigger(name)
        await until(has_ticked)
        await until(only_waits)
        await client.schedules.pause(name)
    return await client.question_link(untold.run_id, question.interrupt_id, "https://ask.example.com")
