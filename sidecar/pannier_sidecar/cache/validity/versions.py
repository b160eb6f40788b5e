"""The versions that keys are known to have reached, which no invalidation makes anyone forget.

Redis keeps them too, in each key's hash, but it may evict that.
"""

from collections.abc import Sequence

from pannier_sidecar.cache.history import Budget, ExpiringMap


class Versions:
    def __init__(self, ttl: float, budget: Budget) -> None:
        self.required = ExpiringMap[int](ttl, budget)
        """From an Invalidate's `min_versions`. A record with no version does not meet one."""
        self.seen = ExpiringMap[int](ttl, budget)
        """From Sets and loads. They say nothing of a record with no version, such as a deletion."""
        self.cached = ExpiringMap[int](0, budget)
        """With no Redis and no origin: each value's own, for as long as the value would last."""

    def resize(self, ttl: float) -> None:
        self.required.ttl = self.seen.ttl = ttl

    def require(self, key: str, version: int, now: float) -> None:
        if version >= self.required.get(key, 1, now):
            self.required.set(key, version, now)

    def see(self, key: str, version: int, now: float) -> None:
        if version >= self.seen.get(key, 1, now):
            self.seen.set(key, version, now)

    def see_cached(self, key: str, version: int, fresh_until: float) -> None:
        self.cached.set(key, version, fresh_until)

    def outlive_values(self, keys: Sequence[str], now: float) -> None:
        """The keys' values have gone. Their versions are remembered for the usual time from now."""
        for key in keys if self.cached.items else ():
            self.see(key, self.cached.get(key, 0, now), now)
            self.cached.discard(key)

    def is_outdated(self, key: str, version: int, now: float) -> bool:
        required = self.required.get(key, 0, now)
        return version < required or 0 < version < self.seen.get(key, 0, now)

    def prune(self, now: float) -> bool:
        """Returns whether more is due."""
        return self.required.prune(now) | self.seen.prune(now) | self.cached.prune(now)
