"""The rule of approvals: once a question has been asked, what it guards runs only on its approval.

A question is a gate, or one that a step asks itself. It guards all that follows its step, and all that follows
the workflows around that step. The scheduler asks `Gates` before a step begins and before it lets anything follow
one, and nothing else decides.

Usually a step cannot end before its questions are answered. But it can fail, or a sibling's failure can end the
workflow around it, and an error policy may then go on. So the step that ends takes over all the unapproved
questions in it, as its node's `waits`. They stay open, and only the error's handlers run until all are approved.
A fork or a retry does not have its source's open questions, so there one gate after the step stands in for them.
"""

import dataclasses
import enum
from typing import Literal

from msgspec.structs import replace

from waypost.definition.plan import Vertex
from waypost.definition.steps import WorkflowGate
from waypost.history import transitions
from waypost.history.calls import is_uncaught_refusal, uncaught_refusals
from waypost.history.checkpoint import WorkflowInterruptPhase
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.paths import (
    around,
    gate_id,
    indexed,
    inside,
    is_undo,
    made_within,
    record_kind,
    record_label,
    split_gate,
)
from waypost.history.records import PENDING, Answer, Node, Wait
from waypost.history.run import Run
from waypost.history.values import JsonObject
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.timers import Timers
from waypost.scheduler.tree import Place, Scope, Tour
from waypost.scheduler.waits import expire_if_due, withdrawn


class Approval(enum.Enum):
    GIVEN = enum.auto()  # Or none is needed.
    AWAITED = enum.auto()
    REFUSED = enum.auto()


class Gates:
    def __init__(self, ledger: Ledger, deadlines: Timers) -> None:
        self._ledger = ledger
        self._run = ledger.run
        self._deadlines = deadlines

    def before(self, place: Place) -> Approval:
        """Whether the step may begin. Its gate asks if it has not yet."""
        if place.visit and (approval := self._past_max_visits(place, place.visit)) is not Approval.GIVEN:
            return approval
        gate = place.vertex.before
        return Approval.GIVEN if gate is None else self._consult(place, "before", gate)

    def _past_max_visits(self, place: Place, visit: int) -> Approval:
        run, limit, name = self._run, place.scope.plan.max_visits, place.vertex.step.name
        if gate_id("visits", place.path) not in run.gates:
            refused_before = run.gates and refused_to_go_on(run, indexed(place.scope.prefix + name, visit - 1))
            if (visit % limit and not refused_before) or run.nodes.get(place.path, PENDING).attempt:
                return Approval.GIVEN
        reason = f"Step {name!r} is due for visit {visit}, and max_visits is {limit}. Go on?"
        return self._consult(place, "visits", WorkflowGate(reason))

    def after(self, place: Place, node: Node) -> Approval:
        """Whether anything may follow a step that has ended."""
        gate = self.gate_after(place)
        if node.waits:
            found = {self._look_up(place, wait.interrupt_id) for wait in node.waits}
            for approval in (Approval.REFUSED, Approval.AWAITED):
                if approval in found:
                    return approval
            if gate is None and None in found:
                gate = _stand_in(place)
        return Approval.GIVEN if gate is None else self._consult(place, "after", gate)

    def gate_after(self, place: Place) -> WorkflowGate | None:
        """The gate on the step's result. It holds the step's error handlers too."""
        vertex = place.vertex
        if place.fan:
            return None
        if vertex.after is None and vertex.plan and place.path in self._run.regates:
            return vertex.plan.gates_as_one
        return vertex.after

    def _consult(self, place: Place, which: Literal["before", "after", "visits"], gate: WorkflowGate) -> Approval:
        run = self._run
        while (approval := self._look_up(place, run.gates.get(gate_id(which, place.path)))) is None:
            state = run.space(place.scope.space)
            shown = {key: state.get(key) for key in gate.show} or None
            about: JsonObject = {"kind": "visits" if which == "visits" else "gate"}
            phase: WorkflowInterruptPhase = "after" if which == "after" else "before"
            asked = self._ledger.interrupt(place.path, gate.reason, shown, about, gate.timeout_ms, phase)
            detail = {"interrupt_id": asked.interrupt_id, "phase": phase}
            self._ledger.add(
                Change(transitions.INTERRUPT, place.path, detail=detail, interrupts={asked.interrupt_id: asked})
            )
        return approval

    def _look_up(self, place: Place, interrupt_id: str | None) -> Approval | None:
        """None for a question that this run has not asked, or has withdrawn."""
        run = self._run
        interrupt = run.interrupts.get(interrupt_id or "")
        if interrupt and not expire_if_due(self._ledger, interrupt):
            if interrupt.deadline_ms is not None:
                self._deadlines.set(place, interrupt.deadline_ms)
            return Approval.AWAITED
        if answer := run.answers.get(interrupt_id or ""):
            return Approval.GIVEN if answer.approved else Approval.REFUSED
        return None


def _stand_in(place: Place) -> WorkflowGate:
    inner = place.vertex.plan.gates_as_one if place.vertex.plan else WorkflowGate()
    return dataclasses.replace(inner, reason=f"Step {place.path!r} ended before its question was approved. Go on?")


def gated_steps(run: Run) -> set[str]:
    """The nested workflows, maps and items in which a gate has asked."""
    return {outer for which, path in map(split_gate, run.gates) if which != "visits" for outer in around(path)}


