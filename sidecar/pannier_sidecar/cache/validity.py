"""What this sidecar knows of invalidations, and so which values it may believe."""

import asyncio
import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from sys import maxsize
from typing import Final, NamedTuple

from mypy_extensions import i64, mypyc_attr
from rbloom import Bloom

from pannier_sidecar.cache.history import ITEMS_PER_PRUNE, BoundedMap, Budget, ExpiringMap
from pannier_sidecar.cache.model import ANY_TAG, NEVER, Entry
from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation, Origin
from pannier_sidecar.config.namespace_settings import BloomSettings

# Until when what this sidecar has heard of the fleet's invalidations is known to be enough.


class Trust:
    __slots__ = (
        "delay",
        "oldest_mark",
        "position",
        "read_at",
        "regained_at",
        "remembers_from",
        "until",
    )

    def __init__(self, delay: float) -> None:
        self.delay = delay
        self.position = 0
        """The newest log position that is known to exist."""
        self.read_at = 0
        """Redis's clock at the last read of values. Positions follow that clock."""
        self.remembers_from = 0
        """This sidecar knows nothing of the keys that were invalidated up to this position."""
        self.oldest_mark = maxsize
        """Redis still has the tag marks from this position on, since some entry may need them."""
        self.until = NEVER
        """Before this time, every invalidation older than `delay` has been applied."""
        self.regained_at = NEVER
        """When Redis could last be asked again, after a time in which it could not."""

    @property
    def as_of(self) -> int:
        """The present moment, as clients pass it back. To them, 0 means that there is none."""
        return max(self.position, 1)

    @property
    def missed_at(self) -> int:
        """A miss's moment, which is after every delete before the read, heard of or not."""
        return max(self.as_of, self.read_at)

    def confirmed_until(self, entry: Entry) -> float:
        # An invalidation that a load missed is younger than the load.
        return max(self.until, entry.loaded_at + self.delay)


# The check against tag and namespace invalidations that every entry passes, in any tier.
#
# An entry carries the log position that its loader knew when the load began. A mark is the position
# of the last invalidation of a tag or a namespace. The entry is dead if a mark that concerns it is
# later. Invalidating is therefore one write, however many entries it reaches.
#
# Tag marks cannot be kept for ever. The floor stands in for those that were forgotten, and ends
# every tagged entry that is older. A copy is then loaded again. An original cannot be, so its tags
# are checked once more, and it gets a position after the floor if none of them has ended it. That
# check uses Redis's marks. With no Redis, it is made on all of L1 before a mark is forgotten.


@dataclass(slots=True)
class MarksSnapshot:
    """One namespace's marks as Redis has them."""

    tags: list[tuple[str, int]]
    """Oldest first."""
    copies: int = 0
    originals: int = 0
    tag_floor: int = 0


class TagCheck(NamedTuple):
    """What Redis's marks said of some tags."""

    tags: tuple[str, ...]
    alive_from: int
    """The least position of an original with these tags that none of them has ended."""
    position: int
    """The log position that was known when Redis was asked."""


