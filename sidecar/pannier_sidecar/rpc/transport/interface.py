"""What the daemon sees of a transport: a server, its methods, and the one kind of handler.

A handler gets a request and answers through its call, at once or later. Most need no task. One that
must await returns a coroutine, and its call is then a `Stream`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Protocol, TypeAlias, cast

from grpc import StatusCode
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from grpc_reflection.v1alpha._async import ReflectionServicer

from pannier_sidecar.config.credentials import ApiTlsSettings
from pannier_sidecar.rpc.transport.wire import (
    CODES,
    PREFIX_BYTES,
    StatusError,
    frame,
    parse_request,
)

TRACE_HEADERS = ("traceparent", "tracestate")
# grpcio ships only v1alpha. v1 has the same messages under another name.
_REFLECTION_NAMES = (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection")
_Health = health_pb2.HealthCheckResponse

Handler: TypeAlias = Callable[[bytes, float, Any], Awaitable[None] | None]
"""Begins a call, given the same request and time as a shortcut, and the call's `Responder`.

If the requests are a stream, the request is empty. A coroutine that the handler returns is
cancelled when the caller leaves, may raise StatusError, and otherwise ends the call with OK.
"""

Shortcut: TypeAlias = Callable[[bytes, float], bytes | None]
"""Answers a unary call inside the socket callback, or returns None to leave it to the handler.

It gets one whole uncompressed request with its prefix, and `time.monotonic()` as read after the
request came off the socket. It returns the whole reply with its prefix, and never raises.
"""

StreamShortcut: TypeAlias = Callable[[bytes, float], bytes | None]
"""Answers one message of a stream, given its time of arrival, inside the socket callback.

It returns a reply, b"" if it has none yet, or None to leave the message to `Stream.requests`.
Neither message has a prefix. It never raises.
"""


class Responder(Protocol):
    """Ends one unary call. Only the first answer counts, and none after a cancellation."""

    deadline: float
    """By `time.monotonic()`. It is infinite if the caller set none."""
    on_cancel: Callable[[], object] | None
    """The handler sets it. It is called once if the caller leaves or the deadline passes first."""

    def send(self, reply: bytes) -> None:
        """Ends the call with `reply`, which is the whole message with its prefix."""

    def fail(self, code: int, message: str) -> None:
        """Ends the call with the gRPC status whose number is `code`."""


@dataclass(frozen=True, slots=True)
class Method:
    handler: Handler
    """It must be able to answer every call, since grpcio ignores the shortcut."""
    shortcut: Shortcut | None = None
    is_read: bool = False
    """It changes nothing, and so may be refused if it is read too late."""
    awaits: bool = False
    """The handler returns a coroutine, as it must if there is a stream either way."""
    streams_requests: bool = False
    streams_replies: bool = False


@dataclass(slots=True)
class Options:
    """They are set before the server starts. `tls` and `token` guard TCP, never a unix socket."""

    tls: ApiTlsSettings | None = None
    token: bytes | None = None
    around_calls: Callable[[str, Mapping[str, str]], AbstractContextManager[None]] | None = None
    """Stands around each handler, given its path and its trace headers. Shortcuts pass it by."""
    shed_counts: Counter[str] = field(default_factory=Counter)
    """Where the server counts the calls and connections that it sheds, by cause."""


class Stream(ABC):
    """The `Responder` of a call that runs in a task: it awaits, is traced, or came by grpcio.

    It can be as cheap and bounded as a unary call: messages are answered in the socket callback,
    work takes turns with that of other clients, and what is held counts against the memory budget.
    The defaults here are for grpcio, which has no shortcuts and no budget.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.on_cancel: Callable[[], object] | None = None
        self._outcome: asyncio.Future[bytes | StatusError] = asyncio.Future()

    async def run(self, path: str, method: Method, options: Options) -> bytes:
        """Runs the handler, and returns its reply or raises. After a stream the reply is empty."""
        around = options.around_calls
        with around(path, self.trace_headers()) if around else nullcontext():
            rest = method.handler(
                b"" if method.streams_requests else self._take_request(), monotonic(), self
            )
            if rest is not None:
                await rest
                self.send(b"")
            try:
                outcome = await self._outcome
            finally:
                if self._outcome.cancelled() and self.on_cancel:
                    self.on_cancel()
        if isinstance(outcome, StatusError):
            raise outcome
        return outcome

    def send(self, reply: bytes) -> None:
        if not self._outcome.done():
            self._outcome.set_result(reply)

    def fail(self, code: int, message: str) -> None:
        if not self._outcome.done():
            self._outcome.set_result(StatusError(CODES[code], message))

    @abstractmethod
    def _take_request(self) -> bytes:
        """Returns the call's one request, with its prefix."""

    @abstractmethod
    def trace_headers(self) -> dict[str, str]: ...

    @abstractmethod
    def requests(self) -> AsyncIterator[bytes]:
        """Yields the messages of a stream of requests, without their prefixes."""

    @abstractmethod
    async def send_headers(self) -> None:
        """Begins the response ahead of its first message."""

    @abstractmethod
    async def write(self, parts: list[bytes | memoryview]) -> None:
        """Sends the parts as one message, and returns once it has left. It may empty `parts`."""

    def is_short_of_memory(self) -> bool:
        return False

    def sheds(self, waited: float, timeout: float, now: float) -> bool:
        """Whether a read has waited too long to begin. If so, it is counted as refused."""
        return False

    def set_shortcut(self, shortcut: StreamShortcut) -> None:  # noqa: B027
        """Offers each message to `shortcut` first. The headers must have been sent."""

    def schedule(self, work: Callable[[], None]) -> None:
        """Runs a small piece of work once the client may start calls, and it is its turn."""
        asyncio.get_running_loop().call_soon(work)

    def hold_requests(self, more_bytes: int) -> None:  # noqa: B027
        """Counts requests that wait in the handler. Raises StatusError at the limit."""

    def hold_reply(self, key: int, reply: bytes) -> bytes:
        """Counts a reply that waits in the handler, under the `id` of an object that outlives it.

        Returns the copy to keep. Raises StatusError at the limit.
        """
        return reply

    def release_reply(self, key: int) -> None:  # noqa: B027
        """Stops counting a reply that `hold_reply` took."""


