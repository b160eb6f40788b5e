"""Acknowledged writes, with sidecars killed and the origin down at random: is any lost?

Each key has one writer, which counts up and repeats a Set until it is acknowledged. So the origin
must end with each key's last number, whatever became of the Sets that failed.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import grpc
import uvloop

from tests.support.waiting import eventually
from tests.support.world import World
from tests.write_behind.origin import Ledger
from tests.write_behind.support import behind, put, queue_key

SIDECARS = 3
WRITERS = 64
# Few enough that writes merge, and enough that every fault falls on some key's last write.
WRITES_PER_KEY = 5
KEYS_AT_ONCE = 8
QUEUE = {"claim_ttl": 2, "settle_time": 3, "max_retry_delay": 1, "batch_window": 0.05}


class Soak:
    def __init__(self, world, writes, faults, seed):
        self.world, self.writes, self.faults = world, writes, faults
        self.rng = random.Random(seed)
        self.ledger = Ledger()
        self.last = {}
        self.counts = Counter()
        self.begun = 0

    async def run(self):
        self.redis = await self.world.redis("appendonly yes")
        self.world.push_async_callback(self.ledger.close)
        await self.ledger.start()
        self.sidecars = [await self._start_sidecar() for _ in range(SIDECARS)]
        began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for fault in (self._kill_a_sidecar, self._stop_the_origin):
                tasks.create_task(self._inflict(fault))
            for writer in range(WRITERS):
                tasks.create_task(self._write(writer))
        await eventually(self._is_drained, within=120)
        histories = self.ledger.history.values()
        return {
            **self.counts,
            "keys": len(self.last),
            "origin_writes": sum(map(len, histories)),
            "out_of_order": sum(int(a) > int(b) for each in histories for a, b in pairwise(each)),
            "dead_letters": await self.redis.client.hlen(queue_key("dead")),
            "wrong_keys": sum(self.ledger.value(key) != last for key, last in self.last.items()),
            "seconds": round(time.monotonic() - began, 1),
        }

    async def _write(self, writer):
        number = 0
        while self.begun < self.writes:
            self.begun, number = self.begun + 1, number + 1
            generation = number // (WRITES_PER_KEY * KEYS_AT_ONCE)
            key, value = f"{writer}-{generation}-{self.rng.randrange(KEYS_AT_ONCE)}", b"%d" % number
            while not await self._is_acknowledged(key, value):
                self.counts["failed_sets"] += 1
                await asyncio.sleep(0.01)
            self.last[key] = value
            self.counts["acknowledged"] += 1

    async def _is_acknowledged(self, key, value):
        try:
            return await put(self.rng.choice(self.sidecars), key, value)
        except grpc.RpcError:
            return False

    async def _inflict(self, fault):
        for at in sorted(self.rng.randrange(self.writes * 9 // 10) for _ in range(self.faults)):
            while self.begun < at:
                await asyncio.sleep(0.01)
            await fault()

    async def _kill_a_sidecar(self):
        self.sidecars.pop(self.rng.randrange(SIDECARS)).kill()
        self.counts["kills"] += 1
        self.sidecars.append(await self._start_sidecar())

    async def _stop_the_origin(self):
        self.counts["outages"] += 1
        seconds = self.rng.uniform(0.2, 1.5)
        if self.rng.random() < 0.5:
            self.ledger.status = 503
            await asyncio.sleep(seconds)
            self.ledger.status = None
        else:
            await self.ledger.close()
            await asyncio.sleep(seconds)
            await self.ledger.start()

    def _start_sidecar(self):
        return self.world.sidecar_process(self.redis, self.ledger.settings(), behind(**QUEUE))

    async def _is_drained(self):
        return not await self.redis.client.exists(queue_key("writes"))


async def main(args):
    with tempfile.TemporaryDirectory() as folder:
        async with asyncio.timeout(args.timeout), World(Path(folder)) as world:
            result = await Soak(world, args.writes, args.faults, args.seed).run()
    print(json.dumps({"seed": args.seed, **result}, indent=2))
    return bool(result["wrong_keys"] or result["dead_letters"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=15, help="how many kills, and outages")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--timeout", type=float, default=900, help="in seconds")
    sys.exit(uvloop.run(main(parser.parse_args())))
