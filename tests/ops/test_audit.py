from tests.ops.support import admin, reload
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually

QUICK = {"max_invalidation_delay": 0.2, "audit": {"every": 0.02, "grace": 0}}


async def checked(sidecar, more):
    wanted = await sidecar.metric("cache_audit_checked_total") + more

    async def is_reached():
        return await sidecar.metric("cache_audit_checked_total") >= wanted

    await eventually(is_reached)


async def test_a_missing_invalidation_is_counted_and_its_key_named(world, maybe_redis, origin):
    for key in ("changed", "deleted", "same"):
        origin.put(key, b"1")
    sidecar = await world.sidecar(maybe_redis, origin, **QUICK)
    await sidecar.get_many(["changed", "deleted", "same"])
    await checked(sidecar, 6)
    assert await sidecar.metric("cache_audit_mismatch_total") == 0

    origin.put("changed", b"2")
    origin.delete("deleted")

    async def are_named():
        stats = (await admin(sidecar, "GetStats")).namespaces[NAMESPACE]
        return sorted(stats.mismatched_keys) == ["changed", "deleted"]

    await eventually(are_named)
    assert await sidecar.metric("cache_audit_mismatch_total") >= 2
    assert await sidecar.value("changed") == b"1"


async def test_a_random_id_in_a_mismatched_key_is_cut_short(world, origin):
    origin.put(key := "cart:9f86d081884c7d659a2feaa0c55ad015", b"1")
    sidecar = await world.sidecar(None, origin, **QUICK)
    await sidecar.get(key)
    origin.put(key, b"2")

    async def named():
        return (await admin(sidecar, "GetStats")).namespaces[NAMESPACE].mismatched_keys

    assert await eventually(named) == ["cart:9f86d081..."]


async def test_an_invalidation_in_transit_is_no_mismatch(world, redis, origin):
    origin.put("a", b"1")
    writer, sidecar = await world.sidecar(redis, origin), await world.sidecar(redis, origin)
    await sidecar.get("a")
    origin.put("a", b"2")
    await reload(sidecar, redis, origin, audit={"every": 0.02, "grace": 0})
    await eventually(lambda: origin.loads["a"] == 2 and not origin.in_flight)
    await writer.invalidate("a")
    await sidecar.serves("a", b"2")
    await checked(sidecar, 2)
    assert await sidecar.metric("cache_audit_mismatch_total") == 0


async def test_the_audit_leaves_room_for_live_reads(world, origin):
    keys = list("abcdefgh")
    for key in keys:
        origin.put(key, b"1")
    narrow = origin.settings(max_concurrency=4, timeout=600)
    sidecar = await world.sidecar(None, narrow)
    await sidecar.get_many(keys)
    for key in keys:
        origin.hold(key)
    await reload(sidecar, None, narrow, audit=QUICK["audit"])
    await eventually(lambda: origin.in_flight == 3)
    origin.put("live", b"1")
    assert await sidecar.value("live") == b"1"
