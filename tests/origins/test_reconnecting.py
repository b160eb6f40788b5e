"""An origin moves to another address, or restarts, while it is in use."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web
from pydantic import SecretStr

from pannier.v1.cache_pb2 import CacheRecord
from pannier.v1.origin_pb2 import LoadResponse
from pannier_sidecar.cache.model import Record
from pannier_sidecar.config.postgres_settings import PostgresLogin
from pannier_sidecar.origins import http_client, source
from pannier_sidecar.origins.postgres_pool import NotifyListener
from tests.origins.checks import failure_of, load, load_all
from tests.support.postgres import Database, PostgresServer
from tests.support.waiting import eventually

KEYS = [f"k{number}" for number in range(50)]


@pytest.fixture
def short_ages(monkeypatch):
    monkeypatch.setattr(source, "MAX_CONNECTION_SECONDS", 0.1)
    monkeypatch.setattr(http_client, "_DNS_SECONDS", 0)


@pytest.fixture(scope="module")
def postgres_servers():
    with PostgresServer("cluster_name = old") as old, PostgresServer("cluster_name = new") as new:
        yield old, new


def over_http(value):
    async def handler(request):
        return web.Response(body=value)

    return handler


def over_grpc(value):
    async def handler(request, context):
        return LoadResponse(records=dict.fromkeys(request.keys, CacheRecord(value=value)))

    return handler


def port_of(address):
    return int(address.rpartition(":")[2])


def name_leads_to(address):
    """Answers for `localhost` with a loopback server's address, with an error, or never."""
    loop = asyncio.get_running_loop()

    async def getaddrinfo(host, *more, **options):
        if host != "localhost":
            return await type(loop).getaddrinfo(loop, host, *more, **options)
        if address is None:
            await asyncio.Future()
        if isinstance(address, OSError):
            raise address
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port_of(address)))]

    loop.getaddrinfo = getaddrinfo


async def stay_busy_until(gateway, value):
    """No load may fail meanwhile."""
    async with asyncio.timeout(10):
        while await asyncio.gather(*(load(gateway, key) for key in "abcd")) != [Record(value)] * 4:
            pass


async def test_busy_http_connections_follow_their_name(short_ages, serve_http, gateway_to):
    gateway = gateway_to(type="http", url="http://localhost/{key}")
    for value in (b"old", b"new"):
        name_leads_to(await serve_http(over_http(value)))
        await stay_busy_until(gateway, value)


@pytest.mark.parametrize("failure", [socket.gaierror(socket.EAI_AGAIN, "try again"), None])
async def test_the_last_address_outlasts_the_name_server_but_not_the_name(
    short_ages, serve_http, gateway_to, failure
):
    transports = set()

    async def count_connections(request):
        transports.add(request.transport)
        return web.Response(text=str(len(transports) > 4))

    name_leads_to(await serve_http(count_connections))
    gateway = gateway_to(type="http", url="http://localhost/{key}")
    await load(gateway, "k")
    name_leads_to(failure)
    await stay_busy_until(gateway, b"True")
    name_leads_to(socket.gaierror(socket.EAI_NONAME, "no such name"))
    await asyncio.sleep(0.15)
    assert "was not found" in (await failure_of(load(gateway, "k"))).message


async def test_a_busy_grpc_channel_connects_anew_and_ends_its_calls(
    short_ages, world, serve_grpc, gateway_to
):
    has_arrived, may_end = asyncio.Event(), asyncio.Event()

    async def old(request, context):
        if "slow" in request.keys:
            has_arrived.set()
            await may_end.wait()
        return await over_grpc(b"old")(request, context)

    proxy = await world.proxy(SimpleNamespace(port=port_of(await serve_grpc(old))))
    gateway = gateway_to(type="grpc", target=proxy.address, timeout=60)
    slow = load(gateway, "slow")
    await has_arrived.wait()
    proxy.target_port = port_of(await serve_grpc(over_grpc(b"new")))
    await stay_busy_until(gateway, b"new")
    may_end.set()
    assert await slow == Record(b"old")
    await eventually(lambda: len(proxy._pipes) == 1)


async def test_busy_postgres_connections_connect_anew(
    short_ages, world, postgres_servers, gateway_to
):
    old, new = postgres_servers
    proxy = await world.proxy(old)
    query = "SELECT key, current_setting('cluster_name') AS value FROM unnest($1::text[]) key"
    dsn = f"postgresql://postgres@{proxy.address}/postgres"
    gateway = gateway_to(type="postgres", dsn=dsn, query=query)
    await stay_busy_until(gateway, b"old")
    proxy.target_port = new.port
    await stay_busy_until(gateway, b"new")


async def test_the_listener_takes_every_channel_to_the_new_server(
    short_ages, world, postgres_servers
):
    new = Database(postgres_servers[1].port, "postgres")
    proxy = await world.proxy(postgres_servers[0])
    dsn = SecretStr(f"postgresql://postgres@{proxy.address}/postgres")
    listener, heard = NotifyListener(PostgresLogin(dsn, None, None)), asyncio.Event()
    world.callback(listener.close)
    await listener.listen(["quiet"], heard.set)
    proxy.target_port = new.port

    async def hears_the_new_server():
        await listener.listen(["busy"], tuple)
        await new.execute("NOTIFY quiet")
        return heard.is_set()

    await eventually(hears_the_new_server)


@pytest.mark.parametrize("kind", ["http", "behind a proxy", "grpc"])
async def test_no_load_fails_once_a_restarted_origin_is_back(
    serve_http, serve_grpc, gateway_to, kind
):
    statuses = [502]

    async def proxy(request):
        return web.Response(status=statuses[-1], body=b"v")

    # It is bound, so the port stays ours, and does not listen, so connections are refused.
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        if kind == "grpc":
            gateway = gateway_to(type="grpc", target=address, max_batch_keys=1)
        else:
            url = f"http://{address}" if kind == "http" else await serve_http(proxy)
            gateway = gateway_to(type="http", url=url + "/{key}")
        await load_all(gateway, KEYS)
        await load_all(gateway, ["probe"])
        assert gateway.breaker_open
    if kind == "grpc":
        await serve_grpc(over_grpc(b"v"), address=address)
    elif kind == "http":
        await serve_http(over_http(b"v"), port=port_of(address))
    statuses.append(200)
    assert await load_all(gateway, [f"new {key}" for key in KEYS]) == [Record(b"v")] * len(KEYS)
