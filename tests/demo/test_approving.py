from pathlib import Path

import pytest

from tests.agents.model_server import ModelServer, one_by_one
from tests.cli.kit import at_a_terminal, paste
from waypost import demo


@pytest.fixture(autouse=True)
def _one_commit(repository):
    repository.commit("Add a wick", "wick.py")


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    """A workflow keeps to the default store of the folder in which it was first used."""
    monkeypatch.setattr(demo, "release_notes", demo.build())


def approved(waypost, *arguments):
    waypost.ok("approve", waypost.json("demo", *arguments)["run_id"])
    return waypost.ok("demo", *arguments)


def test_nothing_is_written_until_the_printed_command_approves_it_from_elsewhere(waypost, repository, notes, tmp_path):
    shown = waypost.ok("demo", repository)
    assert "│ - Add a wick" in shown
    assert not notes.exists()
    paste(next(line for line in shown.splitlines() if " approve " in line), cwd=tmp_path)
    assert "- Add a wick" in notes.read_text()
    assert "Nothing is new" in waypost.ok("demo", repository)
    assert sorted(path.name for path in Path().iterdir()) == [".waypost", notes.name]
    assert len(waypost.json("runs")) == 1


def test_at_a_terminal_it_asks_on_the_spot(waypost, repository, notes):
    with at_a_terminal("demo", repository) as screen:
        screen.expect("- Add a wick")
        screen.answer("Approve?", "y")
        screen.expect(f"Wrote {notes}")
        assert screen.wait() == 0
    assert "- Add a wick" in notes.read_text()


def test_a_rejected_draft_is_not_written_and_the_same_command_makes_another(waypost, repository, notes):
    first = waypost.json("demo", repository)["run_id"]
    waypost("reject", first, "--continue", "waypost.demo", code=4)
    second = waypost.json("demo", repository)
    assert (second["status"], second["run_id"] != first) == ("suspended", True)
    assert not notes.exists()


def test_a_new_commit_replaces_a_waiting_draft_but_not_an_approved_one(waypost, repository, notes):
    stale = waypost.json("demo", repository)["run_id"]
    repository.commit("Add oil")
    waypost.ok("approve", waypost.json("demo", repository)["run_id"])
    assert waypost.json("show", stale)["status"] == "cancelled"
    repository.commit("Add a chimney")
    assert "changed since that draft" in waypost.ok("demo", repository)
    assert "oil" in notes.read_text() and "chimney" not in notes.read_text()


def test_a_file_of_the_users_is_never_written_over(waypost, repository, notes):
    waypost.ok("demo", repository)
    notes.write_text("mine")  # Made while the draft waits.
    Path("RELEASE_NOTES-2.md").symlink_to("nowhere")
    Path("RELEASE_NOTES-3.md").mkdir()
    assert "was left as it is" in approved(waypost, repository)
    assert notes.read_text() == "mine"
    assert not Path("nowhere").exists()
    assert "- Add a wick" in Path("RELEASE_NOTES-4.md").read_text()


def test_a_write_that_failed_is_retried_without_asking_again(waypost, repository):
    (folder := Path("out")).mkdir()
    arguments = "demo", repository, "--output", "out/notes.md"
    waypost.ok("approve", waypost.json(*arguments)["run_id"])
    (folder / ".waypost").touch()  # In the way of the folder in which the file is staged.
    waypost(*arguments, code=1)
    (folder / ".waypost").unlink()
    assert "Wrote" in waypost.ok(*arguments)
    assert [path.name for path in folder.iterdir()] == ["notes.md"]


@pytest.fixture
def model(monkeypatch):
    with ModelServer(one_by_one(400, "It <b>burns</b> now.")) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def test_a_model_writes_the_summary_and_is_paid_once(waypost, repository, notes, model):
    arguments = "demo", repository, "--model", model.name
    failed = waypost.json(*arguments)
    assert failed["status"] == "failed"
    assert "is for openai" in waypost("retry", failed["run_id"], "waypost.demo", code=1).out
    drafted = waypost.json(*arguments)
    assert drafted["usage"]["requests"] == 1
    waypost.ok("approve", drafted["run_id"], "--continue", "waypost.demo")
    assert "It \\<b>burns\\</b> now." in notes.read_text()
    assert len(model.requests) == 2
    assert "Add a wick" in str(model.requests[1]["messages"])


def test_an_unknown_model_is_refused_before_anything_is_stored(waypost, repository):
    assert "'nobody:none' cannot be used" in waypost.mistake("demo", repository, "--model", "nobody:none")
    assert list(Path().iterdir()) == []
