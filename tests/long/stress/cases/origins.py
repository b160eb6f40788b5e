"""Origins that are overloaded, slow or broken."""

import asyncio
from collections import Counter
from functools import partial

from benchmarks.goodput import CAPACITY, LEAST_SHARE
from benchmarks.support import go
from tests.long.stress.stage import case
from tests.stress.calls import expect, gets, load, offer, timed_get
from tests.transport.interop import CODES

OVERLOAD_SECONDS = 12


async def overload(stage, multiple, *, freezes_redis=False):
    """Distinct misses arrive at a multiple of the origin's capacity, and then at half of it."""
    server = stage.world.enter_context(go.origin(capacity=CAPACITY))
    origin = {"type": "http", "url": f"http://{server.address}/{{key}}"}
    pod = await stage.start(namespaces={"limited": {"origin": origin}})
    if freezes_redis:
        stage.redis.freeze()
    misses = partial(load, pod, "limited", keys=1_000_000, tiers="origin", deadline="5s")
    report, samples = await asyncio.gather(
        misses(rate=multiple * CAPACITY, seconds=OVERLOAD_SECONDS, may_fail=True),
        offer(pod, "200", 20, OVERLOAD_SECONDS, namespace="limited"),
    )
    await misses(first_key=1_000_000, rate=CAPACITY / 2, seconds=2, may_fail=True)
    await misses(first_key=2_000_000, rate=CAPACITY / 2, seconds=2)
    endings = await asyncio.gather(*samples)
    counts = Counter(status for status, _ in endings)
    counts += Counter({CODES[int(code)].name: count for code, count in report.failures.items()})
    counts["OK"] += report.calls
    goodput = sum(report.by_second[2:OVERLOAD_SECONDS]) / (OVERLOAD_SECONDS - 2)
    goodput *= counts["OK"] / report.calls
    assert goodput >= LEAST_SHARE * CAPACITY, (report.by_second, counts)
    await assert_refused_quickly(pod, counts, endings)
    return counts + Counter(percent_of_capacity=round(100 * goodput / CAPACITY))


async def assert_refused_quickly(pod, counts, endings):
    waits = sorted(seconds for status, seconds in endings if status != "OK")
    assert counts["RESOURCE_EXHAUSTED"] >= 0.99 * (counts.total() - counts["OK"]), counts
    assert waits[len(waits) * 8 // 10] < 1, waits
    await assert_shedding_is_named(pod, counts["RESOURCE_EXHAUSTED"])


async def assert_shedding_is_named(pod, refused):
    """Each cause has one log line, and the causes' counts cover every refusal."""
    causes = [line["cause"] for line in pod.logs() if line["event"].startswith("shedding")]
    assert len(causes) == len(set(causes)), causes
    counts = [await pod.metric("cache_origin_shed_total", cause=cause) for cause in causes]
    assert sum(counts) >= refused, (causes, counts)


@case
async def origin_overloaded_twice(stage):
    return await overload(stage, 2)


@case
async def origin_overloaded_ten_times(stage):
    return await overload(stage, 10)


@case
async def origin_overloaded_and_redis_frozen(stage):
    return await overload(stage, 10, freezes_redis=True)


@case
async def origin_says_retry_after(pod):
    endings = Counter()
    for _ in range(200):
        endings[(await timed_get(pod, "busy"))[0]] += 1
        await asyncio.sleep(0.01)
    assert await pod.metric("cache_origin_request_total") == 1
    await assert_shedding_is_named(pod, endings.total() - 1)
    return endings


@case
async def origin_takes_4_s(pod):
    endings = await asyncio.gather(*await offer(pod, "slow", 250, 16))
    counts = Counter(status for status, _ in endings)
    assert counts["OK"] >= LEAST_SHARE * 32 / 4 * 16, counts
    await assert_refused_quickly(pod, counts, endings)
    return counts


@case
async def origin_hangs(pod):
    statuses = "DEADLINE_EXCEEDED UNAVAILABLE RESOURCE_EXHAUSTED"
    return await expect(pod, statuses, gets("hang", 12_000), 10)


@case
async def origin_drips(pod):
    return await expect(
        pod, "DEADLINE_EXCEEDED UNAVAILABLE RESOURCE_EXHAUSTED", gets("drip", 500), 10
    )


@case
async def origin_stalls_after_4_mb(pod):
    return await expect(
        pod, "DEADLINE_EXCEEDED UNAVAILABLE RESOURCE_EXHAUSTED", gets("stall", 500), 10
    )


@case
async def origin_never_ends(pod):
    return await expect(pod, "RESOURCE_EXHAUSTED", gets("endless", 200), 10)


@case
async def origin_sends_1_gib_gzipped(pod):
    return await expect(pod, "RESOURCE_EXHAUSTED", gets("gzip", 200), 10)
