"""Turns the changes that are sent to Redis together into as few log entries as will hold them."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pannier_sidecar.cache.ports import Invalidation, Token, Write
from pannier_sidecar.fleet.log.entries import (
    MAX_CHARACTERS_PER_ENTRY,
    MAX_NAMES_PER_ENTRY,
    new_nonce,
    slices,
)
from pannier_sidecar.fleet.records import Layout

# One script must not hold Redis up for more than a few milliseconds.
MAX_VALUE_BYTES_PER_ENTRY = 1 << 20

Needs = Literal["both", "deletes", "entry"]
"""What an invalidation still needs. The log may have it already, while a Cluster's shard has missed
its deletes. And the key of an atomic operation with an unknown outcome keeps whatever value it has.
"""


@dataclass(slots=True, eq=False)
class Submission:
    """One Invalidate, one write, or a slice of the backlog."""

    invalidation: Invalidation
    logged: asyncio.Future[Token]
    begun_by: float
    """When it had taken hold on this sidecar."""
    write: Write | None = None
    layout: Layout | None = None
    """For a write: its namespace's layout when it was made."""
    needs: Needs = "both"
    is_retry: bool = False
    """It comes from the backlog."""
    times_sent_back: int = 0
    known: bytes = b""
    """What a script last sent it back with: the key's last entry, or its value's encoded tags."""
    known_tags: Sequence[str] = ()
    tags_alive_from: int = 0
    """What Redis's marks say of those tags, if this sidecar has forgotten any."""


@dataclass(slots=True, eq=False)
class Part:
    """What one log entry holds: keys, or tags, or `all`."""

    invalidation: Invalidation
    writes: list[Submission] = field(default_factory=list)
    """For writes: one for each key, in order. They all need the same script."""
    needs: Needs = "both"
    undeleted: Sequence[str] = ()
    """The keys whose Cluster shard was away."""
    nonce: str = field(default_factory=new_nonce)
    has_begun: bool = True
    """It already holds on this sidecar, as all but conditional writes do."""
    is_atomic: bool = False
    has_tagged_originals: bool = False
    """Its writes may leave some in Redis, so marks must outlast the originals that they end."""
    crosses_slots: bool = False
    """Redis has refused to change its values and the log in one script."""

    def without_unchanged(self) -> Invalidation:
        writes = [each.write for each in self.writes if each.write]
        keys = [write.key for write in writes if write.outcome not in ("unchanged", "retry")]
        return replace(self.invalidation, keys=keys)


def parts_of(batch: Sequence[Submission]) -> list[Part]:
    """Writes come last, so that one which follows an Invalidate is not deleted by it."""
    groups: dict[tuple[str, str, bool, int, Needs], list[Invalidation]] = {}
    writes: dict[tuple[str, str, bool, bool, bool], list[Submission]] = {}
    for submission in batch:
        change, write = submission.invalidation, submission.write
        if write is None:
            group = change.namespace, change.source, change.relayed, change.spared_from
            groups.setdefault((*group, submission.needs), []).append(change)
        else:
            kind = change.namespace, change.source, write.mode.is_authoritative
            group_of_writes = *kind, write.mode.is_conditional, write.mode.is_atomic
            writes.setdefault(group_of_writes, []).append(submission)
    parts = [
        Part(merged, [], needs)
        for (*_, needs), changes in groups.items()
        for merged in _merge(changes)
    ]
    for (*_, is_conditional, is_atomic), submissions in writes.items():
        parts += [
            Part(merged, some, has_begun=not is_conditional, is_atomic=is_atomic)
            for merged, some in _merge_writes(submissions)
        ]
    return parts


def _merge(changes: list[Invalidation]) -> Iterator[Invalidation]:
    name, source, relayed = changes[0].namespace, changes[0].source, changes[0].relayed
    spared = changes[0].spared_from
    if any(change.all for change in changes):
        yield Invalidation(name, all=True, source=source, relayed=relayed, spared_from=spared)
    elif tags := list({tag: None for change in changes for tag in change.tags}):
        for some in slices(tags):
            yield Invalidation(name, tags=some, source=source, relayed=relayed)
    least: dict[str, int] = {}
    versions: dict[str, int] = {}
    for change in changes:
        _raise(least, change.min_versions)
        _raise(versions, change.versions)
    for keys in slices(list({key: None for change in changes for key in change.keys})):
        own_least, own_versions = _of(keys, least), _of(keys, versions)
        yield Invalidation(
            name, keys, (), False, own_least, source, relayed, own_versions, spared_from=spared
        )


def _merge_writes(submissions: list[Submission]) -> Iterator[tuple[Invalidation, list[Submission]]]:
    namespace, source = submissions[0].invalidation.namespace, submissions[0].invalidation.source
    start = characters = size = 0
    for end, submission in enumerate(submissions, 1):
        assert submission.write is not None
        characters += len(submission.write.key)
        size += len(submission.write.record.value or b"")
        is_full = characters >= MAX_CHARACTERS_PER_ENTRY or size >= MAX_VALUE_BYTES_PER_ENTRY
        if is_full or end - start == MAX_NAMES_PER_ENTRY or end == len(submissions):
            some, merged = submissions[start:end], Invalidation(namespace, source=source)
            merged.keys = [each.invalidation.keys[0] for each in some]
            for each in some:
                if each.invalidation.versions:
                    _raise(merged.versions, each.invalidation.versions)
            yield merged, some
            start, characters, size = end, 0, 0


def _raise(highest: dict[str, int], versions: dict[str, int]) -> None:
    for key, version in versions.items():
        highest[key] = max(version, highest.get(key, 0))


def _of(keys: Sequence[str], versions: dict[str, int]) -> dict[str, int]:
    return {key: versions[key] for key in keys if key in versions} if versions else {}
