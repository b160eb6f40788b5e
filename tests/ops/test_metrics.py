import asyncio
from collections import Counter
from importlib.metadata import version

import aiohttp
from prometheus_client import ProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from pannier_sidecar.fleet import server_stats
from pannier_sidecar.ops import metrics
from pannier_sidecar.ops.server import LINES_PER_TURN
from tests.support.waiting import eventually

DURATION = "cache_read_duration_seconds"


async def test_every_read_is_in_its_tiers_histogram(world, redis, origin):
    origin.put("a", b"1")
    first, second = await world.sidecar(redis, origin), await world.sidecar(redis, origin)
    origin.delay = 0.06
    await first.get("a")
    for _ in range(201):
        await second.get("a")
    await second.get_many(["a"])

    assert await first.metric(f"{DURATION}_count", tier="origin") == 1
    assert await first.metric(f"{DURATION}_bucket", tier="origin", le="0.05") == 0
    assert await second.metric(f"{DURATION}_count", tier="l2") == 1
    assert await second.metric(f"{DURATION}_count", tier="l1") == 201
    assert await second.metric("cache_l1_hit_total") == 201
    assert await second.metric(f"{DURATION}_sum", tier="l1") > 0


async def test_rediss_own_counters_are_polled_and_not_asked_by_a_scrape(world, redis, monkeypatch):
    await redis.client.mget([f"missing-{number}" for number in range(5000)])
    monkeypatch.setattr(server_stats, "INTERVAL", 600)
    sidecar = await world.sidecar(redis)
    assert await eventually(lambda: sidecar.metric("cache_redis_keyspace_misses_total")) >= 5000

    before = await redis.calls("info")
    text = (await sidecar.ops("/metrics"))[1]
    assert await redis.calls("info") == before + 1  # The test's own.
    assert "cache_redis_evicted_keys_total 0.0" in text
    assert "cache_redis_keyspace_hits_total " in text


async def test_a_redis_that_refuses_info_has_no_counters(world):
    redis = await world.redis("user default on nopass ~* &* +@all -info")
    sidecar = await world.sidecar(redis)
    await sidecar.invalidate("a")
    assert "cache_redis_keyspace" not in (await sidecar.ops("/metrics"))[1]


async def test_the_region_and_the_version_are_labels(world):
    sidecar = await world.sidecar(region="eu")
    assert await sidecar.metric("cache_info", region="eu", version=version("pannier")) == 1


async def test_the_process_has_the_metrics_of_prometheuss_own_client(world):
    sidecar = await world.sidecar_process()
    await sidecar.ops("/metrics")  # The first scrape takes memory.
    text = (await sidecar.ops("/metrics"))[1]
    ours = {family.name: family for family in text_string_to_metric_families(text)}
    theirs = ProcessCollector(pid=lambda: sidecar.process.pid, registry=None).collect()
    assert {name for name in ours if name.startswith("process_")} == {it.name for it in theirs}
    drifts = {"process_open_fds": 3, "process_start_time_seconds": 1, "process_cpu_seconds": 0.1}
    for family in theirs:
        [expected], [sample] = family.samples, ours[family.name].samples
        drift = 2**22 if family.name.endswith("_bytes") else drifts.get(family.name, 0)
        assert (ours[family.name].type, sample.name) == (family.type, expected.name)
        assert sample.value == approx(expected.value, abs=drift)


async def test_scrapes_of_many_namespaces_let_the_loop_turn(world, monkeypatch):
    """A row that reads the count of turns shows how many namespaces each turn rendered."""
    loop, turns = asyncio.get_running_loop(), 0
    sidecar = await world.sidecar(namespaces={f"n{number}": {} for number in range(300)})
    reads = Counter()

    def count_turn():
        nonlocal turns, counting
        turns += 1
        counting = loop.call_soon(count_turn)

    def read(namespace):
        reads[turns] += 1
        return 1

    for number in range(10):
        monkeypatch.setitem(metrics.BY_NAMESPACE, f"row_{number}", ("A row", read))
    counting = loop.call_soon(count_turn)
    scrapes = await asyncio.gather(*(sidecar.ops("/metrics") for _ in range(3)))
    counting.cancel()
    assert max(reads.values()) <= LINES_PER_TURN
    assert [text.count("\nrow_9{") for _, text in scrapes] == [300] * 3


async def test_the_ops_port_only_reads_and_shows_no_key_value_or_secret(world, origin):
    origin.put("private-key", b"private-value", tags=["private-tag"])
    sidecar = await world.sidecar(None, origin.settings(headers={"Authorization": "private"}))
    await sidecar.get_many(["private-key", "private-absent"])
    await sidecar.invalidate("private-key", tags=["private-tag"])
    assert "private" not in (await sidecar.ops("/metrics"))[1]
    assert (await sidecar.ops("/"))[0] == 404
    async with aiohttp.request("POST", f"http://{sidecar.ops_address}/metrics") as response:
        assert response.status == 405
