"""URLs as people paste them, against a server with TLS and SCRAM."""

import socket
import subprocess
from urllib.parse import quote

import pytest

from tests.servers.postgres import Postgres
from tests.stores.kit import Counter
from tests.stores.test_opening import refusal
from waypost import open_store
from waypost.stores.postgres.server import Server
from waypost.stores.postgres.url import PostgresUrl

ODD_PASSWORD = "a+b#c?d:[e]"


def make_certificate(folder, name):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
    subprocess.run(["openssl", *request.split(), *files.split()], cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.crt"


class SecurePostgres(Postgres):
    def _set_up(self):
        self.certificate = make_certificate(self.folder, "server")
        self._hand_over(self.folder / "server.key")
        files = f"ssl=on ssl_cert_file={self.certificate} ssl_key_file={self.folder}/server.key"
        return [*super()._set_up(), *(f"--{setting}" for setting in files.split()), "-k", str(self.folder)]


@pytest.fixture(scope="module")
def secure():
    with SecurePostgres() as server:
        server.sql(f"CREATE ROLE \"me@azure\" SUPERUSER LOGIN PASSWORD '{ODD_PASSWORD}'")
        yield server


@pytest.fixture(autouse=True)
def _trusting_only_the_test_server(secure, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.certificate))


def filled(url, server):
    login, place = f"postgres:{server.password}", f"127.0.0.1:{server.port}"
    names = {"login": login, "place": place, "port": server.port, "odd": ODD_PASSWORD, "root": server.certificate}
    return url.format(dsn=server.dsn, folder=quote(str(server.folder), safe=""), **names)


SESSION = """SELECT concat_ws(' ', current_user, current_database(), ssl,
    nullif(current_setting('application_name'), 'psql'), current_setting('work_mem'))
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()"""


async def session_of(url):
    async with open_store(url) as store:
        counter = Counter(store, 1)
        await counter.check(await counter.run())
        return " ".join((await store.database.read(lambda tx: tx.rows(SESSION)))[0][0].split())


@pytest.mark.parametrize(
    "url",
    [
        "{dsn}?sslmode=require&channel_binding=require",
        "{dsn}?channel_binding=require&sslrootcert={root}",
        "{dsn}?channel_binding=prefer&gssencmode=prefer&sslmode=disable&",
        "{dsn}?connect_timeout=10&keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3",
        "{dsn}?connect_timeout=0&keepalives=0&tcp_user_timeout=9000&gssencmode=disable&sslcompression=0&sslsni=1",
        "{dsn}?ssl=true&client_encoding=LATIN1&application_name=a+b&fallback_application_name=c",
        "{dsn}?requiressl=1&options=-c%20work_mem%3D9MB&target_session_attrs=prefer-standby",
        "{dsn}?sslmode=verify-full&sslrootcert={root}&ssl_min_protocol_version=TLSv1.3",
        "{dsn}?user=me@azure&password={odd}",
        "postgres://me%40azure:{odd}@{place}/postgres",
        "postgresql://{login}@127.0.0.1/elsewhere?port={port}&dbname=postgres",
        "postgresql://{login}@name.invalid:{port}?hostaddr=127.0.0.1",
        "postgresql://{login}@{folder}:{port}/postgres",
        "postgresql://{login}@/postgres?host={folder}&port={port}",
        "postgresql://{login}@:{port}/postgres?host=127.0.0.1",
    ],
)
async def test_a_url_gives_the_session_that_psql_gets(secure, url):
    url = filled(url, secure)
    assert await session_of(url) == secure.sql(SESSION, url)


@pytest.mark.parametrize(
    "url",
    [
        "{dsn}?sslrootcert=system",
        "{dsn}?sslrootcert=system&sslmode=verify-full&load_balance_hosts=random&sslcertmode=allow",
        "postgresql+asyncpg://{login}@{place}/postgres?ssl=require&prepared_statement_cache_size=0",
        "{dsn}?ssl=require&sslmode=disable",
        "postgresql+psycopg://{login}@{place}/postgres",
        "{dsn}?pgbouncer=true&connection_limit=1&schema=public&supa=base-pooler.x",
        "{dsn}?statement_cache_size=0&command_timeout=30&timeout=9&max_cached_statement_lifetime=60&direct_tls=false",
        "{dsn}?min_size=0&max_size=2&max_queries=100&max_inactive_connection_lifetime=60",
    ],
)
async def test_a_url_of_a_newer_libpq_or_another_library_connects_with_tls(secure, url):
    assert await session_of(filled(url, secure)) == "postgres postgres t 4MB"


@pytest.mark.parametrize(
    "parameters",
    [
        *("gssencmode=require", "require_auth=scram-sha-256", "requirepeer=postgres", "sslcrldir=/revoked"),
        *("sslcertmode=require", "sslsni=0", "hostaddr=127.0.0.1&sslmode=verify-full"),
        *("sslrootcert=system&sslmode=require", "channel_binding=require&sslmode=disable"),
        *("connect_timeout=soon", "keepalives_idle=x", "channel_binding=yes", "ssl=maybe", "port=1,2", "mistyped=1"),
        *("max_queries=0", "keepalives_count=100000"),
    ],
)
async def test_what_cannot_be_given_is_refused_by_name(secure, parameters):
    assert parameters.partition("=")[0] in (await refusal(f"{secure.dsn}?{parameters}")).replace("?hostaddr", "")


async def test_protection_that_a_variable_asks_for_counts_too(secure, monkeypatch):
    monkeypatch.setenv("PGGSSENCMODE", "require")
    assert "gssencmode (or PGGSSENCMODE)" in await refusal(secure.dsn)


async def test_channel_binding_is_never_dropped_in_silence(secure, postgres, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(make_certificate(tmp_path, "stranger")))
    for server in secure, postgres:  # The first has a certificate that nobody vouches for, and the second no TLS.
        assert "For channel_binding=require" in await refusal(f"{server.dsn}?channel_binding=require")
    assert "certificate verify failed" in await refusal(f"{secure.dsn}?sslrootcert=system")


async def test_a_host_that_never_answers_leaves_the_next_its_own_time(secure):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = secure.dsn.replace("@", f"@127.0.0.1:{mute.getsockname()[1]},")
        async with open_store(f"{url}?connect_timeout=1") as store:
            assert await store.list("none") == []


async def test_keepalives_reach_the_socket(secure):
    options = PostgresUrl(f"{secure.dsn}?keepalives_interval=7&keepalives_count=3").options
    connection = await Server(options, "", "waypost", 1, 1, create=False).connect()
    tcp = connection._transport.get_extra_info("socket")
    found = [tcp.getsockopt(socket.IPPROTO_TCP, name) for name in (socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)]
    assert (tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), found) == (1, [7, 3])
    await connection.close()
