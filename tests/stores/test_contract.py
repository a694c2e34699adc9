import uuid

import asyncpg
import pytest

import waypost
from tests.stores.own import OwnLeases, OwnStore
from waypost.testing import CheckpointStorageContract, CheckpointStoreContract, LeaseManagerContract


class BuiltIn(CheckpointStoreContract, CheckpointStorageContract, LeaseManagerContract):
    """A subclass gives the `kind` in its factories' names, and the fixture `arguments` for them."""

    @pytest.fixture
    async def store(self, arguments):
        async with getattr(waypost, f"create_{self.kind}_workflow_checkpoint_store")(**arguments) as store:
            yield store

    @pytest.fixture
    async def lease_manager(self, arguments):
        async with getattr(waypost, f"create_{self.kind}_workflow_lease_manager")(**arguments) as manager:
            yield manager


class TestMemory(BuiltIn):
    kind = "in_memory"

    @pytest.fixture
    def arguments(self):
        return {}


class TestSQLite(BuiltIn):
    kind = "sqlite"

    @pytest.fixture
    def arguments(self, tmp_path):
        return {"path": str(tmp_path / "store.db")}


class TestPostgres(BuiltIn):
    kind = "postgres"

    @pytest.fixture
    def arguments(self, postgres):
        return {"dsn": postgres.dsn, "namespace": uuid.uuid4().hex}


class TestBehindPgBouncer(TestPostgres):
    @pytest.fixture
    def arguments(self, pgbouncer):
        return {"dsn": pgbouncer.dsn, "namespace": uuid.uuid4().hex, "table_prefix": "pooled"}


class TestOnTheCallersPool(TestPostgres):
    @pytest.fixture
    async def arguments(self, postgres):
        async with asyncpg.create_pool(postgres.dsn, min_size=0, max_size=2) as pool:
            yield {"pool": pool, "namespace": uuid.uuid4().hex}


class TestOwn(CheckpointStoreContract, LeaseManagerContract):
    @pytest.fixture
    def store(self):
        return OwnStore()

    @pytest.fixture
    def lease_manager(self):
        return OwnLeases()


async def test_the_suite_fails_a_store_that_ignores_the_expected_sequence():
    class Careless(OwnStore):
        async def append(self, checkpoint, *, expected_sequence=None):
            return await super().append(checkpoint, expected_sequence=checkpoint.sequence - 1 if self._runs else None)

    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        await CheckpointStoreContract().test_only_the_next_after_the_latest_is_appended(Careless(), 2, 0)
