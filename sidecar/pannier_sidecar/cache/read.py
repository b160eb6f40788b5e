"""The read path, for a batch of keys. A Get is the smallest batch.

1. Answer what L1 may answer.                                       reader.py
2. Join the flights under way, and start one for each other key.    reader.py
3. As the loop's turn ends, read the new flights' keys from Redis.  lookups.py
4. Ask for the misses' leases. Wait for those that others hold.     lookups.py
5. Load the rest from the origin, or lend them to callers.          loader.py, client_leases.py
6. Fill Redis and L1, and land each flight with its one result.     admission.py, flights.py

No step runs in a task. Each changes state with no `await` in between, and the next is a callback.
"""

import asyncio
import contextvars
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.callers import after_landing, before_landing, fall_back
from pannier_sidecar.cache.flight import Attempt, Call, Flight, Flights, Lane, judge
from pannier_sidecar.cache.freshness import Action, decide
from pannier_sidecar.cache.lending import ClientLeases
from pannier_sidecar.cache.model import (
    LOADING,
    MISS,
    NEVER,
    NO_ROOM,
    STOPPING,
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
    RENEWALS_PER_LEASE,
    Denial,
    Ending,
    Fleet,
    Lease,
    LeaseRequest,
    Load,
    Notification,
    OnRead,
    Origin,
    Unavailable,
)
from pannier_sidecar.cache.store import Store, screen
from pannier_sidecar.cache.validity import TagCheck

# The callers' side of the read path: L1 first, then a flight, then the answer.


# About a millisecond of work, after which hits get their turn.
KEYS_PER_TURN = 200
_STOPPING = failure(STOPPING)


