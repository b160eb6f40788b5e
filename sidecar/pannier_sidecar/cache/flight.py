"""Flights, and the calls that wait for them. A flight is one fetch of one key, for all who want it.

The race that leases and revocation exist for:

1. A flight reads v1 from the origin.
2. A writer stores v2 and invalidates the key.
3. The flight tries to cache v1.

Step 2 deleted the lease along with the value, so Redis refuses step 3. It also took the flight out
of the table, so L1 refuses it too, and later readers start a flight of their own.
"""

import asyncio
import contextvars
from dataclasses import replace
from enum import Enum, auto
from itertools import islice
from math import inf
from typing import Final, NamedTuple, Self

from pannier_sidecar.cache import provenance
from pannier_sidecar.cache.absences import Refusal
from pannier_sidecar.cache.model import (
    MISS,
    NEVER,
    UNSURE_MISS,
    Answer,
    Entry,
    ReadOptions,
    Record,
    Served,
)
from pannier_sidecar.cache.ports import ANY_LOAD, Ending, Lease, Load, OnLoaded, Origin
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import TagCheck


class Stage(Enum):
    """Where a flight is. One that must read its key again goes back to QUEUED."""

    QUEUED = auto()
    """It goes to Redis as this turn of the loop ends, or as its lane has room."""
    AWAITING_WRITE = auto()
    """This sidecar's own change of the key has yet to reach Redis."""
    READING = auto()
    CHECKING_TAGS = auto()
    """Redis had a value, and is being asked whether its tags have ended it."""
    LEASING = auto()
    WAITING = auto()
    """Another sidecar has the lease, or `min_reload_interval` has not passed."""
    LOADING = auto()
    LENT = auto()
    """An application has the lease."""
    FILLING = auto()
    """The lease is back from the application, and any value is on its way to Redis."""
    LANDED = auto()


class Call:
    """A read of distinct keys. A subclass takes the answers, and sends them after the last one."""

    def __init__(
        self,
        store: Store,
        options: ReadOptions,
        began_at: float,
        deadline: float,
        unanswered: int = 1,
        is_bulk: bool = False,
    ) -> None:
        self.store = store
        self.options = options
        self.began_at = began_at
        self.deadline = deadline
        self.unanswered = unanswered
        self.is_bulk = is_bulk
        """It has so many keys that its look-ups yield to those of other calls."""
        self.is_waiting = False
        """It counts against `limits.max_waiting_calls`."""
        self.refusal: Answer | None = None
        """The answer to each key for which it would still have to wait."""
        self.holds_lease = False
        self.is_past_soft_timeout = False
        self.soft_timer: asyncio.TimerHandle | None = None
        self.waiting_for: dict[str, Flight] = {}
        # A read has to reflect only what was invalidated before it began.
        self.was_trusted = began_at < store.trust.until
        self.marks_seen = store.marks.changes

    @property
    def may_load(self) -> bool:
        return self.options.want_lease if self.store.origin is None else self.options.load

    @property
    def when_loading(self) -> str:
        return self.options.when_loading or self.store.settings.when_loading

    def begin_waiting(self) -> Answer | None:
        """Reserves the memory that waiting takes.

        Returns a refusal if there is no memory for it.
        """
        return None

    def take(self, key: str, answer: Answer) -> None:
        """Takes one key's answer. `unanswered` no longer counts the key."""
        raise NotImplementedError

    def abandon(self) -> list[tuple[str, bytes]]:
        """The caller has gone. Returns the keys and leases that it will never be sent."""
        return []


