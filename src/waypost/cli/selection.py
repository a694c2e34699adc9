"""Choosing runs by the filters of `waypost runs`, and acting on all that match."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple, dataclass

from waypost.cli import options as opt
from waypost.cli.session import Session
from waypost.cli.terminal import Exit, counted, short
from waypost.errors import ValidationError, WaypostError
from waypost.runtime.client import WorkflowClient
from waypost.stores.listing import Page, RunSummary

_PAGE = 1000


@dataclass(frozen=True)
class Filters:
    workflow: str | None = None
    statuses: list[str] | None = None
    tenant: str | None = None
    metadata: list[str] | None = None
    thread: str | None = None
    parent: str | None = None
    search: str | None = None
    since: str | None = None
    until: str | None = None

    def __bool__(self) -> bool:
        return any(each not in (None, []) for each in astuple(self))

    async def page(
        self, client: WorkflowClient, after: int | None, limit: int, usual: Sequence[str] | None = None
    ) -> Page[RunSummary]:
        """`usual` are the statuses that are meant where none is named."""
        if (queued := "queued" in (self.statuses or ())) and len(set(self.statuses or ())) > 1:
            raise ValidationError("--status queued goes alone, since such runs also count as running or suspended.")
        return await client.runs(
            workflow=self.workflow,
            status=None if queued else self.statuses or usual,
            queued=queued,
            tenant=self.tenant,
            metadata=opt.pairs(self.metadata, "--metadata KEY=VALUE"),
            thread_id=self.thread,
            parent=self.parent and await client.resolve(self.parent),
            search=self.search,
            since_ms=None if self.since is None else opt.read_time_ms(self.since, "--since"),
            until_ms=None if self.until is None else opt.read_time_ms(self.until, "--until"),
            after=after,
            limit=limit,
        )

    async def all(self, client: WorkflowClient, usual: Sequence[str]) -> list[RunSummary]:
        """Oldest first."""
        found = list(page := await self.page(client, None, _PAGE, usual))
        while page.next is not None:
            found += (page := await self.page(client, page.next, _PAGE, usual))
        return found[::-1]

    def check(self, run: str | None, verb: str, *, dry_run: bool) -> None:
        if run is None and not self:
            raise ValidationError(
                f"Name the run to {verb}, or choose many with a filter such as --workflow or --status."
            )
        if run is not None and (self or dry_run):
            raise ValidationError(f"Filters and --dry-run are for many runs. Leave out {run}, or use --search {run}.")


async def act_on_many(
    session: Session,
    runs: Sequence[RunSummary],
    verb: str,
    act: Callable[[RunSummary], Awaitable[str]],
    *,
    dry_run: bool,
    yes: bool,
) -> Exit:
    """`act` tells what it did, or in a dry run would do. One run's refusal does not stop the others."""
    terminal, what = session.terminal, f"{verb} {counted(len(runs), 'run')}"
    if runs and not (dry_run or yes or await _confirmed(session, what)):
        terminal.say("Nothing was changed.")
        return Exit.OK
    done, refused = {}, {}
    for run in runs:
        try:
            done[run.run_id] = await act(run)
            terminal.say(f"{short(run.run_id)}  {done[run.run_id]}")
        except WaypostError as error:
            refused[run.run_id] = str(error)
            terminal.say(f"{short(run.run_id)}  ", (f"refused: {error}", "red"))
    if terminal.as_json:
        terminal.json({"done": done, "refused": refused, "dry_run": dry_run})
    if runs:
        ending = "would be refused. Nothing was changed." if dry_run else "refused."
        terminal.say((f"Of {counted(len(runs), 'run')}, {len(refused) or 'none'} {ending}", "bold"))
    else:
        terminal.say("No run matches.")
    return Exit.FAILED if refused else Exit.OK


async def _confirmed(session: Session, what: str) -> bool:
    if not session.terminal.asks:
        raise ValidationError(f"This would {what}. With no terminal to ask at, it needs --yes, or --dry-run.")
    with contextlib.suppress(EOFError):
        return (await session.terminal.ask(f"{what.capitalize()}? [y/N]")).lower() in opt.YES
    return False
