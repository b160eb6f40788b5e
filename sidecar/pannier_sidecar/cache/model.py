"""The values that pass between the tiers."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, Literal

from mypy_extensions import mypyc_attr

NEVER: Final = float("-inf")
ANY_TAG: Final = ""
"""The tag of a record whose tags are unknown, so that any tag's invalidation ends it."""
# An original was never loaded, and is told from a copy by a load time of 0. So a copy's is more.
LEAST_LOAD_SECONDS: Final = 1e-9


@dataclass(slots=True)
class Record:
    """A key's state as its source describes it. A `value` of None means "not found"."""

    value: bytes | None
    version: int = 0
    tags: tuple[str, ...] = ()
    ttl: float | None = None
    """Seconds; replaces the namespace's TTL."""
    max_ttl: float | None = None
    """Seconds; can only shorten the TTL."""
    no_store: bool = False
    no_store_cause: str = field(default="", compare=False, kw_only=True)
    """For people: what forbade it, such as a header."""
    is_in_redis: bool = False
    """Its source is Redis, so only L1 keeps a copy."""
    must_revalidate: bool = False
    """It may not be served stale."""
    is_exact: bool = False
    """Its TTL has no jitter, and it is not refreshed early."""
    is_original: bool = False
    """It has no source, as a session has none. It is also exact, and must be revalidated."""

    def load_seconds(self, measured: float) -> float:
        """The load time that its entry gets, which decides how early that is refreshed."""
        if self.is_original:
            return 0
        seconds = 0 if self.is_exact else measured
        return seconds or (LEAST_LOAD_SECONDS if self.must_revalidate else 0)


@dataclass(slots=True)
class Entry:
    """A cached record. Its times are on this sidecar's monotonic clock."""

    reply: bytes
    """The record, encoded once as the reply to a hit."""
    found: bool
    tags: tuple[str, ...]
    load_id: int
    """Names the load that produced it, across the fleet. Below 2**63."""
    position: int
    """The log position at which that load began. Below 2**63."""
    loaded_at: float
    """When this sidecar's own origin load began; NEVER for an entry from Redis."""
    load_seconds: float
    fresh_until: float
    recheck_at: float
    """When L1 must ask Redis again; never after `fresh_until`."""
    must_revalidate: bool = False
    dated_at: float = NEVER
    """For an entry from Redis: when its load began. Only `pannier inspect` asks."""

    @property
    def is_original(self) -> bool:
        """An authoritative Set, Add or Increment wrote it, so no doubt may remove it from Redis."""
        return self.must_revalidate and not self.load_seconds

    @property
    def is_provisional(self) -> bool:
        """It was loaded while Redis could not be asked, and serves only while that lasts."""
        return self.recheck_at == NEVER


class Code(enum.IntEnum):
    """The gRPC status codes that the sidecar reports."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


@mypyc_attr(allow_interpreted_subclasses=True)
class CacheError(Exception):
    """A failure that the caller is told about. Its message holds no value or secret."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


STOPPING: Final = CacheError(Code.UNAVAILABLE, "the sidecar is stopping")


# A read as its caller asks for it, and as it is answered.


@dataclass(slots=True, frozen=True)
class ReadOptions:
    want_lease: bool = False
    admit: bool = True
    when_loading: Literal["wait", "stale", "return"] | None = None
    not_before: float = NEVER
    """Only this sidecar's own origin loads that began after this time will do."""
    background: bool = False
    """A prewarm: it yields to live reads, takes nothing stale, and is not counted as traffic."""
    load: bool = True
    """Whether a miss may go on to the origin."""
    required_tag: str = ""
    cannot_decode: Callable[[Entry], bool] | None = None

    def rejects(self, entry: Entry) -> bool:
        """Whether the caller itself has ruled the entry out."""
        if self.cannot_decode is not None and self.cannot_decode(entry):
            return True
        lacks_tag = self.required_tag != "" and self.required_tag not in entry.tags
        return lacks_tag or entry.loaded_at < self.not_before


class Served(enum.StrEnum):
    """How a read was served. Replies and metrics both use it."""

    L1 = "l1"
    L2 = "l2"
    ORIGIN = "origin"
    MISS = "miss"
    LOADING = "loading"
    FAILED = "failed"


class Answer:
    """What a key is answered with. A flight's one result is the answer of all who waited for it."""

    def __init__(
        self,
        served: Served,
        entry: Entry | None = None,
        stale: bool = False,
        lease: bytes = b"",
        error: CacheError | None = None,
        not_cached: str = "",
        unsure: bool = False,
    ) -> None:
        self.served = served
        self.entry = entry
        self.stale = stale
        self.lease = lease
        self.error = error
        self.not_cached = not_cached
        """Why a value that was loaded may not be cached."""
        self.unsure = unsure
        """A miss for which Redis could not be asked."""


def failure(error: CacheError) -> Answer:
    return Answer(Served.FAILED, error=error)


MISS: Final = Answer(Served.MISS)
LOADING: Final = Answer(Served.LOADING)
UNSURE_MISS: Final = Answer(Served.MISS, unsure=True)
STOPPED: Final = failure(STOPPING)
CRASHED: Final = failure(CacheError(Code.INTERNAL, "the load failed: see the sidecar's log"))
NO_ROOM: Final = failure(
    CacheError(Code.RESOURCE_EXHAUSTED, "the reply is full (limits.max_message_bytes)")
)
