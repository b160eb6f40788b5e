"""Slots that move, and shards that come back from an old snapshot."""

import asyncio
from itertools import product
from random import Random

import pytest
from structlog.testing import capture_logs

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.fleet.redis.topology import key_slot
from tests.support.statuses import fails_with
from tests.support.topologies import LOG_KEY
from tests.support.waiting import eventually, free_port
from tests.topologies.fleets import stored_as, tiers, values


@pytest.fixture
async def fleet(deploy):
    return await deploy("cluster", shards=2, replicas=0)


def data_primary(fleet):
    return next(node for node in fleet.redis.nodes if node is not fleet.redis.primary())


async def test_keys_have_the_slots_that_redis_gives_them(world):
    redis, random = (
        await world.redis("cluster-enabled yes", f"cluster-port {free_port()}"),
        Random(1),
    )
    keys = [bytes(key) for length in range(7) for key in product(b"{}a", repeat=length)]
    keys += [random.randbytes(random.randrange(300)) for _ in range(500)]
    pipeline = redis.client.pipeline(transaction=False)
    for key in keys:
        pipeline.execute_command("CLUSTER", "KEYSLOT", key)
    assert [key_slot(key) for key in keys] == await pipeline.execute()


async def test_a_slot_is_served_and_invalidated_throughout_its_migration(fleet):
    a, b = await fleet.sidecar("a"), await fleet.sidecar("b")
    source, target = data_primary(fleet), fleet.redis.primary()
    tag = next(f"{{{n}}}" for n in range(99) if fleet.redis.primary(f"{{{n}}}") is source)
    during, after, kept, late = keys = [tag + name for name in ("during", "after", "kept", "late")]
    await fleet.cache(a, keys, b"old")

    # The first hash tag of a shard also holds its watermark, which therefore moves too.
    await fleet.redis.begin_migration(tag, target)
    c = await fleet.sidecar("c")
    fleet.write([during, after], b"new")
    await a.invalidate(during)
    assert await a.value(during) == b"new"
    assert await tiers(b, [kept]) == await tiers(c, [kept]) == {"L2"}

    await fleet.redis.end_migration(tag, target)
    token = (await a.invalidate(after)).consistency_token
    for sidecar in (b, c, a):
        for key in (during, after):
            assert await sidecar.value(key, consistency_token=token) == b"new"
    assert await tiers(b, [late]) == {"L2"}
    assert await target.ask("EXISTS", stored_as(kept))


async def test_the_log_can_move_to_another_shard(fleet):
    a, b = await fleet.sidecar("a"), await fleet.sidecar("b")
    await fleet.cache(a, ["changed", "kept"], b"old")
    target = data_primary(fleet)

    await fleet.redis.begin_migration(LOG_KEY, target)
    await fleet.redis.end_migration(LOG_KEY, target)
    await fleet.working(a, b)
    fleet.write(["changed"], b"new")
    await b.invalidate("changed")

    await a.serves("changed", b"new")
    assert (await tiers(a, ["kept"]), await tiers(b, ["kept"])) == ({"L1"}, {"L2"})


@pytest.mark.parametrize("shard", ["log", "data"])
async def test_a_restart_from_an_old_snapshot_revives_nothing(fleet, shard):
    node = fleet.redis.primary() if shard == "log" else data_primary(fleet)
    a = await fleet.sidecar("a")
    keys = [key for each in fleet.redis.nodes for key in fleet.keys_on(each, 20)]
    tagged = [key for each in fleet.redis.nodes for key in fleet.keys_on(each, 20, "tagged")]
    kept = fleet.keys_on(node, 20, "kept")
    await fleet.cache(a, keys + kept, b"old")
    await fleet.cache(a, tagged, b"old", tags=["red"])
    await node.ask("SAVE")
    fleet.write(keys + tagged, b"new")
    await a.invalidate(*keys, tags=["red"])

    await node.restart()
    await fleet.redis.settled()
    await fleet.working(a)
    b = await fleet.sidecar("b")

    assert await values(b, keys + tagged) == await values(a, keys + tagged) == {b"new"}
    assert await tiers(b, kept) == {"L2"}


