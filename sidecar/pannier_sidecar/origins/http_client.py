"""A small HTTP/1.1 client on llhttp, which needs no task for a request.

A connection carries one exchange at a time, and a pool holds the connections to one host.

RFC 9112, section 8, says when a reply is whole: at the end of its Content-Length or at its last
chunk. One with neither ends with the connection, and counts only if that was closed in order.
"""

import asyncio
import os
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import Context
from time import monotonic
from typing import Final, cast

from aiohappyeyeballs import AddrInfoType, start_connection
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from pannier_sidecar.cache.model import NEVER, Code
from pannier_sidecar.config.credentials import OriginTlsSettings
from pannier_sidecar.origins.http_headers import KNOWN_HEADERS, WRONG_CONNECTION, Headers
from pannier_sidecar.origins.source import SourceError, connection_lifetime, outage, surprise
from pannier_sidecar.tasks import TaskGroup

_MALFORMED: Final = "the origin's reply was cut short or malformed"


class _TurnedAway(Exception):
    """Stops the parser at a reply that is about the connection, and not the request."""


class Exchange(ABC):
    """A request and its reply. The `on_` methods may refuse the reply by raising SourceError."""

    def __init__(self, request: bytes, max_head_bytes: int) -> None:
        self.request = request
        self.max_head_bytes = max_head_bytes
        self.status = 0
        """0 until the final reply's head has arrived."""
        self.headers: Headers = {}
        self.connection: HttpConnection | asyncio.Task[None] | None = None
        """Or the task that is opening one."""
        self.is_over = False

    @property
    def is_framed(self) -> bool:
        return b"content-length" in self.headers or b"transfer-encoding" in self.headers

    @abstractmethod
    def on_head(self) -> None: ...

    @abstractmethod
    def on_body(self, data: bytes) -> None: ...

    @abstractmethod
    def on_end(self, error: SourceError | None) -> None:
        """Takes the exchange's outcome.

        Called once, unless the exchange is aborted in silence. It must not raise.
        """

    def abort(self, error: SourceError | None) -> None:
        if self.is_over:
            return
        self.is_over = True
        connection, self.connection = self.connection, None
        if isinstance(connection, HttpConnection):
            connection.close()
        elif connection is not None:
            connection.cancel()
        if error is not None:
            self.on_end(error)


