"""Requests to a source: counted, traced, and bounded in time."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import structlog

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.model import NEVER, CacheError, Code, Record
from pannier_sidecar.cache.ports import Load
from pannier_sidecar.config.origin_settings import CommonOriginSettings
from pannier_sidecar.episodes import Episodes
from pannier_sidecar.origins.pacing import Alarm
from pannier_sidecar.origins.source import (
    Abort,
    DirectSource,
    Results,
    Source,
    SourceError,
    surprise,
)
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

Cause = Literal["queue_full", "queue_timeout", "deadline", "overload", "retry_after", "breaker"]
_REASONS: dict[Cause, str] = {
    "queue_full": "origin.max_queued ({0.max_queued}) keys wait for the origin",
    "queue_timeout": "the origin has no room within origin.queue_timeout ({0.queue_timeout:g}s)",
    "deadline": "the origin is too busy to answer before the call's deadline",
    "overload": "the origin is overloaded: misses keep arriving faster than it answers them",
    "retry_after": "the origin has asked to be tried later",
}


def refusal(cause: Cause, settings: CommonOriginSettings) -> CacheError:
    return CacheError(Code.RESOURCE_EXHAUSTED, _REASONS[cause].format(settings))


class OriginStats:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.requests = 0
        """Requests sent to the origin."""
        self.failures = 0
        """Requests that failed as a whole."""
        self.refused = 0
        """Loads and writes that were kept from the origin."""
        self.shed = Counter[Cause]()
        """The same, by cause."""
        self._episodes = Episodes()

    def count_shed(self, cause: Cause, error: CacheError, count: int = 1) -> None:
        self.refused += count
        self.shed[cause] += count
        if self._episodes.begins(cause, time.monotonic()):
            log.warning(
                "shedding requests for an origin",
                namespace=self.namespace,
                cause=cause,
                reason=error.message,
            )


# Calls to a source that run as coroutines: counted, traced, and bounded in time.


T = TypeVar("T")

STOPPING = CacheError(Code.UNAVAILABLE, "the sidecar is stopping")


def timed_out(seconds: float) -> SourceError:
    message = f"the origin took longer than origin.timeout ({seconds:g}s)"
    return SourceError(Code.DEADLINE_EXCEEDED, message, is_outage=True)


async def call(
    request: Awaitable[T], seconds: float, stats: OriginStats, code_of_a_surprise: Code
) -> T:
    """Raises only SourceError."""
    stats.requests += 1
    with spans.tracer.span("origin", stats.namespace):
        try:
            async with asyncio.timeout(seconds):
                return await request
        except Exception as error:
            stats.failures += 1
            if isinstance(error, SourceError):
                raise
            if isinstance(error, TimeoutError):
                raise timed_out(seconds) from None
            raise surprise(error, code_of_a_surprise) from None


async def list_keys(source: Source, seconds: float, stats: OriginStats) -> AsyncIterator[list[str]]:
    deadline = asyncio.get_running_loop().time() + seconds
    stats.requests += 1
    try:
        async with aclosing(source.list_keys()) as pages:
            while True:
                async with asyncio.timeout_at(deadline):
                    # Pages that are already buffered must not hold up the loop.
                    await asyncio.sleep(0)
                    page = await anext(pages, None)
                if page is None:
                    return
                yield page
    except TimeoutError:
        stats.failures += 1
        message = f"the listing took longer than origin.listing_timeout ({seconds:g}s)"
        raise CacheError(Code.DEADLINE_EXCEEDED, message) from None
    except SourceError:
        stats.failures += 1
        raise


# The requests under way to an origin, each of which carries a batch of loads.


@dataclass(slots=True, eq=False)
class Request:
    loads: list[Load]
    began_at: float
    concurrency: int
    """How many requests were under way as it began, itself included."""
    abort: Abort | None = None
    """Set if it runs with no task."""


class Requests:
    def __init__(
        self,
        source: Source,
        timeout: float,
        stats: OriginStats,
        on_end: Callable[[Request, Results | SourceError], None],
    ) -> None:
        self.under_way: dict[Request, None] = {}
        """The oldest first."""
        self.last_began_at = NEVER
        self._source = source
        self._direct = source if isinstance(source, DirectSource) else None
        self._timeout = timeout
        self._stats = stats
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskGroup()
        self._alarm = Alarm(self._abort_overdue)

    def start(self, loads: list[Load], now: float) -> None:
        request = Request(loads, now, len(self.under_way) + 1)
        self.under_way[request] = None
        self.last_began_at = now
        for load in loads:
            load.has_begun = True
        first = loads[0]
        if self._direct is None or first.trace is not None or first.before_start is not None:
            # Other loads may share the trace, so the request's span goes in a copy.
            context = Context() if first.trace is None else first.trace.copy()
            context.run(self._tasks.spawn, self._run(request))
        else:
            self._stats.requests += 1
            request.abort = self._direct.start(first.key, partial(self._end_direct, request))
            self._alarm.set(now + self._timeout)

    async def close(self) -> None:
        self._alarm.cancel()
        requests = list(self.under_way)
        self.under_way.clear()
        for request in requests:
            if request.abort is not None:
                request.abort(None)
            for load in request.loads:
                load.on_end(load, STOPPING)
        await self._tasks.cancel()

    async def _run(self, request: Request) -> None:
        if lapsed := [load for load in request.loads if load.before_start is not None]:
            await asyncio.gather(*(_resume(load, request) for load in lapsed))
            request.began_at = self._loop.time()
        results: Results | SourceError = {}
        if keys := list({load.key: None for load in request.loads}):
            try:
                fetch = self._source.fetch(keys)
                results = await call(fetch, self._timeout, self._stats, Code.INTERNAL)
            except SourceError as error:
                # Its frames hold the reply's buffers, and would stay until the next collection.
                results = error.with_traceback(None)
        if self.under_way.pop(request, self) is None:
            self._on_end(request, results)

    def _end_direct(self, request: Request, result: Record | SourceError) -> None:
        del self.under_way[request]
        request.abort = None
        if isinstance(result, SourceError):
            self._stats.failures += 1
        self._on_end(request, {request.loads[0].key: result})

    def _abort_overdue(self) -> None:
        now = self._loop.time()
        for request in list(self.under_way):
            if request.abort is None:
                continue
            if now < request.began_at + self._timeout:
                self._alarm.set(request.began_at + self._timeout)
                return
            request.abort(timed_out(self._timeout))


async def _resume(load: Load, request: Request) -> None:
    before_start, load.before_start = load.before_start, None
    for check in (before_start, load.recheck):
        if check is not None and not await check():
            request.loads.remove(load)
            return
