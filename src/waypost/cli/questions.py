"""Finding an open question, and showing it with the commands that answer it."""

import getpass
import json
from collections.abc import Sequence

from waypost.cli.schemas import Schema
from waypost.cli.session import Session
from waypost.cli.terminal import Terminal, relative, short
from waypost.errors import WorkflowInterruptError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.run import Run
from waypost.history.values import JsonObject
from waypost.inspection.questions import Subject, form_of, title_of


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have none.
        return None


def show_question(terminal: Terminal, interrupt: WorkflowInterrupt, subjects: Sequence[Subject] = ()) -> None:
    """Show the payload uncut: a person must see all that they approve."""
    payload = {each.label: each.value for each in subjects} or interrupt.payload
    if interrupt.kind == "changed":
        payload = {side: "\n".join(map(_as_written, calls)) for side, calls in (interrupt.payload or {}).items()}
    terminal.say()
    terminal.say(("? ", "bold yellow"), (title_of(interrupt), "bold"), (f"  {place_of(interrupt)}", "dim"))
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
    for problem in form.problems if (form := form_of(interrupt)) else ():
        terminal.say((f"  The last answer was not accepted. {problem}", "red"))
    if interrupt.deadline_ms is not None:
        terminal.say((f"  The deadline is {relative(interrupt.deadline_ms)}.", "yellow"))


def _as_written(call: JsonObject) -> str:
    return f"{call['kind']} {call['name']}({call['arguments']})" + (f", {call['status']}" if "status" in call else "")


def place_of(interrupt: WorkflowInterrupt) -> str:
    return f"{interrupt.phase if interrupt.kind == 'gate' else 'in'} {interrupt.node_name or 'the run'}"


def show_commands(session: Session, run: Run, interrupt: WorkflowInterrupt, *, continues: bool) -> None:
    """Show the commands that answer it. Each names the question, so one pasted late cannot answer a later one."""
    words = ["--question", short(interrupt.interrupt_id), *(["--continue", *session.code_of(run)] if continues else [])]
    run_id, terminal = short(run.run_id), session.terminal
    accept = ["approve", run_id] if interrupt.is_approval else ["answer", run_id, "VALUE"]
    if not interrupt.is_approval and interrupt.schema is None:  # Its code may want no more than a yes.
        terminal.say("  ", (session.command("approve", run_id, *words), "cyan"))
    terminal.say("  ", (session.command(*accept, *words), "cyan"))
    if continues and terminal.asks:  # The prompt that follows tells the rest.
        return
    terminal.say("  ", (session.command("reject", run_id, *words), "cyan"))
    if not interrupt.is_approval and (sketch := Schema.of(interrupt).sketch()):
        terminal.say((f"  VALUE is {sketch}", "dim"))
    if (arguments := Schema.of_tool(interrupt)).fields:
        terminal.say((f"  To correct the call, approve with --value and any part of {arguments.sketch()}", "dim"))


def find_question(run: Run, wanted: str | None) -> str:
    """The id of the question that `wanted` means: by its step, by the start of its id, or as the only one."""
    if wanted is None:
        found = list(run.interrupts) or list(run.answers)[-1:]  # With none open, the error names who answered.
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
