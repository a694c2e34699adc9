import json
import uuid
from pathlib import Path

import pytest

from tests.cli.kit import FLOWS

SAMPLES = Path(__file__).parent.parent / "samples"
FOREIGN = (SAMPLES / "run-v2.jsonl").read_bytes().splitlines(keepends=True)


@pytest.fixture
def exported(waypost):
    """The lines of an export of a finished run and a waiting one."""
    waypost.run("echo", "--set", "name=Zoë", "--store", "source.db")
    waypost.run("refund", "--store", "source.db")
    return waypost.ok("export", "--store", "source.db").encode().splitlines(keepends=True)


def test_runs_move_from_sqlite_to_postgres_and_go_on_there(waypost, postgres, monkeypatch):
    waiting, asked, failed = (waypost.run(name, "--key", name) for name in ("nested", "ship", "brittle"))
    waypost.run("echo", "--thread", "chat", "--set", 'odd=["\\u0000", 1.0, 1e300, 123456789012345678901234567890]')
    turn = waypost.json("run", f"{FLOWS}:echo", "--thread", "chat")
    queued = waypost.ok("start", f"{FLOWS}:echo").strip()

    def everything():
        runs = waypost.json("runs")
        details = [waypost.json(command, run["run_id"]) for run in runs for command in ("show", "history")]
        inbox = [item | {"position": None} for item in waypost.json("inbox")]  # Each database numbers its own.
        return runs, inbox, details, waypost.ok("graph", waiting), waypost.ok("export")

    before = everything()
    assert "Exported 6 runs" in waypost.ok("export", "-o", "runs.jsonl")
    monkeypatch.setenv("WAYPOST_STORE", f"{postgres.dsn}?namespace={uuid.uuid4().hex}")
    assert "Imported 6 runs" in waypost.ok("import", "runs.jsonl")
    assert everything() == before

    assert waypost.json("approve", waiting, "--continue", FLOWS)["text"] == "paid 180"
    assert waypost.run("ship", "--key", "ship") == asked
    assert waypost.json("resume", queued, FLOWS)["status"] == "completed"
    assert waypost.json("run", f"{FLOWS}:echo", "--thread", "chat")["state"]["odd"] == turn["state"]["odd"]
    Path("needed.txt").write_text("mended")
    assert waypost.json("retry", failed, FLOWS)["text"] == "mended"


def test_an_export_takes_the_runs_that_match_with_their_whole_threads(waypost, each_store):
    turns = [waypost.run("echo", "--thread", "chat") for _ in range(2)]
    waiting = waypost.run("refund")
    for arguments, expected in (
        ([turns[1][:11]], turns),
        (["--status", "suspended"], [waiting]),
        (["--workflow", "x"], []),
    ):
        lines = waypost.ok("export", *arguments).encode()
        assert waypost.json("import", "-", "--store", "memory://", stdin=lines)["added"] == expected


def test_an_export_is_private_and_replaces_no_file(waypost):
    waypost.run("echo")
    waypost.ok("export", "-o", "runs.jsonl")
    assert Path("runs.jsonl").stat().st_mode & 0o077 == 0
    Path("mine.txt").write_text("mine")
    assert "is there already" in waypost.mistake("export", "-o", "mine.txt")
    assert Path("mine.txt").read_text() == "mine"


def test_importing_again_adds_nothing_and_rewinds_nothing(waypost, each_store, exported):
    added = waypost.json("import", "-", stdin=b"".join(exported))["added"]
    waypost.ok("approve", added[1], "--continue", FLOWS)
    assert waypost.json("import", "-", stdin=b"".join(exported)) == {"added": [], "present": added}
    assert waypost.json("show", added[1])["status"] == "completed"


def test_a_run_with_another_history_or_a_taken_key_is_refused(waypost, each_store, exported):
    waiting = waypost.json("import", "-", stdin=b"".join(exported))["added"][1]
    waypost.ok("approve", waiting)
    waypost.ok("reject", waiting, "--store", "source.db")
    assert "another history" in waypost.mistake(
        "import", "-", stdin=waypost.ok("export", "--store", "source.db").encode()
    )
    waypost.run("echo", "--key", "k")
    waypost.run("echo", "--key", "k", "--store", "other.db")
    assert "'k'" in waypost.mistake("import", "-", stdin=waypost.ok("export", "--store", "other.db").encode())


