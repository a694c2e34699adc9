import re

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette

from tests.ui.calling import TOKEN, approval, caller
from tests.ui.flows import gated, run
from waypost import ValidationError, WorkflowClient, open_store
from waypost.ui import create_app


@pytest.fixture
async def store():
    async with open_store("memory://") as opened:
        yield opened


@pytest.fixture
async def waiting(store):
    return await run(gated, store)


def operations(app, run_id):
    paths = app.openapi()["paths"].items()
    return [
        (method, path.removeprefix("/api/").format(run_id=run_id, digest="0" * 64))
        for path, each in paths
        for method in each
    ]


async def is_untouched(store, waiting):
    (only,) = await WorkflowClient(store).runs()
    return only.sequence == waiting.checkpoint.sequence


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "x"])
async def test_every_operation_needs_the_token(store, waiting, token):
    app = create_app(store, workflows=gated, token=TOKEN)
    api = caller(app, token=token)
    answers = [await api.request(*each, json=approval(waiting)) for each in operations(app, waiting.run_id)]
    assert {each.status_code for each in answers} == {401}
    assert "link that was printed" in answers[0].json()["detail"]
    assert await is_untouched(store, waiting)


async def test_each_inspector_makes_a_token_of_its_own(store):
    first, second = create_app(store), create_app(store)
    assert (await caller(first, token=first.state.token).get("runs")).status_code == 200
    assert (await caller(first, token=second.state.token).get("runs")).status_code == 401


@pytest.mark.parametrize("token", ["", "short", "sixteen letters and spaces", 1234567890123456789])
def test_a_token_that_is_weak_or_unfit_for_a_link_is_refused(token):
    with pytest.raises(ValidationError, match="16 or more"):
        create_app(token=token)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:7878", 200),
        ("127.0.0.1", 200),
        ("[::1]:7878", 200),
        ("OPS.example:443", 200),
        ("other.example", 403),
        ("localhost.other.example:7878", 403),
        ("", 403),
    ],
)
async def test_it_answers_only_to_loopback_and_the_allowed_hosts(store, host, status):
    api = caller(create_app(store, token=TOKEN, allowed_hosts="ops.example"))
    for path in ("runs", "../", "../openapi.json"):
        assert (await api.get(path, headers={"Host": host})).status_code == status


@pytest.mark.parametrize("origin", ["http://other.example", "http://localhost:81", "null"])
async def test_another_origin_is_refused_even_with_the_token(store, waiting, origin):
    api = caller(create_app(store, token=TOKEN))
    path = f"runs/{waiting.run_id}/answer"
    for method in ("POST", "OPTIONS"):
        refused = await api.request(method, path, json=approval(waiting), headers={"Origin": origin})
        assert refused.status_code == 403
        assert "access-control-allow-origin" not in refused.headers
    assert await is_untouched(store, waiting)
    assert (await api.post(path, json=approval(waiting), headers={"Origin": "http://localhost"})).status_code == 200


async def test_read_only_mode_refuses_every_change(store, waiting):
    app = create_app(store, workflows=gated, token=TOKEN, read_only=True)
    api = caller(app)
    changes = [path for method, path in operations(app, waiting.run_id) if method != "get"]
    assert {(await api.post(path, json={})).status_code for path in changes} == {403}
    assert (await api.get(f"runs/{waiting.run_id}")).json()["status"] == "suspended"
    assert await is_untouched(store, waiting)


async def test_a_page_may_load_only_from_the_inspector_and_data_is_never_cached(store):
    api = caller(create_app(store, token=TOKEN))
    policy = (await api.get("../")).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert set(re.findall(r"-src ([^;]*)", policy)) == {"'none'", "'self'", "'self' blob:"}
    assert (await api.get("runs")).headers["cache-control"] == "no-store"


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_mounted_under_a_prefix_it_guards_only_itself(store, waiting, framework):
    outer = framework()
    outer.mount("/admin/waypost", create_app(store, token=TOKEN))
    site = caller(outer, base="http://localhost")
    assert "<title>Waypost" in (await site.get("/admin/waypost", follow_redirects=True)).text
    assert (await site.get("/admin/waypost/api/runs")).json()["runs"][0]["run_id"] == waiting.run_id
    assert (await site.get("/admin/waypost/openapi.json")).json()["servers"] == [{"url": "/admin/waypost"}]
    assert (await site.get("/admin/waypost/api/runs", headers={"Authorization": ""})).status_code == 401
    assert "content-security-policy" not in (await site.get("/elsewhere")).headers


async def test_a_signed_in_user_needs_no_token_and_cannot_answer_under_another_name(store, waiting):
    async def identify(request):
        return request.headers.get("x-user")

    api = caller(create_app(store, identify=identify), token=None)
    assert "Sign in" in (await api.get("runs")).json()["detail"]
    api.headers["x-user"] = "finance"
    await api.post(f"runs/{waiting.run_id}/answer", json=approval(waiting, by="legal"))
    step = (await api.get(f"runs/{waiting.run_id}/step?path=pay")).json()
    assert [answer["by"] for answer in step["decisions"]] == ["finance"]
