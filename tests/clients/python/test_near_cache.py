import asyncio
import errno
import os
import random
import shutil
import socket as sockets
import stat
import tempfile
import tracemalloc
from pathlib import Path
from time import monotonic

import pytest
from redis.asyncio import Redis

import pannier
from pannier.stamps import map_stamps
from pannier.v1 import cache_pb2 as pb
from tests.clients.python.support import LONG_REUSE, Loader, hold_near
from tests.support.waiting import eventually, free_port


async def stamp_file(sidecar):
    return (await sidecar.stub.Describe(pb.DescribeRequest(), timeout=30)).stamp_file


async def mapped(file):
    return await map_stamps(file, monotonic() + 30, asyncio.sleep)


@pytest.mark.parametrize("what", [{"keys": ["a"]}, {"tags": ["t"]}, {"all": True}])
async def test_any_callers_invalidation_ends_a_copy(world, maybe_redis, origin, connect, what):
    sidecar = await world.sidecar(maybe_redis, origin, **LONG_REUSE)
    things = connect(sidecar)
    for value in (None, b"one", b"two")[1 if "tags" in what else 0 :]:
        if value:
            origin.put("a", value, tags=["t"])
        await sidecar.call("Invalidate", **what)
        assert await things.get_many(["a"]) == ({"a": value} if value else {})
        assert await hold_near(things, "a") == value


async def test_a_purge_reaches_another_pods_near_cache(world, redis, origin, connect):
    here, there = [await world.sidecar(redis, origin, near_cache={"max_reuse": 60}) for _ in "ab"]
    things = connect(there)
    for value in (b"one", b"two", b"three"):
        origin.put("a", value)
        await here.invalidate("a", wait_for_fleet=True)
        assert await things.get("a") == value
        assert await hold_near(things, "a") == value


async def test_a_reply_that_an_invalidation_overtook_is_not_reused(world, origin, connect):
    sidecar = await world.sidecar(origin=origin, **LONG_REUSE)
    things, gate = connect(sidecar), origin.hold("a")
    origin.put("a", b"old")
    slow = asyncio.ensure_future(things.get("a"))
    await gate.reached.wait()
    origin.put("a", b"new")
    await sidecar.invalidate("a")
    assert await sidecar.value("a") == b"new"
    gate.open()
    await slow
    assert await things.get("a") == b"new"


async def test_reads_follow_a_model_through_random_changes(world, connect):
    sidecar = await world.sidecar(namespace={"set_hold_off": 0}, **LONG_REUSE)
    rng, model = random.Random(6), {}
    clients = [connect(sidecar), connect(sidecar, near_cache_bytes=4000)]
    for step in range(500):
        things, key, draw = rng.choice(clients), rng.choice("abcdefgh"), rng.random()
        if draw < 0.2:
            model[key] = b"%d" % step
            await things.set(key, model[key], tags=[str(ord(key) % 2)])
        elif draw < 0.25:
            model.pop(key, None)
            await things.invalidate(key)
        elif draw < 0.27:
            model = {key: value for key, value in model.items() if ord(key) % 2}
            await things.invalidate(tags=["0"])
        elif draw < 0.5:
            assert await things.get_many(list("abcdefgh")) == model
        else:
            assert await things.get(key) == model.get(key)


async def test_reuse_ends_with_freshness_trust_and_the_cap(world, redis, origin):
    async def for_ms(sidecar, **fields):
        await sidecar.get("a")
        one = await sidecar.get("a", want_reuse=True, **fields)
        [many] = await sidecar.get_many(["a"], want_reuse=True, **fields)
        return max(one.reuse.for_ms, many.reuse.for_ms)

    origin.put("a", b"one")
    plain, long = await world.sidecar(origin=origin), {"near_cache": {"max_reuse": 600}}
    assert await for_ms(plain) == 1000
    assert await for_ms(plain, no_admit=True) == 0
    assert 0 < await for_ms(await world.sidecar(redis, origin, **long)) <= 2000
    assert 0 < await for_ms(await world.sidecar(None, origin, {"ttl": 20}, **long)) <= 20_000
    # Its second half is left to early refresh.
    eager = await world.sidecar(None, origin, {"ttl": 20, "early_refresh_beta": 10**6}, **long)
    assert await for_ms(eager) <= 10_000
    assert await for_ms(await world.sidecar(origin=origin, near_cache={"enabled": False})) == 0


