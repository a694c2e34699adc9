"""What is published of the benchmarks. The times here are made up."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

from benchmarks import pages, selection
from benchmarks.__main__ import TRIALS
from benchmarks.harness import DISK, TIME

CHOSEN = [trial for trial in TRIALS if selection.is_chosen(trial)]


def test_the_selection_chooses_something_of_each_workload_and_names_no_other():
    workloads = {trial.workload for trial in TRIALS}
    assert {trial.workload for trial in CHOSEN} == workloads
    assert {*selection.CHOICES, *selection.LEFT_OUT} <= workloads


def test_the_pages_show_a_median_once_and_own_up_to_a_failure(tmp_path, monkeypatch):
    (tmp_path / "docs/images").mkdir(parents=True)
    shutil.copytree(pages.ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "README.md").write_text("| first |\n\n## Speed\n\nBefore.\n\n| old |\n|---|\n\nAfter.\n\n| last |\n")
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    trials = [replace(each, samples={TIME: [1, 7000 + n, 9999], DISK: [1]}) for n, each in enumerate(CHOSEN)]
    failed = trials[-1] = replace(trials[-1], samples={}, error="failed")

    pages.write({"machine": "A machine", "versions": {}}, trials)

    page, readme = ((tmp_path / name).read_text("utf-8") for name in ("docs/benchmarks.md", "README.md"))
    floors = [trial for trial in trials if pages.is_headline(trial) and trial.contestant == "floor"]
    assert {page.count(f"{each.samples[TIME][1]:,}") for each in trials[:-1] if each not in floors} == {1}
    assert f"- {failed.contestant} failed: {failed.workload}" in page
    assert readme.startswith("| first |\n\n## Speed\n\nBefore.\n\n| Workload ")
    assert readme.endswith(" |\n\nAfter.\n\n| last |\n")
    assert "7,000 ms" in readme and "old" not in readme
    assert "7,000 ms" in ElementTree.parse(tmp_path / "docs/images/speed.svg").getroot().itertext()
