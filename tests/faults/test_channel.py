import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.waiting import eventually

CHANNEL = {"channel": "changes"}
RELAY = "pannier:{pannier}:relay:things:changes"


async def assert_only_k_reloads(sidecar, origin):
    await sidecar.serves("k", b"v2")
    assert (await sidecar.get("bystander")).tier == pb.TIER_L1
    assert origin.loads["bystander"] == 1


async def test_a_publish_clears_redis_and_every_l1(world, redis, origin, write):
    settings = {**CHANNEL, "channel_key_prefix": "link:"}
    a = await world.sidecar(redis, origin, settings)
    await a.get("waits for its start")
    b = await world.sidecar(redis, origin, settings)
    origin.put("bystander", b"b")
    for sidecar in (a, b):
        await sidecar.get_many(["k", "bystander"])
    write(b"v2")
    for message in ("bystander", "link:", b"link:\xff", "link:" + "x" * 2000, "link:k"):
        await redis.client.publish("changes", message)
    for sidecar in (a, b):
        await assert_only_k_reloads(sidecar, origin)
    assert await b.metric("cache_invalidation_total", source="pubsub") == 1


@pytest.mark.parametrize("fate", ["kill", "freeze"])
async def test_a_successor_replays_what_the_relay_never_logged(world, redis, origin, write, fate):
    relay = await world.sidecar_process(redis, origin, CHANNEL)
    await relay.get("waits for its start")
    b = await world.sidecar(redis, origin, CHANNEL)
    origin.put("bystander", b"b")
    await b.get_many(["k", "bystander"])
    seen = set()

    async def has_heard_a_checkpoint():
        seen.add(await redis.client.get(RELAY))
        return len(seen) > 3

    await eventually(has_heard_a_checkpoint)
    getattr(relay, fate)()
    write(b"v2")
    await redis.client.publish("changes", "k")
    await assert_only_k_reloads(b, origin)


async def test_a_rolling_deploy_loses_no_message_and_empties_nothing(world, redis, origin, write):
    origin.put("bystander", b"b")
    old = await world.sidecar(redis, origin, CHANNEL)
    await old.get("bystander")
    for turn in range(4):
        new = await world.sidecar(redis, origin, CHANNEL)
        await new.get("k")
        stopping = asyncio.create_task(old.stop())
        write(b"%d" % turn)
        await asyncio.sleep(turn / 1000)
        await redis.client.publish("changes", "k")
        await stopping
        await new.serves("k", b"%d" % turn)
        await new.get("bystander")
        old = new
    assert origin.loads["bystander"] == 1


async def test_a_message_that_nobody_heard_invalidates_the_namespace(origin, write, behind_proxy):
    a, proxy = await behind_proxy(CHANNEL)
    await a.get("k")
    proxy.cut()
    write(b"v2")
    proxy.restore()
    await a.reaches("cache_invalidation_total", 2, source="pubsub")
    assert await a.value("k") == b"v2"


async def test_a_lone_successor_does_not_serve_what_was_published_before_it(
    world, redis, origin, write
):
    a = await world.sidecar(redis, origin, CHANNEL)
    await a.get("k")
    await a.stop()
    write(b"v2")
    assert await redis.client.publish("changes", "k") == 0
    await (await world.sidecar(redis, origin, CHANNEL)).serves("k", b"v2")


async def test_a_channel_that_nobody_may_hear_keeps_nothing_cached(world, redis, origin, write):
    await redis.client.execute_command("ACL SETUSER deaf on >secret ~* +@all &pannier:*")
    login = {"url": redis.url, "username": "deaf", "password": "secret"}
    a = await world.sidecar(login, origin, CHANNEL, max_invalidation_delay=0.4)
    for value in (b"v1", b"v2", b"v3"):
        write(value)
        await a.serves("k", value)
