"""Two gRPC servers behind one interface: a fast one on libnghttp2, and grpc.aio."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pannier_sidecar.rpc.transport.budget import CAUSES as SHED_CAUSES
from pannier_sidecar.rpc.transport.call import control_of, trace_headers
from pannier_sidecar.rpc.transport.grpcio_server import GrpcioServer
from pannier_sidecar.rpc.transport.interface import (
    DirectHandler,
    Options,
    Responder,
    Server,
    Shortcut,
    as_method_handler,
)
from pannier_sidecar.rpc.transport.nghttp2_server import Nghttp2Server
from pannier_sidecar.rpc.transport.sender import StreamControl
from pannier_sidecar.rpc.transport.wire import PREFIX_BYTES, StatusError, frame

__all__ = [
    "PREFIX_BYTES",
    "SHED_CAUSES",
    "DirectHandler",
    "Options",
    "Responder",
    "Server",
    "Shortcut",
    "StatusError",
    "StreamControl",
    "control_of",
    "create_server",
    "frame",
    "trace_headers",
]


def create_server(
    kind: Literal["nghttp2", "grpcio"],
    *,
    max_message_bytes: int,
    service_names: Sequence[str],
    shortcuts: Mapping[str, Shortcut],
    direct: Mapping[str, DirectHandler] = {},
) -> Server:
    """Makes a server that already has standard health and reflection for `service_names`.

    `shortcuts` and `direct` are keyed by path, such as "/pannier.v1.CacheService/Get". A direct
    handler must be able to answer every call, since grpcio ignores the shortcuts.
    """
    server: Server
    if kind == "grpcio":
        server = GrpcioServer(max_message_bytes, service_names)
    else:
        server = Nghttp2Server(max_message_bytes, service_names, shortcuts, direct)
    for path, handler in direct.items():
        _, service, name = path.split("/")
        server.add_registered_method_handlers(service, {name: as_method_handler(handler)})
    return server
