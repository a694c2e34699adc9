import json
import random

import pytest
from pydantic import BaseModel

from tests.agents.libraries import data_url
from tests.agents.model_server import calls, in_turn
from tests.inside_steps.flows import alone, answer, output
from waypost import Attachment, WorkflowBudget, open_store

PICTURE = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(3000)


def pictures(request):
    parts = [part for each in request["messages"] if isinstance(each.get("content"), list) for part in each["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


@pytest.fixture(params=["attachment", "the library's own"])
def picture(request, library):
    return Attachment(PICTURE, "image/png") if request.param == "attachment" else library.image(PICTURE)


async def test_the_model_gets_a_prompts_picture_in_every_turn(library, server, picture):
    flow = alone(library.agent(server.url), history_key="messages")
    await flow.run(prompt=["What is this?", picture], thread_id="t")
    result = await flow.run(prompt="Sure?", thread_id="t")
    first, second = server.requests
    assert (pictures(first), second["messages"][0]) == ([data_url(PICTURE)], first["messages"][0])
    assert len(json.dumps(dict(result.state))) < len(PICTURE) + 2000 and "iVBOR" not in json.dumps(dict(result.state))


async def test_the_model_gets_an_items_picture(library, server, picture):
    flow = alone(library.agent(server.url), for_each="photos")
    output(await flow.run(state={"photos": [picture, {"note": "Dented.", "photo": Attachment(PICTURE, "image/png")}]}))
    assert [pictures(request) for request in server.requests] == [[data_url(PICTURE)]] * 2


class Finding(BaseModel):
    note: str
    photo: Attachment


@pytest.mark.parametrize("holding", [lambda photo: photo, lambda photo: Finding(note="Dented.", photo=photo)])
async def test_a_tools_picture_reaches_the_model_on_a_replay_too(library, server, holding):
    taken = []

    def photograph():
        taken.append(1)
        return holding(Attachment(PICTURE, "image/png"))

    # Chat completions take no picture from a tool, and only Pydantic AI works around that.
    server.script = lambda request: "A kettle." if taken else calls(photograph={})
    agent = library.agent(server.url, [photograph], responses=True)
    flow = alone(agent, budget=WorkflowBudget(max_tokens=100), history_key="messages")
    result = await answer(flow, await flow.run(prompt="Look."))
    assert (output(result), taken) == ("A kettle.", [1])
    assert f'"image_url": "{data_url(PICTURE)}"' in json.dumps(server.requests[-1])
    assert "iVBOR" not in json.dumps(dict(result.state))


async def test_a_file_is_stored_once_through_many_turns(library, server, tmp_path):
    data, server.script = random.Random(1).randbytes(1_000_000), in_turn(*["Seen."] * 4)
    async with open_store(str(tmp_path / "store.db")) as store:
        flow = alone(library.agent(server.url), store, history_key="messages")
        for _ in range(4):
            output(await flow.run(prompt=["Again.", library.image(data)], thread_id="t"))
    assert len(pictures(server.requests[-1])) == 4
    assert (tmp_path / "store.db").stat().st_size < 1.6 * len(data)
