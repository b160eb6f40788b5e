"""The fleet's bookkeeping under load and faults, which must cost neither Redis nor the cache."""

import asyncio
import time
from collections import Counter

from pannier.v1 import cache_pb2 as pb
from tests.long.stress.stage import case
from tests.stress.calls import ASIDE, expect, request
from tests.support.statuses import fails_with
from tests.support.tokens import made_up_tokens
from tests.support.topologies import Cluster, Sentinel
from tests.topologies.fleets import stored_as, tiers

KEYS = [f"small-{number}" for number in range(500)]


@case
async def invalidate_2_000_000_keys(stage):
    await stage.redis.client.config_set("maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
    pod, most = await stage.start(), 0
    await pod.get_many(KEYS)
    for call in range(200):
        await pod.invalidate(*(f"{call}:{number:050}" for number in range(10_000)))
        most = max(most, (await stage.redis.client.info("memory"))["used_memory"])
    assert most < 25 << 20, f"Redis used {most} bytes"
    assert await tiers(await stage.start(), KEYS) == {"L2"}
    return Counter(most_mib_in_redis=most >> 20)


@case
async def join_with_50_000_marks(pod, stage):
    for call in range(5):
        await pod.invalidate(tags=[f"{call}:{number}" for number in range(10_000)])
    await stage.redis.client.config_resetstat()
    assert await (await stage.start()).metric("cache_tag_marks") == 50_000
    latencies = await stage.redis.client.info("latencystats")
    slowest_ms = max(each["p99.9"] for each in latencies.values()) / 1000
    assert slowest_ms < 20, latencies
    return Counter(slowest_command_ms=round(slowest_ms, 1))


@case
async def follow_50_000_tags_in_12_namespaces(stage):
    namespaces = {f"n{number}": {} for number in range(12)}
    follower, writer = [await stage.start(namespaces=namespaces) for _ in range(2)]
    for name in namespaces:
        for call in range(5):
            tags = [f"{call}:{number:030}" for number in range(10_000)]
            await writer.invalidate(namespace=name, tags=tags)
    await writer.invalidate("last", wait_for_fleet=True)
    return Counter(marks=int(await follower.metric("cache_tag_marks")))


@case
async def dead_shard(stage):
    redis = await Cluster(stage.world).start(replicas=0)
    a, b = [await stage.start(redis.settings(user)) for user in "ab"]
    shards = {key: redis.primary(stored_as(key)) for key in KEYS}
    spared = redis.primary(), redis.primary(f"pannier:@{ASIDE}:bystander")
    dead = next(node for node in redis.nodes if node not in spared)
    lost = [key for key in KEYS if shards[key] is dead]
    healthy = [key for key in KEYS if shards[key] is not dead]
    await b.get_many(KEYS)
    dead.kill()
    with fails_with("UNAVAILABLE", "retried"):
        await a.invalidate(*lost)
    for key in healthy:
        await a.invalidate(key)
    await asyncio.sleep(2)  # max_invalidation_delay
    assert await tiers(b, healthy) == {"ORIGIN"}
    await dead.start()
    return Counter(OK=len(healthy))


@case
async def made_up_tokens_3000(pod):
    await pod.get("small")
    tokens = made_up_tokens((await pod.invalidate("another")).consistency_token, 3000)
    calls = [request("Get", key="small", consistency_token=token) for token in tokens]
    endings = await expect(pod, "OK", calls, 10)
    assert await pod.metric("cache_origin_request_total") == 1
    return endings


@case
async def purges_on_three_pods(pod, stage):
    for _ in range(2):
        await stage.start()
    await pod.invalidate("k", wait_for_fleet=True)  # The first waits for a young list of members.
    began = time.monotonic()
    for key in KEYS[:120]:
        assert len((await pod.invalidate(key, wait_for_fleet=True)).confirmed) == 3
    seconds = time.monotonic() - began
    assert seconds < 3, seconds
    calls = [request("Invalidate", keys=[key], wait_for_fleet=True) for key in KEYS * 10]
    return await expect(pod, "OK", calls, 10) + Counter(ms_for_120=round(seconds * 1000))


@case
async def stop_during_a_failover(stage):
    redis = await Sentinel(stage.world).start()
    a, b = [await stage.start(redis.settings(user)) for user in "ab"]
    await a.get_many(KEYS)
    assert await tiers(b, KEYS) == {"L2"}
    await redis.replicated()
    (primary := redis.primary()).kill()
    await asyncio.gather(b.terminate(), redis.promote_replica(primary))
    await a.joined()
    await asyncio.sleep(4)  # Until the stopped sidecar's trust has run out, and been missed.
    assert await tiers(a, KEYS) == {"L1"}
    assert await tiers(await stage.start(redis.settings("c")), KEYS) == {"L2"}
    return Counter(kept=len(KEYS))


@case
async def new_pod_and_long_lived_records(stage):
    """Their own TTL is longer than the namespace's, and another tag has been invalidated."""
    brief = {"brief": {"ttl": 1}}
    pod = await stage.start(namespaces=brief)
    record = pb.CacheRecord(value=b"v", tags=["mine"], ttl_ms=3_600_000)
    await expect(pod, "OK", [request("Set", namespace="brief", key=k, record=record) for k in KEYS])
    await pod.invalidate(namespace="brief", tags=["unrelated"])
    await asyncio.sleep(6)
    results = await (await stage.start(namespaces=brief)).get_many(KEYS, namespace="brief")
    assert {result.value for result in results} == {b"v"}
    return Counter(kept=len(results))
