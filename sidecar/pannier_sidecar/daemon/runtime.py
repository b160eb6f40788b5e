"""One running namespace: a cache that lasts, and a backend that a reload replaces."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from pannier_sidecar.cache.cache import Cache
from pannier_sidecar.cache.fleet import Fleet
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.namespace import Namespace
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.changes import keeps_entries
from pannier_sidecar.config.settings import MIB, Settings
from pannier_sidecar.daemon.backends import open_backend
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.tasks import TaskGroup
from pannier_sidecar.workers.audit import Audit
from pannier_sidecar.workers.backend import Backend
from pannier_sidecar.workers.listing import keep_listing
from pannier_sidecar.workers.refresh import refresh_on_schedule

DRAIN_CHECK_INTERVAL = 0.05


@dataclass
class Dependencies:
    """What every namespace needs from the sidecar."""

    cache: Cache
    fleet: Fleet
    redis: RedisFleet | None
    on_crash: Callable[[BaseException], object]
    origin_writes: TaskGroup
    """The Sets under way, which outlive their callers and their namespace."""

    async def rehearse(self, name: str, settings: Settings) -> None:
        """Raises whatever running the namespace would, and changes nothing."""
        context = replace(self.cache.context, l1=L1(MIB), listeners=[])
        store = Store(name, settings.namespaces[name], context, None)
        await open_backend(store, settings, self.fleet, self.redis).closing.aclose()


class NamespaceRuntime:
    def __init__(self, dependencies: Dependencies, name: str, settings: Settings) -> None:
        cache, fleet, its = dependencies.cache, dependencies.fleet, settings.namespaces[name]
        self._store = store = Store(name, its, cache.context, fleet.l2(name, its))
        self._dependencies = dependencies
        self._workers = TaskGroup(dependencies.on_crash)
        self._auditing = TaskGroup(dependencies.on_crash)
        self.audit = Audit(store)
        self.backend = self._connect(settings)
        cache.namespaces[name] = self.namespace = Namespace(
            store, fleet, dependencies.origin_writes
        )

    def start_workers(self) -> None:
        store, backend, redis = self._store, self.backend, self._dependencies.redis
        if store.settings.refresh is not None:
            self._workers.spawn(refresh_on_schedule(self.namespace, store.settings.refresh, redis))
        if store.known_keys is not None and backend.origin is not None:
            self._workers.spawn(keep_listing(store, store.known_keys, backend.origin, redis))
        self._workers.spawn(*(worker() for worker in backend.workers))

    async def restart_audit(self, settings: Settings) -> None:
        await self._auditing.cancel()
        if settings.audit is not None and self.backend.origin is not None:
            self._auditing.spawn(self.audit.run(self.backend.origin, settings.audit))

    async def stop_workers(self) -> None:
        await asyncio.gather(self._workers.cancel(), self._auditing.cancel())

    async def resign(self) -> None:
        await self.stop_workers()
        await asyncio.gather(*(resign() for resign in self.backend.resignations))

    def reconfigure(self, settings: Settings) -> Coroutine[Any, Any, None]:
        """Call it with the workers stopped. Returns the work of draining the old backend."""
        store, old_backend = self._store, self.backend
        old, new = store.settings, settings.namespaces[store.name]
        store.configure(new, self._dependencies.fleet.l2(store.name, new))
        self.backend = self._connect(settings)
        if not keeps_entries(old, new):
            self.namespace.forget()
        if (before := old_backend.gateway) and (after := self.backend.gateway):
            after.requests, after.failures = before.requests, before.failures
            after.refused, after.shed = before.refused, before.shed
        return self._drain(old_backend, lambda: False)

    def remove(self) -> Coroutine[Any, Any, None]:
        """Call it with the workers stopped. Returns the work of ending the calls under way."""
        self.namespace.forget()
        del self._dependencies.cache.namespaces[self._store.name]
        return self._drain(self.backend, lambda: self._store.waiting_calls.used > 0)

    def _connect(self, settings: Settings) -> Backend:
        dependencies = self._dependencies
        backend = open_backend(self._store, settings, dependencies.fleet, dependencies.redis)
        self._store.connect(backend.origin, backend.sink)
        return backend

    async def _drain(self, backend: Backend, has_calls: Callable[[], bool]) -> None:
        try:
            while has_calls() or self.namespace.is_using(backend.origin, backend.sink):
                await asyncio.sleep(DRAIN_CHECK_INTERVAL)
        finally:
            await backend.closing.aclose()
