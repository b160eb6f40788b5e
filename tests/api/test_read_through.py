import asyncio
import random

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.waiting import eventually, free_port, outlast


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
async def test_a_read_comes_from_the_origin_then_l1_and_elsewhere_from_redis(
    world, redis, origin, transport
):
    a, b = [await world.sidecar(redis, origin, transport=transport) for _ in range(2)]
    origin.put("k", b"v1", version=7)
    replies = [await a.get("k"), await a.get("k"), await b.get("k"), await b.get("k")]
    assert [r.tier for r in replies] == [pb.TIER_ORIGIN, pb.TIER_L1, pb.TIER_L2, pb.TIER_L1]
    assert {(r.outcome, r.value, r.version, r.stale) for r in replies} == {
        (pb.OUTCOME_FOUND, b"v1", 7, False)
    }
    assert origin.loads["k"] == 1
    counted = [f"cache_{name}_total" for name in ("l1_hit", "l1_miss", "l2_hit", "l2_miss")]
    counted.append("cache_origin_request_total")
    assert [await a.metric(name) for name in counted] == [1, 1, 0, 1, 1]
    assert [await b.metric(name) for name in counted] == [1, 1, 1, 0, 0]
    assert await a.metric("cache_l1_memory_bytes") > 0


async def test_an_empty_value_is_found_and_a_missing_one_is_cached_as_missing(
    world, maybe_redis, origin
):
    a = await world.sidecar(maybe_redis, origin)
    origin.put("empty", b"")
    for _ in range(2):
        assert (await a.get("empty")).outcome == pb.OUTCOME_FOUND
        assert (await a.get("missing")).outcome == pb.OUTCOME_NOT_FOUND
    assert origin.loads == {"empty": 1, "missing": 1}


async def test_an_error_is_never_cached(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin)
    origin.put("k", b"v1")
    origin.status = 503
    with fails_with("UNAVAILABLE", "503"):
        await a.get("k")
    origin.status = None
    assert await a.value("k") == b"v1"


@pytest.mark.parametrize(
    ("namespace", "value", "cache_control"),
    [({"ttl": 0.3}, b"v1", None), ({"negative_ttl": 0.3}, None, None), ({}, b"v1", "max-age=1")],
)
async def test_nothing_is_served_past_its_ttl_in_any_tier(
    world, redis, origin, namespace, value, cache_control
):
    namespace = {"early_refresh_beta": 0, **namespace}
    a, b = [await world.sidecar(redis, origin, namespace) for _ in range(2)]
    origin.put("k", value, cache_control=cache_control)
    assert await a.value("k") == value
    ttl = 1 if cache_control else 0.3
    expiry = asyncio.create_task(outlast(ttl))
    await asyncio.sleep(ttl / 2)
    assert await b.value("k") == value  # Copying it into another L1 must not restart its TTL.
    loads = origin.loads["k"]
    origin.put("k", b"v2")
    await expiry
    if loads > 1:  # A stalled machine made B load it again.
        await outlast(ttl)
    assert [await b.value("k"), await a.value("k")] == [b"v2", b"v2"]
    assert await a.metric("cache_invalidation_total", source="ttl") >= 1


async def test_jitter_only_shortens_ttls(world, redis, origin):
    a = await world.sidecar(redis, origin, {"ttl": 1000})
    keys = [f"k{number}" for number in range(200)]
    for key in keys:
        origin.put(key, b"v")
    await a.get_many(keys)
    await a.get("flushes the fills")
    ttls = [await redis.client.pttl(f"pannier:@things:{key}") / 1000 for key in keys]
    assert 880 < min(ttls) < 930 < 970 < max(ttls) <= 1000


async def test_l1_asks_redis_again_after_its_own_ttl(world, redis, origin):
    a = await world.sidecar(redis, origin, {"l1_ttl": 0.05})
    origin.put("k", b"v1")
    await a.get("k")
    await outlast(0.05)
    assert (await a.get("k")).tier == pb.TIER_L2


async def test_a_thousand_callers_on_five_sidecars_cause_one_load(world, redis, origin):
    sidecars = [await world.sidecar(redis, origin) for _ in range(5)]
    origin.put("k", b"v1")
    gate = origin.hold("k")
    calls = asyncio.gather(*(sidecar.value("k") for sidecar in sidecars for _ in range(200)))
    for sidecar in sidecars:
        await sidecar.reaches("cache_waiting_calls", 200)
    gate.open()
    assert set(await calls) == {b"v1"}
    assert origin.loads["k"] == 1


