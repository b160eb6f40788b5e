"""What both transports' servers share: methods, a start and a stop, health and reflection."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from pannier_sidecar.cache.model import Code
from pannier_sidecar.rpc.transport.budget import Budget
from pannier_sidecar.rpc.transport.interface import Method, Options, Responder, Stream
from pannier_sidecar.rpc.transport.wire import PREFIX_BYTES, StatusError, frame, parse_request

_HEALTH = "grpc.health.v1.Health"
# grpcio ships only v1alpha. v1 has the same messages under another name.
_REFLECTION_NAMES = (
    "grpc.reflection.v1alpha.ServerReflection",
    "grpc.reflection.v1.ServerReflection",
)
_Health = health_pb2.HealthCheckResponse


class Server(ABC):
    """Serves the services that it is given, with gRPC's standard health and reflection."""

    def __init__(self, max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes
        self.options = Options()
        self.budget = Budget()
        self.methods: dict[str, Method] = {}  # by path
        self.on_start: list[Callable[[list[str]], None]] = []
        """Each is given the addresses, once the server listens on them."""
        self.on_stop: list[Callable[[], None]] = []
        """Each is called as a stop begins, while calls are still under way."""
        self._services: list[str] = []
        self.stopping = asyncio.Event()
        self.methods[f"/{_HEALTH}/Check"] = Method(self._check_health)
        self.methods[f"/{_HEALTH}/Watch"] = Method(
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
        self.stopping.set()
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
        return _Health(status=_Health.NOT_SERVING if self.stopping.is_set() else _Health.SERVING)

    def _check_health(self, request: bytes, now: float, responder: Responder) -> None:
        if (reply := self._health_of(request)).status == _Health.SERVICE_UNKNOWN:
            raise StatusError(Code.NOT_FOUND, "")
        responder.send(frame(reply.SerializeToString()))

    async def _watch_health(self, request: bytes, now: float, stream: Stream) -> None:
        """Sends the status and its one change. It ends at a stop, which it would hold up."""
        first = self._health_of(request)
        await stream.write([first.SerializeToString()])
        await self.stopping.wait()
        if (last := self._health_of(request)) != first:
            await stream.write([last.SerializeToString()])
        raise StatusError(Code.UNAVAILABLE, "the server is stopping")

    async def _reflect(self, request: bytes, now: float, stream: Stream) -> None:
        # It is imported this late because it loads grpcio, which takes much memory.
        from grpc_reflection.v1alpha._async import ReflectionServicer

        servicer = ReflectionServicer([*self._services, _HEALTH, _REFLECTION_NAMES[0]])
        parse = reflection_pb2.ServerReflectionRequest.FromString
        asked = (parse_request(parse, message) async for message in stream)
        # Its stubs call it a coroutine, but it is a generator, and it ignores its context.
        async for reply in cast(Any, servicer).ServerReflectionInfo(asked, None):
            await stream.write([reply.SerializeToString()])
