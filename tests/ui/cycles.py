"""Graphs with cycles, in the shapes that people draw."""

from waypost import WorkflowBuilder, WorkflowStep


def saying(name, *outputs):
    """A step that gives these outputs, one a visit."""

    async def say(ctx):
        return outputs[min(ctx.iteration or 1, len(outputs)) - 1] if outputs else f"{name} {ctx.iteration}"

    return WorkflowStep(name, executor=say, output_key=name)


def graph(name, first, *steps):
    builder = WorkflowBuilder(name).add_step(first, entrypoint=True)
    for step in steps:
        builder = builder.add_step(saying(step) if isinstance(step, str) else step)
    return builder


def edges(builder, *pairs):
    for pair in pairs:
        builder = builder.add_edge(*pair.split())
    return builder


WORKERS = ["research", "write", "check"]
supervisor = edges(
    graph("supervisor", saying("lead", "research", "write", "research", "write", "finish"), *WORKERS, "finish"),
    *(f"{worker} lead" for worker in WORKERS),
).add_route("lead", [*WORKERS, "finish"])

two_ways_back = edges(
    graph("two-ways-back", saying("plan"), "act", saying("check", "act", "plan", "finish"), "finish"),
    "plan act",
    "act check",
).add_route("check", ["act", "plan", "finish"])

sent_back = (
    edges(graph("sent-back", saying("draft"), "polish", "publish"), "draft polish", "polish publish")
    .interrupt_before("publish", reason="Publish it?")
    .add_edge("publish", "draft", on_reject=True)
)

polling = (
    edges(graph("polling", saying("submit"), saying("poll", "poll", "poll", "fetch"), "fetch"), "submit poll")
    .add_route("poll", ["poll", "fetch"])
    .add_edge("fetch", "submit", name="stale", condition=lambda ctx: False)
    .interrupt_after("fetch")
)

SHAPES = [each.build() for each in (supervisor, two_ways_back, sent_back, polling)]
