"""Finding workflows in the file or module that the user names. Nothing that a store holds is ever imported."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from waypost import blocking
from waypost.errors import ValidationError
from waypost.runtime.schedules.schedule import Schedule
from waypost.workflows.base import Workflow


class Source:
    """`FILE.py` or `package.module`, with `:NAME` for one workflow in it."""

    def __init__(self, target: str) -> None:
        place, colon, name = target.rpartition(":")
        self._name = name if colon and name.isidentifier() else None
        self._place = place if self._name else target
        is_module = not self._place.endswith(".py") and all(part.isidentifier() for part in self._place.split("."))
        self._path = None if is_module else Path(self._place).expanduser().resolve()
        self._module = self._import()
        self.workflows = self._find()

    def _import(self) -> ModuleType:
        if self._path and not (self._path.is_file() and self._path.suffix == ".py"):
            raise ValidationError(f"There is no Python file {self._place}. Name a workflow as FILE.py:NAME.")
        folder = str(self._path.parent) if self._path else os.getcwd()
        if folder not in sys.path:
            sys.path.insert(0, folder)
        try:
            with blocking.forbidden():  # A script that runs its workflow at its top level must not do so here.
                return _import_file(self._path) if self._path else importlib.import_module(self._place)
        except (Exception, SystemExit) as error:
            # A refused `asyncio.run(main())` leaves its coroutine unawaited, which is not the user's mistake.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                traceback.clear_frames(error.__traceback__)
            raise ValidationError(f"{self._place} cannot be loaded: {_explained(error, folder)}") from None

    def _find(self) -> dict[str, Workflow]:
        found = {name: each for name, each in vars(self._module).items() if isinstance(each, Workflow)}
        if self._name in found:
            return {self._name: found[self._name]}
        if self._name and hasattr(self._module, self._name):
            kind = type(getattr(self._module, self._name)).__name__
            raise ValidationError(f"{self._name} in {self._place} is a {kind}, not a workflow. Was build() called?")
        if not found:
            raise ValidationError(f"{self._place} has no workflow. Assign a built one to a name at its top level.")
        if self._name:
            raise ValidationError(f"{self._place} has no workflow {self._name}. It has: {', '.join(found)}.")
        return found

    def schedules(self) -> list[tuple[Schedule, Workflow]]:
        """Those at the file's top level, alone or in a list. With `:NAME`, only that workflow's."""
        members = (each if isinstance(each, list | tuple) else [each] for each in vars(self._module).values())
        found = {id(each): each for some in members for each in some if isinstance(each, Schedule)}
        plans = [workflow.plan for workflow in self.workflows.values()]
        return [
            (each, each.workflow)
            for each in found.values()
            if isinstance(each.workflow, Workflow) and (self._name is None or each.workflow.plan in plans)
        ]

    def outermost(self) -> dict[str, Workflow]:
        """The file's workflows that are not steps of another, each under the first name that it has."""
        passed = {inner for workflow in self.workflows.values() for inner in _nested(workflow)}
        found = {}
        for name, workflow in self.workflows.items():
            if workflow not in passed:
                found[name] = workflow
                passed.add(workflow)
        return found

    def only(self) -> Workflow:
        found = self.outermost()
        if len(found) > 1:
            raise ValidationError(
                f"{self._place} has several workflows: {', '.join(found)}. Name one, as {self._place}:{min(found)}."
            )
        return next(iter(found.values()))

    def of_run(self, name: str, digest: str) -> Workflow:
        """The run's own definition, else a workflow of its name, so that a later error can say what has changed."""
        named = [workflow for workflow in self.workflows.values() if workflow.name == name]
        if not named:
            raise ValidationError(f"The run belongs to workflow {name!r}, which {self._place} does not offer.")
        return next((workflow for workflow in named if workflow.definition_digest == digest), named[-1])

    def function(self, name: str) -> object:
        """The file's function of that name, or None."""
        found = getattr(self._module, name, None)
        return found if callable(found) else None

    def target(self, workflow: Workflow) -> str:
        """The `FILE.py:NAME` that finds this workflow from any folder."""
        name = next(name for name, each in self.workflows.items() if each.plan is workflow.plan)
        return f"{self._path or self._place}:{name}"

    @contextlib.asynccontextmanager
    async def deps(self, name: str | None) -> AsyncIterator[Any]:
        """The steps' deps. A function or a class is called first; a context manager stays open while they run."""
        if name is not None and not hasattr(self._module, name):
            raise ValidationError(f"{self._place} has no {name} to use as --deps.")
        passing: BaseException | None = None  # The command's own error, raised even if the context swallows it.
        try:
            async with contextlib.AsyncExitStack() as stack:
                deps = None if name is None else await _made(getattr(self._module, name), stack)
                try:
                    yield deps
                except BaseException as error:
                    passing = error
                    raise
        except (Exception, SystemExit) as error:
            if not isinstance(passing, Exception | SystemExit):
                raise ValidationError(f"--deps {name} failed: {type(error).__name__}: {error}") from None
        if passing is not None:
            raise passing


async def _made(deps: Any, stack: contextlib.AsyncExitStack) -> Any:
    """Any other object is the deps itself, even if it can be called."""
    if not (inspect.isroutine(deps) or isinstance(deps, type | functools.partial)):
        return deps
    made = deps()
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, contextlib.AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made


def _import_file(path: Path) -> ModuleType:
    # Import it under its own name if that is free, because recorded exceptions and pickles use that name.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    spec = importlib.util.spec_from_file_location(f"_workflow_{path.stem}" if taken else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explained(error: BaseException, folder: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    if isinstance(error, blocking.BlockingForbiddenError) or "running event loop" in str(error):
        return f'it runs a workflow as it is imported{where}. Put that under `if __name__ == "__main__":`.'
    return f"{type(error).__name__}: {error}{where}"


def _nested(workflow: Workflow) -> Iterator[Workflow]:
    for step in workflow.steps:
        if isinstance(step.agent, Workflow):
            yield step.agent
            yield from _nested(step.agent)
