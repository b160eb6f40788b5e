"""What a sidecar remembers about keys and tags, all within one budget of bytes.

Other pods decide how much there is to remember, by what they invalidate. Past the budget, the
largest map forgets its oldest names, so a flood in one namespace costs the others nothing. Each
map's owner says what stands in for a name that is forgotten.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar
from weakref import WeakSet

from mypy_extensions import mypyc_attr

Value = TypeVar("Value")

# What a name costs besides its characters: its place in a table, and a value of a few numbers.
ITEM_BYTES: Final = 330
# The share of the budget that is freed at a time, which takes well under a millisecond.
STEP: Final = 1 / 256
# About a millisecond of work.
ITEMS_PER_PRUNE: Final = 1_000
# A smaller table is not worth rebuilding.
MIN_ITEMS_TO_COMPACT: Final = 1024


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.maps: WeakSet[BoundedMap[Any]] = WeakSet()
        self.room = max_bytes
        """What may be added before the maps are measured again."""

    @property
    def used_bytes(self) -> int:
        return sum(each.used_bytes for each in self.maps)

    def make_room(self) -> None:
        step = int(self.max_bytes * STEP) + 1
        while (room := self.max_bytes - self.used_bytes) < step:
            largest = max(self.maps, key=lambda each: each.used_bytes)
            goal = max(largest.used_bytes - step, 0)
            while largest.used_bytes > goal:
                largest.forget_oldest()
        self.room = room


@mypyc_attr(weakrefs=True)
class BoundedMap(Generic[Value]):
    """Values by name, oldest first. Read `items` freely, but change it only through the methods."""

    def __init__(self, budget: Budget, on_forget: Callable[[str, Value], None] | None = None):
        self.items: OrderedDict[str, Value] = OrderedDict()
        self.used_bytes = 0
        self._budget = budget
        self._on_forget = on_forget
        self._forgotten = 0
        budget.maps.add(self)

    def put(self, name: str, value: Value) -> None:
        """Makes the name the newest."""
        items, budget = self.items, self._budget
        if name in items:
            items[name] = value
            items.move_to_end(name)
            return
        items[name], size = value, _bytes_of(name)
        self.used_bytes += size
        budget.room -= size
        if budget.room < 0:
            budget.make_room()

    def oldest(self) -> Value | None:
        return next(iter(self.items.values()), None)

    def forget_oldest(self) -> None:
        name, value = next(iter(self.items.items()))
        if self._on_forget is not None:
            self._on_forget(name, value)
        self.discard(name)
        self._forgotten += 1
        if self._forgotten > max(4 * len(self.items), MIN_ITEMS_TO_COMPACT):
            # A dict keeps its largest size for as long as nothing is added.
            self.items, self._forgotten = OrderedDict(self.items), 0

    def discard(self, name: str) -> None:
        if self.items.pop(name, None) is not None:
            self.used_bytes -= _bytes_of(name)

    def clear(self) -> None:
        self.items, self.used_bytes = OrderedDict(), 0


class ExpiringMap(BoundedMap[tuple[Value, float]]):
    """Keeps each value for `ttl` seconds from when it was set, while the budget allows."""

    def __init__(
        self,
        ttl: float,
        budget: Budget,
        on_forget: Callable[[str, tuple[Value, float]], None] | None = None,
    ) -> None:
        super().__init__(budget, on_forget)
        self.ttl = ttl

    def get(self, name: str, default: Value, now: float) -> Value:
        item = self.items.get(name)
        return item[0] if item and now < item[1] else default

    def set(self, name: str, value: Value, since: float) -> None:
        """Keeps a value under the name.

        Its `ttl` counts from `since`, which may be in the future.
        """
        self.put(name, (value, since + self.ttl))

    def prune(self, now: float) -> bool:
        """Forgets some of what has expired. Returns whether more is due."""
        for _ in range(ITEMS_PER_PRUNE):
            if (oldest := self.oldest()) is None or oldest[1] > now:
                return False
            self.forget_oldest()
        return True


def _bytes_of(name: str) -> int:
    return ITEM_BYTES + len(name) * (1 if name.isascii() else 4)
