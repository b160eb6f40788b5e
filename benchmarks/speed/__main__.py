"""Measures Pannier beside a Go sidecar, and its Redis port beside Redis and twemproxy."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.support import go, processes
from benchmarks.support.versions import from_history

from . import bulk, idle, reads, redis_port, tags, writes
from .bench import Bench
from .table import Table

ROWS = {
    "zipf": reads.zipf,
    "l2": reads.l2_hits,
    "http-miss": reads.http_misses,
    "batched-miss": reads.batched_misses,
    "set": writes.sets,
    "invalidate": writes.invalidations,
    "hits": reads.small_hits,
    "stream": reads.stream_hits,
    "many-keys": reads.hits_over_many_keys,
    "large": reads.large_hits,
    "prewarm": bulk.prewarm,
    "postgres": bulk.cold_get_many,
    "tags": tags.unrelated_tags,
    "follow": writes.following,
    "idle": idle.start_and_idle,
    "port-hits": redis_port.hits,
    "port-far": redis_port.far_hits,
    "port-through": redis_port.passing_through,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    add("--seconds", type=float, default=0.75, help="about how long one round lasts")
    add("--rounds", type=int, default=3, help="the rounds behind each median")
    add("--keys", type=int, default=500_000, help="the keys of many-keys")
    add("--baseline", metavar="COMMIT", default="", help="measure this commit too")
    add("--uncompiled", action="store_true", help="measure the uncompiled source too")
    add("--plot", type=Path, metavar="FILE", help="draw the ratios to Go")
    add("--stock-go", action="store_true", help="leave grpc-go's settings at their defaults")
    add(
        "--profile",
        metavar="COMMAND",
        help="run this during each of Pannier's rounds, and end it with SIGINT. {pid} is the "
        "sidecar's, as in 'py-spy record --nonblocking -p {pid} -o profile.svg'",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    print(f"{processes.describe_machine()}\nThe peer is built by {go.describe_peer()}.")
    processes.take_client_core()
    table, stolen = Table(args.baseline), processes.watch_steal()
    with ExitStack() as stack:
        baseline = stack.enter_context(from_history(args.baseline)) if args.baseline else None
        origins = map(stack.enter_context, (go.origin(), go.origin(grpc=True)))
        bench = Bench(args, table, baseline, *origins)
        for name in args.only or ROWS:
            with bench.stack:
                ROWS[name](bench)
    table.print()
    if args.plot:
        table.draw(args.plot)
    print(f"\nThe hypervisor took {stolen():.1%} of the time. Above 2%, the figures are noise.")


if __name__ == "__main__":
    try:
        main()
    except (processes.BenchmarkError, LookupError) as error:
        sys.exit(f"error: {error}")
