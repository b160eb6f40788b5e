"""Reloads a namespace's configured keys on a schedule, with or without traffic."""

import asyncio

from pannier_sidecar.cache.fleet import ANY_LOAD, Unavailable
from pannier_sidecar.cache.namespace import Namespace
from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.config.namespace_settings import RefreshSettings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.redis.backoff import LONGEST_PAUSE
from pannier_sidecar.workers.election import Election


async def refresh_on_schedule(
    namespace: Namespace, settings: RefreshSettings, fleet: RedisFleet | None
) -> None:
    """Whoever holds the role for one period does that period's refresh."""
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
