"""What the cache needs from outside: an L2 with leases, a log of invalidations, and an origin."""

import asyncio
import re
from asyncio import Future
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from sys import maxsize
from typing import Any, Literal, NamedTuple, Protocol, Self

from pannier_sidecar.cache.model import CacheError, Code, Entry, Record
from pannier_sidecar.config.namespace_settings import NamespaceSettings

# One renewal may be lost before the lease runs out.
RENEWALS_PER_LEASE = 3
# About a millisecond of work for each sidecar, after which hits get their turn.
NAMES_PER_TURN = 250
EVERY_NAMESPACE = "*"
"""In place of a namespace, for an invalidation of `all` that concerns the whole fleet."""
COPIES_ONLY = 1
"""As `spared_from`, a position before every original."""


class Unavailable(CacheError):
    """Redis cannot be used right now."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.UNAVAILABLE, message)


@dataclass(slots=True)
class Invalidation:
    namespace: str
    keys: Sequence[str] = ()
    tags: Sequence[str] = ()
    all: bool = False
    min_versions: dict[str, int] = field(default_factory=dict)
    source: str = "api"
    """Who asked for it: api, purge, set, pubsub, postgres, region or roll_call."""
    relayed: bool = False
    """It came from another region, so it goes to no further one."""
    versions: dict[str, int] = field(default_factory=dict)
    """The versions that Sets gave these keys."""
    member: str = field(default="", compare=False)
    """The sidecar that logged it, if it was read from the log."""
    spared_from: int = 0
    """If not 0, `keys` and `all` spare the originals that were written from this position on."""

    @property
    def holds_off_sets(self) -> bool:
        return self.source != "set"

    def in_slices(self) -> Iterator["Invalidation"]:
        name, source, relayed, spared = self.namespace, self.source, self.relayed, self.spared_from
        for start in range(0, len(self.keys), NAMES_PER_TURN):
            keys = self.keys[start : start + NAMES_PER_TURN]
            least = {key: self.min_versions[key] for key in keys if key in self.min_versions}
            yield Invalidation(name, keys, (), False, least, source, relayed, spared_from=spared)
        for start in range(0, len(self.tags), NAMES_PER_TURN):
            tags = self.tags[start : start + NAMES_PER_TURN]
            yield Invalidation(name, tags=tags, source=source, relayed=relayed)
        if self.all:
            yield Invalidation(name, all=True, source=source, relayed=relayed, spared_from=spared)


class Token(NamedTuple):
    """Names one entry of one log. As text, it is a consistency token."""

    epoch: str
    position: int
    nonce: str

    def __str__(self) -> str:
        return f"{self.epoch}.{self.position}.{self.nonce}"

    @classmethod
    def match(cls, text: str) -> Self | None:
        match = re.fullmatch(r"([0-9a-f]{1,32})\.([0-9]{1,18})\.([0-9a-f]{1,32})", text)
        return cls(match[1], int(match[2]), match[3]) if match else None


@dataclass(slots=True)
class Receipt:
    token: Token
    confirmed: Sequence[str] = ()
    trust_expired: Sequence[str] = ()
    unconfirmed_regions: Sequence[str] = ()


ANY_LOAD = -1
"""In place of a load's ID: whichever value Redis holds."""
Ending = Literal["ended", "failed", "uncacheable"]
Notification = Ending | Literal["wanted"]
"""What another sidecar says of a key: how its load ended, or that a live read waits for ours."""


class LeaseRequest(NamedTuple):
    key: str
    load_id: int
    """With 0, it only asks who is loading."""
    rejected_load: int
    """The ID of the load whose value was found in Redis, and counts as a miss."""
    is_live: bool


@dataclass(slots=True)
class Lease:
    """The fleet-wide right to load one key."""

    l2: "L2"
    key: str
    load_id: int
    epoch: str
    """The one in which it was granted. Its load's value belongs to that epoch, and ends with it."""
    granted_at: float
    min_version: int = 0
    last_version: int = 0
    deleted_at: int = 0
    """When an Invalidate last deleted the key, if lately, in microseconds as log positions are."""


class Denial(NamedTuple):
    """Why a lease was not granted."""

    has_new_value: bool
    is_loading: bool
    """Another loader has the lease, and its end will be notified."""
    wait: float
    """Seconds after which to ask again."""
    min_version: int
    last_version: int


OnRead = Callable[[Sequence[Entry | Unavailable | None]], None]
OnLeased = Callable[[Sequence[Lease | Denial | Unavailable]], None]
Lost = asyncio.Future[set[int]]
"""Shared by the calls of one turn: the load IDs whose leases had ended. It never fails."""


