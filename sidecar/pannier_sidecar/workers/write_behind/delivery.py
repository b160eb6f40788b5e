"""Takes batches from the queue to the origin. Every sidecar does, each under its own claim.

A claim keeps two deliveries of one key apart, but it cannot call back a request:

1. A sends v1. The request times out, or A freezes and its claim lapses.
2. B delivers v2.
3. v1 takes effect.

So after step 1 the key is in doubt for `settle_time`. Until then v2 stays in the queue and answers
reads, and then it is delivered once more. If A thaws even later, its report queues v2 again.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import structlog

from pannier_sidecar.cache.fleet import RENEWALS_PER_LEASE, Unavailable
from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.origin import Written
from pannier_sidecar.fleet.redis.backoff import Backoff
from pannier_sidecar.fleet.write_queue.format import Unreadable, decode
from pannier_sidecar.fleet.write_queue.queue import BATCH_BYTES, Claim, Outcome, WriteQueue
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.tasks import TaskGroup, Wakeup
from pannier_sidecar.workers.write_behind.upkeep import POLL_EVERY

log = structlog.get_logger()

# A sidecar may have as little as 2 s to stop. What is cut short waits for its claim to lapse.
STOP_PATIENCE = 1.0
OUTCOMES: dict[Code, Outcome] = {
    Code.INVALID_ARGUMENT: "refused",
    Code.FAILED_PRECONDITION: "refused",
    Code.DEADLINE_EXCEEDED: "timed out",
}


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
        """Returns whether the batch was full."""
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
        """Sends nothing once the claim may have lapsed."""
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
        """Never gives up: only the report repairs what a late write has overwritten."""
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
