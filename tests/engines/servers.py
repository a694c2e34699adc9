"""The four engines, each on loopback with its telemetry off. Each yields the URL of its server."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.servers.postgres import Postgres
from tests.servers.tether import Tethered
from tests.servers.tools import free_port, require

PATIENCE_S = 180
QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "TEMPORAL_VERSION_CHECK_DISABLED": "true",
}


@contextlib.contextmanager
def _running(command, is_ready, **environment):
    with tempfile.TemporaryDirectory(prefix="waypost-engine-") as folder:
        log = Path(folder, "log")
        with log.open("wb") as output:
            environment = os.environ | QUIET | {"PREFECT_HOME": folder} | environment
            process = Tethered(command, cwd=folder, env=environment, stdout=output, stderr=output)
        with process:
            deadline = time.monotonic() + PATIENCE_S
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


@contextlib.contextmanager
def temporal(*options):
    port, http_port = free_port(), free_port()
    command = [require("temporal"), "server", "start-dev", "--ip=127.0.0.1", "--headless"]
    command += [f"--port={port}", f"--http-port={http_port}", "--db-filename=temporal.db"]
    command += ["--dynamic-config-value=frontend.enableServerVersionCheck=false", *options]
    with _running(command, lambda: _answers(f"http://127.0.0.1:{http_port}/api/v1/namespaces/default")):
        yield f"temporal://127.0.0.1:{port}/default"


@contextlib.contextmanager
def dbos():
    with Postgres() as postgres:
        yield f"dbos+{postgres.create_database()}"


@contextlib.contextmanager
def restate():
    ingress, admin = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    with _running(
        [require("restate-server")],
        lambda: _answers(f"http://{admin}/deployments") and _answers(f"http://{ingress}/restate/health"),
        RESTATE_DISABLE_TELEMETRY="true",
        RESTATE_DEFAULT_NUM_PARTITIONS="1",
        RESTATE_LISTEN_MODE="tcp",
        RESTATE_BIND_IP="127.0.0.1",
        RESTATE_ADVERTISED_HOST="127.0.0.1",
        RESTATE_BIND_ADDRESS=f"127.0.0.1:{free_port()}",
        RESTATE_ADMIN__BIND_ADDRESS=admin,
        RESTATE_INGRESS__BIND_ADDRESS=ingress,
    ):
        yield f"restate://{ingress}?admin={admin}&listen=127.0.0.1:0"


@contextlib.contextmanager
def prefect():
    port = free_port()
    command = [sys.executable, "-m", "prefect", "server", "start", "--host=127.0.0.1", f"--port={port}"]
    command += ["--analytics-off", "--no-ui", "--no-services"]
    # On SQLite it refuses writes that coincide, and its client then waits for seconds.
    with Postgres() as postgres:
        database = postgres.create_database().replace("postgresql:", "postgresql+asyncpg:")
        health = f"http://127.0.0.1:{port}/api/health"
        with _running(command, lambda: _answers(health), PREFECT_SERVER_DATABASE_CONNECTION_URL=database):
            yield f"prefect://127.0.0.1:{port}/api"


SERVERS = {"temporal": temporal, "dbos": dbos, "restate": restate, "prefect": prefect}


def with_options(url, **options):
    """A later option wins over an earlier one."""
    return url + ("&" if "?" in url else "?") + "&".join(f"{name}={value}" for name, value in options.items())