class L2(Protocol):
    """One namespace's values in Redis. A callback gets one result for each key, in a later turn."""

    @property
    def is_congested(self) -> bool:
        """Whether many bytes of fills have yet to reach Redis."""

    def pending_writes(self, keys: Sequence[str]) -> Mapping[str, asyncio.Future[Any]]:
        """For each key that this sidecar is about to change, the outcome of that."""

    def read(self, keys: Sequence[str], on_read: OnRead, *, may_use_replica: bool) -> None: ...

    def read_marks(self, tags: Sequence[str]) -> asyncio.Future[int]:
        """The position before which these tags have ended an original. It may raise Unavailable.

        That holds only for a value that is read afterwards: Redis removes the originals that a
        mark has ended, and then forgets the mark.
        """

    def lease(self, requests: Sequence[LeaseRequest], oldest: int, on_leased: OnLeased) -> None:
        """Asks for the keys' leases. Ignores leases that were granted before position `oldest`."""

    async def preempt(self, key: str, load_id: int, version: int) -> Lease | None:
        """Deletes the key's value and takes its lease, unless it has a higher version.

        With a `load_id` of 0, it only compares the versions. It may raise Unavailable.
        """

    def renew(self, lease: Lease) -> Lost: ...

    def fill(self, lease: Lease, record: Record, entry: Entry, keep_until: float) -> Lost: ...

    def release(self, lease: Lease, ending: Ending) -> Lost: ...


class Mode(StrEnum):
    """On what condition a write is carried out. The scripts in Redis get these same words."""

    PLAIN = "plain"
    """Stores a copy unless an Invalidate holds it off. The old value goes in any case."""
    WRITER = "writer"
    """Stores a copy unless the key has changed since `as_of`. The old value goes in any case."""
    READER = "reader"
    """Stores a copy unless the key has changed since `as_of`, and then changes nothing."""
    THROUGH = "through"
    """Stores what the origin has just taken, if `lease` is still held."""
    AUTHORITATIVE = "authoritative"
    """Stores an original, unless the key was deleted after `missed_at`."""
    ADD = "add"
    INCREMENT = "increment"
    TOUCH = "touch"
    DELETE = "delete"

    def __init__(self, word: str) -> None:
        self.is_atomic = word in ("add", "increment", "touch", "delete")
        self.is_authoritative = self.is_atomic or word == "authoritative"
        """No earlier invalidation may count against it, and it may not be carried out twice."""
        self.is_conditional = self.is_atomic or word == "reader"
        """Unless it is carried out, it leaves every copy of its key alone."""


Outcome = Literal["unsent", "unknown", "retry", "stored", "invalidated", "unchanged"]
"""It is "unknown" from when a script is sent until its reply. "retry" is the script's answer when
the sidecar must first catch up with the log."""


@dataclass(slots=True, eq=False)
class Write:
    """A change of one key, on its way into the cache, and then its results."""

    key: str
    record: Record
    """For an atomic operation: the new TTL and, unless `no_store`, what an absent key is given."""
    mode: Mode = Mode.PLAIN
    as_of: int = 0
    """The log position after which the value was read from its source; 0 if that is unknown."""
    lease: Lease | None = None
    """For write-through: the value is stored only if this lease is still held."""
    delta: int = 0
    missed_at: int = 0
    """For an original: when its caller found the key absent, if it did."""

    # Its results.
    outcome: Outcome = "unsent"
    existed: bool = False
    count: int = 0
    """A counter's new value, or the seconds that a touched key had left."""
    failure: CacheError | None = None
    is_applied: bool = False
    """What its caller is told: the origin took it or, with no origin, the cache did."""
    token: Token | None = None
    """None if nothing changed."""

    def invalidation(self, namespace: str) -> Invalidation:
        """What the write means to every other copy of its key."""
        versions = {self.key: self.record.version} if self.record.version else {}
        source = "api" if self.mode is Mode.DELETE else "set"
        return Invalidation(namespace, (self.key,), source=source, versions=versions)