class Marks:
    """One namespace's invalidations by tag and of everything."""

    def __init__(self, max_tags: int, budget: Budget) -> None:
        self.changes = 0
        """Grows whenever an entry that was alive may have died."""
        self.copies = 0
        """The namespace's mark for copies."""
        self.originals = 0
        """Its mark for originals, which some invalidations spare. It is never after `copies`."""
        self.tag_floor = 0
        self.latest_tag = 0
        self.check_originals: Callable[[], None] | None = None
        """With no Redis: called before a mark is forgotten early."""
        self._checked_until = 0
        self._max_tags = max_tags
        self._tags = BoundedMap[tuple[int, float]](budget, self._raise_floor)
        # An invalidation that is not logged yet has no position, so it is marked with its time.
        self._pending_copies: float | None = None
        self._pending_originals: float | None = None
        self._pending_tags: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._tags.items) + len(self._pending_tags)

    def kills(self, entry: Entry) -> bool:
        return self.kills_load(entry.tags, entry.position, entry.loaded_at, entry.is_original)

    def kills_load(
        self, tags: Sequence[str], position: int, began_at: float, is_original: bool = False
    ) -> bool:
        """Whether a value with these tags is dead, if its load began at that position and time."""
        if position < (self.originals if is_original else self.copies):
            return True
        pending = self._pending_originals if is_original else self._pending_copies
        if pending is not None and began_at <= pending:
            return True
        if tags and position < self.tag_floor:
            return True
        for tag in tags:
            if tag == ANY_TAG and (position < self.latest_tag or self._pending_tags):
                return True
            if (mark := self._tags.items.get(tag)) and position < mark[0]:
                return True
            if (marked_at := self._pending_tags.get(tag)) is not None and began_at <= marked_at:
                return True
        return False

    def alive_from(self, tags: Sequence[str], *, is_original: bool) -> int:
        """The least position of a value with these tags that no remembered mark kills.

        For an original it leaves the floor out, so Redis must be asked about the tags too.
        """
        known = self._tags.items
        marks = [known.get(tag, (0,))[0] if tag != ANY_TAG else self.latest_tag for tag in tags]
        if is_original:
            return max([self.originals, *marks])
        return max(self.copies, self.tag_floor if tags else 0, *marks)

    def settles(self, entry: Entry, check: TagCheck | None) -> bool:
        """Whether `kills` is right about a value from Redis, once `check` has been applied to it.

        If not, it is an original from before the floor, and Redis must be asked about its tags.
        """
        if entry.position >= self.tag_floor or not (entry.tags and entry.is_original):
            return True
        if entry.position < self.alive_from(entry.tags, is_original=True):
            return True
        if check is None or check.tags != entry.tags or check.position < self.tag_floor:
            return False
        if entry.position >= check.alive_from:
            entry.position = check.position
        return True

    def begin(self, invalidation: Invalidation, now: float) -> None:
        if invalidation.all:
            self._pending_copies = now
            if invalidation.spared_from != COPIES_ONLY:
                self._pending_originals = now
        self._pending_tags.update(dict.fromkeys(invalidation.tags, now))
        self.changes += 1

    def settle(self, invalidation: Invalidation, begun_by: float) -> None:
        """Ends what `begin` started, unless it has been started again since `begun_by`."""
        if invalidation.all and (self._pending_copies or NEVER) <= begun_by:
            self._pending_copies = None
        reaches_originals = invalidation.all and invalidation.spared_from != COPIES_ONLY
        if reaches_originals and (self._pending_originals or NEVER) <= begun_by:
            self._pending_originals = None
        covers_tags = invalidation.all and not invalidation.spared_from
        for tag in list(self._pending_tags) if covers_tags else invalidation.tags:
            if self._pending_tags.get(tag, NEVER) <= begun_by:
                self._pending_tags.pop(tag, None)

    def mark_everything(self, position: int, spared_from: int) -> bool:
        """Marks the whole namespace as invalidated at this position.

        Returns whether the mark is new.
        """
        originals = min(spared_from or position, position)
        if position <= self.copies and originals <= self.originals:
            return False
        self.copies, self.originals = max(self.copies, position), max(self.originals, originals)
        self.changes += 1
        return True

    def mark_tags(self, tags: Iterable[str], position: int, now: float) -> list[str]:
        """Marks the tags as invalidated at this position. Returns the tags whose marks are new."""
        marked = [tag for tag in tags if self._tags.items.get(tag, (0,))[0] < position]
        for tag in marked:
            self._tags.put(tag, (position, now))
        if marked:
            self.latest_tag = max(self.latest_tag, position)
            self.changes += 1
            self._forget_excess()
        return marked

    def restart(self, snapshot: MarksSnapshot, now: float) -> None:
        """Starts over from another history. What is pending stays so."""
        self.copies, self.originals = snapshot.copies, snapshot.originals
        self.tag_floor = snapshot.tag_floor
        self.latest_tag = max(self.tag_floor, snapshot.tags[-1][1] if snapshot.tags else 0)
        self.changes += 1
        self._tags.clear()
        for tag, position in snapshot.tags:
            self._tags.put(tag, (position, now))
        self._forget_excess()

    def prune(self, before: float, below: int, most: int) -> bool:
        """Forgets marks from before both a time and a position. Returns whether more are due."""
        for _ in range(most):
            position, marked_at = self._tags.oldest() or (0, before)
            if marked_at >= before or position >= below:
                return False
            # Whatever is older than this mark has expired, or was given a later position by Touch.
            self._checked_until = max(self._checked_until, position)
            self._tags.forget_oldest()
        return True

    def _forget_excess(self) -> None:
        while len(self._tags.items) > self._max_tags:
            self._tags.forget_oldest()

    def _raise_floor(self, _: str, mark: tuple[int, float]) -> None:
        if mark[0] > self._checked_until and self.check_originals is not None:
            self.check_originals()
            self._checked_until = self.latest_tag
        self.tag_floor = max(self.tag_floor, mark[0])


