"""A real PostgreSQL server, and PgBouncer in front of it.

with Postgres() as postgres, PgBouncer(postgres) as bouncer:
    direct = postgres.create_database()
    pooled = bouncer.create_database()
"""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.servers.tether import Tethered
from tests.servers.tools import free_port, require

SHUTDOWN_SIGNALS = {"smart": "SIGTERM", "fast": "SIGINT", "immediate": "SIGQUIT"}
PATIENCE_S = 60


class _Server:
    """A process that speaks the Postgres protocol. `with` sets it up and starts it, then removes it."""

    def __init__(self, password):
        self.password = password
        self.port = free_port()
        self.dsn = self.dsn_of("postgres")
        self.bin = Path(require("initdb")).resolve().parent
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="waypost-postgres-"))
        try:
            self._hand_over(self.folder)
            self.command = self._set_up()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def dsn_of(self, database):
        return f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/{database}"

    def start(self):
        """Start the server, always on the same port, and wait until it accepts connections."""
        log = self.folder / "log"
        with log.open("ab") as output:
            last_signal = self._shutdown_signal("immediate").removeprefix("SIG")
            self.process = Tethered(
                self.command, last_signal=last_signal, stdout=output, stderr=output, **self._account()
            )
        deadline = time.monotonic() + PATIENCE_S
        while subprocess.run([self.bin / "pg_isready", "--quiet", "--dbname", self.dsn]).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)

    def stop(self, mode="fast"):
        """Stop in one of pg_ctl's modes. "immediate" is a crash: the next start replays the log."""
        if self.process:
            self.process.send_signal(signal.Signals[self._shutdown_signal(mode)])
            self.process.wait(PATIENCE_S)
            self.process.end()
            self.process = None

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def _account(self):
        # Both servers refuse to run as root.
        if os.geteuid():
            return {"cwd": self.folder}
        return {"cwd": self.folder, "user": "nobody", "group": 65534, "extra_groups": []}

    def _hand_over(self, path):
        shutil.chown(path, self._account().get("user", os.geteuid()))

    def _write(self, name, text):
        (self.folder / name).write_text(text)
        self._hand_over(self.folder / name)


class Postgres(_Server):
    """PostgreSQL with its default durability: fsync and synchronous_commit are on."""

    def __init__(self):
        super().__init__(password=secrets.token_hex(8))

    def create_database(self):
        """The DSN of a new, empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.dsn_of(name)

    def sql(self, statement, dsn=None):
        """Run a statement as the superuser, and return what psql prints: a line for each row."""
        psql = [self.bin / "psql", "--no-psqlrc", "--no-align", "--tuples-only", "--dbname", dsn or self.dsn]
        return subprocess.check_output([*psql, "--command", statement], text=True).strip()

    def _set_up(self):
        self._write("password", self.password)
        # --no-sync spares only initdb's own flush of the empty cluster.
        options = "--username=postgres --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --locale=C"
        initdb = [self.bin / "initdb", *options.split(), "--no-sync", "data"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._account())
        return [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def _shutdown_signal(self, mode):
        return SHUTDOWN_SIGNALS[mode]


class PgBouncer(_Server):
    """PgBouncer in transaction mode, otherwise with default settings, for every database of a server."""

    def __init__(self, postgres):
        super().__init__(postgres.password)
        self.postgres = postgres
        self.program = require("pgbouncer")

    def create_database(self):
        """The DSN, through PgBouncer, of a new, empty database."""
        return self.dsn_of(self.postgres.create_database().rpartition("/")[2])

    def _set_up(self):
        self._write("users", f'"postgres" "{self.password}"\n')
        settings = [
            "[databases]",
            f"* = host=127.0.0.1 port={self.postgres.port}",
            "[pgbouncer]",
            "pool_mode = transaction",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_file = users",
        ]
        self._write("pgbouncer.ini", "\n".join(settings))
        return [self.program, "pgbouncer.ini"]

    def _shutdown_signal(self, mode):
        # The signals for a graceful stop differ between versions, and PgBouncer has nothing to save.
        return "SIGKILL"