class HttpConnection(asyncio.Protocol):
    __deletable__ = ("_parser",)

    def __init__(self, pool: "HttpPool") -> None:
        self.is_closed = False
        self.retires_at = monotonic() + connection_lifetime()
        self._pool = pool
        self._transport: asyncio.Transport
        self._parser = HttpResponseParser(self)
        # Servers in the field do both, and neither makes a reply's end ambiguous.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._exchange: Exchange | None = None
        self._reading: Exchange | None = None
        """The exchange, until its reply is whole."""
        self._is_reused = False
        self._may_be_stale = False
        """It is being reused, and nothing has arrived yet."""
        self._keeps_alive = False
        self._is_paused = False
        self._overhead_bytes = 0
        """What has arrived since the request, or since the last piece of the body."""

    def send(self, exchange: Exchange) -> None:
        self._exchange = self._reading = exchange
        self._overhead_bytes = 0
        exchange.connection = self
        self._transport.write(exchange.request)

    def pause(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()

    def close(self) -> None:
        self.is_closed = True
        self._exchange = self._reading = None
        self._transport.abort()

    # The transport's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if (exchange := self._exchange) is None:
            self.close()  # What nobody asked for must not become the next key's reply.
            return
        self._may_be_stale = False
        self._overhead_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            if isinstance(error.__context__, _TurnedAway):
                self.close()
                self._pool.send_on_new_connection(exchange)
            else:
                exchange.abort(_refusal(error.__context__))
            return
        if self._reading is None:
            self._finish(exchange)
        elif self._overhead_bytes > exchange.max_head_bytes:
            exchange.abort(outage("the headers of the origin's reply are too long"))

    def eof_received(self) -> None:
        self.is_closed = True
        exchange = self._exchange
        if exchange and exchange.status and not exchange.is_framed and self._has_ended_in_order():
            self._keeps_alive = False
            self._finish(exchange)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        exchange = self._exchange
        self._exchange = self._reading = None
        del self._parser  # It refers back to this object.
        if exchange is None:
            return
        exchange.connection = None
        if self._may_be_stale:
            self._pool.send_on_new_connection(exchange)
        else:
            has_begun = exchange.status or self._overhead_bytes
            exchange.abort(outage(_MALFORMED if has_begun else "the origin closed the connection"))

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self._reading is None:
            raise outage(_MALFORMED)

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in KNOWN_HEADERS and (reading := self._reading):
            if reading.status:
                return  # It is a trailer.
            headers, value = reading.headers, value.rstrip(b" \t")
            headers[name] = headers[name] + b"," + value if name in headers else value

    def on_headers_complete(self) -> None:
        exchange, status = self._reading, self._parser.get_status_code()
        assert exchange is not None
        if status < 200:
            exchange.headers.clear()
            return
        if self._is_reused and status in WRONG_CONNECTION:
            exchange.headers.clear()
            raise _TurnedAway
        if exchange.headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise outage("the origin's Transfer-Encoding is not supported")
        exchange.status = status
        self._overhead_bytes = 0
        exchange.on_head()

    def on_body(self, data: bytes) -> None:
        assert self._reading is not None
        self._overhead_bytes = 0
        self._reading.on_body(data)

    def on_message_complete(self) -> None:
        if self._reading and self._reading.status:
            self._reading = None
            self._keeps_alive = self._parser.should_keep_alive()

    def _finish(self, exchange: Exchange) -> None:
        self._exchange = exchange.connection = None
        exchange.is_over = True
        # A server may answer before it has read the whole request.
        if self._keeps_alive and not self._transport.get_write_buffer_size():
            self._is_reused = self._may_be_stale = True
            self.resume()
            self._pool.keep(self)
        else:
            self.close()
        exchange.on_end(None)

    def _has_ended_in_order(self) -> bool:
        """Whether the peer closed in order.

        Over TLS only a close_notify shows it, and reading then finds the end at once.
        """
        if (tls := self._transport.get_extra_info("ssl_object")) is None:
            return True
        try:
            return not tls.read(1)
        except ssl.SSLError as error:
            return isinstance(error, ssl.SSLZeroReturnError)


def _refusal(cause: BaseException | None) -> SourceError:
    """Takes what a parser's callback raised, if anything."""
    if isinstance(cause, SourceError):
        return cause.with_traceback(None)
    return outage(_MALFORMED) if cause is None else surprise(cause, Code.INTERNAL)


# The connections to one host, which all the namespaces that it serves share.


# A connection closes after between one and two of these seconds with no use.
IDLE_SECONDS = 5.0
# Enough for several busy namespaces. One with a higher `max_concurrency` raises it.
_LEAST_MAX_IDLE: Final = 128
_DNS_SECONDS = 10
# How long a connection waits for a look-up, if there is an earlier answer to go by.
_DNS_PATIENCE_SECONDS: Final = 0.25
# RFC 8305: how long one of a host's addresses has before the next is tried as well.
_NEXT_ADDRESS_DELAY: Final = 0.25


class HttpPool:
    def __init__(self, host: str, port: int, tls: OriginTlsSettings | None) -> None:
        self.max_idle = _LEAST_MAX_IDLE
        self._host, self._port = host, port
        self._tls = tls.context() if tls else None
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
        self.send_on_new_connection(exchange)

    async def close(self) -> None:
        """Closes the pool. Exchanges that have a connection may finish."""
        self._is_closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        while self._idle:
            self._idle.pop().close()
        await self._tasks.cancel()

    def send_on_new_connection(self, exchange: Exchange) -> None:
        # The connection outlives the request, and must not keep its trace.
        exchange.connection = self._tasks.start(self._connect_for(exchange), Context())

    def keep(self, connection: HttpConnection) -> None:
        if self._is_closed or len(self._idle) >= self.max_idle:
            connection.close()
            return
        self._idle.append(connection)
        if self._sweep is None:
            self._sweep = self._loop.call_later(IDLE_SECONDS, self._close_unused)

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
                lambda: HttpConnection(self),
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
        """Resolves the host. While the name server fails, its last answer stands."""
        try:
            self._last_addresses = await self._loop.getaddrinfo(
                self._host, self._port, type=socket.SOCK_STREAM
            )
        except socket.gaierror as error:
            if error.errno != socket.EAI_AGAIN or not self._last_addresses:
                raise
        return self._last_addresses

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
