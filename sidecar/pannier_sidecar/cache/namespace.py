"""One namespace: its state, its read and write paths, and how an invalidation reaches them all."""

from pannier_sidecar.cache.fleet import Fleet, Invalidation
from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.origin import Origin, Sink
from pannier_sidecar.cache.read.answers import Served
from pannier_sidecar.cache.read.reader import Reader
from pannier_sidecar.cache.stats import Durations
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity.marks import MarksSnapshot
from pannier_sidecar.cache.write.sets import Sets
from pannier_sidecar.tasks import TaskGroup

# About 2 ms of work.
MARKS_PER_SWEEP = 2_000
SECONDS_BETWEEN_TIMED_HITS = 0.02


class Namespace:
    """Every change here is made with no `await` in between."""

    def __init__(self, store: Store, fleet: Fleet, tasks: TaskGroup) -> None:
        self.store = store
        self.reader = Reader(store, fleet)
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
        """A timed hit stands for those around it, so the count is exact and the shape a sample."""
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
        self.reader.revoke(invalidation.min_versions)

    def restart(self, snapshot: MarksSnapshot) -> None:
        """Forgets every entry, because invalidations may have been missed."""
        self.store.marks.restart(snapshot, self._context.clock())
        self.forget()

    def forget(self) -> None:
        """Drops every entry, here and in the copies that listeners keep."""
        self._remove_everything()
        for listener in self._context.listeners:
            listener.missed(self.store.name)

    def sweep(self, now: float) -> bool:
        """Forgets notes that no longer matter. Returns whether more are due."""
        store = self.store
        has_more = store.versions.prune(now) | store.next_loads.prune(now) | store.recent.prune(now)
        before = now - store.freshness.longest_life
        return store.marks.prune(before, self._trust.oldest_mark, MARKS_PER_SWEEP) or has_more

    def is_using(self, origin: Origin | None, sink: Sink | None) -> bool:
        return self.reader.loader.is_using(origin) or self.sets.is_using(sink)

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
            if not (spares and (entry := self._table.peek(key)) and entry.is_original):
                self._table.drop(key)
        if self.reader.flights.current:
            self.reader.revoke(keys)
        if store.known_keys is not None:
            store.known_keys.add(keys)
        count = len(keys) + len(invalidation.tags) + invalidation.all
        store.stats.invalidations[invalidation.source] += count
        for listener in self._context.listeners:
            listener.invalidated(invalidation)

    def _remove_everything(self, *, spares: bool = False) -> None:
        """Empties L1. Where Redis holds the originals, those that are spared are read again."""
        if spares and self.store.owns_originals:
            self.store.drop_invalidated()
        else:
            self._table.clear()
        self.reader.revoke(list(self.reader.flights.current))
        if self.store.known_keys is not None:
            self.store.known_keys.discard()
