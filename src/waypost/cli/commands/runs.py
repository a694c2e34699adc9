"""The commands that need a workflow's code."""

from pathlib import Path
from typing import Annotated

from typer import Option

from waypost.cli import options as opt
from waypost.cli.reports import headline, say_what_continues
from waypost.cli.runner import runner_for
from waypost.cli.session import CODE
from waypost.cli.terminal import Exit, Terminal
from waypost.history.attachments import Attachment
from waypost.history.snapshot import latest_id
from waypost.runtime.operations import IfBusy
from waypost.workflows.actions import fork_workflow, resume_workflow, start_workflow

Prompt = Annotated[str | None, Option(metavar="TEXT", help="The run's prompt.")]
Attach = Annotated[list[Path] | None, Option(metavar="FILE", help="A file or an image for the prompt. Repeatable.")]
Thread = Annotated[str | None, Option(metavar="ID", help="The conversation that it continues.")]
Priority = Annotated[int, Option(metavar="N", help="Higher goes first, in the queue and at a limit.")]
Tenant = Annotated[str | None, Option(metavar="NAME", help="Whose run it is. Tenants take turns.")]
Timeout = Annotated[str | None, Option(metavar="TIME", help="Cancel the run if it is unfinished after this long.")]
Metadata = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Text to find the run by. Repeatable.")]


def _metadata(given: list[str] | None, code: list[str]) -> dict[str, object]:
    return {**opt.pairs(given, "--metadata KEY=VALUE"), CODE: code}


async def run(
    code: opt.Code,
    prompt: Prompt = None,
    attach: Attach = None,
    state: opt.State = None,
    settings: opt.Settings = None,
    key: opt.Key = None,
    thread: Thread = None,
    priority: Priority = 0,
    tenant: Tenant = None,
    timeout: Timeout = None,
    metadata: Metadata = None,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    no_input: opt.NoInput = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Run a workflow here, until it finishes or waits."""
    async with runner_for(code, None, store, Terminal(as_json=as_json, asks=not no_input), deps, engine) as runner:
        first = opt.read_state(state, settings, runner.workflow.plan)
        return await runner.finish(
            runner.workflow.run(
                prompt=_with_files(prompt, attach),
                state=first,
                idempotency_key=key,
                thread_id=thread,
                deps=runner.deps,
                metadata=_metadata(metadata, runner.session.code),
                priority=priority,
                tenant=tenant,
                timeout_ms=None if timeout is None else opt.read_duration_ms(timeout, "--timeout"),
            )
        )


async def start(
    code: opt.Code,
    prompt: Prompt = None,
    attach: Attach = None,
    state: opt.State = None,
    settings: opt.Settings = None,
    key: opt.Key = None,
    thread: Thread = None,
    if_busy: Annotated[IfBusy, Option(metavar="WHAT", help="queue, reject or supersede, on a busy thread.")] = "queue",
    priority: Priority = 0,
    tenant: Tenant = None,
    timeout: Timeout = None,
    metadata: Metadata = None,
    at: Annotated[str | None, Option(metavar="TIME", help="Not before this time, or this long from now.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Queue a run for a worker, and print its id."""
    start_at_ms = None if at is None else opt.read_time_ms(at, "--at", ahead=True)
    terminal = Terminal(as_json=True)  # The id alone is the data, for `id=$(waypost start ...)`.
    async with runner_for(code, None, store, terminal) as runner:
        first = opt.read_state(state, settings, runner.workflow.plan)
        run_id = await start_workflow(
            runner.workflow,
            start_at_ms=start_at_ms,
            prompt=_with_files(prompt, attach),
            state=first,
            idempotency_key=key,
            thread_id=thread,
            if_busy=if_busy,
            metadata=_metadata(metadata, runner.session.code),
            priority=priority,
            tenant=tenant,
            timeout_ms=None if timeout is None else opt.read_duration_ms(timeout, "--timeout"),
        )
        if as_json:
            terminal.json({"run_id": run_id})
        else:
            terminal.datum(run_id)
        queued = await runner.session.load(run_id)
        if queued.status != "running":
            terminal.say(*headline(queued))
        await say_what_continues(runner.session, queued)


async def resume(
    run: opt.RunId,
    code: opt.Code,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    no_input: opt.NoInput = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Continue a run that was answered, interrupted or killed."""
    async with runner_for(code, run, store, Terminal(as_json=as_json, asks=not no_input), deps, engine) as runner:
        return await runner.finish(resume_workflow(runner.workflow, runner.run_id, deps=runner.deps))


async def fork(
    run: opt.Checkpoint,
    code: opt.Code,
    state: opt.State = None,
    settings: opt.Settings = None,
    key: opt.Key = None,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    no_input: opt.NoInput = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Start a new run from a checkpoint, with changes to its state."""
    terminal = Terminal(as_json=as_json, asks=not no_input)
    async with runner_for(code, run, store, terminal, deps, engine, at_checkpoint=True) as runner:
        updates = opt.read_state(state, settings, runner.workflow.plan)
        run_id, sequence = await runner.session.locate(run)
        at = None if sequence is None else latest_id((await runner.session.replay(run_id, sequence)).run())
        return await runner.finish(
            fork_workflow(
                runner.workflow, run_id, checkpoint_id=at, state_updates=updates, idempotency_key=key, deps=runner.deps
            )
        )


def _with_files(prompt: str | None, paths: list[Path] | None) -> str | list[str | Attachment] | None:
    if not paths:
        return prompt
    files = [Attachment.from_file(path.expanduser()) for path in paths]
    return [prompt, *files] if prompt else [*files]
