"""How soon `all` frees a namespace's memory in Redis, and how long that holds Redis up."""

import asyncio
import time

from benchmarks.support.processes import BenchmarkError
from benchmarks.support.results import print_table
from benchmarks.support.stage import Stage
from pannier.v1 import cache_pb2 as pb

NAMESPACE = "sessions"
KEYS_PER_SCRIPT = 10_000
# Filling a million keys through the API would take most of the run, so Redis copies one.
COPY = "for n = ARGV[1], ARGV[2] do redis.call('COPY', KEYS[1], KEYS[1] .. n) end"
GIVE_UP_AFTER = 300


async def measure(stage: Stage) -> None:
    [pod], redis, keys = await stage.pods(1, {NAMESPACE: {}}), stage.redis, stage.args.keys
    record = pb.CacheRecord(value=bytes(200), no_expiry=True)
    write = pb.SetRequest(namespace=NAMESPACE, key="session", record=record, authoritative=True)
    await pod.api.send("Set", write)
    name = f"pannier:@{NAMESPACE}:session"
    for first in range(0, keys, KEYS_PER_SCRIPT):
        await redis.eval(COPY, 1, name, first, min(first + KEYS_PER_SCRIPT, keys) - 1)
    full = (await redis.info("memory"))["used_memory"]
    await redis.config_resetstat()

    began = time.monotonic()
    await pod.api.send("Invalidate", pb.InvalidateRequest(namespace=NAMESPACE, all=True))
    await pod.api.send("Set", write)
    while await redis.dbsize() > 10:
        if time.monotonic() - began > GIVE_UP_AFTER:
            raise BenchmarkError(f"{await redis.dbsize():,} keys are left")
        await asyncio.sleep(0.1)
    seconds = time.monotonic() - began
    if not await redis.exists(name):
        raise BenchmarkError("the sweep removed a later write")
    left = (await redis.info("memory"))["used_memory"]
    slowest = max(each["p99"] for each in (await redis.info("latencystats")).values()) / 1000
    row = [f"{keys:,}", f"{seconds:.1f}", f"{full >> 20}", f"{left >> 20}", f"{slowest:.1f}"]
    print_table("A sweep", ["keys", "seconds", "MiB before", "MiB after", "p99 command ms"], [row])
    stage.targets.at_most("a sweep of a million keys", seconds * 1_000_000 / keys, 60, " s")
