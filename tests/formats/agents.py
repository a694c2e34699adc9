"""For each agent library, a conversation whose second turn waits for a tool's approval."""

from tests.agents.every_library.desk import Desk
from tests.agents.libraries import LIBRARIES
from tests.agents.model_server import ModelServer, calls, in_turn
from waypost import SequentialAgent, WorkflowStep


def chat(name, desk, server, store):
    step = WorkflowStep("clerk", desk.clerk(LIBRARIES[name], server), history_key="messages")
    return SequentialAgent(name=name, steps=[step], checkpoint_store=store)


async def fill(store):
    for name in LIBRARIES:
        with ModelServer(in_turn("Hello.", calls(look_up={"order": 7}), calls(refund={"amount": 40}))) as server:
            flow = chat(name, Desk(), server, store)
            await flow.run(prompt="Hi.", thread_id=name)
            await flow.run(prompt="Refund order 7.", thread_id=name, idempotency_key=name)
