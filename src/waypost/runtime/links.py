"""Signed links, each of which lets its holder see and answer one question.

The token is in the link's fragment, which a browser sends to no server. So it stays out of proxies' logs, and whatever
only fetches the link, as a chat's preview does, gets an empty page.
"""

import base64
import hmac
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from waypost import clock
from waypost.errors import ValidationError, WorkflowInterruptError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.snapshot import copy_interrupt
from waypost.history.values import check_count, check_name
from waypost.stores import link_keys, listing
from waypost.stores.store import Store

PAGE = "/question"
WEEK_MS = 7 * 24 * 3_600_000


class BadLinkError(ValidationError):
    """A link is forged, cut short, expired or revoked."""


class Permit(Struct, frozen=True, array_like=True):
    """What a link says. Anyone who has the link can read this, and nobody can change it."""

    run_id: str
    interrupt_id: str
    by: str | None
    expires_at_ms: int


async def make_link(
    store: Store, run_id: str, interrupt_id: str, base_url: str, by: str | None, expires_ms: int
) -> str:
    _check_base_url(base_url)
    check_count(expires_ms, "expires_ms")
    permit = Permit(
        check_name(run_id, "run_id"),
        check_name(interrupt_id, "interrupt_id"),
        None if by is None else check_name(by, "by"),
        clock.now_ms() + expires_ms,
    )
    if not await find_question(store, run_id, interrupt_id):
        raise WorkflowInterruptError(f"Run {run_id} has no question {interrupt_id!r}. The inbox lists the open ones.")
    key = await store.database.read(lambda tx: link_keys.current(tx, store.namespace))
    key = key or await store.database.write(lambda tx: link_keys.create(tx, store.namespace))
    # Base32 has no character that a chat or a mail program would take for markup, or for the end of the link.
    claims = base64.b32encode(msgspec.json.encode(permit)).decode().rstrip("=").lower()
    return f"{base_url.rstrip('/')}{PAGE}/#{claims}.{_signature(key, claims)}"


async def read_permit(store: Store, token: str) -> Permit:
    claims, _, signature = token.partition(".")
    now_ms = clock.now_ms()
    keys = await store.database.read(lambda tx: link_keys.valid(tx, store.namespace, now_ms))
    if not (token.isascii() and any(hmac.compare_digest(signature, _signature(key, claims)) for key in keys)):
        raise BadLinkError("This link is incomplete, or is no longer valid. Copy all of it, or ask for a new one.")
    permit = msgspec.json.decode(base64.b32decode(claims + "=" * (-len(claims) % 8), casefold=True), type=Permit)
    if permit.expires_at_ms <= now_ms:
        raise BadLinkError("This link has expired. Ask for a new one.")
    return permit


async def find_question(store: Store, run_id: str, interrupt_id: str) -> tuple[WorkflowInterrupt, bool] | None:
    """A question that is in the run's history, and whether it is still open."""
    source = store.journal.attachments
    if found := await store.database.read(
        lambda tx: listing.question(tx, store.namespace, run_id, interrupt_id, source)
    ):
        return found, True
    for _, _, replay in (await store.journal.log(run_id, whole=True)).steps():
        if found := replay.run().interrupts.get(interrupt_id):
            return copy_interrupt(found), False
    return None


def _signature(key: bytes, claims: str) -> str:
    return hmac.new(key, claims.encode(), "sha256").hexdigest()


def _check_base_url(base_url: str) -> None:
    try:
        parts = urlsplit(check_name(base_url, "base_url"))
        fits = parts.scheme in ("http", "https") and parts.hostname and not set(base_url) & set("?# \t\r\n")
    except ValueError:
        fits = False
    if not fits:
        raise ValidationError("base_url is where the page is served, such as https://ask.example.com, with no ? or #.")
