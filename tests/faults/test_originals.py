"""A value that an authoritative Set, Add or Increment wrote lasts as a plain Redis key would."""

import asyncio
import itertools
import time

import pytest
import structlog

from benchmarks.support.versions import RELEASES, from_history
from pannier.v1 import cache_pb2 as pb
from tests.api.test_atomics import SLOW_HEARTBEATS, add, count, not_hearing, put
from tests.support.statuses import fails_with
from tests.support.waiting import eventually

LOG, MARKS = (f"pannier:{{pannier}}:{name}" for name in ("log", "marks"))
SESSIONS = [f"session{number}" for number in range(50)]


async def copy(sidecar, key, value=b"copy", **record):
    assert await sidecar.fill(key, (await sidecar.get(key, want_lease=True)).lease, value, **record)


async def values(sidecar, *keys):
    return [await sidecar.value(key) for key in keys]


async def stored(redis):
    return sorted(key.decode().split(":", 2)[2] for key in await redis.client.keys("pannier:@*"))


async def holds_only(redis, *keys):
    async def is_so():
        return await stored(redis) == sorted(keys)

    await eventually(is_so)


async def test_a_missed_roll_call_ends_copies_only(world, redis):
    quick = {"max_invalidation_delay": 0.5}
    a, dying = await world.sidecar(redis, **quick), await world.sidecar_process(redis, **quick)
    await put(a, "session", b"ada", tags=["ada"])
    await add(a, "lock")
    await copy(a, "became a counter", b"1")
    await count(a, "became a counter")
    await copy(a, "copy")
    await copy(a, "exact", exact_ttl=True)
    await redis.client.save()
    dying.kill()
    with structlog.testing.capture_logs() as lines:
        await redis.restart()
        await eventually(lambda: any("missed the roll call" in ln["event"] for ln in lines))
    await a.joined()
    for sidecar in (a, await world.sidecar(redis)):
        assert await values(sidecar, "session", "lock", "copy", "exact") == [
            b"ada",
            b"added",
            None,
            None,
        ]
    assert await count(a, "became a counter") == 3
    await holds_only(redis, "session", "lock", "became a counter")


async def test_the_log_says_when_originals_end(world, redis):
    a = await world.sidecar(redis)
    await put(a, "session", b"ada")
    with structlog.testing.capture_logs() as lines:
        await redis.client.delete(MARKS)
        await eventually(lambda: any("originals" in line["event"] for line in lines))
    assert await a.value("session") is None
    await holds_only(redis)


@pytest.mark.parametrize("what", [{"keys": ["session", "copy"]}, {"all": True}], ids=["key", "all"])
async def test_an_invalidation_of_copies_spares_originals(world, maybe_redis, what):
    a = await world.sidecar(maybe_redis)
    await put(a, "ended", b"x")
    await a.invalidate(all=True)
    await put(a, "session", b"ada")
    await copy(a, "copy")
    await values(a, "session", "copy")
    await a.call("Invalidate", copies_only=True, **what)
    for sidecar in (a, await world.sidecar(maybe_redis)) if maybe_redis else (a,):
        assert await values(sidecar, "session", "copy", "ended") == [b"ada", None, None]
    assert not await add(a, "session")
    await a.call("Invalidate", **what)
    assert await a.value("session") is None
    if maybe_redis:
        assert await (await world.sidecar(maybe_redis)).value("session") is None


async def test_tags_cannot_spare_originals(world):
    with fails_with("INVALID_ARGUMENT", "copies_only"):
        await (await world.sidecar()).invalidate(tags=["t"], copies_only=True)


@pytest.mark.parametrize("fields", [{"authoritative": True}, {}], ids=["authoritative", "plain"])
async def test_a_set_that_fails_leaves_the_old_value(world, redis, fields):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy)
    await put(a, "session", b"old")
    proxy.cut()
    with fails_with("UNAVAILABLE"):
        await a.call("Set", key="session", record={"value": b"new"}, **fields)
    proxy.restore()
    await a.joined()
    assert await a.value("session") == b"old"
    await a.reaches("cache_pending_invalidations", 0)
    assert await (await world.sidecar(redis)).value("session") == b"old"


async def test_invalidations_that_pile_up_end_no_other_original(world, redis):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, limits={"max_pending_invalidations": 10})
    for key in ("session", "logged out"):
        await put(a, key, b"ada")
    await copy(a, "copy")
    proxy.cut()
    for number in range(20):
        with fails_with("UNAVAILABLE"):
            await put(a, f"failed{number}", b"x")
    with fails_with("UNAVAILABLE", "is being retried"):
        await a.invalidate("logged out")
    with fails_with("UNAVAILABLE", "limits.max_pending_invalidations"):
        await a.invalidate("copy", *map(str, range(20)))
    proxy.restore()
    await a.reaches("cache_pending_invalidations", 0)
    b = await world.sidecar(redis)
    assert await values(b, "session", "logged out", "copy") == [b"ada", None, None]


