"""The ways in which a writer or a lagging source could put an old value back."""

import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.waiting import eventually, outlast

VALUE = "pannier:@things:k"
NO_HOLD_OFF = {"set_hold_off": 0}


async def put(sidecar, value, as_of=0, **record):
    return await sidecar.call("Set", key="k", record={"value": value, **record}, as_of=as_of)


async def moment(sidecar):
    return (await sidecar.stub.Describe(pb.DescribeRequest())).as_of


async def fill(sidecar, value, **fields):
    lease = (await sidecar.get("k", want_lease=True)).lease
    record = {"value": value, "tags": ["t"], "version": fields.pop("version", 0)}
    return (await sidecar.call("Fill", key="k", lease=lease, record=record, **fields)).stored


@pytest.mark.parametrize("is_evicted", [False, True])
@pytest.mark.parametrize("stored_by", ["set", "fill"])
async def test_an_invalidation_does_not_forget_the_version(
    world, maybe_redis, what, stored_by, is_evicted
):
    a = await world.sidecar(maybe_redis, None, NO_HOLD_OFF)
    if stored_by == "set":
        await put(a, b"v2", version=2, tags=["t"])
    else:
        await fill(a, b"v2", version=2)
    await a.call("Invalidate", **what)
    if maybe_redis and is_evicted:
        await maybe_redis.client.delete(VALUE)
    # Only Redis and the loader know a fill's version. The log has a Set's.
    is_known = maybe_redis and (stored_by == "set" or not is_evicted)
    for sidecar in a, await world.sidecar(maybe_redis, None, NO_HOLD_OFF) if is_known else a:
        assert not (await put(sidecar, b"v1", version=1)).applied
        assert not await fill(sidecar, b"v1", version=1)
        assert await sidecar.value("k") is None
    assert (await put(a, b"v3", version=3)).applied


async def test_an_outdated_set_still_ends_a_value_that_is_older_yet(world, redis):
    a = await world.sidecar(redis, None, NO_HOLD_OFF)
    await put(a, b"v3", version=3)
    await redis.client.flushall()
    new = await world.sidecar(redis, None, NO_HOLD_OFF)
    assert (await put(new, b"v1", version=1)).applied
    await a.serves("k", b"v1")
    reply = await put(a, b"v2", version=2)
    assert not reply.applied
    assert await a.value("k") is None
    assert await new.value("k", consistency_token=reply.consistency_token) is None


@pytest.mark.parametrize("stored_by", ["set", "fill"])
async def test_a_version_is_remembered_however_long_it_was_cached(
    world, maybe_redis, what, stored_by
):
    a = await world.sidecar(maybe_redis, None, NO_HOLD_OFF | {"min_version_ttl": 0.4})
    if stored_by == "set":
        await put(a, b"v2", version=2, tags=["t"])
    else:
        await fill(a, b"v2", version=2)
    await outlast(0.4)
    await a.call("Invalidate", **what)
    assert await a.value("k") is None
    assert not (await put(a, b"v1", version=1)).applied


async def test_only_an_invalidates_own_minimum_excuses_a_set_from_the_hold_off(world, maybe_redis):
    a = await world.sidecar(maybe_redis)
    await a.invalidate("k", min_versions={"k": 5})
    assert [(await put(a, b"v", version=version)).applied for version in (0, 4, 5)] == [0, 0, 1]
    await a.invalidate("k")
    assert not (await put(a, b"v", version=6)).applied


async def test_a_minimum_version_outlives_its_evicted_hash(world, redis, origin):
    a = await world.sidecar(redis, origin)
    origin.put("k", b"v1", version=1)
    token = (await a.invalidate("k", min_versions={"k": 2})).consistency_token
    await redis.client.delete(VALUE)
    b = await world.sidecar(redis, origin)
    assert await b.value("k") == b"v1"  # It is all that the origin has.
    origin.put("k", b"v2", version=2)
    assert [await each.value("k", consistency_token=token) for each in (a, b)] == [b"v2"] * 2


async def test_a_value_below_the_minimum_is_no_hit_whoever_stored_it(
    world, redis, origin, behind_proxy
):
    a, (deaf, proxy) = await world.sidecar(redis, origin), await behind_proxy(timeout=30, delay=120)
    origin.put("k", b"v1", version=1)
    proxy.hold(b"XREAD")
    await a.invalidate("k", min_versions={"k": 2})
    await redis.client.delete(VALUE)
    await deaf.get("k")
    await eventually(lambda: redis.client.hexists(VALUE, f"1v{origin.schema}"))
    origin.put("k", b"v2", version=2)
    assert await a.value("k") == b"v2"


