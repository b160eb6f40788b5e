import asyncio
from uuid import uuid4

from tests.support.origin import Gate
from tests.support.statuses import fails_with
from tests.support.waiting import eventually
from tests.write_behind.support import DURABLE, behind, drained, put


async def test_reads_see_the_pending_write_after_an_invalidate_or_an_eviction(start, ledger, redis):
    a, b, ledger.status = await start(), await start(), 503
    ledger.history["k"].append(b"old")
    assert await b.value("k") == b"old"
    await put(a, "k", b"new", version=7)
    await b.serves("k", b"new")
    await b.invalidate(all=True)
    reply = await b.get("k")
    assert (reply.value, reply.version) == (b"new", 7)
    assert await redis.client.delete(*await redis.client.keys("pannier:@things:*"))
    assert await (await start()).value("k") == b"new"


async def test_a_read_that_a_whole_delivery_overtakes_is_not_cached(start, ledger, redis):
    sidecar = await start()
    ledger.history["k"].append(b"old")
    ledger.read_gate = gate = Gate()
    reading = asyncio.create_task(sidecar.value("k"))
    await gate.reached.wait()
    await put(sidecar, "k", b"new")
    await drained(redis)
    gate.open()
    await reading
    assert await sidecar.value("k") == b"new"


async def test_the_origins_own_record_replaces_the_pending_one(start, ledger):
    sidecar, gate = await start(), ledger.hold("k")
    ledger.headers = {"Pannier-Version": "12"}
    await put(sidecar, "k", b"1")
    assert (await sidecar.get("k")).version == 0
    gate.open()

    async def has_its_version():
        return (await sidecar.get("k")).version == 12

    await eventually(has_its_version)


async def test_loads_and_sets_fail_while_the_queue_is_unreachable(world, ledger):
    proxy = await world.proxy(await world.redis(*DURABLE))
    proxy.cut()
    namespace = behind(redis={"url": proxy.url, "timeout": 5})
    sidecar = await world.sidecar(await world.redis(), ledger.settings(), namespace)
    ledger.history["k"].append(b"old")
    with fails_with("UNAVAILABLE", "queue is unreachable"):
        await sidecar.get("k")
    with fails_with("UNAVAILABLE", "queue is unreachable"):
        await put(sidecar, "k", b"new")
    proxy.restore()
    await sidecar.reaches("cache_write_behind_reachable", 1)
    assert await sidecar.value("k") == b"old"

    ledger.status = 503
    await put(sidecar, "k", b"new")
    proxy.cut()
    with fails_with("UNAVAILABLE"):
        await sidecar.get("k")


async def test_a_new_bloom_filter_knows_the_pending_keys(world, start, ledger, redis):
    ledger.status = 503
    await put(await start(), "pending", b"1")
    origin = ledger.settings(keys_url=f"http://127.0.0.1:{ledger.port}/keys")
    sidecar = await world.sidecar(redis, origin, behind() | {"bloom": {"capacity": 1000}})

    async def refuses_made_up_keys():
        await sidecar.get(uuid4().hex)
        return await sidecar.metric("cache_refused_key_total")

    await eventually(refuses_made_up_keys)
    assert await sidecar.value("pending") == b"1"


async def test_a_read_asks_again_if_a_healthy_redis_hangs_up(world, redis, ledger):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, ledger.settings(), behind())
    ledger.history["the key"].append(b"v")
    await a.get("another")
    reply = proxy.hold(b"\r\nthe key\r\n")
    reading = asyncio.create_task(a.value("the key"))
    await reply.caught.wait()

    proxy.cut()
    proxy.restore()
    assert await reading == b"v"
