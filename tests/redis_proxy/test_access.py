"""The port lends nothing, and says what it cannot do."""

import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from pannier_sidecar.config.settings import Settings
from tests.support.resp import Connection, start_proxy, string
from tests.support.waiting import eventually, free_port
from tests.topologies.test_access import make_certificate

VALUE = string("value")
APP = "AUTH", "app", "secret"


def warnings(logs):
    return [line["event"] for line in logs if line["log_level"] == "warning"]


@pytest.fixture
async def guarded(world, redis, connect):
    """A sidecar that has a copy of `key`, in front of a Redis that wants a login."""
    await redis.client.set("key", "value")
    for user, keys in ("app", "~*"), ("other", "~other:*"):
        await redis.client.execute_command(f"ACL SETUSER {user} on >secret {keys} &* +@all")
    await redis.client.config_set("requirepass", "default's")
    sidecar = await start_proxy(world, {"url": f"redis://app:secret@{redis.address}"})
    assert await (await connect(sidecar, APP)).call("GET", "key") == VALUE
    return sidecar


@pytest.mark.parametrize(
    "before",
    [
        [],
        [("AUTH", "app", "wrong")],
        [("HELLO", 3, "AUTH", "app", "wrong")],
        [("AUTH", "other", "secret")],
        [("HELLO", 3, "SETNAME", "auth", "AUTH", "other", "secret")],
        [APP, ("AUTH", "other", "secret")],
        [APP, ("HELLO", 3, "AUTH", "other", "secret", "SETNAME", "a b")],
        [APP, ("MULTI",), ("AUTH", "other", "secret"), ("EXEC",)],
        [APP, ("HELLO", 2, b"AUTH\0", "other", "secret")],
        [APP, ("RESET",)],
        [APP, ("SELECT", 1)],
        [APP, ("MULTI",), ("SELECT", 1), ("EXEC",)],
        [APP, ("MULTI",)],
        [APP, ("SUBSCRIBE", "channel")],
    ],
    ids=str,
)
async def test_a_copy_is_kept_from_whom_redis_would_not_give_it(guarded, redis, connect, before):
    replies = []
    for target in guarded, redis:
        client = await connect(target)
        await client.pipeline(*before)
        replies.append([await client.call(read, "key") for read in ("GET", "MGET", "GET")])
    assert replies[0] == replies[1]
    assert VALUE not in replies[0]


@pytest.mark.parametrize(
    "before",
    [[APP], [("HELLO", 3, "AUTH", "app", "secret")], [APP, ("SELECT", 1), ("SELECT", 0)]],
    ids=str,
)
async def test_the_urls_user_is_answered_from_l1(guarded, redis, connect, before):
    assert await (await connect(guarded, *before)).call("GET", "key") == VALUE
    assert await redis.calls("get") == 1


async def test_the_default_users_password_is_not_lent(world, redis, connect):
    await redis.client.set("key", "value")
    await redis.client.config_set("requirepass", "secret")
    sidecar = await start_proxy(world, redis, password="secret")
    assert await (await connect(sidecar, ("AUTH", "secret"))).call("GET", "key") == VALUE
    stranger = await connect(sidecar)
    for _ in range(2):
        assert (await stranger.call("GET", "key")).startswith(b"-NOAUTH")


async def test_other_databases_pass_through_with_one_warning(world, redis, connect):
    sidecar = await start_proxy(world, {"url": f"{redis.url}/2"})
    with capture_logs() as logs:
        for database in 0, 1, 2:
            client = await connect(sidecar, ("SELECT", database), ("SET", "key", database))
            for _ in range(3):
                assert await client.call("GET", "key") == string(str(database))
    assert await redis.calls("get") == 3 + 3 + 1
    (warning,) = warnings(logs)
    assert "another user or database" in warning


@pytest.mark.parametrize(
    ("change", "read"),
    [("resetkeys", "GET"), ("-get", "GET"), ("-mget", "MGET"), ("-mget (+mget ~other:*)", "MGET")],
)
async def test_a_change_of_acl_applies(world, redis, connect, monkeypatch, change, read):
    monkeypatch.setattr("pannier_sidecar.redis_proxy.copies.LONGEST_LIFE", 0.3)
    monkeypatch.setattr("pannier_sidecar.redis_proxy.tracker.LOGIN_CHECK_INTERVAL", 0.3)
    client = await connect(
        await start_proxy(world, redis, ["key", "other:"]), ("SET", "key", "value")
    )
    assert (await client.call(read, "key")).endswith(VALUE)
    await redis.client.execute_command("ACL", "SETUSER", "default", *change.split(" ", 1))

    async def is_refused():
        return (await client.call(read, "key")).startswith(b"-NOPERM")

    await eventually(is_refused)


@pytest.mark.parametrize(
    "config", ["user default on nopass ~* +@all -client|tracking", 'rename-command HELLO ""']
)
async def test_without_tracking_everything_passes_through(world, connect, config):
    redis = await world.redis(config)
    with capture_logs() as logs:
        sidecar = await start_proxy(world, redis, ["p:"])
        client = await connect(sidecar, ("SET", "p:1", "value"))
        assert [await client.call("GET", "p:1") for _ in range(10)] == [VALUE] * 10
    assert await redis.calls("get") == 10
    (warning,) = warnings(logs)
    assert "refuses to track keys" in warning
    assert await sidecar.metric("cache_proxy_upper_bound") == 1
    assert await sidecar.metric("cache_proxy_hit_ratio", prefix="p:") == 0.9


async def test_a_cluster_is_refused_by_name(world, connect):
    redis = await world.redis("cluster-enabled yes", f"cluster-port {free_port()}")
    client = await connect(await start_proxy(world, redis))
    assert b"is a Redis Cluster" in await client.call("PING")


async def test_a_unix_socket_leads_to_a_redis_with_tls(world, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    cert, key = await make_certificate(folder, "redis")
    files = f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}"
    redis = await world.redis(f"tls-port {port}", "tls-auth-clients no", *files)
    address, large = f"unix://{folder}/redis.sock", bytes(3 << 20)
    settings = {"url": f"rediss://127.0.0.1:{port}", "tls": {"ca_file": cert}}
    await world.sidecar(redis_proxy=settings | {"listen": address, "cache": ["k"], "timeout": 5})
    async with await Connection.open(address) as client:
        await client.call("MSET", "key", "value", "large", large)
        assert [await client.call("GET", "key") for _ in range(3)] == [VALUE] * 3
        assert await client.call("GET", "large") == string(large)
    assert await redis.calls("get") == 2


@pytest.mark.parametrize(
    ("proxy", "complaint"),
    [
        ({"listen": "0.0.0.0:6379"}, "needs `allow_remote`"),
        ({"url": "redis://localhost"}, "names the proxy's own `listen`"),
        ({"cluster": True}, "does not support a Redis Cluster"),
        ({"cache": ["products:*"]}, "is a pattern"),
    ],
)
def test_bad_settings_are_named(proxy, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Settings.model_validate({"redis_proxy": {"url": "redis://redis.test"} | proxy})


def test_the_fleets_redis_may_not_be_the_proxy():
    settings = {"redis": {"url": "redis://127.0.0.1"}, "redis_proxy": {"url": "redis://redis.test"}}
    with pytest.raises(ValidationError, match=r"redis\.url: names `redis_proxy\.listen`"):
        Settings.model_validate(settings)
