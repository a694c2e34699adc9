import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from pydantic import BaseModel

from tests.agents.every_library.desk import Desk
from tests.agents.libraries import comparable
from tests.agents.model_server import calls, in_turn, one_by_one
from tests.agents.shop import tool_results
from tests.functions.test_elsewhere import Engine
from tests.inside_steps.flows import TWICE, alone, answer, error, output
from waypost import (
    Limit,
    WorkflowBudget,
    WorkflowInterruptError,
    clock,
    current_step,
    stream_events,
    task,
    workflow,
)
from waypost.integrations.opentelemetry import OpenTelemetryObserver
from waypost.testing import SkippingClock, crash_at_every_commit, note_effect

LOOK_THEN_REFUND = in_turn(
    calls(("look_up", {"order": 1}), ("look_up", {"order": 2})), calls(refund={"amount": 40}), "All done.", "Welcome."
)


async def test_the_model_receives_the_same_requests_as_without_waypost(library, server, store):
    server.script, desk = LOOK_THEN_REFUND, Desk()
    agent = desk.clerk(library, server)
    _, history = await library.talk(agent, "Help.")
    await library.talk(agent, "Thanks.", history)
    plain, server.requests, desk.calls = server.requests, [], []

    flow = alone(agent, store, history_key="messages")
    waiting = await flow.run(prompt="Help.", thread_id="t")
    assert waiting.interrupts[0].payload == {"tool": "refund", "arguments": {"amount": 40}}
    done = await answer(flow, waiting)
    assert (output(done), done.usage.requests, done.usage.total_tokens) == ("All done.", 3, 330)
    assert done.usage.cost_usd == pytest.approx(3 * (100 * 2.5 + 10 * 10) / 1e6)
    assert output(await flow.run(prompt="Thanks.", thread_id="t")) == "Welcome."
    assert comparable(server.requests) == comparable(plain)
    assert sorted(desk.calls) == [("look_up", 1), ("look_up", 2), ("refund", 40)]


async def test_a_crash_at_any_commit_repeats_no_finished_call(library, server):
    async def look_up(order: int) -> str:
        note_effect(f"order {order}", key=current_step().effect_key)
        return "Shipped."

    server.script = LOOK_THEN_REFUND
    flow = alone(library.agent(server.url, [look_up], guarded=[Desk().refund]), history_key="messages")
    for result in await crash_at_every_commit(flow, prompt="Help.", answers={"refund": True}):
        assert (result.text, result.usage.requests) == ("All done.", 3)


async def test_calls_are_asked_about_together_and_can_be_corrected_or_refused(library, server):
    server.script = in_turn(calls(("refund", {"amount": 1, "note": "a"}), ("refund", {"amount": 2})), "Done.")
    desk = Desk()
    flow = alone(desk.clerk(library, server))
    waiting = await flow.run(prompt="Go.")
    first, second = sorted(range(2), key=lambda index: waiting.interrupts[index].payload["arguments"]["amount"])
    with pytest.raises(WorkflowInterruptError):
        await answer(flow, waiting, {"amount": "lots"}, index=first)
    await answer(flow, waiting, index=second, approved=False, reason="Too much.")
    assert output(await answer(flow, waiting, {"amount": 5}, index=first)) == "Done."
    corrected, refused = sorted(tool_results(server.requests[-1]), key=lambda told: "Too much." in told)
    assert ("Refunded 5." in corrected, "Too much." in refused) == (True, True)
    assert (desk.calls, len(server.requests)) == ([("refund", 5)], 2)


async def test_structured_output_and_deps(library, server):
    class Ticket(BaseModel):
        urgent: bool

    server.script = in_turn(calls(whoami={}), '{"urgent": true}')
    flow = alone(library.agent(server.url, [library.deps_tool()], output=Ticket))
    assert output(await flow.run(prompt="Go.", deps="Ann")) == {"urgent": True}
    assert tool_results(server.requests[-1]) == ["Ann"]


