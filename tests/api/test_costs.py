"""What reads, writes and tags cost, counted in commands, round trips and loads."""

import asyncio
import itertools
import re
from collections import Counter

import pytest

import pannier
from pannier.v1 import cache_pb2 as pb
from tests.clients.python.support import LONG_REUSE, hold_near
from tests.support.waiting import eventually

# So that no heartbeat's script is counted.
QUIET = {"max_invalidation_delay": 600}


async def counts(redis):
    return Counter(scripts=await redis.calls("eval", "evalsha"), clock=await redis.calls("time"))


async def test_misses_share_one_script_and_hits_in_redis_run_none(world, redis):
    a, b = [await world.sidecar(redis, **QUIET) for _ in range(2)]
    numbers = itertools.count()

    async def costs_no_more():
        keys = [f"k{number}" for number in itertools.islice(numbers, 50)]
        before = await counts(redis)
        leases = await a.get_many(keys, want_lease=True)
        fills = [
            {"key": key, "lease": reply.lease, "record": {"value": b"v"}}
            for key, reply in zip(keys, leases, strict=True)
        ]
        await a.call("FillMany", fills=fills)
        filled = await counts(redis)
        assert {reply.tier for reply in await b.get_many(keys)} == {pb.TIER_L2}
        misses, hits = filled - before, await counts(redis) - filled
        return misses["scripts"] == 2 and hits == Counter(clock=1)

    # It is repeated, since a new sidecar's own scripts, such as a sweep, add to the first counts.
    await eventually(costs_no_more)


async def test_an_l2_hit_a_set_and_an_invalidate_make_no_task(world, redis):
    a, made = await world.sidecar(redis, **QUIET), []

    def count(loop, work, **options):
        if "pannier_sidecar" in work.cr_code.co_filename:
            made.append(work.cr_code.co_qualname)
        return asyncio.Task(work, loop=loop, **options)

    await a.call("Set", key="k", record={"value": b"first"})
    asyncio.get_running_loop().set_task_factory(count)
    await a.call("Set", key="k", record={"value": b"v"})
    assert (await a.get("k")).tier == pb.TIER_L2
    await a.invalidate("k")
    asyncio.get_running_loop().set_task_factory(None)
    assert made == []


@pytest.mark.parametrize("call", ["Set", "Invalidate"])
async def test_a_write_is_whole_in_redis_before_any_reply(world, redis, call):
    proxy = await world.proxy(redis)
    a, b = [await world.sidecar(way, **QUIET) for way in (proxy, redis)]
    await b.call("Set", key="k", record={"value": b"v1"})
    await b.get("k")
    replies = proxy.hold()
    fields = {"key": "k", "record": {"value": b"v2"}} if call == "Set" else {"keys": ["k"]}
    writing = asyncio.create_task(a.call(call, **fields))
    await b.serves("k", b"v2" if call == "Set" else None)
    replies.release()
    await writing


async def test_a_lone_hit_in_redis_does_not_queue_behind_a_large_batch(world, redis):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, **QUIET)
    await a.call("Set", key="lone", record={"value": b"v"})
    replies, read = proxy.hold(b"HMGET"), []
    async with redis.client.monitor() as monitor, asyncio.timeout(30):
        batch = asyncio.create_task(a.get_many([f"k{number}" for number in range(10_000)]))
        await a.reaches("cache_flights", 10_000)
        lone = asyncio.create_task(a.get("lone"))
        while "lone" not in read:
            read += re.findall(
                r"^HMGET pannier:@things:(\w+)", (await monitor.next_command())["command"]
            )
    assert len(read) == 64 + 1  # The batch's first window.
    replies.release()
    assert (await lone).tier == pb.TIER_L2
    await batch


async def test_a_tag_ends_only_the_near_copies_that_carry_it(world, maybe_redis):
    a = await world.sidecar(maybe_redis, **LONG_REUSE)
    tags = {"plain": [], "red": ["big", "red"], "blue": ["big", "blue"]}
    async with pannier.AsyncClient(a.address) as client:
        things = client.namespace("things")
        for key in tags:
            await things.set(key, b"v", tags=tags[key])
            await hold_near(things, key)
        await a.invalidate(tags=["red"])
        assert [(await things.read(key)).tier for key in tags] == ["near", None, "near"]
        await a.invalidate(tags=["big"])
        assert [(await things.read(key)).tier for key in tags] == ["near", None, None]


@pytest.mark.parametrize(
    ("result", "loads"), [({"absent": {"tags": ["t"]}}, 1), ({"not_found": 1}, 2)]
)
async def test_other_tags_do_not_make_each_caller_load_a_missing_key(
    world, maybe_redis, result, loads
):
    a, loaded = await world.sidecar(maybe_redis), []

    async def get_or_load():
        if lease := (await a.get("k", want_lease=True)).lease:
            loaded.append(lease)
            await everyone_waits.wait()
            await a.invalidate(tags=["other"])
            await a.call("Fill", key="k", lease=lease, **result)

    everyone_waits = asyncio.Event()
    first = asyncio.create_task(get_or_load())
    await eventually(lambda: loaded)
    await a.invalidate(tags=["another"])
    others = asyncio.gather(*(get_or_load() for _ in range(29)))
    await a.reaches("cache_waiting_calls", 29)
    everyone_waits.set()
    await asyncio.gather(first, others)
    assert len(loaded) == loads
    await a.invalidate(tags=["t"])
    assert (await a.get("k")).outcome == pb.OUTCOME_MISS
