"""Turns a record into bytes for Redis, and back: a header, the tags, the value and a checksum.

L2 and the write-behind queue each store a layout of their own, which is a `Codec`'s arguments.
"""

import struct
from collections.abc import Sequence
from typing import Any, Final
from zlib import crc32

from pannier_sidecar.cache.model import Record
from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.fleet.redis.keys import Keys

CHECKSUM_BYTES: Final = 4


class Codec:
    def __init__(self, number: int, header: str, *, is_checksum_first: bool) -> None:
        """Describes one format of record.

        `header` is in struct's notation, from the format's number to the number of tags.
        """
        self._number = number
        self._header = struct.Struct(header)
        self._tag_length = struct.Struct(f"{header[0]}I")
        self._is_checksum_first = is_checksum_first

    def encode(
        self, fields: Sequence[object], tags: Sequence[str], value: bytes, name: bytes = b""
    ) -> bytes:
        """The checksum also covers `name`, so bytes that are read under another name fail it."""
        head = self._header.pack(self._number, *fields, len(tags))
        if tags:
            head += b"".join([self._tag_length.pack(len(t)) + t for t in map(str.encode, tags)])
        checksum = crc32(value, crc32(name + head)).to_bytes(CHECKSUM_BYTES)
        parts = (checksum, head, value) if self._is_checksum_first else (head, value, checksum)
        return b"".join(parts)

    def decode(
        self, data: bytes, name: bytes = b""
    ) -> tuple[tuple[Any, ...], tuple[str, ...], bytes] | None:
        """The whole header, the tags and the value. None if damaged or in another format."""
        if self._is_checksum_first:
            checksum, body = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
        else:
            body, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
        offset = self._header.size
        if len(body) < offset or body[0] != self._number:
            return None
        if crc32(body, crc32(name)) != int.from_bytes(checksum):
            return None
        header = self._header.unpack_from(body)
        if not header[-1]:
            return header, (), body[offset:]
        tags = []
        for _ in range(header[-1]):
            start = offset + self._tag_length.size
            offset = start + self._tag_length.unpack_from(body, offset)[0]
            tags.append(body[start:offset].decode())
        return header, tuple(tags), body[offset:]


# One namespace's records in Redis: their names, their fields and their bytes.
#
# A checksum over the record and the name that it was stored under turns damaged or misplaced bytes
# into a miss. So does a format that this version does not know.


# Format, state, version, load ID, position, load seconds, number of tags.
CODEC: Final = Codec(1, "<BBQQQfH", is_checksum_first=True)
# A record that must be revalidated and took no time to load is an original.
NOT_FOUND: Final = 0
FOUND: Final = 1
MUST_REVALIDATE: Final = 2


class Layout:
    """What one set of a namespace's settings means in Redis."""

    def __init__(self, namespace: str, settings: NamespaceSettings, keys: Keys) -> None:
        self.prefix = keys.values(namespace)
        self.schema = schema_of(settings)
        self.fields = f"1m{self.schema}", f"1v{self.schema}"
        self.has_originals = settings.origin is None
        self.lease_ms = int(settings.lease_ttl * 1000) + 1
        self.version_ms = int(settings.min_version_ttl * 1000)
        self.hold_off_ms = int(settings.hold_off * 1000)

    def checksum_prefix(self, epoch: str) -> str:
        """The start of a record's name in this epoch.

        With the key after it, this is the name that a record's checksum covers.
        """
        return f"{epoch} {len(self.schema)} {self.schema} {self.prefix}"

    def encode(
        self, epoch: str, key: str, record: Record, load_id: int, position: int, seconds: float
    ) -> bytes:
        state = MUST_REVALIDATE if record.must_revalidate else FOUND
        state = NOT_FOUND if record.value is None else state
        fields = state, record.version, load_id, position, record.load_seconds(seconds)
        name = (self.checksum_prefix(epoch) + key).encode()
        return CODEC.encode(fields, record.tags, record.value or b"", name)
