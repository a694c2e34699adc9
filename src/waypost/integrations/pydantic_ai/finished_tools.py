"""Stand-ins for tools that were called and are no longer offered, so that their calls can be replayed.

A turn that has such a call is replayed too, so no model ever hears of a stand-in.
"""

from typing import Any

from pydantic_ai import AbstractToolset, CombinedToolset, FunctionToolset, RunContext, Tool
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import DynamicToolset, ToolsetTool

from waypost.calls.recording import Recording
from waypost.integrations.recorder.records import Recorder


def with_finished_tools(toolset: AbstractToolset[Any], recorder: Recorder) -> AbstractToolset[Any]:
    def stand_ins(ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return FunctionToolset([_stand_in(*each) for each in recorder.finished_tools(ctx.run_step).items()])

    return _LastFirst([DynamicToolset(stand_ins), toolset]) if Recording().has_records else toolset


def _stand_in(name: str, was_approved: bool) -> Tool[Any]:
    async def never_called(**arguments: Any) -> None:
        raise ToolFailed("This tool is no longer offered.")

    tool: Tool[Any] = Tool.from_schema(never_called, name, None, {"type": "object"})
    tool.requires_approval = was_approved
    return tool


class _LastFirst(CombinedToolset[Any]):
    """Two tools of one name are no conflict here: the second toolset's is taken."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        spare, offered = [await CombinedToolset([each]).get_tools(ctx) for each in self.toolsets]
        return offered | {name: tool for name, tool in spare.items() if name not in offered}
