import asyncio
import os
import re
import shutil
import ssl
import subprocess
import tempfile
from collections import namedtuple
from pathlib import Path

import grpc
import pytest
from aiohttp import web

from pannier.v1.cache_pb2 import InvalidateRequest
from pannier.v1.cache_pb2_grpc import CacheServiceStub
from pannier.v1.origin_pb2 import LoadResponse
from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.tools.doctor import examine
from tests.origins.checks import failure_of, load, load_all
from tests.support.postgres import PostgresServer
from tests.support.sidecar import settings_of
from tests.support.waiting import free_port

Pem = namedtuple("Pem", "ca_file cert_file key_file")


@pytest.fixture(scope="module")
def pem():
    """A CA from plain `openssl req -x509`, and a certificate for 127.0.0.1 that it signed.

    The CA has no keyUsage, which strict checks demand. Postgres's user must read the files too.
    """
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    commands = (
        f"req -x509 {new_key} -days 1 -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=server -keyout key.pem -out request.pem",
        "x509 -req -in request.pem -CA ca.pem -CAkey ca.key -days 1 -extfile names -out cert.pem",
    )
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "names").write_text("subjectAltName=IP:127.0.0.1")
        for command in commands:
            subprocess.run(["openssl", *command.split()], cwd=name, check=True, capture_output=True)
        if os.geteuid() == 0:
            shutil.chown(folder / "key.pem", "nobody")
        yield Pem(*(str(folder / file) for file in ("ca.pem", "cert.pem", "key.pem")))


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    """Gives every Python the default that 3.13 brought."""
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


def serving(pem):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem.cert_file, pem.key_file)
    context.load_verify_locations(pem.ca_file)
    return context


@pytest.fixture(params=["http", "grpc"])
async def origin(request, pem, serve_http, serve_grpc):
    """The settings of an origin that demands a client certificate."""

    async def not_found(request, context=None):
        return LoadResponse(not_found=request.keys) if context else web.Response(status=404)

    if request.param == "grpc":
        ca, cert, key = (Path(file).read_bytes() for file in pem)
        credentials = grpc.ssl_server_credentials([(key, cert)], ca, True)
        return {"type": "grpc", "target": await serve_grpc(not_found, credentials=credentials)}
    context = serving(pem)
    context.verify_mode = ssl.CERT_REQUIRED
    return {"type": "http", "url": await serve_http(not_found, tls=context) + "/{key}"}


async def test_a_private_ca_and_a_client_certificate_work(gateway_to, origin, pem):
    assert await load(gateway_to(**origin, tls=pem._asdict()), "k") == Record(None)


async def test_the_doctor_takes_a_private_ca(origin, pem):
    settings = Settings.model_validate(settings_of(origin=origin | {"tls": pem._asdict()}))
    (finding,) = (await examine(settings, {}))["namespaces.things.origin"]
    assert "not found" in finding.message


async def test_a_private_ca_may_be_among_the_systems(gateway_to, serve_http, pem, monkeypatch):
    async def not_found(request):
        return web.Response(status=404)

    monkeypatch.setenv("SSL_CERT_FILE", pem.ca_file)
    url = await serve_http(not_found, tls=serving(pem)) + "/{key}"
    assert await load(gateway_to(type="http", url=url), "k") == Record(None)


async def test_redis_and_the_api_take_a_private_ca(world, pem):
    redis = await world.redis(
        f"tls-port {(port := free_port())}",
        f"tls-ca-cert-file {pem.ca_file}",
        f"tls-cert-file {pem.cert_file}",
        f"tls-key-file {pem.key_file}",
    )
    sidecar = await world.sidecar(
        {"url": f"rediss://127.0.0.1:{port}", "tls": pem._asdict()},
        tls={"client_ca_file": pem.ca_file, "cert_file": pem.cert_file, "key_file": pem.key_file},
        join=False,
    )
    ca, cert, key = (Path(file).read_bytes() for file in pem)
    credentials = grpc.ssl_channel_credentials(ca, key, cert)
    async with grpc.aio.secure_channel(sidecar.address, credentials) as channel:
        request = InvalidateRequest(namespace="things", keys=["k"])
        assert (await CacheServiceStub(channel).Invalidate(request)).consistency_token
    assert await redis.calls("xadd")


async def test_postgres_takes_a_private_ca(gateway_to, pem):
    files = f"ssl_cert_file = '{pem.cert_file}'", f"ssl_key_file = '{pem.key_file}'"
    query = "SELECT key, 'v' AS value FROM unnest($1::text[]) key"
    with PostgresServer("ssl = on", *files) as server:
        options = f"sslmode=verify-full&sslrootcert={pem.ca_file}"
        dsn = f"postgresql://postgres@127.0.0.1:{server.port}/postgres?{options}"
        assert await load(gateway_to(type="postgres", dsn=dsn, query=query), "k") == Record(b"v")


async def test_a_certificate_for_another_name_is_refused(gateway_to, origin, pem):
    origin = {name: text.replace("127.0.0.1", "localhost") for name, text in origin.items()}
    error = await failure_of(load(gateway_to(**origin, tls=pem._asdict()), "k"))
    assert re.search("mismatch|verification check|not in peer certificate", error.message, re.I)


async def test_an_unknown_ca_is_refused(gateway_to, origin, pem):
    gateway = gateway_to(**origin, tls=pem._asdict() | {"ca_file": None})
    error = await failure_of(load(gateway, "k"))
    assert error.code == Code.UNAVAILABLE
    assert "certificate" in error.message.lower()


async def test_a_missing_client_certificate_fails_the_load(gateway_to, origin, pem):
    gateway = gateway_to(**origin, tls={"ca_file": pem.ca_file})
    assert (await failure_of(load(gateway, "k"))).code == Code.UNAVAILABLE


@pytest.mark.parametrize("says_goodbye", [True, False])
async def test_a_body_that_ends_with_its_connection_needs_a_close_notify(
    stack, gateway_to, pem, says_goodbye
):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nv")
        await asyncio.sleep(0.05)
        writer.close() if says_goodbye else writer.transport.abort()

    server = await asyncio.start_server(answer, "127.0.0.1", ssl=serving(pem))
    await stack.enter_async_context(server)
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/{{key}}"
    (result,) = await load_all(gateway_to(type="http", url=url, tls={"ca_file": pem.ca_file}), "k")
    assert result == Record(b"v") if says_goodbye else "cut short" in result.message
