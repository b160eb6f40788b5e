"""Counters, kept as plain numbers so that counting costs next to nothing."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Final, Literal

import structlog

from pannier_sidecar.cache.trail import Trail
from pannier_sidecar.episodes import Episodes

log = structlog.get_logger()

Shed = Literal["pending_invalidations", "prewarm_backlog", "watch_backlog", "write_behind_full"]
_SHED_EVENTS: dict[Shed, str] = {
    "pending_invalidations": "too many invalidations await Redis; invalidating all copies instead",
    "prewarm_backlog": "too far behind a fleet prewarm; skipping keys",
    "watch_backlog": "a Watch is too far behind; telling it that it has missed changes",
    "write_behind_full": "the write-behind queue is full; refusing Sets",
}
# From 10 microseconds to 5 seconds.
DURATION_BOUNDS: Final = tuple(
    step / 10**power for power in range(5, -1, -1) for step in (1, 2.5, 5)
)


@dataclass(slots=True)
class Durations:
    counts: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BOUNDS) + 1))
    """One for each bound, and one for the rest. They are not cumulative."""
    total_seconds: float = 0

    def add(self, seconds: float, reads: int = 1) -> None:
        self.counts[bisect_left(DURATION_BOUNDS, seconds)] += reads
        self.total_seconds += seconds * reads


@dataclass(slots=True)
class Stats:
    """One namespace's counts. Its L1 table counts the fast hits itself."""

    namespace: str
    near_hits: int = 0
    slow_l1_hits: int = 0
    l1_misses: int = 0
    l2_hits: int = 0
    l2_misses: int = 0
    coalesced: int = 0
    stale_replies: int = 0
    refreshes: int = 0
    refused_keys: int = 0
    refused_by_full_redis: int = 0
    expired_on_read: int = 0
    durations: defaultdict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))
    """Of reads, by how they were served."""
    not_cached: Counter[str] = field(default_factory=Counter)
    invalidations: Counter[str] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=Counter)
    """Calls and keys that were turned away, by the limit that they met."""
    shed: Counter[Shed] = field(default_factory=Counter)
    missed_keys: Trail = field(default_factory=Trail)
    loaded_keys: Trail = field(default_factory=Trail)
    set_keys: Trail = field(default_factory=Trail)
    _episodes: Episodes = field(default_factory=Episodes)

    def note_not_cached(self, reason: str) -> None:
        self.not_cached[reason] += 1
        if self.not_cached[reason] == 1:
            message = "a reply was returned but not cached; further ones are only counted"
            log.warning(message, namespace=self.namespace, reason=reason)

    def note_refused(self, limit: str, now: float) -> None:
        self.refused[limit] += 1
        if self._episodes.begins(limit, now):
            message = "refused a call at a limit; further ones are only counted"
            log.warning(message, namespace=self.namespace, limit=f"limits.{limit}")

    def note_shed(self, cause: Shed, now: float) -> None:
        self.shed[cause] += 1
        if self._episodes.begins(cause, now):
            log.warning(_SHED_EVENTS[cause], namespace=self.namespace, cause=cause)
