import asyncio
from itertools import product

import grpc
import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.waiting import eventually, outlast


async def put(sidecar, value, key="k", **record):
    return await sidecar.call("Set", key=key, record={"value": value, **record})


async def test_a_set_is_stored_and_every_other_copy_is_dropped(world, redis):
    a, b = [await world.sidecar(redis) for _ in range(2)]
    for value in (b"v1", b"v2", b"v3"):
        reply = await put(a, value)
        assert reply.applied
        assert await a.value("k") == value
        assert await b.value("k", consistency_token=reply.consistency_token) == value


@pytest.mark.parametrize("what", [{"keys": ["k"]}, {"tags": ["t"]}, {"all": True}])
async def test_get_query_set_cannot_undo_an_invalidation(world, maybe_redis, what):
    settings = {"set_hold_off": 2}
    a = await world.sidecar(maybe_redis, None, settings)
    await a.call("Invalidate", **what)
    hold_off = asyncio.create_task(outlast(2))
    newcomer = await world.sidecar(maybe_redis, None, settings) if maybe_redis else a
    for sidecar, version in product((newcomer, a), (0, 1)):
        assert not (await put(sidecar, b"old", tags=["t"], version=version)).applied
        assert await sidecar.value("k") is None
    assert (await put(a, b"v", "bystander")).applied == ("all" not in what)
    await hold_off

    async def is_applied():
        return (await put(newcomer, b"new", tags=["t"])).applied

    # A newcomer holds off for longer, by as long as Redis took to tell it the invalidation's age.
    await eventually(is_applied, within=0 if newcomer is a else 1)
    await a.serves("k", b"new")


async def test_a_lower_version_is_not_applied(world, maybe_redis):
    a = await world.sidecar(maybe_redis)
    b = await world.sidecar(maybe_redis) if maybe_redis else a
    await a.fill("k", (await a.get("k", want_lease=True)).lease, b"v10", version=10)
    assert not (await put(b, b"v9", version=9)).applied
    assert await b.value("k") == b"v10"
    assert (await put(b, b"v11", version=11)).applied
    await a.invalidate("k", min_versions={"k": 20})
    assert not (await put(b, b"v19", version=19)).applied
    assert await a.value("k") is None


@pytest.mark.parametrize(("base", "versioned"), [(0, False), (0, True), (2**63, True)])
async def test_racing_sets_leave_one_value_everywhere(world, redis, base, versioned):
    sidecars = [await world.sidecar(redis) for _ in range(3)]
    for key in "abcdefghij":
        writers = enumerate(sidecars * 3, 1)
        sets = (put(s, b"%d" % n, key, version=base + n * versioned) for n, s in writers)
        await asyncio.gather(*sets)
        token = (await sidecars[0].invalidate("another")).consistency_token
        [value] = {await sidecar.value(key, consistency_token=token) for sidecar in sidecars}
        assert value == b"9" if versioned else value is not None


async def test_a_set_ends_the_lease_of_a_slower_load(world, maybe_redis):
    a = await world.sidecar(maybe_redis)
    b = await world.sidecar(maybe_redis) if maybe_redis else a
    lease = (await a.get("k", want_lease=True)).lease
    waiter = asyncio.create_task(a.get("k", want_lease=True))
    await a.reaches("cache_waiting_calls", 1)
    await put(b, b"set")
    assert not await a.fill("k", lease, b"loaded")
    assert [(await waiter).value, await a.value("k")] == [b"set", b"set"]


async def test_a_set_that_cannot_reach_redis_fails_and_leaves_no_old_value(world, redis):
    proxy = await world.proxy(redis)
    a, b = await world.sidecar(proxy), await world.sidecar(redis)
    await put(a, b"v1")
    await asyncio.gather(a.get("k"), b.get("k"))
    proxy.cut()
    with fails_with("UNAVAILABLE"):
        await put(a, b"v2")
    assert await a.value("k") is None
    proxy.restore()
    await b.serves("k", None)


