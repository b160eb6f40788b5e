"""Reads that a write, a refresh or a reload overtakes on their way."""

import asyncio

import grpc
import pytest

from pannier.v1 import cache_pb2 as pb
from tests.ops.support import held_get, reload
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually, outlast


async def put(sidecar, value):
    return await sidecar.call("Set", key="k", record={"value": value})


async def fill(sidecar, value):
    assert await sidecar.fill("k", (await sidecar.get("k", want_lease=True)).lease, value)


@pytest.mark.parametrize("case", ["sets", "invalidations", "origin", "client lease"])
async def test_a_read_does_not_wait_for_the_writes_that_came_after_it(world, redis, origin, case):
    origin.put("k", b"v")
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, origin if case == "origin" else None, {"set_hold_off": 0})
    proxy.delay = 0.02
    has_written = asyncio.Event()

    async def write_without_a_pause():
        writes = []
        while not has_written.is_set() or not reading.done():
            write = put(a, b"v") if case == "sets" else a.invalidate("k")
            writes.append(asyncio.create_task(write))
            writes[-1].add_done_callback(lambda _: has_written.set())
            await asyncio.sleep(0.004)
        await asyncio.gather(*writes)

    async def read():
        await has_written.wait()
        return await a.get("k", want_lease=case == "client lease", timeout=3)

    reading = asyncio.create_task(read())
    await write_without_a_pause()
    reply = await reading
    assert reply.value == (b"v" if case in ("sets", "origin") else b"")
    assert bool(reply.lease) == (case == "client lease")
    if reply.lease:
        assert not await a.fill("k", reply.lease, b"old")


@pytest.mark.uncompiled
async def test_a_key_is_no_miss_when_its_refresh_outlasts_l1_ttl(world, redis):
    a = await world.sidecar(redis, None, {"l1_ttl": 0.5, "ttl": 60})
    await fill(a, b"v")

    store = a.daemon.cache.namespaces[NAMESPACE].store
    # The next read wins the draw for an early refresh.
    store.table.confirm("k", 0)
    store.freshness.serve_until, store.freshness.draw_lead = lambda _: 0, lambda _: 60
    assert (await a.get("k", want_lease=True)).lease
    await outlast(0.5)
    assert await a.value("k") == b"v"


async def test_a_key_is_no_miss_when_it_is_overwritten_during_a_refresh(world, redis):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, max_invalidation_delay=120)
    await fill(a, b"v1")
    namespace = a.daemon.cache.namespaces[NAMESPACE]
    hold = proxy.hold(b"HMGET")
    namespace.reader.refresh("k", namespace.store.get("k").load_id)
    namespace.store.table.drop("k")  # As an eviction would.
    await hold.caught.wait()
    reading = asyncio.create_task(a.get("k"))
    await a.reaches("cache_coalesced_total", 1)
    writing = asyncio.create_task(put(a, b"v2"))
    await eventually(lambda: not namespace.reader.current)
    proxy.restore()
    await writing
    assert (await reading).outcome == pb.OUTCOME_FOUND


async def test_a_load_that_spans_a_reload_gives_the_former_settings_no_value(world, redis, origin):
    origin.put("k", b"v1")
    a, b = [await world.sidecar(redis, origin, {"tags": ["former"]}) for _ in range(2)]
    call, gate = await held_get(a, origin, "k")
    await reload(a, redis, origin, {"tags": ["new"]})
    gate.open()
    await call
    assert await b.value("k") == b"v1"
    origin.put("k", b"v2")
    await b.invalidate(tags=["former"])
    assert await b.value("k") == b"v2"


@pytest.mark.parametrize("before", ["had an origin", "was removed"])
async def test_a_moment_from_before_a_namespace_took_sets_is_too_old(
    world, maybe_redis, origin, before
):
    a = await world.sidecar(maybe_redis, origin if before == "had an origin" else None)
    moment = (await a.stub.Describe(pb.DescribeRequest())).as_of
    await a.invalidate("k")
    if maybe_redis:
        await maybe_redis.client.delete("pannier:@things:k")
    if before == "was removed":
        await reload(a, maybe_redis, namespaces={"others": {}})
    await reload(a, maybe_redis)
    assert not (await a.call("Set", key="k", record={"value": b"old"}, as_of=moment)).applied
    moment = (await a.get("k")).as_of
    assert (await a.call("Set", key="k", record={"value": b"new"}, as_of=moment)).applied


async def test_a_read_that_awaits_its_token_is_not_served_by_a_removed_namespace(
    world, redis, origin
):
    proxy = await world.proxy(redis)
    others = {"others": {}}
    both = others | {NAMESPACE: {"origin": origin.settings()}}
    a, b = [
        await world.sidecar(way, namespaces=both, max_invalidation_delay=120)
        for way in (proxy, redis)
    ]
    origin.put("k", b"old")
    await b.get("k")
    await eventually(lambda: redis.client.hexists("pannier:@things:k", f"1v{origin.schema}"))
    hold = proxy.hold()
    token = (await b.invalidate(all=True)).consistency_token
    reading = asyncio.create_task(a.get("k", consistency_token=token))
    await hold.caught.wait()
    await a.get_many([])  # It follows the Get on their connection.
    await reload(a, proxy, namespaces=others, max_invalidation_delay=120)
    proxy.restore()
    with pytest.raises(grpc.RpcError, match="unknown namespace"):
        await reading
