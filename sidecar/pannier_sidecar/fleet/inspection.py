"""What Redis knows about a key and about the fleet's members. It takes no lease."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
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
from pannier_sidecar.fleet.roster import names_by_tag

INSPECT = scripts.Script("value", "inspect")


class LeaseFacts(NamedTuple):
    load_id: int
    age: float
    remaining: float
    waiting_sidecars: int


@dataclass(slots=True)
class KeyFacts:
    entry: Entry | None = None
    lease: LeaseFacts | None = None
    min_version: int = 0
    names_by_tag: dict[int, list[str]] = field(default_factory=dict)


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
    min_version, waiting, lease = await session.run_on_key(
        INSPECT, session.keys.values(store.name) + key, schema, fleet.follower.epoch
    )
    facts = KeyFacts(entry, min_version=int(min_version))
    if entry is not None or store.table.peek(key) is not None:
        with suppress(Unavailable):
            facts.names_by_tag = await names_by_tag(session)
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
        await fleet.appender.announce(session, nonce, confirm="fleet")
        async with asyncio.timeout(fleet.settings.max_invalidation_delay):
            while trust_left.keys() - lags.keys():
                await confirmations.changed.wait()
                confirmations.changed.clear()
                lags |= dict.fromkeys(confirmations.senders - lags.keys(), clock() - sent_at)
    names = sorted({*trust_left, *lags})
    return [MemberFacts(name, lags.get(name), trust_left.get(name)) for name in names]
