"""`ctx.once`: a call that is named where it is made, with JSON in and out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from waypost.calls.budgets import check_budget_if_spender
from waypost.calls.pending import CallSite, check_awaited
from waypost.calls.spending import usage_of
from waypost.calls.step_frame import StepFrame
from waypost.calls.work import Work, preview
from waypost.errors import ValidationError
from waypost.history.paths import check_label
from waypost.history.values import JsonValue, fingerprint, to_json


class Once(Work):
    outlives_interest = True

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        per_attempt: bool,
    ) -> None:
        try:
            listed, named = (to_json(each, f"ctx.once({name!r}) argument") for each in (args, kwargs))
        except ValidationError as error:
            advice = "Reach a client or the like through a closure or ctx.deps instead."
            raise ValidationError(f"{error} {advice}") from None
        digest = fingerprint({"args": listed, "kwargs": named} if named else listed)
        super().__init__("once", name, digest, per_attempt=per_attempt)
        self.preview = preview(listed, named)
        self._function, self._args = functools.partial(function, **kwargs) if kwargs else function, args
        self._json_arguments = [*listed, *named.values()]

    async def _perform(self, frame: StepFrame) -> JsonValue:
        await check_budget_if_spender(frame, self.label)
        result = await frame.call(self._function, *self._args)
        self.usage = usage_of(result, frame, self._json_arguments)
        return to_json(result, f"The result of effect {self.label!r} in step {frame.journal.path!r}")


def once(
    site: CallSite,
    name: str,
    function: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    *,
    per_attempt: bool,
) -> Any:
    name = check_label(name, "The name of an effect")
    if not callable(function):
        raise ValidationError(f"ctx.once({name!r}, ...) takes a function and its arguments, not the result of a call.")
    if not isinstance(per_attempt, bool):
        raise ValidationError(f"per_attempt must be True or False; got {per_attempt!r}.")
    check_awaited(*args, *kwargs.values())
    call = Once(name, function, args, kwargs, per_attempt=per_attempt)
    clashes = site.frame.clashes
    clashes.claim("once", name, call.digest)

    async def make() -> Any:
        with clashes.alone("once", name, call.digest):
            return await site.make(call)

    return site.dispatch(f"ctx.once({name!r})", make())