async def test_a_key_read_only_from_the_near_cache_is_refreshed_early(world, origin, connect):
    origin.put("a", b"one")
    eager = {"ttl": 2, "ttl_jitter": 0, "early_refresh_beta": 10**6}
    sidecar = await world.sidecar(None, origin, eager, **LONG_REUSE)
    things = connect(sidecar)

    async def is_refreshed():
        assert await things.get("a") == b"one"
        return sidecar.daemon.cache.namespaces["things"].store.stats.refreshes

    await eventually(is_refreshed)


async def test_a_lost_log_ends_copies_and_tells_watchers(world, redis, origin):
    origin.put("a", b"one")
    sidecar = await world.sidecar(redis, origin)
    watch = sidecar.stub.Watch(pb.WatchRequest(namespace="things"), timeout=60)
    assert (await watch.read()).missed
    reuse = (await sidecar.get("a", want_reuse=True)).reuse
    stamps = await mapped(await stamp_file(sidecar))
    assert stamps[reuse.namespace_slot] == reuse.namespace_stamp
    async with Redis.from_url(redis.url) as admin:
        await admin.flushall()
    assert (await watch.read()).missed
    assert stamps[reuse.namespace_slot] > reuse.namespace_stamp


async def test_a_stale_reply_is_not_reused(world, origin, connect):
    origin.put("a", b"one")
    things = connect(await world.sidecar(None, origin, {"ttl": 0.05, "stale_if_error": 600}))
    await things.get("a")
    origin.status = 500

    async def is_stale():
        return (await things.read("a")).stale

    await eventually(is_stale)
    assert await is_stale()


async def test_near_hits_keep_a_key_hot_in_the_sidecar(world, connect):
    sidecar = await world.sidecar(**LONG_REUSE)
    things = connect(sidecar)
    for key in ("warm", "hot"):
        await things.set(key, b"value")
    for _ in range(30):
        await things.get("hot")
    for _ in range(6):
        await sidecar.get("warm")
    table = sidecar.daemon.cache.namespaces["things"].store.table
    assert table.hottest(1) == ["warm"]
    await things.read(
        "hot", consistency_token=(await sidecar.invalidate("other")).consistency_token
    )
    assert table.hottest(1) == ["hot"]


async def test_it_stays_within_its_bytes(world):
    sidecar, bound = await world.sidecar(**LONG_REUSE), 300_000
    async with pannier.AsyncClient(sidecar.address, near_cache_bytes=bound) as client:
        things, keys = client.namespace("things"), [str(n) for n in range(2000)]
        await things.get_or_load_many(keys, lambda keys: dict.fromkeys(keys, b"small"))
        tracemalloc.start()
        try:
            await things.get_many(keys)
            snapshot = tracemalloc.take_snapshot()
        finally:
            tracemalloc.stop()
        ours = snapshot.filter_traces([tracemalloc.Filter(True, pannier.near.__file__)])
        assert sum(trace.size for trace in ours.traces) <= bound
        assert bound / 2 < client.near_cache_used_bytes <= bound


@pytest.mark.parametrize("socket", ["tcp", "unix"])
async def test_a_killed_sidecars_copies_end_when_its_successor_starts(
    world, origin, connect, socket
):
    listen = [f"unix://{world.folder}/s" if socket == "unix" else f"127.0.0.1:{free_port()}"]
    sidecar = await world.sidecar_process(origin=origin, listen=listen, **LONG_REUSE)
    things = connect(sidecar)
    origin.put("a", b"old")
    assert await hold_near(things, "a") == b"old"
    sidecar.kill()
    origin.put("a", b"new")
    successor = await world.sidecar(origin=origin, listen=listen, **LONG_REUSE)
    assert await things.get("a") == b"new"
    assert await hold_near(things, "a") == b"new"
    await successor.stop()
    with pytest.raises(pannier.Unreachable):
        await things.get("a", timeout=0.05)


async def test_a_frozen_sidecars_copies_run_out(world, connect):
    sidecar = await world.sidecar_process(near_cache={"max_reuse": 0.3})
    things = connect(sidecar)
    await things.set("a", b"old")
    await hold_near(things, "a")
    sidecar.freeze()

    async def is_loaded():
        return await things.get_or_load("a", Loader().load, timeout=0.1) == b"loaded"

    await eventually(is_loaded)


async def test_only_the_sidecars_own_file_is_mapped(world):
    first, second = [await stamp_file(await world.sidecar()) for _ in "ab"]
    assert await mapped(first) is not None
    for path in (second.path, shutil.copy(first.path, world.folder), world.folder / "none"):
        seen = pb.StampFile(path=str(path), id=first.id, device=first.device, inode=first.inode)
        assert await mapped(seen) is None


