import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graphs.kit import Steps, answer, attempts, graph, history
from waypost import AgentRunResult, ValidationError, WorkflowFunctionResult, WorkflowStep

STATE = {"name": "Zoë", "order": {"items": [{"sku": "x"}, 2], "paid": True}, "none": None, "braces": "{name}"}


def echo(ctx):
    return ctx.input


class Writer:
    name = "writer"

    def __init__(self, **reply):
        self.reply = reply

    async def respond(self, context):
        return AgentRunResult(f"On {context.input}", **self.reply)


@pytest.mark.parametrize(
    ("own", "prompt", "expected"),
    [
        ({"input_template": "{name}", "prompt": "step"}, "run", "Zoë"),
        ({"prompt": "step {name}"}, "run", "step {name}"),
        ({"prompt": ""}, "run", ""),
        ({"input_template": ""}, "run", ""),
        ({}, "run", "run"),
        ({}, None, None),
    ],
)
async def test_the_input_is_the_template_else_the_steps_prompt_else_the_runs(step, own, prompt, expected):
    result = await graph([step("a"), step("b", echo, **own)], "a>b").run(prompt=prompt, state=STATE)
    assert result.state["b"] == expected


async def test_the_runs_prompt_is_kept_and_its_deps_are_not(step, store):
    flow = graph([step("a"), step("b")], "a>b", interrupt_before=["b"], checkpoint_store=store)
    deps = {"token": "hunter2", "client": object()}
    result = await answer(flow, await flow.run(prompt="go", deps=deps), deps="later")
    [a], [b] = step.calls("a"), step.calls("b")
    assert a.deps is deps
    assert (b.run_id, b.workflow_name, b.step_name, b.attempt) == (result.run_id, "flow", "b", 1)
    assert (b.input, b.deps, b.iteration, b.item_index) == ("go", "later", None, None)
    assert "hunter2" not in repr(await history(flow, result))


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("Hi {name}, {name}!", "Hi Zoë, Zoë!"),
        ("{order.items[0].sku} {order[items][1]}", "x 2"),
        ("{order.paid} {none}", "true null"),
        ("{order.items}", '[{"sku": "x"}, 2]'),
        ("{{name}} {braces}", "{name} {name}"),
    ],
)
async def test_templates_look_up_keys_and_items_and_render_json(step, template, filled):
    assert (await graph([step("a", echo, input_template=template)]).run(state=STATE)).text == filled


@pytest.mark.parametrize("field", ["gone", "order.gone", "order.items[2]", "name.__class__", "name[0]", "order.keys"])
async def test_a_missing_key_fails_the_step_by_name_without_running_it(step, field):
    result = await graph([step("a", input_template=f"{{{field}}}", retry_policy=attempts(3))]).run(state=STATE)
    assert isinstance(result.step_results[0].error, ValidationError)
    assert (result.status, step.ran, result.step_results[0].attempts) == ("failed", [], 1)
    assert field in str(result.step_results[0].error)


@pytest.mark.parametrize("template", ["{", "}", "{}", "{a!r}", "{a:>999999999}", "{a[}", "{a..b}", '{"json": 1}'])
def test_a_malformed_template_is_refused_when_the_step_is_made(step, template):
    with pytest.raises(ValidationError, match="input_template"):
        step("a", input_template=template)


PIECES = st.sampled_from([*"{}[].!:-01²\0\ud800 ", *STATE, "items", "sku", "__class__", "9" * 5000])
FIELDS = st.lists(st.sampled_from([".items", ".sku", "[0]", "[-3]", "[²]", "[items]", "[]"]) | PIECES, max_size=3)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(PIECES | st.text(max_size=2), max_size=8).map("".join)
    | st.builds(lambda key, rest: f"{{{key}{''.join(rest)}}}", st.sampled_from([*STATE, "order.items"]), FIELDS)
)
def test_any_template_is_filled_or_refused_with_waypost_s_own_error(template):
    try:
        flow = graph([Steps()("a", echo, input_template=template)], checkpoint_store="memory://")
    except ValidationError:
        return
    result = flow.run_sync(state=STATE)
    assert isinstance(result.state.get("a"), str) or result.error.type == "ValidationError"


