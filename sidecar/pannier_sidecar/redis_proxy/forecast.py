"""Counts reads and writes by prefix, and works out the share that L1 answers, or would answer.

Reads are counted exactly. For keys that are not cached, the misses come from a sample that is
chosen by hash, as in SHARDS (Waldspurger et al., "Efficient MRC Construction with SHARDS", 2015).
A hot key that is often written has so many of the misses that it must not be left to chance. So hot
keys are all followed, and each counts only for itself.
"""

from heapq import nlargest
from math import inf
from random import random
from typing import Final, NamedTuple

from pannier_sidecar.cache.prefixes import Prefixes

MAX_SAMPLED_KEYS = 8192
# Each costs Redis two small commands.
MAX_SAMPLED_MISSES_PER_SECOND = 2000
# This share of the reads is picked. A key is hot if it was picked twice among so many keys.
_PICKED_SHARE: Final = 1 / 16
_MAX_PICKED: Final = 1024
MAX_PREFIXES: Final = 256
BUSIEST: Final = 20


class Counts:
    def __init__(self, prefix: str, is_cached: bool) -> None:
        self.prefix = prefix
        self.is_cached = is_cached
        self.reads = 0
        self.misses = 0
        """The reads that need one of their own in Redis."""
        self.writes = 0
        """Those that came through this proxy."""


class Sampled:
    """What L1 holds of a key, or would."""

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self.until = inf
        """It is infinite while Redis is being asked."""
        self.weight = 0
        self.is_cacheable = True


class Row(NamedTuple):
    prefix: str
    is_cached: bool
    reads: int
    misses: int
    writes: int
    memory_bytes: int


