"""`transport: nghttp2`: accepts connections, and drains them at a stop."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pannier_sidecar.rpc.transport.connection import Connection
from pannier_sidecar.rpc.transport.listeners import BACKLOG, BoundAddress, Certificates, listen
from pannier_sidecar.rpc.transport.scheduler import Scheduler
from pannier_sidecar.rpc.transport.server import Server
from pannier_sidecar.tasks import TaskGroup, wait_at_most

# Time for cancelled handlers to run their `finally` blocks once the grace is over.
_UNWIND_SECONDS = 0.5
# An idle client may not be reading, and must not hold up a stop.
_TLS_TIMEOUTS = {"ssl_handshake_timeout": 10, "ssl_shutdown_timeout": 0.5}


class Nghttp2Server(Server):
    def __init__(self, max_message_bytes: int) -> None:
        super().__init__(max_message_bytes)
        self._tasks = TaskGroup()
        self._listeners: list[BoundAddress] = []
        self._acceptors: list[asyncio.Server] = []
        self._connections: set[Connection] = set()

    async def _listen(self, addresses: Sequence[str]) -> list[str]:
        loop = asyncio.get_running_loop()
        # glibc keeps twice the size of the largest block that was ever freed: see mallopt(3).
        # Without this it would return each large reply's pages, only to fault them in again.
        bytes(8 << 20)
        tls: dict[str, Any] = {}
        if self.options.tls is not None:
            tls = {"ssl": Certificates(self.options.tls).for_asyncio(), **_TLS_TIMEOUTS}
        scheduler = Scheduler()
        self._listeners = listen(addresses)
        for listener in self._listeners:
            token = None if listener.path else self.options.token
            connect = partial(Connection, self, scheduler, self._tasks, token, self._add)
            accept = (
                loop.create_unix_server if listener.path else partial(loop.create_server, **tls)
            )
            for sock in listener.sockets:
                self._acceptors.append(await accept(connect, sock=sock, backlog=BACKLOG))
        return [listener.address for listener in self._listeners]

    async def _close(self, grace: float) -> None:
        while self._acceptors:
            self._acceptors.pop().close()
        while self._listeners:
            self._listeners.pop().close()
        try:
            for connection in list(self._connections):
                connection.drain()
            if self._connections:
                await asyncio.wait([each.closed for each in self._connections], timeout=grace)
        finally:
            for connection in list(self._connections):
                connection.abort()
        with suppress(TimeoutError):
            await wait_at_most(self._tasks.wait(), _UNWIND_SECONDS)

    def _add(self, connection: Connection) -> None:
        self._connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._connections.discard(connection))
        if self.stopping.is_set():
            connection.drain()
