"""The scheduler: reports in, changes and jobs out.

Every place in the tree goes the same way, and `_visit` moves it as far along as the run allows:

    its sources settle -> its edges are decided -> its gate before -> it works -> its gate after -> it settles

A leaf works by executing; a nested workflow or a `for_each` by opening the places inside it. A visit reads
only the run, and repeating it does no harm. So there is no recovery code: a loaded run is walked from its
entrypoints, through all that it has done, to wherever it left off. For the same reason each single change
leaves the run in a state from which that walk is right.
"""

import zlib
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from waypost.definition.plan import Plan
from waypost.definition.steps import WorkflowEdge
from waypost.errors import ValidationError
from waypost.history import transitions
from waypost.history.checkpoint import FINISHED, WorkflowRunStatus
from waypost.history.format import Change
from waypost.history.paths import indexed, inside
from waypost.history.records import PENDING, Effect, Node, WorkflowFailure
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue
from waypost.scheduler import gates, waits
from waypost.scheduler.commands import cancelled, cancelled_by, ending
from waypost.scheduler.concurrency import Rooms
from waypost.scheduler.gates import Approval, Gates
from waypost.scheduler.jobs import (
    CheckRetry,
    CheckStop,
    Completed,
    Execute,
    Failed,
    Job,
    JobKey,
    Outcome,
    Refused,
    Report,
    Route,
    Verdict,
)
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.queries import first_failure, input_of, last_completed, next_lap, timed_out
from waypost.scheduler.rewind import restart_inside
from waypost.scheduler.timeouts import Containers
from waypost.scheduler.timers import Timers
from waypost.scheduler.tree import Fan, Limit, Place, Scope
from waypost.scheduler.writes import RacingWrites, Writer, shared_with_state, writes_of_failure, writes_of_result

_OPEN = frozenset({"pending", "running", "suspended"})
_INPUT_PREVIEW_CHARS = 2000


