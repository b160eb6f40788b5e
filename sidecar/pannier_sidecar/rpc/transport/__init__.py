"""Two gRPC servers behind one interface: a fast one on libnghttp2, and an adapter to grpc.aio."""

from pannier_sidecar.rpc.transport.budget import CAUSES as SHED_CAUSES
from pannier_sidecar.rpc.transport.deadlines import DeadlineTimer
from pannier_sidecar.rpc.transport.interface import Handler, Method, Options, Responder, Stream
from pannier_sidecar.rpc.transport.nghttp2_server import Nghttp2Server
from pannier_sidecar.rpc.transport.server import Server
from pannier_sidecar.rpc.transport.wire import PREFIX_BYTES, StatusError, frame, parse_request

__all__ = [
    "PREFIX_BYTES",
    "SHED_CAUSES",
    "DeadlineTimer",
    "Handler",
    "Method",
    "Options",
    "Responder",
    "Server",
    "StatusError",
    "Stream",
    "create_server",
    "frame",
    "parse_request",
]


def create_server(transport: str, max_message_bytes: int) -> Server:
    if transport == "nghttp2":
        return Nghttp2Server(max_message_bytes)
    # It is imported only if it is used, since grpcio takes much memory.
    from pannier_sidecar.rpc.transport.grpcio_server import GrpcioServer

    return GrpcioServer(max_message_bytes)
