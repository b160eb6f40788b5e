"""A standalone Redis that is away, silent, full, or has lost or garbled its data."""

import asyncio
import random

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.waiting import eventually, outlast

VALUE = "pannier:@things:k"
LOG, MARKS, MEMBERS = (f"pannier:{{pannier}}:{name}" for name in ("log", "marks", "members"))


async def test_an_unrecorded_invalidation_holds_here_and_is_retried(
    world, redis, origin, write, what, behind_proxy
):
    (a, proxy), b = await behind_proxy(delay=120), await world.sidecar(redis, origin)
    await asyncio.gather(a.get("k"), b.get("k"))
    proxy.cut()
    write(b"v2")
    with fails_with("UNAVAILABLE", "being retried"):
        await a.call("Invalidate", **what)
    assert [await a.value("k"), await b.value("k")] == [b"v2", b"v1"]
    assert (await a.get("k")).tier == pb.TIER_L1  # The origin is still spared.
    proxy.restore()
    while await b.value("k") != b"v2":
        assert await a.value("k") == b"v2"
    await a.reaches("cache_pending_invalidations", 0)
    assert await a.value("k") == b"v2"


async def test_a_full_retry_queue_invalidates_the_namespace(
    world, redis, origin, write, behind_proxy
):
    a, proxy = await behind_proxy(limits={"max_pending_invalidations": 10})
    b = await world.sidecar(redis, origin)
    origin.put("k19", b"v1")
    await b.get_many(["k", "k19"])
    proxy.cut()
    write(b"v2")
    origin.put("k19", b"v2")
    for keys in (["k"], [f"k{number}" for number in range(20)]):
        with fails_with("UNAVAILABLE"):
            await a.invalidate(*keys, tags=["u"])
    assert await a.metric("cache_pending_invalidations") == 3  # The first call's two, and all.
    assert await a.metric("cache_shed_total", cause="pending_invalidations")
    proxy.restore()
    await b.serves("k", b"v2")
    await b.serves("k19", b"v2")
    await a.reaches("cache_tag_marks", 1)


@pytest.mark.parametrize("fault", ["cut", "silence"])
async def test_a_sidecar_that_hears_nothing_stops_serving_within_the_bound(
    world, redis, origin, write, what, behind_proxy, fault
):
    a, (b, proxy) = await world.sidecar(redis, origin), await behind_proxy(delay=0.4, timeout=0.5)
    await b.get("k")
    getattr(proxy, fault)()
    write(b"v2")
    await a.call("Invalidate", **what)
    await outlast(0.4)  # The bound itself.
    assert await b.value("k") == b"v2"
    proxy.restore()
    await b.joined()
    assert await b.value("k") == b"v2"


async def test_a_frozen_sidecar_wakes_up_untrusted(world, redis, origin, write):
    a = await world.sidecar(redis, origin)
    b = await world.sidecar_process(redis, origin, max_invalidation_delay=0.4)
    await b.get("k")
    b.freeze()
    write(b"v2")
    await a.invalidate("k")
    await outlast(0.4)
    reads = asyncio.gather(*(b.value("k") for _ in range(20)))
    await a.get("lets the reads be sent")
    b.thaw()
    assert set(await reads) == {b"v2"}


async def test_an_untrusted_reader_does_not_join_a_load_older_than_the_bound(
    origin, write, behind_proxy
):
    b, proxy = await behind_proxy(delay=0.2)
    proxy.cut()
    gate = origin.hold("k")
    slow = asyncio.create_task(b.get("k"))
    await gate.reached.wait()
    write(b"v2")
    await outlast(0.2)
    assert await b.value("k") == b"v2"
    gate.open()
    await slow
    assert await b.value("k") == b"v2"


async def test_a_short_disconnect_keeps_l1_warm(world, redis, origin, write, what, behind_proxy):
    a, (b, proxy) = await world.sidecar(redis, origin), await behind_proxy(delay=120)
    origin.put("bystander", b"b")
    await b.get_many(["k", "bystander"])
    proxy.cut()
    write(b"v2")
    for number in range(250):  # More than one read of the log.
        await a.invalidate(f"k{number}")
    await a.call("Invalidate", **what)
    proxy.restore()
    await b.serves("k", b"v2")
    assert ((await b.get("bystander")).tier == pb.TIER_L1) == ("all" not in what)


