import asyncio

import pytest

from tests.clients.every_language.application import fails, has_waiter
from tests.support.waiting import eventually


async def test_a_stampede_across_the_fleet_causes_one_load(fleet, app, other_app):
    for value in (b"first", b"after a delete"):
        calls = [each.get_or_load("a") for each in (app, other_app) for _ in range(50)]
        await eventually(lambda calls=calls: any(call.has_loaded for call in calls))
        for sidecar in fleet:
            await has_waiter(sidecar)
        assert await asyncio.gather(*(call.finish(value) for call in calls)) == [value] * 100
        assert sum(call.has_loaded for call in calls) == 1
        await app.invalidate("a")
        await fleet[1].serves("a", None)


@pytest.mark.parametrize("change", [{"keys": ["a"]}, {"tags": ["t"]}], ids=["key", "tag"])
async def test_a_slow_load_does_not_bring_an_invalidated_value_back(fleet, app, other_app, change):
    slow = await app.get_or_load("a", tags=["t"]).loading()
    await fleet[1].call("Invalidate", **change)
    assert await slow.finish(b"old") == b"old"
    assert await other_app.get_or_load("a", tags=["t"]).finish(b"new") == b"new"
    await fleet[0].serves("a", b"new")
    assert await app.get("a") == b"new"


async def test_a_call_after_an_invalidation_does_not_join_an_older_load(pod, app, other_app):
    slow = await app.get_or_load("a").loading()
    await other_app.invalidate("a")
    assert await app.get_or_load("a").finish(b"new") == b"new"
    assert await slow.finish(b"old") == b"old"
    assert await app.get("a") == b"new"


async def test_not_found_is_cached_until_one_of_its_tags_is_invalidated(pod, app, other_app):
    assert await app.get_or_load("a", tags=["t"]).finish(None) is None
    await other_app.invalidate(tags=["unrelated"])
    assert await app.get_or_load("a", tags=["t"]).finish(b"too soon") is None
    await other_app.invalidate(tags=["t"])
    assert await app.get_or_load("a", tags=["t"]).finish(b"made") == b"made"


@pytest.mark.parametrize(("ending", "error"), [("fail", "loader"), ("cancel", "cancelled")])
async def test_a_loader_that_ends_early_passes_its_lease_on(pod, app, other_app, ending, error):
    holder = await app.get_or_load("a").loading()
    waiter = other_app.get_or_load("a").finish(b"second")
    await has_waiter(pod)
    with fails(error):
        await getattr(holder, ending)()
    assert await waiter == b"second"
    assert await app.get("a") == b"second"


async def test_a_cancelled_waiter_leaves_at_once_and_takes_no_lease(pod, app, other_app):
    holder = await app.get_or_load("a").loading()
    waiter = other_app.get_or_load("a")
    await has_waiter(pod)
    with fails("cancelled"):
        await waiter.cancel()
    await pod.reaches("cache_waiting_calls", 0)
    with fails("loader"):
        await holder.fail()
    assert await app.get_or_load("a").finish(b"third") == b"third"
    assert not waiter.has_loaded


async def test_a_load_may_outlast_its_lease_and_its_waiters_timeout(start, app, other_app):
    sidecar = await start(namespace={"lease_ttl": 1})
    await app.connect(sidecar)
    await other_app.connect(sidecar, timeout=1)
    holder = await app.get_or_load("a").loading()
    waiter = other_app.get_or_load("a").finish(b"second")
    await has_waiter(sidecar)

    # A lease that began later, and that nobody renews, shows when the first would have run out.
    await sidecar.get("clock", want_lease=True)
    next_lease = (await sidecar.get("clock", want_lease=True)).lease
    await sidecar.fill("clock", next_lease, b"")

    assert await holder.finish(b"slow") == await waiter == b"slow"
    assert await sidecar.value("a") == b"slow"


async def test_a_batch_loads_only_what_nobody_has_or_is_loading(fleet, app, other_app):
    await app.get_or_load("cached").finish(b"cached")
    slow = await other_app.get_or_load("slow").loading()
    batch = await app.get_or_load_many(["cached", "slow", "a", "a", "absent"], ["tag"]).loading()
    batch.finish({"a": b"a"})
    await slow.finish(b"slow")
    assert await batch == ({"cached": b"cached", "slow": b"slow", "a": b"a"}, {})
    assert [sorted(keys) for keys in batch.batches] == [["a", "absent"]]
    again = app.get_or_load_many(["a", "absent"])
    assert await again == ({"a": b"a"}, {})
    await app.invalidate(tags=["tag"])
    assert await app.get("a") is None


async def test_two_batches_that_overlap_do_not_wait_for_each_other(start, app, other_app):
    sidecar = await start(limits={"max_keys_per_call": 7})
    source = {f"key{number}": b"%d" % number for number in range(30)}
    await asyncio.gather(app.connect(sidecar), other_app.connect(sidecar))
    calls = app.get_or_load_many(list(source)), other_app.get_or_load_many(list(source)[::-1])
    assert await asyncio.gather(*(call.finish(source) for call in calls)) == [(source, {})] * 2
    assert sorted(key for call in calls for keys in call.batches for key in keys) == sorted(source)


async def test_a_batch_loader_that_fails_gives_its_leases_back(pod, app, other_app):
    with fails("loader"):
        await (await app.get_or_load_many(["a", "b"]).loading()).fail()
    assert await other_app.get_or_load("b").finish(b"b") == b"b"


async def test_a_failed_refresh_serves_what_is_cached_and_logs_the_loaders_error(start, app):
    await app.connect(await start(namespace={"ttl": 0.05, "stale_while_revalidate": 600}))
    await app.get_or_load("a").finish(b"cached")
    await asyncio.sleep(0.1)
    assert await (await app.get_or_load("a").loading()).fail() == b"cached"
    assert await app.logs("things", "refresh")
    assert await app.logs("the source is down")
