"""What the cache needs from outside: an L2 with leases, a log of invalidations, and an origin."""

import asyncio
import re
from asyncio import Future
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from sys import maxsize
from typing import Any, Final, Literal, NamedTuple, Protocol, Self

from pannier_sidecar.cache import provenance
from pannier_sidecar.cache.model import CacheError, Code, Entry, Record
from pannier_sidecar.config.namespace_settings import NamespaceSettings

# One renewal may be lost before the lease runs out.
RENEWALS_PER_LEASE: Final = 3
# About a millisecond of work for each sidecar, after which hits get their turn.
NAMES_PER_TURN: Final = 250
EVERY_NAMESPACE: Final = "*"
"""In place of a namespace, for an invalidation of `all` that concerns the whole fleet."""
COPIES_ONLY: Final = 1
"""As `spared_from`, a position before every original."""


class Unavailable(CacheError):
    """Redis cannot be used right now."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.UNAVAILABLE, message)
        self.is_full = False
        """Whether that is because Redis has no memory left."""


class Invalidation:
    def __init__(
        self,
        namespace: str,
        keys: Sequence[str] = (),
        tags: Sequence[str] = (),
        all: bool = False,
        *,
        source: str = "api",
        relayed: bool = False,
        member: str = "",
        spared_from: int = 0,
    ) -> None:
        self.namespace = namespace
        self.keys = keys
        self.tags = tags
        self.all = all
        self.source = source
        """Who asked for it: api, purge, set, pubsub, postgres, region or roll_call."""
        self.relayed = relayed
        """It came from another region, so it goes to no further one."""
        self.member = member
        """The sidecar that logged it, if it was read from the log."""
        self.spared_from = spared_from
        """If not 0, `keys` and `all` spare the originals written from this position on."""
        self.set_may_land = False
        """Redis never answered a Set of these keys' copies, which it may yet carry out."""
        self.min_versions: dict[str, int] = {}
        self.versions: dict[str, int] = {}
        """The versions that Sets gave these keys."""

    @property
    def holds_off_sets(self) -> bool:
        return self.source != "set"

    @property
    def name_count(self) -> int:
        return len(self.keys) + len(self.tags) + self.all

    def part(
        self, keys: Sequence[str] = (), tags: Sequence[str] = (), all: bool = False
    ) -> "Invalidation":
        """The same invalidation, of only these names."""
        part = Invalidation(self.namespace, keys, tags, all, source=self.source)
        part.relayed, part.spared_from = self.relayed, self.spared_from
        part.set_may_land = self.set_may_land
        if self.min_versions or self.versions:
            part.min_versions = {k: self.min_versions[k] for k in keys if k in self.min_versions}
            part.versions = {k: self.versions[k] for k in keys if k in self.versions}
        return part

    def copy(self) -> "Invalidation":
        copy = self.part(self.keys, self.tags, self.all)
        copy.member = self.member
        return copy

    def in_slices(self) -> Iterator["Invalidation"]:
        for start in range(0, len(self.keys), NAMES_PER_TURN):
            yield self.part(keys=self.keys[start : start + NAMES_PER_TURN])
        for start in range(0, len(self.tags), NAMES_PER_TURN):
            yield self.part(tags=self.tags[start : start + NAMES_PER_TURN])
        if self.all:
            yield self.part(all=True)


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


ANY_LOAD: Final = -1
"""In place of a load's ID: whichever value Redis holds."""
Ending = Literal["ended", "failed", "uncacheable"]
Notification = Ending | Literal["wanted"]
"""What another sidecar says of a key: how its load ended, or that a live read waits for ours."""


class LeaseRequest:
    def __init__(self, key: str, load_id: int, rejected_load: int, is_live: bool) -> None:
        self.key = key
        self.load_id = load_id
        """With 0, it only asks who is loading."""
        self.rejected_load = rejected_load
        """The ID of the load whose value was found in Redis, and counts as a miss."""
        self.is_live = is_live


