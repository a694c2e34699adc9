"""Who may reach the inspector, from where, and what its pages may load."""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, TypeAlias

from fastapi import Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Identify: TypeAlias = Callable[[Request], Awaitable[str | None]]

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class SafeResponses:
    """Tells browsers what a page may load, and to keep no data."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        await self.app(scope, receive, send_guarded)


class SameSiteOnly:
    """Keeps out pages of other sites, also one whose name has been pointed at this machine."""

    def __init__(self, app: ASGIApp, allowed_hosts: Iterable[str]) -> None:
        self.app = app
        self.hosts = {host.lower().strip("[]") for host in (*_LOOPBACK, *allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (JSONResponse({"detail": refusal}, 403) if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        name, colon, port = host.rpartition(":")
        name = (name if colon and port.isdigit() else host).strip("[]")
        reached, _ = scope.get("server") or (None, None)
        if name not in self.hosts and name != reached:
            return f"The inspector does not answer to the name {name!r}. Use localhost, or add it to allowed_hosts."
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return "The inspector refuses requests from pages of other origins."
        return None


def admission(token: str, identify: Identify | None) -> Callable[..., Awaitable[None]]:
    """A dependency that lets a request in, and leaves its user's name, if known, in `request.state.waypost_user`."""

    async def admit(
        request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> None:
        user = request.state.waypost_user = await identify(request) if identify else None
        if not user and not (given and secrets.compare_digest(given.credentials.encode(), token.encode())):
            advice = "Sign in first." if identify else "Open the link that was printed when it started."
            raise HTTPException(401, f"The inspector does not know you. {advice}", {"WWW-Authenticate": "Bearer"})

    return admit


async def refuse_changes() -> None:
    raise HTTPException(403, "This inspector is read-only. Start it without read-only mode to steer runs.")
