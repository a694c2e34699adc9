"""A workflow that knows nothing of engines, and a caller that sends its steps to one.

    python examples/engines/report.py                                # in this process

    waypost worker examples/engines/report.py --engine temporal://localhost:7233
    python examples/engines/report.py temporal://localhost:7233      # on that worker

The other files here add the same steps to a worker that you already have.
"""

import os
import sys

from waypost import WorkflowBuilder, WorkflowStep
from waypost.engines import open_adapter

CHAPTERS = ["Call me Ishmael", "It is a truth universally acknowledged"]


def count(ctx):
    return {"words": len(ctx.input.split()), "process": os.getpid()}


def total(ctx):
    return sum(chapter["words"] for chapter in ctx.state["counts"])


report = (
    WorkflowBuilder("report")
    .add_step(WorkflowStep("count", executor=count, for_each="chapters", output_key="counts"))
    .add_step(total, after="count")
    .build()
)

if __name__ == "__main__":
    workflow = report.with_adapter(open_adapter(sys.argv[1])) if sys.argv[1:] else report
    result = workflow.run_sync(state={"chapters": CHAPTERS})
    result.raise_for_status()
    here = all(chapter["process"] == os.getpid() for chapter in result.state["counts"])
    print(f"{result.state['total']} words, counted in {'this' if here else 'another'} process")
