"""Tool calls that wait for a person, as questions of the step."""

import asyncio
from collections.abc import Callable

from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolCallPart, ToolDenied, ToolReturn
from pydantic_ai.exceptions import ToolFailed

from waypost.calls.context import current_step
from waypost.errors import WorkflowRejectedError
from waypost.history.values import JsonObject, to_json_object

_APPROVAL_SCHEMA: JsonObject = {
    "description": "Other arguments for the call, or nothing to approve it as it is.",
    "type": ["object", "boolean", "null"],
}


async def ask(requests: DeferredToolRequests, name: Callable[[str, str], str]) -> DeferredToolResults:
    """All of a response's calls are asked about together, and can be answered in any order."""
    execution, results = current_step().execution, DeferredToolResults()

    async def settle(call: ToolCallPart, *, approval: bool) -> None:
        shown: JsonObject = {"tool": call.tool_name, "arguments": call.args_as_dict()}
        if details := requests.metadata.get(call.tool_call_id):
            shown["details"] = details
        # It is answered by the interrupt's id and not the call's, which some providers use again.
        question = execution.question(
            name(call.tool_name, call.tool_call_id),
            to_json_object(shown, f"The call of tool {call.tool_name!r}"),
            reason=f"May the agent call {call.tool_name}?" if approval else f"What does {call.tool_name} return?",
            schema=_APPROVAL_SCHEMA if approval else None,
            metadata={"name": call.tool_name, "tool_call_id": call.tool_call_id, "approval": approval},
        )
        try:
            answer = await execution.on_loop(question)
        except WorkflowRejectedError as refusal:
            message = f"The call was refused: {refusal.reason}" if refusal.reason else "The call was refused."
            if approval:
                results.approvals[call.tool_call_id] = ToolDenied(message)
            else:
                results.calls[call.tool_call_id] = ToolFailed(message)
        else:
            if approval:
                edited = answer if isinstance(answer, dict) and answer else None
                results.approvals[call.tool_call_id] = ToolApproved(override_args=edited)
            else:
                results.calls[call.tool_call_id] = ToolReturn(answer)

    await asyncio.gather(
        *(settle(call, approval=True) for call in requests.approvals),
        *(settle(call, approval=False) for call in requests.calls),
    )
    return requests.build_results(approvals=results.approvals, calls=results.calls)
