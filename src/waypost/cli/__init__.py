"""The `waypost` command."""

import asyncio
import functools
import importlib
import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperGroup, TyperOption

from waypost.cli.options import StoreUrl
from waypost.cli.terminal import Exit, exits_refused, safe
from waypost.errors import WaypostError
from waypost.stores.urls import without_passwords

# For each heading in the help: the modules in cli/commands, and the commands in each.
_COMMANDS = {
    "Run": {"demo": "demo", "runs": "run start resume fork", "servers": "worker ui links"},
    "See": {"overviews": "runs inbox graph", "show": "show", "timeline": "history diff follow"},
    "Operate": {"fleet": "status schedules spending", "check": "check", "repairs": "retry upgrade cancel"},
    "Steer": {"controls": "approve reject answer signal"},
    "Keep": {"maintenance": "export import migrate delete prune", "safety": "backup verify encrypt key"},
}
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
_EXIT_CODES = "Exit codes: 0 done, 1 the run failed, 2 a mistake, 3 the run is waiting, 4 the run was cancelled."

# The library's errors suggest Python calls. These rewrite them to suggest commands.
_ADVICE = {
    r"with upgrade_workflow\.": "with: waypost upgrade",
    r"with WorkflowClient\.wait": "with `waypost follow`",
    r"use start_workflow with if_busy=.*": "use `waypost start`, with --if-busy queue or supersede.",
    r"use start_workflow": "use `waypost start`",
    r"Pass a thread_id\.": "Add --thread.",
    r"pass approved=False\.": "use: waypost reject",
    r"pass renamed=\{'(.*)': 'its new name'\}\.": r"add: --rename \1=NEW",
    r"Give the workflow its (.+) adapter,": r"Add --engine with the URL of its \1,",
    r"retry_workflow\(\.\.\., again=\['(.*)'\]\)\.": r"add --again \1",
    r"force the deletion\.": "add --force.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command = _command(arguments[0] if arguments else "")
        return int(command.main(arguments, prog_name="waypost", standalone_mode=False) or Exit.OK)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        sentence = re.sub(r"(?<![.?])\Z", ".", error.format_message())
        if re.match(r"No such option: -[\d.]", sentence):
            sentence += " Give a negative number last, after --."
        message = f"{sentence} See: {context.command_path if context else 'waypost'} --help"
    except WaypostError as error:
        message = str(error)
        for advice, ours in _ADVICE.items():
            message = re.sub(advice, ours, message)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    message = without_passwords(message)  # A store's URL may have been given in the place of something else.
    print(f"waypost: {safe(' '.join(message.splitlines()))}", file=sys.stderr)
    return Exit.MISTAKE


def _command(first_argument: str) -> TyperGroup:
    """The command group. To start quickly, it imports only the command that is called, if that is known."""
    app = typer.Typer(epilog=_EXIT_CODES, context_settings=_SETTINGS)
    app.callback(invoke_without_command=True)(_root)
    commands = [
        (name, module, heading)
        for heading, modules in _COMMANDS.items()
        for module, names in modules.items()
        for name in names.split()
    ]
    for name, module, heading in [each for each in commands if each[0] == first_argument] or commands:
        function = getattr(
            importlib.import_module(f"{__name__}.commands.{module}"), "import_" if name == "import" else name
        )
        app.command(name, rich_help_panel=heading)(_blocking(function))
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    for command in group, *group.commands.values():
        hints = get_type_hints(inspect.unwrap(command.callback or _root))
        for parameter in command.get_params(typer.Context(command, **_SETTINGS)):
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""  # The help would say <bool>, as though it took a value.
            _convert_only_when_needed(parameter, is_text=hints.get(parameter.name or "") in (str, str | None))
    return group


def _convert_only_when_needed(parameter: Any, *, is_text: bool) -> None:
    """Typer converts values with Pydantic, whose import is a third of a command's time. Text and defaults need none."""
    convert = parameter.process_value

    def process_value(ctx: typer.Context, value: object) -> object:
        is_ready = (is_text and isinstance(value, str)) or (value is parameter.default and not parameter.required)
        return value if is_ready else convert(ctx, value)

    parameter.process_value = process_value


def _root(
    ctx: typer.Context,
    store: StoreUrl = None,
    version: Annotated[bool, typer.Option("--version", help="Print Waypost's version.")] = False,
) -> None:
    """Run, see and steer durable workflows. To begin: waypost demo"""
    if version:
        from importlib import metadata

        print(f"waypost {metadata.version('waypost')}")
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        print(ctx.get_help())
    elif store is not None:
        ctx.default_map = {ctx.invoked_subcommand: {"store": store}}


def _blocking(command: Callable[..., Coroutine[Any, Any, Exit | None]]) -> Callable[..., Exit | None]:
    @functools.wraps(command)
    def call(**arguments: Any) -> Exit | None:
        try:
            with exits_refused():
                return asyncio.run(command(**arguments))
        except KeyboardInterrupt:
            return Exit.INTERRUPTED
        except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return Exit.PIPE_CLOSED

    return call
