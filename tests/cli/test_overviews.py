import json
import os
import re
from xml.etree import ElementTree

from tests.cli.kit import FLOWS, process


def ids(rows):
    return [row["run_id"] for row in rows]


def test_runs_are_listed_newest_first_and_filtered(waypost, each_store):
    done, waiting = waypost.run("echo", "--key", "order-7"), waypost.run("refund", "--thread", "chat")
    header, *rows = [line.split() for line in waypost.ok("runs").splitlines()]
    assert header == ["RUN", "STATUS", "WORKFLOW", "UPDATED", "THREAD", "KEY"]
    assert [row[:3] for row in rows] == [[waiting[:11], "suspended", "refund"], [done[:11], "completed", "echo"]]
    for arguments, expected in {
        "--status completed --status failed": [done],
        "--workflow refund": [waiting],
        "--thread chat": [waiting],
        "--search order": [done],
        f"--search {done[3:12]}": [done],
        "--since 1h": [waiting, done],
        "--until 2020-01-01": [],
    }.items():
        assert ids(waypost.json("runs", *arguments.split())) == expected


def test_listing_runs_imports_nothing_slow(waypost):
    waypost.run("refund")
    with process("runs", "--store", ".waypost/waypost.db", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as child:
        imported = set(child.communicate()[0].split())
    assert imported & {"refund", "pydantic", "jsonschema", "asyncpg", "fastapi"} == {"refund"}


def test_a_full_page_says_how_to_get_the_next(waypost):
    older, _ = waypost.run("echo"), waypost.run("echo")
    [after] = re.findall(r"--after (\d+)", waypost("runs", "--limit", 1, "--json").err)
    assert ids(waypost.json("runs", "--after", after)) == [older]


def test_the_store_can_be_named_before_or_after_the_command(waypost, monkeypatch):
    run_id = waypost.run("echo", "--store", "other.db")
    monkeypatch.setenv("WAYPOST_STORE", "missing.db")
    assert ids(waypost.json("--store", "other.db", "runs")) == [run_id]
    assert ids(waypost.json("runs", "--store", "sqlite:///other.db")) == [run_id]


def test_the_inbox_lists_open_questions_oldest_first(waypost, each_store):
    waypost.run("echo")
    assert waypost.ok("inbox") == "No question is open.\n"
    first, second = waypost.run("refund"), waypost.run("ship")
    assert ids(waypost.json("inbox")) == [first, second]
    assert ids(waypost.json("inbox", "--workflow", "ship")) == [second]
    assert re.search(rf"{first[:11]} +refund +before pay .* Refund it\?", waypost.ok("inbox"))


def test_a_unique_prefix_stands_for_an_id(waypost, each_store):
    first, second = waypost.run("echo"), waypost.run("echo")
    for prefix in first[:11], first[3:11]:
        assert waypost.json("show", prefix)["run_id"] == first
    ambiguous = waypost.mistake("show", "wf_")
    assert first in ambiguous and second in ambiguous


def test_show_has_steps_state_and_questions_now_or_at_a_checkpoint(waypost, each_store):
    run_id = waypost.run("nested")
    output = waypost.ok("show", run_id)
    assert re.search(r"review\[2\]/shaky +completed .* 2 attempts", output)
    assert '? Refund it?  before refund/pay\n  score: {"risk": 0.2, "amount": 180}' in output
    assert waypost.json("show", f"{run_id}@0")["state"] == {}
    assert waypost.json("show", run_id, "--step", "refund/score")["output"] == {"risk": 0.2, "amount": 180}


def test_show_folds_the_items_that_completed_unless_asked(waypost):
    run_id = waypost.run("squares", "--set", "numbers=[12, 13, 14]")
    assert re.findall(r"^  (square\S*)", waypost.ok("show", run_id), re.MULTILINE) == ["square", "square[1]"]
    assert "square[2]" in waypost.ok("show", run_id, "--step", "square")
    assert "1 / 0" in waypost.ok("show", run_id, "--step", "square[1]")


def test_history_and_follow_tell_the_same_checkpoints(waypost, each_store):
    run_id = waypost.run("refund")
    waypost.ok("approve", run_id, "--by", "ana", "--continue", FLOWS)
    events = waypost.json("history", run_id)
    assert [event["position"] for event in events] == list(range(waypost.json("show", run_id)["sequence"] + 1))
    assert [json.loads(line) for line in waypost.ok("follow", run_id, "--json", "--after", 2).splitlines()] == events[
        3:
    ]
    for command in "history", "follow":
        assert re.search(r"resume +pay +running +approved by ana", waypost.ok(command, run_id))


def test_diff_alone_shows_what_a_checkpoint_or_a_run_changed(waypost):
    run_id = waypost.run("refund")
    assert [each["path"] for each in waypost.json("diff", f"{run_id}@2")] == ["steps.score", "state.score"]
    assert '~ status  "running" → "suspended"' in waypost.ok("diff", run_id)
    assert "are the same" in waypost.ok("diff", run_id, run_id)


def test_a_graph_is_drawn_from_code_or_from_the_store_alone(waypost, each_store):
    run_id = waypost.run("refund")
    mermaid = waypost.ok("graph", f"{FLOWS}:refund")
    assert mermaid.startswith("flowchart")
    assert waypost.ok("graph", run_id) == mermaid
    assert "score" in "".join(ElementTree.fromstring(waypost.ok("graph", run_id, "--svg")).itertext())


def test_a_sqlite_url_names_a_namespace_and_a_percent_encoded_path(waypost):
    url = "sqlite:///a%3F.db?namespace=x"
    run_id = waypost.run("echo", "--store", url)
    assert ids(waypost.json("runs", "--store", url)) == [run_id]
    assert waypost.json("runs", "--store", "a?.db") == []
