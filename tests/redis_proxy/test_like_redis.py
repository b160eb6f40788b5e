"""Plays the same bytes through the port and straight on another Redis, and compares the replies."""

import asyncio
from random import Random

import pytest

from tests.support.resp import pack, start_proxy, string

KEYS = [b"a", b"b", b"c", b"", b"\xff\r\n", b"list"]
SCRIPT = "redis.call('set', ARGV[1], ARGV[2]) return {1, {ARGV[2], false}}"
# K is a key, V a value, and D a database.
COMMANDS = [
    *["GET K"] * 25,
    *["MGET K K K", "get K", "MGET K"] * 3,
    *["SET K V"] * 4,
    *["MULTI", "EXEC", "EXEC", "EXEC", "DISCARD", "WATCH K", "UNWATCH"],
    *["SELECT D", "SELECT 0", "SELECT 0", "SELECT 99", "SWAPDB 0 1", "MOVE K D", "RESET"],
    *["DEL K K", "UNLINK K", "APPEND K V", "INCR K", "GETDEL K", "GETSET K V", "SETNX K V"],
    *["MSET K V K V", "MSETNX K V K V", "RENAME K K", "COPY K K REPLACE", "SETRANGE K 2 V"],
    *[
        "SETBIT K 9 1",
        "BITOP NOT K K",
        "SETEX K 1000 V",
        "EXPIRE K 0",
        "PERSIST K",
        "GETEX K EXAT 1",
    ],
    *["RPUSH K V", "LPOP K", "LMOVE K K LEFT LEFT", "SORT list ALPHA STORE K", "LMPOP 2 K K LEFT"],
    *["HSET K f V", "HGETALL K", "ZADD K 1.5 V", "ZRANGE K 0 -1 WITHSCORES", "PFADD K V"],
    *["EVAL S 0 K V", "FLUSHDB", "TYPE K", "STRLEN K", "EXISTS K K", "PING", "ECHO V"],
    *["GET", "GET K K", "SET K", "NONSENSE K", "AUTH wrong", "CLIENT SETNAME name"],
]


def random_command(random):
    size = random.choice([1, 1, 1, 1, 20, 20, 5000, 300_000 if random.random() < 0.05 else 0])
    draws = {
        "K": lambda: random.choice(KEYS),
        "V": lambda: random.choice([b"7", random.randbytes(size)]),
        "D": lambda: random.randrange(2),
        "S": lambda: SCRIPT,
    }
    return [draws[w]() if w in draws else w for w in random.choice(COMMANDS).split()]


async def send_in_pieces(client, data, random):
    cuts = sorted(random.randrange(len(data)) for _ in range(random.choice([0, 0, 1, 4])))
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        client.writer.write(data[start:end])
        for _ in range(3):  # The sidecar reads each piece by itself.
            await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(8))
async def test_random_commands_get_the_same_bytes(world, connect, seed):
    random, behind, plain = Random(seed), await world.redis(), await world.redis()
    sidecar = await start_proxy(world, behind)
    pairs = [[await connect(each, ("HELLO", p)) for each in (sidecar, plain)] for p in (2, 2, 3)]
    for _ in range(1000):
        pair = random.choice(pairs)
        commands = [random_command(random) for _ in range(random.choice([1, 1, 1, 2, 3, 12]))]
        replies = []
        for client in pair:
            await send_in_pieces(client, b"".join(pack(*each) for each in commands), random)
            replies.append([await client.reply() for _ in commands])
        assert replies[0] == replies[1], commands
        # A transaction that changes its connection's state ends that connection's hits.
        if random.random() < 0.1:
            protocol = random.choice([2, 3])
            pair[:] = [await connect(each, ("HELLO", protocol)) for each in (sidecar, plain)]
    reads, misses = [await sidecar.metric(f"cache_proxy_{n}_total") for n in ("read", "miss")]
    assert reads - misses > 30


@pytest.mark.parametrize(
    "sent",
    [
        b"PING\r\nSET key inline\r\nGET key\r\nQUIT\r\n",
        pack("SET", "key", "1") + b"SET key 2\n" + pack("GET", "key") + pack("QUIT"),
        b"\r\n*0\r\n*-1\r\n" + pack("GET", "key") + pack("QUIT"),
        pack("GET", "key") + pack("QUIT") + pack("GET", "key"),
        pack("GET", "key") + b"*1\r\n:1\r\n",
        pack("GET", "key") + b"*2\r\n$3\r\nGET\r\n$03\r\nkey\r\n",
        pack("GET", "key") + b"*02\r\n$3\r\nGET\r\n$3\r\nkey\r\n",
        b"*99999999999999999999\r\n",
        b"*1\r\n$999999999999\r\n",
        b"*9999999999\r\n",
        b"*1\r\n$-1\r\n",
        b'GET "key\r\n',
        pack("CLIENT", "REPLY", "SKIP") + pack("GET", "key") * 2 + pack("QUIT"),
        pack("CLIENT", "REPLY", "OFF")
        + pack("GET", "key")
        + pack("CLIENT", "REPLY", "ON")
        + pack("QUIT"),
    ],
    ids=lambda sent: repr(sent[-40:]),
)
async def test_unusual_bytes_mean_what_they_do_to_redis(world, redis, connect, sent):
    replies = []
    for target in await start_proxy(world, redis), redis:
        client = await connect(target, ("SET", "key", "old"))
        await client.call("GET", "key")
        client.writer.write(sent)
        replies.append(await client.rest())
    assert replies[0] == replies[1] != b""


