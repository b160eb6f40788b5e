"""A value that is too large is counted, and its key is named by the client and by the sidecar."""

from itertools import count

import pytest

from tests.clients.every_language.application import CallError
from tests.ops.support import admin, inspect, reload
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually

LIMITS = {"max_value_bytes": 100}
# The sidecar reads a request with the first, and refuses one with the second unread.
SIZES = 101, 5 << 20


async def write_in_every_way(app, size):
    """Returns the keys."""
    value = bytes(size)
    for key, write in ("by-set", app.set), ("by-add", app.add):
        with pytest.raises(CallError, match=f"^limit_exceeded:.*{key}.* {size} bytes.* 100"):
            await write(key, value)
    failures = await app.set_many({"by-set-many": value, "small": b"1", "tiny": b""})
    assert failures == {"by-set-many": "limit_exceeded"}
    for key in "by-load", "by-later-load":
        assert await app.get_or_load(key).finish(value) == value
    assert (await app.stats())["too_large"] == 5
    # The second load comes too soon for a warning of its own.
    assert await app.logs("not cached", "by-load", f"{size} bytes") == 1
    assert await app.logs("not cached") == 1
    assert await app.get("small") == b"1"
    return ["by-set", "by-add", "by-set-many", "by-load", "by-later-load"]


@pytest.mark.parametrize("size", SIZES)
async def test_a_value_that_is_too_large_is_counted_and_named(start, app, size):
    await app.connect(sidecar := await start(limits=LIMITS))
    keys = await write_in_every_way(app, size)
    stats = (await admin(sidecar, "GetStats")).namespaces[NAMESPACE]
    named = [(value.key, value.value_bytes) for value in stats.too_large_values]
    assert named == [(key, size) for key in reversed(keys)]
    assert await sidecar.metric("cache_not_cached_total", reason="max_value_bytes") == len(keys)


async def test_so_it_is_beside_a_sidecar_of_0_2_0(start, release_0_2, app):
    sidecar = await start(limits=LIMITS, own_process=True, launch=release_0_2)
    await app.connect(sidecar)
    for key in await write_in_every_way(app, SIZES[-1]):
        assert "CAUSE_TOO_LARGE" in str(await inspect(sidecar, key))


async def test_a_client_learns_of_a_limit_that_a_reload_has_raised(world, app):
    await app.connect(sidecar := await world.sidecar(limits=LIMITS))
    await app.get("a")
    await reload(sidecar, None, None, {"max_value_bytes": 200}, limits=LIMITS)
    keys = map(str, count())

    async def takes_it():
        before = (await app.stats())["too_large"]
        await app.get_or_load(next(keys)).finish(bytes(101))
        return (await app.stats())["too_large"] == before

    await eventually(takes_it, within=5)


async def test_a_key_cannot_forge_a_line_of_the_log(start, app):
    await app.connect(await start(limits=LIMITS))
    await app.get_or_load("first\nsecond").finish(bytes(101))
    assert await app.logs("first", "second", "too large") == 1
