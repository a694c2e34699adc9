"""The page that a signed link opens: one question, for someone who may see nothing else of the store."""

import logging
from typing import Annotated

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.staticfiles import StaticFiles
from msgspec import Struct

from waypost import clock
from waypost.errors import WaypostError, WorkflowRunNotFoundError, WorkflowStoreError
from waypost.history.attachments import revive
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.questions import Decision, Form, Question
from waypost.inspection.story import Story
from waypost.runtime import links
from waypost.runtime.client import WorkflowClient
from waypost.ui import files
from waypost.ui.answers import UnfitAnswerError, give_answer
from waypost.ui.api import AnswerBody
from waypost.ui.guards import SafeResponses
from waypost.ui.inspector import StoreOrUrl, worked_out

logger = logging.getLogger("waypost.ui")

_MAX_ANSWER_BYTES = 1024 * 1024
_GONE = "This question no longer exists."


class Shown(Struct):
    """As much of a `Question` as its author chose to show. The inspector adds a gate's inputs; a link must not."""

    interrupt_id: str
    title: str
    wants: str
    form: Form | None
    payload: JsonValue
    metadata: JsonObject
    subjects: tuple[()] = ()

    @classmethod
    def of(cls, question: Question) -> "Shown":
        about: JsonObject = {"kind": question.kind, "deadline_ms": question.deadline_ms}
        return cls(question.interrupt_id, question.title, question.wants, question.form, question.payload, about)


class Standing(Struct):
    question: Shown
    user: str | None
    read_only: bool
    decision: JsonObject | None = None


class LinkedQuestions:
    """The ASGI application at the end of a link. Each request carries the link's token, and nothing else counts."""

    def __init__(self, client: WorkflowClient, *, read_only: bool = False) -> None:
        self._client = client
        self._read_only = read_only
        self.app = app = FastAPI(openapi_url=None)
        Permit = Annotated[links.Permit, Depends(self._admit)]

        @app.api_route("/", methods=["GET", "HEAD"])
        async def page() -> Response:
            return FileResponse(files.STATIC / "question.html")

        @app.get("/icon.svg")
        async def icon() -> Response:
            return FileResponse(files.STATIC / "icon.svg")

        @app.get("/api/question")
        async def question(permit: Permit) -> Response:
            return Response(msgspec.json.encode(await self._standing(permit)), media_type="application/json")

        @app.get("/api/attachments/{digest}")
        async def attachment(permit: Permit, digest: str) -> Response:
            shown = revive([(await self._standing(permit)).question.payload])
            return await files.download(next((each for each in shown if each.digest == digest), None))

        @app.post("/api/answer")
        async def answer(permit: Permit, request: Request) -> Response:
            await self._answer(permit, await _read_answer(request))
            return await question(permit)

        for folder in "css", "js", "vendor":
            app.mount(f"/{folder}", StaticFiles(directory=files.STATIC / folder))
        app.add_exception_handler(WaypostError, _refused)

    async def _admit(
        self, given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> links.Permit:
        return await links.read_permit(self._client.store, given.credentials if given else "")

    async def _standing(self, permit: links.Permit) -> Standing:
        """If the step did not accept an answer and asked anew, the link is good for that question too."""
        store = self._client.store
        found = await links.find_question(store, permit.run_id, permit.interrupt_id)
        if found is None:
            raise HTTPException(404, _GONE)
        question, decision = Question.of(found[0]), None
        if not found[1]:
            log = await store.journal.log(permit.run_id, whole=True)
            decisions = (await worked_out(lambda: Story(log, log.head))).decisions
            while (decision := decisions.get(question.interrupt_id)) and decision.asked_again:
                question = decision.asked_again
        decision = decision or _overdue(question)
        return Standing(Shown.of(question), permit.by, self._read_only, _ending(decision) if decision else None)

    async def _answer(self, permit: links.Permit, body: AnswerBody) -> None:
        if self._read_only:
            raise HTTPException(403, "This server is read-only, and takes no answers.")
        standing = await self._standing(permit)
        if standing.decision or body.interrupt_id != standing.question.interrupt_id:
            raise HTTPException(422, "This question is no longer open.")
        if not set(revive([body.value])) <= set(revive([standing.question.payload])):
            raise HTTPException(400, "An answer cannot refer to a file that the question does not show.")
        by = permit.by or body.by
        await give_answer(self._client, permit.run_id, body.interrupt_id, body.value, body.approved, body.reason, by)


def _overdue(question: Question) -> Decision | None:
    """It takes no answer past its deadline, even while no worker has recorded that."""
    if question.deadline_ms is None or clock.now_ms() < question.deadline_ms:
        return None
    return Decision(question.interrupt_id, question.node_name, question.title, "expired", at_ms=question.deadline_ms)


def _ending(decision: Decision) -> JsonObject:
    return {name: getattr(decision, name) for name in ("verdict", "by", "reason", "at_ms")}


async def _read_answer(request: Request) -> AnswerBody:
    """FastAPI would read a body of any size, and before it looked at the token."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _MAX_ANSWER_BYTES:
            raise HTTPException(413, f"An answer through a link is at most {_MAX_ANSWER_BYTES >> 20} MiB.")
    try:
        return AnswerBody.model_validate_json(body)
    except ValueError:
        raise HTTPException(400, "The answer is malformed.") from None


async def _refused(_: Request, error: Exception) -> JSONResponse:
    """The library's own messages name the store, the run's other questions and the like."""
    if isinstance(error, links.BadLinkError):
        return JSONResponse({"detail": str(error)}, 401, {"WWW-Authenticate": "Bearer"})
    if isinstance(error, UnfitAnswerError):
        return JSONResponse({"detail": str(error), "problems": msgspec.to_builtins(error.problems)}, 422)
    if isinstance(error, WorkflowRunNotFoundError):
        return JSONResponse({"detail": _GONE}, 404)
    logger.warning("A request for a linked question failed: %s", error)
    if isinstance(error, WorkflowStoreError):
        return JSONResponse({"detail": "That did not work just now. Try again in a moment."}, 503)
    return JSONResponse({"detail": "The answer was not accepted."}, 422)


def create_question_app(store: StoreOrUrl = None) -> FastAPI:
    """The pages of `question_link` without the inspector, to serve to the outside or to mount under any prefix.

    It answers to any host name, since a browser gives it no cookie or other credential that another site could use.
    """
    app = FastAPI(openapi_url=None)
    app.state.client = WorkflowClient(store)
    app.mount(links.PAGE, LinkedQuestions(app.state.client).app)
    app.add_middleware(SafeResponses)
    return app
