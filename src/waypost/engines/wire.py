"""What crosses an engine: JSON text, within the engine's size limit.

A reply is an outcome, or a JSON string that says why the worker could not read the request.
"""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from waypost.adapters import WorkflowStepOutcome, WorkflowStepRequest
from waypost.errors import ValidationError
from waypost.runtime.jobs.losses import ever_smaller


@dataclass(frozen=True)
class Wire:
    engine: str
    max_bytes: int
    measure: Callable[[str], int] = lambda text: len(text.encode())

    def write_request(self, request: WorkflowStepRequest) -> str:
        text = request.to_json()
        if excess := self._excess(text):
            raise ValidationError(
                f"The request for step {request.node_id!r}, with its input and the run's state, {excess}"
            )
        return text

    def write_reply(self, outcome: WorkflowStepOutcome, request: WorkflowStepRequest) -> str:
        """An engine that is handed too large a result runs the step again and again, so fail it here."""
        text = outcome.to_json()
        if not (excess := self._excess(text)):
            return text
        error = ValidationError(f"The result of step {request.node_id!r} {excess}")
        for failure in ever_smaller(outcome, request, error):
            if not self._excess(text := failure.to_json()):
                break
        return text

    def write_refusal(self, error: ValidationError) -> str:
        return msgspec.json.encode(str(error)[:1000]).decode()

    def read_reply(self, reply: str, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        if reply.startswith('"'):
            raise ValidationError(f"The {self.engine} worker refused step {request.node_id!r}: {reply}")
        outcome = WorkflowStepOutcome.from_json(reply)
        outcome.check_answers(request)
        return outcome

    def _excess(self, text: str) -> str | None:
        if (size := self.measure(text)) <= self.max_bytes:
            return None
        return (
            f"is {size:,} bytes, over the limit of {self.max_bytes:,} on {self.engine}. "
            "Keep large data in a file or a bucket, and pass on where it is."
        )