class Fleet(Protocol):
    """Each change holds on this sidecar from the call on, even if it then fails."""

    def l2(self, namespace: str, settings: NamespaceSettings) -> L2 | None: ...

    def submit(self, invalidation: Invalidation) -> asyncio.Future[Token]:
        """Applies an invalidation here, and sends it to the log.

        The future is shared, so shield it. After a failure, the invalidation is retried.
        """

    def write(self, namespace: str, write: Write) -> asyncio.Future[Token]:
        """Like `submit`, but it stores the value too if it may. It sets the write's results.

        A conditional write holds only once it is carried out, and is never tried again.
        """

    def writing(
        self, namespace: str, key: str, seconds: float
    ) -> AbstractAsyncContextManager[None]:
        """Stands around a write to an origin, which may land up to `seconds` after it began.

        Unless the block ends normally, others invalidate the key once this sidecar is gone.
        """

    async def purge(self, token: Token) -> Receipt:
        """Waits until no member of the fleet can serve what that change removed."""

    async def sync(self) -> None:
        """Waits until all that was logged before the call is applied. It may raise Unavailable."""

    async def announce_prewarm(self, namespace: str, keys: Sequence[str]) -> None: ...

    def has_passed(self, token: Token) -> bool:
        """Whether this sidecar is known to have applied the change that the token stands for."""

    async def catch_up(self, token: Token) -> float:
        """Waits until it has, and returns NEVER. If that cannot be shown, returns a later time."""

    async def invalidate(self, invalidation: Invalidation) -> Token:
        """Like `submit`, for any number of names. Cancelling it does not stop it."""
        return await asyncio.shield(self._submit_in_slices(invalidation))

    async def _submit_in_slices(self, invalidation: Invalidation) -> Token:
        logged = []
        for part in invalidation.in_slices():
            logged.append(self.submit(part))
            await asyncio.sleep(0)
        return (await asyncio.gather(*map(asyncio.shield, logged)))[-1]


# What the cache needs from a source of truth.


@dataclass(slots=True, eq=False)
class Load:
    """One read of one key, which reaches the source no earlier than it is submitted."""

    key: str
    on_end: Callable[["Load", Record | CacheError], None]
    """Called once, and never from inside `submit`, unless the load is withdrawn or dropped.

    Loads that fail together share one error, so raise only a copy of it.
    """
    is_background: bool = False
    """It yields to the loads that live reads wait for."""
    deadline: float = inf
    """When its last caller gives up, on the monotonic clock. The cache raises it as others join."""
    has_begun: bool = False
    """The origin sets it when the load leaves the queue."""
    before_start: Callable[[], Awaitable[bool]] | None = None
    """The cache sets it on a load that has queued for so long that its lease is not renewed.

    The origin awaits it when the load's turn comes. False drops the load, with no `on_end`.
    """
    trace: Context | None = None
    """The context of the read that asked, while tracing is on."""

    # The origin keeps the rest for itself.
    recheck: Callable[[], Awaitable[bool]] | None = None
    """Awaited after `before_start`, to read again what was read under the lease that lapsed."""
    queued_at: float = 0
    max_batch_keys: int = maxsize


class Origin(Protocol):
    def submit(self, loads: Sequence[Load]) -> None:
        """Takes the loads of one turn of the loop. Closing the origin ends them as UNAVAILABLE."""

    def promote(self, load: Load) -> None:
        """Moves a load ahead of the background work. A live read waits for this background load."""

    def withdraw(self, load: Load) -> bool:
        """Takes a load out of the queue.

        No caller waits. True if it was still queued and is dropped; any other load lands.
        """

    def pause_until(self, done: Future[Any]) -> None:
        """Starts no load meanwhile, since the last ones' values have yet to leave."""

    def list_keys(self) -> AsyncIterator[list[str]]:
        """Every key that exists, in pages. Raises CacheError unless the listing is whole."""


async def load_one(origin: Origin, key: str, *, background: bool) -> Record:
    """Loads one key from the origin. Raises CacheError. Cancelling it withdraws the load."""
    ended = Future[Record | CacheError]()

    def on_end(_: Load, result: Record | CacheError) -> None:
        if not ended.done():
            ended.set_result(result)

    load = Load(key, on_end, background, trace=copy_context())
    origin.submit([load])
    try:
        result = await ended
    finally:
        origin.withdraw(load)
    if isinstance(result, CacheError):
        raise CacheError(result.code, result.message)
    return result


class SharedRate(Protocol):
    """A rate of origin requests that the whole fleet shares."""

    async def take(self) -> float:
        """Takes one request and returns 0, or returns the seconds to wait before asking again."""


class Written(NamedTuple):
    version: int
    """The version that the source gave the value, or 0."""
    tags: tuple[str, ...] | None
    """All the tags that a load would give the key, or None if they are unknown."""


class Sink(Protocol):
    """Where a namespace's Set goes: an origin that can be written, or the write-behind queue."""

    async def write(self, key: str, record: Record) -> Written:
        """Writes the record to the source. Raises CacheError or Outdated."""


class Outdated(Exception):
    """The sink holds a higher version of the key, and has changed nothing."""
