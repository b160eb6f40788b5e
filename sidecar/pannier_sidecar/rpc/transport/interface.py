"""What the daemon sees of a transport."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_health.v1._async import HealthServicer
from grpc_reflection.v1alpha import reflection, reflection_pb2
from grpc_reflection.v1alpha._async import ReflectionServicer

from pannier_sidecar.config.credentials import ApiTlsSettings
from pannier_sidecar.rpc.transport import wire
from pannier_sidecar.rpc.transport.wire import CODES, PREFIX_BYTES, StatusError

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


# The handlers that a server has been given, by path.


class Method(NamedTuple):
    handler: MethodHandler
    behavior: Callable[[Any, Any], Any]
    yields: bool  # otherwise it returns its reply, or calls `context.write`

    @classmethod
    def of(cls, handler: MethodHandler) -> "Method":
        behavior: Any = (
            handler.unary_unary
            or handler.unary_stream
            or handler.stream_unary
            or handler.stream_stream
        )
        return cls(handler, behavior, inspect.isasyncgenfunction(behavior))


class _CallDetails(NamedTuple):
    method: str
    invocation_metadata: tuple[()] = ()


class MethodTable:
    """The half of a server that `add_*Servicer_to_server` talks to."""

    def __init__(self) -> None:
        self.options = Options()
        self._registered: dict[str, Method] = {}
        self._generic: list[grpc.GenericRpcHandler] = []

    def add_generic_rpc_handlers(self, handlers: Iterable[grpc.GenericRpcHandler], /) -> None:
        self._generic.extend(handlers)

    def add_registered_method_handlers(
        self, service_name: str, handlers: Mapping[str, MethodHandler], /
    ) -> None:
        for name, handler in handlers.items():
            self._registered.setdefault(f"/{service_name}/{name}", Method.of(handler))

    def find_method(self, path: str) -> Method | None:
        if method := self._registered.get(path):
            return method
        details = cast(grpc.HandlerCallDetails, _CallDetails(path))
        for generic in self._generic:
            if handler := generic.service(details):
                method = Method.of(handler)
                if isinstance(generic, grpc.ServiceRpcHandler):  # whose methods are fixed
                    self._registered[path] = method
                return method
        return None


# Runs a direct handler as a coroutine, which grpcio and traced calls need.


class _FutureResponder:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.on_cancel: Callable[[], object] | None = None
        self.outcome: asyncio.Future[bytes | StatusError] = asyncio.Future()

    def send(self, reply: bytes) -> None:
        if not self.outcome.done():
            self.outcome.set_result(reply)

    def fail(self, code: int, message: str) -> None:
        if not self.outcome.done():
            self.outcome.set_result(StatusError(CODES[code], message))


def as_method_handler(handler: DirectHandler) -> MethodHandler:
    async def handle(request: bytes, context: Any) -> bytes:
        now, seconds_left = monotonic(), context.time_remaining()
        responder = _FutureResponder(inf if seconds_left is None else now + seconds_left)
        handler(wire.frame(request), now, responder)
        try:
            outcome = await responder.outcome
        finally:
            if responder.outcome.cancelled() and responder.on_cancel:
                responder.on_cancel()
        if isinstance(outcome, bytes):
            return outcome[PREFIX_BYTES:]
        await context.abort(outcome.code, outcome.details)
        raise outcome

    return grpc.unary_unary_rpc_method_handler(handle)


# gRPC's standard health and reflection services, from grpcio's own packages.


# grpcio ships only v1alpha. v1 has the same messages under another name.
_REFLECTION_NAMES = (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection")
# Time for a watcher to be told NOT_SERVING before its stream ends.
_LAST_WORD_SECONDS = 0.02


class StandardServices:
    def __init__(self, server: Server, service_names: Sequence[str]) -> None:
        self._server = server
        self._service_names = service_names
        self._health = _Health()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, cast(grpc.aio.Server, server))

    async def start(self) -> None:
        names = [*self._service_names, *self._server.options.more_services]
        servicer = ReflectionServicer([*names, health.SERVICE_NAME, _REFLECTION_NAMES[0]])
        handler: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            servicer.ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        for name in _REFLECTION_NAMES:
            self._server.add_registered_method_handlers(name, {"ServerReflectionInfo": handler})
        for name in names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()


class _Health(HealthServicer):
    """Ends its watches at shutdown: they never end by themselves, and would hold it up."""

    def __init__(self) -> None:
        super().__init__()
        self._watches: set[asyncio.Timeout] = set()
        self._stopping = False

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Any) -> None:
        watch = asyncio.timeout(_LAST_WORD_SECONDS if self._stopping else None)
        try:
            async with watch:
                self._watches.add(watch)
                await super().Watch(request, context)
        except TimeoutError:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        finally:
            self._watches.discard(watch)

    async def enter_graceful_shutdown(self) -> None:
        if self._stopping:
            return
        self._stopping = True
        for watch in self._watches:
            watch.reschedule(asyncio.get_running_loop().time() + _LAST_WORD_SECONDS)
        await super().enter_graceful_shutdown()
