"""Keeps the leases of this sidecar's origin loads for as long as those take."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial

from pannier_sidecar.cache.flight import Attempt, Flight, OriginLoad
from pannier_sidecar.cache.ports import RENEWALS_PER_LEASE, Denial, Lease, LeaseRequest, Unavailable
from pannier_sidecar.cache.store import Store


class Renewals:
    def __init__(
        self, store: Store, flights: Collection[Flight], on_lost: Callable[[Attempt], None]
    ) -> None:
        """Looks after the leases of those `flights` that are loading.

        `on_lost` gets a queued load whose lease has gone to another sidecar meanwhile.
        """
        self._store = store
        self._flights = flights
        self._on_lost = on_lost
        self._clock = store.context.clock
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def schedule(self) -> None:
        if self._timer is None and self._store.l2 is not None:
            interval = self._store.settings.lease_ttl / RENEWALS_PER_LEASE
            self._timer = self._loop.call_later(interval, self._renew, self._clock())

    def _renew(self, last_round_at: float) -> None:
        """Renews the leases of running loads. A queued one asks for its own again as it starts."""
        self._timer = None
        loads = [flight.load for flight in self._flights if flight.load is not None]
        for load in loads:
            if (lease := load.attempt.lease) is None:
                continue
            if load.has_begun:
                lease.l2.renew(lease)
            elif load.before_start is None and lease.granted_at <= last_round_at:
                load.before_start = partial(self._lease_again, load, lease)
        if loads:
            self.schedule()

    async def _lease_again(self, load: OriginLoad, old: Lease) -> bool:
        store, attempt = self._store, load.attempt
        replied: asyncio.Future[Sequence[Lease | Denial | Unavailable]] = self._loop.create_future()
        request = LeaseRequest(old.key, old.load_id, attempt.flight.rejected_load, is_live=True)
        old.l2.lease([request], store.marks.copies, replied.set_result)
        [result] = await asyncio.shield(replied)
        if isinstance(result, Lease):
            attempt.lease = result
        if attempt.flight.load is None:
            attempt.give_up("ended")
            return False
        if isinstance(result, Denial):
            self._on_lost(attempt)
            return False
        attempt.position, attempt.began_at = store.trust.position, self._clock()
        return True
