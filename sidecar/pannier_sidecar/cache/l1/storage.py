"""Keeps the parts of L1 in step as entries come and go."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from random import random
from typing import Final

from mypy_extensions import i64

from pannier_sidecar.cache.l1.arena import Arena, cell_bytes
from pannier_sidecar.cache.l1.policy import Policy
from pannier_sidecar.cache.l1.slots import NONE, Expiry, Index, Slots
from pannier_sidecar.cache.l1.tags import TagTicks

ROW_BYTES: Final = 152
"""An entry's columns, bucket and history, with the 1/16 that a growing array keeps spare."""

_SLICE: Final = 128
"""Small entries that are freed in one go: about a millisecond."""
_BYTES_PER_STEP: Final = 16_384
"""Freeing this much of a large entry takes as long as freeing a small one."""
_MAX_TRIES_PER_DRAW: Final = 20
"""A table with a smaller share of L1 than one in this many gets a smaller sample."""


def weight_of(record_bytes: int) -> int:
    return cell_bytes(record_bytes) + ROW_BYTES


def reserve_of(max_bytes: int) -> int:
    """The bytes of L1 that are held in reserve.

    Kept from the policy, for hot replies and for large values whose room is still being made.
    """
    return min(max_bytes // 64, 4 << 20)


@dataclass(slots=True)
class Tally:
    entries: int = 0
    expired: int = 0


class Storage:
    """Entries belong to a generation: one table's entries between two flushes."""

    def __init__(self, max_bytes: int, max_entries: int | None) -> None:
        self._slots = Slots()
        self.index = Index(self._slots)
        self.arena = Arena(self._slots)
        self.policy = Policy(self._slots, max_bytes, max_entries)
        self.hot = HotReplies()
        self.tag_ticks = TagTicks()
        self.generations = self._slots.rings("Q")
        self.tallies: dict[int, Tally] = {}
        self.evictions = 0
        self.room_for_answered = 0
        """The bytes that the tables may still spend on noting the keys that they have answered."""
        self._expiry = Expiry(self._slots)
        self._numbers = count(1)
        self._flushed: list[int] = []
        self.resize(max_bytes, max_entries)

    def resize(self, max_bytes: int, max_entries: int | None) -> None:
        self.max_bytes = max_bytes
        self.hot.clear()
        self.hot.max_bytes = reserve_of(max_bytes)
        self.policy.resize(max_bytes - reserve_of(max_bytes), max_entries)

    def open_generation(self, tally: Tally) -> int:
        generation = next(self._numbers)
        self.tallies[generation] = tally
        return generation

    def scan(self, generation: int) -> Iterator[int]:
        """For each row, its slot if it is the generation's, or else NONE. L1 may change meanwhile.

        Shrinking moves entries only to lower slots, so going down misses none.
        """
        is_taken, labels = self._slots.is_taken, self.generations.labels
        for slot in range(self._slots.count, NONE, -1):
            yield slot if is_taken(slot) and labels[slot] == generation else NONE

    def draw(self, generation: int, about: int) -> Iterator[int]:
        """Slots at random, of which about so many belong to the generation."""
        tries = about * self._slots.count // max(self.tallies[generation].entries, 1)
        for _ in range(min(tries, about * _MAX_TRIES_PER_DRAW)):
            yield 1 + int(random() * self._slots.count)

    def belongs(self, slot: int, generation: int) -> bool:
        is_taken = slot <= self._slots.count and self._slots.is_taken(slot)
        return is_taken and self.generations.labels[slot] == generation

    def flush(self, generation: int) -> None:
        self.tallies.pop(generation).entries = 0
        if generation in self.generations.heads:
            self._flushed.append(generation)

    def add(self, generation: int, code: i64, fingerprint: int, weight: int, found: bool) -> int:
        """Returns a slot, for which room has been made. The caller must `fill` it."""
        slot, policy = self._slots.take(), self.policy
        policy.add(slot, fingerprint, weight, found=found)
        if policy.is_over():
            self._make_room(max(self.max_bytes, policy.weight - weight))
        policy.settle(slot, is_new=True)
        self.index.add(code, slot)
        self.generations.append(generation, slot)
        self.tallies[generation].entries += 1
        return slot

    def reuse(self, slot: int, weight: int) -> None:
        """Makes room for a new value in a slot. The caller must `fill` it."""
        self.hot.forget(slot)
        self._expiry.cancel(slot)
        ceiling = max(self.max_bytes, self.policy.weight)
        self.policy.reweigh(slot, weight)
        self._make_room(ceiling)
        self.policy.settle(slot, is_new=False)

    def fill(self, slot: int, record: bytes, keep_until: float) -> None:
        self.arena.write(slot, record)
        self._expiry.schedule(slot, keep_until)

    def free(self, slot: int, *, is_eviction: bool = False) -> None:
        if tally := self.tallies.get(self.generations.labels[slot]):
            tally.entries -= 1
        self.hot.forget(slot)
        self.index.remove(slot)
        self.generations.remove(slot)
        self._expiry.cancel(slot)
        self.arena.free(slot)
        self.policy.remove(slot, is_eviction=is_eviction)
        self._slots.give_back(slot)

    def sweep(self, now: float) -> bool:
        self._expiry.advance(now)
        steps = 0
        while steps < _SLICE:
            weight = self.policy.weight
            if self._slots.is_sparse:
                self._slots.shrink(self._renumber)
                steps += _SLICE // 4
            elif self._free_flushed() or self._free_expired() or self._evict():
                steps += 1 + (weight - self.policy.weight) // _BYTES_PER_STEP
            else:
                return False
        return True

    def _make_room(self, ceiling: int) -> None:
        """Evicts entries until L1 fits.

        A large value displaces thousands. While the reserve lasts, most are left for later.
        """
        freed = 0
        while self.policy.is_over() and (freed < _SLICE or self.policy.weight > ceiling):
            if not (self._free_flushed() or self._evict()):
                return
            freed += 1

    def _free_flushed(self) -> bool:
        while self._flushed:
            if slot := self.generations.heads.get(self._flushed[-1]):
                self.free(slot)
                return True
            self._flushed.pop()
        return False

    def _free_expired(self) -> bool:
        if slot := self._expiry.first_due():
            self.tallies[self.generations.labels[slot]].expired += 1
            self.free(slot)
        return slot != NONE

    def _evict(self) -> bool:
        # One entry may reach into the reserve, so that whatever fits can be held.
        is_alone = self.policy.entries == 1 and self.policy.weight <= self.max_bytes
        slot = self.policy.choose() if self.policy.is_over() and not is_alone else NONE
        if slot:
            self.free(slot, is_eviction=True)
            self.evictions += 1
        return slot != NONE

    def _renumber(self, old: int, new: int) -> None:
        self.hot.forget(old)
        self.index.renumber(old, new)
        self.arena.set_owner(new)


# Copies of the hottest replies as Python objects, which answer much faster than the arena.


class HotReply:
    __slots__ = ("reply", "serve_until", "slot")

    def __init__(self, reply: bytes, serve_until: float, slot: int) -> None:
        self.reply = reply
        self.serve_until = serve_until
        self.slot = slot


Replies = dict[str, HotReply]
"""One table's hot replies, by key."""

_OBJECT_BYTES: Final = 450
"""What a copy costs besides its key and reply."""
_TAG_BYTES: Final = 200


class HotReplies:
    """When it is full it starts again: the keys that matter are back within a few dozen hits."""

    def __init__(self) -> None:
        self.max_bytes = 0
        self._spent_bytes = 0
        self._places: dict[int, tuple[Replies, str]] = {}
        self._slots_by_tag_bucket: defaultdict[int, list[int]] = defaultdict(list)

    def offer(self, replies: Replies, key: str, hot: HotReply, tag_buckets: set[int]) -> None:
        reply, slot = hot.reply, hot.slot
        size = key.__sizeof__() + len(reply) + _OBJECT_BYTES + _TAG_BYTES * len(tag_buckets)
        if size > self.max_bytes // 3:
            return
        if self._spent_bytes + size > self.max_bytes:
            self.clear()
        self._spent_bytes += size
        self._places[slot] = replies, key
        replies[key] = hot
        for bucket in tag_buckets:
            self._slots_by_tag_bucket[bucket].append(slot)

    def forget(self, slot: int) -> None:
        if place := self._places.pop(slot, None):
            replies, key = place
            replies.pop(key, None)

    def forget_tagged(self, tag_buckets: Iterable[int]) -> None:
        for bucket in tag_buckets:
            for slot in self._slots_by_tag_bucket.pop(bucket, ()):
                self.forget(slot)

    def clear(self) -> None:
        for replies, _ in self._places.values():
            replies.clear()
        self._places.clear()
        self._slots_by_tag_bucket.clear()
        self._spent_bytes = 0
