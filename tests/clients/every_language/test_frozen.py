"""A sidecar that is frozen, restarting or older does not become the application's trouble."""

import asyncio
from time import monotonic

import pytest

from tests.clients.every_language.application import CallError, fails, has_waiter
from tests.support.waiting import eventually

TIMEOUT = 0.5


async def comes_back(app):
    async def answers():
        try:
            return await app.get("any") is None
        except CallError:
            return False

    await eventually(answers)


@pytest.mark.parametrize("is_batch", [False, True])
async def test_a_waiter_loads_when_its_own_sidecar_freezes(start, redis, app, other_app, is_batch):
    """`load_timeout` is a minute, which is longer than any call may take here."""
    sidecar = await start(redis, own_process=True)
    await app.connect(sidecar, timeout=TIMEOUT)
    await other_app.connect(await start(redis))
    holders = [await other_app.get_or_load(key).loading() for key in "ab"]
    waiter = app.get_or_load_many(["a", "b"]) if is_batch else app.get_or_load("a")
    await has_waiter(sidecar)
    sidecar.freeze()
    frozen_at = monotonic()
    await waiter.loading()
    assert monotonic() - frozen_at < 10 * TIMEOUT
    source = {"a": b"own", "b": b"own"}
    assert await waiter.finish(source if is_batch else b"own") in (b"own", (source, {}))
    await asyncio.gather(*(holder.finish(b"") for holder in holders))


async def test_only_the_first_calls_wait_for_a_frozen_sidecar(start, socket, app):
    sidecar = await start(listen=[socket], own_process=True)
    await app.connect(sidecar, timeout=TIMEOUT)
    await app.get_or_load("a").finish(b"old")
    sidecar.freeze()
    errors = []
    for number in range(30):
        with fails("(deadline_exceeded|unreachable)") as failure:
            await app.get(f"key{number}")
        errors.append(str(failure.value).partition(":")[0])
    assert errors.count("deadline_exceeded") <= 3
    began_at = monotonic()
    for _ in range(20):
        assert await app.get_or_load("b").finish(b"loaded") == b"loaded"
        with fails("unreachable"):
            await app.invalidate("a")
    assert monotonic() - began_at < 10 * TIMEOUT
    assert not (await app.stats())["connected"]
    sidecar.thaw()
    await comes_back(app)
    assert await app.get("a") is None
    assert (await app.stats())["connected"]


async def test_a_slow_origin_is_not_taken_for_a_frozen_sidecar(start, origin, app):
    origin.put("quick", b"quick")
    await app.connect(await start(origin=origin), timeout=TIMEOUT / 2)
    gate = origin.hold("slow")
    for _ in range(4):
        for call in [app.get("slow") for _ in range(5)]:
            with fails("deadline_exceeded"):
                await call
    assert await app.get("quick") == b"quick"
    gate.open()


async def test_a_sidecar_that_has_stopped_is_not_waited_for_as_one_that_starts(start, socket, app):
    """Each wait is a share of `connect_wait`, so a long one tells them apart on a busy machine."""
    sidecar = await start(listen=[socket], own_process=True)
    await app.connect(sidecar, connect_wait=4)
    await app.get_or_load("a").finish(b"cached")
    await sidecar.terminate()
    began_at = monotonic()
    assert await app.get_or_load("b").finish(b"loaded") == b"loaded"
    assert monotonic() - began_at < 1.8
    with fails("unreachable"):
        await app.get("b")
    assert monotonic() - began_at < 3.8
    await start(listen=[socket])
    await comes_back(app)


async def test_a_sidecar_of_0_2_0_still_caches_and_invalidates(
    start, socket, release_0_2, app, other_app
):
    # An invalidation that the sidecar will refuse must not take the others with it.
    await app.connect(socket, connect_wait=0.01)
    for name in "k" * 2000, "kept":
        with fails("unreachable"):
            await app.invalidate(name)
    await start(listen=[socket], own_process=True, launch=release_0_2)
    await app.connect(socket, shape="new:")
    await other_app.connect(socket, shape="old:")
    await app.get("a read sends what is kept")
    assert not await app.set("kept", b"held off")

    assert await other_app.get_or_load("a").finish(b"1") == b"1"
    assert await app.get_or_load("a").finish(b"2") == b"2"
    assert await app.get("a") == b"2"
    assert await app.set_many({"b": b"b", "c": b"c"}, ["tag"]) == {}
    found, _ = await app.get_or_load_many(["a", "b", "d"]).finish({"d": b"d"})
    assert found == {"a": b"2", "b": b"b", "d": b"d"}
    assert [await app.add("e", b""), await app.increment("f"), await app.delete("e")] == [1, 1, 1]
    await app.invalidate("a", tags=["tag"])
    assert await app.get_many(list("abcd")) == ({"d": b"d"}, {})
