"""An open interrupt as it is put to a person, alike at the command line and in the inspector."""

from dataclasses import dataclass, fields
from typing import Literal, Self

from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.values import JsonValue


@dataclass(slots=True, kw_only=True)
class Question(WorkflowInterrupt):
    """An open interrupt, with its wording and the kind of answer that it `wants`."""

    title: str
    wants: Literal["approval", "boolean", "value"]

    @classmethod
    def of(cls, interrupt: WorkflowInterrupt) -> Self:
        return cls(
            *(getattr(interrupt, each.name) for each in fields(WorkflowInterrupt)),
            title=title_of(interrupt),
            wants="approval" if interrupt.is_approval else "boolean" if is_boolean(interrupt.schema) else "value",
        )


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
    if interrupt.reason:
        return interrupt.reason
    if interrupt.kind != "gate":
        return f"Step {step} asks: {interrupt.metadata.get('name', 'go on?')}"
    return f"Run step {step}?" if interrupt.phase == "before" else f"Accept the result of step {step}?"
