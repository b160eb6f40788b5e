"""The commands that watch running sidecars.

`pannier top` shows live rates, tier shares, latency and hot keys.
"""

import argparse
import itertools
import json
import shutil
import sys
import time
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import TYPE_CHECKING, Any

from pannier_sidecar.cli.arguments import Commands, add_connection_options, duration, text
from pannier_sidecar.terminal import CommandError, Exit, printable, say, show_seconds, table

if TYPE_CHECKING:
    from pannier.v1.admin_pb2 import GetStatsResponse, NamespaceStats

_HOME, _ERASE_TO_LINE_END, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def register_top(commands: Commands) -> None:
    parser = commands.add_parser(
        "top",
        help="watch rates, tier shares, latency and hot keys",
        description="Shows one sidecar's traffic in each interval, until Ctrl-C.",
    )
    parser.add_argument("-n", "--namespace", type=text, help="default: all")
    add_connection_options(parser, timeout=10)
    parser.add_argument(
        "--interval", type=duration, default=1, metavar="DURATION", help="default: 1s"
    )
    parser.add_argument(
        "--count",
        type=int,
        metavar="N",
        help="stop after N intervals; default: never on a terminal, and 1 in a pipe",
    )
    parser.add_argument(
        "--keys", type=int, default=5, metavar="N", help="hot keys per namespace; default: 5"
    )
    parser.set_defaults(run=run_top)


def run_top(args: argparse.Namespace) -> int:
    from pannier.v1 import admin_pb2
    from pannier_sidecar.cli.stubs import connect_admin

    if args.interval <= 0 or (args.count is not None and args.count <= 0):
        raise CommandError("--interval and --count must be more than 0")
    if not 0 <= args.keys <= 100:
        raise CommandError("--keys must be from 0 to 100")
    is_terminal = sys.stdout.isatty()
    count = args.count or (None if is_terminal else 1)
    request = admin_pb2.GetStatsRequest(hot_keys=args.keys)
    with connect_admin(args) as admin:
        before = admin.GetStats(request, timeout=args.timeout)
        if args.namespace is not None and args.namespace not in before.namespaces:
            known = ", ".join(sorted(before.namespaces))
            raise CommandError(f"unknown namespace {args.namespace!r}; known: {known}")
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(args.interval)
            after = admin.GetStats(request, timeout=args.timeout)
            if after.member != before.member:
                raise CommandError("the sidecar has been restarted", Exit.FAILED)
            traffic, before = traffic_between(before, after, args.namespace), after
            if args.json:
                print(json.dumps(traffic), flush=True)
            elif is_terminal and count is None:
                _redraw(describe(traffic))
            else:
                print("\n".join(describe(traffic)), end="\n\n", flush=True)
    return Exit.OK


def _redraw(lines: list[str]) -> None:
    width, height = shutil.get_terminal_size()
    shown = "".join(f"{line[: width - 1]}{_ERASE_TO_LINE_END}\n" for line in lines[: height - 1])
    print(_HOME + shown + _ERASE_BELOW, end="", flush=True)


# What happened between two readings of a sidecar's counters.


Interval = dict[str, Any]

_MIB = 1 << 20
_HIT_TIERS = ("near", "l1", "l2")
_KEY_LISTS = {"hot_keys": "hot keys", "mismatched_keys": "keys that differed from the origin"}


def traffic_between(
    before: "GetStatsResponse", after: "GetStatsResponse", only: str | None
) -> Interval:
    seconds = after.clock_seconds - before.clock_seconds
    namespaces = {
        name: _of_namespace(before.namespaces[name], stats, seconds, after.bound_seconds)
        for name, stats in sorted(after.namespaces.items())
        if only in (None, name)
    }
    return {
        "member": after.member,
        "seconds": seconds,
        "trusted": after.trusted,
        "l1_bytes": after.l1_bytes,
        "l1_max_bytes": after.l1_max_bytes,
        "namespaces": namespaces,
    }


