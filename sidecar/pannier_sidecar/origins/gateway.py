"""An origin behind its protection: a queue, batches, limits, a timeout and a breaker.

`submit` only queues. `_dispatch` runs at most once per turn of the loop and turns what is queued
into requests, so the misses of one turn share a batch, as do all that the limits hold back.
A write takes the same way as a load. But it bypasses the breaker, so that an origin that fails only
writes is still read.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any, Final, cast

import structlog

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.model import NEVER, CacheError, Code, Record
from pannier_sidecar.cache.ports import Load, OnPage, SharedRate, Written
from pannier_sidecar.config.origin_settings import (
    BatchingOriginSettings,
    CommonOriginSettings,
    HttpOriginSettings,
)
from pannier_sidecar.config.templates import KeyTemplate
from pannier_sidecar.episodes import Episodes
from pannier_sidecar.origins.breaker import Breaker
from pannier_sidecar.origins.origin_queue import Cause, Line, OriginQueue, Put, WriteCall, first_of
from pannier_sidecar.origins.pacing import ALL_KEYS, Alarm, ConcurrencyLimit, Pushback, Throttle
from pannier_sidecar.origins.source import Abort, DirectSource, Source, SourceError, surprise
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

# The rest of the slots stay free, so that a live read need not wait behind a prewarm or writes.
_BACKGROUND_SHARE: Final = 0.75
_STOPPING: Final = CacheError(Code.UNAVAILABLE, "the sidecar is stopping")
_REASONS: dict[Cause, str] = {
    "queue_full": "origin.max_queued ({0.max_queued}) keys wait for the origin",
    "queue_timeout": "the origin has no room within origin.queue_timeout ({0.queue_timeout:g}s)",
    "deadline": "the origin is too busy to answer before the call's deadline",
    "overload": "the origin is overloaded: misses keep arriving faster than it answers them",
    "retry_after": "the origin has asked to be tried later",
}


class Request:
    """A batch of loads or of writes, on its way to the origin."""

    def __init__(
        self, loads: list[Load], is_write: bool, began_at: float, concurrency: int
    ) -> None:
        self.loads = loads
        self.is_write = is_write
        self.began_at = began_at
        self.concurrency = concurrency
        """How many requests of its kind were under way as it began, itself included."""
        self.task: asyncio.Task[Any] | None = None
        self.abort: Abort | None = None
        """Set if it runs with no task."""


class Gateway:
    def __init__(
        self,
        namespace: str,
        source: Source,
        settings: CommonOriginSettings,
        template: KeyTemplate,
        fleet_rate: SharedRate | None,
    ) -> None:
        self.requests = 0
        """Requests sent to the origin."""
        self.failures = 0
        """Requests that failed as a whole."""
        self.shed = Counter[Cause]()
        """Loads and writes that were kept from the origin, by cause."""
        self._namespace = namespace
        self._source = source
        self._direct = source if isinstance(source, DirectSource) else None
        self._settings = settings
        self._template = template
        self._url_path = settings.url_path if isinstance(settings, HttpOriginSettings) else None
        self._checks_keys = template.has_parts or self._url_path is not None
        self._loop = asyncio.get_running_loop()
        self._queue = OriginQueue(settings, self._shed)
        self._reading: dict[Request, None] = {}
        """The requests under way that load, the oldest first."""
        self._writing: dict[Request, None] = {}
        self._tasks = TaskGroup()
        self._limit = ConcurrencyLimit(settings.max_concurrency)
        self._throttle = Throttle(settings.max_rate, fleet_rate, self._dispatch_soon)
        self._breaker = Breaker(namespace, settings.breaker)
        self._pushback = Pushback()
        self._episodes = Episodes()
        self._alarm = Alarm(self._dispatch_soon)
        self._timeout_alarm = Alarm(self._abort_overdue)
        self._batch_window = (
            settings.batch_window if isinstance(settings, BatchingOriginSettings) else 0.0
        )
        self._pauses: set[asyncio.Future[Any]] = set()
        self._last_began_at = self._last_end_at = NEVER
        self._will_dispatch = False
        self._is_closed = False

    @property
    def in_flight(self) -> int:
        return len(self._reading) + len(self._writing)

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._queue.writes)

    @property
    def refused(self) -> int:
        return self.shed.total()

    @property
    def concurrency_limit(self) -> int:
        return self._limit.value

    @property
    def breaker_open(self) -> bool:
        return self._breaker.is_open

    def submit(self, loads: Sequence[Load]) -> None:
        now = self._loop.time()
        takes_any_key = not (self._is_closed or now < self._pushback.any_until or self._checks_keys)
        loads = [load for load in loads if (takes_any_key and load.key) or self._screen(load, now)]
        self._queue.add(loads, now)
        self._dispatch_soon()

    def promote(self, load: Load) -> None:
        self._queue.promote(load, self._loop.time())
        self._dispatch_soon()

    def withdraw(self, load: Load) -> bool:
        return self._queue.discard(load)

    def pause_until(self, done: asyncio.Future[Any]) -> None:
        self._pauses.add(done)
        done.add_done_callback(self._pauses.discard)
        done.add_done_callback(lambda _: self._dispatch_soon())

    def check_key(self, key: str) -> None:
        """Raises the CacheError that a load or a write of the key would end in, unsent."""
        if (error := self._key_objection(key)) is not None:
            raise error

    async def write(self, key: str, record: Record) -> Written:
        result = (await self.write_many({key: record}))[key]
        if isinstance(result, CacheError):
            raise CacheError(result.code, result.message)
        return result

    async def write_many(self, records: Mapping[str, Record]) -> dict[str, Written | CacheError]:
        """Returns a result for every key. See `Source.store` for the codes."""
        settings = self._settings
        if not settings.is_writable:
            read_only = CacheError(Code.FAILED_PRECONDITION, "the origin is read-only")
            return {key: self._objection(key) or read_only for key in records}
        call = WriteCall(records, self.submit, settings.breaker.failures)
        keys_for_all_slots = self._background_slots() * self._source.write_batch_keys
        call.submit_next(min(keys_for_all_slots, settings.max_queued))
        try:
            await call.ended.wait()
        except asyncio.CancelledError:
            call.unsent.clear()
            for put in call.submitted:
                self._queue.discard(put)
            for request in [each for each in self._writing if each.loads[0] in call.submitted]:
                self._give_up(request)
            raise
        return call.results

    async def list_keys(self, on_page: OnPage) -> None:
        seconds = self._settings.listing_timeout
        self.requests += 1
        try:
            async with asyncio.timeout(seconds):
                await self._source.list_keys(on_page)
        except TimeoutError:
            self.failures += 1
            message = f"the listing took longer than origin.listing_timeout ({seconds:g}s)"
            raise CacheError(Code.DEADLINE_EXCEEDED, message) from None
        except SourceError:
            self.failures += 1
            raise

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._alarm.cancel()
        self._timeout_alarm.cancel()
        _fail([*self._queue.take_all(), *self._queue.writes], _STOPPING)
        self._queue.writes.clear()
        for request in [*self._reading, *self._writing]:
            self._give_up(request)
            _fail(request.loads, _STOPPING)
        await self._tasks.wait()
        await self._throttle.close()
        await self._source.close()

    # What may queue.

    def _screen(self, load: Load, now: float) -> bool:
        """Returns whether a load may queue, and ends one that may not."""
        if (error := self._objection(load.key)) is not None:
            self._loop.call_soon(load.on_end, load, error)
        elif self._pushback.holds(load.key, isinstance(load, Put), now):
            self._shed([load], "retry_after")
        else:
            return True
        return False

    def _objection(self, key: str) -> CacheError | None:
        return _STOPPING if self._is_closed else self._key_objection(key)

    def _key_objection(self, key: str) -> CacheError | None:
        if (parts := self._template.parts(key)) is None:
            message = f"the key does not fit its namespace's template, {self._template.template}"
            return CacheError(Code.INVALID_ARGUMENT, message)
        if self._url_path is not None and (objection := self._url_path.objection(parts)):
            return CacheError(Code.INVALID_ARGUMENT, objection)
        return None

    def _shed(self, loads: Sequence[Load], cause: Cause) -> None:
        if cause == "breaker":
            error = self._breaker.refusal()
        else:
            error = CacheError(Code.RESOURCE_EXHAUSTED, _REASONS[cause].format(self._settings))
        self.shed[cause] += len(loads)
        if self._episodes.begins(cause, monotonic()):
            log.warning(
                "shedding requests for an origin",
                namespace=self._namespace,
                cause=cause,
                reason=error.message,
            )
        self._loop.call_soon(_fail, loads, error)

    # What goes next.

    def _dispatch_soon(self) -> None:
        if not self._will_dispatch:
            self._will_dispatch = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._will_dispatch = False
        if self._is_closed:
            return
        queue, now = self._queue, self._loop.time()
        if self._pushback.holds(ALL_KEYS, False, now) and queue:
            self._shed(queue.take_all(), "retry_after")
        self._send_writes(now)
        if self._breaker.is_open:
            self._probe_or_shed(now)
        else:
            self._send_from(queue.live, self._limit.value, now)
        self._send_writes(now)
        if queue.background and not queue.live and not self._breaker.is_open:
            self._send_from(queue.background, self._background_slots(), now)
        self._alarm.set(queue.trim(now, self._measure))

    def _background_slots(self) -> int:
        return max(1, int(self._limit.value * _BACKGROUND_SHARE))

    def _send_writes(self, now: float) -> None:
        """Lets writes go, in order of arrival with live loads. They never fill every slot."""
        writes, live = self._queue.writes, self._queue.live
        while (
            writes
            and len(self._writing) < self._background_slots()
            and self.in_flight < self._limit.value
            and not (live and first_of(live).queued_at < first_of(writes).queued_at)
            and self._throttle.take(now)
        ):
            batch = self._queue.take_writes(self._source.write_batch_keys)
            # The origin may have pushed back while they waited.
            if batch := [put for put in batch if self._screen(put, now)]:
                self._start(batch, now)

    def _send_from(self, line: Line, slots: int, now: float) -> None:
        queue = self._queue
        for _ in range(0 if self._pauses else slots - self.in_flight):
            if (first := queue.next_in(line, now)) is None:
                return
            size = min(self._source.batch_keys, first.max_batch_keys)
            if len(line) < size and self._reading:
                gathered_at = self._last_began_at + self._batch_window
                if now < gathered_at:
                    queue.is_gathering = True
                    self._alarm.set(gathered_at)
                    return
            if not self._throttle.take(now):
                return
            self._start(queue.take(line, size), now)

    def _probe_or_shed(self, now: float) -> None:
        queue, breaker = self._queue, self._breaker
        if not queue:
            return
        if now >= breaker.wait_until:
            if self.in_flight >= self._limit.value:
                self._shed(queue.take_all(), "breaker")
            elif (probe := breaker.choose_probe(queue, now)) is None:
                if refused := breaker.choose_refused(queue, now):
                    for load in refused:
                        queue.discard(load)
                    self._shed(refused, "breaker")
            elif self._throttle.take(now):
                queue.discard(probe)
                breaker.probe_began(probe.key, now)
                self._start([probe], now)
            else:
                return
        if queue:
            queue.is_gathering = True
            self._alarm.set(breaker.wait_until)

    def _measure(self, now: float) -> tuple[int, float]:
        """The keys under way, and the seconds that a reply takes."""
        under_way, latency = self._reading, self._limit.latency
        if len(under_way) >= self._limit.value:
            # Before a slow origin's first reply, its silence is all that there is to go by.
            latency = max(latency, now - max(next(iter(under_way)).began_at, self._last_end_at))
        return sum(len(request.loads) for request in under_way), latency

    # A request, from its start to its end.

    def _start(self, loads: list[Load], now: float) -> None:
        first = loads[0]
        is_write = isinstance(first, Put)
        under_way = self._writing if is_write else self._reading
        request = Request(loads, is_write, now, len(under_way) + 1)
        under_way[request] = None
        if not is_write:
            self._last_began_at = now
        for load in loads:
            load.has_begun = True
        # A write always has a trace, so it gets a task.
        if self._direct is None or first.trace is not None or first.before_start is not None:
            # Other loads may share the trace, so the request's span goes in a copy.
            context = Context() if first.trace is None else first.trace.copy()
            context.run(self._tasks.spawn, self._run(request))
        else:
            self.requests += 1
            request.abort = self._direct.start(first.key, partial(self._end_direct, request))
            self._timeout_alarm.set(now + self._settings.timeout)

    async def _run(self, request: Request) -> None:
        if request not in self._reading and request not in self._writing:
            return  # It was given up before this task began.
        request.task = asyncio.current_task()
        if lapsed := [load for load in request.loads if load.before_start is not None]:
            await asyncio.gather(*[_resume(load, request) for load in lapsed])
            request.began_at = self._loop.time()
        try:
            results = await self._call(request) if request.loads else {}
        except SourceError as error:
            # Its frames hold the reply's buffers, and would stay until the next collection.
            self._end(request, error.with_traceback(None))
        except asyncio.CancelledError as cancellation:
            # A request that was given up has ended already, but a library may cancel by itself.
            self._end(request, surprise(cancellation, Code.UNAVAILABLE))
            raise
        else:
            self._end(request, results)

    async def _call(self, request: Request) -> Mapping[str, Any]:
        """Asks the source, within a span and the timeout. Raises only SourceError."""
        self.requests += 1
        with spans.tracer.span("origin", self._namespace):
            try:
                async with asyncio.timeout(self._settings.timeout):
                    if request.is_write:
                        puts = cast(list[Put], request.loads)
                        return await self._source.store({put.key: put.record for put in puts})
                    keys = list({load.key: None for load in request.loads})
                    return await self._source.fetch(keys)
            except SourceError:
                raise
            except TimeoutError:
                raise self._timed_out() from None
            except Exception as error:
                code = Code.UNAVAILABLE if request.is_write else Code.INTERNAL
                raise surprise(error, code) from None

    def _timed_out(self) -> SourceError:
        message = f"the origin took longer than origin.timeout ({self._settings.timeout:g}s)"
        return SourceError(Code.DEADLINE_EXCEEDED, message, is_outage=True)

    def _abort_overdue(self) -> None:
        """Times out the requests that run with no task."""
        now, timeout = self._loop.time(), self._settings.timeout
        for request in list(self._reading):
            if request.abort is None:
                continue
            if now < request.began_at + timeout:
                self._timeout_alarm.set(request.began_at + timeout)
                return
            request.abort(self._timed_out())

    def _give_up(self, request: Request) -> None:
        """Stops a request, and tells its loads nothing."""
        if request.abort is not None:
            request.abort(None)
        if request.task is not None:
            request.task.cancel()
        self._free_slot(request)

    def _free_slot(self, request: Request) -> bool:
        """Returns whether the request still held one."""
        request.task = request.abort = None  # They refer back to it.
        self._dispatch_soon()
        return (self._writing if request.is_write else self._reading).pop(request, self) is None

    def _end_direct(self, request: Request, result: Record | SourceError) -> None:
        key = request.loads[0].key
        self._end(request, result if isinstance(result, SourceError) else {key: result})

    def _end(self, request: Request, results: Mapping[str, Any] | SourceError) -> None:
        """Takes a result for each key, or the error of the whole request."""
        if not self._free_slot(request):
            return
        loads, now = request.loads, self._loop.time()
        if not request.is_write:
            self._last_end_at = now
        if not loads:
            return
        if isinstance(put := loads[0], Put):
            # Waiting behind its own caller's writes does not count against `queue_timeout`.
            for each in put.call.submitted:
                each.queued_at = now
        may_split = False
        if isinstance(results, SourceError):
            self.failures += 1
            # A write that is refused counts against its record, so the one at fault must be found.
            may_split = results.may_split and (request.is_write or not results.retry_after)
            results = dict.fromkeys([load.key for load in loads], results)
        self._pushback.observe(results, request.is_write, now)
        if may_split and len(results) > 1:
            self._split(loads)
            return
        if not request.is_write:
            first = loads[0]
            if not isinstance(results[first.key], SourceError):
                patience = min(self._settings.timeout, first.deadline - first.queued_at)
                self._limit.observe(request.began_at, now, request.concurrency, patience)
            self._breaker.observe(results, now)
        for load in loads:
            load.on_end(load, results[load.key])

    def _split(self, loads: list[Load]) -> None:
        """Queues a failed batch again in halves, which ends with the key at fault alone."""
        for load in reversed(loads):
            load.has_begun = False
            load.max_batch_keys = (len(loads) + 1) // 2
            self._queue.put_back(load)


def _fail(loads: Sequence[Load], error: CacheError) -> None:
    for load in loads:
        load.on_end(load, error)


async def _resume(load: Load, request: Request) -> None:
    before_start, load.before_start = load.before_start, None
    for check in (before_start, load.recheck):
        if check is not None and not await check():
            request.loads.remove(load)
            return
