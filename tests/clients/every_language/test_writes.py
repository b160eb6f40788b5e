"""Each kind of write has the same name and meaning in every language."""

import asyncio

from tests.clients.every_language.application import fails, hold_near
from tests.support.waiting import eventually


async def comes_to_expire(app, key):
    async def is_absent():
        return await app.get(key) is None

    await eventually(is_absent)


async def test_one_add_and_one_delete_win_across_the_fleet(fleet, app, other_app):
    added = await asyncio.gather(*(each.add("lock", b"x") for each in [app, other_app] * 5))
    existed = await asyncio.gather(*(each.delete("lock") for each in [app, other_app] * 5))
    assert (sum(added), sum(existed)) == (1, 1)


async def test_increments_are_not_lost(fleet, app, other_app):
    assert await app.increment("count", create=False) is None
    counts = await asyncio.gather(*(each.increment("count", 2) for each in [app, other_app] * 5))
    assert sorted(counts) == list(range(2, 22, 2))
    assert await app.increment("count", -20, create=False) == 0
    await app.set("text", b"text", authoritative=True)
    with fails("invalid_request"):
        await app.increment("text")


async def test_each_write_ends_the_near_copy(pod, app):
    await app.add("key", b"1")
    for write, value in (
        (lambda: app.increment("key"), b"2"),
        (lambda: app.set_many({"key": b"3"}, authoritative=True), b"3"),
        (lambda: app.delete("key"), None),
    ):
        await hold_near(app, pod, "key")
        await write()
        assert await app.get("key") == value


async def test_each_write_takes_a_ttl(pod, app):
    assert not await app.touch("absent", 50)
    await app.set("set", b"1", ttl_ms=50, exact_ttl=True)
    await app.add("added", b"1", ttl_ms=50)
    await app.increment("counted", ttl_ms=50)
    await app.add("touched", b"1")
    assert await app.touch("touched", 50)
    for key in "set", "added", "counted", "touched":
        await comes_to_expire(app, key)


async def test_the_modes_of_set(pod, app):
    early = await app.moment_of_miss("key")
    await app.invalidate("key")
    assert not await app.set("key", b"plain, and held off")
    assert not await app.set("key", b"read before the change", as_of=early)
    assert await app.set("key", b"read after it", as_of=await app.moment_of_miss("key"))
    # A reader's Set that is refused changes nothing.
    assert not await app.set("key", b"read before the change", as_of=early)
    assert await app.get("key") == b"read after it"
    await app.invalidate("key")
    assert await app.set("key", b"the truth", authoritative=True)
    assert await app.get("key") == b"the truth"


async def test_no_version_below_an_invalidations_minimum_is_cached(pod, app):
    await app.invalidate("key", min_versions={"key": 5})
    for version in 4, 5:
        moment = await app.moment_of_miss("key")
        assert await app.set("key", b"value", version=version, as_of=moment) == (version == 5)
    with fails("invalid_request"):
        await app.invalidate("key", min_versions={"another key": 1})


async def test_a_kept_invalidation_keeps_its_minimum_version(start, socket, app):
    await app.connect(socket, connect_wait=0.01)
    with fails("unreachable"):
        await app.invalidate("key", min_versions={"key": 5})
    await start(listen=[socket])
    await app.connect(socket)
    assert not await app.set("key", b"old", version=4, as_of=await app.moment_of_miss("key"))


async def test_a_failed_readers_set_or_atomic_call_is_not_made_up_for(start, redis, socket, app):
    neighbour = await start(redis)
    await neighbour.call("Set", key="key", record={"value": b"1"})
    await app.connect(socket, connect_wait=0.01)
    for call in app.set("key", b"2", as_of=1), app.delete("key"), app.increment("key"):
        with fails("unreachable"):
            await call
    assert (await app.stats())["kept_invalidations"] == 0
    await (await start(redis, listen=[socket])).joined()
    await app.connect(socket)
    assert await app.get("key") == b"1"


async def test_set_many_is_split_to_fit_and_fails_only_its_bad_keys(start, app):
    await app.connect(await start(limits={"max_keys_per_call": 10, "max_value_bytes": 100}))
    values = {f"key{number}": b"%d" % number for number in range(25)}
    failures = await app.set_many(values | {"large": bytes(101)}, tags=["tag"])
    assert failures == {"large": "limit_exceeded"}
    assert await app.get_many([*values, "large"]) == (values, {})
    await app.invalidate(tags=["tag"])
    assert await app.get_many(list(values)) == ({}, {})
    assert await app.set_many({}) == {}


async def test_a_failed_set_many_ends_its_keys_old_copies(start, redis, socket, app):
    neighbour = await start(redis)
    for key in "ab":
        await neighbour.call("Set", key=key, record={"value": b"old"})
    await app.connect(socket, connect_wait=0.01)
    with fails("unreachable"):
        await app.set_many({"a": b"new", "b": b"new"})
    await start(redis, listen=[socket])
    for key in "ab":
        await neighbour.serves(key, None)


async def test_with_the_address_off_the_atomic_calls_act_on_an_empty_cache(app):
    await app.connect("off")
    assert [await app.add("a", b"1"), await app.increment("a", 3)] == [True, 3]
    assert [await app.touch("a"), await app.delete("a")] == [False, False]
    assert await app.set_many({"a": b"1", "b": b"2"}) == {}
    assert await app.get_or_load_many(["a"]).finish({"a": b"2"}) == ({"a": b"2"}, {})
