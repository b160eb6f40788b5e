import asyncio
import random

import grpc
import pytest
from grpc import StatusCode

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.rpc.read_stream import PATH
from pannier_sidecar.rpc.transport import PREFIX_BYTES, budget, frame
from tests.support.read_stream import ReadStream, answers_in, encode, read
from tests.support.waiting import eventually
from tests.transport.raw_client import RawClient

FOR_EVER = {"lease_ttl": "1h"}


@pytest.fixture(params=["nghttp2", "grpcio"])
def start(request, world):
    return lambda *args, **more: world.sidecar(None, *args, transport=request.param, **more)


def status(reply):
    assert reply.outcome == pb.OUTCOME_FAILED
    return next(code for code in StatusCode if code.value[0] == reply.failure.code)


async def test_a_read_is_answered_as_a_get_is(start, origin):
    sidecar = await start(origin)
    stream = ReadStream(sidecar.stub)
    origin.put("a", b"1", version=7)
    origin.put("empty", b"")
    for key in ("a", "empty", "absent"):
        assert (await stream.get(key)).tier == pb.TIER_ORIGIN
        assert await stream.get(key) == await sidecar.get(key)
        assert await stream.get(key, no_admit=True) == await sidecar.get(key)
    assert (await stream.get("a", want_reuse=True)).reuse.for_ms
    origin.put("a", b"2", version=8)
    token = (await sidecar.invalidate("a")).consistency_token
    assert (await stream.get("a", consistency_token=token)).value == b"2"
    origin.status = 500
    refused = [{"key": ""}, {"key": "k" * 2000}, {"key": "a", "namespace": "none"}, {"key": "b"}]
    for fields in (*refused, {"key": "a", "consistency_token": "?"}):
        with pytest.raises(grpc.RpcError) as unary:
            await sidecar.get(**fields)
        reply = await stream.get(**fields)
        assert (status(reply), reply.failure.message) == (unary.value.code(), unary.value.details())


async def test_a_slow_miss_delays_no_hit_and_has_its_own_deadline(start, origin):
    stream = ReadStream((await start(origin)).stub)
    origin.put("hit", b"1")
    origin.put("slow", b"2")
    await stream.get("hit")
    gate = origin.hold("slow")
    await stream.send(read(1, "slow"), read(2, "slow", timeout_ms=500), read(3, "hit"))
    assert (await stream.answer(3)).value == b"1"
    assert status(await stream.answer(2)) == StatusCode.DEADLINE_EXCEEDED
    await stream.call.done_writing()
    gate.open()
    assert (await stream.answer(1)).value == b"2"
    assert await stream.call.code() == StatusCode.OK
    assert origin.loads["slow"] == 1


async def test_a_read_that_is_given_up_waits_no_more_and_takes_no_lease(start):
    sidecar = await start(None, FOR_EVER)
    stream = ReadStream(sidecar.stub)
    lease = (await stream.get("k", want_lease=True)).lease
    await stream.send(*(read(n, "k", want_lease=True) for n in range(3)), cancel=[0, 99])
    assert status(await stream.answer(0)) == StatusCode.CANCELLED
    await sidecar.reaches("cache_waiting_calls", 2)
    await stream.send(cancel=[1])
    assert status(await stream.answer(1)) == StatusCode.CANCELLED
    stream.call.cancel()
    await sidecar.reaches("cache_waiting_calls", 0)
    assert await sidecar.fill("k", lease, b"1")


@pytest.mark.parametrize(
    ("max_message_bytes", "short_bytes"),
    [(400_000, budget.SHORT_BYTES), (4 << 20, budget.SHORT_BYTES), (4 << 20, -1)],
    ids=["small messages", "default", "short of memory"],
)
async def test_every_read_of_a_flood_gets_its_own_answer(
    start, origin, monkeypatch, max_message_bytes, short_bytes
):
    monkeypatch.setattr(budget, "SHORT_BYTES", short_bytes)
    limits = {"max_message_bytes": max_message_bytes, "max_value_bytes": 300_000}
    stream, chance = ReadStream((await start(origin, limits=limits)).stub), random.Random(1)
    values = {f"k{size}": chance.randbytes(size) for size in (0, 120, 2100, 17_000, 300_000)}
    for key, value in values.items():
        origin.put(key, value)
    keys = chance.choices(list(values), [300, 300, 30, 5, 1], k=12_000)

    async def send():
        reads = [read(n, key, no_admit=n % 50 == 49) for n, key in enumerate(keys)]
        while reads:
            size = chance.choice([1, 2, 16, 300, 5000])
            await stream.send(*reads[:size])
            del reads[:size]
        await stream.call.done_writing()

    sending, answered = asyncio.create_task(send()), []
    async for message in stream.call:
        assert message.ByteSize() <= max_message_bytes
        assert all(a.response.value == values[keys[a.id]] for a in message.answers)
        answered += (answer.id for answer in message.answers)
    await sending
    assert sorted(answered) == list(range(len(keys)))


