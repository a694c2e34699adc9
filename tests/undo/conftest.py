import pytest

from tests.undo.shop import Shop
from waypost import open_store


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def memory():
    async with open_store("memory://") as opened:
        yield opened
