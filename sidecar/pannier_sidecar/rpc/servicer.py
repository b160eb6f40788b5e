"""CacheService's rarer calls, which run as tasks. Each takes a request and returns reply bytes."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import NEVER, CacheError, Code
from pannier_sidecar.cache.namespace import Cache, Namespace
from pannier_sidecar.cache.ports import Fleet, Invalidation
from pannier_sidecar.cache.prewarm import Prewarm
from pannier_sidecar.rpc import replies, requests
from pannier_sidecar.rpc.reuse import Grants
from pannier_sidecar.rpc.transport import PREFIX_BYTES, Method, Stream, frame, parse_request
from pannier_sidecar.tasks import TaskGroup

MAX_BACKLOG_BYTES = 1 << 20
# For all the watchers of a namespace, in equal shares.
MAX_SHARED_BACKLOG_BYTES = 16 << 20
MISSED = pb.WatchResponse(missed=True).SerializeToString()


class _Watcher:
    def __init__(self) -> None:
        # Protobuf messages merge when they are joined, so any backlog is one message.
        self.backlog = bytearray(MISSED)
        self.has_news = asyncio.Event()


class Watchers:
    """The Watch streams. A watcher that falls behind is told so, and costs no more memory."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._max_backlog_bytes = min(cache.context.limits.max_message_bytes, MAX_BACKLOG_BYTES)
        self._watchers: dict[str, set[_Watcher]] = {}
        self._is_closed = False

    async def watch(self, namespace: str) -> AsyncGenerator[bytes]:
        watcher, watchers = _Watcher(), self._watchers.setdefault(namespace, set())
        watchers.add(watcher)
        try:
            while not self._is_closed:
                message = bytes(watcher.backlog)
                watcher.backlog.clear()
                watcher.has_news.clear()
                yield message
                await watcher.has_news.wait()
        finally:
            watchers.remove(watcher)
        raise CacheError(Code.UNAVAILABLE, "the sidecar is stopping")

    def close(self) -> None:
        """Ends the streams, which would otherwise hold a stop up for its whole grace."""
        self._is_closed = True
        for namespace in self._watchers:
            self.missed(namespace)

    def invalidated(self, invalidation: Invalidation) -> None:
        if self._watchers.get(invalidation.namespace):
            news = pb.WatchResponse(
                keys=invalidation.keys, tags=invalidation.tags, all=invalidation.all
            )
            self._tell(invalidation.namespace, news.SerializeToString())

    def missed(self, namespace: str) -> None:
        self._tell(namespace, MISSED)

    def advanced(self, as_of: int) -> None:
        pass

    def _tell(self, namespace: str, news: bytes) -> None:
        watchers = self._watchers.get(namespace, ())
        most = min(self._max_backlog_bytes, MAX_SHARED_BACKLOG_BYTES // max(len(watchers), 1))
        for watcher in watchers:
            if len(watcher.backlog) + len(news) > most:
                watcher.backlog[:] = MISSED
                self._cache.note_shed(namespace, "watch_backlog")
            else:
                watcher.backlog += news
            watcher.has_news.set()


PROGRESS_INTERVAL = 0.1
# Keys and messages are at most about a kibibyte each, so a progress message stays small.
MAX_FAILURES_PER_MESSAGE = 500


class CacheServicer:
    def __init__(
        self, cache: Cache, fleet: Fleet, ready: asyncio.Event, grants: Grants, watchers: Watchers
    ) -> None:
        self._grants = grants
        self._watchers = watchers
        self._cache = cache
        self._fleet = fleet
        self._ready = ready
        self._clock = cache.context.clock
        self._limits = cache.context.limits
        self._fills = TaskGroup()

    async def Fill(self, request: pb.FillRequest) -> bytes:
        [result] = await self._fill(request.namespace, [request])
        if result.HasField("failure"):
            raise CacheError(Code(result.failure.code), result.failure.message)
        return result.SerializeToString()

    async def FillMany(self, request: pb.FillManyRequest) -> bytes:
        results = await self._fill(request.namespace, request.fills)
        return pb.FillManyResponse(results=results).SerializeToString()

    async def RenewLeases(self, request: pb.RenewLeasesRequest) -> bytes:
        client_leases = self._cache_aside(request.namespace).client_leases
        requests.check_keys(request.leases, self._limits)
        lost = await client_leases.renew(request.leases)
        return pb.RenewLeasesResponse(lost_keys=lost).SerializeToString()

    async def Prewarm(self, request: pb.PrewarmRequest) -> AsyncIterator[bytes]:
        namespace, keys = self._cache.namespace(request.namespace), list(request.keys)
        requests.check_names("key", keys, self._limits)
        await self._ready.wait()
        counts: Counter[str] = Counter(total=len(keys))
        failures: dict[str, pb.Failure] = {}
        warmed: list[str] = []
        report_at = NEVER

        async def report() -> bytes:
            if request.fleet:
                # After the load, so that the others find the values in Redis.
                await self._fleet.announce_prewarm(request.namespace, warmed)
            message = pb.PrewarmResponse(failures=failures, **counts).SerializeToString()
            failures.clear()
            warmed.clear()
            return message

        store, held_bytes = namespace.store, requests.memory_of(request) + 1
        if not store.waiting_bytes.take(held_bytes):
            raise store.refuse("max_waiting_bytes")
        async with AsyncExitStack() as stack:
            stack.callback(store.waiting_bytes.give_back, held_bytes)
            slices = Prewarm(store, namespace.reader, keys)
            async for outcomes in await stack.enter_async_context(aclosing(slices)):
                for key, is_found, error in outcomes:
                    if error is not None:
                        failures[key] = replies.failure_of(error)
                        counts["failed"] += 1
                    else:
                        warmed.append(key)
                        counts["loaded" if is_found else "not_found"] += 1
                is_due = self._clock() >= report_at or len(failures) >= MAX_FAILURES_PER_MESSAGE
                if is_due and counts.total() < 2 * len(keys):
                    yield await report()
                    report_at = self._clock() + PROGRESS_INTERVAL
        yield await report()

    def Watch(self, request: pb.WatchRequest) -> AsyncIterator[bytes]:
        self._cache.namespace(request.namespace)
        return self._watchers.watch(request.namespace)

    async def Describe(self, request: pb.DescribeRequest) -> bytes:
        await self._grants.opened.wait()
        return pb.DescribeResponse(
            max_message_bytes=self._limits.max_message_bytes,
            max_keys_per_call=self._limits.max_keys_per_call,
            max_key_bytes=self._limits.max_key_bytes,
            stamp_file=self._grants.file.description if self._grants.file else None,
            max_value_bytes={
                name: namespace.store.limits.max_value_bytes
                for name, namespace in self._cache.namespaces.items()
            },
            as_of=self._cache.context.trust.as_of,
        ).SerializeToString()

    async def _fill(self, name: str, asked: Sequence[pb.FillRequest]) -> list[pb.FillResponse]:
        is_report = bool(asked) and all(_is_too_large(each) and not each.lease for each in asked)
        namespace = self._cache.namespace(name) if is_report else self._cache_aside(name)
        limits = self._limits
        requests.check_count(len(asked), limits)
        if any(fill.namespace not in ("", name) for fill in asked):
            raise requests.invalid("a fill names another namespace than its call")
        fills = [requests.fill_of(fill, limits) for fill in asked]
        for report in filter(_is_too_large, asked):
            namespace.store.absences.note_too_large(report.key, report.value_bytes, self._clock())
            namespace.store.stats.not_cached["max_value_bytes"] += 1
        filling = self._fills.start(namespace.client_leases.fill(fills))
        results = []
        for fill, is_stored in zip(fills, await asyncio.shield(filling), strict=True):
            result = pb.FillResponse(stored=is_stored)
            # Its waiters have the value all the same, and the lease is free again.
            if fill.record is not None and (limit := namespace.store.broken_limit(fill.record)):
                refusal = requests.past_limit("the record", limit, namespace.store.limits)
                result.failure.CopyFrom(replies.failure_of(refusal))
            results.append(result)
        return results

    def _cache_aside(self, name: str) -> Namespace:
        namespace = self._cache.namespace(name)
        if namespace.store.origin is not None:
            message = f"namespace {name} loads from its origin, so it gives no leases"
            raise CacheError(Code.FAILED_PRECONDITION, message)
        return namespace


def _is_too_large(fill: pb.FillRequest) -> bool:
    return fill.failure.code == Code.RESOURCE_EXHAUSTED


def servicer_methods(service: ServiceDescriptor, servicer: object) -> dict[str, Method]:
    """Returns the methods of `service` that `servicer` has, by name. They run in tasks.

    Each takes one request, and returns or yields messages or their bytes.
    """
    return {
        method.name: _awaiting_method(method, answer)
        for method in service.methods
        if (answer := getattr(servicer, method.name, None)) is not None
    }


def _awaiting_method(method: MethodDescriptor, answer: Callable[[Any], Any]) -> Method:
    parse = GetMessageClass(method.input_type).FromString

    def handler(framed: bytes, now: float, stream: Stream) -> Awaitable[None]:
        # It is parsed first, so that a call which waits does not keep the bytes too.
        return run(parse_request(parse, framed[PREFIX_BYTES:]), stream)

    async def run(request: Message, stream: Stream) -> None:
        try:
            if not method.server_streaming:
                stream.send(frame(_bytes_of(await answer(request))))
                return
            async with aclosing(answer(request)) as replies:
                async for reply in replies:
                    await stream.write([_bytes_of(reply)])
        except CacheError as error:
            stream.fail(error.code, error.message)

    return Method(handler, awaits=True, streams_replies=method.server_streaming)


def _bytes_of(reply: bytes | Message) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()
