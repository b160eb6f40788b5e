"""Sessions and counters through failovers."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from tests.api.test_atomics import count, put
from tests.support.statuses import fails_with
from tests.support.waiting import eventually
from tests.topologies.fleets import tiers, values
from tests.topologies.test_failover import PLACES, deploy_at


async def deploy_without_origin(deploy, place):
    fleet, primary = await deploy_at(deploy, place)
    fleet.origin = None
    return fleet, primary


@pytest.mark.parametrize("place", PLACES)
async def test_a_failover_takes_an_original_back_but_not_past_a_delete(deploy, place):
    fleet, primary = await deploy_without_origin(deploy, place)
    a, b = await fleet.sidecar("a", replica_wait=0), await fleet.sidecar("b")
    counter, touched, rewritten, deleted, invalidated, tagged = keys = fleet.keys_on(primary, 6)
    for key in keys:
        await put(a, key, b"1000000", tags=[key])
    await fleet.redis.replicated()

    with primary.lagging():
        await count(a, counter)
        await a.call("Touch", key=touched, ttl_ms=100_000)
        await put(a, rewritten, b"new")
        await a.call("Delete", key=deleted)
        await a.invalidate(invalidated, tags=[tagged])
        assert await a.value(counter) == b"1000001"
        primary.kill()
        await fleet.redis.promote_replica(primary)
    await fleet.working(a, b)

    for sidecar in (await fleet.sidecar("c"), b, a):
        assert [await sidecar.value(key) for key in keys] == [b"1000000"] * 3 + [None] * 3


@pytest.mark.parametrize("place", ["cluster-log", "cluster-data"])
async def test_a_delete_that_is_repeated_spares_a_later_write(deploy, place):
    fleet, primary = await deploy_without_origin(deploy, place)
    a = await fleet.sidecar("a", replica_wait=0, delay=60)
    data = next(shard[0] for shard in fleet.redis.shards if shard[0] is not fleet.redis.primary())
    [key] = fleet.keys_on(data, 1)
    await fleet.redis.replicated()
    with fleet.redis.primary().lagging():
        await a.invalidate(key, all=True)
        await put(a, key, b"logged in again")
        if place == "cluster-data":
            await eventually(lambda: data.ask("WAIT", 1, 100))
        primary.kill()
        await fleet.redis.promote_replica(primary)
    await fleet.working(a)
    assert await a.value(key) == b"logged in again"


async def test_a_newcomer_repairs_a_loss_from_before_it_joined(deploy):
    fleet, primary = await deploy_without_origin(deploy, "sentinel")
    a = await fleet.sidecar("a", replica_wait=0)
    await put(a, "session", b"ada")
    await fleet.redis.replicated()
    with primary.lagging():
        await count(a, "n")
        b = await fleet.sidecar("b")
        primary.kill()
        await fleet.redis.promote_replica(primary)
    await fleet.working(a, b)
    assert await b.value("session") == b"ada"


async def test_a_shard_that_was_away_for_longer_than_the_log_keeps_originals(deploy):
    fleet = await deploy("cluster", shards=3)
    fleet.origin, log = None, fleet.redis.primary()
    for node in fleet.redis.nodes:
        await node.ask("CONFIG", "SET", "cluster-node-timeout", 120_000)
    primary = next(shard[0] for shard in fleet.redis.shards if shard[0] is not log)
    a = await fleet.sidecar("a", log_max_entries=10, replica_wait=0)
    (session, counter), (kept, deleted) = fleet.keys_on(log, 2), fleet.keys_on(primary, 2)
    for key in (session, kept, deleted):
        await put(a, key, b"ada")
    await fleet.redis.replicated()
    with primary.lagging():
        await a.call("Delete", key=deleted)
        primary.kill()
    for _ in range(300):
        await count(a, counter)
    with fails_with("UNAVAILABLE", "was not carried out"):
        await count(a, kept)
    await fleet.redis.promote_replica(primary)
    await fleet.working(a)
    assert [await a.value(key) for key in (session, kept, deleted)] == [b"ada", b"ada", None]


async def planned_failovers(fleet, times):
    """Three pods count meanwhile. Returns how many counts were acknowledged."""
    pods = [await fleet.sidecar(user, delay=2, namespace={"l1_ttl": 3600}) for user in "abc"]
    sessions, copies = [f"session{n}" for n in range(20)], [f"copy{n}" for n in range(20)]
    for session, copy in zip(sessions, copies, strict=True):
        await put(pods[0], session, b"ada", tags=["ada"], ttl_ms=3_600_000)
        written = await pods[0].call("Set", key=copy, record={"value": b"v", "ttl_ms": 3_600_000})
    kept_in_l1, token = sessions + copies, written.consistency_token
    await asyncio.sleep(1)  # A shard's failover drops the copies of the last quarter of D.
    await fleet.redis.replicated()
    epoch, counts = pods[0].daemon.redis.follower.epoch, 0

    async def keep_counting(pod):
        nonlocal counts
        while True:
            with suppress(grpc.RpcError):
                await count(pod, f"n{counts % 50}")
                await pod.invalidate(tags=["other"])
                counts += 1
            await asyncio.sleep(0.005)

    counting = asyncio.gather(*map(keep_counting, pods))
    try:
        for _ in range(times):
            await fleet.working(*pods)
            for pod in pods:
                await pod.get_many(kept_in_l1, consistency_token=token)
            await fleet.redis.promote_replica(fleet.redis.primary(), gracefully=True)
            await fleet.redis.settled()
            await fleet.working(*pods)
            assert {pod.daemon.redis.follower.epoch for pod in pods} == {epoch}
            assert [await tiers(pod, kept_in_l1) for pod in pods] == [{"L1"}] * 3
    finally:
        counting.cancel()
        await asyncio.gather(counting, return_exceptions=True)
    newcomer = await fleet.sidecar("d")
    assert await tiers(newcomer, copies) == {"L2"}
    assert await values(newcomer, sessions) == {b"ada"}
    return counts


@pytest.mark.parametrize("place", ["sentinel", "cluster-log"])
async def test_planned_failovers_under_writes_empty_nothing(deploy, place):
    fleet, _ = await deploy_without_origin(deploy, place)
    assert await planned_failovers(fleet, 2)
