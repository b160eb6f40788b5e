"""Answers as protobuf bytes.

An entry keeps its hit's reply ready to send, with the tier as its last byte. Any other reply is
those bytes with the differing fields appended: in protobuf, the last value of a field wins.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import NO_ROOM, STOPPING, Answer, CacheError, Code, Served
from pannier_sidecar.cache.validity import Trust
from pannier_sidecar.rpc.transport import PREFIX_BYTES, frame


def _fields(**fields: object) -> bytes:
    return pb.GetResponse(**fields).SerializeToString()  # type: ignore[arg-type]


_TIERS: Final = {Served.L1: pb.TIER_L1, Served.L2: pb.TIER_L2, Served.ORIGIN: pb.TIER_ORIGIN}
TIER_BYTES: Final = {served: bytes([tier]) for served, tier in _TIERS.items()}
_L1_FIELD: Final = _fields(tier=pb.TIER_L1)
_NOT_FOUND_FIELD: Final = _fields(outcome=pb.OUTCOME_NOT_FOUND)
# A Set as of 1 is always refused, so the caller cannot overwrite a value that the miss did not see.
_UNSURE_FIELDS: Final = _fields(unsure=True, as_of=1)
_OUTCOME_FIELDS: Final = {
    Served.MISS: _fields(outcome=pb.OUTCOME_MISS),
    Served.LOADING: _fields(outcome=pb.OUTCOME_LOADING),
}


@lru_cache(maxsize=4096)
def _before_value(size: int, tail_size: int) -> bytes:
    """A hit's prefix and fields, up to a value of this size."""
    header = field_header(pb.GetResponse.VALUE_FIELD_NUMBER, size)
    fields = _fields(outcome=pb.OUTCOME_FOUND) + header
    return b"\0" + (len(fields) + size + tail_size).to_bytes(PREFIX_BYTES - 1) + fields


def encode_hit(value: bytes | None, version: int) -> bytes:
    """Returns a hit's whole reply.

    It does not put the value in a message, which would copy it twice more.
    """
    tail = _fields(version=version) + _L1_FIELD if version else _L1_FIELD
    if value is None:
        return frame(_NOT_FOUND_FIELD + tail)
    return b"".join((_before_value(len(value), len(tail)), value, tail))


def version_of(hit: bytes) -> int:
    return pb.GetResponse.FromString(hit[PREFIX_BYTES:]).version


def value_of(hit: bytes) -> bytes:
    return pb.GetResponse.FromString(hit[PREFIX_BYTES:]).value


def failure_of(error: CacheError) -> pb.Failure:
    return pb.Failure(code=error.code, message=error.message)


def encode_answer(answer: Answer, lease_ttl: float, trust: Trust) -> bytes:
    """Encodes a GetResponse. With no prefix. The answer is not a failure."""
    if answer.entry is None:
        encoded = _OUTCOME_FIELDS[answer.served]
        moments = {"as_of": trust.as_of, "missed_at": trust.missed_at}
        encoded += _UNSURE_FIELDS if answer.unsure else _fields(**moments)
    else:
        encoded = answer.entry.reply[PREFIX_BYTES:-1] + TIER_BYTES[answer.served]
    if answer.lease:
        encoded += _fields(lease=answer.lease, lease_ttl_ms=int(lease_ttl * 1000))
    return encoded + _fields(stale=True) if answer.stale else encoded


def field_header(number: int, size: int) -> bytes:
    """What comes before that many bytes in a length-delimited field."""
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


@lru_cache(maxsize=4096)
def result_header(size: int) -> bytes:
    """What makes a GetResponse of this size one of a GetManyResponse's results."""
    return field_header(pb.GetManyResponse.RESULTS_FIELD_NUMBER, size)


def failed_result(error: CacheError) -> bytes:
    return NO_ROOM_RESULT if error is NO_ROOM.error else _failed_result(error.code, error.message)


@lru_cache
def _failed_result(code: Code, message: str, did_not_fit: bool = False) -> bytes:
    """Thousands of a call's keys may fail alike."""
    failure = pb.Failure(code=code, message=message, did_not_fit=did_not_fit)
    failure.is_stopping = (code, message) == (STOPPING.code, STOPPING.message)
    return _fields(outcome=pb.OUTCOME_FAILED, failure=failure)


assert NO_ROOM.error is not None
NO_ROOM_RESULT: Final = _failed_result(NO_ROOM.error.code, NO_ROOM.error.message, did_not_fit=True)


def join_results(results: Sequence[bytes | memoryview]) -> bytes:
    """A GetManyResponse or a SetManyResponse, with its prefix."""
    parts: list[bytes | memoryview] = [b""] * (2 * len(results) + 1)
    parts[1::2], parts[2::2] = map(result_header, map(len, results)), results
    parts[0] = b"\0" + sum(map(len, parts)).to_bytes(PREFIX_BYTES - 1)
    return b"".join(parts)


def fit(results: Sequence[bytes | memoryview], max_bytes: int) -> list[bytes | memoryview]:
    """Replaces the results that would take the reply past its limit."""
    sizes = [len(result_header(len(result))) + len(result) for result in results]
    least = len(result_header(len(NO_ROOM_RESULT))) + len(NO_ROOM_RESULT)
    room = max_bytes - sum(min(size, least) for size in sizes)
    fitted = []
    for result, size in zip(results, sizes, strict=True):
        extra = max(size - least, 0)
        fitted.append(result if extra <= max(room, 0) else NO_ROOM_RESULT)
        room -= extra if extra <= room else 0
    return fitted
