import pytest

from tests.clients.python.support import Clients


@pytest.fixture(params=["Client", "AsyncClient"])
async def connect(request, world):
    """Makes clients of either kind that are awaited alike, and closes them."""
    async with Clients(request.param) as clients:
        yield clients.connect
