"""What the engines share, where no server is needed."""

import asyncio
import subprocess
import sys

import pytest

from waypost import ValidationError, WorkflowStepRequest
from waypost.engines import open_adapter
from waypost.engines.calling import MAX_DELIVERIES, StepLost, Watchdog
from waypost.engines.loops import run_on, run_on_a_new_loop
from waypost.engines.serving import Responder
from waypost.engines.urls import EngineUrl
from waypost.engines.wire import Wire

REQUEST = WorkflowStepRequest("refund", "1", "d1", "run-1", "pay", "pay")
WIRE = Wire("tiny", 1000)


def test_no_engine_is_imported_until_its_url_is_used():
    program = (
        "import sys, waypost.engines; print({'temporalio', 'dbos', 'restate', 'prefect', 'httpx'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "waypost.engines.restate", raising=False)
    monkeypatch.setitem(sys.modules, "restate", None)
    with pytest.raises(ValidationError, match=r"waypost\[restate\]"):
        open_adapter("restate://127.0.0.1:8080")


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("postgresql://me:s3cret@db/app", r"dbos\+postgresql://"),
        ("me:s3cret@db", "must start with"),
        ("dbos+postgresql://me:s3cret/x@db/app", "percent-encode"),
        ("dbos+postgresql://me:12?s3cret@db/app", "percent-encode"),
        ("dbos+postgresql://me:12#s3cret@db/app", "percent-encode"),
        ("temporal://host:s3cret", "port"),
        ("temporal://[s3cret", "malformed"),
        ("temporal://host?qeue=s3cret", "qeue.*queue, concurrency"),
        ("temporal://host?listen=s3cret", "listen"),
        ("restate://host?queue=../s3cret", "queue"),
        ("prefect://host?concurrency=0", "concurrency"),
        ("prefect://host?worker_timeout_ms=5", "worker_timeout_ms"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, named):
    with pytest.raises(ValidationError, match=named) as raised:
        open_adapter(url)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("dbos+postgresql://me:p%40ss@db/app?queue=q&sslmode=require", "postgresql://me:p%40ss@db/app?sslmode=require"),
        ("dbos+sqlite:////var/dbos.sqlite?queue=q", "sqlite:////var/dbos.sqlite"),
        ("restate+https://host:8080?queue=q", "https://host:8080"),
    ],
)
def test_the_client_gets_the_url_without_our_options(url, target):
    parsed = EngineUrl.parse(url)
    assert (parsed.target, parsed.options.queue) == (target, "q")


@pytest.mark.parametrize(
    "url", ["dbos+postgresql://me:s3c%40ret@db/app", "dbos+postgresql://db/app?password=s3c%40ret"]
)
def test_a_password_that_a_client_repeats_is_hidden(url):
    parsed = EngineUrl.parse(url)
    assert "s3c" not in f"{parsed} {parsed!r} {parsed.failure('bad s3c@ret or s3c%40ret')}"


def test_a_short_password_does_not_mangle_other_words():
    assert "psycopg: port 5432" in str(EngineUrl.parse("dbos+postgresql://u:p@db/app").failure("psycopg: port 5432"))


@pytest.mark.parametrize("path", ["dbos.sqlite", "/var/dbos.sqlite"])
def test_a_database_file_is_named_by_its_path(path):
    assert str(EngineUrl.parse(f"dbos+sqlite:///{path}")) == f"dbos at {path}"


async def test_work_on_another_loop_is_cancelled_there_and_waited_for():
    home, started, seen = asyncio.get_running_loop(), asyncio.Event(), []

    async def step():
        started.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            seen.append(asyncio.get_running_loop())

    there_and_back = asyncio.create_task(run_on_a_new_loop(run_on(home, step())))
    await started.wait()
    there_and_back.cancel()
    await asyncio.wait([there_and_back])
    assert there_and_back.cancelled() and seen == [home]


async def test_a_request_from_a_newer_caller_is_refused_and_not_redelivered():
    newer = REQUEST.to_json().replace('"schema_version":1', '"schema_version":2')
    with pytest.raises(ValidationError, match=r"refused step 'pay'.*schema_version 2"):
        WIRE.read_reply(await Responder(WIRE, [], None).reply_to(newer), REQUEST)


async def test_a_step_that_silences_every_worker_is_given_up():
    requeued = []

    async def requeue():
        requeued.append(True)

    watchdog = Watchdog(requeue)
    await watchdog.observe("heartbeat", patience_s=3600)
    assert not requeued
    with pytest.raises(StepLost, match="10 workers") as raised:
        for _ in range(MAX_DELIVERIES):
            await watchdog.observe("heartbeat", patience_s=0)
    assert (len(requeued), raised.value.retryable) == (MAX_DELIVERIES - 1, False)
