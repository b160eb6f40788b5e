import asyncio
import random
import sys
from contextlib import suppress

import pytest

import pannier
from pannier import backlog, link
from pannier.v1 import cache_pb2 as pb
from tests.clients.python.support import LONG_REUSE, hold_near
from tests.support.waiting import eventually, free_port

HASTY = {"connect_wait": 0}


class Route:
    """A sidecar behind a proxy, which holds an old value of "a" while its origin has a new one."""

    async def start(self, world, origin, **settings):
        self.port = free_port()
        listen = [f"127.0.0.1:{self.port}"]
        self.sidecar = await world.sidecar(origin=origin, listen=listen, **LONG_REUSE, **settings)
        self.proxy = await world.proxy(self)
        origin.put("a", b"old", tags=["t"], version=1)
        await self.sidecar.get("a")
        origin.put("a", b"new", tags=["t"], version=2)
        return self.sidecar, self.proxy


@pytest.fixture
def no_thread(monkeypatch):
    """Leaves the sending to the clients' own calls."""
    monkeypatch.setattr(link.Resender, "_start_thread", lambda self: None)


async def fail(call):
    with pytest.raises(pannier.Unreachable):
        await call


async def test_the_fleet_hears_of_it_when_a_killed_sidecar_is_back(world, redis, origin, connect):
    listen = [f"unix://{world.folder}/s"]
    here, there = await world.sidecar_process(redis, listen=listen), await world.sidecar(redis)
    things = connect(here, **HASTY)
    for key in ("key", "tagged", "set", "other"):
        await things.set(key, b"old", tags=[f"of {key}"])
        await there.serves(key, b"old")
    here.kill()
    await fail(things.invalidate("key"))
    await fail(things.invalidate(tags=["of tagged"]))
    await fail(things.set("set", b"new"))
    await world.sidecar(redis, listen=listen)
    for key in ("key", "tagged", "set"):
        await there.serves(key, None)
    assert await there.value("other") == b"old"


@pytest.mark.parametrize("what", [{"keys": ["a"]}, {"tags": ["t"]}, {"all": True}])
async def test_no_client_of_the_process_reads_the_old_value(
    world, origin, connect, no_thread, what
):
    _, proxy = await Route().start(world, origin)
    writer, reader = connect(proxy, **HASTY), connect(proxy, **HASTY)
    assert await hold_near(writer, "a") == await hold_near(reader, "a") == b"old"
    proxy.cut()
    what = dict(what)
    await fail(writer.invalidate(*what.pop("keys", ()), **what))
    for things in (writer, reader):
        await fail(things.get("a"))
    proxy.restore()
    assert await asyncio.gather(*(reader.get("a") for _ in range(8))) == [b"new"] * 8


async def test_a_reply_that_was_on_its_way_is_not_reused(world, origin, connect, no_thread):
    _, proxy = await Route().start(world, origin)
    reader, writer = connect(proxy), connect(proxy)
    await reader.get("other")
    hold = proxy.hold(b"other")
    reading = asyncio.ensure_future(reader.get("a"))
    await hold.caught.wait()
    lost = proxy.hold(b"lost", requests=True)
    with pytest.raises(pannier.DeadlineExceeded):
        await writer.invalidate("a", "lost", timeout=0.2)
    hold.release()
    assert await reading == b"old"
    reading = asyncio.ensure_future(reader.get("a"))
    await asyncio.wait([reading], timeout=0.05)
    lost.release()
    assert await reading == b"new"


async def test_a_cancelled_one_is_sent(world, origin):
    sidecar, proxy = await Route().start(world, origin)
    async with pannier.AsyncClient(proxy.address) as client:
        hold = proxy.hold(requests=True)
        call = asyncio.ensure_future(client.namespace("things").invalidate("a", "b"))
        await hold.caught.wait()
        call.cancel()
        with suppress(asyncio.CancelledError):
            await call
        proxy.restore()
        await sidecar.serves("a", b"new")


async def test_it_outlives_its_client_and_its_event_loop(world, origin):
    sidecar, proxy = await Route().start(world, origin)
    proxy.cut()

    async def job():
        async with pannier.AsyncClient(proxy.address, **HASTY) as client:
            await fail(client.namespace("things").invalidate("a"))

    await asyncio.to_thread(asyncio.run, job())
    proxy.restore()
    await sidecar.serves("a", b"new")


async def test_close_sends_it(world, origin, no_thread):
    sidecar, proxy = await Route().start(world, origin)
    async with pannier.AsyncClient(proxy.address, **HASTY) as client:
        proxy.cut()
        await fail(client.namespace("things").invalidate("a"))
        proxy.restore()
    assert await sidecar.value("a") == b"new"


EXITING = """
import atexit, sys, pannier
things = pannier.Client(sys.argv[1], connect_wait=0).namespace("things")

@atexit.register
def invalidate():
    try:
        things.invalidate("a")
    except pannier.Unreachable:
        print("kept", flush=True)
"""


