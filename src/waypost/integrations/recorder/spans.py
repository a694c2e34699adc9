"""An agent's spans, by OpenTelemetry's GenAI conventions. They exist only in a step that is traced."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from waypost.history.usage import WorkflowUsage


class Span:
    def __init__(self, span: Any = None, *, include_content: bool = False) -> None:
        self._span, self._include_content = span, include_content

    def used(self, usage: WorkflowUsage) -> None:
        if self._span:
            self._span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
            self._span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)

    def content(self, attribute: str, value: object) -> None:
        if self._include_content:
            text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=repr).decode()
            self._span.set_attribute(attribute, text)


def agent(name: str) -> contextlib.AbstractContextManager[Span]:
    return _span("invoke_agent", name, {"gen_ai.agent.name": name})


def chat(model: str, provider: str) -> contextlib.AbstractContextManager[Span]:
    return _span("chat", model, {"gen_ai.request.model": model, "gen_ai.provider.name": provider})


def tool(name: str, call_id: str) -> contextlib.AbstractContextManager[Span]:
    return _span("execute_tool", name, {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id})


@contextlib.contextmanager
def _span(operation: str, subject: str, attributes: dict[str, str]) -> Iterator[Span]:
    tracing = sys.modules.get("waypost.integrations.opentelemetry")  # Whoever has an observer has imported it.
    if not (observer := tracing and tracing.current_observer()):
        yield Span()
        return
    with observer.operation(operation, subject, attributes) as span:
        yield Span(span, include_content=observer.include_content)
