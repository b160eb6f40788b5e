"""An origin that answers one GET for each key, and may take a PUT."""

import asyncio
import base64
import codecs
import zlib
from collections import deque
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from itertools import islice
from time import monotonic
from typing import Final
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from pydantic import SecretStr

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.cache.ports import OnPage
from pannier_sidecar.config.credentials import OriginTlsSettings
from pannier_sidecar.config.origin_settings import HttpOriginSettings
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.config.templates import KeyTemplate, fill, placeholders
from pannier_sidecar.origins.http_client import Exchange, HttpConnection, HttpPool
from pannier_sidecar.origins.http_headers import (
    OK,
    Headers,
    limit_lifetime,
    loaded,
    read_failure,
    record_headers,
    written,
)
from pannier_sidecar.origins.source import (
    Abort,
    DirectSource,
    Results,
    Shared,
    SourceError,
    Versions,
    escape_for_header,
    escape_for_url,
    largest_value,
    outage,
    too_large,
)

_NO_HEADERS: dict[str, str] = {}


class HttpSource(DirectSource):
    def __init__(
        self, settings: HttpOriginSettings, template: KeyTemplate, limits: LimitSettings
    ) -> None:
        self._template = template
        self._limits = ReplyLimits(limits)
        self._respects_lifetimes = settings.cache_control == "respect"
        headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
        self._values = Endpoint(settings.url, headers, settings)
        fixed = {name: text for name, text in headers.items() if not placeholders(text)}
        self._listing = settings.keys_url and Endpoint(settings.keys_url, fixed, settings)

    def start(self, key: str, on_end: Callable[[Record | SourceError], None]) -> Abort:
        request = self._head("GET", key, _NO_HEADERS)
        exchange = Buffered(request, self._limits, partial(self._end, on_end, monotonic()))
        self._values.pool.send(exchange)
        return exchange.abort

    async def fetch(self, keys: Sequence[str]) -> Results:
        (key,) = keys
        began_at = monotonic()
        reply, body = await self._exchange(self._head("GET", key, spans.tracer.headers()))
        return {key: self._record(reply, body, began_at)}

    async def store(self, records: Mapping[str, Record]) -> Versions:
        ((key, record),) = records.items()
        value = record.value or b""
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(value))}
        headers |= spans.tracer.headers() | record_headers(record)
        reply, _ = await self._exchange(self._head("PUT", key, headers) + value)
        return {key: written(reply.status, reply.headers)}

    async def list_keys(self, on_page: OnPage) -> None:
        if not self._listing:
            raise SourceError(Code.FAILED_PRECONDITION, "origin.keys_url is not set")
        exchange = Streamed(self._listing.head("GET", {}, _NO_HEADERS), self._limits)
        self._listing.pool.send(exchange)
        try:
            unfinished = b""
            while (pieces := await exchange.next_pieces()) is not None:
                for piece in pieces:
                    *lines, unfinished = (unfinished + piece).split(b"\n")
                    if len(unfinished) > PIECE_BYTES + 3 * self._limits.settings.max_key_bytes:
                        message = "a line of the listing is far longer than limits.max_key_bytes"
                        raise SourceError(Code.RESOURCE_EXHAUSTED, message)
                    await on_page(_decode_keys(lines))
            await on_page(_decode_keys([unfinished]))
        finally:
            exchange.abort(None)

    async def close(self) -> None:
        await self._values.close()
        if self._listing:
            await self._listing.close()

    def _head(self, method: str, key: str, headers: Mapping[str, str]) -> bytes:
        parts = self._template.parts(key)
        assert parts is not None, "the gateway refuses a key that does not fit"
        return self._values.head(method, parts, headers)

    async def _exchange(self, request: bytes) -> tuple[Exchange, bytes]:
        ended = asyncio.Future[bytes | SourceError]()

        def on_reply(_: Exchange, body: bytes | SourceError) -> None:
            if not ended.done():
                ended.set_result(body)

        exchange = Buffered(request, self._limits, on_reply)
        self._values.pool.send(exchange)
        try:
            body = await ended
        finally:
            exchange.abort(None)
        if isinstance(body, SourceError):
            raise body
        return exchange, body

    def _end(
        self,
        on_end: Callable[[Record | SourceError], None],
        began_at: float,
        reply: Exchange,
        body: bytes | SourceError,
    ) -> None:
        try:
            result = body if isinstance(body, SourceError) else self._record(reply, body, began_at)
        except SourceError as error:
            result = error.with_traceback(None)
        on_end(result)

    def _record(self, reply: Exchange, body: bytes, began_at: float) -> Record:
        record = loaded(reply.status, reply.headers, body)
        if self._respects_lifetimes:
            limit_lifetime(record, reply.headers, monotonic() - began_at)
        return record


