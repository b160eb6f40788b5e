"""What a trial records. All times are on the machine's one monotonic clock."""

from bisect import insort
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import NamedTuple

EVERYTHING = ("all", "")
ALL_KEYS = ""


@dataclass(slots=True, eq=False)
class Value:
    """One load's or one write's bytes, which no other has; or one load's "not found"."""

    space: str
    key: str
    as_of: float
    """A change that began later makes it old. For a write: when that was surely done."""
    tags: tuple[str, ...] = ()
    loaded_until: float = -inf
    ttl: float = inf
    first_seen: float = inf
    """Its TTL cannot have begun later."""
    version: int = 0

    @property
    def subjects(self):
        return [("key", self.key), *(("tag", tag) for tag in self.tags), EVERYTHING]


@dataclass(slots=True, eq=False)
class Change:
    """An Invalidate, a Set or a commit."""

    space: str
    subjects: list[tuple[str, str]]
    pod: str | None
    began: float
    returned: float = inf
    recorded: float = inf
    """When it was known to be in Redis. Later than `returned`, if it had to be retried."""
    token: str = ""
    purge: "Purge | None" = None
    version: int = 0
    """The version of a Set, or an Invalidate's minimum."""
    is_versioned_set: bool = False
    """It leaves a value of its own version, or of a higher one, as it is."""
    kept_by: str | None = None
    """The client that could not send it, and keeps it until its sidecar is back."""


class Purge(NamedTuple):
    """A receipt, by the names of pods."""

    confirmed: set[str]
    members: set[str]


class Result(NamedTuple):
    key: str
    outcome: str
    """found, not_found, miss, loading, or the name of a gRPC status."""
    value: bytes = b""
    stale: bool = False
    message: str = ""


class Read(NamedTuple):
    """One call."""

    space: str
    pod: str
    began: float
    ended: float
    results: list[Result]
    after: "Change | Write | None" = None
    """The change whose token it carried, or the write before it in its pipeline."""
    client: str | None = None


@dataclass(slots=True, eq=False)
class Call:
    """An atomic operation, or what else is done to its key. One that failed never ends."""

    kind: str
    """Its method, or for an Invalidate "key", "tag" or "all"."""
    key: str
    pod: str
    began: float
    ended: float = inf
    recorded: float = inf
    """After this it can take effect no more."""
    bit: int = 0
    """What it wrote, or may have."""
    value: int | None = None
    """The key's value after it, if the reply shows that."""
    existed: bool | None = None
    is_tagged: bool = False
    space: str = ""
    after: "Call | None" = None
    """For a Get: the call whose token it carried."""
    confirmed: frozenset[str] = frozenset()
    """For a purge: the pods that confirmed."""
    is_default: bool = False
    """For a Get: it found no original, but the default that a loader had filled in."""

    @property
    def is_removal(self):
        return self.kind in ("Delete", "key", "tag", "all")

    @property
    def is_reset(self):
        return self.kind == "Set" or self.is_removal

    def covers(self, write):
        return self.kind != "tag" or write.is_tagged


@dataclass(slots=True, eq=False)
class Write:
    """A command, a transaction or a script, through a pod's Redis port or straight on Redis."""

    values: dict[str, bytes | None]
    """What it leaves in each key."""
    pod: str | None
    began: float
    returned: float = inf
    """One that failed never returns."""
    done: float = inf
    """After this it can take effect no more."""
    is_announced: bool = True
    """Redis's key tracking reports it."""


@dataclass(slots=True)
class Span:
    began: float
    ended: float = inf

    def overlaps(self, began, ended):
        return self.began <= ended and began <= self.ended


def during(spans, began, ended):
    return any(span.overlaps(began, ended) for span in spans)


@dataclass(slots=True)
class Wipe(Span):
    """Redis lost values for good."""

    keys: frozenset[str] | None = None
    """The keys that were evicted. With None it was flushed, or lost its log or its marks."""

    def covers(self, key):
        return self.keys is None or key in self.keys


@dataclass
class History:
    pods: list[str] = field(default_factory=list)
    values: dict[bytes, Value] = field(default_factory=dict)
    changes: dict[tuple[str, tuple[str, str]], list[Change]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """By namespace and subject, in the order in which they began."""
    absences: dict[tuple[str, str], list[Value]] = field(default_factory=lambda: defaultdict(list))
    """The loads that found nothing, by namespace and key, in the order in which they read."""
    versioned: dict[tuple[str, str], list[Change]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The changes that have a version, by namespace and key, in the order of the versions."""
    unjudged: list[Read] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    """By key, from when they begin. A call that surely did nothing is taken out."""
    unjudged_calls: list[Call] = field(default_factory=list)
    writes: dict[str, list[Write]] = field(default_factory=lambda: defaultdict(list))
    """By key, in the order in which they began."""
    deaths: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    outages: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    """When each pod may have been cut off from Redis."""
    partitions: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    """The outages in which the pod had trouble of its own, and so may have missed a roll call."""
    depositions: list[Span] = field(default_factory=list)
    """When a deposed primary may still have accepted writes."""
    losses: list[Span] = field(default_factory=list)
    """Redis may have lost what was written in these, and gone back to what it held before."""
    wipes: list[Wipe] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    def new_value(self, value):
        data = str(len(self.values)).encode()
        self.values[data] = value
        return data

    def add_change(self, change):
        for subject in change.subjects:
            insort(self.changes[change.space, subject], change, key=attrgetter("began"))
            if change.version:
                insort(self.versioned[change.space, subject[1]], change, key=attrgetter("version"))

    def add_write(self, write):
        for key in write.values:
            self.writes[key].append(write)

    def add_absence(self, absence):
        self.absences[absence.space, absence.key].append(absence)

    def add_get(self, call):
        self.calls[call.key].append(call)
        self.unjudged_calls.append(call)

    def add_read(self, read):
        self.unjudged.append(read)
        self.counts["read calls"] += 1
        self.counts["keys read"] += len(read.results)

    @property
    def operations(self):
        return self.counts["keys read"] + self.counts["changes"]
