"""What the daemon sees of a transport."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import grpc

from pannier_sidecar.config.credentials import ApiTlsSettings

Shortcut: TypeAlias = Callable[[bytes, float], bytes | None]
"""Answers a unary call inside the socket callback, or returns None to leave it to the handler.

It gets one whole uncompressed request with its prefix, and `time.monotonic()` as read after the
request came off the socket. It returns the whole reply with its prefix, and never raises.
"""


class Responder(Protocol):
    """Ends one unary call. Only the first answer counts, and none after a cancellation."""

    deadline: float
    """By `time.monotonic()`. It is infinite if the caller set none."""
    on_cancel: Callable[[], object] | None
    """The handler sets it. It is called once if the caller leaves or the deadline passes first."""

    def send(self, reply: bytes) -> None:
        """`reply` is the whole message with its prefix."""

    def fail(self, code: int, message: str) -> None:
        """`code` is the number of a gRPC status."""


DirectHandler: TypeAlias = Callable[[bytes, float, Responder], None]
"""Takes a unary call that its shortcut left, with no task, and answers it at once or later.

It gets the same request and time as a shortcut does.
"""

MethodHandler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(slots=True)
class Options:
    """They are set before the server starts. `tls` and `token` guard TCP, never a unix socket."""

    tls: ApiTlsSettings | None = None
    token: bytes | None = None
    around_calls: Callable[[str, Mapping[str, str]], AbstractContextManager[None]] | None = None
    """Stands around each handler, given its path and its trace headers. Shortcuts pass it by."""
    more_services: list[str] = field(default_factory=list)
    """Further names for health and reflection."""
    reads: Collection[str] = ()
    """The paths of calls that change nothing, and so may be refused if they are read too late."""
    shed_counts: Counter[str] = field(default_factory=Counter)
    """Where the server counts the calls and connections that it sheds, by cause."""


class Server(Protocol):
    """Takes the generated `add_*Servicer_to_server` registrations, and serves them."""

    options: Options

    def add_generic_rpc_handlers(self, handlers: Iterable[grpc.GenericRpcHandler], /) -> None: ...

    def add_registered_method_handlers(
        self, service_name: str, handlers: Mapping[str, MethodHandler], /
    ) -> None: ...

    async def start(self, addresses: Sequence[str]) -> list[str]:
        """Listens on each "host:port" or "unix:///path", and returns them with their real ports.

        Raises an OSError that names the address, and then listens on none.
        """

    async def stop(self, grace: float) -> None:
        """Takes no more calls, and gives those under way `grace` seconds to end."""
