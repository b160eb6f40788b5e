"""A deploy changes a cached class, so that one release cannot decode what the other has cached."""

import asyncio

import pytest

from tests.clients.every_language.application import fails, hold_near


@pytest.fixture(params=["one pod", "two pods"])
async def releases(request, start, redis, app, other_app):
    """`other_app` is the old release, which has cached `a` and `b`."""
    # A purge on a new Redis lasts this long, since the list of members may be short.
    settings = {"max_invalidation_delay": 1}
    sidecar = await start(redis, **settings)
    await app.connect(sidecar, shape="new:")
    await other_app.connect(
        sidecar if request.param == "one pod" else await start(redis, **settings), shape="old:"
    )
    for key in "ab":
        await other_app.get_or_load(key).finish(b"1")
    return sidecar


async def test_a_loader_replaces_the_value_once_with_one_warning(releases, app):
    with fails("codec"):
        await app.get("a")
    for key in "ab":
        calls = [app.get_or_load(key).finish(b"2") for _ in range(10)]
        assert await asyncio.gather(*calls) == [b"2"] * 10
        assert sum(call.has_loaded for call in calls) == 1
        assert await hold_near(app, releases, key) == b"2"
    assert await app.logs("things", "decode") == 1


async def test_the_near_cache_lets_go_of_a_value_that_was_replaced(start, socket, app):
    sidecar = await start(listen=[socket])
    await sidecar.call("Set", key="a", record={"value": b"old:1"})
    await app.connect(sidecar, shape="new:")
    assert await app.get_or_load("a").finish(b"2") == b"2"
    assert await app.get("a") == b"2"


async def test_a_batch_loads_only_the_values_that_do_not_decode(releases, app):
    await app.get_or_load("c").finish(b"cached")
    assert await app.get_many(["a", "c"]) == ({"c": b"cached"}, {"a": "codec"})
    batch = app.get_or_load_many(["a", "b", "c"]).finish(dict.fromkeys("abc", b"2"))
    assert await batch == ({"a": b"2", "b": b"2", "c": b"cached"}, {})
    assert sorted(key for keys in batch.batches for key in keys) == ["a", "b"]


async def test_two_shapes_cause_no_stampede_and_both_see_a_change(releases, app, other_app):
    for source in b"1", b"2":
        loads = 0
        for each in [app, other_app] * 15:
            call = each.get_or_load("a").finish(source)
            assert await call == source
            loads += call.has_loaded
        assert loads <= 2
        await app.invalidate("a", wait_for_fleet=True)


async def test_an_origins_value_that_does_not_decode_is_an_error(start, origin, app):
    origin.put("a", b"another shape")
    await app.connect(await start(origin=origin), shape="new:")
    with fails("codec"):
        await app.get_or_load("a").finish(b"loaded")
