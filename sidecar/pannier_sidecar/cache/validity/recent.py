"""What changed lately, so that a writer cannot store a value that it read before the change.

1. A reader misses, and reads v1 from its database.
2. A writer commits v2 and invalidates the key.
3. The reader sets v1.

A write that says as of which log position it read is refused if its key has changed since. A write
that does not say is refused for `set_hold_off` after any Invalidate that covers it.

An original that answers a miss is refused only if the key is known to have been deleted since.
"""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

from pannier_sidecar.cache.fleet import COPIES_ONLY, Invalidation
from pannier_sidecar.cache.history import ITEMS_PER_PRUNE, BoundedMap, Budget, ExpiringMap
from pannier_sidecar.cache.model import NEVER

# For how long a change is remembered by its key's name, at least.
MIN_MEMORY_SECONDS = 10.0
# A miss counts for a minute. This leaves time for the write to arrive.
DELETE_MEMORY_SECONDS = 75.0
# 4 MiB. Another key's change is taken for a key's own once in 200 times after 20,000 changes.
SLOT_BITS = 19
_SLOT_MASK = (1 << SLOT_BITS) - 1


class OlderChanges:
    """For any key of any namespace, a position that is no earlier than its last forgotten change.

    It is a count-min sketch that keeps maxima. A change raises two slots, and the lower of a key's
    two is too late only if later changes of other keys have raised both.
    """

    def __init__(self) -> None:
        # Pages take no memory until they are written.
        self._slots = memoryview(mmap.mmap(-1, 8 << SLOT_BITS, mmap.MAP_PRIVATE)).cast("q")

    def note(self, namespace: str, key: str, position: int) -> None:
        code, slots = hash((namespace, key)), self._slots
        for slot in (code & _SLOT_MASK, code >> SLOT_BITS & _SLOT_MASK):
            if slots[slot] < position:
                slots[slot] = position

    def last_change(self, namespace: str, key: str) -> int:
        code, slots = hash((namespace, key)), self._slots
        return min(slots[code & _SLOT_MASK], slots[code >> SLOT_BITS & _SLOT_MASK])


class KeyChange(NamedTuple):
    position: int
    at: float
    holds_off_until: float
    min_version: int
    """The last Invalidate's `min_version`, or 0. A value that meets it is known to be new."""


_UNCHANGED = KeyChange(0, NEVER, NEVER, 0)


class RecentChanges:
    """A hold-off that is forgotten early counts against the whole namespace."""

    def __init__(self, namespace: str, hold_off: float, older: OlderChanges, budget: Budget):
        self._namespace = namespace
        self._older = older
        self.hold_off = hold_off
        self._keys = BoundedMap[KeyChange](budget, self._forget_key)
        self._tags_held_until = ExpiringMap[float](hold_off, budget, self._forget_tag)
        self._all_held_until = NEVER
        self._deletes = ExpiringMap[int](DELETE_MEMORY_SECONDS, budget)
        """The position of each key's last Invalidate or Delete."""

    def note(self, invalidation: Invalidation, position: int, at: float) -> None:
        keys, holds_off = self._keys, invalidation.holds_off_sets
        until = at + self.hold_off if holds_off else NEVER
        for key in invalidation.keys:
            last = keys.items.get(key, _UNCHANGED)
            min_version = invalidation.min_versions.get(key, 0) if holds_off else last.min_version
            held_until = until if until > last.holds_off_until else last.holds_off_until
            latest = position if position > last.position else last.position
            keys.put(key, KeyChange(latest, at, held_until, min_version))
        if holds_off and invalidation.spared_from != COPIES_ONLY:
            # An invalidation that is repeated after a failover counts from its first position.
            first = invalidation.spared_from or position
            for key in invalidation.keys:
                self._deletes.set(key, max(first, self._deletes.get(key, 0, at)), at)
        if invalidation.all:
            self._all_held_until = max(self._all_held_until, until)
        elif invalidation.tags:
            self._tags_held_until.ttl = self.hold_off
            for tag in invalidation.tags:
                self._tags_held_until.set(tag, until, at)

    def last_change(self, key: str) -> int:
        """No change of the key that this sidecar has heard is later than this position."""
        if (change := self._keys.items.get(key)) is not None:
            return change.position
        return self._older.last_change(self._namespace, key)

    def last_delete(self, key: str, now: float) -> int:
        """The position of the key's last Invalidate or Delete, or 0 if none is remembered."""
        return self._deletes.get(key, 0, now)

    def holds_off(self, key: str, tags: Sequence[str], version: int, now: float) -> bool:
        change = self._keys.items.get(key, _UNCHANGED)
        if now < change.holds_off_until and not 0 < change.min_version <= version:
            return True
        for tag in tags:
            if now < self._tags_held_until.get(tag, NEVER, now):
                return True
        return now < self._all_held_until

    def held_until(self, key: str, tags: Sequence[str], now: float) -> float:
        """Until when `holds_off` is true for a value with no version."""
        of_tags = (self._tags_held_until.get(tag, NEVER, now) for tag in tags)
        change = self._keys.items.get(key, _UNCHANGED)
        return max(change.holds_off_until, self._all_held_until, *of_tags)

    def prune(self, now: float) -> bool:
        """Returns whether more is due."""
        is_due = self._tags_held_until.prune(now) | self._deletes.prune(now)
        before = now - max(self.hold_off, MIN_MEMORY_SECONDS)
        for _ in range(ITEMS_PER_PRUNE):
            if (oldest := self._keys.oldest()) is None or oldest.at > before:
                return is_due
            self._keys.forget_oldest()
        return True

    def _forget_tag(self, _: str, held: tuple[float, float]) -> None:
        self._all_held_until = max(self._all_held_until, held[0])

    def _forget_key(self, key: str, change: KeyChange) -> None:
        self._older.note(self._namespace, key, change.position)
        self._all_held_until = max(self._all_held_until, change.holds_off_until)
