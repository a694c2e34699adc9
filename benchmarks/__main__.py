"""The command line: choose the trials, run them one after another, and report."""

import json
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import pages, report, selection, suites
from benchmarks.stores import Store
from benchmarks.trial import Trial
from tests.servers.postgres import Postgres
from tests.servers.tools import find

TRIALS = [
    Trial(suite, workload.name, size, store, contestant)
    for suite in suites.names()
    for workload in suites.load(suite).WORKLOADS
    for store in workload.stores
    for size in workload.sizes
    for contestant in workload.entrants(size, store)
]


def choices(*fields):
    return ", ".join(dict.fromkeys(filter(None, (getattr(t, field) for field in fields for t in TRIALS))))


def narrow(trials, wanted, *fields):
    for name in wanted or ():
        if name not in choices(*fields).split(", "):
            raise typer.BadParameter(f"unknown {fields[-1]} {name!r}; choose from {choices(*fields)}")
    return [t for t in trials if not wanted or any(getattr(t, field) in (*wanted, None) for field in fields)]


def run(trial, postgres, **options):
    where = f" on {trial.store}" if trial.store else ""
    print(f"{trial.workload} {trial.size:,}{where}: {trial.contestant}", end="", file=sys.stderr, flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="waypost-bench-") as folder:
        if trial.store == "postgres":
            dsn = postgres.create_database()
            trial.run(Path(folder), Store(dsn, str(postgres.bin / "psql")), **options)
            # Or the next contestant would wait while this one's tables are vacuumed and flushed.
            postgres.sql(f"DROP DATABASE {dsn.rpartition('/')[2]} WITH (FORCE)")
        else:
            trial.run(Path(folder), trial.store and Store(f"sqlite:///{folder}/store.db"), **options)
    print(f", {trial.error or 'done'} in {time.monotonic() - began:.0f} s", file=sys.stderr)


def publish_all(setting, trials, postgres, *, afresh):
    """The pages are written after each trial, so that a run which is cut short loses only the rest."""
    kept = [] if afresh else pages.load()[1]
    results = {identity(trial): trial for trial in kept}
    for trial in trials:
        run(trial, postgres, repeats=selection.choice_for(trial).repeats, seconds=selection.SECONDS)
        results[identity(trial)] = trial
        ordered = [results[identity(each)] for each in TRIALS if identity(each) in results]
        pages.save(setting, ordered)
        pages.write(setting, ordered)


def identity(trial):
    return trial.workload, trial.size, trial.store, trial.contestant


def main(
    names: Annotated[list[str] | None, typer.Argument(help=choices("suite", "workload"))] = None,
    store: Annotated[list[str] | None, typer.Option("--store", "-s", help=choices("store"))] = None,
    contestant: Annotated[list[str] | None, typer.Option("--contestant", "-c", help=choices("contestant"))] = None,
    small: Annotated[bool, typer.Option("--small", help="Only each workload's first size.")] = False,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after the warm-up.")] = 7,
    seconds: Annotated[float, typer.Option(min=0, help="Begin no more timed runs after this long.")] = 30,
    profile: Annotated[bool, typer.Option("--profile", help="Profile the timed runs, slowing them.")] = False,
    publish: Annotated[
        bool, typer.Option("--publish", help="Measure what selection.py chooses, and rewrite the docs' figures.")
    ] = False,
    json_file: Annotated[
        typer.FileTextWrite | None, typer.Option("--json", lazy=False, help="Also save every sample.")
    ] = None,
):
    """Measure Waypost beside its peers on the named suites or workloads, or all, and print Markdown.

    Stores are made in TMPDIR, which should be on a real disk: in memory, a sync costs nothing.
    """
    trials = narrow(TRIALS, names, "suite", "workload")
    trials = narrow(narrow(trials, store, "store"), contestant, "contestant")
    trials = [trial for trial in trials if not small or trial.size == trial.definition.sizes[0]]
    if publish:
        left_out = selection.LEFT_OUT - set(names or ())
        trials = [trial for trial in trials if selection.is_chosen(trial) and trial.workload not in left_out]
    if not trials:
        raise typer.BadParameter("no workload has that store and that contestant")
    on_postgres = publish or any(trial.store == "postgres" for trial in trials)
    if on_postgres and not find("initdb"):
        raise typer.BadParameter("Postgres is not installed: put initdb on PATH, or pass --store sqlite")

    with Postgres() if on_postgres else nullcontext() as postgres:
        setting = report.setting(postgres)
        if publish:
            publish_all(setting, trials, postgres, afresh=not (names or store or contestant))
        else:
            for trial in trials:
                run(trial, postgres, repeats=repeats, seconds=seconds, profile=profile)

    print(report.describe(setting), report.sections(trials), sep="\n\n")
    if json_file:
        json.dump({"setting": setting, "trials": [asdict(trial) for trial in trials]}, json_file, indent=1)
    raise typer.Exit(any(trial.error == "failed" for trial in trials))


if __name__ == "__main__":
    typer.run(main)
