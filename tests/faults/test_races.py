"""Loads against invalidations, on a healthy Redis."""

import asyncio
import random

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.waiting import eventually


async def test_an_invalidation_reaches_every_tier_and_spares_the_rest(
    world, redis, origin, write, what
):
    namespaces = {name: {"origin": origin.settings()} for name in ("things", "others")}
    a, b = [await world.sidecar(redis, namespaces=namespaces) for _ in range(2)]
    origin.put("bystander", b"b", tags=["u"])
    for sidecar in (a, b):
        await sidecar.get_many(["k", "bystander"])
    await b.get("k", namespace="others")
    write(b"v2")
    await a.call("Invalidate", **what)
    assert await a.value("k") == b"v2"
    await b.serves("k", b"v2")
    assert ((await b.get("bystander")).tier == pb.TIER_L1) == ("all" not in what)
    assert (await b.get("k", namespace="others")).tier == pb.TIER_L1
    assert origin.loads["k"] == 3


@pytest.mark.parametrize("issuer", ["alone", "same", "other"])
async def test_a_slow_load_cannot_undo_an_invalidation(world, redis, origin, write, what, issuer):
    fleet = None if issuer == "alone" else redis
    a = await world.sidecar(fleet, origin)
    b = await world.sidecar(fleet, origin) if fleet else a
    gate = origin.hold("k")
    slow = asyncio.create_task(a.get("k"))
    await gate.reached.wait()
    write(b"v2")
    await (b if issuer == "other" else a).call("Invalidate", **what)
    await a.reaches("cache_invalidation_total", 1, source="api")
    later = asyncio.create_task(a.value("k"))
    await a.reaches("cache_l1_miss_total", 2)
    gate.open()
    await slow
    assert await later == b"v2"
    assert [await a.value("k"), await b.value("k")] == [b"v2", b"v2"]
    if fleet:
        newcomer = await (await world.sidecar(fleet, origin)).get("k")
        assert (newcomer.value, newcomer.tier) == (b"v2", pb.TIER_L2)


async def test_a_load_that_ends_before_the_log_arrives_is_undone(
    world, redis, origin, write, what, behind_proxy
):
    a, proxy = await behind_proxy(timeout=30, delay=120)
    b = await world.sidecar(redis, origin)
    log = proxy.hold(b"XREAD")
    gate = origin.hold("k")
    slow = asyncio.create_task(a.get("k"))
    await gate.reached.wait()
    write(b"v2")
    await b.call("Invalidate", **what)
    gate.open()
    assert (await slow).value == b"v1"
    assert await b.value("k") == b"v2"
    log.release()
    await a.serves("k", b"v2")


async def test_a_late_log_never_shows_the_issuer_an_old_value(origin, write, what, behind_proxy):
    a, proxy = await behind_proxy({"min_reload_interval": 0}, timeout=30)
    proxy.hold(b"XREAD")
    for number in range(1000 if "keys" in what else 100):
        write(b"%d" % number)
        await a.call("Invalidate", **what)
        assert await a.value("k") == b"%d" % number


async def test_a_read_during_an_invalidation_does_not_bring_the_old_value_back(
    origin, write, what, behind_proxy
):
    a, proxy = await behind_proxy(timeout=30, delay=120)
    await a.invalidate("marks the writer's connection")
    await a.get("k")
    write(b"v2")
    held = proxy.hold(b"marks the writer", requests=True)
    invalidating = asyncio.create_task(a.call("Invalidate", **what))
    await held.caught.wait()
    reading = asyncio.create_task(a.value("k"))
    await a.reaches("cache_l1_miss_total", 2)
    held.release()
    await invalidating
    assert [await reading, await a.value("k")] == [b"v2", b"v2"]


async def test_an_entry_that_arrives_twice_revives_nothing(origin, write, what, behind_proxy):
    (a, _), (b, proxy) = await behind_proxy(), await behind_proxy(timeout=30)
    await b.get("k")
    log = proxy.hold(b"XREAD")
    write(b"v2")
    await a.call("Invalidate", **what)
    await b.serves("k", b"v2")  # A heartbeat brought the entry.
    log.release()
    await a.invalidate("another", wait_for_fleet=True)
    reply = await b.get("k")
    assert (reply.value, reply.tier) == (b"v2", pb.TIER_L1)


async def test_a_new_sidecar_on_a_slow_redis_knows_the_marks(world, redis, origin, write, what):
    a = await world.sidecar(redis, origin)
    await a.get("k")
    write(b"v2")
    await a.call("Invalidate", **what)
    proxy = await world.proxy(redis)
    proxy.delay = 0.05
    b = await world.sidecar(proxy, origin, join=False)
    assert await b.value("k") == b"v2"
    assert (await a.get("k")).tier == pb.TIER_L2  # So B did not go around Redis.


@pytest.mark.parametrize("seed", range(3))
async def test_no_entry_survives_fills_racing_tag_invalidations(world, redis, origin, seed):
    rng = random.Random(seed)
    sidecars = [await world.sidecar(redis, origin) for _ in range(3)]
    keys = [f"k{number}" for number in range(20)]

    def write(version):
        for key in keys:
            origin.put(key, b"%d" % version, tags=["t"])

    async def read():
        for _ in range(30):
            await rng.choice(sidecars).get_many(rng.sample(keys, 5))

    write(0)
    readers = asyncio.gather(*(read() for _ in range(5)))
    version = 0
    while not readers.done():
        write(version := version + 1)
        issuer = rng.choice(sidecars)
        await issuer.invalidate(tags=["t"])
        assert await issuer.value(rng.choice(keys)) == b"%d" % version
    await readers
    write(version := version + 1)
    token = (await sidecars[0].invalidate(tags=["t"])).consistency_token
    for sidecar in sidecars:
        results = await sidecar.get_many(keys, consistency_token=token)
        assert {reply.value for reply in results} == {b"%d" % version}


