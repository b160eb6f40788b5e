"""From sending an UPDATE to the moment when the last sidecar no longer holds the old value."""

import asyncio
import time
from contextlib import AsyncExitStack

from benchmarks.support.results import print_table, summarize
from pannier import AsyncNamespace
from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.workers.outbox_schema import setup_sql

from .stage import ROWS, Stage, check, value_of

SIDECARS = 3
COMMITS = 1000
OUTBOX = {"tables": {"things": "id"}}
UPDATE = "UPDATE things SET body = $2 WHERE id = $1"


async def run(stage: Stage) -> None:
    bare_us = [await _update(stage, number) for number in range(COMMITS)]
    await stage.pool.execute(setup_sql([OutboxSettings.model_validate(OUTBOX)]))
    update_us, total_us = [], []
    async with AsyncExitStack() as stack:
        settings = {"origin": stage.origin(), "outbox": OUTBOX}
        pods = [
            await stack.enter_async_context(stage.pod("things", settings)) for _ in range(SIDECARS)
        ]
        dropped = [asyncio.Queue[tuple[str, float]]() for _ in pods]
        for pod, queue in zip(pods, dropped, strict=True):
            stack.callback(asyncio.create_task(_watch(pod, queue)).cancel)
        await asyncio.sleep(1)  # For the watches to begin.
        for number in range(COMMITS, 2 * COMMITS):
            key = str(number)
            for pod in pods:
                check(await pod.get(key) == value_of(number), "the old value was not read")
            began = time.perf_counter()
            update_us.append(await _update(stage, number))
            async with asyncio.timeout(10):
                heard = [await queue.get() for queue in dropped]
            total_us.append((max(at for _, at in heard) - began) * 1e6)
            check(all(name == key for name, _ in heard), "another key was invalidated")
            for pod in pods:
                check(await pod.get(key) == value_of(number + ROWS), "an old value was served")
    figures = {
        "UPDATE, with no trigger": bare_us,
        "UPDATE, with the trigger": update_us,
        f"UPDATE sent, to the last of {SIDECARS} L1s": total_us,
    }
    rows = [
        [title, *(f"{us / 1000:.2f}" for us in summarize(COMMITS, 0, latencies_us)[2:])]
        for title, latencies_us in figures.items()
    ]
    print_table(f"{COMMITS:,} commits, one at a time", ["", "p50 ms", "p99 ms"], rows)


async def _update(stage: Stage, number: int) -> float:
    began = time.perf_counter()
    await stage.pool.execute(UPDATE, number, value_of(number + ROWS))
    return (time.perf_counter() - began) * 1e6


async def _watch(pod: AsyncNamespace[bytes], dropped: asyncio.Queue[tuple[str, float]]) -> None:
    async for change in pod.watch():
        for key in change.keys:
            dropped.put_nowait((key, time.perf_counter()))
