"""Counters are small in Redis, and pods of 0.2.0 and of this version count in the same ones."""

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.api.test_atomics import add, count, put

COUNTER = "pannier:@things:n"


async def is_packed(redis):
    return await redis.client.object("encoding", COUNTER) == b"listpack"


@pytest.mark.parametrize("begin", [count, add, put])
async def test_a_counter_is_packed_however_it_began(world, redis, begin):
    a = await world.sidecar(redis)
    await begin(a, "n", 10**18 if begin is count else b"%d" % 10**18)
    if begin is count:
        assert await is_packed(redis)
    for step in (1, 2):
        assert await count(a, "n") == 10**18 + step
        assert await is_packed(redis)
    await a.call("Touch", key="n", ttl_ms=600_000)
    assert await is_packed(redis)
    assert await redis.client.memory_usage(COUNTER) <= 240
    assert await a.value("n") == b"%d" % (10**18 + 2)


@pytest.mark.parametrize("first", ["old", "new"])
async def test_both_versions_use_one_counter(world, redis, last_release, first):
    """Whichever pod is first names the epoch."""
    new = await world.sidecar(redis) if first == "new" else None
    old = await world.sidecar_process(redis, launch={"env": last_release.environment()})
    new = new or await world.sidecar(redis)

    async def step(writer, reader, expected):
        reply = await writer.call("Increment", key="n", delta=1, create=True)
        assert reply.value == expected
        read = await reader.get("n", consistency_token=reply.consistency_token)
        assert (read.value, read.tier) == (b"%d" % expected, pb.TIER_L2)

    await step(new, old, 1)
    await step(old, new, 2)
    await step(new, old, 3)
    assert await is_packed(redis) == (first == "new")

    await old.call("Touch", key="n", ttl_ms=9_000_000)
    await step(new, old, 4)
    assert await redis.client.pttl(COUNTER) > 8_000_000

    assert (await old.call("Delete", key="n")).existed
    await new.serves("n", None)
    await step(old, new, 1)
    await step(new, old, 2)

    # A counter that a mark has ended is still in Redis, and must not hold up the next one.
    await new.invalidate(all=True)
    await old.serves("n", None)
    await step(old, new, 1)
