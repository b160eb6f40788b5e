"""One namespace, call or loader must not harm the others."""

import asyncio
import time
from collections import Counter

import pannier
from pannier.v1 import cache_pb2 as pb
from tests.long.stress.stage import case
from tests.long.vitals import descriptors, stalling_no_hit
from tests.stress.calls import ASIDE, expect, gets, offer, request
from tests.support.waiting import eventually

ROUND_TRIP = 0.02


def set_of(key):
    return request("Set", namespace=ASIDE, key=key, record={"value": b"v", "tags": [key, key[:4]]})


@case
async def slow_namespace_beside_a_healthy_one(stage):
    """An origin takes 4 s a reply, and its callers, who set no deadline, fill every limit."""
    pod = await stage.start(namespaces={"healthy": {"origin": stage.origin}})
    batches = [
        request("GetMany", keys=[f"slow-{call}-{number}" for number in range(1000)])
        for call in range(8)
    ]
    calls = [*batches, *gets("slow", 12_000)]
    slow = asyncio.ensure_future(expect(pod, "OK RESOURCE_EXHAUSTED", calls, 10))
    await eventually(lambda: pod.metric("cache_limit_refused_total"))
    healthy = await asyncio.gather(*await offer(pod, "small", 100, 2.5, namespace="healthy"))
    assert {status for status, _ in healthy} == {"OK"}, healthy

    async def commands():
        return (await stage.redis.client.info("stats"))["total_commands_processed"]

    await asyncio.sleep(2)
    before, began = await commands(), time.monotonic()
    endings = await slow
    rate = round((await commands() - before) / (time.monotonic() - began))
    assert rate < 1000, f"waiting cost Redis {rate} commands a second"
    return endings + Counter(healthy=len(healthy), commands_a_second=rate)


@case
async def l2_hit_beside_a_get_many(stage):
    """Redis is 20 ms away, and has every key."""
    proxy = await stage.world.proxy(stage.redis)
    pod, other = await stage.start({"url": proxy.url}), await stage.start()
    keys = [f"k{number}" for number in range(10_100)]
    await expect(other, "OK", [set_of(key) for key in keys])
    await other.invalidate("k", wait_for_fleet=True)  # The pod has then followed those Sets.
    get_many, proxy.delay = request("GetMany", namespace=ASIDE, keys=keys[:10_000]), ROUND_TRIP
    batch, trips = asyncio.ensure_future(expect(pod, "OK", [get_many])), []
    while not batch.done():
        began = time.monotonic()
        assert (await pod.get(keys.pop(), namespace=ASIDE)).tier == pb.TIER_L2
        trips.append((time.monotonic() - began) / ROUND_TRIP)
    assert max(trips) <= 3, trips
    return await batch + Counter(lone_hits=len(trips), most_round_trips=round(max(trips), 1))


@case
async def namespaces_1000(stage):
    names = [f"n{number}" for number in range(1000)]
    pod = await stage.start(namespaces={name: {"origin": stage.origin} for name in names})
    keys, most = [f"small-{number}" for number in range(10)], 0
    for name in names:
        assert all(result.value for result in await pod.get_many(keys, namespace=name))
        most = max(most, descriptors(pod))
    assert most < 100, f"{most} descriptors were open"
    async with stalling_no_hit(pod) as figures:
        for _ in range(3):
            await pod.ops("/metrics")
    return figures + Counter(descriptors=most)


@case
async def large_invalidations(pod, stage):
    """Of 10,000 keys, of 10,000 tags, of one tag on 10,000 records, and of the whole namespace."""
    other, figures = await stage.start(), Counter()
    for kind in ("keys", "tags", "tag", "all"):
        names = [f"{kind}-{number}" for number in range(10_000)]
        await expect(pod, "OK", [set_of(name) for name in names])
        for each in (pod, other):
            await each.get_many(names, namespace=ASIDE)
        what = {"tag": {"tags": ["tag-"]}, "all": {"all": True}}.get(kind, {kind: names})
        async with stalling_no_hit(pod) as sender, stalling_no_hit(other) as follower:
            await pod.call("Invalidate", namespace=ASIDE, wait_for_fleet=True, **what)
        figures |= sender | follower
    return figures


@case
async def hung_loader(pod, stage):
    """The Python client renews the lease of a loader that never returns."""
    other, has_begun = await stage.start(), asyncio.Event()

    async def hang(key):
        has_begun.set()
        await asyncio.Event().wait()

    loads = Counter()

    async def answer(key):
        loads["loads"] += 1
        return b"v"

    async with pannier.AsyncClient(pod.address) as a, pannier.AsyncClient(other.address) as b:
        here, there = (client.namespace(ASIDE, pannier.codecs.BYTES) for client in (a, b))
        hung = asyncio.ensure_future(here.get_or_load("k", hang))
        await has_begun.wait()
        began = time.monotonic()
        values = await asyncio.gather(*(there.get_or_load("k", answer) for _ in range(50)))
        seconds = time.monotonic() - began
        assert (set(values), loads["loads"]) == ({b"v"}, 1), loads
        assert await here.get_or_load("k", answer) == b"v"
        hung.cancel()
    assert seconds < 30, seconds
    return loads + Counter(seconds_waited=round(seconds))
