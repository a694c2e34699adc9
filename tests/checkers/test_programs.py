"""What mypy and pyright say about small typed programs.

To add one, put a file in `programs/`. Each line that a user would get wrong ends in `# wrong`, and both checkers must
report exactly those lines. Use `typing.assert_type` for what they must infer. The programs are checked, never run.
"""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).with_name("programs")

pytestmark = pytest.mark.xdist_group("checkers")  # Each checker runs once, over all the programs.


def output_of(*command, **environment):
    ran = subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert ran.returncode in (0, 1) and ran.stdout.lstrip()[:1] in ("{", ""), ran.stdout + ran.stderr
    return ran.stdout


def mypy():
    output = output_of("mypy", "--strict", "--follow-imports=silent", "--output=json", str(FOLDER))
    for each in map(json.loads, output.split("\n")[:-1] if output.strip() else []):
        if each["severity"] == "error":
            yield each["file"], each["line"], each["message"]


def pyright():
    # The setting keeps it from asking PyPI for a newer version.
    output = output_of(
        "pyright", "--outputjson", "--pythonpath", sys.executable, str(FOLDER), PYRIGHT_PYTHON_IGNORE_WARNINGS="1"
    )
    for each in json.loads(output)["generalDiagnostics"]:
        if each["severity"] == "error":
            yield each["file"], each["range"]["start"]["line"] + 1, each["message"]


@pytest.fixture(scope="module", params=[mypy, pyright])
def errors(request):
    """By program and line."""
    found = collections.defaultdict(dict)
    for file, line, message in request.param():
        found[Path(file).name][line] = message
    return found


@pytest.mark.parametrize("program", sorted(FOLDER.glob("*.py")), ids=lambda program: program.stem)
def test_a_checker_reports_the_wrong_lines_and_no_others(errors, program):
    lines = enumerate(program.read_text("utf-8").splitlines(), 1)
    wrong = {number for number, line in lines if line.endswith("# wrong")}
    assert errors[program.name].keys() == wrong, errors[program.name]
