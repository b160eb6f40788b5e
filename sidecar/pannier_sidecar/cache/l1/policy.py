"""Chooses what to evict. It knows slots, weights and fingerprints, and no I/O or clock.

The frame is W-TinyLFU's (Einziger, Friedman and Manes): a new entry waits in a window, and gets
into the main area only by beating that area's victim. Three things differ.

The contest. As in LIRS (Jiang and Zhang), the gap between the candidate's last two reads is set
against the time for which the victim has lain idle. Each is divided by its reads and multiplied by
its weight. A key read once has no gap and cannot win, so scans pass through; a key of a loop or a
periodic sweep comes back later than the victim did, so it loses too.

The window's size. It follows the hits at the two margins, as in ARC (Megiddo and Modha): it grows
when a key that it has just turned away comes back, and shrinks when an entry on probation, the
coldest part of the main area, is read. That takes dozens of misses, where climbing the hit ratio
takes many times the cache's size.

Hits. A hit only notes the time and counts. Entries change places later, when room is needed.

Time is counted in ticks, one for each entry added. The constants were chosen on the generated
shapes and the traces of `benchmarks.l1.hit_ratio`.
"""

from array import array
from collections import deque
from sys import maxsize
from typing import Final
from zlib import crc32

from pannier_sidecar.cache.l1.slots import NONE, Slots, bucket_of, buddies_of

_WINDOW: Final = 1
_PROBATION: Final = 2
_PROTECTED: Final = 3
_NEGATIVE: Final = 4

NEGATIVE_SHARE: Final = 0.05
_MARGIN: Final = 0.04
"""The share of the cache that is on probation, and the width of the window's margin."""
_SMALLEST_WINDOW: Final = 0.01
_FIRST_WINDOW: Final = 0.03
_GROWTH: Final = 1.7
_SHRINKAGE: Final = -3.5
"""Entries by which one sign moves the window. Shrinking is safer: it costs a key one miss."""
_TREND_RATE: Final = 0.04
_TREND_BOOST: Final = 20
"""While the last few dozen signs agree, the traffic has changed, and steps are this much longer."""
_INCUMBENCY: Final = 1.6
"""A candidate must be this much better: it is judged at its best moment, and the victim is not."""
_RARE_TICKS: Final = 1.4
_RARE_READS: Final = 5
"""A gap past both, per entry, is too long. A popular key is back sooner now and then; a key of a
periodic sweep never is."""
_TICKS_PER_PAIR: Final = 32
_PAIR_BURST: Final = 1024
"""Two reads close together mark a key turning hot, unless most keys come in such pairs, as a
database's do. So only one pair in this many ticks may enter the contest."""
_LIFETIME: Final = 20
"""In ticks per entry. History halves in this time, and a victim this idle per read is dead."""
_SAMPLE: Final = 6
"""Protected entries that are looked at to put one on probation."""
_PATIENCE: Final = 16
"""Entries that one search may pass over, so that it ends soon even if all have been read."""
_MAX_AWAITED: Final = 16_384
"""Keys that were read and whose values have yet to come."""


def fingerprint_of(key: bytes, table: int = 0) -> int:
    """The same in every process, so that a simulation repeats. A collision only misleads."""
    return crc32(key, table)


