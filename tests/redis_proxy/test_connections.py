"""Slow and huge clients, reloads and stops."""

import asyncio

import pytest
from structlog.testing import capture_logs

from pannier_sidecar.config.settings import Settings
from tests.support.resp import pack, start_proxy, string
from tests.support.waiting import eventually

VALUE = bytes(100_000)


async def count_of(redis, clients):
    return (await redis.client.info("clients"))[clients]


async def test_a_value_past_every_limit_streams_both_ways(world, redis, connect):
    client, value = await connect(await start_proxy(world, redis)), bytes(range(256)) * (1 << 17)
    assert await client.pipeline(("SET", "key", value), ("GET", "key")) == [
        b"+OK\r\n",
        string(value),
    ]
    assert await client.call("GET", "key") == string(value)


async def test_replies_that_a_client_does_not_read_stay_in_redis(world, redis, connect):
    sidecar = await start_proxy(world, redis)
    slow = await connect(sidecar, ("SET", "key", VALUE), ("PING",))
    await slow.call("GET", "key")
    slow.writer.write(pack("GET", "key") * 1000)

    async def is_held_by_redis():
        return sum(int(each["omem"]) for each in await redis.client.client_list()) > 50_000_000

    await eventually(is_held_by_redis)
    await sidecar.call("Set", key="key", record={"value": b"other"})
    assert await sidecar.value("key") == b"other"
    assert await (await connect(sidecar)).call("GET", "key") == string(VALUE)
    for _ in range(1000):
        assert await slow.reply() == string(VALUE)


async def test_clients_that_read_nothing_are_dropped_past_the_bound(
    world, redis, connect, monkeypatch
):
    monkeypatch.setattr("pannier_sidecar.redis_proxy.client.SHORT_BYTES", 100_000)
    sidecar = await start_proxy(world, redis)
    bystander = await connect(sidecar, ("SET", "key", VALUE))
    with capture_logs() as logs:
        for _ in range(8):
            (await connect(sidecar)).writer.write(pack("GET", "key") * 300)
        await eventually(lambda: logs)
    assert logs[0]["event"] == "dropped a Redis client that reads no replies"
    assert await bystander.call("GET", "key") == string(VALUE)


async def test_a_client_is_read_no_faster_than_redis_takes_its_commands(world, redis, connect):
    client = await connect(await start_proxy(world, redis), ("PING",))
    redis.freeze()
    client.writer.write(pack("SET", "key", VALUE) * 600)
    unsent = client.writer.transport.get_write_buffer_size
    while (before := unsent()) and await asyncio.sleep(0.1, True) and unsent() < before:
        pass
    assert unsent() > 30_000_000
    redis.thaw()
    assert {await client.reply() for _ in range(600)} == {b"+OK\r\n"}


async def test_a_connection_past_the_limit_is_told_why(world, redis, connect):
    sidecar = await start_proxy(world, redis, max_connections=1)
    await sidecar.reaches("cache_proxy_connections", 0)
    first = await connect(sidecar, ("PING",))
    assert b"redis_proxy.max_connections" in await (await connect(sidecar)).call("PING")
    assert await first.call("PING") == b"+PONG\r\n"


@pytest.mark.parametrize(
    "sent",
    [pack("BLPOP", "list", 0), pack("WAIT", 1, 0), pack("SET", "key", VALUE * 9)[:-9], b"*2\r"],
    ids=["blocked", "waiting", "in a long command", "in a line"],
)
async def test_a_client_that_leaves_is_gone_from_redis(world, redis, connect, sent):
    sidecar = await start_proxy(world, redis)
    client = await connect(sidecar, ("CLIENT", "SETNAME", "leaver"))
    client.writer.write(sent)
    client.writer.close()
    await sidecar.reaches("cache_proxy_connections", 0)

    async def is_gone():
        return all(each["name"] != "leaver" for each in await redis.client.client_list())

    await eventually(is_gone)


async def test_a_reload_changes_the_prefixes_and_closes_no_connection(world, redis, connect):
    sidecar = await start_proxy(world, redis, [])
    client = await connect(sidecar, ("SET", "p:1", "value"))

    async def passes(read):
        before = await redis.calls(read.lower())
        assert (await client.call(read, "p:1")).endswith(string("value"))
        return await redis.calls(read.lower()) > before

    async def hits():
        return not (await passes("GET") or await passes("MGET"))

    for cache in ["p:"], ["q:"]:
        wanted = sidecar.daemon.settings
        proxy = wanted.redis_proxy.model_copy(update={"cache": cache})
        await sidecar.daemon.reload(Settings.model_copy(wanted, update={"redis_proxy": proxy}))
        if cache == ["p:"]:
            await eventually(hits, within=10)
    assert await passes("GET") and await passes("GET")


@pytest.mark.parametrize("write", [pack("INCR", "count"), b"INCR count\r\n"])
async def test_a_stop_delivers_replies_and_closes_the_rest(world, redis, connect, write):
    sidecar = await start_proxy(world, redis, process=True, more={"shutdown_grace": 20})
    idle, writing, blocked = [await connect(sidecar, ("PING",)) for _ in range(3)]
    subscribed = await connect(sidecar, ("SUBSCRIBE", "channel"))
    blocked.send("BLPOP", "list", 0)
    await eventually(lambda: count_of(redis, "blocked_clients"))
    redis.freeze()
    writing.writer.write(write)
    await sidecar.ops("/healthz")
    sidecar.process.terminate()
    assert [await each.rest() for each in (idle, blocked, subscribed)] == [b""] * 3
    redis.thaw()
    assert await writing.rest() == b":1\r\n"
    assert await sidecar.terminate() == 0
    assert await redis.client.get("count") == b"1"


async def test_a_stop_waits_no_longer_than_its_grace(world, redis, connect):
    link = await world.proxy(redis)
    sidecar = await start_proxy(world, link, more={"shutdown_grace": 0.2})
    client, hold = await connect(sidecar), link.hold(b"INCR")
    client.send("INCR", "count")
    await hold.caught.wait()
    await sidecar.stop()
    assert await client.rest() == b""
    assert await redis.calls("incr") == 1
