"""`transport: grpcio`: runs the same handlers on grpc.aio."""

import errno
from collections.abc import AsyncIterator, Callable, Sequence
from math import inf
from time import monotonic
from typing import Any, cast

import grpc

from pannier_sidecar.rpc.transport.interface import TRACE_HEADERS, Server, Stream
from pannier_sidecar.rpc.transport.listeners import (
    SOCKET_MODE,
    BoundAddress,
    Certificates,
    check_token,
    listen,
)
from pannier_sidecar.rpc.transport.wire import PREFIX_BYTES, frame, status_of

# grpc.aio takes calls off its queue one at a time, and by default cancels those past 1,000.
_MAX_QUEUED_CALLS = 100_000
# By whether the requests and the replies are streams.
_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class GrpcioServer(Server, grpc.GenericRpcHandler):
    _server: grpc.aio.Server | None = None

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """Returns grpcio's form of the method that a call names, or None if there is none."""
        path = handler_call_details.method
        if (method := self.methods.get(path)) is None:
            return None
        sent = handler_call_details.invocation_metadata
        metadata = {name: text for name, text in sent if isinstance(text, str)}

        async def handle(request: Any, context: Any) -> bytes | None:
            options = self.options
            try:
                if options.token is not None and not context.peer().startswith("unix:"):
                    check_token(metadata.get("authorization", "").encode(), options.token)
                reply = await _GrpcioStream(request, context, metadata).run(path, method, options)
            except grpc.aio.BaseError:
                raise  # A write has failed because the caller left, which grpcio expects.
            except Exception as error:
                status = status_of(error, path)
                await context.abort(status.code, status.details)
            return None if method.streams_replies else reply[PREFIX_BYTES:]

        return _HANDLER_KINDS[method.streams_requests, method.streams_replies](handle)

    async def _listen(self, addresses: Sequence[str]) -> list[str]:
        # grpcio would replace a live unix socket, and does not say why a port failed.
        listeners = listen(addresses)
        for listener in listeners:
            listener.close()
        credentials = Certificates(self.options.tls).for_grpcio() if self.options.tls else None
        options = [
            ("grpc.max_receive_message_length", self.max_message_bytes),
            ("grpc.so_reuseport", 0),  # or two sidecars would share one port without a word
            ("grpc.server.max_pending_requests", _MAX_QUEUED_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", _MAX_QUEUED_CALLS),
        ]
        self._server = grpc.aio.server(handlers=[self], options=options)
        try:
            for listener in listeners:
                _add_port(self._server, listener, credentials)
        except OSError:
            await self._server.start()  # only a started server gives its ports back
            await self._server.stop(None)
            raise
        await self._server.start()
        return [listener.address for listener in listeners]

    async def _close(self, grace: float) -> None:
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


class _GrpcioStream(Stream):
    def __init__(self, request: Any, context: Any, metadata: dict[str, str]) -> None:
        seconds_left = context.time_remaining()
        super().__init__(inf if seconds_left is None else monotonic() + seconds_left)
        self._request = request  # one message, or an iterator of them
        self._context = context
        self._metadata = metadata

    def _take_request(self) -> bytes:
        return frame(self._request)

    def trace_headers(self) -> dict[str, str]:
        return {name: self._metadata[name] for name in TRACE_HEADERS if name in self._metadata}

    def requests(self) -> AsyncIterator[bytes]:
        return cast(AsyncIterator[bytes], self._request)

    async def send_headers(self) -> None:
        await self._context.send_initial_metadata(())

    async def write(self, parts: list[bytes | memoryview]) -> None:
        await self._context.write(b"".join(parts))