async def test_a_function_result_writes_its_output_and_patch(step):
    returned = WorkflowFunctionResult({"n": 1}, {"more": 2}, {"note": 3})
    result = await graph([step("a", returned), step("quiet", output_key=None)]).run()
    assert result.state == {"a": {"n": 1}, "more": 2}
    assert (result.checkpoint.nodes["a"].output, result.checkpoint.nodes["a"].metadata["note"]) == ({"n": 1}, 3)
    assert result.checkpoint.nodes["quiet"].output == "quiet"


@pytest.mark.parametrize(("output", "stored"), [(None, "On owls"), ({"n": 1}, {"n": 1}), (0, 0), ("", "")])
async def test_an_agents_output_is_its_output_else_its_text(output, stored):
    assert (await graph([Writer(output=output)]).run(prompt="owls")).state == {"writer": stored}


async def test_the_metadata_key_describes_the_step(step):
    writer = WorkflowStep("a", Writer(run_id="call-1"), metadata_key="about_a")
    broken = step("b", OSError("down"), metadata_key="about_b", retry_policy=attempts(2))
    result = await graph([writer, broken], "a>b").run(prompt="owls")
    fields = ["name", "status", "run_id", "agent_name", "text", "attempts", "error"]
    assert result.state == {
        "about_a": dict(zip(fields, ["a", "completed", "call-1", "writer", "On owls", 1, None], strict=True)),
        "about_b": dict(zip(fields, ["b", "failed", None, None, "", 2, "down"], strict=True)),
    }
    assert (result.step_results[0].agent_run_id, result.state_snapshot.child_runs) == ("call-1", ["call-1"])


async def test_a_steps_key_differs_by_run_and_step_but_not_by_attempt(step):
    flow = graph([step("a", idempotency_key="charge"), step("b", OSError(), retry_policy=attempts(3))], "a>b")
    await flow.run(), await flow.run()
    assert [len({ctx.idempotency_key for ctx in step.calls(name)}) for name in "ab"] == [2, 2]
    assert len({ctx.idempotency_key for name in "ab" for ctx in step.calls(name)}) == 4


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"prompt": 5}, "prompt"),
        ({"state": [1]}, "state must be a mapping"),
        ({"state": {"a": {1}}}, r"state\['a'\]"),
        ({"metadata": {"a": b""}}, r"metadata\['a'\]"),
        ({"metadata": {"execution_lease": 1}}, "execution_lease"),
        ({"session": {"a": 1}}, "AgentSession"),
        ({"parent_run_id": "a\0"}, "parent_run_id"),
    ],
)
async def test_bad_input_is_refused_and_nothing_is_stored(step, inputs, cause):
    flow = graph([step("a")])
    with pytest.raises(ValidationError, match=cause):
        await flow.run(**inputs)
    assert await flow.checkpoint_store.list() == []


@pytest.mark.parametrize("text", ['it\'s "x"; --', "100%_\\", "<b>&amp;", "..", "a->b", "before:a", "名前 🦉", "$1 ?"])
async def test_odd_names_and_keys_are_taken_literally(step, store, text):
    flow = graph([step(text, "out")], name=text, interrupt_before={text: text}, checkpoint_store=store)
    waiting = await flow.run(idempotency_key=text, prompt=text, metadata={text: text})
    await answer(flow, waiting, text, by=text)
    stored = await store.find_by_idempotency_key(text)
    assert (stored.workflow_name, stored.state, stored.metadata[text]) == (text, {text: "out"}, text)
    assert (await flow.run(idempotency_key=text + "%")).run_id != waiting.run_id
