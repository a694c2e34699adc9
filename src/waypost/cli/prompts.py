"""Putting an open question to the person at the terminal."""

import asyncio
from dataclasses import dataclass, replace

from waypost import clock
from waypost.cli.options import NO, YES, typed_value
from waypost.cli.questions import user_name
from waypost.cli.schemas import Schema
from waypost.cli.session import Session
from waypost.cli.terminal import Terminal
from waypost.errors import ValidationError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.values import JsonObject, JsonValue

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Reply:
    approved: bool = True
    value: JsonValue = None
    reason: str | None = None


class _Refused(Exception):
    pass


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
    if asking.cancelled():
        session.terminal.say(("The question was closed meanwhile.", "dim"))
    return asking.cancelled() or asking.result()


async def _ask_and_record(session: Session, run_id: str, interrupt: WorkflowInterrupt) -> bool:
    terminal = session.terminal
    while True:
        try:
            reply = await (_ask_approval if interrupt.is_approval else _ask_value)(terminal, interrupt)
            await session.client.answer(
                run_id,
                interrupt.interrupt_id,
                reply.value,
                approved=reply.approved,
                reason=reply.reason,
                by=user_name(),
            )
            return True
        except EOFError:  # Ctrl-D, and all else that means "later".
            return False
        except ValidationError as error:
            terminal.say((str(error), "red"))


async def _ask_approval(terminal: Terminal, interrupt: WorkflowInterrupt) -> _Reply:
    arguments = Schema.of_tool(interrupt).fields
    choices = f" [y]es, [n]o, {'[e]dit, ' * bool(arguments)}or Enter for later:"
    while typed := (await terminal.ask(("Approve?", "bold"), (choices, "dim"))).lower():
        if arguments and typed in ("e", "edit"):
            terminal.say(("Enter keeps an argument as it is. After the last one, the call is approved.", "dim"))
            return await _ask_fields(
                terminal, {name: replace(each, required=False) for name, each in arguments.items()}
            )
        if typed in YES:
            return _Reply()
        if typed in NO:
            return await _refusal(terminal)
    raise EOFError


async def _refusal(terminal: Terminal) -> _Reply:
    return _Reply(False, reason=await terminal.ask(("Why not?", "bold"), (" (optional):", "dim")) or None)


async def _ask_value(terminal: Terminal, interrupt: WorkflowInterrupt) -> _Reply:
    """An object is asked for a field at a time."""
    schema = Schema.of(interrupt)
    terminal.say(("Type /reject to refuse, or /later to leave it open.", "dim"))
    if schema.fields:
        return await _ask_fields(terminal, schema.fields)
    reply = await _ask_fields(terminal, {"Answer": schema})
    if not reply.approved:
        return reply
    value = reply.value["Answer"]
    if interrupt.schema is None and isinstance(value, str) and value.lower() in NO:
        return await _ask_what_no_means(terminal, value)
    return _Reply(value=value)


async def _ask_what_no_means(terminal: Terminal, no: str) -> _Reply:
    """Code that asks without a schema may never look at the answer, and would then go on after a "no"."""
    choices = " [r]efuse, [a]nswer with that text, or Enter for later:"
    while typed := (await terminal.ask(("Any answer lets the run go on.", "bold"), (choices, "dim"))).lower():
        if typed in ("r", "refuse"):
            return await _refusal(terminal)
        if typed in ("a", "answer"):
            return _Reply(value=no)
    raise EOFError


async def _ask_fields(terminal: Terminal, fields: dict[str, Schema]) -> _Reply:
    value: JsonObject = {}
    try:
        for name, each in fields.items():
            value |= await _ask_field(terminal, name, each)
    except _Refused:
        return await _refusal(terminal)
    return _Reply(value=value)


async def _ask_field(terminal: Terminal, name: str, schema: Schema) -> JsonObject:
    hint = "y/n" if schema.is_boolean else schema.sketch()
    hints = ", ".join(filter(None, [schema.description, hint, "optional" * (not schema.required)]))
    while True:
        typed = await terminal.ask((name, "bold"), (f" ({hints}):" if hints else ":", "dim"))
        if typed in ("/reject", "/later"):
            raise _Refused if typed == "/reject" else EOFError
        if not typed:
            if schema.required:
                continue
            return {}
        try:
            value = typed_value(typed, "That", schema)
            if not (fault := schema.fault(value)):
                return {name: value}
        except ValidationError as error:
            fault = str(error)
        terminal.say((fault, "red"))
