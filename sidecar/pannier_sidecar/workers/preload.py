"""Reads ahead of the traffic: a new sidecar's hot keys, scheduled refreshes, and key listings."""

import asyncio
import random
from contextlib import aclosing, suppress

import structlog

from pannier_sidecar.cache.model import CacheError
from pannier_sidecar.cache.namespace import Namespace
from pannier_sidecar.cache.ports import ANY_LOAD, Origin, Unavailable
from pannier_sidecar.cache.prewarm import Prewarm
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import KnownKeys
from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.config.namespace_settings import RefreshSettings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import LONGEST_PAUSE
from pannier_sidecar.tasks import wait_at_most
from pannier_sidecar.workers.election import Election

log = structlog.get_logger()

# Only so many pods' reports count in each interval: they are a fair sample of any fleet's traffic.
REPORTS_PER_ROUND = 8
FIRST_REPORT_AFTER = 1.0
RANKING_TTL_MS = 3_600_000


async def warm_start(fleet: RedisFleet) -> None:
    """Copies the fleet's hottest keys from Redis into a new sidecar."""
    settings = fleet.settings.warm_start
    copied = 0

    async def copy(name: str, namespace: Namespace) -> None:
        nonlocal copied
        with suppress(Unavailable):
            session = await fleet.connections.next_session()
            ranking = session.keys.control(f"hot:{name}")
            hottest = await session.main.call("ZRANGE", ranking, 0, settings.max_keys - 1, "REV")
            keys = [key.decode(errors="replace") for key in hottest]
            async with aclosing(
                Prewarm(namespace.store, namespace.reader, keys, load=False)
            ) as progress:
                async for warmed in progress:
                    copied += sum(each.found for each in warmed)

    with suppress(TimeoutError):
        async with asyncio.timeout(settings.timeout):
            await asyncio.gather(*(copy(*each) for each in fleet.cache.namespaces.items()))
    log.info("warm start ended", copied=copied)


async def report_hot_keys(fleet: RedisFleet) -> None:
    """Tells the fleet which keys are hot here."""
    settings = fleet.settings.warm_start
    reported_hits: dict[str, int] = {}
    pause = FIRST_REPORT_AFTER
    while True:
        await asyncio.sleep(min(pause, settings.report_interval))
        pause = min(2 * pause, settings.report_interval)
        for name, namespace in list(fleet.cache.namespaces.items()):
            table = namespace.store.table
            if table.hits == reported_hits.get(name, 0):
                continue
            with suppress(Unavailable):
                session = fleet.connections.session()
                await session.main.run(
                    scripts.REPORT_HOT,
                    (session.keys.control(f"hot:{name}"), session.keys.control(f"round:{name}")),
                    int(settings.report_interval * 1000) + 1,
                    REPORTS_PER_ROUND,
                    2 * settings.max_keys,
                    RANKING_TTL_MS,
                    *table.hottest(settings.max_keys),
                )
                reported_hits[name] = table.hits


async def refresh_on_schedule(
    namespace: Namespace, settings: RefreshSettings, fleet: RedisFleet | None
) -> None:
    """Reloads the configured keys on a schedule, with or without traffic.

    Whoever holds the role for one period does that period's refresh.
    """
    role = f"role:refresh:{namespace.store.name}:{schema_of(namespace.store.settings)}"
    election = Election(fleet, role, settings.every)
    while True:
        try:
            wait = await election.hold()
        except Unavailable:
            wait = min(settings.every, LONGEST_PAUSE)
        if not wait:
            for key in settings.keys:
                namespace.reader.refresh(key, ANY_LOAD)
        await asyncio.sleep(wait or settings.every)


# Sidecars may all lose their filters at once. They wait at random, so that the origin is asked for
# about one listing in this many seconds.
SPREAD_PER_MEMBER = 0.5
RETRY_AFTER = 5.0


async def keep_listing(
    store: Store, known: KnownKeys, origin: Origin, fleet: RedisFleet | None
) -> None:
    """Keeps the Bloom filter built from the origin's listing. Each sidecar does its own."""
    context, every = store.context, known.settings.rebuild_every
    while True:
        members = fleet.follower.member_count if fleet else 1
        await asyncio.sleep(random.uniform(0, min(every, members * SPREAD_PER_MEMBER)))
        try:
            count = await known.rebuild(origin, context.trust.position, context.clock())
        except CacheError as error:
            log.warning("cannot list the keys", namespace=store.name, reason=error.message)
            # An old filter would go on refusing keys that were created with no invalidation.
            known.discard()
            await asyncio.sleep(min(every, RETRY_AFTER))
            continue
        log.info("listed the keys", namespace=store.name, count=count)
        if count > known.settings.capacity:
            log.warning(
                "more keys than bloom.capacity: more absent keys get through", namespace=store.name
            )
        with suppress(TimeoutError):
            await wait_at_most(known.was_discarded.wait(), every)