async def test_a_gap_in_a_channel_ends_no_original(world, redis):
    await put(await world.sidecar(redis), "session", b"ada")
    b = await world.sidecar(redis, namespace={"channel": "changes"})
    await b.reaches("cache_invalidation_total", 1, source="pubsub")
    assert await b.value("session") == b"ada"


async def test_a_session_that_is_kept_alive_outlasts_other_tags_marks(world, maybe_redis):
    brief = {"ttl": 0.3, "set_hold_off": 0}
    a = await world.sidecar(maybe_redis, namespace=brief, max_invalidation_delay=0.4)
    await put(a, "session", b"ada", tags=["ada"], ttl_ms=1500)
    await a.invalidate(tags=["bob"])

    async def is_forgotten():
        assert (await a.call("Touch", key="session", ttl_ms=1500)).existed
        return not await a.metric("cache_tag_marks")

    await eventually(is_forgotten)
    assert await a.value("session") == b"ada"
    assert (await a.call("Touch", key="session")).existed


@pytest.mark.parametrize("flooded", ["things", "other"])
async def test_a_flood_of_tags_ends_only_the_originals_that_carry_one(world, maybe_redis, flooded):
    settings = {"limits": {"max_tag_marks": 100}, "namespaces": {"things": {}, "other": {}}}
    a = await world.sidecar(maybe_redis, **settings)
    for key in SESSIONS:
        await put(a, key, b"1", tags=[key])
    await a.invalidate(tags=[SESSIONS[0]])

    async def is_right(sidecar):
        assert await values(sidecar, *SESSIONS) == [None] + [b"1"] * 49
        assert [await add(sidecar, key) for key in SESSIONS[1:3]] == [False, False]
        assert not (await sidecar.call("Touch", key=SESSIONS[0])).existed

    async def is_forgotten():
        await a.invalidate(namespace=flooded, tags=["one more"])
        return await maybe_redis.client.zscore(MARKS, f"t:things:{SESSIONS[0]}") is None

    await a.invalidate(namespace=flooded, tags=[f"flood{number}" for number in range(1000)])
    await is_right(a)
    if maybe_redis:
        await is_right(await world.sidecar(maybe_redis, **settings))
        await eventually(is_forgotten)
        assert SESSIONS[0] not in await stored(maybe_redis)
        await is_right(await world.sidecar(maybe_redis, **settings))


async def test_with_no_scan_a_forgotten_mark_revives_nothing(world, redis):
    await redis.client.execute_command("ACL", "SETUSER", "default", "-scan", "-touch")
    with structlog.testing.capture_logs() as lines:
        a = await world.sidecar(redis, limits={"max_tag_marks": 10})
        await put(a, "ended", b"ada", tags=["ada"])
        await put(a, "session", b"bob")
        await a.invalidate(tags=["ada"])

        def warnings(command):
            return sum(f"refuses {command}" in line["event"] for line in lines)

        async def is_forgotten():
            await a.invalidate(tags=[f"flood{number}" for number in range(100)])
            assert await a.value("session") == b"bob"
            return await redis.client.zscore(MARKS, "t:things:ada") is None and warnings("TOUCH")

        await eventually(is_forgotten)
    assert (warnings("SCAN"), warnings("TOUCH")) == (1, 1)
    b = await world.sidecar(redis)
    assert await b.value("ended") is None
    assert await add(b, "ended")


async def test_all_frees_a_full_redis_and_spares_later_writes(world):
    redis = await world.redis("maxmemory-policy noeviction")
    a = await world.sidecar(redis, namespaces={"things": {}, "other": {}})
    await a.call("Add", namespace="other", key="unrelated", record={"value": b"x"})
    await asyncio.gather(
        *(put(a, f"k{n}", bytes(10_000), no_expiry=True, version=n % 2) for n in range(1000))
    )
    used = (await redis.client.info("memory"))["used_memory"]
    await redis.client.config_set("maxmemory", used - 3_000_000)
    with fails_with("RESOURCE_EXHAUSTED"):
        await put(a, "k0", b"later")
    await a.invalidate(all=True)

    async def is_stored():
        [outcome] = await asyncio.gather(put(a, "k0", b"later"), return_exceptions=True)
        return not isinstance(outcome, Exception)

    async def is_freed():
        return (await redis.client.info("memory"))["used_memory"] < used - 9_000_000

    await eventually(is_stored)
    await eventually(is_freed)
    assert await a.value("k0") == b"later"
    assert await a.value("unrelated", namespace="other") == b"x"
    assert await redis.client.pttl("pannier:@things:k1") <= 300_000  # Only its version is left.


