"""The commands for whoever operates a fleet of workers. They need only its store."""

from typing import Annotated, Literal

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.session import Session
from waypost.cli.terminal import Part, Terminal, counted, duration, moment, relative, short
from waypost.errors import ValidationError
from waypost.runtime.schedules.controls import ScheduleSummary
from waypost.stores.backlog import Backlog
from waypost.stores.limits.desk import LimitUse
from waypost.stores.presence import WorkerSummary
from waypost.stores.schedules import Tick

_MOST_BACKLOGS = 30
_OUTCOMES = {"overlapped": "skipped, as the last run was unfinished"}
_DONE = {
    "pause": "is paused",
    "resume": "goes on with its next tick",
    "trigger": "is triggered, for a worker to start its run",
    "delete": "is deleted",
}


async def status(store: opt.StoreUrl = None, as_json: opt.Json = False) -> None:
    """Show the workers, the queue, the limits and the schedules."""
    async with Session.open(store, as_json) as session:
        fleet, terminal = await session.client.status(), session.terminal
    if as_json:
        terminal.json(fleet)
        return
    terminal.say((counted(len(fleet.workers), "live worker"), "bold"))
    if fleet.workers:
        rows = [_worker_row(each) for each in fleet.workers]
        terminal.table(rows, ["HOST", "PID", "RUNS", "STARTED", "SERVES"], indent="  ")
    backlogs = sorted(fleet.backlogs, key=lambda each: (-each.ready, -each.stranded, -each.running))
    terminal.say()
    terminal.say(
        (counted(sum(each.running + each.ready + each.waiting for each in backlogs), "unfinished run"), "bold")
    )
    if backlogs:
        header = ["WORKFLOW", "TENANT", "RUNNING", "READY", "OLDEST", "WAITING", "STRANDED"]
        terminal.table([_backlog_row(each) for each in backlogs[:_MOST_BACKLOGS]], header, indent="  ")
    if (more := len(backlogs) - _MOST_BACKLOGS) > 0:
        terminal.say((f"  And {counted(more, 'more row')}, which --json has.", "dim"))
    if any(each.stranded for each in backlogs):
        terminal.say(
            ("  Stranded runs need a worker with their definition: ", "dim"), session.command("worker", "FILE.py")
        )
    if fleet.limits:
        terminal.say()
        terminal.say(("Limits", "bold"))
        header = ["LIMIT", "TENANT", "REQUESTS/MIN", "TOKENS/MIN", "AT ONCE", "WAITING", ""]
        terminal.table([_limit_row(each) for each in fleet.limits], header, indent="  ")
    if fleet.schedules:
        terminal.say()
        terminal.say(("Schedules", "bold"))
        _show_schedules(terminal, fleet.schedules, indent="  ")


def _worker_row(worker: WorkerSummary) -> list[Part]:
    serves = [f"{each.name} (version {each.version})" for each in worker.workflows]
    serves += [f"schedule {name}" for name in worker.schedules]
    runs = f"{worker.running}/{worker.concurrency}"
    return [worker.host, str(worker.pid), runs, relative(worker.started_at_ms), ", ".join(serves)]


def _backlog_row(backlog: Backlog) -> list[Part]:
    oldest = duration(backlog.oldest_wait_ms) if backlog.ready else ""
    counts = f"{backlog.running:,}", f"{backlog.ready:,}", oldest, f"{backlog.waiting:,}"
    return [
        backlog.workflow_name,
        backlog.tenant or "",
        *counts,
        (f"{backlog.stranded:,}" * bool(backlog.stranded), "red"),
    ]


def _limit_row(use: LimitUse) -> list[Part]:
    limit = use.limit
    pairs = (
        (use.requests, limit.requests_per_minute),
        (use.tokens, limit.tokens_per_minute),
        (use.running, limit.concurrency),
    )
    paused = f"paused by a 429, goes on {relative(use.paused_until_ms)}" if use.paused_until_ms else ""
    shares = [f"{used:,}/{most:,}" if most else "" for used, most in pairs]
    return [limit.name, use.tenant or "", *shares, f"{use.waiting:,}", (paused, "yellow")]


