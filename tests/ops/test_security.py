import asyncio
import shutil

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from pannier.v1 import admin_pb2, admin_pb2_grpc, cache_pb2_grpc
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.config.load import SettingsError, load_settings
from tests.cli.shell import call
from tests.ops.support import held_get, self_signed
from tests.support.read_stream import ReadStream
from tests.support.sidecar import NAMESPACE, TIMEOUT
from tests.support.waiting import free_port

TOKEN = "0123456789abcdef-hunter2"
BEARER = [("authorization", f"Bearer {TOKEN}")]
GET = pb.GetRequest(namespace=NAMESPACE, key="a")
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    return {name: self_signed(folder, name) for name in ("server", "client", "stranger")}


@pytest.fixture
def tls(pems):
    return {"cert_file": str(pems["server"][0]), "key_file": str(pems["server"][1])}


@pytest.fixture(params=["nghttp2", "grpcio"])
def start(request, world, origin):
    origin.put("a", b"1")
    return lambda **settings: world.sidecar(None, origin, transport=request.param, **settings)


def secure(sidecar, server, client=None):
    identity = [path.read_bytes() for path in reversed(client or ())]
    credentials = grpc.ssl_channel_credentials(server[0].read_bytes(), *identity)
    return grpc.aio.secure_channel(sidecar.address, credentials, OWN_CONNECTION)


async def status_of(channel, metadata=()):
    getting = cache_pb2_grpc.CacheServiceStub(channel).Get(GET, metadata=metadata, timeout=TIMEOUT)
    return (await getting.code()).name


async def status_once(channel, metadata=()):
    async with channel:
        return await status_of(channel, metadata)


async def test_each_hit_on_a_connection_needs_the_token(start, tls, pems):
    sidecar = await start(tls=tls, token=TOKEN)
    # As many headers as a good call has, so that each could be mistaken for the one before it.
    others = [
        [("authorization", f"Bearer {TOKEN[:-1]}3")],
        [("authorization", TOKEN)],
        [("authorization", "Bearer")],
        [("x-authorization", f"Bearer {TOKEN}")],
        [],
    ]
    async with secure(sidecar, pems["server"]) as channel:
        for metadata in others:
            assert [await status_of(channel, BEARER) for _ in range(2)] == ["OK"] * 2
            assert [await status_of(channel, metadata) for _ in range(2)] == ["UNAUTHENTICATED"] * 2
    assert await sidecar.metric("cache_l1_hit_total") == 2 * len(others) - 1


async def test_a_stream_of_reads_needs_the_token(start, tls, pems):
    sidecar = await start(tls=tls, token=TOKEN)
    async with secure(sidecar, pems["server"]) as channel:
        stub = cache_pb2_grpc.CacheServiceStub(channel)
        assert (await ReadStream(stub).call.code()).name == "UNAUTHENTICATED"
        stream = ReadStream(stub, metadata=BEARER)
        assert [(await stream.get("a")).value for _ in range(3)] == [b"1"] * 3


async def test_a_request_of_many_tls_records_is_served(start, tls, pems):
    async with secure(await start(tls=tls), pems["server"]) as channel:
        request = pb.GetManyRequest(namespace=GET.namespace, keys=["a" * 1000] * 1000)
        reply = await cache_pb2_grpc.CacheServiceStub(channel).GetMany(request, timeout=TIMEOUT)
    assert len(reply.results) == 1000


async def test_every_kind_of_call_needs_the_token(start):
    channel = (await start(token=TOKEN)).channel
    cache, admin = (
        cache_pb2_grpc.CacheServiceStub(channel),
        admin_pb2_grpc.AdminServiceStub(channel),
    )
    reflection = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
    for metadata, expected in ((BEARER, "OK"), ((), "UNAUTHENTICATED")):
        options = {"metadata": metadata, "timeout": TIMEOUT}
        calls = [
            cache.Get(GET, compression=grpc.Compression.Gzip, **options),
            cache.Prewarm(pb.PrewarmRequest(namespace=NAMESPACE, keys=["a"]), **options),
            admin.GetStats(admin_pb2.GetStatsRequest(), **options),
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), **options),
            reflection(iter(listing if metadata else ()), **options),
        ]
        if metadata:
            assert [message async for message in calls[1]][-1].loaded == 1
            assert "pannier.v1.AdminService" in str([message async for message in calls[-1]])
        assert [(await each.code()).name for each in calls] == [expected] * len(calls)


async def test_client_certificates_are_demanded_and_checked(start, tls, pems):
    sidecar = await start(tls=tls | {"client_ca_file": str(pems["client"][0])})
    assert await status_once(secure(sidecar, pems["server"], pems["client"])) == "OK"
    assert await status_once(secure(sidecar, pems["server"], pems["stranger"])) == "UNAVAILABLE"
    assert await status_once(secure(sidecar, pems["server"])) == "UNAVAILABLE"
    assert await status_of(sidecar.channel) == "UNAVAILABLE"


