"""`transport: grpcio`: the same services on grpc.aio."""

import errno
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, aclosing
from typing import Any

import grpc

from pannier_sidecar.rpc.transport.interface import (
    TRACE_HEADERS,
    Method,
    MethodHandler,
    MethodTable,
    Options,
    StandardServices,
)
from pannier_sidecar.rpc.transport.listeners import (
    SOCKET_MODE,
    BoundAddress,
    Certificates,
    check_token,
    listen,
)
from pannier_sidecar.rpc.transport.wire import StatusError, parse_request

# grpc.aio takes calls off its queue one at a time, and by default cancels those past 1,000.
_MAX_QUEUED_CALLS = 100_000
# By whether the requests and the replies are streams.
_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., MethodHandler]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class GrpcioServer(MethodTable):
    def __init__(self, max_message_bytes: int, service_names: Sequence[str]) -> None:
        super().__init__()
        self._channel_options = [
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.so_reuseport", 0),  # or two sidecars would share one port without a word
            ("grpc.server.max_pending_requests", _MAX_QUEUED_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", _MAX_QUEUED_CALLS),
        ]
        self._standard = StandardServices(self, service_names)
        self._server: grpc.aio.Server | None = None

    async def start(self, addresses: Sequence[str]) -> list[str]:
        # grpcio would replace a live unix socket, and does not say why a port failed.
        listeners = listen(addresses)
        for listener in listeners:
            listener.close()
        await self._standard.start()
        credentials = Certificates(self.options.tls).for_grpcio() if self.options.tls else None
        self._server = grpc.aio.server(handlers=[_Router(self)], options=self._channel_options)
        try:
            for listener in listeners:
                _add_port(self._server, listener, credentials)
        except OSError:
            await self._server.start()  # only a started server gives its ports back
            await self._server.stop(None)
            raise
        await self._server.start()
        return [listener.address for listener in listeners]

    async def stop(self, grace: float) -> None:
        await self._standard.stop()
        if self._server:
            await self._server.stop(grace)


def _add_port(
    server: grpc.aio.Server, listener: BoundAddress, credentials: grpc.ServerCredentials | None
) -> None:
    try:
        if credentials is None or listener.path:
            server.add_insecure_port(listener.address)
        else:
            server.add_secure_port(listener.address, credentials)
    except RuntimeError as error:
        raise OSError(errno.EADDRINUSE, f"cannot listen on {listener.address}: {error}") from None
    if listener.path:
        listener.path.chmod(SOCKET_MODE)


class _Router(grpc.GenericRpcHandler):
    def __init__(self, table: MethodTable) -> None:
        self._table = table

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "MethodHandler | None":
        method = self._table.find_method(handler_call_details.method)
        return method and _guarded(method, handler_call_details, self._table.options)


def _guarded(method: Method, details: grpc.HandlerCallDetails, options: Options) -> MethodHandler:
    """Checks the token, begins the trace and parses the request before the handler runs.

    grpc.aio itself would take a request that does not parse for a crash of the handler.
    """
    handler = method.handler
    metadata = {name: text for name, text in details.invocation_metadata if isinstance(text, str)}

    async def admit(stack: ExitStack, request: Any, context: Any) -> Any:
        try:
            if options.token is not None and not context.peer().startswith("unix:"):
                check_token(metadata.get("authorization", "").encode(), options.token)
            if not handler.request_streaming:
                request = parse_request(handler.request_deserializer, request)
        except StatusError as error:
            await context.abort(error.code, error.details)
        if options.around_calls is not None:
            headers = {name: metadata[name] for name in TRACE_HEADERS if name in metadata}
            stack.enter_context(options.around_calls(details.method, headers))
        return method.behavior(request, context)

    async def returning(request: Any, context: Any) -> Any:
        with ExitStack() as stack:
            return await (await admit(stack, request, context))

    async def yielding(request: Any, context: Any) -> AsyncIterator[Any]:
        with ExitStack() as stack:
            async with aclosing(await admit(stack, request, context)) as replies:
                async for reply in replies:
                    yield reply

    create = _HANDLER_KINDS[handler.request_streaming, handler.response_streaming]
    deserialize = handler.request_deserializer if handler.request_streaming else None
    return create(
        yielding if method.yields else returning, deserialize, handler.response_serializer
    )
