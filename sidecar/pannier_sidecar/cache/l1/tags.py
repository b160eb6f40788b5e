"""Lets a hit see, with a few comparisons, that none of its entry's tags has been invalidated.

Tags are hashed into buckets. An invalidation stamps its tags' buckets with the next tick of a
clock, and an entry notes the tick at which it was last known to be valid. So only an entry with a
bucket that was stamped later has to be revalidated.
"""

from array import array
from collections.abc import Sequence

from pannier_sidecar.cache.model import ANY_TAG

NO_TAG_BUCKET = 0
"""It is never stamped."""
_ANY_TAG_BUCKET = 1
"""Every invalidation stamps it."""
_BUCKETS = 1 << 15
_BUCKETS_PER_ENTRY = 3


def buckets_of(tags: Sequence[str]) -> list[int]:
    """The three buckets that an entry keeps. If it has more tags, the last stands for any tag."""
    buckets = [_bucket_of(tag) for tag in tags[:_BUCKETS_PER_ENTRY]]
    if len(tags) > _BUCKETS_PER_ENTRY:
        buckets[-1] = _ANY_TAG_BUCKET
    return buckets + [NO_TAG_BUCKET] * (_BUCKETS_PER_ENTRY - len(buckets))


class TagStamps:
    def __init__(self) -> None:
        self.tick = 0
        self.by_bucket = array("Q", bytes(8 * _BUCKETS))

    def stamp(self, tags: Sequence[str]) -> list[int]:
        """Stamps the tags' buckets as changed. Returns the buckets that were stamped."""
        self.tick += 1
        buckets = [_ANY_TAG_BUCKET, *map(_bucket_of, tags)]
        for bucket in buckets:
            self.by_bucket[bucket] = self.tick
        return buckets


def _bucket_of(tag: str) -> int:
    return _ANY_TAG_BUCKET if tag == ANY_TAG else 2 + hash(tag) % (_BUCKETS - 2)
