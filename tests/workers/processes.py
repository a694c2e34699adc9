"""Workers in processes of their own, and a file in which their steps note what they do."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from waypost import Worker

ROOT = Path(__file__).parents[2]


class Fleet:
    """Starts `python -m module FOLDER *args`, which calls `serve`. All are killed at the end of `with`."""

    def __init__(self, module, folder, *args, key=None):
        self.folder = Path(folder)
        self.processes = []
        self._environment = key and os.environ | {"WAYPOST_KEY": key}
        self._command = [sys.executable, "-m", module, *map(str, [folder, *args])]
        (self.folder / "notes").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.processes.append(subprocess.Popen(self._command, cwd=ROOT, env=self._environment, stderr=log))
        return self.processes[-1]

    def log(self, process=None):
        lines = (self.folder / "log").read_text().splitlines()
        return "\n".join(line for line in lines if process is None or line.startswith(f"{process.pid} "))

    def is_serving(self, process):
        return "Serving" in self.log(process)

    def notes(self, **wanted):
        whole_lines = (self.folder / "notes").read_text().split("\n")[:-1]
        return [SimpleNamespace(**each) for each in map(json.loads, whole_lines) if wanted.items() <= each.items()]


def note(ctx, what, **more):
    """One append, which a kill cannot tear and other processes cannot split."""
    facts = {"run_id": ctx.run_id, "what": what, "path": ctx.path, "key": ctx.idempotency_key} | more
    with (ctx.deps / "notes").open("ab", buffering=0) as notes:
        notes.write(f"{json.dumps(facts | {'pid': os.getpid(), 'at': time.time()})}\n".encode())


def serve(workflows, folder, **options):
    logging.basicConfig(level=logging.INFO, format="%(process)d %(levelname)s %(message)s")
    asyncio.run(Worker(workflows, deps=Path(folder), **options).run())