class Reader:
    def __init__(self, store: Store, fleet: Fleet) -> None:
        self.flights = Flights(self._on_loading, self._on_landed)
        self.loader = Loader(store, self.flights)
        self.client_leases = ClientLeases(store, self.flights, fleet)
        self._lookups = Lookups(store, self.flights, self.loader, self.client_leases)
        self._store = store
        self._stats = store.stats
        self._trust = store.trust
        self._clock = store.context.clock
        self._max_flights = store.context.limits.max_flights
        self._flight_refusal: Answer | None = None
        self._loop = asyncio.get_running_loop()
        self._is_lending = True

    def read(self, call: Call, key: str, now: float, is_new: bool = True) -> None:
        """Answers the key from L1, or leaves the call waiting for the key's flight."""
        store, options = self._store, call.options
        is_traffic = is_new and not options.background
        entry = store.get(key, is_traffic and options.admit)
        if entry is None or (action := self._decide(call, key, entry, now)) is Action.LOAD:
            self._stats.l1_misses += is_traffic
            answer = screen(store, key, options, now) if store.screens_keys else None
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

    def refresh(self, key: str, rejected_load: int) -> None:
        """Reloads a key in the background, unless a flight is already fetching it."""
        if key not in self.flights.current and len(self.flights.airborne) < self._max_flights:
            self._stats.refreshes += 1
            flight = self._start(key, self._clock(), is_bulk=False)
            flight.rejected_load, flight.outlives_callers, flight.admit = rejected_load, True, True

    def cancel(self, call: Call) -> None:
        """The caller has gone."""
        call.unanswered = 0
        self._stop_waiting(call)
        for key in list(call.waiting_for):
            self._leave(call, key)
        for key, lease in call.abandon():
            self.client_leases.give_back(key, lease)

    def revoke(self, keys: Iterable[str]) -> None:
        """Nothing that the keys' flights have read so far may be stored."""
        for key in keys:
            if (flight := self.flights.revoke(key)) is not None:
                self._lookups.revoke(flight)

    def notify(self, key: str, notification: Notification) -> None:
        if (flight := self.flights.current.get(key)) is None:
            return
        if notification == "wanted":
            flight.is_live = True
            self.loader.update(flight, NEVER)
        else:
            self._lookups.hear(flight, notification)

    def stop_lending(self) -> None:
        """No Fill can arrive any more. Ends the client leases, and refuses those who want one."""
        self._is_lending = False
        if self._store.origin is None:
            self.revoke(list(self.flights.current))

    def close(self) -> None:
        """Ends every flight, and gives its lease back."""
        self.loader.close()
        self.client_leases.close()
        for flight in list(self.flights.airborne):
            self.flights.land(flight, _STOPPING, self._clock())

    def _decide(self, call: Call, key: str, entry: Entry, now: float) -> Action:
        store, options, freshness = self._store, call.options, self._store.freshness
        if options.rejects(entry):
            return Action.LOAD
        draws = options.admit and now >= freshness.serve_until(entry)
        lead = freshness.draw_lead(entry) if draws else 0
        action = decide(entry, store.settings, now, self._trust.confirmed_until(entry), lead=lead)
        if action is Action.LOAD or action is Action.SERVE_STALE:
            if now >= max(entry.fresh_until, freshness.keep_in_l1_until(entry)):
                self._stats.expired_on_read += store.table.drop(key)
            return Action.LOAD if options.background else action
        # A caller that cannot load must not use up a refresh that is due.
        if draws and (action is Action.SERVE or call.may_load):
            store.table.confirm(key, freshness.next_draw_at(entry, now))
        return action

    def _join(
        self, call: Call, key: str, entry: Entry | None, now: float, rejected_load: int = 0
    ) -> Answer | None:
        """Returns an answer only if the call does not wait after all."""
        options, flight = call.options, self.flights.current.get(key)
        fallback = None if entry is None else Answer(Served.L1, entry)
        if refusal := self._let_wait(call, flight):
            return fall_back(call, fallback, self._store.settings.stale_if_error, now) or refusal
        if flight is not None and self._is_recent_enough(flight, call, now):
            self._stats.coalesced += 1
            self._lookups.hasten(flight, call)
        else:
            if flight is not None:
                self.revoke((key,))
            flight = self._start(key, now, call.is_bulk)
            if rejected_load or options.not_before > NEVER:
                flight.rejected_load = rejected_load
                flight.skips_l2 = flight.is_unsure = options.not_before > NEVER
        if options.required_tag:
            flight.required_tag = options.required_tag
        flight.calls[call] = None
        call.waiting_for[key] = flight
        flight.admit = flight.admit or options.admit
        flight.is_live = flight.is_live or not options.background
        if fallback is not None and flight.fallback is None:
            flight.fallback = fallback
        if not (flight.is_loading or call.is_past_soft_timeout):
            return None
        self.loader.update(flight, call.deadline)
        return self._answer_early(call, flight, now)

    def _let_wait(self, call: Call, flight: Flight | None) -> Answer | None:
        """Lets the call wait, or returns why it may not."""
        store = self._store
        if not self._is_lending and call.options.want_lease and store.origin is None:
            return _STOPPING
        if flight is None and len(self.flights.airborne) >= self._max_flights:
            return call.refusal or self._refuse_flight()
        if call.is_waiting or call.refusal:
            return call.refusal
        if not store.waiting_calls.take(1):
            call.refusal = failure(store.refuse("max_waiting_calls"))
        elif refusal := call.begin_waiting():
            store.waiting_calls.give_back(1)
            call.refusal = refusal
        else:
            call.is_waiting = True
            if seconds := store.settings.soft_timeout:
                call.soft_timer = self._loop.call_later(seconds, self._on_soft_timeout, call)
        return call.refusal

    def _refuse_flight(self) -> Answer:
        """Refused keys share one answer, since a waiting GetMany may hold thousands of them."""
        error = self._store.refuse("max_flights")
        self._flight_refusal = self._flight_refusal or failure(error)
        return self._flight_refusal

    def _is_recent_enough(self, flight: Flight, call: Call, now: float) -> bool:
        # With no trust, an older flight may have missed an invalidation for longer than D allows.
        oldest = NEVER if now < self._trust.until else now - self._trust.delay
        if flight.is_unsure and self._store.origin is None:
            oldest = max(oldest, self._trust.regained_at)  # Redis may have the value after all.
        return flight.began_at >= max(oldest, call.options.not_before)

    def _start(self, key: str, now: float, is_bulk: bool) -> Flight:
        self.flights.current[key] = flight = Flight(key, now, self._store.marks.changes, {})
        self.flights.airborne.add(flight)
        if spans.tracer.is_on:
            flight.trace = contextvars.copy_context()
        self._lookups.add(flight, is_bulk)
        return flight

    def _on_loading(self, flight: Flight, now: float) -> None:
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
        answer = before_landing(call, flight, now)
        if answer is not None and answer is not flight.miss:
            # The caller counts on the load going on without it.
            flight.outlives_callers = True
            flight.offer = b"" if answer.lease else flight.offer
            self.loader.update(flight, flight.deadline())
        return answer

    def _on_landed(self, flight: Flight, result: Answer | None, now: float) -> None:
        key, calls = flight.key, flight.calls
        for call in list(calls):
            # Answering one call can end another, if it closes their connection.
            if call in calls:
                del calls[call], call.waiting_for[key]
                if result is not None and (answer := after_landing(call, flight, result, now)):
                    self._answer(call, key, answer, now)
                else:
                    self.read(call, key, now, is_new=False)

    def _answer(self, call: Call, key: str, answer: Answer, now: float) -> None:
        if not call.options.background:
            self._stats.durations[answer.served].add(now - call.began_at)
            self._stats.stale_replies += answer.stale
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
            self._stop_waiting(call)
        call.take(key, answer)

    def _leave(self, call: Call, key: str) -> None:
        flight = call.waiting_for.pop(key)
        del flight.calls[call]
        if not flight.calls and not flight.outlives_callers:
            self._lookups.abandon(flight)

    def _stop_waiting(self, call: Call) -> None:
        if call.is_waiting:
            call.is_waiting = False
            self._store.waiting_calls.give_back(1)
            if call.soft_timer is not None:
                call.soft_timer.cancel()


