"""Taking an answer from a form, and telling what is wrong with it field by field."""

from waypost.errors import WorkflowInterruptError
from waypost.history.values import JsonValue
from waypost.inspection.problems import FieldProblem, misfits
from waypost.inspection.questions import form_of
from waypost.runtime.client import WorkflowClient


class UnfitAnswerError(WorkflowInterruptError):
    def __init__(self, problems: list[FieldProblem]) -> None:
        super().__init__(f"Not approved, and the question is still open. {' '.join(map(str, problems))}")
        self.problems = problems


async def give_answer(
    client: WorkflowClient,
    run_id: str,
    interrupt_id: str,
    value: JsonValue,
    approved: bool,
    reason: str | None,
    by: str | None,
) -> None:
    """The client alone decides whether an answer counts. Its refusal names one fault, in a programmer's words."""
    try:
        await client.answer(run_id, interrupt_id, value, approved=approved, reason=reason, by=by)
    except WorkflowInterruptError:
        interrupt = (await client.store.journal.load(run_id)).interrupts.get(interrupt_id)
        if interrupt and approved and (form := form_of(interrupt)):
            whole = (interrupt.tool_arguments or {}) | value if form.corrects and isinstance(value, dict) else value
            if problems := misfits(form.schema, whole):
                raise UnfitAnswerError(problems) from None
        raise
