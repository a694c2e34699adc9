import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_supervisor_hands_work_around_until_it_is_done(capsys):
    runpy.run_path(EXAMPLES / "supervisor.py", run_name="__main__")
    turns, page = capsys.readouterr().out.splitlines()
    assert turns.split(" -> ") == ["research", "research", "write", "review", "research", "write", "review"]
    assert page.endswith("Honey keeps for years.")


def test_the_draft_comes_back_with_the_editors_reason(capsys, monkeypatch):
    wishes = iter(["mention honey", ""])
    monkeypatch.setattr("builtins.input", lambda prompt: next(wishes))
    runpy.run_path(EXAMPLES / "sent_back.py", run_name="__main__")
    assert capsys.readouterr().out.endswith("Published take 2: All about bees. (For the editor: mention honey)\n")