async def test_the_pods_own_socket_stays_plain(start, tls, tmp_path):
    sidecar = await start(
        listen=[f"unix://{tmp_path}/s", f"127.0.0.1:{free_port()}"], tls=tls, token=TOKEN
    )
    assert [await sidecar.value("a") for _ in range(2)] == [b"1"] * 2


async def test_renewed_files_are_used_and_broken_ones_are_not(start, pems, tmp_path):
    files = {name: tmp_path / name for name in ("cert_file", "key_file", "client_ca_file")}

    def install(server, client):
        for source, target in zip((*pems[server], pems[client][0]), files.values(), strict=True):
            shutil.copy(source, target)

    install("server", "client")
    sidecar = await start(tls=files)
    assert await status_once(secure(sidecar, pems["server"], pems["client"])) == "OK"
    install("stranger", "server")
    assert await status_once(secure(sidecar, pems["stranger"], pems["server"])) == "OK"
    assert await status_once(secure(sidecar, pems["stranger"], pems["client"])) == "UNAVAILABLE"
    files["key_file"].write_text("half written")
    assert await status_once(secure(sidecar, pems["stranger"], pems["server"])) == "OK"


async def test_a_large_reply_under_way_over_tls_survives_a_stop(world, origin, tls, pems):
    """Only on the default transport, since grpcio closes before the client has read it all."""
    origin.put("large", bytes(3 << 20))
    sidecar = await world.sidecar(None, origin, tls=tls)
    async with secure(sidecar, pems["server"]) as channel:
        sidecar.stub = cache_pb2_grpc.CacheServiceStub(channel)
        getting, gate = await held_get(sidecar, origin, "large")
        stopping = asyncio.create_task(sidecar.stop())
        await asyncio.wait([stopping], timeout=0.1)
        gate.open()
        assert (await getting).value == bytes(3 << 20)
        await stopping


async def test_the_commands_reach_a_guarded_sidecar(world, origin, tls, pems, tmp_path):
    origin.put("a", b"1")
    guard = tls | {"client_ca_file": str(pems["client"][0])}
    sidecar = await world.sidecar(None, origin, tls=guard, token=TOKEN)
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    cert, key = pems["client"]
    files = "--ca-file", pems["server"][0], "--cert-file", cert, "--key-file", key
    got, warmed, tokenless, plain = await asyncio.gather(
        call(sidecar, "get", "a", *files, env={"PANNIER_TOKEN": TOKEN}),
        call(sidecar, "prewarm", "a", *files, "--token-file", tmp_path / "token"),
        call(sidecar, "get", "a", *files),
        call(sidecar, "get", "a"),
    )
    assert got.stdout == b"1"
    assert warmed.stdout.startswith(b"1 loaded")
    assert b"needs a token; set $PANNIER_TOKEN" in tokenless.stderr
    assert b"check --ca-file" in plain.stderr


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ("public", "listen.0: must be a loopback"),
        ("public token", "listen.0: must be a loopback"),
        ("public cert key", "listen.0: must be a loopback"),
        ("public cert key token", None),
        ("public cert key ca", None),
        ("public plain", None),
        ("public plain cert key", "allow_plaintext: set either this or `tls`"),
        ("socket token", "token: guards only host:port"),
        ("short", "token: must be at least 16"),
        ("cert wrong-key", "tls: needs readable PEM files"),
    ],
)
def test_an_address_beyond_loopback_needs_a_guard(pems, parts, complaint):
    choices = {
        "public": ("LISTEN", "0.0.0.0:7420"),
        "plain": ("ALLOW_PLAINTEXT", "true"),
        "socket": ("LISTEN", "unix:///run/a.sock"),
        "token": ("TOKEN", TOKEN + "\n"),
        "short": ("TOKEN", "hunter2"),
        "cert": ("TLS__CERT_FILE", pems["server"][0]),
        "key": ("TLS__KEY_FILE", pems["server"][1]),
        "wrong-key": ("TLS__KEY_FILE", pems["client"][1]),
        "ca": ("TLS__CLIENT_CA_FILE", pems["client"][0]),
    }
    environ = {f"PANNIER__{name}": str(value) for name, value in map(choices.get, parts.split())}
    if complaint is None:
        assert "hunter2" not in load_settings(None, environ).model_dump_json()
    else:
        with pytest.raises(SettingsError, match=complaint) as refusal:
            load_settings(None, environ)
        assert "hunter2" not in str(refusal.value)
