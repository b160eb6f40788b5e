"""The rows of Get: from each tier, and as a new pod sees them mixed."""

import time

from benchmarks.support import go
from benchmarks.support.processes import BenchmarkError
from pannier.v1 import cache_pb2 as pb

from .bench import BATCHING, HTTP, MANY_CALLERS, ONE_CALLER, Bench, Fleet, read_once, warm
from .table import RATE, Row, Sample

CPU = "µs of CPU a read"
HITS = f"hits {RATE}"
# The rows that need a fixed number of keys take this many for each second that a round should last.
KEYS_PER_SECOND = 40_000
# With this many reads for each key, about 87% of Zipf reads are of a key that was read before.
ZIPF_READS_PER_KEY = 5
ZIPF_L1_SHARES = 0.83, 0.91
# A reply does not wait for its fill to reach Redis.
FILL_SECONDS = 0.3


def _warm_fleets(bench: Bench) -> tuple[list[Fleet], dict[str, int]]:
    """Fleets whose Redis has these keys, and which have no pod left."""
    fleets, keys = bench.fleets(), {"keys": int(KEYS_PER_SECOND * bench.args.seconds)}
    for fleet in fleets:
        with fleet.pod() as pod:
            read_once(pod, "origin", keys, namespace=BATCHING)
            time.sleep(FILL_SECONDS)
    return fleets, keys


def zipf(bench: Bench) -> None:
    row = Row("A new pod in a warm fleet: Zipf reads, 87% L1", CPU, over_peer=1.2)
    fleets, keys = _warm_fleets(bench)
    flags = {"order": "zipf", "calls": ZIPF_READS_PER_KEY * keys["keys"], "tiers": "l1,l2"}

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        with fleet.pod() as pod:
            measured = fleet.measure(pod, namespace=BATCHING, **keys, **MANY_CALLERS, **flags)
        share = measured.report.by_tier[pb.TIER_L1] / measured.report.calls
        if not ZIPF_L1_SHARES[0] <= share <= ZIPF_L1_SHARES[1]:
            raise BenchmarkError(f"{fleet.name} answered {share:.0%} of the Zipf reads from L1")
        return {row: measured.cpu_per_call()}

    bench.compare(fleets, one_round)


def l2_hits(bench: Bench) -> None:
    server = Row("L2 hits, 64 callers", CPU, over_peer=1.3)
    redis = Row("Redis's part in that hit", CPU, over_peer=2)
    fleets, keys = _warm_fleets(bench)
    flags = {"order": "shuffled", "calls": keys["keys"], "tiers": "l2"}

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        with fleet.pod() as pod:
            measured = fleet.measure(pod, namespace=BATCHING, **keys, **MANY_CALLERS, **flags)
        redis_us = measured.redis_cpu_seconds * 1e6 / measured.report.calls
        return {server: measured.cpu_per_call(), redis: Sample(redis_us)}

    bench.compare(fleets, one_round)


def http_misses(bench: Bench) -> None:
    _misses(bench, HTTP, Row("Cold misses from HTTP", CPU, over_peer=1))


def batched_misses(bench: Bench) -> None:
    _misses(bench, BATCHING, Row("Cold misses from a batching origin (Go: HTTP)", CPU, over_peer=1))


def _misses(bench: Bench, namespace: str, row: Row) -> None:
    fleets = bench.fleets()
    pods = bench.start_pods(fleets)
    flags = {"namespace": namespace, "tiers": "origin", **MANY_CALLERS}
    for fleet in fleets:  # Opens the connections to the origin and to Redis.
        go.load(pods[fleet.name], **fleet.new_keys(), **flags, calls=1000)

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        pod, seconds = pods[fleet.name], bench.args.seconds
        return {
            row: fleet.measure(pod, **fleet.new_keys(), **flags, seconds=seconds).cpu_per_call()
        }

    bench.compare(fleets, one_round)


def small_hits(bench: Bench) -> None:
    shapes = {
        "1 connection": ONE_CALLER,
        "50 connections": {"connections": 50},
        "4 connections x 16": MANY_CALLERS,
    }
    rows = {
        Row(f"Unary hits, {name}", HITS, over_peer=1.1): shape for name, shape in shapes.items()
    }
    _hits(bench, bench.fleets(), rows, {"keys": 1})


def stream_hits(bench: Bench) -> None:
    for depth in (16, 64):
        _stream_hits(bench, depth)


def _stream_hits(bench: Bench, depth: int) -> None:
    floor = 0.8 if depth == 16 else None
    row = Row(f"GetStream hits, 4 connections x {depth}", HITS, over_peer=floor)
    fleets, keys = bench.fleets(), {"keys": 1}
    pods = bench.start_pods(fleets)
    for pod in pods.values():
        warm(pod, keys, namespace=BATCHING)
    flags = {"namespace": BATCHING, "seconds": bench.args.seconds, **keys}
    flags |= {"connections": 4, "streams": depth}

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        return {row: fleet.measure(pods[fleet.name], method="GetStream", **flags).rate()}

    bench.compare(fleets, one_round)


def hits_over_many_keys(bench: Bench) -> None:
    row = Row(f"Hits over {bench.args.keys:,} keys with deadlines", HITS, over_peer=1)
    rows = {row: {**MANY_CALLERS, "order": "shuffled", "deadline": "20s"}}
    _hits(bench, bench.fleets(), rows, {"keys": bench.args.keys}, l1={"max_bytes": "512MiB"})


def large_hits(bench: Bench) -> None:
    rows = {Row("Hits of 64 KiB", HITS, over_peer=1): {"connections": 4, "streams": 4}}
    _hits(bench, bench.fleets(), rows, {"keys": 1, "value_bytes": 64 << 10})


def _hits(
    bench: Bench, fleets: list[Fleet], rows: dict[Row, dict], keys: dict, **settings: object
) -> None:
    pods = bench.start_pods(fleets, **settings)
    for pod in pods.values():
        warm(pod, keys, namespace=BATCHING)
    flags = {"namespace": BATCHING, "seconds": bench.args.seconds, **keys}

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        pod = pods[fleet.name]
        return {row: fleet.measure(pod, **flags, **more).rate() for row, more in rows.items()}

    bench.compare(fleets, one_round)
