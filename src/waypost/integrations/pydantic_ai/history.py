"""The messages under a step's `history_key`.

Pydantic AI puts an agent's system prompt into the first message of a conversation, and never looks again. So that each
agent on a shared history has its own, that message says in its metadata whose prompt it has, and how many parts.
"""

import dataclasses
import itertools
from typing import Any

import msgspec
import pydantic
from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, SystemPromptPart, UserPromptPart
from pydantic_ai.agent import AbstractAgent

from waypost.calls.context import WorkflowFunctionContext
from waypost.definition.steps import WorkflowStep
from waypost.history.values import JsonValue, as_text
from waypost.integrations.pydantic_ai.contents import content_of
from waypost.integrations.recorder import files, steps
from waypost.scheduler.jobs import Completed

_WHOSE = "Pydantic AI"
_PROMPTED = "waypost_system_prompt"


class History:
    def __init__(self, step: WorkflowStep) -> None:
        self._step = step
        self._own_prompt: list[str] | None = None  # None while the agent is left to add it.
        self._given: list[Any] = []

    async def load(
        self, agent: AbstractAgent[Any, Any], context: WorkflowFunctionContext, prompt: Any
    ) -> list[ModelMessage] | None:
        kept = steps.kept_history(self._step, context, _WHOSE)
        if not kept:
            return None
        try:
            text = msgspec.json.encode(await files.with_bytes(list(map(_as_message, kept))))
            messages = ModelMessagesTypeAdapter.validate_json(text)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise steps.unfit_history(self._step, _WHOSE, f"At {list(first['loc'])}: {first['msg']}") from None
        head = messages[0] if isinstance(messages[0], ModelRequest) else None
        step_name, count = _prompted(head) if head else (None, 0)
        if head and step_name == self._step.name:
            self._own_prompt = _system_texts(head)[:count]
        else:
            own = await agent.system_prompt_parts(deps=context.deps, message_history=messages, prompt=prompt)
            self._own_prompt = [part.content for part in own]
            if head:
                messages[0] = dataclasses.replace(head, parts=[*own, *head.parts[count:]])
            elif own:
                messages.insert(0, ModelRequest(own))
        self._given = ModelMessagesTypeAdapter.dump_python(messages)  # A copy, since a processor may edit in place.
        return messages

    def keep(self, completed: Completed, messages: list[ModelMessage]) -> None:
        """The next turn starts from all of these, as with `message_history=result.all_messages()`."""
        known = len(self._given)
        is_continued = ModelMessagesTypeAdapter.dump_python(messages[:known]) == self._given
        new = messages[known:] if is_continued else list(messages)
        if not (is_continued and known) and new and isinstance(head := new[0], ModelRequest):
            texts = _system_texts(head)
            own = texts if self._own_prompt is None else itertools.takewhile(self._own_prompt.__contains__, texts)
            if texts:
                mark = {_PROMPTED: [self._step.name, len(list(own))]}
                new[0] = dataclasses.replace(head, metadata={**(head.metadata or {}), **mark})
        stored = msgspec.json.decode(ModelMessagesTypeAdapter.dump_json(new, by_alias=True))
        steps.keep_messages(self._step, completed, stored, replace=not is_continued)


def _system_texts(request: ModelRequest) -> list[str]:
    leading = itertools.takewhile(lambda part: isinstance(part, SystemPromptPart), request.parts)
    return [part.content for part in leading if isinstance(part, SystemPromptPart)]


def _prompted(head: ModelRequest) -> tuple[str | None, int]:
    """The step whose system prompt the first message begins with, and how many parts that has."""
    match (head.metadata or {}).get(_PROMPTED):
        case [str(step_name), int(count)]:
            return step_name, min(count, len(_system_texts(head)))
    # What an agent began elsewhere has its prompt. A transcript's system message, or a summary, is for every agent.
    is_an_agents = head.run_id is not None and any(isinstance(part, UserPromptPart) for part in head.parts)
    return None, len(_system_texts(head)) if is_an_agents else 0


def _as_message(kept: JsonValue) -> JsonValue:
    """Other kinds of agent keep a role and a content."""
    match kept:
        case {"role": "user", "content": content}:
            return {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": content_of(content)}]}
        case {"role": "system", "content": content}:
            return {"kind": "request", "parts": [{"part_kind": "system-prompt", "content": as_text(content)}]}
        case {"role": "assistant", "content": content}:
            return {"kind": "response", "parts": [{"part_kind": "text", "content": as_text(content)}]}
    return kept
