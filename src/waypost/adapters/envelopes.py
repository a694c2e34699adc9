"""A step's request and its outcome, and their JSON forms."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

import msgspec

from waypost.errors import ValidationError
from waypost.history.attachments import digest_of, in_hand, revive
from waypost.history.values import JsonObject, JsonValue, check_count, printable, to_json

WORKFLOW_ADAPTER_SCHEMA_VERSION = 1

StepStatus: TypeAlias = Literal["completed", "failed", "suspended", "cancelled", "skipped"]

CURRENT = "workflow_current"  # In a request's metadata, once a retry or an upgrade has moved its step.
_KEY = "step_idempotency_key"
# In a request's metadata: it is sent a second time, now with the bytes of its attachments.
WITH_FILES = "workflow_with_attachments"

# In an envelope's JSON, this key of the metadata has the bytes of attachments that are in no store, in base64.
_ENCLOSED = "workflow_attachments"

# The levels that an envelope puts around a value do not count towards the value's own limit.
_WRAPPING_DEPTH = 8


class StepAddress(NamedTuple):
    definition_digest: str
    workflow_run_id: str
    node_id: str


@dataclass(frozen=True)
class _Envelope:
    _what: ClassVar[str]

    def to_dict(self) -> JsonObject:
        members = {member.name: getattr(self, member.name) for member in fields(self)}
        payload = self._copied(members | {_KEY: getattr(self, _KEY)})
        if enclosed := in_hand(revive(payload)):
            payload["metadata"][_ENCLOSED] = msgspec.to_builtins(enclosed)
        return payload

    def to_json(self) -> str:
        return msgspec.json.encode(self.to_dict()).decode()

    @classmethod
    def from_dict(cls, payload: Mapping[str, JsonValue]) -> Self:
        members = cls._copied(payload)
        # Check the version first: if a newer Waypost wrote this, that explains any unknown field.
        cls._check_version(members.get("schema_version"))
        if unknown := members.keys() - {member.name for member in fields(cls)} - {_KEY}:
            raise ValidationError(f"The {cls._what} has unknown fields: {sorted(unknown)}.")
        try:
            envelope = msgspec.convert(members, cls)
            enclosed = msgspec.convert(vars(envelope)["metadata"].pop(_ENCLOSED, {}), dict[str, bytes])
        except msgspec.ValidationError as error:
            raise ValidationError(f"The {cls._what} is malformed: {error}.") from None
        if members.get(_KEY) != getattr(envelope, _KEY):
            raise ValidationError(
                f"The {cls._what} has no {_KEY} that fits its digest, run, node and activation. Send it on unchanged."
            )
        if any(digest_of(data) != digest for digest, data in enclosed.items()):
            raise ValidationError(f"The {cls._what} has an attachment that does not match its digest.")
        if enclosed:
            revive(envelope, enclosed.get)
        return envelope

    @classmethod
    def from_json(cls, value: str | bytes) -> Self:
        try:
            payload = msgspec.json.decode(value)
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
            raise ValidationError(f"The {cls._what} is not JSON text: {error}.") from None
        return cls.from_dict(payload)

    @classmethod
    def _copied(cls, payload: object) -> JsonObject:
        members = to_json(payload, cls._what, max_bytes=math.inf, depth=-_WRAPPING_DEPTH)
        if not isinstance(members, dict):
            raise ValidationError(f"A {cls._what} must be a JSON object, not {type(payload).__name__}.")
        return members

    @classmethod
    def _check_version(cls, version: object) -> None:
        if type(version) is not int or version != WORKFLOW_ADAPTER_SCHEMA_VERSION:
            raise ValidationError(
                f"The {cls._what} has schema_version {version!r}, and this Waypost reads "
                f"{WORKFLOW_ADAPTER_SCHEMA_VERSION}. Use the same Waypost on the caller and the worker."
            )

    def _check_texts(self, *names: str) -> None:
        for name in names:
            text = getattr(self, name)
            if not isinstance(text, str) or not text.strip() or printable(text) != text:
                raise ValidationError(f"A {self._what} needs text for {name}; got {text!r}.")


@dataclass(frozen=True)
class WorkflowStepRequest(_Envelope):
    """All that an executor needs to run one step.

    `definition_digest`, `workflow_run_id` and `node_id` say where the step began. They stay through a retry of the run
    and an upgrade, because `step_idempotency_key` is derived from them. `current` says where the step is now.
    """

    _what: ClassVar[str] = "step request"

    workflow_name: str
    definition_version: str
    definition_digest: str
    workflow_run_id: str
    node_id: str
    executor_ref: str
    activation_index: int = 0
    attempt: int = 1
    state_revision: int = 0
    input: JsonValue = None
    state: dict[str, JsonValue] = field(default_factory=dict)
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    checkpoint_id: str | None = None
    correlation_ids: dict[str, str] = field(default_factory=dict)
    schema_version: int = WORKFLOW_ADAPTER_SCHEMA_VERSION

    def __post_init__(self) -> None:
        self._check_version(self.schema_version)
        self._check_texts("workflow_name", "definition_version", "definition_digest")
        self._check_texts("workflow_run_id", "node_id", "executor_ref")
        check_count(self.activation_index, "activation_index", least=0)
        check_count(self.attempt, "attempt")
        check_count(self.state_revision, "state_revision", least=0)

    @property
    def current(self) -> StepAddress:
        match self.metadata.get(CURRENT):
            case [str(digest), str(run_id), str(node_id)]:
                return StepAddress(digest, run_id, node_id)
        return StepAddress(self.definition_digest, self.workflow_run_id, self.node_id)

    @property
    def step_idempotency_key(self) -> str:
        """The same for every attempt and resumption of this step, also in a retried or upgraded run."""
        identity = [self.definition_digest, self.workflow_run_id, self.node_id, self.activation_index]
        return "wfstep_" + hashlib.sha256(msgspec.json.encode(identity)).hexdigest()


@dataclass(frozen=True)
class WorkflowStepOutcome(_Envelope):
    """How one step ended, or why it waits. Make one with `for_request`."""

    _what: ClassVar[str] = "step outcome"

    workflow_run_id: str
    node_id: str
    activation_index: int
    step_idempotency_key: str
    status: StepStatus
    output: JsonValue = None
    state_patch: dict[str, JsonValue] = field(default_factory=dict)
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    error: dict[str, JsonValue] | None = None
    suspension: dict[str, JsonValue] | None = None
    child_run_id: str | None = None
    schema_version: int = WORKFLOW_ADAPTER_SCHEMA_VERSION

    def __post_init__(self) -> None:
        self._check_version(self.schema_version)
        self._check_texts("workflow_run_id", "node_id", _KEY)
        check_count(self.activation_index, "activation_index", least=0)
        self._check_type("status", StepStatus)
        self._check_type("state_patch", JsonObject)
        self._check_type("metadata", JsonObject)
        self._check_type("child_run_id", str | None)
        for name, status in ("error", "failed"), ("suspension", "suspended"):
            self._check_type(name, JsonObject | None)
            if (getattr(self, name) is not None) != (self.status == status):
                raise ValidationError(
                    f"The outcome of step {self.node_id!r} is {self.status}: "
                    f"every {status} outcome has `{name}`, and no other does."
                )
        if self.error is not None and not isinstance(self.error.get("message"), str):
            raise ValidationError(f"The error of step {self.node_id!r} needs a `message` that is a string.")

    def _check_type(self, name: str, kind: object) -> None:
        try:
            msgspec.convert(getattr(self, name), kind)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ValidationError(f"The outcome of step {self.node_id!r} has a bad {name}: {error}.") from None

    @classmethod
    def for_request(
        cls,
        request: WorkflowStepRequest,
        *,
        status: StepStatus,
        output: JsonValue = None,
        state_patch: Mapping[str, JsonValue] | None = None,
        metadata: Mapping[str, JsonValue] | None = None,
        error: Mapping[str, JsonValue] | None = None,
        suspension: Mapping[str, JsonValue] | None = None,
        child_run_id: str | None = None,
    ) -> Self:
        return cls(
            request.workflow_run_id,
            request.node_id,
            request.activation_index,
            request.step_idempotency_key,
            status,
            output,
            _as_dict({} if state_patch is None else state_patch),
            _as_dict({} if metadata is None else metadata),
            _as_dict(error),
            _as_dict(suspension),
            child_run_id,
        )

    def check_answers(self, request: WorkflowStepRequest) -> None:
        """Refuse to take this outcome for that of another step."""
        for name in ("workflow_run_id", "node_id", "activation_index", _KEY):
            if getattr(self, name) != getattr(request, name):
                raise ValidationError(
                    f"Step {request.node_id!r} of run {request.workflow_run_id} got the outcome of another "
                    f"step: its {name} is {getattr(self, name)!r}, not {getattr(request, name)!r}. "
                    "Answer with WorkflowStepOutcome.for_request(request, ...)."
                )


def _as_dict(value: object) -> JsonValue:
    """Anything but a mapping passes unchanged, so that the outcome's own check refuses it by its field's name."""
    return dict(value) if isinstance(value, Mapping) else value