async def test_a_process_that_exits_waits_a_little_for_its_sidecar(world, origin):
    sidecar, proxy = await Route().start(world, origin)
    proxy.cut()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", EXITING, proxy.address, stdout=asyncio.subprocess.PIPE
    )
    assert await process.stdout.readline() == b"kept\n"
    proxy.restore()
    assert await process.wait() == 0
    assert await sidecar.value("a") == b"new"


async def test_it_survives_a_sidecar_that_could_not_record_it(world, redis, origin, connect):
    listen, to_redis = [f"unix://{world.folder}/s"], await world.proxy(redis)
    here = await world.sidecar_process(to_redis, origin, listen=listen)
    there, things = await world.sidecar(redis, origin), connect(here)
    origin.put("a", b"old")
    assert await things.get("a") == await there.value("a") == b"old"
    origin.put("a", b"new")
    to_redis.cut()
    with pytest.raises(pannier.Unavailable) as raised:
        await things.invalidate("a")
    assert not isinstance(raised.value, pannier.Unreachable)
    assert await things.get("a") == b"new"
    here.kill()
    await world.sidecar(redis, origin, listen=listen)
    await there.serves("a", b"new")


async def test_its_min_version_is_kept(world, origin, connect, no_thread):
    _, proxy = await Route().start(world, origin)
    things = connect(proxy, **HASTY)
    proxy.cut()
    await fail(things.invalidate("a", min_versions={"a": 3}))
    await fail(things.invalidate("a", min_versions={"a": 1}))
    proxy.restore()
    assert await things.get("a") == b"new"
    origin.put("a", b"newest", version=3)
    assert await things.get("a") == b"newest"


async def test_a_refused_name_takes_no_other_with_it(world, origin, connect, no_thread, caplog):
    _, proxy = await Route().start(world, origin, limits={"max_message_bytes": 8192})
    things = connect(proxy, **HASTY)
    proxy.cut()
    await fail(connect(proxy, name="unknown", **HASTY).invalidate("a", "b"))
    await fail(things.invalidate("", "k" * 2000, "a", "k" * 10_000))
    proxy.restore()
    assert await things.get("a") == b"new"
    assert things.client.stats().lost_invalidations == 5
    assert "in 'unknown' are lost" in caplog.text and "in 'things' are lost" in caplog.text


async def test_past_the_bound_the_namespaces_copies_are_dropped(world, origin, connect):
    sidecar, proxy = await Route().start(world, origin)
    things = connect(proxy, **HASTY)
    proxy.cut()
    await fail(things.invalidate(f"{n:01000}" for n in range(5000)))
    proxy.restore()
    await sidecar.serves("a", b"new")
    await eventually(lambda: not things.client._link.resender.backlog)


async def test_a_failed_authoritative_set_leaves_the_old_value(world, connect):
    route = Route()
    route.port = free_port()
    await world.sidecar(listen=[f"127.0.0.1:{route.port}"])
    proxy = await world.proxy(route)
    things = connect(proxy, **HASTY)
    await things.set("session", b"old", authoritative=True)
    proxy.cut()
    await fail(things.set("session", b"new", authoritative=True))
    proxy.restore()
    assert await things.get("session") == b"old"


@pytest.mark.parametrize("seed", range(20))
def test_a_backlog_stays_bounded_and_covers_all_that_is_owed(seed, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 4000)
    rng, kept, owed, sending = random.Random(seed), backlog.Backlog(), {}, []
    for step in range(300):
        draw = rng.random()
        if draw < 0.7:
            namespace, keys = rng.choice("ab"), [str(rng.randrange(60)) for _ in "123"]
            copies_only = rng.random() < 0.5
            request = pb.InvalidateRequest(namespace=namespace, keys=keys, copies_only=copies_only)
            _, found_room = kept.add(request)
            assert found_room or not copies_only
            owed |= {(namespace, key, copies_only or not found_room): step for key in keys}
        elif draw < 0.8:
            sending += [(step, kept.reconnects, part) for part in kept.due(with_held=True)]
        elif draw < 0.85:
            kept.note_reconnect()
        elif sending:
            sent_at, reconnects, entries = sending.pop(rng.randrange(len(sending)))
            if draw < 0.92:
                kept.hold(entries, reconnects)
                continue
            kept.settle(entries)
            sent = backlog.request_of(entries)
            assert sent.copies_only or not sent.all
            for (namespace, key, copies_only), owed_since in list(owed.items()):
                covered = namespace == sent.namespace and (sent.all or key in sent.keys)
                if covered and owed_since < sent_at and (copies_only or not sent.copies_only):
                    del owed[namespace, key, copies_only]
        names = {*kept.unsent, *kept.held}
        for sort in (False, True):
            keys = [name for name in names if name.copies_only == sort and name.kind == "key"]
            assert sum(name.weight for name in keys) <= 4000
        for namespace, key, copies_only in owed:
            covering = {(namespace, "key", key, False)}
            if copies_only:
                covering |= {(namespace, "key", key, True), (namespace, "all", "", True)}
            assert covering & names