async def test_a_gap_in_the_log_empties_l1_but_not_redis(world, redis, origin, write, behind_proxy):
    a, (b, proxy) = await world.sidecar(redis, origin), await behind_proxy(delay=120)
    origin.put("bystander", b"b")
    await b.get_many(["k", "bystander"])
    await b.get("flushes the fills")
    proxy.cut()
    write(b"v2")
    await a.invalidate(tags=["t"])
    await a.invalidate("another")
    await redis.client.xtrim(LOG, 1, approximate=False)
    proxy.restore()
    await b.serves("k", b"v2")
    await b.joined()
    assert (await b.get("bystander")).tier == pb.TIER_L2


@pytest.mark.parametrize("loss", ["flush", "restart", LOG, MARKS])
async def test_losing_the_log_or_the_marks_revives_nothing(
    world, redis, origin, write, what, behind_proxy, loss
):
    a, (b, proxy) = await world.sidecar(redis, origin), await behind_proxy(delay=120)
    await b.get("k")
    proxy.cut()
    write(b"v2")
    await a.call("Invalidate", **what)
    losses = {"flush": redis.client.flushall, "restart": redis.restart}
    await losses.get(loss, lambda: redis.client.delete(loss))()
    assert await (await world.sidecar(redis, origin)).value("k") == b"v2"
    proxy.restore()
    await b.serves("k", b"v2")
    write(b"v3")
    await a.joined()
    await a.call("Invalidate", **what)
    assert await a.value("k") == b"v3"
    await b.serves("k", b"v3")


@pytest.mark.parametrize("flushed_between", [False, True])
async def test_an_old_snapshot_revives_nothing(world, redis, origin, write, what, flushed_between):
    b = await world.sidecar(redis, origin, max_invalidation_delay=0.4)
    origin.put("bystander", b"b")
    await b.get_many(["k", "bystander"])
    await b.get("flushes the fills")
    await redis.client.save()
    a = await world.sidecar(redis, origin, max_invalidation_delay=0.4)
    if flushed_between:
        await redis.client.flushall()
        await b.reaches("cache_log_break_total", 1)
    write(b"v2")
    await a.call("Invalidate", **what)
    await b.serves("k", b"v2")
    await a.stop()  # Whoever remembers an invalidation restores it, not only its issuer.
    await redis.restart()
    while await b.metric("cache_log_break_total") <= flushed_between:
        assert await b.value("k") == b"v2"
    await b.reaches("cache_pending_invalidations", 0)
    newcomer = await world.sidecar(redis, origin)
    assert [await b.value("k"), await newcomer.value("k")] == [b"v2", b"v2"]
    is_kept = not flushed_between and "all" not in what
    assert ((await newcomer.get("bystander")).tier == pb.TIER_L2) == is_kept


async def test_a_full_redis_fails_no_read_and_takes_invalidations(
    world, redis, origin, write, what
):
    a, b = [await world.sidecar(redis, origin) for _ in range(2)]
    await asyncio.gather(a.get("k"), b.get("k"))
    await redis.client.config_set("maxmemory", 1)
    write(b"v2")
    await a.call("Invalidate", **what)
    assert await a.value("k") == b"v2"
    await b.serves("k", b"v2")


async def test_an_evicting_redis_never_yields_an_old_value(world, origin):
    redis = await world.redis("maxmemory 3mb", "maxmemory-policy allkeys-lru")
    a = await world.sidecar(redis, origin, l1={"max_entries": 1})
    rng, versions = random.Random(3), dict.fromkeys(map(str, range(40)), 0)
    for key in versions:
        origin.put(key, b"0".ljust(100_000), tags=[key])
    for _ in range(200):
        key = rng.choice(list(versions))
        if rng.random() < 0.3:
            versions[key] += 1
            origin.put(key, (b"%d" % versions[key]).ljust(100_000), tags=[key])
            await a.call("Invalidate", **{rng.choice(["keys", "tags"]): [key]})
        assert int(await a.value(key)) == versions[key]
    assert (await redis.client.info("stats"))["evicted_keys"] > 0


