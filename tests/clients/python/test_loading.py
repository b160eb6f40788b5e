import asyncio

import pytest

import pannier
from tests.clients.python.support import Loader
from tests.support.waiting import eventually, free_port


async def until_waiting(sidecar, calls=1):
    """A call that only asks also waits for a moment, so this looks at what the waiters want."""

    def count():
        flights = sidecar.daemon.cache.namespaces["things"].reader.current.values()
        return sum(call.options.when_loading != "return" for f in flights for call in f.calls)

    await eventually(lambda: count() == calls)


async def test_a_key_loads_once_across_the_fleet(world, redis, connect):
    sidecars = [await world.sidecar(redis) for _ in "ab"]
    loader = Loader(held=True)
    first = asyncio.ensure_future(connect(sidecars[0]).get_or_load("a", loader.load))
    await loader.reached.wait()
    things = connect(sidecars[1])
    others = asyncio.gather(*(things.get_or_load("a", loader.load) for _ in range(8)))
    await until_waiting(sidecars[1], 8)
    loader.opened.set()
    assert [await first, *await others] == [b"loaded"] * 9
    assert loader.keys == ["a"]


async def test_not_found_tags_and_versions_are_kept(world, connect):
    things, absent = connect(await world.sidecar()), Loader(None)
    assert [await things.get_or_load("a", absent.load) for _ in "ab"] == [None, None]
    assert absent.keys == ["a"]
    for tag in ("given", "revealed"):
        loader = Loader(pannier.Record(b"one", tags=["revealed"], version=4))
        assert await things.get_or_load("b", loader.load, tags="given") == b"one"
        assert (await things.read("b")).version == 4
        await things.invalidate(tags=tag)
        assert await things.get("b") is None


async def test_a_tag_ends_a_cached_not_found_on_every_pod(world, redis, connect):
    namespace = {"negative_ttl": 600}
    here, there = [connect(await world.sidecar(redis, namespace=namespace)) for _ in "ab"]
    assert await here.get_or_load("a", Loader(None).load, tags="owner") is None
    assert await here.get_or_load_many(["b"], lambda keys: {}, tags="owner") == {}
    assert await there.get_or_load("a", Loader().load, tags="owner") is None
    await here.invalidate(tags="owner", wait_for_fleet=True)
    assert await here.get_or_load("b", Loader().load) == b"loaded"
    assert await there.get_or_load("a", Loader().load) == b"loaded"


@pytest.mark.parametrize("bad", [KeyError("lost"), "not bytes"])
async def test_a_failed_load_gives_its_lease_to_a_waiter(world, connect, bad):
    sidecar = await world.sidecar(namespace={"lease_ttl": 600})
    things, failing = connect(sidecar), Loader(bad, held=True)
    first = asyncio.ensure_future(things.get_or_load("a", failing.load))
    await failing.reached.wait()
    second = asyncio.ensure_future(things.get_or_load("a", Loader().load))
    await until_waiting(sidecar)
    failing.opened.set()
    with pytest.raises((KeyError, pannier.CodecError)):
        await first
    assert await second == b"loaded"


async def test_a_cancelled_load_gives_its_lease_back(world):
    sidecar, stuck = await world.sidecar(namespace={"lease_ttl": 600}), Loader(held=True)
    async with pannier.AsyncClient(sidecar.address) as client:
        things = client.namespace("things")
        first = asyncio.create_task(things.get_or_load("a", stuck.load))
        await stuck.reached.wait()
        first.cancel()
        assert await things.get_or_load("a", Loader().load) == b"loaded"


@pytest.mark.parametrize("keys", [["a"], ["a", "b"]])
async def test_a_call_cancelled_while_its_lease_is_on_the_way_gives_it_back(world, keys):
    sidecar = await world.sidecar(namespace={"lease_ttl": 600})
    leases = sidecar.daemon.cache.namespaces["things"].client_leases
    async with pannier.AsyncClient(sidecar.address, timeout=30, load_timeout=10) as client:
        things = client.namespace("things")
        for turns in range(12):
            await things.invalidate(keys)
            call = asyncio.create_task(things.get_or_load_many(keys, Loader(held=True).load))
            while not (leases or call.done()):
                await asyncio.sleep(0)
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            await eventually(lambda: not leases)


async def test_a_slow_load_outlasts_its_lease_and_its_waiters_timeout(world, connect):
    sidecar = await world.sidecar(namespace={"lease_ttl": 0.9})
    things, slow, other = connect(sidecar), Loader(held=True), Loader(b"other")
    first = asyncio.ensure_future(things.get_or_load("a", slow.load))
    await slow.reached.wait()
    second = asyncio.ensure_future(connect(sidecar, timeout=1).get_or_load("a", other.load))
    with pytest.raises(pannier.DeadlineExceeded, match="load_timeout"):
        await connect(sidecar, load_timeout=1.9).get_or_load("a", other.load)
    slow.opened.set()
    assert (await first, await second, other.keys) == (b"loaded", b"loaded", [])


async def test_an_invalidation_during_the_load_wins(world, connect):
    things, old = connect(await world.sidecar()), Loader(b"old", held=True)
    first = asyncio.ensure_future(things.get_or_load("a", old.load))
    await old.reached.wait()
    await things.invalidate("a")
    assert await things.get_or_load("a", Loader(b"new").load) == b"new"
    old.opened.set()
    assert (await first, await things.get("a")) == (b"old", b"new")