@pytest.mark.parametrize(("mode", "loads"), [("around", 2), ("through", 1)])
async def test_a_set_reaches_the_origin_and_the_fleet(world, maybe_redis, origin, mode, loads):
    settings = origin.settings(writable=True), {"write_mode": mode}
    a = await world.sidecar(maybe_redis, *settings)
    b = await world.sidecar(maybe_redis, *settings) if maybe_redis else a
    origin.put("k", b"v1")
    await b.get("k")
    reply = await put(a, b"v2", version=5)
    assert (reply.applied, origin.value("k")) == (True, b"v2")
    assert await b.value("k", consistency_token=reply.consistency_token) == b"v2"
    assert not (await put(a, b"older", version=4)).applied
    assert [await a.value("k"), origin.value("k"), origin.loads["k"]] == [b"v2", b"v2", loads]


@pytest.mark.parametrize("writes_last", ["first", "second"])
@pytest.mark.parametrize("ends_last", ["first", "second"])
async def test_racing_write_throughs_never_leave_the_cache_different(
    world, maybe_redis, origin, writes_last, ends_last
):
    settings = origin.settings(writable=True), {"write_mode": "through"}
    a = await world.sidecar(maybe_redis, *settings)
    b = await world.sidecar(maybe_redis, *settings) if maybe_redis else a
    gates, sets = {}, {}
    for name, sidecar in (("first", a), ("second", b)):
        gates[name] = origin.hold_write("k")
        sets[name] = asyncio.create_task(put(sidecar, name.encode()))
        await gates[name][0].reached.wait()
    for name in sorted(gates, key=writes_last.__eq__):
        gates[name][0].open()
        await gates[name][1].reached.wait()
    for name in sorted(gates, key=ends_last.__eq__):
        gates[name][1].open()
        token = (await sets[name]).consistency_token
        await a.get("k", when_loading=pb.WHEN_LOADING_RETURN)
    for sidecar in (a, b):
        assert await sidecar.value("k", consistency_token=token) == writes_last.encode()


@pytest.mark.parametrize("mode", ["around", "through"])
@pytest.mark.parametrize("ending", ["the origin times out", "the caller gives up"])
async def test_a_write_with_an_unknown_outcome_invalidates(world, redis, origin, mode, ending):
    timeout = 0.5 if ending == "the origin times out" else 30
    settings = origin.settings(writable=True, timeout=timeout), {"write_mode": mode}
    a, b = [await world.sidecar(redis, *settings) for _ in range(2)]
    origin.put("k", b"v1")
    await asyncio.gather(a.get("k"), b.get("k"))
    before, after = origin.hold_write("k")
    before.open()
    setting = asyncio.create_task(put(a, b"v2"))
    await after.reached.wait()
    if ending == "the caller gives up":
        setting.cancel()
        await a.get("lets the cancellation arrive")
        after.open()
    else:
        with pytest.raises(grpc.RpcError):
            await setting
    for sidecar in (a, b):
        await sidecar.serves("k", b"v2")


async def test_no_write_is_sent_whose_late_landing_could_not_be_followed(world, redis, origin):
    settings = origin.settings(writable=True, timeout=1)
    pod = await world.sidecar(redis, settings, limits={"max_keys_per_call": 2})
    gates = {key: origin.hold_write(key) for key in "ab"}
    failures = await asyncio.gather(*(put(pod, b"v", key) for key in gates), return_exceptions=True)
    assert {failure.code() for failure in failures} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    with fails_with("UNAVAILABLE", "was not sent"):
        await put(pod, b"v", "c")
    assert await pod.value("c") is None
    # Each key is invalidated as its write fails, and again as the round ends.
    await pod.reaches("cache_invalidation_total", 4, source="set")
    assert (await put(pod, b"v", "c")).applied


