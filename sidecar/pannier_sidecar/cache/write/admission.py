"""Decides whether a Set's value may be cached, by all that this sidecar has heard."""

from pannier_sidecar.cache.absences import Refusal
from pannier_sidecar.cache.fleet import Write
from pannier_sidecar.cache.store import Store


def is_outdated(store: Store, key: str, version: int, now: float) -> bool:
    """Whether the key is known to have a higher version. Such a Set is never cached."""
    if not version:
        return False
    cached = max(_version_in_l1(store, key), store.versions.cached.get(key, 0, now))
    return version < cached or store.versions.is_outdated(key, version, now)


def may_end_a_lower_version(store: Store, key: str, version: int) -> bool:
    """Whether an outdated Set must still go to Redis, which removes any value that is older yet.

    1. This sidecar hears of v3, and Redis then loses all that it had.
    2. A new sidecar, which knows no better, stores v1.
    3. A Set of v2 comes here. If it changed nothing, v1 would stay.
    """
    return store.l2 is not None and store.origin is None and _version_in_l1(store, key) < version


def _version_in_l1(store: Store, key: str) -> int:
    entry = store.table.peek(key)
    return 0 if entry is None else store.context.version_of(entry.reply)


def was_deleted_since_miss(store: Store, write: Write, now: float) -> bool:
    """Whether an Invalidate or Delete is known to have covered the key after its writer's miss."""
    if not write.missed_at:
        return False
    by_marks = store.marks.alive_from(write.record.tags, is_original=True)
    return write.missed_at < max(by_marks, store.recent.last_delete(write.key, now))


def may_store(store: Store, write: Write, now: float) -> bool:
    """If not, the value may have been read before its source last changed."""
    key, record = write.key, write.record
    if record.no_store or (write.lease is None and is_outdated(store, key, record.version, now)):
        return False
    if write.operation == "authoritative_set":
        return not was_deleted_since_miss(store, write, now)
    if write.lease is not None:
        # Redis knows best whether the key has changed: that would have ended the lease.
        return write.lease.l2 is store.l2 and not store.marks.kills_load(
            record.tags, write.as_of, write.lease.granted_at
        )
    if write.as_of:
        return not store.has_changed_since(write.as_of, key, record.tags)
    return not store.recent.holds_off(key, record.tags, record.version, now)


def note_outcome(store: Store, write: Write) -> None:
    """Notes for `pannier inspect` whether a write's value was cached, and if not, why."""
    key, record, absences = write.key, write.record, store.absences
    if write.outcome == "stored":
        absences.note_stored(key)
        return
    now = store.context.clock()
    if not (write.existed or record.no_store) and was_deleted_since_miss(store, write, now):
        store.stats.not_cached["deleted_since_miss"] += 1
        absences.note_refusal(key, "deleted_since_miss", "", now)
    elif not write.is_atomic:
        absences.note_tags(key, record.tags, write.as_of)
        absences.note_record(key, _why_not_stored(store, write, now), record, now)


def _why_not_stored(store: Store, write: Write, now: float) -> Refusal:
    record = write.record
    if limit := store.broken_limit(record):
        return limit
    if record.no_store:
        return "no_store"
    # A write that always invalidates is left undone only for its version, which Redis may know.
    is_undone = write.outcome == "unchanged" and not write.is_conditional
    if is_undone or is_outdated(store, write.key, record.version, now):
        return "below_min_version"
    if store.freshness.ttl(record) <= 0:
        return "zero_ttl"
    return "invalidated" if write.as_of else "held_off"
