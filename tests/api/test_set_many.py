import grpc
import pytest

from pannier.v1 import cache_pb2 as pb


def sets(values, **fields):
    return [{"key": key, "record": {"value": value}, **fields} for key, value in values]


async def test_each_key_is_written_in_order(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis)
    values = [(f"key{n % 450}", b"%d" % n) for n in range(500)]
    reply = await sidecar.call("SetMany", sets=sets(values, authoritative=True))
    assert [result.applied for result in reply.results] == [True] * 500
    reader = await world.sidecar(maybe_redis) if maybe_redis else sidecar
    found = await reader.get_many(list(dict(values)))
    assert [result.value for result in found] == list(dict(values).values())


async def test_one_sets_failure_or_refusal_leaves_the_others(world, maybe_redis):
    sidecar = await world.sidecar(maybe_redis, limits={"max_value_bytes": 10})
    await sidecar.invalidate("held off")
    values = [("a", b"1"), ("", b"2"), ("large", bytes(11)), ("held off", b"4"), ("b", b"5")]
    results = (await sidecar.call("SetMany", sets=sets(values))).results
    assert [result.applied for result in results] == [True, False, False, False, True]
    assert [result.failure.code for result in results] == [0, 3, 8, 0, 0]
    assert "limits.max_value_bytes" in results[2].failure.message
    assert [await sidecar.value(key) for key in ("a", "large", "b")] == [b"1", None, b"5"]


async def test_no_sets_give_no_results(world):
    assert await (await world.sidecar()).call("SetMany") == pb.SetManyResponse()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"sets": sets([("a", b"")] * 4)}, "max_keys_per_call"),
        ({"sets": sets([("a", b"")]) + sets([("b", b"")], namespace="other")}, "another namespace"),
        ({"sets": sets([("a", b"")]), "namespace": "other"}, "other"),
    ],
)
async def test_a_malformed_call_writes_nothing(world, fields, complaint):
    sidecar = await world.sidecar(limits={"max_keys_per_call": 3})
    with pytest.raises(grpc.aio.AioRpcError, match=complaint):
        await sidecar.call("SetMany", **fields)
    assert await sidecar.value("a") is None


async def test_an_invalidate_may_skip_the_names_that_it_would_refuse(world, maybe_redis):
    sidecar, long = await world.sidecar(maybe_redis), "é" * 600
    await sidecar.call("SetMany", sets=sets([("a", b"1"), ("b", b"2")]))
    more = {"tags": [long + "!"], "min_versions": {long: 2}, "skip_invalid": True}
    reply = await sidecar.invalidate("", "a", long, **more)
    assert reply.skipped == ["", long, long + "!"]
    assert (await sidecar.invalidate("", skip_invalid=True)).skipped == [""]
    assert [await sidecar.value(key) for key in "ab"] == [None, b"2"]
