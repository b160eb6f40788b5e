"""Write-behind: a Set is acknowledged once it is queued in Redis, and delivered later.

`QueuedOrigin` queues it. `Deliverer` takes it to the origin, and then ends its copies.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import structlog

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import (
    RENEWALS_PER_LEASE,
    Fleet,
    Invalidation,
    Load,
    OnPage,
    Unavailable,
    Written,
)
from pannier_sidecar.fleet.redis.connection import Backoff
from pannier_sidecar.fleet.write_queue.format import Unreadable, decode
from pannier_sidecar.fleet.write_queue.queue import BATCH_BYTES, Claim, Depth, Outcome, WriteQueue
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.layered import LayeredOrigin
from pannier_sidecar.tasks import TaskGroup, Wakeup, wait_at_most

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
    def __init__(self, queue: WriteQueue, origin: Gateway, has_writes: Wakeup) -> None:
        super().__init__(origin)
        self._check_key = origin.check_key
        self._queue = queue
        self._has_writes = has_writes

    async def write(self, key: str, record: Record) -> Written:
        self._check_key(key)
        await self._queue.add(key, record)
        self._has_writes.set()
        return Written(0, None)

    async def list_keys(self, on_page: OnPage) -> None:
        async for page in self._queue.pending_keys():
            await on_page(page)
        await self._origin.list_keys(on_page)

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
    def __init__(self, queue: WriteQueue, origin: Gateway, fleet: Fleet) -> None:
        self.has_writes = Wakeup()
        self._has_reported = Wakeup()
        self._queue = queue
        self._settings = queue.settings
        self._origin = origin
        self._fleet = fleet
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskGroup()
        self._is_stalled = False
        self._outcomes = Counter[Outcome]()
        self._depth = Depth()
        self._is_measured = False

    async def deliver(self) -> None:
        backoff = Backoff()
        while True:
            # A batch outlives this worker's cancellation, so that its outcome is still reported.
            was_full = await asyncio.shield(self._tasks.start(self._deliver_batch()))
            if self._is_stalled:
                await asyncio.sleep(backoff.pause())
                continue
            backoff.reset()
            if not was_full:
                await self.has_writes.sleep(POLL_EVERY)
                await asyncio.sleep(self._settings.batch_window)

    async def invalidate(self) -> None:
        """Invalidates each key whose write has left the queue.

        The cached copy of that write lacks the origin's version and tags, and the origin may have
        refused it. The queue itself lists such keys, so none is lost when a sidecar dies.
        """
        queue = self._queue
        while True:
            await self._has_reported.sleep(POLL_EVERY)
            with suppress(Unavailable):
                ticket, keys = await queue.take_changed()
                while keys:
                    await self._fleet.writer.invalidate(
                        Invalidation(queue.namespace, keys, source="set")
                    )
                    await queue.clear_changed(ticket, keys)
                    ticket, keys = await queue.take_changed()

    async def measure(self) -> None:
        while True:
            try:
                self._depth, self._is_measured = await self._queue.measure(), True
            except Unavailable:
                self._is_measured = False
            await asyncio.sleep(POLL_EVERY)

    def metrics(self) -> dict[tuple[str, str], Callable[[], float]]:
        outcomes = self._outcomes
        rows: dict[tuple[str, str], Callable[[], float]] = {
            ("queued", "Keys whose last write the origin lacks"): lambda: self._depth.queued,
            ("oldest_seconds", "How long the oldest has waited"): lambda: (
                self._depth.oldest_ms / 1000
            ),
            ("settling", "Delivered writes that will be repeated"): lambda: self._depth.settling,
            ("dead_letters", "Writes that the origin kept refusing"): lambda: (
                self._depth.dead_letters
            ),
            ("bytes", "What counts toward write_behind.max_bytes"): lambda: self._depth.used_bytes,
            ("reachable", "0 while the queue cannot be measured"): lambda: self._is_measured,
            ("delivered_total", "Writes that the origin took"): lambda: outcomes["delivered"],
            ("refused_total", "Attempts that the origin refused"): lambda: outcomes["refused"],
            ("failed_total", "Attempts that found the origin down, busy or silent"): lambda: (
                outcomes["failed"] + outcomes["timed out"]
            ),
            ("unreadable_total", "Attempts at unreadable writes"): lambda: outcomes["unreadable"],
        }
        return {(f"cache_write_behind_{name}", text): read for (name, text), read in rows.items()}

    async def close(self) -> None:
        with suppress(TimeoutError):
            await wait_at_most(self._tasks.wait(), STOP_PATIENCE)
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
                self._has_reported.set()
                return
            await asyncio.sleep(backoff.pause())

    def _count(self, outcomes: dict[str, tuple[Outcome, str]]) -> None:
        self._outcomes.update(outcome for outcome, _ in outcomes.values())
        was_stalled, reasons = self._is_stalled, dict(outcomes.values())
        self._is_stalled = reasons.keys().isdisjoint(("delivered", "refused"))
        if self._is_stalled and not was_stalled:
            reason = "; ".join(reasons.values())
            log.warning("cannot deliver writes", namespace=self._queue.namespace, reason=reason)
