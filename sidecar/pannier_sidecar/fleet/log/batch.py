"""Merges changes: a batch's into as few log entries as will hold them, and those to be retried."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Final, Literal, NamedTuple

import structlog

from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation, OnLogged, Token, Write
from pannier_sidecar.fleet.log.entries import (
    MAX_CHARACTERS_PER_ENTRY,
    MAX_NAMES_PER_ENTRY,
    new_nonce,
    slices,
)

log = structlog.get_logger()

# One script must not hold Redis up for more than a few milliseconds.
MAX_VALUE_BYTES_PER_ENTRY: Final = 1 << 20

Needs = Literal["both", "deletes", "entry"]
"""What an invalidation still needs. The log may have it already, while a Cluster's shard has missed
its deletes. And the key of an atomic operation with an unknown outcome keeps whatever value it has.
"""


class Submission:
    """One Invalidate, one write, or a slice of the backlog."""

    def __init__(
        self,
        invalidation: Invalidation,
        begun_by: float,
        write: Write | None = None,
        needs: Needs = "both",
        is_retry: bool = False,
        is_repair: bool = False,
    ) -> None:
        self.invalidation = invalidation
        self.begun_by = begun_by
        """When it had taken hold on this sidecar."""
        self.write = write
        self.needs = needs
        self.is_retry = is_retry
        """It comes from the backlog."""
        self.is_repair = is_repair
        """Redis has lost it, so the roll call waits for it."""
        self.logged: asyncio.Future[Token] = asyncio.Future()
        self.on_end: OnLogged | None = None

    def tell(self) -> None:
        try:
            if self.on_end is not None:
                self.on_end(self.logged)
        except Exception:  # The batch's other callers must still be told.
            log.exception("answering a write failed")


class Part:
    """What one log entry holds: keys, or tags, or `all`."""

    def __init__(self, invalidation: Invalidation, needs: Needs = "both", nonce: str = "") -> None:
        self.invalidation = invalidation
        self.needs = needs
        self.nonce = nonce or new_nonce()
        self.writes: list[Write] = []
        """For writes: one for each key, in order. They all need the same script."""
        self.undeleted: Sequence[str] = ()
        """The keys whose Cluster shard was away."""
        self.has_tagged_originals = False
        """Its writes may leave some in Redis."""
        self.crosses_slots = False
        """Redis has refused to change its values and the log in one script."""

    @property
    def has_begun(self) -> bool:
        """It already holds on this sidecar, as all but conditional writes do."""
        return not (self.writes and self.writes[0].is_conditional)

    def without_unchanged(self) -> Invalidation:
        keys = [write.key for write in self.writes if write.outcome not in ("unchanged", "retry")]
        return self.invalidation.part(keys)


class Group(NamedTuple):
    """What invalidations must have in common to be merged."""

    namespace: str
    source: str
    relayed: bool
    spared_from: int
    set_may_land: bool
    needs: Needs
    is_repair: bool


def _group_of(change: Invalidation, needs: Needs, is_repair: bool = False) -> Group:
    return Group(
        change.namespace,
        change.source,
        change.relayed,
        change.spared_from,
        change.set_may_land,
        needs,
        is_repair,
    )


class Merged:
    """One group's invalidations, as one."""

    def __init__(self, first: Invalidation) -> None:
        self.keys: dict[str, None] = {}
        self.tags: dict[str, None] = {}
        self.rest = first.part()
        """All but its keys and tags."""

    def __len__(self) -> int:
        return len(self.keys) + len(self.tags) + self.rest.all

    def add(self, new: Invalidation) -> None:
        self.rest.all |= new.all
        self.keys.update(dict.fromkeys(new.keys))
        self.tags.update(dict.fromkeys(new.tags))
        if self.rest.all:
            self.tags.clear()
        _raise(self.rest.min_versions, new.min_versions)
        _raise(self.rest.versions, new.versions)

    def take(self, keys: Sequence[str], tags: Sequence[str]) -> Invalidation:
        """Takes out these names, and `all`."""
        rest = self.rest
        part, rest.all = rest.part(keys, tags, rest.all), False
        for key in keys:
            del self.keys[key]
            rest.min_versions.pop(key, None)
            rest.versions.pop(key, None)
        for tag in tags:
            del self.tags[tag]
        return part


