import os
from pathlib import Path

import pytest


def draft(waypost, *arguments):
    return waypost.json("demo", *arguments)["state"]["draft"]


def test_the_notes_sort_the_commits_since_the_last_tag(waypost, repository):
    repository.commit("Add what is old", "old.py")
    repository.git("tag", "v1")
    added = repository.commit("feat(wick): burn longer", "src/wick.py", "src/oil.py")
    repository.git("switch", "--create", "side")
    fixed = repository.commit("Fix the smoke", "glass/chimney.py", author="Zoë")
    repository.git("switch", "main")
    told = repository.commit("Explain lighting", "README.md")
    repository.git("-c", "user.name=Ann", "-c", "user.email=a@example.org", "merge", "--no-edit", "side")
    broken = repository.commit("fix: drop paraffin\n\nBREAKING CHANGE: Use\nlamp oil.", "src/oil.py")
    repository.git("tag", "v2")
    assert draft(waypost, repository).split("\n\n") == [
        "# Release notes: lantern v2",
        "4 commits by 2 contributors changed 4 files. The busiest folders: src (2), glass (1).",
        "These are the changes since v1.",
        *("## Breaking changes", f"- drop paraffin. Use lamp oil. ({broken})"),
        *("## Added", f"- wick: burn longer ({added})"),
        *("## Fixed", f"- Fix the smoke ({fixed})"),
        *("## Documentation", f"- Explain lighting ({told})"),
        *("## Contributors", "Ann, Zoë\n"),
    ]


def test_a_long_history_is_cut_short_and_says_so(waypost, repository):
    repository.commit_many(30)
    text = draft(waypost, repository, "--limit", 3)
    assert "the newest 3 commits; there are more" in text
    assert [line.split()[3] for line in text.splitlines() if line.startswith("- ")] == ["28", "29", "30"]
    assert "2 commits by" in draft(waypost, repository, "--since", "HEAD~2")


@pytest.mark.parametrize("kind", [["--bare"], ["--depth=1"], ["--no-checkout"]], ids=lambda kind: kind[0])
def test_any_kind_of_clone_is_read(waypost, repository, tmp_path, kind):
    repository.commit("Add a wick", "wick.py")
    repository.commit("Add oil", "oil.py")
    repository.git("clone", *kind, repository.path.as_uri(), clone := tmp_path / "- a clone's ü")
    assert "- Add oil" in draft(waypost, clone)


def test_it_runs_in_a_subfolder_on_a_detached_head_and_leaves_git_clean(waypost, repository, monkeypatch):
    repository.commit("Add a wick", "src/wick.py")
    repository.commit("Add oil", "oil.py")
    repository.git("switch", "--detach", "HEAD~")
    monkeypatch.chdir(repository.path / "src")
    text = draft(waypost)
    assert "wick" in text and "oil" not in text
    assert repository.git("status", "--porcelain") == ""


def test_odd_messages_and_names_stay_text(waypost, repository):
    repository.commit("")
    repository.commit("\x1b[2J<script>[a](b) `<kept>`\x07", "new\nline/file", author="*Eve*")
    repository.commit("x" * 5000, "HEAD", os.fsdecode(b"caf\xe9/file"))
    repository.git("config", "i18n.commitEncoding", "latin1")
    repository.git("config", "color.ui", "always")
    repository.git("commit", "--quiet", "--allow-empty", "--author=A <a@example.org>", "-F-", stdin=b"Add a caf\xe9")
    text = draft(waypost, repository)
    for expected in "(no message)", "- \\<script>\\[a](b) `<kept>` (", "\\*Eve\\*", "x…", "Add a café":
        assert expected in text
    assert text.replace("\n", "").isprintable()


def test_what_cannot_be_described_is_named_and_stores_nothing(waypost, repository, monkeypatch):
    assert "Name a git repository" in waypost.mistake("demo")
    assert "missing" in waypost.mistake("demo", "missing")
    assert "no commits yet" in waypost.mistake("demo", repository)
    repository.commit("Add a wick")
    for since in "v9", "--all":
        assert f"no tag, branch or commit {since!r}" in waypost.mistake("demo", repository, f"--since={since}")
    assert "no commits after HEAD" in waypost.mistake("demo", repository, "--since", "HEAD")
    assert "is in no folder" in waypost.mistake("demo", repository, "--output", "missing/notes.md")
    monkeypatch.setenv("PATH", "")
    assert "git, which is not installed" in waypost.mistake("demo", repository)
    assert list(Path().iterdir()) == []