class Lease:
    """The fleet-wide right to load one key."""

    def __init__(
        self,
        l2: "L2",
        key: str,
        load_id: int,
        epoch: str,
        granted_at: float,
        min_version: int = 0,
        last_version: int = 0,
        deleted_at: int = 0,
    ) -> None:
        self.l2 = l2
        self.key = key
        self.load_id = load_id
        self.epoch = epoch
        """The one in which it was granted. Its load's value ends with that epoch."""
        self.granted_at = granted_at
        self.min_version = min_version
        self.last_version = last_version
        self.deleted_at = deleted_at
        """When an Invalidate last deleted the key, if lately, as a log position."""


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


_ATOMIC: Final = frozenset((Mode.ADD, Mode.INCREMENT, Mode.TOUCH, Mode.DELETE))
KINDS_BY_MODE: Final = {
    Mode.PLAIN: provenance.SET,
    Mode.WRITER: provenance.SET_AS_OF,
    Mode.READER: provenance.SET_AS_OF,
    Mode.THROUGH: provenance.SET_THROUGH,
    Mode.AUTHORITATIVE: provenance.SET_AUTHORITATIVE,
    Mode.ADD: provenance.ADD,
    Mode.INCREMENT: provenance.INCREMENT,
}
"""Of the modes that store a value."""


Outcome = Literal["unsent", "unknown", "retry", "stored", "invalidated", "unchanged"]
"""It is "unknown" from when a script is sent until its reply. "retry" is the script's answer when
the sidecar must first catch up with the log."""


class Write:
    """A change of one key, on its way into the cache, and then its results."""

    def __init__(
        self, key: str, record: Record, mode: Mode = Mode.PLAIN, delta: int = 0, missed_at: int = 0
    ) -> None:
        self.key = key
        self.record = record
        """For an atomic operation: the new TTL and, unless `no_store`, an absent key's value."""
        self.mode = mode
        self.as_of = 0
        """The log position after which the value was read from its source; 0 if that is unknown."""
        self.lease: Lease | None = None
        """For write-through: the value is stored only if this lease is still held."""
        self.delta = delta
        self.missed_at = missed_at
        """For an original: when its caller found the key absent, if it did."""

        # Its results.
        self.outcome: Outcome = "unsent"
        self.existed = False
        self.count = 0
        """A counter's new value, or the seconds that a touched key had left."""
        self.failure: CacheError | None = None
        self.found_redis_full = False
        self.is_applied = False
        """What its caller is told: the origin took it or, with no origin, the cache did."""
        self.token: Token | None = None
        """None if nothing changed."""

        # The fleet keeps the rest for itself.
        self.schema = ""
        """What the namespace's keys meant when the write was made."""
        self.times_sent_back = 0
        self.known = b""
        """What a script sent it back with: the key's last entry, or its value's encoded tags."""
        self.known_tags: Sequence[str] = ()
        self.tags_alive_from = 0
        """What Redis's marks say of those tags, if this sidecar has forgotten any."""

    @property
    def is_atomic(self) -> bool:
        return self.mode in _ATOMIC

    @property
    def is_authoritative(self) -> bool:
        """No earlier invalidation may count against it, and it may not be carried out twice."""
        return self.mode is Mode.AUTHORITATIVE or self.is_atomic

    @property
    def is_conditional(self) -> bool:
        """Unless it is carried out, it leaves every copy of its key alone."""
        return self.mode is Mode.READER or self.is_atomic

    def invalidation(self, namespace: str) -> Invalidation:
        """What the write means to every other copy of its key."""
        source = "api" if self.mode is Mode.DELETE else "set"
        invalidation = Invalidation(namespace, (self.key,), source=source)
        if self.record.version:
            invalidation.versions[self.key] = self.record.version
        return invalidation


OnLogged = Callable[[asyncio.Future[Token]], None]


