import pytest

from tests.engines.cluster import Cluster
from tests.engines.servers import QUIET


@pytest.fixture(scope="module", autouse=True)
def _no_telemetry(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET | {"PREFECT_HOME": str(tmp_path_factory.mktemp("prefect"))}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster
