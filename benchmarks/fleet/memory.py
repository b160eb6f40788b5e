"""A whole sidecar's memory with L1 full, and its longest stall as L1 fills, expires and is flushed.

A probe calls the sidecar every millisecond. The CPU time that the sidecar spends between one call
and its reply is the stall that the call met, whatever else the machine is doing.
"""

import argparse
import asyncio
import ctypes
import gc
import itertools
import time
from collections.abc import Awaitable, Callable
from random import Random

from benchmarks.support.pods import Pod, start_pods
from benchmarks.support.processes import BenchmarkError
from benchmarks.support.results import print_table
from benchmarks.support.stage import Stage, run_parts
from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.config.fields import parse_size

NAMESPACE = "memory"
BATCH_KEYS = 50
PROBE_PAUSE = 0.001
HOUR = 3600
MIB = 2**20


def cpu_clock_of(pid: int) -> int:
    """Finer than the times in /proc, though it lags a running process by up to a kernel tick."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise BenchmarkError("cannot read the sidecar's CPU clock")
    return clock.value


class Run:
    def __init__(self, stage: Stage, pod: Pod) -> None:
        self.rows: list[list[str]] = []
        self.idle_rss = pod.server.rss_bytes()
        self._pod = pod
        self._targets = stage.targets
        self._max_bytes = stage.args.max_bytes
        self._cpu_clock = cpu_clock_of(pod.server.process.pid)
        self._keys = (f"catalog:product:{number:012}" for number in itertools.count())

    async def phase(self, name: str, work: Awaitable[None]) -> float:
        """Probes while `work` runs. Returns the entries that are left."""
        pod, task, began = self._pod, asyncio.ensure_future(work), time.monotonic()
        peak_rss, longest_cpu, longest_wait = 0, 0.0, 0.0
        while not task.done():
            sent, cpu = time.monotonic(), time.clock_gettime(self._cpu_clock)
            _, answered = await pod.api.send("Describe", pb.DescribeRequest())
            longest_cpu = max(longest_cpu, time.clock_gettime(self._cpu_clock) - cpu)
            longest_wait = max(longest_wait, answered - sent)
            peak_rss = max(peak_rss, pod.server.rss_bytes())
            await asyncio.sleep(PROBE_PAUSE)
        await task
        entries, seconds = await pod.metric("cache_l1_entries"), time.monotonic() - began
        peak, last = ((r - self.idle_rss) / self._max_bytes for r in (peak_rss, self._rss()))
        stalls = [f"{each * 1000:.1f}" for each in (longest_cpu, longest_wait)]
        self.rows.append(
            [name, f"{seconds:.0f}", f"{entries:,.0f}", f"{peak:.2f}", f"{last:.2f}", *stalls]
        )
        self._targets.at_most(f"{name}: RSS over idle / max_bytes", peak, 1.25)
        self._targets.at_most(f"{name}: longest stall, CPU", longest_cpu * 1000, 20, " ms")
        return entries

    async def fill(
        self, size: Callable[[], int], evicted_share: float, expire_at: float | None = None
    ) -> None:
        """Fills new keys until L1 has evicted this share of the entries that it holds."""
        pod = self._pod
        evicted_before = await pod.metric("cache_l1_eviction_total")
        while True:
            for _ in range(100):
                ttl = expire_at - time.monotonic() if expire_at else HOUR
                if ttl < 1:
                    raise BenchmarkError("L1 was not full in time: raise --expire-after")
                keys = itertools.islice(self._keys, BATCH_KEYS)
                await pod.fill(
                    NAMESPACE,
                    {k: pb.CacheRecord(value=bytes(size()), ttl_ms=int(ttl * 1000)) for k in keys},
                )
            evicted = await pod.metric("cache_l1_eviction_total") - evicted_before
            if evicted > evicted_share * await pod.metric("cache_l1_entries"):
                return

    async def flush(self) -> None:
        await self._pod.api.call("Invalidate", pb.InvalidateRequest(namespace=NAMESPACE, all=True))
        await self.until_freed()

    async def until_freed(self) -> None:
        async with asyncio.timeout(120):
            while await self._pod.metric("cache_l1_memory_bytes") > self._max_bytes / 100:
                await asyncio.sleep(0.5)

    def _rss(self) -> int:
        return self._pod.server.rss_bytes()


async def start(stage: Stage) -> Run:
    settings = {"l1": {"max_bytes": stage.args.max_bytes}}
    settings["namespaces"] = {NAMESPACE: {"ttl": HOUR, "ttl_jitter": 0}}
    (pod,) = await start_pods(stage.stack, 1, settings)
    gc.freeze()  # A long pause here would count as the sidecar's.
    return Run(stage, pod)


def report(run: Run) -> None:
    print_table(
        f"Idle RSS {run.idle_rss / MIB:.0f} MiB. RSS over idle in multiples of max_bytes",
        ["Phase", "seconds", "entries", "peak RSS", "last RSS", "stall, CPU ms", "stall, wall ms"],
        run.rows,
    )


async def flush(stage: Stage) -> None:
    run = await start(stage)
    entries = await run.phase("Fill and churn, 200 B", run.fill(lambda: 200, 0.25))
    per_256_mib = entries * 256 * MIB / stage.args.max_bytes
    stage.targets.at_least("Entries of 200 B in 256 MiB", per_256_mib / 1000, 500, "k")
    await run.phase("Namespace flush", run.flush())
    random = Random(1)
    await run.phase("Churn, 16 B to 64 KiB", run.fill(lambda: int(2 ** random.uniform(4, 16)), 1))
    report(run)


async def expiry(stage: Stage) -> None:
    run = await start(stage)
    expire_at = time.monotonic() + stage.args.expire_after
    await run.phase("Fill, 200 B", run.fill(lambda: 200, 0, expire_at))
    await asyncio.sleep(expire_at - time.monotonic() - 1)
    await run.phase("All expire at once", run.until_freed())
    report(run)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet.memory", description=__doc__)
    parser.add_argument("--max-bytes", type=parse_size, default="256MiB")
    parser.add_argument(
        "--expire-after", type=float, default=70, help="seconds; the fill must end before then"
    )
    run_parts(parser, {"flush": flush, "expiry": expiry})
