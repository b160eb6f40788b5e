"""Brings another region's invalidations and prewarms into this one.

One elected sidecar reads that region's log, and keeps its place in this region's Redis. So a
region that was cut off catches up from the log, whatever became of the pod that wrote it. If the
place is lost or the log has a gap, every namespace's copies are invalidated.
"""

import asyncio
from contextlib import closing, suppress

import structlog

from pannier_sidecar.cache.ports import COPIES_ONLY, Invalidation, Token, Unavailable
from pannier_sidecar.config.redis_settings import RedisConnectionSettings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.log.change import Change
from pannier_sidecar.fleet.log.confirming import Relayed, note_relayed, read_time
from pannier_sidecar.fleet.log.entries import ENTRIES_PER_READ, Cursor, Page
from pannier_sidecar.fleet.log.members import confirmation, region_sender
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Backoff, Connection, Refused
from pannier_sidecar.fleet.redis.topology import open_topology
from pannier_sidecar.tasks import TaskGroup
from pannier_sidecar.workers.election import Election

log = structlog.get_logger()

# A blocking read ends this often in one term of the role, so that the role is renewed in time.
READS_PER_TERM = 4


class RegionFollower:
    def __init__(self, fleet: RedisFleet, region: str, redis: RedisConnectionSettings) -> None:
        self._fleet = fleet
        self._region = region
        self._remote = open_topology(redis)
        self._term = fleet.settings.max_invalidation_delay
        self.election = Election(fleet, f"role:region:{region}", self._term)
        self._place_key = fleet.topology.keys.control(f"place:{region}")
        self._confirming = TaskGroup()
        self._has_failed_keys = False

    async def run(self) -> None:
        backoff = Backoff()
        try:
            while True:
                await self._fleet.connections.next_session()
                try:
                    wait = await self.election.hold() or await self._follow()
                    backoff.reset()
                except Unavailable as failure:
                    log.warning("cannot follow a region", region=self._region, reason=str(failure))
                    await self.election.resign()  # Another sidecar may be able to reach it.
                    wait = backoff.pause()
                await asyncio.sleep(wait)
        finally:
            self._remote.close()
            self._confirming.close()

    async def _follow(self) -> float:
        """Relays until another sidecar has the role, and returns the seconds left to that one."""
        block = self._term / READS_PER_TERM
        address, log_keys = await self._remote.primary(), self._remote.keys.log_keys
        with closing(await self._remote.connect(address, may_block=block)) as remote:
            while not (wait := await self.election.hold()):
                began = await read_time(self._fleet.connections.session())
                await self._remote.confirm(address)
                place = await self._read_place()
                raw = await remote.run(scripts.READ_LOG, log_keys, place.position, ENTRIES_PER_READ)
                if raw is None:
                    await asyncio.sleep(block)  # No sidecar has started there yet.
                    continue
                page = Page.parse(raw)
                reached = await self._relay(remote, place, page)
                if reached.position == page.head.position and self._has_applied_all():
                    await self._note_complete(remote, Relayed(reached, began))
                if reached != place:
                    await self._fleet.connections.session().main.call(
                        "SET", self._place_key, str(reached)
                    )
                await remote.call(
                    "XREAD", "COUNT", 1, "BLOCK", int(block * 1000) + 1,
                    "STREAMS", log_keys[0], f"{reached.position}-0",
                )  # fmt: skip
            return wait

    async def _note_complete(self, remote: Connection, relayed: Relayed) -> None:
        """Notes how far the region has been relayed, unless it has had a failover.

        After a failover there, a real token may name an entry that the log has lost.
        """
        with suppress(Refused):
            if not await remote.call("HEXISTS", self._remote.keys.control("facts"), "failover"):
                note_relayed(self._fleet.connections.session(), self._region, relayed, self._term)

    async def _read_place(self) -> Token:
        with suppress(Refused):
            stored = await self._fleet.connections.session().main.call("GET", self._place_key)
            if place := Token.match((stored or b"").decode("latin-1")):
                return place
        return Token("", 0, "")

    async def _relay(self, remote: Connection, place: Token, page: Page) -> Token:
        """Returns the place up to which everything has been logged in this region."""
        fleet = self._fleet
        changes = [(e.nonce, change) for e in page.entries if (change := e.change()) is not None]
        is_whole = len(changes) == len(page.entries) and page.continues(Cursor(*place[1:]))
        if page.epoch != place.epoch or not is_whole:
            log.warning("a region's log may have a gap; invalidating all", region=self._region)
            for name in fleet.settings.namespaces:
                copies = Invalidation(name, all=True, source="region", spared_from=COPIES_ONLY)
                copies.relayed = True
                fleet.writer.submit(copies)
            await fleet.writer.drain()
            return Token(page.epoch, *page.head)
        if not changes:
            return place

        own = [change for _, change in changes if not change.relayed]
        token = await self._log([each for change in own if (each := _relayed(change))])
        for change in own:
            if change.prewarm:
                fleet.cache.queue_prewarm(change.namespace, change.prewarm)
                await fleet.announce_prewarm(change.namespace, change.prewarm, relayed=True)
        asking = [(nonce, change) for nonce, change in changes if change.confirm == "regions"]
        if asking and self._has_applied_all():
            self._confirming.spawn(self._confirm(remote, token, asking))
        return Token(page.epoch, *page.entries[-1].cursor)

    async def _log(self, invalidations: list[Invalidation]) -> Token:
        """Logs the invalidations in this region, and returns the last token.

        Keys on a Cluster shard that is away hold up no others: the writer retries them.
        """
        writer, token = self._fleet.writer, self._fleet.follower.applied
        for logged in [writer.submit(each) for each in invalidations]:
            try:
                token = await asyncio.shield(logged)
            except Unavailable:
                self._has_failed_keys = True
        if not self._has_applied_all():
            await writer.drain()
        return token

    def _has_applied_all(self) -> bool:
        self._has_failed_keys = self._has_failed_keys and self._fleet.writer.pending > 0
        return not self._has_failed_keys

    async def _confirm(
        self, remote: Connection, token: Token, asking: list[tuple[str, Change]]
    ) -> None:
        sender = region_sender(self._fleet.settings.region or "")
        with suppress(Unavailable):
            await self._fleet.confirmer.purge(token, in_every_region=False)
            for nonce, change in asking:
                inbox = self._remote.keys.inbox(change.member)
                remote.call("PUBLISH", inbox, confirmation(nonce, sender))


def _relayed(change: Change) -> Invalidation | None:
    """What another region's entry means here, where that region's positions mean nothing."""
    if (invalidation := change.invalidation) is None:
        return None
    spared_from = COPIES_ONLY if change.spared_from == COPIES_ONLY else 0
    invalidation.relayed, invalidation.spared_from = True, spared_from
    return invalidation
