"""`pannier simulate`: replays a trace of reads to size L1."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from pannier_sidecar.cli.arguments import Commands
from pannier_sidecar.cli.errors import CommandError
from pannier_sidecar.cli.terminal import printable, say

T = TypeVar("T")


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "simulate",
        help="size L1 from a trace of reads",
        description="Prints L1's hit ratio against its size, beside LRU and the optimum, with the "
        "origin load and mean latency that follow. L1 starts empty, and nothing expires.",
    )
    parser.add_argument(
        "trace", metavar="TRACE", help="UTF-8 text, one key a line; may be .gz; - for stdin"
    )
    parser.add_argument("--sizes", metavar="SIZE,...", help="values of l1.max_bytes, as 64MiB,1GiB")
    parser.add_argument("--entries", metavar="N,...", help="numbers of entries, as 1000,5000")
    for option, metavar, default, meaning in (
        ("--value-size", "SIZE", "1KiB", "of a mean value"),
        ("--rate", "N", "1000", "reads a second"),
        ("--l1-latency", "DURATION", "100us", "of a hit"),
        ("--l2-latency", "DURATION", "500us", "that asking Redis adds to a miss"),
        ("--origin-latency", "DURATION", "20ms", "that a load adds"),
        ("--l2-hit-ratio", "RATIO", "0", "the share of L1's misses that Redis answers, 0 to 1"),
    ):
        parser.add_argument(
            option, metavar=metavar, default=default, help=f"{meaning}; default: {default}"
        )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curve: .png, .svg")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pannier_sidecar.cli.simulation import curve, report
    from pannier_sidecar.cli.simulation.trace import read_trace
    from pannier_sidecar.config.fields import parse_duration, parse_size

    traffic = curve.Traffic(
        value_bytes=_parse("--value-size", args.value_size, parse_size),
        reads_per_second=_parse("--rate", args.rate, _rate),
        l1_seconds=_parse("--l1-latency", args.l1_latency, parse_duration),
        l2_seconds=_parse("--l2-latency", args.l2_latency, parse_duration),
        origin_seconds=_parse("--origin-latency", args.origin_latency, parse_duration),
        l2_hit_ratio=_parse("--l2-hit-ratio", args.l2_hit_ratio, _ratio),
    )
    sizes = _parse_list("--sizes", args.sizes, parse_size)
    counts = _parse_list("--entries", args.entries, _count)
    if args.plot:
        report.check_plot(args.plot)

    trace = read_trace(args.trace)
    if len(trace.keys) == len(trace.reads):
        say("No key is read twice. Each whole line is a key: remove times and other columns.")
    weight = curve.entry_bytes(trace, traffic.value_bytes)
    if sizes and not curve.entries_in(min(sizes), weight):
        raise CommandError(f"--sizes: {min(sizes):,} bytes hold no entry, which takes {weight:,}")
    if not sizes and not counts:
        counts = curve.default_entries(trace)
    sizes |= {curve.bytes_for(entries, weight) for entries in counts}
    points = [curve.measure(trace, traffic, curve.entries_in(s, weight), s) for s in sorted(sizes)]

    if args.json:
        summary = {"reads": len(trace.reads), "keys": len(trace.keys), "entry_bytes": weight}
        print(json.dumps(summary | asdict(traffic) | {"points": [asdict(p) for p in points]}))
    else:
        print(
            f"{len(trace.reads):,} reads of {len(trace.keys):,} keys, at "
            f"{traffic.reads_per_second:,g} a second. An entry with a value of "
            f"{traffic.value_bytes:,} bytes takes {weight:,}.\n\n{report.format_table(points)}"
        )
    if args.plot:
        report.plot(points, printable(Path(args.trace).name), args.plot)
    return 0


def _parse(option: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise CommandError(f"{option} {text!r}: {error}") from None


def _parse_list(option: str, text: str | None, parse: Callable[[str], int]) -> set[int]:
    return set() if text is None else {_parse(option, item, parse) for item in text.split(",")}


def _count(text: str) -> int:
    # A leading zero gives away a comma between thousands.
    if not text.strip().isdecimal() or text.strip()[0] == "0" or int(text) > 10**9:
        raise ValueError("must be a whole number from 1 to 1000000000; commas part the numbers")
    return int(text)


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("must be above 0")
    return float(text)


def _ratio(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError("must be from 0 to 1")
    return float(text)
