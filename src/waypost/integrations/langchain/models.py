"""A chat model's requests as records."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, LLMResult

from waypost.calls.context import current_step
from waypost.calls.spending import priced
from waypost.history.usage import WorkflowUsage
from waypost.integrations.langchain import messages as stored_messages
from waypost.integrations.langchain.conversation import current_conversation
from waypost.integrations.recorder import summaries
from waypost.integrations.recorder.dialogue import Reply, Request

T = TypeVar("T")


async def generate(
    model: BaseChatModel, original: Callable[..., Awaitable[LLMResult]], messages: Any, *args: Any, **options: Any
) -> LLMResult:
    metadata = options.get("metadata") or {}
    node = metadata.get("langgraph_node")
    conversation = current_conversation(in_graph=node is not None)
    if conversation is None or node == "tools" or len(messages) != 1:
        return counted(model, await original(model, messages, *args, **options))
    [sent], name, is_main = messages, _name_of(model), node == "model"
    instructions = sent[0].text if sent and isinstance(sent[0], SystemMessage) else None
    new_instructions = None if instructions == conversation.instructions else instructions

    async def perform() -> Reply:
        more = _for_tokens(model, options.get("callbacks")) if is_main and conversation.emits_tokens else {}
        generation = (await original(model, messages, *args, **options | more)).generations[0][0]
        assert isinstance(generation, ChatGeneration) and isinstance(generation.message, AIMessage)
        if is_main and (agent_name := metadata.get("lc_agent_name")):
            generation.message.name = agent_name  # As the agent is about to. A stopped turn has only this record.
        called = {call["name"] for call in generation.message.tool_calls}
        stored = {"model": name, "message": stored_messages.dump(generation.message)}
        return Reply(stored, _usage(name, generation.message), bool(called) and called <= conversation.tools.keys())

    def estimate() -> int:
        said = [[message.content, getattr(message, "tool_calls", None)] for message in sent]
        return summaries.estimate([said, options.get("tools")], getattr(model, "max_tokens", None))

    provider = type(model).__module__.partition(".")[0].removeprefix("langchain_")
    request = Request(name, provider, lambda: summaries.summary(new_instructions, _prompts(sent)), estimate)
    [message] = await stored_messages.load([(await conversation.ask_model(request, perform))["message"]])
    assert isinstance(message, AIMessage)
    conversation.instructions = instructions
    conversation.calls = message.tool_calls or conversation.calls
    return LLMResult(generations=[[ChatGeneration(message=message)]])


def counted(model: object, result: T) -> T:
    """For a request that has no record of its own."""
    if isinstance(model, BaseChatModel) and isinstance(result, LLMResult):
        for first, *_ in result.generations:
            if isinstance(first, ChatGeneration) and isinstance(first.message, AIMessage):
                current_step().add_usage(_usage(_name_of(model), first.message))
    return result


def _name_of(model: BaseChatModel) -> str:
    names = (getattr(model, attribute, None) for attribute in ("model_name", "model", "model_id"))
    return next((name for name in names if isinstance(name, str)), type(model).__name__)


def _usage(name: str, message: AIMessage) -> WorkflowUsage:
    counts: Any = message.usage_metadata or {}
    details = counts.get("input_token_details") or {}
    return priced(
        message.response_metadata.get("model_name") or name,
        counts.get("input_tokens") or 0,
        counts.get("output_tokens") or 0,
        cache_read=details.get("cache_read") or 0,
        cache_write=details.get("cache_creation") or 0,
    )


def _prompts(sent: list[BaseMessage]) -> list[object]:
    """What the user has said since the model last did."""
    prompts: list[object] = []
    for message in reversed(sent):
        if not isinstance(message, HumanMessage):
            break
        prompts.insert(0, message.content)
    return prompts


def _for_tokens(model: BaseChatModel, callbacks: Any) -> dict[str, Any]:
    if isinstance(callbacks, BaseCallbackManager):
        callbacks = callbacks.copy()
        callbacks.add_handler(_Tokens(), inherit=False)
    else:
        callbacks = [*(callbacks or ()), _Tokens()]
    # At any address but OpenAI's own, its client asks for no usage in a stream. Being watched must not make a run free.
    would_not_count = getattr(model, "stream_usage", True) is None and not model.disable_streaming
    return {"callbacks": callbacks, **({"stream_usage": True} if would_not_count else {})}


class _Tokens(BaseCallbackHandler):
    """A model that can stream does so for a handler which has the two `tap` methods."""

    run_inline = True

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if text := chunk.message.text if chunk else token:
            current_step().emit(str(text), kind="token")

    def tap_output_aiter(self, run_id: Any, output: Any) -> Any:
        return output

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output
