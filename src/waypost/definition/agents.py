"""What Waypost needs of an agent and its surroundings. It has no model clients of its own."""

import copy
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from waypost.calls.context import WorkflowFunctionContext
from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.values import JsonValue


@dataclass(slots=True)
class AgentRunResult:
    """An agent's reply. The step's output is `output`, or else `text`."""

    text: str
    output: JsonValue = None
    run_id: str | None = None
    agent_name: str | None = None
    usage: Any = None  # A WorkflowUsage, or a mapping or object with its fields.


@runtime_checkable
class Agent(Protocol):
    @property
    def name(self) -> str: ...

    async def respond(self, context: WorkflowFunctionContext) -> AgentRunResult: ...


class AgentLibrary(NamedTuple):
    """A library whose agents are steps as they are. All is by name, so that only its users import it."""

    package: str
    agent_class: str
    integration: str  # The module with `run_step(step, context, types)` and `stopped_turn(input, records)`.


AGENT_LIBRARIES = [
    AgentLibrary("pydantic_ai", "AbstractAgent", "waypost.integrations.pydantic_ai"),
    AgentLibrary("agents", "Agent", "waypost.integrations.openai_agents"),
    AgentLibrary("langgraph", "CompiledStateGraph", "waypost.integrations.langchain"),
]


def library_of(candidate: object) -> AgentLibrary | None:
    origins = {(base.__module__.partition(".")[0], base.__name__) for base in type(candidate).__mro__}
    return next((each for each in AGENT_LIBRARIES if (each.package, each.agent_class) in origins), None)


def new_session_id() -> str:
    return f"session_{secrets.token_hex(6)}"


@dataclass(slots=True)
class AgentSession:
    """Gives a run its first state. The result's session has the last."""

    id: str = field(default_factory=new_session_id)
    state: dict[str, JsonValue] = field(default_factory=dict)
    metadata: dict[str, JsonValue] = field(default_factory=dict)


@dataclass(slots=True)
class AgentRunState:
    """A run's summary."""

    run_id: str
    status: WorkflowRunStatus = "running"
    steps: list[dict[str, JsonValue]] = field(default_factory=list)
    child_runs: list[str] = field(default_factory=list)
    output_text: str = ""
    error: str | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    cancellation_reason: str | None = None


class AgentRunStore(Protocol):
    """Gets a run's summary whenever the run stops."""

    async def load(self, run_id: str) -> AgentRunState | None: ...

    async def save(self, state: AgentRunState) -> None: ...


class InMemoryAgentRunStore:
    def __init__(self) -> None:
        self._states: dict[str, AgentRunState] = {}

    async def load(self, run_id: str) -> AgentRunState | None:
        return copy.deepcopy(self._states.get(run_id))

    async def save(self, state: AgentRunState) -> None:
        self._states[state.run_id] = copy.deepcopy(state)


class AgentSpan(Protocol):
    def end(self, *, attributes: Mapping[str, Any] | None = None, error: BaseException | None = None) -> None: ...


class AgentObserver(Protocol):
    def start_span(self, name: str, attributes: Mapping[str, Any] | None = None) -> AgentSpan: ...
