"""Synchronous callers: scripts, threads, notebooks and forked processes."""

import asyncio
import concurrent.futures
import contextvars
import signal
import sqlite3
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from waypost import SequentialAgent, ValidationError, WorkflowClient, iter_sync, run_sync

request_id = contextvars.ContextVar("request_id")


def flow(*steps, **options):
    return SequentialAgent(name="blocking", steps=list(steps), **options)


class KeepAlive(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.ports.append(self.client_address[1])
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), KeepAlive) as server:
        server.ports, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_one_async_client_serves_a_script_its_threads_and_a_notebook(server):
    client = httpx.AsyncClient(timeout=10)

    async def fetch(ctx):
        return [(await client.get(server.url)).status_code, request_id.get()]

    def call(name):
        request_id.set(name)
        return flow(fetch).run_sync().raise_for_status().state["fetch"]

    async def notebook():
        return call("cell")

    assert [call("a"), call("b"), asyncio.run(notebook()), call("c")] == [[204, n] for n in ("a", "b", "cell", "c")]
    assert len(set(server.ports)) == 1
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(40))) == [[204, number] for number in range(40)]
    run_sync(client.aclose())


def test_a_lone_callers_async_steps_can_use_what_belongs_to_its_thread():
    async def query(ctx):
        return ctx.deps.execute("SELECT 7").fetchone()[0]

    for thread in [thread for thread in threading.enumerate() if thread.name == "waypost-sync"]:
        thread.join()
    connection = sqlite3.connect(":memory:")
    assert [flow(query).run_sync(deps=connection).text for _ in range(3)] == ["7"] * 3
    connection.close()


def test_a_caller_leaves_without_waiting_for_the_others():
    first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()

    async def meet(arrived, awaited):
        arrived.set()
        return await asyncio.to_thread(awaited.wait, 10)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: first_in.wait() and run_sync(meet(second_in, first_out)))
        assert run_sync(meet(first_in, second_in))
        first_out.set()
        assert second.result()


def test_a_plain_step_can_call_run_sync_and_an_async_one_is_told_to_await():
    def inner(ctx):
        return "inner"

    def plain(ctx):
        return flow(inner).run_sync().text

    async def not_plain(ctx):
        return plain(ctx)

    assert flow(plain).run_sync().text == "inner"
    assert "Use await" in str(flow(not_plain).run_sync().error)


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), asyncio.CancelledError()])
def test_the_caller_gets_the_calls_own_error(error):
    async def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        run_sync(fail())
    assert raised.value is error


def test_synchronous_code_streams_a_run_and_uses_the_client(store_url):
    def greet(ctx):
        ctx.emit("hello")
        return ctx.interrupt("name")

    workflow = flow(greet, checkpoint_store=store_url)
    client = WorkflowClient(workflow.checkpoint_store)
    stream = workflow.stream()
    assert [event.data for event in iter_sync(stream) if event.kind == "data"] == ["hello"]
    run_id = run_sync(stream.result()).run_id
    assert [item.run_id for item in run_sync(client.inbox())] == [run_id]
    run_sync(client.cancel(run_id))
    assert [*iter_sync(client.follow(run_id))][-1].type == "workflow-cancelled"
    run_sync(client.store.close())


def test_a_streamed_run_goes_on_when_its_reader_leaves():
    left, finished = threading.Event(), threading.Event()

    def slow(ctx):
        left.wait()

    async def last(ctx):
        finished.set()

    next(iter_sync(flow(slow, last).stream()))
    left.set()
    assert finished.wait(10)


async def test_mistakes_are_named():
    async def work(ctx):
        pass

    stream = flow(work).stream()
    with pytest.raises(ValidationError, match="use iter_sync"):
        run_sync(stream)
    with pytest.raises(ValidationError, match="got function"):
        run_sync(work)
    with pytest.raises(ValidationError, match="got list"):
        iter_sync([])
    with pytest.raises(ValidationError, match="use async for"):
        next(iter_sync(stream))
    assert (await stream.result()).status == "completed"


def program(code, *arguments):
    code = "import asyncio, os, sys\nfrom waypost import *\n" + textwrap.dedent(code)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, "-W", "error::ResourceWarning", "-c", code, *arguments], text=True, **pipes
    )


@pytest.mark.parametrize("caller", ["call()", "asyncio.new_event_loop().run_until_complete(notebook())"])
def test_ctrl_c_hands_the_run_back_and_the_next_call_continues_it(caller):
    running = program(f"""
        async def work(ctx):
            try:
                print("working", flush=True)
                await asyncio.sleep(ctx.deps)
            except asyncio.CancelledError:
                print("cancelled")
                raise

        def call():
            workflow = SequentialAgent(name="w", steps=[work])
            try:
                workflow.run_sync(idempotency_key="k", deps=60)
            except KeyboardInterrupt:
                print("interrupted")
            print(workflow.run_sync(idempotency_key="k", deps=0).status)

        async def notebook():
            call()

        {caller}
    """)
    assert running.stdout.readline() == "working\n"
    running.send_signal(signal.SIGINT)
    assert running.communicate(timeout=30)[0].split() == ["cancelled", "interrupted", "working", "completed"]


def test_a_run_that_is_still_streaming_at_exit_is_stopped_in_order():
    running = program("""
        async def work(ctx):
            try:
                ctx.emit("begun")
                await asyncio.sleep(60)
            finally:
                print("unwound")

        next(event for event in iter_sync(SequentialAgent(name="w", steps=[work]).stream()) if event.kind == "data")
    """)
    assert running.communicate(timeout=30) == ("unwound\n", "")


def test_a_forked_child_has_a_loop_of_its_own_and_leaves_its_parents_alone(server, tmp_path):
    running = program(
        """
        import httpx
        client = httpx.AsyncClient(timeout=60)

        async def fetch(ctx):
            return (await client.get(sys.argv[1])).status_code

        # The child's first attempt fails, since the client's connection belongs to the parent.
        steps = [WorkflowStep("fetch", executor=fetch, retry_policy=WorkflowRetryPolicy(2, backoff_ms=0))]
        workflow = SequentialAgent(name="w", steps=steps, checkpoint_store=sys.argv[2])
        print(workflow.run_sync().text, flush=True)
        if pid := os.fork():
            os.waitpid(pid, 0)
        print(workflow.run_sync().text, flush=True)
        """,
        server.url,
        str(tmp_path / "waypost.db"),
    )
    output, errors = running.communicate(timeout=30)
    assert output.split() == ["204"] * 3, errors
