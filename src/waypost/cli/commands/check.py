"""The command that tries new code on the runs that are waiting."""

import asyncio
import contextlib
import sys
from typing import Annotated, Any

from typer import Argument

from waypost.cli import options as opt
from waypost.cli.runner import on_store, shared_store
from waypost.cli.selection import Filters
from waypost.cli.session import Session
from waypost.cli.source import Source
from waypost.cli.terminal import Exit, Terminal, short
from waypost.errors import WorkflowDefinitionMismatchError, WorkflowRunNotFoundError, WorkflowStoreError
from waypost.runtime.checking import DryChildren, Finding, replay_dry
from waypost.runtime.client import WorkflowClient
from waypost.runtime.operations import Operations
from waypost.stores.listing import RunSummary
from waypost.workflows.base import Workflow


async def check(
    files: Annotated[list[str], Argument(metavar="FILE.py...", help="The code that you mean to deploy.")],
    workflow: opt.WorkflowName = None,
    deps: opt.Deps = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Tell which unfinished runs this code would strand or find changed. It calls no task, and writes nothing."""
    terminal = Terminal(as_json=as_json)
    with contextlib.redirect_stdout(sys.stderr):  # What the code prints is no part of the report.
        sources = [Source(each) for each in files]
        workflows = [each for source in sources for each in source.workflows.values()]
        client = WorkflowClient(shared_store(sources, store, create=False))
        async with Session(client, terminal, store), sources[0].deps(deps) as given:
            runs = await Filters(workflow).all(client, ["running", "suspended"])
            # Each in a task of its own, so that one run's context variables are not the next one's.
            found = [(run, await asyncio.create_task(_finding(client, run, workflows, given))) for run in runs]
    findings = [(run, finding) for run, finding in found if finding]
    if as_json:
        listed = [{"run_id": run.run_id, "workflow": run.workflow_name, **each._asdict()} for run, each in findings]
        terminal.json({"checked": len(runs), "findings": listed})
    else:
        for run, finding in findings:
            terminal.say(f"{short(run.run_id)} of {run.workflow_name}, {finding.verdict}: {finding.reason}")
        verdict = f"cannot go on with {len(findings):,}" if findings else "can go on with all"
        terminal.say(f"Unfinished runs: {len(runs):,}. This code {verdict} of them.")
    return Exit.FAILED if findings else Exit.OK


async def _finding(client: WorkflowClient, summary: RunSummary, workflows: list[Workflow], deps: Any) -> Finding | None:
    named = [each for each in workflows if each.name == summary.workflow_name]
    if not named:
        return Finding("stranded", "The code has no workflow of that name. To check just one, add --workflow.")
    flow = next((each for each in named if each.definition_digest == summary.definition_digest), named[-1])
    try:
        run = await client.store.journal.load(summary.run_id)
        await Operations(on_store(flow, client.store).setup).check_definition(run)
    except WorkflowRunNotFoundError:  # It was deleted meanwhile.
        return None
    except (WorkflowDefinitionMismatchError, WorkflowStoreError) as error:
        return Finding("stranded", str(error).replace("with upgrade_workflow.", "with: waypost upgrade"))
    return await replay_dry(run, flow.plan, DryChildren(client.store, run.header), deps)
