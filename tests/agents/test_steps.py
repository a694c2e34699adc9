import asyncio
import datetime
import json
import sys
import threading

import pydantic
import pytest
from pydantic_ai import Agent, FunctionToolset, ModelHTTPError, ModelRetry, NativeOutput, UsageLimitExceeded
from pydantic_ai.models.fallback import FallbackModel

from tests.agents.model_server import calls, echo, in_turn, one_by_one
from tests.agents.shop import called, clerk, notes, tool_results
from tests.inside_steps.flows import TWICE, alone, answer, error, output
from waypost import ValidationError, current_step, retry_workflow


class Ticket(pydantic.BaseModel):
    urgent: bool
    due: datetime.date


TICKET = {"urgent": True, "due": "2030-01-02"}


async def test_an_agent_gets_its_template_and_fills_its_keys(server, store):
    server.script = echo
    workflow = alone(Agent(server.model(), name="parrot"), store, input_template="Hi {who}", metadata_key="about")
    result = await workflow.run(state={"who": "Zoë"})
    assert output(result) == result.text == "You said: Hi Zoë"
    assert (result.state["about"]["agent_name"], result.step_results[0].agent_run_id[:6]) == ("parrot", "agent_")


@pytest.mark.parametrize(
    ("output_type", "reply"), [(Ticket, calls(final_result=TICKET)), (NativeOutput(Ticket), json.dumps(TICKET))]
)
async def test_structured_output_lands_in_the_state_as_json(server, output_type, reply):
    server.script = in_turn(reply)
    assert output(await alone(Agent(server.model(), output_type=output_type)).run(prompt="Triage.")) == TICKET


async def test_the_next_attempt_asks_anew_for_an_output_that_never_fitted(server, tmp_path):
    wrong = calls(final_result={"urgent": "very"})
    server.script = one_by_one(calls(look_up={"order": 7}), wrong, wrong, calls(final_result=TICKET))
    result = await alone(clerk(server.model(), output_type=Ticket), retry_policy=TWICE).run(prompt="Go.", deps=tmp_path)
    assert (output(result), called(tmp_path), result.usage.requests) == (TICKET, [("look_up", 7)], 4)


async def test_the_next_attempt_asks_anew_for_a_call_that_never_fitted(server, tmp_path):
    wrong = calls(look_up={"order": "seven"})
    server.script = one_by_one(wrong, wrong, calls(look_up={"order": 7}), "Done.")
    result = await alone(clerk(server.model()), retry_policy=TWICE).run(prompt="Go.", deps=tmp_path)
    assert (output(result), called(tmp_path)) == ("Done.", [("look_up", 7)])


@pytest.mark.parametrize("max_retries", [0, 1, 3])
async def test_max_retries_bounds_the_clients_own_retries(server, max_retries):
    server.script = lambda request: 503
    result = await alone(Agent(server.model()), max_retries=max_retries).run(prompt="Hi.")
    assert isinstance(error(result), ModelHTTPError)
    assert len(server.requests) == 1 + max_retries


async def test_a_fallback_models_answer_is_replayed(server, tmp_path):
    script = in_turn(calls(refund={"amount": 40}), "Done.")
    server.script = lambda request: 400 if request["model"] == "broken" else script(request)
    workflow = alone(clerk(FallbackModel(server.model("broken"), server.model())))
    output(await answer(workflow, await workflow.run(prompt="Go.", deps=tmp_path), deps=tmp_path))
    assert [request["model"] for request in server.requests] == ["broken", "gpt-4o"] * 2


async def test_a_retry_keeps_what_a_fallback_model_began(server, tmp_path):
    server.script = one_by_one(400, calls(look_up={"order": 7}), 400, 400, "Done.")
    workflow = alone(clerk(FallbackModel(server.model("first"), server.model("second"))), retry_policy=TWICE)
    assert (output(await workflow.run(prompt="Go.", deps=tmp_path)), called(tmp_path)) == ("Done.", [("look_up", 7)])
    assert tool_results(server.requests[-1]) == ["Order 7 has shipped."]


async def test_the_timeout_ends_a_request_that_hangs(server):
    over = threading.Event()
    server.script = lambda request: over.wait(60) and "Late."
    result = await alone(Agent(server.model()), timeout_ms=200).run(prompt="Hi.")
    over.set()
    assert isinstance(error(result), TimeoutError)