class Policy:
    """To store: `add` or `reweigh`, `remove` each `choose` while `is_over`, and then `settle`."""

    def __init__(self, slots: Slots, max_weight: int, max_entries: int | None) -> None:
        self.now = 1
        self.hits = 0
        self.used_at = slots.column("Q")
        self.reads = slots.column("Q")
        self.weights = slots.column("I")
        self.weight = 0
        self.entries = 0
        self._queues = slots.queues
        self._filed_at = slots.column("Q")
        self._fingerprints = slots.column("I")
        self._queue_weights = [0] * (_NEGATIVE + 1)
        self._negatives = 0
        self._ghosts = Ghosts(slots)
        self._awaited: dict[int, int] = {}
        self._window_share = _FIRST_WINDOW
        self._window_age = 0
        self._newcomer_weight = 0.0
        self._marks = deque([(0, 0)], maxlen=4)  # `now` and `hits`, once per tick per entry
        self._next_pair_at = 0
        self._trend = 0.0
        self._rescued_at = 0
        self._evicted_at = -maxsize
        self.resize(max_weight, max_entries)

    def resize(self, max_weight: int, max_entries: int | None) -> None:
        self._max_weight = max_weight
        self._max_entries = float("inf") if max_entries is None else max_entries

    def hit(self, slot: int) -> int:
        """Counts a read, and returns how many the entry has had."""
        self.used_at[slot] = self.now
        self.hits += 1
        reads = self.reads[slot] = self.reads[slot] + 1
        return reads

    def miss(self, fingerprint: int) -> None:
        # Not yet history: a flood of keys that do not exist must not wash it away.
        if len(self._awaited) >= _MAX_AWAITED:
            self._awaited.clear()
        self._awaited[fingerprint] = self._awaited.get(fingerprint, 0) + 1

    def is_negative(self, slot: int) -> bool:
        return self._queues.labels[slot] == _NEGATIVE

    def add(self, slot: int, fingerprint: int, weight: int, *, found: bool) -> None:
        """Counts a new entry in. Until it is settled it is in no queue, so it cannot be chosen."""
        self.weight += weight
        self.entries += 1
        reads = misses = self._awaited.pop(fingerprint, 0)
        queue = _WINDOW if found else _NEGATIVE
        if not found:
            self._negatives += 1
        elif past := self._ghosts.recall(fingerprint, self.now):
            gap, earlier_reads, was_turned_away = past
            if misses and was_turned_away:
                self._regret(gap)
            reads += earlier_reads >> gap // (_LIFETIME * self.entries)
            if self._beats_victim(gap, reads or 1, weight):
                queue = _PROTECTED
        self._queues.labels[slot] = queue
        self._queue_weights[queue] += weight
        self._fingerprints[slot] = fingerprint
        self.weights[slot] = weight
        self.reads[slot] = reads or 1
        self.used_at[slot] = self.now
        # Several reads that waited for one value count as a hit in the window.
        self._filed_at[slot] = self.now - (misses > 1)

    def reweigh(self, slot: int, weight: int) -> None:
        """Like `add`, for a new value of an entry, which keeps its standing."""
        self._queues.remove(slot)
        self._queue_weights[self._queues.labels[slot]] += weight - self.weights[slot]
        self.weight += weight - self.weights[slot]
        self.weights[slot] = weight

    def settle(self, slot: int, *, is_new: bool) -> None:
        queue = self._queues.labels[slot]
        self._queues.append(queue, slot)
        if queue == _NEGATIVE or not is_new:
            return
        if self._evicted_at != self.now:
            # While L1 fills, the window's overflow needs to beat nobody.
            oldest, limit = self._queues.heads.get(_WINDOW, slot), self._window_limit()
            is_overflow = oldest != slot and self._queue_weights[_WINDOW] > limit
            if is_overflow and self._main_has_room(oldest, limit):
                self._move(oldest, _PROTECTED)
        now, usual = self.now, self._newcomer_weight
        self._newcomer_weight = usual + (self.weights[slot] - usual) / (now if now < 256 else 256)
        if now - self._marks[-1][0] > self.entries:
            self._marks.append((now, self.hits))
        self.now = now + 1

    def is_over(self) -> bool:
        return (
            self.weight > self._max_weight
            or self.entries > self._max_entries
            or (self._negatives > 1 and self._has_too_many_negatives())
        )

    def choose(self) -> int:
        """The next entry to evict, or NONE if none is settled."""
        heads = self._queues.heads
        if _NEGATIVE in heads and self._has_too_many_negatives():
            return self._oldest_negative()
        self._evicted_at = self.now
        return (
            self._window_loser()
            or self._victim()
            or heads.get(_WINDOW)
            or heads.get(_NEGATIVE, NONE)
        )

    def remove(self, slot: int, *, is_eviction: bool) -> None:
        queue, weight = self._queues.labels[slot], self.weights[slot]
        self._queues.remove(slot)
        self._queue_weights[queue] -= weight
        self.weight -= weight
        self.entries -= 1
        if queue == _NEGATIVE:
            self._negatives -= 1
        else:
            turned_away = is_eviction and queue == _WINDOW
            self._ghosts.remember(
                self._fingerprints[slot], self.used_at[slot], self.reads[slot], turned_away
            )

    def _window_loser(self) -> int:
        """Moves entries on from an overfull window, until one has nowhere to go."""
        heads, weights, now = self._queues.heads, self._queue_weights, self.now
        limit = self._window_limit()
        for _ in range(_PATIENCE):
            if weights[_WINDOW] <= limit or _WINDOW not in heads:
                return NONE
            slot = heads[_WINDOW]
            idle, stay = now - self.used_at[slot], now - self._filed_at[slot]
            if idle < stay and self._has_earned_a_place(slot, stay):
                self._move(slot, _PROTECTED)
            elif idle < stay / 2:
                # Rounding to the nearer end of the queue comes closer to LRU than CLOCK does.
                self._move(slot, _WINDOW)
            elif self._main_has_room(slot, limit) or self._is_victim_dead():
                self._move(slot, _PROTECTED)
            else:
                self._window_age = idle
                return slot
        return heads.get(_WINDOW, NONE) if weights[_WINDOW] > limit else NONE

    def _main_has_room(self, slot: int, window_limit: float) -> bool:
        others = self.weight - self._queue_weights[_WINDOW]
        # The window must still hold the next one of this size, or that would evict others.
        weight = self.weights[slot]
        return others + weight < self._capacity() - max(window_limit, weight)

    def _is_victim_dead(self) -> bool:
        victim = self._victim()
        if not victim or self._idle_per_read(victim) > _LIFETIME * self.entries:
            return bool(victim)
        # It stays on probation, and the next candidate meets the next victim.
        self._queues.heads[_PROBATION] = self._queues.after[victim]
        return False

    def _beats_victim(self, gap: int, reads: int, weight: int) -> bool:
        victim = self._victim()
        if not victim or gap * weight > (self.now - self.used_at[victim]) * self.weights[victim]:
            return False
        if self._rescued_at < self.now - gap:
            return True  # Nothing on probation was read in all that time, so old counts mislead.
        if self._is_too_rare(gap * weight / self.weight):
            return False
        coldness = gap / min(reads, MAX_READS) * weight
        return coldness * _INCUMBENCY < self._idle_per_read(victim) * self.weights[victim]

    def _is_too_rare(self, ticks_per_entry: float) -> bool:
        then, hits_then = self._marks[0]
        reads_per_tick = 1 + (self.hits - hits_then) / (self.now - then)
        return ticks_per_entry > _RARE_TICKS and ticks_per_entry * reads_per_tick > _RARE_READS

    def _has_earned_a_place(self, slot: int, stay: int) -> bool:
        if self.reads[slot] == 2:
            if self._next_pair_at > self.now:
                return False
            self._next_pair_at = max(self._next_pair_at, self.now - _PAIR_BURST) + _TICKS_PER_PAIR
        return self._beats_victim(stay, self.reads[slot], self.weights[slot])

    def _victim(self) -> int:
        """The first entry on probation that has not been read there."""
        heads = self._queues.heads
        probation_limit = _MARGIN * self._capacity()
        for patience in range(_PATIENCE, -1, -1):
            for _ in range(2):
                if self._queue_weights[_PROBATION] < probation_limit or _PROBATION not in heads:
                    self._demote()
            slot = heads.get(_PROBATION, NONE)
            if not slot or not patience or self.used_at[slot] <= self._filed_at[slot]:
                break
            self._move(slot, _PROTECTED)
            self._rescued_at = self.now
            self._adapt(_SHRINKAGE, 1)
        return slot

    def _demote(self) -> None:
        slot = coldest = self._queues.heads.get(_PROTECTED, NONE)
        if not slot:
            return
        worst = 0.0
        for _ in range(_SAMPLE):
            coldness = self._idle_per_read(slot) * self.weights[slot]
            if coldness > worst:
                coldest, worst = slot, coldness
            slot = self._queues.after[slot]
        self._queues.heads[_PROTECTED] = slot
        self._move(coldest, _PROBATION)

    def _idle_per_read(self, slot: int) -> float:
        reads = self.reads[slot]
        return (self.now - self.used_at[slot] + 1) / (reads if reads < MAX_READS else MAX_READS)

    def _regret(self, gap: int) -> None:
        """Counts a miss that a larger window would have avoided.

        A key that the window turned away is back. The nearer the miss, the more it counts.
        """
        shortfall = (gap - self._window_age) * self._newcomer_weight
        margin = _MARGIN * self.weight
        self._adapt(_GROWTH, 1 if shortfall < margin else (margin / shortfall) ** 2)

    def _adapt(self, entries: float, confidence: float) -> None:
        if self.now - self._evicted_at > self.entries:
            return  # Nothing is being turned away, so only one side would be heard.
        direction = 1 if entries > 0 else -1
        self._trend += (direction - self._trend) * _TREND_RATE * confidence
        boost = 1 + _TREND_BOOST * max(0, direction * self._trend) ** 3
        share = self._window_share + entries * confidence * boost / self.entries
        self._window_share = min(max(share, _SMALLEST_WINDOW), 1 - _MARGIN)

    def _capacity(self) -> float:
        """The weight at which the nearer of the two bounds is reached."""
        by_count = self._max_entries * self.weight / self.entries
        return by_count if by_count < self._max_weight else self._max_weight

    def _window_limit(self) -> float:
        return self._window_share * (self._capacity() - self._queue_weights[_NEGATIVE])

    def _has_too_many_negatives(self) -> bool:
        return (
            self._queue_weights[_NEGATIVE] > NEGATIVE_SHARE * self._max_weight
            or self._negatives > NEGATIVE_SHARE * self._max_entries
        )

    def _oldest_negative(self) -> int:
        """Finds the negative entry to evict.

        CLOCK, by reads: no tick passes while only negative entries come.
        """
        for _ in range(_PATIENCE):
            slot = self._queues.heads[_NEGATIVE]
            if self.reads[slot] == 1:
                break
            self.reads[slot] = 1
            self._move(slot, _NEGATIVE)
        return slot

    def _move(self, slot: int, queue: int) -> None:
        self._queue_weights[self._queues.labels[slot]] -= self.weights[slot]
        self._queue_weights[queue] += self.weights[slot]
        self._queues.remove(slot)
        self._queues.append(queue, slot)
        self._filed_at[slot] = self.now


