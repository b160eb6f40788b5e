"""Set in each write mode, and the atomic operations.

Two writers from different pods, and why write-through takes the lease before the origin:

1. A takes the key's lease. B takes it from A.
2. B writes the origin, and stores its value.
3. A writes the origin, which now differs from the cache.

A has lost its lease, so it ends in a delete. Only a writer that no other overlapped stays cached.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Final

from pannier_sidecar.cache import provenance
from pannier_sidecar.cache.absences import Refusal
from pannier_sidecar.cache.model import ANY_TAG, STOPPING, CacheError, Code, Record
from pannier_sidecar.cache.ports import (
    RENEWALS_PER_LEASE,
    Fleet,
    Invalidation,
    Lease,
    Mode,
    OnLogged,
    Outdated,
    Sink,
    Token,
    Unavailable,
    Write,
    Written,
)
from pannier_sidecar.cache.store import Store, check_writable
from pannier_sidecar.tasks import TaskGroup

# A Set holds its call, and its value as request, message and record.
_SET_BYTES: Final = 4 << 10
_COPIES: Final = 3


OnEnd = Callable[[Write], None]


class Sets:
    def __init__(self, store: Store, fleet: Fleet, tasks: TaskGroup) -> None:
        self._store = store
        self._fleet = fleet
        self._tasks = tasks
        self._late_writes = LateWrites(ROUNDS, self._round_seconds, self._invalidate_late)
        self._sinks_in_use: list[Sink] = []

    def is_using(self, sink: Sink | None) -> bool:
        return sink in self._sinks_in_use

    def write(self, write: Write, now: float, on_end: OnEnd) -> None:
        """Carries the write out, even if its caller gives up, and calls `on_end` with its results.

        Raises CacheError if it cannot begin.
        """
        store, sink = self._store, self._store.sink
        key, record = write.key, write.record
        if store.origin is not None and write.is_authoritative:
            message = f"namespace {store.name} has an origin, and this call is for one with none"
            raise CacheError(Code.FAILED_PRECONDITION, message)
        if sink is None and store.origin is not None:
            message = f"namespace {store.name} has a read-only origin: write there, then Invalidate"
            raise CacheError(Code.FAILED_PRECONDITION, message)
        if store.screens_keys:
            check_writable(store, key)
        if is_outdated(store, key, record.version, now) and not may_end_a_lower_version(
            store, key, record.version
        ):
            store.absences.note_record(key, "below_min_version", record, now)
            on_end(write)
            return
        if sink is not None and len(self._late_writes) >= store.context.limits.max_keys_per_call:
            # Until the round ends, or their failures would flood the log.
            raise Unavailable(
                "the write was not sent: the origin has just left too many writes with an unknown "
                "outcome (limits.max_keys_per_call)"
            )
        size = _SET_BYTES + _COPIES * len(record.value or b"")
        if not store.waiting_bytes.take(size):
            raise store.refuse("max_waiting_bytes")
        if sink is None:
            write.record = store.with_own_tags(key, record)
            self._submit(write, partial(self._on_logged, write, size, on_end))
        else:
            self._sinks_in_use.append(sink)
            self._tasks.spawn(self._set_at_origin(sink, write, size, on_end))

    def close(self) -> None:
        self._late_writes.close()

    def _on_logged(
        self, write: Write, size: int, on_end: OnEnd, logged: asyncio.Future[Token]
    ) -> None:
        self._store.waiting_bytes.give_back(size)
        if isinstance(error := logged.exception(), CacheError):
            write.failure = error
        if write.failure is None or write.found_redis_full:
            note_outcome(self._store, write)
        # A Touch that lengthens a TTL ends no copy, but it still answers with a token.
        has_token = write.outcome != "unchanged" or (write.existed and write.mode is Mode.TOUCH)
        if has_token and write.failure is None:
            write.is_applied, write.token = write.outcome == "stored", logged.result()
        on_end(write)

    async def _set_at_origin(self, sink: Sink, write: Write, size: int, on_end: OnEnd) -> None:
        store = self._store
        failure: CacheError | None = STOPPING
        try:
            if store.settings.write_mode == "behind":
                # The queue itself keeps note of the keys that are still to be invalidated.
                write.token = await self._write_around(sink, write)
            else:
                is_through = store.settings.write_mode == "through"
                carry_out = self._write_through if is_through else self._write_around
                may_land_for = self._round_seconds() * (max(ROUNDS) + 1)
                with await self._fleet.writing(store.name, write.key, may_land_for):
                    write.token = await carry_out(sink, write)
            failure = None
        except Outdated:
            failure = None
        except CacheError as error:
            failure = error
        finally:
            self._sinks_in_use.remove(sink)
            store.waiting_bytes.give_back(size)
            write.is_applied, write.failure = write.token is not None, failure
            on_end(write)

    async def _write_around(self, sink: Sink, write: Write) -> Token | None:
        """Writes the origin, and invalidates the key. None if the key has a higher version."""
        key, record = write.key, write.record
        if record.version and (l2 := self._store.l2) is not None:
            with suppress(Unavailable):
                if await l2.preempt(key, 0, record.version) is None:
                    return None
        version = (await self._write_origin(sink, key, record)).version or record.version
        return await asyncio.shield(self._invalidate(key, version))

    async def _write_through(self, sink: Sink, write: Write) -> Token | None:
        """Writes the origin, and then the cache. None if the key has a higher version."""
        key, record = write.key, write.record
        store, as_of, lease = self._store, self._store.trust.as_of, None
        if store.l2 is not None:
            with suppress(Unavailable):
                load_id = store.context.load_ids.new(provenance.SET_THROUGH)
                if (lease := await store.l2.preempt(key, load_id, record.version)) is None:
                    return None
            if lease is None:
                return await self._write_around(sink, write)
        renewing = asyncio.create_task(self._keep_renewing(lease))
        try:
            version, tags = await self._write_origin(sink, key, record)
        finally:
            renewing.cancel()
        tags = record.tags + ((ANY_TAG,) if tags is None else tags)
        record = replace(record, version=version or record.version, tags=tuple(dict.fromkeys(tags)))
        # A reload may have given the key another meaning meanwhile.
        record.no_store |= store.sink is not sink or store.broken_limit(record) is not None
        write.record, write.as_of, write.lease = store.with_own_tags(key, record), as_of, lease
        write.mode = Mode.THROUGH if lease else Mode.WRITER
        token = await asyncio.shield(self._submit(write))
        note_outcome(store, write)
        return token

    async def _write_origin(self, sink: Sink, key: str, record: Record) -> Written:
        try:
            return await sink.write(key, record)
        except BaseException as error:
            failure = error
        # A write that failed may have been carried out all the same, or may be yet.
        if self._store.settings.write_mode != "behind":
            if may_yet_land(failure):
                self._late_writes.add(self._store.name, key)
        elif isinstance(failure, CacheError) and failure.code is Code.RESOURCE_EXHAUSTED:
            self._store.stats.note_shed("write_behind_full", self._store.context.clock())
        with suppress(Unavailable):
            await asyncio.shield(self._invalidate(key, 0))
        raise failure

    def _submit(self, write: Write, on_end: OnLogged | None = None) -> asyncio.Future[Token]:
        return self._fleet.writer.submit(write.invalidation(self._store.name), write, on_end)

    def _invalidate(self, key: str, version: int) -> asyncio.Future[Token]:
        invalidation = Write(key, Record(None, version)).invalidation(self._store.name)
        return self._fleet.writer.submit(invalidation)

    def _invalidate_late(self, namespace: str, keys: list[str]) -> None:
        for part in Invalidation(namespace, keys, source="set").in_slices():
            self._fleet.writer.submit(part)

    def _round_seconds(self) -> float:
        origin = self._store.settings.origin
        return 1 if origin is None else origin.timeout

    async def _keep_renewing(self, lease: Lease | None) -> None:
        while lease is not None:
            await asyncio.sleep(self._store.settings.lease_ttl / RENEWALS_PER_LEASE)
            lease.l2.renew(lease)


# Decides whether a Set's value may be cached, by all that this sidecar has heard.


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
    """Whether the write meets its mode's condition, by all that this sidecar has heard."""
    key, record = write.key, write.record
    if record.no_store or (write.lease is None and is_outdated(store, key, record.version, now)):
        return False
    if write.mode is Mode.PLAIN:
        return not store.recent.holds_off(key, record.tags, record.version, now)
    if write.mode is Mode.AUTHORITATIVE:
        return not was_deleted_since_miss(store, write, now)
    if write.mode is Mode.THROUGH:
        # Redis knows best whether the key has changed: that would have ended the lease.
        assert write.lease is not None
        is_ended = store.marks.kills_load(record.tags, write.as_of, write.lease.granted_at)
        return write.lease.l2 is store.l2 and not is_ended
    return not store.has_changed_since(write.as_of, key, record.tags)


