"""The two ways to read a reply: whole, for a value, and as a stream, for a listing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice

from pannier_sidecar.cache.model import Code
from pannier_sidecar.config.model import LimitSettings
from pannier_sidecar.origins.http.connection import Exchange, HttpConnection
from pannier_sidecar.origins.http.decoding import PIECE_BYTES, Decoder, decoder_for
from pannier_sidecar.origins.http.statuses import OK, read_failure
from pannier_sidecar.origins.source import SourceError, largest_value, too_large

_OTHER_HEADER_BYTES = 64 * 1024
_OVERSIZED_AT_ONCE = 4


class ReplyLimits:
    """What one origin's replies may take in memory."""

    def __init__(self, limits: LimitSettings) -> None:
        self.settings = limits
        tag_bytes = limits.max_tags_per_record * (limits.max_key_bytes + 2)
        self.head_bytes = _OTHER_HEADER_BYTES + tag_bytes
        self.body_bytes = largest_value(limits)
        self.cacheable_bytes = min(limits.max_value_bytes, self.body_bytes)
        self.oversized: dict[Exchange, None] = {}
        """Bodies too large to cache take turns. All but the first few wait in their sockets."""

    def add_oversized(self, exchange: Exchange) -> None:
        if exchange not in self.oversized:
            self.oversized[exchange] = None
            if len(self.oversized) > _OVERSIZED_AT_ONCE:
                _connection_of(exchange).pause()

    def remove_oversized(self, exchange: Exchange) -> None:
        self.oversized.pop(exchange, None)
        for waiting in islice(self.oversized, _OVERSIZED_AT_ONCE):
            _connection_of(waiting).resume()


class Buffered(Exchange):
    """Keeps the body of a 200, 201 or 203. Any other body is read only to reach its end."""

    __slots__ = ("_body", "_decoder", "_is_kept", "_limits", "_on_reply")

    def __init__(
        self,
        request: bytes,
        limits: ReplyLimits,
        on_reply: Callable[[Exchange, bytes | SourceError], None],
    ) -> None:
        Exchange.__init__(self, request, limits.head_bytes)
        self._limits = limits
        self._on_reply = on_reply
        self._body: bytes | bytearray = b""
        self._decoder: Decoder | None = None
        self._is_kept = False

    def on_head(self) -> None:
        if self.status in (*OK, 201):
            self._is_kept = True
            if b"content-encoding" in self.headers:
                self._decoder = decoder_for(self.headers)
            if int(self.headers.get(b"content-length", 0)) > self._limits.body_bytes:
                raise too_large(self._limits.settings)

    def on_body(self, data: bytes) -> None:
        if self._decoder is not None:
            for piece in self._decoder.feed(data):
                self._add(piece)
        elif self._is_kept:
            self._add(data)

    def on_end(self, error: SourceError | None) -> None:
        body = self._release()
        if error is None and self._decoder is not None:
            try:
                self._decoder.finish(is_framed=self.is_framed)
            except SourceError as damage:
                error = damage.with_traceback(None)
        self._on_reply(self, bytes(body) if error is None else error)

    def abort(self, error: SourceError | None) -> None:
        super().abort(error)
        self._release()

    def _add(self, data: bytes) -> None:
        if not self._body:
            self._body = data
        elif isinstance(self._body, bytearray):
            self._body += data
        else:
            # One buffer, since a list of one-byte chunks would take many times the limit.
            self._body = bytearray(self._body) + data
        if len(self._body) > self._limits.cacheable_bytes:
            if len(self._body) > self._limits.body_bytes:
                raise too_large(self._limits.settings)
            self._limits.add_oversized(self)

    def _release(self) -> bytes | bytearray:
        body, self._body = self._body, b""
        if len(body) > self._limits.cacheable_bytes:
            self._limits.remove_oversized(self)
        return body


class Streamed(Exchange):
    """Reads from its socket only as fast as `pieces` is consumed."""

    def __init__(self, request: bytes, limits: ReplyLimits) -> None:
        super().__init__(request, limits.head_bytes)
        self._arrived = deque[bytes]()
        self._changed = asyncio.Event()
        self._decoder: Decoder | None = None
        self._error: SourceError | None = None

    def on_head(self) -> None:
        if self.status not in OK:
            raise read_failure(self.status, self.headers)
        if not self.is_framed:
            message = "the listing needs a Content-Length or chunks, to show that it is whole"
            raise SourceError(Code.UNAVAILABLE, message)
        self._decoder = decoder_for(self.headers)

    def on_body(self, data: bytes) -> None:
        self._arrived.extend(data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        self._changed.set()
        _connection_of(self).pause()

    def on_end(self, error: SourceError | None) -> None:
        self._error = error
        self._changed.set()

    async def pieces(self) -> AsyncIterator[bytes]:
        while self._error is None and (self._arrived or not self.is_over):
            if self._arrived:
                data = self._arrived.popleft()
                for piece in self._decoder.feed(data) if self._decoder else (data,):
                    yield piece
                continue
            if isinstance(self.connection, HttpConnection):
                self.connection.resume()
            self._changed.clear()
            await self._changed.wait()
        if self._error is not None:
            raise self._error
        if self._decoder is not None:
            self._decoder.finish(is_framed=True)


def _connection_of(exchange: Exchange) -> HttpConnection:
    assert isinstance(exchange.connection, HttpConnection), "its body is arriving"
    return exchange.connection
