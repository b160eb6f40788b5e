"""Clients that take much or give nothing back. Well-behaved callers are served throughout."""

import asyncio
import select
from contextlib import ExitStack

import grpc
import pytest
from grpc import StatusCode

from pannier_sidecar.rpc.transport import budget
from pannier_sidecar.rpc.transport.call import WINDOW_BYTES
from tests.support.waiting import eventually
from tests.transport.interop import (
    DIRECT,
    HIT,
    UNARY,
    allow_many_sockets,
    make_server,
    pb,
    services,
)
from tests.transport.raw_client import LARGEST_WINDOW, RawClient, encode

MIB = 1 << 20
DOWNLOAD, UPLOAD = "/interop.Interop/Download", "/interop.Interop/Upload"


@pytest.fixture
def stub(ours):
    with grpc.insecure_channel(ours) as channel:
        stub = services.InteropStub(channel)
        yield stub
        assert stub.Unary(pb.Request(payload=HIT)).from_shortcut


@pytest.fixture
def connect(ours):
    with ExitStack() as clients:
        yield lambda **options: clients.enter_context(RawClient(ours, **options))


def wait_until_dropped(clients, count):
    """Watches for the server's hang-up without reading, which would count as progress."""
    poller = select.poll()
    for client in clients:
        poller.register(client.socket, select.POLLRDHUP)
    while count > 0:
        dropped = poller.poll(60_000)
        assert dropped
        for descriptor, _ in dropped:
            poller.unregister(descriptor)
        count -= len(dropped)


def test_2000_connections(connect):
    allow_many_sockets()
    clients = [connect() for _ in range(2000)]
    for size, client in enumerate(clients):
        client.begin(encode(payload=HIT, reply_sizes=[size]))
        client.flush()
    assert [len(client.wait(1).reply.payload) for client in clients] == list(range(2000))


def test_100_000_cancellations_leave_the_connection_and_no_handler(connect, stub, gate):
    client = connect()
    survivor = client.begin(encode(payload=b"1"), path=UPLOAD, end=False)
    request = encode(gate=gate)
    for batch in range(100):
        streams = [client.begin(request) for _ in range(1000)]
        client.flush()
        if batch % 2:  # otherwise the resets race the handlers' start
            client.sync()
        for stream_id in streams:
            client.h2.reset_stream(stream_id)
    client.h2.end_stream(survivor)
    assert client.wait(survivor).reply.received_bytes == 1
    seen = stub.Observe(pb.Gate(name=gate))
    assert seen.cancelled == seen.arrived > 1000


def test_a_lost_connection_cancels_its_handlers(ours, stub, gate):
    with RawClient(ours) as client:
        for _ in range(100):
            client.begin(encode(gate=gate))
        client.flush()
        stub.Observe(pb.Gate(name=gate, arrived=100))
    assert stub.Observe(pb.Gate(name=gate, cancelled=100)).cancelled == 100


@pytest.mark.parametrize("window", [65_535, LARGEST_WINDOW], ids=["window", "socket"])
def test_a_slow_reader_slows_its_handler_and_loses_nothing(connect, stub, gate, window):
    client = connect(window=window)
    stream_id = client.begin(encode(reply_sizes=[100_000] * 500, counter=gate), path=DOWNLOAD)
    client.flush()
    replies = 0
    while replies != (replies := stub.Observe(pb.Gate(name=gate)).replies) or not replies:
        pass
    assert replies < 200  # what the kernel's buffers take
    response = client.wait(stream_id)
    assert (response.code, len(response.body)) == (StatusCode.OK, 500 * (5 + 4 + 100_000))


def test_a_slow_handler_slows_only_its_own_sender(connect, stub, gate):
    client = connect()
    body = encode(gate=gate) + encode(payload=bytes(1000)) * 5000
    stream_id = client.begin(body, path=UPLOAD)
    client.upload()
    assert client.h2.queued_body_size(stream_id) > len(body) - 200_000
    assert client.call(encode(payload=bytes(MIB))).reply.received_bytes == MIB
    stub.Open(pb.Gate(name=gate))
    assert client.wait(stream_id).reply.received_bytes == 5_000_000


def test_handlers_wait_while_their_client_reads_nothing(connect, stub, gate):
    stub.Open(pb.Gate(name=gate))
    client = connect(window=0)
    for _ in range(1000):
        client.begin(encode(reply_sizes=[MIB], gate=gate))
    client.sync()
    assert 1 <= stub.Observe(pb.Gate(name=gate, arrived=1)).arrived < 20


@pytest.mark.parametrize("payload", [HIT, b"miss"])
def test_a_burst_far_past_the_budget_is_served_to_a_client_that_reads(stub, payload):
    request = pb.Request(payload=payload, reply_sizes=[MIB])
    for call in [stub.Unary.future(request) for _ in range(200)]:
        assert (len(call.result().payload), call.result().from_shortcut) == (MIB, payload == HIT)


