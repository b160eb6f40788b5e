"""A slow origin or a hung loader harms nobody else."""

import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.waiting import eventually


@pytest.mark.parametrize("limits", [{"max_waiting_calls": 4}, {"max_waiting_bytes": "2KiB"}])
async def test_a_namespace_that_fills_a_waiting_limit_leaves_others_their_share(
    world, origin, limits
):
    namespaces = {name: {"origin": origin.settings()} for name in ("things", "healthy")}
    a, gate = await world.sidecar(namespaces=namespaces, limits=limits), origin.hold("slow")
    waiting = asyncio.gather(*(a.get_many(["slow"]) for _ in range(8)))
    await eventually(lambda: a.metric("cache_limit_refused_total", limit=next(iter(limits))))
    [refused] = await a.get_many(["more"])
    [served] = await a.get_many(["k"], namespace="healthy")
    assert (refused.failure.code, served.outcome) == (8, pb.OUTCOME_NOT_FOUND)
    gate.open()
    await waiting


async def test_queued_loads_do_not_renew_their_leases_and_still_load_once(world, redis, origin):
    settings = redis, origin.settings(max_concurrency=1), {"lease_ttl": 0.3}
    a, b = [await world.sidecar(*settings) for _ in range(2)]
    keys, gate = [f"k{number}" for number in range(20)], origin.hold("k0")
    batch = asyncio.create_task(a.get_many(keys))
    await gate.reached.wait()

    async def has_one_lease():
        return await redis.client.keys("pannier:@*") == [b"pannier:@things:k0"]

    await eventually(has_one_lease)
    assert (await b.get("k7")).tier == pb.TIER_ORIGIN
    gate.open()
    assert (await batch)[7].tier == pb.TIER_L2
    assert origin.loads == dict.fromkeys(keys, 1)


async def test_a_load_is_not_begun_for_a_caller_who_has_left(world, maybe_redis, origin):
    a, gate = await world.sidecar(maybe_redis, origin.settings(max_concurrency=1)), origin.hold("k")
    begun = asyncio.create_task(a.get("k"))
    await gate.reached.wait()
    with fails_with("DEADLINE_EXCEEDED"):
        await a.get("queued", timeout=0.5)
    begun.cancel()
    await a.reaches("cache_waiting_calls", 0)
    gate.open()
    await a.reaches("cache_flights", 0)
    assert (list(origin.loads), (await a.get("k")).tier) == (["k"], pb.TIER_L1)


@pytest.mark.parametrize("waits_on", ["its pod", "another pod"])
@pytest.mark.parametrize("fills_first", ["the hung loader", "the waiter"])
async def test_a_waiter_takes_over_from_a_loader_that_only_renews(
    world, redis, waits_on, fills_first
):
    settings = redis, None, {"lease_ttl": 0.5, "lease_takeover": 0.6}
    a = await world.sidecar(*settings)
    b = a if waits_on == "its pod" else await world.sidecar(*settings)
    hung = (await a.get("k", want_lease=True)).lease
    waiter = asyncio.create_task(b.get("k", want_lease=True))
    while not waiter.done():
        assert not (await a.call("RenewLeases", leases={"k": hung})).lost_keys
        await asyncio.wait([waiter], timeout=0.1)
    first, second = [(a, hung), (b, waiter.result().lease)][:: 1 if "hung" in fills_first else -1]
    assert await first[0].fill("k", first[1], b"first")
    assert not await second[0].fill("k", second[1], b"second")
    assert [await a.value("k"), await b.value("k")] == [b"first"] * 2
