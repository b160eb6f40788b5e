"""`transport: nghttp2`: the server, and each client's connection from its socket to its end.

libnghttp2 owns framing, HPACK, flow control and flood limits. It does no I/O: bytes go in, events
come out, and what we queue leaves at the next flush.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, cast

import ngh2
import structlog
from ngh2 import NGH2Error

from pannier_sidecar.rpc.transport.budget import Account, MemoryBudget, Uploads
from pannier_sidecar.rpc.transport.dispatcher import Dispatcher, Handlers
from pannier_sidecar.rpc.transport.interface import Server
from pannier_sidecar.rpc.transport.listeners import BACKLOG, BoundAddress, Certificates, listen
from pannier_sidecar.rpc.transport.scheduler import PING, Lag, Scheduler
from pannier_sidecar.rpc.transport.sender import Sender
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

_CONFIGURATION = ngh2.Configuration(
    # An application whose deadlines expire in bulk must keep its connection. Resets are safe to
    # allow, because each one stops its handler; so are the frames that were on their way.
    stream_reset_rate_limit=(1 << 32, 1 << 32),
    glitch_rate_limit=(1_000_000, 100_000),
)
_SETTINGS = {
    # More than the calls that may wait for a load, so that a hit never queues behind them.
    ngh2.Setting.MAX_CONCURRENT_STREAMS: 16_384,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: _CONFIGURATION.max_inbound_header_list_size,
}
# Streams have their own windows, and one that waits must not hold up the others.
_CONNECTION_WINDOW_BYTES = 1 << 30
# One read can hold thousands of calls. They are served this much at a time, about 300 of them.
_SLICE_BYTES = 16 << 10
# At shutdown an idle client may not be reading, so neither its PING nor its close is awaited long.
_PATIENCE_SECONDS = 0.4
_DRAIN_PING = b"draining"
# Time for cancelled handlers to run their `finally` blocks once the grace is over.
_UNWIND_SECONDS = 0.5
# An idle client may not be reading, and must not hold up a stop.
_TLS_TIMEOUTS = {"ssl_handshake_timeout": 10, "ssl_shutdown_timeout": 0.5}


class Http2Connection(asyncio.Protocol):
    """One client's connection: its socket, its share of the loop's time, and its end."""

    _transport: asyncio.Transport

    def __init__(
        self,
        handlers: Handlers,
        budget: MemoryBudget,
        scheduler: Scheduler,
        token: bytes | None,
        on_made: Callable[["Http2Connection"], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._account = Account(budget, self._serve_soon, self.abort)
        self._sender = Sender(self._h2, self._account, scheduler)
        self._dispatcher = Dispatcher(self._h2, self._sender, handlers, token, self._handle)
        self._lag = Lag(self._h2)
        self._scheduler = scheduler
        self._on_made = on_made
        self._received = bytearray()  # what has been read, and waits for the scheduler
        self._is_due = False  # It is in the scheduler's queue, is being served, or is over.
        self._is_over = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = self._sender.transport = cast(asyncio.Transport, transport)
        self._account.open()
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._serve()
        self._on_made(self)

    def data_received(self, data: bytes) -> None:
        dispatcher, scheduler, now = self._dispatcher, self._scheduler, monotonic()
        has_time = now <= scheduler.turn_ends_at or scheduler.begin_turn(now)
        if self._is_due or not has_time or len(data) > _SLICE_BYTES:
            self._put_off(data)
            return
        self._is_due = True
        dispatcher.receive(data, now)
        self._is_due = self._is_over
        self._sender.flush()
        dispatcher.reap()
        if dispatcher.waiting:
            self._serve_soon()

    def pause_writing(self) -> None:
        """Stops reading too. A client that does not read may not ask for more."""
        self._sender.is_paused = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._sender.is_paused = self._is_over
        self._resume_reading()
        self._serve_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        self.closed.set_result(None)

    def drain(self) -> None:
        """Warns the client, waits a round trip for calls on their way, then takes no more."""
        if self._timer or self._is_over:
            return
        with suppress(NGH2Error):
            self._h2.send_shutdown_notice()
            self._sender.flush()  # Otherwise libnghttp2 would send the PING first.
            self._h2.ping(_DRAIN_PING)
        self._serve_soon()
        self._timer = self._loop.call_later(_PATIENCE_SECONDS, self._refuse_new_calls)

    def abort(self) -> None:
        self._end()
        self._transport.abort()

    def _put_off(self, data: bytes) -> None:
        if not self._is_over:
            self._received += data
            if len(self._received) > _SLICE_BYTES:
                self._transport.pause_reading()
                self._lag.note_behind()
            self._serve_soon()

    def _serve(self) -> None:
        """Starts some of the calls that wait, and writes what is ready."""
        dispatcher = self._dispatcher
        if dispatcher.waiting and self._account.may_start_calls():
            dispatcher.start_waiting()
        elif self._received:
            data = self._received[:_SLICE_BYTES]
            del self._received[:_SLICE_BYTES]
            dispatcher.lag = self._lag.seconds(now := monotonic())
            dispatcher.receive(data, now)
            dispatcher.lag = 0
            if not self._received:
                self._lag.note_all_served(self._transport, _SLICE_BYTES)
            self._resume_reading()
        self._is_due = self._is_over
        self._sender.flush()
        dispatcher.reap()
        if self._received or (dispatcher.waiting and self._account.may_start_calls()):
            self._serve_soon()

    def _resume_reading(self) -> None:
        if not (self._received or self._sender.is_paused or self._transport.is_closing()):
            self._transport.resume_reading()

    def _serve_soon(self) -> None:
        """Joins the scheduler's queue.

        One write serves all the replies that are made until then.
        """
        if not self._is_due:
            self._is_due = True
            self._scheduler.enqueue(self._serve)

    def _handle(self, event: ngh2.Event | NGH2Error) -> None:
        if isinstance(event, NGH2Error):
            log.warning("dropped a connection that broke HTTP/2", reason=str(event))
            self.abort()
        elif isinstance(event, ngh2.ConnectionClosed):
            self._hang_up()
        elif isinstance(event, ngh2.PingAcknowledged) and event.opaque_data == _DRAIN_PING:
            self._refuse_new_calls()
        elif isinstance(event, ngh2.PingAcknowledged) and event.opaque_data == PING:
            self._lag.note_answer()

    def _refuse_new_calls(self) -> None:
        """Sends the last GOAWAY.

        ngh2 reports ConnectionClosed once the calls that it has taken are over.
        """
        with suppress(NGH2Error):
            self._h2.send_goaway()
        self._serve_soon()

    def _hang_up(self) -> None:
        """Lets the client close first: bytes sent to a closed socket would cost it our last."""
        self._end()
        self._timer = self._loop.call_later(_PATIENCE_SECONDS, self._transport.close)
        self._loop.call_soon(self._write_eof)  # It follows the writes that the scheduler delays.

    def _write_eof(self) -> None:
        with suppress(OSError):
            if self._transport.is_closing():
                return
            if self._transport.can_write_eof():
                self._transport.write_eof()
            else:  # TLS has no half close, but its own close waits for the client's.
                self._transport.close()

    def _end(self) -> None:
        self._is_over = self._is_due = self._sender.is_paused = True
        if self._timer:
            self._timer.cancel()
        self._received.clear()
        self._dispatcher.close()
        self._account.close()


class Nghttp2Server(Server):
    def __init__(self, max_message_bytes: int) -> None:
        super().__init__(max_message_bytes)
        self._handlers = Handlers(self, Uploads(), TaskGroup())
        self._listeners: list[BoundAddress] = []
        self._acceptors: list[asyncio.Server] = []
        self._connections: set[Http2Connection] = set()

    async def _listen(self, addresses: Sequence[str]) -> list[str]:
        loop = asyncio.get_running_loop()
        # glibc keeps twice the size of the largest block that was ever freed: see mallopt(3).
        # Without this it would return each large reply's pages, only to fault them in again.
        bytes(8 << 20)
        tls: dict[str, Any] = {}
        if self.options.tls is not None:
            tls = {"ssl": Certificates(self.options.tls).for_asyncio(), **_TLS_TIMEOUTS}
        budget, scheduler = MemoryBudget(self.options.shed_counts), Scheduler()
        self._listeners = listen(addresses)
        for listener in self._listeners:
            token = None if listener.path else self.options.token
            connect = partial(Http2Connection, self._handlers, budget, scheduler, token, self._add)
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
            await asyncio.wait_for(self._handlers.tasks.wait(), _UNWIND_SECONDS)

    def _add(self, connection: Http2Connection) -> None:
        self._connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._connections.discard(connection))
        if self._stopping.is_set():
            connection.drain()
