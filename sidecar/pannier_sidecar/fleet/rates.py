"""Rates that the whole fleet shares."""

from collections.abc import Callable
from contextlib import suppress

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.log.entries import MICROSECONDS
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.rate_limiter import RateLimiter

# How much of its rate an origin may get at once. Without it, sleepers that wake late lose turns.
BURST_SECONDS = 0.05


async def take(session: Session, name: str, rate: float, *, burst: float) -> float:
    """Takes one turn and returns 0, or returns the seconds until the next one."""
    interval_us = max(int(MICROSECONDS / rate), 1)
    key = session.keys.control(f"rate:{name}")
    burst_us = int(max(burst - 1, 0) * interval_us)
    wait_us: int = await session.main.run(scripts.TAKE, (key,), interval_us, burst_us)
    return wait_us / MICROSECONDS


class FleetRate:
    """An origin's `fleet_max_rate`. While Redis is away, each sidecar keeps to an equal share."""

    def __init__(
        self,
        name: str,
        rate: float,
        clock: Callable[[], float],
        fleet: tuple[ConnectionManager, Follower] | None = None,
    ) -> None:
        self._name = f"origin:{name}"
        self._rate = rate
        self._clock = clock
        self._fleet = fleet
        self._local = RateLimiter(rate, BURST_SECONDS)

    async def take(self) -> float:
        if self._fleet is None:
            return self._local.take(self._clock())
        connections, follower = self._fleet
        with suppress(Unavailable):
            burst = self._rate * BURST_SECONDS + 1
            return await take(connections.session(), self._name, self._rate, burst=burst)
        return self._local.take(self._clock(), turns=max(follower.member_count, 1))