def test_many_large_requests_at_once_all_arrive(connect):
    client, body = connect(), encode(payload=bytes(MIB))
    for stream_id in [client.begin(body) for _ in range(256)]:
        assert client.wait(stream_id).reply.received_bytes == MIB


def test_clients_that_never_read_are_dropped_once_past_the_budget(connect, stub):
    idle = connect()
    upload = idle.begin(encode(payload=b"1"), path=UPLOAD, end=False)
    idle.sync()
    clients = [connect(window=0) for _ in range(90)]
    for extra, client in enumerate(clients):  # Equal replies would share one copy.
        client.begin(encode(reply_sizes=[MIB + extra]))
        client.flush()
    wait_until_dropped(clients, 90 - budget.SHORT_BYTES // MIB)
    idle.h2.end_stream(upload)
    assert idle.wait(upload).reply.received_bytes == 1


def test_large_requests_take_turns_and_lose_theirs_if_they_stall(connect, stub):
    client, turns = connect(), budget.UPLOAD_BYTES // MIB
    body = encode(payload=bytes(MIB))[:-1]
    streams = [client.begin(body, end=False) for _ in range(3 * turns)]
    while not (refused := [s for s in streams if client.responses[s].closed]):
        client.exchange()
    assert client.h2.queued_body_size() > turns * (MIB - WINDOW_BYTES) // 2
    response = client.wait(refused[0])
    assert (response.code, "stalled" in response.details) == (StatusCode.RESOURCE_EXHAUSTED, True)
    assert stub.Unary(pb.Request(payload=bytes(MIB))).received_bytes == MIB


def test_large_replies_past_the_limit_are_refused_while_small_ones_go_on(connect, stub, gate):
    client, count = connect(window=0), budget.TOTAL_BYTES // MIB + 10
    for extra in range(count):
        client.begin(encode(gate=gate, reply_sizes=[MIB + extra]), path=DIRECT)
    client.sync()
    stub.Observe(pb.Gate(name=gate, arrived=count))
    stub.Open(pb.Gate(name=gate))
    while len(client.responses) < count:
        client.exchange()
    refused = [response for response in client.responses.values() if response.closed]
    assert {response.code for response in refused} == {StatusCode.RESOURCE_EXHAUSTED}
    assert len(refused) == 10
    assert str(budget.TOTAL_BYTES) in refused[0].details
    assert stub.Unary(pb.Request(payload=HIT)).from_shortcut


def test_equal_replies_count_once(stub, gate):
    count = 2 * budget.TOTAL_BYTES // MIB
    calls = [stub.Direct.future(pb.Request(gate=gate, reply_sizes=[MIB])) for _ in range(count)]
    stub.Observe(pb.Gate(name=gate, arrived=count))
    stub.Open(pb.Gate(name=gate))
    assert {len(call.result().payload) for call in calls} == {MIB}


@pytest.mark.parametrize("path", [UNARY, DIRECT])
def test_calls_that_waited_for_their_client_run_once_each(connect, stub, gate, path):
    stub.Open(pb.Gate(name=gate))
    client = connect(window=65_535)
    client.begin(encode(payload=HIT, reply_sizes=[9 * MIB]))
    streams = [client.begin(encode(reply_sizes=[200_000], gate=gate), path=path) for _ in range(99)]
    client.flush()
    assert stub.Observe(pb.Gate(name=gate)).arrived == 0
    assert {len(client.wait(stream_id).reply.payload) for stream_id in streams} == {200_000}
    assert stub.Observe(pb.Gate(name=gate)).arrived == 99


@pytest.mark.parametrize("connections", [1, 4])
def test_unfinished_requests_have_a_limit(connect, stub, connections):
    clients, body = [connect() for _ in range(connections)], encode(payload=bytes(60_000))
    for client in clients:
        for _ in range(budget.REQUEST_BYTES // 60_000 // connections + 10):
            client.begin(body, end=False)
    while not (refused := [r for c in clients for r in c.responses.values() if r.closed]):
        for client in clients:
            client.sync()
    response = refused[0]
    assert response.code == StatusCode.RESOURCE_EXHAUSTED
    assert str(budget.TOTAL_BYTES) in response.details


async def test_a_client_that_leaves_holds_nothing():
    server = make_server("nghttp2")
    (address,) = await server.start(["127.0.0.1:0"])
    try:
        with RawClient(address, window=0) as client:
            for _ in range(30):  # More than have a turn.
                client.begin(encode(payload=bytes(MIB))[:-1], end=False)
            client.begin(encode(reply_sizes=[100_000]), path=DOWNLOAD)
            await asyncio.to_thread(client.upload)
            for size in [10, MIB, MIB, *range(MIB, MIB + 20)]:  # More than may start.
                client.begin(encode(payload=HIT, reply_sizes=[size]))
            await asyncio.to_thread(client.upload)
            assert server.budget.held_bytes > budget.UPLOAD_BYTES + budget.CONNECTION_BYTES // 2
        await eventually(lambda: not server.budget.accounts)
        assert (server.budget.held_bytes, server.budget.request_bytes) == (0, 0)
    finally:
        await server.stop(0)
