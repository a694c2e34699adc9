"""A Microsoft Agent Framework workflow whose every superstep adds a `Message` of 2 KiB to a conversation, and is
checkpointed. The conversation is either passed from executor to executor, or kept in the workflow's state.

- **waypost** is `WaypostCheckpointStorage`, which syncs each checkpoint.
- **files** is the framework's `FileCheckpointStorage`, which does not, and is the same in the rows of both stores.
- **floor** is the messages' own bytes.

A time includes the framework's own work, and reading the last checkpoint back by its id.
"""

import tempfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import DISK, TIME, Workload
from benchmarks.suites.core import MESSAGES


def conversation(size, storage, *, in_state):
    """Return the function that runs it, and gives the texts in its last checkpoint."""
    from agent_framework import FunctionExecutor, Message, WorkflowBuilder, WorkflowContext

    script = texts(size)

    async def speak(passed: list, ctx: WorkflowContext[list]) -> None:
        heard = ctx.get_state("messages", []) if in_state else passed
        messages = [*heard, Message("assistant", [script[len(heard)]])]
        if in_state or len(messages) == size:
            ctx.set_state("messages", messages)
        if len(messages) < size:
            await ctx.send_message([] if in_state else messages)

    saved = []

    class Noting:
        async def save(self, checkpoint):
            saved.append(await storage.save(checkpoint))
            return saved[-1]

    async def run():
        one, other = FunctionExecutor(speak, id="one"), FunctionExecutor(speak, id="other")
        builder = WorkflowBuilder(start_executor=one, checkpoint_storage=Noting(), max_iterations=size + 1)
        await builder.add_edge(one, other).add_edge(other, one).build().run([])
        return [message.text for message in (await storage.load(saved[-1])).state["messages"]]

    return run


def texts(size):
    return [message["text"] for message in inputs.messages(size)]


def contestants(*, in_state):
    async def waypost(bench):
        from waypost.integrations.agent_framework import WaypostCheckpointStorage

        async with WaypostCheckpointStorage(bench.store.url) as storage:
            await storage.get_latest(workflow_name="none")  # Connects, and creates the tables.
            await bench.measure(conversation(bench.size, storage, in_state=in_state))

    async def files(bench):
        from agent_framework import FileCheckpointStorage

        with tempfile.TemporaryDirectory() as folder:
            await bench.measure(conversation(bench.size, FileCheckpointStorage(folder), in_state=in_state))
            written = sum(file.stat().st_size for file in Path(folder).iterdir())
        runs = 1 + len(bench.samples[TIME])
        bench.samples[DISK] = [written / runs / 1024]

    return {"waypost": waypost, "files": files} | MESSAGES


WORKLOADS = [
    Workload("framework-passed", "{size:,} messages, passed along", [100], contestants(in_state=False), texts),
    Workload("framework-state", "{size:,} messages, in state", [100], contestants(in_state=True), texts),
]
