import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelHTTPError, ModelRetry, RunContext, TextOutput

from tests.agents.model_server import calls, echo, in_turn, one_by_one
from tests.agents.shop import called, clerk
from tests.inside_steps.flows import TWICE, Service, alone, answer, error, output
from waypost import WorkflowRetryPolicy, current_step
from waypost.integrations.pydantic_ai import WaypostDurability


@pytest.mark.parametrize("given_to", ["the agent", "the run"])
async def test_an_agent_called_by_hand_is_replayed_and_its_approvals_asked(server, store, tmp_path, given_to):
    server.script = in_turn(calls(look_up={"order": 7}), calls(refund={"amount": 40}), "Done.")
    durable = {"capabilities": [WaypostDurability()]}
    for_agent, for_run = (durable, {}) if given_to == "the agent" else ({}, durable)
    agent = clerk(server.model(), **for_agent)

    async def work(ctx):
        reply = await agent.run("Help.", deps=tmp_path, **for_run)
        return [reply.output, await ctx.interrupt("send")]

    workflow = alone(work, store)
    result = await answer(workflow, await answer(workflow, await workflow.run()), "sent")
    assert (output(result), called(tmp_path)) == (["Done.", "sent"], [("look_up", 7), ("refund", 40)])
    assert len(server.requests) == result.usage.requests == 3


async def test_a_durable_agent_also_works_as_a_step_and_outside_any(server):
    agent = Agent(server.model(), capabilities=[WaypostDurability()])
    result = await alone(agent).run(prompt="Hi.")
    assert (output(result), result.usage.requests, (await agent.run("Hi.")).output) == ("Hello.", 1, "Hello.")


async def test_a_plain_function_runs_an_agent_with_run_sync(server, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), calls(refund={"amount": 40}), "Done.")

    def work(ctx):
        return clerk(server.model()).run_sync("Help.", deps=tmp_path, capabilities=[WaypostDurability()]).output

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run())) == "Done."
    assert (called(tmp_path), len(server.requests)) == ([("look_up", 7), ("refund", 40)], 3)


async def test_runs_in_a_row_and_named_runs_at_once_keep_their_own_replies(server):
    server.script = echo
    agent = Agent(server.model())

    async def say(text, name="agent"):
        return (await agent.run(text, capabilities=[WaypostDurability(name)])).output

    async def work(ctx):
        said = [await say("a"), await say("b"), *await asyncio.gather(say("c", "left"), say("d", "right"))]
        await ctx.interrupt("check")
        return said

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run())) == [f"You said: {text}" for text in "abcd"]
    assert len(server.requests) == 4