class Flight:
    """It belongs to the sidecar: callers come and go, and none of them can fail it for another."""

    def __init__(self, key: str, began_at: float, marks_seen: int) -> None:
        self.key = key
        self.began_at = began_at
        self.marks_seen = marks_seen
        """`Marks.changes` when its fetch began. A caller that has seen more checks again."""

        # What is wanted of it. The reader sets these.
        self.calls: dict[Call, None] = {}
        self.admit = False
        """Its result goes into L1."""
        self.is_live = False
        """A live read has joined it, so its load yields to none."""
        self.outlives_callers = False
        """It goes on even with no caller: it is a refresh, or a caller was answered early."""
        self.choosiest: ReadOptions | None = None
        """The options of the last caller to join that rules some values out."""
        self.displaced: Entry | None = None
        """The entry of L1 that a caller cannot decode, and that the result is to replace."""
        self.trace: contextvars.Context | None = None

        # How far it has come. The step that has the flight sets these.
        self.stage = Stage.QUEUED
        self.is_current = True
        """No invalidation or newer flight has revoked it. Only then may it store in L1."""
        self.rejected_load = 0
        """The ID of a load whose value counts as a miss, since it is old or due for a refresh."""
        self.skips_l2 = False
        self.is_unsure = False
        """Redis could not be asked, so it may hold a value all the same."""
        self.has_awaited_write = False
        """It has waited for one of this sidecar's writes, so it goes on even if it is revoked.

        Otherwise a stream of writes would have its callers start over for ever.
        """
        self.tag_check: TagCheck | None = None
        self.l2_misses = 0
        self.failures_heard = 0
        self.was_woken = False
        """Something happened to its key while LEASING, so a denial is no reason to wait."""
        self.timer: asyncio.TimerHandle | None = None
        """Ends WAITING or LENT."""
        self.attempt: Attempt | None = None
        """While LOADING or LENT."""
        self.load: OriginLoad | None = None
        """While LOADING."""
        self.is_loading = False
        """A load is under way, here or on another sidecar."""
        self.caused_by: Call | None = None
        """The call that counts as having caused this sidecar's own origin load."""
        self.fallback: Answer | None = None
        """An older value, for callers that cannot have the result."""
        self.offer = b""
        """A client lease, which the next caller who wants one takes."""
        self.offered_at = 0.0

    @property
    def miss(self) -> Answer:
        return UNSURE_MISS if self.is_unsure else MISS

    @property
    def is_first_try(self) -> bool:
        return not (self.l2_misses or self.rejected_load or self.tag_check)

    @property
    def asks_who_is_loading(self) -> bool:
        return any(call.when_loading == "return" for call in self.calls)

    def may_load(self, store: Store) -> bool:
        for call in self.calls:
            if call.may_load:
                return True
        return self.outlives_callers and store.origin is not None

    def new_load_id(self, store: Store) -> int:
        kind = provenance.LOAD if self.is_live else provenance.BACKGROUND_LOAD
        return store.context.load_ids.new(provenance.FILL if store.origin is None else kind)

    def is_recent_enough_for(self, call: Call, now: float) -> bool:
        trust = call.store.trust
        # With no trust, an older flight may have missed an invalidation for longer than D allows.
        oldest = NEVER if now < trust.until else now - trust.delay
        if self.is_unsure and call.store.origin is None:
            oldest = max(oldest, trust.regained_at)  # Redis may have the value after all.
        return self.began_at >= max(oldest, call.options.not_before)

    def hasten_load(self, deadline: float) -> None:
        """Tells the origin that someone else waits, perhaps for longer or more urgently."""
        if (load := self.load) is not None:
            load.deadline = max(load.deadline, deadline)
            if self.is_live and load.is_background:
                load.origin.promote(load)

    def is_lent_as(self, token: bytes) -> bool:
        return self.stage is Stage.LENT and self.attempt is not None and self.attempt.token == token

    def take_back(self) -> "Attempt | None":
        """Ends the loan of its lease, if it is lent. Whoever gets the attempt lands the flight."""
        if self.stage is not Stage.LENT:
            return None
        self.cancel_timer()
        attempt, self.attempt, self.stage, self.offer = self.attempt, None, Stage.FILLING, b""
        return attempt

    def abort(self, ending: Ending) -> None:
        """Lets go of its timer, load and lease, whatever its stage."""
        self.cancel_timer()
        if (load := self.load) is not None:
            self.load = None
            load.origin.withdraw(load)
        if (attempt := self.take_back() or self.attempt) is not None:
            attempt.give_up(ending)

    def cancel_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def deadline(self) -> float:
        # Answering another key of the same batch may have ended its last caller.
        return (
            inf
            if self.outlives_callers
            else max((call.deadline for call in self.calls), default=inf)
        )


def is_hit(store: Store, flight: Flight, entry: Entry, now: float) -> bool:
    """Whether a value from Redis answers the flight. One that may suit some is its fallback."""
    if store.marks.kills(entry) or store.is_below_min_version(flight.key, entry, now):
        return False
    if entry.position < store.recent.copies_from(flight.key, now) and not entry.is_original:
        return False
    if entry.tags:
        store.freshness.note_ttl(entry.fresh_until - now)
    if (
        now < entry.fresh_until
        and flight.rejected_load != entry.load_id
        and flight.rejected_load != ANY_LOAD
        and not (flight.choosiest is not None and flight.choosiest.rejects(entry))
    ):
        return True
    if flight.is_current:
        served, own = Served.L2, flight.fallback and flight.fallback.entry
        if flight.fallback and own and own.load_id == entry.load_id:
            served, entry = flight.fallback.served, own
        # Redis has been asked, so `l1_ttl` does not end it while the key is being refreshed.
        flight.fallback = Answer(served, replace(entry, recheck_at=entry.fresh_until))
    return False


