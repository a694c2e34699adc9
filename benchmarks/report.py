"""Trials as Markdown: the setting, then each suite's method and tables."""

import os
import platform
import re
import sqlite3
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

from benchmarks import suites
from benchmarks.harness import DISK, FLOOR, MEMORY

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


def describe(setting):
    return f"{setting['machine']}. {', '.join(f'{name} {version}' for name, version in setting['versions'].items())}."


def sections(trials):
    parts = []
    for suite in unique(trial.suite for trial in trials):
        own = [trial for trial in trials if trial.suite == suite]
        parts += [f"## {suite.replace('_', ' ').capitalize()}", suites.load(suite).__doc__.strip()]
        raced = {trial.workload for trial in own if trial.contestant != "waypost"}
        # A workload that Waypost has to itself joins a table of contestants where there is one for that figure.
        figures = unique(figure for trial in own if trial.workload in raced for figure in trial.samples)
        for figure in sorted(figures, key=lambda figure: [figure == MEMORY, figure == DISK]):
            parts.append(table(rows_of_contestants(own, figure)))
        parts.append(table(rows_of_stores(own, figures)))
    if failures := [trial for trial in trials if trial.error]:
        lines = (f"- {t.contestant} {t.error}: {t.workload} {t.size:,} {t.store or ''}" for t in failures)
        parts += ["## Unfinished", "\n".join(lines)]
    return "\n\n".join(filter(None, parts))


def rows_of_contestants(trials, figure):
    contestants = sorted({t.contestant for t in trials}, key=lambda name: (side(name), name))
    for title, store in unique((t.title, t.store) for t in trials if figure in t.samples):
        entrants = [t for t in trials if (t.title, t.store) == (title, store)]
        values = {t.contestant: median(t.samples[figure]) for t in entrants if figure in t.samples}
        ours = values.get("waypost")
        peers = [value for name, value in values.items() if side(name) == PEERS]
        row = {figure: title, "Store": store} | dict.fromkeys(contestants)
        row |= {t.contestant: t.error for t in entrants} | {name: number(value) for name, value in values.items()}
        yield row | {"Lead": ratio(min(peers, default=None), ours), "Over the floor": ratio(ours, values.get(FLOOR))}


def rows_of_stores(trials, figures_left_out):
    """Waypost's other figures, with a column for each store."""
    rows = {}
    for trial in trials:
        for figure, samples in trial.samples.items():
            if figure not in figures_left_out:
                row = rows.setdefault((trial.title, figure), {"Workload": trial.title, "Figure": figure})
                row[trial.store or trial.contestant] = number(median(samples))
    return rows.values()


def side(contestant):
    return OURS if contestant.startswith("waypost") else FLOORS if contestant == FLOOR else PEERS


def number(value):
    """Three figures or more, but a count stays whole."""
    return f"{value:,.{0 if value >= 100 or isinstance(value, int) else 1 if value >= 10 else 2}f}"


def ratio(over, under):
    return f"{over / under:,.{2 if over < 2 * under else 1}f}x" if over and under else None


def table(rows):
    """A Markdown table that also reads well in a terminal. Empty columns are left out."""
    rows = list(rows)
    columns = []
    for heading in unique(heading for row in rows for heading in row):
        cells = [row.get(heading) or "" for row in rows]
        if any(cells):
            width = max(3, *map(len, [heading, *cells]))
            pad, edge = (str.ljust, "-") if not columns or heading in ("Store", "Figure") else (str.rjust, ":")
            columns.append([pad(text, width) for text in [heading, edge.rjust(width, "-"), *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def unique(items):
    return list(dict.fromkeys(items))
