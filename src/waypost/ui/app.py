"""The ASGI application: the guards, the API and the page, put together."""

import re
import secrets
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from waypost.errors import ValidationError, WaypostError, WorkflowConflictError, WorkflowRunNotFoundError
from waypost.runtime import links
from waypost.ui import api
from waypost.ui.answers import UnfitAnswerError
from waypost.ui.files import STATIC
from waypost.ui.fleet import add_fleet
from waypost.ui.guards import Identify, SafeResponses, SameSiteOnly, admission, refuse_changes
from waypost.ui.inspector import Inspector, StoreOrUrl
from waypost.ui.question_page import LinkedQuestions
from waypost.ui.routing import Routes
from waypost.workflows.base import Workflow

_STATUS_CODES = ((WorkflowRunNotFoundError, 404), (WorkflowConflictError, 409), (ValidationError, 422))


def create_app(
    store: StoreOrUrl = None,
    *,
    workflows: Iterable[Workflow] | Workflow = (),
    token: str | None = None,
    read_only: bool = False,
    allowed_hosts: Iterable[str] | str = (),
    identify: Identify | None = None,
) -> FastAPI:
    """The inspector, to serve or to mount under any prefix. It runs no worker.

    Without a `token` it makes one, which is at `app.state.token`. Forks and retries need their `workflows`.
    `identify` names the signed-in user of a request, who then needs no token, or returns None.
    """
    token = secrets.token_urlsafe(24) if token is None else token
    if not isinstance(token, str) or not re.fullmatch(r"[\w.~-]{16,}", token, re.ASCII):
        raise ValidationError("The token needs 16 or more letters, digits or '-_.~'. Use secrets.token_urlsafe().")
    inspector = Inspector(store, workflows)
    routes = Routes(Depends(admission(token, identify)))
    api.add_lists(routes, inspector, read_only)
    api.add_actions(routes, inspector, [Depends(refuse_changes)] if read_only else [])
    add_fleet(routes, inspector.client, [Depends(refuse_changes)] if read_only else [])
    api.add_views(routes, inspector)

    # FastAPI's own documentation pages would load from the internet.
    app = FastAPI(title="Waypost inspector", version=version("waypost"), docs_url=None, redoc_url=None)
    app.state.token, app.state.inspector = token, inspector
    app.include_router(routes.router)

    def describe() -> dict[str, Any]:
        """Not before it is asked for: FastAPI learns only from that request under which prefix it is mounted."""
        described = FastAPI.openapi(app)
        described["components"]["schemas"] |= routes.schemas
        return described

    app.openapi = describe  # type: ignore[method-assign]
    app.add_middleware(SameSiteOnly, allowed_hosts=[allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts)
    app.add_middleware(SafeResponses)
    app.add_exception_handler(WaypostError, _refused)
    app.add_exception_handler(RequestValidationError, _malformed)
    app.mount(links.PAGE, LinkedQuestions(inspector.client, read_only=read_only).app)
    app.mount("/", StaticFiles(directory=STATIC, html=True))
    return app


async def _refused(_: Request, error: Exception) -> JSONResponse:
    code = next((code for kind, code in _STATUS_CODES if isinstance(error, kind)), 503)
    problems = {"problems": msgspec.to_builtins(error.problems)} if isinstance(error, UnfitAnswerError) else {}
    return JSONResponse({"detail": str(error), **problems}, code)


async def _malformed(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return JSONResponse({"detail": f"The request is malformed. {'; '.join(problems)}."}, 422)
