"""What the scripts that write values are told, and what their replies mean.

A script may send a write back, untouched, because it depends on something that the sidecar may not
have heard. The writer then catches up with the log, and sends it again with what it has learned.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from zlib import crc32

from pannier_sidecar.cache.cache import Cache
from pannier_sidecar.cache.fleet import Outcome, Unavailable, Write
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.write.admission import may_store, was_deleted_since_miss
from pannier_sidecar.cache.write.atomics import NOT_A_COUNTER, OVERFLOW
from pannier_sidecar.fleet.l2.records import Layout
from pannier_sidecar.fleet.log.batch import Part, Submission
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.redis.connection import Argument, Unsent
from pannier_sidecar.fleet.redis.scripts import Script

Arguments = Sequence[Argument]


class Scripts(NamedTuple):
    with_entry: Script
    """For one server, which has the log too."""
    on_shard: Script


def _scripts(*body: str, allow_oom: bool = False) -> Scripts:
    names = "value", "writing", *body
    return Scripts(
        Script(*names, "log", "appending", "write_and_append", allow_oom=allow_oom),
        Script(*names, "write", allow_oom=allow_oom),
    )


SETS = _scripts("setting")
ATOMICS = _scripts("record", "atomics")
DELETES = _scripts("record", "atomics", allow_oom=True)

_OUTCOMES: dict[int, Outcome] = {1: "stored", 2: "invalidated", 4: "retry"}
_FAILURES = {5: NOT_A_COUNTER, 6: OVERFLOW}


class ScriptCall(NamedTuple):
    scripts: Scripts
    common: Arguments
    each: list[Arguments]


class WriteScripts:
    def __init__(self, cache: Cache, follower: Follower, layouts: Mapping[str, Layout]) -> None:
        self._cache = cache
        self._context = cache.context
        self._follower = follower
        self._layouts = layouts

    def call_for(self, part: Part) -> ScriptCall:
        """Send it at once: the outcomes of the part's writes count as unknown from here on."""
        name, first = part.invalidation.namespace, part.writes[0].write
        assert first is not None
        layout, namespace = self._layouts[name], self._cache.namespaces.get(name)
        store = None if namespace is None else namespace.store
        epoch, now = self._follower.epoch, self._context.clock()
        arguments_of = self._for_atomic if first.is_atomic else self._for_set
        each = []
        for submission in part.writes:
            assert submission.write is not None and submission.layout is not None
            submission.write.outcome = "unknown"
            # A reload may have removed the namespace, or given its keys another meaning.
            target = store if submission.layout.schema == layout.schema else None
            record = submission.write.record
            if submission.known_tags or (record.is_original and record.tags):
                part.has_tagged_originals = True
            each.append(arguments_of(submission, submission.write, target, layout, epoch, now))
        common = layout.schema, epoch, layout.version_ms, layout.hold_off_ms
        if not first.is_atomic:
            return ScriptCall(SETS, common, each)
        return ScriptCall(DELETES if first.operation == "delete" else ATOMICS, common, each)

    def _for_set(
        self,
        submission: Submission,
        write: Write,
        store: Store | None,
        layout: Layout,
        epoch: str,
        now: float,
    ) -> Arguments:
        key, record, lease = write.key, write.record, write.lease
        is_reader, last_entry = write.operation == "reader_set", submission.known
        # An entry that the log does not have yet is later than any moment.
        is_overtaken = last_entry and last_entry.decode() not in self._follower.recent
        is_old = is_overtaken or (lease is not None and lease.epoch != epoch)
        if store is None or is_old or not may_store(store, write, now):
            condition = "lease" if lease else "skip" if is_reader else "never"
            return condition, 0, 0, 0, 0, b"", record.version, b""
        since = position = write.as_of
        if lease or write.as_of:
            condition = "lease" if lease else "reader" if is_reader else "as of"
        elif write.operation == "authoritative_set":
            condition, position = "missed" if write.missed_at else "always", store.trust.position
        else:
            condition, since = "plain", store.recent.last_change(key)
            # A tag's mark that has yet to arrive would have held it off, so it must kill its value.
            heard = self._follower.applied.position
            position = heard if layout.hold_off_ms else store.trust.position
        load_id = lease.load_id if lease else self._context.new_load_id()
        ttl = store.freshness.ttl(record)
        store.freshness.note_ttl(ttl)
        keep = ttl if record.must_revalidate else ttl + store.freshness.stale_window
        data = layout.encode(epoch, key, record, load_id, position, 0)
        times = round(ttl * 1000), round(keep * 1000)
        return condition, since, load_id, *times, data, record.version, last_entry

    def _for_atomic(
        self,
        submission: Submission,
        write: Write,
        store: Store | None,
        layout: Layout,
        epoch: str,
        now: float,
    ) -> Arguments:
        key, record, trust = write.key, write.record, self._context.trust
        if store is None or now >= trust.until:
            reason = "this sidecar is behind the log" if store else "the namespace has changed"
            write.failure = Unavailable(f"{reason}, so nothing was done")
            return "skip", 0, 0, b"", 0, 0, b"", 0, 0
        ttl, load_id, data = store.freshness.ttl(record), self._context.new_load_id(), b""
        store.freshness.note_ttl(ttl)
        if not (record.no_store or was_deleted_since_miss(store, write, now)):
            data = layout.encode(epoch, key, record, load_id, trust.position, 0)
        name_crc = crc32((layout.checksum_prefix(epoch) + key).encode())
        new = load_id, max(round(ttl * 1000), 1), data
        tags, marks = submission.known_tags, store.marks
        originals_from = max(marks.alive_from(tags, is_original=True), submission.tags_alive_from)
        judged = submission.known, marks.alive_from(tags, is_original=False), originals_from
        operation = "add after a miss" if write.missed_at else write.operation
        return operation, *new, write.delta, name_crc, *judged


def note_replies(submissions: list[Submission], replies: list[Any]) -> None:
    """Gives each write its results. After a failure, its outcome stays unknown if it was sent."""
    for submission, reply in zip(submissions, replies, strict=True):
        write = submission.write
        assert write is not None
        if type(reply) is int:
            write.outcome = _OUTCOMES.get(reply, "unchanged")
        elif type(reply) is Unsent:
            write.outcome = "unsent"
        elif type(reply) is list:
            code, first, *rest = reply
            write.outcome = _OUTCOMES.get(code, "unchanged")
            if write.outcome == "retry":
                submission.known = first
                submission.known_tags = [t.decode(errors="replace") for tags in rest for t in tags]
            else:
                write.existed, write.count = bool(first), int(rest[0]) if rest else 0
                write.failure = _FAILURES.get(code)
