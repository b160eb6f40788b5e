import asyncio

import grpc
import pytest
from pydantic import ValidationError

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from tests.support.topologies import Cluster
from tests.support.waiting import eventually

KEYS = {"type": "redis", "key": "user:{key}"}


async def refusal_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value.details()


async def copies_in(redis, value):
    """Redis must not compress its dumps."""
    dumps = [await redis.client.dump(key) for key in await redis.client.keys()]
    return sum(value in (dump or b"") for dump in dumps)


async def test_an_api_that_writes_redis_and_publishes_needs_no_change(world, origin):
    redis = await world.redis("rdbcompression no")
    settings = KEYS | {"version_field": "rev", "fallback": origin.settings()}
    namespace = {"channel": "changed", "channel_key_prefix": "user:"}
    pods = [await world.sidecar(redis, settings, namespace) for _ in range(2)]
    origin.put("1", b"from the database")
    for pod in pods:
        await pod.serves("1", b"from the database")
    for version in (7, 8):
        value = b'{"name": "Ada", "rev": %d}' % version
        await redis.client.set("user:1", value)
        await redis.client.publish("changed", "user:1")
        for pod in pods:
            await pod.serves("1", value)
            assert (await pod.get("1")).version == version
        assert await copies_in(redis, value) == 1
    await eventually(lambda: is_an_l1_hit(pods[1], "1"))


async def is_an_l1_hit(pod, key):
    return (await pod.get(key)).tier == pb.TIER_L1


async def test_the_fallback_gets_only_what_redis_lacks_and_once_for_the_fleet(world, redis, origin):
    pods = [await world.sidecar(redis, KEYS | {"fallback": origin.settings()}) for _ in range(2)]
    await redis.client.mset({"user:a": b"A", "user:empty": b""})
    origin.put("b", b"B")
    for pod in pods:
        replies = await asyncio.gather(*map(pod.value, ["a", "empty", "b", "c"]))
        assert replies == [b"A", b"", b"B", None]
    assert origin.loads == {"b": 1, "c": 1}
    assert await pods[0].metric("cache_redis_origin_hits_total") == 2


async def test_while_redis_is_away_the_fallback_answers_and_nothing_is_not_found(
    world, redis, origin
):
    backed = await world.sidecar(redis, KEYS | {"fallback": origin.settings()})
    bare = await world.sidecar(redis, KEYS)
    assert await bare.value("missing") is None
    origin.put("a", b"A")
    redis.kill()
    assert await backed.value("a") == b"A"
    assert "Redis" in await refusal_of(bare.get("a"))


async def test_a_copy_does_not_outlive_its_key(world, redis):
    pod = await world.sidecar(redis, KEYS)

    async def is_read_in_time():
        await redis.client.set("user:a", b"A", px=300)
        await pod.invalidate("a")
        return await pod.value("a")

    await eventually(is_read_in_time)
    await pod.serves("a", None)


async def test_a_key_that_is_unfit_fails_alone_and_by_name(world, redis):
    pod = await world.sidecar(
        redis,
        KEYS | {"version_field": "rev"},
        limits={"max_message_bytes": 10_000, "max_value_bytes": 1000},
    )
    unfit = [b"text", b"[]", b"{}", b'{"rev": -1}', b'{"rev": true}', b"[" * 5000, b"\xff"]
    await redis.client.mset({f"user:{number}": value for number, value in enumerate(unfit)})
    await redis.client.mset({"user:good": b'{"rev": "3"}', "user:large": b"x" * 20_000})
    await redis.client.hset("user:hash", "a", "b")
    good, large, hashed, *others = await asyncio.gather(
        pod.get("good"),
        *(refusal_of(pod.get(str(k))) for k in ("large", "hash", *range(len(unfit)))),
    )
    assert good.version == 3
    assert "max_message_bytes" in large
    assert "not a string" in hashed
    assert all("whole number as rev" in message for message in others)


async def test_a_user_that_may_not_read_the_keys_is_told_so(world, origin):
    redis = await world.redis("user sidecar on >secret +@all &* ~pannier* ~{pannier*")
    login = {"url": redis.url, "username": "sidecar", "password": "secret"}
    pod = await world.sidecar(login, KEYS | {"fallback": origin.settings()})
    assert "may not read origin.key" in await refusal_of(pod.get("a"))
    await redis.client.execute_command("ACL", "SETUSER", "sidecar", "~user:*")
    await redis.client.set("user:a", "A")
    assert await pod.value("a") == b"A"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"key": "user"}, "needs {key}"),
        ({"key": "user:{id}"}, "origin.key: uses a part"),
        ({"fallback": {"type": "http", "url": "http://127.0.0.1/{id}"}}, "origin.fallback.url"),
        ({"fallback": {"type": "grpc", "target": "127.0.0.1:1", "writable": True}}, "read-only"),
    ],
)
def test_wrong_settings_are_refused(change, named):
    with pytest.raises(ValidationError) as raised:
        NamespaceSettings.model_validate({"origin": KEYS | change})
    assert named in str(raised.value)


async def test_keys_are_read_from_every_shard_of_a_cluster(world):
    cluster = await Cluster(world).start(replicas=0)
    keys = list("abcdefgh")
    for key in keys:
        await cluster.primary(f"user:{key}").ask("SET", f"user:{key}", key)
    assert len({cluster.primary(f"user:{key}") for key in keys}) == 3
    pod = await world.sidecar({"url": cluster.primary().url, "cluster": True}, KEYS)
    assert [reply.value.decode() for reply in await pod.get_many(keys)] == keys
