"""Telling where a run stands, and what moves it on."""

from waypost.cli.session import Session
from waypost.cli.terminal import Exit, Part, consumed, moment, relative, short, status
from waypost.history.checkpoint import FINISHED
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import is_undo
from waypost.history.run import Run
from waypost.history.values import JsonObject
from waypost.inspection.standing import awaited_in, ending_of, shown_status
from waypost.runtime.driving.driver import can_move
from waypost.runtime.results import LazyResult


def run_as_json(run: Run) -> JsonObject:
    header = run.header
    steps = {
        path: {
            "status": node.status,
            "attempts": node.attempt,
            "started_at_ms": node.started_at_ms,
            "finished_at_ms": node.finished_at_ms,
            "output": run.outputs.get(path),
            "error": _failure_as_json(node.failure),
        }
        for path, node in run.nodes.items()
    }
    return {
        "run_id": run.run_id,
        "workflow_name": header.workflow_name,
        "status": run.status,
        "sequence": run.sequence,
        "created_at_ms": header.created_at_ms,
        "updated_at_ms": run.updated_at_ms,
        "due_at_ms": run.due_at_ms,
        "idempotency_key": header.idempotency_key,
        "thread_id": header.thread_id,
        "forked_from_run_id": header.forked_from_run_id,
        "parent_run_id": header.parent_run_id,
        "priority": header.priority,
        "tenant": header.tenant,
        "deadline_ms": header.deadline_ms,
        "queued": shown_status(run) == "queued",
        "waits_for": awaited_in(run),
        "text": LazyResult(run).text,
        "error": _failure_as_json(run.failure),
        "interrupts": list(run.interrupts.values()),
        "answers": [{name: getattr(each, name) for name in each.__struct_fields__} for each in run.answers.values()],
        "usage": run.usage,
        "state": run.state,
        "steps": steps,
    }


def _failure_as_json(failure: WorkflowFailure | None) -> dict[str, str | None] | None:
    return (
        None if failure is None else {"type": failure.type, "message": failure.message, "traceback": failure.traceback}
    )


def why(run: Run) -> str:
    """Why a run failed or was cancelled, or what it waits for."""
    if run.status in FINISHED or (run.ending and not run.interrupts):
        return ending.summary if (ending := ending_of(run)) else ""
    waits = ["an answer"] * bool(run.interrupts)
    awaited = awaited_in(run)
    if children := {each.child for each in awaited if each.child}:
        waits.append(f"{len(children):,} child runs" if len(children) > 1 else "a child run")
    for each in (each for each in awaited if not each.child):
        until = f"{moment(each.at_ms)} ({relative(each.at_ms)})" if each.at_ms else None
        waits.append(f"{each.what} {'until' if each.signal else 'at'} {until}" if until else each.what)
    first, *more = list(dict.fromkeys(waits)) or [""]
    rest = [f"{len(more) - 2} other things"] if len(more) > 3 else more[2:]
    return first and f"it waits for {', or '.join([first, *more[:2], *rest])}"


def headline(run: Run) -> list[Part]:
    reason, usage = why(run).split("\n")[0], consumed(run.usage)
    verb = {"completed": "", "failed": "", "cancelled": "was "}.get(run.status, "is ")
    ending = f": {reason.rstrip('.')}." if reason else "."
    return [f"Run {short(run.run_id)} {verb}", status(shown_status(run)), ending, (f" {usage}" if usage else "", "dim")]


async def report_standing(session: Session, run_id: str) -> Exit:
    run = await session.load(run_id)
    if session.terminal.as_json:
        session.terminal.json(run_as_json(run))
    await say_what_continues(session, run)
    return Exit.OK


def say_outcome(session: Session, run: Run) -> None:
    terminal = session.terminal
    if run.status == "failed" and run.failure and run.failure.traceback:
        terminal.block(run.failure.traceback, style="dim")
    terminal.say(*headline(run))
    if run.status == "completed" and (text := LazyResult(run).text):
        terminal.block(text, indent="")


async def say_what_continues(session: Session, run: Run) -> None:
    say, run_id = session.terminal.say, short(run.run_id)

    def suggest(what: str, *words: str) -> None:
        say(f"{what}: ", (session.command(*words), "cyan"))

    if run.status == "failed" and any(map(is_undo, run.nodes)):
        suggest("Its work was undone. To do that again, fork it", "fork", run_id, *session.code_of(run))
    elif run.status == "failed":
        suggest("Once the cause is mended, retry it", "retry", run_id, *session.code_of(run))
    if run.status in FINISHED:
        return
    for name in sorted({each.signal for each in awaited_in(run) if each.signal}):
        suggest("To send the signal", "signal", run_id, name, "VALUE")
    if not can_move(run) and (run.due_at_ms is None or run.interrupts):
        return
    if not await session.client.is_stranded(run.run_id):
        suggest("A live process will continue it. To watch", "follow", run_id)
    elif not await session.client.shape(run.header.definition_digest):
        suggest("It was written by another program. Move it to your workflow", "upgrade", run_id, *session.code_of(run))
    elif can_move(run):
        suggest("No worker is serving it. To continue it", "resume", run_id, *session.code_of(run))
    else:
        code = ["--send-to" if word == "--engine" else word for word in session.code_of(run)]
        suggest("No worker is serving it. To start one", "worker", *code)


def verdict(approved: bool, expired: bool, by: str | None, reason: str | None) -> str:
    verdict = "expired" if expired else "approved" if approved else "rejected"
    return verdict + (f" by {by}" if by else "") + (f": {reason}" if reason else "")
