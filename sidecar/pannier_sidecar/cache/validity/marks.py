"""The check against tag and namespace invalidations that every entry passes, in any tier.

An entry carries the log position that its loader knew when the load began. A mark is the position
of the last invalidation of a tag or a namespace. The entry is dead if a mark that concerns it is
later. Invalidating is therefore one write, however many entries it reaches.

Tag marks cannot be kept for ever. The floor stands in for those that were forgotten, and ends every
tagged entry that is older. A copy is then loaded again. An original cannot be, so its tags are
checked once more, and it gets a position after the floor if none of them has ended it. That check
uses Redis's marks. With no Redis, it is made on all of L1 before a mark is forgotten.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pannier_sidecar.cache.fleet import COPIES_ONLY, Invalidation
from pannier_sidecar.cache.history import BoundedMap, Budget
from pannier_sidecar.cache.model import ANY_TAG, NEVER, Entry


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
        """Returns whether the mark is new."""
        originals = min(spared_from or position, position)
        if position <= self.copies and originals <= self.originals:
            return False
        self.copies, self.originals = max(self.copies, position), max(self.originals, originals)
        self.changes += 1
        return True

    def mark_tags(self, tags: Iterable[str], position: int, now: float) -> list[str]:
        """Returns the tags whose marks are new."""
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

    def prune(self, before: float, below: float, most: int) -> bool:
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
