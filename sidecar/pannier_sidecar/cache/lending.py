"""Cache-aside: a flight lends its lease to one caller, who stands in for the origin."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from pannier_sidecar.cache.flight import Attempt, Flight, Flights, judge
from pannier_sidecar.cache.model import ANY_TAG, NEVER, Answer, Record, Served
from pannier_sidecar.cache.ports import Fleet, Unavailable
from pannier_sidecar.cache.store import Store


class Fill(NamedTuple):
    key: str
    token: bytes
    record: Record | None
    """None if the load failed."""
    as_of: int
    """If not 0, the loader's view of the source may be as old as this log position."""
    as_of_age: float
    """How many seconds ago that was; 0 if unknown."""


@dataclass(slots=True, eq=False)
class _ClientLease:
    attempt: Attempt
    offered_at: float
    expiry: asyncio.TimerHandle


class ClientLeases:
    def __init__(self, store: Store, flights: Flights, fleet: Fleet) -> None:
        self._store = store
        self._flights = flights
        self._fleet = fleet
        self._clock = store.context.clock
        self._loop = asyncio.get_running_loop()
        self._lent: dict[Flight, _ClientLease] = {}
        self._fills_under_way = 0

    def __len__(self) -> int:
        return len(self._lent)

    @property
    def is_busy(self) -> bool:
        """Whether a lease is lent, or its value is on its way to Redis."""
        return bool(self._lent or self._fills_under_way)

    def attempt_of(self, flight: Flight) -> Attempt | None:
        return self._lent[flight].attempt if flight in self._lent else None

    def lend(self, attempts: Sequence[Attempt], now: float) -> None:
        for attempt in attempts:
            flight = attempt.flight
            if flight.is_current:
                self._lent[flight] = _ClientLease(attempt, now, self._expiry(flight))
            # If writes of the key never pause, no flight stays current. One caller then loads for
            # itself, with a lease that its Fill will find ended.
            if flight.is_current or flight.has_awaited_write:
                flight.offer = _token_of(attempt)
                self._flights.report_loading(flight, now)
            if flight.offer or not flight.is_current:
                self._take_back(flight)
                self._end(attempt)

    async def fill(self, fills: Sequence[Fill]) -> list[bool]:
        """Ends the leases at once, and returns whether each record was stored. Do not cancel it."""
        self._fills_under_way += 1
        try:
            return await self._fill_all(fills)
        finally:
            self._fills_under_way -= 1

    async def _fill_all(self, fills: Sequence[Fill]) -> list[bool]:
        attempts = [self._take_back(self._find(fill.key, fill.token)) for fill in fills]
        asked_at, is_caught_up = self._clock(), False
        if any(fill.as_of for fill in fills):
            with suppress(Unavailable):
                await self._fleet.sync()
                is_caught_up = True
        for attempt, fill in zip(attempts, fills, strict=True):
            if attempt and fill.as_of and not is_caught_up:
                # It counts as any load that Redis does not know of, begun when its view was taken.
                attempt.began_at = min(attempt.began_at, asked_at - (fill.as_of_age or inf))
                attempt.give_up("ended")
        outcomes = [
            self._fill(attempt, fill) if attempt else None
            for attempt, fill in zip(attempts, fills, strict=True)
        ]
        return [outcome is not None and await outcome for outcome in outcomes]

    async def renew(self, tokens: Mapping[str, bytes]) -> list[str]:
        """Returns the keys whose leases had ended."""
        lost, renewals, now = [], [], self._clock()
        for key, token in tokens.items():
            if (flight := self._find(key, token)) is None:
                lost.append(key)
                continue
            lent = self._lent[flight]
            lent.expiry.cancel()
            lent.expiry = self._expiry(flight)
            if (lease := lent.attempt.lease) is not None:
                renewals.append((lease, lent.attempt, lease.l2.renew(lease)))
            self._share_if_overdue(lent, now)
        for lease, attempt, renewal in renewals:
            if lease.load_id in await asyncio.shield(renewal):
                lost.append(lease.key)
                self._end(self._take_back(attempt.flight))
        return lost

    def give_back(self, key: str, token: bytes) -> None:
        self._end(self._take_back(self._find(key, token)))

    def revoke(self, flight: Flight) -> bool:
        """Ends the flight's lease, if it has lent one. The caller must then land the flight."""
        if (attempt := self._take_back(flight)) is not None:
            attempt.give_up("ended")
        return attempt is not None

    def close(self) -> None:
        for flight in list(self._lent):
            self.revoke(flight)

    def _share_if_overdue(self, lent: _ClientLease, now: float) -> None:
        """A loader may hang while its client goes on renewing. Whichever fills first is stored."""
        flight = lent.attempt.flight
        if flight.offer:
            lent.offered_at = now
        elif now - lent.offered_at >= self._store.settings.lease_takeover:
            lent.offered_at, flight.offer = now, _token_of(lent.attempt)
            self._flights.report_loading(flight, now)

    def _fill(self, attempt: Attempt, fill: Fill) -> asyncio.Future[bool]:
        store, now, stored = self._store, self._clock(), self._loop.create_future()
        if fill.record is None or (fill.as_of and self._is_old(attempt, fill)):
            self._end(attempt)
            stored.set_result(False)
            return stored
        record, entry, not_cached, is_invalidated = judge(store, attempt, fill.record, now)
        flight, lease = attempt.flight, attempt.lease

        def land(is_lost: bool) -> None:
            is_refused = is_lost or not flight.is_current or store.marks.kills(entry)
            if not (is_refused or not_cached) and flight.admit:
                store.keep(flight.key, entry)
            # Under a stream of other tags' invalidations, no load with unknown tags is ever cached.
            # It still answers the callers who came before it, or each would load in turn.
            is_shared = not_cached or not is_refused or (is_invalidated and ANY_TAG in entry.tags)
            result = Answer(Served.ORIGIN, entry, not_cached=not_cached) if is_shared else None
            self._flights.land(flight, result, self._clock())
            stored.set_result(not (is_refused or not_cached))

        if lease is None:
            land(False)
        else:
            filled = lease.l2.fill(lease, record, entry, store.freshness.keep_in_l2_until(entry))
            filled.add_done_callback(lambda lost: land(lease.load_id in lost.result()))
        return stored

    def _is_old(self, attempt: Attempt, fill: Fill) -> bool:
        assert fill.record is not None
        store, tags = self._store, self._store.tags_of(fill.key) + fill.record.tags
        # In a Cluster, an invalidation may have deleted the key and not be in the log yet.
        deleted_at = attempt.lease.deleted_at if attempt.lease else 0
        is_old = attempt.began_at == NEVER or deleted_at > fill.as_of
        is_old = is_old or store.has_changed_since(fill.as_of, fill.key, tags)
        store.stats.not_cached["invalidated"] += is_old
        if is_old:
            store.absences.note_tags(fill.key, tags, fill.as_of)
            store.absences.note_refusal(fill.key, "invalidated", "", self._clock())
        return is_old

    def _find(self, key: str, token: bytes) -> Flight | None:
        flight = self._flights.current.get(key)
        is_lent = flight in self._lent and _token_of(self._lent[flight].attempt) == token
        return flight if is_lent else None

    def _take_back(self, flight: Flight | None) -> Attempt | None:
        if flight is None or (lent := self._lent.pop(flight, None)) is None:
            return None
        lent.expiry.cancel()
        flight.offer = b""
        return lent.attempt

    def _end(self, attempt: Attempt | None) -> None:
        """There is no value, so the callers start over, and one of them gets the next lease."""
        if attempt is not None:
            attempt.give_up("ended")
            self._flights.land(attempt.flight, None, self._clock())

    def _expiry(self, flight: Flight) -> asyncio.TimerHandle:
        seconds = self._store.settings.lease_ttl
        return self._loop.call_later(seconds, lambda: self._end(self._take_back(flight)))


def _token_of(attempt: Attempt) -> bytes:
    return attempt.load_id.to_bytes(8)
