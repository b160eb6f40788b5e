"""What L1 answers, and what ends a copy."""

import pytest

from tests.support.resp import start_proxy, string
from tests.support.topologies import Sentinel
from tests.support.waiting import eventually, outlast

OLD, NEW, NULL = string("old"), string("new"), b"$-1\r\n"
# Only the tracking connection sends this.
TRACKING = b"TRACKING"
LONG_DELAY = {"max_invalidation_delay": 60}


async def comes_to_give(client, key, reply):
    async def gives():
        return await client.call("GET", key) == reply

    await eventually(gives)


@pytest.mark.parametrize(("protocol", "null"), [(2, NULL), (3, b"_\r\n")])
async def test_values_and_absences_are_read_once(world, redis, connect, protocol, null):
    values = {b"p:text": b"old", b"p:empty": b"", b"p:\xff\r\n\0": bytes(range(256)) * 400}
    await redis.client.mset(values)
    sidecar = await start_proxy(world, redis, ["p:"])
    client, mgets = await connect(sidecar, ("HELLO", protocol)), await redis.calls("mget")
    expected = [*map(string, values.values()), null]
    for _ in range(3):
        assert [await client.call("get", key) for key in (*values, "p:absent")] == expected
        assert await client.call("MGET", *values, "p:absent") == b"*4\r\n" + b"".join(expected)
    assert (await redis.calls("get"), await redis.calls("mget")) == (4, mgets)
    assert await sidecar.metric("cache_proxy_read_total", prefix="p:") == 24
    assert await sidecar.metric("cache_proxy_miss_total", prefix="p:") == 4


@pytest.mark.parametrize("cache", [[], ["p:"]])
async def test_other_keys_pass_through(world, redis, connect, cache):
    client = await connect(await start_proxy(world, redis, cache))
    for value in "old", "new":
        await redis.client.set("other", value)
        assert await client.call("GET", "other") == string(value)
        assert await client.call("MGET", "p:1", "other") == b"*2\r\n" + NULL + string(value)
    assert await redis.calls("get") == 2


async def test_what_l1_cannot_hold_is_left_to_redis(world, redis, connect):
    await redis.client.rpush("list", "item")
    await redis.client.mset({"large": bytes(2000), "huge": bytes(300_000), "k" * 2000: "old"})
    sidecar = await start_proxy(world, redis, more={"limits": {"max_value_bytes": 1000}})
    client, straight = await connect(sidecar), await connect(redis)
    reads = [("GET", key) for key in ("list", "large", "huge", "k" * 2000)]
    for read in 2 * [*reads, ("MGET", "list", "absent"), ("GET",), ("GET", "a", "b"), ("MGET",)]:
        assert await client.call(*read) == await straight.call(*read)


async def test_simultaneous_misses_share_a_read(world, redis, connect):
    await redis.client.set("key", "old")
    link = await world.proxy(redis)
    sidecar = await start_proxy(world, link, more=LONG_DELAY)
    clients = [await connect(sidecar, ("PING",)) for _ in range(20)]
    hold = link.hold(TRACKING)
    for client in clients:
        client.send("GET", "key")
    await hold.caught.wait()
    await sidecar.ops("/healthz")
    hold.release()
    assert [await client.reply() for client in clients] == [OLD] * 20
    assert await redis.calls("get") == 1


async def test_copies_share_l1s_budget(world, redis, connect):
    await redis.client.mset({f"key:{n}": bytes(4000) for n in range(1000)})
    sidecar = await start_proxy(world, redis, more={"l1": {"max_bytes": "1MiB"}})
    client = await connect(sidecar)
    for n in range(1000):
        assert await client.call("GET", f"key:{n}") == string(bytes(4000))
    assert 2**19 < await sidecar.metric("cache_l1_memory_bytes") <= 2**20


@pytest.mark.parametrize(
    ("write", "after"),
    [
        (("SET", "key", "new"), NEW),
        (("DEL", "key"), NULL),
        (("PEXPIRE", "key", 1), NULL),
        (("EVAL", "return redis.call('set', 'key', 'new')", 0), NEW),
        (("FLUSHDB",), NULL),
        (("FLUSHALL", "ASYNC"), NULL),
    ],
)
async def test_a_write_straight_to_redis_ends_a_copy(world, redis, connect, write, after):
    client = await connect(await start_proxy(world, redis), ("SET", "key", "old"), ("PING",))
    assert await client.call("GET", "key") == OLD
    await redis.client.execute_command(*write)
    await comes_to_give(client, "key", after)


