"""A run's spans for an observer: one for each time that it is driven, each step, each attempt and each call.

They carry names, ids and counts, but no prompt or state. A span that has a `start_span` of its own starts those
beneath it. An observer that raises is logged and passed over.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from waypost.calls.call import Suspended
from waypost.definition.agents import AgentObserver, AgentSpan
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change
from waypost.history.paths import made_in, record_label
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.runtime.results import Exceptions

logger = logging.getLogger("waypost")


class Spans:
    def __init__(self, observer: AgentObserver, run: Run, exceptions: Exceptions) -> None:
        header = run.header
        self._observer = observer
        self._exceptions = exceptions
        self._common = {"waypost.workflow": header.workflow_name, "waypost.run_id": header.run_id}
        self._steps: dict[str, AgentSpan | None] = {}
        self._attempts: dict[tuple[str, str], AgentSpan | None] = {}  # Of steps and calls, by path and record.
        more = {
            "waypost.previous_span": run.span,
            "waypost.thread_id": header.thread_id,
            "waypost.version": header.definition_version,
        }
        self._run = self._start(None, "waypost.run", more)

    @property
    def link(self) -> str | None:
        """If the run's span has a `link`, the next owner's span gets it as `waypost.previous_span`."""
        link = getattr(self._run, "link", None)
        return link if isinstance(link, str) else None

    def start_attempt(self, path: str, attempt: int) -> AgentSpan | None:
        """Called in the task that runs the step."""
        if path not in self._steps:
            self._steps[path] = self._start(self._run, "waypost.step", {"waypost.step": path})
        about = {"waypost.step": path, "waypost.attempt": attempt}
        span = self._attempts[path, ""] = self._start(self._steps[path], "waypost.attempt", about)
        return span

    @contextlib.contextmanager
    def call(self, path: str, record_name: str, attempt: int) -> Iterator[None]:
        """Called in the task that runs the call's attempt."""
        parent = self._attempts.get((path, made_in(record_name))) or self._attempts.get((path, ""))
        about = {"waypost.step": path, "waypost.call": record_label(record_name), "waypost.attempt": attempt}
        span = self._attempts[path, record_name] = self._start(parent, "waypost.call", about)
        status, error = "cancelled", None
        try:
            yield
            status = "completed"
        except Suspended:
            status = "suspended"
            raise
        except Exception as raised:
            status, error = "failed", raised
            raise
        finally:
            self._attempts.pop((path, record_name), None)
            self.end(span, status, error)

    def committed(self, run: Run, changes: list[Change]) -> None:
        for change in changes:
            if change.path in self._steps and change.node and change.node.status in FINISHED:
                self._end_step(run, change.path)

    def close(self, run: Run, error: BaseException | None) -> None:
        for path in list(self._steps):
            self._end_step(run, path)
        if run.status == "failed" and run.failure:
            error = self._exceptions.get(None, run.failure)
        self.end(self._run, run.status, error, run.usage)

    def _end_step(self, run: Run, path: str) -> None:
        node = run.nodes[path]
        self._attempts.pop((path, ""), None)
        error = self._exceptions.get(path, node.failure) if node.failure and node.status == "failed" else None
        self.end(self._steps.pop(path), node.status, error, run.step_usage.get(path))

    def _start(self, parent: AgentSpan | None, name: str, attributes: dict[str, Any]) -> AgentSpan | None:
        start = getattr(parent, "start_span", self._observer.start_span)
        try:
            return start(name, self._common | {key: value for key, value in attributes.items() if value is not None})
        except Exception:
            logger.exception("The observer could not start a span.")
            return None

    def end(
        self, span: AgentSpan | None, status: str, error: BaseException | None, usage: WorkflowUsage | None = None
    ) -> None:
        attributes: dict[str, Any] = {"waypost.status": status}
        if usage and usage.total_tokens:
            attributes |= {"waypost.input_tokens": usage.input_tokens, "waypost.output_tokens": usage.output_tokens}
        if usage and usage.cost_usd:
            attributes["waypost.cost_usd"] = usage.cost_usd
        try:
            if span is not None:
                span.end(attributes=attributes, error=error)
        except Exception:
            logger.exception("The observer could not end a span.")
