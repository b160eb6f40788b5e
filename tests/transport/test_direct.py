"""Direct handlers behave alike on both transports, however their request arrives."""

import zlib
from contextlib import contextmanager
from contextvars import ContextVar

import grpc
import pytest
from grpc import StatusCode

from pannier_sidecar.rpc.transport import Method, create_server, frame
from tests.transport.interop import DIRECT, HIT, pb, services
from tests.transport.raw_client import RawClient, encode


@pytest.fixture
def stub(servers, kind):
    with grpc.insecure_channel(servers[kind]["tcp"]) as channel:
        yield services.InteropStub(channel)


@pytest.mark.parametrize("size", [0, 10, 20_000, 1_000_000])
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_request_of_any_size_arrives_whole(stub, size, compression):
    payload = b"x" * size
    reply = stub.Direct(pb.Request(payload=payload, reply_sizes=[size]), compression=compression)
    assert (reply.received_crc, len(reply.payload)) == (zlib.crc32(payload), size)


def test_the_shortcut_is_tried_first(stub, kind):
    assert stub.Direct(pb.Request(payload=HIT)).from_shortcut == (kind == "nghttp2")


def test_the_handler_learns_each_deadline(stub):
    for timeout in [None, 100, 3000, None]:
        left = stub.Direct(pb.Request(), timeout=timeout).seconds_left
        assert left == pytest.approx(timeout or 0, rel=0.1)


def test_a_failure_has_its_status(stub):
    error = stub.Direct.future(pb.Request(status_code=5, status_message="100% gone")).exception()
    assert (error.code(), error.details()) == (StatusCode.NOT_FOUND, "100% gone")


def test_a_crash_ends_only_its_call(stub):
    assert stub.Direct.future(pb.Request(crash=True)).exception().code() == StatusCode.UNKNOWN
    assert stub.Direct(pb.Request(payload=b"1")).received_bytes == 1


def test_only_the_caller_that_left_is_cancelled(stub, gate):
    leaves, stays = (stub.Direct.future(pb.Request(gate=gate, payload=b"1")) for _ in range(2))
    stub.Observe(pb.Gate(name=gate, arrived=2))
    leaves.cancel()
    stub.Observe(pb.Gate(name=gate, cancelled=1))
    stub.Open(pb.Gate(name=gate))
    assert stays.result().received_bytes == 1
    assert stub.Observe(pb.Gate(name=gate)).cancelled == 1


def test_each_deadline_ends_its_call_and_a_lost_connection_the_rest(servers, kind, stub, gate):
    with RawClient(servers[kind]["tcp"]) as client:
        streams = [
            client.begin(encode(gate=gate), path=DIRECT, headers={"grpc-timeout": timeout})
            for timeout in ["1H", "500m", "300m"]
        ]
        client.wait(streams[2])
        client.wait(streams[1])
        assert stub.Observe(pb.Gate(name=gate, cancelled=2)).cancelled == 2
    assert stub.Observe(pb.Gate(name=gate, cancelled=3)).cancelled == 3


@pytest.mark.parametrize("cut", [0, 3, 7, 100])
def test_a_request_may_come_in_several_reads(ours, cut):
    with RawClient(ours) as client:
        body = encode(payload=b"12345")
        stream_id = client.begin(body[:cut], path=DIRECT, end=False)
        client.sync()
        client.h2.send_data(stream_id, body[cut:], end_stream=True)
        assert client.wait(stream_id).reply.received_bytes == 5


async def test_a_trace_is_current_in_the_handler_and_lasts_until_the_reply(kind):
    current, events = ContextVar("current"), []

    @contextmanager
    def around(path, headers):
        current.set(headers["traceparent"])
        yield
        events.append("ended")

    def handle(request, now, responder):
        events.append(current.get())
        responder.send(frame(b"reply"))

    server = create_server(kind, 100)
    server.add_service("interop.Interop", {"Direct": Method(handle)})
    server.options.around_calls = around
    (address,) = await server.start(["127.0.0.1:0"])
    try:
        async with grpc.aio.insecure_channel(address) as channel:
            reply = await channel.unary_unary(DIRECT)(b"", metadata=[("traceparent", "parent")])
    finally:
        await server.stop(0)
    assert (reply, events) == (b"reply", ["parent", "ended"])
