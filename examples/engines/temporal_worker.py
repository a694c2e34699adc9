"""Waypost's steps in your own Temporal worker.

temporal server start-dev
python examples/engines/temporal_worker.py localhost:7233
python examples/engines/report.py temporal://localhost:7233
"""

import asyncio
import sys
from datetime import timedelta

from report import report
from temporalio.client import Client
from temporalio.worker import Worker

from waypost.engines.temporal import step_activity


async def main(address):
    worker = Worker(
        await Client.connect(address),
        task_queue="waypost",
        activities=[step_activity([report])],  # Beside your own.
        max_heartbeat_throttle_interval=timedelta(seconds=1),  # A cancellation arrives with a heartbeat.
    )
    await worker.run()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