# What changed lately, so that a writer cannot store a value that it read before the change.
#
# 1. A reader misses, and reads v1 from its database.
# 2. A writer commits v2 and invalidates the key.
# 3. The reader sets v1.
#
# A write that says as of which log position it read is refused if its key has changed since. A
# write that does not say is refused for `set_hold_off` after any Invalidate that covers it.
#
# An original that answers a miss is refused only if the key is known to have been deleted since.


# For how long a change is remembered by its key's name, at least.
MIN_MEMORY_SECONDS: Final = 10.0
# A miss counts for a minute. This leaves time for the write to arrive.
DELETE_MEMORY_SECONDS: Final = 75.0
# 4 MiB. Another key's change is taken for a key's own once in 200 times after 20,000 changes.
SLOT_BITS: Final = 19
_SLOT_MASK: Final = (1 << SLOT_BITS) - 1


class OlderChanges:
    """For any key of any namespace, a position that is no earlier than its last forgotten change.

    It is a count-min sketch that keeps maxima. A change raises two slots, and the lower of a key's
    two is too late only if later changes of other keys have raised both.
    """

    def __init__(self) -> None:
        # Pages take no memory until they are written.
        self._slots = memoryview(mmap.mmap(-1, 8 << SLOT_BITS, mmap.MAP_PRIVATE)).cast("q")

    def note(self, namespace: str, key: str, position: int) -> None:
        code: i64 = hash((namespace, key))
        slots = self._slots
        for slot in (code & _SLOT_MASK, code >> SLOT_BITS & _SLOT_MASK):
            if slots[slot] < position:
                slots[slot] = position

    def last_change(self, namespace: str, key: str) -> int:
        code: i64 = hash((namespace, key))
        slots = self._slots
        return min(slots[code & _SLOT_MASK], slots[code >> SLOT_BITS & _SLOT_MASK])


# There are many, and the collector need not walk them.
@mypyc_attr(acyclic=True)
class KeyChange:
    __slots__ = ("at", "holds_off_until", "min_version", "position")

    def __init__(self, position: int, at: float, holds_off_until: float, min_version: int) -> None:
        self.position = position
        self.at = at
        self.holds_off_until = holds_off_until
        self.min_version = min_version
        """The last Invalidate's `min_version`, or 0. A value that meets it is known to be new."""


_UNCHANGED: Final = KeyChange(0, NEVER, NEVER, 0)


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
        self._unanswered_sets = ExpiringMap[int](DELETE_MEMORY_SECONDS, budget)
        """The position of each key's last invalidation with `set_may_land`."""

    def note(self, invalidation: Invalidation, position: int, at: float) -> None:
        keys, holds_off = self._keys, invalidation.holds_off_sets
        until = at + self.hold_off if holds_off else NEVER
        for key in invalidation.keys:
            last = keys.items.get(key, _UNCHANGED)
            min_version = invalidation.min_versions.get(key, 0) if holds_off else last.min_version
            held_until, latest = max(until, last.holds_off_until), max(position, last.position)
            keys.put(key, KeyChange(latest, at, held_until, min_version))
        if holds_off and invalidation.spared_from != COPIES_ONLY:
            # An invalidation that is repeated after a failover counts from its first position.
            first = invalidation.spared_from or position
            for key in invalidation.keys:
                self._deletes.set(key, max(first, self._deletes.get(key, 0, at)), at)
        if invalidation.set_may_land:
            for key in invalidation.keys:
                self._unanswered_sets.set(key, max(position, self.copies_from(key, at)), at)
        if invalidation.all:
            self._all_held_until = max(self._all_held_until, until)
        elif invalidation.tags:
            self._tags_held_until.ttl = self.hold_off
            for tag in invalidation.tags:
                self._tags_held_until.set(tag, until, at)

    def last_change(self, key: str) -> int:
        """The position of the key's last change, or a later one.

        No change of the key that this sidecar has heard is later than this position.
        """
        if (change := self._keys.items.get(key)) is not None:
            return change.position
        return self._older.last_change(self._namespace, key)

    def last_delete(self, key: str, now: float) -> int:
        """The position of the key's last Invalidate or Delete, or 0 if none is remembered."""
        return self._deletes.get(key, 0, now)

    def copies_from(self, key: str, now: float) -> int:
        """The position from which the key's copies in Redis count, or 0 if all do.

        An earlier one may be from a Set that landed late, on a shard that had evicted the key.
        """
        return self._unanswered_sets.get(key, 0, now)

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
        of_tags = [self._tags_held_until.get(tag, NEVER, now) for tag in tags]
        change = self._keys.items.get(key, _UNCHANGED)
        return max(change.holds_off_until, self._all_held_until, *of_tags)

    def prune(self, now: float) -> bool:
        """Forgets some of what has run out. Returns whether more is due."""
        is_due = self._tags_held_until.prune(now) | self._deletes.prune(now)
        is_due |= self._unanswered_sets.prune(now)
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


