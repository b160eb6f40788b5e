"""One client's connection to `transport: nghttp2`, from its socket to its handlers.

libnghttp2 owns framing, HPACK, flow control and flood limits. It does no I/O: bytes go in, events
come out, and what we queue leaves at the next flush.
"""

import asyncio
import functools
import socket
from collections.abc import Callable
from contextlib import suppress
from math import inf
from operator import itemgetter
from time import monotonic
from typing import Any, Final, cast

import ngh2
import structlog
from librt.strings import read_u32_be
from ngh2 import DataReceived, NGH2Error, RequestReceived, StreamClosed

from pannier_sidecar.cache.model import Code
from pannier_sidecar.rpc.transport import wire
from pannier_sidecar.rpc.transport.budget import SMALL_REPLY_BYTES, Account, refusal
from pannier_sidecar.rpc.transport.call import Nghttp2Stream, OpenCalls, Route, ServerCall
from pannier_sidecar.rpc.transport.listeners import check_token
from pannier_sidecar.rpc.transport.scheduler import PING, Lag, Scheduler
from pannier_sidecar.rpc.transport.sender import Sender
from pannier_sidecar.rpc.transport.server import Server
from pannier_sidecar.rpc.transport.wire import (
    OK_TRAILERS,
    PREFIX_BYTES,
    RESPONSE_HEADERS,
    Headers,
    StatusError,
)
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

_CONFIGURATION: Final = ngh2.Configuration(
    # An application whose deadlines expire in bulk must keep its connection. Resets are safe to
    # allow, because each one stops its handler; so are the frames that were on their way.
    stream_reset_rate_limit=(1 << 32, 1 << 32),
    glitch_rate_limit=(1_000_000, 100_000),
)
_SETTINGS: Final = {
    # More than the calls that may wait for a load, so that a hit never queues behind them.
    ngh2.Setting.MAX_CONCURRENT_STREAMS: 16_384,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: _CONFIGURATION.max_inbound_header_list_size,
}
# Streams have their own windows, and one that waits must not hold up the others.
_CONNECTION_WINDOW_BYTES: Final = 1 << 30
# One read can hold thousands of calls. They are served this much at a time, about 300 of them.
_SLICE_BYTES: Final = 16 << 10
# TCP's buffer grows by itself, but a unix socket's cannot take one eager write of large hits. The
# kernel doubles this, which is its usual maximum. More than that slows clients down.
_UNIX_SEND_BUFFER_BYTES: Final = 208 << 10
# At shutdown an idle client may not be reading, so neither its PING nor its close is awaited long.
_PATIENCE_SECONDS: Final = 0.4
_DRAIN_PING: Final = b"draining"
# The headers that decide a call's route.
_DECIDING: Final = {b":method", b":path", b"content-type", b"grpc-encoding", b"authorization"}
_TOO_LATE: Final = [*RESPONSE_HEADERS, *refusal("late_read").trailers()]


def _is_one_message(data: bytes) -> bool:
    """Whether the data is exactly one message, and that is not compressed."""
    size = len(data) - PREFIX_BYTES
    return size >= 0 and not data[0] and read_u32_be(data, 1) == size


def _find_route(server: Server, headers: Headers, token: bytes | None) -> Route:
    """Finds who answers a call. Raises StatusError if the headers alone decide it."""
    fields = dict(headers)
    wire.check_request_headers(fields)
    if token is not None:
        check_token(fields.get(b"authorization", b""), token)
    path = fields.get(b":path", b"").decode(errors="replace")
    if (method := server.methods.get(path)) is None:
        raise StatusError(Code.UNIMPLEMENTED, f"no method {path!r}")
    direct = None if method.awaits or server.options.around_calls else method.handler
    pick = itemgetter(*[at for at, (name, _) in enumerate(headers) if name in _DECIDING])
    return Route(len(headers), pick, pick(headers), path, method, direct)


def _deadline(headers: Headers, now: float) -> float:
    for name, value in headers:
        if name == b"grpc-timeout":
            return now + wire.parse_timeout(value)
    return inf


