import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with

FOR_EVER = {"lease_ttl": "1h"}


@pytest.fixture
async def pair(world, maybe_redis):
    """Two sidecars of a fleet, or the same lone sidecar twice."""
    a = await world.sidecar(maybe_redis, None, FOR_EVER)
    return a, await world.sidecar(maybe_redis, None, FOR_EVER) if maybe_redis else a


async def waiting_for(sidecar, key):
    call = asyncio.create_task(sidecar.get(key, want_lease=True))
    await sidecar.reaches("cache_waiting_calls", 1)
    return call


async def test_one_caller_loads_and_the_others_get_its_value(pair):
    a, b = pair
    miss = await a.get("k")
    assert (miss.outcome, miss.lease) == (pb.OUTCOME_MISS, b"")
    granted = await a.get("k", want_lease=True)
    assert (granted.outcome, granted.lease_ttl_ms) == (pb.OUTCOME_MISS, 3_600_000)
    assert (await b.get("k")).outcome == pb.OUTCOME_MISS
    told = await b.get("k", want_lease=True, when_loading=pb.WHEN_LOADING_RETURN)
    assert (told.outcome, told.lease) == (pb.OUTCOME_LOADING, b"")
    waiter = await waiting_for(b, "k")
    assert await a.fill("k", granted.lease, b"v1", version=3)
    reply = await waiter
    assert (reply.value, reply.version, reply.lease) == (b"v1", 3, b"")
    assert (await a.get("k")).tier == pb.TIER_L1
    assert not await a.fill("k", granted.lease, b"again")
    assert await a.value("k") == b"v1"


async def test_a_failed_load_passes_the_lease_on(pair):
    a, b = pair
    lease = (await a.get("k", want_lease=True)).lease
    waiter = await waiting_for(b, "k")
    assert not (await a.call("Fill", key="k", lease=lease, failure={"code": 14})).stored
    assert (await b.call("Fill", key="k", lease=(await waiter).lease, not_found=True)).stored
    assert (await a.get("k")).outcome == pb.OUTCOME_NOT_FOUND


@pytest.mark.parametrize("what", [{"keys": ["k"]}, {"tags": ["t"]}, {"all": True}])
async def test_a_fill_cannot_undo_an_invalidation(pair, what):
    a, b = pair
    lease = (await a.get("k", want_lease=True)).lease
    waiter = await waiting_for(a, "k")
    token = (await b.call("Invalidate", **what)).consistency_token
    await a.get("other", consistency_token=token)
    assert not await a.fill("k", lease, b"old", tags=["t"])
    heir = await waiter
    assert heir.outcome == pb.OUTCOME_MISS
    assert await a.fill("k", heir.lease, b"new", tags=["t"])
    assert [await a.value("k"), await b.value("k")] == [b"new", b"new"]


async def test_a_lease_lasts_while_it_is_renewed_and_no_longer(world, maybe_redis):
    a = await world.sidecar(maybe_redis, None, {"lease_ttl": 1})
    kept, dropped = await a.get_many(["kept", "dropped"], want_lease=True)
    heir = asyncio.create_task(a.get("dropped", want_lease=True))
    while not heir.done():
        assert not (await a.call("RenewLeases", leases={"kept": kept.lease})).lost_keys
        await asyncio.wait([heir], timeout=0.1)
    leases = {"kept": kept.lease, "dropped": dropped.lease}
    assert (await a.call("RenewLeases", leases=leases)).lost_keys == ["dropped"]
    assert not await a.fill("dropped", dropped.lease, b"late")
    assert await a.fill("dropped", heir.result().lease, b"v")
    assert await a.fill("kept", kept.lease, b"v")


async def test_batches_that_want_the_same_keys_in_opposite_orders_do_not_deadlock(pair):
    a, b = pair
    keys = [f"k{number}" for number in range(50)]

    async def load_all(sidecar, wanted):
        loaded = []
        while wanted:
            results = dict(
                zip(wanted, await sidecar.get_many(wanted, want_lease=True), strict=True)
            )
            fills = [
                {"key": key, "lease": reply.lease, "record": {"value": b"v"}}
                for key, reply in results.items()
                if reply.lease
            ]
            assert all(r.stored for r in (await sidecar.call("FillMany", fills=fills)).results)
            loaded += [fill["key"] for fill in fills]
            wanted = [key for key, reply in results.items() if reply.outcome == pb.OUTCOME_LOADING]
        return loaded

    first, second = await asyncio.gather(load_all(a, keys), load_all(b, keys[::-1]))
    assert sorted(first + second) == sorted(keys)


async def test_a_waiting_batch_returns_as_soon_as_it_inherits_one_lease(pair):
    a, b = pair
    first, _ = await a.get_many(["x", "y"], want_lease=True)
    batch = asyncio.create_task(b.get_many(["y", "x"], want_lease=True))
    await b.reaches("cache_waiting_calls", 1)
    await a.call("Fill", key="x", lease=first.lease, failure={})
    y, x = await batch
    assert (y.outcome, bool(y.lease), bool(x.lease)) == (pb.OUTCOME_LOADING, False, True)


async def test_a_waiter_that_has_gone_is_not_given_the_lease(pair):
    a, b = pair
    lease = (await a.get("k", want_lease=True)).lease
    (await waiting_for(b, "k")).cancel()
    await b.reaches("cache_waiting_calls", 0)
    await a.call("Fill", key="k", lease=lease, failure={})
    assert (await a.get("k", want_lease=True)).lease


async def test_a_fill_past_a_limit_is_refused_but_frees_its_waiters(pair):
    a, _ = pair
    value = b"x" * (2**20 + 1)
    lease = (await a.get("k", want_lease=True)).lease
    waiter = await waiting_for(a, "k")
    with fails_with("RESOURCE_EXHAUSTED", "limits.max_value_bytes"):
        await a.fill("k", lease, value)
    assert (await waiter).value == value
    assert (await a.get("k", want_lease=True)).lease


async def test_a_records_own_ttl_replaces_the_namespaces(pair):
    a, b = pair
    assert await a.fill("k", (await a.get("k", want_lease=True)).lease, b"v", ttl_ms=200)
    await b.serves("k", None)
    await a.serves("k", None)
    assert await a.fill("k", (await a.get("k", want_lease=True)).lease, b"v", ttl_ms=2**64 - 1)
    assert await b.value("k") == b"v"


async def test_a_fill_expires_even_if_its_lease_was_all_that_the_key_had(world, redis):
    sidecar, name = await world.sidecar(redis), "pannier:@things:k"
    lease = (await sidecar.get("k", want_lease=True)).lease
    # Another schema's uncacheable load does this.
    assert await redis.client.hdel(name, "1next")
    assert await sidecar.fill("k", lease, b"v")
    assert await redis.client.pttl(name) > 0