class Forecast:
    def __init__(self, cached: list[str]) -> None:
        self.is_upper_bound = False
        """Redis refuses to track keys, so other pods' writes go unseen."""
        self._cached: list[Counts] = []
        self._measured: dict[str, Counts] = {}
        self._prefixes = Prefixes(are_public=True)
        self._sample: dict[str, Sampled] = {}
        self._one_in = 1
        """The sample has one key in this many. It is a power of two."""
        self._sampled_misses = 0
        self._picked: dict[str, bool] = {}
        """Whether each is hot, the least recently picked first."""
        self._hot_misses = 0
        """Those of this second that the sample would not have had."""
        self.set_cached(cached)

    @property
    def has_cached(self) -> bool:
        return bool(self._cached)

    def set_cached(self, prefixes: list[str]) -> None:
        known = {counts.prefix: counts for counts in self._cached}
        texts = {prefix.encode().decode("latin-1") for prefix in prefixes}
        longest_first = sorted(texts, key=len, reverse=True)
        self._cached = [known.get(text) or Counts(text, True) for text in longest_first]
        for prefix in [each for each in self._measured if self.cached_prefix_of(each)]:
            del self._measured[prefix]

    def cached_prefixes(self) -> list[bytes]:
        return [counts.prefix.encode("latin-1") for counts in self._cached]

    def cached_prefix_of(self, key: str) -> Counts | None:
        for counts in self._cached:
            if key.startswith(counts.prefix):
                return counts
        return None

    def count_miss(self, key: str) -> None:
        counts = self._counts_of(key)
        counts.reads += 1
        counts.misses += 1

    def count_answered(self, keys: list[str], misses: list[str] | None) -> None:
        for key in keys:
            self._counts_of(key).reads += 1
        if misses is not None:
            for key in misses:
                self._counts_of(key).misses += 1

    def count_write(self, key: str) -> None:
        self._counts_of(key).writes += 1

    def count_sampled_read(self, key: str, now: float) -> Sampled | None:
        """Counts a read. If the sample misses the key, returns its place there, to be filled."""
        counts = self._counts_of(key)
        counts.reads += 1
        is_hot = self._one_in > 1 and self._picked.get(key, False)
        stands_for = 1 if is_hot else self._one_in if self._is_sampled(key) else 0
        if self._one_in > 1 and random() < _PICKED_SHARE:
            self._pick(key)
        if not (stands_for or self._picked.get(key, False)):
            return None
        if (sampled := self._sample.get(key)) is not None and now < sampled.until:
            sampled.counts = counts
            counts.misses += 0 if sampled.is_cacheable else stands_for
            return None
        counts.misses += stands_for
        if self._is_sampled(key):
            self._sampled_misses += 1
        else:
            self._hot_misses += 1
        return self.take_in(key)

    def take_in(self, key: str) -> Sampled | None:
        """Gives the key a place in the sample, if it is one of the chosen."""
        if len(self._sample) >= MAX_SAMPLED_KEYS:
            self._thin_out()
        if not self._is_followed(key):
            return None
        self._sample[key] = sampled = Sampled(self._counts_of(key))
        return sampled

    def forget(self, key: str, *, is_reported: bool) -> None:
        """Ends a sampled copy. A report that overtakes a key's replies is of an earlier change."""
        sampled = self._sample.get(key) if self._sample else None
        if sampled is not None and (sampled.weight or not is_reported):
            del self._sample[key]

    def forget_all(self) -> None:
        self._sample.clear()

    def adjust(self, now: float) -> None:
        """Fits the sample to its bounds. Call it each second."""
        for key in [key for key, sampled in self._sample.items() if sampled.until <= now]:
            del self._sample[key]
        load = max(
            len(self._sample) / MAX_SAMPLED_KEYS,
            self._sampled_misses / MAX_SAMPLED_MISSES_PER_SECOND,
        )
        self._sampled_misses = self._hot_misses = 0
        if load > 1:
            self._thin_out()
        elif load < 1 / 8 and self._one_in > 1:
            self._one_in //= 2

    def busiest(self) -> list[Row]:
        """The cached prefixes and the most used of the others, the most read first."""
        self._merge_outdated()
        memory: dict[Counts, int] = {}
        for key, sampled in self._sample.items():
            size = sampled.weight * self._one_in if self._is_sampled(key) else 0
            memory[sampled.counts] = memory.get(sampled.counts, 0) + size
        used = nlargest(2 * BUSIEST, self._measured.values(), key=_use_of)
        chosen = self._cached + [each for each in used if not _is_outgrown(each, used)][:BUSIEST]
        return [
            Row(_shown(c.prefix), c.is_cached, c.reads, c.misses, c.writes, memory.get(c, 0))
            for c in sorted(chosen, key=lambda counts: -counts.reads)
        ]

    def _counts_of(self, key: str) -> Counts:
        if (counts := self.cached_prefix_of(key)) is not None:
            return counts
        prefix = self._prefixes.of(key)
        if (counts := self._measured.get(prefix)) is None:
            if len(self._measured) >= MAX_PREFIXES:
                kept = nlargest(MAX_PREFIXES // 2, self._measured.values(), key=_use_of)
                self._measured = {each.prefix: each for each in kept}
            counts = self._measured[prefix] = Counts(prefix, False)
        return counts

    def _merge_outdated(self) -> None:
        """Counts each prefix that has turned out to hold an id with its shorter one."""
        for prefix in list(self._measured):
            if (shorter := self._prefixes.trim(prefix)) != prefix:
                old = self._measured.pop(prefix)
                counts = self._measured.setdefault(shorter, Counts(shorter, False))
                counts.reads += old.reads
                counts.misses += old.misses
                counts.writes += old.writes

    def _is_sampled(self, key: str) -> bool:
        return self._one_in == 1 or not hash(key) & self._one_in - 1

    def _is_followed(self, key: str) -> bool:
        return self._is_sampled(key) or self._picked.get(key, False)

    def _pick(self, key: str) -> None:
        """Notes a picked key, and lets go of those that there is no room or no time for."""
        picked = self._picked
        picked[key] = picked.pop(key, None) is not None
        room = _MAX_PICKED if self._hot_misses < MAX_SAMPLED_MISSES_PER_SECOND else 0
        while len(picked) > room:
            oldest = next(iter(picked))
            if picked.pop(oldest) and not self._is_sampled(oldest):
                self._sample.pop(oldest, None)

    def _thin_out(self) -> None:
        self._one_in *= 2
        self._sample = {key: its for key, its in self._sample.items() if self._is_followed(key)}


def _use_of(counts: Counts) -> int:
    return counts.reads + counts.writes


def _is_outgrown(counts: Counts, others: list[Counts]) -> bool:
    """Whether it has only the first few uses of a longer prefix, from before that was learned."""
    prefix, use = counts.prefix, _use_of(counts)
    return any(o.prefix.startswith(prefix) and _use_of(o) > 20 * use for o in others)


def _shown(prefix: str) -> str:
    return prefix.encode("latin-1").decode(errors="backslashreplace")