@pytest.mark.parametrize("protocol", [2, 3])
async def test_a_subscriber_hears_what_it_would_from_redis(world, redis, connect, protocol):
    await redis.client.set("key", "value")
    heard = []
    for target in await start_proxy(world, redis), redis:
        client = await connect(target, ("HELLO", protocol))
        await client.call("GET", "key")
        client.writer.write(pack("SUBSCRIBE", "a", "a") + pack("PSUBSCRIBE", "*"))
        replies = [await client.reply() for _ in range(3)]
        await redis.client.publish("a", "subscribe")
        replies += [await client.reply() for _ in range(2)]
        ends = ("UNSUBSCRIBE",), ("GET", "key"), ("PUNSUBSCRIBE",), ("UNSUBSCRIBE",)
        replies += await client.pipeline(("PING",), ("GET", "key"), *ends)
        gets = await redis.calls("get")
        assert await client.call("GET", "key") == string("value")
        assert await redis.calls("get") - gets == (target is redis)
        heard.append(replies)
    assert heard[0] == heard[1]


async def test_a_read_waits_behind_a_blocked_command(world, redis, connect):
    client = await connect(await start_proxy(world, redis), ("SET", "key", "old"))
    await client.call("GET", "key")
    replies = asyncio.create_task(client.pipeline(("BLPOP", "list", 0), ("GET", "key")))
    while not (await redis.client.info("clients"))["blocked_clients"]:
        assert not replies.done()
    await redis.client.pipeline().set("key", "new").rpush("list", "x").execute()
    assert await replies == [b"*2\r\n" + string("list") + string("x"), string("new")]


async def test_a_client_with_its_own_cache_is_told_of_changes(world, redis, connect):
    sidecar = await start_proxy(world, redis)
    await connect(sidecar, ("GET", "key"))
    client = await connect(sidecar, ("HELLO", 3), ("CLIENT", "TRACKING", "ON"))
    await client.call("GET", "key")
    await redis.client.set("key", "new")
    assert await client.reply() == b">2\r\n" + string("invalidate") + b"*1\r\n" + string("key")


async def test_a_client_that_sends_and_leaves_has_its_commands_carried_out(world, redis, connect):
    client = await connect(await start_proxy(world, redis))
    client.writer.write(pack("GET", "key") + pack("INCR", "count") * 3)
    client.writer.write_eof()
    assert await client.rest() == b"$-1\r\n:1\r\n:2\r\n:3\r\n"


@pytest.mark.parametrize("sent", [b"PING\r\n", pack("BLPOP", "list", 0)])
async def test_a_client_that_half_closes_gets_its_reply(world, redis, connect, sent):
    replies = []
    for target in await start_proxy(world, redis), redis:
        client = await connect(target, ("RPUSH", "list", "item"))
        client.writer.write(sent)
        client.writer.write_eof()
        replies.append(await client.rest())
    assert replies[0] == replies[1] != b""


async def test_a_long_error_arrives_whole(world, redis, connect):
    client = await connect(await start_proxy(world, redis))
    client.send("EVAL", "return redis.error_reply('ERR ' .. string.rep('x', 600000))", 0)
    assert await client.reader.readexactly(600_007) == b"-ERR " + b"x" * 600_000 + b"\r\n"
    assert await client.call("GET", "key") == b"$-1\r\n"


async def test_the_reply_to_the_sidecars_own_ping_is_never_the_clients(world, redis, connect):
    """After a failed save, Redis answers PING with MISCONF, and still allows reads."""
    await redis.client.mset({"a": "A", "b": "B"})
    sidecar = await start_proxy(world, redis, more={"max_invalidation_delay": 200})
    client = await connect(sidecar)
    (redis.folder / "dump.rdb").mkdir()
    await redis.client.config_set("save", "3600 1")
    await redis.client.bgsave()
    while (await redis.client.info("persistence"))["rdb_last_bgsave_status"] == "ok":
        pass
    assert [await client.call("GET", key) for key in "aba"] == [*map(string, "ABA")]
