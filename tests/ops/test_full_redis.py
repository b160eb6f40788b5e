"""`doctor`, `inspect` and the metrics each say that Redis is full."""

import grpc
import pytest

from pannier.v1.cache_pb2 import CacheRecord
from tests.cli.shell import call
from tests.cli.test_doctor import complaints
from tests.ops.support import admin, yaml_of
from tests.ops.test_absences import put, why
from tests.support.sidecar import NAMESPACE
from tests.support.topologies import KINDS
from tests.topologies.fleets import Fleet, stored_as

NO_CONFIG = "user default on nopass ~* &* +@all -config"


async def fill_up(ask, names):
    """Writes until the server evicts or refuses. Its values outlive any of a sidecar's."""
    for name in names:
        try:
            await ask("SET", name, "x" * 20_000, "EX", 100_000)
        except Exception as error:
            if "maxmemory" not in str(error):
                raise


async def test_an_eviction_is_not_blamed_on_an_older_invalidation(world, tmp_path):
    redis = await world.redis("maxmemory 4mb", "maxmemory-policy volatile-ttl", NO_CONFIG)
    writer, other = [await world.sidecar(redis, None, {"set_hold_off": 0}) for _ in "12"]
    await writer.invalidate(all=True, wait_for_fleet=True)
    await writer.fill("a", (await writer.get("a", want_lease=True, no_admit=True)).lease, b"1")
    await fill_up(redis.client.execute_command, range(400))
    evicted = (await redis.client.info("stats"))["evicted_keys"]
    assert not await redis.client.exists(stored_as("a"))

    assert list(await why(writer, "a")) == ["redis_evicts"]
    text = (await call(other, "inspect", "a")).stdout.decode()
    assert "why      Redis ran out of memory within the last hour, and evicted keys" in text
    assert "of its maxmemory of 4.0 MiB, under volatile-ttl; keys evicted so far" in text
    assert "also: invalidated" in text
    assert evicted > 100

    code, text = await complaints(tmp_path, yaml_of(redis))
    assert code == 0
    assert "is full, and evicts" in text
    assert "| raise maxmemory" in text

    await redis.client.flushall()
    _, text = await complaints(tmp_path, yaml_of(redis))
    assert "has run out of memory since its counts began" in text
    assert not await why(await world.sidecar(redis), "b")


@pytest.mark.parametrize("has_info", [True, False])
async def test_a_refusal_for_want_of_memory_is_named_and_counted(world, tmp_path, has_info):
    redis = await world.redis(*["user default on nopass ~* &* +@all -info"] * (not has_info))
    sidecar = await world.sidecar(redis)
    await redis.client.config_set("maxmemory", 500_000)
    await put(sidecar, "copy")
    with pytest.raises(grpc.RpcError, match="Redis is full"):
        await sidecar.call("Set", key="session", record=CacheRecord(), authoritative=True)
    await sidecar.get("lent", want_lease=True)

    expected = ["refused_by_full_redis"] + ["redis_refuses"] * has_info
    assert list(await why(sidecar, "copy")) == list(await why(sidecar, "session")) == expected
    assert await sidecar.metric("cache_redis_full_total") == 3
    if has_info:
        code, text = await complaints(tmp_path, yaml_of(redis))
        assert code == 4
        assert "is full, and refuses every new value" in text
        assert "allow it" not in text


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
async def test_the_full_primary_is_found_and_each_is_searched(world, tmp_path, kind):
    shape = {"replicas": 0} if kind == "cluster" else {"sentinels": 1}
    fleet = Fleet(world, None, await KINDS[kind](world).start(**shape))
    settings = fleet.redis.settings("a")
    sidecar = await fleet.sidecar("a")
    keys = [fleet.keys_on(shard[0], 2)[0] for shard in fleet.redis.shards]
    ends = [f"{number}:price" for number in range(12)]
    for key in ends:
        await put(sidecar, key)
    found = await admin(sidecar, "FindKeys", namespace=NAMESPACE, suffix=":price")
    assert set(found.keys) == set(ends)

    full = fleet.redis.shards[-1][0]
    await full.ask("CONFIG", "SET", "maxmemory", "5mb", "maxmemory-policy", "volatile-lru")
    await fill_up(full.ask, map(stored_as, fleet.keys_on(full, 400, "filler")))
    for key in keys:
        assert list(await why(sidecar, key)) == ["redis_evicts"] * (key == keys[-1])
    assert await sidecar.metric("cache_redis_max_memory_bytes") == 5 << 20
    assert await sidecar.metric("cache_redis_memory_bytes") > 0.9 * (5 << 20)
    assert await sidecar.metric("cache_redis_evicted_keys_total") > 100
    _, text = await complaints(tmp_path, yaml_of(settings))
    assert text.count("is full, and evicts") == 1
