"""Leaves the fleet so that no later roll call waits for this sidecar.

A roll call that misses a member ends every copy. So leaving counts only once the replicas
have it, and a sidecar that stops during a failover waits for the new primary and answers there.
"""

import asyncio
from contextlib import suppress

import structlog

from pannier_sidecar.cache.fleet import Unavailable
from pannier_sidecar.fleet.log.members import ROLL_CALL_GRACE, Membership
from pannier_sidecar.fleet.log.writer import Writer
from pannier_sidecar.fleet.redis.connection import Refused
from pannier_sidecar.fleet.redis.manager import ConnectionManager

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
