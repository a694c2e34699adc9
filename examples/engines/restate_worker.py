"""Waypost's steps in your own Restate endpoint.

restate-server
python examples/engines/restate_worker.py 127.0.0.1:9080
curl localhost:9070/deployments --json '{"uri": "http://127.0.0.1:9080"}'
python examples/engines/report.py restate://localhost:8080
"""

import asyncio
import sys

import hypercorn.asyncio
import restate
from report import report

from waypost.engines.restate import step_service

app = restate.app([step_service([report])])  # Beside your own services.

if __name__ == "__main__":
    # By default Hypercorn closes a connection after 1,000 requests, and the steps on it start again.
    config = hypercorn.Config.from_mapping(bind=sys.argv[1], keep_alive_max_requests=sys.maxsize)
    asyncio.run(hypercorn.asyncio.serve(app, config))