async def test_any_user_can_read_the_file_and_no_other_can_write_it(world):
    umask = os.umask(0o077)
    try:
        by_port = await world.sidecar()
        by_socket = await world.sidecar(listen=["127.0.0.1:0", f"unix://{world.folder}/s"])
    finally:
        os.umask(umask)
    shared, beside = [Path((await stamp_file(each)).path) for each in (by_port, by_socket)]
    assert beside == world.folder / "s.stamps"
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (beside, shared, shared.parent)]
    assert modes == [0o644, 0o644, 0o711]
    assert {stat.S_IMODE(os.stat(f"{path}.fd").st_mode) for path in (beside, shared)} == {0o666}


@pytest.mark.parametrize("obstacle", ["data", "link", "writable", "in use", "no folder"])
async def test_an_unfit_file_is_left_alone_and_reads_go_on(world, connect, obstacle):
    path, data = world.folder / "stamps", world.folder / "data"
    data.write_bytes(b"precious")
    if obstacle == "data":
        path = data
    elif obstacle == "link":
        path.symlink_to(world.folder / "target")
    elif obstacle == "writable":
        path.touch()
        path.chmod(0o666)
    elif obstacle == "in use":
        await world.sidecar(near_cache={"stamp_file": str(path)})
    else:
        path = path / "stamps"
    things = connect(await world.sidecar(near_cache={"stamp_file": str(path)}))
    await things.set("a", b"one")
    assert [(await things.read("a")).tier for _ in "abc"] == ["l1"] * 3
    assert data.read_bytes() == b"precious"


async def test_the_memory_that_clients_map_cannot_be_written_or_shrunk(world):
    file = await stamp_file(await world.sidecar())
    with sockets.socket(sockets.AF_UNIX) as connection:
        connection.connect(f"{file.path}.fd")
        _, (descriptor,), _, _ = await asyncio.to_thread(sockets.recv_fds, connection, 1, 1)
    world.callback(os.close, descriptor)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.write(descriptor, b"x")
    assert stat.S_IMODE(os.fstat(descriptor).st_mode) == 0o444
    with pytest.raises(PermissionError):  # Even for root.
        os.truncate(f"/proc/self/fd/{descriptor}", 0)


async def test_a_socket_that_never_answers_costs_a_call_its_timeout(world):
    with sockets.create_server(f"{world.folder}/s.fd", family=sockets.AF_UNIX):
        file = pb.StampFile(path=f"{world.folder}/s", id=1)
        with pytest.raises(pannier.DeadlineExceeded):
            await map_stamps(file, monotonic() + 0.01, asyncio.sleep)


async def test_a_file_that_cannot_be_written_is_emptied_until_it_can(
    world, origin, connect, monkeypatch, capsys
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sidecar = await world.sidecar(origin=origin, **LONG_REUSE)
    things, path = connect(sidecar), Path((await stamp_file(sidecar)).path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", no_space)
        for value in (b"one", b"two"):
            origin.put("a", value)
            await sidecar.invalidate("a")
            assert path.read_bytes() == b""
            assert await things.get("a") == value
            assert await hold_near(things, "a") == value
        words = await mapped(await stamp_file(sidecar))
    await eventually(lambda: path.read_bytes() == words.tobytes())
    assert "".join(capsys.readouterr()).count("No space left") == 1


@pytest.mark.uncompiled
async def test_a_deleted_folder_is_made_again(world, connect, monkeypatch):
    # The test's own folder can be too deep for a unix socket's path.
    folder = Path(world.enter_context(tempfile.TemporaryDirectory()))
    monkeypatch.setattr("pannier_sidecar.rpc.reuse.SHARED_MEMORY", folder)
    sidecar = await world.sidecar(**LONG_REUSE)
    path = Path((await stamp_file(sidecar)).path)
    shutil.rmtree(path.parent)
    await eventually(path.exists)
    things = connect(sidecar)
    await things.set("a", b"one")
    assert await hold_near(things, "a") == b"one"
    await sidecar.stop()
    assert list(path.parent.iterdir()) == []


async def test_what_a_killed_sidecar_left_in_shared_memory_is_removed(world):
    killed = await world.sidecar_process()
    path = (await stamp_file(killed)).path
    killed.kill()
    await world.sidecar()
    assert not (os.path.lexists(path) or os.path.lexists(f"{path}.fd"))
