"""Puts together why a key is absent, from the notes, the hold-offs and any copy that has ended."""

from collections.abc import Iterator, Sequence

from pannier.v1 import admin_pb2 as pb
from pannier_sidecar.cache.absences import Invalidated, Refusal
from pannier_sidecar.cache.model import Entry
from pannier_sidecar.cache.store import Store, is_ruled_out

# An older note would more often mislead than explain: the key may have been cached since.
MAX_AGE_SECONDS = 3600
_CAUSES: dict[Refusal, "pb.Cause.ValueType"] = {
    "max_value_bytes": pb.CAUSE_TOO_LARGE,
    "max_tags_per_record": pb.CAUSE_TOO_MANY_TAGS,
    "max_key_bytes": pb.CAUSE_TAG_TOO_LONG,
    "no_store": pb.CAUSE_NO_STORE,
    "zero_ttl": pb.CAUSE_ZERO_TTL,
    "below_min_version": pb.CAUSE_BELOW_MIN_VERSION,
    "invalidated": pb.CAUSE_CHANGED_SINCE_READ,
    "held_off": pb.CAUSE_SET_HELD_OFF,
    "deleted_since_miss": pb.CAUSE_DELETED_SINCE_MISS,
    "load_failed": pb.CAUSE_LOAD_FAILED,
}


def reasons_for(store: Store, key: str, copies: Sequence[Entry], now: float) -> list[pb.Reason]:
    """What holds at present, and then what has happened, newest first."""
    past = [each for each in _past(store, key, copies, now) if each.age_seconds < MAX_AGE_SECONDS]
    past.sort(key=lambda reason: reason.age_seconds)
    tags = [*store.tags_of(key), *(reason.tag for reason in past if reason.tag)]
    present = []
    if store.screens_keys and is_ruled_out(store, key, now):
        present.append(pb.Reason(cause=pb.CAUSE_RULED_OUT))
    if (until := store.recent.held_until(key, tags, now)) > now:
        present.append(pb.Reason(cause=pb.CAUSE_HELD_OFF, remaining_seconds=until - now))
    return present + past


def _past(store: Store, key: str, copies: Sequence[Entry], now: float) -> Iterator[pb.Reason]:
    absences = store.absences
    # An invalidation from before a copy was loaded is not why that copy has ended.
    since = max((copy.position for copy in copies), default=0)
    tags = [*store.tags_of(key), *(tag for copy in copies for tag in copy.tags)]

    def reason(cause: "pb.Cause.ValueType", note: Invalidated | None) -> Iterator[pb.Reason]:
        if note is not None and note.position > since:
            yield pb.Reason(
                cause=cause,
                age_seconds=now - note.at,
                tag=note.tag or "",
                source=note.source,
                member=note.member,
            )

    of_key, of_tags = absences.of_key(key), absences.of_tags(tags, since)
    if of_key is not None and of_key.tag is not None:
        of_key, of_tags = None, max(of_key, of_tags or of_key, key=lambda note: note.at)
    yield from reason(pb.CAUSE_KEY_INVALIDATED, of_key)
    yield from reason(pb.CAUSE_TAG_INVALIDATED, of_tags)
    yield from reason(pb.CAUSE_ALL_INVALIDATED, absences.everything)
    if (refusal := absences.refusal_of(key)) is not None:
        age = now - refusal.at
        yield pb.Reason(cause=_CAUSES[refusal.reason], age_seconds=age, detail=refusal.detail)
    # A Set that was refused here is already explained.
    if (of_set := absences.of_set(key)) and not (refusal and refusal.at >= of_set.at):
        yield from reason(pb.CAUSE_WRITTEN, of_set)
