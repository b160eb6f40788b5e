"""This sidecar as a member of the fleet that shares one Redis."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import structlog

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.redis_settings import RedisSettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.l2 import RedisL2
from pannier_sidecar.fleet.log.appender import Appender
from pannier_sidecar.fleet.log.confirming import RedisConfirmer
from pannier_sidecar.fleet.log.entries import new_nonce, slices
from pannier_sidecar.fleet.log.follower import Follower
from pannier_sidecar.fleet.log.members import ROLL_CALL_GRACE, Inbox, Membership
from pannier_sidecar.fleet.log.writer import Writer
from pannier_sidecar.fleet.origin_writes import OriginWrites
from pannier_sidecar.fleet.rates import FleetRate
from pannier_sidecar.fleet.records import Layout
from pannier_sidecar.fleet.redis.connection import Refused
from pannier_sidecar.fleet.redis.manager import ConnectionManager
from pannier_sidecar.fleet.redis.topology import Replica, open_topology
from pannier_sidecar.fleet.roster import keep_on_roster
from pannier_sidecar.tasks import wait_at_most

log = structlog.get_logger()

RETRY_INTERVAL = 0.05


class RedisFleet:
    def __init__(self, cache: Cache, settings: Settings, redis: RedisSettings, member: str) -> None:
        self.cache = cache
        self.settings = settings
        self.member = member
        self.topology = open_topology(redis)
        self.follower = Follower(cache, redis, member)
        self.inbox = inbox = Inbox(cache)
        self.connections = ConnectionManager(
            self.topology, self.follower, inbox, member, cache.context
        )
        self.appender = Appender(cache, redis, member, self.follower)
        self.writer = Writer(cache, self.appender, self.connections, self.follower)
        self.follower.repairer.writer = self.writer
        self._origin_writes = OriginWrites(
            cache, member, self.connections, self.follower, self.writer
        )
        parts = self.connections, self.follower, self.appender, inbox
        self.confirmer = RedisConfirmer(settings, member, *parts, cache.context.clock)
        self._replica = Replica(self.topology)
        self._reads_replicas = redis.read_from == "replicas"

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        replica = [self._replica.run()] if self._reads_replicas else []
        writing = self.writer.run(), self.writer.retry(), self._origin_writes.run()
        signing = keep_on_roster(self.connections, self.member)
        return [self.connections.run(), *writing, signing, *replica]

    def l2(self, namespace: str, settings: NamespaceSettings) -> RedisL2:
        context, keys = self.cache.context, self.topology.keys
        self.appender.layouts[namespace] = layout = Layout(namespace, settings, keys)
        inbox = keys.inbox(self.member)
        parts = self.connections, self.follower, self.writer
        return RedisL2(namespace, settings, layout, self._replica, context, inbox, parts)

    def fleet_rate(self, namespace: str, rate: float) -> FleetRate:
        return FleetRate(
            namespace, rate, self.cache.context.clock, (self.connections, self.follower)
        )

    async def writing(
        self, namespace: str, key: str, seconds: float
    ) -> AbstractContextManager[None]:
        return await self._origin_writes.begin(namespace, key, seconds)

    async def sync(self) -> None:
        await self.connections.sync()

    async def announce_prewarm(
        self, namespace: str, keys: Sequence[str], *, relayed: bool = False
    ) -> None:
        for some in slices(keys):
            fields = {"namespace": namespace, "prewarm": some, "relayed": relayed}
            await self.appender.announce(self.connections.session(), new_nonce(), **fields)

    async def leave(self, grace: float, patience: float) -> bool:
        """Sends what is still to be sent, and takes this sidecar off the list of members.

        Returns whether every invalidation reached Redis. They wait `grace` for a Redis that is
        away, and the whole takes no longer than the greater of `grace` and `patience`.

        A roll call that misses a member ends every copy. So leaving counts only once the replicas
        have it, and a sidecar that stops during a failover waits for the new primary and answers.
        """
        writer = self.writer
        if pending := writer.pending_by_namespace():
            # Said first, since the process may be killed before it has waited long enough.
            log.warning("waiting to log invalidations, which a kill would lose", namespaces=pending)
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(max(grace, patience)):
                with suppress(TimeoutError):
                    await wait_at_most(_send_everything(writer), grace)
                await _leave(self.follower.membership, self.connections, writer)
                # Redis may have come back only after the last attempt to send what is pending.
                if self.connections.is_connected:
                    await writer.drain()
        if lost := writer.pending_by_namespace():
            message = "stopping with invalidations that never reached Redis"
            log.error(message, count=sum(lost.values()), namespaces=lost)
        elif pending:
            log.info("logged every invalidation")
        return not lost


async def _send_everything(writer: Writer) -> None:
    """Also waits for the deletes that a shard has missed, which the writer retries by itself."""
    while True:
        with suppress(Unavailable):
            await writer.drain()
        if not writer.pending:
            return
        await asyncio.sleep(RETRY_INTERVAL)


async def _leave(membership: Membership, connections: ConnectionManager, writer: Writer) -> None:
    clock, give_up_at = asyncio.get_running_loop().time, float("inf")
    while True:
        with suppress(Unavailable):
            await writer.drain()
        membership.is_leaving = True
        if not connections.is_connected and not membership.may_fail_over:
            return
        try:
            session = await connections.sync()
            if membership.left_in is session:
                await session.flush()
                # If no failover shows by then, the replica is only slow or dead.
                give_up_at = min(give_up_at, clock() + ROLL_CALL_GRACE)
                if await membership.is_replicated(session) or clock() > give_up_at:
                    return
        except Refused:
            return
        except Unavailable:
            give_up_at = float("inf")
        await asyncio.sleep(RETRY_INTERVAL)
