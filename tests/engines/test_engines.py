"""One suite for all four engines, each with a real server and its worker in another process."""

import asyncio
import os
import sys
import uuid
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from tests.engines import flows
from tests.engines.cluster import Cluster, until
from tests.engines.flows import WORKFLOWS, notes
from tests.engines.servers import PATIENCE_S, SERVERS, with_options
from tests.servers.tools import free_port
from waypost import (
    Attachment,
    SequentialAgent,
    WorkflowClient,
    WorkflowStep,
    WorkflowStepRequest,
    cancel_workflow,
    resume_workflow,
    retry_workflow,
)
from waypost.engines import calling, open_adapter, serve
from waypost.errors import WorkflowEngineError

pytestmark = pytest.mark.timeout(2 * PATIENCE_S)

LIMITS = {"temporal": 2_000_000, "dbos": 32 * 2**20, "restate": 10 * 2**20, "prefect": 520_000}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SERVERS])
def engine(request, tmp_path_factory):
    with SERVERS[request.param]() as server, Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        url = with_options(server, queue="suite")
        worker = cluster.start("serve", url).until_serving()
        yield SimpleNamespace(name=request.param, server=server, url=url, adapter=open_adapter(url), worker=worker)


@pytest.fixture
def flow(engine, tmp_path):
    def attach(workflow, url=None):
        adapter = open_adapter(url) if url else engine.adapter
        return WORKFLOWS.get(workflow, workflow).with_store(tmp_path / "journal.db").with_adapter(adapter)

    return attach


@pytest.fixture
def state(tmp_path):
    return {"folder": str(tmp_path)}


def request_for(name, state):
    run_id = uuid.uuid4().hex
    return WorkflowStepRequest(name, "1", WORKFLOWS[name].definition_digest, run_id, "step", "step", state=state)


async def test_a_step_runs_on_the_worker_with_its_deps_and_any_json_comes_back(engine, flow):
    value = {"z": "\0 é 😀 {{ x }}", "a": [2**80, 1.0, True], "__prefect_kind": "jinja", "$ref": {}}
    result = await flow("echo").run(prompt="hello", state={"value": value}, deps="the caller's")
    assert result.state["out"] == {"pid": engine.worker.pid, "deps": "the worker's", "input": "hello"}
    assert repr(result.state["copy"]) == repr(value)


async def test_attachments_reach_a_worker_that_lacks_the_store_and_come_back(flow):
    data, unread = bytes(range(256)) * 1000, Attachment(bytes(40 * 2**20))
    result = await flow("reverses").run(prompt=Attachment(data), state={"unread": unread})
    assert await result.state["out"].read() == data[::-1]


def test_an_adapter_outlives_an_event_loop(engine, flow):
    assert [flow("echo").run_sync().state["out"]["pid"] for _ in range(2)] == [engine.worker.pid] * 2


async def test_mapped_nested_and_agent_steps_give_what_they_give_locally(flow):
    state = {"items": [2, 3, 4], "log": ["stale"]}
    local, remote = await WORKFLOWS["composed"].run(state=state), await flow("composed").run(state=state)
    assert (remote.status, remote.state, remote.usage) == ("completed", local.state, local.usage)
    assert remote.state["squares"] == [[0, 4], [1, 9], [2, 16]]
    assert (remote.state["verdict"], remote.state["log"], remote.usage.output_tokens) == ("lap 2", ["fresh"], 8)


async def test_each_visit_of_a_cycle_is_sent_anew_with_the_refusal_that_led_to_it(flow):
    workflow = flow("sent_back")
    run_id = (await workflow.run()).run_id
    await resume_workflow(workflow, run_id, node_name="sign", approved=False, reason="too long")
    result = await resume_workflow(workflow, run_id, node_name="sign")
    assert (result.status, result.state["redraft"]) == ("completed", [2, ["too long"]])


async def test_a_workflow_functions_tasks_are_retried_cancelled_and_resumed_there(engine, flow, state, tmp_path):
    waiting = await flow("shopping").run(state=state)
    await until(lambda: notes(tmp_path, "stopped"))
    [question] = waiting.interrupts
    done = await resume_workflow(flow("shopping"), waiting.run_id, interrupt_id=question.interrupt_id, resume_value="x")
    assert done.value == [[engine.worker.pid, "the worker's"]] * 2 + ["x"]
    assert [len(notes(tmp_path, item)) for item in ("tea", "cake", "deposit", "lingers")] == [2, 1, 1, 1]
    assert len({note["key"] for note in notes(tmp_path, "tea")}) == 1


