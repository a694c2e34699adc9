import re
from pathlib import Path

from waypost.cli import _command
from waypost.cli.terminal import Exit

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8")


def test_the_manual_has_every_command_and_exit_code():
    assert [name for name in _command("").commands if not re.search(rf"`(waypost )?{name} ?[`A-Z[]", MANUAL)] == []
    assert re.findall(r"^\| (\d+) \|", MANUAL, re.MULTILINE) == [str(code.value) for code in Exit]


def test_the_manual_has_every_option_and_no_other():
    group = _command("")
    names = {name for command in (group, *group.commands.values()) for each in command.params for name in each.opts}
    assert set(re.findall(r"--[a-z][a-z-]+", MANUAL)) == {name for name in names if name.startswith("--")} | {"--help"}
