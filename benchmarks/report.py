"""Trials as Markdown: the setting, then for each suite a table for each figure."""

import os
import platform
import re
import sqlite3
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

from benchmarks import suites
from benchmarks.harness import CONTINUE, DISK, FLOOR, MEMORY, TIME

OURS, PEERS, FLOORS = range(3)  # in the order of their columns
PACKAGES = re.compile(r"waypost|asyncpg|dbos|temporalio|restate.sdk|psycopg|langgraph(-checkpoint.*)?")


def setting(postgres):
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
    if postgres:
        versions["Postgres"] = postgres.sql("SHOW server_version").split()[0]
    versions |= sorted((each.name, each.version) for each in distributions() if PACKAGES.fullmatch(each.name))
    return {
        "machine": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{memory_gib:.0f} GiB, {platform.platform(terse=True)}",
        "versions": versions,
    }


def markdown(setting, trials, repeats):
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    parts = [
        f"{setting['machine']}. {versions}.",
        f"Each contestant has a new process and an empty store for each row. A time is the median of "
        f"{repeats} runs after a warm-up; a number in brackets says that there was time for fewer. "
        "Every result is checked. *Lead* is the best peer's figure over Waypost's, and *Growth* is "
        "Waypost's over its own at the first size.",
    ]
    for suite in unique(trial.suite for trial in trials):
        own = [trial for trial in trials if trial.suite == suite]
        parts += [f"## {suite.replace('_', ' ').capitalize()}", suites.load(suite).__doc__.strip()]
        figures = unique(figure for trial in own for figure in trial.samples)
        for figure in sorted(figures, key=lambda figure: [figure == MEMORY, figure == DISK]):
            parts += [f"### {figure}", table(rows(own, figure, repeats))]
    if failures := [trial for trial in trials if trial.error]:
        lines = (f"- {t.contestant} {t.error}: {t.workload} {t.size:,} {t.store or ''}" for t in failures)
        parts += ["## Unfinished", "\n".join(lines)]
    return "\n\n".join(parts)


def rows(trials, figure, repeats):
    contestants = sorted({t.contestant for t in trials}, key=lambda name: (side(name), name))
    first_size = {}
    for key in unique((t.workload, t.store, t.size) for t in trials if figure in t.samples):
        workload, store, size = key
        entrants = {t.contestant: t for t in trials if (t.workload, t.store, t.size) == key}
        values = {name: median(t.samples[figure]) for name, t in entrants.items() if figure in t.samples}
        ours = values.get("waypost")
        peers = [value for name, value in values.items() if side(name) == PEERS]
        title = next(iter(entrants.values())).definition.title.format(size=size)
        row = {"Workload": title, "Store": store}
        row |= dict.fromkeys(contestants)
        row |= {name: cell(trial, figure, repeats) for name, trial in entrants.items()}
        row["Lead"] = ratio(min(peers, default=None), ours)
        row["Over the floor"] = ratio(ours, values.get(FLOOR))
        row["Growth"] = ratio(ours, first_size.get((workload, store)))
        if figure == CONTINUE and ours:
            row["Of the time to get there"] = f"{ours / median(entrants['waypost'].samples[TIME]):.1%}"
        first_size.setdefault((workload, store), ours)
        yield row


def side(contestant):
    return OURS if contestant.startswith("waypost") else FLOORS if contestant == FLOOR else PEERS


def cell(trial, figure, repeats):
    samples = trial.samples.get(figure)
    if not samples:
        return trial.error
    value = median(samples)
    cut_short = figure in (TIME, CONTINUE) and len(samples) < repeats and trial.contestant != FLOOR
    return f"{value:,.{int(value < 100)}f}" + (f" ({len(samples)})" if cut_short else "")


def ratio(over, under):
    return f"{over / under:,.{2 if over < 2 * under else 1}f}x" if over and under else None


def table(rows):
    """A Markdown table that also reads well in a terminal. Empty columns are left out."""
    rows = list(rows)
    columns = []
    for heading in unique(heading for row in rows for heading in row):
        cells = [row.get(heading) or "" for row in rows]
        if any(cells):
            width = max(map(len, [heading, *cells]))
            pad, edge = (str.ljust, "-") if heading in ("Workload", "Store") else (str.rjust, ":")
            columns.append([pad(text, width) for text in [heading, edge.rjust(width, "-"), *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def unique(items):
    return list(dict.fromkeys(items))
