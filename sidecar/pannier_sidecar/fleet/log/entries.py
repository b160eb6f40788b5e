"""The invalidation log's entries, as they are written and read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from pannier_sidecar.cache.fleet import COPIES_ONLY, Invalidation

# One entry must not hold up Redis, or the sidecars that apply it, for more than a millisecond.
MAX_NAMES_PER_ENTRY = 500
MAX_CHARACTERS_PER_ENTRY = 16_384
ENTRIES_PER_READ = 200
# A position is a time on Redis's clock, in microseconds.
MICROSECONDS = 1_000_000

Versions = dict[str, Annotated[int, Field(ge=0)]]

_FIELD_NAMES = [b"e", b"n", b"p", b"d"]
# A nonce has to be unique, not secret, so it is not worth a system call.
_random = Random()


class Change(BaseModel):
    """What one entry says. Fields that this version does not know are ignored."""

    format: Literal[1]
    member: str
    namespace: str = ""
    keys: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    all: bool = False
    min_versions: Versions = Field(default_factory=dict)
    versions: Versions = Field(default_factory=dict)
    """The versions that Sets stored."""
    undeleted: tuple[str, ...] = ()
    """Those of the keys whose Cluster shard was away, so that their values are still there."""
    source: str = "api"
    relayed: bool = False
    spared_from: Annotated[int, Field(ge=0)] = 0
    prewarm: tuple[str, ...] = ()
    confirm: Literal["fleet", "regions"] | None = None
    """Who is to tell `member` that they have applied the log up to here."""

    @property
    def invalidation(self) -> Invalidation | None:
        if not (self.keys or self.tags or self.all):
            return None
        return Invalidation(
            self.namespace,
            self.keys,
            self.tags,
            self.all,
            self.min_versions,
            self.source,
            self.relayed,
            versions=self.versions,
            member=self.member,
            spared_from=self.spared_from,
        )

    def repetition(self, position: int) -> Invalidation | None:
        """The invalidation of the entry at `position`, to be run again where it may have been lost.

        It spares the originals that were written since. A write is no invalidation of an original,
        so the loss of one leaves the value before it.
        """
        if (invalidation := self.invalidation) is not None and not self.tags:
            is_write = self.source == "set" and not self.relayed
            invalidation.spared_from = COPIES_ONLY if is_write else self.spared_from or position
        return invalidation


def encode(member: str, **fields: object) -> bytes:
    given = {name: value for name, value in fields.items() if value}
    return to_json({"format": 1, "member": member, **given})


def prefix_of(member: str) -> bytes:
    """How each entry that the member wrote begins."""
    return encode(member).removesuffix(b"}") + b","


def new_nonce() -> str:
    return _random.randbytes(8).hex()


def slices(names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Splits keys or tags into what one entry may hold."""
    start = characters = 0
    for end, name in enumerate(names, 1):
        characters += len(name)
        if end - start == MAX_NAMES_PER_ENTRY or characters >= MAX_CHARACTERS_PER_ENTRY:
            yield names[start:end]
            start, characters = end, 0
    if start < len(names):
        yield names[start:]


class Cursor(NamedTuple):
    position: int
    nonce: str


@dataclass(slots=True)
class LogEntry:
    position: int
    nonce: str
    previous: str
    data: bytes

    @classmethod
    def parse(cls, raw: list[Any]) -> Self:
        """An entry that another program wrote comes out with nonces that continue nothing."""
        stream_id, fields = raw
        position = int(stream_id.partition(b"-")[0])
        if fields[::2] != _FIELD_NAMES:
            return cls(position, "?", "?", b"")
        return cls(position, fields[3].decode("latin-1"), fields[5].decode("latin-1"), fields[7])

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.position, self.nonce)

    def change(self) -> Change | None:
        """None if it is in a format that this version cannot read."""
        try:
            return Change.model_validate_json(self.data)
        except ValidationError:
            return None

    def invalidation(self) -> Invalidation | None:
        change = self.change()
        return change.invalidation if change else None

    def repetition(self) -> Invalidation | None:
        change = self.change()
        return change.repetition(self.position) if change else None


@dataclass(slots=True)
class Page:
    """The entries after some position, and where the log begins and ends."""

    epoch: str
    first_position: int
    head: Cursor
    entries: list[LogEntry]

    @classmethod
    def parse(cls, raw: list[Any]) -> Self:
        epoch, first_position, position, nonce, entries = raw
        head = Cursor(position, nonce.decode("latin-1"))
        return cls(epoch.decode("latin-1"), first_position, head, [*map(LogEntry.parse, entries)])

    def continues(self, cursor: Cursor) -> bool:
        """Whether nothing is missing or different between the cursor and the page's end."""
        nonce = cursor.nonce
        for entry in self.entries:
            if entry.previous != nonce:
                return False
            nonce = entry.nonce
        return bool(self.entries) or nonce == self.head.nonce
