"""What the current thread or task remembers of its own cache calls, until its request ends.

A child task starts with its parent's memory. What the child adds stays its own, since a table is
replaced and never changed in place. What it takes is gone for both, so a miss counts only once.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from time import monotonic
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from pannier.transactions import Transaction, View

T = TypeVar("T")
Name: TypeAlias = tuple[str, str]
"""A scope, which stands for one namespace of one sidecar, and a key in it."""

# The newest are kept, and always all of one `get_many`. Those of copies have room of their own.
MAX_NAMES = 1000
# A write that comes later than this is not taken for the answer to the miss.
LIFETIME_SECONDS = 60


class _Recording(View):
    """A view that records from now on, until it is stopped or its time is up."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._until = monotonic() + seconds
        stack = ExitStack()
        stack.enter_context(self.recording())
        self.stop = stack.close

    def add(self, transaction: Transaction) -> None:
        if monotonic() >= self._until:
            self.stop()
        super().add(transaction)


class Load:
    """The making of a copy, which records the transactions that its caller uses meanwhile.

    Django's miss and its `set` are two calls, and the second may never come. So the recording
    also ends with the miss: when that is forgotten, or too old.
    """

    def __init__(self, as_of: int, seconds: float) -> None:
        self.as_of = as_of
        """The moment of the miss, or 0 if the read got no sure answer."""
        self.view = _Recording(seconds)
        weakref.finalize(self, self.view.stop)


class Miss(NamedTuple):
    missed_at: int
    """For the write of an original, or 0."""
    load: Load | None
    """Only for a key that Django fills with a copy."""
    remembered_at: float

    @property
    def is_recent(self) -> bool:
        return monotonic() - self.remembered_at < LIFETIME_SECONDS


class Memory(Generic[T]):
    def __init__(self, name: str, is_spared: Callable[[T], bool] = lambda _: False) -> None:
        """is_spared: whether an item stays when newer ones would crowd it out."""
        self._is_spared = is_spared
        # Each list holds one item, until some task takes it.
        self._table: ContextVar[Mapping[Name, list[T]]] = ContextVar(name, default={})  # noqa: B039
        self.table = self._table.get

    def remember(self, items: Mapping[Name, T]) -> None:
        table = dict(self.table())
        for name, item in items.items():
            table.pop(name, []).clear()
            table[name] = [item]
        spared: dict[Name, list[T]] = {}
        while len(table) > max(MAX_NAMES, len(items)):
            held = table.pop(name := next(iter(table)))
            if len(spared) < MAX_NAMES and any(map(self._is_spared, held)):
                spared[name] = held
        self._table.set(spared | table if spared else table)

    def take(self, name: Name) -> T | None:
        try:
            return self.table()[name].pop()
        except LookupError:
            return None

    def forget(self, scope: str) -> None:
        for name, held in self.table().items():
            if name[0] == scope:
                held.clear()

    def reset(self) -> None:
        self._table.set({})


# A page must stay a copy, however many other keys are missed while it is rendered.
missed: Memory[Miss] = Memory("missed", lambda miss: miss.load is not None and miss.is_recent)
added: Memory[bool] = Memory("added")


def take_for_write(name: Name) -> Miss | None:
    """Forgets a miss, and returns it if it counts. A copy stays one, however long it takes."""
    miss = missed.take(name)
    if miss is None or miss.is_recent:
        return miss
    return miss._replace(missed_at=0) if miss.load else None


def forget_all(**_: object) -> None:
    missed.reset()
    added.reset()
