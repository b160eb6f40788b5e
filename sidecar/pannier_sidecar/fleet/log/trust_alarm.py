"""Extends this sidecar's trust, and says once, with the cause, when it has run out."""

import asyncio
from collections.abc import Callable

import structlog

from pannier_sidecar.cache.validity.trust import Trust
from pannier_sidecar.fleet.log.members import Membership

log = structlog.get_logger()

# A timer that is late by this share of D shows that the process itself has not been running.
STARVED_SHARE = 1 / 8


class TrustAlarm:
    def __init__(
        self,
        trust: Trust,
        clock: Callable[[], float],
        membership: Membership,
        hindrance: Callable[[], str | None],
    ) -> None:
        self.losses = 0
        self.sent_at: float | None = None
        """When the heartbeat that is under way was sent."""
        self._trust = trust
        self._clock = clock
        self._membership = membership
        self._hindrance = hindrance
        self._timer: asyncio.TimerHandle | None = None
        """Set while the sidecar counts as trusted."""

    def extend_trust(self, until: float) -> None:
        now = self._clock()
        if self._timer is not None and now >= self._trust.until:
            self._ring()  # The heartbeat's reply overtook the overdue timer.
        if self._trust.until <= now < until:
            self._trust.regained_at = now
        self._trust.until = max(self._trust.until, until)
        if now < self._trust.until:
            self._disarm()
            self._timer = asyncio.get_running_loop().call_later(self._trust.until - now, self._ring)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._disarm()
        if self._membership.is_leaving:
            return
        self.losses += 1
        log.warning(
            "lost trust in L1; reads go to the origin until it is back", cause=self._cause()
        )

    def _cause(self) -> str:
        now, delay = self._clock(), self._trust.delay
        if now - self._trust.until < delay * STARVED_SHARE:
            if hindrance := self._hindrance():
                return hindrance
            if self.sent_at is not None and now - self.sent_at > delay / 2:
                return "Redis is slow to answer heartbeats"
        return "heartbeats are late because this process is short of CPU, or was paused"
