import pytest

from tests.servers.postgres import PgBouncer


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as bouncer:
        yield bouncer
