"""This sidecar as a member of the fleet that shares one Redis."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import structlog

from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Fleet, Invalidation, Receipt, Token, Unavailable, Write
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.redis_settings import RedisSettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.l2 import RedisL2
from pannier_sidecar.fleet.log.appender import Appender
from pannier_sidecar.fleet.log.confirming import Purger, Tokens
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


class RedisFleet(Fleet):
    def __init__(self, cache: Cache, settings: Settings, redis: RedisSettings, member: str) -> None:
        self.cache = cache
        self.settings = settings
        self.member = member
        self.topology = open_topology(redis)
        self.follower = Follower(cache, redis, member, self.submit)
        self.inbox = inbox = Inbox(cache)
        self.connections = ConnectionManager(
            self.topology, self.follower, inbox, member, cache.context
        )
        self._layouts: dict[str, Layout] = {}
        appender = Appender(cache, redis, member, self.follower, self._layouts)
        self.writer: Writer = Writer(
            cache, appender, self.connections, self.follower, self._layouts
        )
        self._origin_writes = OriginWrites(
            cache, member, self.connections, self.follower, self.writer
        )
        self.purger = Purger(settings, member, self.connections, self.follower, self.writer, inbox)
        self.tokens = Tokens(settings, self.connections, self.follower, cache.context.clock)
        self._replica = Replica(self.topology)
        self._reads_replicas = redis.read_from == "replicas"

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        replica = [self._replica.run()] if self._reads_replicas else []
        writer = self.writer
        writing = writer.run(), writer.retry(), writer.announce_late_writes()
        return [self.connections.run(), *writing, self._origin_writes.run(), *replica]

    def l2(self, namespace: str, settings: NamespaceSettings) -> RedisL2:
        context, keys = self.cache.context, self.topology.keys
        self._layouts[namespace] = layout = Layout(namespace, settings, keys)
        inbox = keys.inbox(self.member)
        parts = self.connections, self.follower, self.writer
        return RedisL2(namespace, settings, layout, self._replica, context, inbox, parts)

    def fleet_rate(self, namespace: str, rate: float) -> FleetRate:
        return FleetRate(
            namespace, rate, self.cache.context.clock, (self.connections, self.follower)
        )

    def submit(self, invalidation: Invalidation) -> asyncio.Future[Token]:
        return self.writer.submit(invalidation)

    def write(self, namespace: str, write: Write) -> asyncio.Future[Token]:
        return self.writer.submit(write.invalidation(namespace), write)

    def writing(
        self, namespace: str, key: str, seconds: float
    ) -> AbstractAsyncContextManager[None]:
        return self._origin_writes.writing(namespace, key, seconds)

    async def purge(self, token: Token) -> Receipt:
        return await self.purger.purge(token)

    async def sync(self) -> None:
        await self.connections.sync()

    async def announce_prewarm(
        self, namespace: str, keys: Sequence[str], *, relayed: bool = False
    ) -> None:
        for some in slices(keys):
            await self.writer.announce(
                self.connections.session(),
                new_nonce(),
                namespace=namespace,
                prewarm=some,
                relayed=relayed,
            )

    def has_passed(self, token: Token) -> bool:
        return self.tokens.has_passed(token)

    async def catch_up(self, token: Token) -> float:
        return await self.tokens.catch_up(token)

    async def leave(self, patience: float) -> None:
        """Sends what is still to be sent, and takes this sidecar off the list of members."""
        await leave(self.follower.membership, self.connections, self.writer, patience)


# Leaves the fleet so that no later roll call waits for this sidecar.
#
# A roll call that misses a member ends every copy. So leaving counts only once the replicas
# have it, and a sidecar that stops during a failover waits for the new primary and answers there.


log = structlog.get_logger()

RETRY_INTERVAL = 0.05


async def leave(
    membership: Membership, connections: ConnectionManager, writer: Writer, patience: float
) -> None:
    with suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(patience):
            await _leave(membership, connections, writer)
            # Redis may have come back only after the last attempt to send what is pending.
            if connections.is_connected:
                await writer.drain()
    if pending := writer.pending:
        log.error("stopping with invalidations that never reached Redis", count=pending)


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
