"""Every transition that a run can make, with the fields of `Change` that it sets.

The names are stored and public. Any transition may also have a `path`, a `detail` and a `backend`.
"""

FIELDS: dict[str, frozenset[str]] = {}


def _transition(name: str, fields: str = "") -> str:
    FIELDS[name] = frozenset(fields.split())
    return name


_OPENING = "base status due_at_ms owner span inherits inherited"
_SUSPENDING = "nodes status due_at_ms released"
_TAKING = "owner span takeovers status nodes interrupts"
_ENDING = "status failure released nodes interrupts"

# A run begins. Its first change holds all of it.
START = _transition("workflow-start", _OPENING)
FORK = _transition("workflow-fork", _OPENING)
RETRY = _transition("workflow-retry", _OPENING)
THREAD_JOINED = _transition("workflow-thread-joined", "inherits inherited state")

# A step moves. When it ends, whatever is still open inside it ends too.
STEP_START = _transition("workflow-step-start", "node space view fix_items item laps nodes interrupts waits undos")
STEP_FINISH = _transition("workflow-step-finish", "node space state output shares usage nodes interrupts undos")
STEP_RETRY = _transition(
    "workflow-step-retry", "node nodes interrupts edges drop_views drop_gates regates backtrack undos"
)
STEP_SKIPPED = _transition("workflow-step-skipped", "node nodes interrupts undos")
STEP_SUSPENDED = _transition("workflow-step-suspended", "node nodes interrupts waits")
STEP_CANCELLED = _transition("workflow-step-cancelled", "node nodes interrupts undos")

# The run finds its way.
EDGE_DECISIONS = _transition("workflow-edge-decisions", "edges ready hop")
LOOP_LAP = _transition("workflow-loop-lap", "laps")

# Inside a step, a call or a wait begins, something more is learnt of one, or a workflow function starts over.
CALL_START = _transition("workflow-call-start", "effect")
WAIT_START = _transition("workflow-wait-start", "waits interrupts")
CALL_MARKED = _transition("workflow-call-marked", "mark waits interrupts")
CONTINUED = _transition("workflow-continued-as-new", "node space state view arguments waits interrupts")

# A step gets a record to replay: of a call, of a timer that is due, or of a signal that it takes.
EFFECT = _transition("workflow-effect", "effect")
TIMER = _transition("workflow-timer", "effect")
SIGNAL_RECEIVED = _transition("workflow-signal-received", "effect consumed")

# A question opens, which also suspends a run that has nothing else to do. An answer or a signal arrives.
INTERRUPT = _transition("workflow-interrupt", f"node interrupts waits undos {_SUSPENDING}")
RESUME = _transition("workflow-resume", "answer interrupts effect budget space state status")
SIGNAL = _transition("workflow-signal", "signal status")

# The end of a child that it waits for, or room at a limit, wakes a suspended run.
CHILD_ENDED = _transition("workflow-child-ended", "status")
LIMIT_READY = _transition("workflow-limit-ready", "status effect")

# An owner lets go. Another takes the run, or takes it from an owner that died.
SUSPENDED = _transition("workflow-suspended", _SUSPENDING)
RELEASED = _transition("workflow-released", "released")
CLAIMED = _transition("workflow-claimed", _TAKING)
RECOVERED = _transition("workflow-recovered", _TAKING)

# The run is replaced as a whole. A checkpoint from outside that names its own transition keeps that name.
UPGRADE = _transition("workflow-upgrade", "base status released")
SCHEMA_MIGRATED = _transition("workflow-checkpoint-schema-migrated", "document")
CHECKPOINT = _transition("workflow-checkpoint", "base document")

# The run stops, to undo its work before it ends. Some work becomes due, or a person has decided about it.
UNDOING = _transition("workflow-undoing", "ending status nodes interrupts")
UNDO_MARKED = _transition("workflow-undo-marked", "undos disowned nodes interrupts")

# The run ends.
FINISH = _transition("workflow-finish", _ENDING)
CANCELLED = _transition("workflow-cancelled", _ENDING)

OF_STEPS = frozenset({STEP_START, STEP_FINISH, STEP_RETRY, STEP_SKIPPED, STEP_SUSPENDED, STEP_CANCELLED})


def label(name: str) -> str:
    """As it is shown to people, such as `step-start`."""
    return name.removeprefix("workflow-")