def _show_schedules(terminal: Terminal, found: list[ScheduleSummary], indent: str = "") -> None:
    rows: list[list[Part]] = [
        [
            each.name,
            each.workflow_name,
            f"{each.cron} {each.timezone}",
            f"{moment(each.next_tick_ms)} ({relative(each.next_tick_ms)})"
            if each.next_tick_ms
            else ("paused", "yellow"),
            ("no worker has it" * (not each.served), "red"),
            f"{moment(each.last_tick.at_ms)}, {_outcome(each.last_tick)}" if each.last_tick else "",
        ]
        for each in found
    ]
    terminal.table(rows, ["SCHEDULE", "WORKFLOW", "WHEN", "NEXT", "", "LAST"], indent=indent)


def _outcome(tick: Tick) -> str:
    told = _OUTCOMES.get(tick.outcome, tick.outcome)
    return f"{told} {short(tick.run_id)}" if tick.run_id else f"{told} {tick.count:,} ticks" if tick.count > 1 else told


async def schedules(
    action: Annotated[
        Literal["show", "pause", "resume", "trigger", "delete"] | None,
        Argument(metavar="[ACTION]", help="show, pause, resume, trigger or delete. Without one, list all."),
    ] = None,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The schedule.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """List the schedules with their last and next ticks, or act on one."""
    async with Session.open(store, as_json) as session:
        known, terminal = session.client.schedules, session.terminal
        if action is None:
            if (found := await known.all()) and not as_json:
                _show_schedules(terminal, found)
            elif as_json:
                terminal.json(found)
            else:
                terminal.say("There is no schedule. A worker registers those in its files when it starts.")
            return
        if name is None:
            raise ValidationError(f"Name the schedule: waypost schedules {action} NAME")
        summary = await known.get(name)
        if action == "show":
            ticks = await known.ticks(name)
            if as_json:
                terminal.json({"schedule": summary, "ticks": ticks})
                return
            _show_schedules(terminal, [summary])
            terminal.say()
            terminal.table([[moment(tick.at_ms), _outcome(tick)] for tick in ticks])
            return
        await getattr(known, action)(name)
        if as_json:
            terminal.json(summary if action == "delete" else await known.get(name))
        terminal.say(f"Schedule {name} {_DONE[action]}.")
        if not summary.served and action in ("resume", "trigger"):
            terminal.say("No live worker has it. To start one: ", (session.command("worker", "FILE.py"), "cyan"))


async def spending(
    by: Annotated[
        list[str] | None, Option("--by", metavar="GROUP", help="workflow, tenant or day. Repeatable. Else all three.")
    ] = None,
    workflow: opt.WorkflowName = None,
    tenant: opt.OnlyTenant = None,
    since: Annotated[str, Option(metavar="TIME", help="Spent since this time, or this long ago.")] = "30d",
    until: Annotated[str | None, Option(metavar="TIME", help="Spent before it.")] = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Sum what runs have spent on models."""
    async with Session.open(store, as_json) as session:
        sums = await session.client.spending(
            by=by or ("workflow", "tenant", "day"),
            workflow=workflow,
            tenant=tenant,
            since_ms=opt.read_time_ms(since, "--since"),
            until_ms=None if until is None else opt.read_time_ms(until, "--until"),
        )
    rows: list[list[Part]] = [
        [
            *(each.workflow or "", each.tenant or "", str(each.day or "")),
            *(f"{count:,}" for count in (each.usage.requests, each.usage.input_tokens, each.usage.output_tokens)),
            f"${each.known_cost_usd:,.4f}{' and some at unknown prices' * (each.usage.cost_usd is None)}",
        ]
        for each in sums
    ]
    if as_json:
        session.terminal.json(sums)
    elif rows:
        session.terminal.table(rows, ["WORKFLOW", "TENANT", "DAY (UTC)", "REQUESTS", "TOKENS IN", "TOKENS OUT", "COST"])
    else:
        session.terminal.say("No stored run has reported any usage in that time.")
