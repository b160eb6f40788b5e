"""Who stored a value, and by which kind of call. Both ride in its load ID, so they take no room.

From the highest bit down, an ID has a 1, the kind, the sidecar's tag and random bits. Release 0.2
reads such an ID like any other, and its own are never above 2**62, so they name nobody.
"""

from random import Random
from typing import Final
from zlib import crc32

# Stored values hold these numbers, so they never change. admin.proto's StoredBy has the same.
UNKNOWN: Final = 0
LOAD: Final = 1
BACKGROUND_LOAD: Final = 2
FILL: Final = 3
SET: Final = 4
SET_AS_OF: Final = 5
SET_THROUGH: Final = 6
SET_AUTHORITATIVE: Final = 7
ADD: Final = 8
INCREMENT: Final = 9

# A counter's ID is short enough for Redis to pack its hash, as fleet/lua/value.lua explains.
MAX_COUNTER_LOAD_ID: Final = 10**8 - 1

# These only have to tell apart one sidecar's loads of one key.
_RANDOM_BITS: Final = 36
_TAG_BITS: Final = 22
_KIND_SHIFT: Final = _RANDOM_BITS + _TAG_BITS
_KINDS: Final = 16
_SIGNED: Final = _KINDS << _KIND_SHIFT


class LoadIds:
    """Makes one sidecar's IDs."""

    def __init__(self, member: str, random: Random) -> None:
        self._tag = tag_of_member(member)
        own = _SIGNED | self._tag << _RANDOM_BITS
        self._heads = [own | kind << _KIND_SHIFT for kind in range(_KINDS)]
        self._random_bits = random.getrandbits

    def new(self, kind: int) -> int:
        return self._heads[kind] | self._random_bits(_RANDOM_BITS)

    def new_for_counter(self) -> int:
        return self._random_bits(_RANDOM_BITS) % MAX_COUNTER_LOAD_ID + 1

    def is_own(self, load_id: int) -> bool:
        return tag_of(load_id) == self._tag


def tag_of_member(member: str) -> int:
    return crc32(member.encode()) % (1 << _TAG_BITS)


def tag_of(load_id: int) -> int | None:
    """The tag of the sidecar that made the ID, if it has one."""
    return (load_id >> _RANDOM_BITS) % (1 << _TAG_BITS) if load_id > _SIGNED else None


def kind_of(load_id: int) -> int:
    if load_id > _SIGNED:
        return (load_id >> _KIND_SHIFT) % _KINDS
    return INCREMENT if 0 < load_id <= MAX_COUNTER_LOAD_ID else UNKNOWN
