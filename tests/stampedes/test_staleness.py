import asyncio

import pytest

from pannier.v1 import cache_pb2 as pb
from tests.support.statuses import fails_with
from tests.support.waiting import outlast

BRIEF = {"ttl": 0.1, "early_refresh_beta": 0}
# Any read in the second half of the TTL is due.
EAGER = {"ttl": 2, "ttl_jitter": 0, "early_refresh_beta": 1e9}


async def expired(sidecar, origin):
    """Caches v1, lets it pass its TTL, and leaves v2 at the origin."""
    origin.put("k", b"v1", tags=["t"])
    await sidecar.get("k")
    origin.put("k", b"v2")
    await outlast(0.1)


def seen(reply):
    return reply.value, reply.stale


async def test_stale_while_revalidate_answers_at_once_while_one_load_runs(world, redis, origin):
    settings = {**BRIEF, "stale_while_revalidate": "1h"}
    a, b = [await world.sidecar(redis, origin, settings) for _ in range(2)]
    await expired(a, origin)
    gate = origin.hold("k")
    for sidecar in (a, b, a, b):
        assert seen(await sidecar.get("k")) == (b"v1", True)
    await gate.reached.wait()
    assert origin.loads["k"] == 2
    gate.open()
    for sidecar in (a, b):
        await sidecar.serves("k", b"v2")


@pytest.mark.parametrize("setting", ["stale_while_revalidate", "stale_if_error"])
async def test_a_stale_window_ends(world, maybe_redis, origin, setting):
    a = await world.sidecar(maybe_redis, origin, {**BRIEF, setting: 0.05})
    await expired(a, origin)
    await outlast(0.05)
    origin.status = 500
    with fails_with("UNAVAILABLE"):
        await a.get("k")


@pytest.mark.parametrize("what", [{"keys": ["k"]}, {"tags": ["t"]}, {"all": True}])
async def test_stale_if_error_never_serves_an_invalidated_value(world, maybe_redis, origin, what):
    settings = {**BRIEF, "stale_if_error": "1h"}
    a = await world.sidecar(maybe_redis, origin, settings)
    b = await world.sidecar(maybe_redis, origin, settings) if maybe_redis else a
    await expired(a, origin)
    origin.status = 500
    assert [seen(await sidecar.get("k")) for sidecar in (a, b)] == [(b"v1", True)] * 2
    token = (await a.call("Invalidate", **what)).consistency_token
    for sidecar in (a, b):
        with fails_with("UNAVAILABLE"):
            await sidecar.get("k", consistency_token=token)


async def test_a_deleted_key_is_not_served_stale_later(world, maybe_redis, origin):
    a = await world.sidecar(maybe_redis, origin, {**BRIEF, "stale_if_error": 60, "negative_ttl": 0})
    await expired(a, origin)
    origin.delete("k")
    assert await a.value("k") is None
    origin.status = 500
    with fails_with("UNAVAILABLE"):
        await a.get("k")


async def test_a_soft_timeout_answers_stale_while_the_load_goes_on(world, maybe_redis, origin):
    settings = {**BRIEF, "stale_if_error": "1h", "soft_timeout": 0.05}
    a = await world.sidecar(maybe_redis, origin, settings)
    await expired(a, origin)
    gate = origin.hold("k")
    assert seen(await a.get("k")) == (b"v1", True)
    await gate.reached.wait()
    gate.open()
    await a.reaches("cache_flights", 0)
    origin.status = 500
    assert await a.value("k") == b"v2"


async def test_a_caller_chooses_what_to_do_about_a_load_under_way(world, redis, origin):
    a, b = [await world.sidecar(redis, origin, {**BRIEF, "stale_if_error": "1h"}) for _ in range(2)]
    await expired(a, origin)
    gate = origin.hold("k")
    loader = asyncio.create_task(a.get("k", when_loading=pb.WHEN_LOADING_RETURN))
    await gate.reached.wait()
    for sidecar in (a, b):
        told = await sidecar.get("k", when_loading=pb.WHEN_LOADING_RETURN)
        assert told.outcome == pb.OUTCOME_LOADING
        assert seen(await sidecar.get("k", when_loading=pb.WHEN_LOADING_STALE)) == (b"v1", True)
    waiter = asyncio.create_task(b.get("k"))
    await b.reaches("cache_waiting_calls", 1)
    gate.open()
    assert [seen(await loader), seen(await waiter)] == [(b"v2", False)] * 2


async def test_five_sidecars_refresh_a_hot_key_once_and_nobody_waits(world, redis, origin):
    sidecars = [await world.sidecar(redis, origin, {**EAGER, "ttl": 4}) for _ in range(5)]
    origin.put("k", b"v1")
    for sidecar in sidecars:
        await sidecar.get("k")
    origin.put("k", b"v2")
    gate = origin.hold("k")
    await outlast(2)
    for sidecar in sidecars:
        reply = await sidecar.get("k")
        assert (reply.value, reply.stale, reply.tier) == (b"v1", False, pb.TIER_L1)
    for sidecar in sidecars:
        await sidecar.reaches("cache_refresh_total", 1)
    await gate.reached.wait()
    gate.open()
    for sidecar in sidecars:
        await sidecar.reaches("cache_flights", 0)
        assert await sidecar.value("k") == b"v2"
    assert origin.loads["k"] == 2


async def test_in_cache_aside_one_caller_gets_the_value_with_a_lease(world, maybe_redis):
    a = await world.sidecar(maybe_redis, None, {**EAGER, "ttl": 3})
    b = await world.sidecar(maybe_redis, None, {**EAGER, "ttl": 3}) if maybe_redis else a
    await a.fill("k", (await a.get("k", want_lease=True)).lease, b"v1")
    await b.get("k")
    await outlast(1.5)
    await a.get("k")  # A reader that takes no leases must not use the turn up.
    replies = await asyncio.gather(*(s.get("k", want_lease=True) for s in (a, b) * 5))
    assert {seen(reply) for reply in replies} == {(b"v1", False)}
    [(holder, lease)] = [(s, r.lease) for s, r in zip((a, b) * 5, replies, strict=True) if r.lease]
    assert await holder.fill("k", lease, b"v2")
    for sidecar in (a, b):
        await sidecar.serves("k", b"v2")


async def test_in_cache_aside_a_stale_value_comes_with_one_lease(world, maybe_redis):
    a = await world.sidecar(maybe_redis, None, {**BRIEF, "stale_while_revalidate": "1h"})
    await a.fill("k", (await a.get("k", want_lease=True)).lease, b"v1")
    await outlast(0.1)
    replies = [await a.get("k"), *[await a.get("k", want_lease=True) for _ in range(3)]]
    assert {seen(reply) for reply in replies} == {(b"v1", True)}
    assert [bool(reply.lease) for reply in replies] == [False, True, False, False]
