"""Set in each write mode, and the atomic operations.

Two writers from different pods, and why write-through takes the lease before the origin:

1. A takes the key's lease. B takes it from A.
2. B writes the origin, and stores its value.
3. A writes the origin, which now differs from the cache.

A has lost its lease, so it ends in a delete. Only a writer that no other overlapped stays cached.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pannier_sidecar.cache.absences import Refusal
from pannier_sidecar.cache.model import ANY_TAG, STOPPING, CacheError, Code, Record
from pannier_sidecar.cache.ports import (
    RENEWALS_PER_LEASE,
    Fleet,
    Invalidation,
    Lease,
    Mode,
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
_SET_BYTES, _COPIES = 4 << 10, 3


OnEnd = Callable[[Write], None]


class Sets:
    def __init__(self, store: Store, fleet: Fleet, tasks: TaskGroup) -> None:
        self._store = store
        self._fleet = fleet
        self._tasks = tasks
        self._late_writes = LateWrites(store, fleet)
        self._sinks_in_use: list[Sink] = []

    def is_using(self, sink: Sink | None) -> bool:
        return sink in self._sinks_in_use

    def write(self, write: Write, now: float, on_end: OnEnd) -> None:
        """Carries the write out, even if its caller gives up, and calls `on_end` with its results.

        Raises CacheError if it cannot begin.
        """
        store, sink = self._store, self._store.sink
        key, record = write.key, write.record
        if store.origin is not None and write.mode.is_authoritative:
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
        if sink is not None:
            self._late_writes.check_room()
        size = _SET_BYTES + _COPIES * len(record.value or b"")
        if not store.waiting_bytes.take(size):
            raise store.refuse("max_waiting_bytes")
        if sink is None:
            write.record = store.with_own_tags(key, record)
            logged = self._fleet.write(store.name, write)
            logged.add_done_callback(partial(self._on_logged, write, size, on_end))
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
        if write.failure is None:
            note_outcome(self._store, write)
            # A Touch that lengthens a TTL ends no copy, but it still answers with a token.
            if write.outcome != "unchanged" or (write.existed and write.mode is Mode.TOUCH):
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
                async with self._fleet.writing(store.name, write.key, self._late_writes.horizon):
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
            try:
                lease = await store.l2.preempt(key, store.context.new_load_id(), record.version)
            except Unavailable:
                return await self._write_around(sink, write)
            if lease is None:
                return None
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
        write.mode = Mode.THROUGH if lease else Mode.WRITER if as_of else Mode.PLAIN
        token = await asyncio.shield(self._fleet.write(store.name, write))
        note_outcome(store, write)
        return token

    async def _write_origin(self, sink: Sink, key: str, record: Record) -> Written:
        try:
            return await sink.write(key, record)
        except BaseException as error:
            # A write that failed may have been carried out all the same, or may be yet.
            if self._store.settings.write_mode != "behind":
                self._late_writes.note(key, error)
            elif isinstance(error, CacheError) and error.code is Code.RESOURCE_EXHAUSTED:
                self._store.stats.note_shed("write_behind_full", self._store.context.clock())
            with suppress(Unavailable):
                await asyncio.shield(self._invalidate(key, 0))
            raise

    def _invalidate(self, key: str, version: int) -> asyncio.Future[Token]:
        return self._fleet.submit(Write(key, Record(None, version)).invalidation(self._store.name))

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
    if write.mode is Mode.AUTHORITATIVE:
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
    elif not write.mode.is_atomic:
        absences.note_tags(key, record.tags, write.as_of)
        absences.note_record(key, _why_not_stored(store, write, now), record, now)


def _why_not_stored(store: Store, write: Write, now: float) -> Refusal:
    record = write.record
    if limit := store.broken_limit(record):
        return limit
    if record.no_store:
        return "no_store"
    # A write that always invalidates is left undone only for its version, which Redis may know.
    is_undone = write.outcome == "unchanged" and not write.mode.is_conditional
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


# A round lasts one `origin.timeout`. A key is invalidated this many rounds after its write failed.
ROUNDS = (1, 2, 4, 8, 16)
_UNKNOWN_OUTCOMES = (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE)


def may_yet_land(error: BaseException) -> bool:
    """Whether a write that ended in this error may have been carried out, or may be yet."""
    if isinstance(error, CacheError):
        return error.code in _UNKNOWN_OUTCOMES
    return isinstance(error, asyncio.CancelledError)


class LateWrites:
    def __init__(self, store: Store, fleet: Fleet) -> None:
        self._store = store
        self._fleet = fleet
        self._newest_first = deque((set[str]() for _ in range(max(ROUNDS))), max(ROUNDS))
        self._timer: asyncio.TimerHandle | None = None

    @property
    def horizon(self) -> float:
        """For how long after it was sent a write is still expected to land."""
        return self._round_seconds() * (max(ROUNDS) + 1)

    def check_room(self) -> None:
        """Refuses writes for the rest of a full round, or their failures would flood the log."""
        if len(self._newest_first[0]) >= self._store.context.limits.max_keys_per_call:
            raise Unavailable(
                "the write was not sent: the origin has just left too many writes with an unknown "
                "outcome (limits.max_keys_per_call)"
            )

    def note(self, key: str, error: BaseException) -> None:
        if may_yet_land(error):
            self._newest_first[0].add(key)
            self._schedule()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _schedule(self) -> None:
        if self._timer is None and any(self._newest_first):
            self._timer = asyncio.get_running_loop().call_later(
                self._round_seconds(), self._end_round
            )

    def _end_round(self) -> None:
        keys = list({key for age in ROUNDS for key in self._newest_first[age - 1]})
        self._newest_first.appendleft(set())
        for part in Invalidation(self._store.name, keys, source="set").in_slices():
            self._fleet.submit(part)
        self._timer = None
        self._schedule()

    def _round_seconds(self) -> float:
        origin = self._store.settings.origin
        return 1 if origin is None else origin.timeout