WRITES = {
    "set": [("SET", "key", "new")],
    "lower case": [("set", "key", "new")],
    "mset": [("MSET", "other", "x", "key", "new")],
    "rename": [("SET", "other", "new"), ("RENAME", "other", "key")],
    "transaction": [("MULTI",), ("SET", "key", "new"), ("EXEC",)],
    "swapdb": [("SELECT", 1), ("SET", "key", "new"), ("SWAPDB", 0, 1)],
    "swapdb in a transaction": [
        *[("MULTI",), ("SELECT", 1), ("SET", "key", "new"), ("SWAPDB", 0, 1), ("EXEC",)]
    ],
    "from another database": [
        ("SELECT", 1),
        ("SET", "key", "new"),
        ("COPY", "key", "key", "DB", 0, "REPLACE"),
    ],
}
SCRIPT = ("EVAL", "return redis.call('set', 'key', 'new')", 0)
UNKNOWN_WRITES = {
    "script": [SCRIPT],
    "script in a transaction": [("MULTI",), SCRIPT, ("EXEC",)],
    "long command": [("MSET", "other", bytes(1 << 20), "key", "new")],
    "swapdb after a long pipeline": [
        *[("SELECT", 1), ("SET", "key", "new"), ("BLPOP", "none", 0.05)],
        *[("SWAPDB", 0, 1)] * 2001,
    ],
    "after replies were off": [("CLIENT", "REPLY", "ON"), ("SET", "key", "new")],
    "end of a long pipeline": [*[("SET", "x" * 500, "")] * 5000, ("SET", "key", "new")],
}


@pytest.mark.parametrize("name", WRITES | UNKNOWN_WRITES)
@pytest.mark.parametrize("is_filling", [False, True], ids=["copy", "fill"])
async def test_a_write_holds_once_it_has_returned(world, redis, connect, name, is_filling):
    """Redis's report of the write is held back until the later read has been taken."""
    await redis.client.set("key", "old")
    link = await world.proxy(redis)
    sidecar = await start_proxy(world, link, more=LONG_DELAY)
    early, writer, late = [await connect(sidecar, ("PING",)) for _ in range(3)]
    if not is_filling:
        assert await early.call("GET", "key") == OLD
    hold = link.hold(TRACKING)
    if is_filling:
        early.send("GET", "key")
        await hold.caught.wait()
    await writer.pipeline(*(WRITES | UNKNOWN_WRITES)[name])
    late.send("GET", "key")
    await sidecar.ops("/healthz")
    hold.release()
    assert await late.reply() == NEW
    assert await late.call("GET", "key") == NEW


async def test_an_inline_swapdb_ends_the_copies(world, redis, connect):
    sidecar = await start_proxy(world, redis)
    reader, writer = await connect(sidecar, ("SET", "key", "old")), await connect(sidecar)
    assert await reader.call("GET", "key") == OLD
    writer.writer.write(b"SWAPDB 0 1\r\n")
    assert await writer.reply() == b"+OK\r\n"
    assert await reader.call("GET", "key") == NULL


async def test_a_pipeline_reads_in_its_order(world, redis, connect):
    client = await connect(await start_proxy(world, redis), ("SET", "key", "old"))
    get = "GET", "key"
    replies = await client.pipeline(get, ("SET", "key", "new"), get, ("DEL", "key"), get)
    assert replies == [OLD, b"+OK\r\n", NEW, b":1\r\n", NULL]


async def test_a_copy_does_not_outlive_its_ttl(world, connect):
    redis = await world.redis("enable-debug-command yes")
    await redis.client.execute_command("DEBUG", "SET-ACTIVE-EXPIRE", 0)
    client = await connect(await start_proxy(world, redis))
    await redis.client.set("key", "old", px=2000)
    assert [await client.call("GET", "key") for _ in range(2)] == [OLD, OLD]
    assert await redis.calls("get") == 1
    await outlast(await redis.client.pttl("key") / 1000)
    assert await client.call("GET", "key") == NULL


