"""The published figures: results.json, and what the README and docs/benchmarks.md show of it.

`python -m benchmarks.pages` writes the pages again, without measuring anything.
"""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from benchmarks import chart, report
from benchmarks.harness import DISK, MEMORY, TIME
from benchmarks.selection import choice_for
from benchmarks.trial import Trial

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results.json"

HEADLINES = [("chain", 100), ("calls", 100), ("fan-out", 100), ("concurrent", 200)]  # On SQLite.
NAMES = {"waypost": "Waypost", "langgraph": "LangGraph", "dbos": "DBOS", "restate": "Restate", "temporal": "Temporal"}


def load():
    results = json.loads(RESULTS.read_text())
    return results["setting"], [Trial(**each) for each in results["trials"]]


def save(setting, trials):
    """A line for each trial, so that a change can be read."""
    lines = ",\n".join(json.dumps(asdict(trial)) for trial in trials)
    RESULTS.write_text(f'{{"setting": {json.dumps(setting)}, "trials": [\n{lines}\n]}}\n')


def write(setting, trials):
    if not (times := headline_times(trials)):
        return
    rows = [
        {"Workload": title}
        | {name: f"{report.number(each[name])} ms" if name in each else "" for name in NAMES.values()}
        for title, each in times.items()
    ]
    others = [replace(trial, samples=shown(trial)) for trial in trials]
    headline = report.table(rows)
    page = (ROOT / "benchmarks/page.md").read_text("utf-8")
    page = page.format(headline=headline, setting=report.describe(setting), suites=report.sections(others))
    (ROOT / "docs/benchmarks.md").write_text(page, "utf-8")
    replace_speed_table(ROOT / "README.md", headline)
    # Beside Temporal's bars, the others would be too short to tell apart.
    drawn = {title: {name: ms for name, ms in each.items() if name != "Temporal"} for title, each in times.items()}
    (ROOT / "docs/images/speed.svg").write_text(chart.bars(drawn, ours=NAMES["waypost"]), "utf-8")


def headline_times(trials):
    """By the workload's title, and then by the contestant's name."""
    found = {(t.workload, t.size, t.contestant): t for t in trials if is_headline(t) and TIME in t.samples}
    times = {}
    for workload, size in HEADLINES:
        for contestant, name in NAMES.items():
            if trial := found.get((workload, size, contestant)):
                times.setdefault(trial.title, {})[name] = median(trial.samples[TIME])
    return times


def is_headline(trial):
    return (trial.workload, trial.size) in HEADLINES and trial.store == "sqlite"


def shown(trial):
    """The samples for the page's later tables."""
    hidden = {DISK, MEMORY} - set(choice_for(trial).shows) | ({TIME} if is_headline(trial) else set())
    return {figure: samples for figure, samples in trial.samples.items() if figure not in hidden}


def replace_speed_table(readme, table):
    """The first table under the heading "Speed"."""
    text = readme.read_text("utf-8")
    start, end = re.compile(r"(^\|.*\n)+", re.MULTILINE).search(text, text.index("\n## Speed\n")).span()
    readme.write_text(f"{text[:start]}{table}\n{text[end:]}", "utf-8")


if __name__ == "__main__":
    write(*load())
