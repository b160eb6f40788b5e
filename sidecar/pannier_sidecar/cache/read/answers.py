"""A read as its caller asks for it, and as it is answered."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pannier_sidecar.cache.model import NEVER, CacheError, Code, Entry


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

    def rejects(self, entry: Entry) -> bool:
        """Whether the caller itself has ruled the entry out."""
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


class Answer(NamedTuple):
    """What a key is answered with. A flight's one result is the answer of all who waited for it."""

    served: Served
    entry: Entry | None = None
    stale: bool = False
    lease: bytes = b""
    error: CacheError | None = None
    not_cached: str = ""
    """Why a value that was loaded may not be cached."""
    unsure: bool = False
    """A miss for which Redis could not be asked."""


def failure(error: CacheError) -> Answer:
    return Answer(Served.FAILED, error=error)


MISS, LOADING = Answer(Served.MISS), Answer(Served.LOADING)
UNSURE_MISS = Answer(Served.MISS, unsure=True)
NO_ROOM = failure(
    CacheError(Code.RESOURCE_EXHAUSTED, "the reply is full (limits.max_message_bytes)")
)
