"""A web application that starts a run, streams its progress and takes the approval.

    pip install fastapi uvicorn
    uvicorn web_app:app --app-dir examples --timeout-graceful-shutdown 5

    curl localhost:8000/runs --json '{"topic": "bees"}' -H 'Idempotency-Key: first'
    curl localhost:8000/runs/RUN_ID/events --no-buffer
    curl localhost:8000/inbox
    curl localhost:8000/runs/RUN_ID/answers/INTERRUPT_ID --json '{"approved": true}'

Stop or kill the server at any point and start it again: the run goes on. It has no login, so add yours before
anyone else can reach it, and pass the user's name as `by=`.
"""

import asyncio
import dataclasses
import json
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, StrictBool

from waypost import (
    ValidationError,
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    start_workflow,
)


async def write(ctx):
    """It stands in for a model."""
    words = f"Five things that nobody tells you about {ctx.input}".split()
    for word in words:
        await asyncio.sleep(0.1)
        ctx.emit(f"{word} ", kind="token")
    return " ".join(words)


async def publish(ctx):
    return f"Published: {ctx.state['write']}"


workflow = (
    WorkflowBuilder("article")
    .add_step(write)
    .add_step(publish, after="write")
    .interrupt_before("publish", reason="Publish this?", show=["write"])
    .build()
)
client = WorkflowClient()


@asynccontextmanager
async def lifespan(app):
    # To keep steps out of the web process, drop the worker here, and run: waypost worker examples/web_app.py
    async with client, Worker([workflow]):
        yield


app = FastAPI(lifespan=lifespan)


class Article(BaseModel):
    topic: str


class Answer(BaseModel):
    approved: StrictBool
    reason: str | None = None


@app.post("/runs", status_code=202)
async def start(article: Article, idempotency_key: Annotated[str | None, Header()] = None):
    return {"run_id": await start_workflow(workflow, prompt=article.topic, idempotency_key=idempotency_key)}


@app.get("/runs/{run_id}")
async def show(run_id: str):
    result = await client.get(run_id)
    return {"status": result.status, "text": result.text, "interrupts": result.interrupts}


@app.get("/runs/{run_id}/events")
async def follow(run_id: str, last_event_id: Annotated[int | None, Header(ge=0)] = None):
    """Server-sent events. A browser that reconnects sends the last id that it saw, and misses no transition."""
    run = await client.summary(run_id)
    if run.status not in ("running", "suspended") and last_event_id == run.sequence:
        return Response(status_code=204)  # This tells a browser to stop reconnecting.

    async def events():
        async for event in client.follow(run_id, after=last_event_id):
            yield f"id: {event.position}\nevent: {event.kind}\ndata: {json.dumps(dataclasses.asdict(event))}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.get("/inbox")
async def inbox(after: int | None = None):
    page = await client.inbox(workflow=workflow.name, after=after)
    return {"items": page, "next": page.next}


@app.post("/runs/{run_id}/answers/{interrupt_id}", status_code=204)
async def answer(run_id: str, interrupt_id: str, given: Answer):
    await client.answer(run_id, interrupt_id, approved=given.approved, reason=given.reason)


@app.exception_handler(ValidationError)
async def refuse(request, error):
    if isinstance(error, WorkflowRunNotFoundError):  # Its message names the store, which is nobody else's business.
        return JSONResponse({"detail": "There is no such run."}, 404)
    conflict = isinstance(error, WorkflowConflictError | WorkflowInterruptError)
    return JSONResponse({"detail": str(error)}, 409 if conflict else 422)
