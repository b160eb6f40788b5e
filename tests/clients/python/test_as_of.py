"""What a writer can say about its value: when it was read, and which tags concern an absence."""

import pickle

import pytest

import pannier
from tests.clients.python.support import Loader


async def test_a_set_as_of_its_miss_is_stored_unless_the_key_has_changed(world, connect):
    things = connect(await world.sidecar(namespace={"set_hold_off": 600}), pannier.codecs.TEXT)
    before = await things.read("a")
    await things.invalidate("a")
    after = (await things.read_many(["a"]))["a"]
    assert (await things.set("a", "new", as_of=after.as_of)).applied
    assert not (await things.set("a", "old", as_of=before.as_of)).applied
    assert await things.get("a") != "old"


async def test_a_miss_is_a_reply_of_five_fields(world, connect):
    things = connect(await world.sidecar())
    miss = await things.read("a")
    assert isinstance(miss, pannier.Reply) and tuple(miss) == (None, "miss", None, False, 0)
    assert pickle.loads(pickle.dumps(miss)).as_of == miss.as_of > 0
    await things.set("a", b"one")
    assert (await things.read("a")).as_of == 0


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix://{}/s"])
async def test_a_client_tells_the_present_moment(world, listen):
    sidecar = await world.sidecar(listen=[listen.format(world.folder)])
    async with pannier.AsyncClient(sidecar.address, timeout=30) as client:
        things, before = client.namespace("things"), await client.moment()
        await things.invalidate(tags="owner")
        after = await client.moment()
        assert not (await things.set("a", b"old", tags="owner", as_of=before)).applied
        assert (await things.set("b", b"new", tags="owner", as_of=after)).applied


async def test_a_not_found_with_no_store_is_not_cached(world, connect):
    things, absent = connect(await world.sidecar()), pannier.Record(None, no_store=True)
    assert await things.get_or_load("a", lambda key: absent) is None
    assert await things.get_or_load_many(["b"], lambda keys: {"b": absent}) == {}
    assert {reply.outcome for reply in (await things.read_many(["a", "b"])).values()} == {"miss"}


async def test_a_not_found_ends_with_its_own_tags_or_with_any_if_it_has_none(world, connect):
    things = connect(await world.sidecar(namespace={"negative_ttl": 600}))
    await things.get_or_load("given", Loader(None).load, tags="owner")
    await things.get_or_load_many(["left out"], lambda keys: {}, tags="owner")
    await things.get_or_load("revealed", Loader(pannier.Record(None, tags=["owner"])).load)
    await things.get_or_load("untagged", Loader(pannier.Record(None)).load)
    await things.get_or_load("unknown", Loader(None).load)

    async def still_absent():
        replies = await things.read_many(["given", "left out", "revealed", "untagged", "unknown"])
        return {key for key, reply in replies.items() if reply.outcome == "not_found"}

    await things.invalidate(tags="unrelated")
    assert await still_absent() == {"given", "left out", "revealed", "untagged"}
    await things.invalidate(tags="owner")
    assert await still_absent() == {"untagged"}
