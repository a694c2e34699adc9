"""What is wrong with a store's name, or with what is found there, is said at once, and without the password."""

import contextlib
import socket
import sqlite3
import stat
import sys
import traceback

import pytest

from tests.stores.kit import Counter
from waypost import PostgresWorkflowCheckpointStore, ValidationError, WaypostError, WorkflowStoreError, open_store
from waypost.stores.postgres import server

SECRET = "hunter2"


async def refusal(url, **options):
    with pytest.raises(WaypostError) as raised:
        async with open_store(url, **options) as store:
            assert SECRET not in repr(store)
            await store.load_latest("run")
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


@pytest.fixture
def unused():
    """A socket of this test's, on which nothing answers."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://me:{secret}@{place}/db", "cannot be reached"),
        ("postgresql://me@{place}/db?password={secret}", "cannot be reached"),
        ("postgresql://me:{secret}@{place}/db?sslmode=maybe", "sslmode"),
        ("postgresql://me:{secret}@{place}x/db", "DSN is not understood"),
        ("postgresql://me:a@{secret}@{place}/db", "percent-encode"),
        ("postgresql://me:1/{secret}@{place}/db", "percent-encode"),
        ("postgresql://me:{secret}#@{place}/db", "cannot be reached"),
        ("postgresql://me:{secret}?@{place}/db", "cannot be reached"),
        ("postgresql://me:1/{secret}?a=b@{place}/db", "percent-encode"),
        ("postgresql://{place}?password={secret}@127.0.0.1", "cannot be reached"),
        ("postgresql:/me:{secret}@{place}/db", "postgresql://user:password@host"),
        ("postgresql+asyncpg://me:{secret}@{place}/db", "cannot be reached"),
        ("mysql://me:{secret}@{place}/db", "'mysql:' is not understood"),
        ("host=127.0.0.1 password={secret}", "named by a URL"),
        ("sqlite://store.db", "sqlite:///relative/path"),
        (":memory:", "memory://"),
    ],
)
async def test_a_wrong_url_is_explained(url, words, unused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in await refusal(url.format(secret=SECRET, place=f"127.0.0.1:{unused.getsockname()[1]}"))
    assert not list(tmp_path.iterdir())


async def test_a_server_that_never_answers_is_given_up(unused, monkeypatch):
    monkeypatch.setattr(server, "CONNECT_SECONDS", 0.1)
    unused.listen()
    place = f"127.0.0.1:{unused.getsockname()[1]}"
    assert f"{place}/db cannot be reached: no answer in time" in await refusal(f"postgresql://me:{SECRET}@{place}/db")


async def test_a_wrong_password_or_database_is_named(postgres):
    assert "password authentication failed" in await refusal(postgres.dsn.replace(postgres.password, SECRET))
    message = await refusal(postgres.dsn_of("nowhere"))
    assert '"nowhere" does not exist' in message
    assert postgres.password not in message


async def test_a_missing_extra_is_named(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    assert "pip install 'waypost[postgres]'" in await refusal(postgres.dsn)


@pytest.mark.parametrize(
    "prefix", ["", "a;b", 'a"b', "a'b", "a b", "a.b", "a%", "../a", "a\0", "a\n", "1a", "A", "a" * 33]
)
def test_an_unsafe_prefix_is_refused_by_name(postgres, prefix):
    with pytest.raises(ValidationError, match="table_prefix") as raised:
        PostgresWorkflowCheckpointStore(postgres.dsn, table_prefix=prefix)
    assert repr(prefix) in str(raised.value)


def test_settings_that_cannot_work_are_refused_by_name(postgres):
    for settings, words in [
        ({}, "needs a dsn"),
        ({"pool": "pool"}, "asyncpg pool"),
        ({"dsn": postgres.dsn, "pool_min_size": 6}, "pool_max_size"),
        ({"dsn": postgres.dsn, "namespace": "a\0"}, "namespace"),
        ({"dsn": f"{postgres.dsn}?namespace=a", "namespace": "b"}, "only one"),
    ]:
        with pytest.raises(ValidationError, match=words):
            PostgresWorkflowCheckpointStore(**settings)


async def test_a_newer_format_is_refused_by_name(postgres, tmp_path):
    path, dsn = tmp_path / "store.db", f"{postgres.dsn}?table_prefix=newer"
    for url in path, dsn:
        async with open_store(url) as store:
            await store.list()
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    postgres.sql("UPDATE newer_format SET version = 3")
    for url in path, dsn:
        assert "is in format 3, and this Waypost reads up to format 2" in await refusal(url)


async def test_a_file_that_is_no_store_is_left_as_it_is(tmp_path):
    (tmp_path / "notes.txt").write_text("Dear diary\n" * 100)
    (tmp_path / "letter.txt").write_text("x")
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        assert f"{path} is not a Waypost store" in await refusal(path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_a_folder_is_no_store(tmp_path):
    assert f"{tmp_path} is a folder" in await refusal(tmp_path)


async def test_tables_of_another_program_are_left_as_they_are(postgres):
    postgres.sql("CREATE TABLE shop_entries (id int)")
    assert "Choose another table_prefix" in await refusal(f"{postgres.dsn}?table_prefix=shop")
    assert postgres.sql(r"SELECT relname FROM pg_class WHERE relname LIKE 'shop\_%'") == "shop_entries"


async def test_a_store_that_must_exist_is_not_created(postgres, tmp_path):
    for url in tmp_path / "store.db", f"{postgres.dsn}?table_prefix=absent":
        assert "There is no store at" in await refusal(url, create=False)
    assert not list(tmp_path.iterdir())


async def test_the_default_store_is_made_on_first_use_private_and_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.delenv("WAYPOST_STORE")
    monkeypatch.chdir(tmp_path)
    async with open_store() as store:
        assert not list(tmp_path.iterdir())
        await Counter(store).run()
        modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(".waypost/waypost.db*") if path.is_file()}
    assert modes == {0o600}
    assert (tmp_path / ".waypost/.gitignore").read_text() == "*\n"


async def test_a_role_that_may_only_change_rows_can_use_tables_that_exist(postgres):
    dsn = postgres.create_database()
    postgres.sql("CREATE ROLE modest LOGIN PASSWORD 'modest'; REVOKE CREATE ON SCHEMA public FROM PUBLIC", dsn)
    async with open_store(dsn.replace(f"postgres:{postgres.password}", "modest:modest")) as store:
        with pytest.raises(WorkflowStoreError, match="permission denied"):
            await store.list()
        async with open_store(dsn) as owner:
            await owner.list()
        postgres.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO modest", dsn)
        postgres.sql("GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO modest", dsn)
        counter = Counter(store)
        await counter.check(await counter.run())
