import asyncio

import pytest

import pannier
from tests.support.waiting import free_port


@pytest.fixture(params=["sidecar", "away"])
async def address(request, world):
    if request.param == "away":
        return f"127.0.0.1:{free_port()}"
    return (await world.sidecar(namespace={"lease_ttl": 600})).address


async def test_a_loader_that_asks_for_its_own_key_runs_the_inner_loader(address):
    def run():
        with pannier.Client(address, connect_wait=0, load_timeout=10) as client:
            things = client.namespace("things")

            def load_many(keys):
                return {key: things.get_or_load(key, str.encode) for key in keys}

            def load(key):
                return b"".join(things.get_or_load_many(["j", key], load_many).values())

            @pannier.cached(things, key=lambda depth: "one key")
            def countdown(depth):
                return countdown(depth - 1) + b"!" if depth else b""

            return sorted(things.get_or_load("k", load)), countdown(3)

    assert await asyncio.to_thread(run) == (sorted(b"jk"), b"!!!")


async def test_through_another_key_client_and_task(address):
    options = {"connect_wait": 0, "load_timeout": 10}
    async with pannier.AsyncClient(address, **options) as client:
        things, others = client.namespace("things"), pannier.Client(address, **options)

        async def load_j(key):
            return await asyncio.to_thread(others.namespace("things").get_or_load, "k", str.encode)

        async def load_k(key):
            return await asyncio.create_task(things.get_or_load("j", load_j))

        with others:
            assert await things.get_or_load("k", load_k) == b"k"


async def test_an_endless_cycle_names_its_key_and_gives_its_leases_back(address):
    async with pannier.AsyncClient(address, connect_wait=0, load_timeout=10) as client:
        things = client.namespace("things")

        async def load(key):
            return await asyncio.create_task(things.get_or_load("j" if key == "k" else "k", load))

        with pytest.raises(pannier.InvalidRequest, match="loader of 'k' in things"):
            await things.get_or_load("k", load)
        assert [await things.get_or_load(key, str.encode) for key in "kj"] == [b"k", b"j"]


async def test_the_cached_value_keeps_the_inner_call_s_terms(world):
    async with pannier.AsyncClient((await world.sidecar()).address) as client:
        things = client.namespace("things")

        def wrapped(record):
            return lambda key: things.get_or_load(key, lambda key: record, tags="inner")

        assert await things.get_or_load("a", wrapped(b"one")) == await things.get("a") == b"one"
        await things.invalidate(tags="inner")
        assert await things.get("a") is None
        for value in (b"one", None):
            secret = pannier.Record(value, no_store=True)
            assert await things.get_or_load("a", wrapped(secret)) == value
            assert (await things.read("a")).outcome == "miss"


async def test_a_loader_can_look_at_its_own_key(world):
    async with pannier.AsyncClient((await world.sidecar()).address, timeout=10) as client:
        things = client.namespace("things")

        async def load(key):
            assert await things.get_many([key, "other"]) == {}
            return await things.get(key) or b"loaded"

        assert await things.get_or_load("a", load) == b"loaded"


async def test_a_task_that_outlives_its_loader_uses_the_cache(world):
    async with pannier.AsyncClient((await world.sidecar()).address) as client:
        things, landed, tasks = client.namespace("things"), asyncio.Event(), []

        async def later():
            await landed.wait()
            return await things.get_or_load_many(["a"], lambda keys: {"a": b"again"})

        await things.get_or_load("a", lambda k: tasks.append(asyncio.create_task(later())) or b"1")
        landed.set()
        assert await tasks[0] == {"a": b"1"}
