"""One call of `transport: nghttp2`: its answer, its deadline and its request."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from itertools import chain
from math import inf
from time import monotonic
from typing import Any, NoReturn

import grpc
import structlog
from grpc import StatusCode

from pannier_sidecar.rpc.transport import wire
from pannier_sidecar.rpc.transport.budget import Progress, Uploads
from pannier_sidecar.rpc.transport.interface import (
    TRACE_HEADERS,
    DirectHandler,
    Method,
    Options,
    Shortcut,
)
from pannier_sidecar.rpc.transport.sender import Sender, StreamControl
from pannier_sidecar.rpc.transport.wire import (
    CODES,
    OK_TRAILERS,
    PREFIX_BYTES,
    RESPONSE_HEADERS,
    Headers,
    MessageReader,
    Metadata,
    StatusError,
)

# Calls that have not been answered yet, and the one timer that keeps their deadlines.


log = structlog.get_logger()

# Deadlines are checked no more often than this.
_TICK_SECONDS = 0.02


@dataclass(slots=True)
class Route:
    header_count: int
    pick: Callable[[Headers], object]
    picked: object
    path: str
    method: Method
    shortcut: Shortcut | None
    direct: DirectHandler | None
    is_read: bool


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


# A request that cannot go to its handler straight from the socket callback.
#
# It comes in pieces, is compressed or is a stream, or its call must wait or needs a task.


# HTTP/2's initial window: what a client may send on a stream unasked.
WINDOW_BYTES = 65_535
# What an open stream costs in libnghttp2 and here, roughly.
_STREAM_BYTES = 2048


class IncomingRequest:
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
        self.shortcut = route.shortcut
        """None once it has been tried."""
        self.is_stream = route.method.handler.request_streaming
        self._reader = reader
        self._uploads = uploads
        self._sender = call.calls.sender

    def feed(self, data: bytes, end: bool) -> None:
        self.has_ended = end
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

    def hand_over(self) -> bytes:
        """From here on the message is its handler's, whose own limits count it."""
        message, self._message, self._is_handed_over = self.message(), None, True
        self.count()
        return message

    async def read(self) -> bytes | None:
        """The next message of a stream, without its prefix."""
        while not self._reader.has_message():
            if self.has_ended:
                self._check_nothing_is_left()
                return None
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        message = self._reader.take()
        # Of many small messages that came together, only the last changes what the client may send.
        if self._window_bytes or len(message) > _STREAM_BYTES or not self._reader.has_message():
            self._ask_for_more()
        return message

    def count(self) -> None:
        """Charges the budget for what is held, except for a message that a turn covers."""
        held_bytes = 0
        if not self._is_handed_over:
            held_bytes = _STREAM_BYTES + len(b"".join(chain.from_iterable(self.headers)))
            held_bytes += 0 if self._has_turn else len(self._message or self._reader)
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
        self._set_window(self._reader.message_bytes())

    def lose_turn(self) -> None:
        """A turn lasts while the handler works, but not if the handler keeps others waiting."""
        self._end_turn()
        try:
            if not self.has_ended:
                raise self._sender.account.budget.shed("stalled_request")
            self.count()
        except StatusError as error:
            self.call.cancel(error)

    def _ask_for_more(self) -> None:
        size = self._reader.message_bytes()
        if self.is_stream and self._reader.has_message():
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
        if len(self._reader):
            raise _malformed("the request ends in the middle of a message")


def _malformed(details: str) -> StatusError:
    return StatusError(StatusCode.INTERNAL, details)


# Runs a handler that is a coroutine. It gets the part of grpc.aio's context that it needs.


class ServicerContext:
    def __init__(self, request: IncomingRequest, control: StreamControl | None) -> None:
        self.control = control
        self._request = request
        self._call = request.call
        self._sender = request.call.calls.sender
        self._handler = request.route.method.handler
        self._trailing_metadata: Metadata = ()

    async def run(self, options: Options) -> None:
        around, path = options.around_calls, self._request.route.path
        try:
            with around(path, trace_headers(self)) if around else nullcontext():
                reply = await self._handle()
            self._call.send(reply, wire.encode_trailers(StatusCode.OK, "", self._trailing_metadata))
        except grpc.aio.AbortError:
            pass
        except Exception as error:
            self._call.send(b"", wire.status_of(error, path).trailers())
        finally:
            if self._call.is_open:
                self._call.fail(StatusCode.CANCELLED.value[0], "the handler was cancelled")

    def invocation_metadata(self) -> tuple[tuple[str, str | bytes], ...]:
        return tuple(wire.decode_metadata(self._request.headers))

    def time_remaining(self) -> float | None:
        deadline = self._call.deadline
        return None if deadline == inf else max(0.0, deadline - time.monotonic())

    def set_trailing_metadata(self, trailing_metadata: Metadata) -> None:
        self._trailing_metadata = trailing_metadata

    async def abort(self, code: StatusCode, details: str = "") -> NoReturn:
        self._call.send(b"", wire.encode_trailers(code, details, self._trailing_metadata))
        raise grpc.aio.AbortError(details)

    async def send_initial_metadata(self, initial_metadata: Metadata) -> None:
        headers, self._call.response_headers = self._call.response_headers, None
        if headers is None:
            raise grpc.aio.UsageError("the initial metadata has already been sent")
        self._sender.begin(
            self._call.stream_id, [*headers, *wire.encode_metadata(initial_metadata)]
        )

    async def write(self, message: Any) -> None:
        if not self._call.is_open:
            raise asyncio.CancelledError
        if self._call.response_headers:
            await self.send_initial_metadata(())
        await self._sender.write(self._call.stream_id, self._encode(message))

    async def _handle(self) -> bytes:
        """Returns the reply, which is empty after a stream of them."""
        handler, behavior, yields = self._request.route.method
        if handler.request_streaming:
            request = self._requests()
        else:
            request = self._decode(self._request.hand_over()[PREFIX_BYTES:])
        if not yields:
            reply = await behavior(request, self)
            return b"" if handler.response_streaming else self._encode(reply)
        async with aclosing(behavior(request, self)) as replies:
            async for reply in replies:
                await self.write(reply)
        return b""

    async def _requests(self) -> AsyncIterator[Any]:
        while (message := await self._request.read()) is not None:
            yield self._decode(message)

    def _decode(self, message: bytes) -> Any:
        return wire.parse_request(self._handler.request_deserializer, message)

    def _encode(self, message: Any) -> bytes:
        serialize = self._handler.response_serializer
        return wire.frame(serialize(message) if serialize else message)


def control_of(context: Any) -> StreamControl:
    """`context` is that of a call with a stream of requests, on either transport."""
    return (isinstance(context, ServicerContext) and context.control) or StreamControl()


def trace_headers(context: Any) -> dict[str, str]:
    return {name: value for name, value in context.invocation_metadata() if name in TRACE_HEADERS}
