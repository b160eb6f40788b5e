"""Lets a hit see, with a few comparisons, that none of its entry's tags has been invalidated.

Tags are hashed into buckets. An invalidation gives its tags' buckets the next tick of a
clock, and an entry notes the tick at which it was last known to be valid. So only an entry with a
bucket with a later tick has to be revalidated.
"""

from array import array
from collections.abc import Sequence
from typing import Final

from pannier_sidecar.cache.model import ANY_TAG

NO_TAG_BUCKET: Final = 0
"""Its tick never changes."""
_ANY_TAG_BUCKET: Final = 1
"""Every invalidation advances it."""
_BUCKETS: Final = 1 << 15
_BUCKETS_PER_ENTRY: Final = 3


def buckets_of(tags: Sequence[str]) -> list[int]:
    """The three buckets that an entry keeps. If it has more tags, the last stands for any tag."""
    buckets = [_bucket_of(tag) for tag in tags[:_BUCKETS_PER_ENTRY]]
    if len(tags) > _BUCKETS_PER_ENTRY:
        buckets[-1] = _ANY_TAG_BUCKET
    return buckets + [NO_TAG_BUCKET] * (_BUCKETS_PER_ENTRY - len(buckets))


class TagTicks:
    def __init__(self) -> None:
        self.tick = 0
        self.by_bucket = array("Q", bytes(8 * _BUCKETS))

    def advance(self, tags: Sequence[str]) -> list[int]:
        """Gives the tags' buckets the next tick, and returns those buckets."""
        self.tick += 1
        buckets = [_ANY_TAG_BUCKET, *map(_bucket_of, tags)]
        for bucket in buckets:
            self.by_bucket[bucket] = self.tick
        return buckets


def _bucket_of(tag: str) -> int:
    return _ANY_TAG_BUCKET if tag == ANY_TAG else 2 + hash(tag) % (_BUCKETS - 2)
