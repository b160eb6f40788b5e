"""The connections to one host, which all the namespaces that it serves share."""

import asyncio
import os
import socket
import ssl
from collections.abc import Sequence
from contextvars import Context
from time import monotonic

from aiohappyeyeballs import AddrInfoType, start_connection

from pannier_sidecar.cache.model import NEVER, Code
from pannier_sidecar.origins.http.connection import Exchange, HttpConnection
from pannier_sidecar.origins.source import SourceError, outage, surprise
from pannier_sidecar.tasks import TaskGroup

# A connection closes after between one and two of these seconds with no use.
IDLE_SECONDS = 5.0
# Enough for several busy namespaces. One with a higher `max_concurrency` raises it.
_LEAST_MAX_IDLE = 128
_DNS_SECONDS = 10
# How long a connection waits for a look-up, if there is an earlier answer to go by.
_DNS_PATIENCE_SECONDS = 0.25
# RFC 8305: how long one of a host's addresses has before the next is tried as well.
_NEXT_ADDRESS_DELAY = 0.25


class HttpPool:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self.max_idle = _LEAST_MAX_IDLE
        self._host, self._port, self._tls = host, port, tls
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskGroup()
        self._idle: list[HttpConnection] = []
        """A stack, so that the spare connections stay unused at its bottom."""
        self._unused = 0
        """How many at the bottom have been idle since the last sweep."""
        self._sweep: asyncio.TimerHandle | None = None
        self._addresses: asyncio.Task[Sequence[AddrInfoType]] | None = None
        self._last_addresses: Sequence[AddrInfoType] = ()
        self._resolve_at = NEVER
        self._is_closed = False

    def send(self, exchange: Exchange) -> None:
        idle = self._idle
        while idle:
            connection = idle.pop()
            if len(idle) < self._unused:
                self._unused -= 1
            if monotonic() >= connection.retires_at:
                connection.close()
            elif not connection.is_closed:
                connection.send(exchange)
                return
        self._send_on_new_connection(exchange)

    async def close(self) -> None:
        """Exchanges that have a connection may finish."""
        self._is_closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        while self._idle:
            self._idle.pop().close()
        await self._tasks.cancel()

    def _send_on_new_connection(self, exchange: Exchange) -> None:
        # The connection outlives the request, and must not keep its trace.
        exchange.connection = self._tasks.start(self._connect_for(exchange), Context())

    async def _connect_for(self, exchange: Exchange) -> None:
        try:
            connection = await self._connect()
            if connection.is_closed:
                raise ConnectionResetError
        except Exception as error:
            exchange.connection = None
            exchange.abort(self._explain(error))
        else:
            connection.send(exchange)

    async def _connect(self) -> HttpConnection:
        sock = await start_connection(
            await self._resolve(), happy_eyeballs_delay=_NEXT_ADDRESS_DELAY
        )
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _, connection = await self._loop.create_connection(
                lambda: HttpConnection(self._keep, self._send_on_new_connection),
                sock=sock,
                ssl=self._tls,
                server_hostname=self._host.rstrip(".") if self._tls else None,
            )
        except BaseException:
            sock.close()
            raise
        return connection

    async def _resolve(self) -> Sequence[AddrInfoType]:
        if self._addresses is None or self._loop.time() >= self._resolve_at:
            self._resolve_at = self._loop.time() + _DNS_SECONDS
            self._addresses = self._tasks.start(self._look_up())
        looking = self._addresses
        if self._last_addresses and not looking.done():
            await asyncio.wait([looking], timeout=_DNS_PATIENCE_SECONDS)
            if not looking.done():
                return self._last_addresses
        try:
            return await asyncio.shield(looking)
        except OSError:
            self._addresses = None
            raise

    async def _look_up(self) -> Sequence[AddrInfoType]:
        """While the name server fails, its last answer stands."""
        try:
            self._last_addresses = await self._loop.getaddrinfo(
                self._host, self._port, type=socket.SOCK_STREAM
            )
        except socket.gaierror as error:
            if error.errno != socket.EAI_AGAIN or not self._last_addresses:
                raise
        return self._last_addresses

    def _keep(self, connection: HttpConnection) -> None:
        if self._is_closed or len(self._idle) >= self.max_idle:
            connection.close()
            return
        self._idle.append(connection)
        if self._sweep is None:
            self._sweep = self._loop.call_later(IDLE_SECONDS, self._close_unused)

    def _close_unused(self) -> None:
        for connection in self._idle[: self._unused]:
            connection.close()
        del self._idle[: self._unused]
        self._unused = len(self._idle)
        self._sweep = None
        if self._idle:
            self._sweep = self._loop.call_later(IDLE_SECONDS, self._close_unused)

    def _explain(self, error: Exception) -> SourceError:
        match error:
            case ssl.SSLCertVerificationError():
                return outage(f"the origin's certificate was refused: {error.verify_message}")
            case ssl.SSLError():
                return outage("the TLS handshake with the origin failed")
            case socket.gaierror():
                return outage(f"the origin's host, {self._host}, was not found")
            case OSError():
                reason = os.strerror(error.errno) if error.errno else "no address answered"
                place = f"{self._host}:{self._port}"
                return outage(f"cannot connect to the origin at {place}: {reason}", error)
        return surprise(error, Code.INTERNAL)
