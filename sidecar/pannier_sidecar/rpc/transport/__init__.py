"""Two gRPC servers behind one interface: a fast one on libnghttp2, and an adapter to grpc.aio."""

from pannier_sidecar.rpc.transport.budget import CAUSES as SHED_CAUSES
from pannier_sidecar.rpc.transport.grpcio_server import GrpcioServer
from pannier_sidecar.rpc.transport.interface import (
    Handler,
    Method,
    Options,
    Responder,
    Server,
    Stream,
)
from pannier_sidecar.rpc.transport.nghttp2_server import Nghttp2Server
from pannier_sidecar.rpc.transport.wire import PREFIX_BYTES, StatusError, frame, parse_request

__all__ = [
    "PREFIX_BYTES",
    "SERVERS",
    "SHED_CAUSES",
    "Handler",
    "Method",
    "Options",
    "Responder",
    "Server",
    "StatusError",
    "Stream",
    "frame",
    "parse_request",
]

SERVERS: dict[str, type[Server]] = {"nghttp2": Nghttp2Server, "grpcio": GrpcioServer}
"""By the setting `transport`."""