async def test_the_first_callers_deadline_fails_nobody_else(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin)
    origin.put("k", b"v1")
    gate = origin.hold("k")
    first = asyncio.create_task(a.get("k", timeout=0.5))
    await gate.reached.wait()
    others = asyncio.gather(*(a.value("k") for _ in range(99)))
    with fails_with("DEADLINE_EXCEEDED"):
        await first
    await a.reaches("cache_waiting_calls", 99)
    gate.open()
    assert await others == [b"v1"] * 99
    assert origin.loads["k"] == 1


async def test_a_load_of_three_lease_times_stays_the_only_one(world, redis, origin):
    a, b = [await world.sidecar(redis, origin, {"lease_ttl": 1.2}) for _ in range(2)]
    origin.put("k", b"v1")
    origin.delay = 3.6
    assert await asyncio.gather(a.value("k"), b.value("k")) == [b"v1", b"v1"]
    assert origin.loads["k"] == 1


async def test_a_killed_loader_is_replaced(world, redis, origin):
    a = await world.sidecar_process(redis, origin, {"lease_ttl": 0.5})
    b = await world.sidecar(redis, origin, {"lease_ttl": 0.5})
    origin.put("k", b"v1")
    gate = origin.hold("k")
    doomed = asyncio.create_task(a.get("k"))
    await gate.reached.wait()
    waiting = asyncio.create_task(b.value("k"))
    await b.reaches("cache_l2_miss_total", 1)
    a.kill()
    assert await redis.client.pttl("pannier:@things:k") <= 501
    assert await waiting == b"v1"
    with fails_with("UNAVAILABLE"):
        await doomed


@pytest.mark.parametrize("ending", ["fails", "no-store", "too large", "too many tags", "times out"])
async def test_a_load_that_caches_nothing_leaves_no_lease_flight_or_waiter(
    world, redis, origin, ending
):
    settings = origin.settings(timeout=1 if ending == "times out" else 30)
    a, b = [await world.sidecar(redis, settings, {"lease_ttl": "1h"}) for _ in range(2)]
    value = b"x" * (2**20 + 1) if ending == "too large" else b"v1"
    tags = [f"t{number}" for number in range(1025)] if ending == "too many tags" else None
    origin.put("k", value, tags=tags, cache_control="no-store" if ending == "no-store" else None)
    origin.status = 500 if ending == "fails" else None
    gates = [origin.hold("k"), origin.hold("k")]
    calls = asyncio.gather(a.value("k"), b.value("k"), return_exceptions=True)
    for sidecar in (a, b):
        await sidecar.reaches("cache_l2_miss_total", 1)
    for gate in gates if ending != "times out" else ():
        gate.open()
    for result in await calls:
        assert (
            isinstance(result, Exception) if ending in ("fails", "times out") else result == value
        )

    async def is_clean():
        return not await redis.client.exists("pannier:@things:k")

    await eventually(is_clean)
    for sidecar in (a, b):
        assert await sidecar.metric("cache_flights") + await sidecar.metric("cache_l1_entries") == 0
    assert await a.metric("cache_not_cached_total") == (ending not in ("fails", "times out"))


async def test_get_many_keeps_order_and_isolates_failures(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin, {"key": "{tenant}/{sku}"})
    origin.put("t/1", b"one")
    origin.put("t/2", b"two")
    await a.get("t/1")
    results = await a.get_many(["t/2", "shapeless", "t/1", "t/3", "t/2"])
    assert [(r.outcome, r.value, r.tier) for r in results] == [
        (pb.OUTCOME_FOUND, b"two", pb.TIER_ORIGIN),
        (pb.OUTCOME_FAILED, b"", pb.TIER_UNSPECIFIED),
        (pb.OUTCOME_FOUND, b"one", pb.TIER_L1),
        (pb.OUTCOME_NOT_FOUND, b"", pb.TIER_ORIGIN),
        (pb.OUTCOME_FOUND, b"two", pb.TIER_ORIGIN),
    ]
    assert "{tenant}/{sku}" in results[1].failure.message
    assert origin.loads == {"t/1": 1, "t/2": 1, "t/3": 1}


async def test_values_that_overflow_a_reply_can_be_asked_for_again(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin)
    values = {f"k{number}": bytes([number]) * 2**20 for number in range(9)}
    for key, value in values.items():
        origin.put(key, value)
    wanted, found = [*values, "k0", "k0", "k0", "k0"], {}
    for _ in range(6):
        results = list(zip(wanted, await a.get_many(wanted), strict=True))
        found |= {key: r.value for key, r in results if r.outcome == pb.OUTCOME_FOUND}
        wanted = [key for key, r in results if r.failure.code == 8]
    assert not wanted
    assert found == values
    assert set(origin.loads.values()) == {1}