@pytest.mark.parametrize("write", ["plain set", "set as of", "fill as of"])
async def test_an_invalidation_that_is_unheard_and_evicted_still_refuses_an_old_value(
    world, redis, what, write
):
    proxy = await world.proxy(redis)
    a, b = [await world.sidecar(way, max_invalidation_delay=120) for way in (redis, proxy)]
    proxy.hold(b"XREAD")
    before = await moment(b)
    token = (await a.call("Invalidate", **what)).consistency_token
    await redis.client.delete(VALUE)
    if write == "fill as of":
        assert not await fill(b, b"old", as_of=before)
    else:
        await put(b, b"old", before if write == "set as of" else 0, tags=["t"])
    assert [await each.value("k", consistency_token=token) for each in (a, b)] == [None, None]


async def test_a_write_as_of_a_later_moment_is_stored_at_once(world, maybe_redis, what):
    a = await world.sidecar(maybe_redis)
    before = (await a.get("k")).as_of
    await a.call("Invalidate", **what)
    assert not await fill(a, b"old", as_of=before)
    assert not (await put(a, b"old", before, tags=["t"])).applied
    assert (await put(a, b"new", (await a.get("k")).as_of, tags=["t"])).applied
    assert await a.value("k") == b"new"


async def test_a_moment_from_before_a_lone_sidecar_restarted_is_too_old(world):
    before = await moment(await world.sidecar())
    a = await world.sidecar()
    await a.invalidate(*map(str, range(10)))
    assert not (await put(a, b"old", before)).applied


@pytest.mark.parametrize(("age_ms", "is_used"), [(1, True), (600_000, False), (0, False)])
async def test_with_redis_away_a_transactions_value_counts_from_its_view(
    world, redis, age_ms, is_used
):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, max_invalidation_delay=1)
    proxy.cut()
    await a.reaches("cache_trusted", 0)
    await fill(a, b"v", as_of=await moment(a), as_of_age_ms=age_ms)
    assert await a.value("k") == (b"v" if is_used else None)


@pytest.mark.parametrize("mode", ["around", "through"])
@pytest.mark.parametrize("lands", ["before the kill", "after the fleet has noticed"])
async def test_the_fleet_ends_the_old_value_of_a_writer_that_was_killed(
    world, redis, origin, mode, lands
):
    settings = redis, origin.settings(writable=True), {"write_mode": mode, "lease_ttl": 0.3}
    doomed = await world.sidecar_process(*settings, max_invalidation_delay=0.4)
    b = await world.sidecar(*settings, max_invalidation_delay=0.4)
    origin.put("k", b"v1")
    await b.get("k")
    before, after = origin.hold_write("k")
    setting = asyncio.create_task(put(doomed, b"v2"))
    await before.reached.wait()
    if lands == "before the kill":
        before.open()
        await after.reached.wait()
    doomed.kill()
    if lands != "before the kill":
        await eventually(lambda: b.metric("cache_invalidation_total", source="set"))
        assert await b.value("k") == b"v1"
        origin.put("k", b"v2")
    await b.serves("k", b"v2")
    await asyncio.gather(setting, return_exceptions=True)


async def test_a_write_that_ended_leaves_no_record(world, redis, origin):
    a = await world.sidecar(redis, origin.settings(writable=True))
    await put(a, b"v")

    async def is_gone():
        return not await redis.client.exists("pannier:{pannier}:writes")

    await eventually(is_gone)


async def test_a_key_that_is_only_overwritten_is_never_a_miss(world, redis):
    a, b = [await world.sidecar(redis, None, {"early_refresh_beta": 1e9}) for _ in range(2)]
    await put(a, b"0")

    async def overwrite():
        for number in range(300):
            await put(a, b"%d" % number)

    async def read(**options):
        outcomes = set()
        while not writing.done():
            outcomes.add((await b.get("k", **options)).outcome)
        return outcomes

    writing = asyncio.create_task(overwrite())
    assert await asyncio.gather(read(), read(want_lease=True)) == [{pb.OUTCOME_FOUND}] * 2


async def test_a_value_that_must_be_revalidated_is_stale_in_no_tier(world, redis, origin):
    settings = {"ttl": 0.3, "stale_if_error": "1h", "early_refresh_beta": 0}
    a, b, c = [await world.sidecar(redis, origin, settings) for _ in range(3)]
    origin.put("strict", b"v", cache_control="must-revalidate")
    origin.put("lax", b"v")
    for sidecar in (a, b):
        await sidecar.get_many(["strict", "lax"])
    origin.status = 500
    await outlast(0.3)
    for sidecar in (a, b, c):
        strict, lax = await sidecar.get_many(["strict", "lax"])
        assert (strict.outcome, lax.stale) == (pb.OUTCOME_FAILED, True)
