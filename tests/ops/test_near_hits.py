import asyncio
import inspect

import grpc
import pytest

from pannier import near
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cli.monitoring import describe, traffic_between
from tests.clients.python.conftest import connect  # noqa: F401
from tests.clients.python.support import LONG_REUSE
from tests.ops.support import admin
from tests.support.sidecar import NAMESPACE

NEAR_HITS = "cache_near_hit_total"


async def reads_counted(sidecar):
    names = NEAR_HITS, "cache_l1_hit_total", "cache_l1_miss_total"
    return sum([await sidecar.metric(name) for name in names])


async def test_reported_hits_count_once_however_the_read_is_answered(world, redis, origin):
    origin.put("a", b"1")
    sidecar = await world.sidecar(redis, origin)
    token = (await sidecar.invalidate("other")).consistency_token
    report = {"want_reuse": True, "other_near_hits": 1}
    reported = 0
    for options in ({}, {}, {"consistency_token": token}, {"no_admit": True}):
        await sidecar.get("a", near_hits=100, **report, **options)
        await sidecar.get_many(["a", "absent"], near_hits=[200, 300], **report, **options)
        reported += 602
        assert await sidecar.metric(NEAR_HITS, namespace=NAMESPACE) == reported

    origin.status = 500
    with pytest.raises(grpc.RpcError):
        await sidecar.get("failing", near_hits=7, want_reuse=True)
    await sidecar.get_many(["failing"], near_hits=[7], want_reuse=True)
    requests = [
        pb.GetRequest(namespace=NAMESPACE, key=key, near_hits=7, want_reuse=True)
        for key in ("a", "failing")
    ]
    reads = [pb.StreamRead(id=n, request=request) for n, request in enumerate(requests)]
    async for _ in sidecar.stub.GetStream(iter([pb.GetStreamRequest(reads=reads)])):
        pass
    assert await sidecar.metric(NEAR_HITS) == reported + 4 * 7


async def test_top_shows_the_hit_rate_that_the_application_sees(world):
    sidecar = await world.sidecar()
    before = await admin(sidecar, "GetStats")
    await sidecar.get("a", want_reuse=True, near_hits=99)
    traffic = traffic_between(before, await admin(sidecar, "GetStats"), None)
    assert traffic["namespaces"][NAMESPACE]["hit_share"] == 0.99
    rows = {line.split()[0]: line.split()[2:] for line in describe(traffic)[3:]}
    assert rows[NAMESPACE][0] == rows["near"][0] == "99.0%"
    assert rows["miss"][0] == "1.0%"


@pytest.mark.parametrize("way", ["get", "get_many"])
async def test_hits_of_evicted_copies_are_reported(world, origin, connect, way):  # noqa: F811
    sidecar = await world.sidecar(None, origin, **LONG_REUSE)
    things = connect(sidecar, near_cache_bytes=5000)
    for key in map(str, range(30)):
        for _ in range(4):
            await getattr(things, way)(key if way == "get" else [key])
    assert await reads_counted(sidecar) >= 120 - 3 * 8
    closing = things.client.close
    await (closing() if inspect.iscoroutinefunction(closing) else asyncio.to_thread(closing))
    assert await reads_counted(sidecar) == 120


async def test_hits_of_a_key_that_is_not_read_again_are_reported(world, connect, monkeypatch):  # noqa: F811
    sidecar = await world.sidecar(**LONG_REUSE)
    things = connect(sidecar)
    await things.set("once", b"1")
    for _ in range(10):
        await things.get("once")
    monkeypatch.setattr(near, "LINGER_SECONDS", -1000)
    for _ in range(2):
        await things.get("absent")
    assert await sidecar.metric(NEAR_HITS) == 9
