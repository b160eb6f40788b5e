"""The client's atomic operations, and the Sets that are not copies."""

import asyncio

import pytest

import pannier


async def test_add_increment_touch_and_delete(world, connect):
    things = connect(await world.sidecar(), pannier.codecs.JSON)
    assert await things.increment("n", create=False) is None
    assert not await things.touch("n") and not await things.delete("n")
    assert [await things.add("n", 5, ttl=pannier.FOREVER), await things.add("n", 9)] == [
        True,
        False,
    ]
    assert await things.get("n") == await things.get("n") == 5
    assert await things.increment("n", -5, create=False) == await things.get("n") == 0
    assert await things.touch("n", ttl=60) and await things.delete("n")
    assert await things.get("n") is None
    assert await things.increment("n", ttl=60) == 1


async def test_an_authoritative_set_is_not_held_off(world, connect):
    things = connect(await world.sidecar(namespace={"set_hold_off": 600}))
    await things.invalidate(all=True)
    assert not (await things.set("a", b"a copy")).applied
    assert (await things.set("a", b"a session", authoritative=True)).applied
    assert await things.get("a") == b"a session"


async def test_an_increment_whose_reply_is_lost_is_not_sent_again(world):
    sidecar = await world.sidecar()
    sidecar.port = int(sidecar.address.rpartition(":")[2])
    proxy = await world.proxy(sidecar)
    async with pannier.AsyncClient(proxy.address, timeout=30) as client:
        things = client.namespace("things")
        await things.increment("n")
        proxy.hold()
        counting = asyncio.ensure_future(things.increment("n"))
        await sidecar.serves("n", b"2")
        proxy.cut()
        proxy.restore()
        with pytest.raises(pannier.Unreachable):
            await counting
        assert await things.increment("n") == 3
