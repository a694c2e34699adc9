"""A whole run at once: as a snapshot, which is compact, and as a checkpoint, which is public."""

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from waypost.errors import ValidationError
from waypost.history import unknown_fields
from waypost.history.attachments import to_builtins
from waypost.history.checkpoint import RESERVED, WorkflowCheckpoint, WorkflowInterrupt, WorkflowNodeCheckpoint
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change, Event, Snapshot, StoredRun
from waypost.history.patch import diff, diff_member, patched
from waypost.history.paths import gate_id, is_undo, split_gate
from waypost.history.records import PENDING, Answer, Header, Node, Owner
from waypost.history.run import Run
from waypost.history.tables import clone, without_public
from waypost.history.values import JsonObject, JsonValue, copy

LEASE = "execution_lease"


def take_snapshot(run: Run, inherited: JsonObject | None = None) -> Snapshot:
    """With the state that it `inherited`, only what differs from that is stored, and `restore` needs it too."""
    snapshot = _without_values(run)
    latest = dict(inherited or {})
    for path, output in run.outputs.items():
        key = run.nodes[path].output_key or ""
        snapshot.outputs[path] = diff_member(latest, key, output)
        if key:
            latest[key] = output
    snapshot.state = {key: diff_member(latest, key, value) for key, value in run.state.items()}
    return snapshot


def restore(snapshot: Snapshot, inherited: JsonObject | None = None) -> Run:
    run = Run(*astuple(clone(snapshot.run)))
    latest = dict(inherited or {})
    for path, patch in snapshot.outputs.items():
        key = run.nodes[path].output_key or ""
        output = patched(latest.get(key), patch)
        run.outputs.add(path, output, key or None)
        if key:
            latest[key] = output
    run.state = {key: patched(latest.get(key), patch) for key, patch in snapshot.state.items()}
    return _with_views(run, snapshot)


def _without_values(run: Run) -> Snapshot:
    stored = clone(StoredRun(*astuple(run)[: len(StoredRun.__struct_fields__)]))
    stored.last = run.last and replace(
        run.last, state=None, output=None, effect=None, arguments=None, undos=None, inherited=None, base=None
    )
    snapshot = Snapshot(stored)
    snapshot.private = {path: diff(run.state, state) for path, state in run.private.items()}
    sharers: dict[int, list[str]] = {}
    for path, view in run.views.items():
        sharers.setdefault(id(view), []).append(path)
    snapshot.views = [(paths, diff(run.state, run.views[paths[0]])) for paths in sharers.values()]
    return snapshot


def _with_views(run: Run, snapshot: Snapshot) -> Run:
    run.private = {path: dict(patched(run.state, patch)) for path, patch in snapshot.private.items()}
    for paths, patch in snapshot.views:
        view = dict(patched(run.state, patch))
        run.views.update(dict.fromkeys(paths, view))
    return run


