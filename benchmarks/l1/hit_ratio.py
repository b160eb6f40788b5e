"""L1's hit ratio beside LRU, theine and moka-py, on real traces and on generated shapes."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from random import Random

import moka_py
import theine

from benchmarks.l1.papers import lirs_hit_ratio, s3_fifo_hit_ratio
from benchmarks.l1.shapes import SHAPES
from benchmarks.support.results import print_table
from pannier_sidecar.tools.simulate import Trace, lru_hit_ratio, pannier_hit_ratio, read_trace

TRACE_SIZES = (300, 1200, 5000)
SHAPE_SIZES = (500, 2000, 6000)
SHAPE_READS = 200_000


def theine_hit_ratio(trace: Trace, entries: int) -> float:
    cache = theine.Cache(entries, nolock=True)
    hits = 0
    for key in map(trace.keys.__getitem__, trace.reads):
        if cache.get(key)[1]:
            hits += 1
        else:
            cache.set(key, True)
    cache.close()
    return hits / len(trace.reads)


def moka_hit_ratio(trace: Trace, entries: int) -> float:
    cache = moka_py.Moka(entries)
    hits = 0
    for key in map(trace.keys.__getitem__, trace.reads):
        if cache.get(key):
            hits += 1
        else:
            cache.set(key, True)
    return hits / len(trace.reads)


Policies = dict[str, Callable[[Trace, int], float]]
LIBRARIES: Policies = {"LRU": lru_hit_ratio, "theine": theine_hit_ratio, "moka-py": moka_hit_ratio}
PAPERS: Policies = {"S3-FIFO": s3_fifo_hit_ratio, "LIRS": lirs_hit_ratio}


def compare(
    title: str, traces: Iterator[tuple[str, Trace]], sizes: tuple[int, ...], rivals: Policies
) -> None:
    policies = {"Pannier": pannier_hit_ratio, **rivals}
    rows, results = [], []
    for name, trace in traces:
        by_size = [[100 * run(trace, size) for run in policies.values()] for size in sizes]
        results += by_size
        columns = [" / ".join(f"{r:.1f}" for r in column) for column in zip(*by_size, strict=True)]
        leads = " / ".join(f"{ours - max(others):+.1f}" for ours, *others in by_size)
        rows.append([name, *columns, leads])
    means = [f"{statistics.mean(column):.1f}" for column in zip(*results, strict=True)]
    print_table(
        f"{title}: hit ratio in percent, at {' / '.join(map(str, sizes))} entries",
        ["Trace", *policies, "Lead over the best"],
        [*rows, ["mean", *means, ""]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", type=Path, help="a directory of *.txt.gz traces")
    parser.add_argument("--seed", type=int, default=2, help="the policy was tuned with seed 1")
    parser.add_argument("--papers", action="store_true", help="beside S3-FIFO and LIRS instead")
    args = parser.parse_args()
    rivals = PAPERS if args.papers else LIBRARIES
    if args.traces:
        paths = sorted(args.traces.glob("*.txt.gz"))
        if not paths:
            parser.error(f"{args.traces} has no *.txt.gz files")
        real = ((path.name.removesuffix(".txt.gz"), read_trace(str(path))) for path in paths)
        compare("Real traces", real, TRACE_SIZES, rivals)
    generated = (
        (name, Trace.of(islice(shape(Random(args.seed)), SHAPE_READS)))
        for name, shape in SHAPES.items()
    )
    compare("Generated shapes", generated, SHAPE_SIZES, rivals)


if __name__ == "__main__":
    main()
