"""The running namespaces. Each has a cache that lasts, and a backend that a reload replaces."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import structlog
from pydantic import SecretStr

from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.namespace import Cache, Namespace
from pannier_sidecar.cache.ports import Fleet, SharedRate
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.changes import keeps_entries
from pannier_sidecar.config.load import SettingsError
from pannier_sidecar.config.origin_settings import DirectOriginSettings, RedisOriginSettings
from pannier_sidecar.config.settings import MIB, Settings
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
from pannier_sidecar.workers.backend import Backend
from pannier_sidecar.workers.channel import ChannelRelay
from pannier_sidecar.workers.preload import keep_listing, refresh_on_schedule
from pannier_sidecar.workers.queued_writes import Deliverer, Gauges, Invalidator, QueuedOrigin

log = structlog.get_logger()

DRAIN_CHECK_INTERVAL = 0.05
# A namespace, its channel and its key prefix. A relay outlives every other change.
Subscription = tuple[str, str, str]

_queue_servers = Shared[QueueServer]()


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


class Namespaces:
    """The namespaces that a sidecar runs, and the way from one set of them to another."""

    def __init__(self, dependencies: Dependencies, settings: Settings, patience: float) -> None:
        self.runtimes = {
            name: NamespaceRuntime(dependencies, name, settings) for name in settings.namespaces
        }
        self._dependencies = dependencies
        self._settings = settings
        self._patience = patience
        self._relays: dict[Subscription, tuple[ChannelRelay, TaskGroup]] = {}
        self._draining = TaskGroup(dependencies.on_crash)

    async def listen(self) -> None:
        """Starts a relay for each channel that lacks one, and waits for their first attempts."""
        if (redis := self._dependencies.redis) is None:
            return
        for subscription in self._subscriptions() - self._relays.keys():
            relay, tasks = (
                ChannelRelay(redis, *subscription[:2]),
                TaskGroup(self._dependencies.on_crash),
            )
            self._relays[subscription] = relay, tasks
            tasks.spawn(relay.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                await redis.connections.attempted.wait()
                for relay, _ in self._relays.values() if redis.connections.is_connected else ():
                    await relay.attempted.wait()

    async def start_workers(self) -> None:
        for runtime in self.runtimes.values():
            runtime.start_workers()
            await runtime.restart_audit(self._settings)

    async def reload(self, settings: Settings) -> dict[str, list[str]]:
        """Adds, changes and removes namespaces, and names them. A SettingsError changes none."""
        old, new = self._settings.namespaces, settings.namespaces
        added = [name for name in new if name not in old]
        changed = [name for name in new if name in old and new[name] != old[name]]
        removed = [name for name in old if name not in new]
        has_new_audit = settings.audit != self._settings.audit
        for name in (*added, *changed):
            await self._rehearse(name, settings)
        await asyncio.gather(*(self.runtimes[name].stop_workers() for name in (*changed, *removed)))
        redis = self._dependencies.redis
        admit = None
        if redis is not None and added:
            admit = await redis.follower.repairer.prepare_for(
                {name: new[name] for name in added}, redis.connections.session
            )

        # No `await` until every namespace has its new settings and its marks.
        self._settings = settings
        if redis is not None:
            redis.settings = settings
        for name in added:
            self.runtimes[name] = NamespaceRuntime(self._dependencies, name, settings)
        if admit is not None:
            admit()
        drains = [self.runtimes[name].reconfigure(settings) for name in changed]
        drains += [self.runtimes.pop(name).remove() for name in removed]
        self._draining.spawn(*drains)

        for name in (*added, *changed):
            self.runtimes[name].start_workers()
        for name in new if has_new_audit else (*added, *changed):
            await self.runtimes[name].restart_audit(settings)
        await self.listen()
        await self._stop_listening(self._relays.keys() - self._subscriptions())
        return {"added": added, "changed": changed, "removed": removed}

    async def end_calls(self) -> None:
        """Cuts loads and writes short, which gives their leases back."""
        await self._dependencies.origin_writes.cancel()
        for runtime in self.runtimes.values():
            runtime.namespace.close()
        await self._draining.cancel()

    async def resign(self) -> None:
        await asyncio.gather(
            *(relay.resign() for relay, _ in self._relays.values()),
            *(runtime.resign() for runtime in self.runtimes.values()),
        )

    async def stop_workers(self) -> None:
        await asyncio.gather(
            *(tasks.cancel() for _, tasks in self._relays.values()),
            *(runtime.stop_workers() for runtime in self.runtimes.values()),
        )

    async def close(self) -> None:
        await asyncio.gather(
            *(runtime.backend.closing.aclose() for runtime in self.runtimes.values())
        )

    async def _rehearse(self, name: str, settings: Settings) -> None:
        try:
            await self._dependencies.rehearse(name, settings)
        except Exception as error:
            log.exception("cannot set a namespace up", namespace=name)
            problem = f"namespaces.{name}: cannot be set up: {type(error).__name__}"
            raise SettingsError(problem) from None

    async def _stop_listening(self, subscriptions: set[Subscription]) -> None:
        for subscription in subscriptions:
            relay, tasks = self._relays[subscription]
            with suppress(TimeoutError):
                await asyncio.wait_for(relay.resign(), self._patience)
            await tasks.cancel()
            del self._relays[subscription]

    def _subscriptions(self) -> set[Subscription]:
        namespaces = self._settings.namespaces.items()
        return {(n, its.channel, its.channel_key_prefix) for n, its in namespaces if its.channel}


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
        """Takes new settings, once the workers have stopped. Returns the old backend's draining."""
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
        """Leaves the cache, once the workers have stopped. Returns the wait for the last calls."""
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