async def test_a_write_through_drops_what_another_schema_version_loaded_meanwhile(
    world, redis, origin
):
    writable = origin.settings(writable=True)
    old, new = [
        await world.sidecar(redis, writable, {"write_mode": "through", "schema_version": version})
        for version in (1, 2)
    ]
    origin.put("k", b"v1")
    before, after = origin.hold_write("k")
    setting = asyncio.create_task(put(old, b"v2"))
    await before.reached.wait()
    assert await new.value("k") == b"v1"
    before.open()
    after.open()
    assert await new.value("k", consistency_token=(await setting).consistency_token) == b"v2"


async def test_a_write_through_dies_with_a_tag_that_only_the_origin_knows(
    world, maybe_redis, origin
):
    a = await world.sidecar(maybe_redis, origin.settings(writable=True), {"write_mode": "through"})
    await put(a, b"v2")
    assert (await a.value("k"), origin.loads["k"]) == (b"v2", 0)
    origin.put("k", b"v3", tags=["t"])
    await a.invalidate(tags=["t"])
    assert await a.value("k") == b"v3"


@pytest.mark.parametrize("what", [{"tags": ["t"]}, {"all": True}])
async def test_a_mark_that_arrives_during_a_set_kills_its_value(world, redis, what):
    proxy = await world.proxy(redis)
    a, b = [await world.sidecar(way, max_invalidation_delay=120) for way in (redis, proxy)]
    await put(b, b"v", "loads the script")
    log, seizure = proxy.hold(b"XREAD"), proxy.hold(b"1seized")
    await a.call("Invalidate", **what)
    setting = asyncio.create_task(put(b, b"old", tags=["t"]))
    await eventually(lambda: redis.client.exists("pannier:@things:k"))
    log.release()
    await b.reaches("cache_invalidation_total", 1, source="api")
    seizure.release()
    await setting
    assert [await a.value("k"), await b.value("k")] == [None, None]


async def test_another_tags_invalidation_neither_holds_off_nor_excuses_a_set(world, redis):
    a, b = [await world.sidecar(redis, None, {"ttl": 0.01}) for _ in range(2)]
    await put(a, b"v10", version=10, tags=["new"], ttl_ms=60_000)
    token = (await a.invalidate(tags=["old"])).consistency_token
    await b.get("catches up", consistency_token=token)
    assert not (await put(b, b"v9", version=9, tags=["old"])).applied
    await asyncio.sleep(0.6)  # Past the TTL, and a sweep.
    assert (await put(b, b"v", "other", tags=["new"])).applied


async def test_sets_do_not_overrun_a_full_redis(world):
    redis = await world.redis("maxmemory 4mb", "maxmemory-policy noeviction")
    a = await world.sidecar(redis)
    replies = [await put(a, bytes(500_000), f"k{number}") for number in range(30)]
    assert (replies[0].applied, replies[-1].applied) == (True, False)
    assert (await redis.client.info("memory"))["used_memory"] < 6 << 20


async def test_a_full_redis_still_refuses_a_lower_version(world, redis, origin):
    a, b = [await world.sidecar(redis, origin.settings(writable=True)) for _ in range(2)]
    origin.put("k", b"v10", version=10)
    await a.get("k")
    await eventually(lambda: redis.client.hexists("pannier:@things:k", f"1v{origin.schema}"))
    await redis.client.config_set("maxmemory", 1)
    assert not (await put(b, b"v9", version=9)).applied
    assert origin.value("k") == b"v10"


async def test_a_key_does_not_seem_missing_while_it_is_overwritten(world, redis):
    proxy = await world.proxy(redis)
    a, b = await world.sidecar(proxy), await world.sidecar(redis)
    await put(a, b"v1")
    log = proxy.hold(b'"source":"set"', requests=True)
    setting = asyncio.create_task(put(a, b"v2"))
    await log.caught.wait()
    assert await b.value("k") == b"v1"
    log.release()
    assert await b.value("k", consistency_token=(await setting).consistency_token) == b"v2"
    assert await b.metric("cache_l2_miss_total") == 0