def test_a_bad_line_is_named_and_nothing_is_imported(waypost, each_store, exported):
    for bad in b"{oops\n", b"[]\n", b'{"run_id": 7}\n', b'{"waypost": "novel"}\n':
        message = waypost.mistake("import", "-", stdin=b"".join([*exported, b"\n", bad]))
        assert f"Line {len(exported) + 2} cannot be imported" in message
    assert waypost.json("runs") == waypost.json("inbox") == []


def test_a_file_that_was_cut_short_at_any_line_is_refused(waypost, exported):
    for count in range(len(exported)):
        assert "Nothing was imported" in waypost.mistake("import", "-", stdin=b"".join(exported[:count]))
    assert waypost.json("runs") == []


@pytest.mark.parametrize(
    ("written", "edited", "named"),
    [
        ('"type":"integer"', '"type":"whole"', "no valid JSON Schema"),
        ('"#/$defs/Address"', '"#/$defs/Gone"', "which is not in it"),
        ('"kind":"question","record"', '"deadline_ms":"soon","record"', "deadline_ms"),
        ('"workflow-interrupt","path":"ship"', '"workflow-interrupt"', "a step has no name"),
    ],
)
def test_a_run_that_could_not_be_shown_or_answered_is_refused(waypost, written, edited, named):
    waypost.run("ship", "--store", "source.db")
    lines = waypost.ok("export", "--store", "source.db").replace(written, edited)
    assert named in waypost.mistake("import", "-", stdin=lines.encode())


def test_json_in_another_layout_is_told_what_a_line_must_be(waypost, exported):
    for content in b"[%b]" % b",".join(exported), (SAMPLES / "checkpoint-v1.json").read_bytes():
        assert "each line must be one whole JSON object" in waypost.mistake("import", "-", stdin=content)


def test_a_newer_format_is_refused_by_name(waypost):
    assert "format 3" in waypost.mistake("import", "-", stdin=b'{"waypost": "export", "format": 3, "runs": 0}')


def test_a_file_saved_on_windows_reads_the_same(waypost, exported):
    waypost.ok("import", "-", stdin=b"\xef\xbb\xbf\r\n" + b"".join(exported).replace(b"\n", b"\r\n \r\n"))
    assert waypost.ok("export").encode() == b"".join(exported)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_with_what_to_do(waypost, exported, encoding):
    message = waypost.mistake("import", "-", stdin=b"".join(exported).decode().encode(encoding))
    assert "not UTF-8" in message and "--output FILE" in message


def test_another_programs_waiting_run_continues_after_an_upgrade(waypost, each_store):
    [run_id] = waypost.json("import", "-", stdin=b"".join(FOREIGN[:5]))["added"]
    assert waypost.json("inbox")[0]["interrupt"]["reason"] == "Over the limit"
    assert len(waypost.json("history", run_id)) == 5
    Path("claims.py").write_text(
        "from waypost import WorkflowBuilder\n"
        "def score(ctx): raise AssertionError('It ran again.')\n"
        "def pay(ctx): return ctx.state['score']['note']\n"
        "steps = WorkflowBuilder('refund').add_step(score).add_step(pay, after='score')\n"
        "flow = steps.interrupt_before('pay').build()\n"
    )
    assert "waypost upgrade" in waypost.mistake("resume", run_id, "claims.py")
    waypost.ok("upgrade", run_id, "claims.py")
    waypost("resume", run_id, "claims.py", code=3)
    assert waypost.json("approve", run_id, "--continue", "claims.py")["text"] == "Zoë's second claim"


def test_another_programs_run_survives_an_export(waypost):
    [run_id] = waypost.json("import", "-", stdin=b"".join(FOREIGN))["added"]
    waypost.ok("import", "-", "--store", "copy.db", stdin=waypost.ok("export").encode())
    checkpoint_id = json.loads(FOREIGN[3])["checkpoint_id"]
    for reference in run_id, checkpoint_id:
        assert waypost.json("show", reference, "--store", "copy.db") == waypost.json("show", reference)


def test_a_version_1_checkpoint_is_migrated_once(waypost, each_store):
    line = json.dumps(json.loads((SAMPLES / "checkpoint-v1.json").read_bytes()))
    [run_id] = waypost.json("import", "-", stdin=line.encode())["added"]
    assert waypost.json("migrate", run_id) == {"run_id": run_id, "from_version": 1, "to_version": 2}
    assert "already in version 2" in waypost.ok("migrate", run_id)
