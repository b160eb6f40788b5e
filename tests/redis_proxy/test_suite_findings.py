"""Cases from the suites of `make redis-suites`, which is too long to run on every change."""

import asyncio
import socket
from contextlib import suppress

import pytest

from tests.support.resp import Connection, start_proxy
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    "start", [b"*3000000000\r\n", b"*3\r\n$3\r\nSET\r\n$1\r\nx\r\n$2000000000\r\n"]
)
async def test_a_length_that_redis_refuses_is_refused_before_the_rest_comes(world, redis, start):
    sidecar, replies = await start_proxy(world, redis), []
    for port in redis.port, sidecar.proxy_port:
        async with await Connection.open(port) as connection:
            connection.writer.write(start)
            replies.append(await connection.rest())
    assert replies[0].startswith(b"-ERR Protocol error")
    assert replies[1] == replies[0]


@pytest.mark.parametrize("command", [("SUBSCRIBE", "news"), ("SET", "price", "new")])
async def test_a_client_that_ends_before_its_reply_is_closed_after_it(world, redis, command):
    sidecar = await start_proxy(world, redis)
    async with await Connection.open(redis.port) as direct:
        expected = await direct.call(*command)
    async with await Connection.open(sidecar.proxy_port) as connection:
        await connection.call("CLIENT", "SETNAME", "leaving")
        redis.freeze()
        connection.send(*command)
        connection.writer.write_eof()
        # This takes several turns of the sidecar's loop, so by then it has seen the end.
        await sidecar.ops("/metrics")
        redis.thaw()
        assert await connection.rest() == expected

    async def has_left_redis():
        return "leaving" not in [client["name"] for client in await redis.client.client_list()]

    await eventually(has_left_redis)


async def test_the_error_with_which_redis_hangs_up_reaches_a_client_that_writes_on(world, redis):
    """Redis's reset must come between two of the proxy's writes, so it is tried many times."""
    sidecar = await start_proxy(world, redis, process=True)

    def write_until_answered():
        with socket.create_connection(("127.0.0.1", sidecar.proxy_port), timeout=20) as client:
            # Redis refuses a line of over 64 KiB.
            with suppress(ConnectionError):
                for _ in range(200):
                    client.sendall(b"x" * 4096)
            return client.recv(100)

    for _ in range(100):
        assert (await asyncio.to_thread(write_until_answered)).startswith(b"-ERR Protocol error")