async def test_a_retry_calls_a_failed_tool_again_and_asks_anew_only_after_the_last_call(library, server):
    keys = []

    async def send() -> str:
        keys.append(current_step().effect_key)
        if len(keys) == 1:
            raise ConnectionError("reset")
        return "Sent."

    server.script = in_turn(calls(send={}), "Done.")
    assert output(await alone(library.agent(server.url, [send]), retry_policy=TWICE).run(prompt="Go.")) == "Done."
    assert (len(keys), len(set(keys)), len(server.requests)) == (2, 1, 2)


async def test_an_unusable_reply_is_not_replayed_by_the_retry(library, server):
    class Ticket(BaseModel):
        urgent: bool

    attempts = []
    server.script = lambda request: '{"urgent": true}' if 2 in attempts else "No JSON."

    async def work(ctx):
        attempts.append(ctx.attempt)
        await library.by_hand(library.agent(server.url, output=Ticket), "Go.")
        return ctx.attempt

    assert output(await alone(work, retry_policy=TWICE).run()) == 2


async def test_tokens_stream_once_and_are_counted(library, server):
    async def tokens_of(stream):
        return [event.data async for event in stream if event.kind == "token"], await stream.result()

    server.script, desk = LOOK_THEN_REFUND, Desk()
    agent = desk.clerk(library, server)
    await library.talk(agent, "Help.")
    plain, server.requests = server.requests, []
    flow = alone(agent)
    _, waiting = await tokens_of(flow.stream(prompt="Help."))
    tokens, done = await tokens_of(stream_events(answer(flow, waiting)))
    assert (tokens, output(done), done.usage.total_tokens) == (["All ", "done."], "All done.", 330)
    assert all(request["stream"] for request in server.requests)
    assert comparable(server.requests) == comparable(plain)


async def test_the_budget_asks_before_the_next_request(library, server):
    server.script = in_turn(calls(look_up={"order": 1}), "Done.")
    desk = Desk()
    flow = alone(desk.clerk(library, server), budget=WorkflowBudget(max_tokens=100))
    waiting = await flow.run(prompt="Go.")
    assert ([each.kind for each in waiting.interrupts], len(server.requests)) == (["budget"], 1)
    assert output(await answer(flow, waiting)) == "Done."
    assert (desk.calls, len(server.requests)) == ([("look_up", 1)], 2)


async def test_a_limit_counts_each_request_and_settles_its_tokens(library, server):
    async def minutes_between_requests(limit):
        times = []
        server.script = lambda request: times.append(clock.now_ms()) or look_twice(request)
        with SkippingClock():
            output(await alone(Desk().clerk(library, server), limit=limit).run(prompt="Go."))
        return round((times[-1] - times[0]) / 60_000)

    look_twice = in_turn(calls(look_up={"order": 1}), calls(look_up={"order": 2}), "Done.")
    assert await minutes_between_requests(Limit("requests", requests_per_minute=1)) == 2
    # Each request reserves over 1,000 tokens, and gives back all but 110.
    assert await minutes_between_requests(Limit("tokens", tokens_per_minute=2000)) == 0


async def test_an_agent_in_a_tool_is_recorded_call_by_call(library, server):
    def script(request):
        if request["messages"][0]["content"] == "Be brief.":
            return in_turn(calls(look_up={"order": 1}), calls(refund={"amount": 40}), "Refunded.")(request)
        return in_turn(calls(delegate={"input": "Refund it."}), "Done.")(request)

    server.script, desk = script, Desk()
    flow = alone(library.agent(server.url, [library.as_tool(desk.clerk(library, server))], name="boss"))
    done = await answer(flow, await flow.run(prompt="Go."))
    assert (output(done), done.usage.requests, len(server.requests)) == ("Done.", 5, 5)
    assert (desk.calls, tool_results(server.requests[-1])) == ([("look_up", 1), ("refund", 40)], ["Refunded."])


async def test_a_task_is_a_tool_and_a_tool_can_wait(library, server):
    charged = []

    @task(retry_policy=TWICE)
    async def charge(cents: int) -> int:
        charged.append(cents)
        if current_step().attempt == 1:
            raise ConnectionError("reset")
        return cents + await current_step().interrupt("tip")

    @task
    def weigh(grams: int) -> int:
        charged.append(grams)
        return grams

    server.script = in_turn(calls(weigh={"grams": 9}), calls(charge={"cents": 5}), "Done.")
    flow = alone(library.agent(server.url, [charge, weigh]))
    assert output(await answer(flow, await flow.run(prompt="Go."), 2)) == "Done."
    assert (tool_results(server.requests[-1]), charged, len(server.requests)) == (["9", "7"], [9, 5, 5, 5], 3)


