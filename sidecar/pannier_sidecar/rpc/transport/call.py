"""One call of `transport: nghttp2`: its answer, its deadline and its request."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from math import inf
from time import monotonic

import ngh2
import structlog
from grpc import StatusCode
from ngh2 import NGH2Error

from pannier_sidecar.rpc.transport import wire
from pannier_sidecar.rpc.transport.budget import SMALL_REPLY_BYTES, Progress, Uploads, is_too_late
from pannier_sidecar.rpc.transport.interface import (
    TRACE_HEADERS,
    Handler,
    Method,
    Options,
    Stream,
    StreamShortcut,
)
from pannier_sidecar.rpc.transport.scheduler import TURN_SECONDS
from pannier_sidecar.rpc.transport.sender import EAGER_WRITE_BYTES, Sender
from pannier_sidecar.rpc.transport.wire import (
    CODES,
    OK_TRAILERS,
    PREFIX,
    PREFIX_BYTES,
    RESPONSE_HEADERS,
    Headers,
    MessageReader,
    StatusError,
)

# Calls that have not been answered yet, and the one timer that keeps their deadlines.


log = structlog.get_logger()

# Deadlines are checked no more often than this.
_TICK_SECONDS = 0.02
# HTTP/2's initial window: what a client may send on a stream unasked.
WINDOW_BYTES = 65_535
# What an open stream costs in libnghttp2 and here, roughly.
_STREAM_BYTES = 2048
# A reply up to this size is counted only if the flush that follows leaves it behind.
_UNCOUNTED_BYTES = 8 << 10
# While memory is short, a message is copied for sending this much at a time.
_PIECE_BYTES = 32 << 10


@dataclass(slots=True)
class Route:
    """Who answers a call, in a form that its connection can reuse for the next one.

    A client sends its headers in the same order each time, but grpc-timeout and trace headers
    change with every call. So a route remembers where the deciding headers stood, and what they
    were. The token is one of them, so a call with none, or another, is never taken for the last.
    """

    header_count: int
    pick: Callable[[Headers], object]
    picked: object
    path: str
    method: Method
    direct: Handler | None
    """The handler, unless the call needs a task."""


class ServerCall:
    """The `Responder` of `transport: nghttp2`."""

    __slots__ = ("calls", "deadline", "on_cancel", "response_headers", "stream_id")

    def __init__(self, calls: "OpenCalls", stream_id: int, deadline: float) -> None:
        self.calls = calls
        self.stream_id = stream_id
        self.deadline = deadline
        self.on_cancel: Callable[[], object] | None = None
        self.response_headers: Headers | None = RESPONSE_HEADERS
        """None once they have been sent."""
        calls.open[stream_id] = self
        if deadline < calls.check_before:
            calls.check_at(deadline)

    @property
    def is_open(self) -> bool:
        return self.stream_id in self.calls.open

    def send(self, reply: bytes, trailers: Headers = OK_TRAILERS) -> None:
        self.on_cancel = None
        calls = self.calls
        if calls.open.pop(self.stream_id, None):
            calls.sender.finish(self.stream_id, reply, trailers, self.response_headers)

    def fail(self, code: int, message: str) -> None:
        self.send(b"", StatusError(CODES[code], message).trailers())

    def cancel(self, error: StatusError | None = None) -> None:
        """Stops the handler. With no `error`, the client has gone and is told nothing."""
        on_cancel, self.on_cancel = self.on_cancel, None
        if self.calls.open.pop(self.stream_id, None):
            if error:
                self.calls.sender.finish(
                    self.stream_id, b"", error.trailers(), self.response_headers
                )
            try:
                if on_cancel:
                    on_cancel()
            except Exception:  # The connection's other calls must go on.
                log.exception("cancelling a handler failed")


class OpenCalls:
    """The open calls of one connection."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.open: dict[int, ServerCall] = {}  # by stream
        self.check_before = inf
        """A deadline before this needs an earlier timer. Most calls end long before theirs."""
        self._timer: asyncio.TimerHandle | None = None

    def check_at(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay = max(deadline - monotonic(), _TICK_SECONDS)
        self.check_before = -inf if delay == _TICK_SECONDS else deadline - _TICK_SECONDS
        self._timer = asyncio.get_running_loop().call_later(delay, self._expire)

    def cancel_all(self) -> None:
        if self._timer:
            self._timer.cancel()
        for call in list(self.open.values()):
            call.cancel()

    def _expire(self) -> None:
        now, self.check_before = monotonic(), inf
        for call in [call for call in self.open.values() if call.deadline <= now]:
            self.sender.reset_if_blocked(call.stream_id)
            call.cancel(StatusError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
        if (deadline := min((call.deadline for call in self.open.values()), default=inf)) < inf:
            self.check_at(deadline)


class IncomingRequest:
    """A request that cannot go to its handler straight from the socket callback.

    It comes in pieces, is compressed or is a stream, or its call must wait or needs a task.
    """

    # Defaults live on the class, so that a request pays only for what it changes.
    progress: Progress
    has_ended = False
    _message: bytes | None = None
    _held_bytes = 0
    _window_bytes = WINDOW_BYTES
    _has_turn = False
    _is_handed_over = False
    _readable: asyncio.Future[None] | None = None

    def __init__(
        self,
        call: ServerCall,
        route: Route,
        headers: Headers,
        reader: MessageReader,
        uploads: Uploads,
    ) -> None:
        self.call = call
        self.route = route
        self.headers = headers
        self.shortcut = route.method.shortcut
        """None once it has been tried."""
        self.is_stream = route.method.streams_requests
        self.reader = reader
        self._uploads = uploads
        self._sender = call.calls.sender

    def feed(self, data: bytes, end: bool) -> None:
        self.has_ended = end
        if not self.call.is_open:
            return
        reader = self.reader
        reader.feed(data)
        if self._has_turn:
            self.progress.moved_bytes += len(data)
        if self.is_stream:
            if self._readable and not self._readable.done():
                self._readable.set_result(None)
        elif reader.has_message():
            if len(reader) > reader.message_bytes():
                raise _malformed("this method takes one request, and got more")
        elif end:
            self._check_nothing_is_left()
            raise _malformed("this method takes one request, and got none")
        if self.is_stream or not end:
            self._ask_for_more()

    def message(self) -> bytes:
        """The one message of a request that has ended, with its prefix."""
        if self._message is None:
            self._message = self.reader.take_framed()
        return self._message

    def hand_over(self) -> bytes:
        """Returns the message, and stops counting it.

        From here on the message is its handler's, whose own limits count it.
        """
        message, self._message, self._is_handed_over = self.message(), None, True
        self.count()
        return message

    async def read(self) -> bytes | None:
        """The next message of a stream, without its prefix."""
        while not self.reader.has_message():
            if self.has_ended:
                self._check_nothing_is_left()
                return None
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        message = self.reader.take()
        # Of many small messages that came together, only the last changes what the client may send.
        if self._window_bytes or len(message) > _STREAM_BYTES or not self.reader.has_message():
            self._ask_for_more()
        return message

    def count(self) -> None:
        """Charges the budget for what is held, except for a message that a turn covers."""
        held_bytes = 0
        if not self._is_handed_over:
            held_bytes = _STREAM_BYTES + len(b"".join(chain.from_iterable(self.headers)))
            held_bytes += 0 if self._has_turn else len(self._message or self.reader)
        if held_bytes != self._held_bytes:
            self._sender.account.hold_request(held_bytes - self._held_bytes)
            self._held_bytes = held_bytes

    def close(self) -> None:
        self._is_handed_over = True
        self._end_turn()
        self.count()

    def take_turn(self) -> None:
        self._has_turn, self.progress = True, Progress()
        self.count()
        self._set_window(self.reader.message_bytes())

    def lose_turn(self) -> None:
        """Ends the turn, and refuses a request that is unfinished.

        A turn lasts while the handler works, but not if the handler keeps others waiting.
        """
        self._end_turn()
        try:
            if not self.has_ended:
                raise self._sender.account.budget.shed("stalled_request")
            self.count()
        except StatusError as error:
            self.call.cancel(error)

    def _ask_for_more(self) -> None:
        size = self.reader.message_bytes()
        if self.is_stream and self.reader.has_message():
            self._end_turn()
            self._set_window(0)  # The client may send more once the handler has read this.
        elif size <= WINDOW_BYTES:
            self._set_window(WINDOW_BYTES)
        elif not self._has_turn:
            self._set_window(0)
            self._uploads.enter(self, size)
        self.count()

    def _end_turn(self) -> None:
        self._has_turn = False
        self._uploads.leave(self)

    def _set_window(self, size: int) -> None:
        if size != self._window_bytes:
            self._window_bytes = size
            self._sender.set_window(self.call.stream_id, size)

    def _check_nothing_is_left(self) -> None:
        if len(self.reader):
            raise _malformed("the request ends in the middle of a message")


def _malformed(details: str) -> StatusError:
    return StatusError(StatusCode.INTERNAL, details)


class Nghttp2Stream(Stream):
    def __init__(self, h2: ngh2.Connection, request: IncomingRequest) -> None:
        super().__init__(request.call.deadline)
        self._h2 = h2
        self._request = request
        self._call = request.call
        self._sender = request.call.calls.sender
        self._account = self._sender.account
        self._stream_id = request.call.stream_id
        self._buffer = request.reader.buffer
        self._max_bytes = request.reader.max_bytes
        self._shortcut: StreamShortcut = lambda message, now: None
        self._is_inside_message = False

    async def answer(self, options: Options) -> None:
        """Runs the handler, and ends the call however the handler ends."""
        route = self._request.route
        try:
            self._call.send(await self.run(route.path, route.method, options))
        except Exception as error:
            self._call.send(b"", wire.status_of(error, route.path).trailers())
        finally:
            if self._call.is_open:
                self._call.fail(StatusCode.CANCELLED.value[0], "the handler was cancelled")

    def _take_request(self) -> bytes:
        return self._request.hand_over()

    def trace_headers(self) -> dict[str, str]:
        sent = ((name.decode(), value) for name, value in self._request.headers)
        return {name: raw.decode(errors="replace") for name, raw in sent if name in TRACE_HEADERS}

    async def requests(self) -> AsyncIterator[bytes]:
        while (message := await self._request.read()) is not None:
            yield message

    async def send_headers(self) -> None:
        headers, self._call.response_headers = self._call.response_headers, None
        if headers:
            self._sender.begin(self._stream_id, headers)

    def is_short_of_memory(self) -> bool:
        return not self._account.budget.has_room

    async def write(self, parts: list[bytes | memoryview]) -> None:
        if not self._call.is_open:
            raise asyncio.CancelledError
        await self.send_headers()
        size = sum(map(len, parts))
        if size <= _PIECE_BYTES or not self.is_short_of_memory():
            message = b"".join([PREFIX.pack(0, size), *parts])
            parts.clear()
            await self._sender.write(self._stream_id, message)
            return
        piece, self._is_inside_message = bytearray(PREFIX.pack(0, size)), True
        for part in parts:
            for start in range(0, len(part), _PIECE_BYTES):
                if len(piece) >= _PIECE_BYTES:
                    await self._sender.write(self._stream_id, bytes(piece))
                    piece.clear()
                piece += part[start : start + _PIECE_BYTES]
        await self._sender.write(self._stream_id, bytes(piece))
        self._is_inside_message = False

    def sheds(self, waited: float, timeout: float, now: float) -> bool:
        if is_late := is_too_late(waited, timeout):
            self._account.budget.shed.count("late_read", now)
        return is_late

    def set_shortcut(self, shortcut: StreamShortcut) -> None:
        self._shortcut = shortcut

    def schedule(self, work: Callable[[], None]) -> None:
        self._sender.when_there_is_room(work)

    def hold_requests(self, more_bytes: int) -> None:
        self._account.hold_request(more_bytes)

    def hold_reply(self, key: int, reply: bytes) -> bytes:
        if len(reply) > SMALL_REPLY_BYTES and self._account.is_open:
            # Stream ids are positive, so these keys meet none of them.
            self._account.hold_reply(-key, reply := self._account.budget.admit_reply(reply))
            self._sender.count_held(len(reply))
        return reply

    def release_reply(self, key: int) -> None:
        if reply := self._account.large_replies.get(-key):
            self._account.release_reply(-key)
            self._sender.count_held(-len(reply))

    def receive(self, data: bytes, now: float) -> bytes:
        """Gives the shortcut the whole plain messages at the start of `data`. Returns the rest."""
        account, start, size = self._account, 0, len(data)
        if self._buffer or self._is_inside_message:
            return data
        while start + PREFIX_BYTES <= size:
            is_compressed, length = PREFIX.unpack_from(data, start)
            end = start + PREFIX_BYTES + length
            if (
                is_compressed
                or end > size
                or length > self._max_bytes
                or account.unread_bytes > account.budget.allowance_bytes
                or (reply := self._shortcut(data[end - length : end], now)) is None
            ):
                break
            start = end
            if len(reply) > _UNCOUNTED_BYTES:
                self._send_large(reply, now)
            elif reply:
                try:
                    self._h2.send_data(self._stream_id, PREFIX.pack(0, len(reply)) + reply)
                except NGH2Error:  # The client has reset the stream already.
                    return b""
        return data[start:]

    def _send_large(self, reply: bytes, began: float) -> None:
        with suppress(NGH2Error):
            self._h2.send_data(self._stream_id, PREFIX.pack(0, len(reply)))
            self._h2.send_data(self._stream_id, reply)
        self._sender.count_unread()
        if self._account.unread_bytes > EAGER_WRITE_BYTES and monotonic() < began + TURN_SECONDS:
            self._sender.flush()
