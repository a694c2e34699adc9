"""The servers are what the other tests take them for."""

import shutil
import subprocess
import sys
from pathlib import Path

import asyncpg
import pytest

from tests.servers.postgres import PgBouncer, Postgres
from tests.servers.tools import require

pytestmark = pytest.mark.xdist_group("servers")

NO_RESPONSE = 2  # From pg_isready.


@pytest.fixture(scope="module")
def server():
    with Postgres() as postgres:
        yield postgres


def test_postgres_syncs_its_commits_and_listens_only_on_loopback(server):
    assert server.sql("SHOW fsync") == "on"
    assert server.sql("SHOW synchronous_commit") == "on"
    assert server.sql("SHOW listen_addresses") == "127.0.0.1"


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_keeps_the_address_and_the_data(server, mode):
    dsn = server.create_database()
    server.sql("CREATE TABLE kept AS SELECT 42", dsn)
    started = server.sql("SELECT pg_postmaster_start_time()")
    server.restart(mode)
    assert server.sql("SELECT pg_postmaster_start_time()") != started
    assert server.sql("TABLE kept", dsn) == "42"


def test_a_server_leaves_nothing_behind():
    with Postgres() as postgres:
        pass
    assert not postgres.folder.exists()
    with pytest.raises(subprocess.CalledProcessError):
        postgres.sql("SELECT 1")


def test_a_server_and_what_a_child_has_started_die_with_a_process_that_is_killed():
    program = """if True:
        from tests.servers.postgres import Postgres
        from tests.servers.tether import Tethered

        with Postgres() as postgres, Tethered(["sh", "-c", "sleep 600 & wait"]):
            print(postgres.dsn, postgres.folder, postgres.bin, flush=True)
            input()
    """
    require("initdb")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[1], **pipes) as parent:
        dsn, folder, programs = parent.stdout.readline().split()
        parent.kill()
        assert parent.stdout.read() == ""  # It ends only when `sleep`, which shares the pipe, has.
    while subprocess.run([Path(programs, "pg_isready"), "--quiet", "--dbname", dsn]).returncode != NO_RESPONSE:
        pass
    shutil.rmtree(folder, ignore_errors=True)


async def test_pgbouncer_lends_one_connection_to_two_clients_between_transactions(server):
    with PgBouncer(server) as bouncer:
        dsn = bouncer.create_database()
        clients = [await asyncpg.connect(dsn) for _ in range(2)]
        await clients[0].execute("SET waypost.mark = 'first'")
        await clients[1].execute("CREATE TABLE seen AS SELECT current_setting('waypost.mark')")
        for client in clients:
            await client.close()
        assert server.sql("TABLE seen", dsn) == "first"


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_program_skips_the_test_unless_servers_are_required(monkeypatch, required, outcome):
    monkeypatch.setenv("WAYPOST_REQUIRE_SERVERS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no-such-server") as caught:
        require("no-such-server")
    assert caught.type is outcome.Exception
