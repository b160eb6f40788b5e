"""gRPC messages as bytes: their prefix, a stream of them, and reads and their results."""

import math
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from pannier.v1 import cache_pb2 as pb

PREFIX = struct.Struct(">BI")  # whether the message is compressed, and its length
PREFIX_BYTES = PREFIX.size
ID = struct.Struct("<I")
_MAX_TIMEOUT_MS = 2**32 - 1
_parse_results: Callable[[Any], pb.GetManyResponse] = pb.GetManyResponse.FromString
_RESULT_TAG = pb.GetManyResponse.RESULTS_FIELD_NUMBER << 3 | 2
# A field's tag and its length have no more.
_FIELD_HEADER_BYTES = 11
# This much stays in the processor's cache while it is joined and parsed.
_RUN_BYTES = 128 << 10
# Twice the default limits.max_message_bytes.
_FREED_BYTES = 8 << 20


def frame(message: bytes) -> bytes:
    return PREFIX.pack(0, len(message)) + message


@lru_cache(maxsize=1024)
def around_read(request_bytes: int, timeout: float | None, trace_bytes: int) -> tuple[bytes, bytes]:
    """A message with one read is: the first of these, the read's id, the second, its GetRequest.

    Its `traceparent` field may follow, in `trace_bytes`.
    """
    timeout_ms = 0
    if timeout is not None and timeout * 1000 < _MAX_TIMEOUT_MS:
        timeout_ms = max(math.ceil(timeout * 1000), 1)
    read = pb.StreamRead(id=1, timeout_ms=timeout_ms).SerializeToString()
    read += _field_header(pb.StreamRead.REQUEST_FIELD_NUMBER, request_bytes)
    read_bytes = len(read) + request_bytes + trace_bytes
    header = _field_header(pb.GetStreamRequest.READS_FIELD_NUMBER, read_bytes)
    prefix = PREFIX.pack(0, len(header) + read_bytes)
    # The id is the first field, after its tag of one byte.
    return prefix + header + read[:1], read[1 + ID.size :]


def _field_header(number: int, size: int) -> bytes:
    """A size is written as any number is, so only the tag differs from a number's field."""
    return bytes([number << 3 | 2]) + pb.StreamRead(timeout_ms=size).SerializeToString()[1:]


class MessageReader:
    """Cuts a stream into messages, wherever its frames happen to end."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._missing_bytes = 0  # of the message under way, as far as is known

    def feed(self, data: bytes) -> list[memoryview]:
        if self._chunks:
            self._chunks.append(data)
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return []
            data, self._chunks = b"".join(self._chunks), []
        view, size = memoryview(data), len(data)
        if size >= PREFIX_BYTES and PREFIX.unpack_from(data)[1] == size - PREFIX_BYTES:
            return [view[PREFIX_BYTES:]]
        start, messages = 0, []
        while start < size:
            end = start + PREFIX_BYTES
            if end <= size:
                end += PREFIX.unpack_from(data, start)[1]
            if end > size:
                self._chunks, self._missing_bytes = [data[start:]], end - size
                break
            messages.append(view[start + PREFIX_BYTES : end])
            start = end
        return messages


class ResultReader:
    """Parses a GetManyResponse as it arrives, so that little is left to do after its last byte.

    Any run of its fields is a GetManyResponse too.
    """

    def __init__(self) -> None:
        self._results: list[pb.GetResponse] = []
        self._chunks: list[bytes | memoryview] = []
        self._start = PREFIX_BYTES  # of the first field, in the chunks
        self._missing_bytes = _RUN_BYTES  # before the next run is parsed

    def feed(self, data: bytes) -> None:
        self._chunks.append(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes <= 0:
            view = memoryview(b"".join(self._chunks))
            _keep_free_memory()
            end, next_end = _end_of_results(view, self._start)
            self._results += _parse_results(view[self._start : end]).results[:]
            self._chunks, self._start = [view[end:]], 0
            self._missing_bytes = max(next_end - len(view), _RUN_BYTES)

    def finish(self) -> list[pb.GetResponse]:
        rest = memoryview(b"".join(self._chunks))[self._start :]
        return self._results + _parse_results(rest).results[:]


@cache
def _keep_free_memory() -> None:
    """Has malloc keep enough free memory for the largest reply, and for its values.

    It would otherwise return their pages after each call, and faulting them in again takes longer
    than the call. glibc keeps twice the largest block that was ever freed: see mallopt(3).
    """
    bytes(_FREED_BYTES)


def _end_of_results(data: memoryview, end: int) -> tuple[int, int]:
    """Where the whole results from `end` on stop, and where the next one does, if that is known."""
    while end + _FIELD_HEADER_BYTES <= len(data) and data[end] == _RESULT_TAG:
        # A length has seven bits in each byte, and the top bit is set in all but the last.
        at, size, shift = end + 1, 0, 0
        while data[at] > 127:
            at, size, shift = at + 1, size | (data[at] & 127) << shift, shift + 7
        if (next_end := at + 1 + (size | data[at] << shift)) > len(data):
            return end, next_end
        end = next_end
    return end, 0
