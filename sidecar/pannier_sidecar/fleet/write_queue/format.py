"""A queued write's bytes.

Unlike a cached record, a queued write is the only copy: every later release must read every format
that was ever written. Each format starts with its number and the version, which the scripts read.
"""

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.fleet.records import Codec

FORMAT = 1
# Format, version, TTL in seconds or 0, no_store, number of tags.
CODEC = Codec(FORMAT, ">BQd?I", is_checksum_first=False)


class Unreadable(CacheError):
    def __init__(self, why: str) -> None:
        super().__init__(Code.INTERNAL, f"the key's queued write {why}")


def encode(record: Record) -> bytes:
    assert record.value is not None, "a Set always has a value"
    fields = record.version, record.ttl or 0, record.no_store
    return CODEC.encode(fields, record.tags, record.value)


def decode(data: bytes) -> Record:
    if data and data[0] > FORMAT:
        raise Unreadable(f"has format {data[0]}, which needs a later release")
    if (decoded := CODEC.decode(data)) is None:
        raise Unreadable("is damaged")
    (_, version, ttl, no_store, _), tags, value = decoded
    return Record(value, version, tags, ttl or None, no_store=no_store)
