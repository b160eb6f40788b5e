"""gRPC's thin layer over HTTP/2: message prefixes, gzip, timeouts and statuses.

Source: doc/PROTOCOL-HTTP2.md and doc/statuscodes.md in gRPC's repository.
"""

import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias
from urllib.parse import quote

import structlog
from google.protobuf.message import DecodeError

from pannier_sidecar.cache.model import Code

log = structlog.get_logger()

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

PREFIX: Final = struct.Struct(">BI")  # whether the message is compressed, and its length
PREFIX_BYTES: Final = PREFIX.size

RESPONSE_HEADERS: Final = ((b":status", b"200"), (b"content-type", b"application/grpc"))
OK_TRAILERS: Final = ((b"grpc-status", b"0"),)
ACCEPT_ENCODING: Final = (b"grpc-accept-encoding", b"identity,deflate,gzip")

_ZLIB_WINDOW_BITS: Final = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_SECONDS_PER_UNIT: Final = dict(zip(b"HMSmun", (3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9), strict=True))
_ZERO: Final = 0x30
_MAX_TIMEOUT_DIGITS: Final = 8
# A space is escaped too, because HTTP/2 forbids one at either end of a value.
_UNESCAPED: Final = bytes(range(0x21, 0x7F)).replace(b"%", b"")
# Clients drop a call whose trailers pass 8 KiB, and escaping can triple a message.
_MAX_DETAILS_BYTES: Final = 2048


class StatusError(Exception):
    """Ends one call with a status."""

    def __init__(self, code: int, details: str, metadata: Headers = ()) -> None:
        super().__init__(details)
        self.code = code
        self.details = details
        self.metadata = metadata
        self.headers: Headers = RESPONSE_HEADERS

    def trailers(self) -> Headers:
        trailers = [(b"grpc-status", b"%d" % self.code)]
        if self.details:
            text = self.details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(
                errors="ignore"
            )
            trailers.append((b"grpc-message", quote(text, safe=_UNESCAPED).encode()))
        return [*trailers, *self.metadata]


def status_of(error: Exception, path: str) -> StatusError:
    """Returns the status that ends a call. Any but a StatusError is a crash, which is logged."""
    if isinstance(error, StatusError):
        return error
    log.error("a handler failed", method=path, exc_info=error)
    return StatusError(Code.UNKNOWN, f"Unexpected {type(error)}: {error}")


def frame(message: bytes) -> bytes:
    """Puts gRPC's prefix before an uncompressed message."""
    return PREFIX.pack(0, len(message)) + message


def parse_request(deserialize: Callable[[bytes], Any], message: bytes) -> Any:
    try:
        return deserialize(message)
    except DecodeError as error:
        raise StatusError(Code.INTERNAL, f"the request does not parse: {error}") from None


def check_request_headers(fields: Mapping[bytes, bytes]) -> None:
    """Refuses what is not gRPC, or is compressed in a way that we cannot undo."""
    if fields.get(b":method") != b"POST":
        raise NotGrpcError(b"405", "a gRPC request has the method POST")
    if not fields.get(b"content-type", b"").startswith(b"application/grpc"):
        raise NotGrpcError(b"415", "a gRPC request has the content-type application/grpc")
    encoding = fields.get(b"grpc-encoding", b"identity")
    if encoding != b"identity" and encoding not in _ZLIB_WINDOW_BITS:
        details = f"grpc-encoding {show(encoding)} is not supported"
        raise StatusError(Code.UNIMPLEMENTED, details, [ACCEPT_ENCODING])


class NotGrpcError(StatusError):
    """Also sets an HTTP status, so that a plain HTTP client does not take it for success."""

    def __init__(self, http_status: bytes, details: str) -> None:
        super().__init__(Code.INTERNAL, details)
        self.headers = [(b":status", http_status)]


def parse_timeout(value: bytes) -> float:
    """Turns a grpc-timeout header into seconds."""
    # A busy sidecar does this for every read, and compiled, the loop is far faster than int().
    digits, number, at = len(value) - 1, 0, 0
    if 0 < digits <= _MAX_TIMEOUT_DIGITS:
        while at < digits and 0 <= (digit := value[at] - _ZERO) <= 9:
            number, at = number * 10 + digit, at + 1
        if at == digits and (unit := _SECONDS_PER_UNIT.get(value[at])) is not None:
            return number * unit
    raise StatusError(Code.INTERNAL, f"grpc-timeout {show(value)} is malformed")


def show(value: bytes) -> str:
    """Quotes a client's bytes for an error message."""
    return repr(value.decode(errors="replace"))


class MessageReader:
    """Cuts one stream's bytes into messages, wherever its DATA frames happen to end."""

    __slots__ = ("_encoding", "buffer", "max_bytes")

    def __init__(self, encoding: bytes | None, max_bytes: int) -> None:
        self.buffer = bytearray()
        self._encoding = encoding
        self.max_bytes = max_bytes

    def __len__(self) -> int:
        return len(self.buffer)

    def feed(self, data: bytes) -> None:
        self.buffer += data

    def message_bytes(self) -> int:
        """The size of the message under way, or 0 until its prefix is whole."""
        if len(self.buffer) < PREFIX_BYTES:
            return 0
        return PREFIX_BYTES + int(PREFIX.unpack_from(self.buffer)[1])

    def has_message(self) -> bool:
        """Judges the next message by its prefix alone, so that a refusal needs no more bytes."""
        if len(self.buffer) < PREFIX_BYTES:
            return False
        compressed, length = PREFIX.unpack_from(self.buffer)
        if compressed > 1:
            raise StatusError(Code.INTERNAL, f"a message's compressed flag is {compressed}")
        if length > self.max_bytes:
            raise self._too_large(f"a message of {length} bytes")
        return len(self.buffer) >= PREFIX_BYTES + int(length)

    def take(self) -> bytes:
        return self.take_framed()[PREFIX_BYTES:]

    def take_framed(self) -> bytes:
        """Removes the message that `has_message` found. Only now is it decompressed."""
        end = self.message_bytes()
        framed = bytes(memoryview(self.buffer)[:end])
        del self.buffer[:end]
        return frame(self._decompress(framed[PREFIX_BYTES:])) if framed[0] else framed

    def _decompress(self, message: bytes) -> bytes:
        window_bits = _ZLIB_WINDOW_BITS.get(self._encoding or b"")
        if window_bits is None:
            raise StatusError(Code.INTERNAL, "a compressed message needs a grpc-encoding")
        inflater = zlib.decompressobj(window_bits)
        try:
            plain = inflater.decompress(message, self.max_bytes + 1)
        except zlib.error as error:
            raise StatusError(Code.INTERNAL, f"a compressed message is damaged: {error}") from None
        if len(plain) > self.max_bytes:
            raise self._too_large("a decompressed message")
        if not inflater.eof or inflater.unused_data:
            raise StatusError(Code.INTERNAL, "a compressed message has the wrong length")
        return plain

    def _too_large(self, what: str) -> StatusError:
        details = f"{what} is larger than the limit of {self.max_bytes} bytes"
        details += " (limits.max_message_bytes)"
        return StatusError(Code.RESOURCE_EXHAUSTED, details)
