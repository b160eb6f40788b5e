"""A circuit breaker that tells a broken origin from a few broken keys.

Behind a cache, the requests that reach an origin are mostly those that keep failing, since errors
are never cached. So failures count once per key. And while the breaker is open, keys that have not
failed yet get their own turns to probe, which the failing ones cannot use up.

An origin that only restarted should lose no load once it is back. So probes come quickly while an
outage is young, and for as long as they cost the origin nothing. A load waits for a probe that is
due soon, and is then refused only for a failure that is newer than itself.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Final

import structlog

from pannier_sidecar.cache.model import NEVER, CacheError, Code, Record
from pannier_sidecar.cache.ports import Load
from pannier_sidecar.config.origin_settings import BreakerSettings
from pannier_sidecar.origins.source import Results, SourceError

log = structlog.get_logger()

# Bounds the memory that a long outage takes.
_MAX_REMEMBERED_KEYS: Final = 1024
# The pause between probes is this share of the outage so far, which bounds what it adds to it.
_PAUSE_SHARE: Final = 0.05
# The shortest pause, as a share of `probe_interval`, which is the longest.
_SHORTEST_PAUSE_SHARE: Final = 0.1
# The seconds that a load may wait for a probe to begin. With any more, it fails fast.
_MAX_WAIT: Final = 0.05


class Breaker:
    def __init__(self, namespace: str, settings: BreakerSettings) -> None:
        self.is_open = False
        self.wait_until = NEVER
        """Loads wait this long for a probe, so that a recovered origin refuses none of them."""
        self._namespace = namespace
        self._settings = settings
        self._failed_keys: set[str] = set()
        self._last_outage = ""
        self._was_busy = False
        self._opened_at = self._probed_at = NEVER
        self._next_probe_at = {True: NEVER, False: NEVER}
        """By whether the probing key has failed before."""
        self._probe: tuple[str, bool] | None = None

    def refusal(self) -> CacheError:
        message = f"the origin's breaker is open, because {self._last_outage}"
        return CacheError(Code.RESOURCE_EXHAUSTED if self._was_busy else Code.UNAVAILABLE, message)

    def choose_probe(self, waiting: Iterable[Load], now: float) -> Load | None:
        """Picks the load to probe with. None means that it is time for `choose_refused`."""
        loads = iter(waiting)
        first = next(loads)
        if self._probe is not None and first.queued_at < self.wait_until:
            return None  # They have waited for a probe that hangs.
        if first.queued_at < min(self._probed_at, now - self._settings.probe_interval):
            return None  # Slow probes of the two kinds could follow each other for ever.
        failed = self._failed_keys
        untried = next((load for load in chain([first], loads) if load.key not in failed), first)
        for load in (untried, first):
            if now >= self._next_probe_at[load.key in self._failed_keys]:
                return load
        return None

    def choose_refused(self, waiting: Iterable[Load], now: float) -> list[Load]:
        """Picks the loads to refuse.

        The other loads go on waiting, for a probe that is due soon.
        """
        refused, first_due_at = [], None
        for load in waiting:
            due_at = self._next_probe_at[load.key in self._failed_keys]
            if self._probe or load.queued_at < self._probed_at or due_at > now + _MAX_WAIT:
                refused.append(load)
            elif first_due_at is None:
                self.wait_until = first_due_at = max(due_at, now)
        return refused

    def probe_began(self, key: str, now: float) -> None:
        self._probed_at = now
        had_failed = key in self._failed_keys
        self._probe = key, had_failed
        self.wait_until = self._next_probe_at[had_failed] = now + self._settings.probe_interval

    def observe(self, results: Results, now: float) -> None:
        """Takes one request's results. Any answer but an outage shows that the origin is up."""
        if self._probe is not None and self._probe[0] in results:
            self._next_probe_at[self._probe[1]] = now + self._pause(results[self._probe[0]], now)
            self._probe, self.wait_until = None, NEVER
        for result in results.values():
            if not (isinstance(result, SourceError) and result.is_outage):
                if self._failed_keys:
                    self._close()
                return
            self._last_outage = result.message
            self._was_busy = result.code is Code.RESOURCE_EXHAUSTED
        if len(self._failed_keys) < max(_MAX_REMEMBERED_KEYS, self._settings.failures):
            self._failed_keys.add(next(iter(results)))
        if not self.is_open and len(self._failed_keys) >= self._settings.failures:
            self.is_open, self._opened_at, self._probed_at = True, now, now
            self._next_probe_at = {True: now + self._pause(None, now), False: NEVER}
            log.warning("origin breaker opened", namespace=self._namespace, cause=self._last_outage)

    def _pause(self, last_result: Record | SourceError | None, now: float) -> float:
        longest = self._settings.probe_interval
        shortest = longest * _SHORTEST_PAUSE_SHARE
        if isinstance(last_result, SourceError) and last_result.is_refused_connection:
            return shortest
        return min(longest, max(shortest, (now - self._opened_at) * _PAUSE_SHARE))

    def _close(self) -> None:
        if self.is_open:
            log.info("origin breaker closed", namespace=self._namespace)
        self.is_open, self._probe, self.wait_until = False, None, NEVER
        self._failed_keys.clear()