def open_backend(store: Store, whole: Settings, fleet: Fleet, redis: RedisFleet | None) -> Backend:
    """Puts together what stands behind a namespace. It does no I/O, so origins may be down."""
    backend, settings = Backend(), store.settings
    if isinstance(settings.origin, RedisOriginSettings):
        assert redis is not None, "the settings refuse a redis origin with no Redis"
        _add_redis_origin(backend, store, settings.origin, redis)
    elif settings.origin is not None:
        backend.origin = gateway = _add_gateway(backend, store, settings.origin, redis)
        if settings.origin.is_writable and settings.write_mode != "behind":
            backend.sink = gateway
    if settings.write_mode == "behind":
        _put_queue_in_front(backend, store, whole, fleet)
    if settings.outbox is not None:
        # asyncpg is an extra.
        from pannier_sidecar.workers.outbox_drainer import Drainer

        drainer = Drainer(store, settings.outbox, fleet, redis)
        backend.workers.append(drainer.run)
        backend.resignations.append(drainer.resign)
        backend.metrics |= drainer.metrics()
    return backend


def _add_gateway(
    backend: Backend, store: Store, settings: DirectOriginSettings, redis: RedisFleet | None
) -> Gateway:
    fleet_rate = _fleet_rate(store.name, settings.fleet_max_rate, store, redis)
    gateway = open_gateway(store.name, settings, store.template, store.limits, fleet_rate)
    backend.gateway = gateway
    backend.closing.push_async_callback(gateway.close)
    return gateway


def _add_redis_origin(
    backend: Backend, store: Store, settings: RedisOriginSettings, redis: RedisFleet
) -> None:
    source = RedisSource(
        ForeignKeys(redis.connections).read, settings, store.template, store.limits
    )
    fleet_rate = _fleet_rate(f"{store.name}:redis", settings.fleet_max_rate, store, redis)
    front = Gateway(store.name, source, settings, store.template, fleet_rate)
    backend.origin = backend.gateway = front
    backend.closing.push_async_callback(front.close)
    if settings.fallback is not None:
        backend.origin = WithFallback(front, _add_gateway(backend, store, settings.fallback, redis))
    backend.metrics["cache_redis_origin_hits_total", "Loads that Redis answered"] = lambda: (
        source.hits
    )


def _fleet_rate(
    name: str, rate: float | None, store: Store, redis: RedisFleet | None
) -> SharedRate | None:
    if rate is None:
        return None
    return redis.fleet_rate(name, rate) if redis else FleetRate(name, rate, store.context.clock)


def _share_queue_server(
    backend: Backend, store: Store, settings: Settings, fleet: Fleet
) -> QueueServer:
    redis, durability = server_settings(store.name, settings)
    # A secret prints as asterisks, which would make different servers look alike.
    name = json.dumps(
        redis.model_dump(),
        default=lambda it: it.get_secret_value() if isinstance(it, SecretStr) else str(it),
    )
    key = id(fleet), name, durability
    server = _queue_servers.acquire(key, lambda: QueueServer(redis, durability))
    backend.closing.push_async_callback(_queue_servers.release, server)
    return server


def _put_queue_in_front(backend: Backend, store: Store, settings: Settings, fleet: Fleet) -> None:
    assert backend.gateway, "the settings refuse a write mode with no origin"
    queue = WriteQueue(store.name, settings, _share_queue_server(backend, store, settings, fleet))
    invalidator, gauges = Invalidator(queue, fleet), Gauges(queue)
    deliverer = Deliverer(queue, backend.gateway, invalidator.wake)
    backend.origin = backend.sink = QueuedOrigin(queue, backend.gateway, deliverer.wake)
    backend.workers += deliverer.run, invalidator.run, gauges.run
    backend.closing.push_async_callback(deliverer.close)

    outcomes = deliverer.outcomes
    metrics = {
        ("queued", "Keys whose last write the origin lacks"): lambda: gauges.depth.queued,
        ("oldest_seconds", "How long the oldest has waited"): lambda: gauges.depth.oldest_ms / 1000,
        ("settling", "Delivered writes that will be repeated"): lambda: gauges.depth.settling,
        ("dead_letters", "Writes that the origin kept refusing"): lambda: gauges.depth.dead_letters,
        ("bytes", "What counts toward write_behind.max_bytes"): lambda: gauges.depth.used_bytes,
        ("reachable", "0 while the queue cannot be measured"): lambda: gauges.is_current,
        ("delivered_total", "Writes that the origin took"): lambda: outcomes["delivered"],
        ("refused_total", "Attempts that the origin refused"): lambda: outcomes["refused"],
        ("failed_total", "Attempts that found the origin down, busy or silent"): lambda: (
            outcomes["failed"] + outcomes["timed out"]
        ),
        ("unreadable_total", "Attempts at unreadable writes"): lambda: outcomes["unreadable"],
    }
    for (name, text), read in metrics.items():
        backend.metrics[f"cache_write_behind_{name}", text] = read
