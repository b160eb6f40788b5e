"""gRPC's interop list and more, from grpcio. Every test also runs on grpc.aio, the oracle."""

import queue
import zlib

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from tests.transport.interop import HIT, MAX_MESSAGE_BYTES, UNARY, pb, services

REQUEST_SIZES = [27182, 8, 1828, 45904]
REPLY_SIZES = [31415, 9, 2653, 58979]
SPECIAL_MESSAGE = "\t\nwhite space, 100% \r\nthe BMP ☺ and beyond 😈\t\n"


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return services.InteropStub(channel)


@pytest.fixture
def requests():
    """A request stream that stays open until the test is over."""
    pending = queue.SimpleQueue()
    yield pending
    pending.put(None)


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code(), caught.value.details()


def test_empty_unary(stub):
    assert stub.Unary(pb.Request()) == pb.Reply()


def test_large_unary(stub):
    reply = stub.Unary(pb.Request(payload=bytes(271_828), reply_sizes=[314_159]))
    assert (reply.received_bytes, reply.payload) == (271_828, bytes(314_159))


def test_client_streaming(stub):
    reply = stub.Upload(pb.Request(payload=bytes(size)) for size in REQUEST_SIZES)
    assert reply.received_bytes == 74_922


def test_server_streaming(stub):
    replies = stub.Download(pb.Request(reply_sizes=REPLY_SIZES))
    assert [len(reply.payload) for reply in replies] == REPLY_SIZES


def test_ping_pong(stub, requests):
    replies = stub.Duplex(iter(requests.get, None))
    for request_size, reply_size in zip(REQUEST_SIZES, REPLY_SIZES, strict=True):
        requests.put(pb.Request(payload=bytes(request_size), reply_sizes=[reply_size]))
        assert len(next(replies).payload) == reply_size
    requests.put(None)
    assert list(replies) == []


def test_empty_stream(stub):
    assert list(stub.Duplex(iter([]))) == []


def test_metadata_that_no_handler_reads_is_allowed(stub):
    metadata = [("text", "a value"), ("bytes-bin", b"\xab\x00\xab\xff")]
    assert stub.Unary(pb.Request(payload=b"1"), metadata=metadata).received_bytes == 1


@pytest.mark.parametrize("message", ["test status message", SPECIAL_MESSAGE, " padded "])
def test_status_code_and_message(stub, message):
    request = pb.Request(status_code=2, status_message=message, reply_sizes=[1])
    assert failure(stub.Unary, request) == (StatusCode.UNKNOWN, message)
    assert failure(list, stub.Duplex(iter([request]))) == (StatusCode.UNKNOWN, message)


def test_unimplemented_method(channel, stub):
    assert failure(stub.Unimplemented, pb.Request())[0] == StatusCode.UNIMPLEMENTED
    assert failure(channel.unary_unary("/interop.Interop/No"), b"")[0] == StatusCode.UNIMPLEMENTED


def test_unimplemented_service(channel):
    assert failure(services.AbsentStub(channel).Unary, pb.Request())[0] == StatusCode.UNIMPLEMENTED


def test_cancel_after_begin(stub, requests):
    call = stub.Upload.future(iter(requests.get, None))
    call.cancel()
    assert call.code() == StatusCode.CANCELLED
    assert stub.Unary(pb.Request()) == pb.Reply()


def test_cancel_after_first_response_stops_the_handler(stub, requests, gate):
    call = stub.Duplex(iter(requests.get, None))
    requests.put(pb.Request(reply_sizes=[31415], gate=gate))
    next(call)
    stub.Observe(pb.Gate(name=gate, arrived=1))
    call.cancel()
    assert call.code() == StatusCode.CANCELLED
    assert stub.Observe(pb.Gate(name=gate, cancelled=1)).cancelled == 1


def test_timeout_on_sleeping_server(stub, requests, gate):
    requests.put(pb.Request(payload=bytes(27182), gate=gate))
    call = stub.Duplex(iter(requests.get, None), timeout=0.05)
    assert failure(list, call)[0] == StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_client_compressed_unary_and_streaming(stub, compression):
    payload = b"pannier" * 40_000
    reply = stub.Unary(pb.Request(payload=payload), compression=compression)
    assert reply.received_crc == zlib.crc32(payload)
    # grpcio leaves the short one uncompressed.
    requests = [pb.Request(payload=payload), pb.Request(payload=b"!")]
    reply = stub.Upload(iter(requests), compression=compression)
    assert reply.received_crc == zlib.crc32(payload + b"!")


def test_rpc_soak(stub):
    for size in range(0, 300_000, 6000):
        reply = stub.Unary(pb.Request(payload=bytes(size), reply_sizes=[size]))
        assert (reply.received_bytes, len(reply.payload)) == (size, size)


def test_channel_soak(address):
    for size in range(20):
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            reply = services.InteropStub(channel).Unary(pb.Request(reply_sizes=[size]))
        assert len(reply.payload) == size


def test_the_handler_sees_the_deadline(stub):
    assert 900 < stub.Unary(pb.Request(), timeout=1000).seconds_left < 1100


def test_only_the_fast_transport_takes_the_shortcut(stub, kind):
    reply = stub.Unary(pb.Request(payload=HIT, reply_sizes=[300_000]), timeout=100)
    assert (len(reply.payload), reply.from_shortcut) == (300_000, kind == "nghttp2")


def test_a_crash_fails_only_its_own_call(stub):
    expected = (StatusCode.UNKNOWN, "Unexpected <class 'ValueError'>: asked to crash")
    assert failure(stub.Unary, pb.Request(crash=True)) == expected
    assert stub.Unary(pb.Request()) == pb.Reply()


def test_a_request_that_does_not_parse_is_named(channel):
    download = channel.unary_stream("/interop.Interop/Download")
    for code, details in (
        failure(channel.unary_unary(UNARY), b"\xff"),
        failure(list, download(b"\xff")),
    ):
        assert code == StatusCode.INTERNAL
        assert "does not parse" in details
        assert "interop.Request" in details


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_the_message_limit_is_exact(stub, compression):
    largest = pb.Request(payload=bytes(MAX_MESSAGE_BYTES - 4))
    assert largest.ByteSize() == MAX_MESSAGE_BYTES
    for size in MAX_MESSAGE_BYTES - 3, 10 * MAX_MESSAGE_BYTES:
        code, details = failure(
            stub.Unary, pb.Request(payload=bytes(size)), compression=compression
        )
        assert code == StatusCode.RESOURCE_EXHAUSTED
        assert "larger than" in details
    assert stub.Unary(largest, compression=compression).received_bytes == len(largest.payload)


def test_health(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in "", "interop.Interop":
        status = check(health_pb2.HealthCheckRequest(service=service)).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    assert failure(check, health_pb2.HealthCheckRequest(service="no"))[0] == StatusCode.NOT_FOUND


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(channel, version):
    Request = reflection_pb2.ServerReflectionRequest
    ask = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        Request.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    (listing,) = ask(iter([Request(list_services="")]))
    names = [service.name for service in listing.list_services_response.service]
    assert {"interop.Interop", "grpc.health.v1.Health"} < set(names)
    for file in ask(Request(file_containing_symbol=name) for name in names):
        assert file.file_descriptor_response.file_descriptor_proto
