"""The doctor names whatever a Redis user lacks, and the manual's rule allows nothing more."""

import re
from pathlib import Path

import pytest

import pannier_sidecar
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.tools.doctor import examine
from tests.support.sidecar import settings_of
from tests.support.topologies import KINDS, SERVER_RULE, Sharded

ALLOWED = re.findall(r" \+(\S+)", SERVER_RULE)
ONLY_IN_A_CLUSTER = ["asking", "cluster|slots", "dbsize"]
OWN_NAMES = "&changes ~app:*"
FIT = "maxmemory", "64mb", "maxmemory-policy", "volatile-lru"
SHAPES = {"standalone": {}, "sentinel": {"sentinels": 1}, "cluster": {"shards": 2, "replicas": 0}}


async def complaints(settings, levels=("warning", "error")):
    found = await examine(Settings.model_validate(settings), {})
    return "\n".join(f.message for each in found.values() for f in each if f.level in levels)


def using_everything(redis, origin):
    queue = {"write_mode": "behind", "origin": origin.settings(writable=True)}
    namespaces = {
        "aside": {"channel": "changes"},
        "theirs": {"origin": {"type": "redis", "key": "app:{key}"}},
        "queued": queue,
    }
    regions = {"eu": redis, "us": redis | {"key_prefix": "pannier:us"}}
    return settings_of(redis, namespaces=namespaces, region="eu", regions=regions)


async def start(world, kind):
    kinds = KINDS | {"sharded": Sharded}
    redis = await kinds[kind](world, acl=OWN_NAMES).start(**SHAPES.get(kind, {}))
    for node in redis.nodes:
        await node.ask("CONFIG", "SET", *FIT, "appendonly", "yes")
    return redis


def test_the_manuals_rule_has_exactly_the_commands_that_the_code_sends():
    files = [f for f in Path(pannier_sidecar.__file__).parent.rglob("*") if f.is_file()]
    files = [f for f in files if f.suffix in (".py", ".lua") and f.stem != "doctor_redis"]
    sent = re.findall(r"""call\(\s*['"]([A-Z]+)['"]""", "".join(f.read_text() for f in files))
    in_other_ways = {"EVAL", "EVALSHA", "SELECT"}
    assert {name.split("|")[0].upper() for name in ALLOWED} == {*sent, *in_other_ways} - {
        "SENTINEL"
    }


@pytest.mark.parametrize("kind", [*SHAPES, "sharded"])
async def test_the_manuals_rule_passes_and_a_live_fleet_notices_nothing(world, origin, kind):
    redis = await start(world, kind)
    sidecar = await world.sidecar(redis.settings("b"), None, {"channel": "changes"})
    await sidecar.invalidate("key")
    # The channel's first relay clears the namespace once.
    await sidecar.reaches("cache_invalidation_total", 1, source="pubsub")
    before = await sidecar.metric("cache_invalidation_total")

    assert await complaints(using_everything(redis.settings("a"), origin), ["error"]) == ""
    for node in redis.nodes:
        assert await node.ask("ACL", "LOG") == []
        assert await node.ask("KEYS", "*doctor*") == []
    assert await sidecar.metric("cache_invalidation_total") == before


@pytest.mark.parametrize("kind", ["standalone", "cluster"])
async def test_each_thing_that_the_user_lacks_is_named(world, origin, kind):
    redis = await start(world, kind)
    login = redis.settings("a")
    commands = ONLY_IN_A_CLUSTER
    if kind == "standalone":
        login["url"] += "/1"
        commands = [name for name in ALLOWED if name not in ONLY_IN_A_CLUSTER]
    lacks = {f"-{name}": rf"(?i)\b{name.split('|')[0]}\b" for name in commands} | {
        "resetchannels &changes": "SUBSCRIBE to pannier:.*inbox",
        "resetchannels &pannier:*": "SUBSCRIBE to changes",
        "resetkeys ~pannier:*": "reading app:0",
        "resetkeys ~app:* ~pannier:{*": "pannier:@aside:",
        "resetkeys ~app:* ~pannier:[^{]* ~pannier:{pannier}:[^q]*": ":queue:queued:",
    }
    settings = using_everything(login, origin)
    assert await complaints(settings) == ""
    for lack, named in lacks.items():
        for node in redis.nodes:
            await node.ask("ACL", "SETUSER", "a", *f"{SERVER_RULE} {OWN_NAMES} {lack}".split())
        assert re.search(named, await complaints(settings)), lack
        assert await redis.primary().ask("KEYS", "*") == []


async def test_one_node_of_a_cluster_needs_the_setting(world):
    redis = await start(world, "cluster")
    for node in redis.nodes:
        settings = settings_of({"url": redis.url(node, "a")})
        assert "one node of a Cluster" in await complaints(settings, ["error"])
