"""`waypost demo`: choosing which run the same command means, and telling how it went."""

import asyncio
import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.reports import headline, run_as_json
from waypost.cli.runner import Call, Runner
from waypost.cli.session import CODE, Session
from waypost.cli.terminal import Exit, short
from waypost.demo import build
from waypost.demo.git import find_release
from waypost.errors import ValidationError
from waypost.history.checkpoint import FINISHED
from waypost.history.run import Run
from waypost.history.values import JsonObject, fingerprint, to_json
from waypost.stores.commit import retry_key
from waypost.workflows.actions import resume_workflow, retry_workflow


async def demo(
    repository: Annotated[str, Argument(metavar="[REPOSITORY]", help="A git repository.")] = ".",
    since: Annotated[str | None, Option(metavar="REF", help="Start after this commit. Else the last tag.")] = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=100_000, help="Describe the newest N commits.")] = 100,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The file to write.")] = "RELEASE_NOTES.md",
    model: Annotated[
        str | None, Option(metavar="NAME", help="Have a model write the summary, named as Pydantic AI does.")
    ] = None,
    no_input: opt.NoInput = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Write release notes for a git repository, once you approve them. Kill it, and it continues."""
    release = find_release(Path(repository).expanduser().absolute(), since, limit)
    path = Path(output).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise ValidationError(f"{path} {'is a folder' if path.is_dir() else 'is in no folder'}. Check --output.")
    state = to_json({"release": dataclasses.asdict(release), "output": str(path), "model": model}, "The demo's input")
    workflow = build(model)
    async with Session.open(store, as_json, create=True, asks=not no_input) as session:
        session.code, session.anywhere = ["waypost.demo"], True
        runner = Runner(session, workflow.with_store(session.client.store))
        series = f"demo-{fingerprint([release.repository, since, limit, str(path), model])[:12]}-"
        earlier, number = await _latest(session, series)
        try:
            run = await runner.drive(await _next_call(runner, earlier, state, f"{series}{number + 1}"))
        except asyncio.CancelledError:
            session.terminal.say("Run the same command again to continue.")
            raise
        if as_json:
            session.terminal.json(run_as_json(run))
        _say_outcome(
            session, run, state, is_old=earlier is not None and earlier.status == "completed" and earlier == run
        )
    return Exit.OK if run.status == "suspended" else Exit.of(run.status)  # For the demo, asking is a success.


async def _latest(session: Session, series: str) -> tuple[Run | None, int]:
    """The last run of this same command, or its last retry; and how many it has started."""
    for summary in await session.client.runs(search=series, limit=1):
        run_id = summary.run_id
        while retried := await session.client.store.journal.find(retry_key(run_id)):
            run_id = retried
        return await session.load(run_id), int((summary.idempotency_key or "").removeprefix(series))
    return None, 0


async def _next_call(runner: Runner, earlier: Run | None, state: JsonObject, key: str) -> Call:
    session, workflow = runner.session, runner.workflow
    if earlier:
        current = earlier.state["release"] == state["release"]
        if earlier.status in FINISHED:
            if current and earlier.status == "failed":
                return retry_workflow(workflow, earlier.run_id)
            if current and earlier.status == "completed" and Path(earlier.state["written"]).exists():
                return resume_workflow(workflow, earlier.run_id)
        elif current or earlier.answers:  # An answer is honoured, whatever was committed since.
            return resume_workflow(workflow, earlier.run_id)
        else:
            await session.client.cancel(earlier.run_id, reason="The repository changed before it was approved.")
            session.terminal.say(f"The repository has changed, so a new draft replaces run {short(earlier.run_id)}.")
    return workflow.run(state=state, idempotency_key=key, metadata={CODE: session.code})


def _say_outcome(session: Session, run: Run, state: JsonObject, *, is_old: bool) -> None:
    say = session.terminal.say
    if run.status == "completed":
        written = run.state["written"]
        say("Nothing is new. The release notes are in " if is_old else "Wrote ", (written, "bold green"))
        if written != state["output"] and not is_old:
            say(f"{Path(state['output']).name} was there already, and was left as it is.")
        if run.state["release"] != state["release"]:
            say("The repository has changed since that draft. Run the same command again for a new one.")
        say("See each step: ", (session.command("show", short(run.run_id)), "cyan"))
        return
    say(*headline(run))
    if run.status == "failed":
        say("Once the cause is mended, run the same command again. It keeps the steps that finished.")
    elif run.status == "cancelled":
        say("Nothing was written. Run the same command again for a new draft.")
    else:
        say("It holds no process meanwhile. Answer as above, or run the same command again at a terminal.")