def refusal_at(run: Run, which: str, path: str) -> Answer | None:
    answer = run.answers.get(run.gates.get(gate_id(which, path), ""))
    return None if answer is None or answer.approved else answer


def refused_to_go_on(run: Run, visit: str) -> bool:
    """Whether `max_visits` has stopped it. That takes no `on_reject` edge, which could lead round again."""
    return refusal_at(run, "visits", visit) is not None


def was_refused_budget(run: Run, path: str) -> bool:
    """Whether that has stopped the step, or one inside it. It stands for the whole run, so no handler can mend it."""
    return run.budget_refusal is not None and any(
        (record_kind(name), record_label(name)) == ("pause", "budget")
        for step, records in run.records.items()
        if (step == path or inside(step, path)) and not is_undo(step)
        for name in uncaught_refusals(records)
    )


def is_handled(run: Run, prefix: str, refused: Vertex) -> bool:
    """Whether the refusal of a step that is on no cycle has taken an `on_reject` edge."""
    return any(run.edges.get(prefix + edge.id) for edge in refused.on_reject)


def has_unhandled_rejection(run: Run, scope: Scope) -> bool:
    steps = (scope.plan.vertices[name] for name in scope.rejected)
    return any(not (vertex.cycle or is_handled(run, scope.prefix, vertex)) for vertex in steps)


def hand_over(run: Run, place: Place, change: Change) -> None:
    """`change` ends an attempt of the step. Have its node take over the questions in it, or else withdraw them."""
    assert change.node is not None
    status, questions = change.node.status, _unapproved_questions(run, place)
    if status == "failed":
        questions += _withdrawn_questions(run, place)
    # A workflow that completes has had every approval that it needed. What is left is from an earlier attempt.
    needless = status == "cancelled" or (status == "completed" and place.body is not None)
    if needless or not (status == "pending" or _guards_anything(place)):
        change.interrupts = withdrawn(run, questions)
    elif questions:
        change.node = replace(change.node, waits=questions)


def keep_through_restart(run: Run, change: Change) -> None:
    """`change` restarts steps in a nested workflow. Their questions stay open, unless it outdates what they show."""
    nodes, stale = change.nodes or {}, set(change.drop_views)
    outdated = [run.gates[gate] for gate in change.drop_gates]
    for path, node in nodes.items():
        questions = tuple(wait for wait in run.nodes[path].waits if wait.interrupt_id in run.interrupts)
        if path in stale:
            outdated += [wait.interrupt_id for wait in questions if wait.interrupt_id]
        elif questions and node.status == "pending":
            nodes[path] = replace(node, waits=questions)
    change.interrupts = {key: None for key in outdated if key in run.interrupts} or None


def _unapproved_questions(run: Run, place: Place) -> tuple[Wait, ...]:
    """What the step, or any unsettled step inside it, has asked and has no approval for."""
    waits = list(run.nodes.get(place.path, PENDING).waits)
    for inner in place.contents():
        gates = (gate_id(which, inner.path) for which in ("visits", "before", "after"))
        waits += [Wait("question", gate, interrupt_id=run.gates[gate]) for gate in gates if gate in run.gates]
        waits += run.nodes.get(inner.path, PENDING).waits
    # A handler makes up for a refusal only if its workflow completes. Else a gate must stand in for that approval.
    for each in (place, *place.contents()):
        if isinstance(each.body, Scope | Tour):
            names = each.body.rejected if isinstance(each.body, Scope) else each.body.refusals
            waits += [Wait("question", name) for name in names]
    asked = {wait.interrupt_id or wait.name: wait for wait in waits if wait.interrupt_id or wait.kind == "question"}
    return tuple(wait for key, wait in asked.items() if not (key in run.answers and run.answers[key].approved))


def _withdrawn_questions(run: Run, place: Place) -> tuple[Wait, ...]:
    """Code may withdraw its question and go on without it. If it fails instead, a gate must stand in for that."""
    paths = [place.path, *(inner.path for inner in place.contents())]
    return tuple(
        Wait("question", name)
        for path in paths
        for name, record in run.records.get(path, {}).items()
        if record.abandoned and record_kind(name) == "ask"
    )


def _guards_anything(place: Place) -> bool:
    """Whether anything but an error's handler can follow the step. If not, its questions end with it."""
    return any(
        outer.scope.plan.loop or any(not edge.on_error for edge in outer.vertex.outgoing) for outer in place.lineage()
    )


def uncaught_refusal(run: Run, path: str) -> WorkflowFailure | None:
    """A refusal or a missed deadline that the step has not gone on from. However the step ends, it is cancelled."""
    records = run.records.get(path, {})
    for name, record in records.items():
        if is_uncaught_refusal(record):
            if any(made_within(name, other) and not outer.open for other, outer in records.items()):
                continue  # The call that it was made in raises it to its own caller.
            if record.refusal == "expired":
                return WorkflowFailure(f"A wait of step {path!r} passed its deadline.", "WorkflowTimeoutError")
            by, why = f" by {record.by}" if record.by else "", f": {record.reason}" if record.reason else "."
            return WorkflowFailure(f"A question of step {path!r} was refused{by}{why}", "WorkflowRejectedError")
    return None


def has_refusal_inside(run: Run, container: Place) -> bool:
    places = (container, *container.contents())
    return any(place.body.refused if place.body else uncaught_refusal(run, place.path) for place in places)
