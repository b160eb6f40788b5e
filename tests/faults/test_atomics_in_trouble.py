"""An atomic operation is carried out once or not at all, whatever happens to Redis."""

import asyncio

from tests.api.test_atomics import add, count, put, settled
from tests.support.statuses import fails_with

COUNTER = "pannier:@things:n"


async def test_they_fail_while_redis_is_away_and_change_nothing_later(world, redis):
    proxy = await world.proxy(redis)
    pod = await world.sidecar(proxy)
    await count(pod, "n")
    proxy.cut()
    await pod.reaches("cache_redis_connected", 0)
    calls = count(pod, "n"), add(pod, "n"), pod.call("Touch", key="n"), pod.call("Delete", key="n")
    for call in calls:
        with fails_with("UNAVAILABLE", "was not carried out"):
            await call
    proxy.restore()
    await pod.joined()
    assert await count(pod, "n") == 2


async def test_an_increment_whose_reply_is_lost_counts_once_everywhere(world, redis):
    proxy = await world.proxy(redis)
    pod, other = await world.sidecar(proxy), await world.sidecar(redis)
    await count(pod, "n")
    assert await pod.value("n") == await other.value("n") == b"1"
    reply = proxy.hold(b"increment")
    counting = asyncio.ensure_future(count(pod, "n"))
    await reply.caught.wait()
    await other.serves("n", b"2")
    proxy.cut()
    with fails_with("UNAVAILABLE", "may have been carried out"):
        await counting
    proxy.restore()
    await pod.serves("n", b"2")
    await pod.daemon.redis.writer.drain()
    assert await count(pod, "n") == 3


async def test_invalidations_that_await_a_retry_go_before_the_truth(world, redis):
    proxy = await world.proxy(redis)
    pod = await world.sidecar(proxy)
    writer = pod.daemon.redis.writer
    writer._plan_retry = lambda at_once: None  # Their turn comes after the Set's.
    for what in ({"keys": ["session"]}, {"all": True}):
        proxy.cut()
        with fails_with("UNAVAILABLE"):
            await pod.call("Invalidate", **what)
        proxy.restore()
        await pod.joined()
        assert (await put(pod, "session", b"logged in")).applied
        await writer.drain()
        assert await settled(pod, "session") == b"logged in"


async def test_a_full_redis_takes_only_deletes(world, redis):
    pod = await world.sidecar(redis)
    await count(pod, "n")
    await put(pod, "session", b"old")
    await redis.client.config_set("maxmemory-policy", "noeviction")
    await redis.client.config_set("maxmemory", 1)
    for call in (count(pod, "n"), add(pod, "k"), put(pod, "session", b"new")):
        with fails_with("RESOURCE_EXHAUSTED", "Redis is full"):
            await call
    assert [await pod.value("n"), await pod.value("session")] == [b"1", b"old"]
    assert (await pod.call("Delete", key="n")).existed


async def test_a_value_of_an_ended_epoch_is_absent(world, redis):
    pod = await world.sidecar(redis)
    await count(pod, "n", 41)
    await redis.client.delete("pannier:{pannier}:log")
    assert [await count(pod, "n"), await count(pod, "n")] == [1, 2]
    assert await pod.value("n") == b"2"


async def test_a_damaged_counter_is_absent_and_is_never_signed_again(world, redis):
    pod = await world.sidecar(redis)
    await count(pod, "n", 41)
    record = await redis.client.hget(COUNTER, "1v")
    for damaged in (record[:-1] + b"7", record[:20], record[:34] + b"\xff\xff41"):
        await redis.client.hset(COUNTER, "1v", damaged)
        assert await count(pod, "n") == 1
    await redis.client.set(COUNTER, "not a hash")
    assert await count(pod, "n") == 1


async def test_a_damaged_value_blocks_no_add(world, redis):
    pod = await world.sidecar(redis)
    await add(pod, "n", b"a lock's holder, in more bytes than a counter has")
    damaged = (await redis.client.hget(COUNTER, "1v"))[:-1] + b"!"
    await redis.client.hset(COUNTER, "1v", damaged)
    assert not (await pod.call("Touch", key="n")).existed
    assert not (await pod.call("Increment", key="n", delta=1)).existed
    assert await add(pod, "n")
    await redis.client.hset(COUNTER, "1v", damaged)
    assert not (await pod.call("Delete", key="n")).existed