# Takes flights to Redis, a turn's worth at a time: first for their values, then for their leases.
#
# Where there is no Redis, or it cannot be used, flights go straight on to be loaded with no lease.


# When another pod's load fails, the fault may be that pod's, so the waiters try one more loader.
# After this many failures, each pod loads for itself.
FAILURES_WAITED_OUT = 2
# Redis denies a lease while it holds a value, even a damaged one that this sidecar cannot read.
# After this many misses, the lease is asked for whatever Redis holds.
MAX_REREADS = 2


class Lookups:
    def __init__(
        self, store: Store, flights: Flights, loader: "Loader", client_leases: ClientLeases
    ) -> None:
        self._store = store
        self._flights = flights
        self._loader = loader
        self._client_leases = client_leases
        self._clock = store.context.clock
        self._loop = asyncio.get_running_loop()
        self._small, self._bulk = Lane(newest_first=True), Lane(newest_first=False)
        self._will_flush = False
        self._waiting: dict[Flight, asyncio.TimerHandle] = {}
        """Those that wait for another sidecar's load, or for `min_reload_interval`."""
        self._leasing: dict[Flight, bool] = {}
        """Those that have asked for a lease, and whether they were woken meanwhile."""

    def add(self, flight: Flight, is_bulk: bool = False) -> None:
        (self._bulk if is_bulk else self._small).queued[flight] = None
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self._flush)

    def hasten(self, flight: Flight, call: Call) -> None:
        """The call is about to join the flight, and may be in more of a hurry than the others."""
        if not call.is_bulk and flight in self._bulk.queued:
            del self._bulk.queued[flight]
            self.add(flight)
        elif not flight.is_live and not call.options.background:
            self._wake(flight)  # Asking Redis again tells the sidecar that holds the lease.

    def hear(self, flight: Flight, ending: Ending) -> None:
        """Another sidecar's load of the key has ended."""
        flight.failures_heard += ending == "failed"
        # With no value to share, pods that took the lease in turn would only wait for each other.
        flight.skips_l2 |= ending == "uncacheable" or flight.failures_heard >= FAILURES_WAITED_OUT
        self._wake(flight)

    def revoke(self, flight: Flight) -> None:
        """A load of the origin goes on for its callers. Any other flight's callers start over."""
        if self._client_leases.revoke(flight):
            self.add(flight)
        else:
            self._wake(flight)

    def abandon(self, flight: Flight) -> None:
        """Its last caller has gone. Only a load that has begun goes on."""
        self._wake(flight)
        self._loader.withdraw(flight)

    # Step 3: the values.

    def _flush(self) -> None:
        self._will_flush = False
        for lane in (self._small, self._bulk):
            while lane.queued and (batch := lane.take()):
                try:
                    self._read(lane, batch)
                except Exception:
                    self._flights.crash(batch, self._clock())

    def _read(self, lane: Lane, batch: list[Flight]) -> None:
        l2, now = self._store.l2, self._clock()
        pending = {} if l2 is None else l2.pending_writes([flight.key for flight in batch])
        asking, alone, is_first_try = [], [], True
        for flight in batch:
            is_wanted = flight.calls or flight.outlives_callers
            if not (is_wanted and (flight.is_current or flight.has_awaited_write)):
                self._flights.land(flight, None, now)
            elif l2 is None or flight.skips_l2:
                alone.append(flight)
            elif flight.key in pending and (flight.is_current or pending[flight.key].done()):
                # Redis still has the value that this sidecar is about to delete. The callers of a
                # revoked flight came before that write, so only one that has failed concerns them.
                pending[flight.key].add_done_callback(partial(self._after_write, flight))
            else:
                asking.append(flight)
                is_first_try = is_first_try and not (
                    flight.l2_misses or flight.rejected_load or flight.tag_check
                )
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
        self.add(flight)

    def _on_read(
        self, lane: Lane, batch: list[Flight], results: Sequence[Entry | Unavailable | None]
    ) -> None:
        store, land, now = self._store, self._flights.land, self._clock()
        missed, alone, reply_bytes, from_l2 = [], [], 0, Served.L2
        try:
            for flight, entry in zip(batch, results, strict=True):
                flight.is_unsure = isinstance(entry, Unavailable)
                if isinstance(entry, Entry):
                    reply_bytes += len(entry.reply)
                    if entry.tags and not store.marks.settles(entry, flight.tag_check):
                        self._check_tags(flight, entry.tags)
                        continue
                    if self._is_hit(flight, entry, now):
                        store.stats.l2_hits += not flight.l2_misses
                        if flight.admit and flight.is_current:
                            store.keep(flight.key, entry)
                        land(flight, Answer(from_l2, entry), now)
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
            self._flights.crash(batch, now)
        lane.end(len(batch), reply_bytes)
        if lane.queued:
            self._flush()

    def _check_tags(self, flight: Flight, tags: tuple[str, ...]) -> None:
        """Asks Redis for marks that this sidecar has forgotten, and then reads the key again."""
        position = self._store.trust.position

        def read_again(marks: asyncio.Future[int]) -> None:
            if marks.cancelled() or marks.exception() is not None:
                flight.skips_l2 = flight.is_unsure = True
            else:
                flight.tag_check = TagCheck(tags, marks.result(), position)
            self.add(flight)

        assert self._store.l2 is not None
        self._store.l2.read_marks(tags).add_done_callback(read_again)

    def _is_hit(self, flight: Flight, entry: Entry, now: float) -> bool:
        """A value that is no hit, but has not been invalidated, becomes the flight's fallback."""
        store = self._store
        if store.marks.kills(entry) or store.is_below_min_version(flight.key, entry, now):
            return False
        if flight.required_tag and flight.required_tag not in entry.tags:
            return False
        if entry.tags:
            store.freshness.note_ttl(entry.fresh_until - now)
        if (
            now < entry.fresh_until
            and flight.rejected_load != entry.load_id
            and flight.rejected_load != ANY_LOAD
        ):
            return True
        if flight.is_current:
            served, own = Served.L2, flight.fallback and flight.fallback.entry
            if flight.fallback and own and own.load_id == entry.load_id:
                served, entry = flight.fallback.served, own
            # Redis has been asked, so `l1_ttl` does not end it while the key is being refreshed.
            flight.fallback = Answer(served, replace(entry, recheck_at=entry.fresh_until))
        return False

    # Step 4: the leases.

    def _ask_for_leases(self, missed: list[Flight], now: float) -> None:
        store, asking, requests = self._store, [], []
        assert store.l2 is not None
        for flight in missed:
            may_load = self._may_load(flight)
            if may_load or self._asks_who_is_loading(flight):
                load_id = store.context.new_load_id() if may_load else 0
                is_stuck = flight.l2_misses > MAX_REREADS and not flight.is_loading
                seen = ANY_LOAD if is_stuck else flight.rejected_load
                requests.append(LeaseRequest(flight.key, load_id, seen, flight.is_live))
                asking.append(flight)
                self._leasing[flight] = False
            else:
                self._flights.land(flight, MISS, now)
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
                was_woken = self._leasing.pop(flight)
                if isinstance(result, Unavailable):
                    alone.append(flight)
                    continue
                if result.min_version or result.last_version:
                    store.versions.require(flight.key, result.min_version, now)
                    store.versions.see(flight.key, result.last_version, now)
                if isinstance(result, Denial):
                    self._on_denial(flight, result, was_woken, now)
                elif l2 is store.l2 and flight in self._flights.airborne and self._may_load(flight):
                    attempts.append(Attempt.begin(store, flight, result, now))
                else:
                    l2.release(result, "ended")
                    self._flights.land(flight, None, now)
            self._load(attempts, now)
            self._load_alone(alone, now)
        except Exception:
            self._flights.crash(batch, now)

    def _on_denial(self, flight: Flight, denial: Denial, was_woken: bool, now: float) -> None:
        if denial.has_new_value:
            flight.is_loading = False
            self.add(flight)
        elif not self._may_load(flight):
            self._flights.land(flight, LOADING if denial.is_loading else MISS, now)
        else:
            self._wait(flight, 0 if was_woken else denial.wait)
            if denial.is_loading:
                self._flights.report_loading(flight, now)

    def _load_alone(self, flights: list[Flight], now: float) -> None:
        """Keeps `min_reload_interval` for loads that have no lease to keep it for them."""
        store, attempts = self._store, []
        for flight in flights:
            if flight.fallback and (provisional := _provisional(flight, flight.fallback, now)):
                self._flights.land(flight, provisional, now)
            elif not self._may_load(flight):
                self._flights.land(flight, flight.miss, now)
            elif now < (next_load_at := store.next_loads.get(flight.key, NEVER, now)):
                self._wait(flight, next_load_at - now)
            elif flight in self._flights.airborne:
                store.next_loads.set(flight.key, now + store.settings.min_reload_interval, now)
                attempts.append(Attempt.begin(store, flight, None, now))
        self._load(attempts, now)

    def _load(self, attempts: list[Attempt], now: float) -> None:
        if self._store.origin is None:
            self._client_leases.lend(attempts, now)
        elif attempts:
            self._loader.load(attempts, self._store.origin, now)

    def _may_load(self, flight: Flight) -> bool:
        for call in flight.calls:
            if call.may_load:
                return True
        return flight.outlives_callers and self._store.origin is not None

    def _asks_who_is_loading(self, flight: Flight) -> bool:
        default = self._store.settings.when_loading
        return any((call.options.when_loading or default) == "return" for call in flight.calls)

    # Waiting.

    def _wait(self, flight: Flight, seconds: float) -> None:
        """A flight that is revoked waits for nothing. Its callers start over."""
        flight.has_awaited_write = False
        if seconds and flight.is_current:
            self._waiting[flight] = self._loop.call_later(seconds, self._wake, flight)
        else:
            self.add(flight)

    def _wake(self, flight: Flight) -> None:
        if (timer := self._waiting.pop(flight, None)) is not None:
            timer.cancel()
            self.add(flight)
        elif flight in self._leasing:
            self._leasing[flight] = True


