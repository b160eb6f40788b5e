import asyncio
import signal

import grpc
import pytest

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.config.load import SettingsError
from tests.ops.support import addresses_of, held_get, logged, reload, yaml_of
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually, free_port


async def test_l1_and_its_counters_outlive_new_settings(world, maybe_redis, origin):
    origin.put("a", b"1")
    sidecar = await world.sidecar(maybe_redis, origin)
    await sidecar.get("a")
    gentler = origin.settings(max_concurrency=2, headers={"Authorization": "Bearer new"})
    await reload(sidecar, maybe_redis, gentler, {"negative_ttl": 0}, l1={"max_bytes": "64MiB"})

    assert (await sidecar.get("a")).tier == pb.TIER_L1
    assert [(await sidecar.get("none")).tier for _ in range(2)] == [pb.TIER_ORIGIN] * 2
    assert await sidecar.metric("cache_l1_max_bytes") == 64 << 20
    assert await sidecar.metric("cache_origin_request_total") == 3
    assert await sidecar.metric("cache_read_duration_seconds_count", tier="l1") == 1


async def test_a_load_under_way_ends_on_the_old_origin_and_is_shared(world, maybe_redis, origin):
    origin.put("a", b"1")
    sidecar = await world.sidecar(maybe_redis, origin)
    first, gate = await held_get(sidecar, origin, "a")
    await reload(sidecar, maybe_redis, origin.settings(timeout=20))
    second = asyncio.ensure_future(sidecar.get("a"))
    await sidecar.reaches("cache_coalesced_total", 1)
    gate.open()
    assert [(await call).value for call in (first, second)] == [b"1", b"1"]
    assert origin.loads["a"] == 1


async def test_a_lease_can_be_filled_after_a_reload(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis)
    lease = (await sidecar.get("a", want_lease=True)).lease
    await reload(sidecar, maybe_redis, None, {"ttl": 77})
    assert await sidecar.fill("a", lease, b"1")
    assert await sidecar.value("a") == b"1"


async def test_another_request_leaves_nothing_of_the_old_one_in_l1(world, origin):
    moved = await world.origin()
    for key in "ab":
        origin.put(key, b"old")
        moved.put(key, b"new")
    sidecar = await world.sidecar(None, origin)
    await sidecar.get("a")
    call, gate = await held_get(sidecar, origin, "b")
    await reload(sidecar, None, moved.settings(headers={"Accept-Language": "fr"}))
    gate.open()
    await call
    assert [await sidecar.value(key) for key in "ab"] == [b"new", b"new"]


async def test_a_call_that_waits_for_another_pod_loads_from_the_new_origin(world, redis, origin):
    moved = await world.origin()
    origin.put("a", b"old")
    moved.put("a", b"new")
    holder, sidecar = await world.sidecar(redis, origin), await world.sidecar(redis, origin)
    held, gate = await held_get(holder, origin, "a")
    waiting = asyncio.ensure_future(sidecar.value("a"))
    await sidecar.reaches("cache_l2_miss_total", 1)
    await reload(sidecar, redis, moved, {"schema_version": "2"})
    assert await waiting == b"new"
    gate.open()
    await held
    assert await sidecar.value("a") == b"new"


async def test_an_added_namespace_knows_the_fleets_earlier_invalidations(world, redis, origin):
    origin.put("dead", b"1", tags=["t"])
    origin.put("alive", b"1", tags=["u"])
    veteran = await world.sidecar(redis, origin)
    sidecar = await world.sidecar(redis, namespaces={"other": {}})
    await veteran.get_many(["dead", "alive"])
    origin.put("dead", b"2", tags=["t"])
    await veteran.invalidate(tags=["t"], wait_for_fleet=True)

    await reload(sidecar, redis, origin)
    assert await sidecar.value("dead") == b"2"
    assert (await sidecar.get("alive")).tier == pb.TIER_L2


async def test_a_namespace_added_while_redis_is_away_trusts_no_older_value(world, redis, origin):
    origin.put("a", b"1", tags=["t"])
    proxy = await world.proxy(redis)
    through = {"url": f"redis://127.0.0.1:{proxy.port}"}
    veteran = await world.sidecar(redis, origin)
    sidecar = await world.sidecar(through, namespaces={"other": {}})
    await veteran.get("a")
    origin.put("a", b"2", tags=["t"])
    await veteran.invalidate(tags=["t"], wait_for_fleet=True)

    proxy.cut()
    await sidecar.reaches("cache_redis_connected", 0)
    await reload(sidecar, through, origin)
    proxy.restore()
    await sidecar.joined()
    assert await sidecar.value("a") == b"2"


async def test_a_removed_namespace_finishes_its_calls_and_frees_its_entries(world, origin):
    origin.put("a", b"1")
    sidecar = await world.sidecar(None, origin)
    await sidecar.get("cached")
    call, gate = await held_get(sidecar, origin, "a")
    await reload(sidecar, namespaces={"other": {}})
    gate.open()
    assert (await call).value == b"1"
    with pytest.raises(grpc.RpcError, match="unknown namespace"):
        await sidecar.get("a")
    await sidecar.reaches("cache_l1_memory_bytes", 0)


