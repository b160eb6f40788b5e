"""Has the origin load flights' keys, keeps their leases meanwhile, and caches what comes back."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from pannier_sidecar.cache.fleet import RENEWALS_PER_LEASE, Denial, Lease, LeaseRequest, Unavailable
from pannier_sidecar.cache.model import CacheError, Record
from pannier_sidecar.cache.origin import Load, Origin
from pannier_sidecar.cache.read.admission import Attempt, judge
from pannier_sidecar.cache.read.answers import Answer, Served, failure
from pannier_sidecar.cache.read.flights import Flight, Flights
from pannier_sidecar.cache.store import Store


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
