"""`transport: grpcio`: runs the same handlers on grpc.aio."""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable, Sequence
from math import inf
from time import monotonic
from typing import Any, cast

import grpc

from pannier_sidecar.config.credentials import ApiTlsSettings
from pannier_sidecar.rpc.transport.budget import Account, Budget
from pannier_sidecar.rpc.transport.interface import Stream
from pannier_sidecar.rpc.transport.listeners import (
    SOCKET_MODE,
    BoundAddress,
    Certificates,
    check_token,
    listen,
)
from pannier_sidecar.rpc.transport.server import Server
from pannier_sidecar.rpc.transport.wire import PREFIX_BYTES, Headers, frame, status_of

# grpc.aio takes calls off its queue one at a time, and by default cancels those past 1,000.
_MAX_QUEUED_CALLS = 100_000
_CODES = {code.value[0]: code for code in grpc.StatusCode}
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
        headers = [(name.encode(), text.encode()) for name, text in sent if isinstance(text, str)]

        async def handle(request: Any, context: Any) -> bytes | None:
            options, stream = self.options, _GrpcioStream(request, context, headers, self.budget)
            self.budget.accounts.add(stream.account)
            try:
                if options.token is not None and not context.peer().startswith("unix:"):
                    check_token(dict(headers).get(b"authorization", b""), options.token)
                reply = await stream.run(path, method, options)
            except grpc.aio.BaseError:
                raise  # A write has failed because the caller left, which grpcio expects.
            except Exception as error:
                status = status_of(error, path)
                await context.abort(_CODES[status.code], status.details)
            finally:
                self.budget.accounts.remove(stream.account)
            return None if method.streams_replies else reply[PREFIX_BYTES:]

        return _HANDLER_KINDS[method.streams_requests, method.streams_replies](handle)

    async def _listen(self, addresses: Sequence[str]) -> list[str]:
        # grpcio would replace a live unix socket, and does not say why a port failed.
        listeners = listen(addresses)
        for listener in listeners:
            listener.close()
        credentials = _credentials(self.options.tls) if self.options.tls else None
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


def _credentials(settings: ApiTlsSettings) -> grpc.ServerCredentials:
    certificates = Certificates(settings)

    def configuration() -> grpc.ServerCertificateConfiguration:
        cert, key, client_ca = (file.read_bytes() if file else b"" for file in certificates.files)
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca or None)

    return grpc.dynamic_ssl_server_credentials(
        configuration(),
        lambda: configuration() if certificates.renew() else None,  # type: ignore[arg-type,return-value]
        require_client_authentication=settings.client_ca_file is not None,
    )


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
    def __init__(self, request: Any, context: Any, headers: Headers, budget: Budget) -> None:
        seconds_left = context.time_remaining()
        deadline = inf if seconds_left is None else monotonic() + seconds_left
        # grpcio shows no connections, so each call has an account, and none can be dropped.
        super().__init__(headers, deadline, Account(budget, self._wake, None))
        self._request = request  # one message, or an iterator of them
        self._context = context

    def _wake(self) -> None:
        asyncio.get_running_loop().call_soon(self.account.start_waiting)

    def take_request(self) -> bytes:
        return frame(self._request)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return cast(AsyncIterator[bytes], aiter(self._request))

    async def send_headers(self) -> None:
        await self._context.send_initial_metadata(())

    async def write(self, parts: list[bytes | memoryview]) -> None:
        await self._context.write(b"".join(parts))
