import os
import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.cli.kit import COMMAND, FLOWS, process
from tests.engines.servers import QUIET

ECHO = f"{FLOWS}:echo"
NEED_A_STORE = [
    *(["runs"], ["inbox"], ["export"], ["ui"], ["prune", "--status", "failed"]),
    *(
        [each, "abc"]
        for each in ["show", "history", "diff", "follow", "graph", "approve", "reject", "cancel", "migrate", "delete"]
    ),
    *([each, "abc", "x"] for each in ("answer", "signal")),
    *([each, "abc", FLOWS] for each in ("resume", "retry", "fork", "upgrade")),
]


@pytest.mark.parametrize("command", NEED_A_STORE, ids=lambda command: command[0])
def test_a_command_on_existing_runs_creates_no_store(waypost, command):
    for store in [], ["--store", "mistyped/path.db"]:
        assert "There is no store at" in waypost.mistake(*command, *store)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["rnus"], "Did you mean 'runs'?"),
        (["runs", "--bogus"], "--bogus. See: waypost runs --help"),
        (["show"], "Missing argument"),
        (["runs", "--limit", "many"], "--limit"),
        (["runs", "--status", "done"], "one of running, completed"),
        (["runs", "--since", "yesterday"], "--since takes a time"),
        (["runs", "--store", "mysql://host/db"], "'mysql:' is not understood"),
        (["runs", "--store", "mysql://me:pw@host/db"], "or postgresql://user:password@host/database."),
        (["run", ECHO, "--store", "sqlite:///a.db?namspace=x"], "only the parameter namespace; got 'namspace'"),
        (["run", ECHO, "--store", "sqlite:///a.db?x"], "write ? as %3F"),
        (["run", ECHO, "--store", "a.db?namespace=x"], "sqlite:///path?namespace=NAME"),
        (["run", ECHO, "--store", "memory://?namespace=x"], "is not understood"),
        (["prune", "--older-than", "30"], "--older-than takes a duration"),
        (["run", "missing.py"], "There is no Python file missing.py"),
        (["run", "missing.module:flow"], "No module named 'missing'"),
        (["run", FLOWS], "has several workflows"),
        (["run", f"{FLOWS}:nope"], "has no workflow nope. It has: refund"),
        (["run", f"{FLOWS}:score"], "is a function, not a workflow"),
        (["run", ECHO, "--state", "{'a': 1}"], "--state is not JSON"),
        (["run", ECHO, "--state", "[1]"], "--state takes a JSON object"),
        (["run", ECHO, "--state", '{"a": NaN}'], "JSON has no nan"),
        (["run", ECHO, "--state", "[" * 100_000], "--state is not JSON"),
        (["run", ECHO, "--state", "@missing.json"], "missing.json: No such file"),
        (["run", ECHO, "--set", "amount"], "--set KEY=VALUE"),
        (["run", ECHO, "--set", "a=[1,"], "--set a is not JSON"),
        (["run", ECHO, "--set", "a=\udcff"], "Unicode"),
        (["run", ECHO, "--deps", "nope"], "has no nope to use as --deps"),
        (["run", ECHO, "--engine", "celery://127.0.0.1"], "must start with one of"),
        (["signal", "abc", "paid", "-5"], "after --"),
        (["approve", "abc", "--deps", "x"], "Add --continue"),
        (["worker", ECHO, "--engine", "temporal://127.0.0.1:1", "--concurrency", "2"], "do not apply"),
        (["import", "missing.jsonl"], "missing.jsonl: No such file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_gets_one_line_and_changes_nothing(waypost, arguments, named):
    assert named in waypost.mistake(*arguments)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("def (", "SyntaxError"),
        ("\nimport not_installed", "No module named 'not_installed' (broken.py, line 2)"),
        ("raise SystemExit(0)", "SystemExit"),
        ("x = 1", "has no workflow"),
        ("from tests.cli.flows import echo\necho.run_sync()", 'if __name__ == "__main__"'),
    ],
)
def test_a_file_that_cannot_be_loaded_says_why(waypost, source, named):
    Path("broken.py").write_text(source)
    assert named in waypost.mistake("run", "broken.py")


def test_a_script_that_runs_as_it_is_imported_gets_no_second_warning(waypost):
    Path("script.py").write_text("import asyncio\nasync def main(): ...\nasyncio.run(main())")
    [line] = subprocess.run([*COMMAND, "worker", "script.py"], capture_output=True, text=True).stderr.splitlines()
    assert 'if __name__ == "__main__"' in line


def test_a_wrong_id_checkpoint_step_or_workflow_is_named(waypost, each_store):
    run_id = waypost.run("refund", "--thread", "chat")
    assert "'nope'" in waypost.mistake("show", "nope")
    assert "has no checkpoint 99" in waypost.mistake("show", f"{run_id}@99")
    assert "has not reached a step 'nope'" in waypost.mistake("show", run_id, "--step", "nope")
    assert "belongs to workflow 'refund'" in waypost.mistake("resume", run_id, ECHO)
    assert "`waypost start`" in waypost.mistake("run", ECHO, "--thread", "chat")


def test_a_file_that_is_no_store_is_named_and_left_alone(waypost):
    Path("notes.txt").write_text("my notes\n" * 100)
    with closing(sqlite3.connect("other.db")) as other:
        other.execute("CREATE TABLE mine (x)")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "notes.txt" in waypost.mistake("run", ECHO, "--store", "notes.txt")
    for path in before:
        assert path.name in waypost.mistake("runs", "--store", path)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_password_is_in_no_error(waypost):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        for url in (
            f"postgresql://me:hunter2@{place}/db",
            f"postgresql://{place}/db?password=hunter2",
            f"postgress://me:hunter2@{place}/db",
            f"postgresql:/me:hunter2@{place}/db",
            "host=127.0.0.1 password=hunter2",
        ):
            for arguments in ["runs", "--store", url], ["runs", url], ["graph", url], [url], ["import", url]:
                assert "hunter2" not in waypost.mistake(*arguments)


def test_a_password_is_in_no_suggested_command(waypost, postgres):
    password = urlsplit(postgres.dsn).password
    url = f"{postgres.dsn}?namespace=secret&password={password}"
    output = waypost("run", f"{FLOWS}:refund", "--store", url, code=3).out
    assert "--store URL" in output
    assert password not in output + waypost.ok("export", "--store", url) + waypost.ok("runs", "--store", url)


def test_deps_that_fail_to_close_get_one_line_and_hide_no_other_mistake(waypost):
    assert "--deps leaky failed: ConnectionError: cannot close" in waypost.mistake("run", ECHO, "--deps", "leaky")
    [done] = waypost.json("runs")
    for deps in "leaky", "forgiving":
        assert "Only a failed run" in waypost.mistake("retry", done["run_id"], FLOWS, "--deps", deps)


@pytest.mark.parametrize(
    "url",
    [
        "dbos+postgresql://u:p@{place}/x",
        "temporal://{place}",
        "restate://{place}?admin={place}&listen=127.0.0.1:0",
        "prefect://{place}/api",
    ],
)
def test_a_worker_whose_engine_is_down_gets_one_line(waypost, tmp_path, url):
    environment = os.environ | QUIET | {"PREFECT_HOME": str(tmp_path)}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        with process("worker", ECHO, "--engine", url.format(place=place), env=environment) as worker:
            [line] = worker.communicate()[0].splitlines()
    assert (worker.returncode, line.startswith("waypost: Cannot use"), "***" in line) == (2, True, False)