def _provisional(flight: Flight, fallback: Answer, now: float) -> Answer | None:
    """The value that was loaded earlier in this outage, if it will do for every caller."""
    entry = fallback.entry
    if entry is None or not (entry.is_provisional and flight.is_unsure):
        return None
    answer = Answer(Served.L1, replace(entry, recheck_at=entry.fresh_until))
    will_do = all(fall_back(call, answer, 0, now) == answer for call in flight.calls)
    return answer if will_do else None


# Has the origin load flights' keys, keeps their leases meanwhile, and caches what comes back.


@dataclass(slots=True, eq=False)
class _FlightLoad(Load):
    attempt: Attempt = field(kw_only=True)
    origin: Origin = field(kw_only=True)


class Loader:
    def __init__(self, store: Store, flights: Flights) -> None:
        self._store = store
        self._flights = flights
        self._clock = store.context.clock
        self._loop = asyncio.get_running_loop()
        self._loads: dict[Flight, _FlightLoad] = {}
        self._renewal: asyncio.TimerHandle | None = None

    def attempt_of(self, flight: Flight) -> Attempt | None:
        return self._loads[flight].attempt if flight in self._loads else None

    def is_using(self, origin: Origin | None) -> bool:
        return any(load.origin is origin for load in self._loads.values())

    def load(self, attempts: Sequence[Attempt], origin: Origin, now: float) -> None:
        loads = []
        for attempt in attempts:
            flight = attempt.flight
            flight.caused_by = (
                next(iter(flight.calls), None) if not flight.outlives_callers else None
            )
            self._loads[flight] = load = _FlightLoad(
                flight.key,
                self._on_end,
                not flight.is_live,
                flight.deadline(),
                trace=flight.trace,
                attempt=attempt,
                origin=origin,
            )
            loads.append(load)
        origin.submit(loads)
        self._schedule_renewal()
        for attempt in attempts:
            self._flights.report_loading(attempt.flight, now)

    def update(self, flight: Flight, deadline: float) -> None:
        """Someone else waits for the flight, perhaps for longer or more urgently."""
        if (load := self._loads.get(flight)) is not None:
            load.deadline = max(load.deadline, deadline)
            if flight.is_live and load.is_background:
                load.origin.promote(load)

    def withdraw(self, flight: Flight) -> None:
        if (load := self._loads.get(flight)) is not None and load.origin.withdraw(load):
            self._drop(load)

    def close(self) -> None:
        if self._renewal is not None:
            self._renewal.cancel()
        while self._loads:
            _, load = self._loads.popitem()
            load.origin.withdraw(load)
            load.attempt.give_up("ended")

    def _on_end(self, load: Load, result: Record | CacheError) -> None:
        attempt, now = cast(_FlightLoad, load).attempt, self._clock()
        flight = attempt.flight
        if self._loads.pop(flight, None) is None:
            return
        try:
            if isinstance(result, CacheError):
                attempt.give_up("failed")
                self._store.absences.note_refusal(flight.key, "load_failed", result.message, now)
                self._flights.land(flight, failure(result), now)
            else:
                self._flights.land(flight, self._cache(cast(_FlightLoad, load), result, now), now)
        except Exception:
            attempt.give_up("failed")
            self._flights.crash((flight,), now)

    def _cache(self, load: _FlightLoad, record: Record, now: float) -> Answer:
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

    def _drop(self, load: _FlightLoad) -> None:
        del self._loads[load.attempt.flight]
        load.attempt.give_up("ended")
        self._flights.land(load.attempt.flight, None, self._clock())

    def _schedule_renewal(self) -> None:
        if self._renewal is None and self._loads and self._store.l2 is not None:
            interval = self._store.settings.lease_ttl / RENEWALS_PER_LEASE
            self._renewal = self._loop.call_later(interval, self._renew, self._clock())

    def _renew(self, last_round_at: float) -> None:
        """Renews the leases of running loads. A queued one asks for its own again as it starts."""
        self._renewal = None
        for load in self._loads.values():
            if (lease := load.attempt.lease) is None:
                continue
            if load.has_begun:
                lease.l2.renew(lease)
            elif load.before_start is None and lease.granted_at <= last_round_at:
                load.before_start = partial(self._lease_again, load, lease)
        self._schedule_renewal()

    async def _lease_again(self, load: _FlightLoad, old: Lease) -> bool:
        store, attempt = self._store, load.attempt
        replied: asyncio.Future[Sequence[Lease | Denial | Unavailable]] = self._loop.create_future()
        request = LeaseRequest(old.key, old.load_id, attempt.flight.rejected_load, is_live=True)
        old.l2.lease([request], store.marks.copies, replied.set_result)
        [result] = await asyncio.shield(replied)
        if isinstance(result, Lease):
            attempt.lease = result
        if attempt.flight not in self._loads:
            attempt.give_up("ended")
            return False
        if isinstance(result, Denial):
            self._drop(load)
            return False
        attempt.position, attempt.began_at = store.trust.position, self._clock()
        return True
