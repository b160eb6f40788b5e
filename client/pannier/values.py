"""What callers hand to a client, and get back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from pannier.errors import PannierError

T = TypeVar("T")

Outcome: TypeAlias = Literal["found", "not_found", "miss", "loading"]
Tier: TypeAlias = Literal["near", "l1", "l2", "origin"]
WhenLoading: TypeAlias = Literal["wait", "stale", "return"]
Ttl: TypeAlias = float | timedelta | None
"""Seconds or a timedelta. None keeps the namespace's."""

FOREVER = math.inf
"""The `ttl` of a value that never expires. It can still be evicted."""
# The API's `ttl_ms` has 64 bits.
_MAX_TTL_SECONDS = 2**63 // 1000


class Record(NamedTuple, Generic[T]):
    """What a loader returns when it knows more than the value."""

    value: T
    tags: Sequence[str] = ()
    ttl: Ttl = None
    version: int = 0
    no_store: bool = False
    """Answer the callers that are waiting, but cache nothing."""


class Reply(NamedTuple, Generic[T]):
    value: T | None
    outcome: Outcome
    tier: Tier | None
    stale: bool
    version: int

    # Not a field, since programs unpack the five above.
    @property
    def as_of(self) -> int:
        """The moment of a miss, to pass to `set`. It is 0 for any other outcome."""
        return getattr(self, "_as_of", 0)

    @property
    def unsure(self) -> bool:
        """For a miss: the sidecar could not ask Redis, so the key may have a value all the same."""
        return getattr(self, "_unsure", False)


class Miss(Reply[Any]):
    """A Reply that has room for what only a miss has."""

    _as_of = 0
    _unsure = False

    def at(self, moment: int, *, unsure: bool) -> Self:
        self._as_of, self._unsure = moment, unsure
        return self


class SetResult(NamedTuple):
    applied: bool
    """False when the value was not cached: it may be older than a change, or not committed."""
    consistency_token: str


class Receipt(NamedTuple):
    """The lists are filled only with `wait_for_fleet`."""

    consistency_token: str
    confirmed: Sequence[str] = ()
    trust_expired: Sequence[str] = ()
    unconfirmed_regions: Sequence[str] = ()


class Progress(NamedTuple):
    total: int
    loaded: int
    not_found: int
    failures: Mapping[str, PannierError]


class Change(NamedTuple):
    keys: Sequence[str]
    tags: Sequence[str]
    all: bool
    missed: bool
    """Invalidations may have been missed: drop every copy."""


class Stats(NamedTuple):
    """What a client has done in this process. All but the last two only grow."""

    near_hits: int
    sidecar_hits: int
    """Keys that the sidecar answered, with a value or "not found"."""
    loads: int
    """Keys for which a loader ran."""
    fallbacks: int
    """Keys that were loaded, or taken for misses, because the sidecar was away."""
    errors: int
    """Calls that the sidecar failed or did not answer, whether or not they fell back."""
    too_large: int
    """Values that were not cached because they are past `max_value_bytes`."""
    lost_invalidations: int
    """Keys and tags that were given up. This and the next are of all the sidecar's clients."""
    kept_invalidations: int
    connected: bool
    """Whether the sidecar was there when it was last needed, and is not frozen."""


class TaggedKey(str):
    """A key whose cached value counts only if it has this tag."""

    required_tag: str


class CallKey(str):
    """A key of `@cached`. Invalidating it also reaches the same call's other keys."""

    call_name: str
    """The one key that is not tagged with it, and the tag of all the others."""


def names_of(names: str | Iterable[str]) -> list[str]:
    """Distinct keys or tags. One string is one name, never its letters."""
    if isinstance(names, str):
        return [names]
    if isinstance(names, bytes) or not hasattr(names, "__iter__"):
        return [checked_name(names)]
    distinct = list(dict.fromkeys(names))
    try:
        "".join(distinct)  # The fastest way to see that all are strings.
    except TypeError:
        return list(map(checked_name, distinct))
    return distinct


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"keys and tags are strings, not {type(name).__qualname__}") from None
    return name


def expiry_of(ttl: Ttl) -> tuple[int, bool]:
    """A TTL as the API's `ttl_ms` and `no_expiry`."""
    if ttl is None or ttl == FOREVER:
        return 0, ttl is not None
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if not hasattr(seconds, "__float__"):
        raise TypeError(f"ttl is a number of seconds or a timedelta, not {type(ttl).__qualname__}")
    if not 0 < seconds < _MAX_TTL_SECONDS:
        raise ValueError(f"ttl is a positive number of seconds, or FOREVER, not {ttl!r}")
    return math.ceil(seconds * 1000), False