class Connection(asyncio.Protocol):
    """Reads its socket in its share of the loop's time, and turns HTTP/2's events into calls."""

    _transport: asyncio.Transport

    def __init__(
        self,
        server: Server,
        scheduler: Scheduler,
        tasks: TaskGroup,
        token: bytes | None,
        on_made: Callable[["Connection"], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._server = server
        self._max_bytes = server.max_message_bytes
        self._scheduler = scheduler
        self._tasks = tasks
        self._token = token
        self._on_made = on_made
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._account = Account(server.budget, self._serve_soon, self.abort)
        self._sender = Sender(self._h2, self._account, scheduler)
        self._calls = OpenCalls(self._sender)
        self._streams: dict[int, Nghttp2Stream] = {}
        self._route: Route | None = None  # of the last call
        self._lag = Lag(self._h2)
        self._waited = 0.0  # the seconds that the data which is being received waited to be read
        self._received = bytearray()  # what has been read, and waits for the scheduler
        self._is_due = False  # It is in the scheduler's queue, is being served, or is over.
        self._is_over = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = self._sender.transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        if sock.family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_SEND_BUFFER_BYTES)
        self._account.budget.accounts.add(self._account)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._serve()
        self._on_made(self)

    def data_received(self, data: bytes) -> None:
        scheduler, now = self._scheduler, monotonic()
        has_time = now <= scheduler.turn_ends_at or scheduler.begin_turn(now)
        if self._is_due or not has_time or len(data) > _SLICE_BYTES:
            self._put_off(data)
            return
        self._is_due = True
        self._receive(data, now)
        self._is_due = self._is_over
        self._sender.flush()
        self._reap()
        if self._account.waiting:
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
        if self._account.waiting and self._account.may_start_calls():
            self._account.start_waiting()
        elif self._received:
            data = self._received[:_SLICE_BYTES]
            del self._received[:_SLICE_BYTES]
            self._waited = self._lag.seconds(now := monotonic())
            self._receive(data, now)
            self._waited = 0.0
            if not self._received:
                self._lag.note_all_served(self._transport, _SLICE_BYTES)
            self._resume_reading()
        self._is_due = self._is_over
        self._sender.flush()
        self._reap()
        if self._received or (self._account.waiting and self._account.may_start_calls()):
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

    def _receive(self, data: bytes | bytearray, now: float) -> None:
        """Serves the calls in `data`."""
        h2 = self._h2
        try:
            h2.receive_data(data)
        except NGH2Error as error:
            log.warning("dropped a connection that broke HTTP/2", reason=str(error))
            self.abort()
            return
        opened: dict[int, Headers] = {}  # the streams of which only headers have come
        event: Any
        for event in h2.events():
            kind = type(event)
            if kind is RequestReceived and not event.end_stream:
                opened[event.stream_id] = event.headers
            elif kind is DataReceived:
                stream_id: int = event.stream_id
                headers = opened.pop(stream_id, None)
                self._on_data(stream_id, headers, event.data, event.end_stream, now)
            elif kind is StreamClosed:
                opened.pop(event.stream_id, None)
                self._close(event.stream_id)
            elif kind is RequestReceived:
                self._feed(event.stream_id, event.headers, b"", True)
            elif kind is ngh2.TrailersReceived:
                self._feed(event.stream_id, opened.pop(event.stream_id, None), b"", True)
            else:
                self._handle(event)
        if opened:
            for stream_id, headers in opened.items():
                self._feed(stream_id, headers, b"", False)

    def _on_data(
        self, stream_id: int, headers: Headers | None, data: bytes, end: bool, now: float
    ) -> None:
        """Takes one DATA frame. Only a stream's first comes with `headers`."""
        if headers is None:
            if stream := self._streams.get(stream_id):
                data = stream.receive(data, now)
            if data or end or not stream:
                self._feed(stream_id, None, data, end)
        elif (
            end
            and len(data) <= self._max_bytes
            and _is_one_message(data)
            and self._account.may_start_calls()
        ):
            try:
                self._call(stream_id, headers, data, now)
            except NGH2Error:
                pass  # The client has reset the stream already.
            except Exception as error:
                self._refuse(stream_id, headers, error)
        else:
            self._feed(stream_id, headers, data, end)

    def _call(self, stream_id: int, headers: Headers, request: bytes, now: float) -> None:
        """Serves a call whose request came in one piece. This is the hit path."""
        h2, route = self._h2, self._route
        if (
            route is None
            or len(headers) != route.header_count
            or route.pick(headers) != route.picked
        ):
            route = self._route = _find_route(self._server, headers, self._token)
        shortcut = route.method.shortcut
        if shortcut is not None and (reply := shortcut(request, now)):
            if len(reply) <= SMALL_REPLY_BYTES:
                h2.send_response(stream_id, RESPONSE_HEADERS)
                h2.send_data(stream_id, reply)
                h2.send_trailers(stream_id, OK_TRAILERS)
            else:
                self._sender.send_large_hit(stream_id, reply, now)
        elif self._waited and self._is_shed(route, headers, now):
            h2.send_response(stream_id, _TOO_LATE, end_stream=True)
        elif route.direct is not None:
            route.direct(request, now, ServerCall(self._calls, stream_id, _deadline(headers, now)))
        else:
            self._feed(stream_id, headers, request, True, has_missed=True)

    def _reap(self) -> None:
        """Handles the events of a write. Most close a stream of which nothing is kept."""
        is_any_kept = self._streams or self._sender.unfinished or self._sender.large_replies
        event: Any
        for event in self._h2.events():
            if type(event) is not StreamClosed:
                self._handle(event)
            elif is_any_kept or event.error_code:
                self._close(event.stream_id)

    def _feed(
        self,
        stream_id: int,
        headers: Headers | None,
        data: bytes,
        end: bool,
        has_missed: bool = False,
    ) -> None:
        """Takes a piece of a request. Only its first piece comes with `headers`."""
        if end:
            self._sender.unfinished.discard(stream_id)
        else:
            self._sender.unfinished.add(stream_id)
        stream = self._streams.get(stream_id) if headers is None else self._open(stream_id, headers)
        if stream is None:
            return
        stream.has_missed |= has_missed
        try:
            stream.feed(data, end)
        except StatusError as error:
            stream.call.cancel(error)
        # A handler of many requests starts with the first piece, and any other with the last.
        if headers if stream.is_stream else end:
            self._start(stream)

    def _open(self, stream_id: int, headers: Headers) -> Nghttp2Stream | None:
        try:
            route = _find_route(self._server, headers, self._token)
            call = ServerCall(self._calls, stream_id, _deadline(headers, monotonic()))
        except StatusError as error:
            self._refuse(stream_id, headers, error)
            return None
        stream = self._streams[stream_id] = Nghttp2Stream(call, route, headers, self._max_bytes)
        return stream

    def _start(self, stream: Nghttp2Stream) -> None:
        call, route, now = stream.call, stream.route, monotonic()
        try:
            if not call.is_open or self._must_wait(stream):
                return
            shortcut, stream.has_missed = None if stream.has_missed else route.method.shortcut, True
            if shortcut and (reply := shortcut(stream.message(), now)):
                stream.take_request()
                call.send(reply)
            elif self._waited and self._is_shed(route, stream.headers, now):
                call.cancel(refusal("late_read"))
            elif route.direct:
                route.direct(stream.take_request(), now, call)
            else:
                call.on_cancel = self._tasks.start(self._run(stream)).cancel
        except Exception as error:
            self._refuse(call.stream_id, stream.headers, error)

    async def _run(self, stream: Nghttp2Stream) -> None:
        # The tasks that were made before this one may have used up the allowance.
        if not self._must_wait(stream):
            await stream.answer(self._server.options)

    def _is_shed(self, route: Route, headers: Headers, now: float) -> bool:
        return route.method.is_read and self._account.budget.sheds_late_read(
            self._waited, _deadline(headers, 0), now
        )

    def _must_wait(self, stream: Nghttp2Stream) -> bool:
        if self._account.may_start_calls():
            return False
        stream.call.on_cancel = None
        try:
            stream.count()
            self._account.wait_for_room(stream, functools.partial(self._start, stream))
        except StatusError as error:
            stream.call.cancel(error)
        return True

    def _refuse(self, stream_id: int, headers: Headers, error: Exception) -> None:
        status = wire.status_of(error, dict(headers).get(b":path", b"").decode(errors="replace"))
        if call := self._calls.open.get(stream_id):
            call.cancel(status)
        else:
            self._sender.finish(stream_id, b"", status.trailers(), status.headers)

    def _close(self, stream_id: int) -> None:
        self._sender.release(stream_id)
        if call := self._calls.open.get(stream_id):
            call.cancel()
        if stream := self._streams.pop(stream_id, None):
            self._account.waiting.pop(stream, None)
            stream.close()

    def _handle(self, event: ngh2.Event) -> None:
        """Handles an event that concerns the connection as a whole."""
        if isinstance(event, ngh2.ConnectionClosed):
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
        self._is_over = self._is_due = True
        if self._timer:
            self._timer.cancel()
        self._received.clear()
        self._calls.cancel_all()
        for stream_id in list(self._streams):
            self._close(stream_id)
        self._sender.close()
