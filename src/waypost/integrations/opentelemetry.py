"""Spans for runs, steps, attempts and calls in OpenTelemetry: `build(observer=OpenTelemetryObserver())`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from waypost.errors import WorkflowStepError
from waypost.history.paths import without_indexes

_OBSERVER = context.create_key("waypost.observer")
_W3C = TraceContextTextMapPropagator()  # Not the configured one, which may also carry baggage into the store.


@dataclass(frozen=True, slots=True)
class OpenTelemetryObserver:
    """`include_content` adds agents' messages, and the texts of errors, which may quote a prompt or the state."""

    tracer_provider: trace.TracerProvider | None = None  # By default, the global one.
    include_content: bool = False

    def start_span(self, name: str, attributes: Mapping[str, Any] | None = None) -> "Span":
        return Span(self, None, name, attributes or {})


def current_observer() -> OpenTelemetryObserver | None:
    """The observer that traces the step which the caller runs in."""
    observer = context.get_value(_OBSERVER)
    return observer if isinstance(observer, OpenTelemetryObserver) else None


class Span:
    def __init__(
        self, observer: OpenTelemetryObserver, parent: context.Context | None, name: str, attributes: Mapping[str, Any]
    ) -> None:
        own = dict(attributes)
        previous = trace.get_current_span(_W3C.extract({"traceparent": own.pop("waypost.previous_span", "")}))
        links = [trace.Link(previous.get_span_context())] if previous.get_span_context().is_valid else []
        subject = own.get("waypost.call") or own.get("waypost.step") or own.get("waypost.workflow") or ""
        # Without its laps and items, so that the names of spans stay few.
        title = " ".join([name, without_indexes(subject)]).strip()
        tracer = trace.get_tracer("waypost", tracer_provider=observer.tracer_provider)

        self._observer = observer
        self._span = tracer.start_span(title, parent, attributes=own, links=links)
        self._context = context.set_value(_OBSERVER, observer, trace.set_span_in_context(self._span, parent))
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
            kind = error.type if isinstance(error, WorkflowStepError) else type(error).__name__
            self._span.set_attribute("error.type", kind)
            self._span.set_status(trace.StatusCode.ERROR, kind)
            if self._observer.include_content:
                self._span.record_exception(error)
        self._span.end()
