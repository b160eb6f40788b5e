"""What a sidecar learns from Redis before it serves: the marks, and the log's last stretch."""

import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.ops.support import reload
from tests.support.waiting import eventually

LOG, MARKS = (f"pannier:{{pannier}}:{name}" for name in ("log", "marks"))


@pytest.fixture(params=["joins", "restarts its view", "adds it", "adds it while cut off"])
def latecomer(request, world, redis):
    """Prepares a sidecar that does not hear of the namespace until the result is awaited."""

    async def prepare(origin):
        if request.param == "joins":
            return lambda: world.sidecar(redis, origin)
        proxy, adds = await world.proxy(redis), request.param.startswith("adds")
        more = {"namespaces": {"other": {}}} if adds else {}
        sidecar = await world.sidecar(proxy, origin, **more)
        if not adds:
            proxy.cut()
            await sidecar.reaches("cache_redis_connected", 0)
            await (await world.sidecar(redis)).invalidate("trimmed before it is heard")
            gap = await redis.client.xrevrange(LOG, count=1)

        async def arrive():
            if request.param == "adds it while cut off":
                proxy.cut()
                await sidecar.reaches("cache_redis_connected", 0)
            if adds:
                await reload(sidecar, proxy, origin)
            else:
                await redis.client.xtrim(LOG, minid=gap[0][0][:-1] + b"1", approximate=False)
            proxy.restore()
            await sidecar.joined()
            return sidecar

        return arrive

    return prepare


async def test_a_minimum_version_outlives_its_eviction(world, redis, origin, latecomer):
    arrive, a = await latecomer(origin), await world.sidecar(redis, origin)
    origin.put("k", b"v1", version=1)
    await a.invalidate("k", min_versions={"k": 2})
    await redis.client.delete("pannier:@things:k")
    b = await arrive()

    await b.get("k")  # The origin still lags.
    origin.put("k", b"v2", version=2)
    assert [await a.value("k"), await b.value("k")] == [b"v2", b"v2"]


async def test_a_hold_off_outlives_its_eviction(world, redis, latecomer):
    arrive, a = await latecomer(None), await world.sidecar(redis)
    await a.invalidate("k")
    await redis.client.delete("pannier:@things:k")
    b = await arrive()

    for key in ("k", "untouched"):
        await b.call("Set", key=key, record=pb.CacheRecord(value=b"old"))
    assert [await a.value("k"), await a.value("untouched")] == [None, b"old"]


async def test_a_minimum_version_is_found_far_back_in_a_long_log(world, redis, origin, monkeypatch):
    monkeypatch.setattr("pannier_sidecar.fleet.log.repair.MIN_REPLAY", 0)
    a = await world.sidecar(redis, origin)
    origin.put("k", b"v1", version=1)
    for turn in range(3):
        await a.invalidate(*(f"{turn}.{number:040}" for number in range(10_000)))
        if turn == 1:
            await a.invalidate("k", min_versions={"k": 2})
    await redis.client.delete("pannier:@things:k")
    b = await world.sidecar(redis, origin)

    await b.get("k")
    origin.put("k", b"v2", version=2)
    assert await b.value("k") == b"v2"


async def test_many_marks_are_read_in_pages(world, redis, origin):
    a = await world.sidecar(redis, origin)
    tags = {"dead": "t0", "also dead": "t49999", "alive": "other"}
    for key, tag in tags.items():
        origin.put(key, b"old", tags=[tag])
    await a.get_many(list(tags))
    for start in range(0, 50_000, 10_000):
        await a.invalidate(tags=[f"t{number}" for number in range(start, start + 10_000)])
    await a.stop()
    before = await redis.calls("zrange")
    b = await world.sidecar(redis, origin)

    assert await redis.calls("zrange") - before > 50
    assert await b.metric("cache_tag_marks") == 50_000
    tiers = [reply.tier for reply in await b.get_many(list(tags))]
    assert tiers == [pb.TIER_ORIGIN, pb.TIER_ORIGIN, pb.TIER_L2]


async def test_a_tag_invalidated_while_an_added_namespace_reads_the_marks(
    world, redis, origin, write
):
    a, proxy = await world.sidecar(redis, origin), await world.proxy(redis)
    more = {"max_invalidation_delay": 120}
    b = await world.sidecar(proxy, namespaces={"other": {}}, **more)
    await a.get("k")
    await redis.has_swept()
    await redis.has_on_roster(b)
    before, replies = await redis.calls("xrevrange"), proxy.hold(b"EVAL")
    reloading = asyncio.create_task(reload(b, proxy, origin, **more))
    await replies.caught.wait()

    async def has_read_the_log():
        return await redis.calls("xrevrange") > before

    await eventually(has_read_the_log)
    write(b"v2")
    position = int((await a.invalidate(tags=["t"])).consistency_token.split(".")[1])
    await eventually(lambda: b.daemon.redis.follower.applied.position == position)
    replies.release()
    await reloading

    assert await b.value("k") == b"v2"


async def test_a_record_that_outlives_its_namespaces_ttl_survives_other_tags(world, redis):
    brief, more = {"ttl": 0.05, "set_hold_off": 0}, {"max_invalidation_delay": 0.2}
    writer, bystander = [await world.sidecar(redis, None, brief, **more) for _ in range(2)]
    record = pb.CacheRecord(value=b"v", tags=["mine"], ttl_ms=3_600_000)
    await writer.call("Set", key="k", record=record)
    await writer.invalidate(tags=["unrelated"])
    await writer.stop()
    marked_at = await redis.client.zscore(MARKS, "t:things:unrelated")

    async def has_beaten_long_after():
        trusted_until = await redis.client.zscore("pannier:{pannier}:members", bystander.member)
        return trusted_until > marked_at / 1000 + 800

    await eventually(has_beaten_long_after)
    newcomer = await world.sidecar(redis, None, brief, **more)
    assert [await bystander.value("k"), await newcomer.value("k")] == [b"v", b"v"]
