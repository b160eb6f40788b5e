"""Redis's own counters and memory, polled now and then so that no scrape waits for Redis."""

import asyncio
from contextlib import closing, suppress
from typing import NamedTuple

from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.redis.connection import Address
from pannier_sidecar.fleet.redis.fitness import Memory, read_info
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.fleet.redis.topology import Cluster

FIELDS = ("evicted_keys", "keyspace_hits", "keyspace_misses")
INTERVAL = 10.0
# A large fleet polls more slowly, so that each server is asked at most this often.
MAX_POLLS_PER_SECOND = 10


class ServerFacts(NamedTuple):
    run_id: str
    counts: dict[str, int]
    memory: Memory
    evicted_at: float = NEVER
    """When this sidecar last saw the count of evictions rise."""
    refused_at: float = NEVER
    """The same for the commands that were refused for want of memory."""


class ServerStats:
    def __init__(self, fleet: RedisFleet) -> None:
        self._fleet = fleet
        self._servers: dict[Address, ServerFacts] = {}
        """The primaries. One that is away keeps its last figures."""

    @property
    def counts(self) -> dict[str, int]:
        """Summed over a Cluster's primaries. Empty while unknown, and where INFO is refused."""
        each = [server.counts for server in self._servers.values()]
        names = [name for name in FIELDS if each and all(name in counts for counts in each)]
        return {name: sum(counts[name] for counts in each) for name in names}

    @property
    def fullest(self) -> Memory | None:
        """One full shard evicts, however much room the others have."""
        known = [server.memory for server in self._servers.values() if server.memory.used_bytes]
        return max(known, key=lambda memory: (memory.share, memory.used_bytes), default=None)

    async def run(self) -> None:
        while True:
            with suppress(Unavailable):
                await self._poll(await self._fleet.connections.next_session())
            members = self._fleet.follower.member_count
            await asyncio.sleep(max(INTERVAL, members / MAX_POLLS_PER_SECOND))

    async def read_holder(self, name: str) -> ServerFacts:
        """Asks the server that would hold a Redis key. It may raise Unavailable."""
        session = self._fleet.connections.session()
        topology = session.topology
        owner = topology.slots.owner(name) if isinstance(topology, Cluster) else None
        return await self._read(session, owner or session.address)

    async def _poll(self, session: Session) -> None:
        topology, primaries = session.topology, {session.address}
        if isinstance(topology, Cluster):
            primaries |= topology.primaries
        for address in primaries:
            with suppress(Unavailable):
                await self._read(session, address)
        self._servers = {at: its for at, its in self._servers.items() if at in primaries}

    async def _read(self, session: Session, address: Address) -> ServerFacts:
        if address == session.address:
            name, info = session.main.name, await read_info(session.main, "default")
        else:
            with closing(await session.topology.connect(address)) as link:
                name, info = link.name, await read_info(link, "default")
        counts = {field: int(info[field]) for field in FIELDS if info.get(field, "").isdecimal()}
        new = ServerFacts(info.get("run_id", ""), counts, Memory.of(name, info))
        if (old := self._servers.get(address)) is not None and old.run_id == new.run_id:
            now = self._fleet.cache.context.clock()
            new = new._replace(
                evicted_at=now if new.memory.evicted > old.memory.evicted else old.evicted_at,
                refused_at=now if new.memory.refused > old.memory.refused else old.refused_at,
            )
        self._servers[address] = new
        return new