class Server(ABC):
    """Serves the services that it is given, with gRPC's standard health and reflection."""

    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes
        self.options = Options()
        self.methods: dict[str, Method] = {}  # by path
        self.on_start: list[Callable[[list[str]], None]] = []
        """Each is given the addresses, once the server listens on them."""
        self.on_stop: list[Callable[[], None]] = []
        """Each is called as a stop begins, while calls are still under way."""
        self._services: list[str] = []
        self._stopping = asyncio.Event()
        self.methods[f"/{health.SERVICE_NAME}/Check"] = Method(self._check_health)
        self.methods[f"/{health.SERVICE_NAME}/Watch"] = Method(
            self._watch_health, awaits=True, streams_replies=True
        )
        for name in _REFLECTION_NAMES:
            self.methods[f"/{name}/ServerReflectionInfo"] = Method(
                self._reflect, awaits=True, streams_requests=True, streams_replies=True
            )

    def add_service(self, service: str, methods: Mapping[str, Method]) -> None:
        """Adds `methods`, by name, under a full name such as "pannier.v1.CacheService"."""
        self._services.append(service)
        self.methods.update({f"/{service}/{name}": method for name, method in methods.items()})

    async def start(self, addresses: Sequence[str]) -> list[str]:
        """Listens on each "host:port" or "unix:///path", and returns them with their real ports.

        Raises an OSError that names the address, and then listens on none.
        """
        listening = await self._listen(addresses)
        for tell in self.on_start:
            tell(listening)
        return listening

    async def stop(self, grace: float) -> None:
        """Takes no more calls, and gives those under way `grace` seconds to end."""
        self._stopping.set()
        for tell in self.on_stop:
            tell()
        await self._close(grace)

    @abstractmethod
    async def _listen(self, addresses: Sequence[str]) -> list[str]: ...

    @abstractmethod
    async def _close(self, grace: float) -> None: ...

    def _health_of(self, request: bytes) -> health_pb2.HealthCheckResponse:
        asked = parse_request(health_pb2.HealthCheckRequest.FromString, request[PREFIX_BYTES:])
        if asked.service and asked.service not in self._services:
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.NOT_SERVING if self._stopping.is_set() else _Health.SERVING)

    def _check_health(self, request: bytes, now: float, responder: Responder) -> None:
        if (reply := self._health_of(request)).status == _Health.SERVICE_UNKNOWN:
            raise StatusError(StatusCode.NOT_FOUND, "")
        responder.send(frame(reply.SerializeToString()))

    async def _watch_health(self, request: bytes, now: float, stream: Stream) -> None:
        """Sends the status and its one change. It ends at a stop, which it would hold up."""
        first = self._health_of(request)
        await stream.write([first.SerializeToString()])
        await self._stopping.wait()
        if (last := self._health_of(request)) != first:
            await stream.write([last.SerializeToString()])
        raise StatusError(StatusCode.UNAVAILABLE, "the server is stopping")

    async def _reflect(self, request: bytes, now: float, stream: Stream) -> None:
        servicer = ReflectionServicer([*self._services, health.SERVICE_NAME, _REFLECTION_NAMES[0]])
        parse = reflection_pb2.ServerReflectionRequest.FromString
        asked = (parse_request(parse, message) async for message in stream.requests())
        # Its stubs call it a coroutine, but it is a generator, and it ignores its context.
        async for reply in cast(Any, servicer).ServerReflectionInfo(asked, None):
            await stream.write([reply.SerializeToString()])
