"""L1 as the rest of the cache sees it."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, filterfalse, islice
from typing import Final

from mypy_extensions import i64

from pannier_sidecar.cache.l1 import record
from pannier_sidecar.cache.l1.policy import fingerprint_of
from pannier_sidecar.cache.l1.record import HIT_FIELDS, KEY_START, VALIDITY
from pannier_sidecar.cache.l1.slots import NONE
from pannier_sidecar.cache.l1.storage import HotReply, Replies, Storage, Tally, weight_of
from pannier_sidecar.cache.l1.tags import NO_TAG_BUCKET
from pannier_sidecar.cache.model import Entry

_READS_PER_NOTICE: Final = 32
"""One read in this many makes its reply a hot one, and its key a candidate for `hottest`."""
_FIRST_NOTICE: Final = 2
"""This read already makes a candidate, but it is too early for a hot reply."""

_ANSWERED_KEY_BYTES: Final = 120
"""What noting an answered key costs, besides its characters."""

_unpack_hit_fields: Final = HIT_FIELDS.unpack_from


class L1:
    """One budget and one policy, shared by the tables of all namespaces."""

    def __init__(self, max_bytes: int, max_entries: int | None = None) -> None:
        self._storage = Storage(max_bytes, max_entries)
        self._tables = 0

    def __len__(self) -> int:
        return sum(tally.entries for tally in self._storage.tallies.values())

    @property
    def used_bytes(self) -> int:
        return self._storage.policy.weight

    @property
    def max_bytes(self) -> int:
        return self._storage.max_bytes

    @property
    def evictions(self) -> int:
        return self._storage.evictions

    def table(self, is_invalidated: Callable[[Entry], bool] = lambda entry: True) -> "Table":
        """Makes one namespace's table.

        `is_invalidated` is asked about an entry whose tags may have been invalidated.
        """
        self._tables += 1
        return Table(self._storage, self._tables, is_invalidated)

    def note_answered_keys(self, max_bytes: int) -> None:
        """Has the tables note the keys that they answer from now on, in about so much memory."""
        self._storage.room_for_answered = max_bytes

    def resize(self, max_bytes: int, max_entries: int | None) -> None:
        """Sets L1's bounds. Shrinking is finished by `sweep`."""
        self._storage.resize(max_bytes, max_entries)

    def sweep(self, now: float) -> bool:
        """Frees a slice of what is cleared, expired or over budget. True if more may be due."""
        return self._storage.sweep(now)


