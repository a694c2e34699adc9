"""A tool call that waits for a person, as a question of the step."""

from collections.abc import Callable
from dataclasses import dataclass

from waypost.calls.recording import Recording
from waypost.history.values import JsonObject, JsonValue, to_json_object

# Stored questions are matched by a hash that includes this. Were it changed, approved calls would be asked again.
_APPROVAL_SCHEMA: JsonObject = {
    "description": "Other arguments for the call, or nothing to approve it as it is.",
    "type": ["object", "boolean", "null"],
}


@dataclass(frozen=True)
class PendingCall:
    """Its questions raise `WorkflowRejectedError` if they are refused."""

    place: str
    tool: str
    call_id: str
    arguments: JsonValue
    details: object = None

    async def approval(
        self, schema: JsonObject | None, problems_of: Callable[[JsonObject], list[JsonObject]] = lambda _: []
    ) -> JsonObject | None:
        """Return the arguments if the person has corrected them. Without a `schema`, they cannot.

        `problems_of` makes the checks that JSON Schema cannot express, such as that of a field's own validator.
        """
        tool_schema = to_json_object(schema or {"properties": {}}, f"The schema of tool {self.tool!r}")
        about = {"approval": True, "tool_schema": tool_schema}
        while True:
            # A correction was merged into the model's arguments when it was given, so the answer has them all.
            answer = await self._ask(f"May the agent call {self.tool}?", _APPROVAL_SCHEMA, about)
            if not (isinstance(answer, dict) and answer):
                return None
            problems = problems_of(answer) if schema else [{"path": [], "message": "Its arguments cannot be changed."}]
            if not problems:
                return answer
            about = {**about, "refused": {"value": answer, "problems": problems}}

    async def result(self) -> JsonValue:
        """For a tool that a person stands in for."""
        return await self._ask(f"What does {self.tool} return?", None, {"approval": False})

    async def _ask(self, reason: str, schema: JsonObject | None, about: JsonObject) -> JsonValue:
        shown = {"tool": self.tool, "arguments": self.arguments, **({"details": self.details} if self.details else {})}
        # It is answered by the interrupt's id and not the call's, since some providers reuse theirs.
        return await Recording().ask(
            self.place,
            to_json_object(shown, f"The call of tool {self.tool!r}"),
            reason=reason,
            schema=schema,
            metadata={"name": self.tool, "tool_call_id": self.call_id, **about},
        )


def refusal_text(reason: str | None) -> str:
    """What the model is told."""
    return f"The call was refused: {reason}" if reason else "The call was refused."
