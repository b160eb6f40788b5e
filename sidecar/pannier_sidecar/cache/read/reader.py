"""The callers' side of the read path: L1 first, then a flight, then the answer."""

import asyncio
import contextvars
from collections.abc import Iterable, Sequence

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.fleet import Fleet, Notification
from pannier_sidecar.cache.freshness import Action, decide
from pannier_sidecar.cache.model import NEVER, STOPPING, Entry
from pannier_sidecar.cache.read.answers import NO_ROOM, Answer, Served, failure
from pannier_sidecar.cache.read.client_leases import ClientLeases
from pannier_sidecar.cache.read.flights import Call, Flight, Flights
from pannier_sidecar.cache.read.loader import Loader
from pannier_sidecar.cache.read.lookups import Lookups
from pannier_sidecar.cache.read.outcomes import after_landing, before_landing, fall_back
from pannier_sidecar.cache.read.screening import screen
from pannier_sidecar.cache.store import Store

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
