"""Turns a connection's HTTP/2 events into calls, and starts their handlers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from math import inf
from operator import itemgetter
from time import monotonic
from typing import Any

import ngh2
from grpc import StatusCode
from ngh2 import DataReceived, NGH2Error, RequestReceived, StreamClosed

from pannier_sidecar.rpc.transport import wire
from pannier_sidecar.rpc.transport.budget import SMALL_REPLY_BYTES, Uploads, is_too_late, refusal
from pannier_sidecar.rpc.transport.call import (
    IncomingRequest,
    Nghttp2Stream,
    OpenCalls,
    Route,
    ServerCall,
)
from pannier_sidecar.rpc.transport.interface import Server
from pannier_sidecar.rpc.transport.listeners import check_token
from pannier_sidecar.rpc.transport.sender import Sender
from pannier_sidecar.rpc.transport.wire import (
    OK_TRAILERS,
    PREFIX_BYTES,
    RESPONSE_HEADERS,
    Headers,
    StatusError,
)
from pannier_sidecar.tasks import TaskGroup

# The headers that decide a call's route.
_DECIDING = {b":method", b":path", b"content-type", b"grpc-encoding", b"authorization"}
# So many waiting calls start in one piece of the scheduler's work.
_CALLS_AT_A_TIME = 32
_TOO_LATE = [*RESPONSE_HEADERS, *refusal("late_read").trailers()]


@functools.cache
def _prefix_for(frame_bytes: int) -> bytes:
    """The start of a DATA frame that is exactly one plain message. Frames are at most 16 KiB."""
    return wire.PREFIX.pack(0, max(frame_bytes - PREFIX_BYTES, 0))


@dataclass(slots=True)
class Handlers:
    """What the dispatchers of one server have in common."""

    server: Server
    uploads: Uploads
    tasks: TaskGroup

    def find(self, headers: Headers, token: bytes | None) -> Route:
        """Finds who answers a call. Raises StatusError if the headers alone decide it."""
        fields = dict(headers)
        wire.check_request_headers(fields)
        if token is not None:
            check_token(fields.get(b"authorization", b""), token)
        path = fields.get(b":path", b"").decode(errors="replace")
        if (method := self.server.methods.get(path)) is None:
            raise StatusError(StatusCode.UNIMPLEMENTED, f"no method {path!r}")
        direct = None if method.awaits or self.server.options.around_calls else method.handler
        pick = itemgetter(*[at for at, (name, _) in enumerate(headers) if name in _DECIDING])
        return Route(len(headers), pick, pick(headers), path, method, direct)


def _deadline(headers: Headers, now: float) -> float:
    for name, value in headers:
        if name == b"grpc-timeout":
            return now + wire.parse_timeout(value)
    return inf


class Dispatcher:
    def __init__(
        self,
        h2: ngh2.Connection,
        sender: Sender,
        handlers: Handlers,
        token: bytes | None,
        tell_connection: Callable[[ngh2.Event | NGH2Error], None],
    ) -> None:
        """Serves one connection, and gives `tell_connection` whatever concerns it as a whole."""
        self.waiting: dict[int, IncomingRequest] = {}
        """The calls that wait for the client to read earlier replies, by stream."""
        self.lag = 0.0
        """How many seconds the data that is being received has waited to be read."""
        self._requests: dict[int, IncomingRequest] = {}
        self._streams: dict[int, Nghttp2Stream] = {}  # the calls with many requests
        self._h2 = h2
        self._sender = sender
        self._account = sender.account
        self._handlers = handlers
        self._max_bytes = handlers.server.max_message_bytes
        self._token = token
        self._tell_connection = tell_connection
        self._calls = OpenCalls(sender)
        self._route: Route | None = None

    def receive(self, data: bytes | bytearray, now: float) -> None:
        """Serves the calls in `data`.

        This is the hit path. It is written flat, because each Python call costs 2% of a hit.
        """
        h2, account, max_bytes = self._h2, self._account, self._max_bytes
        try:
            h2.receive_data(data)
        except NGH2Error as error:
            self._tell_connection(error)
            return
        opened: dict[int, Headers] = {}  # the streams of which only headers have come
        event: Any
        for event in h2.events():
            kind = type(event)
            if kind is RequestReceived and not event.end_stream:
                opened[event.stream_id] = event.headers
            elif kind is DataReceived:
                stream_id, request = event.stream_id, event.data
                if stream_id in self._streams:
                    request = self._streams[stream_id].receive(request, now)
                    if request or event.end_stream:
                        self._feed(stream_id, None, request, event.end_stream)
                    continue
                headers, route, size = opened.pop(stream_id, None), self._route, len(request)
                if (
                    headers is None
                    or not event.end_stream
                    or size > max_bytes
                    or not request.startswith(_prefix_for(size))
                    or account.unread_bytes > account.budget.allowance_bytes
                ):
                    self._feed(stream_id, headers, request, event.end_stream)
                    continue
                try:
                    if (
                        route is None
                        or len(headers) != route.header_count
                        or route.pick(headers) != route.picked
                    ):
                        route = self._route = self._handlers.find(headers, self._token)
                    shortcut = route.method.shortcut
                    if shortcut and (reply := shortcut(request, now)):
                        if len(reply) <= SMALL_REPLY_BYTES:
                            h2.send_response(stream_id, RESPONSE_HEADERS)
                            h2.send_data(stream_id, reply)
                            h2.send_trailers(stream_id, OK_TRAILERS)
                        else:
                            self._sender.send_large_hit(stream_id, reply, now)
                    elif self.lag and self._is_too_late(route, headers):
                        account.budget.shed.count("late_read", now)
                        h2.send_response(stream_id, _TOO_LATE, end_stream=True)
                    elif direct := route.direct:
                        direct(
                            request,
                            now,
                            ServerCall(self._calls, stream_id, _deadline(headers, now)),
                        )
                    else:
                        self._feed(stream_id, headers, request, True, has_missed=True)
                except NGH2Error:
                    pass  # The client has reset the stream already.
                except Exception as error:
                    self._refuse(stream_id, headers, error)
            elif kind is StreamClosed:
                opened.pop(event.stream_id, None)
                self._close(event.stream_id)
            elif kind is RequestReceived:
                self._feed(event.stream_id, event.headers, b"", True)
            elif kind is ngh2.TrailersReceived:
                self._feed(event.stream_id, opened.pop(event.stream_id, None), b"", True)
            else:
                self._tell_connection(event)
        if opened:
            for stream_id, headers in opened.items():
                self._feed(stream_id, headers, b"", False)

    def reap(self) -> None:
        """Handles the events of a write. Most close a stream of which nothing is kept."""
        is_any_kept = self._requests or self._sender.unfinished or self._account.large_replies
        event: Any
        for event in self._h2.events():
            if type(event) is not StreamClosed:
                self._tell_connection(event)
            elif is_any_kept or event.error_code:
                self._close(event.stream_id)

    def start_waiting(self) -> None:
        for stream_id in list(islice(self.waiting, _CALLS_AT_A_TIME)):
            if self._account.may_start_calls():
                self._start(self.waiting.pop(stream_id))

    def close(self) -> None:
        self._calls.cancel_all()
        for stream_id in list(self._requests):
            self._close(stream_id)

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
        request = (
            self._requests.get(stream_id) if headers is None else self._open(stream_id, headers)
        )
        if request is None:
            return
        if has_missed:
            request.shortcut = None
        try:
            request.feed(data, end)
        except StatusError as error:
            request.call.cancel(error)
        # A stream's handler starts with its first piece, and any other with its last.
        if headers if request.is_stream else end:
            self._start(request)

    def _open(self, stream_id: int, headers: Headers) -> IncomingRequest | None:
        handlers = self._handlers
        try:
            route = handlers.find(headers, self._token)
            call = ServerCall(self._calls, stream_id, _deadline(headers, monotonic()))
        except StatusError as error:
            self._refuse(stream_id, headers, error)
            return None
        reader = wire.MessageReader(dict(headers).get(b"grpc-encoding"), self._max_bytes)
        request = IncomingRequest(call, route, headers, reader, handlers.uploads)
        self._requests[stream_id] = request
        if request.is_stream:
            self._streams[stream_id] = Nghttp2Stream(self._h2, request)
        return request

    def _start(self, request: IncomingRequest) -> None:
        call, now = request.call, monotonic()
        try:
            if not call.is_open or self._must_wait(request):
                return
            shortcut, request.shortcut = request.shortcut, None
            if shortcut and (reply := shortcut(request.message(), now)):
                request.hand_over()
                call.send(reply)
            elif self.lag and self._is_too_late(request.route, request.headers):
                call.cancel(self._account.budget.shed("late_read"))
            elif request.route.direct:
                request.route.direct(request.hand_over(), now, call)
            else:
                call.on_cancel = self._handlers.tasks.start(self._run(request)).cancel
        except Exception as error:
            self._refuse(call.stream_id, request.headers, error)

    async def _run(self, request: IncomingRequest) -> None:
        # The tasks that were made before this one may have used up the allowance.
        if not self._must_wait(request):
            stream = self._streams.get(request.call.stream_id) or Nghttp2Stream(self._h2, request)
            await stream.answer(self._handlers.server.options)

    def _is_too_late(self, route: Route, headers: Headers) -> bool:
        return route.method.is_read and is_too_late(self.lag, _deadline(headers, 0))

    def _must_wait(self, request: IncomingRequest) -> bool:
        if self._account.may_start_calls():
            return False
        request.call.on_cancel = None
        try:
            request.count()
            self.waiting[request.call.stream_id] = request
        except StatusError as error:
            request.call.cancel(error)
        return True

    def _refuse(self, stream_id: int, headers: Headers, error: Exception) -> None:
        status = wire.status_of(error, dict(headers).get(b":path", b"").decode(errors="replace"))
        if call := self._calls.open.get(stream_id):
            call.cancel(status)
        else:
            self._sender.finish(stream_id, b"", status.trailers(), status.headers)

    def _close(self, stream_id: int) -> None:
        self._sender.unfinished.discard(stream_id)
        self._account.release_reply(stream_id)
        if call := self._calls.open.get(stream_id):
            call.cancel()
        if request := self._requests.pop(stream_id, None):
            self.waiting.pop(stream_id, None)
            self._streams.pop(stream_id, None)
            request.close()
