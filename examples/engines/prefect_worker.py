"""Waypost's steps as your own Prefect flow, which Prefect starts in a new process for each step.

prefect server start
PREFECT_API_URL=http://localhost:4200/api python examples/engines/prefect_worker.py
python examples/engines/report.py prefect://localhost:4200/api
"""

from prefect import flow, serve
from report import report

from waypost.engines.prefect import FLOW_NAME, run_step


@flow(name=FLOW_NAME)
async def waypost_step(request: str):
    await run_step(request, [report])


if __name__ == "__main__":
    serve(waypost_step.to_deployment("waypost"))  # Beside your own deployments.
