"""Turns what a load returned into an entry, and decides whether it may be cached."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from pannier_sidecar.cache.absences import Refusal
from pannier_sidecar.cache.fleet import Ending, Lease
from pannier_sidecar.cache.model import NEVER, Entry, Record
from pannier_sidecar.cache.read.flights import Flight
from pannier_sidecar.cache.store import Store


@dataclass(slots=True, eq=False)
class Attempt:
    """One load for a flight, by the origin or by an application."""

    flight: Flight
    lease: Lease | None
    load_id: int
    position: int
    began_at: float

    @classmethod
    def begin(cls, store: Store, flight: Flight, lease: Lease | None, now: float) -> Self:
        flight.marks_seen = store.marks.changes
        load_id = store.context.new_load_id() if lease is None else lease.load_id
        return cls(flight, lease, load_id, store.trust.position, now)

    def give_up(self, ending: Ending) -> None:
        """Gives the lease back, which tells the sidecars that wait for it how the load ended."""
        if self.lease is not None:
            self.lease.l2.release(self.lease, ending)
            self.lease = None


class Verdict(NamedTuple):
    record: Record
    entry: Entry
    not_cached: str
    """Why the record itself may not be cached, if so."""
    is_invalidated: bool


def judge(store: Store, attempt: Attempt, record: Record, now: float) -> Verdict:
    """Gives the lease back unless the verdict is that the record may be cached."""
    key = attempt.flight.key
    if attempt.lease and attempt.lease.l2 is not store.l2 and not attempt.flight.is_current:
        # After a reload, the record gets other tags than the sidecars of the former settings need.
        attempt.give_up("ended")
    record = store.with_own_tags(key, record)
    entry = store.entry_of(record, attempt.load_id, attempt.position, attempt.began_at, now)
    if attempt.flight.is_unsure and store.origin is None:
        entry.recheck_at = NEVER  # It must not hide an original that Redis holds.
    if reason := _why_not_cached(store, key, record, entry, now):
        store.stats.note_not_cached(reason)
        store.absences.note_record(key, reason, record, now)
        store.next_loads.discard(key)
        attempt.give_up("uncacheable")
        if attempt.flight.is_current:
            # The source has given a newer record, so the older one must not be served stale.
            store.table.drop(key)
        return Verdict(record, entry, reason, False)
    if record.version:
        store.versions.see(key, record.version, now)
        if store.l2 is None and store.origin is None:
            store.versions.see_cached(key, record.version, entry.fresh_until)
    if is_invalidated := store.marks.kills(entry):
        store.stats.not_cached["invalidated"] += 1
        store.absences.note_tags(key, entry.tags, entry.position)
        attempt.give_up("ended")
    if is_invalidated or not attempt.flight.is_current:
        store.absences.note_record(key, "invalidated", record, now)
    else:
        store.absences.note_stored(key)
    return Verdict(record, entry, "", is_invalidated)


def _why_not_cached(
    store: Store, key: str, record: Record, entry: Entry, now: float
) -> Refusal | None:
    if record.no_store:
        return "no_store"
    if entry.fresh_until <= now:
        return "zero_ttl"
    if store.versions.is_outdated(key, record.version, now):
        return "below_min_version"
    return store.broken_limit(record)