def note_outcome(store: Store, write: Write) -> None:
    """Notes for `pannier inspect` whether a write's value was cached, and if not, why."""
    key, record, absences = write.key, write.record, store.absences
    now = store.context.clock()
    if write.outcome == "stored":
        absences.note_stored(key, now)
    elif write.found_redis_full:
        store.stats.refused_by_full_redis += 1
        absences.note_refusal(key, "redis_full", "", now)
    elif not (write.existed or record.no_store) and was_deleted_since_miss(store, write, now):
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


# Invalidates a key again after a write whose outcome is unknown.
#
# 1. A write times out, and Set invalidates its key.
# 2. A read loads the old value, and caches it.
# 3. The origin carries the write out.


# A key is invalidated this many rounds after an origin failed its write, each of `origin.timeout`.
ROUNDS: Final = (1, 2, 4, 8, 16)
_UNKNOWN_OUTCOMES: Final = (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE)


def may_yet_land(error: BaseException) -> bool:
    """Whether a write that ended in this error may have been carried out, or may be yet."""
    if isinstance(error, CacheError):
        return error.code in _UNKNOWN_OUTCOMES
    return isinstance(error, asyncio.CancelledError)


class LateWrites:
    """The keys of writes that may yet land, in an origin or on a Cluster's shard."""

    def __init__(
        self,
        rounds: Sequence[int],
        round_seconds: Callable[[], float],
        invalidate: Callable[[str, list[str]], None],
    ) -> None:
        """Hands each key to `invalidate`, with its namespace, so many `rounds` after it came."""
        self._rounds = rounds
        self._round_seconds = round_seconds
        self._invalidate = invalidate
        self._newest_first = deque([set[tuple[str, str]]() for _ in range(rounds[-1])], rounds[-1])
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        """How many keys have come in this round."""
        return len(self._newest_first[0])

    def add(self, namespace: str, key: str) -> None:
        self._newest_first[0].add((namespace, key))
        self._schedule()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _schedule(self) -> None:
        if self._timer is None and any(self._newest_first):
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._round_seconds(), self._end_round)

    def _end_round(self) -> None:
        due = defaultdict[str, list[str]](list)
        for namespace, key in {
            name for age in self._rounds for name in self._newest_first[age - 1]
        }:
            due[namespace].append(key)
        self._newest_first.appendleft(set())
        for namespace, keys in due.items():
            self._invalidate(namespace, keys)
        self._timer = None
        self._schedule()
