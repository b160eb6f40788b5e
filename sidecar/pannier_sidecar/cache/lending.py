"""Cache-aside: Renew and Fill, from the callers to whom the reader has lent its leases."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import NamedTuple

from pannier_sidecar.cache.flight import Attempt, Flight, Stage, judge
from pannier_sidecar.cache.model import ANY_TAG, NEVER, Answer, Record, Served
from pannier_sidecar.cache.ports import Fleet, Unavailable
from pannier_sidecar.cache.read import Reader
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


class ClientLeases:
    def __init__(self, store: Store, reader: Reader, fleet: Fleet) -> None:
        self._store = store
        self._reader = reader
        self._fleet = fleet
        self._clock = store.context.clock
        self._loop = asyncio.get_running_loop()

    def __len__(self) -> int:
        return sum(flight.stage is Stage.LENT for flight in self._reader.airborne)

    @property
    def is_busy(self) -> bool:
        """Whether a lease is lent, or its value is on its way to Redis."""
        return any(flight.stage in (Stage.LENT, Stage.FILLING) for flight in self._reader.airborne)

    async def fill(self, fills: Sequence[Fill]) -> list[bool]:
        """Ends the leases at once, and returns whether each record was stored. Do not cancel it."""
        attempts = [self._reader.take_back(fill.key, fill.token) for fill in fills]
        try:
            return await self._fill_all(attempts, fills)
        except Exception:
            self._reader.crash([attempt.flight for attempt in attempts if attempt])
            raise

    async def _fill_all(self, attempts: list[Attempt | None], fills: Sequence[Fill]) -> list[bool]:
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
        """Extends the leases, and returns the keys of those that had ended."""
        lost, renewals, now = [], [], self._clock()
        for key, token in tokens.items():
            flight = self._reader.current.get(key)
            if flight is None or not flight.is_lent_as(token) or flight.attempt is None:
                lost.append(key)
                continue
            self._reader.extend_loan(flight)
            if (lease := flight.attempt.lease) is not None:
                renewals.append((lease, flight, lease.l2.renew(lease)))
            self._share_if_overdue(flight, token, now)
        for lease, flight, renewal in renewals:
            if lease.load_id in await asyncio.shield(renewal):
                lost.append(lease.key)
                self._reader.give_up(flight.take_back())
        return lost

    def _share_if_overdue(self, flight: Flight, token: bytes, now: float) -> None:
        """Offers the lease again, as a loader may hang while its client renews. One Fill counts."""
        if flight.offer:
            flight.offered_at = now
        elif now - flight.offered_at >= self._store.settings.lease_takeover:
            flight.offered_at, flight.offer = now, token
            self._reader.report_loading(flight, now)

    def _fill(self, attempt: Attempt, fill: Fill) -> asyncio.Future[bool]:
        store, now, stored = self._store, self._clock(), self._loop.create_future()
        if fill.record is None or (fill.as_of and self._is_old(attempt, fill)):
            self._reader.give_up(attempt)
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
            self._reader.land(flight, result, self._clock())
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
