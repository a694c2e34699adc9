"""Spans for runs, steps, attempts and calls in OpenTelemetry: `build(observer=OpenTelemetryObserver())`."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from waypost.errors import WorkflowStepError
from waypost.history.paths import without_indexes

_OBSERVER = context.create_key("waypost.observer")
_THREAD = context.create_key("waypost.thread")
_W3C = TraceContextTextMapPropagator()  # Not the configured one, which may also carry baggage into the store.


@dataclass(frozen=True, slots=True)
class OpenTelemetryObserver:
    """`include_content` adds agents' messages, and the texts of errors, which may quote a prompt or the state."""

    tracer_provider: trace.TracerProvider | None = None  # By default, the global one.
    include_content: bool = False

    def start_span(self, name: str, attributes: Mapping[str, Any] | None = None) -> "Span":
        return Span(self, None, name, attributes or {})

    @contextlib.contextmanager
    def operation(self, operation: str, subject: str, attributes: Mapping[str, str]) -> Iterator[trace.Span]:
        """A span of the GenAI conventions beneath the current one, for an agent whose library makes none."""
        own = {"gen_ai.operation.name": operation, **attributes}
        if thread_id := current_thread_id():
            own["gen_ai.conversation.id"] = thread_id
        with trace.get_tracer("waypost", tracer_provider=self.tracer_provider).start_as_current_span(
            f"{operation} {subject}",
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=own,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:  # What unwinds it for a wait is no Exception, and no error.
                _mark_failed(span, error, include_content=self.include_content)
                raise


def current_observer() -> OpenTelemetryObserver | None:
    """The observer that traces the step which the caller runs in."""
    observer = context.get_value(_OBSERVER)
    return observer if isinstance(observer, OpenTelemetryObserver) else None


def current_thread_id() -> str | None:
    """Of the traced run that the caller is in."""
    thread_id = context.get_value(_THREAD)
    return thread_id if isinstance(thread_id, str) else None


def _mark_failed(span: trace.Span, error: BaseException, *, include_content: bool) -> None:
    kind = error.type if isinstance(error, WorkflowStepError) else type(error).__name__
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, kind)
    if include_content:
        span.record_exception(error)


class Span:
    def __init__(
        self, observer: OpenTelemetryObserver, parent: context.Context | None, name: str, attributes: Mapping[str, Any]
    ) -> None:
        own = dict(attributes)
        previous = trace.get_current_span(_W3C.extract({"traceparent": own.pop("waypost.previous_span", "")}))
        links = [trace.Link(previous.get_span_context())] if previous.get_span_context().is_valid else []
        subject = own.get("waypost.call") or own.get("waypost.step") or own.get("waypost.workflow") or ""
        thread_id = own.get("waypost.thread_id")
        if is_run := name == "waypost.run":
            name = own["gen_ai.operation.name"] = "invoke_workflow"
            own["gen_ai.workflow.name"] = subject
            own |= {"gen_ai.conversation.id": thread_id} if thread_id else {}
        # Without its laps and items, so that the names of spans stay few.
        title = " ".join([name, without_indexes(subject)]).strip()
        tracer = trace.get_tracer("waypost", tracer_provider=observer.tracer_provider)

        self._observer = observer
        self._span = tracer.start_span(title, parent, attributes=own, links=links)
        self._context = context.set_value(_OBSERVER, observer, trace.set_span_in_context(self._span, parent))
        if is_run:
            self._context = context.set_value(_THREAD, thread_id or "", self._context)
        # An attempt or a call begins and ends in its own task, so whatever its code traces falls beneath it.
        self._token = context.attach(self._context) if name in ("waypost.attempt", "waypost.call") else None

    @property
    def link(self) -> str | None:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        return carrier.get("traceparent")

    def start_span(self, name: str, attributes: Mapping[str, Any] | None = None) -> "Span":
        return Span(self._observer, self._context, name, attributes or {})

    def end(self, *, attributes: Mapping[str, Any] | None = None, error: BaseException | None = None) -> None:
        if self._token is not None:
            context.detach(self._token)
        self._span.set_attributes(attributes or {})
        if error is not None:
            _mark_failed(self._span, error, include_content=self._observer.include_content)
        self._span.end()