async def test_an_undo_runs_on_the_engines_worker(flow, state, tmp_path):
    assert (await flow("undone").run(state=state)).status == "failed"
    [released] = notes(tmp_path, "released hold")
    assert released["pid"] != os.getpid()


async def test_a_failure_is_retried_by_the_workflow_alone_under_one_key(flow, state, tmp_path):
    result = await flow("broken").run(state=state)
    error = result.step_results[0].error
    assert (result.status, error.type, str(error)) == ("failed", "ConnectionError", "the bank is closed")
    assert "in broken" in error.traceback
    assert [note["attempt"] for note in notes(tmp_path, "start")] == [1, 2, 3]
    assert len({note["key"] for note in notes(tmp_path)}) == len(notes(tmp_path, "charge")) == 1


async def test_a_question_suspends_and_its_answer_runs_the_step_again_without_its_effect(flow, state, tmp_path):
    waiting = await flow("ask").run(state=state)
    assert (waiting.status, waiting.interrupts[0].payload) == ("suspended", {"to": "Oslo"})
    done = await resume_workflow(
        flow("ask"), waiting.run_id, interrupt_id=waiting.interrupts[0].interrupt_id, resume_value="by sea"
    )
    assert done.state["out"] == ["receipt", "by sea"]
    assert [note["event"] for note in notes(tmp_path)] == ["start", "charge", "start"]
    assert len({note["key"] for note in notes(tmp_path)}) == 1


async def test_a_run_whose_caller_is_killed_attaches_to_the_step_in_flight(engine, flow, state, cluster, tmp_path):
    caller = cluster.start("call", engine.url, tmp_path / "journal.db", "hold", tmp_path)
    await until(lambda: notes(tmp_path, "charge"))
    caller.kill()
    caller.wait()

    # Handing the run back, as Ctrl-C does, leaves the step running too.
    second = asyncio.create_task(flow("hold").run(state=state, idempotency_key="key"))
    assert not (await asyncio.wait([second], timeout=1.5))[0]
    second.cancel()
    await asyncio.gather(second, return_exceptions=True)

    (tmp_path / "go").touch()
    result = await flow("hold").run(state=state, idempotency_key="key")
    assert (result.state["out"], result.step_results[0].attempts) == (engine.worker.pid, 1)
    assert [note["event"] for note in notes(tmp_path)] == ["start", "charge"]


async def test_a_step_whose_worker_is_killed_or_stopped_finishes_on_another(engine, flow, state, cluster, tmp_path):
    url = with_options(engine.server, queue="fragile", worker_timeout_ms=4000)
    worker = cluster.start("serve", url).until_serving()
    running = asyncio.create_task(flow("hold", url).run(state=state))

    def has_the_step():
        assert not running.done(), running.result().step_results
        return any(note["pid"] == worker.pid for note in notes(tmp_path, "charge"))

    await until(has_the_step)
    worker.kill()
    worker = cluster.python("-m", "waypost", "worker", f"{flows.__file__}:HOLD", "--engine", url)
    await until(has_the_step)
    worker.terminate()
    assert await asyncio.to_thread(worker.wait, PATIENCE_S) == 0
    worker = cluster.start("serve", url)
    await until(has_the_step)
    (tmp_path / "go").touch()

    result = await running
    assert (result.state["out"], result.step_results[0].attempts) == (worker.pid, 1)
    assert [len({note["key"] for note in notes(tmp_path, event)}) for event in ("start", "charge")] == [1, 1]


async def test_a_step_that_kills_every_worker_is_given_up(engine, flow, state, cluster, tmp_path, monkeypatch):
    for module in calling, sys.modules[type(engine.adapter).__module__]:
        monkeypatch.setattr(module, "MAX_DELIVERIES", 2, raising=False)
    url = with_options(engine.server, queue="poisoned", worker_timeout_ms=3000)
    worker = cluster.start("serve", url, 2).until_serving()
    running = asyncio.create_task(flow("poison", url).run(state=state))
    while not running.done():
        if worker.poll() is not None:
            worker = cluster.start("serve", url, 2)
        await asyncio.wait([running], timeout=0.05)
    [failed] = running.result().step_results
    assert (failed.status, failed.attempts) == ("failed", 1)
    assert "2 workers in a row" in str(failed.error) and len(notes(tmp_path)) == 2


