"""One call of `transport: nghttp2`: its answer, its deadline and its request."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from math import inf
from time import monotonic
from typing import Any, Final

import structlog
from librt.strings import read_u32_be
from ngh2 import NGH2Error

from pannier_sidecar.cache.model import Code
from pannier_sidecar.rpc.transport import wire
from pannier_sidecar.rpc.transport.budget import STREAM_BYTES, Progress
from pannier_sidecar.rpc.transport.deadlines import DeadlineTimer
from pannier_sidecar.rpc.transport.interface import Handler, Method, Options, Stream
from pannier_sidecar.rpc.transport.scheduler import TURN_SECONDS
from pannier_sidecar.rpc.transport.sender import EAGER_WRITE_BYTES, Sender
from pannier_sidecar.rpc.transport.wire import (
    OK_TRAILERS,
    PREFIX,
    PREFIX_BYTES,
    RESPONSE_HEADERS,
    Headers,
    MessageReader,
    StatusError,
)

log = structlog.get_logger()

# HTTP/2's initial window: what a client may send on a stream unasked.
WINDOW_BYTES: Final = 65_535
# A reply up to this size is counted only if the flush that follows leaves it behind.
_UNCOUNTED_BYTES: Final = 8 << 10
# While memory is short, a message is copied for sending this much at a time.
_PIECE_BYTES: Final = 32 << 10
# A message up to this size goes to the shortcut even if it came in pieces.
_JOINED_BYTES: Final = 16 << 10


@dataclass(slots=True)
class Route:
    """Who answers a call, in a form that its connection can reuse for the next one.

    A client sends its headers in the same order each time, but grpc-timeout and trace headers
    change with every call. So a route remembers where the deciding headers stood, and what they
    were. The token is one of them, so a call with none, or another, is never taken for the last.
    """

    header_count: int
    pick: Callable[[Headers], object]
    picked: Any
    path: str
    method: Method
    direct: Handler | None
    """The handler, unless the call needs a task."""


class ServerCall:
    """The `Responder` of `transport: nghttp2`."""

    def __init__(self, calls: "OpenCalls", stream_id: int, deadline: float) -> None:
        self.calls = calls
        self.stream_id = stream_id
        self.deadline = deadline
        self.on_cancel: Callable[[], object] | None = None
        self.response_headers: Headers | None = RESPONSE_HEADERS
        """None once they have been sent."""
        calls.open[stream_id] = self
        calls.timer.watch(deadline)

    @property
    def is_open(self) -> bool:
        return self.stream_id in self.calls.open

    def send(self, reply: bytes, trailers: Headers = OK_TRAILERS) -> None:
        self.on_cancel = None
        calls = self.calls
        if calls.open.pop(self.stream_id, None):
            calls.sender.finish(self.stream_id, reply, trailers, self.response_headers)

    def fail(self, code: int, message: str) -> None:
        self.send(b"", StatusError(code, message).trailers())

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
    """A connection's calls that have not been answered, and the one timer for their deadlines."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.open: dict[int, ServerCall] = {}  # by stream
        self.timer = DeadlineTimer(self._expire)

    def cancel_all(self) -> None:
        self.timer.close()
        for call in list(self.open.values()):
            call.cancel()

    def _expire(self, now: float) -> float:
        for call in [call for call in self.open.values() if call.deadline <= now]:
            self.sender.reset_if_blocked(call.stream_id)
            call.cancel(StatusError(Code.DEADLINE_EXCEEDED, "Deadline Exceeded"))
        return min((call.deadline for call in self.open.values()), default=inf)


