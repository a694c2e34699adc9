"""The calls whose arguments and results have declared types: those of tasks and of workflow functions."""

import functools
import types
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from waypost.calls.budgets import check_budget_if_spender
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.pending import check_awaited
from waypost.calls.places import Place, estimate_tokens
from waypost.calls.spending import usage_of
from waypost.calls.step_frame import StepFrame
from waypost.calls.work import Work, preview
from waypost.errors import ValidationError
from waypost.history.codecs import Signature
from waypost.history.limits import Limit
from waypost.history.values import JsonObject, JsonValue, fingerprint


class TypedCall(Work):
    """A call of a task or a workflow function. It gets copies of its arguments, and its result is a copy too."""

    def __init__(
        self,
        kind: str,
        context: WorkflowFunctionContext[Any, Any],
        function: Callable[..., Any],
        signature: Signature,
        arguments: JsonObject,
        *,
        per_attempt: bool,
    ) -> None:
        super().__init__(kind, signature.name, fingerprint(arguments), per_attempt=per_attempt)
        self.context, self.function, self.signature, self.arguments = context, function, signature, arguments

    @functools.cached_property
    def preview(self) -> str:  # type: ignore[override]
        """A call that is replayed needs none."""
        return preview((), self.arguments)

    def dump(self, result: object) -> JsonValue:
        check_awaited(result)
        return self.signature.result.dump(result, f"The result of {self.label}")

    def load(self, value: JsonValue) -> Any:
        try:
            return self.signature.result.load(value, f"The recorded result of {self.label}")
        except ValidationError as error:
            advice = "Let its return type take the old results too, such as by giving new fields defaults, and retry."
            raise self.journal.refuse(f"{error} {advice}") from None

    def dispatch(self) -> Any:
        site = self.context._site()
        code = self.signature.code
        if (other := site.frame.journal.functions.setdefault((self.kind, self.label), code)) != code:
            raise site.frame.journal.refuse(
                f"Two functions are both named {self.label!r}, at {_where(other)} and at {_where(code)}, so their "
                f"records could be mixed up. Give one another name: @{self.kind}(name=...)."
            )
        return site.dispatch(f"{self.label}(...)", site.make(self))


class TaskCall(TypedCall):
    limits: Sequence[Limit] = ()

    async def _perform(self, frame: StepFrame) -> JsonValue:
        await check_budget_if_spender(frame, self.label)
        return await (self._run_in_place(frame) if self.limits else self._run_or_send(frame))

    async def _run_in_place(self, frame: StepFrame) -> JsonValue:
        async with Place(frame, self.limits).held(estimate_tokens(self.arguments)):
            return await self._run_or_send(frame)

    def _run_or_send(self, frame: StepFrame) -> Awaitable[JsonValue]:
        send = frame.journal.send_task
        return send(self, frame) if send else self.run_here(frame)

    async def run_here(self, frame: StepFrame) -> JsonValue:
        self.context._inside(frame, self.attempt)
        args, kwargs = self.signature.load(self.arguments)
        result = await frame.call(self.function, *args, **kwargs)
        self.usage = usage_of(result, frame, self.arguments.values())
        return self.dump(result)


def _where(code: object) -> str:
    return f"{code.co_filename}, line {code.co_firstlineno}" if isinstance(code, types.CodeType) else repr(code)
