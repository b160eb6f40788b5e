"""An origin behind its protection: a queue, batches, limits, a timeout and a breaker.

`submit` only queues. `_dispatch` runs at most once per turn of the loop and turns what is queued
into requests, so the misses of one turn share a batch, as do all that the limits hold back.
Writes share the queue and the limits. They bypass the breaker, and their pushback holds back only
writes, so that an origin that fails only writes is still read.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pannier_sidecar.cache.model import NEVER, CacheError, Code, Record
from pannier_sidecar.cache.ports import Load, SharedRate, Written
from pannier_sidecar.config.origin_settings import BatchingOriginSettings, CommonOriginSettings
from pannier_sidecar.config.templates import KeyTemplate
from pannier_sidecar.origins.breaker import Breaker
from pannier_sidecar.origins.origin_calls import (
    STOPPING,
    Cause,
    OriginStats,
    Request,
    Requests,
    call,
    list_keys,
    refusal,
)
from pannier_sidecar.origins.origin_queue import Line, OriginQueue, Waiter, WriteTurn, first_of
from pannier_sidecar.origins.pacing import Alarm, ConcurrencyLimit, Pushback, Throttle
from pannier_sidecar.origins.source import Results, Source, SourceError, Versions, WritableSource

# The rest of the slots stay free, so that a live read need not wait behind a prewarm or writes.
_BACKGROUND_SHARE = 0.75
# Well within the 4 MiB that a stock gRPC server accepts.
_BATCH_BYTES = 1024 * 1024

Batch = dict[str, Record]
Send = Callable[[Batch], Awaitable[Versions]]


class Gateway(OriginStats):
    def __init__(
        self,
        namespace: str,
        source: Source,
        settings: CommonOriginSettings,
        template: KeyTemplate,
        fleet_rate: SharedRate | None,
    ) -> None:
        super().__init__(namespace)
        self._source = source
        self._settings = settings
        self._template = template
        self._url_path = settings.url_path
        self._checks_keys = template.has_parts or self._url_path is not None
        self._loop = asyncio.get_running_loop()
        self._queue = OriginQueue(settings, self._shed)
        self._requests = Requests(source, settings.timeout, self, self._end)
        self._writing: set[WriteTurn] = set()
        """The writes that have left the queue, and hold a slot."""
        self._limit = ConcurrencyLimit(settings.max_concurrency)
        self._throttle = Throttle(settings.max_rate, fleet_rate, self._dispatch_soon)
        self._breaker = Breaker(namespace, settings.breaker)
        self._pushback = Pushback()
        self._write_pushback = Pushback()
        self._alarm = Alarm(self._dispatch_soon)
        self._batch_window = (
            settings.batch_window if isinstance(settings, BatchingOriginSettings) else 0.0
        )
        self._pauses: set[asyncio.Future[Any]] = set()
        self._last_end_at = NEVER
        self._will_dispatch = False
        self._is_closed = False

    @property
    def in_flight(self) -> int:
        return len(self._requests.under_way) + len(self._writing)

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._queue.writes)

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
        """Returns a result for every key. See `WritableSource.store` for the codes."""
        objections = {key: error for key in records if (error := self._objection(key))}
        others = {key: record for key, record in records.items() if key not in objections}
        source = self._source
        if not (self._settings.is_writable and isinstance(source, WritableSource)):
            read_only = CacheError(Code.FAILED_PRECONDITION, "the origin is read-only")
            return {key: objections.get(key, read_only) for key in records}
        send, max_timeouts = partial(self._store, source), self._settings.breaker.failures
        batches = WriteBatches(others, source.write_batch_keys, send, max_timeouts)
        return await batches.run(self._background_slots()) | objections

    def list_keys(self) -> AsyncIterator[list[str]]:
        return list_keys(self._source, self._settings.listing_timeout, self)

    async def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._alarm.cancel()
        _fail([*self._queue.take_all(), *self._queue.writes], STOPPING)
        self._queue.writes.clear()
        await self._requests.close()
        await self._throttle.close()
        await self._source.close()

    async def _store(self, source: WritableSource, batch: Batch) -> Versions:
        """Waits for a turn in the queue, and then writes the batch in one request."""
        if self._is_closed:
            raise CacheError(STOPPING.code, STOPPING.message)
        turn, pushback = WriteTurn(self._loop.time()), self._write_pushback
        self._queue.add_write(turn)
        self._dispatch_soon()
        try:
            if (refused := await turn.outcome) is not None:
                raise CacheError(refused.code, refused.message)
            if any(pushback.holds(key, self._loop.time()) for key in batch):
                raise self._count_refusal("retry_after", 1)
            store = source.store(batch)
            results = await call(store, self._settings.timeout, self, Code.UNAVAILABLE)
        except SourceError as error:
            pushback.observe(dict.fromkeys(batch, error), self._loop.time())
            raise
        finally:
            self._queue.writes.pop(turn, None)
            self._writing.discard(turn)
            self._dispatch_soon()
        pushback.observe(results, self._loop.time())
        return results

    def _screen(self, load: Load, now: float) -> bool:
        """Returns whether a load may queue, and ends one that may not."""
        if (error := self._objection(load.key)) is not None:
            self._loop.call_soon(load.on_end, load, error)
        elif self._pushback.holds(load.key, now):
            self._shed([load], "retry_after")
        else:
            return True
        return False

    def _objection(self, key: str) -> CacheError | None:
        return STOPPING if self._is_closed else self._key_objection(key)

    def _key_objection(self, key: str) -> CacheError | None:
        if (parts := self._template.parts(key)) is None:
            message = f"the key does not fit its namespace's template, {self._template.template}"
            return CacheError(Code.INVALID_ARGUMENT, message)
        if self._url_path is not None and (objection := self._url_path.objection(parts)):
            return CacheError(Code.INVALID_ARGUMENT, objection)
        return None

    def _shed(self, waiters: Sequence[Waiter], cause: Cause) -> None:
        self._loop.call_soon(_fail, waiters, self._count_refusal(cause, len(waiters)))

    def _count_refusal(self, cause: Cause, count: int) -> CacheError:
        error = self._breaker.refusal() if cause == "breaker" else refusal(cause, self._settings)
        self.count_shed(cause, error, count)
        return error

    def _dispatch_soon(self) -> None:
        if not self._will_dispatch:
            self._will_dispatch = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._will_dispatch = False
        if self._is_closed:
            return
        queue, now = self._queue, self._loop.time()
        if now < self._pushback.all_until and queue:
            self._shed(queue.take_all(), "retry_after")
        self._grant_writes(now)
        if self._breaker.is_open:
            self._probe_or_shed(now)
        else:
            self._send_from(queue.live, self._limit.value, now)
        self._grant_writes(now)
        if queue.background and not queue.live and not self._breaker.is_open:
            self._send_from(queue.background, self._background_slots(), now)
        self._alarm.set(queue.trim(now, self._measure))

    def _background_slots(self) -> int:
        return max(1, int(self._limit.value * _BACKGROUND_SHARE))

    def _grant_writes(self, now: float) -> None:
        """Lets writes go, in order of arrival with live loads. They never fill every slot."""
        writes, live = self._queue.writes, self._queue.live
        while (
            writes
            and len(self._writing) < self._background_slots()
            and self.in_flight < self._limit.value
            and not (live and first_of(live).queued_at < first_of(writes).queued_at)
            and self._throttle.take(now)
        ):
            turn, _ = writes.popitem(last=False)
            self._writing.add(turn)
            turn.end(None)

    def _send_from(self, line: Line, slots: int, now: float) -> None:
        queue, requests = self._queue, self._requests
        for _ in range(0 if self._pauses else slots - self.in_flight):
            if (first := queue.next_in(line, now)) is None:
                return
            size = min(self._source.batch_keys, first.max_batch_keys)
            if len(line) < size and requests.under_way:
                gathered_at = requests.last_began_at + self._batch_window
                if now < gathered_at:
                    queue.is_gathering = True
                    self._alarm.set(gathered_at)
                    return
            if not self._throttle.take(now):
                return
            requests.start(queue.take(line, size), now)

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
                self._requests.start([probe], now)
            else:
                return
        if queue:
            queue.is_gathering = True
            self._alarm.set(breaker.wait_until)

    def _measure(self, now: float) -> tuple[int, float]:
        """The keys under way, and the seconds that a reply takes."""
        under_way, latency = self._requests.under_way, self._limit.latency
        if len(under_way) >= self._limit.value:
            # Before a slow origin's first reply, its silence is all that there is to go by.
            latency = max(latency, now - max(next(iter(under_way)).began_at, self._last_end_at))
        return sum(len(request.loads) for request in under_way), latency

    def _end(self, request: Request, results: Results | SourceError) -> None:
        loads, now = request.loads, self._loop.time()
        self._last_end_at = now
        self._dispatch_soon()
        if not loads:
            return
        if isinstance(results, SourceError):
            error, results = results, dict.fromkeys((load.key for load in loads), results)
            if error.may_split and not error.retry_after and len(results) > 1:
                self._split(loads)
                return
        first = loads[0]
        if not isinstance(results[first.key], SourceError):
            patience = min(self._settings.timeout, first.deadline - first.queued_at)
            self._limit.observe(request.began_at, now, request.concurrency, patience)
        self._breaker.observe(results, now)
        self._pushback.observe(results, now)
        for load in loads:
            load.on_end(load, results[load.key])

    def _split(self, loads: list[Load]) -> None:
        """Queues a failed batch again in halves, which ends with the key at fault alone."""
        for load in reversed(loads):
            load.has_begun = False
            load.max_batch_keys = (len(loads) + 1) // 2
            self._queue.put_back(load)


def _fail(waiters: Sequence[Waiter], error: CacheError) -> None:
    for waiter in waiters:
        if isinstance(waiter, Load):
            waiter.on_end(waiter, error)
        else:
            waiter.end(error)


class WriteBatches:
    """Writes many records. A batch that one record may have spoiled is sent again in halves.

    Only a few batches are in the queue at a time, so that a read never waits behind a backlog.
    """

    def __init__(self, records: Batch, batch_keys: int, send: Send, max_timeouts: int) -> None:
        self._batches = deque(_batches(records, batch_keys))
        self._send = send
        self._max_timeouts = max_timeouts
        self._timeouts_in_a_row = 0
        self._results: dict[str, Written | CacheError] = {}

    async def run(self, concurrency: int) -> dict[str, Written | CacheError]:
        if len(self._batches) > 1:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, len(self._batches))):
                    workers.create_task(self._work())
        else:
            await self._work()
        return self._results

    async def _work(self) -> None:
        while self._batches:
            batch = self._batches.popleft()
            try:
                self._results.update(await self._send_unless_silent(batch))
            except CacheError as error:
                if isinstance(error, SourceError) and error.may_split and len(batch) > 1:
                    self._batches.extend(_batches(batch, (len(batch) + 1) // 2))
                else:
                    self._results.update(dict.fromkeys(batch, error))

    async def _send_unless_silent(self, batch: Batch) -> Versions:
        if self._timeouts_in_a_row >= self._max_timeouts:
            raise CacheError(Code.UNAVAILABLE, "not sent: the origin has stopped answering")
        try:
            versions = await self._send(batch)
        except CacheError as error:
            self._timeouts_in_a_row += error.code is Code.DEADLINE_EXCEEDED
            raise
        self._timeouts_in_a_row = 0
        return versions


def _batches(records: Mapping[str, Record], max_keys: int) -> Iterator[Batch]:
    batch: Batch = {}
    batch_bytes = 0
    for key, record in records.items():
        size = len(key) + len(record.value or b"") + sum(map(len, record.tags))
        if batch and (len(batch) == max_keys or batch_bytes + size > _BATCH_BYTES):
            yield batch
            batch, batch_bytes = {}, 0
        batch[key] = record
        batch_bytes += size
    if batch:
        yield batch
