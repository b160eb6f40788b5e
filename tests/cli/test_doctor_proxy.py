"""The doctor examines the Redis behind the Redis proxy."""

import re

import pytest

from tests.cli.test_doctor import complaints as run_doctor
from tests.cli.test_doctor_access import complaints, start
from tests.docs.pages import ROOT
from tests.support.resp import Connection, start_proxy, string
from tests.support.waiting import eventually, free_port

RULE = re.search(r"ACL SETUSER shop (.*)", (ROOT / "docs/redis-proxy.md").read_text())[1].split()


async def allow(redis, *changes):
    """Gives the user the manual's rule, and returns the settings of a proxy that logs in as it."""
    user = "reset", "on", ">secret", "~products:*"
    await redis.client.execute_command("ACL", "SETUSER", "shop", *user, *RULE, *changes)
    return {"url": f"redis://shop:secret@{redis.address}/1", "cache": ["products:"]}


async def test_the_manuals_rule_is_enough_for_the_doctor_and_the_proxy(world, redis):
    proxy = await allow(redis)
    assert await complaints({"redis_proxy": proxy}) == ""
    assert await redis.client.info("keyspace") == {}

    sidecar = await start_proxy(world, proxy, proxy["cache"])
    await redis.client.set("products:boots", "79")
    await redis.client.move("products:boots", 1)
    async with await Connection.open(sidecar.proxy_port) as client:
        await client.pipeline(("AUTH", "shop", "secret"), ("SELECT", 1))

        async def is_touched():
            assert await client.call("GET", "products:boots") == string("79")
            return await redis.calls("touch") > 1

        await eventually(is_touched)
    assert await redis.client.execute_command("ACL", "LOG") == []


async def test_each_thing_that_the_user_lacks_is_named(redis):
    lacks = {f"-{name[1:]}": name[1:].split("|")[-1] for name in RULE} | {"resetkeys": "products:"}
    # Redis lets every user say HELLO.
    del lacks["-hello"]
    for lack, named in lacks.items():
        assert named in (await complaints({"redis_proxy": await allow(redis, lack)})).lower(), lack


async def test_with_no_prefixes_the_user_may_be_allowed_only_its_own_keys(redis):
    assert await complaints({"redis_proxy": await allow(redis) | {"cache": []}}) == ""


@pytest.mark.parametrize(("cache", "level"), [([], "warning"), (["a:"], "error")])
async def test_without_tracking_it_can_only_measure(world, cache, level):
    redis = await world.redis('rename-command CLIENT ""')
    settings = {"redis_proxy": {"url": redis.url, "cache": cache}}
    assert "cannot be tracked" in await complaints(settings, [level])


async def test_a_cluster_is_refused_by_name(world):
    cluster = await start(world, "cluster")
    for node in cluster.nodes:
        await node.ask("ACL", "SETUSER", "a", "allkeys", *RULE)
        text = await complaints({"redis_proxy": {"url": cluster.url(node, "a")}})
        assert text == "redis_proxy.url is a Redis Cluster, which the Redis proxy does not support"


async def test_a_wrong_address_or_login_is_an_error_that_shows_no_password(redis, tmp_path):
    await allow(redis)
    for address, reason in (f"127.0.0.1:{free_port()}", "connect"), (redis.address, "WRONGPASS"):
        settings = f"redis_proxy: {{url: 'redis://shop:hunter2@{address}'}}"
        code, text = await run_doctor(tmp_path, settings)
        assert code == 4 and text.startswith("redis_proxy | error")
        assert reason in text and "hunter2" not in text


async def test_namespaces_still_need_a_redis_of_their_own(redis):
    settings = {"redis_proxy": {"url": redis.url}, "namespaces": {"pages": {}}}
    assert "cannot invalidate each other" in await complaints(settings)
