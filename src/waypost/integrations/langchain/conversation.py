"""One run of a LangChain agent, as its hooks share it."""

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool

from waypost.errors import ValidationError
from waypost.integrations.recorder.dialogue import Dialogue, current_scope
from waypost.integrations.recorder.records import Spot


class Conversation(Dialogue):
    def __init__(self, tools: dict[str, BaseTool]) -> None:
        super().__init__()
        self.tools = tools
        self.is_on_threads = False  # Its graph is run by `invoke`.
        self.instructions: str | None = None  # Those of the last request.
        self.calls: list[ToolCall] = []  # Those of the last response that had any.

    def spot_of(self, call: ToolCall) -> Spot:
        return Spot(self.turn, call["name"], call["id"] or "")


def current_conversation(*, in_graph: bool) -> Conversation | None:
    """None inside a tool, whose own record covers all that it does."""
    scope = current_scope()
    if scope and scope.dialogue is None and in_graph:
        raise ValidationError(
            "Only an agent of create_agent can be recorded, and only through ainvoke, or invoke in a plain function. "
            "For its tokens, stream the workflow."
        )
    return scope.dialogue if scope and isinstance(scope.dialogue, Conversation) and scope.dialogue.is_here else None
