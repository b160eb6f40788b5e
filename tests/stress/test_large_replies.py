"""Replies that add up to more than the sidecar may hold still reach a client that reads."""

import asyncio

from pannier_sidecar.rpc.transport.budget import TOTAL_BYTES

VALUE = bytes(1_000_000)
CALLS = TOTAL_BYTES // len(VALUE)


async def test_a_stampede_on_a_large_value_is_served_by_one_load(world, origin):
    pod, gate = await world.sidecar(None, origin), origin.hold("k")
    origin.put("k", VALUE)
    values = asyncio.gather(*(pod.value("k") for _ in range(CALLS)))
    await pod.reaches("cache_waiting_calls", CALLS)
    gate.open()
    assert set(await values) == {VALUE}
    assert origin.loads["k"] == 1
    assert await pod.metric("cache_l1_hit_total") == 0, "a call was answered twice"


async def test_no_lease_is_lost_in_a_burst_of_large_replies(world):
    all_may_wait = {"max_waiting_bytes": 2 * CALLS * len(VALUE)}
    pod = await world.sidecar(namespace={"lease_ttl": 100}, limits=all_may_wait)
    await pod.call("Set", key="k", record={"value": VALUE})
    calls = (pod.get_many(["k", f"new{number}"], want_lease=True) for number in range(CALLS))
    for large, missing in await asyncio.gather(*calls):
        assert large.value == VALUE
        assert missing.lease


async def test_loads_wait_while_redis_has_yet_to_take_earlier_values(world, redis, origin):
    proxy = await world.proxy(redis)
    pod = await world.sidecar(proxy, origin.settings(max_concurrency=1))
    keys, gate = [str(number) for number in range(20)], origin.hold("0")
    for key in keys:
        origin.put(key, VALUE)
    first = asyncio.ensure_future(pod.value("0"))
    await gate.reached.wait()
    rest = asyncio.gather(*map(pod.value, keys[1:]))
    await pod.reaches("cache_origin_queued", 19)
    proxy.hold()
    gate.open()
    await pod.reaches("cache_origin_in_flight", 0)
    assert await pod.metric("cache_origin_queued") > 10
    proxy.restore()
    assert {await first, *await rest} == {VALUE}
