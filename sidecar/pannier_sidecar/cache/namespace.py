"""One namespace: its state, its read and write paths, and how an invalidation reaches them all."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Final

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.lending import ClientLeases
from pannier_sidecar.cache.model import NEVER, CacheError, Code, Served
from pannier_sidecar.cache.ports import (
    EVERY_NAMESPACE,
    Fleet,
    Invalidation,
    Notification,
    Origin,
    Sink,
)
from pannier_sidecar.cache.prewarm import Prewarm
from pannier_sidecar.cache.read import Reader
from pannier_sidecar.cache.stats import Durations, Shed
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import MarksSnapshot
from pannier_sidecar.cache.write import Sets
from pannier_sidecar.tasks import TaskGroup

# About 2 ms of work.
MARKS_PER_SWEEP: Final = 2_000
SECONDS_BETWEEN_TIMED_HITS: Final = 0.02


class Namespace:
    """Every change here is made with no `await` in between."""

    def __init__(self, store: Store, fleet: Fleet, tasks: TaskGroup) -> None:
        self.store = store
        self.reader = Reader(store)
        self.client_leases = ClientLeases(store, self.reader, fleet)
        self.sets = Sets(store, fleet, tasks)
        self._context = store.context
        self._trust = store.trust
        self._table = store.table
        self._next_timed_hit_at = NEVER
        self._hit_seconds = 0.0
        self._hits_in_durations = 0

    def hit(self, key: str, now: float) -> bytes | None:
        """The reply to a plain L1 hit, or None if the read needs the reader."""
        if now >= self._trust.until:
            return None
        reply = self._table.hit(key, now)
        if now >= self._next_timed_hit_at and reply:
            self._hit_seconds = self._context.clock() - now
            self._next_timed_hit_at = now + SECONDS_BETWEEN_TIMED_HITS
            self.durations()
        return reply

    def durations(self) -> dict[str, Durations]:
        """How long reads took, by where they were served from.

        A timed hit stands for those around it, so the count is exact and the shape a sample.
        """
        durations, hits = self.store.stats.durations, self._table.hits
        if hits > self._hits_in_durations:
            durations[Served.L1].add(self._hit_seconds, hits - self._hits_in_durations)
            self._hits_in_durations = hits
        return durations

    def begin(self, invalidation: Invalidation) -> None:
        """Makes an invalidation hold here, before it has a place in the log."""
        store, now = self.store, self._context.clock()
        if invalidation.holds_off_sets:
            # A Set is noted only once it is logged, or it would count against itself.
            self._note(invalidation, self._trust.position + 1, now)
        if invalidation.all or invalidation.tags:
            store.marks.begin(invalidation, now)
        self._remove(invalidation)
        if invalidation.all:
            self._remove_everything()
        elif invalidation.tags:
            self._table.revalidate(invalidation.tags)

    def apply(self, invalidation: Invalidation, position: int, *, has_begun: bool) -> None:
        """Applies a logged invalidation. Applying it again is harmless."""
        marks, now = self.store.marks, self._context.clock()
        self._note(invalidation, position, now)
        if not has_begun:
            self._remove(invalidation)
        if invalidation.all and marks.mark_everything(position, invalidation.spared_from):
            self._remove_everything(spares=invalidation.spared_from > 0)
        if invalidation.tags and (tags := marks.mark_tags(invalidation.tags, position, now)):
            self._table.revalidate(tags)

    def recall(self, invalidation: Invalidation, position: int, at: float) -> None:
        """Learns late of an invalidation. What was read meanwhile may be below its minimum."""
        self._note(invalidation, position, at)
        for key in invalidation.min_versions:
            self._table.drop(key)
            self.store.drop_displaced(key)
        self.reader.revoke(invalidation.min_versions)

    def restart(self, snapshot: MarksSnapshot) -> None:
        """Forgets every entry, because invalidations may have been missed."""
        self.store.marks.restart(snapshot, self._context.clock())
        self.forget()

    def forget(self) -> None:
        """Drops every entry, here and in the copies that listeners keep."""
        self._remove_everything()
        self._context.displaced.clear()
        for listener in self._context.listeners:
            listener.missed(self.store.name)

    def sweep(self, now: float) -> bool:
        """Forgets notes that no longer matter. Returns whether more are due."""
        store = self.store
        has_more = store.versions.prune(now) | store.next_loads.prune(now) | store.recent.prune(now)
        before = now - store.freshness.longest_life
        return store.marks.prune(before, self._trust.oldest_mark, MARKS_PER_SWEEP) or has_more

    def is_using(self, origin: Origin | None, sink: Sink | None) -> bool:
        loads = [flight.load for flight in self.reader.airborne]
        return any(load and load.origin is origin for load in loads) or self.sets.is_using(sink)

    def close(self) -> None:
        self.reader.close()
        self.sets.close()

    def _note(self, invalidation: Invalidation, position: int, at: float) -> None:
        """Notes what an invalidation means for the writes and loads that come after it."""
        store = self.store
        store.absences.note_invalidation(invalidation, position, at)
        if store.origin is None or (store.l2 is None and store.sink is not None):
            store.recent.note(invalidation, position, at)
        for key, version in invalidation.min_versions.items():
            store.versions.require(key, version, at)
        for key, version in invalidation.versions.items():
            store.versions.see(key, version, at)

    def _remove(self, invalidation: Invalidation) -> None:
        store, keys = self.store, invalidation.keys
        spares = store.owns_originals and invalidation.spared_from
        for key in keys:
            store.drop_displaced(key)
            if not (spares and (entry := self._table.peek(key)) and entry.is_original):
                self._table.drop(key)
        if self.reader.current:
            self.reader.revoke(keys)
        if store.known_keys is not None:
            store.known_keys.add(keys)
        store.stats.invalidations[invalidation.source] += invalidation.name_count
        for listener in self._context.listeners:
            listener.invalidated(invalidation)

    def _remove_everything(self, *, spares: bool = False) -> None:
        """Empties L1. Where Redis holds the originals, those that are spared are read again."""
        if spares and self.store.owns_originals:
            self.store.drop_invalidated()
        else:
            self._table.clear()
        self.reader.revoke(list(self.reader.current))
        if self.store.known_keys is not None:
            self.store.known_keys.discard()


# All of a sidecar's namespaces: what the API calls, and what the fleet's log is applied to.


SWEEP_INTERVAL: Final = 0.25
NAMESPACES_PER_TURN: Final = 100
# Other sidecars' prewarms that may queue here: about 60 MB of short keys.
MAX_QUEUED_PREWARM_KEYS: Final = 1_000_000


class Cache:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.namespaces: dict[str, Namespace] = {}
        self._prewarms: deque[tuple[Namespace, Sequence[str]]] = deque()
        self._queued_prewarm_keys = 0
        self._has_prewarms = asyncio.Event()

    def namespace(self, name: str) -> Namespace:
        if (namespace := self.namespaces.get(name)) is None:
            known = ", ".join(sorted(self.namespaces))
            raise CacheError(Code.NOT_FOUND, f"unknown namespace {name[:200]!r}; known: {known}")
        return namespace

    def begin(self, invalidation: Invalidation) -> None:
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.begin(invalidation)

    def apply(self, invalidation: Invalidation, position: int, *, has_begun: bool) -> None:
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.apply(invalidation, position, has_begun=has_begun)
        elif invalidation.namespace == EVERY_NAMESPACE:
            for name, namespace in self.namespaces.items():
                own = invalidation.copy()
                own.namespace = name
                namespace.apply(own, position, has_begun=False)
        self._advance(max(self.context.trust.position, position))

    def settle(self, invalidation: Invalidation, begun_by: float) -> None:
        """The invalidation is logged and applied, so it no longer needs a mark on the clock."""
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.store.marks.settle(invalidation, begun_by)

    def restart(self, position: int, marks: Mapping[str, MarksSnapshot]) -> None:
        """Starts over at this position, because invalidations may have been missed."""
        self.context.trust.remembers_from = position
        self._advance(position)
        for name, namespace in self.namespaces.items():
            namespace.restart(marks.get(name) or MarksSnapshot([]))

    def recall(self, invalidation: Invalidation, position: int, age_seconds: float) -> None:
        """Remembers an invalidation that was not applied, such as one from before `restart`."""
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.recall(invalidation, position, self.context.clock() - age_seconds)

    def notify(self, name: str, key: str, notification: Notification) -> None:
        if namespace := self.namespaces.get(name):
            namespace.reader.notify(key, notification)

    def note_shed(self, name: str, cause: Shed) -> None:
        if namespace := self.namespaces.get(name):
            namespace.store.stats.note_shed(cause, self.context.clock())

    def queue_prewarm(self, name: str, keys: Sequence[str]) -> None:
        if (namespace := self.namespaces.get(name)) is None:
            return
        if self._queued_prewarm_keys + len(keys) > MAX_QUEUED_PREWARM_KEYS:
            self.note_shed(name, "prewarm_backlog")
            return
        self._prewarms.append((namespace, keys))
        self._queued_prewarm_keys += len(keys)
        self._has_prewarms.set()

    async def run_prewarms(self) -> None:
        while True:
            await self._has_prewarms.wait()
            while self._prewarms:
                namespace, keys = self._prewarms.popleft()
                async for warmed in Prewarm(namespace.store, namespace.reader, keys):
                    self._queued_prewarm_keys -= len(warmed)
            self._has_prewarms.clear()

    async def run_sweeps(self) -> None:
        while True:
            is_due = self.context.l1.sweep(self.context.clock())
            for count, namespace in enumerate(list(self.namespaces.values()), 1):
                is_due |= namespace.sweep(self.context.clock())
                if count % NAMESPACES_PER_TURN == 0:
                    await asyncio.sleep(0)
            await asyncio.sleep(0 if is_due else SWEEP_INTERVAL)

    def _advance(self, position: int) -> None:
        trust = self.context.trust
        trust.position = position
        for listener in self.context.listeners:
            listener.advanced(trust.as_of)
