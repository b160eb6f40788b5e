"""The invalidations that a process still owes its sidecar, bounded in bytes. It does no I/O.

An invalidation is *unsent* until a sidecar answers it. If the answer is UNAVAILABLE it is *held*:
that sidecar has applied it and is retrying Redis, so reads may go on, but a kill would lose it.
Any reconnect may have reached a new sidecar, so it makes the held ones unsent again.

A caller's invalidation ends originals too, so nothing can stand in for it. What a failed Set leaves
is *copies only*, and `all` for copies stands in for any number of those. The two sorts have their
own entries and their own room, so neither weakens the other or crowds it out.
"""

import logging
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pannier.v1 import cache_pb2 as pb

log = logging.getLogger("pannier")

# For each sort: about 15,000 short keys.
MAX_BYTES = 4 << 20
# An entry's objects and its place in a table.
OVERHEAD_BYTES = 220
NOT_KEPT = (
    "an invalidation in %r is lost: it was not kept, since too many are waiting, so an original"
    " that it named may stay"
)


class Name(NamedTuple):
    namespace: str
    kind: Literal["key", "tag", "all"]
    text: str = ""
    copies_only: bool = False

    @property
    def weight(self) -> int:
        return sys.getsizeof(self.text) + OVERHEAD_BYTES


@dataclass(slots=True, eq=False)
class Entry:
    """A name that is invalidated again gets a new entry, which an earlier send cannot settle."""

    name: Name
    min_version: int


class Backlog:
    def __init__(self) -> None:
        self.unsent: dict[Name, Entry] = {}
        self.held: dict[Name, Entry] = {}
        self.reconnects = 0
        self.lost = 0
        """How many names have been given up."""
        self._bytes = {False: 0, True: 0}
        """By `copies_only`."""
        self._warned_of: set[str] = set()
        """The namespaces that have found no room since the backlog was last empty."""
        # The garbage collector may end a forgotten call, which adds, while this thread is inside.
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self.unsent) + len(self.held)

    def add(
        self, request: pb.InvalidateRequest, *, may_drop_copies: bool = True
    ) -> tuple[list[Entry], bool]:
        """Returns the request's entries, and whether all of its names found room.

        may_drop_copies: for names that find none, keep an invalidation of all copies instead.
        """
        namespace, copies_only = request.namespace, request.copies_only
        names = [
            *(Name(namespace, "key", key, copies_only) for key in request.keys),
            *(Name(namespace, "tag", tag, copies_only) for tag in request.tags),
            *([Name(namespace, "all", "", copies_only)] if request.all else ()),
        ]
        entries = []
        with self._lock:
            for name in filter(self._has_room, names):
                version = request.min_versions.get(name.text, 0) if name.kind == "key" else 0
                entries.append(self._put(name, version))
                if self._bytes[True] > MAX_BYTES:
                    self._trade_copies()
            if len(entries) == len(names):
                return entries, True
            self.lost += len(names) - len(entries)
            if may_drop_copies:
                self._put(Name(namespace, "all", copies_only=True))
            is_news = namespace not in self._warned_of
            self._warned_of.add(namespace)
        if is_news:
            log.warning(NOT_KEPT, namespace)
        return entries, False

    def due(self, *, with_held: bool) -> list[list[Entry]]:
        """The entries to send, in one list for each namespace and sort."""
        with self._lock:
            entries = [*self.unsent.values(), *(self.held.values() if with_held else ())]
        grouped: dict[tuple[str, bool], list[Entry]] = {}
        for entry in entries:
            grouped.setdefault((entry.name.namespace, entry.name.copies_only), []).append(entry)
        return list(grouped.values())

    def settle(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                if self._find(entry.name) is entry:
                    self._remove(entry.name)
            if not self:
                self._warned_of.clear()

    def give_up(self, entries: Iterable[Entry], refusal: object) -> None:
        """Drops entries that the sidecar has refused, and says so."""
        with self._lock:
            # Another sender may have been refused too.
            lost = [entry for entry in entries if self._find(entry.name) is entry]
            self.lost += len(lost)
            self.settle(lost)
        if lost:
            text = "kept invalidations in %r are lost, since the sidecar refused them (%s): %d"
            log.warning(text, lost[0].name.namespace, refusal, len(lost))

    def hold(self, entries: Iterable[Entry], reconnects: int) -> None:
        """Takes the count of reconnects from before the entries were sent."""
        with self._lock:
            for entry in entries if reconnects == self.reconnects else ():
                if self.unsent.get(entry.name) is entry:
                    self.held[entry.name] = entry
                    del self.unsent[entry.name]

    def note_reconnect(self) -> None:
        with self._lock:
            self.reconnects += 1
            self.unsent.update(self.held)
            self.held.clear()

    def after_fork(self) -> None:
        """A thread may have been halfway through a change, but every change adds first."""
        self._lock = threading.RLock()
        self.unsent, self.held, self.lost = self.held | self.unsent, {}, 0
        self._bytes = {False: 0, True: 0}
        for name in self.unsent:
            self._bytes[name.copies_only] += name.weight

    def _find(self, name: Name) -> Entry | None:
        return self.unsent.get(name) or self.held.get(name)

    def _has_room(self, name: Name) -> bool:
        if name.copies_only or name.kind == "all" or self._find(name):
            return True
        return self._bytes[False] + name.weight <= MAX_BYTES

    def _put(self, name: Name, min_version: int = 0) -> Entry:
        if (earlier := self._find(name)) is None:
            self._bytes[name.copies_only] += name.weight
        else:
            min_version = max(min_version, earlier.min_version)
        self.unsent[name] = entry = Entry(name, min_version)
        self.held.pop(name, None)
        return entry

    def _remove(self, name: Name) -> None:
        if self.unsent.pop(name, None) or self.held.pop(name, None):
            self._bytes[name.copies_only] -= name.weight

    def _trade_copies(self) -> None:
        """Trades the fullest namespace's copies-only keys for all of its copies."""
        lists = [entries for entries in self.due(with_held=True) if entries[0].name.copies_only]
        fullest = max(lists, key=lambda entries: sum(entry.name.weight for entry in entries))
        self._put(Name(fullest[0].name.namespace, "all", copies_only=True))
        self.settle(fullest)


def request_of(entries: list[Entry]) -> pb.InvalidateRequest:
    """Takes entries from one list of `due`."""
    names = [entry.name for entry in entries]
    return pb.InvalidateRequest(
        namespace=names[0].namespace,
        keys=[name.text for name in names if name.kind == "key"],
        tags=[name.text for name in names if name.kind == "tag"],
        all=any(name.kind == "all" for name in names),
        copies_only=names[0].copies_only,
        skip_invalid=True,
        min_versions={e.name.text: e.min_version for e in entries if e.min_version},
    )
