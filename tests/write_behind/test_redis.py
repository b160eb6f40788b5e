import grpc
import pytest
from pydantic import ValidationError

from pannier_sidecar.config.namespace_settings import WriteBehindSettings
from pannier_sidecar.config.settings import Settings
from tests.support.sidecar import settings_of
from tests.support.statuses import fails_with
from tests.support.waiting import eventually, free_port
from tests.write_behind.support import DURABLE, behind, drained, holds, put

NO_CONFIG = 'rename-command CONFIG ""'


async def status_becomes(code, sidecar, key="probe", value=b"x"):
    async def has_status():
        try:
            await put(sidecar, key, value)
        except grpc.RpcError as error:
            return error.code().name == code
        return code == "OK"

    await eventually(has_status)


async def replica_of(world, primary):
    replica = await world.redis(*DURABLE, f"replicaof 127.0.0.1 {primary.port}")

    async def is_online():
        described = (await primary.client.info("replication")).get("slave0", {})
        return described.get("state") == "online"

    await eventually(is_online)
    await primary.client.set("in step", 1)
    await eventually(lambda: replica.client.get("in step"))
    return replica


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (["save 60 1"], "appendonly yes"),
        ([*DURABLE, "maxmemory 64mb", "maxmemory-policy allkeys-lru"], "could evict"),
        ([*DURABLE, 'rename-command INFO ""'], "INFO does not show"),
    ],
)
async def test_an_unfit_redis_takes_no_write(world, redis, ledger, config, cause):
    unfit = await world.redis(NO_CONFIG, *config)
    namespace = behind(redis={"url": unfit.url, "timeout": 5})
    sidecar = await world.sidecar(redis, ledger.settings(), namespace)
    with fails_with("FAILED_PRECONDITION", cause):
        await put(sidecar, "k", b"1")
    assert await unfit.client.dbsize() == 0


async def test_a_volatile_policy_is_fit_because_no_key_of_the_queue_expires(world, ledger):
    redis = await world.redis(
        *DURABLE, NO_CONFIG, "maxmemory 64mb", "maxmemory-policy volatile-lru"
    )
    sidecar, ledger.status = await world.sidecar(redis, ledger.settings(), behind()), 503
    assert await put(sidecar, "k", b"1")
    await eventually(lambda: ledger.attempts["k"] > 1)
    assert {await redis.client.ttl(key) for key in await redis.client.keys("*:queue:*")} == {-1}


async def test_a_redis_that_becomes_unfit_is_still_drained(start, redis, ledger):
    sidecar, gate = await start(), ledger.hold("k")
    await put(sidecar, "k", b"1")
    await gate.reached.wait()
    await put(sidecar, "k", b"2")
    await redis.client.config_set("maxmemory-policy", "allkeys-lfu")
    await status_becomes("FAILED_PRECONDITION", sidecar)
    gate.open()
    await holds(ledger, "k", b"2")
    await redis.client.config_set("maxmemory-policy", "noeviction")
    await status_becomes("OK", sidecar)


async def test_a_redis_out_of_memory_refuses_writes_and_is_drained(start, redis, ledger):
    sidecar, ledger.status = await start(), 503
    await put(sidecar, "k", b"1")
    await redis.client.config_set("maxmemory", 1)
    with fails_with("RESOURCE_EXHAUSTED", "maxmemory"):
        await put(sidecar, "other", b"1")
    ledger.status = None
    await holds(ledger, "k", b"1")
    await sidecar.reaches("cache_write_behind_queued", 0)


async def test_the_queue_outlives_a_crash_of_redis(start, redis, ledger):
    sidecar, ledger.status = await start(claim_ttl=1), 503
    await put(sidecar, "k", b"1")
    await redis.restart()
    ledger.status = None
    await holds(ledger, "k", b"1")


