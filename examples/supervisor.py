"""A supervisor hands work among three steps until the page is done.

    python examples/supervisor.py

The supervisor looks at the state and names who goes next. Put an agent in the place of any function.
"""

import operator

from waypost import WorkflowBuilder, WorkflowFunctionResult

FACTS = ["Bees tell the way by dancing.", "A hive has one queen.", "Honey keeps for years."]


def supervisor(ctx):
    if len(ctx.state["facts"]) < ctx.state["wanted"]:
        return "research"
    if not ctx.state.get("page"):
        return "write"
    return None if ctx.state.get("accepted") else "review"


def research(ctx):
    return WorkflowFunctionResult(state_patch={"facts": [FACTS[len(ctx.state["facts"])]]})


def write(ctx):
    return WorkflowFunctionResult(state_patch={"page": " ".join(ctx.state["facts"])})


def review(ctx):
    if "Honey" in ctx.state["page"]:
        return WorkflowFunctionResult(state_patch={"accepted": True})
    return WorkflowFunctionResult(state_patch={"page": None, "wanted": ctx.state["wanted"] + 1})


workflow = (
    WorkflowBuilder("team")
    .add_step(supervisor)
    .add_step(research)
    .add_step(write)
    .add_step(review)
    .add_route("supervisor", ["research", "write", "review"])
    .add_edge("research", "supervisor")
    .add_edge("write", "supervisor")
    .add_edge("review", "supervisor")
    .build(reducers={"facts": operator.add}, max_visits=20)
)

if __name__ == "__main__":
    result = workflow.run_sync(state={"facts": [], "wanted": 2}).raise_for_status()
    print(" -> ".join(step.name for step in result.step_results if step.name != "supervisor"))
    print(result.state["page"])
