import itertools
import random

import pytest
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from tests.inside_steps.flows import TWICE, alone
from waypost import current_step
from waypost.testing import crash_at_every_commit, note_effect


def random_agent(seed):
    """Two responses of parallel calls. Some need approval, and one fails the first attempt."""
    chance, numbers = random.Random(seed), itertools.count()
    turns = [[(chance.choice(["free", "guarded"]), next(numbers)) for _ in range(chance.randint(1, 2))] for _ in "12"]
    flaky = chance.randrange(next(numbers))

    async def model(messages, info):
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        made = [ToolCallPart(name, {"number": number}) for name, number in (turns[turn] if turn < 2 else [])]
        return ModelResponse(made or [TextPart("Done.")], usage=RequestUsage(input_tokens=1))

    async def tool(number: int) -> int:
        if (number, current_step().attempt) == (flaky, 1):
            raise ConnectionError("reset")
        note_effect(f"call {number}", key=current_step().effect_key)
        return number

    agent = Agent(FunctionModel(model))
    agent.tool_plain(name="free")(tool)
    agent.tool_plain(name="guarded", requires_approval=True)(tool)
    return agent, sorted(number for turn in turns for _, number in turn)


@pytest.mark.parametrize("seed", range(2))
async def test_a_crash_at_any_commit_leaves_the_same_conversation_and_usage(seed):
    agent, numbers = random_agent(seed)
    workflow = alone(agent, history_key="messages", retry_policy=TWICE)
    for result in await crash_at_every_commit(workflow, prompt="Go.", answers={"guarded": True}):
        parts = [part for message in result.state["messages"] for part in message["parts"]]
        assert sorted(part["content"] for part in parts if part["part_kind"] == "tool-return") == numbers
        assert (result.text, result.usage.requests) == ("Done.", 3)
