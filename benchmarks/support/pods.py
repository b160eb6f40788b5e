"""Sidecar processes for an asyncio benchmark, each with a connection that times its replies."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, cast

import aiohttp
from google.protobuf.message import Message
from prometheus_client.parser import text_string_to_metric_families

from pannier.io.http2 import ClientCall, Http2Session
from pannier.io.messages import MessageReader
from pannier.io.runtime import Target
from pannier.v1 import cache_pb2 as pb

from . import processes
from .processes import CLIENT_CORE, HOST, SERVER_CORE, BenchmarkError, Server

ANY_CORE: Any = f"{CLIENT_CORE},{SERVER_CORE}"
_PATIENCE_SECONDS = 60


class Connection(asyncio.Protocol):
    """Times a reply in the socket's callback, so that no wait for a task counts."""

    def __init__(self, port: int) -> None:
        self._session = Http2Session(Target((HOST, port), token="", tls=None))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._session.receive(data):
            self.transport.write(self._session.outgoing())

    def connection_lost(self, exc: Exception | None) -> None:
        self._session.fail("the connection to the sidecar was closed")

    def send(self, method: str, request: Message) -> asyncio.Future[tuple[Any, float]]:
        """Gives the reply, and the monotonic time at which it came."""
        future = asyncio.get_running_loop().create_future()
        call = self._start(method, request, _PATIENCE_SECONDS)

        def wake() -> None:
            if future.done() or not call.is_over:
                return
            now = time.monotonic()
            if call.error:
                future.set_exception(call.error)
            else:
                reply = call.reply()
                if isinstance(reply, bytes):
                    reply = getattr(pb, f"{method}Response").FromString(reply)
                future.set_result((reply, now))

        call.wake = wake
        return future

    async def call(self, method: str, request: Message) -> Any:
        return (await self.send(method, request))[0]

    def watch(self, namespace: str, on_news: Callable[[pb.WatchResponse], None]) -> None:
        call = self._start("Watch", pb.WatchRequest(namespace=namespace), None)
        reader = MessageReader()

        def wake() -> None:
            for message in reader.feed(call.take_data()):
                on_news(pb.WatchResponse.FromString(message))

        call.wake = wake

    def _start(self, method: str, request: Message, timeout: float | None) -> ClientCall:
        call = self._session.start(method, request.SerializeToString(), timeout)
        self.transport.write(self._session.outgoing())
        return call


@dataclass
class Pod:
    server: Server
    api: Connection
    ops: str

    async def get(self, namespace: str, key: str, **options: Any) -> pb.GetResponse:
        return await self.api.call("Get", pb.GetRequest(namespace=namespace, key=key, **options))

    async def fill(self, namespace: str, records: dict[str, pb.CacheRecord]) -> None:
        """Leases keys that are not cached, and fills them."""
        request = pb.GetManyRequest(namespace=namespace, keys=records, want_lease=True)
        misses = await self.api.call("GetMany", request)
        fills = [
            pb.FillRequest(key=key, lease=miss.lease, record=record)
            for (key, record), miss in zip(records.items(), misses, strict=True)
        ]
        reply = await self.api.call(
            "FillMany", pb.FillManyRequest(namespace=namespace, fills=fills)
        )
        if not all(result.stored for result in reply.results):
            raise BenchmarkError("a fill was not stored")

    async def metric(self, name: str) -> float:
        """The sum over all labels."""
        async with aiohttp.request("GET", f"http://{self.ops}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return sum(each.value for f in families for each in f.samples if each.name == name)


async def start_pods(
    stack: AsyncExitStack, count: int, settings: dict[str, Any], core: int = ANY_CORE
) -> Sequence[Pod]:
    """Returns once all are ready and, if they have a Redis, trusted."""

    async def start() -> Pod:
        running = processes.sidecar(settings, core)
        server = await asyncio.to_thread(running.__enter__)
        stack.push_async_callback(asyncio.to_thread, running.__exit__, None, None, None)
        api = Connection(server.port)
        await asyncio.get_running_loop().create_connection(lambda: api, HOST, server.port)
        stack.callback(api.transport.close)
        sockets = server.process.net_connections("tcp")
        (ops_port,) = {s.laddr.port for s in sockets if s.status == "LISTEN"} - {server.port}
        return Pod(server, api, f"{HOST}:{ops_port}")

    # Every start must end before an error is raised, or its process would be left behind.
    outcomes = await asyncio.gather(*(start() for _ in range(count)), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[Pod], outcomes)
