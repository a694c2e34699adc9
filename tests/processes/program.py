"""Runs or continues one run, and prints how it ended: `python -m tests.processes.program FOLDER STORE LEASE_TTL_MS`."""

import asyncio
import json
import operator
import sys
import time
from pathlib import Path

from tests.workers.processes import note
from waypost import (
    LoopAgent,
    WaypostError,
    WorkflowBuilder,
    WorkflowConflictError,
    WorkflowLeaseLostError,
    WorkflowStep,
)


async def noted(ctx):
    """It stays at work for as long as the file named hold has its path."""
    note(ctx, "began")
    while (ctx.deps / "hold").read_text() == ctx.path:
        await asyncio.sleep(0.01)
    return [ctx.path]


def build(store, lease_ttl_ms):
    laps = [WorkflowStep(name, noted, output_key="log") for name in ("draft", "check")]
    return (
        WorkflowBuilder("program")
        .add_step(WorkflowStep("left", noted))
        .add_step(WorkflowStep("right", noted))
        .add_step(LoopAgent(name="review", steps=laps, max_iterations=3), after=["left", "right"])
        .add_step(WorkflowStep("each", noted, for_each="items", max_concurrency=1), after="review")
        .add_step(WorkflowStep("pay", noted), after="each")
        .interrupt_before("pay")
        .build(checkpoint_store=store, lease_ttl_ms=lease_ttl_ms, reducers={"log": operator.add})
    )


def run(workflow, folder):
    while True:
        try:
            result = workflow.run_sync(idempotency_key="key", state={"items": [1, 2, 3]}, deps=folder)
            return {"status": result.status, "log": result.state["log"]}
        except WaypostError as error:
            if isinstance(error, WorkflowLeaseLostError) or not isinstance(error, WorkflowConflictError):
                return {"error": type(error).__name__}
            (folder / "had to wait").touch()
            time.sleep(0.05)


if __name__ == "__main__":
    folder, url, lease_ttl_ms = sys.argv[1:]
    print(json.dumps(run(build(url, int(lease_ttl_ms)), Path(folder))), file=sys.stderr)
