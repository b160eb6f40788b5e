"""Takes flights to Redis, a turn's worth at a time: first for their values, then for their leases.

Where there is no Redis, or it cannot be used, flights go straight on to be loaded with no lease.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.fleet import (
    ANY_LOAD,
    L2,
    Denial,
    Ending,
    Lease,
    LeaseRequest,
    OnRead,
    Unavailable,
)
from pannier_sidecar.cache.model import NEVER, Entry
from pannier_sidecar.cache.read.admission import Attempt
from pannier_sidecar.cache.read.answers import LOADING, MISS, Answer, Served
from pannier_sidecar.cache.read.client_leases import ClientLeases
from pannier_sidecar.cache.read.flights import Call, Flight, Flights
from pannier_sidecar.cache.read.lanes import Lane
from pannier_sidecar.cache.read.loader import Loader
from pannier_sidecar.cache.read.outcomes import fall_back
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity.marks import TagCheck

# When another pod's load fails, the fault may be that pod's, so the waiters try one more loader.
# After this many failures, each pod loads for itself.
FAILURES_WAITED_OUT = 2
# Redis denies a lease while it holds a value, even a damaged one that this sidecar cannot read.
# After this many misses, the lease is asked for whatever Redis holds.
MAX_REREADS = 2


class Lookups:
    def __init__(
        self, store: Store, flights: Flights, loader: Loader, client_leases: ClientLeases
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
