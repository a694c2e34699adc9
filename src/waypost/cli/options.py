"""The arguments and options that commands share, and how their text becomes values."""

import asyncio
import contextlib
import datetime
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from waypost import clock
from waypost.cli.schemas import Schema
from waypost.definition.plan import Plan
from waypost.definition.typed_state import JSON
from waypost.errors import ValidationError, WaypostError
from waypost.history.attachments import Attachment
from waypost.history.values import JsonObject, JsonValue, to_json
from waypost.runtime.client import WorkflowClient
from waypost.stores.urls import open_store

YES, NO = ("y", "yes"), ("n", "no")

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h|d|w)")


def _complete_run(ctx: Context, incomplete: str) -> list[str]:
    async def matching() -> list[str]:
        url = ctx.params.get("store") or ctx.find_root().params.get("store")
        async with WorkflowClient(open_store(url, create=False)) as client:
            found = await client.runs(search=incomplete or None)
        return [
            run.run_id for run in found if re.fullmatch(r"[\w-]+", run.run_id)
        ]  # Only ids that are safe in a shell.

    with contextlib.suppress(WaypostError):
        return asyncio.run(matching())
    return []


RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or the start of it.", autocompletion=_complete_run)]
Checkpoint = Annotated[
    str,
    Argument(metavar="RUN[@N]", help="A run, or its checkpoint number N.", autocompletion=_complete_run),
]
OptionalRunId = Annotated[
    str | None, Argument(metavar="[RUN]", help="A run's id, unless filters choose many.", autocompletion=_complete_run)
]
RunAndCode = Annotated[
    list[str],
    Argument(
        metavar="[RUN] FILE.py[:NAME]",
        help="The run, unless filters choose many, and its code.",
        autocompletion=_complete_run,
    ),
]
Code = Annotated[str, Argument(metavar="FILE.py[:NAME]", help="The workflow's file, or its module.")]
StoreUrl = Annotated[
    str | None, Option(metavar="URL", help="A path or a URL. Else WAYPOST_STORE, else .waypost/waypost.db.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
NoInput = Annotated[bool, Option("--no-input", help="Ask nothing, even at a terminal.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
Deps = Annotated[str | None, Option(metavar="NAME", help="The steps' deps: an object or a function in the same file.")]
Engine = Annotated[str | None, Option(metavar="URL", help="Send the steps to Temporal, DBOS, Restate or Prefect.")]
State = Annotated[str | None, Option(metavar="JSON", help="State as a JSON object, @FILE, or - for standard input.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One key of the state. Repeatable.")]
Key = Annotated[str | None, Option(metavar="TEXT", help="An idempotency key, which makes it safe to repeat.")]
Reason = Annotated[str | None, Option(metavar="TEXT", help="Why, for the record.")]
WorkflowName = Annotated[str | None, Option("--workflow", metavar="NAME", help="Only this workflow's.")]
Statuses = Annotated[list[str] | None, Option("--status", metavar="STATUS", help="Only with this status. Repeatable.")]
OnlyTenant = Annotated[str | None, Option("--tenant", metavar="NAME", help="Only this tenant's.")]
OnlyThread = Annotated[str | None, Option("--thread", metavar="ID", help="Only this thread's.")]
OnlyChildren = Annotated[str | None, Option("--parent", metavar="RUN", help="Only this run's children.")]
OnlyMetadata = Annotated[
    list[str] | None, Option("--metadata", metavar="KEY=VALUE", help="Only with this metadata. Repeatable.")
]
Search = Annotated[str | None, Option("--search", metavar="TEXT", help="The start of an id or of a key.")]
Since = Annotated[str | None, Option("--since", metavar="TIME", help="Started since this time, or this long ago.")]
Until = Annotated[str | None, Option("--until", metavar="TIME", help="Started before it.")]
After = Annotated[int | None, Option(metavar="N", help="Go on after this position.")]
Limit = Annotated[int, Option(metavar="N", help="At most this many.")]


def _json(content: str | bytes, what: str) -> JsonValue:
    try:
        return to_json(json.loads(content), what)
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"{what} is not JSON: {error}.") from None


def typed_value(text: str, what: str, schema: Schema | None = None) -> JsonValue:
    """Read it as JSON if possible, and else as text.

    A schema decides the doubtful cases: `5` is text where only text fits, and `yes` is True where a boolean does.
    """
    if schema and schema.is_boolean and text.lower() in YES + NO:
        return text.lower() in YES
    wants_text = schema is not None and schema.sketch() and not schema.fault(text)
    try:
        value = _json(text, what)
    except ValidationError:
        if text.lstrip().startswith(("{", "[", '"')) and not wants_text:  # A slip in JSON must not pass as text.
            raise
        return text
    return text if schema and wants_text and schema.fault(value) else value


def read_value(text: str, what: str, schema: Schema | None = None) -> JsonValue:
    """A value on the command line, or the JSON in `@FILE` or on standard input."""
    if text == "-":
        return _json(sys.stdin.buffer.read(), "Standard input")
    if text.startswith("@"):
        return _json(Path(text[1:]).expanduser().read_bytes(), text[1:])
    return typed_value(text, what, schema)


def pairs(given: Sequence[str] | None, form: str) -> dict[str, str]:
    found = {}
    for pair in given or ():
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise ValidationError(f"{pair!r} is not of the form {form}.")
        found[key] = value
    return found


def read_state(state: str | None, settings: Sequence[str] | None, plan: Plan) -> JsonObject:
    """A `--set` value is read as the type of its parameter or field, if it has one. An attachment's is a path."""
    whole = {} if state is None else read_value(state, "--state")
    if not isinstance(whole, dict):
        raise ValidationError("""--state takes a JSON object, such as '{"amount": 180}', or @FILE that holds one.""")
    parameters = plan.body.signature.codecs if plan.body else {}
    for key, text in pairs(settings, "--set KEY=VALUE").items():
        what = f"--set {key}"
        codec = parameters.get(key) or (plan.types.codec(key) if plan.types else JSON)
        if set(codec.form.name.split(" | ")) - {"None"} == {"Attachment"} and text != "null":
            whole[key] = Attachment.from_file(Path(text).expanduser())
        else:
            whole[key] = codec.parse(text, what) if codec.is_typed else typed_value(text, what)
    return whole


def read_duration_ms(text: str, option: str) -> int:
    if found := _DURATION.fullmatch(text.strip()):
        return int(float(found[1]) * _UNITS_MS[found[2]])
    raise ValidationError(f"{option} takes a duration such as 90s, 15m, 12h or 30d; got {text!r}.")


def read_time_ms(text: str, option: str, *, ahead: bool = False) -> int:
    """A date and time, local unless it has an offset; or a duration, back from now or `ahead`."""
    if _DURATION.fullmatch(text.strip()):
        return max(0, clock.now_ms() + read_duration_ms(text, option) * (1 if ahead else -1))
    try:
        return max(0, int(datetime.datetime.fromisoformat(text).timestamp() * 1000))
    except (ValueError, OverflowError, OSError):
        raise ValidationError(f"{option} takes a time such as 2030-01-31T09:00, or 15m or 2d; got {text!r}.") from None
