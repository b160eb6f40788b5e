"""The fleet of a sidecar with no Redis: it misses nothing, and its log is a counter."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from math import inf

from pannier_sidecar.cache.cache import Cache
from pannier_sidecar.cache.fleet import Fleet, Invalidation, Receipt, Token, Write
from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.write.admission import may_store
from pannier_sidecar.cache.write.atomics import carry_out
from pannier_sidecar.config.namespace_settings import NamespaceSettings


class Alone(Fleet):
    def __init__(self, cache: Cache, name: str, first_position: int) -> None:
        """The first position must be past those of earlier runs, which clients may still hold."""
        self._cache = cache
        self._name = name
        self._trust = trust = cache.context.trust
        trust.until, trust.position, trust.remembers_from = inf, first_position, first_position

    def l2(self, namespace: str, settings: NamespaceSettings) -> None:
        return None

    def submit(self, invalidation: Invalidation) -> asyncio.Future[Token]:
        self._apply(invalidation)
        return self._logged()

    def write(self, namespace: str, write: Write) -> asyncio.Future[Token]:
        key, record, now = write.key, write.record, self._cache.context.clock()
        target = self._cache.namespaces.get(namespace)
        position, entry = self._trust.position + 1, None
        write.outcome = "unchanged" if write.is_conditional else "invalidated"
        if target is not None and write.is_atomic:
            entry = carry_out(target.store, write, position, now)
        elif target is not None and may_store(target.store, write, now):
            write.outcome, entry = "stored", target.store.entry_of(record, 0, position, now, now)
        if write.outcome != "unchanged":
            self._apply(write.invalidation(namespace))
        if target is not None and entry is not None:
            target.store.keep(key, entry)
            if entry.is_original:
                target.store.owns_originals = True
                if entry.tags:
                    target.store.marks.check_originals = target.store.drop_invalidated
            if record.version and target.store.origin is None:
                target.store.versions.see_cached(key, record.version, entry.fresh_until)
        return self._logged()

    def writing(
        self, namespace: str, key: str, seconds: float
    ) -> AbstractAsyncContextManager[None]:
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

    def _logged(self) -> asyncio.Future[Token]:
        logged = asyncio.Future[Token]()
        logged.set_result(Token("0", self._trust.position, "0"))
        return logged