class _Reserved(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a checkpoint has no field for."""

    rest: Snapshot
    completed: list[str] = []
    later_interrupts: list[WorkflowInterrupt] = []


def checkpoint_id(run_id: str, sequence: int) -> str:
    return f"{run_id}@{sequence}"


def latest_id(run: Run) -> str:
    return run.given_id or checkpoint_id(run.run_id, run.sequence)


def to_checkpoint(run: Run) -> WorkflowCheckpoint:
    """The run's public form. It shares nothing with the run."""
    header = run.header
    interrupts = [copy_interrupt(interrupt) for interrupt in run.interrupts.values()]
    nodes = {name: PENDING for name in header.steps if "" not in run.laps and name not in run.visits} | run.nodes
    rest = without_public(run)
    rest.header = replace(header, metadata={})
    rest.nodes = {path: extra for path, node in run.nodes.items() if (extra := _unlisted(node)) != PENDING}
    reserved = _Reserved(_without_values(rest), list(run.outputs), interrupts[1:])
    metadata = copy(header.metadata) | {RESERVED: to_builtins(reserved)}
    if run.owner:
        metadata[LEASE] = msgspec.structs.asdict(run.owner)
    if transition := run.transition:
        transition.detail = copy(transition.detail)
    return WorkflowCheckpoint(
        latest_id(run),
        run.run_id,
        header.workflow_name,
        header.definition_version,
        header.definition_digest,
        sequence=run.sequence,
        schema_version=run.schema_version,
        status=run.status,
        session_id=header.session_id,
        parent_run_id=header.parent_run_id,
        idempotency_key=header.idempotency_key,
        state=copy(run.state),
        nodes={path: _node_checkpoint(run, path, node) for path, node in nodes.items()},
        edge_decisions=run.edges.copy(),
        ready_nodes=list(run.ready),
        pending_interrupt=interrupts[0] if interrupts else None,
        transition=transition,
        forked_from_run_id=header.forked_from_run_id,
        forked_from_checkpoint_id=header.forked_from_checkpoint_id,
        resume_values=copy(run.resume_values),
        created_at_ms=header.created_at_ms,
        updated_at_ms=run.updated_at_ms,
        metadata=metadata,
        migration_history=list(run.migrations),
    )


def copy_interrupt(interrupt: WorkflowInterrupt) -> WorkflowInterrupt:
    return msgspec.convert(to_builtins(interrupt), WorkflowInterrupt)


def _unlisted(node: Node) -> Node:
    """What a node's public form leaves out. `_node` puts the two together again."""
    return replace(
        node,
        status=PENDING.status,
        attempt=0,
        key=None,
        started_at_ms=None,
        finished_at_ms=None,
        child_run_id=None,
        metadata=None,
    )


def _node_checkpoint(run: Run, path: str, node: Node) -> WorkflowNodeCheckpoint:
    suspension: JsonValue = None
    if node.status == "suspended":
        suspension = {"waits": [msgspec.to_builtins(wait) for wait in node.waits]}
        for wait in node.waits:
            if wait.kind == "suspension" and wait.interrupt_id in run.interrupts:
                suspension = copy(run.interrupts[wait.interrupt_id].payload)
    return WorkflowNodeCheckpoint(
        path,
        node.status,
        node.attempt,
        node.key,
        node.child_run_id,
        copy(run.outputs.get(path)),
        node.failure.message if node.failure else None,
        node.started_at_ms,
        node.finished_at_ms,
        copy(node.metadata or {}),
        suspension,
    )


def from_checkpoint(checkpoint: WorkflowCheckpoint) -> Run:
    """The run that a checkpoint shows. It takes over the checkpoint's values."""
    try:
        return _from_checkpoint(checkpoint)
    except (msgspec.ValidationError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValidationError(
            f"The metadata of checkpoint {checkpoint.checkpoint_id} of run {checkpoint.run_id} is malformed, or from "
            f"a newer Waypost: {error!r}"
        ) from None


def _from_checkpoint(checkpoint: WorkflowCheckpoint) -> Run:
    metadata = dict(checkpoint.metadata)
    lease = metadata.pop(LEASE, None)
    if RESERVED in metadata:
        unknown_fields.check_value(metadata[RESERVED])
        reserved = msgspec.convert(metadata.pop(RESERVED), _Reserved)
    else:
        reserved = _adopted(checkpoint, metadata, lease)
    run = Run(*astuple(reserved.rest.run))
    run.header = replace(
        run.header,
        run_id=checkpoint.run_id,
        workflow_name=checkpoint.workflow_name,
        definition_version=checkpoint.definition_version,
        definition_digest=checkpoint.definition_digest,
        created_at_ms=checkpoint.created_at_ms,
        session_id=checkpoint.session_id,
        parent_run_id=checkpoint.parent_run_id,
        idempotency_key=checkpoint.idempotency_key,
        forked_from_run_id=checkpoint.forked_from_run_id,
        forked_from_checkpoint_id=checkpoint.forked_from_checkpoint_id,
        metadata=metadata,
    )
    run.sequence, run.status, run.updated_at_ms = checkpoint.sequence, checkpoint.status, checkpoint.updated_at_ms
    if checkpoint.checkpoint_id != checkpoint_id(run.run_id, run.sequence):
        run.given_id = checkpoint.checkpoint_id
    run.schema_version, run.migrations = checkpoint.schema_version, tuple(checkpoint.migration_history)
    run.state, run.edges = dict(checkpoint.state), dict(checkpoint.edge_decisions)
    run.ready, run.resume_values = dict.fromkeys(checkpoint.ready_nodes), dict(checkpoint.resume_values)
    run.nodes = {path: _node(run.nodes.get(path, PENDING), node) for path, node in checkpoint.nodes.items()}
    completed = {path: node.output for path, node in checkpoint.nodes.items() if node.status == "completed"}
    completed = {path: output for path, output in completed.items() if not is_undo(path)}
    run.completed = {path: None for path in reserved.completed if path in completed} | completed
    oldest = [checkpoint.pending_interrupt] if checkpoint.pending_interrupt else []
    run.interrupts = {each.interrupt_id: each for each in oldest + reserved.later_interrupts}
    if moved := checkpoint.transition:
        run.last = Change(moved.type, moved.node_name, run.sequence, moved.at_ms, moved.detail)
        run.trace = [Event(moved.type, moved.node_name, moved.to_status)]
    return _with_views(run, reserved.rest)


def _node(unlisted: Node, node: WorkflowNodeCheckpoint) -> Node:
    return replace(
        unlisted,
        status=node.status,
        attempt=node.attempt,
        key=node.idempotency_key,
        started_at_ms=node.started_at_ms,
        finished_at_ms=node.finished_at_ms,
        failure=unlisted.failure or (None if node.error is None else WorkflowFailure(node.error)),
        child_run_id=node.child_run_id,
        metadata=node.metadata or None,
    )


def _adopted(checkpoint: WorkflowCheckpoint, metadata: JsonObject, lease: JsonValue) -> _Reserved:
    """Fill in Waypost's part for a checkpoint written by hand or by `zhivex_ai.workflows`."""
    prompt = metadata.get("prompt")
    header = Header("", "", "", "", steps=tuple(checkpoint.nodes), prompt=prompt if type(prompt) is str else None)
    run = StoredRun(header)
    run.owner = msgspec.convert(lease, Owner | None)
    for gate in msgspec.convert(metadata.get("resolved_interrupts", []), list[str]):
        run.gates[gate] = gate
        run.answers[gate] = Answer(gate, split_gate(gate)[1])
    if asked := checkpoint.pending_interrupt:
        run.gates[gate_id(asked.phase, asked.node_name)] = asked.interrupt_id
    return _Reserved(Snapshot(run), msgspec.convert(metadata.get("completed_order", []), list[str]))
