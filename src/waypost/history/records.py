"""The small, immutable records that a run is made of. Their fields are the stored format."""

from typing import Literal

from msgspec import Struct, field

from waypost.history.checkpoint import WorkflowNodeStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue


class Undoable(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """All that it takes to finish a call of a task, or to undo it, without the code that made it."""

    name: str
    origin: str  # Its function, as `module:name`.
    arguments: JsonObject


class Start(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """What is known of a call or a wait when it begins."""

    preview: str = ""  # Of its arguments.
    follows: tuple[str, ...] = ()  # The records of the failures that the code went on from with this call.
    aside: bool = False  # It was made by another asyncio task than the function's own.
    anew: bool = False  # A question, asked in place of one with another payload.
    undo: Undoable | None = None


class Wait(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a step waits for. It ends when the step has an outcome on record under this name and hash."""

    kind: Literal[
        "question", "budget", "suspension", "changed", "sleep", "deadline", "signal", "child", "undo", "limit"
    ]
    name: str
    hash: str = ""
    due_at_ms: int | None = None
    interrupt_id: str | None = None
    signal: str | None = None
    child: str | None = None  # The run whose end it waits for.
    start: Start | None = None  # With this, the wait also has an open record.
    found_by: str | None = None  # The owner that last found the code changed.
    limits: tuple[str, ...] = ()  # The names of those at which it waits.


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A call or a wait inside a step, kept so that the step can run again without repeating it. See `calls.py`."""

    hash: str = ""  # Of its arguments.

    # Its outcome.
    value: JsonValue = None
    failure: WorkflowFailure | None = None
    raised: str | None = None  # The failure's classes, as `module:name`, separated by spaces.
    per_attempt: bool = False  # The step's next attempt makes it again. So it is with every failure, at first.
    refusal: Literal["rejected", "expired"] | None = None
    caught: bool = False  # The step was told of the refusal, and went on.
    reason: str | None = None
    by: str | None = None
    at_ms: int = field(default=0, name="at")  # When a wait ended.

    # How far it is. Format 1 has only records of outcomes, with none of these.
    start: Start | None = None
    open: bool = False  # It has begun, and has no outcome yet.
    tries: int = 0  # How many attempts of an open call have failed. `failure` is the last one's.
    order: int = 0  # Its place among the outcomes that its function has had, from 1, unless it had no rival.
    abandoned: bool = False  # The code gave up on it,
    waited_ms: int = 0  # after this long.
    optional: bool = False  # The code may pass over it.
    undone: bool = False  # It, or a call inside it, came to nothing and is undone. So no retry may replay it.
    has_calls: bool = False  # It has an undo, and that replaces the undos of the calls inside it.

    @property
    def has_undo(self) -> bool:
        return self.start is not None and self.start.undo is not None

    @property
    def may_be_passed(self) -> bool:
        return self.optional or (self.start is not None and self.start.anew)

    @property
    def is_redo(self) -> bool:
        """Whether a retry or a fork has opened it, to be made again if the code comes to it."""
        return self.open and self.optional and not self.abandoned


class Mark(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """New values for some fields of a record."""

    name: str
    order: int | None = None
    abandoned: bool | None = None
    waited_ms: int | None = None
    optional: bool | None = None
    per_attempt: bool | None = None
    caught: bool | None = None
    undone: bool | None = None


class Reply(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What an agent gave beside its output."""

    agent_name: str | None = None
    text: str | None = None  # None where the output says the same.


class Node(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One step at one place in a run: a lap or an item has its own."""

    status: WorkflowNodeStatus = "pending"
    attempt: int = 0
    key: str | None = None
    turn: int = 0  # The sequence of its latest start or end, so that a result from an earlier one is dropped.
    started_at_ms: int | None = field(default=None, name="from")
    finished_at_ms: int | None = field(default=None, name="to")
    output_key: str | None = None  # The state key whose value the output shares.
    failure: WorkflowFailure | None = None
    handled: bool = False
    due_at_ms: int | None = None  # The end of a backoff, or a nested workflow's deadline.
    spent_ms: int = 0  # Of this attempt's timeout, before it was suspended.
    waits: tuple[Wait, ...] = ()
    child_run_id: str | None = None
    reply: Reply | None = None
    metadata: JsonObject | None = None
    input: JsonValue = None  # A nested workflow's, for its steps that have none of their own.

    @property
    def done(self) -> bool:
        """Whether a retry or a fork leaves it as it is."""
        return self.status == "completed" or self.handled


PENDING = Node()


class Answer(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    interrupt_id: str
    path: str
    approved: bool = True
    expired: bool = False
    value: JsonValue = None
    reason: str | None = None
    by: str | None = None


class Signal(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    at_ms: int
    value: JsonValue = None
    key: str | None = None


class Owner(Struct, frozen=True, forbid_unknown_fields=True):
    """The public half of a lease."""

    owner_id: str
    fencing_token: int


class Origin(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Where a step stood when it began, before any retry or upgrade. Its key on an engine derives from this."""

    definition_digest: str
    run_id: str
    path: str


class Shed(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """Of a loop's laps or a step's visits, a working run lacks all up to `through`, except those `kept`."""

    through: int
    kept: tuple[int, ...] = ()  # Latest first.


class StartingCall(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where in its parent a child run was started."""

    path: str
    call: str
    generation: int = 0  # How often the step had continued as new.


class Header(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a run is given when it starts."""

    run_id: str
    workflow_name: str
    definition_version: str
    definition_digest: str
    created_at_ms: int | None = None
    steps: tuple[str, ...] = ()
    prompt: str | list[JsonValue] | None = None
    first_state: str | None = None  # A fingerprint, to tell a repeated start from another.
    session_id: str | None = None
    parent_run_id: str | None = None
    idempotency_key: str | None = None
    thread_id: str | None = None
    forked_from_run_id: str | None = None
    forked_from_checkpoint_id: str | None = None
    metadata: JsonObject = {}
    tie: Literal["attached", "detached"] | None = None  # To a parent that started it with `ctx.start`.
    started_by: StartingCall | None = None
    priority: int = 0
    tenant: str | None = None
    timeout_ms: int | None = None
    deadline_ms: int | None = None  # When that timeout cancels it.
    again: tuple[str, ...] = ()  # The calls that a retry was told to try again.


class Effect(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A record on its way into a run, with what it consumed."""

    name: str
    record: Record
    usage: WorkflowUsage | None = None
    tries_again: bool = False  # An attempt of the call has failed, so the failures inside it are opened.