async def test_runs_at_once_under_one_name_are_refused(server):
    agent = Agent(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        await asyncio.gather(agent.run("a"), agent.run("b"))

    assert "in two tasks at once" in str(error(await alone(work).run()))


async def test_a_reply_that_the_step_found_wanting_is_asked_for_anew(server, tmp_path):
    server.script = one_by_one(calls(look_up={"order": 7}), "Poor.", "Good.")
    agent = clerk(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        reply = (await agent.run("Help.", deps=tmp_path)).output
        assert reply == "Good."
        return reply

    assert (output(await alone(work, retry_policy=TWICE).run()), called(tmp_path)) == ("Good.", [("look_up", 7)])


async def test_a_retry_never_gives_one_prompt_the_conversation_of_another(server, tmp_path):
    def script(request):
        prompt = request["messages"][0]["content"]
        if prompt == "Choose.":
            return next(choices)
        return request["messages"][-1]["content"] if request["messages"][1:] else calls(look_up={"order": int(prompt)})

    server.script, choices = script, iter("12")
    agent = clerk(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        order = (await agent.run("Choose.", deps=tmp_path)).output
        status = (await agent.run(order, deps=tmp_path)).output
        if ctx.attempt == 1:
            raise OSError("flaky")
        return order, status

    order, status = output(await alone(work, retry_policy=TWICE).run())
    assert status == f"Order {order} has shipped."


async def test_a_step_that_tries_again_by_itself_is_replayed_to_the_same_reply(server):
    server.script = one_by_one(400, "First.", "Second.", "Third.")
    agent, seen = Agent(server.model(), capabilities=[WaypostDurability()]), []

    async def work(ctx):
        try:
            reply = await agent.run("Hi.")
        except ModelHTTPError:
            reply = await agent.run("Hi.")
        seen.append(reply.output)
        await ctx.interrupt("check")

    workflow = alone(work)
    output(await answer(workflow, await workflow.run()))
    assert (seen, len(server.requests)) == (["First."] * 2, 2)


async def test_an_agent_that_a_tool_delegates_to_is_recorded_and_counted(server, tmp_path):
    outer, inner = in_turn(calls(delegate={}), "Done."), in_turn(calls(refund={"amount": 40}), "Refunded.")
    server.script = lambda request: (inner if request["messages"][0]["content"] == "Refund." else outer)(request)
    lead, helper = Agent(server.model()), clerk(server.model(), capabilities=[WaypostDurability()])

    @lead.tool
    async def delegate(ctx: RunContext) -> str:
        return (await helper.run("Refund.", deps=tmp_path, usage=ctx.usage)).output

    workflow = alone(lead)
    result = await answer(workflow, await workflow.run(prompt="Help."))
    assert (output(result), called(tmp_path)) == ("Done.", [("refund", 40)])
    assert len(server.requests) == result.usage.requests == 4


async def test_a_run_that_is_streamed_by_hand_is_replayed(server):
    server.script = echo
    agent = Agent(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        async with agent.run_stream("a b") as reply:
            text = await reply.get_output()
        await ctx.interrupt("check")
        return text

    workflow = alone(work)
    assert (output(await answer(workflow, await workflow.run())), len(server.requests)) == ("You said: a b", 1)


async def test_siblings_cannot_run_agents_under_one_name_even_in_turn(server):
    agent = Agent(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        async def second():
            await first
            await agent.run("b")

        first = asyncio.create_task(agent.run("a"))
        await asyncio.gather(first, second())

    assert ("in two tasks at once" in str(error(await alone(work).run())), len(server.requests)) == (True, 1)


async def test_pydantic_ais_own_tasks_may_share_a_name(server, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), calls(look_up={"order": 8}), "Done.")
    agent, note = clerk(server.model(), capabilities=[WaypostDurability()]), Service()

    @agent.instructions
    async def noted():
        return str(await current_step().once("note", note))

    @agent.output_validator
    async def checked(text):
        return f"{text} {await current_step().once('note', note)}"

    async def work(ctx):
        replies = [await asyncio.wait_for(agent.run("Help.", deps=tmp_path), 30) for _ in range(2)]
        replies.append(await agent.run("Help.", deps=tmp_path))
        await ctx.interrupt("check")
        return [reply.output for reply in replies]

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run())) == ["Done. 4", "Done. 8", "Done. 12"]


class Receipt(BaseModel):
    to: str


@pytest.mark.parametrize("as_text", [False, True])
async def test_an_output_function_is_not_called_again_after_a_wait_or_a_retry(server, store, as_text):
    replies = ["nobody", "ann"] if as_text else [calls(final_result={"to": to}) for to in ("nobody", "ann")]
    server.script, tried = in_turn(*replies), []

    def send(to: str) -> list[Receipt]:
        tried.append(to)
        if to == "nobody":
            raise ModelRetry("Name someone.")
        return [Receipt(to=to)]

    agent = Agent(server.model(), output_type=TextOutput(send) if as_text else send)

    async def work(ctx):
        reply = await agent.run("Write.", capabilities=[WaypostDurability()])
        await ctx.interrupt("check")
        assert ctx.attempt == 2
        return reply.output[0].to

    workflow = alone(work, store, retry_policy=TWICE)
    assert (output(await answer(workflow, await workflow.run())), tried) == ("ann", ["nobody", "ann"])
    assert (len(server.requests), "Name someone." in server.requests[1]["messages"][-1]["content"]) == (2, True)


async def test_an_output_function_without_a_return_type_gives_json(server):
    def send(text: str):
        return Receipt(to=text)

    agent = Agent(server.model(), output_type=TextOutput(send))
    assert output(await alone(agent).run(prompt="Hi.")) == {"to": "Hello."}


async def test_the_next_attempt_asks_anew_for_what_an_output_function_kept_turning_down(server):
    def check(text: str) -> str:
        if text != "Good.":
            raise ModelRetry("Again.")
        return text

    server.script = one_by_one("Poor.", "Poor.", "Good.")
    agent = Agent(server.model(), output_type=TextOutput(check))
    assert output(await alone(agent, retry_policy=TWICE).run(prompt="Hi.")) == "Good."


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_that_an_effect_has_acted_on_is_kept_for_the_retry(server, store, streamed):
    server.script, send = one_by_one("One.", "Two."), Service()
    agent = Agent(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        if streamed:
            async with agent.run_stream("Write.") as reply:
                await ctx.once("send", send, text := await reply.get_output())
        else:
            await ctx.once("send", send, text := (await agent.run("Write.")).output)
        assert ctx.attempt == 2
        return text

    result = await alone(work, store, retry_policy=TWICE).run()
    assert (output(result), send.calls, result.usage.requests) == ("One.", [("One.",)], 1)


async def test_neither_a_reply_that_failed_its_effect_nor_a_reported_failure_is_kept(server):
    server.script = one_by_one(400, "seven", "7")
    agent = Agent(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        try:
            reply = await agent.run("Count.")
        except ModelHTTPError:
            await ctx.once("alert", Service(), per_attempt=True)
            raise
        return await ctx.once("parse", int, reply.output)

    assert output(await alone(work, retry_policy=WorkflowRetryPolicy(3, 0)).run()) == 7


async def test_a_failed_run_that_a_later_one_made_good_is_not_tried_again(server, tmp_path):
    server.script = one_by_one(400, *[calls(look_up={"order": 7}), "Done."], "Done again.")
    agent = clerk(server.model(), capabilities=[WaypostDurability()])

    async def work(ctx):
        try:
            await agent.run("Help.", deps=tmp_path)
        except ModelHTTPError:
            reply = await agent.run("Help.", deps=tmp_path)
        assert ctx.attempt == 2
        return reply.output

    assert (output(await alone(work, retry_policy=TWICE).run()), called(tmp_path)) == ("Done again.", [("look_up", 7)])