def _raise(highest: dict[str, int], versions: dict[str, int]) -> None:
    for key, version in versions.items():
        highest[key] = max(version, highest.get(key, 0))


def parts_of(batch: Sequence[Submission]) -> list[Part]:
    """Splits a batch into parts. Writes come last, so that no earlier Invalidate deletes one."""
    groups: dict[Group, Merged] = {}
    writes: dict[tuple[str, str, bool, bool, bool], list[Write]] = {}
    for submission in batch:
        change, write = submission.invalidation, submission.write
        if write is None:
            if (group := _group_of(change, submission.needs)) not in groups:
                groups[group] = Merged(change)
            groups[group].add(change)
        else:
            kind = write.is_authoritative, write.is_conditional, write.is_atomic
            writes.setdefault((change.namespace, change.source, *kind), []).append(write)
    parts = []
    for group, merged in groups.items():
        changes = [merged.rest.part(all=True)] if merged.rest.all else []
        changes += [merged.rest.part(tags=some) for some in slices(list(merged.tags))]
        changes += [merged.rest.part(keys=some) for some in slices(list(merged.keys))]
        parts += [Part(change, needs=group.needs) for change in changes]
    for (namespace, source, *_), alike in writes.items():
        for some in _slices_of(alike):
            change = Invalidation(namespace, [write.key for write in some], source=source)
            parts.append(part := Part(change))
            part.writes = some
            for write in some:
                record = write.record
                if record.version:
                    _raise(change.versions, {write.key: record.version})
                if write.known_tags or (record.is_original and record.tags):
                    part.has_tagged_originals = True
    return parts


def _slices_of(writes: list[Write]) -> Iterator[list[Write]]:
    start = characters = size = 0
    for end, write in enumerate(writes, 1):
        characters += len(write.key)
        size += len(write.record.value or b"")
        is_full = characters >= MAX_CHARACTERS_PER_ENTRY or size >= MAX_VALUE_BYTES_PER_ENTRY
        if is_full or end - start == MAX_NAMES_PER_ENTRY or end == len(writes):
            yield writes[start:end]
            start, characters, size = end, 0, 0


class Backlog:
    """The invalidations that did not reach Redis, merged and bounded, until they are retried."""

    def __init__(self, limit: int) -> None:
        self.groups: dict[Group, Merged] = {}
        self.name_count = 0
        self._limit = limit

    @property
    def has_unlogged(self) -> bool:
        return any(group.needs != "deletes" for group in self.groups)

    def holds(self, namespace: str, key: str) -> bool:
        """Whether Redis may still have a value of the key that is to go."""
        return any(
            group.namespace == namespace and (merged.rest.all or key in merged.keys)
            for group, merged in self.groups.items()
            if group.needs != "entry"
        )

    def has_room_for(self, new: Invalidation, needs: Needs) -> bool:
        """Whether it fits. Those of copies get half the room, as `all` stands in at no loss."""
        merged = self.groups.get(_group_of(new, needs)) or Merged(new)
        count = sum(key not in merged.keys for key in new.keys)
        count += sum(tag not in merged.tags for tag in new.tags)
        limit = self._limit // 2 if new.spared_from == COPIES_ONLY else self._limit
        return not count or self.name_count + count <= limit

    def add(self, new: Invalidation, needs: Needs, is_repair: bool = False) -> None:
        merged = self.groups.setdefault(_group_of(new, needs, is_repair), Merged(new))
        self.name_count -= len(merged)
        merged.add(new)
        self.name_count += len(merged)

    def take(
        self, most: int, concerning: tuple[str, str] | None
    ) -> Iterator[tuple[Invalidation, Group]]:
        """The oldest names of each group; or only those that may concern a namespace's key."""
        for group, merged in list(self.groups.items()):
            if concerning is None:
                keys = list(islice(merged.keys, most))
            else:
                namespace, key = concerning
                keys = [key] if key in merged.keys else []
                if group.namespace != namespace or not (keys or merged.tags or merged.rest.all):
                    continue
            part = merged.take(keys, list(islice(merged.tags, most)))
            self.name_count -= part.name_count
            if not merged:
                del self.groups[group]
            yield part, group
