"""A model whose requests are recorded. A record is the same whether or not its response was streamed."""

import asyncio
import dataclasses
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

from agents import FunctionTool, Model, ModelBehaviorError, ModelProvider, ModelResponse, Usage
from openai.types.responses import Response, ResponseCompletedEvent

from waypost.calls.context import current_step
from waypost.calls.spending import priced
from waypost.history.values import JsonObject
from waypost.integrations.recorder import summaries
from waypost.integrations.recorder.dialogue import Dialogue, Reply, Request
from waypost.integrations.recorder.files import with_bytes, without_bytes

_REQUEST = inspect.signature(Model.get_response)


class Conversation(Dialogue):
    instructions: str | None = None  # Those of the last request.


def recorded_model(conversation: Conversation, model: Model) -> Model:
    return cast(Model, _RecordedModel(conversation, getattr(model, "model_in_use", model)))


class RecordedProvider(ModelProvider):
    def __init__(self, conversation: Conversation, provider: ModelProvider, *, is_own: bool) -> None:
        self._conversation, self._is_own = conversation, is_own
        self._provider: ModelProvider = provider._provider if isinstance(provider, RecordedProvider) else provider

    def get_model(self, model_name: str | None) -> Model:
        return recorded_model(self._conversation, self._provider.get_model(model_name))

    async def aclose(self) -> None:
        if self._is_own:
            await self._provider.aclose()


class _RecordedModel:
    """It passes for the model in all else, since the SDK chooses settings by a model's class and attributes."""

    def __init__(self, conversation: Conversation, model: Model) -> None:
        self._conversation, self.model_in_use = conversation, model

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.model_in_use)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model_in_use, name)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        given = _REQUEST.bind_partial(self, *args, **kwargs)
        stored = await self._ask(given, _emit_token if self._conversation.emits_tokens else None)
        response = await _response_of(stored)
        usage = Usage(requests=1, **({} if response.usage is None else _counts(response.usage)))
        decided = {key: stored[key] for key in ("checkpoint_reason", "end_turn") if key in stored}
        return ModelResponse(response.output, usage, stored["id"], **decided)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """A replay has only the last event. That one is held back until the response is on record."""
        events: asyncio.Queue[Any] = asyncio.Queue()

        def pass_on(event: Any) -> None:
            if self._conversation.emits_tokens:
                _emit_token(event)
            events.put_nowait(event)

        asking = asyncio.ensure_future(self._ask(_REQUEST.bind_partial(self, *args, **kwargs), pass_on))
        asking.add_done_callback(lambda _: events.put_nowait(None))
        count = 0
        try:
            while (event := await events.get()) is not None:
                count += 1
                yield event
        finally:
            asking.cancel()
        response = await _response_of(asking.result())
        yield ResponseCompletedEvent.model_construct(
            type="response.completed", response=response, sequence_number=count
        )

    async def _ask(self, call: inspect.BoundArguments, on_event: Callable[[Any], None] | None) -> JsonObject:
        model, conversation = self.model_in_use, self._conversation
        given = call.arguments
        name = str(getattr(model, "model", None) or type(model).__name__)
        instructions, items = given["system_instructions"], given["input"]
        new_instructions = None if instructions == conversation.instructions else instructions
        tools = [tool for tool in given["tools"] if isinstance(tool, FunctionTool)]

        async def perform() -> Reply:
            stored = await _streamed(model, call, on_event) if on_event else None
            stored = stored or _whole(await model.get_response(*call.args[1:], **call.kwargs))
            called = {item["name"] for item in stored["output"] if item.get("type") == "function_call"}
            counts = stored.get("usage") or {}
            usage = priced(
                name,
                counts.get("input_tokens") or 0,
                counts.get("output_tokens") or 0,
                cache_read=(counts.get("input_tokens_details") or {}).get("cached_tokens") or 0,
            )
            goes_on = bool(called) and called <= {tool.name for tool in tools}
            return Reply(without_bytes({"model": name, **stored}), usage, goes_on)

        def estimate() -> int:
            described = [[tool.name, tool.description, tool.params_json_schema] for tool in tools]
            return summaries.estimate([instructions, items, described], given["model_settings"].max_tokens)

        provider = name.partition("/")[0] if "/" in name else "openai"
        request = Request(name, provider, lambda: summaries.summary(new_instructions, _prompts(items)), estimate)
        stored = await conversation.ask_model(request, perform)
        conversation.instructions = instructions
        return stored


async def _streamed(model: Model, call: inspect.BoundArguments, on_event: Callable[[Any], None]) -> JsonObject | None:
    """None if the model cannot stream, for having a reader must not break a run."""
    response, done, last = None, [], None
    call = inspect.BoundArguments(_REQUEST, call.arguments.copy())
    # At any address but OpenAI's own, the SDK asks for no usage in a stream. Being watched must not make a run free.
    if (settings := call.arguments["model_settings"]).include_usage is None:
        call.arguments["model_settings"] = dataclasses.replace(settings, include_usage=True)
    try:
        async for last in model.stream_response(*call.args[1:], **call.kwargs):
            if last.type == "response.completed":
                response = last.response
                continue
            if last.type == "response.output_item.done":
                done.append(last.item)
            on_event(last)
    except NotImplementedError:
        if last is None:
            return None
        raise
    if response is None:
        raise ModelBehaviorError(f"The model's stream ended with {last.type if last else 'no event'}, and no response.")
    return _stored(response.id, response.output or done, response.usage)


def _whole(response: ModelResponse) -> JsonObject:
    decided = {"checkpoint_reason": response.checkpoint_reason, "end_turn": response.end_turn}
    stored = _stored(response.response_id, response.output, response.usage)
    return stored | {key: value for key, value in decided.items() if value is not None}


def _stored(response_id: str | None, output: list[Any], usage: Any) -> JsonObject:
    """Fields that were never set stay so, since the SDK sends back only those that were."""
    stored = {"id": response_id, "output": [_dumped(item) for item in output]}
    return stored if usage is None else stored | {"usage": {key: _dumped(v) for key, v in _counts(usage).items()}}


def _counts(usage: Any) -> dict[str, Any]:
    names = ("input_tokens", "output_tokens", "total_tokens", "input_tokens_details", "output_tokens_details")
    return {name: value for name in names if (value := getattr(usage, name, None)) is not None}


def _dumped(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
    return value


async def _response_of(stored: JsonObject) -> Response:
    return Response.model_construct(**await with_bytes({key: stored.get(key) for key in ("id", "output", "usage")}))


def _prompts(items: Any) -> list[object]:
    """What the user has said since the model last did."""
    prompts: list[object] = []
    for item in reversed([{"role": "user", "content": items}] if isinstance(items, str) else items):
        if not (isinstance(item, dict) and item.get("role") == "user"):
            break
        prompts.insert(0, item.get("content"))
    return prompts


def _emit_token(event: Any) -> None:
    if event.type == "response.output_text.delta" and event.delta:
        current_step().emit(event.delta, kind="token")
