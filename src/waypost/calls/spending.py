"""Counting and pricing what a step spends outside an agent: responses of plain clients, and its own reports."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from waypost.calls.frame import Frame
from waypost.calls.places import report_usage
from waypost.errors import ValidationError
from waypost.history.paths import numbered, record_base, record_kind
from waypost.history.records import Effect, Record, Start
from waypost.history.usage import NO_USAGE, WorkflowUsage, checked_usage
from waypost.history.values import JsonValue
from waypost.threads import call_soon

_CLIENTS = ("openai.", "anthropic.")


@functools.cache
def _prices() -> ModuleType | None:
    with contextlib.suppress(ImportError):  # It comes with the extra `prices`, and with each agent library's.
        return importlib.import_module("genai_prices")
    return None


def priced(
    model: str | None, input_tokens: int, output_tokens: int, *, cache_read: int = 0, cache_write: int = 0
) -> WorkflowUsage:
    """Of one request. The tokens that were read from a cache or written to one are among `input_tokens`."""
    cost = None
    if model and (input_tokens or output_tokens) and (prices := _prices()):
        cached = {"cache_read_tokens": cache_read, "cache_write_tokens": cache_write}
        with contextlib.suppress(LookupError, ValueError):  # The price is unknown.
            usage = prices.Usage(input_tokens=input_tokens, output_tokens=output_tokens, **cached)
            cost = float(prices.calc_price(usage, model).total_price)
    return checked_usage(WorkflowUsage(1, input_tokens, output_tokens, cost), f"The response of model {model!r}")


def usage_of(result: object, frame: Frame, arguments: Iterable[JsonValue]) -> WorkflowUsage | None:
    """Of the clients' responses that a call returns, alone or in a list, but for those that it only passes on."""
    responses = [each for each in (result if isinstance(result, list | tuple) else [result]) if _is_response(each)]
    if not responses:
        return None
    inner = (record.value for record in frame.journal.made_in(frame.name).values())
    counted = {found for value in (*arguments, *inner) for found in _ids(value)}
    new = [_usage(response) for response in responses if getattr(response, "id", None) not in counted]
    usage = sum(new, NO_USAGE) if new else None
    report_usage(usage)
    return usage


def _is_response(value: object) -> bool:
    """They are known by their modules and attributes, so that neither client is imported."""
    is_a_clients = any(base.__module__.startswith(_CLIENTS) for base in type(value).__mro__[:2])
    return is_a_clients and hasattr(value, "usage") and isinstance(getattr(value, "model", None), str)


def _ids(value: JsonValue) -> Iterator[str]:
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, dict) and "usage" in each and isinstance(each.get("id"), str):
            yield each["id"]


def _usage(response: Any) -> WorkflowUsage:
    def count(*names: str, of: object = response.usage) -> int:
        return next((number for name in names if (number := getattr(of, name, None))), 0)

    details = getattr(response.usage, "prompt_tokens_details", getattr(response.usage, "input_tokens_details", None))
    # Anthropic counts cached tokens beside the input, and OpenAI among it.
    read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    return priced(
        response.model,
        count("input_tokens", "prompt_tokens") + read + written,
        count("output_tokens", "completion_tokens"),
        cache_read=read or count("cached_tokens", of=details),
        cache_write=written or count("cache_write_tokens", of=details),
    )


def reported(
    usage: WorkflowUsage | None, input_tokens: int, output_tokens: int, cost_usd: float | None, model: str | None
) -> WorkflowUsage:
    what = "ctx.add_usage"
    if usage is not None and (not isinstance(usage, WorkflowUsage) or input_tokens or output_tokens or cost_usd):
        raise ValidationError(f"{what} takes either a WorkflowUsage, or input_tokens=, output_tokens= and cost_usd=.")
    usage = usage or WorkflowUsage(1, input_tokens, output_tokens, cost_usd)
    if not isinstance(usage.cost_usd, int | float | None) or not isinstance(model, str | None):
        raise ValidationError(f"{what} takes a float for cost_usd, and a model's name for model.")
    checked_usage(usage, what)
    if usage.cost_usd is None:
        return dataclasses.replace(usage, cost_usd=priced(model, usage.input_tokens, usage.output_tokens).cost_usd)
    return usage


def add_usage(frame: Frame, usage: WorkflowUsage) -> None:
    report_usage(usage)
    loop = frame.journal.loop
    if frame.has_effects and asyncio._get_running_loop() is not loop:
        call_soon(loop, _record, frame, usage)
    else:
        _record(frame, usage)


def _record(frame: Frame, usage: WorkflowUsage) -> None:
    """A report is known by its numbers and by how many equal ones came before, so a replay finds it on record.

    A function that has made no call has spent this itself, and its next attempt will spend it again. Otherwise the
    numbers may come from a result that the next attempt replays, so the report lasts as well.
    """
    journal = frame.journal
    label = f"{usage.input_tokens} in, {usage.output_tokens} out"
    name = numbered(record_base("usage", label, frame.name or None), frame.clashes.count("usage", label))
    if journal.is_closed or ((record := journal.records.get(name)) and not record.open):
        return
    has_made_calls = any(record_kind(each) not in ("usage", "pause") for each in journal.made_in(frame.name))
    record = Record(per_attempt=frame.has_effects and not has_made_calls, start=Start(), optional=True)
    journal.save(Effect(name, record, usage))