# The versions that keys are known to have reached, which no invalidation makes anyone forget.
#
# Redis keeps them too, in each key's hash, but it may evict that.


class Versions:
    def __init__(self, ttl: float, budget: Budget) -> None:
        self.required = ExpiringMap[int](ttl, budget)
        """From an Invalidate's `min_versions`. A record with no version does not meet one."""
        self.seen = ExpiringMap[int](ttl, budget)
        """From Sets and loads. They say nothing of a record with no version, such as a deletion."""
        self.cached = ExpiringMap[int](0, budget)
        """With no Redis and no origin: each value's own, for as long as the value would last."""

    def resize(self, ttl: float) -> None:
        self.required.ttl = self.seen.ttl = ttl

    def require(self, key: str, version: int, now: float) -> None:
        if version >= self.required.get(key, 1, now):
            self.required.set(key, version, now)

    def see(self, key: str, version: int, now: float) -> None:
        if version >= self.seen.get(key, 1, now):
            self.seen.set(key, version, now)

    def see_cached(self, key: str, version: int, fresh_until: float) -> None:
        self.cached.set(key, version, fresh_until)

    def outlive_values(self, keys: Sequence[str], now: float) -> None:
        """The keys' values have gone. Their versions are remembered for the usual time from now."""
        for key in keys if self.cached.items else ():
            self.see(key, self.cached.get(key, 0, now), now)
            self.cached.discard(key)

    def is_outdated(self, key: str, version: int, now: float) -> bool:
        required = self.required.get(key, 0, now)
        return version < required or 0 < version < self.seen.get(key, 0, now)

    def prune(self, now: float) -> bool:
        """Forgets some of what has run out. Returns whether more is due."""
        return self.required.prune(now) | self.seen.prune(now) | self.cached.prune(now)


# A Bloom filter of the keys that exist, so that made-up keys never reach Redis or the origin.
#
# A key that is not in the filter is like a cached "not found" whose load was the listing, and it
# passes the same validity check. An invalidated key may have been created, so it joins the filter.


class KnownKeys:
    def __init__(self, settings: BloomSettings) -> None:
        self.settings = settings
        self.listed_at = 0.0
        self.position = 0
        """The log position that was known when the listing began."""
        self.was_discarded = asyncio.Event()
        self._filter: Bloom | None = None
        self._next_filter: Bloom | None = None

    def lacks(self, key: str) -> bool:
        return self._filter is not None and key not in self._filter

    def add(self, keys: Sequence[str]) -> None:
        for bloom in (self._filter, self._next_filter):
            if bloom is not None:
                bloom.update(keys)

    def discard(self) -> None:
        """Stops trusting the list of known keys.

        Any key may have been created. That spoils a listing under way too.
        """
        self._filter = self._next_filter = None
        self.was_discarded.set()

    async def rebuild(self, origin: Origin, position: int, now: float) -> int:
        """Makes the list anew from the origin's. Returns how many keys were listed."""
        self.was_discarded.clear()
        self._next_filter = bloom = Bloom(self.settings.capacity, self.settings.error_rate)
        count = 0

        async def add_page(page: list[str]) -> None:
            nonlocal count
            bloom.update(page)
            count += len(page)
            # Pages that are already buffered must not hold up the loop.
            await asyncio.sleep(0)

        try:
            await origin.list_keys(add_page)
            if self._next_filter is bloom:
                self._filter, self.position, self.listed_at = bloom, position, now
            return count
        finally:
            self._next_filter = None