async def test_through_an_engine_it_asks_and_keeps_a_failed_turn(library, server):
    server.script, desk = one_by_one(calls(look_up={"order": 1}), calls(refund={"amount": 4}), 400, "Yes."), Desk()
    engine = Engine(alone(desk.clerk(library, server), history_key="messages"))
    failed = await answer(engine.flow, await engine.flow.run(prompt="Help.", thread_id="t"))
    assert (failed.status, failed.usage.requests) == ("failed", 2)
    assert output(await engine.flow.run(prompt="Did it go?", thread_id="t")) == "Yes."
    assert (len(engine.sent), desk.calls) == (3, [("look_up", 1), ("refund", 4)])
    assert server.requests[-1]["messages"][:-2] == server.requests[-2]["messages"]


@pytest.mark.parametrize("where", ["step", "plain step", "task"])
async def test_an_agent_is_called_by_hand(library, server, where):
    server.script, desk = LOOK_THEN_REFUND, Desk()

    async def step(ctx):
        return await library.by_hand(desk.clerk(library, server), "Help.")

    def plain_step(ctx):
        return library.by_hand_sync(desk.clerk(library, server), "Help.")

    @task
    async def serve() -> str:
        return await step(None)

    @workflow
    async def body(ctx) -> str:
        return await serve()

    flow = alone({"step": step, "plain step": plain_step, "task": body}[where])
    done = await answer(flow, await flow.run())
    assert (output(done), done.usage.requests, len(server.requests), len(desk.calls)) == ("All done.", 3, 3, 3)


async def test_runs_at_once_are_told_apart_by_their_names(library, server):
    server.script = lambda request: request["messages"][-1]["content"].upper()
    agent = library.agent(server.url)

    async def work(ctx):
        drafts = await asyncio.gather(*(library.by_hand(agent, tone, tone) for tone in ("warm", "brief")))
        await ctx.interrupt("check")
        return drafts

    flow = alone(work)
    assert (output(await answer(flow, await flow.run())), len(server.requests)) == (["WARM", "BRIEF"], 2)


async def test_directly_in_a_workflow_function_it_is_refused_at_once(library, server):
    @workflow
    async def body(ctx) -> str:
        return await library.by_hand(library.agent(server.url), "Hi.")

    assert ("Run it in a @task" in str(error(await body.run())), server.requests) == (True, [])


async def test_outside_a_run_it_is_the_agent_alone(library, server):
    assert await library.by_hand(library.agent(server.url), "Hi.") == "Hello."


async def test_spans_follow_the_genai_conventions_and_a_replay_has_none(library, server):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    server.script = one_by_one(calls(refund={"amount": 40}), "A secret.")
    flow = alone(Desk().clerk(library, server), observer=OpenTelemetryObserver(provider))
    output(await answer(flow, await flow.run(prompt="A secret.", thread_id="ann")))

    spans = exporter.get_finished_spans()
    by_id = {span.context.span_id: span for span in spans}
    named = {name: [span for span in spans if span.name == name] for name in {span.name for span in spans}}
    chats, [_, run] = named["chat gpt-4o"], named["invoke_workflow flow"]
    assert [by_id[chat.parent.span_id].name for chat in chats] == ["invoke_agent clerk"] * 2
    assert [chat.attributes["gen_ai.usage.input_tokens"] for chat in chats] == [100, 100]
    assert named["execute_tool refund"][-1].attributes["gen_ai.tool.name"] == "refund"
    assert (run.attributes["gen_ai.operation.name"], run.attributes["gen_ai.workflow.name"]) == (
        "invoke_workflow",
        "flow",
    )
    assert {span.attributes["gen_ai.conversation.id"] for span in (run, *named["invoke_agent clerk"])} == {"ann"}
    assert not [span.name for span in spans if span.status.status_code is StatusCode.ERROR]
    assert not [span.name for span in spans if "secret" in str(dict(span.attributes))]