@pytest.mark.parametrize("size", [2 << 20, 5 << 20])
async def test_a_value_past_a_limit_is_returned_but_not_cached(world, connect, size, caplog):
    things = connect(await world.sidecar(namespace={"lease_ttl": 600}))
    assert len(await things.get_or_load("a", lambda key: bytes(size))) == size
    assert any(log.name == "pannier" and "too large" in log.message for log in caplog.records)
    assert await things.get_or_load("a", Loader().load) == b"loaded"


async def test_a_failed_refresh_serves_the_value_in_hand(world, connect):
    things = connect(await world.sidecar(namespace={"stale_while_revalidate": 600}))
    await things.get_or_load("a", Loader(b"old").load, ttl=0.02)
    failing = Loader(OSError())

    async def has_tried():
        assert await things.get_or_load("a", failing.load) == b"old"
        return failing.keys

    await eventually(has_tried)


async def test_refresh_leases_that_do_not_fit_the_reply_are_given_again(world, connect):
    namespace = {"stale_while_revalidate": 600, "lease_ttl": 600}
    things = connect(await world.sidecar(namespace=namespace, limits={"max_message_bytes": 8192}))
    keys, old, new = list("abcdef"), bytes(3000), b"n" * 3000
    await things.get_or_load_many(keys, lambda keys: dict.fromkeys(keys, old), ttl=0.02)

    async def are_refreshed():
        found = await things.get_or_load_many(keys, lambda keys: dict.fromkeys(keys, new))
        return found == dict.fromkeys(keys, new)

    await eventually(are_refreshed)


async def test_batches_in_opposite_orders_load_each_key_once(world, connect):
    things, loaded = connect(await world.sidecar()), []
    keys = [str(n) for n in range(30)]

    async def load(missing):
        loaded.extend(missing)
        await asyncio.sleep(0)
        return {key: key.encode() for key in missing if key != "7"}

    batches = [keys[:20], keys[::-1], keys[10:]]
    results = await asyncio.gather(*(things.get_or_load_many(batch, load) for batch in batches))
    assert results == [{key: key.encode() for key in batch if key != "7"} for batch in batches]
    assert sorted(loaded) == sorted(keys)
    with pytest.raises(TypeError, match="strings"):
        await things.get_or_load_many(["40"], lambda keys: {40: b"a row by its number"})


async def test_with_no_sidecar_loads_are_shared_until_an_invalidation(connect, monkeypatch):
    things = connect(f"127.0.0.1:{free_port()}", connect_wait=0)
    runtime, waits = things.client._link.runtime, []
    wait = runtime.wait
    monkeypatch.setattr(runtime, "wait", lambda *args: waits.append(1) or wait(*args))
    old = Loader(b"old", held=True)
    calls = asyncio.gather(*(things.get_or_load("a", old.load) for _ in range(6)))
    await eventually(lambda: len(waits) == 5)
    with pytest.raises(pannier.Unreachable):
        await things.invalidate("a")
    assert await things.get_or_load("a", Loader(b"new").load) == b"new"
    old.opened.set()
    assert (await calls, old.keys) == ([b"old"] * 6, ["a"])
    assert await things.get_or_load_many(["a", "b"], lambda keys: {"b": b""}) == {"b": b""}


async def test_it_waits_for_a_start_and_reconnects_at_once(world, connect):
    listen = [f"unix://{world.folder}/s"]
    patient, hasty = connect(listen[0], connect_wait=30), connect(listen[0], connect_wait=0)
    early = asyncio.ensure_future(patient.set("a", b"one"))
    await eventually(lambda: patient.client._link.health.away_since)
    sidecar = await world.sidecar(listen=listen)
    assert (await early).applied
    assert await asyncio.gather(*(hasty.get("a") for _ in range(8))) == [b"one"] * 8
    await sidecar.stop()
    await world.sidecar(listen=listen)
    assert await hasty.get("a") is None
    assert (await patient.set("a", b"two")).applied


async def test_a_value_that_is_shared_with_another_codec_is_loaded_anew(monkeypatch):
    client = pannier.AsyncClient(f"127.0.0.1:{free_port()}", connect_wait=0)
    raw = client.namespace("things")
    numbers = client.namespace("things", pannier.codecs.JSON)
    runtime, waits = client._link.runtime, []
    wait = runtime.wait
    monkeypatch.setattr(runtime, "wait", lambda *args: waits.append(1) or wait(*args))
    first = Loader(b"not JSON", held=True)
    holder = asyncio.ensure_future(raw.get_or_load("a", first.load))
    await first.reached.wait()
    waiter = asyncio.ensure_future(numbers.get_or_load("a", lambda _: 7))
    await eventually(lambda: waits)
    first.opened.set()
    assert (await holder, await waiter) == (b"not JSON", 7)
    assert client.stats().kept_invalidations == 0


async def test_a_loaders_own_value_that_does_not_decode_is_an_error(world, connect):
    things, loader = connect(await world.sidecar(), pannier.Codec(bytes, int)), Loader(b"text")
    with pytest.raises(pannier.CodecError):
        await things.get_or_load("a", loader.load)
    assert loader.keys == ["a"]
