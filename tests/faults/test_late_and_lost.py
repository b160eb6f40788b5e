"""A load outlasts its epoch, a request arrives late, or Redis forgets a script."""

import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.ports import Invalidation
from tests.api.test_atomics import count, put
from tests.support.statuses import fails_with
from tests.support.waiting import eventually

LOG, MARKS = (f"pannier:{{pannier}}:{name}" for name in ("log", "marks"))


async def end_epoch(redis, lost, *sidecars):
    breaks = [await sidecar.metric("cache_log_break_total") for sidecar in sidecars]
    await redis.client.delete(lost)
    for sidecar, before in zip(sidecars, breaks, strict=True):
        await sidecar.reaches("cache_log_break_total", before + 1)
        await sidecar.daemon.redis.connections.sync()


@pytest.mark.parametrize("lost", [LOG, MARKS], ids=["log", "marks"])
async def test_a_slow_load_ends_with_its_epoch(world, redis, origin, write, what, lost):
    a, b = [await world.sidecar(redis, origin) for _ in range(2)]
    gate = origin.hold("k")
    reading = asyncio.create_task(a.value("k"))
    await gate.reached.wait()
    write(b"v2")
    await b.call("Invalidate", wait_for_fleet=True, **what)
    await end_epoch(redis, lost, a, b)
    gate.open()
    await reading
    await a.daemon.redis.connections.session().flush()
    assert [await b.value("k"), await a.value("k")] == [b"v2", b"v2"]


async def test_a_slow_write_through_ends_with_its_epoch(world, redis, origin):
    settings = origin.settings(writable=True), {"write_mode": "through"}
    a, b = [await world.sidecar(redis, *settings) for _ in range(2)]
    before, after = origin.hold_write("k")
    before.open()
    writing = asyncio.create_task(a.call("Set", key="k", record={"value": b"v1"}))
    await after.reached.wait()
    origin.put("k", b"v2")
    await b.invalidate(all=True, wait_for_fleet=True)
    await end_epoch(redis, LOG, a, b)
    after.open()
    await writing
    assert [await b.value("k"), await a.value("k")] == [b"v2", b"v2"]


@pytest.mark.parametrize(
    ("call", "fields", "after"),
    [
        ("Increment", {"delta": 1}, b"2"),
        ("Set", {"record": {"value": b"2"}, "authoritative": True}, b"2"),
        ("Delete", {}, None),
    ],
)
async def test_a_pod_follows_its_own_write_that_lands_late(world, redis, call, fields, after):
    proxy = await world.proxy(redis)
    a, b = await world.sidecar({"url": proxy.url, "timeout": 0.5}), await world.sidecar(redis)
    await put(b, "late", b"1")
    request = proxy.hold(b"things:late", requests=True)
    with fails_with("UNAVAILABLE"):
        await a.call(call, key="late", **fields)
    request.marker = b"no later connection sends this"
    await a.joined()
    await a.reaches("cache_pending_invalidations", 0)
    assert [await a.value("late"), await b.value("late")] == [b"1", b"1"]
    request.release()
    await b.serves("late", after)
    await eventually(lambda: is_served(a, "late", after), within=5)


async def is_served(sidecar, key, value):
    return await sidecar.value(key) == value


async def test_a_token_covers_a_script_that_had_to_be_sent_again(world, redis):
    a, b = [await world.sidecar(redis) for _ in range(2)]
    await a.invalidate("k")
    await redis.client.script_flush()
    # Redis knows the script for tags again, but not that for keys.
    reply = await b.invalidate(tags=["t"])
    await a.get("k", consistency_token=reply.consistency_token)  # Waits until a has heard of it.
    await a.invalidate(tags=["t"])
    writer, fleet = a.daemon.redis.writer, a.daemon.redis
    # One turn of the loop makes them one batch, with the key's part first.
    logged = [
        writer.submit(Invalidation("things", ["k"])),
        writer.submit(Invalidation("things", tags=["t"], source="purge")),
    ]
    token, _ = await asyncio.gather(*logged)
    [(last_id, _)] = await redis.client.xrevrange(LOG, count=1)
    assert f"{token.position}-0".encode() == last_id
    assert fleet.follower.applied == token


async def freeze_until_away(redis, sidecar):
    redis.freeze()
    await sidecar.reaches("cache_redis_connected", 0)


async def test_a_value_loaded_without_redis_yields_to_redis(world, redis):
    a, b = await world.sidecar(redis), await world.sidecar({"url": redis.url, "timeout": 0.3})
    await count(a, "n", 57)
    await freeze_until_away(redis, b)
    miss = await b.get("n", want_lease=True)
    assert (miss.outcome, miss.unsure) == (pb.OUTCOME_MISS, True)
    await b.fill("n", miss.lease, b"0")
    # Meanwhile it spares the source.
    assert await b.value("n", want_lease=True) == b"0"
    redis.thaw()
    await b.joined()
    assert await b.value("n") == b"57"


async def test_a_read_after_an_outage_joins_no_load_from_during_it(world, redis):
    a, b = await world.sidecar(redis), await world.sidecar({"url": redis.url, "timeout": 0.3})
    await count(a, "n", 57)
    await freeze_until_away(redis, b)
    miss = await b.get("n", want_lease=True)
    redis.thaw()
    await b.joined()
    assert await b.value("n") == b"57"
    assert not await b.fill("n", miss.lease, b"0")


async def test_a_set_after_an_unsure_miss_replaces_nothing(world, redis):
    a, b = await world.sidecar(redis), await world.sidecar({"url": redis.url, "timeout": 0.3})
    token = (await a.call("Increment", key="n", delta=57, create=True)).consistency_token
    await b.get("another", consistency_token=token)
    await freeze_until_away(redis, b)
    miss = await b.get("n")
    redis.thaw()
    await b.joined()
    assert not (await b.call("Set", key="n", record={"value": b"0"}, as_of=miss.as_of)).applied
    assert await a.value("n") == b"57"


async def test_a_miss_that_redis_confirmed_is_sure(world, maybe_redis):
    a = await world.sidecar(maybe_redis)
    assert [(await a.get("k", want_lease=lease)).unsure for lease in (False, True)] == [False] * 2


async def test_a_pod_that_was_paused_asks_redis(world, redis):
    a, b = await world.sidecar(redis), await world.sidecar_process(redis, max_invalidation_delay=1)
    keys = [f"session{number}" for number in range(20)]
    for key in keys:
        await put(a, key, b"ada")
    await b.get(keys[0])
    b.freeze()
    reading = asyncio.gather(*map(b.value, keys))
    await asyncio.sleep(1.2)  # Past its trust.
    b.thaw()
    assert set(await reading) == {b"ada"}