# What the policy remembers of keys that have left.
#
# It stands where TinyLFU has its sketch. Each key has one 64-bit cell, and the next key to fall on
# that cell overwrites it. A cell carries its own age, so nothing ever has to pass over all of them.


MAX_READS: Final = 15
CELLS_PER_ENTRY: Final = 5
"""With fewer, the policy loses to TinyLFU on flat Zipf traffic."""

# A cell, from the top: 23 bits of the fingerprint, a tick in 36, the flag, and reads in 4.
_TICK_MASK: Final = (1 << 36) - 1
_TICK_SHIFT: Final = 5
_CHECK_SHIFT: Final = 41
_TURNED_AWAY: Final = 16


class Ghosts:
    def __init__(self, slots: Slots) -> None:
        self._cells = array("Q", [0])
        slots.on_resize.append(self._fit)

    def remember(self, fingerprint: int, used_at: int, reads: int, turned_away: bool) -> None:
        self._cells[self._cell_of(fingerprint)] = (
            fingerprint >> 9 << _CHECK_SHIFT
            | (used_at & _TICK_MASK) << _TICK_SHIFT
            | turned_away * _TURNED_AWAY
            | min(reads, MAX_READS)
        )

    def recall(self, fingerprint: int, now: int) -> tuple[int, int, bool] | None:
        """Takes out the ticks since the key's last read, its reads, and if it was turned away."""
        position = self._cell_of(fingerprint)
        cell = self._cells[position]
        if not cell or cell >> _CHECK_SHIFT != fingerprint >> 9:
            return None
        self._cells[position] = 0
        gap = (now - (cell >> _TICK_SHIFT)) & _TICK_MASK
        return gap, cell & MAX_READS, bool(cell & _TURNED_AWAY)

    def _fit(self, entries: int) -> None:
        cells = self._cells
        wanted = entries * CELLS_PER_ENTRY
        del cells[wanted:]
        while len(cells) < wanted:
            cells.extend(cells[buddies_of(len(cells), wanted)])

    def _cell_of(self, fingerprint: int) -> int:
        # A CRC is linear, so similar keys would collide in patterns. The product breaks them up.
        return bucket_of(fingerprint * 0x9E3779B97F4A7C15 >> 32 & 0xFFFFFFFF, len(self._cells))
