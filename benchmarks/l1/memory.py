"""L1's resident memory and its longest stalls as sizes change, and the cost of its calls."""

import argparse
import gc
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from random import Random

import psutil

from benchmarks.support.results import print_table
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.model import NEVER, Entry
from pannier_sidecar.config.fields import parse_size

SMALL_REPLY = 212
"""A value of 200 bytes."""
TTL = 3600.0


def entry_of(reply_bytes: int) -> Entry:
    return Entry(bytes(reply_bytes), True, (), 1, 1, NEVER, 0.0, TTL, TTL)


def key_of(number: int) -> str:
    return f"catalog:product:{number:012}"


class Run:
    def __init__(self, max_bytes: int) -> None:
        self.process = psutil.Process()
        self.idle_rss = self.process.memory_info().rss
        self.l1 = L1(max_bytes)
        self.table = self.l1.table()
        self.random = Random(1)
        self.keys = 0
        self.peak_rss = 0
        self.longest: defaultdict[str, float] = defaultdict(float)
        self.rows: list[list[str]] = []

    def timed(self, name: str, call: Callable[[], object]) -> object:
        started = time.thread_time()
        result = call()
        self.longest[name] = max(self.longest[name], time.thread_time() - started)
        return result

    def read(self, key: str, reply_bytes: int) -> None:
        if self.table.hit(key, 0.0) is None:
            self.table.touch(key)
            entry, keep_until = entry_of(reply_bytes), TTL * (1 + self.random.random())
            self.timed(
                "put", lambda: self.table.put(key, entry, serve_until=TTL, keep_until=keep_until)
            )

    def churn(self, turnovers: float, reply_bytes: Callable[[], int]) -> None:
        """Reads new keys twice, a while apart, and keeps scattered old small ones alive."""
        written, sampled, first = 0, 0, self.keys
        while written < turnovers * self.l1.max_bytes:
            size = reply_bytes()
            self.keys += 1
            self.read(key_of(self.keys), size)
            self.read(key_of(self.random.randint(max(first, self.keys - 999), self.keys)), size)
            self.table.hit(key_of(50 * self.random.randrange(10_000)), 0.0)
            written += size + 300
            if written - sampled > 1 << 20:
                sampled = written
                self.sweep(0.0)

    def sweep(self, now: float) -> None:
        self.peak_rss = max(self.peak_rss, self.process.memory_info().rss)
        while self.timed("sweep", lambda: self.l1.sweep(now)):
            pass

    def report(self, phase: str) -> None:
        self.timed("gc", gc.collect)
        rss = self.process.memory_info().rss
        shares = [(r - self.idle_rss) / self.l1.max_bytes for r in (max(rss, self.peak_rss), rss)]
        stalls = [f"{self.longest[name] * 1000:.1f}" for name in ("put", "sweep", "gc")]
        self.rows.append([phase, f"{len(self.l1):,}", *(f"{s:.2f}" for s in shares), *stalls])
        self.peak_rss = 0
        self.longest.clear()


def measure_memory(max_bytes: int) -> None:
    run = Run(max_bytes)
    random = run.random
    for phase, turnovers, reply_bytes in (
        ("200 B values", 1.5, lambda: SMALL_REPLY),
        ("then 64 KiB", 3, lambda: 65_536),
        ("then 16 B to 1 MiB", 4, lambda: int(2 ** random.uniform(4, 20))),
        ("then 16 B to 4 KiB", 1.5, lambda: int(2 ** random.uniform(4, 12))),
    ):
        run.churn(turnovers, reply_bytes)
        run.report(phase)
    run.timed("sweep", run.table.clear)
    run.sweep(0.0)
    run.report("flushed")
    run.churn(1, lambda: SMALL_REPLY)
    run.report("200 B again")
    run.churn(0.1, lambda: 1 << 20)
    run.report("then some of 1 MiB")
    for number in range(16):
        run.read(f"burst{number}", 1 << 20)
    run.report("16 of 1 MiB, no sweep")
    run.sweep(3 * TTL)
    run.report("all expired")
    print_table(
        f"max_bytes {max_bytes:,}. RSS over idle in multiples of it; longest calls in ms of CPU",
        ["Phase", "Entries", "Peak RSS", "Last RSS", "put", "sweep or flush", "Full GC"],
        run.rows,
    )


def measure_calls() -> None:
    entries = 100_000
    table = L1(1 << 30, entries).table()
    entry = entry_of(SMALL_REPLY)
    keys = [key_of(number) for number in range(2 * entries)]

    def miss(key: str) -> None:
        table.hit(key, 0.0)
        table.touch(key)
        table.put(key, entry, serve_until=TTL, keep_until=TTL)

    def cost(statement: str, some_keys: list[str], passes: int) -> str:
        names = {"table": table, "miss": miss, "keys": some_keys}
        seconds = timeit.timeit(f"for key in keys: {statement}", number=passes, globals=names)
        return f"{seconds / passes / len(some_keys) * 1e6:.2f}"

    held, absent = keys[:entries], keys[entries:]
    rows = [
        ["miss and put, with room", cost("miss(key)", held, 1)],
        ["hit, 1,000 hot keys", cost("table.hit(key, 0.0)", held[:1000], 1000)],
        ["hit, 100,000 keys in turn", cost("table.hit(key, 0.0)", held, 8)],
        ["peek", cost("table.peek(key)", held, 1)],
        ["miss, put and eviction", cost("miss(key)", absent, 1)],
    ]
    print_table("Calls", ["Call", "Microseconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-bytes", type=parse_size, default="256MiB")
    args = parser.parse_args()
    gc.freeze()  # As the daemon does, but before L1 exists, so that L1's own objects count.
    measure_memory(args.max_bytes)
    measure_calls()


if __name__ == "__main__":
    main()
