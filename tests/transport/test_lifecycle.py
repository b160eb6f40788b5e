"""Starting and stopping, on both transports."""

import asyncio
import re
import socket
import stat
from contextlib import asynccontextmanager

import grpc
import ngh2
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.waiting import free_port
from tests.transport.interop import make_server, pb, services
from tests.transport.raw_client import RawClient, encode

LONGER_THAN_ANY_TEST = 1000


@asynccontextmanager
async def serving(kind, address=None):
    server = make_server(kind)
    (bound,) = await server.start([address or f"127.0.0.1:{free_port()}"])
    try:
        async with grpc.aio.insecure_channel(bound) as channel:
            yield server, bound, channel
    finally:
        await server.stop(0)


async def answers(channel):
    return (await services.InteropStub(channel).Unary(pb.Request(payload=b"1"))).received_bytes == 1


async def test_a_busy_port_is_an_error_and_nothing_is_left_listening(kind, socket_path):
    async with serving(kind, f"localhost:{free_port()}") as (_, busy, channel):
        with pytest.raises(OSError, match=f"{busy}: Address already in use"):
            await make_server(kind).start([f"unix://{socket_path}", busy])
        assert not socket_path.exists()
        assert await answers(channel)


@pytest.mark.parametrize("address", ["50051", "localhost:http", "localhost:70000"])
async def test_a_bad_address_is_named(kind, address):
    with pytest.raises(OSError, match=re.escape(address)):
        await make_server(kind).start([address])


async def test_a_leftover_socket_is_replaced_by_one_for_every_user(kind, socket_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(socket_path))
    async with serving(kind, f"unix://{socket_path}") as (_, _, channel):
        assert stat.S_IMODE(socket_path.stat().st_mode) == 0o666
        assert await answers(channel)
    assert not socket_path.exists()


async def test_a_live_socket_is_left_alone(kind, socket_path):
    async with serving(kind, f"unix://{socket_path}") as (_, address, channel):
        with pytest.raises(OSError, match=f"{address}: another process"):
            await make_server(kind).start([address])
        assert await answers(channel)


async def test_a_file_that_is_not_a_socket_is_left_alone(kind, socket_path):
    socket_path.write_text("precious")
    with pytest.raises(OSError, match="not a socket"):
        await make_server(kind).start([f"unix://{socket_path}"])
    assert socket_path.read_text() == "precious"


async def test_stop_lets_calls_finish_and_ends_health_watches(kind):
    async with serving(kind) as (server, _, channel):
        stub = services.InteropStub(channel)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
        duplex = stub.Duplex()
        await duplex.write(pb.Request(reply_sizes=[1]))
        await duplex.read()

        stopping = asyncio.create_task(server.stop(LONGER_THAN_ANY_TEST))
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert await watch.code() == StatusCode.UNAVAILABLE
        assert not stopping.done()

        await duplex.write(pb.Request(reply_sizes=[3_000_000]))
        await duplex.done_writing()
        assert len((await duplex.read()).payload) == 3_000_000
        assert await duplex.code() == StatusCode.OK
        await stopping
        assert await stub.Unary(pb.Request()).code() == StatusCode.UNAVAILABLE


async def test_stop_cancels_what_outlasts_the_grace(kind, gate):
    async with serving(kind) as (server, _, channel):
        stub = services.InteropStub(channel)
        call = stub.Unary(pb.Request(gate=gate))
        await stub.Observe(pb.Gate(name=gate, arrived=1))
        await server.stop(0.05)
        assert await call.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)


async def test_a_call_that_crosses_the_first_goaway_is_answered():
    async with serving("nghttp2") as (server, address, _):
        with RawClient(address) as client:
            await asyncio.to_thread(client.sync)
            stream_id = client.begin(encode(payload=b"late"), end=False)
            on_its_way = client.h2.data_to_send()
            stopping = asyncio.create_task(server.stop(LONGER_THAN_ANY_TEST))
            await asyncio.sleep(0)  # stop has now sent its notice
            client.socket.sendall(on_its_way)
            notice = await asyncio.to_thread(client.wait_for_event, ngh2.GoAwayReceived)
            final = await asyncio.to_thread(client.wait_for_event, ngh2.GoAwayReceived)
            assert (notice.last_stream_id, final.last_stream_id) == (2**31 - 1, stream_id)
            client.h2.end_stream(stream_id)
            assert (await asyncio.to_thread(client.wait, stream_id)).reply.received_bytes == 4
        await stopping


async def test_a_silent_client_does_not_hold_up_stop():
    async with serving("nghttp2") as (server, address, _):
        with RawClient(address) as client:
            await asyncio.to_thread(client.sync)
            await server.stop(LONGER_THAN_ANY_TEST)
            with pytest.raises(ConnectionError):
                while True:
                    client.receive()
