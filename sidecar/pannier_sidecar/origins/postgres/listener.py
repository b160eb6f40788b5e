"""Hears NOTIFY on one connection, for all who follow a database."""

import asyncio
from collections.abc import Callable, Iterable

import asyncpg

from pannier_sidecar.config.postgres import PostgresLogin
from pannier_sidecar.origins.postgres.connections import connect

# How often the connection is tested, since one that died silently would just hear nothing.
_CHECK_SECONDS = 10

Wake = Callable[[], None]


class NotifyListener:
    """Behind a pooler it hears nothing: LISTEN would stay on a session that others then use."""

    def __init__(self, login: PostgresLogin) -> None:
        self._login = login
        self._lock = asyncio.Lock()
        self._connection: asyncpg.Connection | None = None
        self._is_pooled = False
        self._check_at = 0.0
        self._channels: dict[str, set[Wake]] = {}

    async def listen(self, channels: Iterable[str], wake: Wake) -> None:
        """Call it again now and then, which replaces a connection that was lost or is old."""
        async with self._lock:
            try:
                if (connection := await self._connect()) is None:
                    return
                for channel in channels:
                    # asyncpg sends LISTEN only for a channel that is new to the connection.
                    await connection.add_listener(channel, self._heard)
                    self._channels.setdefault(channel, set()).add(wake)
            except BaseException:
                self._disconnect()
                raise

    def forget(self, wake: Wake) -> None:
        for wakes in self._channels.values():
            wakes.discard(wake)
        if not any(self._channels.values()) and not self._lock.locked():
            self.close()

    def close(self) -> None:
        self._channels.clear()
        self._disconnect()

    async def _connect(self) -> asyncpg.Connection | None:
        if self._is_pooled:
            return None
        now = asyncio.get_running_loop().time()
        old = self._connection
        if old is None or old.is_closed() or old.is_retired():
            self._connection = await connect(self._login)
            try:
                if await self._check(now):
                    # The old one listens until the new one does, so that nothing goes unheard.
                    for channel in [name for name, wakes in self._channels.items() if wakes]:
                        await self._connection.add_listener(channel, self._heard)
            finally:
                if old is not None:
                    old.terminate()
        elif now >= self._check_at:
            await self._check(now)
        return self._connection

    async def _check(self, now: float) -> bool:
        """Returns whether the connection can listen, and closes it if not."""
        self._check_at = now + _CHECK_SECONDS
        self._is_pooled = await is_pooled(self._connection)
        if self._is_pooled:
            self._disconnect()
        return not self._is_pooled

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None

    def _heard(self, _connection: object, _pid: int, channel: str, _payload: str) -> None:
        for wake in self._channels.get(channel, ()):
            wake()


async def is_pooled(connection: asyncpg.Connection) -> bool:
    """A pooler greets its clients with a process ID of its own making."""
    return bool(connection.get_server_pid() != await connection.fetchval("SELECT pg_backend_pid()"))
