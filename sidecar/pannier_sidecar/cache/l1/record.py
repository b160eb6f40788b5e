"""An entry as bytes: a header, the key, the reply and the tags."""

import marshal
import struct
from mmap import mmap
from typing import Any, Final

from pannier_sidecar.cache.l1.tags import buckets_of
from pannier_sidecar.cache.model import NEVER, Entry

VALIDITY: Final = struct.Struct("=dQ")
"""Until when the record may answer a hit, and the tick at which its tags were last checked."""
HIT_FIELDS: Final = struct.Struct(VALIDITY.format + "IIHHH")
"""Its validity, where the key and the reply end, and its tags' buckets."""
_HEADER: Final = struct.Struct(HIT_FIELDS.format + "I?qqdfddB")
KEY_START: Final = _HEADER.size
_NO_BUCKETS: Final = buckets_of(())
# The header's flags. An entry has a `loaded_at` or a `dated_at`, so they share one field.
_MUST_REVALIDATE: Final = 1
_IS_DATED: Final = 2


def pack(key: bytes, entry: Entry, serve_until: float, tick: int) -> bytes:
    tags, (first, second, third) = b"", _NO_BUCKETS
    if entry.tags:
        tags, (first, second, third) = marshal.dumps(entry.tags), buckets_of(entry.tags)
    key_end = KEY_START + len(key)
    reply_end = key_end + len(entry.reply)
    is_dated = entry.loaded_at == NEVER
    header = _HEADER.pack(
        serve_until,
        tick,
        key_end,
        reply_end,
        first,
        second,
        third,
        reply_end + len(tags),
        entry.found,
        entry.load_id,
        entry.position,
        entry.dated_at if is_dated else entry.loaded_at,
        entry.load_seconds,
        entry.fresh_until,
        entry.recheck_at,
        (_MUST_REVALIDATE if entry.must_revalidate else 0) | (_IS_DATED if is_dated else 0),
    )
    return b"".join((header, key, entry.reply, tags))


def read_key(chunk: mmap, at: int) -> bytes:
    key_end: int = HIT_FIELDS.unpack_from(chunk, at)[2]
    return chunk[at + KEY_START : at + key_end]


def read_outline(chunk: mmap, at: int) -> tuple[Entry, int]:
    """The entry with an empty reply, so that no value is copied, and the record's size."""
    fields = _HEADER.unpack_from(chunk, at)
    reply_end, _, _, _, end, found = fields[3:9]
    tags = marshal.loads(chunk[at + reply_end : at + end]) if end > reply_end else ()
    return _entry(b"", found, tags, fields), end


def read_entry(chunk: mmap, at: int) -> Entry:
    fields = _HEADER.unpack_from(chunk, at)
    key_end, reply_end, _, _, _, end, found = fields[2:9]
    tags = marshal.loads(chunk[at + reply_end : at + end]) if end > reply_end else ()
    return _entry(chunk[at + key_end : at + reply_end], found, tags, fields)


def _entry(reply: bytes, found: bool, tags: tuple[str, ...], fields: tuple[Any, ...]) -> Entry:
    load_id, position, began_at, load_seconds, fresh_until, recheck_at = fields[9:15]
    flags: int = fields[15]
    return Entry(
        reply,
        found,
        tags,
        load_id,
        position,
        NEVER if flags & _IS_DATED else began_at,
        load_seconds,
        fresh_until,
        recheck_at,
        flags & _MUST_REVALIDATE != 0,
        began_at if flags & _IS_DATED else NEVER,
    )
