"""A read, from L1 to the origin and back, for a batch of keys. A Get is the smallest batch.

The steps are in the order in which a miss takes them, and `Flight.stage` says how far it has come.
No step runs in a task. Each changes state with no `await` in between, and the next is a callback.
Where there is no Redis, or it cannot be used, a flight goes straight on to be loaded with no lease.
"""

import asyncio
import contextvars
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Final, cast

import structlog

from pannier_sidecar.cache import callers, spans
from pannier_sidecar.cache.flight import (
    Attempt,
    Call,
    Flight,
    Lane,
    OriginLoad,
    Stage,
    is_hit,
    judge,
)
from pannier_sidecar.cache.freshness import Action
from pannier_sidecar.cache.model import (
    CRASHED,
    LOADING,
    MISS,
    NEVER,
    NO_ROOM,
    STOPPED,
    Answer,
    CacheError,
    Entry,
    Record,
    Served,
    failure,
)
from pannier_sidecar.cache.ports import (
    ANY_LOAD,
    L2,
    Denial,
    Ending,
    Lease,
    LeaseRequest,
    Load,
    Notification,
    OnRead,
    Unavailable,
)
from pannier_sidecar.cache.renewals import Renewals
from pannier_sidecar.cache.store import Store, screen
from pannier_sidecar.cache.validity import TagCheck

log = structlog.get_logger()

# About a millisecond of work, after which hits get their turn.
KEYS_PER_TURN: Final = 200
# When another pod's load fails, the fault may be that pod's, so the waiters try one more loader.
# After this many failures, each pod loads for itself.
FAILURES_WAITED_OUT: Final = 2
# Redis denies a lease while it holds a value, even a damaged one that this sidecar cannot read.
# After this many misses, the lease is asked for whatever Redis holds.
MAX_REREADS: Final = 2


