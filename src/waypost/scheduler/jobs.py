"""What the scheduler asks its driver to do, and what the driver reports back."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from waypost.definition.steps import WorkflowEdge
from waypost.history.calls import Ask, Entry
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Node, Reply
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue
from waypost.scheduler.tree import Place, Scope

# What kind of job, at which path, and which time round. It is the same after a reload.
JobKey: TypeAlias = tuple[Literal["step", "edges", "onward", "stop", "retry"], str, int]


class Execute(Struct):
    """Run a step's function or agent."""

    key: JobKey
    place: Place
    node: Node
    state: JsonObject
    input: JsonValue
    wakes: int | None = None  # If the step was suspended, the turn that it then had.
    again: bool = False  # It was in flight when the run was loaded.
    halted: bool = False  # It has been cancelled, and only finishes its calls that have an undo.


class CheckEdges(Struct):
    """Ask the conditions of these edges. The verdict has a bool for each, and the choice of a route."""

    key: JobKey
    place: Place
    state: JsonObject
    edges: list[tuple[WorkflowEdge, Place]]  # Each with its source.
    choose: bool = False  # Also call the `choose` of the route from `place`.


class CheckStop(Struct):
    """Ask a loop's stop condition about the lap that just ended."""

    key: JobKey
    scope: Scope
    state: JsonObject


class CheckRetry(Struct):
    """Ask a nested workflow's `retry_if` about its failure."""

    key: JobKey
    place: Place
    failure: WorkflowFailure


Job: TypeAlias = Execute | CheckEdges | CheckStop | CheckRetry


class Orders(Struct, gc=False):
    """What the driver is to do, once it has committed the ledger's changes."""

    start: list[Job]  # After a reload, it has some of these going already.
    stop: list[JobKey]
    idle: bool  # No job is left: only a timer, an answer or a signal can move the run.
    halt: Sequence[JobKey] = ()  # Steps that are cancelled, but for their calls that have an undo.


class Completed(Struct):
    output: JsonValue = None
    writes: JsonObject | None = None  # A value may be wrapped in `Replace`.
    replace_output: bool = False
    messages: list[JsonValue] | None = None  # New ones, for its history key.
    metadata: JsonObject | None = None
    usage: WorkflowUsage | None = None
    child_run_id: str | None = None
    reply: Reply | None = None
    skipped: bool = False  # Only an adapter says so.


class Failed(Struct):
    failure: WorkflowFailure
    retry: bool = False


class Refused(Struct):
    """A question of the step's was refused or expired, and the step did not catch that."""

    failure: WorkflowFailure


class Waiting(Struct):
    asks: list[Ask]
    spent_ms: int = 0


class Restarted(Struct):
    """A workflow function has called `continue_as_new`."""

    arguments: JsonObject


class Verdict(Struct):
    values: list[bool]
    choice: JsonValue = None


Outcome: TypeAlias = Completed | Failed | Refused | Waiting | Restarted

# An `Entry` may come many times from one job; anything else ends it.
Report: TypeAlias = tuple[JobKey, Outcome | Verdict | Entry]
