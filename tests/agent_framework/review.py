"""A framework workflow that drafts, asks a person, and publishes. As a program it asks, or with an answer resumes."""

import asyncio
import sys
from dataclasses import dataclass

from agent_framework import Executor, WorkflowBuilder, WorkflowContext, executor, handler, response_handler

from waypost.integrations.agent_framework import WaypostCheckpointStorage


@dataclass
class Question:
    draft: str


class Review(Executor):
    @handler
    async def ask(self, draft: str, ctx: WorkflowContext) -> None:
        await ctx.request_info(Question(draft), str)

    @response_handler
    async def publish(self, question: Question, answer: str, ctx: WorkflowContext[str, str]) -> None:
        await ctx.yield_output(f"{question.draft}, {answer} ({ctx.get_state('topic')})")


def review(storage):
    @executor
    async def draft(topic: str, ctx: WorkflowContext[str]) -> None:
        print("drafting", flush=True)
        ctx.set_state("topic", topic)
        await ctx.send_message(f"On {topic}")

    builder = WorkflowBuilder(name="review", start_executor=draft, checkpoint_storage=storage)
    return builder.add_edge(draft, Review("review")).build()


async def main(url, answer=None):
    storage = WaypostCheckpointStorage(url, allowed_checkpoint_types=[Question])
    if answer is None:
        [request] = (await review(storage).run("tides")).get_request_info_events()
        print("asking", request.data.draft, flush=True)
        await asyncio.Event().wait()
    latest = await storage.get_latest(workflow_name="review")
    responses = dict.fromkeys(latest.pending_request_info_events, answer)
    print(*(await review(storage).run(checkpoint_id=latest.checkpoint_id, responses=responses)).get_outputs())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
