"""Undoes a body's Content-Encoding, in pieces of bounded size."""

import zlib
from collections.abc import Iterator

from pannier_sidecar.cache.model import Code
from pannier_sidecar.origins.http.headers import Headers
from pannier_sidecar.origins.source import SourceError, outage

PIECE_BYTES = 32 * 1024
_GZIP = 16 + zlib.MAX_WBITS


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
