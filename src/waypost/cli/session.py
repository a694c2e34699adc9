"""What every command works with: a store, a terminal, and the words for the next command."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from waypost.cli.terminal import Terminal, short
from waypost.errors import WorkflowRunNotFoundError
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.runtime.client import WorkflowClient
from waypost.stores.sqlite import SQLiteDatabase
from waypost.stores.urls import DEFAULT_PATH, open_store, without_passwords

# In a run's metadata: the arguments that name its code. They are only ever printed, for a person to run.
CODE = "waypost_code"


@dataclass
class Session:
    client: WorkflowClient
    terminal: Terminal
    url: str | None = None  # As given by --store.
    code: list[str] = field(default_factory=list)  # The arguments that named the workflow.
    anywhere: bool = False  # Printed commands must work in any folder, whatever is on the PATH.

    @classmethod
    def open(cls, url: str | None, as_json: bool = False, *, create: bool = False, asks: bool = True) -> Self:
        return cls(WorkflowClient(open_store(url, create=create)), Terminal(as_json=as_json, asks=asks), url)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.client.store.close()

    async def load(self, prefix: str) -> Run:
        return await self.client.store.journal.load(await self.client.resolve(prefix))

    async def locate(self, reference: str) -> tuple[str, int | None]:
        """The run and the sequence in `RUN`, `RUN@N` or a checkpoint's id."""
        if found := re.fullmatch(r"(.+)@([0-9]{1,15})", reference):
            return await self.client.resolve(found[1]), int(found[2])
        try:
            return await self.client.resolve(reference), None
        except WorkflowRunNotFoundError:
            if checkpoint := await self.client.store.load_checkpoint(reference):
                return checkpoint.run_id, checkpoint.sequence
            raise

    async def replay(self, run_id: str, sequence: int | None = None) -> Replay:
        """The run as it stood at a checkpoint, by default its latest."""
        log = await self.client.store.journal.log(run_id, whole=sequence is not None)
        if sequence is None:
            return log.replay()
        for _, change, replay in log.steps():
            if change.sequence == sequence:
                return replay
        raise WorkflowRunNotFoundError(
            f"Run {run_id} has no checkpoint {sequence}. List them: {self.command('history', short(run_id))}"
        )

    def command(self, *words: str) -> str:
        """A command on this store, as a person can paste it."""
        return shlex.join([*self._program(), *words, *self._store_option()])

    def _program(self) -> list[str]:
        script = shutil.which("waypost", path=sysconfig.get_path("scripts"))
        if script is None:
            return [sys.executable, "-m", "waypost"]
        on_path = shutil.which("waypost")
        return ["waypost" if on_path and not self.anywhere and os.path.samefile(on_path, script) else script]

    def _store_option(self) -> list[str]:
        database = self.client.store.database
        if (
            isinstance(database, SQLiteDatabase) and self.client.store.namespace == "default"
        ):  # A bare path means that one.
            is_default = "WAYPOST_STORE" not in os.environ and Path(DEFAULT_PATH).resolve() == Path(database.label)
            return [] if is_default and not self.anywhere else ["--store", database.label]
        if self.url is None:
            return []
        return ["--store", without_secret(self.url)]

    def code_of(self, run: Run) -> list[str]:
        """The arguments that name a run's code: this command's, else its first command's, else a placeholder."""
        match self.code or run.header.metadata.get(CODE):
            case [str(), *_] as words if all(isinstance(word, str) for word in words):
                return list(words)
        return ["FILE.py"]


def without_secret(url: str) -> str:
    """The URL, or a placeholder if it holds a password."""
    return url if without_passwords(url) == url else "URL"
