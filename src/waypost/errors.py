"""Every error that Waypost raises on purpose."""


class WaypostError(Exception):
    """The base of Waypost's errors."""


class ValidationError(WaypostError):
    """The call, the definition or the value is wrong, and trying again will not help."""


class WorkflowConflictError(ValidationError):
    """Someone else holds, or has already changed, what the call needs."""

    def __init__(self, message: str, *, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class WorkflowLeaseLostError(WorkflowConflictError):
    """Another owner has taken the run over."""


class WorkflowDefinitionMismatchError(ValidationError):
    """The run was started by another definition of the workflow."""


class WorkflowInterruptError(ValidationError):
    """The answer does not fit an open interrupt."""


class WorkflowRunNotFoundError(ValidationError):
    """The store has no such run or checkpoint."""


class WorkflowStoreError(WaypostError):
    """The store cannot be opened, read or written."""


class WorkflowRejectedError(WaypostError):
    """A step's question was refused. Uncaught, it cancels the step and all that follows it."""

    def __init__(self, message: str, *, reason: str | None = None, by: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.by = by


class WorkflowTimeoutError(WaypostError):
    """A wait missed its deadline. Uncaught in the step whose question or signal it was, it acts as a refusal."""


class WorkflowStepError(WaypostError):
    """A failure that was read from a record, so that the original exception is not at hand."""

    def __init__(
        self, message: str, *, type: str = "Exception", traceback: str | None = None, permanent: bool = False
    ) -> None:
        super().__init__(message)
        self.type = type
        self.traceback = traceback
        self.permanent = permanent


class RecordedValidationError(WorkflowStepError, ValidationError):
    """A `ValidationError` that was read from a record. It is caught as either."""


class WorkflowRunError(WaypostError):
    """What `raise_for_status` raises for a failed or cancelled run."""

    def __init__(self, message: str, *, run_id: str = "", status: str = "failed") -> None:
        super().__init__(message)
        self.run_id = run_id
        self.status = status


class WorkflowEngineError(WaypostError):
    """The engine that runs the steps cannot be reached. The run is left ready to continue."""
