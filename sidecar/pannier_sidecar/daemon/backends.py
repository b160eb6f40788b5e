"""Puts together what stands behind a namespace."""

import json

from pydantic import SecretStr

from pannier_sidecar.cache.fleet import Fleet
from pannier_sidecar.cache.origin import SharedRate
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.origin_settings import DirectOriginSettings, RedisOriginSettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.l2.foreign import ForeignKeys
from pannier_sidecar.fleet.rates import FleetRate
from pannier_sidecar.fleet.write_queue.queue import WriteQueue
from pannier_sidecar.fleet.write_queue.server import QueueServer, server_settings
from pannier_sidecar.origins import open_gateway
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.redis_source import RedisSource, WithFallback
from pannier_sidecar.origins.source import Shared
from pannier_sidecar.workers.backend import Backend
from pannier_sidecar.workers.write_behind.delivery import Deliverer
from pannier_sidecar.workers.write_behind.front import QueuedOrigin
from pannier_sidecar.workers.write_behind.upkeep import Gauges, Invalidator

_queue_servers = Shared[QueueServer]()


def open_backend(store: Store, whole: Settings, fleet: Fleet, redis: RedisFleet | None) -> Backend:
    """Does no I/O, so that a sidecar starts with its origins down."""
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
        from pannier_sidecar.workers.outbox.drainer import Drainer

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
