"""Fixtures that show where a trace has been."""

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@pytest.fixture
async def collector():
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def __init__(self):
            self.spans, self.metadata = [], {}

        async def Export(self, request, context):
            self.metadata |= dict(context.invocation_metadata())
            for resource in request.resource_spans:
                self.spans += (span for scope in resource.scope_spans for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server, collector = grpc.aio.server(), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield collector
    await server.stop(None)


@pytest.fixture
async def echo():
    """The settings of an origin whose values are the traceparent that it was sent."""

    async def answer(request):
        status = 500 if "broken" in request.path else 200
        return web.Response(status=status, text=request.headers.get("traceparent", ""))

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield {"type": "http", "url": f"http://127.0.0.1:{runner.addresses[0][1]}/{{key}}"}
    await runner.cleanup()
