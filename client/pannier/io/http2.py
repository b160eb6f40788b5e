"""gRPC calls over one HTTP/2 connection, with no I/O. This is the only module that knows ngh2.

The connection's Gets are reads on one GetStream call, which saves each its headers and trailers.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import ngh2
from ngh2 import DataReceived, NGH2Error, ResponseReceived, StreamClosed, TrailersReceived

from pannier.errors import PannierError, Unavailable, error_of
from pannier.io.messages import ID, PREFIX_BYTES, MessageReader, ResultReader, around_read, frame
from pannier.io.runtime import Target
from pannier.v1 import cache_pb2 as pb

# A longer Get is a call of its own, since a message past the sidecar's limit ends its stream.
_MAX_READ_BYTES = 1024
_parse_answers: Callable[[Any], pb.GetStreamResponse] = pb.GetStreamResponse.FromString
_FAILED = pb.OUTCOME_FAILED
_OK = ((b"grpc-status", b"0"),)
# It is used only if the application has imported it.
_OPENTELEMETRY = "opentelemetry.trace"
_MAX_TIMEOUT = 10**8 - 1
# Any reply fits without a round trip for more room.
_WINDOW_BYTES = 1 << 26
_SETTINGS = {
    ngh2.Setting.ENABLE_PUSH: 0,
    ngh2.Setting.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
    ngh2.Setting.MAX_FRAME_SIZE: 1 << 20,
}


class Broken(Exception):
    """The connection ended before the call did."""


class Refused(Broken):
    """And the sidecar surely did not begin the call."""


@lru_cache(maxsize=256)
def _headers(
    method: str, timeout: float | None, token: str, scheme: bytes
) -> list[tuple[bytes, bytes]]:
    headers = [
        (b":method", b"POST"),
        (b":scheme", scheme),
        (b":path", f"/pannier.v1.CacheService/{method}".encode()),
        (b":authority", b"localhost"),
        (b"content-type", b"application/grpc"),
        (b"te", b"trailers"),
    ]
    if token:
        headers.append((b"authorization", f"Bearer {token}".encode()))
    if timeout is not None and timeout * 1000 < _MAX_TIMEOUT:
        headers.append((b"grpc-timeout", b"%dm" % math.ceil(timeout * 1000)))
    return headers


def _traceparent() -> str:
    """The caller's W3C trace context, if it is inside a span of OpenTelemetry's."""
    # Another thread may be halfway through importing it.
    current_span = getattr(sys.modules[_OPENTELEMETRY], "get_current_span", None)
    if current_span is None or not (span := current_span().get_span_context()).is_valid:
        return ""
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


class ClientCall:
    __slots__ = ("answer", "chunks", "error", "id", "is_get", "is_over", "results", "wake")

    def __init__(self, call_id: int, is_get: bool) -> None:
        self.id = call_id
        """Its stream's id, which is odd, or its id as a read, which is even."""
        self.is_get = is_get
        self.answer: pb.GetResponse | None = None
        self.chunks: list[bytes] = []
        self.results: ResultReader | None = None
        """A GetMany's, in place of the chunks."""
        self.is_over = False
        self.error: Exception | None = None
        self.wake: Callable[[], object] | None = None

    def reply(self) -> Any:
        """Of a call that is over: a Get's GetResponse, a GetMany's results, or a message."""
        if self.answer is not None:
            return self.answer
        if self.error is not None:
            raise self.error
        if self.results is not None:
            return self.results.finish()
        return pb.GetResponse.FromString(self._message()) if self.is_get else self._message()

    def take_data(self) -> bytes:
        data, self.chunks = b"".join(self.chunks), []
        return data

    def _message(self) -> bytes:
        if not (chunks := self.chunks):
            raise PannierError("the sidecar's reply has no message")
        if len(chunks) == 1:
            return chunks[0][PREFIX_BYTES:]
        if len(chunks[0]) < PREFIX_BYTES:
            return b"".join(chunks)[PREFIX_BYTES:]
        return b"".join([memoryview(chunks[0])[PREFIX_BYTES:], *chunks[1:]])  # one copy, not two


