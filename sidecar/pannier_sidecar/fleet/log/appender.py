"""Carries out a batch's parts in Redis: changes their keys' values, and appends their entries.

On one server, a part is one script, and a batch one round trip. In a Cluster, values and the log
are on different servers, so the values change first, and then the entries are appended:

1. An Invalidate deletes a key on its shard.
2. A reader's Set catches up with the log, finds no change, and stores an old value.
3. The Invalidate is logged.

So a changed key names the entry that will log it, and the Set goes ahead only once it has heard it.
Shards behind one address take the same route as a Cluster.

A script may send a write back, untouched, because it depends on something that the sidecar may not
have heard. The writer then catches up with the log, and sends it again with what it has learned.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Final, NamedTuple
from zlib import crc32

from pannier_sidecar.cache import provenance
from pannier_sidecar.cache.alone import NOT_A_COUNTER, OVERFLOW
from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import (
    COPIES_ONLY,
    KINDS_BY_MODE,
    Invalidation,
    Mode,
    Outcome,
    Unavailable,
    Write,
)
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.write import may_store, was_deleted_since_miss
from pannier_sidecar.config.redis_settings import RedisSettings
from pannier_sidecar.fleet.log.batch import Part
from pannier_sidecar.fleet.log.entries import LogEntry, encode, new_nonce
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.records import Layout
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Argument, CrossSlot, Refused, Reply, Unsent
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import Session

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


APPEND: Final = Script("log", "appending", "append")
DELETE_AND_APPEND: Final = Script("value", "writing", "log", "appending", "delete_and_append")
INVALIDATES: Final = Scripts(DELETE_AND_APPEND, scripts.DELETE)
SETS: Final = _scripts("setting")
ATOMICS: Final = _scripts("record", "atomics")
DELETES: Final = _scripts("record", "atomics", allow_oom=True)
_OUTCOMES: dict[int, Outcome] = {1: "stored", 2: "invalidated", 4: "retry"}
_FAILURES: Final = {5: NOT_A_COUNTER, 6: OVERFLOW}
# For how long a key on a shard names its entry: at least these seconds, and these Redis timeouts.
MIN_NAMING_SECONDS: Final = 10.0
MIN_NAMING_TIMEOUTS: Final = 4
_FULL: Final = CacheError(Code.RESOURCE_EXHAUSTED, "Redis is full, so nothing was stored")


class Appended:
    def __init__(self, invalidation: Invalidation, epoch: str, entry: LogEntry) -> None:
        self.invalidation = invalidation
        self.epoch = epoch
        self.entry = entry


Failures = dict[tuple[str, str], Unavailable]
"""By namespace and key: the keys whose values may still be in Redis."""


class Appender:
    def __init__(
        self, cache: Cache, settings: RedisSettings, member: str, follower: Follower
    ) -> None:
        self.layouts: dict[str, Layout] = {}
        self._cache = cache
        self._replica_wait = min(settings.replica_wait, settings.timeout / 2)
        self._bounds = settings.log_max_entries, cache.context.limits.max_tag_marks
        self._member = member
        self._follower = follower
        self._context = cache.context
        self._naming_seconds = max(MIN_NAMING_SECONDS, MIN_NAMING_TIMEOUTS * settings.timeout)

    async def announce(self, session: Session, nonce: str, **fields: object) -> None:
        """Logs something that is not an invalidation, and so is not retried."""
        data = encode(self._member, **fields)
        await session.writer.run(APPEND, session.keys.log_keys, *self._header(nonce, data, "", ""))

    async def run(
        self, session: Session, parts: list[Part], synced_at: float | None
    ) -> tuple[list[Appended], Failures]:
        """Changes the parts' values, and appends their entries.

        Raises Unavailable unless every entry was appended.

        `synced_at` is when this sidecar began to catch up with the log for this batch, if it did.
        """
        if not session.is_cluster:
            appended = await self._append(session, parts, has_synced=synced_at is not None)
            # If Redis was sharded just now, these have not run. The writer sends writes again.
            if rest := [part for part in parts if part.crosses_slots and not part.writes]:
                more, failures = await self.run(session, rest, synced_at)
                return appended + more, failures
            return appended, {}
        clock = self._cache.context.clock
        began_at = clock() if synced_at is None else synced_at
        keys = [(p.invalidation.namespace, key) for p in parts for key in p.invalidation.keys]
        names = {session.keys.values(namespace) + key: (namespace, key) for namespace, key in keys}
        failed_since = session.watch_shards(list(names))
        failures = await self._change_shards(session, parts)
        # A key whose shard is away is logged once, which drops it from every L1, and again when
        # its delete has gone through.
        entries = [_entry_for(part, failures) for part in parts]
        appended = await self._append(session, [entry for entry in entries if entry is not None])
        if clock() - began_at > self._naming_seconds / 2:
            # A key may have stopped naming an entry that a Set had not heard.
            failures = dict.fromkeys(names.values(), Unavailable("Redis took too long")) | failures
        for name in await failed_since():
            failures.setdefault(names[name], Unavailable("the key's shard failed meanwhile"))
        return appended, failures

    async def _append(
        self, session: Session, parts: list[Part], *, has_synced: bool = False
    ) -> list[Appended]:
        is_entry_alone = session.is_cluster
        sent = [(part, *self._send(session, part, has_synced)) for part in parts]
        if (wait := self._replica_wait) and session.has_replicas and sent:
            with suppress(Refused):
                await session.wait_for_replicas([reply for *_, reply in sent], 1, wait)
        appended, deletes = [], []
        for part, data, reply in sent:
            try:
                epoch, position, previous, *more = await reply
            except Refused as refusal:
                if isinstance(refusal, CrossSlot) and not is_entry_alone:
                    part.crosses_slots = True
                    for write in part.writes:
                        write.outcome = "retry"
                    continue
                if not part.writes or not (part.has_begun or refusal.is_full):
                    raise
                if instead := _after_refusal(part, part.writes, refusal):
                    deletes.append(instead)
                continue
            change = part.invalidation
            if part.writes:
                _note_replies(part.writes, more[0])
                if len(more) > 1:
                    change, data = part.without_unchanged(), more[1]
            if position:
                entry = LogEntry(position, part.nonce, previous.decode("latin-1"), data)
                appended.append(Appended(change, epoch.decode(), entry))
        return appended + await self._append(session, deletes) if deletes else appended

    def _send(self, session: Session, part: Part, has_synced: bool) -> tuple[bytes, Reply]:
        change, keys = part.invalidation, session.keys.log_keys
        data = encode(
            self._member,
            namespace=change.namespace,
            tags=change.tags,
            all=change.all,
            min_versions=change.min_versions,
            versions=change.versions,
            undeleted=part.undeleted,
            source=change.source,
            relayed=change.relayed,
            spared_from=change.spared_from,
            set_may_land=change.set_may_land,
            keys=change.keys,  # Last, so that a script can replace them.
        )
        header = self._header(part.nonce, data, change.namespace, _marking(part))
        if session.is_cluster or not change.keys or part.needs == "entry":
            rest = (change.spared_from,) if change.all else change.tags
            return data, session.writer.run(APPEND, keys, *header, *rest)
        (script, _), common, each = self._call_for(part)
        prefix = session.keys.values(change.namespace)
        all_keys = (*keys, *[prefix + key for key in change.keys])
        if part.writes:
            recent = self._follower.recent
            header += recent.cursor.position, " ".join(recent.unread), prefix, int(has_synced)
        return data, session.writer.run(script, all_keys, *header, *common, *chain(*each))

    async def _change_shards(self, session: Session, parts: list[Part]) -> Failures:
        parts = [part for part in parts if part.needs != "entry"]
        sent = [(part, self._change_values(session, part)) for part in parts]
        heard = self._follower.recent.cursor
        failures: Failures = {}
        for part, reply in sent:
            change, results = part.invalidation, await reply
            if part.writes:
                _note_replies(part.writes, results)
            refused, refusal = [], None
            for index, (key, result) in enumerate(zip(change.keys, results, strict=True)):
                if part.writes and type(result) is Refused and (part.has_begun or result.is_full):
                    refused.append(part.writes[index])
                    refusal = result
                elif isinstance(result, Unavailable):
                    failures[change.namespace, key] = result
            if refusal and (deletes := _after_refusal(part, refused, refusal)):
                failures |= await self._change_shards(session, [deletes])
            if self._follower.recent.cursor != heard and (old := self._take_back_overtaken(part)):
                failures |= await self._change_shards(session, [Part(old, nonce=part.nonce)])
        return failures

    def _take_back_overtaken(self, part: Part) -> Invalidation | None:
        """Returns the deletes of the copies that were invalidated on their way to their shards.

        A shard refuses such a copy by itself, unless it has evicted the key meanwhile.
        """
        name, keys, now = part.invalidation.namespace, [], self._cache.context.clock()
        if (namespace := self._cache.namespaces.get(name)) is None:
            return None
        for write in part.writes:
            is_copy = write.outcome == "stored" and not (write.is_authoritative or write.lease)
            if is_copy and not may_store(namespace.store, write, now):
                write.outcome = "invalidated"
                keys.append(write.key)
        return Invalidation(name, keys, source="set", spared_from=COPIES_ONLY) if keys else None

    def _change_values(self, session: Session, part: Part) -> asyncio.Future[list[Any]]:
        change = part.invalidation
        names = [session.keys.values(change.namespace) + key for key in change.keys]
        namespace = self._cache.namespaces.get(change.namespace)
        has_origin = namespace is not None and namespace.store.origin is not None
        entry = part.nonce, 0 if has_origin else int(self._naming_seconds * 1000)
        (_, script), common, each = self._call_for(part)
        if part.writes:
            common = self._context.trust.position, *common
        return session.run_on_keys(script, names, (*entry, *common), each or [()] * len(names))

    def _header(
        self, nonce: str, data: bytes, namespace: str, marking: str
    ) -> tuple[Argument, ...]:
        known = self._follower.recent.newest.position
        return new_nonce(), nonce, known, *self._bounds, data, namespace, marking

    # What the scripts that change values are told: what all keys share, and then each key's own.

    def _call_for(self, part: Part) -> tuple[Scripts, Arguments, list[Arguments]]:
        """A part's scripts and arguments. Its writes' outcomes are unknown from here on."""
        if not part.writes:
            return INVALIDATES, *self._for_invalidation(part.invalidation)
        name, first = part.invalidation.namespace, part.writes[0]
        layout, namespace = self.layouts[name], self._cache.namespaces.get(name)
        epoch, now = self._follower.epoch, self._context.clock()
        arguments_of = self._for_atomic if first.is_atomic else self._for_set
        each = []
        for write in part.writes:
            write.outcome = "unknown"
            # A reload may have removed the namespace, or given its keys another meaning.
            store = namespace.store if namespace and write.schema == layout.schema else None
            each.append(arguments_of(write, store, layout, epoch, now))
        which = DELETES if first.mode is Mode.DELETE else ATOMICS if first.is_atomic else SETS
        return which, (layout.schema, epoch, layout.version_ms, layout.hold_off_ms), each

    def _for_invalidation(self, change: Invalidation) -> tuple[Arguments, list[Arguments]]:
        common = 0, 0, change.spared_from
        if (layout := self.layouts.get(change.namespace)) is not None:
            # The log holds Sets off too, so a bulk delete need not leave a hash for each key.
            leaves_note = change.holds_off_sets and len(change.keys) <= 100
            spared_from = change.spared_from if layout.has_originals else 0
            common = layout.version_ms, layout.hold_off_ms if leaves_note else 0, spared_from
        if not (change.min_versions or change.versions):
            return common, []
        least, versions = change.min_versions, change.versions
        return common, [(least.get(key, 0), versions.get(key, 0)) for key in change.keys]

    def _for_set(
        self, write: Write, store: Store | None, layout: Layout, epoch: str, now: float
    ) -> Arguments:
        """A Set's arguments. One that is already known to fail its condition has no value."""
        key, record, mode, lease = write.key, write.record, write.mode, write.lease
        last_entry = write.known
        # An entry that the log does not have yet is later than any moment.
        is_overtaken = last_entry and last_entry.decode() not in self._follower.recent
        is_old = is_overtaken or (lease is not None and lease.epoch != epoch)
        if store is None or is_old or not may_store(store, write, now):
            return mode, 0, 0, 0, 0, b"", record.version, b""
        since = position = write.as_of
        if mode is Mode.AUTHORITATIVE:
            since, position = write.missed_at, store.trust.position
        elif mode is Mode.PLAIN:
            since = store.recent.last_change(key)
            # A tag's mark that has yet to arrive would have held it off, so it must kill its value.
            heard = self._follower.recent.cursor.position
            position = heard if layout.hold_off_ms else store.trust.position
        load_id = lease.load_id if lease else self._context.load_ids.new(KINDS_BY_MODE[mode])
        ttl = store.freshness.ttl(record)
        store.freshness.note_ttl(ttl)
        keep = ttl if record.must_revalidate else ttl + store.freshness.stale_window
        data = layout.encode(epoch, key, record, load_id, position, 0)
        times = round(ttl * 1000), round(keep * 1000)
        return mode, since, load_id, *times, data, record.version, last_entry

    def _for_atomic(
        self, write: Write, store: Store | None, layout: Layout, epoch: str, now: float
    ) -> Arguments:
        key, record, trust = write.key, write.record, self._context.trust
        if store is None or now >= trust.until:
            reason = "this sidecar is behind the log" if store else "the namespace has changed"
            write.failure = Unavailable(f"{reason}, so nothing was done")
            return write.mode, 0, 0, 0, b"", 0, 0, b"", 0, 0
        ttl, data = store.freshness.ttl(record), b""
        ids = self._context.load_ids
        # A Touch or a Delete stores nothing under its ID.
        load_id = ids.new_for_counter() if write.mode is Mode.INCREMENT else ids.new(provenance.ADD)
        store.freshness.note_ttl(ttl)
        if not (record.no_store or was_deleted_since_miss(store, write, now)):
            data = layout.encode(epoch, key, record, load_id, trust.position, 0)
        name_crc = crc32((layout.checksum_prefix(epoch) + key).encode())
        new = load_id, max(round(ttl * 1000), 1), data
        tags, marks = write.known_tags, store.marks
        originals_from = max(marks.alive_from(tags, is_original=True), write.tags_alive_from)
        copies_from = max(
            marks.alive_from(tags, is_original=False), store.recent.copies_from(key, now)
        )
        judged = write.known, copies_from, originals_from
        return write.mode, write.missed_at, *new, write.delta, name_crc, *judged


