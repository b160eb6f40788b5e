import grpc
import pytest

from pannier.v1 import cache_pb2 as pb
from tests.ops.support import logged
from tests.support.read_stream import ReadStream
from tests.support.sidecar import NAMESPACE
from tests.support.waiting import free_port

CALLER = "b7ad6b7169203331"
MISS, HIT, UNSAMPLED, FAILED = (digit * 32 for digit in "1234")


async def get(sidecar, key, trace_id, flags="01"):
    metadata = [("traceparent", f"00-{trace_id}-{CALLER}-{flags}")]
    reply = await sidecar.stub.Get(pb.GetRequest(namespace=NAMESPACE, key=key), metadata=metadata)
    return reply.value.decode().split("-")


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
async def test_a_miss_continues_the_callers_trace(world, redis, echo, collector, transport):
    tracing = {"target": collector.target, "sample_ratio": 0, "headers": {"X-Key": "k"}}
    sidecar = await world.sidecar_process(redis, echo, tracing=tracing, transport=transport)
    _, trace_id, parent_id, _ = await get(sidecar, "private-a", MISS)
    await get(sidecar, "private-a", HIT)
    assert (await get(sidecar, "private-b", UNSAMPLED, "00"))[1] == UNSAMPLED
    with pytest.raises(grpc.RpcError):
        await get(sidecar, "private-broken", FAILED)
    await sidecar.get("private-c")
    assert await sidecar.terminate() == 0

    assert {span.trace_id.hex() for span in collector.spans} == {MISS, FAILED}
    spans = {(span.trace_id.hex(), span.name): span for span in collector.spans}
    call, origin = spans[MISS, "pannier.v1.CacheService/Get"], spans[MISS, "origin"]
    assert call.parent_span_id.hex() == CALLER
    assert spans[MISS, "redis"].parent_span_id == origin.parent_span_id == call.span_id
    assert (trace_id, parent_id) == (MISS, origin.span_id.hex())
    assert "UNAVAILABLE" in str(spans[FAILED, "origin"].attributes)
    assert "private" not in str(collector.spans)
    assert collector.metadata["x-key"] == "k"


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
async def test_each_miss_on_a_stream_has_its_own_span(world, echo, collector, transport):
    tracing = {"target": collector.target, "sample_ratio": 0}
    sidecar = await world.sidecar_process(None, echo, tracing=tracing, transport=transport)
    stream = ReadStream(sidecar.stub, metadata=[("traceparent", f"00-{MISS}-{CALLER}-01")])
    await stream.get("a")
    await stream.get("a", traceparent=f"00-{HIT}-{CALLER}-01")
    await stream.get("broken", traceparent=f"00-{FAILED}-{CALLER}-01")
    assert await sidecar.terminate() == 0

    spans = {(span.trace_id.hex(), span.name): span for span in collector.spans}
    assert len(spans) == len(collector.spans) == 4
    for trace_id in (MISS, FAILED):
        read = spans[trace_id, "pannier.v1.CacheService/GetStream"]
        assert spans[trace_id, "origin"].parent_span_id == read.span_id


async def test_a_collector_that_is_down_holds_up_no_read_and_no_stop(world, echo):
    tracing = {"target": f"127.0.0.1:{free_port()}", "sample_ratio": 1}
    sidecar = await world.sidecar_process(None, echo, tracing=tracing)
    assert (await sidecar.value("a")).startswith(b"00-")
    assert await sidecar.terminate() == 0
    await logged(sidecar, "stopped")
    assert len(sidecar.logs()) == len(sidecar.log_file.read_text().splitlines())
