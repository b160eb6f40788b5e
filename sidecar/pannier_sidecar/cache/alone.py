"""The fleet of a sidecar with no Redis: it misses nothing, and its log is a counter."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from math import inf
from typing import Final

from pannier_sidecar.cache import provenance
from pannier_sidecar.cache.model import NEVER, CacheError, Code, Entry
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import (
    KINDS_BY_MODE,
    Invalidation,
    LogWriter,
    Mode,
    OnLogged,
    Receipt,
    Token,
    Write,
)
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.write import may_store, was_deleted_since_miss
from pannier_sidecar.config.namespace_settings import NamespaceSettings


class Alone(LogWriter):
    def __init__(self, cache: Cache, name: str, first_position: int) -> None:
        """The first position must be past those of earlier runs, which clients may still hold."""
        self.writer = self.confirmer = self
        self._cache = cache
        self._name = name
        self._trust = trust = cache.context.trust
        trust.until, trust.position, trust.remembers_from = inf, first_position, first_position

    def l2(self, namespace: str, settings: NamespaceSettings) -> None:
        return None

    def submit(
        self, invalidation: Invalidation, write: Write | None = None, on_end: OnLogged | None = None
    ) -> asyncio.Future[Token]:
        if write is None:
            self._apply(invalidation)
        else:
            self._write(invalidation, write)
        logged = asyncio.Future[Token]()
        logged.set_result(Token("0", self._trust.position, "0"))
        if on_end is not None:
            on_end(logged)
        return logged

    def _write(self, invalidation: Invalidation, write: Write) -> None:
        key, record, now = write.key, write.record, self._cache.context.clock()
        target = self._cache.namespaces.get(invalidation.namespace)
        position, entry = self._trust.position + 1, None
        write.outcome = "unchanged" if write.is_conditional else "invalidated"
        if target is not None and write.is_atomic:
            entry = carry_out(target.store, write, position, now)
        elif target is not None and may_store(target.store, write, now):
            write.outcome, entry = "stored", _entry_of(target.store, write, position, now)
        if write.outcome != "unchanged":
            self._apply(invalidation)
        if target is not None and entry is not None:
            target.store.keep(key, entry)
            if entry.is_original:
                target.store.owns_originals = True
                if entry.tags:
                    target.store.marks.check_originals = target.store.drop_invalidated
            if record.version and target.store.origin is None:
                target.store.versions.see_cached(key, record.version, entry.fresh_until)

    async def writing(
        self, namespace: str, key: str, seconds: float
    ) -> AbstractContextManager[None]:
        return nullcontext()

    async def purge(self, token: Token) -> Receipt:
        return Receipt(token, [self._name])

    async def sync(self) -> None:
        return None

    async def announce_prewarm(self, namespace: str, keys: Sequence[str]) -> None:
        return None

    def has_passed(self, token: Token) -> bool:
        return True

    async def catch_up(self, token: Token) -> float:
        return NEVER

    def _apply(self, invalidation: Invalidation) -> None:
        cache = self._cache
        if (target := cache.namespaces.get(invalidation.namespace)) is not None:
            target.store.versions.outlive_values(invalidation.keys, cache.context.clock())
        cache.apply(invalidation, self._trust.position + 1, has_begun=False)


def _entry_of(store: Store, write: Write, position: int, now: float) -> Entry:
    # With no Redis, a write-through has no lease, and is checked as a writer's Set is.
    kind = KINDS_BY_MODE[write.mode] if store.origin is None else provenance.SET_THROUGH
    return store.entry_of(write.record, store.context.load_ids.new(kind), position, now, now)


# Add, Increment, Touch and Delete on L1, for a sidecar with no Redis.


NOT_A_COUNTER: Final = CacheError(
    Code.FAILED_PRECONDITION, "the key's value is not a 64-bit integer in decimal text"
)
OVERFLOW: Final = CacheError(Code.FAILED_PRECONDITION, "the counter would overflow 64 bits")
# As Redis reads one: no plus sign, no spaces and no leading zeros.
_INTEGER: Final = re.compile(rb"0|-?[1-9][0-9]{0,18}")
_INT64: Final = range(-(1 << 63), 1 << 63)


def carry_out(store: Store, write: Write, position: int, now: float) -> Entry | None:
    """Sets the write's results, and returns the key's new entry, if it gets one."""
    entry = store.get(write.key)
    if entry is not None and not (entry.found and now < entry.fresh_until):
        entry = None
    write.existed, write.outcome, new = entry is not None, "unchanged", None
    if write.mode is Mode.DELETE:
        write.outcome = "invalidated"
    elif entry is None:
        if not (write.record.no_store or was_deleted_since_miss(store, write, now)):
            write.count, new = write.delta, _entry_of(store, write, position, now)
    elif write.mode is Mode.TOUCH:
        ttl, write.count = store.freshness.ttl(write.record), int(entry.fresh_until - now)
        store.freshness.note_ttl(ttl)
        new = replace(entry, position=position, fresh_until=now + ttl, recheck_at=now + ttl)
    elif write.mode is Mode.INCREMENT:
        new = _increment(store, write, entry)
    if new is not None:
        write.outcome = "stored"
    return new


def _increment(store: Store, write: Write, entry: Entry) -> Entry | None:
    context = store.context
    value = context.value_of(entry.reply)
    if not (_INTEGER.fullmatch(value) and int(value) in _INT64):
        write.failure = NOT_A_COUNTER
    elif (count := int(value) + write.delta) not in _INT64:
        write.failure = OVERFLOW
    else:
        write.count = count
        reply = context.encode(b"%d" % count, context.version_of(entry.reply))
        # A copy that is counted in becomes an original.
        load_id = context.load_ids.new(provenance.INCREMENT)
        return replace(entry, reply=reply, load_id=load_id, load_seconds=0, must_revalidate=True)
    return None