@pytest.mark.parametrize("tag", ["products::", "keyv:app"])
async def test_an_adapters_clear_frees_its_keys(world, redis, tag):
    a = await world.sidecar(redis)
    await put(a, "original", b"x", tags=[tag], no_expiry=True)
    await copy(a, "copy", tags=[tag], no_expiry=True)
    await put(a, "another cache's", b"x", tags=["other::"])
    await a.invalidate(tags=[tag])
    await put(a, "later", b"x", tags=[tag])
    await holds_only(redis, "another cache's", "later")


async def test_one_script_of_a_sweep_reads_few_large_values(world, redis):
    a = await world.sidecar(redis)
    keys = [f"k{number}" for number in range(20)]
    for key in keys:
        await put(a, key, bytes(600_000))
    await copy(a, "copy")
    before = await redis.calls("hkeys")
    async with redis.client.monitor() as monitor:
        await a.invalidate(all=True, copies_only=True)
        await holds_only(redis, *keys)
        reads = most = 0
        for _ in keys:
            while not (line := (await monitor.next_command())["command"]).endswith(" 1v"):
                reads *= not line.startswith("EVAL")
            reads += "copy" not in line
            most = max(most, reads)
    assert await redis.calls("hkeys") > before
    assert most == 2


async def test_a_tagged_session_of_the_last_release_outlasts_a_flood(world, redis):
    with from_history(RELEASES["0.2.0"]) as release:
        old = await world.sidecar_process(redis, launch={"env": release.environment()})
        await put(old, "session", b"ada", tags=["ada"], ttl_ms=3_600_000)
        await count(old, "n", 57)
        await old.terminate()
    a, numbers = await world.sidecar(redis, limits={"max_tag_marks": 100}), itertools.count()

    async def is_forgotten():
        await a.invalidate(tags=[f"t{next(numbers)}" for _ in range(200)])
        return await redis.client.zscore(MARKS, "f:things")

    await eventually(is_forgotten)
    await a.invalidate(all=True, copies_only=True)
    assert await (await world.sidecar(redis)).value("session") == b"ada"
    assert await count(a, "n") == 58


async def test_marks_that_no_sweep_releases_have_a_bound(world, redis):
    await redis.client.set("pannier:{pannier}:role:sweep", "a sidecar that hangs", px=600_000)
    a = await world.sidecar({"url": redis.url, "max_bookkeeping_bytes": "1MiB"})
    await put(a, "session", b"ada", tags=["ada"])
    await a.invalidate(tags=["ada"])
    for call in range(20):
        await a.invalidate(tags=[f"{call}.{number:01000}" for number in range(2000)])

    async def is_bounded():
        return await redis.client.zcard(MARKS) < 30_000

    await eventually(is_bounded)
    assert await (await world.sidecar(redis)).value("session") is None


async def test_a_pod_in_the_last_epoch_overwrites_no_original_of_the_next(world, redis):
    a, b = [await world.sidecar(redis, **SLOW_HEARTBEATS) for _ in range(2)]
    with not_hearing(a):
        await redis.client.delete(LOG)
        await b.daemon.redis.connections.sync()
        await count(b, "n", 57)
        miss = await a.get("n", want_lease=True)
        assert miss.unsure or miss.value == b"57"
        if miss.lease:
            await a.fill("n", miss.lease, b"0")
    assert await count(b, "n") == 58


async def test_a_read_during_invalidations_of_copies_finds_the_original(world, redis):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy)
    await put(a, "session", b"ada")
    proxy.delay = 0.05

    async def keep_invalidating():
        while True:
            await a.invalidate(copies_only=True, all=True)

    async def after(seconds, work):
        await asyncio.sleep(seconds)
        return await work

    invalidating = asyncio.gather(keep_invalidating(), after(0.025, keep_invalidating()))
    try:
        assert {await a.value("session", want_lease=True) for _ in range(3)} == {b"ada"}
    finally:
        invalidating.cancel()
        await asyncio.gather(invalidating, return_exceptions=True)


