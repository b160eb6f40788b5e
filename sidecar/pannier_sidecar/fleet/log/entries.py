"""The invalidation log's entries, as they are written and read."""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from random import Random
from typing import Any, Final, NamedTuple, Self, cast

from mypy_extensions import mypyc_attr
from pydantic import ValidationError
from pydantic_core import to_json

from pannier_sidecar.cache.ports import Invalidation
from pannier_sidecar.fleet.log.change import Change

# One entry must not hold up Redis, or the sidecars that apply it, for more than a millisecond.
MAX_NAMES_PER_ENTRY: Final = 500
MAX_CHARACTERS_PER_ENTRY: Final = 16_384
ENTRIES_PER_READ: Final = 200
# A position is a time on Redis's clock, in microseconds.
MICROSECONDS: Final = 1_000_000

_FIELD_NAMES: Final = [b"e", b"n", b"p", b"d"]
_parse_change: Final = Change.__pydantic_validator__.validate_json
# A nonce has to be unique, not secret, so it is not worth a system call.
_random = Random()


def encode(member: str, **fields: object) -> bytes:
    given = {name: value for name, value in fields.items() if value}
    return to_json({"format": 1, "member": member, **given})


def new_nonce() -> str:
    return _random.getrandbits(64).to_bytes(8).hex()