class Reader:
    def __init__(self, store: Store) -> None:
        self.current: dict[str, Flight] = {}
        """The flight that a read of each key joins. Only these may store in L1."""
        self.airborne: set[Flight] = set()
        """All flights that have not landed, whether they are current or not."""
        self._store = store
        self._stats = store.stats
        self._trust = store.trust
        self._clock = store.context.clock
        self._max_flights = store.context.limits.max_flights
        self._flight_refusal: Answer | None = None
        self._loop = asyncio.get_running_loop()
        self._small, self._bulk = Lane(newest_first=True), Lane(newest_first=False)
        self._will_flush = False
        self._renewals = Renewals(store, self.airborne, self.give_up)
        self._is_lending = True

    # 1. Answer what L1 may answer.

    def read(self, call: Call, key: str, now: float, is_new: bool = True) -> None:
        """Answers the key from L1, or leaves the call waiting for the key's flight."""
        store, options = self._store, call.options
        is_traffic = is_new and not options.background
        entry = store.get(key, is_traffic and options.admit)
        if entry is None or (action := callers.decide_for(call, key, entry, now)) is Action.LOAD:
            self._stats.l1_misses += is_traffic
            answer = screen(store, key, options, now) if store.screens_keys else None
            if entry is not None and options.cannot_decode is not None:
                answer = answer or callers.displaced_by(call, key, entry, now)
            answer = answer or self._join(call, key, entry, now)
        else:
            self._stats.slow_l1_hits += is_traffic
            answer = Answer(Served.L1, entry, stale=action is Action.SERVE_STALE)
            is_due = action is not Action.SERVE and now < self._trust.confirmed_until(entry)
            if is_due and options.admit and store.origin is None and options.want_lease:
                # The refresh may be this caller's to do, so it finds out before it is answered.
                answer = self._join(call, key, entry, now, rejected_load=entry.load_id)
            elif is_due and options.admit and (store.origin is not None or store.l2 is not None):
                self.refresh(key, entry.load_id)
        if answer is not None:
            self._answer(call, key, answer, now)

    def read_many(self, call: Call, keys: Sequence[str], start: int = 0) -> None:
        now, end = self._clock(), start + KEYS_PER_TURN
        for key in keys[start:end]:
            if call.unanswered:
                self.read(call, key, now)
        if end < len(keys) and call.unanswered:
            self._loop.call_soon(self.read_many, call, keys, end)

    # 2. Join the key's flight, or start one.

    def _join(
        self, call: Call, key: str, entry: Entry | None, now: float, rejected_load: int = 0
    ) -> Answer | None:
        """Makes the call wait for a flight. Returns an answer if it does not wait after all."""
        options, flight = call.options, self.current.get(key)
        fallback = None if entry is None else Answer(Served.L1, entry)
        may_join = flight is not None and flight.is_recent_enough_for(call, now)
        if refusal := self._let_wait(call, not may_join):
            grace = self._store.settings.stale_if_error
            return callers.fall_back(call, fallback, grace, now) or refusal
        if flight is not None and may_join:
            self._stats.coalesced += 1
            if not call.is_bulk and flight in self._bulk.queued:
                del self._bulk.queued[flight]
                self._queue(flight)
            elif not flight.is_live and not options.background:
                self._wake(flight)  # Asking Redis again tells the sidecar that holds the lease.
        else:
            if flight is not None:
                self.revoke((key,))
            flight = self._start(key, now, call.is_bulk)
            if rejected_load or options.not_before > NEVER:
                flight.rejected_load = rejected_load
                flight.skips_l2 = flight.is_unsure = options.not_before > NEVER
        if options.required_tag or options.cannot_decode is not None:
            flight.choosiest = options
            if entry is not None and options.cannot_decode is not None:
                flight.displaced = entry
        flight.calls[call] = None
        call.waiting_for[key] = flight
        flight.admit = flight.admit or options.admit
        flight.is_live = flight.is_live or not options.background
        if fallback is not None and flight.fallback is None:
            flight.fallback = fallback
        if not (flight.is_loading or call.is_past_soft_timeout):
            return None
        flight.hasten_load(call.deadline)
        return self._answer_early(call, flight, now)

    def _let_wait(self, call: Call, starts_flight: bool) -> Answer | None:
        """Lets the call wait, or returns why it may not."""
        if not self._is_lending and call.options.want_lease and self._store.origin is None:
            return STOPPED
        if starts_flight and len(self.airborne) >= self._max_flights:
            if call.refusal:
                return call.refusal
            # Refused keys share one answer, since a waiting GetMany may hold thousands of them.
            error = self._store.refuse("max_flights")
            self._flight_refusal = self._flight_refusal or failure(error)
            return self._flight_refusal
        return callers.let_wait(call, self._on_soft_timeout)

    def refresh(self, key: str, rejected_load: int) -> None:
        """Reloads a key in the background, unless a flight is already fetching it."""
        if key not in self.current and len(self.airborne) < self._max_flights:
            self._stats.refreshes += 1
            flight = self._start(key, self._clock(), is_bulk=False)
            flight.rejected_load, flight.outlives_callers, flight.admit = rejected_load, True, True

    def _start(self, key: str, now: float, is_bulk: bool) -> Flight:
        self.current[key] = flight = Flight(key, now, self._store.marks.changes)
        self.airborne.add(flight)
        if spans.tracer.is_on:
            flight.trace = contextvars.copy_context()
        self._queue(flight, is_bulk)
        return flight

    # 3. As the loop's turn ends, read the queued flights' keys from Redis.

    def _queue(self, flight: Flight, is_bulk: bool = False) -> None:
        if flight.stage is Stage.LANDED:
            return
        flight.stage = Stage.QUEUED
        (self._bulk if is_bulk else self._small).queued[flight] = None
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._will_flush = False
        for lane in (self._small, self._bulk):
            while lane.queued and (batch := lane.take()):
                try:
                    self._read_l2(lane, batch)
                except Exception:
                    self.crash(batch)

    def _read_l2(self, lane: Lane, batch: list[Flight]) -> None:
        l2, now = self._store.l2, self._clock()
        pending = {} if l2 is None else l2.pending_writes([flight.key for flight in batch])
        asking, alone, is_first_try = [], [], True
        for flight in batch:
            is_wanted = (flight.calls or flight.outlives_callers) and flight in self.airborne
            if not (is_wanted and (flight.is_current or flight.has_awaited_write)):
                self.land(flight, None, now)
            elif l2 is None or flight.skips_l2:
                alone.append(flight)
            elif flight.key in pending and (flight.is_current or pending[flight.key].done()):
                # Redis still has the value that this sidecar is about to delete. The callers of a
                # revoked flight came before that write, so only one that has failed concerns them.
                flight.stage = Stage.AWAITING_WRITE
                pending[flight.key].add_done_callback(partial(self._after_write, flight))
            else:
                flight.stage = Stage.READING
                asking.append(flight)
                is_first_try = is_first_try and flight.is_first_try
        if len(asking) < len(batch):
            lane.end(len(batch) - len(asking), 0)
            self._load_alone(alone, now)
        if asking and l2 is not None:
            on_read: OnRead = partial(self._on_read, lane, asking)
            if spans.tracer.is_on:
                traces = [flight.trace for flight in asking]
                on_read = spans.tracer.redis_spans(on_read, self._store.name, traces)
            l2.read([flight.key for flight in asking], on_read, may_use_replica=is_first_try)

    def _after_write(self, flight: Flight, write: asyncio.Future[Any]) -> None:
        if write.exception() is not None:
            flight.skips_l2 = flight.is_unsure = True
        flight.has_awaited_write = True
        self._queue(flight)

    def _on_read(
        self, lane: Lane, batch: list[Flight], results: Sequence[Entry | Unavailable | None]
    ) -> None:
        store, now = self._store, self._clock()
        missed, alone, reply_bytes = [], [], 0
        try:
            for flight, entry in zip(batch, results, strict=True):
                if flight not in self.airborne:
                    continue
                flight.is_unsure = isinstance(entry, Unavailable)
                if isinstance(entry, Entry):
                    reply_bytes += len(entry.reply)
                    if entry.tags and not store.marks.settles(entry, flight.tag_check):
                        self._check_tags(flight, entry.tags)
                        continue
                    if is_hit(store, flight, entry, now):
                        store.stats.l2_hits += not flight.l2_misses
                        if flight.admit and flight.is_current:
                            store.keep(flight.key, entry)
                        self.land(flight, Answer(Served.L2, entry), now)
                        continue
                    flight.rejected_load = entry.load_id
                elif entry is not None:
                    alone.append(flight)
                    continue
                elif flight.rejected_load == ANY_LOAD:
                    flight.rejected_load = 0
                store.stats.l2_misses += not flight.l2_misses
                flight.l2_misses += 1
                missed.append(flight)
            if missed:
                self._ask_for_leases(missed, now)
            if alone:
                self._load_alone(alone, now)
        except Exception:
            self.crash(batch)
        lane.end(len(batch), reply_bytes)
        if lane.queued:
            self._flush()

    def _check_tags(self, flight: Flight, tags: tuple[str, ...]) -> None:
        """Asks Redis for marks that this sidecar has forgotten, and then reads the key again."""
        flight.stage, position = Stage.CHECKING_TAGS, self._store.trust.position

        def read_again(marks: asyncio.Future[int]) -> None:
            if marks.cancelled() or marks.exception() is not None:
                flight.skips_l2 = flight.is_unsure = True
            else:
                flight.tag_check = TagCheck(tags, marks.result(), position)
            self._queue(flight)

        assert self._store.l2 is not None
        self._store.l2.read_marks(tags).add_done_callback(read_again)

    # 4. Ask for the misses' leases, and wait for those that other sidecars hold.

    def _ask_for_leases(self, missed: list[Flight], now: float) -> None:
        store, asking, requests = self._store, [], []
        assert store.l2 is not None
        for flight in missed:
            may_load = flight.may_load(store)
            if may_load or flight.asks_who_is_loading:
                load_id = flight.new_load_id(store) if may_load else 0
                is_stuck = flight.l2_misses > MAX_REREADS and not flight.is_loading
                seen = ANY_LOAD if is_stuck else flight.rejected_load
                requests.append(LeaseRequest(flight.key, load_id, seen, flight.is_live))
                asking.append(flight)
                flight.stage, flight.was_woken = Stage.LEASING, False
            else:
                self.land(flight, MISS, now)
        if asking:
            on_leased = partial(self._on_leased, store.l2, asking)
            store.l2.lease(requests, store.marks.copies, on_leased)

    def _on_leased(
        self, l2: L2, batch: list[Flight], results: Sequence[Lease | Denial | Unavailable]
    ) -> None:
        store, now = self._store, self._clock()
        attempts, alone = [], []
        try:
            for flight, result in zip(batch, results, strict=True):
                if isinstance(result, Unavailable):
                    store.stats.refused_by_full_redis += result.is_full
                    alone.append(flight)
                    continue
                if result.min_version or result.last_version:
                    store.versions.require(flight.key, result.min_version, now)
                    store.versions.see(flight.key, result.last_version, now)
                if isinstance(result, Denial):
                    self._on_denial(flight, result, now)
                elif l2 is store.l2 and flight in self.airborne and flight.may_load(store):
                    attempts.append(Attempt.begin(store, flight, result, now))
                else:
                    l2.release(result, "ended")
                    self.land(flight, None, now)
            self._load(attempts, now)
            self._load_alone(alone, now)
        except Exception:
            self.crash(batch)

    def _on_denial(self, flight: Flight, denial: Denial, now: float) -> None:
        if denial.has_new_value:
            flight.is_loading = False
            self._queue(flight)
        elif not flight.may_load(self._store):
            self.land(flight, LOADING if denial.is_loading else MISS, now)
        else:
            self._wait(flight, 0 if flight.was_woken else denial.wait)
            if denial.is_loading:
                self.report_loading(flight, now)

    def _wait(self, flight: Flight, seconds: float) -> None:
        """Reads the key again after a pause. A revoked flight's callers start over at once."""
        flight.has_awaited_write = False
        if seconds and flight.is_current and flight in self.airborne:
            flight.stage = Stage.WAITING
            flight.timer = self._loop.call_later(seconds, self._wake, flight)
        else:
            self._queue(flight)

    def notify(self, key: str, notification: Notification) -> None:
        """Takes another sidecar's word that its load has ended, or that it waits for ours."""
        if (flight := self.current.get(key)) is None:
            return
        if notification == "wanted":
            flight.is_live = True
            flight.hasten_load(NEVER)
            return
        flight.failures_heard += notification == "failed"
        # With no value to share, pods that took the lease in turn would only wait for each other.
        if notification == "uncacheable" or flight.failures_heard >= FAILURES_WAITED_OUT:
            flight.skips_l2 = True
        self._wake(flight)

    def _wake(self, flight: Flight) -> None:
        if flight.stage is Stage.WAITING:
            flight.cancel_timer()
            self._queue(flight)
        elif flight.stage is Stage.LEASING:
            flight.was_woken = True

    # 5. Have the origin load the rest, or lend each to a caller.

    def _load_alone(self, flights: list[Flight], now: float) -> None:
        """Loads with no lease, and so keeps `min_reload_interval` itself."""
        store, attempts = self._store, []
        for flight in flights:
            if flight.fallback and (answer := callers.provisional(flight, flight.fallback, now)):
                self.land(flight, answer, now)
            elif not flight.may_load(self._store):
                self.land(flight, flight.miss, now)
            elif now < (next_load_at := store.next_loads.get(flight.key, NEVER, now)):
                self._wait(flight, next_load_at - now)
            elif flight in self.airborne:
                store.next_loads.set(flight.key, now + store.settings.min_reload_interval, now)
                attempts.append(Attempt.begin(store, flight, None, now))
        self._load(attempts, now)

    def _load(self, attempts: list[Attempt], now: float) -> None:
        for attempt in attempts:
            self._stats.loaded_keys.note(attempt.flight.key, now)
        if (origin := self._store.origin) is None:
            for attempt in attempts:
                self._lend(attempt, now)
        elif attempts:
            origin.submit([attempt.load_from(origin, self._on_loaded) for attempt in attempts])
            self._renewals.schedule()
            for attempt in attempts:
                self.report_loading(attempt.flight, now)

    def _lend(self, attempt: Attempt, now: float) -> None:
        """Offers the lease to the flight's callers. lending.py takes their Renew and Fill."""
        flight = attempt.flight
        if flight.is_current:
            flight.stage, flight.attempt, flight.offered_at = Stage.LENT, attempt, now
            self.extend_loan(flight)
        # If writes of the key never pause, no flight stays current. One caller then loads for
        # itself, with a lease that its Fill will find ended.
        if flight.is_current or flight.has_awaited_write:
            flight.offer = attempt.token
            self.report_loading(flight, now)
        if flight.offer or not flight.is_current:
            flight.take_back()
            self.give_up(attempt)

    def extend_loan(self, flight: Flight) -> None:
        flight.cancel_timer()
        seconds = self._store.settings.lease_ttl
        flight.timer = self._loop.call_later(seconds, lambda: self.give_up(flight.take_back()))

    def take_back(self, key: str, token: bytes) -> Attempt | None:
        """Ends the loan that the token names, if it still runs."""
        flight = self.current.get(key)
        return flight.take_back() if flight is not None and flight.is_lent_as(token) else None

    def give_back(self, key: str, token: bytes) -> None:
        self.give_up(self.take_back(key, token))

    # 6. Fill Redis and L1, and land the flight with its one result.

    def _on_loaded(self, load: Load, result: Record | CacheError) -> None:
        attempt, now = cast(OriginLoad, load).attempt, self._clock()
        flight = attempt.flight
        if flight.stage is not Stage.LOADING:
            return
        try:
            if isinstance(result, CacheError):
                attempt.give_up("failed")
                self._store.absences.note_refusal(flight.key, "load_failed", result.message, now)
                self.land(flight, failure(result), now)
            else:
                self.land(flight, self._cache(cast(OriginLoad, load), result, now), now)
        except Exception:
            self.crash((flight,))

    def _cache(self, load: OriginLoad, record: Record, now: float) -> Answer:
        store, attempt, flight = self._store, load.attempt, load.attempt.flight
        record, entry, not_cached, is_invalidated = judge(store, attempt, record, now)
        if flight.admit and flight.is_current and not (not_cached or is_invalidated):
            store.keep(flight.key, entry)
        if record.is_in_redis:
            attempt.give_up("uncacheable")
        elif (lease := attempt.lease) is not None:
            # The callers do not wait for it.
            filled = lease.l2.fill(lease, record, entry, store.freshness.keep_in_l2_until(entry))
            if lease.l2.is_congested:
                load.origin.pause_until(filled)
        return Answer(Served.ORIGIN, entry, not_cached=not_cached)

    def give_up(self, attempt: Attempt | None) -> None:
        """Ends a load with no value. The callers start over, and one gets the next lease."""
        if attempt is not None:
            attempt.give_up("ended")
            self.land(attempt.flight, None, self._clock())

    def land(self, flight: Flight, result: Answer | None, now: float) -> None:
        """Answers the callers. With no result, they start over. Landing again does nothing."""
        if flight not in self.airborne:
            return
        key, calls = flight.key, flight.calls
        self.airborne.remove(flight)
        flight.stage, flight.attempt, flight.load = Stage.LANDED, None, None
        if flight.is_current:
            del self.current[key]
            if flight.displaced is not None and result is not None and result.entry is not None:
                self._store.keep_displaced(key, flight.displaced, result.entry)
        for call in list(calls):
            # Answering one call can end another, if it closes their connection.
            if call in calls:
                del calls[call], call.waiting_for[key]
                if result is not None and (
                    answer := callers.after_landing(call, flight, result, now)
                ):
                    self._answer(call, key, answer, now)
                else:
                    self.read(call, key, now, is_new=False)

    def _answer(self, call: Call, key: str, answer: Answer, now: float) -> None:
        if not call.options.background:
            self._stats.durations[answer.served].add(now - call.began_at)
            self._stats.stale_replies += answer.stale
            if answer.served is not Served.L2 and answer.served is not Served.L1:
                self._stats.missed_keys.note(key, now)
        self._give(call, key, answer)
        if not call.unanswered:
            return
        if call.refusal is NO_ROOM:
            for other in list(call.waiting_for):
                self._give(call, other, NO_ROOM)
        elif answer.lease and not call.holds_lease:
            call.holds_lease = True
            self._review(call, now)

    def _give(self, call: Call, key: str, answer: Answer) -> None:
        if key in call.waiting_for:
            self._leave(call, key)
        call.unanswered -= 1
        if not call.unanswered:
            callers.stop_waiting(call)
        call.take(key, answer)

    # Callers that are answered before their flight lands, or that leave.

    def report_loading(self, flight: Flight, now: float) -> None:
        """Answers the callers that need not wait for the load, such as those that take stale."""
        flight.is_loading = True
        for call in list(flight.calls):
            self._let_go_early(call, flight, now)

    def _on_soft_timeout(self, call: Call) -> None:
        call.is_past_soft_timeout = True
        self._review(call, self._clock())

    def _review(self, call: Call, now: float) -> None:
        for flight in list(call.waiting_for.values()):
            if flight.is_loading or call.is_past_soft_timeout:
                self._let_go_early(call, flight, now)

    def _let_go_early(self, call: Call, flight: Flight, now: float) -> None:
        if call in flight.calls and (answer := self._answer_early(call, flight, now)):
            self._answer(call, flight.key, answer, now)

    def _answer_early(self, call: Call, flight: Flight, now: float) -> Answer | None:
        answer = callers.before_landing(call, flight, now)
        if answer is not None and answer is not flight.miss:
            # The caller counts on the load going on without it.
            flight.outlives_callers = True
            flight.offer = b"" if answer.lease else flight.offer
            flight.hasten_load(flight.deadline())
        return answer

    def cancel(self, call: Call) -> None:
        """The caller has gone."""
        call.unanswered = 0
        callers.stop_waiting(call)
        for key in list(call.waiting_for):
            self._leave(call, key)
        for key, lease in call.abandon():
            self.give_back(key, lease)

    def _leave(self, call: Call, key: str) -> None:
        flight = call.waiting_for.pop(key)
        del flight.calls[call]
        if not flight.calls and not flight.outlives_callers:
            # Its last caller has gone. Only a load that has begun goes on.
            self._wake(flight)
            if (load := flight.load) is not None and load.origin.withdraw(load):
                self.give_up(load.attempt)

    # What may end a flight at any stage.

    def revoke(self, keys: Iterable[str]) -> None:
        """Takes the keys' flights out of `current`, so nothing that they have read enters L1.

        A read or load that is under way goes on for its callers. Those that only wait start over.
        """
        for key in keys:
            if (flight := self.current.pop(key, None)) is None:
                continue
            flight.is_current, flight.fallback = False, None
            if (attempt := flight.take_back()) is not None:
                attempt.give_up("ended")
                self._queue(flight)
            else:
                self._wake(flight)

    def stop_lending(self) -> None:
        """Ends the client leases, and refuses those who want one, as no Fill can arrive now."""
        self._is_lending = False
        if self._store.origin is None:
            self.revoke(list(self.current))

    def close(self) -> None:
        """Ends every flight, and gives its lease back."""
        self._renewals.close()
        self._abort(list(self.airborne), "ended", STOPPED)

    def crash(self, flights: Sequence[Flight]) -> None:
        """Fails the flights of a step that met a bug, or their callers would go on waiting."""
        log.exception("a flight failed")
        self._abort(flights, "failed", CRASHED)

    def _abort(self, flights: Sequence[Flight], ending: Ending, result: Answer) -> None:
        for flight in flights:
            flight.abort(ending)
        for flight in flights:
            self.land(flight, result, self._clock())
