"""`pannier simulate`: replays a trace of reads to size L1."""

import argparse
import gzip
import heapq
import json
import math
import sys
import zlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from pannier_sidecar.cache.l1.policy import Policy, fingerprint_of
from pannier_sidecar.cache.l1.record import KEY_START
from pannier_sidecar.cache.l1.slots import NONE, Slots
from pannier_sidecar.cache.l1.storage import reserve_of, weight_of
from pannier_sidecar.config.fields import parse_duration, parse_size
from pannier_sidecar.terminal import STANDARD_INPUT, CommandError, printable, say, table

T = TypeVar("T")


def run(args: argparse.Namespace) -> int:
    traffic = Traffic(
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
        check_plot(args.plot)

    trace = read_trace(args.trace)
    if len(trace.keys) == len(trace.reads):
        say("No key is read twice. Each whole line is a key: remove times and other columns.")
    weight = entry_bytes(trace, traffic.value_bytes)
    if sizes and not entries_in(min(sizes), weight):
        raise CommandError(f"--sizes: {min(sizes):,} bytes hold no entry, which takes {weight:,}")
    if not sizes and not counts:
        counts = default_entries(trace)
    sizes |= {bytes_for(entries, weight) for entries in counts}
    points = [measure(trace, traffic, entries_in(s, weight), s) for s in sorted(sizes)]

    if args.json:
        summary = {"reads": len(trace.reads), "keys": len(trace.keys), "entry_bytes": weight}
        print(json.dumps(summary | asdict(traffic) | {"points": [asdict(p) for p in points]}))
    else:
        print(
            f"{len(trace.reads):,} reads of {len(trace.keys):,} keys, at "
            f"{traffic.reads_per_second:,g} a second. An entry with a value of "
            f"{traffic.value_bytes:,} bytes takes {weight:,}.\n\n{format_table(points)}"
        )
    if args.plot:
        plot(points, printable(Path(args.trace).name), args.plot)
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


# A record of reads: one key a line.


@dataclass(frozen=True)
class Trace:
    keys: list[str]
    """Each key once."""
    reads: "array[int]"
    """Positions in `keys`."""

    @classmethod
    def of(cls, keys: Iterable[str]) -> "Trace":
        numbers: dict[str, int] = {}
        reads = array("I", (numbers.setdefault(key, len(numbers)) for key in keys))
        return cls(list(numbers), reads)


def read_trace(path: str) -> Trace:
    name = "standard input" if path == STANDARD_INPUT else path
    source = sys.stdin.fileno() if path == STANDARD_INPUT else path
    try:
        with (
            gzip.open(path, "rt", encoding="utf-8-sig")
            if path.lower().endswith(".gz")
            else open(source, encoding="utf-8-sig")
        ) as lines:
            trace = Trace.of(filter(None, map(str.strip, lines)))
    except UnicodeDecodeError:
        raise CommandError(
            f"{name}: is not UTF-8 text; a trace has one key a line, and a gzipped one ends in .gz"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CommandError(f"{name}: is not a whole gzip file: {error}") from None
    except OSError as error:
        raise CommandError(f"{name}: {error.strerror}") from None
    if not trace.reads:
        raise CommandError(f"{name}: has no keys; a trace has one key a line")
    return trace


# Hit ratios of a trace, from a cold start, with room for a number of entries of one size.


def pannier_hit_ratio(trace: Trace, entries: int) -> float:
    """Runs L1's own policy, without the cost of storing values."""
    slots = Slots()
    policy = Policy(slots, sys.maxsize, entries)
    key_in = slots.column("I")
    slot_of = [NONE] * len(trace.keys)
    hits = 0
    for key in trace.reads:
        if slot := slot_of[key]:
            policy.hit(slot)
            hits += 1
            continue
        slot = slot_of[key] = slots.take()
        key_in[slot] = key
        fingerprint = fingerprint_of(trace.keys[key].encode(), table=1)
        policy.miss(fingerprint)
        policy.add(slot, fingerprint, weight=1, found=True)
        if policy.is_over():
            victim = policy.choose()
            policy.remove(victim, is_eviction=True)
            slots.give_back(victim)
            slot_of[key_in[victim]] = NONE
        policy.settle(slot, is_new=True)
    return hits / len(trace.reads)


def lru_hit_ratio(trace: Trace, entries: int) -> float:
    read = lru_cache(entries)(abs)
    for key in trace.reads:
        read(key)
    return read.cache_info().hits / len(trace.reads)


def optimal_hit_ratio(trace: Trace, entries: int) -> float:
    """Belady's rule: evict the key that is read again last, which may be the one just read."""
    end = len(trace.reads)
    next_reads = array("Q", [end]) * end
    upcoming = [end] * len(trace.keys)
    for at in reversed(range(end)):
        key = trace.reads[at]
        next_reads[at], upcoming[key] = upcoming[key], at

    # A held key is known by the time of its next read.
    held: set[int] = set()
    latest_first: list[int] = []
    hits = 0
    for at, next_read in enumerate(next_reads):
        if at in held:
            held.remove(at)
            hits += 1
        if next_read == end:
            continue
        held.add(next_read)
        heapq.heappush(latest_first, -next_read)
        if len(held) > entries:
            held.remove(-heapq.heappop(latest_first))
        if len(latest_first) > 2 * entries:
            latest_first = sorted(-due for due in held)
    return hits / end


# Hit ratio against size, and the load and latency that follow.


_REPLY_FRAMING_BYTES = 12
_DEFAULT_POINTS = 7


@dataclass(frozen=True)
class Traffic:
    """What a trace does not tell."""

    value_bytes: int
    reads_per_second: float
    l1_seconds: float
    l2_seconds: float
    origin_seconds: float
    l2_hit_ratio: float


@dataclass(frozen=True)
class Point:
    entries: int
    max_bytes: int
    hit_ratio: float
    lru_hit_ratio: float
    optimal_hit_ratio: float
    origin_loads_per_second: float
    mean_latency_seconds: float


def entry_bytes(trace: Trace, value_bytes: int) -> int:
    key_bytes = sum(len(key.encode()) for key in trace.keys) // len(trace.keys)
    return weight_of(KEY_START + key_bytes + value_bytes + _REPLY_FRAMING_BYTES)


def entries_in(max_bytes: int, weight: int) -> int:
    return (max_bytes - reserve_of(max_bytes)) // weight


def bytes_for(entries: int, weight: int) -> int:
    max_bytes = entries * weight
    while entries_in(max_bytes, weight) < entries:
        max_bytes = entries * weight + reserve_of(max_bytes)
    return max_bytes


def default_entries(trace: Trace) -> set[int]:
    """Room for every key, for half of them, a quarter, and so on."""
    return {max(1, len(trace.keys) >> halvings) for halvings in range(_DEFAULT_POINTS)}


def measure(trace: Trace, traffic: Traffic, entries: int, max_bytes: int) -> Point:
    hit_ratio = pannier_hit_ratio(trace, entries)
    to_l2 = 1 - hit_ratio
    to_origin = to_l2 * (1 - traffic.l2_hit_ratio)
    return Point(
        entries,
        max_bytes,
        hit_ratio,
        lru_hit_ratio(trace, entries),
        optimal_hit_ratio(trace, entries),
        to_origin * traffic.reads_per_second,
        traffic.l1_seconds + to_l2 * traffic.l2_seconds + to_origin * traffic.origin_seconds,
    )


# The curve as a table or a picture.


_COLUMNS = ("Entries", "max_bytes", "Pannier", "LRU", "Optimum", "Origin loads/s", "Mean latency")


def format_size(size: int) -> str:
    """Writes a size as the settings take it, rounded up."""
    power = min((size.bit_length() - 1) // 10, 4)
    return f"{math.ceil(size * 10 / 1024**power) / 10:g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_table(points: list[Point]) -> str:
    rows = [_COLUMNS] + [
        (
            f"{point.entries:,}",
            format_size(point.max_bytes),
            f"{point.hit_ratio:.1%}",
            f"{point.lru_hit_ratio:.1%}",
            f"{point.optimal_hit_ratio:.1%}",
            f"{point.origin_loads_per_second:,.1f}",
            f"{point.mean_latency_seconds * 1000:,.2f} ms",
        )
        for point in points
    ]
    return "\n".join(table(rows, left=0))


def check_plot(path: Path) -> None:
    """Checks that the picture can be drawn, so that it does not fail after a long replay."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CommandError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"{path}: must end in a picture's type, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise CommandError(f"{path.parent}: is not a directory")


def plot(points: list[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    sizes = [point.max_bytes for point in points]
    axes.plot(sizes, [100 * p.optimal_hit_ratio for p in points], ":k", label="Optimum")
    axes.plot(sizes, [100 * p.hit_ratio for p in points], "o-", label="Pannier")
    axes.plot(sizes, [100 * p.lru_hit_ratio for p in points], "s--", label="LRU")
    axes.set(xscale="log", xlabel="l1.max_bytes, and the entries it holds", ylabel="Hit ratio, %")
    axes.set_xticks(sizes, [f"{format_size(p.max_bytes)}\n{p.entries:,}" for p in points])
    axes.set_title(title, parse_math=False)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from None