def _marking(part: Part) -> str:
    """What appending.lua is to mark, besides any tags."""
    if part.invalidation.all:
        return "all"
    if any(map(_names_a_cache, part.invalidation.tags)):
        return "sweep"
    # Marks must outlast the originals that they end.
    return "hold" if part.has_tagged_originals else ""


def _names_a_cache(tag: str) -> bool:
    """Whether invalidating the tag is a clear, as Spring's and Keyv's are, which frees memory."""
    return tag.endswith("::") or tag.startswith("keyv:")


def _after_refusal(part: Part, refused: list[Write], refusal: Refused) -> Part | None:
    """Notes that Redis took none of these values. Returns the deletes that must run instead.

    A Set's old value must go, but a failed write of an original leaves the old one.
    """
    change = part.invalidation.part([write.key for write in refused])
    for write in refused:
        write.outcome = "invalidated" if part.has_begun else "unchanged"
        write.found_redis_full = refusal.is_full
        if write.is_authoritative:
            write.failure = _FULL if refusal.is_full else refusal
            change.spared_from = COPIES_ONLY
    return Part(change, nonce=part.nonce) if part.has_begun else None


def _entry_for(part: Part, failures: Failures) -> Part | None:
    """What is to be logged once a Cluster's shards have answered."""
    change = part.without_unchanged() if part.writes else part.invalidation
    failed = [key for key in change.keys if (change.namespace, key) in failures]
    # A replay would carry out a Delete that has failed, so the writer logs its key as a write's.
    if part.needs == "deletes" or (part.writes and part.writes[0].is_atomic):
        deleted = [key for key in change.keys if (change.namespace, key) not in failures]
        change, failed = change.part(deleted, change.tags, change.all), []
    if not (change.keys or change.tags or change.all):
        return None
    entry = Part(change, nonce=part.nonce)
    entry.undeleted = failed if part.needs == "both" else []
    entry.has_tagged_originals = part.has_tagged_originals
    return entry


def _note_replies(writes: list[Write], replies: list[Any]) -> None:
    """Gives each write its results. After a failure, its outcome stays unknown if it was sent."""
    for write, reply in zip(writes, replies, strict=True):
        if type(reply) is int:
            write.outcome = _OUTCOMES.get(reply, "unchanged")
        elif type(reply) is Unsent:
            write.outcome = "unsent"
        elif type(reply) is list:
            code, first, *rest = reply
            write.outcome = _OUTCOMES.get(code, "unchanged")
            if write.outcome == "retry":
                write.known = first
                write.known_tags = [t.decode(errors="replace") for tags in rest for t in tags]
            else:
                write.existed, write.count = bool(first), int(rest[0]) if rest else 0
                write.failure = _FAILURES.get(code)
