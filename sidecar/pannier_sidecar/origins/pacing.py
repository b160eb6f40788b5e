"""What sets the pace of requests to an origin: concurrency, rates, pushback, and their timer."""

import asyncio
import math
from collections.abc import Callable, Mapping
from math import inf
from typing import Final

from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.ports import SharedRate
from pannier_sidecar.origins.source import SourceError
from pannier_sidecar.rate_limiter import RateLimiter

# How many requests may be under way: `max_concurrency`, or fewer if the origin queues them itself.
#
# A queue inside the origin is one that the sidecar cannot shed from, so replies come after their
# callers have left. The limit falls only when replies take over half of the callers' patience and
# are well slower than at a low concurrency. As in TCP Vegas, that baseline tells a queue from an
# origin that is simply slow.

# A few slow keys must not be able to take every slot.
_FLOOR: Final = 4
# A reply that takes this share of another's time is about as slow.
_ALIKE: Final = 0.8
# A new sample's weight in a moving average.
_WEIGHT: Final = 0.2
# Multiples of the baseline. The limit grows below the first, and may fall above the second.
_UNQUEUED: Final = 1.5
_QUEUED: Final = 2


class ConcurrencyLimit:
    def __init__(self, max_concurrency: int) -> None:
        self.value = max_concurrency
        self.latency = 0.0
        """The average seconds that a reply takes."""
        self._max = max_concurrency
        self._patience = 0.0
        self._baseline = inf
        self._low_concurrency = 1
        self._cut_at = -inf
        self._value_before_cut, self._latency_at_cut = max_concurrency, inf

    def observe(self, began_at: float, now: float, concurrency: int, patience: float) -> None:
        """Takes one reply, to a request that made `concurrency` requests be under way."""
        latency = now - began_at
        if not self._patience:
            self.latency, self._patience = latency, patience
        self.latency += _WEIGHT * (latency - self.latency)
        self._patience += _WEIGHT * (patience - self._patience)
        is_low = concurrency <= self._low_concurrency
        if began_at <= self._cut_at:
            # If the first requests of that wave were as slow as the last, there was no queue.
            if is_low and latency > _ALIKE * self._latency_at_cut:
                self.value, self._baseline = self._value_before_cut, latency
                self._low_concurrency = 1
            return
        if is_low or latency < self._baseline:
            self._baseline = latency
        target = self._patience / 4
        if min(latency, self.latency) > max(2 * target, _QUEUED * self._baseline):
            # By Little's law, this many requests would be answered within the target.
            fitting = max(_FLOOR, int(concurrency * target / latency))
            if fitting < min(concurrency, self.value):
                self._value_before_cut, self._latency_at_cut = self.value, latency
                self.value = self._low_concurrency = fitting
                self._baseline, self._cut_at = inf, now
        elif self.value < self._max:
            # Growing by at most what this reply shows to be safe, the limit does not overshoot.
            allowed = max(target, _UNQUEUED * self._baseline)
            if self.value < 2 * concurrency and (self.value + 1) * latency <= concurrency * allowed:
                self.value += 1
            if self.value == self._max:
                self._low_concurrency = 1


# An origin's rate limits: this sidecar's own, and the fleet's.


# Timers fire late. Requests may catch up by this many seconds, so that a high rate is reached.
_CATCH_UP: Final = 0.02


class Throttle:
    """Spaces requests evenly. After a refusal it calls `on_ready` when asking again may help."""

    def __init__(
        self, max_rate: float | None, fleet_rate: SharedRate | None, on_ready: Callable[[], None]
    ) -> None:
        self._own = RateLimiter(max_rate or math.inf, _CATCH_UP)
        self._fleet_rate = fleet_rate
        self._on_ready = on_ready
        self._has_fleet_permit = False
        self._waiting: asyncio.Task[None] | None = None

    def take(self, now: float) -> bool:
        if (self._fleet_rate is None or self._has_fleet_permit) and not self._own.take(now):
            self._has_fleet_permit = False
            return True
        if self._waiting is None:
            self._waiting = asyncio.create_task(self._wait(self._own.wait(now)))
        return False

    async def close(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
            await asyncio.wait([self._waiting])

    async def _wait(self, delay: float) -> None:
        try:
            if delay > 0:
                await asyncio.sleep(max(delay, 0.001))
            if self._fleet_rate is not None and not self._has_fleet_permit:
                while delay := await self._fleet_rate.take():
                    await asyncio.sleep(delay)
                self._has_fleet_permit = True
        finally:
            self._waiting = None
        self._on_ready()


# Obeys an origin that says when to ask again: HTTP's `Retry-After`, and gRPC's pushback.
#
# The key is held back at once. All keys are once two have drawn such a reply with no success
# between them, so that one broken key cannot lock the others out. Loads and writes are held back
# separately, so that an origin that refuses only writes is still read.


# A mistaken date must not close the origin until the sidecar restarts.
MAX_SECONDS: Final = 300
_MAX_KEYS: Final = 1024
# No real key is empty.
ALL_KEYS: Final = ""


class Pushback:
    def __init__(self) -> None:
        self.any_until = NEVER
        # Both are by whether the requests write.
        self._until: dict[bool, dict[str, float]] = {False: {}, True: {}}
        self._last_key: dict[bool, str] = {}

    def holds(self, key: str, is_write: bool, now: float) -> bool:
        until = self._until[is_write]
        return now < self.any_until and now < max(until.get(ALL_KEYS, NEVER), until.get(key, NEVER))

    def observe(self, results: Mapping[str, object], is_write: bool, now: float) -> None:
        """Takes one request's results. A request is pushed back as a whole, or not at all."""
        key, result = next(iter(results.items()))
        if not isinstance(result, SourceError):
            self._last_key.pop(is_write, None)
        elif result.retry_after > 0:
            until, held = now + min(result.retry_after, MAX_SECONDS), self._until[is_write]
            if now >= max(held.values(), default=NEVER):
                held.clear()
            if self._last_key.get(is_write, key) != key or len(held) >= _MAX_KEYS:
                held[ALL_KEYS] = max(held.get(ALL_KEYS, NEVER), until)
            else:
                held.update(dict.fromkeys(results, until))
            self.any_until, self._last_key[is_write] = max(self.any_until, until), key


# One timer that stands for many deadlines.


# uvloop's clock and timers count whole milliseconds.
_RESOLUTION: Final = 0.001


class Alarm:
    """Rings at the earliest time that it was set to. Its owner then sets it for what remains."""

    def __init__(self, on_ring: Callable[[], None]) -> None:
        self._on_ring = on_ring
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = inf

    def set(self, when: float) -> None:
        if when < self._rings_at:
            self.cancel()
            self._rings_at = when
            delay = max(when - self._loop.time(), _RESOLUTION)
            self._timer = self._loop.call_later(delay, self._ring)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._rings_at = None, inf

    def _ring(self) -> None:
        self.cancel()
        self._on_ring()
