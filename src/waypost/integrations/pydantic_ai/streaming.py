"""Tokens for whoever is streaming the run. Having a reader must not break a run."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from pydantic_ai import AgentStreamEvent, PartDeltaEvent, PartStartEvent, RunContext, TextPart, TextPartDelta
from pydantic_ai.models import CompletedStreamedResponse, Model, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from waypost.calls.context import current_step


def can_stream(model: Model) -> bool:
    if isinstance(model, InOnePiece):
        return True
    if isinstance(model, WrapperModel):
        return can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return all(map(can_stream, model.models))
    # A FunctionModel streams only if it was given a function for that.
    return type(model).request_stream is not Model.request_stream and bool(getattr(model, "stream_function", True))


class InOnePiece(WrapperModel):
    """For a model that cannot stream, when a streamed run turns to it."""

    @contextlib.asynccontextmanager
    async def request_stream(
        self, messages: Any, model_settings: Any, model_request_parameters: Any, run_context: Any = None
    ) -> AsyncIterator[StreamedResponse]:
        response = await self.wrapped.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters)


async def emit_tokens(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                if text:
                    current_step().emit(text, kind="token")
