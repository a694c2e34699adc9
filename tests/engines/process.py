"""The other processes of the engine tests. In all of them, pickling raises.

python -m tests.engines.process serve ENGINE [MAX_DELIVERIES]
python -m tests.engines.process call ENGINE STORE WORKFLOW FOLDER
python -m tests.engines.process drive ENGINE STORE WORKFLOW
"""

import asyncio
import logging
import pickle
import sys

from tests.engines.flows import WORKFLOWS
from waypost import Worker, engines
from waypost.engines import calling


def forbidden(*args, **kwargs):
    print("Something was pickled.", flush=True)
    raise AssertionError("Something was pickled.")


async def serve(url, max_deliveries=calling.MAX_DELIVERIES):
    calling.MAX_DELIVERIES = int(max_deliveries)
    logging.basicConfig()
    logging.getLogger("waypost.engines").setLevel(logging.INFO)
    await engines.serve(url, WORKFLOWS.values(), deps="the worker's")


def attached(url, store, name):
    return WORKFLOWS[name].with_store(store).with_adapter(engines.open_adapter(url))


async def call(url, store, name, folder):
    await attached(url, store, name).run(state={"folder": folder}, idempotency_key="key")


async def drive(url, store, name):
    await Worker([attached(url, store, name)], concurrency=20).run()


if __name__ == "__main__":
    pickle.dump = pickle.dumps = pickle.load = pickle.loads = forbidden
    asyncio.run({"serve": serve, "call": call, "drive": drive}[sys.argv[1]](*sys.argv[2:]))
