"""A value that a caller cannot decode is a miss for that caller, and one caller replaces it."""

import asyncio
from zlib import crc32

import grpc
import pytest

from pannier.v1 import cache_pb2 as pb


class Release:
    """An application that decodes only the values that begin with its shape."""

    def __init__(self, sidecar, shape):
        self.sidecar, self.shape, self.loads = sidecar, shape, 0

    async def get_or_load(self, source=b"1", tags=()):
        undecodable = []
        while True:
            reply = await self.sidecar.get("key", want_lease=True, undecodable=undecodable)
            if reply.outcome == pb.OUTCOME_MISS:
                self.loads += 1
                await self.sidecar.fill("key", reply.lease, self.shape + source, tags=tags)
                return source
            if reply.value.startswith(self.shape):
                return reply.value.removeprefix(self.shape)
            assert crc32(reply.value) not in undecodable
            undecodable.append(crc32(reply.value))


async def test_one_caller_in_the_fleet_replaces_it(world, redis):
    sidecars = [await world.sidecar(redis) for _ in range(3)]
    await Release(sidecars[0], b"old").get_or_load()
    callers = [Release(sidecar, b"new") for sidecar in sidecars * 10]
    assert await asyncio.gather(*(each.get_or_load() for each in callers)) == [b"1"] * 30
    assert sum(each.loads for each in callers) == 1
    assert await (await world.sidecar(redis)).value("key") == b"new1"


@pytest.mark.parametrize("pods", [1, 2])
async def test_two_shapes_do_not_replace_each_other(world, redis, pods):
    sidecars = [await world.sidecar(redis) for _ in range(pods)]
    old, new = Release(sidecars[0], b"old"), Release(sidecars[-1], b"new")
    for _ in range(20):
        assert [await old.get_or_load(), await new.get_or_load()] == [b"1", b"1"]
    assert (old.loads, new.loads) == (1, 1)


@pytest.mark.parametrize("change", ["key", "old tag", "new tag", "all", "set"])
async def test_the_replaced_value_ends_with_any_change(world, maybe_redis, change):
    sidecar = await world.sidecar(maybe_redis)
    old, new = Release(sidecar, b"old"), Release(sidecar, b"new")
    await old.get_or_load(tags=["old tag"])
    await new.get_or_load(tags=["new tag"])
    if change == "set":
        await sidecar.call("Set", key="key", record={"value": b"new1"})
    else:
        what = {"key": {"keys": ["key"]}, "all": {"all": True}}.get(change, {"tags": [change]})
        await sidecar.call("Invalidate", **what)
    await new.get_or_load()
    assert await old.get_or_load(b"2") == b"2"


async def test_the_replaced_value_ends_when_a_late_invalidation_arrives(world, redis):
    proxy = await world.proxy(redis)
    a = await world.sidecar(proxy, max_invalidation_delay=120)
    b = await world.sidecar(redis, max_invalidation_delay=120)
    old, new = Release(a, b"old"), Release(a, b"new")
    await old.get_or_load(b"1")
    log = proxy.hold(b"XREAD")
    receipt = await b.call("Invalidate", keys=["key"])
    assert await new.get_or_load(b"2") == b"2"
    log.release()
    await a.get("key", consistency_token=receipt.consistency_token)
    assert await old.get_or_load(b"2") == b"2"


async def test_a_batch_passes_over_only_the_named_values(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis)
    for key in "ab":
        await sidecar.call("Set", key=key, record={"value": key.encode()}, authoritative=True)
    a, b = await sidecar.get_many(["a", "b"], want_lease=True, undecodable=[crc32(b"a")])
    assert (a.outcome, bool(a.lease), b.value) == (pb.OUTCOME_MISS, True, b"b")
    assert await sidecar.value("a") == b"a"
    assert await sidecar.fill("a", a.lease, b"new")
    assert await sidecar.value("a") == b"new"


async def test_it_is_refused_where_the_sidecar_loads(world, origin):
    with pytest.raises(grpc.aio.AioRpcError, match="for a namespace with no origin"):
        await (await world.sidecar(None, origin)).get("key", undecodable=[1])
