"""A connection's Gets share one stream, and none of them may fail or hold up another."""

import asyncio
import random

import pytest

import pannier
from pannier.io.messages import MessageReader, ResultReader, frame
from pannier.v1 import cache_pb2 as pb
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually


@pytest.fixture(params=["nghttp2", "grpcio"])
def start(request, world, origin):
    origin.put("hit", b"1")
    origin.put("slow", b"2")
    return lambda **more: world.sidecar(None, origin, transport=request.param, **more)


async def test_a_read_fails_alone(start, origin, connect):
    things, gate = connect(await start(), near_cache_bytes=0), origin.hold("slow")
    slow = asyncio.create_task(things.get("slow"))
    await gate.reached.wait()
    with pytest.raises(pannier.DeadlineExceeded):
        await things.get("slow", timeout=0.5)
    with pytest.raises(pannier.InvalidRequest, match="key is empty"):
        await things.get("")
    with pytest.raises(pannier.LimitExceeded):
        await things.get("k" * (5 << 20))
    assert await things.get("hit", timeout=float("inf")) == b"1"
    gate.open()
    assert await slow == b"2"
    assert origin.loads["slow"] == 1


async def test_each_caller_gets_its_own_value(start, origin, connect):
    things, chance = connect(await start(), near_cache_bytes=0), random.Random(1)
    sizes = {1: 0, 100: 120, 128: 20_000, 1000: 300_000, 1024: 5}
    values = {"k" * length: chance.randbytes(size) for length, size in sizes.items()}
    for key, value in values.items():
        origin.put(key, value)
    keys = chance.choices(list(values), k=300)
    assert await asyncio.gather(*map(things.get, keys)) == [values[key] for key in keys]


async def test_a_cancelled_read_waits_no_more(start, origin):
    sidecar, gate = await start(), origin.hold("slow")
    async with pannier.AsyncClient(sidecar.address) as client:
        slow = asyncio.create_task(client.namespace(NAMESPACE).get("slow", timeout=3600))
        await gate.reached.wait()
        slow.cancel()
        await sidecar.reaches("cache_waiting_calls", 0)


async def test_reads_move_to_a_successor_while_a_slow_one_ends(world, origin, connect):
    origin.put("hit", b"1")
    origin.put("slow", b"2")
    settings = {"listen": [f"unix://{world.folder}/s"], "shutdown_grace": "1h"}
    old, gate = await world.sidecar(None, origin, **settings), origin.hold("slow")
    things = connect(old, near_cache_bytes=0, connect_wait=30)
    slow = asyncio.create_task(things.get("slow"))
    await gate.reached.wait()

    async def read_until_changed():
        while await things.get("hit") == b"1":
            pass

    assert await things.get("hit") == b"1"
    origin.put("hit", b"new")
    reading = asyncio.gather(*(read_until_changed() for _ in range(4)))
    old.daemon.stop()
    await eventually(lambda: not (world.folder / "s").exists())
    await world.sidecar(None, origin, **settings)
    await reading
    gate.open()
    assert await slow == b"2"
    assert origin.loads["slow"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_messages_are_whole_wherever_frames_end(seed):
    chance, reader = random.Random(seed), MessageReader()
    messages = [chance.randbytes(chance.choice([0, 1, 5, 300])) for _ in range(200)]
    data, taken = b"".join(map(frame, messages)), []
    while data:
        size = chance.choice([1, 4, 5, 6, 10, 305, 1000])
        taken += reader.feed(data[:size])
        data = data[size:]
    assert taken == messages


@pytest.mark.parametrize("seed", range(5))
def test_a_large_reply_has_all_its_results_wherever_frames_end(seed):
    chance, reader = random.Random(seed), ResultReader()
    sizes = chance.choices([0, 1, 125, 126, 16_380, 40_000, 300_000], k=60)
    results = [pb.GetResponse(value=chance.randbytes(size)) for size in sizes]
    a_later_releases_field = pb.GetResponse(version=7).SerializeToString() * (seed % 2)
    first, last = (pb.GetManyResponse(results=r) for r in (results[:50], results[50:]))
    data = memoryview(
        frame(first.SerializeToString() + a_later_releases_field + last.SerializeToString())
    )
    while data:
        size = chance.choice([1, 4, 16_384, 200_000])
        reader.feed(bytes(data[:size]))
        data = data[size:]
    assert reader.finish() == results