@pytest.mark.parametrize(
    ("message", "code", "details"),
    [
        (encode(read(1, "b")), StatusCode.INVALID_ARGUMENT, "two unanswered reads have the id 1"),
        (frame(b"\xff"), StatusCode.INTERNAL, "not a valid GetStreamRequest"),
        (encode(*(read(n, "b") for n in range(2, 6))), StatusCode.INVALID_ARGUMENT, "max_keys"),
        (encode(cancel=range(4)), StatusCode.INVALID_ARGUMENT, "max_keys_per_call"),
        (frame(bytes(5 << 20)), StatusCode.RESOURCE_EXHAUSTED, "4194304"),
    ],
    ids=["duplicate", "malformed", "reads", "cancellations", "size"],
)
async def test_a_bad_message_ends_the_stream(start, origin, message, code, details):
    sidecar, gate = await start(origin, limits={"max_keys_per_call": 3}), origin.hold("a")

    async def messages():
        yield encode(read(1, "a"))[PREFIX_BYTES:]
        await gate.reached.wait()
        yield message[PREFIX_BYTES:]

    call = sidecar.channel.stream_stream(PATH)(messages())
    assert await call.code() == code
    assert details in await call.details()
    await sidecar.reaches("cache_waiting_calls", 0)


async def test_a_stop_answers_the_reads_that_have_begun_and_awaits_no_idle_stream(start, origin):
    sidecar = await start(origin, shutdown_grace="1h")
    idle, busy = ReadStream(sidecar.stub), ReadStream(sidecar.stub)
    origin.put("hit", b"1")
    origin.put("slow", b"2")
    await idle.get("hit")
    gate = origin.hold("slow")
    await busy.send(read(1, "slow"))
    await gate.reached.wait()
    sidecar.daemon.stop()
    assert await idle.call.code() == StatusCode.UNAVAILABLE
    refused = await busy.get("hit")
    assert (status(refused), refused.failure.is_stopping) == (StatusCode.UNAVAILABLE, True)
    gate.open()
    assert (await busy.answer(1)).value == b"2"
    assert await busy.call.code() == StatusCode.UNAVAILABLE


@pytest.mark.parametrize("ending", ["cancel", "reset", "close"])
async def test_a_lease_that_was_never_sent_is_given_back(world, ending):
    sidecar = await world.sidecar(None, None, FOR_EVER)
    with RawClient(sidecar.address, window=0) as client:
        stream_id = client.begin(encode(read(1, "a", want_lease=True)), path=PATH, end=False)
        client.flush()
        await sidecar.reaches("cache_l1_miss_total", 1)
        await sidecar.reaches("cache_waiting_calls", 0)
        client.h2.send_data(stream_id, encode(read(2, "b", want_lease=True)))
        await asyncio.to_thread(client.upload)
        taken = await sidecar.get("b", want_lease=True, when_loading=pb.WHEN_LOADING_RETURN)
        assert taken.outcome == pb.OUTCOME_LOADING
        if ending == "cancel":
            client.h2.send_data(stream_id, encode(cancel=[2]))
        elif ending == "reset":
            client.h2.reset_stream(stream_id)
        client.flush()
        if ending == "close":
            client.socket.close()
        for key in "b" if ending == "cancel" else "ab":
            assert (await sidecar.get(key, want_lease=True)).lease


@pytest.mark.parametrize("at_a_time", [1, 500])
async def test_a_client_that_does_not_read_is_held_back_and_loses_nothing(world, origin, at_a_time):
    sidecar = await world.sidecar(None, origin)
    origin.put("a", bytes(100_000))
    await sidecar.get("a")
    with RawClient(sidecar.address, window=0) as client:
        stream_id = client.begin(path=PATH, end=False)
        await asyncio.to_thread(client.upload)
        for first in range(0, 500, at_a_time):
            reads = (read(n, "a") for n in range(first, first + at_a_time))
            client.h2.send_data(stream_id, encode(*reads))
        client.h2.end_stream(stream_id)
        await asyncio.to_thread(client.upload)
        assert await eventually(lambda: sidecar.metric("cache_l1_hit_total")) < 100
        assert await sidecar.value("a")
        client.h2.set_local_window_size(1 << 30, stream_id=stream_id)
        response = await asyncio.to_thread(client.wait, stream_id)
    assert sorted(a.id for a in answers_in(memoryview(response.body))) == list(range(500))


async def test_answers_that_nobody_reads_count_as_unread_replies(world, origin):
    sidecar = await world.sidecar(None, origin)
    count = budget.SHORT_BYTES // 1_000_000 + 10
    for n in range(count):
        origin.put(str(n), bytes([n]) * 1_000_000)
    with RawClient(sidecar.address, window=0) as client:
        client.begin(encode(*(read(n, str(n)) for n in range(count))), path=PATH, end=False)
        client.flush()
        await sidecar.reaches("cache_transport_shed_total", 1, cause="stalled_client")
