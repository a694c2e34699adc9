"""Run a workflow's steps on Temporal, DBOS, Restate or Prefect, chosen by URL.

The run's journal stays in Waypost's store. An engine only carries each step to a worker, once for each
key, and again if that worker dies. An engine's module is imported when its URL is used.
"""

import asyncio
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from waypost.adapters import WorkflowAdapter
from waypost.engines.loops import run_on_a_new_loop
from waypost.engines.serving import Responder
from waypost.engines.urls import EngineUrl
from waypost.errors import ValidationError

__all__ = ["open_adapter", "serve"]

_ADAPTERS = {
    "temporal": "TemporalAdapter",
    "dbos": "DBOSAdapter",
    "restate": "RestateAdapter",
    "prefect": "PrefectAdapter",
}


def open_adapter(url: str) -> WorkflowAdapter:
    """The adapter that sends every step to the engine at `url`. It connects on first use."""
    engine = EngineUrl.parse(url).engine
    adapter: WorkflowAdapter = getattr(_module_of(engine), _ADAPTERS[engine])(url)
    return adapter


async def serve(url: str, workflows: Iterable[Any], *, deps: Any = None) -> None:
    """Run the steps of `workflows` that the engine at `url` hands out, until cancelled."""
    where = EngineUrl.parse(url)
    module = _module_of(where.engine)
    responder = Responder(module.WIRE, workflows, deps, loop=asyncio.get_running_loop())
    # A step that blocks this loop must not silence the worker, or the engine would start it again elsewhere.
    await run_on_a_new_loop(module.take_steps(where, responder))


def _module_of(engine: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{engine}")
    except ModuleNotFoundError as error:
        raise ValidationError(
            f"A {engine} URL needs the package {error.name}. Run: pip install 'waypost[{engine}]'"
        ) from None
