"""A supervisor hands work among three steps until the page is done.

    python examples/supervisor.py

Each lap, the supervisor looks at the state and names who goes next. Put an agent in the place of any function.
"""

import operator

from waypost import LoopAgent, WorkflowBuilder, WorkflowFunctionResult

FACTS = ["Bees tell the way by dancing.", "A hive has one queen.", "Honey keeps for years."]


def supervisor(ctx):
    if len(ctx.state["facts"]) < ctx.state["wanted"]:
        return "research"
    if not ctx.state.get("page"):
        return "write"
    return "done" if ctx.state.get("accepted") else "review"


def research(ctx):
    return WorkflowFunctionResult(state_patch={"facts": [FACTS[len(ctx.state["facts"])]]})


def write(ctx):
    return WorkflowFunctionResult(state_patch={"page": " ".join(ctx.state["facts"])})


def review(ctx):
    if "Honey" in ctx.state["page"]:
        return WorkflowFunctionResult(state_patch={"accepted": True})
    return WorkflowFunctionResult(state_patch={"page": None, "wanted": ctx.state["wanted"] + 1})


def is_chosen(ctx):
    return ctx.source_output == ctx.target


turn = WorkflowBuilder("turn").add_step(supervisor)
for member in research, write, review:
    turn = turn.add_step(member).add_edge("supervisor", member.__name__, condition=is_chosen)

workflow = LoopAgent(
    name="team",
    steps=[turn.build()],
    max_iterations=20,
    stop_condition=lambda so_far: so_far.state["supervisor"] == "done",
    on_exhausted="fail",
    reducers={"facts": operator.add},
)

if __name__ == "__main__":
    result = workflow.run_sync(state={"facts": [], "wanted": 2}).raise_for_status()
    print(" -> ".join(node.output for path, node in result.checkpoint.nodes.items() if path.endswith("/supervisor")))
    print(result.state["page"])
