"""Calling an inspector within the test's own process, with no socket."""

import httpx

TOKEN = "a-token-for-the-tests"


def caller(app, *, token=TOKEN, base="http://localhost/api/"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base, headers=headers)


def approval(waiting, **changes):
    return {"interrupt_id": waiting.interrupts[0].interrupt_id, "approved": True, **changes}