async def test_a_snapshot_older_than_the_log_ends_the_epoch(fleet):
    node = data_primary(fleet)
    a = await fleet.sidecar("a", log_max_entries=1)
    keys = fleet.keys_on(node, 20)
    await fleet.cache(a, keys, b"old")
    await node.ask("SAVE")
    fleet.write(keys, b"new")
    await a.invalidate(*keys)
    for number in range(250):
        await a.invalidate(f"other{number}")

    await node.restart()
    await fleet.redis.settled()
    await fleet.working(a)

    assert await values(await fleet.sidecar("b"), keys) == await values(a, keys) == {b"new"}


@pytest.mark.parametrize("event", ["a pod joins", "a pod reconnects", "a slot moves"])
async def test_a_shard_that_lost_nothing_keeps_what_was_just_set(fleet, event):
    async def sidecar(user):
        # With so long a delay, the watermarks stay behind the Sets for the whole test.
        return await fleet.world.sidecar(fleet.redis.settings(user), max_invalidation_delay=600)

    a, b, source = await sidecar("a"), await sidecar("b"), data_primary(fleet)
    keys = [key for node in fleet.redis.nodes for key in fleet.keys_on(node, 5)]
    for key in keys:
        assert (await a.call("Set", key=key, record=pb.CacheRecord(value=b"set"))).applied

    if event == "a pod joins":
        b = await sidecar("c")
    elif event == "a pod reconnects":
        b.daemon.redis.connections.session().close()
        await fleet.working(b)
    else:
        moved = stored_as(fleet.keys_on(source, 1)[0])
        await fleet.redis.begin_migration(moved, fleet.redis.primary())
        await fleet.redis.end_migration(moved, fleet.redis.primary())
        await fleet.working(b)
        await b.daemon.redis.connections.session().read_hashes([moved], ["any"])

    assert await values(b, keys) == {b"set"}


async def test_a_delete_that_missed_its_shard_is_run_by_whoever_reaches_it_first(fleet):
    # With so long a delay, no watermark is advanced past the delete.
    a, node = await fleet.sidecar("a", delay=600), data_primary(fleet)
    changed, kept = keys = fleet.keys_on(node, 2)
    await fleet.cache(a, keys, b"old")
    fleet.write([changed], b"new")

    with fleet.redis.network.cut("a", node.public_port):
        with fails_with("UNAVAILABLE", "retried"):
            await a.invalidate(changed)
        b = await fleet.sidecar("b", delay=600)
        assert await b.value(changed) == b"new"
        assert await tiers(b, [kept]) == {"L2"}


async def test_a_stop_waits_for_a_delete_that_missed_its_shard(fleet):
    a, node = await fleet.sidecar("a", delay=600), data_primary(fleet)
    [key] = fleet.keys_on(node, 1)
    await fleet.cache(a, [key], b"old")

    with fleet.redis.network.cut("a", node.public_port):
        with fails_with("UNAVAILABLE", "retried"):
            await a.invalidate(key)
        with capture_logs() as lines:
            stopping = asyncio.create_task(a.stop())
            await eventually(lambda: any("waiting to log" in line["event"] for line in lines))
    await stopping
    assert not a.daemon.has_lost_invalidations


async def test_a_dead_shard_holds_up_no_other_shards_keys(fleet):
    a, b, dead = await fleet.sidecar("a"), await fleet.sidecar("b"), data_primary(fleet)
    [lost], [healthy] = fleet.keys_on(dead, 1), fleet.keys_on(fleet.redis.primary(), 1)
    await fleet.cache(b, [lost, healthy], b"v0")

    with fleet.redis.network.cut("a", dead.public_port):
        fleet.write([lost, healthy], b"v1")
        with fails_with("UNAVAILABLE", "retried"):
            await a.invalidate(lost, healthy)
        await b.serves(healthy, b"v1")
        fleet.write([healthy], b"v2")
        token = (await a.invalidate(healthy)).consistency_token
        assert await b.value(healthy, consistency_token=token) == b"v2"
        assert await a.value(lost) == b"v1"
    await b.serves(lost, b"v1")
    await a.reaches("cache_pending_invalidations", 0)
