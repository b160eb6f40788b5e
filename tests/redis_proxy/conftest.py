import pytest

from tests.support.resp import Connection


@pytest.fixture
def connect(world):
    """Opens a connection to a sidecar's port or to a server, and sends it some commands."""

    async def connect(target, *commands):
        port = getattr(target, "proxy_port", None) or target.port
        connection = await world.enter_async_context(await Connection.open(port))
        for reply in await connection.pipeline(*commands):
            assert not reply.startswith(b"-"), reply
        return connection

    return connect