async def test_the_settings_tags_cover_missing_keys_too(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin, {"key": "{tenant}/{sku}", "tags": ["t:{tenant}"]})
    await a.get_many(["x/1", "y/1"])
    origin.put("x/1", b"new")
    await a.invalidate(tags=["t:x"])
    assert [r.tier for r in await a.get_many(["x/1", "y/1"])] == [pb.TIER_ORIGIN, pb.TIER_L1]


async def test_a_lagging_origin_is_not_cached_below_the_minimum_version(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin)
    origin.put("k", b"v1", version=2**64 - 2)
    await a.invalidate("k", min_versions={"k": 2**64 - 1})
    await a.invalidate("k")  # It must not lift the floor.
    b = await world.sidecar(maybe_redis, origin) if maybe_redis else a
    for sidecar in (a, b, a, b):
        assert (await sidecar.get("k")).tier == pb.TIER_ORIGIN
    origin.put("k", b"v2", version=2**64 - 1)
    assert [await b.value("k"), await a.value("k")] == [b"v2", b"v2"]
    assert origin.loads["k"] == 5


async def test_schema_versions_share_invalidations_but_never_values(
    world, redis, origin, write, what
):
    old, new = [await world.sidecar(redis, origin, {"schema_version": v}) for v in (1, 2)]
    await old.get("k")
    write(b"new shape")
    assert await new.value("k") == b"new shape"
    another_old = await (await world.sidecar(redis, origin, {"schema_version": 1})).get("k")
    assert (another_old.value, another_old.tier) == (b"v1", pb.TIER_L2)
    write(b"v2")
    await new.call("Invalidate", **what)
    await old.serves("k", b"v2")


async def test_fleets_with_different_prefixes_share_nothing(world, redis, origin, write):
    a, b = [await world.sidecar({"url": redis.url, "key_prefix": p}, origin) for p in ("a", "a:b")]
    assert [(await sidecar.get("k")).tier for sidecar in (a, b)] == [pb.TIER_ORIGIN] * 2
    await a.invalidate(all=True)
    await b.invalidate("catches up with its own log")
    assert (await b.get("k")).tier == pb.TIER_L1
    assert all(key.startswith(b"a:") for key in await redis.client.keys())


async def test_bookkeeping_returns_to_its_baseline(world, redis, origin):
    fleet = {"url": redis.url, "log_retention": 0.2}
    brief = {"ttl": 0.2, "negative_ttl": 0.2, "min_version_ttl": 0.2, "lease_ttl": 1}
    a = await world.sidecar(fleet, origin, brief, max_invalidation_delay=0.4)
    await redis.has_on_roster(a)
    baseline = set(await redis.client.keys()) - {b"pannier:{pannier}:role:sweep"}
    for turn in range(10):
        keys = [f"k{turn}.{number}" for number in range(100)]
        await a.get_many(keys)
        await a.invalidate(*keys[:50], tags=keys, min_versions=dict.fromkeys(keys[:50], 2))

    async def is_back():
        return (
            set(await redis.client.keys()) == baseline
            and await redis.client.xlen("pannier:{pannier}:log") == 1
            and await redis.client.zcard("pannier:{pannier}:marks") == 4  # Epoch, floor, sweeps.
            and not await a.metric("cache_tag_marks") + await a.metric("cache_l1_entries")
        )

    await eventually(is_back)


async def test_forgotten_tag_marks_revive_nothing(world, redis, origin, write):
    limits = {"max_tag_marks": 10}
    a, b = [await world.sidecar(redis, origin, limits=limits) for _ in range(2)]
    await redis.has_swept()
    origin.put("untagged", b"u")
    await b.get_many(["k", "untagged"])
    write(b"v2")
    await a.invalidate(tags=["t"])
    token = (await a.invalidate(tags=[f"t{number}" for number in range(50)])).consistency_token
    assert await redis.client.zcount("pannier:{pannier}:marks", "(0", "+inf") == 10
    newcomer = await world.sidecar(redis, origin, limits=limits)
    assert await newcomer.value("k") == b"v2"
    assert await b.value("k", consistency_token=token) == b"v2"
    assert await b.metric("cache_tag_marks") == 10
    assert origin.loads["untagged"] == 1


async def test_a_newcomer_that_loads_with_no_lease_keeps_the_minimum_version(world, redis, origin):
    a = await world.sidecar(redis, origin)
    origin.put("k", b"v1", version=1)
    await a.invalidate("k", min_versions={"k": 2})
    b, gate = await world.sidecar(redis, origin), origin.hold("k")
    loading = asyncio.create_task(a.get("k"))
    await gate.reached.wait()
    waiting = asyncio.create_task(b.get("k"))
    await redis.has_waiter(b, "k")
    gate.open()
    await asyncio.gather(loading, waiting)
    origin.put("k", b"v2", version=2)
    assert await b.value("k") == b"v2"