async def test_any_key_works_and_collides_with_nothing(world, redis, origin):
    namespaces = {name: {} for name in ("things", "things.a", "a")}
    a, b = [await world.sidecar(redis, namespaces=namespaces) for _ in range(2)]
    rng = random.Random(2)
    keys = {"a:b", ":", "{pannier}:log", "pannier:{pannier}:log", ".a:b", "\0", " ", "é" * 512}
    keys |= {"".join(rng.choices("a:{}@\r\n\0%/.😀", k=rng.randint(1, 6))) for _ in range(100)}
    keys = sorted(keys)
    for name in namespaces:
        leases = await a.get_many(keys, namespace=name, want_lease=True)
        fills = [
            pb.FillRequest(key=key, lease=r.lease, record={"value": f"{name} {key}".encode()})
            for key, r in zip(keys, leases, strict=True)
        ]
        await a.call("FillMany", namespace=name, fills=fills)
    await a.invalidate(*keys, namespace="a")
    for name in ("things", "things.a"):
        results = await b.get_many(keys, namespace=name)
        assert [r.value.decode() for r in results] == [f"{name} {key}" for key in keys]
    assert {r.outcome for r in await b.get_many(keys, namespace="a")} == {pb.OUTCOME_MISS}
    assert await b.metric("cache_log_break_total") == 0


async def test_cold_reads_write_no_log_entries(world, redis, origin):
    a = await world.sidecar(redis, origin)
    results = await a.get_many([f"k{number}" for number in range(10_000)], timeout=100)
    assert {r.outcome for r in results} == {pb.OUTCOME_NOT_FOUND}
    assert await redis.client.xlen("pannier:{pannier}:log") == 1  # The start of the epoch.


async def test_it_is_healthy_before_its_origin_and_redis_and_serves_once_the_origin_is_up(world):
    port = free_port()
    origin = {"type": "http", "url": f"http://127.0.0.1:{port}/values/{{key}}"}
    a = await world.sidecar({"url": f"redis://127.0.0.1:{free_port()}"}, origin, join=False)
    assert (await a.ops("/healthz"))[0] == 200
    with fails_with("UNAVAILABLE"):
        await a.get("k")
    (await world.origin(port)).put("k", b"v1")
    assert await a.value("k") == b"v1"


async def test_no_admit_leaves_nothing_in_l1(world, redis, origin):
    a = await world.sidecar(redis, origin)
    origin.put("k", b"v1")
    tiers = [(await a.get("k", no_admit=True)).tier for _ in range(3)]
    assert tiers == [pb.TIER_ORIGIN, pb.TIER_L2, pb.TIER_L2]
    assert await a.metric("cache_l1_entries") == 0
    await a.get("k")
    assert (await a.get("k", no_admit=True)).tier == pb.TIER_L1


async def test_l1_stays_within_its_bounds(world, origin):
    a = await world.sidecar(None, origin, l1={"max_bytes": "1MiB"})
    b = await world.sidecar(None, origin, l1={"max_entries": 10})
    keys = [f"k{number}" for number in range(300)]
    for key in keys:
        origin.put(key, b"x" * 10_000)
    for sidecar in (a, b):
        await sidecar.get_many(keys)
    assert 2**19 < await a.metric("cache_l1_memory_bytes") <= 2**20
    assert await b.metric("cache_l1_entries") == 10


async def test_sigterm_fails_no_call_and_gives_leases_back(world, redis, origin):
    namespaces = {"things": {"origin": origin.settings()}, "aside": {"lease_ttl": "1h"}}
    a = await world.sidecar_process(redis, namespaces=namespaces)
    b = await world.sidecar(redis, namespaces=namespaces)
    assert (await a.get("k", namespace="aside", want_lease=True)).lease
    heir = asyncio.create_task(b.get("k", namespace="aside", want_lease=True))
    origin.put("k", b"v1")
    gate = origin.hold("k")
    calls = asyncio.gather(*(a.value("k") for _ in range(50)))
    await a.reaches("cache_waiting_calls", 50)
    stopped = asyncio.create_task(a.terminate())
    await eventually(lambda: a.logs()[-1]["event"] == "stopping")
    gate.open()
    assert await calls == [b"v1"] * 50
    assert await stopped == 0
    assert (await heir).lease
    await b.reaches("cache_fleet_members", 1)


async def test_a_full_reply_stops_fetching_values_that_it_cannot_carry(world, redis, origin):
    a, b = [await world.sidecar(redis, origin) for _ in range(2)]
    keys = [f"k{number}" for number in range(500)]
    for key in keys:
        origin.put(key, bytes(100_000))
    await a.prewarm(keys)
    results = await b.get_many(keys)
    assert sum(reply.outcome == pb.OUTCOME_FOUND for reply in results) == 41
    assert await b.metric("cache_l2_hit_total") < 250
