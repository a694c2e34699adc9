"""The commands that serve until they are stopped."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.runner import logging_to, on_engine, on_store, shared_store
from waypost.cli.source import Source
from waypost.cli.terminal import LogLines
from waypost.errors import ValidationError
from waypost.runtime.workers.pruning import Retention
from waypost.runtime.workers.worker import Worker
from waypost.stores.store import Store
from waypost.stores.urls import open_store
from waypost.workflows.base import Workflow

_CONCURRENCY, _GRACE = 100, "25s"

Deps = Annotated[str | None, Option(metavar="NAME", help="The steps' deps: an object or a function in the first file.")]
SendTo = Annotated[str | None, Option(metavar="URL", help="Send the runs' steps to this engine, as run --engine does.")]


async def worker(
    code: Annotated[list[str], Argument(metavar="FILE.py[:NAME]...", help="The files or modules with the workflows.")],
    engine: Annotated[
        str | None, Option(metavar="URL", help="Run the steps that this engine hands out, instead of a store's runs.")
    ] = None,
    send_to: SendTo = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="How many runs at a time.")] = _CONCURRENCY,
    grace: Annotated[str, Option(metavar="TIME", help="How long running steps get to finish when it stops.")] = _GRACE,
    deps: Deps = None,
    on_question: Annotated[
        str | None, Option(metavar="NAME", help="A function in the files, to call for each question that opens.")
    ] = None,
    on_finish: Annotated[
        str | None, Option(metavar="NAME", help="A function in the files, to call for each run that ends.")
    ] = None,
    prune_after: Annotated[
        str | None, Option(metavar="AGE", help="Delete its workflows' runs that finished this long ago, such as 30d.")
    ] = None,
    store: opt.StoreUrl = None,
) -> None:
    """Continue the runs that are queued, answered, due or abandoned, until stopped."""
    grace_ms = opt.read_duration_ms(grace, "--grace")
    if engine is not None and (concurrency, grace, store, send_to) != (_CONCURRENCY, _GRACE, None, None):
        raise ValidationError(
            "An engine's worker drives no runs, so --store, --send-to, --concurrency and --grace do not apply."
        )
    if engine is not None and (on_question or on_finish):
        raise ValidationError("An engine's worker sees no questions and no runs. Give the hooks to a store's worker.")
    if engine is not None and prune_after is not None:
        raise ValidationError("An engine's worker has no store to prune. Give --prune-after to a store's worker.")
    retention = [] if prune_after is None else [Retention(opt.read_duration_ms(prune_after, "--prune-after"))]
    sources = [Source(each) for each in code]
    hooks = {"on_question": _hook(sources, on_question), "on_finish": _hook(sources, on_finish)}
    async with sources[0].deps(deps) as made:
        if engine is not None:
            from waypost.engines import serve

            workflows = [workflow for source in sources for workflow in source.workflows.values()]
            serving = asyncio.create_task(serve(engine, workflows, deps=made))
            stopping = _stopping(lambda again: serving.cancel(), "Cancelling the running steps, for another worker.")
            with _logging(), stopping, contextlib.suppress(asyncio.CancelledError):
                await serving
            return
        shared, workflows = _served(sources, store)
        async with shared:
            schedules = [
                dataclasses.replace(each, workflow=on_engine([on_store(flow, shared)], send_to)[0])
                for source in sources
                for each, flow in source.schedules()
            ]
            working = Worker(
                on_engine(workflows, send_to),
                schedules=schedules,
                deps=made,
                concurrency=concurrency,
                grace_ms=grace_ms,
                retention=retention,
                **hooks,
            )
            stopping = _stopping(lambda again: working.stop(0 if again else None), "Waiting for the running steps.")
            with _logging(), stopping:
                await working.run()


def _hook(sources: Sequence[Source], name: str | None) -> Any:
    if name is None:
        return None
    for source in sources:
        if function := source.function(name):
            return function
    raise ValidationError(f"The workflows' files have no function {name} at their top level.")


async def links(
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 7879,
    store: opt.StoreUrl = None,
) -> None:
    """Serve the pages of signed links to questions, without the inspector."""
    try:
        from waypost.ui import serve_questions
    except ModuleNotFoundError as error:
        raise ValidationError(str(error)) from None
    with _logging():
        await serve_questions(store, host=host, port=port)


async def ui(
    code: Annotated[
        list[str] | None, Argument(metavar="[FILE.py]...", help="Workflows to continue, retry and fork.")
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 7878,
    read_only: Annotated[bool, Option("--read-only", help="Let nobody change a run.")] = False,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name that it is reached by. Repeatable.")
    ] = None,
    send_to: SendTo = None,
    deps: Deps = None,
    store: opt.StoreUrl = None,
) -> None:
    """Serve the web inspector."""
    try:
        from waypost.ui import serve
    except ModuleNotFoundError as error:
        raise ValidationError(str(error)) from None
    sources = [Source(each) for each in code or ()]
    if (deps or send_to) and not sources:
        raise ValidationError("--deps and --send-to are for running steps. Add FILE.py.")
    shared, workflows = (
        _served(sources, store, create=not read_only) if sources else (open_store(store, create=False), [])
    )
    async with shared, sources[0].deps(deps) if sources else contextlib.nullcontext() as made:
        with _logging():
            await serve(
                shared,
                workflows=on_engine(workflows, send_to),
                host=host,
                port=port,
                read_only=read_only,
                allowed_hosts=allow_host or (),
                deps=made,
            )


def _served(sources: Sequence[Source], url: str | None, *, create: bool = True) -> tuple[Store, list[Workflow]]:
    """Every workflow in the files, on the store of those that are not steps of another."""
    shared = shared_store(sources, url, create=create)
    return shared, [on_store(each, shared) for source in sources for each in source.workflows.values()]


def _logging() -> contextlib.AbstractContextManager[None]:
    handler = LogLines()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return logging_to(handler, logging.INFO)


@contextlib.contextmanager
def _stopping(stop: Callable[[bool], object], notice: str) -> Iterator[None]:
    """Call `stop` on Ctrl-C or SIGTERM, with whether it has been called before."""
    loop, again = asyncio.get_running_loop(), False

    def asked_to_stop() -> None:
        nonlocal again
        if not again:
            print(f"{notice} A second Ctrl-C or SIGTERM stops at once.", file=sys.stderr)
        stop(again)
        again = True

    numbers = signal.SIGINT, signal.SIGTERM
    before = {number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(asked_to_stop)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
