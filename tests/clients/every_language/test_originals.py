"""An original, such as a session, has no source to load it from. No client ends one on a doubt."""

import asyncio

import pytest

from tests.clients.every_language.application import CallError
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually

# These take more than the 4 MiB that a client keeps.
TOO_MANY = [f"{number:01000}" for number in range(4000)]


@pytest.fixture
async def neighbour(start, redis, socket, app):
    """Another pod's sidecar. The application's own is away."""
    await app.connect(socket, connect_wait=0.01)
    return await start(redis)


@pytest.fixture
def come_back(start, redis, socket, app, neighbour):
    """Starts the application's sidecar, and waits until the neighbour has all that was kept."""

    async def come_back():
        sidecar = await start(redis, listen=[socket])
        await sidecar.joined()
        await app.connect(sidecar)
        await app.get("a read sends what is kept")
        token = (await sidecar.invalidate("a later change")).consistency_token
        await neighbour.get("a later change", consistency_token=token)

    return come_back


async def store(sidecar, *keys, authoritative):
    for key in keys:
        await sidecar.call("Set", key=key, record={"value": b"old"}, authoritative=authoritative)


async def fail(*calls):
    """Returns what the errors say."""
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(e, CallError) and str(e).startswith("unreachable:") for e in errors)
    return " ".join(map(str, errors))


async def test_a_failed_set_ends_a_copy_and_leaves_an_original(app, neighbour, come_back):
    await store(neighbour, "original", authoritative=True)
    await store(neighbour, "copy", authoritative=False)
    await fail(app.set("original", b"new"), app.set("copy", b"new"))
    await come_back()
    assert await neighbour.value("copy") is None
    assert await neighbour.value("original") == b"old"


async def test_a_failed_set_and_a_failed_invalidation_each_keep_their_meaning(
    app, neighbour, come_back
):
    await store(neighbour, "set first", "set last", "only set", authoritative=True)
    await fail(app.set("set first", b"new"), app.set("only set", b"new"))
    await fail(app.invalidate("set first", "set last", tags=["any"]))
    await fail(app.set("set last", b"new"))
    await come_back()
    assert await neighbour.value("set first") is await neighbour.value("set last") is None
    assert await neighbour.value("only set") == b"old"


async def test_too_many_failed_sets_end_only_copies_and_crowd_nothing_out(
    app, neighbour, come_back
):
    await store(neighbour, "session", "ended before", "ended after", authoritative=True)
    await store(neighbour, TOO_MANY[0], TOO_MANY[-1], authoritative=False)
    said = await fail(app.invalidate("ended before"))
    for first in range(0, len(TOO_MANY), 100):
        said += await fail(*(app.set(key, b"new") for key in TOO_MANY[first : first + 100]))
    said += await fail(app.invalidate("ended after"))
    assert "not kept" not in said
    await come_back()
    assert await neighbour.value("session") == b"old"
    for key in ("ended before", "ended after", TOO_MANY[0], TOO_MANY[-1]):
        assert await neighbour.value(key) is None


async def test_an_invalidation_that_finds_no_room_says_so_and_ends_only_copies(
    start, redis, socket, app, neighbour
):
    def warnings():
        return [line for line in app.log[logged_before:] if "not kept" in line]

    logged_before = len(app.log)
    late_original, late_copy = "o" * 1000, "c" * 1000
    for outage in (1, 2):
        early = f"early {outage}"
        await store(neighbour, "session", early, late_original, authoritative=True)
        await neighbour.call("Fill", **await lease(neighbour, late_copy), record={"value": b"old"})
        assert "not kept" not in await fail(app.invalidate(early))
        assert "not kept" in await fail(app.invalidate(*TOO_MANY))
        assert "not kept" in await fail(app.invalidate(late_original, late_copy))
        assert "not kept" not in await fail(app.invalidate(early))

        sidecar = await start(redis, listen=[socket])
        await sidecar.joined()
        await app.connect(sidecar, connect_wait=1)
        assert await app.get(early) is None
        await neighbour.serves(early, None)
        await neighbour.serves(late_copy, None)
        assert await neighbour.value("session") == await neighbour.value(late_original) == b"old"
        await eventually(lambda outage=outage: len(warnings()) >= outage)
        assert [NAMESPACE in line for line in warnings()] == [True] * outage
        await app.connect(socket, connect_wait=0.01)
        await sidecar.stop()


async def lease(sidecar, key):
    return {"key": key, "lease": (await sidecar.get(key, want_lease=True)).lease}


async def test_a_callers_own_all_is_kept_whole_when_there_is_no_room(app, neighbour, come_back):
    await store(neighbour, "session", authoritative=True)
    await fail(app.invalidate(*TOO_MANY))
    assert "not kept" not in await fail(app.invalidate(all=True))
    await fail(app.invalidate("k" * 1000))
    await come_back()
    assert await neighbour.value("session") is None


async def test_a_miss_says_whether_it_is_unsure(start, world, redis, app):
    proxy = await world.proxy(redis)
    sidecar = await start(proxy)
    await sidecar.joined()
    await app.connect(sidecar)
    await app.set("found", b"value")
    assert await app.read("found") == (b"value", False)
    assert await app.read("absent") == (None, False)
    proxy.cut()
    assert await app.read("hidden") == (None, True)
