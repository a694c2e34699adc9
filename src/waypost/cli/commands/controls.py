"""The commands that change a run from outside. They need only its store."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.questions import find_question, place_of, user_name
from waypost.cli.reports import report_standing
from waypost.cli.schemas import Schema
from waypost.cli.session import Session
from waypost.cli.terminal import Exit, Terminal, short
from waypost.errors import ValidationError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.values import JsonValue
from waypost.inspection.questions import title_of
from waypost.runtime.operations import Operations

Question = Annotated[
    str | None, Option("--question", "-q", metavar="ID|STEP", help="Which question, if several are open.")
]
By = Annotated[str | None, Option(metavar="NAME", help="Who answers. Else your login name.")]
Continue = Annotated[
    str | None, Option("--continue", metavar="FILE.py[:NAME]", help="Continue the run here, with this code.")
]
_VALUE_HELP = "JSON or plain text, @FILE, or - for standard input."


@dataclass(frozen=True)
class _Answer:
    run: str
    question: str | None
    value: str | None
    reason: str | None
    by: str | None
    _: KW_ONLY
    approved: bool
    value_only: bool = False  # From `waypost answer`, which gives a value and approves nothing.

    async def record(self, session: Session) -> str:
        """Return the run's id."""
        run = await session.load(self.run)
        key = find_question(run, self.question)
        interrupt = run.interrupts.get(key)
        value = self._value_for(run.run_id, interrupt) if interrupt else None
        by = self.by or user_name()
        await session.client.answer(run.run_id, key, value, approved=self.approved, reason=self.reason, by=by)
        assert interrupt  # The store refuses an answer to a question that is not open.
        about = f" ({place_of(interrupt)}, run {short(run.run_id)})"
        verb = "Answered" if self.value_only else "Approved" if self.approved else "Rejected"
        session.terminal.say((f"{verb}: ", "bold"), title_of(interrupt), (about, "dim"))
        return run.run_id

    def _value_for(self, run_id: str, interrupt: WorkflowInterrupt) -> JsonValue:
        schema = Schema.of(interrupt)
        if self.value_only and interrupt.is_approval:  # Else `answer no` would count as an approval.
            raise ValidationError(f"Run {run_id} asks for an approval, not for a value. Use approve or reject.")
        if self.value is not None and interrupt.schema is None and self.value.lower() in opt.NO:
            raise ValidationError(
                f"Any answer lets run {run_id} go on, also {self.value!r}. To refuse, use: waypost reject. "
                f"To answer with that text, write it as JSON: '\"{self.value}\"'"
            )
        if self.value is not None:
            return opt.read_value(self.value, "The value", schema)
        if not self.approved or interrupt.is_approval:
            return None
        if schema.is_boolean:
            return True
        if schema.fault(None):
            raise ValidationError(f"Run {run_id} asks for a value: {schema.sketch()}. Give it with: waypost answer")
        return None

    async def give(
        self, code: str | None, deps: str | None, engine: str | None, url: str | None, as_json: bool
    ) -> Exit:
        if code is None:
            if deps or engine:
                raise ValidationError("--deps and --engine are for running steps. Add --continue FILE.py.")
            async with Session.open(url, as_json) as session:
                return await report_standing(session, await self.record(session))

        from waypost.cli.runner import runner_for

        async with runner_for(code, self.run, url, Terminal(as_json=as_json), deps, engine) as runner:
            # Code that cannot continue the run is refused while the question is still open.
            setup, run = runner.workflow.setup, await runner.session.load(runner.run_id)
            await Operations(setup).check_definition(run)
            setup.check_backend(run)
            await self.record(runner.session)
            return await runner.finish(runner.carry_on())


async def approve(
    run: opt.RunId,
    question: Question = None,
    value: Annotated[str | None, Option(metavar="JSON", help=f"A value to go with it: {_VALUE_HELP}")] = None,
    reason: opt.Reason = None,
    by: By = None,
    code: Continue = None,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Approve what a run is waiting to do."""
    return await _Answer(run, question, value, reason, by, approved=True).give(code, deps, engine, store, as_json)


async def reject(
    run: opt.RunId,
    question: Question = None,
    reason: opt.Reason = None,
    by: By = None,
    code: Continue = None,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Refuse a question, so that nothing behind it runs."""
    return await _Answer(run, question, None, reason, by, approved=False).give(code, deps, engine, store, as_json)


async def answer(
    run: opt.RunId,
    value: Annotated[str, Argument(metavar="VALUE", help=_VALUE_HELP)],
    question: Question = None,
    reason: opt.Reason = None,
    by: By = None,
    code: Continue = None,
    deps: opt.Deps = None,
    engine: opt.Engine = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Answer a step's question with a value."""
    given = _Answer(run, question, value, reason, by, approved=True, value_only=True)
    return await given.give(code, deps, engine, store, as_json)


async def signal(
    run: opt.RunId,
    name: Annotated[str, Argument(metavar="NAME", help="The signal's name.")],
    value: Annotated[str | None, Argument(metavar="[VALUE]", help=_VALUE_HELP)] = None,
    key: opt.Key = None,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Send a run a signal. It is kept until a step waits for it."""
    sent = None if value is None else opt.read_value(value, "The value")
    async with Session.open(store, as_json) as session:
        run_id = await session.client.resolve(run)
        if await session.client.signal(run_id, name, sent, idempotency_key=key):
            session.terminal.say(f"Sent {name!r} to run {short(run_id)}.")
        else:
            session.terminal.say(f"Run {short(run_id)} has had a signal with this key, so none was sent.")
        return await report_standing(session, run_id)
