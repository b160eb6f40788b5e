import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web

from pannier.v1 import origin_pb2_grpc
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.origins import open_origin


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def gateway_to(stack):
    """Opens a gateway. After the test it must be idle."""

    def gateway_to(*, key=None, limits=None, budget=None, **origin):
        settings = NamespaceSettings.model_validate({"key": key, "origin": origin})
        gateway = open_origin("links", settings, LimitSettings(**limits or {}), budget)
        stack.push_async_callback(close, gateway)
        return gateway

    async def close(gateway):
        await gateway.close()
        assert (gateway.queued, gateway.in_flight) == (0, 0)

    return gateway_to


@pytest.fixture
def serve_http(stack):
    async def serve_http(handler, *, port=0, tls=None):
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        return f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"

    return serve_http


@pytest.fixture
def serve_bytes(stack):
    """A server that answers any request with exactly these bytes, and hangs up."""

    async def serve_bytes(reply):
        async def answer(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(reply)
            writer.close()

        server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1"))
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    return serve_bytes


@pytest.fixture
def serve_grpc(stack):
    async def serve_grpc(
        load=None, list_keys=None, *, store=None, address="127.0.0.1:0", credentials=None
    ):
        server = grpc.aio.server()
        unimplemented = origin_pb2_grpc.OriginServiceServicer()
        servicer = SimpleNamespace(
            Load=load or unimplemented.Load,
            ListKeys=list_keys or unimplemented.ListKeys,
            Store=store or unimplemented.Store,
        )
        origin_pb2_grpc.add_OriginServiceServicer_to_server(servicer, server)
        if credentials:
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
        await server.start()
        stack.push_async_callback(server.stop, None)
        return f"127.0.0.1:{port}"

    return serve_grpc
