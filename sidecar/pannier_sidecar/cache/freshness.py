"""How long a namespace's entries last, and what an entry may do at a given time.

Early refresh is XFetch (Vattani, Chierichetti and Lowenstein, "Optimal Probabilistic Cache
Stampede Prevention", 2015): a read refreshes with probability exp(-remaining / (beta * load time)).
"""

import enum
from math import inf
from random import Random
from typing import Final

from pannier_sidecar.cache.model import Entry, Record
from pannier_sidecar.config.namespace_settings import NamespaceSettings

# Further than this many load times from expiry, a draw succeeds once in 3,000 and is skipped.
EARLY_WINDOW_LOADS: Final = 8
# Draws per load time, however hot the key: enough that one succeeds, and hits between stay fast.
DRAWS_PER_LOAD: Final = 50
# Ten years is as good as for ever, and still fits Redis's clock.
MAX_TTL: Final = 10 * 365 * 86_400


class Action(enum.Enum):
    SERVE = enum.auto()
    REFRESH = enum.auto()
    """Serve it, and load the key again."""
    SERVE_STALE = enum.auto()
    LOAD = enum.auto()


def decide(
    entry: Entry,
    settings: NamespaceSettings,
    now: float,
    confirmed_until: float,
    *,
    lead: float = 0,
    grace: float = 0,
) -> Action:
    """What an entry that is not known to be invalidated may do now.

    `confirmed_until` is when it may begin to have missed an invalidation. `lead` is how early this
    read would refresh it. `grace` is how far past its TTL a read that cannot wait would take it.
    """
    is_confirmed = now < confirmed_until
    if is_confirmed and now < entry.fresh_until:
        if now >= entry.recheck_at and not grace:
            return Action.LOAD
        return Action.REFRESH if now + lead >= entry.fresh_until else Action.SERVE
    window = settings.stale_while_revalidate if is_confirmed else settings.stale_if_disconnected
    may_be_stale = (
        entry.found
        and not entry.must_revalidate
        and now < entry.fresh_until + max(window, grace)
        and now < confirmed_until + settings.stale_if_disconnected
    )
    return Action.SERVE_STALE if may_be_stale else Action.LOAD


class Freshness:
    def __init__(self, settings: NamespaceSettings, random: Random, *, has_l2: bool) -> None:
        self._settings = settings
        self._random = random
        self._beta = settings.early_refresh_beta
        self._half_ttl = settings.ttl / 2
        self.l1_ttl = settings.l1_ttl if has_l2 else inf
        self.stale_window = max(settings.stale_while_revalidate, settings.stale_if_error)
        self._l1_stale_window = max(self.stale_window, settings.stale_if_disconnected)
        self._longest_ttl = settings.ttl

    @property
    def longest_life(self) -> float:
        """How long any entry seen so far could be served, or a Set be held off."""
        return max(self._longest_ttl + self._l1_stale_window, self._settings.hold_off)

    def note_ttl(self, seconds: float) -> None:
        if seconds > self._longest_ttl:
            self._longest_ttl = seconds

    def ttl(self, record: Record) -> float:
        settings = self._settings
        ttl = settings.negative_ttl if record.value is None else record.ttl or settings.ttl
        if record.max_ttl is not None:
            ttl = min(ttl, record.max_ttl)
        if record.is_exact:
            return min(ttl, MAX_TTL)
        return min(ttl, MAX_TTL) * (1 - settings.ttl_jitter * self._random.random())

    def keep_in_l1_until(self, entry: Entry) -> float:
        if self._l1_stale_window and entry.found:
            return entry.fresh_until + self._l1_stale_window
        if entry.is_provisional:
            return min(entry.fresh_until, entry.loaded_at + self.l1_ttl)
        return entry.recheck_at

    def keep_in_l2_until(self, entry: Entry) -> float:
        may_be_stale = entry.found and not entry.must_revalidate
        return entry.fresh_until + (self.stale_window if may_be_stale else 0)

    def serve_until(self, entry: Entry) -> float:
        """Until when `decide` would surely say SERVE, so that a hit need not ask."""
        window = EARLY_WINDOW_LOADS * entry.load_seconds * self._beta if entry.found else 0
        return min(entry.fresh_until - min(window, self._half_ttl), entry.recheck_at)

    def draw_lead(self, entry: Entry) -> float:
        return self._scale(entry) * self._random.expovariate(1)

    def next_draw_at(self, entry: Entry, now: float) -> float:
        return min(entry.recheck_at, now + self._scale(entry) / DRAWS_PER_LOAD)

    def _scale(self, entry: Entry) -> float:
        return entry.load_seconds * self._beta if entry.found else 0
