"""Starting and ending the processes around an engine."""

import asyncio
import contextlib
import os
import sys
import time
from pathlib import Path

from tests.engines.servers import PATIENCE_S, QUIET
from tests.servers.tether import Tethered

ROOT = Path(__file__).parents[2]


class Process(Tethered):
    def __init__(self, arguments, log, environment):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self.log.read_text()

    def until_serving(self):
        deadline = time.monotonic() + PATIENCE_S
        while "Taking steps" not in self.output:
            assert self.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return self


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def __exit__(self, *_):
        for process in self.processes:
            process.end()
            print(process.args, process.output, sep="\n")  # Shown if the test has failed.

    def python(self, *arguments, **environment):
        environment = QUIET | {"PREFECT_HOME": str(self.folder / "prefect")} | environment
        self.processes.append(Process(arguments, self.folder / f"{len(self.processes)}.log", environment))
        return self.processes[-1]

    def start(self, *arguments):
        return self.python("-m", "tests.engines.process", *arguments)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not (met := condition()):
            await asyncio.sleep(0.02)
    return met