async def test_the_retry_of_a_plain_tool_that_timed_out_waits_for_it_and_replays_it(server, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), "Done.")
    await alone(clerk(server.model())).run(prompt="Warm up, so that imports use none of the time.", deps=tmp_path)
    (tmp_path / "notes").unlink()
    (tmp_path / "hold-7").touch()
    workflow = alone(clerk(server.model()), timeout_ms=2000, retry_policy=TWICE)
    stream = workflow.stream(prompt="Go.", deps=tmp_path)
    async for event in stream:
        if (event.type, event.attempt) == ("workflow-step-start", 2):
            await asyncio.sleep(0.2)
            assert len(notes(tmp_path)) == 1
            (tmp_path / "hold-7").unlink()
    assert (output(await stream.result()), len(notes(tmp_path)), len(server.requests)) == ("Done.", 1, 4)


async def test_an_exit_in_a_plain_tool_fails_the_step(server):
    server.script = in_turn(calls(leave={}))
    agent = Agent(server.model())
    agent.tool_plain(name="leave")(lambda: sys.exit(2))
    assert (await alone(agent).run(prompt="Go.")).status == "failed"


async def test_an_exit_in_an_async_tool_reaches_the_caller_and_leaves_the_event_loop_running(server):
    server.script = in_turn(calls(leave={}))
    agent = Agent(server.model())

    @agent.tool_plain
    async def leave():
        sys.exit(2)

    with pytest.raises(SystemExit, match="2"):
        await alone(agent).run(prompt="Go.")


async def test_a_tool_that_raised_is_called_again_under_its_key_and_the_model_is_not(server, store):
    keys = []

    async def charge() -> str:
        keys.append(current_step().effect_key)
        if len(keys) < 3:
            raise ConnectionError("reset")
        return "paid"

    server.script = in_turn(calls(charge={}), "Done.")
    workflow = alone(Agent(server.model(), tools=[charge]), store, retry_policy=TWICE)
    failed = await workflow.run(prompt="Go.")
    assert isinstance(error(failed), ConnectionError)
    assert output(await retry_workflow(workflow, failed.run_id)) == "Done."
    assert (keys, len(server.requests)) == ([keys[0]] * 3, 2)


async def test_a_tools_request_to_try_again_is_replayed(server, tmp_path):
    asked = []

    def find(name: str) -> str:
        asked.append(name)
        raise ModelRetry("Spell it out.")

    server.script = in_turn(calls(find={"name": "Z"}), calls(refund={"amount": 1}), "Done.")
    workflow = alone(clerk(server.model(), toolsets=[FunctionToolset([find])]))
    output(await answer(workflow, await workflow.run(prompt="Go.", deps=tmp_path), deps=tmp_path))
    assert asked == ["Z"]
    assert "Spell it out." in tool_results(server.requests[-1])[0]


async def test_a_tools_result_that_is_not_json_fails_the_step(server):
    def connect() -> object:
        return threading.Lock()

    server.script = in_turn(calls(connect={}))
    failure = error(await alone(Agent(server.model(), tools=[connect])).run(prompt="Go."))
    assert isinstance(failure, ValidationError) and "cannot be stored" in str(failure)


async def test_a_run_waits_through_an_edit_of_its_instructions(server, store, tmp_path):
    server.script = in_turn(calls(refund={"amount": 40}), "Done.")
    waiting = await alone(clerk(server.model(), instructions="Be brief."), store).run(prompt="Go.", deps=tmp_path)
    output(await answer(alone(clerk(server.model(), instructions="Be kind."), store), waiting, deps=tmp_path))
    assert [request["messages"][0]["content"] for request in server.requests] == ["Be brief.", "Be kind."]


async def test_one_agent_serves_many_items_at_once(server, store, tmp_path):
    def script(request):
        order = int(request["messages"][0]["content"])
        return next(iter(tool_results(request)), None) or calls(look_up={"order": order})

    server.script, server.call_id = script, lambda: "call_0"
    result = await alone(clerk(server.model()), store, for_each="orders").run(
        state={"orders": [1, 2, 3]}, deps=tmp_path
    )
    assert output(result) == [f"Order {order} has shipped." for order in (1, 2, 3)]
    assert len({key for _, _, key in notes(tmp_path)}) == 3


@pytest.mark.filterwarnings("ignore:This run is about to make model request")
async def test_without_a_budget_an_endless_agent_meets_pydantic_ais_limit(server, tmp_path):
    server.script = lambda request: calls(look_up={"order": 7})
    failure = error(await alone(clerk(server.model())).run(prompt="Go.", deps=tmp_path))
    assert isinstance(failure, UsageLimitExceeded) and "WorkflowBudget" in failure.__notes__[0]
