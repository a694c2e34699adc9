"""Showing an open question, and putting it to the person at the terminal."""

import asyncio
import getpass
import json
from dataclasses import dataclass

from waypost import clock
from waypost.cli.options import typed_value
from waypost.cli.session import Session
from waypost.cli.terminal import Terminal, brief, relative, short
from waypost.errors import ValidationError, WorkflowInterruptError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue

_POLL_SECONDS = 0.2
_YES, _NO = ("y", "yes"), ("n", "no")


@dataclass(frozen=True)
class Reply:
    approved: bool = True
    value: JsonValue = None
    reason: str | None = None


class _Refused(Exception):
    pass


def is_approval(interrupt: WorkflowInterrupt) -> bool:
    """Whether it wants a yes or a no, rather than a value."""
    return bool(interrupt.metadata.get("approval", interrupt.kind in ("gate", "crashes", "budget")))


def wants(interrupt: WorkflowInterrupt, kind: str) -> bool:
    return (interrupt.schema or {}).get("type") == kind


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have none.
        return None


def show_question(terminal: Terminal, interrupt: WorkflowInterrupt) -> None:
    """All of the payload, since an approval covers what was shown."""
    payload = interrupt.payload
    terminal.say()
    terminal.say(("? ", "bold yellow"), (interrupt.reason or "Go on?", "bold"), (f"  {place_of(interrupt)}", "dim"))
    shown = payload if isinstance(payload, dict) else {} if payload is None else {"about": payload}
    for key, value in shown.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > 70 and not isinstance(value, str):
            text = json.dumps(value, ensure_ascii=False, indent=2)
        if "\n" in text:
            terminal.say((f"  {key}:", "dim"))
            terminal.block(text, indent="  │ ")
        else:
            terminal.say((f"  {key}: ", "dim"), text)
    if interrupt.deadline_ms is not None:
        terminal.say((f"  The deadline is {relative(interrupt.deadline_ms)}.", "yellow"))


def place_of(interrupt: WorkflowInterrupt) -> str:
    return f"{interrupt.phase if interrupt.kind == 'gate' else 'in'} {interrupt.node_name or 'the run'}"


def show_commands(session: Session, run: Run, interrupt: WorkflowInterrupt, *, continues: bool) -> None:
    """They name the question, so that one pasted late cannot answer the run's next."""
    words = ["--question", short(interrupt.interrupt_id), *(["--continue", *session.code_of(run)] if continues else [])]
    run_id, say = short(run.run_id), session.terminal.say
    if is_approval(interrupt):
        say("  ", (session.command("approve", run_id, *words), "cyan"))
    else:
        say("  ", (session.command("answer", run_id, "VALUE", *words), "cyan"))
    say("  ", (session.command("reject", run_id, *words), "cyan"))
    if interrupt.schema and not is_approval(interrupt):
        say((f"  VALUE must fit {brief(interrupt.schema, 600)}", "dim"))


async def settle(session: Session, run_id: str, interrupt: WorkflowInterrupt) -> bool:
    """Ask until the question is closed, here or by another process. Return False if it is left for later."""
    asking = asyncio.create_task(_ask_and_record(session, run_id, interrupt))
    sequence = None
    try:
        while not (await asyncio.wait([asking], timeout=_POLL_SECONDS))[0]:
            seen, sequence = sequence, (await session.client.summary(run_id)).sequence
            if seen != sequence and interrupt.interrupt_id not in (await session.load(run_id)).interrupts:
                break
            if interrupt.deadline_ms is not None and interrupt.deadline_ms <= clock.now_ms():
                break
    finally:
        asking.cancel()
        await asyncio.wait([asking])
    return asking.cancelled() or asking.result()


async def _ask_and_record(session: Session, run_id: str, interrupt: WorkflowInterrupt) -> bool:
    terminal = session.terminal
    while True:
        try:
            reply = await (_ask_approval(terminal) if is_approval(interrupt) else _ask_value(terminal, interrupt))
            if reply is None:
                return False
            await session.client.answer(
                run_id,
                interrupt.interrupt_id,
                reply.value,
                approved=reply.approved,
                reason=reply.reason,
                by=user_name(),
            )
            return True
        except EOFError:
            return False
        except ValidationError as error:
            terminal.say((str(error), "red"))


async def _ask_approval(terminal: Terminal) -> Reply | None:
    while True:
        typed = (await terminal.ask(("Approve?", "bold"), (" yes, no, or Enter for later [y/n]:", "dim"))).lower()
        if typed in _YES:
            return Reply()
        if typed in _NO:
            return await _refusal(terminal)
        if not typed:
            return None


async def _refusal(terminal: Terminal) -> Reply:
    return Reply(False, reason=await terminal.ask(("Why not?", "bold"), (" optional:", "dim")) or None)


async def _ask_value(terminal: Terminal, interrupt: WorkflowInterrupt) -> Reply | None:
    """An object is asked for a field at a time."""
    root = interrupt.schema or {}
    schema = _followed(root, root)
    terminal.say(("Type /reject to refuse, or /later to leave it open.", "dim"))
    try:
        if not schema.get("properties"):
            return Reply(value=(await _ask_field(terminal, "Answer", schema, required=True))["Answer"])
        value: JsonObject = {}
        for name, each in schema["properties"].items():
            value |= await _ask_field(
                terminal, name, _followed(each, root), required=name in schema.get("required", ())
            )
        return Reply(value=value)
    except _Refused:
        return await _refusal(terminal)


async def _ask_field(terminal: Terminal, name: str, schema: JsonObject, *, required: bool) -> JsonObject:
    kind = schema.get("type")
    hint = " | ".join(map(str, schema["enum"])) if "enum" in schema else "y/n" if kind == "boolean" else kind
    hints = ", ".join(str(each) for each in (schema.get("description"), hint, not required and "optional") if each)
    while not (typed := await terminal.ask((name, "bold"), (f" ({hints}):" if hints else ":", "dim"))):
        if not required:
            return {}
    if typed in ("/reject", "/later"):
        raise _Refused if typed == "/reject" else EOFError
    if kind == "boolean" and typed.lower() in _YES + _NO:
        return {name: typed.lower() in _YES}
    return {name: typed_value(typed, name, wants_text=kind == "string")}


def _followed(schema: JsonValue, root: JsonObject) -> JsonObject:
    if not isinstance(schema, dict):
        return {}
    return {**root.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"), {}), **schema}


def find_question(run: Run, wanted: str | None) -> str:
    """The id of the question that `wanted` means: by its step, by the start of its id, or as the only one."""
    if wanted is None:
        found = list(run.interrupts) or list(run.answers)[-1:]  # The store will say who answered it.
    else:
        found = [key for key, each in run.interrupts.items() if wanted in (each.node_name, key)]
        starts = (wanted, f"wfi_{wanted}")
        found = found or [key for key in (*run.interrupts, *run.answers) if wanted and key.startswith(starts)]
    if len(found) == 1:
        return found[0]
    if not run.interrupts:
        raise WorkflowInterruptError(f"Run {run.run_id} is {run.status}, and has no open question.")
    listed = ", ".join(f"{short(key)} ({place_of(each)})" for key, each in list(run.interrupts.items())[:10])
    problem = "several open questions" if found else f"no open question {wanted!r}"
    raise WorkflowInterruptError(f"Run {run.run_id} has {problem}. Name one with --question: {listed}.")