async def test_a_worker_whose_loop_is_blocked_past_the_worker_timeout_is_not_given_up(engine, state, tmp_path):
    adapter = open_adapter(with_options(engine.url, worker_timeout_ms=5000))
    holding = asyncio.create_task(adapter.dispatch(request_for("hold", state)))
    await until(lambda: notes(tmp_path, "charge"))
    request = request_for("block", state | {"seconds": 7})
    blocking = asyncio.create_task(adapter.dispatch(request))
    await until(lambda: notes(tmp_path, "block"))

    await adapter.cancel(request)
    assert notes(tmp_path, "unblock")
    (tmp_path / "go").touch()
    assert (await asyncio.gather(holding, blocking))[0].status == "completed"
    assert [note["event"] for note in notes(tmp_path)] == ["start", "charge", "block", "unblock"]


async def test_a_step_whose_only_worker_has_died_is_cancelled_for_good(engine, state, cluster, tmp_path):
    url = with_options(engine.server, queue="deserted", worker_timeout_ms=3000)
    worker, adapter, request = (
        cluster.start("serve", url).until_serving(),
        open_adapter(url),
        request_for("hold", state),
    )
    waiting = asyncio.create_task(adapter.dispatch(request))
    await until(lambda: notes(tmp_path, "charge"))
    waiting.cancel()
    worker.kill()
    await adapter.cancel(request)

    cluster.start("serve", url)
    assert (await adapter.dispatch(request)).status == "failed"
    assert len(notes(tmp_path, "start")) == 1


async def test_cancelling_the_run_reaches_the_running_function(flow, state, tmp_path):
    workflow = flow("hold")
    running = asyncio.create_task(workflow.run(state=state, idempotency_key="key"))
    await until(lambda: notes(tmp_path, "charge"))
    run = await workflow.checkpoint_store.find_by_idempotency_key("key")
    await cancel_workflow(workflow, run.run_id)
    assert (await running).status == "cancelled"
    await until(lambda: notes(tmp_path, "cancelled"))
    assert [note["event"] for note in notes(tmp_path)] == ["start", "charge", "cancelled"]


async def test_a_timeout_ends_the_running_function_before_its_retry_starts(flow, tmp_path):
    # On a busy machine the time can run out before a worker has taken the step.
    for timeout_ms in 2000, 8000, 30_000:
        (folder := tmp_path / str(timeout_ms)).mkdir()
        result = await flow(flows.with_timeout(timeout_ms)).run(state={"folder": str(folder)})
        seen = [(note["event"], note["attempt"]) for note in notes(folder)]
        if result.status == "completed" and ("start", 1) in seen:
            break
    assert (result.state["out"], seen) == ("in time", [("start", 1), ("ended", 1), ("start", 2)])


async def test_a_step_that_was_cancelled_on_the_engine_fails_and_is_not_started_again(engine, state, tmp_path):
    request = request_for("hold", state)
    await engine.adapter.cancel(request)  # Of a step that the engine has never seen.
    waiting = asyncio.create_task(engine.adapter.dispatch(request))
    await until(lambda: notes(tmp_path, "charge"))
    await engine.adapter.cancel(request)
    for outcome in await waiting, await engine.adapter.dispatch(request):
        assert (outcome.status, outcome.error["retryable"]) == ("failed", True)
        assert "cancel" in outcome.error["message"].lower()
    await engine.adapter.cancel(request)
    assert [note["event"] for note in notes(tmp_path)] == ["start", "charge", "cancelled"]


async def test_a_retried_run_is_not_given_the_outcome_that_the_engine_remembers(flow, state, tmp_path):
    workflow = flow("failing")
    result = await workflow.run(state=state)
    for _ in range(2):
        result = await retry_workflow(workflow, result.run_id)
    assert [note["event"] for note in notes(tmp_path)] == ["start", "charge", "start", "start"]


