"""Write-behind: a Set is acknowledged once it is queued in Redis, and delivered later.

`QueuedOrigin` queues it, `Deliverer` takes it to the origin, and `Invalidator` ends its copies.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import structlog

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import (
    RENEWALS_PER_LEASE,
    Fleet,
    Invalidation,
    Load,
    Unavailable,
    Written,
)
from pannier_sidecar.fleet.redis.connection import Backoff
from pannier_sidecar.fleet.write_queue.format import Unreadable, decode
from pannier_sidecar.fleet.write_queue.queue import BATCH_BYTES, Claim, Depth, Outcome, WriteQueue
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.layered import LayeredOrigin
from pannier_sidecar.tasks import TaskGroup, Wakeup

log = structlog.get_logger()

# How soon a sidecar notices retries that are due, and work that another has left.
POLL_EVERY = 0.25
# A sidecar may have as little as 2 s to stop. What is cut short waits for its claim to lapse.
STOP_PATIENCE = 1.0
OUTCOMES: dict[Code, Outcome] = {
    Code.INVALID_ARGUMENT: "refused",
    Code.FAILED_PRECONDITION: "refused",
    Code.DEADLINE_EXCEEDED: "timed out",
}


# The origin as the cache sees it: writes go to the queue, and reads ask the queue first.
#
# The order of a read matters. With the origin first:
#
# 1. A read finds v1 at the origin.
# 2. A delivery writes v2 there, and takes it out of the queue.
# 3. The read finds nothing queued, and returns v1.
#
# With the queue first, a write that is no longer there has already reached the origin.


class QueuedOrigin(LayeredOrigin):
    def __init__(self, queue: WriteQueue, origin: Gateway, on_queued: Callable[[], None]) -> None:
        super().__init__(origin)
        self._check_key = origin.check_key
        self._queue = queue
        self._on_queued = on_queued

    async def write(self, key: str, record: Record) -> Written:
        self._check_key(key)
        await self._queue.add(key, record)
        self._on_queued()
        return Written(0, None)

    async def list_keys(self) -> AsyncIterator[list[str]]:
        async for page in self._queue.pending_keys():
            yield page
        async for page in self._origin.list_keys():
            yield page

    async def _read_layer(self, load: Load) -> Record | None:
        return await self._queue.pending(load.key)


# Every sidecar takes batches from the queue to the origin, each under its own claim.
#
# A claim keeps two deliveries of one key apart, but it cannot call back a request:
#
# 1. A sends v1. The request times out, or A freezes and its claim lapses.
# 2. B delivers v2.
# 3. v1 takes effect.
#
# So after step 1 the key is in doubt for `settle_time`. Until then v2 stays in the queue and
# answers reads, and then it is delivered once more. If A thaws even later, its report queues v2
# again.


class Deliverer:
    def __init__(self, queue: WriteQueue, origin: Gateway, on_reported: Callable[[], None]) -> None:
        self.outcomes = Counter[Outcome]()
        self._queue = queue
        self._settings = queue.settings
        self._origin = origin
        self._on_reported = on_reported
        self._wakeup = Wakeup()
        self.wake = self._wakeup.set
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskGroup()
        self._is_stalled = False

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            # A batch outlives this worker's cancellation, so that its outcome is still reported.
            was_full = await asyncio.shield(self._tasks.start(self._deliver_batch()))
            if self._is_stalled:
                await asyncio.sleep(backoff.pause())
                continue
            backoff.reset()
            if not was_full:
                await self._wakeup.sleep(POLL_EVERY)
                await asyncio.sleep(self._settings.batch_window)

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._tasks.wait(), STOP_PATIENCE)
        await self._tasks.cancel()

    async def _deliver_batch(self) -> bool:
        """Claims, writes and reports one batch. Returns whether it was full."""
        claimed_at = self._loop.time()
        try:
            claim = await self._queue.claim()
        except Unavailable:
            return False
        if not claim.writes:
            return False
        records: dict[str, Record] = {}
        outcomes: dict[str, tuple[Outcome, str]] = {}
        for key, write in claim.writes.items():
            try:
                records[key] = decode(write.data)
            except Unreadable as error:
                outcomes[key] = "unreadable", error.message
        for key, result in (await self._write(claim, claimed_at, records)).items():
            if isinstance(result, CacheError):
                outcomes[key] = OUTCOMES.get(result.code, "failed"), result.message
            else:
                outcomes[key] = "delivered", ""
        await self._report(claim, outcomes)
        self._count(outcomes)
        size = sum(len(write.data) for write in claim.writes.values())
        return len(claim.writes) == self._settings.batch_keys or size >= BATCH_BYTES

    async def _write(
        self, claim: Claim, claimed_at: float, records: dict[str, Record]
    ) -> dict[str, Written | CacheError]:
        """Writes the records to the origin, but sends nothing once the claim may have lapsed."""
        ends_at = claimed_at + self._settings.claim_ttl
        if self._loop.time() < ends_at:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(ends_at) as deadline:
                    renewing = self._tasks.start(self._renew(claim, deadline))
                    try:
                        return await self._origin.write_many(records)
                    finally:
                        renewing.cancel()
        return dict.fromkeys(records, CacheError(Code.DEADLINE_EXCEEDED, "the claim lapsed"))

    async def _renew(self, claim: Claim, deadline: asyncio.Timeout) -> None:
        ttl = self._settings.claim_ttl
        while True:
            await asyncio.sleep(ttl / RENEWALS_PER_LEASE)
            asked_at = self._loop.time()
            with suppress(Unavailable):
                is_held = await self._queue.renew(claim)
                if not deadline.expired():
                    deadline.reschedule(asked_at + ttl if is_held else asked_at)

    async def _report(self, claim: Claim, outcomes: dict[str, tuple[Outcome, str]]) -> None:
        """Tells the queue the outcomes, however long it takes: only that repairs a late write."""
        backoff = Backoff()
        while True:
            with suppress(Unavailable):
                if dead_letters := await self._queue.report(claim, outcomes):
                    namespace = self._queue.namespace
                    log.error("writes became dead letters", namespace=namespace, count=dead_letters)
                self._on_reported()
                return
            await asyncio.sleep(backoff.pause())

    def _count(self, outcomes: dict[str, tuple[Outcome, str]]) -> None:
        self.outcomes.update(outcome for outcome, _ in outcomes.values())
        was_stalled, reasons = self._is_stalled, dict(outcomes.values())
        self._is_stalled = reasons.keys().isdisjoint(("delivered", "refused"))
        if self._is_stalled and not was_stalled:
            reason = "; ".join(reasons.values())
            log.warning("cannot deliver writes", namespace=self._queue.namespace, reason=reason)


# The workers beside delivery: invalidating what left the queue, and measuring the queue.


class Invalidator:
    """Invalidates each key whose write has left the queue.

    The cached copy of that write lacks the origin's version and tags, and the origin may have
    refused it. The queue itself lists such keys, so none is lost when a sidecar dies.
    """

    def __init__(self, queue: WriteQueue, fleet: Fleet) -> None:
        self._queue = queue
        self._fleet = fleet
        self._wakeup = Wakeup()
        self.wake = self._wakeup.set

    async def run(self) -> None:
        while True:
            await self._wakeup.sleep(POLL_EVERY)
            with suppress(Unavailable):
                while await self._invalidate_some():
                    pass

    async def _invalidate_some(self) -> bool:
        ticket, keys = await self._queue.take_changed()
        if keys:
            await self._fleet.invalidate(Invalidation(self._queue.namespace, keys, source="set"))
            await self._queue.clear_changed(ticket, keys)
        return bool(keys)


class Gauges:
    def __init__(self, queue: WriteQueue) -> None:
        self.depth = Depth()
        self.is_current = False
        self._queue = queue

    async def run(self) -> None:
        while True:
            try:
                self.depth, self.is_current = await self._queue.measure(), True
            except Unavailable:
                self.is_current = False
            await asyncio.sleep(POLL_EVERY)
