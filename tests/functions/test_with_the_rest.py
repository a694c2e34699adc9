"""Workflow functions in streams, spans, exports, the crash helper and the example."""

import asyncio
import re
import runpy
import sys
from pathlib import Path

from tests.agents.model_server import ModelServer, calls, in_turn
from tests.agents.test_tracing import Traces
from tests.cli.kit import waypost  # noqa: F401
from tests.functions.kit import World, answer
from waypost import WorkflowClient, WorkflowRetryPolicy, current_step, stream_events, task, workflow
from waypost.integrations.opentelemetry import OpenTelemetryObserver
from waypost.testing import crash_at_every_commit, note_effect


async def test_a_stream_has_each_call_and_what_it_emits(memory):
    @task
    async def write(word: str) -> str:
        current_step().emit(word, kind="token")
        return word

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> str:
        return await write("a") + await write("b")

    events = [(event.type or event.kind, event.data) async for event in stream_events(flow.run())]
    assert [data for kind, data in events if kind == "token"] == ["a", "b"]
    assert [kind for kind, _ in events if kind in ("token", "workflow-call-start", "workflow-effect")] == [
        "workflow-call-start",
        "token",
        "workflow-effect",
    ] * 2


async def test_each_attempt_of_a_call_has_a_span_beneath_its_caller(memory):
    traces, world = Traces(), World()

    @task(retry_policy=WorkflowRetryPolicy(2, 1))
    async def flaky() -> str:
        if current_step().attempt == 1:
            raise ConnectionError
        return await world.act("inner")

    @workflow(checkpoint_store=memory, observer=OpenTelemetryObserver(traces))
    async def flow(ctx) -> str:
        return await flaky()

    await flow.run()
    assert [line for line in traces.outline() if "call" in line] == [
        "      waypost.call flaky",
        "      waypost.call flaky",
        "        waypost.call act",
    ]


def test_a_run_goes_on_from_its_export_in_another_store(waypost):  # noqa: F811
    world = World(slow=0.05)

    @workflow(checkpoint_store="sqlite:///old.db")
    async def flow(ctx) -> list[str]:
        order = [await each for each in asyncio.as_completed([world.act("slow"), world.act("fast")])]
        return [*order, await world.act(await ctx.interrupt("last"))]

    waiting = flow.run_sync()
    Path("runs.jsonl").write_text(waypost.ok("export", "--store", "sqlite:///old.db"))
    waypost.ok("import", "runs.jsonl", "--store", "sqlite:///new.db")
    done = asyncio.run(answer(flow.with_store("sqlite:///new.db"), waiting, "last"))
    assert done.value == world.done == ["fast", "slow", "last"]


async def test_the_crash_helper_finds_each_call_paid_under_one_key():
    @task
    async def pay(cents: int) -> int:
        note_effect(f"pay {cents}", key=current_step().effect_key)
        return cents

    @workflow
    async def flow(ctx, cents: int) -> int:
        return sum(await asyncio.gather(pay(cents), pay(await ctx.interrupt("tip"))))

    results = await crash_at_every_commit(flow.with_args(40), answers={"tip": 2})
    assert len(results) > 5
    assert {each.value for each in results} == {42}


def test_the_tool_loop_asks_before_a_refund_and_repeats_no_request(waypost, monkeypatch, capsys):  # noqa: F811
    def run():
        runpy.run_path(str(Path(__file__).parents[2] / "examples/tool_loop.py"), run_name="__main__")
        return capsys.readouterr().out

    with ModelServer() as server:
        server.script = in_turn(calls(look_up_order={"number": 1042}), calls(refund={"number": 1042}), "Refunded.")
        monkeypatch.setattr(sys, "argv", ["tool_loop.py", "--model", "gpt-4o", "Refund 1042."])
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        waypost.ok("approve", *re.findall(r"approve (\S+)", run()))
        assert run() == "Refunded.\n"
    assert len(server.requests) == 3
    assert server.requests[-1]["messages"][-1]["content"].startswith("Refunded order 1042")


async def test_a_stored_traceback_goes_from_the_function_straight_to_its_task(memory):
    @task
    def ship() -> None:
        raise LookupError("no carrier")

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        await ship()

    stored = await WorkflowClient(memory).get((await flow.run()).run_id)
    assert re.findall(r", in (\w+)", stored.error.traceback) == ["flow", "ship"]
