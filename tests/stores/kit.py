"""A workflow that counts, and ways to check and to disturb its store."""

import subprocess
import sys
import textwrap
from pathlib import Path

from waypost import SequentialAgent, WorkflowStep

ROOT = Path(__file__).parents[2]


class Counter:
    """A chain of steps that each add one. `meanwhile[n]` is awaited in the step that finds the count at n."""

    def __init__(self, store, steps=3, meanwhile=None, **options):
        self.store, self.steps, self.meanwhile, self.ran = store, steps, meanwhile or {}, []
        chain = [WorkflowStep(f"add_{n}", executor=self._add, output_key="count") for n in range(steps)]
        self.flow = SequentialAgent(name="counter", steps=chain, checkpoint_store=store, **options)

    async def _add(self, ctx):
        self.ran.append(count := ctx.state["count"])
        if action := self.meanwhile.pop(count, None):
            await action()
        return count + 1

    async def run(self, key=None):
        return await self.flow.run(state={"count": 0}, idempotency_key=key)

    async def check(self, result):
        """The run is complete, and has each transition once."""
        assert (result.status, result.state["count"]) == ("completed", self.steps)
        history = await self.store.list_checkpoints(result.run_id)
        assert [each.sequence for each in history] == list(range(len(history)))
        finished = [each.transition.node_name for each in history if each.transition.type == "workflow-step-finish"]
        assert finished == [f"add_{n}" for n in range(self.steps)]


async def execute(store, sql, *args):
    return await store.database.write(lambda tx: tx.execute(sql, *args))


def program(code, *args, **options):
    """Start Python on this code, with pipes."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes, **options)


def output_of(process):
    """It must end well, and without a word on stderr."""
    try:
        output, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output.strip()
