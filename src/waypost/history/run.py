"""A run is a log of changes. `Run.apply` folds one in; nothing else alters a stored run."""

# ruff: noqa: RUF012 (a struct gives each instance its own empty default)

from collections.abc import Callable, Mapping
from typing import Annotated, TypeVar

from msgspec.structs import replace

from waypost.history import calls, tables, undos
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt, WorkflowRunStatus, WorkflowTransition
from waypost.history.format import Change, Event, StoredRun
from waypost.history.hops import Backtrack, Hop
from waypost.history.outputs import Outputs
from waypost.history.patch import Patch, Splice, patched
from waypost.history.paths import (
    gate_id,
    indexed_around,
    is_indexed,
    is_undo,
    parent,
    record_kind,
    record_label,
    split_index,
    suspension_key,
    undo_path,
)
from waypost.history.records import PENDING, Mark, Node, Signal, Wait
from waypost.history.tables import Kept, NewPath, Rule
from waypost.history.usage import NO_USAGE
from waypost.history.values import JsonObject, JsonValue

T = TypeVar("T")


class Run(StoredRun):
    """The changes so far, folded. It is never encoded: `snapshot.py` makes what is stored."""

    # The values, which a snapshot stores as patches. An item that is a workflow has a `private` state, and a step that
    # has started keeps a `view` of the state as it was then.
    state: Annotated[JsonObject, Rule()] = {}
    private: Annotated[dict[str, JsonObject], Rule(Kept.IF_BEGUN, "path", nested=True)] = {}
    views: Annotated[dict[str, JsonObject], Rule(Kept.BY_RETRY, "path")] = {}

    # The three tables behind `outputs`.
    completed: Annotated[dict[str, JsonValue], Rule(by="path")] = {}
    lines: Annotated[dict[str, int], Rule()] = {}
    longest: Annotated[list[JsonValue], Rule()] = []

    # Known only to this process.
    log_bytes: Annotated[int, Rule(Kept.NEVER)] = 0  # What a load reads after the latest snapshot.
    snapshot_bytes: Annotated[int, Rule(Kept.NEVER)] = 0
    recall: Annotated["Callable[[str, int], Run] | None", Rule(Kept.NEVER)] = None  # Reads what it has shed.
    shared_states: Annotated[set[str], Rule(Kept.NEVER)] = set()  # See `lend`.

    @property
    def run_id(self) -> str:
        return self.header.run_id

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.completed, self.lines, self.longest)

    @property
    def transition(self) -> WorkflowTransition | None:
        if (change := self.last) is None:
            return None
        moved = change.node.status if change.node else change.status
        detail = change.detail or ({"decisions": change.edges} if change.edges and not change.node else {})
        if change.hop:
            detail = {**detail, "targets": list(change.hop.targets)}
        return WorkflowTransition(change.type, change.at_ms, change.path, self.was, moved, detail)

    def space(self, name: str) -> JsonObject:
        return self.private[name] if name else self.state

    def space_of(self, path: str) -> str:
        """The innermost item with a private state that contains `path`."""
        if self.private:
            for item in indexed_around(path):
                if item in self.private:
                    return item
        return ""

    def lend(self, space: str) -> JsonObject:
        """The state as it is now. It is not copied here: the next write copies it, and so does not show in it."""
        self.shared_states.add(space)
        return self.space(space)

    def state_for_edge(self, edge_id: str, state: JsonObject) -> JsonObject:
        """What the edge's condition sees.

        Say one arm of an if/else has run, the other is undecided, and a fork edits the state. On the new state the
        second arm might run too. So its condition sees the state without that edit, as the first one's did.
        """
        unedited: JsonObject = patched(state, self.unedited.get(edge_id))
        return unedited

    def renamed(self, new_path: NewPath, new_edge_name: Callable[[str, str], str] = lambda _, name: name) -> "Run":
        """A copy in which all that belongs to a path is at its new one, or gone."""
        run = tables.renamed(self, new_path, new_edge_name)
        # A resume value is under an interrupt's id, a path or a suspension's key. A step may be named like any of
        # them, so the keys are looked up rather than parsed.
        asked = (each.path for each in self.answers.values())
        moved = {path: new_path(path) for path in (*self.nodes, *self.visits, *asked)}
        keys = {suspension_key(path): new and suspension_key(new) for path, new in moved.items()} | moved
        keys |= dict.fromkeys(self.answers.keys() - run.answers.keys())
        run.resume_values = {
            new: value for key, value in self.resume_values.items() if (new := keys.get(key, key)) is not None
        }
        return run

    def apply(self, change: Change) -> None:
        """Fold in each part that the change has. Writes come first, since an output may refer to them."""
        self.sequence = change.sequence
        self.updated_at_ms = change.at_ms
        self.last = change
        self.was = self.given_id = None
        moved: str | None = change.status
        failure = change.failure

        waits = self.nodes.get(change.path or "", PENDING).waits if change.waits is not None else ()

        if change.inherited is not None:
            self._join_thread(change.inherited)
        if change.state:
            self._write(change, change.state)
        if change.node is not None:
            moved, failure = change.node.status, change.node.failure
            self._move_step(change, change.path or "", change.node)
        if change.waits is not None:
            self._update_waits(change.path or "", waits, change.waits)
        if change.mark:
            self._mark(change.path or "", change.mark)
        if change.arguments is not None:
            self._start_over(change.path or "", change.arguments)
        if change.effect or change.usage:
            self._record(change, change.path or "")
        if change.undos or self.undos:
            self._update_undos(change, change.path or "")
        if change.nodes or change.edges or change.ready or change.laps:
            self._update_graph(change)
        if change.hop:
            self.take_hop(change.path, change.hop)
        if change.drop_views or change.drop_gates or change.regates or change.backtrack:
            self.forget(change)
        if change.interrupts:
            self._ask_or_answer(change, change.interrupts)
        if change.signal:
            self._keep_signal(change.signal)
        if change.status:
            self._set_status(change, change.status)
        if change.owner or change.released or change.backend:
            self._change_hands(change)
        self.trace.append(Event(change.type, change.path, moved, failure.message if failure else None))

    def forget(self, change: Change) -> None:
        """Drop what steps saw, and what was approved, before a restart that changes what they rest on."""
        for path in change.drop_views:
            self.views.pop(path, None)
        for gate in change.drop_gates:
            self.gates.pop(gate, None)
        self.regates |= dict.fromkeys(change.regates)
        if change.backtrack:
            self.backtrack(change.backtrack)

    def take_hop(self, source: str | None, hop: Hop) -> None:
        if source and hop.number:
            self.departures[source] = hop
            self.rechecks.pop(source, None)
        for target in filter(is_indexed, hop.targets):
            if (sources := self.arrivals.get(target)) is None:
                step, number = split_index(target)
                self.visits[step], sources = number, ()
                self.ready.pop(step, None)
            self.arrivals[target] = (*sources, source) if source and source not in sources else sources

    def backtrack(self, taken_back: Backtrack) -> None:
        for visit in taken_back.undecided:
            self.rechecks.pop(visit, None)
            for target in filter(is_indexed, self.departures.pop(visit).targets):
                self.arrivals[target] = tuple(source for source in self.arrivals[target] if source != visit)
        for visit in taken_back.unvisited:
            del self.arrivals[visit]
            step, number = split_index(visit)
            _update(self.visits, {step: min(self.visits.get(step, 0), number - 1) or None})
        self.rechecks |= dict.fromkeys(taken_back.rechecks)

    def _write(self, change: Change, patches: dict[str, Patch | None]) -> None:
        space = change.space
        state = self.space(space)
        if space in self.shared_states:
            self.shared_states.remove(space)
            state = state.copy()
            if space:
                self.private[space] = state
            else:
                self.state = state
        for key, patch in patches.items():
            state[key] = patched(state.get(key), patch)
        if change.node is not None:
            self.writers.setdefault(space, {}).update(dict.fromkeys(patches, change.path or ""))
        elif change.answer and change.answer.path in self.views:
            path = change.answer.path
            self.views[path] = self.views[path] | {key: state[key] for key in patches}

    def _move_step(self, change: Change, path: str, node: Node) -> None:
        before = self.nodes.get(path, PENDING)
        self.was, self.nodes[path] = before.status, node
        if node.status == "running":
            self.ready.pop(path, None)
            if change.view:
                self.views[path] = self.lend(change.space)
            if change.fix_items:
                self.items[path] = self.space(change.space)[change.fix_items]
            if change.item:
                item = self.items[change.item[0]][change.item[1]]
                self.private[path] = {**self.space(change.space), "item": item}
            if self.was == "pending" and (records := self.records.get(path)):
                # An undo begins anew only when a person has said to try again, so what was refused is asked again.
                again = calls.uncaught_refusals(records) if is_undo(path) and not before.attempt else ()
                self.records[path] = calls.for_next_attempt(records, again=again)
            return
        self.takeovers = 0
        if node.status == "completed":
            began, ended = before.started_at_ms, change.at_ms
            self.nodes[path] = replace(
                node, key=before.key, turn=change.sequence, started_at_ms=began, finished_at_ms=ended
            )
            if change.shares:
                self._share_output(change, path, node.output_key or "")
            elif not is_undo(path):
                self.completed[path] = change.output
            self.records.pop(path, None)
            self.generations.pop(path, None)
            if self.views.pop(path, None) is None:  # Only a leaf has a view.
                for table in (self.items, self.private, self.writers):
                    table.pop(path, None)
        else:
            self.ready.pop(path, None)

    def _share_output(self, change: Change, path: str, key: str) -> None:
        value = self.space(change.space)[key]
        if change.shares == "whole":
            self.outputs.add(path, value, change.space + key)
        elif change.shares == "last":
            self.completed[path] = value[-1]
        else:
            patch = (change.state or {})[key]
            assert isinstance(patch, Splice)
            self.completed[path] = patch.added

    def _record(self, change: Change, path: str) -> None:
        usage = change.usage
        if effect := change.effect:
            calls.write(records := self.records.setdefault(path, {}), effect)
            if records[effect.name].has_undo:
                undos.note_call(self.undos.setdefault(path, {}), self.nodes[path], records, effect.name, self.sequence)
            self.takeovers = 0
            usage = effect.usage
            if usage and (spender := calls.spender_of(effect)):
                self.spenders[spender] = None
        if change.consumed:
            del self.signals[change.consumed][0]
        if usage:
            self.usage += usage
            self.step_usage[path] = self.step_usage.get(path, NO_USAGE) + usage

    def _update_undos(self, change: Change, path: str) -> None:
        for step, entries in (change.undos or {}).items():
            undos.update(self.undos.setdefault(step, {}), entries)
            if undos.OWN in entries:
                self._keep_view_for_undo(change, step, entries[undos.OWN])
        for step in change.disowned:
            undos.disown(self.undos[step], list(self.undos[step]))
        if own := self.undos.get(path):
            node = self.nodes[path]
            if change.mark and change.mark.undone:
                undos.disown(own, [undos.undo_id(node.key, change.mark.name)])
            elif change.node and node.status == "suspended":
                undos.update(own, undos.at_rest(own, node, node.waits, self.sequence))
            elif change.waits:
                undos.update(own, undos.in_line(own, node, filter(None, change.waits.values()), self.sequence))
        self.ending = change.ending or self.ending

    def _keep_view_for_undo(self, change: Change, step: str, undo: undos.Undo | None) -> None:
        """An undo sees the state as its step left it, or else as that found it."""
        if undo is None or not undo.is_open:
            self.views.pop(undo_path(step), None)
        elif step == change.path:
            self.views[undo_path(step)] = self.views[step] if step in self.views else self.lend(change.space)

    def _update_waits(self, path: str, before: tuple[Wait, ...], entries: dict[str, Wait | None]) -> None:
        waits = {wait.name: wait for wait in before}
        _update(waits, entries)
        self.nodes[path] = replace(self.nodes[path], waits=tuple(waits.values()))
        for wait in filter(None, entries.values()):
            calls.open_wait(self.records.setdefault(path, {}), wait)

    def _mark(self, path: str, mark: Mark) -> None:
        records = self.records.get(path, {})
        taken = records.get(mark.name) if mark.abandoned and record_kind(mark.name) == "signal" else None
        if taken and not (taken.open or taken.refusal):  # The code never had the signal, so it goes back.
            name = record_label(mark.name)
            kept = [Signal(name, taken.at_ms, taken.value), *self.signals.get(name, ())]
            self.signals[name] = sorted(kept, key=lambda signal: signal.at_ms)
        calls.amend(records, mark)

    def _start_over(self, path: str, arguments: JsonObject) -> None:
        """Whatever would grow with each generation is dropped. The log still has it."""
        self.records.pop(path, None)
        self.views[path] = self.views[path] | arguments
        self.generations[path] = self.generations.get(path, 0) + 1
        self.trace = [event for event in self.trace if event.path not in (path, None)]
        gates = set(self.gates.values())
        for key in [key for key, answer in self.answers.items() if answer.path == path and key not in gates]:
            del self.answers[key]
            self.resume_values.pop(key, None)
        self.takeovers = 0

    def _update_graph(self, change: Change) -> None:
        if change.nodes:
            self.nodes.update(change.nodes)
        if change.edges:
            _update(self.edges, change.edges)
            if self.unedited:
                _update(self.unedited, dict.fromkeys(change.edges))
        for path in change.ready:
            self.ready[path] = None
        if change.laps:
            self.laps.update(change.laps)

    def _ask_or_answer(self, change: Change, interrupts: dict[str, WorkflowInterrupt | None]) -> None:
        if answer := change.answer:
            self.answers[answer.interrupt_id] = answer
            self.budget = change.budget or self.budget
            kind = self.interrupts[answer.interrupt_id].kind
            if kind == "crashes":
                self.takeovers = 0
            elif kind == "budget" and not (answer.approved or is_undo(answer.path)):
                self.budget_refusal = answer
            if answer.approved:
                self.resume_values[answer.interrupt_id] = self.resume_values[answer.path] = answer.value
                if answer.path in self.arrivals:  # A step's name stands for its latest visit.
                    self.resume_values[parent(answer.path)] = answer.value
                if kind == "suspension":
                    self.resume_values[suspension_key(answer.path)] = answer.value
        _update(self.interrupts, interrupts)
        for interrupt in interrupts.values():
            if interrupt and interrupt.kind in ("gate", "visits"):
                phase = interrupt.phase if interrupt.kind == "gate" else "visits"
                self.gates[gate_id(phase, interrupt.node_name)] = interrupt.interrupt_id

    def _keep_signal(self, signal: Signal) -> None:
        self.signals.setdefault(signal.name, []).append(signal)
        if signal.key is not None:
            self.signal_keys[signal.key] = None

    def _set_status(self, change: Change, status: WorkflowRunStatus) -> None:
        self.was, self.status = self.status, status
        self.ending = None if status in FINISHED else self.ending
        self.due_at_ms, self.failure = change.due_at_ms, change.failure
        self.stop_reason = (change.detail or {}).get("stop_reason")

    def _change_hands(self, change: Change) -> None:
        if change.owner:
            self.owner, self.owned, self.span = change.owner, True, change.span
        if change.takeovers is not None:
            self.takeovers = change.takeovers
        if change.released:
            self.owned = False
        self.backend = change.backend or self.backend

    def _join_thread(self, inherited: JsonObject) -> None:
        self.state = {**inherited, **self.state}
        self.joined_thread = True


def _update(table: dict[str, T], entries: Mapping[str, T | None]) -> None:
    for key, entry in entries.items():
        if entry is None:
            table.pop(key, None)
        else:
            table[key] = entry
