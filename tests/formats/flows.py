"""The workflows whose runs are in the frozen stores. Their shapes must not change."""

import operator

from waypost import (
    AgentRunResult,
    LoopAgent,
    SequentialAgent,
    WorkflowBuilder,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowUsage,
)

WEEK_MS = 7 * 24 * 3_600_000
ODD_VALUES = {"z": "a\0b 🦉", "a": [1, 1.0, True, None, 2**70]}


class Crash(BaseException):
    pass


def did(ctx, what):
    """`deps` is a list of all that was done."""
    ctx.deps.append(what)
    return what


class Scorer:
    name = "score"

    async def respond(self, ctx):
        return AgentRunResult(did(ctx, "score"), output=ODD_VALUES, usage=WorkflowUsage(1, 20, 5, 0.25))


def pay(ctx):
    return did(ctx, f"pay {100 // ctx.state['shares']}")


def remind(ctx):
    ctx.once("mail", lambda: did(ctx, "mail"))
    ctx.sleep("week", WEEK_MS)
    return did(ctx, f"reply {ctx.wait_for_signal('reply')}")


def draft(ctx):
    return [did(ctx, f"draft {ctx.state['item']} {ctx.iteration}")]


def grade(ctx):
    if (ctx.state["item"], ctx.iteration) == ("moss", 2):
        return [*ctx.state["drafts"], ctx.interrupt("grade", ctx.state["drafts"], schema=int)]
    return ctx.state["drafts"]


def count(ctx):
    if ctx.iteration == 30 and "alive" not in ctx.deps:
        raise Crash
    return str(did(ctx, ctx.iteration)) * 10


def say(ctx):
    return [ctx.input]


refund = (
    WorkflowBuilder("refund")
    .add_step(Scorer())
    .add_step(WorkflowStep("pay", pay, output_key="pay", retry_policy=WorkflowRetryPolicy(2, backoff_ms=0)))
    .add_edge("score", "pay", condition=lambda ctx: "z" in ctx.source_output)
    .interrupt_before("pay", reason="Pay?", show=["shares"])
    .build()
)
reminder = SequentialAgent(name="reminder", steps=[remind])
review = LoopAgent(
    name="review",
    steps=[WorkflowStep("draft", draft, output_key="drafts"), grade],
    max_iterations=2,
    reducers={"drafts": operator.add},
)
book = SequentialAgent(
    name="book", steps=[WorkflowStep("write", review, for_each="topics", output_key="pages", max_concurrency=1)]
)
counter = LoopAgent(name="counter", steps=[count], max_iterations=31)
chat = SequentialAgent(name="chat", steps=[say], reducers={"say": operator.add})
