"""Waypost's steps in your own DBOS application.

python examples/engines/dbos_worker.py sqlite:///dbos.sqlite
python examples/engines/report.py dbos+sqlite:///dbos.sqlite
"""

import sys
import threading

from dbos import DBOS
from report import report

from waypost.engines.dbos import register_steps

if __name__ == "__main__":
    DBOS(config={"name": "my-app", "system_database_url": sys.argv[1]})
    register_steps([report])  # Beside your own workflows.
    DBOS.launch()
    DBOS.register_queue("waypost", polling_interval_sec=0.05)
    threading.Event().wait()
