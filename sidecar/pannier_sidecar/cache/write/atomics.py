"""Add, Increment, Touch and Delete on L1, for a sidecar with no Redis."""

import re
from dataclasses import replace

from pannier_sidecar.cache.fleet import Write
from pannier_sidecar.cache.model import CacheError, Code, Entry
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.write.admission import was_deleted_since_miss

NOT_A_COUNTER = CacheError(
    Code.FAILED_PRECONDITION, "the key's value is not a 64-bit integer in decimal text"
)
OVERFLOW = CacheError(Code.FAILED_PRECONDITION, "the counter would overflow 64 bits")
# As Redis reads one: no plus sign, no spaces and no leading zeros.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")
_INT64 = range(-(1 << 63), 1 << 63)


def carry_out(store: Store, write: Write, position: int, now: float) -> Entry | None:
    """Sets the write's results, and returns the key's new entry, if it gets one."""
    entry = store.get(write.key)
    if entry is not None and not (entry.found and now < entry.fresh_until):
        entry = None
    write.existed, write.outcome, new = entry is not None, "unchanged", None
    if write.operation == "delete":
        write.outcome = "invalidated"
    elif entry is None:
        if not (write.record.no_store or was_deleted_since_miss(store, write, now)):
            write.count, new = write.delta, store.entry_of(write.record, 0, position, now, now)
    elif write.operation == "touch":
        ttl, write.count = store.freshness.ttl(write.record), int(entry.fresh_until - now)
        store.freshness.note_ttl(ttl)
        new = replace(entry, position=position, fresh_until=now + ttl, recheck_at=now + ttl)
    elif write.operation == "increment":
        new = _increment(store, write, entry)
    if new is not None:
        write.outcome = "stored"
    return new


def _increment(store: Store, write: Write, entry: Entry) -> Entry | None:
    context = store.context
    value = context.value_of(entry.reply)
    if not (_INTEGER.fullmatch(value) and int(value) in _INT64):
        write.failure = NOT_A_COUNTER
    elif (count := int(value) + write.delta) not in _INT64:
        write.failure = OVERFLOW
    else:
        write.count = count
        reply = context.encode(b"%d" % count, context.version_of(entry.reply))
        # A copy that is counted in becomes an original.
        return replace(entry, reply=reply, load_seconds=0, must_revalidate=True)
    return None
