"""A draft that the editor sends back, with a reason, until it is good enough to publish.

    python examples/sent_back.py

It asks on the terminal. The run waits in the store, so the answer could as well come days later from the inspector.
"""

from waypost import WorkflowBuilder, resume_workflow, run_sync


def draft(ctx):
    """Put an agent here, and give it the refusal in its prompt."""
    if refusal := ctx.errors.get("publish"):
        return f"{ctx.state['draft']} (For {refusal.by}: {refusal.reason})"
    return f"All about {ctx.state['topic']}."


def publish(ctx):
    return f"Published take {ctx.iteration}: {ctx.state['draft']}"


workflow = (
    WorkflowBuilder("article")
    .add_step(draft)
    .add_step(publish, after="draft")
    .interrupt_before("publish", reason="Publish this?", show=["draft"])
    .add_edge("publish", "draft", on_reject=True)
    .build(max_visits=10)
)

if __name__ == "__main__":
    result = workflow.run_sync(state={"topic": "bees"})
    while result.interrupts:
        [question] = result.interrupts
        print(result.state["draft"])
        wish = input(f"{question.reason} Press Enter, or say what is wrong: ")
        reply = {"approved": not wish, "reason": wish or None, "by": "the editor"}
        result = run_sync(resume_workflow(workflow, result.run_id, interrupt_id=question.interrupt_id, **reply))
    print(result.raise_for_status().text)