def _decode_keys(lines: list[bytes]) -> list[str]:
    keys = [line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r") for line in lines]
    return [unquote(key) for key in keys if key]


# A URL and its headers, prepared so that a request is a few joined strings.


_pools = Shared[HttpPool]()


class Endpoint:
    def __init__(
        self, url: SecretStr, headers: Mapping[str, str], origin: HttpOriginSettings
    ) -> None:
        parts = urlsplit(url.get_secret_value())
        credentials, _, authority = parts.netloc.rpartition("@")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe="%/?:@!$&'()*+,;=[]{}")

        host = (parts.hostname or "").encode("idna").decode()
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if not authority.isascii():
            authority = f"{host}:{port}" if parts.port else host
        defaults = {
            "Host": authority,
            "User-Agent": "pannier",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
        }
        if credentials:
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            defaults["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._names = {name.lower() for name in headers}
        self._fixed_lines = self._default_lines(defaults) + _lines(
            {name: text for name, text in headers.items() if not placeholders(text)}
        )
        self._filled_lines = _lines(
            {name: text for name, text in headers.items() if placeholders(text)}
        )

        is_secure = parts.scheme == "https"
        tls = (origin.tls or OriginTlsSettings.model_construct()) if is_secure else None
        identity = host, port, tls and tls.read_files()
        self.pool = _pools.acquire(identity, lambda: HttpPool(host, port, tls))
        self.pool.max_idle = max(self.pool.max_idle, origin.max_concurrency)

    def head(self, method: str, parts: Mapping[str, str], more: Mapping[str, str]) -> bytes:
        """Builds a request's head.

        Of the headers in `more`, those that the settings have too are left out.
        """
        target, lines = fill(self._target, parts, escape_for_url), self._fixed_lines
        if self._filled_lines:
            lines += fill(self._filled_lines, parts, escape_for_header)
        if more:
            lines += self._default_lines(more)
        return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()

    async def close(self) -> None:
        await _pools.release(self.pool)

    def _default_lines(self, headers: Mapping[str, str]) -> str:
        return _lines({name: it for name, it in headers.items() if name.lower() not in self._names})


def _lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {text}\r\n" for name, text in headers.items())


# The two ways to read a reply: whole, for a value, and as a stream, for a listing.


_OTHER_HEADER_BYTES: Final = 64 * 1024
_OVERSIZED_AT_ONCE: Final = 4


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

    def __init__(
        self,
        request: bytes,
        limits: ReplyLimits,
        on_reply: Callable[[Exchange, bytes | SourceError], None],
    ) -> None:
        super().__init__(request, limits.head_bytes)
        self._limits = limits
        self._on_reply = on_reply
        self._body: bytes | bytearray = b""
        self._decoder: Decoder | None = None
        self._is_kept = False

    def on_head(self) -> None:
        if self.status in OK or self.status == 201:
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
    """Reads from its socket only as fast as its pieces are taken."""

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
        self._arrived += [data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES)]
        self._changed.set()
        _connection_of(self).pause()

    def on_end(self, error: SourceError | None) -> None:
        self._error = error
        self._changed.set()

    async def next_pieces(self) -> Iterable[bytes] | None:
        """More of the body, or None at its end."""
        while self._error is None and (self._arrived or not self.is_over):
            if self._arrived:
                data = self._arrived.popleft()
                return self._decoder.feed(data) if self._decoder else [data]
            if isinstance(self.connection, HttpConnection):
                self.connection.resume()
            self._changed.clear()
            await self._changed.wait()
        if self._error is not None:
            raise self._error
        if self._decoder is not None:
            self._decoder.finish(is_framed=True)
        return None


def _connection_of(exchange: Exchange) -> HttpConnection:
    assert isinstance(exchange.connection, HttpConnection), "its body is arriving"
    return exchange.connection


# Undoes a body's Content-Encoding, in pieces of bounded size.


PIECE_BYTES: Final = 32 * 1024
_GZIP: Final = 16 + zlib.MAX_WBITS


class Decoder:
    def __init__(self, *, is_gzip: bool) -> None:
        self._is_gzip = is_gzip
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        stream = self._stream
        while data:
            # A gzip body may have several members.
            if stream is None or (stream.eof and self._is_gzip):
                stream = self._stream = zlib.decompressobj(self._format_of(data))
            elif stream.eof:
                raise _damaged()
            try:
                piece = stream.decompress(data, PIECE_BYTES)
                while len(piece) == PIECE_BYTES and not stream.eof:
                    yield piece
                    piece = stream.decompress(stream.unconsumed_tail, PIECE_BYTES)
            except zlib.error:
                raise _damaged() from None
            yield piece
            data = stream.unused_data

    def finish(self, *, is_framed: bool) -> None:
        """Raises unless the body was whole. Only a length or chunks show that an empty one is."""
        if not (is_framed if self._stream is None else self._stream.eof):
            raise _damaged()

    def _format_of(self, data: bytes) -> int:
        if self._is_gzip:
            return _GZIP
        # Some servers leave out the zlib wrapper, whose first byte names method 8.
        return zlib.MAX_WBITS if data[0] & 0x0F == 8 else -zlib.MAX_WBITS


def decoder_for(headers: Headers) -> Decoder | None:
    encoding = headers.get(b"content-encoding", b"").lower()
    if encoding in (b"", b"identity"):
        return None
    if encoding in (b"gzip", b"x-gzip", b"deflate"):
        return Decoder(is_gzip=encoding != b"deflate")
    raise SourceError(Code.UNAVAILABLE, "the origin's Content-Encoding is not supported")


def _damaged() -> SourceError:
    return outage("the origin's compressed reply was cut short or malformed")
