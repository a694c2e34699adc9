import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from tests.agents.model_server import INPUT_TOKENS, calls, in_turn
from tests.agents.shop import clerk
from tests.inside_steps.flows import TWICE, alone, answer, output
from waypost import current_step
from waypost.integrations.opentelemetry import OpenTelemetryObserver


class Traces(TracerProvider):
    def __init__(self):
        super().__init__(shutdown_on_exit=False)
        exporter = InMemorySpanExporter()
        self.add_span_processor(SimpleSpanProcessor(exporter))
        self.spans = exporter.get_finished_spans

    def named(self, name):
        return [span for span in self.spans() if span.name == name]

    def outline(self, parent=None, depth=0):
        lines = []
        for span in sorted(self.spans(), key=lambda span: span.start_time):
            if (span.parent and span.parent.span_id) == parent:
                lines += ["  " * depth + span.name, *self.outline(span.context.span_id, depth + 1)]
        return lines


@pytest.fixture
def traces():
    return Traces()


async def test_an_agents_spans_lie_beneath_its_attempt_step_and_run(server, traces, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), "Done.")
    workflow = alone(clerk(server.model()), observer=OpenTelemetryObserver(traces))
    with traces.get_tracer("app").start_as_current_span("request"):
        await workflow.run(prompt="Go.", deps=tmp_path)
    assert traces.outline() == [
        "request",
        "  invoke_workflow flow",
        "    waypost.step work",
        "      waypost.attempt work",
        "        invoke_agent clerk",
        "          chat gpt-4o",
        "          execute_tool look_up",
        "          chat gpt-4o",
    ]
    assert traces.named("invoke_workflow flow")[0].attributes["waypost.input_tokens"] == 2 * INPUT_TOKENS


async def test_each_attempt_of_each_item_has_its_own_span_also_on_a_thread(traces):
    def work(ctx):
        with traces.get_tracer("app").start_as_current_span("query"):
            assert ctx.attempt == 2

    workflow = alone(work, for_each="items", retry_policy=TWICE, observer=OpenTelemetryObserver(traces))
    await workflow.run(state={"items": [1, 2]})
    item = ["  waypost.step work", *["    waypost.attempt work", "      query"] * 2]
    assert traces.outline() == ["invoke_workflow flow", *item, *item]
    failed = [span for span in traces.named("waypost.attempt work") if not span.status.is_ok]
    assert [(span.attributes["waypost.attempt"], span.attributes["error.type"]) for span in failed] == [
        (1, "AssertionError")
    ] * 2


async def test_a_resume_links_to_the_span_before_and_a_wait_is_no_error(server, store, traces, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), calls(refund={"amount": 40}), "Done.")
    workflow = alone(clerk(server.model()), store, observer=OpenTelemetryObserver(traces))
    output(await answer(workflow, await workflow.run(prompt="Go.", deps=tmp_path), deps=tmp_path))
    first, second = traces.named("invoke_workflow flow")
    assert [span.attributes["waypost.status"] for span in (first, second)] == ["suspended", "completed"]
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    assert [span.name for span in traces.spans() if span.status.status_code is StatusCode.ERROR] == []
    tokens = [span.attributes.get("gen_ai.usage.input_tokens", 0) for span in traces.named("chat gpt-4o")]
    assert sum(tokens) == 3 * INPUT_TOKENS


@pytest.mark.parametrize("options", [{}, {"include_content": True}])
async def test_prompts_state_and_the_texts_of_errors_are_in_spans_only_on_request(server, traces, options):
    server.script = in_turn(calls(greet={"name": "secret argument"}), calls(fail={}))
    agent = clerk(server.model(), instructions="secret instructions")
    agent.tool_plain(name="greet")(lambda name: "secret result")
    agent.tool_plain(name="fail")(lambda: int("secret error"))
    workflow = alone(agent, input_template="{text}", observer=OpenTelemetryObserver(traces, **options))
    assert (await workflow.run(state={"text": "secret state"})).status == "failed"
    exported = "".join(span.to_json() for span in traces.spans())
    kinds = ["argument", "instructions", "result", "error", "state"]
    assert [kind for kind in kinds if f"secret {kind}" in exported] == (kinds if options else [])


async def test_an_observer_that_raises_is_logged_and_the_run_goes_on(caplog):
    class Broken:
        def start_span(self, name, attributes=None):
            raise OSError("no collector")

    assert output(await alone(lambda ctx: "done", observer=Broken()).run()) == "done"
    assert "no collector" in caplog.text


async def test_a_tools_own_wait_is_no_error(server, traces):
    server.script = in_turn(calls(ask={}, ask_too={}), "Done.")
    agent = clerk(server.model())
    for name in ("ask", "ask_too"):
        agent.tool_plain(name=name)(lambda: current_step().interrupt("sure"))
    assert (await alone(agent, observer=OpenTelemetryObserver(traces)).run(prompt="Go.")).status == "suspended"
    assert traces.named("execute_tool ask")
    assert [span.name for span in traces.spans() if span.status.status_code is StatusCode.ERROR] == []