async def test_what_redis_does_not_announce_lasts_only_a_copys_life(
    world, redis, connect, monkeypatch
):
    monkeypatch.setattr("pannier_sidecar.redis_proxy.copies.LONGEST_LIFE", 0.3)
    client = await connect(await start_proxy(world, redis), ("SET", "key", "old"))
    assert await client.call("GET", "key") == OLD
    await redis.client.swapdb(0, 1)
    await outlast(0.3)
    assert await client.call("GET", "key") == NULL


async def test_a_silent_link_hides_a_write_for_no_longer_than_the_delay(world, redis, connect):
    link = await world.proxy(redis)
    sidecar = await start_proxy(world, link, more={"max_invalidation_delay": 0.3})
    client = await connect(sidecar, ("SET", "key", "old"))
    assert await client.call("GET", "key") == OLD
    hold = link.hold(TRACKING)
    await redis.client.set("key", "new")
    await outlast(0.3)
    assert await client.call("GET", "key") == NEW
    assert await sidecar.metric("cache_proxy_trusted") == 0
    hold.release()
    await sidecar.reaches("cache_proxy_trusted", 1)
    assert await client.call("GET", "key") == NEW


async def test_a_read_that_waits_on_a_silent_link_goes_to_redis(world, redis, connect):
    link = await world.proxy(redis)
    sidecar = await start_proxy(world, link, timeout=0.3)
    client = await connect(sidecar, ("SET", "key", "old"))
    link.hold(TRACKING)
    assert await client.call("GET", "key") == OLD


async def test_a_restart_closes_connections_and_ends_every_copy(world, redis, connect):
    sidecar = await start_proxy(world, redis)
    client = await connect(sidecar, ("SET", "key", "old"))
    assert await client.call("GET", "key") == OLD
    redis.kill()
    assert await client.rest() == b""
    assert await (await connect(sidecar)).rest() == b""
    await redis.start()
    await sidecar.reaches("cache_proxy_trusted", 1)
    client = await connect(sidecar)
    assert [await client.call("GET", "key") for _ in range(2)] == [NULL, NULL]
    assert await redis.calls("get") == 1


async def test_clients_follow_a_sentinel_failover(world, connect):
    site = await Sentinel(world, acl="~* +@all").start(sentinels=1)
    sidecar = await start_proxy(world, site.settings("a"))
    login = "AUTH", "a", site.settings("a")["sentinel"]["password"]
    client = await connect(sidecar, login, ("SET", "key", "old"))
    assert await client.call("GET", "key") == OLD
    await site.promote_replica(site.primary())
    await site.primary().ask("SET", "key", "new")
    assert await client.rest() == b""
    await sidecar.reaches("cache_proxy_trusted", 1)
    client = await connect(sidecar, login)
    assert [await client.call("GET", "key") for _ in range(3)] == [NEW] * 3
    assert await site.primary().calls("get") == 1


async def test_a_client_that_finds_the_new_primary_first_ends_the_old_copies(world, connect):
    site = await Sentinel(world, acl="~* +@all").start(sentinels=1)
    sidecar = await start_proxy(world, site.settings("a"), more={"max_invalidation_delay": 200})
    login = "AUTH", "a", site.settings("a")["sentinel"]["password"]
    reader = await connect(sidecar, login, ("SET", "key", "old"))
    assert await reader.call("GET", "key") == OLD
    await site.promote_replica(site.primary())
    writer = await connect(sidecar, login, ("SET", "key", "new"))
    assert await writer.call("GET", "key") == NEW
    reader.send("GET", "key")
    assert await reader.rest() == b""


async def test_keys_that_l1_answers_stay_warm(world, redis, connect):
    client = await connect(await start_proxy(world, redis))
    await client.pipeline(("MSET", "hot", "old", "cold", "old"), ("PING",))
    await client.pipeline(("GET", "hot"), ("GET", "cold"))

    async def only_the_read_key_is_warm():
        assert await client.call("GET", "hot") == OLD
        hot, cold = [await redis.client.object("idletime", key) for key in ("hot", "cold")]
        return cold >= hot + 2

    await eventually(only_the_read_key_is_warm)
    assert await redis.calls("get") == 2