class Http2Session:
    def __init__(self, target: Target) -> None:
        self._token, self._scheme = target.token, b"https" if target.tls else b"http"
        self.calls: dict[int, ClientCall] = {}
        self.is_usable = True
        """Whether it takes new calls."""
        self._read_stream_id = 0  # 0 while there is none
        self._read_id = 0
        self._answers = MessageReader()
        self._h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_WINDOW_BYTES)

    def start(self, method: str, request: bytes, timeout: float | None) -> ClientCall:
        h2, is_get = self._h2, method == "Get"
        is_traced = _OPENTELEMETRY in sys.modules and (is_get or method == "GetMany")
        parent = _traceparent() if is_traced else ""
        try:
            if is_get and len(request) <= _MAX_READ_BYTES:
                call_id = self._read_id = (self._read_id + 2) & 0xFFFFFFFF
                trace = pb.StreamRead(traceparent=parent).SerializeToString() if parent else b""
                before, between = around_read(len(request), timeout, len(trace))
                message = b"".join((before, ID.pack(call_id), between, request, trace))
                h2.send_data(self._read_stream_id or self._open_read_stream(), message)
            else:
                headers = _headers(method, timeout, self._token, self._scheme)
                if parent:
                    headers = [*headers, (b"traceparent", parent.encode())]
                call_id = h2.send_request(headers)
                h2.send_data(call_id, frame(request), end_stream=True)
        except NGH2Error as error:
            self.is_usable = False
            raise Refused(str(error)) from None
        self.calls[call_id] = call = ClientCall(call_id, is_get)
        if method == "GetMany":
            call.results = ResultReader()
        return call

    def cancel(self, call: ClientCall) -> None:
        if self.calls.pop(call.id, None):
            with suppress(NGH2Error):
                if call.id % 2:
                    self._h2.reset_stream(call.id)
                else:
                    message = pb.GetStreamRequest(cancelled_ids=[call.id]).SerializeToString()
                    self._h2.send_data(self._read_stream_id, frame(message))

    def outgoing(self) -> bytes:
        try:
            return self._h2.data_to_send()
        except NGH2Error as error:
            self.fail(str(error))
            return b""

    def receive(self, data: bytes | memoryview) -> bool:
        """Returns whether there may be something to send in return."""
        h2, calls = self._h2, self.calls
        try:
            h2.receive_data(data)
        except NGH2Error as error:
            self.fail(f"what answers there does not speak HTTP/2: {error}")
            return False
        event: Any
        for event in h2.events():
            kind = type(event)
            if kind is DataReceived:
                if event.stream_id == self._read_stream_id:
                    self._take_answers(event.data)
                elif (call := calls.get(event.stream_id)) and call.results:
                    call.results.feed(event.data)
                elif call:
                    call.chunks.append(event.data)
                    if call.wake:
                        call.wake()
            elif kind is TrailersReceived or (kind is ResponseReceived and event.end_stream):
                headers = event.headers
                self._end(event.stream_id, None if headers == _OK else _error_in(dict(headers)))
            elif kind is StreamClosed:
                if event.stream_id in calls or event.stream_id == self._read_stream_id:
                    is_refused = event.error_code == ngh2.ErrorCode.REFUSED_STREAM
                    reason = f"the call was reset with HTTP/2 code {event.error_code}"
                    self._end(event.stream_id, (Refused if is_refused else Broken)(reason))
            elif kind is ngh2.GoAwayReceived:
                self.is_usable = False
            elif kind is ngh2.ConnectionClosed:
                self.fail("the sidecar closed the connection")
        return h2.want_write

    def fail(self, reason: str) -> None:
        self.is_usable = False
        for call_id in list(self.calls):
            self._end(call_id, Broken(reason))

    def _open_read_stream(self) -> int:
        headers = _headers("GetStream", None, self._token, self._scheme)
        self._read_stream_id, self._answers = self._h2.send_request(headers), MessageReader()
        return self._read_stream_id

    def _take_answers(self, data: bytes) -> None:
        for message in self._answers.feed(data):
            for answer in _parse_answers(message).answers[:]:
                if (response := answer.response).outcome == _FAILED:
                    self._end(answer.id, self._error_of(response.failure))
                elif call := self.calls.pop(answer.id, None):
                    call.is_over, call.answer = True, response
                    if call.wake:
                        call.wake()

    def _error_of(self, failure: pb.Failure) -> Exception:
        if not failure.is_stopping:
            return error_of(failure.code, failure.message)
        self.is_usable = False
        return Refused(failure.message)

    def _end_reads(self, error: Exception | None) -> None:
        """Their stream has ended. If the sidecar is stopping, they are asked for again."""
        with suppress(NGH2Error):
            self._h2.end_stream(self._read_stream_id)
        self._read_stream_id = 0
        if error is None or isinstance(error, Unavailable):
            self.is_usable, error = False, Broken(str(error or "the sidecar ended the stream"))
        for call_id in [call_id for call_id in self.calls if not call_id % 2]:
            self._end(call_id, copy(error))

    def _end(self, call_id: int, error: Exception | None) -> None:
        if call_id and call_id == self._read_stream_id:
            self._end_reads(error)
        elif call := self.calls.pop(call_id, None):
            call.is_over, call.error = True, error
            if call.wake:
                call.wake()


def _error_in(trailers: dict[bytes, bytes]) -> PannierError | None:
    status = trailers.get(b"grpc-status", b"")
    if not status.isdigit():
        return PannierError("what answers there is not a gRPC server")
    return (
        error_of(int(status), unquote(trailers.get(b"grpc-message", b""))) if int(status) else None
    )