async def test_a_pod_that_returns_late_repeats_what_the_log_cannot_show(world, redis):
    proxy, short = await world.proxy(redis), {"log_max_entries": 10}
    a = await world.sidecar(proxy, max_invalidation_delay=0.5)
    for key in ("deleted", "by tag", "again"):
        await put(a, key, b"old", tags=[key])
    await a.invalidate(tags=["not lost"])
    await redis.client.save()
    await a.call("Delete", key="deleted")
    await a.invalidate("again", tags=["by tag"])
    proxy.cut()
    await redis.restart()
    b = await world.sidecar({"url": redis.url, **short}, max_invalidation_delay=0.5)
    await put(b, "again", b"new", tags=["not lost"])
    for _ in range(300):
        await count(b, "n")
    proxy.restore()
    await b.serves("deleted", None)
    await b.serves("by tag", None)
    await a.reaches("cache_pending_invalidations", 0)
    assert await values(b, "again", "n") == [b"new", b"300"]


async def test_keys_that_l1_answers_stay_warm_in_redis(world, redis):
    began, a = time.monotonic(), await world.sidecar(redis)
    for key in ("hot", "read", "slow", "idle"):
        await put(a, key, b"v", tags=["t"])
        await a.get(key)
    reads = await redis.calls("hmget")

    async def idle_seconds(key):
        return await redis.client.object("idletime", f"pannier:@things:{key}")

    async def has_cooled():
        await asyncio.gather(*(a.get("hot") for _ in range(100)), a.get("read"))
        await a.get("slow", required_tag="t")
        await asyncio.sleep(0.2)  # Redis counts idleness in whole seconds.
        return await idle_seconds("idle") >= 4

    await eventually(has_cooled)
    assert max([await idle_seconds(key) for key in ("hot", "read", "slow")]) <= 2
    assert await redis.calls("touch") <= time.monotonic() - began + 1  # One a second.
    assert await redis.calls("hmget") - reads < 50  # The heartbeats' own.


async def test_a_touch_neither_rewrites_a_value_nor_ends_its_copies(world, redis):
    a, b = [await world.sidecar(redis) for _ in range(2)]
    token = (await put(a, "large", bytes(500_000), ttl_ms=60_000)).consistency_token
    await b.get("large", consistency_token=token)
    await redis.client.config_set("appendonly", "yes")

    async def logged_bytes():
        info = await redis.client.info("persistence")
        return not info["aof_rewrite_in_progress"] and info["aof_current_size"]

    before = await eventually(logged_bytes)
    touched = await a.call("Touch", key="large", ttl_ms=600_000)
    assert await logged_bytes() - before < 50_000
    assert await redis.client.pttl("pannier:@things:large") > 590_000
    assert (await b.get("large", consistency_token=touched.consistency_token)).tier == pb.TIER_L1

    # A shorter life must reach the copies.
    await a.call("Touch", key="large", ttl_ms=1)
    await b.serves("large", None)
    await holds_only(redis)


async def test_an_original_from_a_server_with_a_faster_clock_is_kept(world, redis):
    a = await world.sidecar(redis)
    await count(a, "n", 57)
    meta = (await redis.client.hget("pannier:@things:n", "1m")).split()
    seconds, _ = await redis.client.time()
    meta[3] = b"%d" % ((seconds + 60) * 1000)
    await redis.client.hset("pannier:@things:n", "1m", b" ".join(meta))
    assert await a.value("n") == b"57"
    assert await count(a, "n") == 58


async def test_what_a_pod_remembers_of_all_namespaces_has_one_budget(world, redis):
    names = [f"n{number}" for number in range(12)]
    settings = {"namespaces": dict.fromkeys(names, {})}  # noqa: RUF024
    a = await world.sidecar(redis, **settings)
    b = await world.sidecar(redis, limits={"max_history_bytes": "1MiB"}, **settings)
    await a.call("Add", namespace="n0", key="session", record={"value": b"ada", "tags": ["ada"]})
    await a.call("Set", namespace="n0", key="copy", record={"value": b"old", "tags": ["t0"]})
    assert await b.value("copy", namespace="n0") == b"old"
    for name in names:
        keys, tags = [f"k{n}" for n in range(1000)], [f"t{n}" for n in range(1000)]
        versions = dict.fromkeys(keys, 2)
        await a.invalidate(*keys, namespace=name, tags=tags, min_versions=versions)
    await a.invalidate("last", namespace="n0", wait_for_fleet=True)
    assert 1 << 19 < await b.metric("cache_history_bytes") <= 1 << 20
    assert await b.value("copy", namespace="n0") is None
    assert await b.value("session", namespace="n0") == b"ada"
    assert not (await b.call("Set", namespace="n0", key="k0", record={"value": b"old"})).applied
