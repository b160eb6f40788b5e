"""Batches of keys: each key gets its own result, whatever happens to the others."""

import time

import pytest

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.redis.connection import Refused
from pannier_sidecar.fleet.redis.scripts import Script
from tests.support.waiting import eventually
from tests.topologies.fleets import stored_as

SHAPES = {"standalone": {}, "cluster": {"shards": 2, "replicas": 0}}


class Store(Script):
    """Sets one field of each key, and gives the key's name back."""

    def __init__(self):
        self.source = """
            local replies = {}
            for index, key in ipairs(KEYS) do
              local reply = redis.pcall('HSET', key, ARGV[1], ARGV[index + 1])
              replies[index] = type(reply) == 'table' and reply or key
            end
            return replies"""
        self.sha = "0" * 40  # Redis never knows it, as after a SCRIPT FLUSH.


def store(session, keys, script=None):
    return session.run_on_keys(script or Store(), keys, ["field"], [[key] for key in keys])


@pytest.mark.parametrize("kind", SHAPES)
async def test_each_key_has_its_own_result(deploy, kind):
    fleet = await deploy(kind, **SHAPES[kind])
    session = (await fleet.sidecar("a")).daemon.redis.connections.session()
    keys, wrong = [stored_as(f"é $0\r\n{number}") for number in range(30)], stored_as("text")
    await fleet.redis.primary(wrong).ask("SET", wrong, "text")

    script = Store()
    for _ in range(2):
        refusal, *replies = await store(session, [wrong, *keys], script)
        assert isinstance(refusal, Refused)
        assert replies == [key.encode() for key in keys]
    refusal, *rows = await session.read_hashes([wrong, *keys], ["none", "field"])

    assert isinstance(refusal, Refused)
    assert [fields for fields, _ in rows] == [[None, key.encode()] for key in keys]
    assert all(abs(now_us / 1e6 - time.time()) < 60 for _, now_us in rows)
    assert await session.read_hashes([], ["field"]) == await store(session, []) == []


async def test_a_dead_shard_fails_only_its_own_keys(deploy):
    fleet = await deploy("cluster", **SHAPES["cluster"])
    session = (await fleet.sidecar("a")).daemon.redis.connections.session()
    alive = fleet.redis.primary()
    [dead] = [node for node in fleet.redis.nodes if node is not alive]
    kept, lost = keys = [stored_as(fleet.keys_on(node, 1)[0]) for node in (alive, dead)]
    failed_keys = session.watch_shards(keys)
    await store(session, keys)
    assert await failed_keys() == set()

    dead.kill()

    assert await failed_keys() == {lost}
    (fields, _), failure = await session.read_hashes(keys, ["field"])
    assert fields == [kept.encode()]
    assert isinstance(failure, Unavailable)


async def test_a_batch_follows_a_slot_that_moves(deploy):
    fleet = await deploy("cluster", **SHAPES["cluster"])
    session = (await fleet.sidecar("a")).daemon.redis.connections.session()
    target = fleet.redis.primary()
    tag = next(f"{{{n}}}" for n in range(9, 99) if fleet.redis.primary(f"{{{n}}}") is not target)
    keys = [stored_as(f"{tag}{number}") for number in range(3)]

    for step in (fleet.redis.begin_migration, fleet.redis.end_migration):
        await step(tag, target)
        assert await store(session, keys) == [key.encode() for key in keys]
        rows = await session.read_hashes(keys, ["field"])
        assert [fields for fields, _ in rows] == [[key.encode()] for key in keys]


async def test_a_shard_that_stays_silent_is_not_waited_for_again(deploy):
    fleet = await deploy("cluster", **SHAPES["cluster"])
    session = (await fleet.sidecar("a", timeout=0.5)).daemon.redis.connections.session()
    [silent] = [node for node in fleet.redis.nodes if node is not fleet.redis.primary()]
    key = stored_as(fleet.keys_on(silent, 1)[0])

    with fleet.redis.network.silence("a", silent.public_port):
        [failure] = await session.read_hashes([key], ["field"])
        assert isinstance(failure, Unavailable)
        await eventually(lambda: session.read_hashes([key], ["field"]).done())