def slices(names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Splits keys or tags into what one entry may hold."""
    start = characters = 0
    for end, name in enumerate(names, 1):
        characters += len(name)
        if end - start == MAX_NAMES_PER_ENTRY or characters >= MAX_CHARACTERS_PER_ENTRY:
            yield names[start:end]
            start, characters = end, 0
    if start < len(names):
        yield names[start:]


class Cursor(NamedTuple):
    position: int
    nonce: str


@mypyc_attr(acyclic=True)
class LogEntry:
    __slots__ = ("data", "learned_at", "nonce", "position", "previous")

    def __init__(self, position: int, nonce: str, previous: str, data: bytes) -> None:
        self.position = position
        self.nonce = nonce
        self.previous = previous
        self.data = data
        self.learned_at = 0.0
        """When this sidecar came to remember it."""

    @classmethod
    def parse(cls, raw: list[Any]) -> Self:
        """Reads an entry as Redis returns it.

        An entry that another program wrote comes out with nonces that continue nothing.
        """
        stream_id, fields = raw
        position = int(stream_id.partition(b"-")[0])
        if fields[::2] != _FIELD_NAMES:
            return cls(position, "?", "?", b"")
        return cls(position, fields[3].decode("latin-1"), fields[5].decode("latin-1"), fields[7])

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.position, self.nonce)

    def change(self) -> Change | None:
        """Decodes the entry's data. None if it is in a format that this version cannot read."""
        try:
            return cast(Change, _parse_change(self.data))
        except ValidationError:
            return None

    def invalidation(self) -> Invalidation | None:
        change = self.change()
        return change.invalidation if change else None

    def repetition(self) -> Invalidation | None:
        change = self.change()
        return change.repetition(self.position) if change else None


@dataclass(slots=True)
class Page:
    """The entries after some position, and where the log begins and ends."""

    epoch: str
    first_position: int
    head: Cursor
    entries: list[LogEntry]

    @classmethod
    def parse(cls, raw: list[Any]) -> Self:
        epoch, first_position, position, nonce, entries = raw
        head = Cursor(position, nonce.decode("latin-1"))
        return cls(epoch.decode("latin-1"), first_position, head, [*map(LogEntry.parse, entries)])

    def continues(self, cursor: Cursor) -> bool:
        """Whether nothing is missing or different between the cursor and the page's end."""
        nonce = cursor.nonce
        for entry in self.entries:
            if entry.previous != nonce:
                return False
            nonce = entry.nonce
        return bool(self.entries) or nonce == self.head.nonce


# The log entries that this sidecar remembers, so that it can restore those that Redis loses.


# A loss that reaches back further than this cannot be repaired, and ends the epoch instead.
MAX_ENTRIES: Final = 20_000
MAX_BYTES: Final = 8 << 20
MAX_AGE: Final = 300.0


class RecentInvalidations:
    """The entries that may have ended an original. No flood of writes pushes them out."""

    def __init__(self, position: int) -> None:
        self.entries: deque[LogEntry] = deque()
        self.complete_after = position
        self._bytes = 0

    def add(self, entry: LogEntry) -> None:
        self.entries.append(entry)
        self._bytes += len(entry.data)
        while len(self.entries) > MAX_ENTRIES or self._bytes > MAX_BYTES:
            oldest = self.entries.popleft()
            self._bytes -= len(oldest.data)
            self.complete_after = max(self.complete_after, oldest.position)

    def after(self, position: int) -> list[LogEntry]:
        return [entry for entry in self.entries if entry.position > position]


class RecentEntries:
    def __init__(self) -> None:
        self.cursor = Cursor(0, "")
        """The last entry applied."""
        self.newest = self.cursor
        """The last entry applied, or a later one that this sidecar wrote."""
        self.applied: OrderedDict[str, LogEntry] = OrderedDict()
        """An unbroken stretch of the log that ends at the cursor, by nonce."""
        self.unread: dict[str, LogEntry] = {}
        """Entries that this sidecar wrote and has not read back yet, by nonce."""
        self.invalidations = RecentInvalidations(0)
        self._bytes = 0

    def __contains__(self, nonce: str) -> bool:
        return nonce in self.applied or nonce in self.unread

    def after(self, position: int) -> list[LogEntry]:
        """The entries with a later position, oldest first."""
        later = [*takewhile(lambda e: e.position > position, reversed(self.applied.values()))]
        return later[::-1] + [entry for entry in self.unread.values() if entry.position > position]

    def reach_back_to(self, position: int) -> bool:
        return any(entry.position <= position for entry in islice(self.applied.values(), 1))

    def note_own(self, entry: LogEntry, now: float) -> None:
        if entry.position > self.newest.position:
            self.newest = entry.cursor
        if entry.nonce not in self.applied:
            entry.learned_at = now
            self.unread.setdefault(entry.nonce, entry)

    def advance(self, entry: LogEntry, now: float) -> None:
        self.cursor = entry.cursor
        if entry.position > self.newest.position:
            self.newest = self.cursor
        self.unread.pop(entry.nonce, None)
        self.applied[entry.nonce], entry.learned_at = entry, now
        self._bytes += len(entry.data)
        while len(self.applied) > MAX_ENTRIES or (
            self._bytes > MAX_BYTES and len(self.applied) > 1
        ):
            self._forget_oldest()

    def restart(self, head: Cursor, stretch: Sequence[LogEntry], now: float) -> None:
        """Starts over at `head`. `stretch` is the entries up to it, which may be lost later."""
        self.applied.clear()
        self.unread.clear()
        self._bytes, self.newest = 0, head
        self.invalidations = RecentInvalidations(head.position)
        if stretch and stretch[-1].cursor == head:
            for entry in stretch:
                if entry.previous != self.cursor.nonce:
                    self.applied.clear()
                    self._bytes = 0
                self.advance(entry, entry.learned_at)
        else:
            self.advance(LogEntry(head.position, head.nonce, "", b""), now)

    def rewind(self, lost_count: int, lost_own: Collection[str]) -> list[LogEntry]:
        """Forgets the last entries applied, and some unread ones. Returns them, oldest first."""
        lost = [self.applied.popitem()[1] for _ in range(lost_count)][::-1]
        self._bytes -= sum(len(entry.data) for entry in lost)
        lost += [self.unread.pop(nonce) for nonce in lost_own]
        self.cursor = next(reversed(self.applied.values())).cursor
        self.newest = max([self.cursor, *[entry.cursor for entry in self.unread.values()]])
        return lost

    def prune(self, now: float) -> None:
        """Keeps one entry that is too old, so that a loss of all the younger ones has an end."""
        while len(self.applied) > 1:
            _, second = islice(self.applied.values(), 2)
            if second.learned_at > now - MAX_AGE:
                return
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self._bytes -= len(self.applied.popitem(last=False)[1].data)
