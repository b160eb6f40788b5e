"""Which changes of settings give a key another record."""

import pytest

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.config.changes import schema_of
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from tests.ops.support import reload

HTTP = {"type": "http", "url": "http://a/items/{key}?v=1", "headers": {"A": "1", "B": "2"}}
GRPC = {"type": "grpc", "target": "a:1"}
METHOD = GRPC | {"type": "grpc_method", "method": "a.B/C", "request": {"id": "{key}"}}
POSTGRES = {"type": "postgres", "dsn": "postgresql://u:p@a/shop", "query": "SELECT $1"}
REDIS = {"type": "redis", "key": "a:{key}", "fallback": HTTP}


def schema(origin=None, **namespace):
    return schema_of(NamespaceSettings.model_validate({"origin": origin, **namespace}))


def test_the_names_are_those_that_earlier_releases_stored():
    assert [schema(), schema(schema_version="2", key="{a}/{b}")] == ["", "2"]
    names = [schema(origin, schema_version="2") for origin in (HTTP, GRPC, METHOD, POSTGRES, REDIS)]
    assert names == ["2#2898de1ced", "2#ce856949f8", "2#1d68af2e0c", "2#9fe474e437", "2#36ff11227d"]


def test_tags_count_but_not_their_order():
    assert schema(tags=["a", "b"]) == schema(tags=["b", "a", "a"]) != schema(tags=["a"]) != ""
    assert schema(tags=["{a}"], key="{a}/{b}") != schema(tags=["{a}"], key="{b}/{a}")


@pytest.mark.parametrize(
    ("origin", "change"),
    [
        (HTTP, {"url": "https://u:p@b:8/items/{key}?v=1"}),
        (HTTP, {"url": "http://a/items/{key}?api_key=s&v=1&accessToken=t"}),
        (HTTP, {"headers": {"b": "2", "a": "1", "X-Api-Key": "s", "Authorization": "t"}}),
        (HTTP, {"headers": {"A": "1", "B": "2", "Cookie": "session=s", "Host": "b"}}),
        (HTTP, {"timeout": 1, "max_concurrency": 1, "writable": True, "keys_url": "http://a/"}),
        (GRPC, {"target": "b:2", "tls": {}, "max_batch_keys": 1, "headers": {"x-token": "s"}}),
        (POSTGRES, {"dsn": "postgres://v:q@b:1,c:2/shop?sslmode=require&statement_timeout=1"}),
        (POSTGRES, {"dsn": "postgresql://?dbname=shop&password=q&application_name=x"}),
        (POSTGRES, {"query": "SELECT $1\n", "write_query": "SELECT $1, $2"}),
        (REDIS, {"fallback": HTTP | {"url": "http://b/items/{key}?v=1"}}),
    ],
)
def test_how_an_origin_is_reached_does_not_count(origin, change):
    assert schema(origin | change, ttl=1) == schema(origin)


@pytest.mark.parametrize(
    ("origin", "change"),
    [
        (HTTP, {"url": "http://a/other/{key}?v=1"}),
        (HTTP, {"url": "http://a/items/{key}?v=2"}),
        (HTTP, {"url": "http://a/items/{key}?v=1&token={key}"}),
        (HTTP, {"url": "http://a/items/{key}?v=1&author=ann"}),
        (HTTP, {"headers": {"A": "1", "B": "3"}}),
        (HTTP, {"headers": {"A": "1", "B": "2", "X-Partition-Key": "eu"}}),
        (HTTP, {"headers": {"A": "1", "B": "2", "Cookie": "session=s; lang=fr"}}),
        (HTTP, {"headers": {"A": "1", "B": "2", "Authorization": "Bearer {key}"}}),
        (HTTP, {"cache_control": "ignore"}),
        (GRPC, {"headers": {"tenant": "b"}}),
        (METHOD, {"method": "a.B/D"}),
        (METHOD, {"request": {"name": "{key}"}}),
        (POSTGRES, {"query": "SELECT $1, 2"}),
        (POSTGRES, {"dsn": "postgresql://u:p@a/other"}),
        (POSTGRES, {"dsn": "postgresql://u:p@a/shop?search_path=other"}),
        (REDIS, {"key": "b:{key}"}),
        (REDIS, {"version_field": "v"}),
        (REDIS, {"fallback": POSTGRES}),
    ],
)
def test_what_an_origin_is_asked_counts(origin, change):
    assert schema(origin | change) != schema(origin)


async def test_a_tag_that_was_added_reaches_what_was_cached_before(world, redis, origin):
    origin.put("a", b"old")
    before = await world.sidecar(redis, origin)
    await before.get("a")
    after = await world.sidecar(redis, origin, {"tags": ["all"]})
    origin.put("a", b"new")
    await after.invalidate(tags=["all"])
    assert await after.value("a") == b"new"


async def test_another_query_is_not_served_the_former_ones_values(world, redis, origin):
    origin.put("a", b"old")
    await (await world.sidecar(redis, origin)).get("a")
    origin.put("a?v=2", b"new")
    after = await world.sidecar(redis, origin.settings(url=origin.settings()["url"] + "?v=2"))
    assert await after.value("a") == b"new"


async def test_another_host_keeps_the_values(world, redis, origin):
    origin.put("a", b"1")
    moved = await world.origin()
    sidecar = await world.sidecar(redis, origin)
    await sidecar.get("a")
    await reload(sidecar, redis, moved)
    assert (await sidecar.get("a")).tier == pb.TIER_L1
    assert (await (await world.sidecar(redis, moved)).get("a")).tier == pb.TIER_L2
