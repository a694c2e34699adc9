"""Running a workflow in this process: its progress, its questions, and where it stopped."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from waypost.calls import work
from waypost.cli import prompts, questions
from waypost.cli.progress import Progress
from waypost.cli.reports import run_as_json, say_outcome, say_what_continues
from waypost.cli.session import Session, without_secret
from waypost.cli.source import Source
from waypost.cli.terminal import Exit, LogLines, Terminal, exits_refused, short
from waypost.definition.results import WorkflowRunResult
from waypost.errors import ValidationError, WaypostError, WorkflowConflictError, WorkflowRunNotFoundError
from waypost.history import transitions
from waypost.history.run import Run
from waypost.runtime.client import AmbiguousRunError, WorkflowClient
from waypost.runtime.events import WorkflowEvent, stream_events
from waypost.runtime.jobs import runner as jobs
from waypost.stores.sqlite import SQLiteDatabase
from waypost.stores.store import Store
from waypost.stores.urls import default_store, open_store
from waypost.workflows.actions import resume_workflow
from waypost.workflows.base import Workflow

Call = Coroutine[Any, Any, WorkflowRunResult]

_SHOWN_AS_PROGRESS = jobs.__file__, work.__file__  # These log failed attempts, of steps and of calls.
_VERBS = {transitions.START: "Running", transitions.FORK: "Forking", transitions.RETRY: "Retrying"}


def store_of(workflow: Workflow, url: str | None, *, create: bool) -> Store:
    """The store that --store names, else the workflow's own, else the default one."""
    if url is not None:
        return open_store(url, create=create)
    own = workflow.checkpoint_store
    if not isinstance(own, Store):
        raise ValidationError(f"The command line cannot list the runs in a {type(own).__name__}. Pass --store.")
    if own is default_store():
        return open_store(create=create)
    if not create and isinstance(own.database, SQLiteDatabase) and not os.path.exists(own.database.label):
        return Store(SQLiteDatabase(own.database.label, create=False), own.namespace)
    return own


def shared_store(sources: Sequence[Source], url: str | None, *, create: bool) -> Store:
    """That of the files' workflows which are not steps of another."""
    stores = [store_of(each, url, create=create) for source in sources for each in source.outermost().values()]
    if len({(each.database.identity, each.namespace) for each in stores}) > 1:
        raise ValidationError("These workflows have different stores. Name one as FILE.py:NAME, or pass --store.")
    return stores[0]


def on_store(workflow: Workflow, store: Store) -> Workflow:
    return workflow if workflow.checkpoint_store is store else workflow.with_store(store)


def on_engine(workflows: list[Workflow], url: str | None) -> list[Workflow]:
    if url is None:
        return workflows
    from waypost.engines import open_adapter

    adapter = open_adapter(url)
    return [workflow.with_adapter(adapter) for workflow in workflows]


