"""`ctx.once`: a call that is named where it is made, with JSON in and out."""

import functools
from collections.abc import Callable, Mapping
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


def once(
    site: CallSite,
    name: str,
    function: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    *,
    per_attempt: bool,
) -> Any:
    name, journal = check_label(name, "The name of an effect"), site.frame.journal
    if not callable(function):
        raise ValidationError(f"ctx.once({name!r}, ...) takes a function and its arguments, not the result of a call.")
    if not isinstance(per_attempt, bool):
        raise ValidationError(f"per_attempt must be True or False; got {per_attempt!r}.")
    check_awaited(*args, *kwargs.values())
    try:
        listed, named = (to_json(each, f"ctx.once({name!r}) argument") for each in (args, kwargs))
    except ValidationError as error:
        raise ValidationError(f"{error} Reach a client or the like through a closure or ctx.deps instead.") from None

    async def perform(frame: StepFrame) -> JsonValue:
        await check_budget_if_spender(frame, name)
        result = await frame.call(functools.partial(function, **kwargs) if kwargs else function, *args)
        call.usage = usage_of(result, frame, [*listed, *named.values()])
        return to_json(result, f"The result of effect {name!r} in step {journal.path!r}")

    digest = fingerprint({"args": listed, "kwargs": named} if named else listed)
    call = Once("once", name, digest, perform, per_attempt=per_attempt)
    call.preview = preview(listed, named)
    clashes = site.frame.clashes
    clashes.claim("once", name, digest)

    async def make() -> Any:
        with clashes.alone("once", name, digest):
            return await site.make(call)

    return site.dispatch(f"ctx.once({name!r})", make())