async def test_garbage_under_a_value_is_a_miss_and_is_replaced(world, redis, origin, write):
    a, client, rng = await world.sidecar(redis, origin), redis.client, random.Random(4)
    origin.put("other", b"wrong")
    await a.get("other")

    async def flip_a_bit():
        data = bytearray(await client.hget(VALUE, f"1v{origin.schema}"))
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        await client.hset(VALUE, f"1v{origin.schema}", bytes(data))

    async def use_another_format():
        fields = await client.hgetall(VALUE)
        await client.delete(VALUE)
        await client.hset(VALUE, mapping={b"2" + name[1:]: fields[name] for name in fields})

    async def fill_every_field():
        names = [f"1{kind}{origin.schema}" for kind in "mvl"]
        names += ["1floor", "1next", "1held", "1cached", "1mx", "1w"]
        await client.hset(VALUE, mapping={name: rng.randbytes(20) for name in names})

    spoilers = [
        lambda: client.set(VALUE, "a string"),
        lambda: client.copy("pannier:@things:other", VALUE, replace=True),
        lambda: client.hset(VALUE, f"1v{origin.schema}", ""),
        use_another_format,
        fill_every_field,
        *[flip_a_bit] * 20,
    ]
    for spoil in spoilers:
        for _ in range(2):
            reply = await a.get("k", no_admit=True)
        assert (reply.value, reply.tier) == (b"v1", pb.TIER_L2)
        await spoil()
        reply = await a.get("k", no_admit=True)
        assert (reply.value, reply.tier) == (b"v1", pb.TIER_ORIGIN)


@pytest.mark.parametrize(
    "command",
    [
        ("SET", LOG, "x"),
        ("SET", MARKS, "x"),
        ("SET", MEMBERS, "x"),
        ("XADD", LOG, "9999999999999999-0", "x", "y"),
        ("ZADD", MARKS, 5, b"\xff", "inf", "t:things:z"),
    ],
    ids=["log", "marks", "members", "entry", "mark"],
)
async def test_garbage_under_the_fleets_own_keys_is_survived(
    world, redis, origin, write, what, command
):
    a = await world.sidecar(redis, origin, max_invalidation_delay=0.4)
    await a.get("k")
    await redis.client.execute_command(*command)
    b = await world.sidecar(redis, origin)
    await b.get("k")
    write(b"v2")
    await b.call("Invalidate", **what)
    assert await b.value("k") == b"v2"
    await a.serves("k", b"v2")


async def test_reads_stop_waiting_for_a_redis_that_hangs(origin, behind_proxy):
    a, proxy = await behind_proxy(timeout=0.3)
    proxy.silence()
    assert (await a.get("first")).tier == pb.TIER_ORIGIN
    assert await a.metric("cache_redis_connected") == 0
    for number in range(100):
        assert (await a.get(f"k{number}")).tier == pb.TIER_ORIGIN
    proxy.restore()
    await a.joined()
    assert await a.metric("cache_l2_miss_total") == 0


async def test_a_restart_spreads_reconnects_and_keeps_the_origin_within_its_limits(
    world, redis, origin
):
    proxies = [await world.proxy(redis) for _ in range(12)]
    sidecars = [await world.sidecar(p, origin.settings(max_concurrency=2)) for p in proxies]
    origin.delay = 0.01
    for proxy in proxies:
        proxy.cut()
        proxy.connected_at.clear()
    await redis.restart()
    keys = [f"k{number}" for number in range(40)]
    for results in await asyncio.gather(*(sidecar.get_many(keys) for sidecar in sidecars)):
        assert {reply.outcome for reply in results} == {pb.OUTCOME_NOT_FOUND}
    assert origin.most_in_flight <= 24
    for proxy in proxies:
        proxy.restore()
    for sidecar in sidecars:
        await sidecar.joined()
    returns = [proxy.connected_at[-1] for proxy in proxies]
    assert max(returns) - min(returns) > 0.05


async def test_stale_if_disconnected_spares_the_origin_but_not_an_invalidated_value(
    origin, write, what, behind_proxy
):
    a, proxy = await behind_proxy({"stale_if_disconnected": "1h"}, delay=0.2)
    await a.get("k")
    proxy.cut()
    await outlast(0.2)
    reply = await a.get("k")
    assert (reply.value, reply.stale, origin.loads["k"]) == (b"v1", True, 1)
    write(b"v2")
    with fails_with("UNAVAILABLE"):
        await a.call("Invalidate", **what)
    reply = await a.get("k")
    assert (reply.value, reply.stale) == (b"v2", False)


@pytest.mark.parametrize("lost", ["the grant", "the fill"])
async def test_a_lease_that_a_disconnect_orphaned_blocks_nobody(
    world, redis, origin, write, behind_proxy, lost
):
    a, proxy = await behind_proxy({"lease_ttl": "1h"}, timeout=30, delay=120)
    gate = origin.hold("k")
    if lost == "the grant":
        proxy.hold(b"next_lease_at")  # In the script that takes leases.
    reading = asyncio.create_task(a.get("k"))
    await eventually(lambda: redis.client.hexists(VALUE, f"1l{origin.schema}"))
    proxy.cut()
    await a.reaches("cache_redis_connected", 0)
    gate.open()
    await reading
    proxy.restore()
    assert await (await world.sidecar(redis, origin)).value("k") == b"v1"
