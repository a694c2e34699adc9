"""An interrupt as it is put to a person, and how it ended: alike at the command line and in the inspector."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, Self, TypeAlias

from msgspec import Struct

from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.records import Answer
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.problems import FieldProblem, reworded

Verdict: TypeAlias = Literal[
    "approved",
    "approved with changes",
    "answered",
    "answered yes",
    "answered no",
    "not accepted",  # The step refused the answer, and asked anew.
    "rejected",
    "expired",
    "withdrawn",
]


class Subject(Struct):
    """Something to judge a gate by, where its `show` names nothing."""

    label: str
    value: JsonValue


class Form(Struct, omit_defaults=True):
    """The fields of an answer, what they hold at first, and what was wrong with that."""

    schema: JsonObject
    problems: list[FieldProblem]
    preset: JsonValue = None
    corrects: bool = False  # They are a tool's arguments, and are sent only if they are changed.


@dataclass(slots=True, kw_only=True)
class Question(WorkflowInterrupt):
    """An open interrupt, with its wording and the kind of answer that it `wants`."""

    title: str
    wants: Literal["approval", "boolean", "value"]
    form: Form | None
    subjects: list[Subject]

    @classmethod
    def of(cls, interrupt: WorkflowInterrupt, subjects: Sequence[Subject] = ()) -> Self:
        return cls(
            *(getattr(interrupt, each.name) for each in fields(WorkflowInterrupt)),
            title=title_of(interrupt),
            wants="approval" if interrupt.is_approval else "boolean" if is_boolean(interrupt.schema) else "value",
            form=form_of(interrupt),
            subjects=list(subjects),
        )


class Decision(Struct, omit_defaults=True):
    """How a question was closed. `at_ms` is None if that was before the run's first checkpoint."""

    interrupt_id: str
    path: str
    title: str
    verdict: Verdict
    by: str | None = None
    reason: str | None = None
    value: JsonValue = None
    at_ms: int | None = None
    asked_again: Question | None = None

    @classmethod
    def of(cls, answer: Answer, interrupt: WorkflowInterrupt | None, at_ms: int | None) -> Self:
        title = title_of(interrupt) if interrupt else "A question at"
        verdict = _verdict(answer, interrupt)
        value = None if verdict in ("answered yes", "answered no") else answer.value
        reason = None if answer.expired else answer.reason
        return cls(answer.interrupt_id, answer.path, title, verdict, answer.by, reason, value, at_ms)

    def __str__(self) -> str:
        return self.verdict + (f" by {self.by}" if self.by else "") + (f": {self.reason}" if self.reason else "")


def _verdict(answer: Answer, interrupt: WorkflowInterrupt | None) -> Verdict:
    if not answer.approved:
        return "expired" if answer.expired else "rejected"
    if interrupt.is_approval if interrupt else answer.value is None:
        is_corrected = interrupt and interrupt.tool_arguments is not None and isinstance(answer.value, dict)
        return "approved with changes" if is_corrected and answer.value else "approved"
    return "answered yes" if answer.value is True else "answered no" if answer.value is False else "answered"


def form_of(interrupt: WorkflowInterrupt) -> Form | None:
    refused = interrupt.metadata.get("refused") or {}
    problems = [FieldProblem(tuple(each["path"]), reworded(each["message"])) for each in refused.get("problems", ())]
    if (arguments := interrupt.tool_arguments) is not None:
        schema = interrupt.tool_schema or {"type": "object"}  # Release 0.1 stored none.
        can_change = schema.get("properties") != {}
        return Form(schema, problems, refused.get("value", arguments), corrects=True) if can_change else None
    if interrupt.schema is None or is_boolean(interrupt.schema):
        return None
    return Form(interrupt.schema, problems, refused.get("value"))


def is_boolean(schema: JsonValue) -> bool:
    """Whether it takes a yes or a no, and besides that at most null."""
    return _types(schema) - {"null"} == {"boolean"}


def _types(schema: JsonValue) -> set[str | None]:
    if not isinstance(schema, dict):
        return {None}
    if options := schema.get("anyOf"):
        return {kind for option in options for kind in _types(option)}
    kinds = schema.get("type")
    return set(kinds) if isinstance(kinds, list) else {kinds}


def title_of(interrupt: WorkflowInterrupt) -> str:
    step = interrupt.node_name
    # A question that is asked anew has the validator's error added to its reason. Its form shows that better.
    if reason := (interrupt.metadata.get("refused") or {}).get("reason", interrupt.reason):
        return str(reason)
    if interrupt.kind != "gate":
        return f"Step {step} asks: {interrupt.metadata.get('name', 'go on?')}"
    return f"Run step {step}?" if interrupt.phase == "before" else f"Accept the result of step {step}?"