class LogWriter(Protocol):
    """Each change holds on this sidecar from the call on, even if it then fails."""

    def submit(
        self, invalidation: Invalidation, write: Write | None = None, on_end: OnLogged | None = None
    ) -> asyncio.Future[Token]:
        """Applies an invalidation here, and sends it to the log. After a failure, it is retried.

        The future is its first attempt's, and is shared, so shield it. `on_end` gets it as soon as
        it is done, a turn of the loop before its own callbacks would.

        With the `write` that the invalidation stands for, it stores the value too if it may, and
        sets the write's results. A conditional write holds only once it is carried out.
        """

    async def invalidate(self, invalidation: Invalidation) -> Token:
        """Like `submit`, for any number of names. Cancelling it does not stop it."""
        return await asyncio.shield(self._submit_in_slices(invalidation))

    async def _submit_in_slices(self, invalidation: Invalidation) -> Token:
        logged = []
        for part in invalidation.in_slices():
            logged.append(self.submit(part))
            await asyncio.sleep(0)
        return (await asyncio.gather(*map(asyncio.shield, logged)))[-1]


class Confirmer(Protocol):
    """Finds out who has applied the change that a token stands for."""

    async def purge(self, token: Token) -> Receipt:
        """Waits until no member of the fleet can serve what that change removed."""

    def has_passed(self, token: Token) -> bool:
        """Whether this sidecar is known to have applied it. False leaves that to `catch_up`."""

    async def catch_up(self, token: Token) -> float:
        """Waits until it has, and returns NEVER, or else the time after which a read must load."""


class Fleet(Protocol):
    @property
    def writer(self) -> LogWriter: ...

    @property
    def confirmer(self) -> Confirmer: ...

    def l2(self, namespace: str, settings: NamespaceSettings) -> L2 | None: ...

    async def writing(
        self, namespace: str, key: str, seconds: float
    ) -> AbstractContextManager[None]:
        """Records a write to an origin, which may land up to `seconds` later. Returns its block.

        Unless the block ends normally, others invalidate the key once this sidecar is gone.
        """

    async def sync(self) -> None:
        """Waits until all that was logged before the call is applied. It may raise Unavailable."""

    async def announce_prewarm(self, namespace: str, keys: Sequence[str]) -> None: ...


# What the cache needs from a source of truth.


OnLoaded = Callable[["Load", Record | CacheError], None]


class Load:
    """One read of one key, which reaches the source no earlier than it is submitted."""

    def __init__(
        self,
        key: str,
        on_end: OnLoaded,
        is_background: bool = False,
        deadline: float = inf,
        trace: Context | None = None,
    ) -> None:
        self.key = key
        self.on_end = on_end
        """Called once, and never from inside `submit`, unless the load is withdrawn or dropped.

        Loads that fail together share one error, so raise only a copy of it.
        """
        self.is_background = is_background
        """It yields to the loads that live reads wait for."""
        self.deadline = deadline
        """When its last caller gives up, on the monotonic clock. It rises as others join."""
        self.has_begun = False
        """The origin sets it when the load leaves the queue."""
        self.before_start: Callable[[], Awaitable[bool]] | None = None
        """The cache sets it on a load that has queued for so long that its lease is not renewed.

        The origin awaits it when the load's turn comes. False drops the load, with no `on_end`.
        """
        self.trace = trace
        """The context of the read that asked, while tracing is on."""

        # The origin keeps the rest for itself.
        self.recheck: Callable[[], Awaitable[bool]] | None = None
        """Awaited after `before_start`, to read again what was read under the lease that lapsed."""
        self.queued_at = 0.0
        self.max_batch_keys = maxsize


OnPage = Callable[[list[str]], Awaitable[None]]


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

    async def list_keys(self, on_page: OnPage) -> None:
        """Hands over every key that exists. Raises CacheError unless the listing is whole."""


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