async def test_a_channel_is_heard_without_a_gap(world, redis, origin):
    origin.put("kept", b"1")
    sidecar = await world.sidecar(redis, origin, {"channel": "news"})
    await sidecar.get("kept")
    for prefix in ("", "k:"):
        origin.put("a", b"old")
        await sidecar.invalidate("a")
        await sidecar.get("a")
        changed = {"channel": "news", "channel_key_prefix": prefix, "ttl": 100}
        await reload(sidecar, redis, origin, changed)
        origin.put("a", b"new")
        await redis.client.publish("news", f"{prefix}a")
        await sidecar.serves("a", b"new")
    assert (await sidecar.get("kept")).tier == pb.TIER_L1


async def test_a_new_schedule_replaces_the_old_one(world, origin):
    sidecar = await world.sidecar(None, origin, {"refresh": {"keys": ["a"], "every": 0.02}})
    await eventually(lambda: origin.loads["a"])
    await reload(sidecar, None, origin, {"refresh": {"keys": ["b"], "every": 0.02}})
    await eventually(lambda: origin.loads["b"] >= 2)
    before = origin.loads.copy()
    await eventually(lambda: origin.loads["b"] >= before["b"] + 5)
    assert origin.loads["a"] == before["a"]


async def test_a_change_that_depends_on_a_restart_is_refused_whole(world, redis):
    sidecar = await world.sidecar()
    with pytest.raises(SettingsError, match=r"channel: needs `redis`.*restart"):
        await reload(sidecar, redis, None, {"channel": "c"}, l1={"max_bytes": "64MiB"})
    assert await sidecar.metric("cache_l1_max_bytes") == 256 << 20


async def test_a_write_behind_queue_is_never_stranded(world):
    redis = await world.redis("appendonly yes")
    down = f"http://127.0.0.1:{free_port()}/{{key}}"
    writable, behind = {"type": "http", "url": down, "writable": True}, {"write_mode": "behind"}
    sidecar = await world.sidecar(redis, writable, behind)
    elsewhere = behind | {"write_behind": {"redis": {"url": f"{redis.url}/1"}}}
    for namespaces in (
        {"other": {}},
        {NAMESPACE: {"origin": writable, "write_mode": "through"}},
        {NAMESPACE: {"origin": writable, **elsewhere}},
    ):
        with pytest.raises(SettingsError, match="strand"):
            await reload(sidecar, redis, namespaces=namespaces)

    await sidecar.call("Set", key="a", record=pb.CacheRecord(value=b"queued"))
    await reload(sidecar, redis, writable, behind | {"ttl": 99})
    assert await sidecar.value("a") == b"queued"
    await sidecar.reaches("cache_write_behind_queued", 1)


async def test_no_call_fails_while_the_settings_keep_changing(world, redis, origin):
    sidecar = await world.sidecar(redis, origin)

    async def read(name):
        for number in range(150):
            assert (await sidecar.get(f"{name}{number}")).outcome == pb.OUTCOME_NOT_FOUND

    readers, reloads = asyncio.gather(*map(read, "abcd")), 0
    while not readers.done():
        reloads += 1
        await reload(sidecar, redis, origin, {"schema_version": reloads // 3, "ttl": 99 + reloads})
        await asyncio.wait([readers], timeout=0.01)
    await readers
    assert reloads > 1


async def test_a_process_follows_its_file_and_refuses_bad_ones(world, origin, tmp_path):
    origin.put("a", b"1")
    sidecar = await world.sidecar_process(None, origin)
    await sidecar.get("a")

    # As a ConfigMap is updated: a new file, and a link that is swapped in one step.
    def swap(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / "link").symlink_to(tmp_path / name)
        (tmp_path / "link").replace(sidecar.config_file)

    swap("first", yaml_of(None, origin, {"ttl": 99}, **addresses_of(sidecar)))
    assert (await logged(sidecar, "reloaded"))["changed"] == [NAMESPACE]

    bad_files = {"things.ttl": yaml_of(None, origin, {"ttl": "hunter2"}), "is empty": ""}
    for number, (problem, text) in enumerate(bad_files.items()):
        swap(f"bad-{number}", text)
        sidecar.process.send_signal(signal.SIGHUP)
        await eventually(lambda problem=problem: problem in sidecar.log_file.read_text())
    assert await sidecar.metric("cache_settings_outdated") == 1

    moved = addresses_of(sidecar) | {"listen": [f"127.0.0.1:{free_port()}"]}
    swap("last", yaml_of(None, origin, l1={"max_bytes": 2**24}, **moved))
    assert (await logged(sidecar, "these settings keep"))["settings"] == ["listen"]
    await sidecar.reaches("cache_l1_max_bytes", 2**24)
    assert (await sidecar.get("a")).tier == pb.TIER_L1
    assert "hunter2" not in sidecar.log_file.read_text()

    applied = await sidecar.metric("cache_reload_total", outcome="applied")
    sidecar.process.send_signal(signal.SIGHUP)
    await sidecar.reaches("cache_reload_total", applied + 1, outcome="applied")