def describe(traffic: Interval) -> list[str]:
    memory = f"L1 {traffic['l1_bytes'] / _MIB:,.1f} of {traffic['l1_max_bytes'] / _MIB:,.1f} MiB"
    trust = "trusted" if traffic["trusted"] else "NOT TRUSTED"
    rows = [("NAMESPACE", "READS/S", "HITS", "SHARE", "P50", "P99", "INVALIDATED/S", "ENTRIES")]
    keys: list[str] = []
    for name, its in traffic["namespaces"].items():
        rates = (f"{its[what + '_per_second']:,.1f}" for what in ("reads", "invalidations"))
        hits = "-" if its["hit_share"] is None else f"{its['hit_share']:.1%}"
        rows.append((name, next(rates), hits, "", "", "", next(rates), f"{its['entries']:,}"))
        for tier, part in its["tiers"].items():
            rate, share = f"{part['reads_per_second']:,.1f}", f"{part['share']:.1%}"
            times = (show_seconds(part[f"{which}_seconds"]) for which in ("p50", "p99"))
            rows.append((f"  {tier}", rate, "", share, next(times), next(times), "", ""))
        for field, title in _KEY_LISTS.items():
            if its[field]:
                keys += "", f"{name}: {title}", *(f"  {key}" for key in its[field])
    heading = f"{traffic['member']}  {trust}  {memory}"
    return [printable(heading), "", *table(rows), *map(printable, keys)]


def _of_namespace(
    before: "NamespaceStats", after: "NamespaceStats", seconds: float, bounds: Sequence[float]
) -> Interval:
    counts = {
        tier: [
            max(new - old, 0)
            for new, old in zip_longest(times.counts, before.reads[tier].counts, fillvalue=0)
        ]
        for tier, times in after.reads.items()
    }
    reads = {"near": max(after.near_hits - before.near_hits, 0)}
    reads |= {tier: sum(its) for tier, its in sorted(counts.items())}
    total = sum(reads.values())
    tiers = {
        tier: {
            "reads_per_second": count / seconds,
            "share": count / total,
            # Clients count their near hits, but do not time them.
            "p50_seconds": _quantile(0.5, counts[tier], bounds) if tier in counts else None,
            "p99_seconds": _quantile(0.99, counts[tier], bounds) if tier in counts else None,
        }
        for tier, count in reads.items()
        if count
    }
    return {
        "reads_per_second": total / seconds,
        "hit_share": sum(reads.get(tier, 0) for tier in _HIT_TIERS) / total if total else None,
        "invalidations_per_second": max(after.invalidations - before.invalidations, 0) / seconds,
        "entries": after.entries,
        "tiers": tiers,
        "hot_keys": list(after.hot_keys),
        "mismatched_keys": list(after.mismatched_keys),
    }


def _quantile(share: float, counts: Sequence[int], bounds: Sequence[float]) -> float:
    """Interpolates within its bucket, as Prometheus's histogram_quantile does."""
    rank = share * sum(counts)
    buckets = zip((0, *bounds), bounds, counts, accumulate(counts), strict=False)
    for lower, upper, count, so_far in buckets:
        if so_far >= rank:
            return upper - (upper - lower) * (so_far - rank) / count
    return bounds[-1]


# `pannier fleet`: lists the sidecars that share a Redis, and how far behind each is.


def register_fleet(commands: Commands) -> None:
    parser = commands.add_parser(
        "fleet",
        help="list the fleet's members and their lag",
        description="Sends an empty entry through the invalidation log, and times each member.",
    )
    add_connection_options(parser, timeout=60)
    parser.set_defaults(run=run_fleet)


def run_fleet(args: argparse.Namespace) -> int:
    from pannier.v1 import admin_pb2
    from pannier_sidecar.cli.stubs import connect_admin, facts_of

    with connect_admin(args) as admin:
        facts = facts_of(admin.ListMembers(admin_pb2.ListMembersRequest(), timeout=args.timeout))
    silent = [member for member in facts["members"] if member["lag_seconds"] is None]
    if args.json:
        print(json.dumps(facts))
    else:
        rows = [("MEMBER", "LAG", "TRUSTED FOR")]
        for member in facts["members"]:
            name, lag, trust = member["name"], member["lag_seconds"], member["trust_seconds"]
            rows.append(
                (
                    f"{name} (asked)" if name == facts["member"] else name,
                    "no answer" if lag is None else show_seconds(lag),
                    "ran out" if trust is not None and trust <= 0 else show_seconds(trust),
                )
            )
        print("\n".join(table(rows)))
        if not facts["has_redis"]:
            say("this sidecar has no `redis`, so it is alone")
    return Exit.UNKNOWN if silent else Exit.OK
