"""A brief on a topic: plan some questions, answer them in parallel, then write and review until the review passes.

    python examples/research.py --model openai:gpt-5 "Why do bees swarm?"

Kill it at any point and go on with `--resume RUN_ID`: no finished request is made again. The researcher answers from
what the model knows; give it a search tool to ground it. It needs `waypost[pydantic-ai]`.
"""

import argparse
import asyncio
import sys

from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput, UserError

from waypost import (
    LoopAgent,
    SequentialAgent,
    WaypostError,
    WorkflowRetryPolicy,
    WorkflowStep,
    resume_workflow,
    stream_events,
)

PATIENT = {"retry_policy": WorkflowRetryPolicy(max_attempts=3), "timeout_ms": 300_000}


class Plan(BaseModel):
    questions: list[str] = Field(min_length=1, max_length=5)


class Review(BaseModel):
    feedback: str
    approved: bool


def build(model):
    planner = Agent(model, output_type=NativeOutput(Plan), instructions="List the questions that this topic raises.")
    researcher = Agent(model, instructions="Answer in one paragraph, and say what is uncertain.")
    writer = Agent(model, instructions="Write a brief of at most 300 words from the findings. Heed any review.")
    reviewer = Agent(model, output_type=NativeOutput(Review), instructions="Approve only what the findings support.")

    def questions(ctx):
        return ctx.state["plan"]["questions"]

    to_write = "Topic: {topic}\nFindings: {findings}\nLast draft: {draft}\nReview: {review}"
    to_review = "Findings: {findings}\nDraft: {draft}"
    revise = LoopAgent(
        name="revise",
        steps=[
            WorkflowStep("write", writer, input_template=to_write, output_key="draft", **PATIENT),
            WorkflowStep("review", reviewer, input_template=to_review, output_key="review", **PATIENT),
        ],
        max_iterations=3,
        stop_condition=lambda so_far: so_far.state["review"]["approved"],
    )
    steps = [
        WorkflowStep("plan", planner, input_template="{topic}", output_key="plan", **PATIENT),
        questions,
        WorkflowStep("research", researcher, for_each="questions", output_key="findings", **PATIENT),
        WorkflowStep("revise", revise),
    ]
    return SequentialAgent(name="research", steps=steps)


async def main(options):
    workflow = build(options.model)
    if options.resume:
        stream = stream_events(resume_workflow(workflow, options.resume))
    else:
        stream = workflow.stream(state={"topic": options.topic, "draft": None, "review": None})
    async for event in stream:
        if event.type == "workflow-start":
            print(f"Run {event.run_id}", file=sys.stderr)
        elif event.type == "workflow-step-finish":
            print(f"{event.path}: {event.status}", file=sys.stderr)

    result = (await stream.result()).raise_for_status()
    print(result.state["draft"])
    if not result.state["review"]["approved"]:
        print(f"The reviewer still objects: {result.state['review']['feedback']}", file=sys.stderr)
    cost = "an unknown price" if result.usage.cost_usd is None else f"${result.usage.cost_usd:.4f}"
    print(f"{result.usage.requests} requests, {result.usage.total_tokens:,} tokens, {cost}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="as Pydantic AI names it")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("topic", nargs="?")
    action.add_argument("--resume", metavar="RUN_ID")
    try:
        asyncio.run(main(parser.parse_args()))
    except (WaypostError, UserError) as error:
        sys.exit(str(error))
