"""The demo's steps and their graph. Its first state is `release`, the `output` file's path, and any `model`."""

from pathlib import Path

from waypost import (
    WorkflowBuilder,
    WorkflowFunctionContext,
    WorkflowFunctionResult,
    WorkflowGraph,
    WorkflowStep,
    workflow_step,
)
from waypost.demo import files, git, notes
from waypost.errors import ValidationError

_INSTRUCTIONS = (
    "You write the opening paragraph of release notes. Given the changes, say in at most three plain sentences "
    "what matters most to the project's users. Invent nothing."
)


def _release(ctx: WorkflowFunctionContext) -> git.Release:
    return git.Release(**ctx.state["release"])


def list_commits(ctx: WorkflowFunctionContext) -> WorkflowFunctionResult:
    release = _release(ctx)
    found = git.list_commits(release, release.limit + 1)
    return WorkflowFunctionResult(found[: release.limit], {"cut_short": len(found) > release.limit})


def classify(ctx: WorkflowFunctionContext) -> notes.Entry:
    return notes.to_entry(git.read_commit(_release(ctx), ctx.input))


def count_authors(ctx: WorkflowFunctionContext) -> dict[str, int]:
    return dict(git.count_authors(_release(ctx)))


def count_files(ctx: WorkflowFunctionContext) -> dict[str, int]:
    return dict(git.count_folders(_release(ctx)))


def summarise(ctx: WorkflowFunctionContext) -> str:
    if model := ctx.state.get("model"):  # A worker, or `waypost resume`, has the workflow that was built without one.
        raise ValidationError(f"The summary is for {model} to write. Run the same `waypost demo` command again.")
    return notes.summary(len(ctx.state["commits"]), ctx.state["authors"], ctx.state["folders"])


def draft(ctx: WorkflowFunctionContext) -> str:
    state = ctx.state
    return notes.to_markdown(
        _release(ctx), state["summary"], state["entries"], state["authors"], cut_short=state["cut_short"]
    )


def write_file(ctx: WorkflowFunctionContext) -> str:
    return str(files.write_new(Path(ctx.state["output"]), ctx.state["draft"], ctx.idempotency_key))


def _summarise_with(model: str) -> WorkflowStep:
    try:
        from pydantic_ai import Agent
    except ModuleNotFoundError:
        raise ValidationError("--model needs Pydantic AI. Run: pip install 'waypost[pydantic-ai]'") from None
    try:
        agent = Agent(model, name="summarise", instructions=_INSTRUCTIONS)
    except Exception as error:  # Each provider has its own for a missing key or package.
        raise ValidationError(f"The model {model!r} cannot be used: {error}") from None
    return workflow_step("summarise", agent, input_template="The changes: {entries}", output_key="summary")


def build(model: str | None = None) -> WorkflowGraph:
    """With a `model`, as Pydantic AI names it, an agent writes the summary."""
    summary = _summarise_with(model) if model else workflow_step("summarise", summarise, output_key="summary")
    return (
        WorkflowBuilder("release-notes")
        .add_step(workflow_step("list_commits", list_commits, output_key="commits"))
        .add_step(workflow_step("classify", classify, for_each="commits", output_key="entries"), after="list_commits")
        .add_step(workflow_step("count_authors", count_authors, output_key="authors"), after="list_commits")
        .add_step(workflow_step("count_files", count_files, output_key="folders"), after="list_commits")
        .add_step(summary, after=["classify", "count_authors", "count_files"])
        .add_step(draft, after="summarise")
        .add_step(workflow_step("write_file", write_file, output_key="written"), after="draft")
        .interrupt_before("write_file", reason="Write these release notes?", show=["draft", "output"])
        .build()
    )
