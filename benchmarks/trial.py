"""One contestant on one workload, size and store, in a process of its own."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import DISK, FLOOR, MEMORY, Bench
from benchmarks.memory import peak_memory_mib
from benchmarks.stores import Store

TIMEOUT_S = 600
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "LANGSMITH_TRACING_V2": "false", "LANGSMITH_TRACING": "false"}


@dataclass
class Trial:
    suite: str
    workload: str
    size: int
    store: str | None
    contestant: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    error: str | None = None

    @property
    def definition(self):
        return next(each for each in suites.load(self.suite).WORKLOADS if each.name == self.workload)

    @property
    def title(self):
        return self.definition.title.format(size=self.size)

    def run(self, folder: Path, store: Store | None, **options):
        """Fill in `samples`, or `error`."""
        job = json.dumps({"trial": asdict(self), "store": store and asdict(store), "options": options})
        output = folder / "samples.json"
        # Without cached bytecode, import time and memory would be mostly the compiler's.
        environment = os.environ | NO_TELEMETRY | {"PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-m", __name__, job, output]
        with subprocess.Popen(command, stdout=sys.stderr, env=environment, start_new_session=True) as child:
            try:
                if child.wait(TIMEOUT_S):
                    self.error = "failed"
                else:
                    self.samples = json.loads(output.read_text())
            except subprocess.TimeoutExpired:
                self.error = "timed out"
            finally:
                with suppress(ProcessLookupError):  # Whatever the entry started goes with it.
                    os.killpg(child.pid, signal.SIGKILL)


def take_samples(job):
    trial = Trial(**job["trial"])
    bench = Bench(trial.definition, trial.size, job["store"] and Store(**job["store"]), **job["options"])
    asyncio.run(trial.definition.entrants(trial.size, trial.store)[trial.contestant](bench))
    if trial.contestant in trial.definition.servers:  # Their bytes and memory are mostly the server's.
        bench.samples.pop(DISK)
    elif trial.contestant != FLOOR:
        bench.samples.setdefault(MEMORY, [peak_memory_mib()])
    return bench.samples


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(take_samples(json.loads(sys.argv[1]))))