class Nghttp2Stream(Stream):
    """A call that cannot go to its handler straight from the socket callback.

    Its request comes in pieces, is compressed or is a stream, or it must wait or needs a task.
    """

    # Defaults live on the class, so that a call pays only for what it changes.
    progress: Progress
    has_missed = False
    """The method's shortcut has been tried."""
    _has_ended = False
    _message: bytes | None = None
    _held_bytes = 0
    _window_bytes = WINDOW_BYTES
    _has_turn = False
    _is_handed_over = False
    _is_inside_message = False
    _readable: asyncio.Future[None] | None = None

    def __init__(self, call: ServerCall, route: Route, headers: Headers, max_bytes: int) -> None:
        self._sender = call.calls.sender
        super().__init__(headers, call.deadline, self._sender.account)
        self.call = call
        self.route = route
        self.is_stream = route.method.streams_requests
        self._reader = MessageReader(dict(headers).get(b"grpc-encoding"), max_bytes)

    def receive(self, data: bytes, now: float) -> bytes:
        """Gives the shortcut the whole plain messages at the start of `data`. Returns the rest."""
        shortcut, account, buffer = self.shortcut, self.account, self._reader.buffer
        if shortcut is None or self._is_inside_message:
            return data
        if buffer:
            if not len(buffer) < max(self._reader.message_bytes(), PREFIX_BYTES) <= _JOINED_BYTES:
                return data
            # The last frame ended inside this message. Under load, nearly every frame does.
            data = bytes(buffer) + data
            buffer.clear()
            self.count()
        start, size = 0, len(data)
        while start + PREFIX_BYTES <= size:
            is_compressed, length = data[start], int(read_u32_be(data, start + 1))
            end = start + PREFIX_BYTES + length
            if (
                is_compressed
                or end > size
                or length > self._reader.max_bytes
                or not account.may_start_calls()
                or (reply := shortcut(data[end - length : end], now)) is None
            ):
                break
            start = end
            if len(reply) > _UNCOUNTED_BYTES:
                self._send_large(reply, now)
            elif reply:
                try:
                    self._sender.h2.send_data(self.call.stream_id, wire.frame(reply))
                except NGH2Error:  # The client has reset the stream already.
                    return b""
        return data[start:]

    def feed(self, data: bytes, end: bool) -> None:
        self._has_ended = end
        if not self.call.is_open:
            return
        reader = self._reader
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
            self._message = self._reader.take_framed()
        return self._message

    def take_request(self) -> bytes:
        """Returns the message, and stops counting it.

        From here on the message is its handler's, whose own limits count it.
        """
        message, self._message, self._is_handed_over = self.message(), None, True
        self.count()
        return message

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        while not self._reader.has_message():
            if self._has_ended:
                self._check_nothing_is_left()
                raise StopAsyncIteration
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        message = self._reader.take()
        # Of many small messages that came together, only the last changes what the client may send.
        if self._window_bytes or len(message) > STREAM_BYTES or not self._reader.has_message():
            self._ask_for_more()
        return message

    async def answer(self, options: Options) -> None:
        """Runs the handler, and ends the call however the handler ends."""
        route = self.route
        try:
            self.call.send(await self.run(route.path, route.method, options))
        except Exception as error:
            self.call.send(b"", wire.status_of(error, route.path).trailers())
        finally:
            if self.call.is_open:
                self.call.fail(Code.CANCELLED, "the handler was cancelled")

    async def send_headers(self) -> None:
        headers, self.call.response_headers = self.call.response_headers, None
        if headers:
            self._sender.begin(self.call.stream_id, headers)

    async def write(self, parts: list[bytes | memoryview]) -> None:
        if not self.call.is_open:
            raise asyncio.CancelledError
        await self.send_headers()
        size = sum(map(len, parts))
        if size <= _PIECE_BYTES or not self.account.budget.is_short:
            message = b"".join([PREFIX.pack(0, size), *parts])
            parts.clear()
            await self._sender.write(self.call.stream_id, message)
            return
        piece, self._is_inside_message = bytearray(PREFIX.pack(0, size)), True
        for part in parts:
            for start in range(0, len(part), _PIECE_BYTES):
                if len(piece) >= _PIECE_BYTES:
                    await self._sender.write(self.call.stream_id, bytes(piece))
                    piece.clear()
                piece += part[start : start + _PIECE_BYTES]
        await self._sender.write(self.call.stream_id, bytes(piece))
        self._is_inside_message = False

    def count(self) -> None:
        """Charges the budget for what is held, except for a message that a turn covers."""
        held_bytes = 0
        if not self._is_handed_over:
            held_bytes = STREAM_BYTES + len(b"".join(chain.from_iterable(self.headers)))
            held_bytes += 0 if self._has_turn else len(self._message or self._reader)
        if held_bytes != self._held_bytes:
            self.account.hold_request(held_bytes - self._held_bytes)
            self._held_bytes = held_bytes

    def close(self) -> None:
        self._is_handed_over, self.shortcut = True, None  # It refers back to this call.
        self._end_turn()
        self.count()

    def take_turn(self) -> None:
        self._has_turn, self.progress = True, Progress()
        self.count()
        self._set_window(self._reader.message_bytes())

    def lose_turn(self) -> None:
        """Ends the turn, and refuses a request that is unfinished.

        A turn lasts while the handler works, but not if the handler keeps others waiting.
        """
        self._end_turn()
        try:
            if not self._has_ended:
                raise self.account.budget.refuse("stalled_client")
            self.count()
        except StatusError as error:
            self.call.cancel(error)

    def _send_large(self, reply: bytes, began: float) -> None:
        with suppress(NGH2Error):
            self._sender.h2.send_data(self.call.stream_id, PREFIX.pack(0, len(reply)))
            self._sender.h2.send_data(self.call.stream_id, reply)
        self._sender.count_unread()
        if self.account.unread_bytes > EAGER_WRITE_BYTES and monotonic() < began + TURN_SECONDS:
            self._sender.flush()

    def _ask_for_more(self) -> None:
        size = self._reader.message_bytes()
        if self.is_stream and self._reader.has_message():
            self._end_turn()
            self._set_window(0)  # The client may send more once the handler has read this.
        elif size <= WINDOW_BYTES:
            self._set_window(WINDOW_BYTES)
        elif not self._has_turn:
            self._set_window(0)
            self.count()  # A request that is refused must not wait for a turn.
            self.account.budget.ask_for_turn(self, size)
        self.count()

    def _end_turn(self) -> None:
        self._has_turn = False
        self.account.budget.end_turn(self)

    def _set_window(self, size: int) -> None:
        if size != self._window_bytes:
            self._window_bytes = size
            self._sender.set_window(self.call.stream_id, size)

    def _check_nothing_is_left(self) -> None:
        if len(self._reader):
            raise _malformed("the request ends in the middle of a message")


def _malformed(details: str) -> StatusError:
    return StatusError(Code.INTERNAL, details)
