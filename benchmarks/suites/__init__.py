"""Every module here is a suite: a list of `WORKLOADS`, under a docstring that is printed with the results.

    async def drain(bench):
        ...                             # set-up, on bench.store.url and for bench.size: not timed
        await bench.measure(run)        # warms up, times `await run()`, and checks what it returns

    WORKLOADS = [Workload("drain", "Drain {size:,} runs", [1_000], {"waypost": drain})]

An entry imports its library when it is called, so that no contestant's memory holds another's.
"""

import importlib
import pkgutil

FIRST = ["core", "functions", "start", "children", "queue"]


def names():
    """In the order of the page."""
    return list(dict.fromkeys([*FIRST, *(module.name for module in pkgutil.iter_modules(__path__))]))


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
