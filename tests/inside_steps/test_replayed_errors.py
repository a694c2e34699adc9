"""A caught error reads the same on a replay, and what could be a secret is never stored."""

import asyncio
import email.utils
import errno
import http
import json
import subprocess
import threading
import time
import traceback
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import msgspec
import openai
import pydantic
import pytest
import requests

from tests.inside_steps.flows import alone, answer, output
from waypost import ValidationError, WaypostError, WorkflowFailure
from waypost.calls.failures import error_of, record_of, retry_after_ms
from waypost.history.records import Record

SECRET = "sk-" + "made-up"  # In two halves, since a traceback quotes its source.


def stored(error):
    return msgspec.json.encode(record_of(error, ""))


def replayed(error):
    return error_of(msgspec.json.decode(stored(error), type=Record))


def raised(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


class Overloaded(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(429)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "7")
        self.send_header("Set-Cookie", SECRET)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": "Slow down.", "type": "tokens", "code": "limit"}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


KEY = {"Authorization": SECRET}
ASK = {"model": "m", "max_tokens": 1, "messages": []}
CLIENTS = {
    httpx.HTTPStatusError: lambda url: httpx.post(url, headers=KEY).raise_for_status(),
    requests.HTTPError: lambda url: requests.post(url, headers=KEY).raise_for_status(),
    openai.RateLimitError: lambda url: openai.OpenAI(
        base_url=url, api_key=SECRET, max_retries=0
    ).chat.completions.create(**ASK),
    anthropic.RateLimitError: lambda url: anthropic.Anthropic(
        base_url=url, api_key=SECRET, max_retries=0
    ).messages.create(**ASK),
}


@pytest.mark.parametrize("kind", CLIENTS, ids=lambda kind: kind.__module__)
async def test_an_http_error_reads_the_same_after_a_wait(kind, url):
    seen = []

    async def work(ctx):
        try:
            await ctx.once("ask", CLIENTS[kind], url)
        except kind as error:
            response = error.response
            own = [getattr(error, name, "none") for name in ("status_code", "code", "type")]
            retry = [response.headers["Retry-After"], response.headers.get("retry-after-ms"), retry_after_ms(error)]
            seen.append([response.status_code, retry, bool(response), str(error), own])
        await ctx.interrupt("go_on")

    workflow = alone(work)
    waiting = await workflow.run()
    output(await answer(workflow, waiting))
    assert seen[0] == seen[1]
    assert seen[1][:2] == [429, ["7", None, 7000]]
    assert SECRET not in repr(waiting.checkpoint)


@pytest.mark.parametrize("kind", CLIENTS, ids=lambda kind: kind.__module__)
@pytest.mark.parametrize(
    "read",
    [
        lambda error: getattr(error, "request", None),
        lambda error: error.response.json(),
        lambda error: error.response.headers.get("set-cookie"),
        lambda error: dict(error.response.headers),
    ],
)
def test_reading_what_was_not_kept_says_so(kind, url, read):
    error = replayed(raised(CLIENTS[kind], url))
    with pytest.raises(ValidationError, match="was not kept"):
        read(error)
    assert "429" in "".join(traceback.format_exception(error))


def test_an_error_of_urllib_keeps_its_code_and_wait(url):
    with raised(urllib.request.urlopen, url, b"") as original:
        error = replayed(original)
    assert isinstance(error, urllib.error.HTTPError)
    assert (error.code, error.status, error.reason, retry_after_ms(error)) == (429, 429, "Too Many Requests", 7000)
    assert "429" in "".join(traceback.format_exception(error))


class Declined(RuntimeError):
    __slots__ = ("slot",)
    api_key = None  # A default must not stand in for what was withheld.

    def __new__(cls, card, **attributes):
        return super().__new__(cls)

    def __init__(self, card, **attributes):
        super().__init__(f"Card {card} was declined.")
        self.slot = 3
        vars(self).update(attributes)

    @property
    def tries(self):
        return self._tries


def test_numbers_codes_and_the_messages_own_text_are_kept():
    kept = {"card": "visa", "code": "c", "type": "t", "status": "s", "sqlstate": "40001", "fee": 0.5, "hint": None}
    original = Declined("visa", api_key=SECRET, _tries=2, _token=SECRET, http=http.HTTPStatus.GONE, body=[SECRET])
    vars(original).update(kept)
    error = replayed(original)
    assert {name: getattr(error, name) for name in kept} == kept
    assert (error.tries, error.slot, error.http, error.args) == (2, 3, 410, original.args)
    assert isinstance(error, Declined) and not isinstance(error, WaypostError) and not hasattr(error, "traceback")
    assert SECRET.encode() not in stored(original)
    assert getattr(error, "_token", None) is None  # As a library looks for a mark of its own.
    for name in ("api_key", "body"):
        with pytest.raises(ValidationError, match=f"Declined.{name} was not kept"):
            getattr(error, name)
    assert WorkflowFailure.of(error) == WorkflowFailure.of(original)
    assert stored(error) == stored(original)  # As when an outer call lets it through.


@pytest.mark.parametrize(
    ("original", "names"),
    [
        (KeyError("k"), "args"),
        (ValueError(), "args"),
        (RuntimeError(1062, "Duplicate entry"), "args"),
        (FileNotFoundError(errno.ENOENT, "gone", "a.txt"), "args errno strerror filename filename2"),
        (StopAsyncIteration(3), "args"),
        (subprocess.CalledProcessError(2, "ls", SECRET), "returncode cmd"),
        (raised(json.loads, "{"), "msg lineno colno pos"),
        (raised(b"\xff".decode), "start end encoding reason"),
        (raised(compile, "1 +", "f.py", "exec"), "lineno msg filename"),
        (raised(getattr, KEY, "missing"), "name"),
        (raised(__import__, "no_such_module"), "name"),
        (raised(pydantic.TypeAdapter(int).validate_python, "x"), ""),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_standard_errors_read_the_same(original, names):
    error = replayed(original)
    assert isinstance(error, type(original)) and str(error) == str(original)
    assert [getattr(error, name) for name in names.split()] == [getattr(original, name) for name in names.split()]
    assert type(original).__name__ in "".join(traceback.format_exception(error))
    assert SECRET.encode() not in stored(original)


async def test_a_group_keeps_its_members_and_an_error_its_cause():
    seen = []

    async def charge():
        raise Declined("visa", code="funds") from TimeoutError("bank")

    async def reserve():
        try:
            {}["sku"]
        except KeyError:
            raise ExceptionGroup("stock", [LookupError("none left")])  # noqa: B904

    async def both():
        async with asyncio.TaskGroup() as group:
            group.create_task(charge())
            group.create_task(reserve())

    async def work(ctx):
        try:
            await ctx.once("both", both)
        except* Declined as group:
            [error] = group.exceptions
            seen.append([group.message, error.code, isinstance(error.__cause__, TimeoutError), str(error.__cause__)])
        except* LookupError as group:
            [inner] = group.exceptions
            seen.append([str(inner), inner.__cause__, inner.__context__.args, str(inner.exceptions[0])])
        await ctx.interrupt("go_on")

    workflow = alone(work)
    output(await answer(workflow, await workflow.run()))
    first = ["unhandled errors in a TaskGroup", "funds", True, "bank"]
    assert seen == [first, ["stock (1 sub-exception)", None, ("sku",), "none left"]] * 2


def test_causes_that_are_hidden_circular_or_endless_are_left_out():
    hidden, circular, endless = ValueError(), ValueError(), ValueError()
    hidden.__context__, hidden.__suppress_context__ = KeyError(SECRET), True
    assert SECRET.encode() not in stored(hidden)
    circular.__cause__ = circular
    assert (replayed(circular).__cause__, retry_after_ms(circular)) == (None, None)
    for _ in range(500):
        endless, cause = ValueError(), endless
        endless.__cause__ = cause
    assert isinstance(replayed(endless).__cause__.__cause__, ValueError)


def test_an_error_whose_module_is_not_imported_is_still_caught_by_its_bases():
    record = record_of(Declined("visa"), "")
    error = error_of(msgspec.structs.replace(record, raised=record.raised.replace(__name__, "elsewhere")))
    assert isinstance(error, RuntimeError) and type(error).__name__ == "Declined"


def test_a_record_of_format_1_replays_as_it_did():
    failure = WorkflowFailure("Card visa was declined.", "Declined", "Traceback")
    error = error_of(Record("", {"errno": 5, "card": "visa", "request": None}, failure, f"{__name__}:Declined"))
    assert isinstance(error, Declined) and isinstance(error, WaypostError) and str(error) == failure.message
    assert (error.errno, error.card, error.request, error.traceback) == (5, "visa", None, "Traceback")


async def test_a_groups_failure_names_its_causes():
    async def work(ctx):
        raise ExceptionGroup("", [ExceptionGroup("inner", [OSError("down")] * 9), TimeoutError()])

    workflow = alone(work)
    result = await workflow.run()
    assert result.checkpoint.nodes[workflow.steps[0].name].error == "OSError: down; TimeoutError"
    many = WorkflowFailure.of(ExceptionGroup("batch", [KeyError(number) for number in range(1000)]))
    assert many.message.startswith("batch: KeyError: 0; ") and many.message.endswith("KeyError: 4; and 995 more")


def too_many(headers):
    response = httpx.Response(429, headers=headers, request=httpx.Request("GET", "http://127.0.0.1/"))
    return raised(response.raise_for_status)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "1.5"}, 1500),
        ({"Retry-After": "2", "Retry-After-Ms": "1200.2"}, 1201),
        ({"Retry-After": "2", "Retry-After-Ms": "soon"}, 2000),
        ({"Retry-After": "-1"}, 0),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"Retry-After": text}, None) for text in ("", "soon", "nan", "inf", "9" * 500)),
        ({}, None),
    ],
)
def test_the_wait_that_an_error_asks_for(headers, expected):
    wrapped = RuntimeError("The model failed.")
    wrapped.__cause__ = too_many(headers)
    error = ExceptionGroup("", [KeyError(), wrapped])
    assert (retry_after_ms(error), retry_after_ms(replayed(error))) == (expected, expected)


@pytest.mark.parametrize(
    "format_date", [lambda at: email.utils.formatdate(at, usegmt=True), lambda at: time.asctime(time.gmtime(at))]
)
def test_a_wait_until_a_date(format_date):
    assert 3_500_000 < retry_after_ms(too_many({"Retry-After": format_date(time.time() + 3600)})) <= 3_600_000
