import asyncio
import resource

import grpc
import pytest

import pannier
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar import daemon
from tests.ops.support import admin, held_get, inspect, logged
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import free_port

# What a sidecar with an HTTP origin and Redis has no use for. Each would take memory in every pod.
UNUSED = {
    "aiohttp",
    "asyncpg",
    "greenlet",
    "grpc",
    "opentelemetry",
    "pannier_sidecar.origins.grpc_source",
    "pannier_sidecar.origins.postgres_source",
    "pannier_sidecar.tools",
    "pannier_sidecar.workers.outbox_drainer",
    "prometheus_client",
    "redis",
    "rich",
}


async def test_it_is_healthy_before_redis_and_the_origin_are_up(world, redis):
    redis.kill()
    port = free_port()
    origin = {"type": "http", "url": f"http://127.0.0.1:{port}/values/{{key}}"}
    sidecar = await world.sidecar(redis, origin, join=False)
    assert (await sidecar.ops("/healthz"))[0] == 200

    (await world.origin(port)).put("a", b"1")
    assert await sidecar.value("a") == b"1"
    await redis.start()
    await sidecar.joined()


async def test_the_limit_on_open_files_is_raised(world):
    with_few_files = (
        "from resource import *; setrlimit(RLIMIT_NOFILE, (100, getrlimit(RLIMIT_NOFILE)[1]));"
        "import pannier_sidecar.cli.main as cli; cli.main()"
    )
    sidecar = await world.sidecar_process(launch={"command": ("-c", with_few_files)})
    soft, hard = resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 100


async def test_it_imports_only_what_its_settings_use(world, redis, origin, tmp_path):
    listing = tmp_path / "modules"
    then_listing_modules = (
        "import pathlib, sys, pannier_sidecar.cli.main as cli; cli.main();"
        f"pathlib.Path({str(listing)!r}).write_text(' '.join(sys.modules))"
    )
    launch = {"command": ("-c", then_listing_modules)}
    sidecar = await world.sidecar_process(redis, origin, launch=launch)
    origin.put("a", b"1")
    assert await sidecar.value("a") == b"1"
    await sidecar.invalidate("a")
    assert await sidecar.metric("cache_origin_request_total") == 1
    await sidecar.terminate()

    imported = set(listing.read_text().split())
    assert "pannier_sidecar.origins.http_source" in imported
    assert imported & UNUSED == set()


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
async def test_sigterm_finishes_the_calls_and_leaves_the_fleet(world, redis, origin, transport):
    origin.put("a", b"1")
    other = await world.sidecar(redis, origin, max_invalidation_delay=30)
    sidecar = await world.sidecar_process(
        redis, origin, transport=transport, max_invalidation_delay=30
    )
    call, gate = await held_get(sidecar, origin, "a")
    sidecar.process.terminate()
    await logged(sidecar, "stopping")
    gate.open()

    assert (await call).value == b"1"
    await logged(sidecar, "stopped")
    assert await asyncio.to_thread(sidecar.process.wait) == 0
    assert (await other.get("a")).tier == pb.TIER_L2
    assert [member.name for member in (await admin(other, "ListMembers")).members] == [other.member]
    assert len(sidecar.logs()) == len(sidecar.log_file.read_text().splitlines())


async def test_a_stop_waits_for_a_fill(world, redis, monkeypatch):
    monkeypatch.setattr(daemon, "FILL_PATIENCE", 600)
    settings = redis, None, {"lease_ttl": 600}
    other, sidecar = [await world.sidecar(*settings, shutdown_grace=600) for _ in range(2)]
    lease = (await sidecar.get("a", want_lease=True)).lease
    sidecar.daemon.stop()
    await asyncio.sleep(0.1)  # A stop that did not wait would have closed the listener by now.
    assert await sidecar.fill("a", lease, b"1")
    assert await other.value("a") == b"1"


async def test_a_stop_gives_back_a_lease_that_is_never_filled(world, redis):
    other, sidecar = [await world.sidecar(redis, None, {"lease_ttl": 600}) for _ in range(2)]
    assert (await sidecar.get("a", want_lease=True)).lease
    await sidecar.stop()
    lease = (await other.get("a", want_lease=True)).lease
    assert await other.fill("a", lease, b"1")


async def test_a_stop_awaits_no_caller_that_wants_a_lease(world, redis, monkeypatch):
    monkeypatch.setattr(daemon, "FILL_PATIENCE", 0)
    settings = redis, None, {"lease_ttl": 600, "lease_takeover": 600}
    other, sidecar = [await world.sidecar(*settings, shutdown_grace=600) for _ in range(2)]
    assert (await sidecar.get("here", want_lease=True)).lease
    assert (await other.get("there", want_lease=True)).lease
    single = asyncio.create_task(sidecar.get("here", want_lease=True))
    batch = asyncio.create_task(sidecar.get_many(["here", "there"], want_lease=True))
    async with pannier.AsyncClient(sidecar.address, connect_wait=0) as client:
        loading = asyncio.create_task(
            client.namespace(NAMESPACE).get_or_load_many(
                ["here", "there"], lambda keys: dict.fromkeys(keys, b"own")
            )
        )
        await sidecar.reaches("cache_waiting_calls", 3)
        sidecar.daemon.stop()
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)UNAVAILABLE.*is stopping"):
            await single
        assert [result.failure.is_stopping for result in await batch] == [True, True]
        assert await loading == {"here": b"own", "there": b"own"}
    await sidecar.stop()
    assert (await other.get("here", want_lease=True)).lease


async def test_a_load_that_outlasts_the_grace_gives_its_lease_back(world, redis, origin):
    settings = redis, origin.settings(timeout=600), {"lease_ttl": 600}
    other, sidecar = [await world.sidecar(*settings, shutdown_grace=0) for _ in range(2)]
    call, _ = await held_get(sidecar, origin, "a")
    assert (await inspect(other, "a")).HasField("lease")
    await sidecar.stop()
    await asyncio.gather(call, return_exceptions=True)
    assert not (await inspect(other, "a")).HasField("lease")
