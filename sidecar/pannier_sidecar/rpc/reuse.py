"""Lets near caches reuse replies, and takes that back when an invalidation comes.

A grant reads the L1 entry and its stamps in one synchronous step, and an invalidation removes the
entry and raises a stamp in one. So a reply either is new, or names a stamp that has since risen.

A tag has no stamp. Its invalidation raises the stamps of the keys that were granted with that tag.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import ANY_TAG
from pannier_sidecar.cache.ports import Invalidation
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import Trust
from pannier_sidecar.config.settings import NearCacheSettings
from pannier_sidecar.rpc.stamps import StampFile, key_slot, namespace_slot, open_default

log = structlog.get_logger()

# Enough reads to set a hot key apart from one that is asked for once per grant.
MAX_COUNTED_NEAR_HITS = 16
MAX_FOR_MS = 2**32 - 1
# About 30 MB. Past it, any tag's invalidation ends the namespace's copies for a while.
MAX_TAGGED_GRANTS = 100_000


@dataclass(slots=True)
class _TaggedGrants:
    """The grants for tagged entries that were made during one `max_reuse`."""

    ends_at: float
    key_slots: dict[tuple[str, str], set[int]] = field(default_factory=dict)
    """By namespace and tag."""
    count: int = 0
    unlisted_namespaces: set[str] = field(default_factory=set)


class Grants:
    def __init__(self, settings: NearCacheSettings, trust: Trust) -> None:
        self.file: StampFile | None = None
        self.opened = asyncio.Event()
        """Set once a killed predecessor's grants have been taken back."""
        self._settings = settings
        self._trust = trust
        self._is_granting = False
        self._older, self._newer = _TaggedGrants(0), _TaggedGrants(0)

    def open(self, addresses: Sequence[str]) -> None:
        path = self._settings.stamp_file
        self._is_granting = self._settings.enabled
        if self._is_granting:
            try:
                self.file = StampFile(Path(path)) if path else open_default(addresses)
            except OSError as error:
                log.warning(
                    "no stamp file, so near caches are off; see near_cache.stamp_file",
                    reason=str(error),
                )
        self.advanced(self._trust.as_of)
        self.opened.set()

    def close(self) -> None:
        self._is_granting = False
        if self.file is not None:
            self.file.close()
            self.file = None

    def grant(self, store: Store, key: str, reply: bytes, near_hits: int) -> bytes:
        """The bytes to append to an entry's `reply`; none unless L1 would still serve it."""
        if not self._is_granting or (entry := store.get(key)) is None or entry.reply != reply:
            return b""
        for _ in range(min(near_hits, MAX_COUNTED_NEAR_HITS)):
            store.table.touch(key)
        # Ending where early refresh begins sends the reads that decide on it to the sidecar.
        until = min(store.freshness.serve_until(entry), self._trust.until)
        now = store.context.clock()
        seconds = min(until - now, self._settings.max_reuse)
        if seconds < 0.001:
            return b""
        terms = pb.GetResponse()
        reuse = terms.reuse
        reuse.for_ms = min(int(seconds * 1000), MAX_FOR_MS)
        if (file := self.file) is not None:
            reuse.file_id = file.id
            reuse.key_slot = slot = key_slot(store.name, key)
            reuse.key_stamp = file.words[slot]
            if entry.tags:
                self._note_tags(store.name, entry.tags, slot, now)
            reuse.namespace_slot = slot = namespace_slot(store.name)
            reuse.namespace_stamp = file.words[slot]
        return terms.SerializeToString()

    def invalidated(self, invalidation: Invalidation) -> None:
        name = invalidation.namespace
        if self.file is None:
            return
        if invalidation.all:
            self.missed(name)
        self.file.raise_stamps([key_slot(name, key) for key in invalidation.keys])
        for grants in (self._older, self._newer) if invalidation.tags else ():
            if name in grants.unlisted_namespaces:
                grants.unlisted_namespaces.remove(name)
                self.missed(name)
            for tag in (*invalidation.tags, ANY_TAG):
                self.file.raise_stamps(grants.key_slots.pop((name, tag), ()))

    def missed(self, namespace: str) -> None:
        if self.file is not None:
            self.file.raise_stamps((namespace_slot(namespace),))

    def advanced(self, as_of: int) -> None:
        if self.file is not None:
            self.file.set_as_of(as_of)

    def _note_tags(self, namespace: str, tags: Sequence[str], slot: int, now: float) -> None:
        if now >= self._newer.ends_at:
            self._older, self._newer = self._newer, _TaggedGrants(now + self._settings.max_reuse)
        grants = self._newer
        grants.count += len(tags)
        if grants.count > MAX_TAGGED_GRANTS:
            grants.unlisted_namespaces.add(namespace)
            return
        for tag in tags:
            grants.key_slots.setdefault((namespace, tag), set()).add(slot)