# Turns what a load returned into an entry, and decides whether it may be cached.


class Attempt:
    """One load for a flight, by the origin or by an application."""

    def __init__(
        self, flight: Flight, lease: Lease | None, load_id: int, position: int, began_at: float
    ) -> None:
        self.flight = flight
        self.lease = lease
        self.load_id = load_id
        self.position = position
        self.began_at = began_at

    @classmethod
    def begin(cls, store: Store, flight: Flight, lease: Lease | None, now: float) -> Self:
        flight.marks_seen = store.marks.changes
        load_id = flight.new_load_id(store) if lease is None else lease.load_id
        return cls(flight, lease, load_id, store.trust.position, now)

    @property
    def token(self) -> bytes:
        """The lease, as an application holds it."""
        return self.load_id.to_bytes(8)

    def load_from(self, origin: Origin, on_end: OnLoaded) -> "OriginLoad":
        flight = self.flight
        flight.stage, flight.attempt = Stage.LOADING, self
        flight.caused_by = None if flight.outlives_callers else next(iter(flight.calls), None)
        flight.load = load = OriginLoad(self, origin, on_end)
        return load

    def give_up(self, ending: Ending) -> None:
        """Gives the lease back, which tells the sidecars that wait for it how the load ended."""
        if self.lease is not None:
            self.lease.l2.release(self.lease, ending)
            self.lease = None


class OriginLoad(Load):
    def __init__(self, attempt: Attempt, origin: Origin, on_end: OnLoaded) -> None:
        flight = attempt.flight
        super().__init__(flight.key, on_end, not flight.is_live, flight.deadline(), flight.trace)
        self.attempt = attempt
        self.origin = origin


class Verdict(NamedTuple):
    record: Record
    entry: Entry
    not_cached: str
    """Why the record itself may not be cached, if so."""
    is_invalidated: bool


def judge(store: Store, attempt: Attempt, record: Record, now: float) -> Verdict:
    """Decides whether a load's record may be cached. If not, it gives the lease back."""
    key = attempt.flight.key
    if attempt.lease and attempt.lease.l2 is not store.l2 and not attempt.flight.is_current:
        # After a reload, the record gets other tags than the sidecars of the former settings need.
        attempt.give_up("ended")
    record = store.with_own_tags(key, record)
    load_id = attempt.load_id
    if store.origin is None and not store.context.load_ids.is_own(load_id):
        load_id = attempt.flight.new_load_id(store)  # It shares a lease that names another sidecar.
    entry = store.entry_of(record, load_id, attempt.position, attempt.began_at, now)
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
        store.absences.note_stored(key, now)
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


# Paces reads of Redis, whose replies may be a mebibyte each while heartbeats wait behind them.
#
# As in TCP's slow start, a window of keys may be under way, and it doubles with each round trip for
# as long as the values turn out small.


FIRST_WINDOW: Final = 64
SMALLEST_WINDOW: Final = 8
LARGEST_WINDOW: Final = 1024
WINDOW_BYTES: Final = 4 << 20
# A batch's hits are answered in one turn of the loop, which this keeps to a few milliseconds.
MAX_BATCH_KEYS: Final = 256


class Lane:
    def __init__(self, *, newest_first: bool) -> None:
        """Starts an empty lane.

        Under overload, the newest callers are the ones that are likely to be still waiting.
        """
        self.queued: dict[Flight, None] = {}
        self._newest_first = newest_first
        self._window = FIRST_WINDOW
        self._under_way = 0

    def take(self) -> list[Flight]:
        """The next batch, which is empty if the window is full."""
        queued, room = self.queued, min(self._window - self._under_way, MAX_BATCH_KEYS)
        if len(queued) <= room:
            batch = list(queued)
            queued.clear()
        else:
            batch = list(islice(reversed(queued) if self._newest_first else queued, max(room, 0)))
            for flight in batch:
                del queued[flight]
        self._under_way += len(batch)
        return batch

    def end(self, keys: int, reply_bytes: int) -> None:
        self._under_way -= keys
        if self.queued or self._under_way:
            fitting = max(WINDOW_BYTES * keys // (reply_bytes + 1), SMALLEST_WINDOW)
            self._window = min(self._window + keys, fitting, LARGEST_WINDOW)
        else:
            self._window = FIRST_WINDOW