async def test_a_worker_sees_the_state_as_its_type(flow):
    assert (await flow("typed").run(state={"days": ["2030-01-31"]})).state == {"days": ["2030-02-01"]}


async def test_a_worker_with_another_definition_refuses(flow, state, tmp_path):
    step = WorkflowStep("step", executor=flows.broken, output_key="out", retry_policy=flows.THRICE)
    newer = SequentialAgent(name="broken", steps=[step], definition_version="2")
    [failed] = (await flow(newer).run(state=state)).step_results
    assert (failed.error.type, failed.attempts, notes(tmp_path)) == ("WorkflowDefinitionMismatchError", 1, [])


async def test_an_oversized_request_or_result_fails_once_and_names_the_limit(engine, flow, state, tmp_path):
    limit = LIMITS[engine.name]
    for what, more, starts in ("request", {"pad": "x" * limit}, 0), ("result", {"size": limit}, 1):
        [failed] = (await flow("produce").with_store("memory://").run(state=state | more)).step_results
        assert (failed.status, failed.attempts, len(notes(tmp_path))) == ("failed", 1, starts)
        assert what in str(failed.error) and f"limit of {limit:,} on {engine.name}" in str(failed.error)


async def test_a_request_and_a_result_just_under_the_limit_get_through(engine, flow, state):
    size = LIMITS[engine.name] - 2000
    result = await flow("produce").with_store("memory://").run(state=state | {"pad": "y" * size, "size": size})
    assert len(result.state["out"]) == size


async def test_an_unreachable_engine_is_named_and_the_run_continues_later(engine, flow, tmp_path):
    scheme, closed = engine.url.partition(":")[0], f"127.0.0.1:{free_port()}"
    url = f"{scheme}://me:s3cret@{closed}/x" + (f"?admin={closed}&listen=127.0.0.1:0" if scheme == "restate" else "")
    for failing in flow("echo", url).run(idempotency_key="key"), serve(url, []):
        with pytest.raises(WorkflowEngineError, match=f"{engine.name} at {closed}") as raised:
            await failing
        assert "s3cret" not in str(raised.value)

    [left] = await WorkflowClient(flow("echo").checkpoint_store).runs()
    result = await resume_workflow(flow("echo"), left.run_id)
    assert (result.state["out"]["pid"], result.step_results[0].attempts) == (engine.worker.pid, 1)


async def test_nothing_is_pickled(engine, flow, cluster, tmp_path):
    caller = cluster.start("call", engine.url, tmp_path / "journal.db", "ask", tmp_path)
    assert await asyncio.to_thread(caller.wait, PATIENCE_S) == 0
    assert notes(tmp_path, "charge") and "pickled" not in caller.output + engine.worker.output
    assert (await flow("pickles").run()).status == "failed"  # The guard is live.
    assert "pickled" in engine.worker.output


async def test_the_examples_add_the_steps_to_a_worker_of_the_users_own(engine, cluster, tmp_path):
    url, script, parts = engine.server, f"examples/engines/{engine.name}_worker.py", urlsplit(engine.server)
    if engine.name == "temporal":
        cluster.python(script, parts.netloc)
    elif engine.name == "dbos":
        url = f"dbos+sqlite:///{tmp_path}/dbos.sqlite"
        cluster.python(script, url.removeprefix("dbos+"))
    elif engine.name == "restate":
        cluster.python(script, address := f"127.0.0.1:{free_port()}")
        admin = f"http://{httpx.URL(url).params['admin']}/deployments"
        await until(lambda: httpx.post(admin, json={"uri": f"http://{address}"}, timeout=PATIENCE_S).is_success)
    else:
        api = f"http://{parts.netloc}/api"
        cluster.python(script, PREFECT_API_URL=api, PREFECT_RUNNER_POLL_FREQUENCY="1")
        await until(lambda: httpx.get(f"{api}/deployments/name/waypost-step/waypost", timeout=PATIENCE_S).is_success)
    if engine.name == "dbos":
        await until(lambda: "DBOS launched" in cluster.processes[0].output)

    caller = cluster.python("examples/engines/report.py", url)
    await asyncio.to_thread(caller.wait, PATIENCE_S)
    assert caller.output.endswith("9 words, counted in another process\n")
