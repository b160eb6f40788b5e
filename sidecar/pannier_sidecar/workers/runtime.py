"""A running namespace. It has a cache that lasts, and a backend that a reload replaces."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any

from pydantic import SecretStr

from pannier_sidecar.cache.namespace import Namespace
from pannier_sidecar.cache.ports import Fleet, Origin, SharedRate, Sink
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.changes import keeps_entries
from pannier_sidecar.config.origin_settings import DirectOriginSettings, RedisOriginSettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.l2 import ForeignKeys
from pannier_sidecar.fleet.rates import FleetRate
from pannier_sidecar.fleet.write_queue.queue import WriteQueue
from pannier_sidecar.fleet.write_queue.server import QueueServer, server_settings
from pannier_sidecar.origins import open_gateway
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.redis_source import RedisSource, WithFallback
from pannier_sidecar.origins.source import Shared
from pannier_sidecar.tasks import TaskGroup
from pannier_sidecar.workers.audit import Audit
from pannier_sidecar.workers.election import Election
from pannier_sidecar.workers.preload import keep_listing, refresh_on_schedule
from pannier_sidecar.workers.queued_writes import Deliverer, QueuedOrigin

DRAIN_CHECK_INTERVAL = 0.05

_queue_servers = Shared[QueueServer]()


class NamespaceRuntime:
    def __init__(
        self,
        namespace: Namespace,
        settings: Settings,
        fleet: Fleet,
        on_crash: Callable[[BaseException], object],
    ) -> None:
        self.namespace = namespace
        self.store = store = namespace.store
        self.audit = Audit(store)
        self.backend = Backend(store, settings, fleet)
        self._fleet = fleet
        self._workers = TaskGroup(on_crash)
        self._auditing = TaskGroup(on_crash)

    def start_workers(self) -> None:
        store, backend, redis = self.store, self.backend, self.backend.redis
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
        await asyncio.gather(*(election.resign() for election in self.backend.elections))

    def reconfigure(self, settings: Settings) -> Coroutine[Any, Any, None]:
        """Takes new settings, once the workers have stopped. Returns the old backend's draining."""
        store, old_backend = self.store, self.backend
        old, new = store.settings, settings.namespaces[store.name]
        store.configure(new, self._fleet.l2(store.name, new))
        self.backend = Backend(store, settings, self._fleet)
        if not keeps_entries(old, new):
            self.namespace.forget()
        if (before := old_backend.gateway) and (after := self.backend.gateway):
            after.requests, after.failures = before.requests, before.failures
            after.shed = before.shed
        return self._drain(old_backend, lambda: False)

    def remove(self) -> Coroutine[Any, Any, None]:
        """Empties the cache, once the workers have stopped. Returns the wait for the last calls."""
        self.namespace.forget()
        return self._drain(self.backend, lambda: self.store.waiting_calls.used > 0)

    async def _drain(self, backend: "Backend", has_calls: Callable[[], bool]) -> None:
        async with backend.closing:
            while has_calls() or self.namespace.is_using(backend.origin, backend.sink):
                await asyncio.sleep(DRAIN_CHECK_INTERVAL)


class Backend:
    """What stands behind one namespace: its origin, where its writes go, and their workers."""

    def __init__(self, store: Store, whole: Settings, fleet: Fleet) -> None:
        """Puts it together and connects the store to it. It does no I/O, so origins may be down."""
        self.origin: Origin | None = None
        self.sink: Sink | None = None
        self.gateway: Gateway | None = None
        self.workers: list[Callable[[], Coroutine[Any, Any, None]]] = []
        """Each runs until it is cancelled."""
        self.elections: list[Election] = []
        """Those of fleet-wide workers, which are handed over once cancelled for a stop."""
        self.metrics: dict[tuple[str, str], Callable[[], float]] = {}
        """By name and description."""
        self.closing = AsyncExitStack()
        """Closed once the workers have ended."""
        self.redis = fleet if isinstance(fleet, RedisFleet) else None
        self._store = store

        settings = store.settings
        if isinstance(settings.origin, RedisOriginSettings):
            self._add_redis_origin(settings.origin)
        elif settings.origin is not None:
            self.origin = gateway = self._add_gateway(settings.origin)
            self.sink = gateway if settings.origin.is_writable else None
        if settings.write_mode == "behind":
            self._put_queue_in_front(whole, fleet)
        if settings.outbox is not None:
            # asyncpg is an extra.
            from pannier_sidecar.workers.outbox_drainer import Drainer

            drainer = Drainer(store, settings.outbox, fleet, self.redis)
            self.workers.append(drainer.run)
            self.elections.append(drainer.election)
            self.metrics |= drainer.metrics()
        store.connect(self.origin, self.sink)

    def _add_gateway(self, settings: DirectOriginSettings) -> Gateway:
        store = self._store
        fleet_rate = self._fleet_rate(store.name, settings.fleet_max_rate)
        self.gateway = open_gateway(store.name, settings, store.template, store.limits, fleet_rate)
        self.closing.push_async_callback(self.gateway.close)
        return self.gateway

    def _add_redis_origin(self, settings: RedisOriginSettings) -> None:
        assert self.redis is not None, "the settings refuse a redis origin with no Redis"
        store, keys = self._store, ForeignKeys(self.redis.connections)
        source = RedisSource(keys.read, settings, store.template, store.limits)
        fleet_rate = self._fleet_rate(f"{store.name}:redis", settings.fleet_max_rate)
        front = Gateway(store.name, source, settings, store.template, fleet_rate)
        self.origin = self.gateway = front
        self.closing.push_async_callback(front.close)
        if settings.fallback is not None:
            self.origin = WithFallback(front, self._add_gateway(settings.fallback))
        described = "cache_redis_origin_hits_total", "Loads that Redis answered"
        self.metrics[described] = lambda: source.hits

    def _fleet_rate(self, name: str, rate: float | None) -> SharedRate | None:
        if rate is None:
            return None
        clock = self._store.context.clock
        return self.redis.fleet_rate(name, rate) if self.redis else FleetRate(name, rate, clock)

    def _put_queue_in_front(self, settings: Settings, fleet: Fleet) -> None:
        assert self.gateway, "the settings refuse a write mode with no origin"
        redis, durability = server_settings(self._store.name, settings)
        # A secret prints as asterisks, which would make different servers look alike.
        described = json.dumps(
            redis.model_dump(),
            default=lambda it: it.get_secret_value() if isinstance(it, SecretStr) else str(it),
        )
        key = id(fleet), described, durability
        server = _queue_servers.acquire(key, lambda: QueueServer(redis, durability))
        self.closing.push_async_callback(_queue_servers.release, server)
        queue = WriteQueue(self._store.name, settings, server)
        deliverer = Deliverer(queue, self.gateway, fleet)
        self.origin = self.sink = QueuedOrigin(queue, self.gateway, deliverer.has_writes)
        self.workers += deliverer.deliver, deliverer.invalidate, deliverer.measure
        self.metrics |= deliverer.metrics()
        self.closing.push_async_callback(deliverer.close)