class Scheduler:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self.plan = plan
        self.ledger = ledger
        self.run: Run = ledger.run
        self.jobs: dict[JobKey, Job] = {}  # All that the driver should have going.
        self.aborted = False  # Jobs have been withdrawn since the driver last looked.
        self.draining = False  # Start no more steps: the run is being handed back.
        self.pauses = Timers()  # Sleeps and backoffs, which a caller may sit out.
        self.deadlines = Timers()

        self._writer = Writer(plan, self.run)
        self._new_jobs: list[Job] = []
        self._agenda: deque[Place | Scope] = deque()
        self._doomed: deque[tuple[Place | None, WorkflowFailure]] = deque()
        self._rooms = Rooms()
        self._gates = Gates(ledger, self.deadlines)
        self._containers = Containers(ledger, self.deadlines)

        halted = any(interrupt.kind == "crashes" for interrupt in self.run.interrupts.values())
        if not halted and self.run.status not in FINISHED:
            self._open_scope(plan, None)

    def advance(self, reports: Iterable[Report], now_ms: int) -> list[Job]:
        """Take in what has happened, and make every change that follows. Return the jobs that are new."""
        self.ledger.now_ms = now_ms
        self._work_off_agenda()
        for key, report in reports:
            if key in self.jobs or (isinstance(report, Effect) and self._still_serves(key[1], report)):
                self._receive(key, report)
        self._agenda += self.pauses.expire(now_ms) + self.deadlines.expire(now_ms)
        while self._work_off_agenda():
            if self._doomed:  # Failures come before starts.
                self._abort(*self._doomed.popleft())
            elif not self.draining and (place := self._rooms.next()):
                (self._start if place.queued else self._visit)(place)
            else:
                if self._containers.timed and (idle := self._containers.idle(self.jobs.values())):
                    self.ledger.add(Change(transitions.STEP_SUSPENDED, nodes=self._containers.put_to_sleep(idle)))
                break
        jobs, self._new_jobs = self._new_jobs, []
        return [job for job in jobs if job.key in self.jobs]

    def next_due(self) -> int | None:
        pause, deadline = self.pauses.next(), self.deadlines.next()
        return deadline if pause is None else pause if deadline is None else min(pause, deadline)

    def suspend(self) -> None:
        """With no job left, let go of the run until an answer, a signal or its next timer."""
        nodes = self._containers.put_to_sleep(self._containers.awake)
        self.ledger.suspend(nodes, self.next_due())

    def _work_off_agenda(self) -> bool:
        run, agenda = self.run, self._agenda
        while agenda and run.status == "running":
            entry = agenda.popleft()
            if isinstance(entry, Place):
                self._visit(entry)
            elif not entry.closed:
                self._end_scope(entry)
        return run.status == "running"

    # The way of a place

    def _visit(self, place: Place) -> None:
        if place.settled or place.queued or (place.fan or place.scope).closed:
            return
        node = self.run.nodes.get(place.path, PENDING)
        if not place.admitted and not self._admit(place, node):
            return
        if node.status not in _OPEN:
            self._conclude(place, node)
        elif node.status == "pending" and (node.due_at_ms or 0) > self.ledger.now_ms:
            self.pauses.set(place, node.due_at_ms or 0)
        elif place.maps:
            self._work_on_items(place, node)
        elif place.vertex.plan:
            self._work_on_nested(place, node, place.vertex.plan)
        else:
            self._work_on_leaf(place, node)

    def _admit(self, place: Place, node: Node) -> bool:
        if place.blocked:
            self._refuse(place, node)
        elif node.status == "skipped" and not node.attempt:
            self._settle(place)
        elif node.status == "pending" and not node.attempt and not self._routed(place):
            pass
        elif (approval := self._gates.before(place)) is Approval.REFUSED:
            self._refuse(place, node)
        else:
            place.admitted = approval is Approval.GIVEN
        return place.admitted

    def _routed(self, place: Place, verdicts: dict[str, bool] | None = None) -> bool:
        """Decide the edges into a place, and tell whether it is to run. If not, it is skipped, or undecided."""
        run, prefix = self.run, place.scope.prefix
        decisions: dict[str, bool | None] = {}
        unasked = []
        taken = not place.vertex.incoming
        for edge in place.vertex.incoming:
            decision = run.edges.get(edge_id := prefix + edge.id)
            if decision is None:
                source = run.nodes[prefix + edge.source]
                decision = source.status != "skipped" and edge.on_error == source.handled
                if decision and edge.condition:
                    if verdicts:
                        decision = verdicts[edge.id]
                    else:
                        unasked.append(edge.id)
                decisions[edge_id] = decision
            taken = taken or bool(decision)
        if unasked:
            self._consult(place, Route(("route", place.path, 0), place, run.lend(place.scope.space), unasked))
            return False
        if decisions:
            ready = (place.path,) if taken else ()
            self.ledger.add(Change(transitions.EDGE_DECISIONS, place.path, edges=decisions, ready=ready))
        if not taken:
            node = Node("skipped", finished_at_ms=self.ledger.now_ms)
            self.ledger.add(Change(transitions.STEP_SKIPPED, place.path, node=node))
            self._settle(place)
        return taken

    def _conclude(self, place: Place, node: Node) -> None:
        if node.status == "cancelled":
            self._settle(place, refused=True)
        elif node.failure and not node.handled and (place.fan or place.vertex.step.error_policy == "fail_fast"):
            self._doomed.append((place.parent, node.failure))
        else:
            if node.waits and node.handled and not (place.fan or self._gates.gate_after(place)):
                self._release(place, [edge for edge in place.vertex.outgoing if edge.on_error], refused=False)
                place.handlers_released = True
            if (approval := self._gates.after(place, node)) is not Approval.AWAITED:
                self._settle(place, refused=approval is Approval.REFUSED)

    def _refuse(self, place: Place, node: Node) -> None:
        if node.status in _OPEN:
            self._end(place, Change(transitions.STEP_CANCELLED, place.path), replace(node, status="cancelled"))
        self._settle(place, refused=True)

    def _settle(self, place: Place, *, refused: bool = False) -> None:
        place.settled = True
        if fan := place.fan:
            fan.refused |= refused
            del fan.places[place.index or 0]
            if not fan.places and not fan.unopened:
                self._agenda.append(fan.place)
            return
        scope = place.scope
        scope.refused |= refused
        self._release(place, place.vertex.outgoing, refused=refused)
        scope.unsettled -= 1
        if not scope.unsettled:
            self._agenda.append(scope)

    def _release(self, place: Place, edges: list[WorkflowEdge], *, refused: bool) -> None:
        for edge in edges:
            if not (edge.on_error and place.handlers_released):
                target = place.scope.places[edge.target]
                target.blocked |= refused
                target.unsettled_sources -= 1
                if not target.unsettled_sources:
                    self._agenda.append(target)

    # Leaves

    def _work_on_leaf(self, place: Place, node: Node) -> None:
        if node.status == "running":
            if ("step", place.path, node.turn) not in self.jobs:  # In flight when the run was loaded.
                self._rooms.occupy(place)
                self._execute(place, node, self.run.views.get(place.path))
        elif node.status == "pending" or waits.serve_waits(self.ledger, place.path, node):
            self._rooms.ask(place)
        else:
            for wait in node.waits:
                if wait.due_at_ms is not None:
                    (self.pauses if wait.kind == "sleep" else self.deadlines).set(place, wait.due_at_ms)

    def _start(self, place: Place) -> None:
        run, path = self.run, place.path
        node = run.nodes.get(path, PENDING)
        place.queued = False
        change = self._starting(place, node)
        change.view = path not in run.views
        if node.waits:
            over = tuple(wait for wait in node.waits if waits.is_over(run, path, wait))
            change.interrupts = waits.withdrawn(run, over)
            change.node = replace(change.node or node, waits=tuple(wait for wait in node.waits if wait not in over))
            self._clear_timers(place)
        self.ledger.add(change)
        job = self._execute(place, run.nodes[path], run.views[path])
        step = place.vertex.step
        if job and change.view and (step.input_template or step.prompt):
            change.detail = {"input": _preview(job.input)}

    def _starting(self, place: Place, node: Node) -> Change:
        ledger = self.ledger
        turn = self.run.sequence + 1
        if node.status == "suspended":
            node = replace(node, status="running", turn=turn)
        else:
            step = place.vertex.step
            key = node.key or ledger.mint(
                "wfs", f"{place.scope.prefix}\0{step.idempotency_key or step.name}\0{place.index}"
            )
            node = Node("running", node.attempt + 1, key, turn, node.started_at_ms or ledger.now_ms, waits=node.waits)
        woken = self._containers.wake_around(place) if place.parent else None
        return Change(transitions.STEP_START, place.path, node=node, space=place.scope.space, nodes=woken)

    def _execute(self, place: Place, node: Node, view: JsonObject | None) -> Execute | None:
        state = self.run.lend(place.scope.space) if view is None else view
        try:
            job = Execute(("step", place.path, node.turn), place, node, state, input_of(self.run, place, state))
        except ValidationError as error:
            self._rooms.release(place)
            self._fail(place, _plainly(error), retry=False)
            return None
        self.jobs[job.key] = job
        self._new_jobs.append(job)
        return job

    # What comes back

    def _consult(self, place: Place | None, job: Job) -> None:
        """Have the driver call a user's condition."""
        if job.key not in self.jobs:
            self.jobs[job.key] = job
            self._new_jobs.append(job)
            if place:
                self._rooms.lend(job.key, place)

    def _withdraw(self, key: JobKey) -> Job:
        self._rooms.take_back(key)
        return self.jobs.pop(key)

    def _still_serves(self, path: str, late: Effect) -> bool:
        """Whether another attempt could replay an effect that has outlived its own."""
        run = self.run
        return run.status == "running" and not late.record.per_attempt and run.nodes[path].status != "completed"

    def _receive(self, key: JobKey, report: Outcome | Verdict | Effect) -> None:
        if isinstance(report, Effect):
            self.ledger.add(Change(transitions.EFFECT, key[1], detail={"name": report.name}, effect=report))
            return
        job = self._withdraw(key)
        if isinstance(report, Verdict):
            self._decided(job, report.values)
        elif isinstance(job, Execute):
            self._rooms.release(job.place)
            self._executed(job.place, report)
        else:
            assert isinstance(report, Failed)
            self._finish("failed", report.failure)  # A condition that raises fails the run.

    def _decided(self, job: Job, verdicts: list[bool]) -> None:
        if isinstance(job, Route):
            if self._routed(job.place, dict(zip(job.edge_ids, verdicts, strict=True))):
                self._agenda.append(job.place)
        elif isinstance(job, CheckStop):
            if not job.scope.closed:
                self._end_lap(job.scope, stop=verdicts[0])
        elif isinstance(job, CheckRetry):
            self._fail(job.place, job.failure, retry=verdicts[0])

    def _executed(self, place: Place, outcome: Outcome) -> None:
        node = self.run.nodes[place.path]
        if isinstance(outcome, Completed) and (refusal := gates.uncaught_refusal(self.run, place.path)):
            self._refuse(place, replace(node, failure=refusal))
        elif isinstance(outcome, Completed) and outcome.skipped:
            self._end(place, Change(transitions.STEP_SKIPPED, place.path), replace(node, status="skipped"))
        elif isinstance(outcome, Completed):
            self._complete(place, outcome)
        elif isinstance(outcome, Failed):
            self._fail(place, outcome.failure, retry=outcome.retry)
        elif isinstance(outcome, Refused):
            self._refuse(place, replace(node, failure=outcome.failure))
        else:
            waits.suspend_step(self.ledger, place.path, node, outcome)
            self._agenda.append(place)

    # Endings

    def _complete(self, place: Place, result: Completed, change: Change | None = None, near: str | None = None) -> None:
        """`near` is a key that already holds the output, as when a nested workflow passes on its last step's."""
        node, state = self.run.nodes[place.path], self.run.space(place.scope.space)
        writes = writes_of_result(place, node, result)
        change = change or Change(transitions.STEP_FINISH, place.path)
        if not self._write(place, writes, change):
            return
        shared = shared_with_state(result.output, writes, change.state or {}, place, state) if writes else None
        if near and not shared and near not in writes and near in state and state[near] is result.output:
            shared = near, "whole"
        change.usage = result.usage
        output_key, change.shares = shared or (None, None)
        change.output = None if shared else result.output
        change.node = Node(
            "completed",
            node.attempt,
            output_key=output_key,
            child_run_id=result.child_run_id,
            reply=result.reply,
            metadata=result.metadata or None,
        )
        self._move(place, change)

    def _fail(self, place: Place, failure: WorkflowFailure, *, retry: bool, write: bool = True) -> None:
        step, node = place.vertex.step, self.run.nodes.get(place.path, PENDING)
        if retry and self._may_retry(place, node, failure):
            self._retry(place, node, failure)
            return
        if refusal := gates.uncaught_refusal(self.run, place.path):
            self._refuse(place, replace(node, failure=refusal))
            return
        node = replace(node, status="failed", attempt=node.attempt or 1, failure=failure)
        change = Change(transitions.STEP_FINISH, place.path)
        if fan := place.fan:
            fan.failures += 1
            self._end(place, change, replace(node, handled=fan.failures <= step.max_failures))
            return
        writes = writes_of_failure(place, node, failure) if write else {}
        if self._write(place, writes, change, failure):
            self._end(place, change, replace(node, handled=place.vertex.has_handler))

    def _write(self, place: Place, writes: JsonObject, change: Change, failure: WorkflowFailure | None = None) -> bool:
        """Put the writes into the change. If they cannot be made, the step or the run fails instead."""
        try:
            change.space = place.scope.space
            change.state = self._writer.patches(place, writes) if writes else None
        except RacingWrites as error:
            self._finish("failed", _plainly(error), culprit=place.path)
        except Exception as error:  # From a reducer. The step's work is done, so it is not tried again.
            self._fail(place, failure or WorkflowFailure.of(error), retry=False, write=False)
        else:
            return True
        return False

    def _may_retry(self, place: Place, node: Node, failure: WorkflowFailure) -> bool:
        policy = place.vertex.step.retry_policy
        return policy is not None and node.attempt < policy.max_attempts and not (failure.permanent or place.maps)

    def _retry(self, place: Place, node: Node, failure: WorkflowFailure) -> None:
        policy = place.vertex.step.retry_policy
        assert policy is not None
        jitter = 1 + zlib.crc32(f"{node.key}{node.attempt}".encode()) / 2**34  # Up to a quarter more.
        delay_ms = min(int(policy.backoff_ms * 2 ** min(node.attempt - 1, 40) * jitter), policy.max_backoff_ms)
        detail = {"attempt": node.attempt, "delay_ms": delay_ms}
        change = Change(transitions.STEP_RETRY, place.path, detail=detail)
        change.node = Node("pending", node.attempt, node.key, node.turn, node.started_at_ms, failure=failure)
        change.node = replace(change.node, due_at_ms=self.ledger.now_ms + delay_ms, input=node.input)
        self._close(place, change)
        if place.vertex.plan:
            self._doomed = deque(entry for entry in self._doomed if entry[0] is not place)  # They were this attempt's.
            restart_inside(self.run, place.vertex.plan, place.path, change)
            gates.keep_through_restart(self.run, change)
        self.ledger.add(change)
        self._agenda.append(place)

    def _end(self, place: Place, change: Change, node: Node) -> None:
        change.node = self._ended(node)
        self._move(place, change)

    def _move(self, place: Place, change: Change) -> None:
        self._close(place, change)
        self.ledger.add(change)
        self._agenda.append(place)

    def _ended(self, node: Node) -> Node:
        turn = self.run.sequence + 1
        return replace(node, turn=turn, finished_at_ms=self.ledger.now_ms, waits=(), due_at_ms=None, spent_ms=0)

    def _close(self, place: Place, change: Change) -> None:
        """End an attempt. The change cancels whatever is still open inside the place."""
        run, body, ended = self.run, place.body, change.node
        assert ended is not None
        if body or run.nodes.get(place.path, PENDING).waits:
            gates.hand_over(run, place, change)
        self._clear_timers(place)
        if body is None:
            return
        nodes = {}
        contents = list(place.contents())
        paths = (inner.path for inner in contents)
        why = ended.failure and cancelled_by(run, paths, ended.failure, f"step {place.path!r}")
        for inner in contents:
            node = run.nodes.get(inner.path, PENDING)
            if node.status in _OPEN and node.attempt:
                nodes[inner.path] = self._ended(cancelled(node, why))
            inner.settled = True
            self._rooms.release(inner)
        for each in (place, *contents):
            self.pauses.clear(each)
            self._containers.forget(each)
            if each.body:
                each.body.closed, each.body = True, None
        if contents or (isinstance(body, Scope) and ("stop", place.path, body.lap) in self.jobs):
            for key in [key for key in self.jobs if key[1] == place.path or inside(key[1], place.path)]:
                self._withdraw(key)
                self.aborted = True
        if place.fan:
            self._writer.reducing.forget(place.path)
        change.nodes = nodes or None

    def _clear_timers(self, place: Place) -> None:
        self.pauses.clear(place)
        self.deadlines.clear(place)

    def _abort(self, container: Place | None, failure: WorkflowFailure) -> None:
        """Fail the run, a nested workflow or a `for_each` now, whatever is still running in it."""
        if container is None:
            self._finish("failed", failure)
        elif (body := container.body) and not body.closed:
            node, policy = self.run.nodes[container.path], container.vertex.step.retry_policy
            if gates.has_refusal_inside(self.run, container):
                # No error policy may lead past a refused gate.
                self._refuse(container, replace(node, failure=failure))
            elif policy and policy.retry_if and self._may_retry(container, node, failure):
                body.closed = True
                self._consult(container, CheckRetry(("retry", container.path, node.attempt), container, failure))
            else:
                self._fail(container, failure, retry=True)

    def _finish(
        self,
        status: WorkflowRunStatus,
        failure: WorkflowFailure | None = None,
        *,
        culprit: str | None = None,
        detail: JsonObject | None = None,
    ) -> None:
        change = ending(self.ledger, transitions.FINISH, status, failure, detail)
        if culprit and change.nodes is not None:
            change.nodes[culprit] = replace(change.nodes.get(culprit, PENDING), status="failed", failure=failure)
        self.ledger.add(change)
        self.aborted = bool(self.jobs)
        self.jobs.clear()

    # Nested workflows and loops

    def _work_on_nested(self, place: Place, node: Node, plan: Plan) -> None:
        if node.status == "pending":
            change = self._starting(place, node)
            if place.fan and place.path not in self.run.private:
                change.item = place.fan.place.path, place.index or 0
            if not node.attempt and node.input is None and not (place.fan and place.vertex.step.input_template is None):
                try:
                    node = replace(node, input=input_of(self.run, place, self.run.space(place.scope.space), own=True))
                except ValidationError as error:
                    self._fail(place, _plainly(error), retry=False)
                    return
            if plan.loop and place.path not in self.run.laps:
                change.laps = {place.path: 1}
            change.node = self._containers.wake(place, replace(change.node or node, input=node.input))
            self.ledger.add(change)
        elif node.status == "running":
            self._containers.track(place, node)
            if node.due_at_ms is not None and node.due_at_ms <= self.ledger.now_ms:
                self._doomed.append((place, timed_out(place.path, place.vertex.step.timeout_ms)))
        if place.body is None:
            self._open_scope(plan, place)

    def _open_scope(self, plan: Plan, holder: Place | None, after_lap: int = 0) -> None:
        lap = next_lap(self.run, plan, holder.path if holder else "", after_lap) if plan.loop else None
        scope = Scope.open(plan, holder, lap)
        if holder:
            holder.body = scope
        self._agenda += [scope.places[name] for name in plan.entrypoints]

    def _end_scope(self, scope: Scope) -> None:
        loop = scope.plan.loop
        if loop is None or scope.refused:
            self._leave(scope)
        elif (scope.lap or 0) < self.run.laps[scope.path]:  # A restart has mended an earlier lap.
            self._open_scope(scope.plan, scope.holder, scope.lap or 0)
        elif loop.stop_condition:
            key: JobKey = "stop", scope.path, scope.lap or 0
            self._consult(scope.holder, CheckStop(key, scope, self.run.lend(scope.space)))
        else:
            self._end_lap(scope, stop=False)

    def _end_lap(self, scope: Scope, *, stop: bool) -> None:
        loop, lap = scope.plan.loop, scope.lap or 0
        assert loop is not None
        if stop:
            self._leave(scope, "stop_condition")
        elif lap < loop.max_iterations:
            self.ledger.add(Change(transitions.LOOP_LAP, scope.path or None, laps={scope.path: lap + 1}))
            self._open_scope(scope.plan, scope.holder, lap)
        elif loop.on_exhausted == "fail":
            message = f"Loop {scope.plan.name!r} ran all {lap} laps, and its stop condition never held."
            self._leave(scope, "max_iterations", WorkflowFailure(message, "LoopExhausted", permanent=True))
        else:
            self._leave(scope, "max_iterations")

    def _leave(self, scope: Scope, stop_reason: str | None = None, failure: WorkflowFailure | None = None) -> None:
        """Everything in the scope has settled, and so has the run or the step that holds it."""
        run, holder = self.run, scope.holder
        failure = first_failure(run, scope.plan, scope.path) or failure
        detail = {"stop_reason": stop_reason} if stop_reason else None
        if holder is None:
            self._finish("failed" if failure else "cancelled" if scope.refused else "completed", failure, detail=detail)
        elif failure:
            self._abort(holder, failure)
        elif scope.refused:
            self._refuse(holder, run.nodes[holder.path])
        else:
            last = last_completed(run, scope.plan, scope.prefix)
            near = run.nodes[last].output_key if last else None
            change = Change(transitions.STEP_FINISH, holder.path, detail=detail)
            self._complete(holder, Completed(run.outputs.get(last or ""), metadata=detail), change, near)

    # for_each

    def _work_on_items(self, place: Place, node: Node) -> None:
        run, step = self.run, place.vertex.step
        if node.status == "pending":
            change = self._starting(place, node)
            if place.path not in run.items:
                items = run.space(place.scope.space).get(step.for_each or "")
                if type(items) is not list:
                    message = f"Step {place.path!r} needs a list in state[{step.for_each!r}] for its for_each."
                    self._fail(place, _plainly(ValidationError(message)), retry=False)
                    return
                change.fix_items, change.detail = step.for_each, {"items": len(items)}
            self.ledger.add(change)
        if node.status != "suspended":
            self._containers.track(place, run.nodes[place.path])
        fan = place.body if isinstance(place.body, Fan) else self._open_fan(place)
        if fan.places or fan.unopened:
            return
        if fan.refused:
            self._refuse(place, run.nodes[place.path])
        else:
            paths = (indexed(place.path, index) for index in range(len(run.items[place.path])))
            self._complete(place, Completed([_result_of_item(run, path) for path in paths]))

    def _open_fan(self, place: Place) -> Fan:
        fan = place.body = Fan(place, Limit(place.vertex.step.max_concurrency))
        fan.limit.fan = fan
        nodes = self.run.nodes
        for index in range(len(self.run.items[place.path])):
            node = nodes.get(indexed(place.path, index), PENDING)
            if node.status == "pending" and not node.attempt:
                fan.unopened.append(index)
            elif node.status != "completed" or node.waits:
                fan.failures += node.status == "failed"
                self._agenda.append(fan.open_item(index))
        self._rooms.offer(fan.limit)
        return fan


def _preview(text: str) -> str:
    cut = len(text) > _INPUT_PREVIEW_CHARS
    return f"{text[:_INPUT_PREVIEW_CHARS]} [... {len(text):,} characters in all]" if cut else text


def _plainly(error: ValidationError) -> WorkflowFailure:
    """A fault that the scheduler found. Its own traceback would tell the user nothing."""
    return WorkflowFailure(str(error), "ValidationError", permanent=True)


def _result_of_item(run: Run, path: str) -> JsonValue:
    if path in run.outputs or not (failure := run.nodes[path].failure):
        return run.outputs.get(path)
    return {"error": failure.message, "step": path}