@contextlib.contextmanager
def logging_to(handler: logging.Handler, level: int) -> Iterator[None]:
    logger = logging.getLogger("waypost")
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@dataclass
class Runner:
    session: Session
    workflow: Workflow
    deps: Any = None
    run_id: str = ""  # As soon as it is known.

    async def drive(self, call: Call) -> Run:
        """Run the call, and go on after each question that the person answers, until the run ends or must wait."""
        handler = LogLines()
        handler.addFilter(lambda record: record.pathname not in _SHOWN_AS_PROGRESS)
        try:
            with logging_to(handler, logging.WARNING):
                run = await self._watch(call)
                while await self._ask(run):
                    run = await self._watch(self.carry_on(), recap=False)
                return run
        except asyncio.CancelledError:
            if self.run_id:
                self.session.terminal.say(f"Stopped. Run {short(self.run_id)} keeps all that it has finished.")
            raise

    async def finish(self, call: Call) -> Exit:
        try:
            run = await self.drive(call)
        except asyncio.CancelledError:
            if self.run_id:
                await say_what_continues(self.session, await self.session.load(self.run_id))
            raise
        terminal = self.session.terminal
        if terminal.as_json:
            terminal.json(run_as_json(run))
        else:
            say_outcome(self.session, run)
        await say_what_continues(self.session, run)
        return Exit.of(run.status)

    async def carry_on(self) -> WorkflowRunResult:
        """Continue the run after an answer. If a worker or another command has taken it first, wait for that one."""
        while True:
            try:
                return await resume_workflow(self.workflow, self.run_id, deps=self.deps)
            except WorkflowConflictError:
                await asyncio.sleep(0.1)

    async def _watch(self, call: Call, *, recap: bool = True) -> Run:
        session, terminal, task = self.session, self.session.terminal, None

        async def cancellable() -> WorkflowRunResult:
            nonlocal task
            task = asyncio.current_task()
            with exits_refused():  # A step's SystemExit would otherwise stop the event loop.
                return await call

        stream, progress = stream_events(cancellable()), None
        with contextlib.ExitStack() as stack:
            try:
                async for event in stream:
                    if progress is None:
                        progress = stack.enter_context(await self._begin(event, recap=recap))
                    progress.hear(event)
            finally:
                if task and not task.done():  # The run goes on without its reader, so stop it to free its lease.
                    task.cancel()
                    if not (await asyncio.wait([task], timeout=0.5))[0]:
                        terminal.say("Waiting for the running steps, to keep their results. Ctrl-C again leaves them.")
                        await asyncio.wait([task])
            self.run_id = (await stream.result()).run_id
            run = await session.load(self.run_id)
            if progress:
                progress.catch_up(run)
        return run

    async def _begin(self, first: WorkflowEvent, *, recap: bool) -> Progress:
        self.run_id, terminal = first.run_id, self.session.terminal
        if recap:
            verb = _VERBS.get(first.type or "", "Continuing")
            terminal.say(f"{verb} ", (self.workflow.name, "bold"), f" as {short(first.run_id)}")
        fresh = first.type == transitions.START
        before = None if fresh else (await self.session.replay(first.run_id, first.position)).run()
        return Progress(terminal, self.workflow.plan.shape, before, recap=recap)

    async def _ask(self, run: Run) -> bool:
        """Return whether any question was closed, so that the run can move."""
        session, terminal = self.session, self.session.terminal
        for interrupt in () if terminal.as_json else run.interrupts.values():
            questions.show_question(terminal, interrupt)
            terminal.say()
            terminal.say("Answer here, or from another terminal:" if terminal.asks else "To answer:")
            questions.show_commands(session, run, interrupt, continues=True)
            terminal.say()
            if terminal.asks and await prompts.settle(session, run.run_id, interrupt):
                return True
        return False


@contextlib.asynccontextmanager
async def runner_for(
    code: str,
    prefix: str | None,
    url: str | None,
    terminal: Terminal,
    deps: str | None = None,
    engine: str | None = None,
    *,
    at_checkpoint: bool = False,
) -> AsyncIterator[Runner]:
    """A runner for a workflow in `code`: the one that the given run belongs to, or else the file's only one."""
    with contextlib.redirect_stdout(sys.stderr) if terminal.as_json else contextlib.nullcontext():
        source = Source(code)
        if prefix is None:
            workflow, run_id = source.only(), ""
            store = store_of(workflow, url, create=True)
        else:
            store, run_id = await _find_run(source, prefix, url, terminal, at_checkpoint=at_checkpoint)
        async with Session(WorkflowClient(store), terminal, url) as session:
            if run_id:
                run = await session.client.summary(run_id)
                workflow = source.of_run(run.workflow_name, run.definition_digest)
            session.code = [source.target(workflow), *(["--deps", deps] if deps else [])]
            session.code += ["--engine", without_secret(engine)] if engine else []
            [workflow] = on_engine([on_store(workflow, session.client.store)], engine)
            async with source.deps(deps) as made:
                yield Runner(session, workflow, made, run_id)


async def _find_run(
    source: Source, prefix: str, url: str | None, terminal: Terminal, *, at_checkpoint: bool
) -> tuple[Store, str]:
    """Look for the run in the store of each of the file's workflows."""
    seen, found, misses = set(), [], []
    for workflow in source.workflows.values():
        try:
            store = store_of(workflow, url, create=False)
            if (place := (store.database.identity, store.namespace)) not in seen:
                seen.add(place)
                async with Session(client := WorkflowClient(store), terminal) as session:
                    run_id = (await session.locate(prefix))[0] if at_checkpoint else await client.resolve(prefix)
                found.append((store, run_id))
        except AmbiguousRunError:
            raise
        except WaypostError as error:
            misses.append(str(error))
    if len(found) > 1:
        labels = ", ".join(store.database.label for store, _ in found)
        raise AmbiguousRunError(f"{prefix!r} is in several stores: {labels}. Give more of it, or FILE.py:NAME.")
    if not found:
        raise WorkflowRunNotFoundError(" ".join(dict.fromkeys(misses)))
    return found[0]
