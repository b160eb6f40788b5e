"""The near cache: replies that the sidecar lets this process reuse, bounded in bytes.

A copy is good while its time lasts, its sidecar lives and its two stamps are unchanged. The sidecar
raises a stamp before it acknowledges an invalidation, so a hit needs no message, thread or lock.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

from pannier.stamps import ALIVE_WORD, ID_WORD, LOCK_WORD
from pannier.v1 import cache_pb2 as pb

# A copy's object, numbers and places in two tables.
OVERHEAD_BYTES = 600
# One value may not push out more than this share of the others.
LARGEST_SHARE = 4
# An expired copy is kept this long, so that its hits reach the sidecar with the next read.
LINGER_SECONDS = 5


class _File(NamedTuple):
    id: int
    stamps: memoryview
    alive: int
    """What the lock word holds while the sidecar lives."""


class Copy:
    __slots__ = (
        "alive",
        "hits",
        "key_slot",
        "key_stamp",
        "namespace_slot",
        "namespace_stamp",
        "stamps",
        "until",
        "value",
        "version",
        "weight",
    )

    def __init__(self, key: str, reply: pb.GetResponse, file: _File, sent_at: float) -> None:
        reuse = reply.reuse
        self.value = reply.value if reply.outcome == pb.OUTCOME_FOUND else None
        self.version = reply.version
        self.stamps, self.alive = file.stamps, file.alive
        self.key_slot, self.key_stamp = reuse.key_slot, reuse.key_stamp
        self.namespace_slot, self.namespace_stamp = reuse.namespace_slot, reuse.namespace_stamp
        self.until = sent_at + reuse.for_ms / 1000
        self.hits = 0
        self.weight = len(self.value or b"") + sys.getsizeof(key) + OVERHEAD_BYTES


class NamespaceCopies:
    """One namespace's copies."""

    __slots__ = ("__weakref__", "by_key", "dropped_hits", "expired_at", "hits")

    def __init__(self) -> None:
        self.by_key: dict[str, Copy] = {}
        self.hits = 0
        """All of them, reported or not."""
        self.dropped_hits = 0
        """The unreported hits of copies that are gone. The namespace's next read reports them."""
        self.expired_at = 0.0
        """When copies were last ended with no stamp. A reply to an earlier request may be old."""

    def hit(self, key: str) -> Copy | None:
        copy = self.by_key.get(key)
        if (
            copy is not None
            and (stamps := copy.stamps)[copy.key_slot] == copy.key_stamp
            and stamps[copy.namespace_slot] == copy.namespace_stamp
            and stamps[LOCK_WORD] == copy.alive
            and monotonic() < copy.until
        ):
            copy.hits += 1
            self.hits += 1
            return copy
        return None

    def discard(self, keys: Iterable[str]) -> None:
        """Ends these keys' copies. No stamp does so when a load replaces a value."""
        for key in keys:
            if copy := self.by_key.get(key):
                copy.until = 0

    def take_hits(self, key: str) -> int:
        if (copy := self.by_key.get(key)) is None:
            return 0
        hits, copy.hits = copy.hits, 0
        return min(hits, 2**32 - 1)

    def take_dropped_hits(self) -> int:
        hits, self.dropped_hits = self.dropped_hits, 0
        return hits


class NearCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self.is_on = False
        self._file: _File | None = None
        self._namespaces: dict[str, NamespaceCopies] = {}
        # Copies last about a second and are then stored anew, so the oldest is the coldest.
        self._by_age: OrderedDict[tuple[NamespaceCopies, str], Copy] = OrderedDict()
        # The garbage collector may end a forgotten call, and so run `expire`, inside this lock.
        self._lock = threading.RLock()

    @property
    def hits(self) -> int:
        return sum(copies.hits for copies in list(self._namespaces.values()))

    def reset_hits(self) -> None:
        for copies in list(self._namespaces.values()):
            copies.hits = 0

    def copies_of(self, namespace: str) -> NamespaceCopies:
        return self._namespaces.get(namespace) or self._namespaces.setdefault(
            namespace, NamespaceCopies()
        )

    def attach(self, stamps: memoryview | None) -> None:
        """Follows a sidecar's stamps. With none, it holds nothing."""
        if self._file is None or self._file.stamps is not stamps:
            self.clear()
            self._file = None
            if stamps is not None and self.max_bytes:
                self._file = _File(stamps[ID_WORD], stamps, stamps[ALIVE_WORD])
        self.is_on = self._file is not None

    def keep(
        self, copies: NamespaceCopies, key: str, reply: pb.GetResponse, sent_at: float
    ) -> None:
        file = self._file
        if file is None or reply.reuse.file_id != file.id:
            if self._by_age:
                with self._lock:
                    self._evict(sent_at - LINGER_SECONDS)
            return
        copy = Copy(key, reply, file, sent_at)
        if copy.weight * LARGEST_SHARE > self.max_bytes:
            return
        with self._lock:
            if sent_at <= copies.expired_at:
                return
            if (replaced := self._by_age.pop((copies, key), None)) is not None:
                self.used_bytes -= replaced.weight
                copy.hits = replaced.hits
            self._by_age[copies, key] = copies.by_key[key] = copy
            self.used_bytes += copy.weight
            self._evict(sent_at - LINGER_SECONDS)

    def expire(self, namespace: str, keys: Iterable[str] | None) -> None:
        """Ends these keys' copies, or all of the namespace's, when no sidecar raises a stamp."""
        copies = self.copies_of(namespace)
        with self._lock:
            copies.expired_at = monotonic()
            copies.discard(list(copies.by_key) if keys is None else keys)

    def clear(self) -> None:
        with self._lock:
            for copies in list(self._namespaces.values()):
                copies.dropped_hits += sum(copy.hits for copy in list(copies.by_key.values()))
                copies.by_key.clear()
            self._by_age.clear()
            self.used_bytes = 0

    def take_dropped_hits(self) -> dict[str, int]:
        """By namespace, for those that have any."""
        namespaces = list(self._namespaces.items())
        return {name: hits for name, copies in namespaces if (hits := copies.take_dropped_hits())}

    def after_fork(self) -> None:
        """One of the parent's threads may have been changing the copies."""
        self._lock = threading.RLock()
        self.clear()
        self.take_dropped_hits()  # They are the parent's to report.

    def _evict(self, expired_by: float) -> None:
        while self._by_age:
            (copies, key), oldest = next(iter(self._by_age.items()))
            if self.used_bytes <= self.max_bytes and oldest.until > expired_by:
                return
            del self._by_age[copies, key], copies.by_key[key]
            self.used_bytes -= oldest.weight
            copies.dropped_hits += oldest.hits