async def test_a_write_that_no_replica_has_is_not_acknowledged(world, start, redis):
    primary = await world.redis(*DURABLE)
    replica = await replica_of(world, primary)
    sidecar = await start(redis={"url": primary.url})
    await status_becomes("OK", sidecar)
    replica.freeze()
    with fails_with("UNAVAILABLE", "0 of the 1 replicas"):
        await put(sidecar, "k", b"1")


async def test_with_no_aof_an_acknowledged_write_outlives_its_primary(world, start, ledger):
    primary, ledger.status = await world.redis(), 503
    address = await world.proxy(primary)
    sidecar = await start(redis={"url": address.url}, durability="replica", claim_ttl=1)
    with fails_with("UNAVAILABLE", "0 of the 1 replicas"):
        await put(sidecar, "alone", b"1")

    replica = await replica_of(world, primary)
    await replica.client.config_set("appendonly", "no")
    await status_becomes("OK", sidecar, "k", b"1")
    primary.kill()
    await replica.client.replicaof("NO", "ONE")
    address.target_port, ledger.status = replica.port, None
    await holds(ledger, "k", b"1")
    with fails_with("UNAVAILABLE", "0 of the 1 replicas"):
        await put(sidecar, "alone", b"2")


def test_a_queue_cannot_rest_on_no_replica():
    with pytest.raises(ValidationError, match="at least 1"):
        WriteBehindSettings(durability="replica", min_replicas=0)


async def test_the_queue_follows_a_sentinel_failover(world, start, ledger):
    primary = await world.redis(*DURABLE)
    replica = await replica_of(world, primary)
    sentinel = await world.redis(f"sentinel monitor q 127.0.0.1 {primary.port} 1", sentinel=True)
    redis = {"url": sentinel.url, "sentinel": {"service": "q"}, "timeout": 5}
    sidecar, ledger.status = await start(redis=redis, claim_ttl=1), 503
    await put(sidecar, "before", b"1")

    async def knows_the_replica():
        described = await sentinel.client.sentinel_slaves("q")
        return described and described[0]["master-link-status"] == "ok"

    async def has_failed_over():
        return (await sentinel.client.sentinel_get_master_addr_by_name("q"))[1] == replica.port

    await eventually(knows_the_replica)
    await sentinel.client.sentinel_failover("q")
    await eventually(has_failed_over)
    await status_becomes("OK", sidecar, "after", b"2")
    primary.kill()
    ledger.status = None
    await holds(ledger, "before", b"1")
    await holds(ledger, "after", b"2")


async def test_the_queue_works_in_a_cluster(world, start, ledger):
    buses = free_port(), free_port()
    nodes = [await world.redis(*DURABLE, "cluster-enabled yes", f"cluster-port {b}") for b in buses]
    for node, slots in zip(nodes, [(0, 8191), (8192, 16383)], strict=True):
        await node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
    await nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    slot = await nodes[0].client.execute_command("CLUSTER", "KEYSLOT", "pannier")
    owner, seed = nodes if slot < 8192 else nodes[::-1]
    sidecar = await start(redis={"url": seed.url, "cluster": True, "timeout": 5})
    await status_becomes("OK", sidecar, "k", b"1")
    await drained(owner)
    assert ledger.value("k") == b"1"


async def test_write_behind_with_no_redis_is_a_settings_error(ledger):
    with pytest.raises(ValidationError, match="`behind` needs `redis`"):
        Settings.model_validate(settings_of(None, ledger.settings(), behind()))


async def test_namespaces_share_the_connections_to_their_queue(world, redis, ledger):
    queue = await world.redis(*DURABLE)
    namespace = {"origin": ledger.settings(), **behind(redis={"url": queue.url, "timeout": 5})}
    names = [f"things{number}" for number in range(5)]
    before = (await queue.client.info("stats"))["total_connections_received"]
    sidecar = await world.sidecar(redis, namespaces=dict.fromkeys(names, namespace))
    for name in names:
        await sidecar.get("k", namespace=name)
    assert (await queue.client.info("stats"))["total_connections_received"] == before + 2