class Table:
    """The entries of one namespace."""

    def __init__(
        self, storage: Storage, number: int, is_invalidated: Callable[[Entry], bool]
    ) -> None:
        self.hits = 0
        self._storage = storage
        self._policy = storage.policy
        self._arena = storage.arena
        self._index = storage.index
        self._number = number
        self._is_invalidated = is_invalidated
        self._tag_ticks = storage.tag_ticks
        self._hot: Replies = {}
        self._answered: set[str] = set()
        self._hot_reads: dict[str, int] = {}
        """Each hot reply's count of reads, as `take_answered` last saw it."""
        self._tally = Tally()
        self._generation = storage.open_generation(self._tally)

    def __len__(self) -> int:
        return self._tally.entries

    @property
    def expired(self) -> int:
        return self._tally.expired

    def hit(self, key: str, now: float) -> bytes | None:
        """The reply, counted as a read, before its `serve_until`. A None leaves no trace."""
        if (hot := self._hot.get(key)) is None:
            return self._hit_in_arena(key, now)
        if now >= hot.serve_until:
            return None
        self._policy.hit(hot.slot)
        self.hits += 1
        return hot.reply

    def _hit_in_arena(self, key: str, now: float) -> bytes | None:
        if not (slot := self._index.find(self._code_of(key))):
            return None
        chunk, at = self._arena.locate(slot)
        fields: tuple[float, int, int, int, int, int, int] = _unpack_hit_fields(chunk, at)
        serve_until, tick, key_end, reply_end, a, b, c = fields
        if now >= serve_until or chunk[at + KEY_START : at + key_end] != key.encode():
            return None
        if a != NO_TAG_BUCKET:
            ticks = self._tag_ticks.by_bucket
            if ticks[a] > tick or ticks[b] > tick or ticks[c] > tick:
                if self._is_invalidated(record.read_entry(chunk, at)):
                    return None
                VALIDITY.pack_into(chunk, at, serve_until, self._tag_ticks.tick)
        reply = chunk[at + key_end : at + reply_end]
        reads = self._count_read(key, slot)
        if reads > _FIRST_NOTICE and reads % _READS_PER_NOTICE == _FIRST_NOTICE:
            hot = HotReply(reply, serve_until, slot)
            self._storage.hot.offer(self._hot, key, hot, {a, b, c} - {NO_TAG_BUCKET})
        self.hits += 1
        return reply

    def holds(self, key: str, now: float) -> bool:
        """Whether the key has an entry that is before its `serve_until`. Leaves no trace."""
        slot = self._find(key)
        return slot != NONE and bool(now < VALIDITY.unpack_from(*self._arena.locate(slot))[0])

    def peek(self, key: str) -> Entry | None:
        """The entry, whatever its times and tags. Leaves no trace."""
        slot = self._find(key)
        return record.read_entry(*self._arena.locate(slot)) if slot else None

    def touch(self, key: str) -> Entry | None:
        """Like `peek`, but it counts as a read, whether the key is present or not."""
        if not (slot := self._find(key)):
            self._policy.miss(fingerprint_of(key.encode(), self._number))
            return None
        self._count_read(key, slot)
        return record.read_entry(*self._arena.locate(slot))

    def put(self, key: str, entry: Entry, *, serve_until: float, keep_until: float) -> None:
        """Stores the entry, unless it is larger than all of L1. This is not a read."""
        storage, encoded_key, code = self._storage, key.encode(), self._code_of(key)
        packed = record.pack(encoded_key, entry, serve_until, self._tag_ticks.tick)
        weight = weight_of(len(packed))
        fits = weight <= storage.max_bytes
        # Should two keys ever share all 64 bits of a hash, they take turns in one slot.
        slot = self._index.find(code)
        if slot and not (fits and self._is_same_kind(slot, entry)):
            storage.free(slot)
            slot = NONE
        if not fits:
            return
        if slot:
            storage.reuse(slot, weight)
        else:
            fingerprint = fingerprint_of(encoded_key, self._number)
            slot = storage.add(self._generation, code, fingerprint, weight, entry.found)
            if self._policy.reads[slot] > 1:
                self._notice(slot)
        storage.fill(slot, packed, keep_until)

    def confirm(self, key: str, serve_until: float) -> None:
        """Lets `hit` answer for the key until then. The caller has checked the entry's tags."""
        if slot := self._find(key):
            self._storage.hot.forget(slot)
            VALIDITY.pack_into(*self._arena.locate(slot), serve_until, self._tag_ticks.tick)

    def revalidate(self, tags: Sequence[str]) -> None:
        """Has each entry that may carry one of the tags checked at its next hit."""
        self._storage.hot.forget_tagged(self._tag_ticks.advance(tags))

    def drop(self, key: str) -> bool:
        """Removes the key's entry, but not its popularity. True if there was one."""
        if slot := self._find(key):
            self._storage.free(slot)
        return slot != NONE

    def clear(self) -> None:
        """Hides all entries at once. They are freed by `sweep`, or when room is needed."""
        self._hot.clear()
        self._storage.flush(self._generation)
        self._generation = self._storage.open_generation(self._tally)

    def hottest(self, count: int) -> list[str]:
        """The most read of the found keys that were in demand lately, best first."""
        noticed = islice(self._storage.generations.members(self._generation), 2 * count + 1000)
        hot = [each.slot for each in self._hot.values()]
        found = filterfalse(self._policy.is_negative, dict.fromkeys(chain(hot, noticed)))
        best = heapq.nlargest(count, found, key=self._policy.reads.__getitem__)
        return [record.read_key(*self._arena.locate(slot)).decode() for slot in best]

    def take_answered(self) -> list[str]:
        """The keys that were read here since the last call, the hottest first.

        A hot reply's hit notes nothing, so its count of reads is compared instead.
        """
        reads, before = self._policy.reads, self._hot_reads
        self._hot_reads = {key: reads[each.slot] for key, each in self._hot.items()}
        hot = [key for key, count in self._hot_reads.items() if before.get(key) != count]
        answered, self._answered = self._answered, set()
        return hot + list(answered.difference(hot))

    def scan(self, prefix: str, suffix: str = "") -> Iterator[tuple[str, Entry, int] | None]:
        """Each key with both affixes, its entry without the reply, and its weight. Leaves no trace.

        Any other row gives a None, so that the caller can pause however few keys match.
        """
        start, end, generation = prefix.encode(), suffix.encode(), self._generation
        for slot in self._storage.scan(generation):
            if generation != self._generation:
                return
            key = record.read_key(*self._arena.locate(slot)) if slot else b""
            if slot and key.startswith(start) and key.endswith(end):
                entry, size = record.read_outline(*self._arena.locate(slot))
                yield key.decode(), entry, weight_of(size)
            else:
                yield None

    def sample(self, most: int) -> Iterator[tuple[str, int] | None]:
        """Keys and their weights: all, or about `most` at random. It gives Nones as `scan` does."""
        storage, generation = self._storage, self._generation
        slots: Iterator[int]
        if len(self) > most:
            slots = storage.draw(generation, most)
        else:
            slots = iter(list(storage.generations.members(generation)))
        for slot in slots:
            if storage.belongs(slot, generation):
                key = record.read_key(*self._arena.locate(slot))
                yield key.decode(), self._policy.weights[slot]
            else:
                yield None

    def _code_of(self, key: str) -> i64:
        code: i64 = hash(key)
        return code ^ self._generation

    def _find(self, key: str) -> int:
        # Equal keys have equal hashes, so an equal code also proves the generation.
        slot = self._index.find(self._code_of(key))
        is_match = slot != NONE and record.read_key(*self._arena.locate(slot)) == key.encode()
        return slot if is_match else NONE

    def _count_read(self, key: str, slot: int) -> int:
        """Notes a read of the entry, and returns how many it has had."""
        if self._storage.room_for_answered > 0 and key not in self._answered:
            self._answered.add(key)
            self._storage.room_for_answered -= len(key) + _ANSWERED_KEY_BYTES
        if (reads := self._policy.hit(slot)) % _READS_PER_NOTICE == _FIRST_NOTICE:
            self._notice(slot)
        return reads

    def _notice(self, slot: int) -> None:
        if not self._policy.is_negative(slot):
            self._storage.generations.remove(slot)
            self._storage.generations.prepend(self._generation, slot)

    def _is_same_kind(self, slot: int, entry: Entry) -> bool:
        is_ours = self._storage.generations.labels[slot] == self._generation
        return is_ours and entry.found != self._policy.is_negative(slot)
