"""A Redis client that shows the bytes, and a sidecar with a port for it."""

import asyncio

import hiredis

from pannier_sidecar.config.fields import split_host_port
from tests.support.waiting import free_port

TIMEOUT = 20


async def start_proxy(world, redis, cache=("",), *, process=False, more=None, **proxy):
    """A sidecar in front of `redis`, a server or its settings. It has `proxy_port` and `proxy_url`.

    `more` is the rest of its settings. It is returned once it has first tried to reach Redis.
    """
    port = free_port()
    # A long timeout keeps a busy test machine from looking like an outage.
    settings = {"listen": [f"127.0.0.1:{port}"], "cache": list(cache), "timeout": 5}
    settings |= (redis if isinstance(redis, dict) else {"url": redis.url}) | proxy
    start = world.sidecar_process if process else world.sidecar
    sidecar = await start(redis_proxy=settings, **(more or {}))
    sidecar.proxy_port, sidecar.proxy_url = port, f"redis://127.0.0.1:{port}"
    # No client is connected to Redis before then.
    async with await Connection.open(port) as connection:
        connection.send("PING")
        await connection.reader.read(1)
    return sidecar


def pack(*command):
    return hiredis.pack_command(command)


class Connection:
    """Replies are returned as they were sent."""

    @classmethod
    async def open(cls, address):
        """Takes a loopback port, `host:port` or `unix:///path`."""
        self = cls()
        if isinstance(address, str) and address.startswith("unix://"):
            opening = asyncio.open_unix_connection(address.removeprefix("unix://"))
        else:
            where = ("127.0.0.1", address) if isinstance(address, int) else split_host_port(address)
            opening = asyncio.open_connection(*where)
        self.reader, self.writer = await opening
        return self

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.writer.transport.abort()

    def send(self, *command):
        self.writer.write(pack(*command))

    async def call(self, *command):
        self.send(*command)
        return await self.reply()

    async def pipeline(self, *commands):
        self.writer.write(b"".join(pack(*command) for command in commands))
        return [await self.reply() for _ in commands]

    async def reply(self):
        async with asyncio.timeout(TIMEOUT):
            return await self._element()

    async def rest(self):
        """What comes until the connection is closed."""
        async with asyncio.timeout(TIMEOUT):
            return await self.reader.read()

    async def _element(self):
        line = await self.reader.readuntil(b"\r\n")
        kind, count = line[:1], int(line[1:]) if line[1:-2].isdigit() else None
        if count is None or kind not in b"$=!*~>%":
            return line
        if kind in b"$=!":
            return line + await self.reader.readexactly(count + 2)
        return line + b"".join([await self._element() for _ in range(count << (kind == b"%"))])


def string(value):
    value = value.encode() if isinstance(value, str) else value
    return b"$%d\r\n%b\r\n" % (len(value), value)
