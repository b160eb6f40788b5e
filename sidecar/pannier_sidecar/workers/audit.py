"""Re-reads a sample of cached keys from their origin, to show invalidations that are missing.

A difference alone proves nothing, since the writer's invalidation may be on its way. It counts
only if the same load is still cached and trusted after the grace and D, and still differs.
"""

import asyncio
import random
from collections import deque

import structlog

from pannier_sidecar.cache.model import CacheError, Entry
from pannier_sidecar.cache.ports import Origin, load_one
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.settings import AuditSettings

log = structlog.get_logger()

# The sample comes from this many of the keys in most demand, where an old value does most harm.
CANDIDATES = 1000
KEYS_REMEMBERED = 10


class Audit:
    def __init__(self, store: Store) -> None:
        self.checked = 0
        self.mismatches = 0
        self.recent_keys: deque[str] = deque(maxlen=KEYS_REMEMBERED)
        """The last keys that differed. Keys may be private, so no log or metric shows them."""
        self._store = store
        self._context = store.context

    async def run(self, origin: Origin, settings: AuditSettings) -> None:
        while True:
            # Sidecars that start together must not reach the origin together.
            await asyncio.sleep(settings.every * random.uniform(0.5, 1.5))
            candidates = self._store.table.hottest(CANDIDATES)
            keys = random.sample(candidates, min(settings.keys, len(candidates)))
            await asyncio.gather(*(self._check(key, origin, settings.grace) for key in keys))

    async def _check(self, key: str, origin: Origin, grace: float) -> None:
        entry = self._served(key)
        if entry is None:
            return
        try:
            if differs := await self._differs(key, entry, origin):
                await asyncio.sleep(grace + self._context.trust.delay)
                differs = (
                    self._is_still_served(key, entry)
                    and await self._differs(key, entry, origin)
                    and self._is_still_served(key, entry)
                )
        except CacheError:
            return
        self.checked += 1
        if differs:
            self.mismatches += 1
            if key not in self.recent_keys:
                self.recent_keys.append(key)
            log.warning(
                "a cached value differs from its origin; `pannier top` names the key",
                namespace=self._store.name,
            )

    async def _differs(self, key: str, entry: Entry, origin: Origin) -> bool:
        record, context = await load_one(origin, key, background=True), self._context
        return context.encode(record.value, context.version_of(entry.reply)) != entry.reply

    def _is_still_served(self, key: str, entry: Entry) -> bool:
        served = self._served(key)
        return served is not None and (served.load_id, served.reply) == (entry.load_id, entry.reply)

    def _served(self, key: str) -> Entry | None:
        entry, now = self._store.get(key), self._context.clock()
        is_served = entry is not None and now < min(entry.recheck_at, self._context.trust.until)
        return entry if is_served else None
