"""What Redis knows about a key and about the fleet's members. It takes no lease."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pannier_sidecar.cache.model import Entry
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.cache.store import Store
from pannier_sidecar.cache.validity import TagCheck
from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.log.entries import new_nonce
from pannier_sidecar.fleet.log.members import list_members
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Address
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.fleet.redis.topology import Cluster, Topology

INSPECT = scripts.Script("value", "inspect")


class LeaseFacts(NamedTuple):
    load_id: int
    age: float
    remaining: float
    waiting_sidecars: int


@dataclass(slots=True)
class KeyFacts:
    entry: Entry | None = None
    age: float | None = None
    lease: LeaseFacts | None = None
    min_version: int = 0


class MemberFacts(NamedTuple):
    name: str
    lag: float | None
    trust_left: float | None


async def inspect_key(fleet: RedisFleet, store: Store, key: str) -> KeyFacts:
    assert store.l2 is not None
    schema, read = schema_of(store.settings), asyncio.Future[Sequence[Entry | Unavailable | None]]()
    store.l2.read([key], read.set_result, may_use_replica=False)
    [entry] = await asyncio.shield(read)
    if isinstance(entry, Unavailable):
        raise Unavailable(entry.message)
    if entry is not None and not store.marks.settles(entry, None):
        position = store.trust.position
        alive_from = await store.l2.read_marks(entry.tags)
        store.marks.settles(entry, TagCheck(entry.tags, alive_from, position))
    session = fleet.connections.session()
    min_version, waiting, value, lease = await session.run_on_key(
        INSPECT, session.keys.values(store.name) + key, schema, fleet.follower.epoch
    )
    facts = KeyFacts(entry, min_version=int(min_version))
    if entry is not None and value and int(value[0]) == entry.load_id:
        facts.age = value[1] / 1000
    if lease:
        facts.lease = LeaseFacts(int(lease[0]), lease[1] / 1000, lease[2] / 1000, waiting)
    return facts


async def measure_members(fleet: RedisFleet) -> list[MemberFacts]:
    """Logs an entry that changes nothing, and times each member's confirmation of it."""
    session, nonce, clock = fleet.connections.session(), new_nonce(), fleet.cache.context.clock
    trust_left = (await list_members(session)).trust_left
    lags: dict[str, float] = {}
    with fleet.inbox.expect(nonce) as confirmations, suppress(TimeoutError):
        sent_at = clock()
        await fleet.writer.announce(session, nonce, confirm="fleet")
        async with asyncio.timeout(fleet.settings.max_invalidation_delay):
            while trust_left.keys() - lags.keys():
                await confirmations.changed.wait()
                confirmations.changed.clear()
                lags |= dict.fromkeys(confirmations.senders - lags.keys(), clock() - sent_at)
    names = sorted({*trust_left, *lags})
    return [MemberFacts(name, lags.get(name), trust_left.get(name)) for name in names]


# Redis's own counters, polled now and then so that no scrape waits for Redis.


FIELDS = ("evicted_keys", "keyspace_hits", "keyspace_misses")
INTERVAL = 10.0
# A large fleet polls more slowly, so that each server is asked at most this often.
MAX_POLLS_PER_SECOND = 10


class ServerStats:
    def __init__(self, fleet: RedisFleet) -> None:
        self.counts: dict[str, int] = {}
        """Summed over a Cluster's primaries. Empty while unknown, and where INFO is refused."""
        self._fleet = fleet

    async def run(self) -> None:
        while True:
            with suppress(Unavailable):
                infos = await _read_stats(await self._fleet.connections.next_session())
                self.counts = {
                    name: sum(int(info[name]) for info in infos)
                    for name in FIELDS
                    if all(info.get(name, "").isdecimal() for info in infos)
                }
            members = self._fleet.follower.member_count
            await asyncio.sleep(max(INTERVAL, members / MAX_POLLS_PER_SECOND))


async def _read_stats(session: Session) -> list[dict[str, str]]:
    topology = session.topology
    others = topology.primaries - {session.address} if isinstance(topology, Cluster) else set()
    infos = [await read_info(session.main, "stats")]
    return infos + [await _read_other(topology, address) for address in others]


async def _read_other(topology: Topology, address: Address) -> dict[str, str]:
    link = await topology.connect(address)
    try:
        return await read_info(link, "stats")
    finally:
        link.close()
