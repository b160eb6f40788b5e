"""Puts the API's handlers on a server, and turns the cache's errors into gRPC statuses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import CacheError
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Fleet
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.rpc.direct import direct_handler
from pannier_sidecar.rpc.read_stream import ReadStreams
from pannier_sidecar.rpc.reads import Reads
from pannier_sidecar.rpc.reuse import Grants
from pannier_sidecar.rpc.servicer import CacheServicer, Watchers
from pannier_sidecar.rpc.transport import Server, create_server
from pannier_sidecar.rpc.writes import Writes

SERVICE = pb.DESCRIPTOR.services_by_name["CacheService"]


def create_api(settings: Settings, cache: Cache, fleet: Fleet, ready: asyncio.Event) -> Server:
    grants, watchers = (
        Grants(settings.near_cache, cache.context.trust),
        Watchers(cache),
    )
    cache.context.listeners += [grants, watchers]
    reads, writes = Reads(cache, fleet, ready, grants), Writes(cache, fleet, ready, grants)
    path = f"/{SERVICE.full_name}/"
    server = create_server(
        settings.transport,
        max_message_bytes=settings.limits.max_message_bytes,
        service_names=[SERVICE.full_name],
        shortcuts={path + "Get": reads.hit},
        direct={
            path + "Get": reads.get_framed,
            path + "GetMany": direct_handler(pb.GetManyRequest, reads.get_many),
            path + "Set": direct_handler(pb.SetRequest, writes.set),
            path + "Add": direct_handler(pb.AddRequest, writes.add),
            path + "Increment": direct_handler(pb.IncrementRequest, writes.increment),
            path + "Touch": direct_handler(pb.TouchRequest, writes.touch),
            path + "Delete": direct_handler(pb.DeleteRequest, writes.delete),
            path + "Invalidate": direct_handler(pb.InvalidateRequest, writes.invalidate),
        },
    )
    server.options.reads = {path + "Get", path + "GetMany"}
    servicer = CacheServicer(cache, fleet, ready, grants, watchers)
    # Not the generated registration, which would make the servicer's bytes messages again.
    streams = ReadStreams(reads, settings.limits, server.options)
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "GetStream": grpc.stream_stream_rpc_method_handler(streams.serve)
    }
    for method in SERVICE.methods:
        if (answer := getattr(servicer, method.name, None)) is not None:
            parse = GetMessageClass(method.input_type).FromString
            handlers[method.name] = (
                grpc.unary_stream_rpc_method_handler(_streaming(answer), parse)
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler(_unary(answer), parse)
            )
    server.add_generic_rpc_handlers(
        (grpc.method_handlers_generic_handler(SERVICE.full_name, handlers),)
    )
    return _Api(server, grants, watchers, streams)


class _Api:
    """A server, with the stamp file and the streams that last as long as it listens."""

    def __init__(
        self, server: Server, grants: Grants, watchers: Watchers, streams: ReadStreams
    ) -> None:
        self._streams = streams
        self._server = server
        self._grants = grants
        self._watchers = watchers
        self.options = server.options
        self.add_generic_rpc_handlers = server.add_generic_rpc_handlers
        self.add_registered_method_handlers = server.add_registered_method_handlers

    async def start(self, addresses: Sequence[str]) -> list[str]:
        listening = await self._server.start(addresses)
        self._grants.open(listening)
        return listening

    async def stop(self, grace: float) -> None:
        # First, because a successor may take the address while calls are still ending here.
        self._grants.close()
        self._watchers.close()
        self._streams.close()
        await self._server.stop(grace)


def _unary(answer: Callable[[Any], Awaitable[bytes]]) -> Callable[..., Any]:
    async def handle(request: Any, context: "grpc.aio.ServicerContext[Any, bytes]") -> bytes:
        try:
            return await answer(request)
        except CacheError as error:
            await context.abort(grpc.StatusCode[error.code.name], error.message)

    return handle


def _streaming(answer: Callable[[Any], Any]) -> Callable[..., Any]:
    async def handle(
        request: Any, context: "grpc.aio.ServicerContext[Any, bytes]"
    ) -> AsyncIterator[bytes]:
        try:
            async with aclosing(answer(request)) as messages:
                async for message in messages:
                    yield message
        except CacheError as error:
            await context.abort(grpc.StatusCode[error.code.name], error.message)

    return handle
