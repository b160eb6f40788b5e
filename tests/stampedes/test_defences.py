import asyncio
import time

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.waiting import eventually


@pytest.mark.parametrize("what", [{"keys": ["k"]}, {"tags": ["t"]}])
async def test_a_constantly_invalidated_key_reloads_no_faster_than_its_rate(
    world, maybe_redis, origin, what
):
    count = 3 if maybe_redis else 1
    settings = {"min_reload_interval": 0.1}
    sidecars = [await world.sidecar(maybe_redis, origin, settings) for _ in range(count)]
    origin.put("k", b"v", tags=["t"])
    origin.delay = 0.01

    async def churn(sidecar):
        for _ in range(5):
            await sidecar.call("Invalidate", **what)
            assert await sidecar.value("k") == b"v"

    began = time.monotonic()
    await asyncio.gather(*map(churn, sidecars * 3))
    assert 5 <= origin.loads["k"] <= (time.monotonic() - began) / 0.099 + 1


@pytest.mark.uncompiled
async def test_waiters_on_other_pods_are_notified_and_do_not_poll(
    world, redis, origin, monkeypatch
):
    monkeypatch.setattr("pannier_sidecar.fleet.l2.LONGEST_WAIT", 600)
    held = {"lease_ttl": 600, "lease_takeover": 600}
    a, b = [await world.sidecar(redis, origin, held, max_invalidation_delay=120) for _ in range(2)]
    origin.put("k", b"v")
    gate = origin.hold("k")
    loading = asyncio.create_task(a.get("k"))
    await gate.reached.wait()
    waiting = asyncio.create_task(b.get("k"))
    await redis.has_waiter(b, "k")
    gate.open()
    await loading
    assert (await waiting).tier == pb.TIER_L2
    assert await redis.calls("publish") == 1
    assert await redis.calls("hdel") == 2  # The lease, and its one waiter.


async def test_one_sidecar_refreshes_scheduled_keys_with_no_traffic(world, redis, origin):
    origin.put("k", b"v1")
    began = time.monotonic()
    settings = {"refresh": {"keys": ["k"], "every": 0.2}}
    sidecars = [await world.sidecar(redis, origin, settings) for _ in range(3)]
    await eventually(lambda: origin.loads["k"] >= 4)
    assert origin.loads["k"] <= (time.monotonic() - began) / 0.19 + 1
    await sidecars[0].stop()
    origin.put("k", b"v2")
    loads = origin.loads["k"]
    await eventually(lambda: origin.loads["k"] >= loads + 3)
    reply = await (await world.sidecar(redis, origin)).get("k")
    assert (reply.value, reply.tier) == (b"v2", pb.TIER_L2)


@pytest.mark.parametrize("is_redis_up", [True, False])
async def test_the_fleets_budget_holds_with_and_without_redis(world, redis, origin, is_redis_up):
    settings = origin.settings(fleet_max_rate=100)
    sidecars = [await world.sidecar(redis, settings, max_invalidation_delay=0.4) for _ in range(3)]
    for sidecar in sidecars:
        await sidecar.reaches("cache_fleet_members", 3)
    if not is_redis_up:
        redis.kill()
    began = time.monotonic()
    await asyncio.gather(*(s.get_many([f"{s.member}{n}" for n in range(25)]) for s in sidecars))
    assert origin.loads.total() == 75
    assert (time.monotonic() - began) * 100 + 10 >= 75


async def test_keys_that_miss_the_pattern_reach_neither_redis_nor_the_origin(world, redis, origin):
    a = await world.sidecar(redis, origin, {"key_pattern": "[0-9]+"})
    results = await a.get_many(["12", "12\n", "x12"])
    assert {reply.outcome for reply in results} == {pb.OUTCOME_NOT_FOUND}
    assert list(origin.loads) == ["12"]
    assert await a.metric("cache_l2_miss_total") == 1


def with_bloom(origin, **more):
    bloom = {"capacity": 1000, "error_rate": 1e-6}
    return origin.settings(keys_url=origin.url + "/keys"), {"bloom": bloom, **more}


async def filtering(sidecar):
    async def refuses():
        refused = await sidecar.metric("cache_refused_key_total")
        await sidecar.get(f"probe/{time.monotonic()}")
        return await sidecar.metric("cache_refused_key_total") > refused

    await eventually(refuses)


@pytest.mark.parametrize("what", [{"keys": ["t/new"]}, {"tags": ["of:t"]}, {"all": True}])
async def test_the_bloom_filter_stops_made_up_keys_but_never_an_invalidated_one(
    world, redis, origin, what
):
    origin.put("t/a b\n", b"v")
    settings = with_bloom(origin, key="{tenant}/{sku}", tags=["of:{tenant}"])
    a, b = [await world.sidecar(redis, *settings) for _ in range(2)]
    await asyncio.gather(filtering(a), filtering(b))
    origin.loads.clear()
    await b.get_many([f"t/made-up-{number}" for number in range(1000)] + ["t/new"])
    assert await b.value("t/a b\n") == b"v"
    assert list(origin.loads) == ["t/a b\n"]
    origin.put("t/new", b"new")
    token = (await a.call("Invalidate", **what)).consistency_token
    assert [await a.value("t/new"), await b.value("t/new", consistency_token=token)] == [b"new"] * 2


async def test_a_key_created_during_the_listing_is_not_refused(world, origin):
    origin.listing_gate = gate = origin.hold("unused")
    a = await world.sidecar(None, *with_bloom(origin))
    await gate.reached.wait()
    origin.put("new", b"new")
    await a.invalidate("new")
    gate.open()
    await filtering(a)
    assert await a.value("new") == b"new"


async def test_a_sidecar_that_may_have_missed_invalidations_refuses_nothing(world, redis, origin):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, *with_bloom(origin), max_invalidation_delay=0.4)
    await filtering(a)
    proxy.cut()
    origin.put("new", b"new")
    await a.reaches("cache_trusted", 0)
    assert await a.value("new") == b"new"


async def test_pods_do_not_wait_out_each_others_failures_for_ever(world, redis, origin):
    sidecars = [await world.sidecar(redis, origin) for _ in range(5)]
    origin.status = 500
    gates = [origin.hold("k") for _ in sidecars]
    calls = asyncio.gather(*(sidecar.get("k") for sidecar in sidecars), return_exceptions=True)

    async def wait(count):
        return len(await redis.waiters("k")) == count

    for turn in (0, 1):
        await eventually(lambda turn=turn: wait(4 - turn))
        await gates[turn].reached.wait()
        assert origin.loads["k"] == turn + 1
        gates[turn].open()
    await gates[4].reached.wait()
    for gate in gates:
        gate.open()
    assert all(isinstance(result, Exception) for result in await calls)


async def test_a_live_read_does_not_wait_behind_another_pods_prewarm(world, redis, origin):
    a, b = [await world.sidecar(redis, origin.settings(max_concurrency=1)) for _ in range(2)]
    first, later = origin.hold("k0"), origin.hold("k10")
    prewarm = asyncio.create_task(a.prewarm([f"k{number}" for number in range(50)]))
    await first.reached.wait()
    await a.reaches("cache_origin_queued", 49)
    live = asyncio.create_task(b.get("k49"))
    await redis.has_waiter(b, "k49")
    # b's confirmation reaches a after b's word that it wants the key.
    await a.invalidate("other", wait_for_fleet=True)
    first.open()
    assert (await live).tier == pb.TIER_L2
    later.open()
    await prewarm
