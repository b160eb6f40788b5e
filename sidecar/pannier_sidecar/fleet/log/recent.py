"""The log entries that this sidecar remembers, so that it can restore those that Redis loses."""

from collections import OrderedDict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from pannier_sidecar.fleet.log.entries import Cursor, LogEntry

# A loss that reaches back further than this cannot be repaired, and ends the epoch instead.
MAX_ENTRIES = 20_000
MAX_BYTES = 8 << 20
MAX_AGE = 300.0


@dataclass(slots=True)
class Remembered:
    entry: LogEntry
    learned_at: float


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
        self.applied: OrderedDict[str, Remembered] = OrderedDict()
        """An unbroken stretch of the log that ends at the cursor, by nonce."""
        self.unread: dict[str, Remembered] = {}
        """Entries that this sidecar wrote and has not read back yet, by nonce."""
        self.invalidations = RecentInvalidations(0)
        self._bytes = 0

    def __contains__(self, nonce: str) -> bool:
        return nonce in self.applied or nonce in self.unread

    def after(self, position: int) -> list[LogEntry]:
        """The entries with a later position, oldest first."""
        newest_first = (known.entry for known in reversed(self.applied.values()))
        later = [*takewhile(lambda entry: entry.position > position, newest_first)]
        unread = [known.entry for known in self.unread.values() if known.entry.position > position]
        return later[::-1] + unread

    def reach_back_to(self, position: int) -> bool:
        return any(known.entry.position <= position for known in islice(self.applied.values(), 1))

    def note_own(self, entry: LogEntry, now: float) -> None:
        if entry.position > self.newest.position:
            self.newest = entry.cursor
        if entry.nonce not in self.applied:
            self.unread.setdefault(entry.nonce, Remembered(entry, now))

    def advance(self, entry: LogEntry, now: float) -> None:
        self.cursor = entry.cursor
        if entry.position > self.newest.position:
            self.newest = self.cursor
        self.unread.pop(entry.nonce, None)
        self.applied[entry.nonce] = Remembered(entry, now)
        self._bytes += len(entry.data)
        while len(self.applied) > MAX_ENTRIES or (
            self._bytes > MAX_BYTES and len(self.applied) > 1
        ):
            self._forget_oldest()

    def restart(self, head: Cursor, stretch: Sequence[Remembered], now: float) -> None:
        """Starts over at `head`. `stretch` is the entries up to it, which may be lost later."""
        self.applied.clear()
        self.unread.clear()
        self._bytes, self.newest = 0, head
        self.invalidations = RecentInvalidations(head.position)
        if stretch and stretch[-1].entry.cursor == head:
            for known in stretch:
                if known.entry.previous != self.cursor.nonce:
                    self.applied.clear()
                    self._bytes = 0
                self.advance(known.entry, known.learned_at)
        else:
            self.advance(LogEntry(head.position, head.nonce, "", b""), now)

    def rewind(self, lost_count: int, lost_own: Collection[str]) -> list[LogEntry]:
        """Forgets the last entries applied, and some unread ones. Returns them, oldest first."""
        lost = [self.applied.popitem()[1].entry for _ in range(lost_count)][::-1]
        self._bytes -= sum(len(entry.data) for entry in lost)
        lost += [self.unread.pop(nonce).entry for nonce in lost_own]
        self.cursor = next(reversed(self.applied.values())).entry.cursor
        self.newest = max([self.cursor, *(known.entry.cursor for known in self.unread.values())])
        return lost

    def prune(self, now: float) -> None:
        """Keeps one entry that is too old, so that a loss of all the younger ones has an end."""
        while len(self.applied) > 1:
            _, second = islice(self.applied.values(), 2)
            if second.learned_at > now - MAX_AGE:
                return
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self._bytes -= len(self.applied.popitem(last=False)[1].entry.data)
