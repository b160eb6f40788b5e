"""L1's bookkeeping in flat arrays: slots, the index of keys, and the order of expiry."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any, Final

from mypy_extensions import i64

# Rows of numbers, one for each entry, and linked lists of those rows.


NONE: Final = 0
"""Slot 0 is never given out."""

_VACANT: Final = 0
_GROWTH: Final = 32


class Slots:
    """Gives out slot numbers, and keeps every column long enough for them."""

    def __init__(self) -> None:
        self.count = 0
        self.vacancies = 0
        self.on_resize: list[Callable[[int], None]] = []
        self._columns: list[array[Any]] = []
        self._rings: list[Rings] = []
        # A slot is in a queue or vacant, never both, so the two share their links.
        self.queues = self.rings("B")

    def column(self, typecode: str) -> "array[int]":
        self._columns.append(array(typecode, [0] * (self.count + 1)))
        return self._columns[-1]

    def rings(self, label_typecode: str) -> "Rings":
        self._rings.append(Rings(self.column("I"), self.column("I"), self.column(label_typecode)))
        return self._rings[-1]

    def take(self) -> int:
        if not self.vacancies:
            self._grow()
        slot = self.queues.heads[_VACANT]
        self.queues.remove(slot)
        self.vacancies -= 1
        return slot

    def give_back(self, slot: int) -> None:
        self.queues.append(_VACANT, slot)
        self.vacancies += 1

    def is_taken(self, slot: int) -> bool:
        return slot <= self.count and self.queues.labels[slot] != _VACANT

    @property
    def is_sparse(self) -> bool:
        return self.vacancies > 2 * _GROWTH + self.count // 32

    def shrink(self, renumber: Callable[[int, int], None]) -> None:
        """Cuts some rows off the end, and reports the old and new slot of each entry moved."""
        last_rows = range(self.count - _GROWTH + 1, self.count + 1)
        occupied = [slot for slot in last_rows if self.queues.labels[slot] != _VACANT]
        for slot in last_rows:
            if slot not in occupied:
                self.queues.remove(slot)
                self.vacancies -= 1
        for old in occupied:
            new = self.take()
            for column in self._columns:
                column[new] = column[old]
            for rings in self._rings:
                rings.renumber(old, new)
            renumber(old, new)
        for column in self._columns:
            del column[-_GROWTH:]
        self._set_count(self.count - _GROWTH)

    def _grow(self) -> None:
        for column in self._columns:
            column.frombytes(bytes(_GROWTH * column.itemsize))
        # There was no vacant slot, so the new ones make up that whole ring.
        first, last = self.count + 1, self.count + _GROWTH
        self.queues.after[first:] = array("I", [*range(first + 1, last + 1), first])
        self.queues.before[first:] = array("I", [last, *range(first, last)])
        self.queues.heads[_VACANT], self.vacancies = first, _GROWTH
        self._set_count(last)

    def _set_count(self, count: int) -> None:
        self.count = count
        for fit in self.on_resize:
            fit(count)


class Rings:
    """Circular lists of slots, each under a label. A slot is in at most one of them."""

    def __init__(self, after: "array[int]", before: "array[int]", labels: "array[int]") -> None:
        self.after = after
        self.before = before
        self.labels = labels
        self.heads: dict[int, int] = {}

    def append(self, label: int, slot: int) -> None:
        after, before = self.after, self.before
        self.labels[slot] = label
        head = self.heads.get(label)
        if head is None:
            self.heads[label] = after[slot] = before[slot] = slot
        else:
            tail = before[head]
            after[tail] = before[head] = slot
            after[slot] = head
            before[slot] = tail

    def prepend(self, label: int, slot: int) -> None:
        self.append(label, slot)
        self.heads[label] = slot

    def remove(self, slot: int) -> None:
        following, previous, label = self.after[slot], self.before[slot], self.labels[slot]
        if following == slot:
            del self.heads[label]
            return
        self.after[previous] = following
        self.before[following] = previous
        if self.heads[label] == slot:
            self.heads[label] = following

    def members(self, label: int) -> Iterator[int]:
        slot = head = self.heads.get(label, NONE)
        while slot:
            yield slot
            slot = self.after[slot]
            if slot == head:
                return

    def renumber(self, old: int, new: int) -> None:
        """Points the neighbours of `old` at `new`, which is a copy of its row."""
        if self.after[old] == old:
            self.after[new] = self.before[new] = new
        else:
            self.after[self.before[old]] = self.before[self.after[old]] = new
        if self.heads[self.labels[old]] == old:
            self.heads[self.labels[old]] = new


# From a key's hash to its slot, by linear hashing (Litwin, 1980).
#
# A dict rebuilds itself all at once. This table splits or merges a few buckets at a time.


def bucket_of(code: i64, buckets: int) -> int:
    """Maps a code to its bucket.

    When `buckets` grows by one, only the codes of one bucket, its buddy, change places.
    """
    mask = (1 << buckets.bit_length()) - 1
    bucket: int = code & mask
    return bucket if bucket < buckets else bucket & (mask >> 1)


def buddies_of(buckets: int, wanted: int) -> slice:
    """The buckets that split next, in a row, as a table grows toward `wanted`."""
    first = bucket_of(buckets, buckets)
    return slice(first, first + min(wanted - buckets, buckets - 2 * first))


class Index:
    def __init__(self, slots: Slots) -> None:
        self.codes = slots.column("q")
        self.chain = slots.column("I")
        self.buckets = array("I", [NONE])
        slots.on_resize.append(self._fit)

    def find(self, code: i64) -> int:
        slot = self.buckets[bucket_of(code, len(self.buckets))]
        while slot and self.codes[slot] != code:
            slot = self.chain[slot]
        return slot

    def add(self, code: i64, slot: int) -> None:
        buckets, bucket = self.buckets, bucket_of(code, len(self.buckets))
        self.codes[slot] = code
        self.chain[slot] = buckets[bucket]
        buckets[bucket] = slot

    def remove(self, slot: int) -> None:
        self._replace(slot, self.chain[slot], self.codes[slot])

    def renumber(self, old: int, new: int) -> None:
        self._replace(old, new, self.codes[new])

    def _fit(self, buckets: int) -> None:
        """Takes the chains out of the buckets that split or merge, and links their slots anew."""
        chains = self.buckets[buckets:]
        del self.buckets[buckets:]
        while len(self.buckets) < buckets:
            buddies = buddies_of(len(self.buckets), buckets)
            chains += self.buckets[buddies]
            self.buckets[buddies] = emptied = array("I", [NONE]) * (buddies.stop - buddies.start)
            self.buckets += emptied
        for slot in chains:
            while slot:
                following = self.chain[slot]
                self.add(self.codes[slot], slot)
                slot = following

    def _replace(self, old: int, new: int, code: i64) -> None:
        bucket = bucket_of(code, len(self.buckets))
        slot = self.buckets[bucket]
        if slot == old:
            self.buckets[bucket] = new
            return
        while self.chain[slot] != old:
            slot = self.chain[slot]
        self.chain[slot] = new


# Finds expired entries without looking at the others.


_STEPS_PER_SECOND: Final = 8
_FOREVER: Final = 2.0**50
_LAST_STEP: Final = int(_FOREVER) * _STEPS_PER_SECOND


class Expiry:
    """Entries that expire at about the same time share a ring, labelled with that time.

    Times are rounded up, by a step or by 1/64 of the time that is left, so the rings stay few.
    """

    def __init__(self, slots: Slots) -> None:
        self._rings = slots.rings("q")
        self._swept_step = _LAST_STEP
        self._due: list[int] = []

    def schedule(self, slot: int, keep_until: float) -> None:
        step = int(keep_until * _STEPS_PER_SECOND) + 1 if keep_until < _FOREVER else _LAST_STEP
        steps_left = step - self._swept_step
        grain = 1 << (steps_left >> 7).bit_length() if steps_left > 0 else 1
        self._rings.append(step + -step % grain, slot)

    def cancel(self, slot: int) -> None:
        self._rings.remove(slot)

    def advance(self, now: float) -> None:
        self._swept_step = int(now * _STEPS_PER_SECOND)
        self._due = [step for step in self._rings.heads if step <= self._swept_step]

    def first_due(self) -> int:
        while self._due:
            if slot := self._rings.heads.get(self._due[-1]):
                return slot
            self._due.pop()
        return NONE
