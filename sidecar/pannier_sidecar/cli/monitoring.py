"""The commands that watch running sidecars.

`pannier top` shows live rates, tier shares, latency, hot keys and what misses.
"""

import argparse
import itertools
import json
import shutil
import sys
import time
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any

from pannier.v1.admin_pb2 import (
    GetStatsRequest,
    GetStatsResponse,
    ListMembersRequest,
    NamespaceStats,
    PrefixStats,
)
from pannier.v1.admin_pb2_grpc import AdminServiceStub
from pannier_sidecar.cli.stubs import connect, facts_of
from pannier_sidecar.terminal import CommandError, Exit, printable, say, show_seconds, table

_HOME, _ERASE_TO_LINE_END, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
# Grouping keys by prefix is real work for the sidecar, so it gets at most this share of the time.
_GROUPING_SHARE = 0.1


def run_top(args: argparse.Namespace) -> int:
    if args.interval <= 0 or (args.count is not None and args.count <= 0):
        raise CommandError("--interval and --count must be more than 0")
    if not (0 <= args.keys <= 100 and 0 <= args.prefixes <= 100):
        raise CommandError("--keys and --prefixes must be from 0 to 100")
    is_terminal = sys.stdout.isatty()
    count = args.count or (None if is_terminal else 1)
    request, regroup_at = GetStatsRequest(hot_keys=args.keys), time.monotonic()
    with connect(args) as channel:
        admin = AdminServiceStub(channel)
        before = admin.GetStats(request, timeout=args.timeout)
        if args.namespace is not None and args.namespace not in before.namespaces:
            known = ", ".join(sorted(before.namespaces))
            raise CommandError(f"unknown namespace {args.namespace!r}; known: {known}")
        for _ in itertools.islice(itertools.count(), count):
            time.sleep(args.interval)
            asked_at = time.monotonic()
            request.prefixes = args.prefixes if asked_at >= regroup_at else 0
            after = admin.GetStats(request, timeout=args.timeout)
            if request.prefixes:
                regroup_at = asked_at + (time.monotonic() - asked_at) / _GROUPING_SHARE
            else:
                for name, its in after.namespaces.items():
                    its.prefixes.extend(before.namespaces[name].prefixes)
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
# A prefix with this share of the misses has its last keys shown.
_NOTABLE_SHARE = 0.2
# An older refusal is unlikely to be why the hit rate is low now.
_TOO_LARGE_SHOWN_SECONDS = 600
_KEY_LISTS = {"hot_keys": "hot keys", "mismatched_keys": "keys that differed from the origin"}


def traffic_between(
    before: GetStatsResponse, after: GetStatsResponse, only: str | None
) -> Interval:
    seconds = after.clock_seconds - before.clock_seconds
    namespaces = {
        name: _of_namespace(before.namespaces[name], stats, seconds, after.bound_seconds)
        for name, stats in sorted(after.namespaces.items())
        if only in (None, name)
    }
    proxy = after.HasField("redis_proxy")
    return {
        "member": after.member,
        "seconds": seconds,
        "trusted": after.trusted,
        "l1_bytes": after.l1_bytes,
        "l1_max_bytes": after.l1_max_bytes,
        "namespaces": namespaces,
        **({"redis_proxy": _of_proxy(before, after, seconds)} if proxy else {}),
    }


def _of_proxy(before: GetStatsResponse, after: GetStatsResponse, seconds: float) -> Interval:
    """Rates are the interval's. The share is over all reads so far, which a sample needs."""
    earlier = {(row.prefix, row.is_cached): row for row in before.redis_proxy.prefixes}
    prefixes = {}
    for row in after.redis_proxy.prefixes:
        old = earlier.get((row.prefix, row.is_cached), PrefixStats())
        prefixes[row.prefix] = {
            "cached": row.is_cached,
            "reads_per_second": max(row.reads - old.reads, 0) / seconds,
            "writes_per_second": max(row.writes - old.writes, 0) / seconds,
            "hit_share": max(1 - row.misses / row.reads, 0) if row.reads else None,
            "memory_bytes": row.memory_bytes,
        }
    proxy = after.redis_proxy
    return {"trusted": proxy.trusted, "is_upper_bound": proxy.is_upper_bound, "prefixes": prefixes}


def _describe_proxy(proxy: Interval, l1_max_bytes: int) -> list[str]:
    rows = [("REDIS PREFIX", "READS/S", "WRITES/S", "FROM L1", "MIB", "")]
    for prefix, its in proxy["prefixes"].items():
        rates = (f"{its[what + '_per_second']:,.1f}" for what in ("reads", "writes"))
        share = "-" if its["hit_share"] is None else f"{its['hit_share']:.1%}"
        memory = f"{its['memory_bytes'] / _MIB:,.1f}"
        kind = "cached" if its["cached"] and not proxy["is_upper_bound"] else "forecast"
        name = printable(prefix) or ("(every key)" if its["cached"] else "(other keys)")
        rows.append((name, next(rates), next(rates), share, memory, kind))
    lines = ["", *table(rows)]
    if proxy["is_upper_bound"]:
        lines.append(
            "Each share is an upper bound: Redis refuses to track keys, so none is cached."
        )
    elif not proxy["trusted"]:
        lines.append("Every command passes through: the sidecar's log says why.")
    if sum(its["memory_bytes"] for its in proxy["prefixes"].values()) > l1_max_bytes:
        lines.append("These take more memory than l1.max_bytes, so together they would hit less.")
    return lines


def describe(traffic: Interval) -> list[str]:
    memory = f"L1 {traffic['l1_bytes'] / _MIB:,.1f} of {traffic['l1_max_bytes'] / _MIB:,.1f} MiB"
    trust = "trusted" if traffic["trusted"] else "NOT TRUSTED"
    rows = [("NAMESPACE", "READS/S", "HITS", "SHARE", "P50", "P99", "INVALIDATED/S", "ENTRIES")]
    misses: list[str] = []
    keys: list[str] = []
    for name, its in traffic["namespaces"].items():
        rates = (f"{its[what + '_per_second']:,.1f}" for what in ("reads", "invalidations"))
        hits = "-" if its["hit_share"] is None else f"{its['hit_share']:.1%}"
        rows.append((name, next(rates), hits, "", "", "", next(rates), f"{its['entries']:,}"))
        for tier, part in its["tiers"].items():
            rate, share = f"{part['reads_per_second']:,.1f}", f"{part['share']:.1%}"
            times = (show_seconds(part[f"{which}_seconds"]) for which in ("p50", "p99"))
            rows.append((f"  {tier}", rate, "", share, next(times), next(times), "", ""))
        misses += _describe_prefixes(name, its["prefixes"]) + _describe_too_large(name, its)
        for field, title in _KEY_LISTS.items():
            if its[field]:
                keys += "", f"{name}: {title}", *(f"  {key}" for key in its[field])
    heading = f"{traffic['member']}  {trust}  {memory}"
    proxy = traffic.get("redis_proxy")
    prefixes = _describe_proxy(proxy, traffic["l1_max_bytes"]) if proxy else []
    is_api_used = any(its["tiers"] or its["entries"] for its in traffic["namespaces"].values())
    namespaces = ["", *table(rows)] if is_api_used or not proxy else []
    return [printable(heading), *namespaces, *prefixes, *map(printable, misses + keys)]


def _describe_prefixes(namespace: str, prefixes: list[Interval]) -> list[str]:
    if not prefixes:
        return []
    # Keys can be long, so they come last, where a narrow terminal cuts off no figure.
    rows: list[Sequence[str]] = [("MISSES/S", "PER KEY", "LOADS/S", "SETS/S", "ENTRIES", "MIB")]
    for its in prefixes:
        rates = (f"{its[what + '_per_second']:,.1f}" for what in ("misses", "loads", "sets"))
        per_key = f"{its['misses_per_key']:,.1f}" if its["misses_per_key"] else "-"
        memory = f"{its['memory_bytes'] / _MIB:,.1f}"
        rows.append((next(rates), per_key, *rates, f"{its['entries']:,}", memory))
    names = ["PREFIX", *(_name_of(its["prefix"], prefixes) for its in prefixes)]
    lines = ["", f"{namespace}: by key prefix, over the last minute at most"]
    lines += (f"  {row}  {name}" for row, name in zip(table(rows, left=0), names, strict=True))
    notable = _NOTABLE_SHARE * sum(its["misses_per_second"] for its in prefixes)
    keys = [
        k for its in prefixes if its["misses_per_second"] >= notable for k in its["missed_keys"]
    ]
    if keys:
        lines += "", f"{namespace}: keys that missed lately", *(f"  {key}" for key in keys)
    return lines


def _name_of(prefix: str, prefixes: list[Interval]) -> str:
    """A prefix that begins a longer one stands only for the keys that are left over."""
    is_rest = sum(its["prefix"].startswith(prefix) for its in prefixes) > 1
    return f"{prefix} (other keys)".lstrip() if is_rest or not prefix else prefix


def _describe_too_large(namespace: str, its: Interval) -> list[str]:
    lines = []
    for value in its["too_large_values"]:
        if (age := value["age_seconds"]) < _TOO_LARGE_SHOWN_SECONDS:
            size = f"{value['value_bytes']:,} bytes" if value["value_bytes"] else "size unknown"
            lines.append(f"  {size}, {show_seconds(age)} ago: {value['key']}")
    title = (
        f"{namespace}: too large to cache, {its['too_large_per_second']:,.1f}/s "
        f"(max_value_bytes is {its['max_value_bytes']:,})"
    )
    return ["", title, *lines] if lines else []


def _of_namespace(
    before: NamespaceStats, after: NamespaceStats, seconds: float, bounds: Sequence[float]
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
        "prefixes": [facts_of(row) for row in after.prefixes],
        "too_large_per_second": max(after.too_large - before.too_large, 0) / seconds,
        "too_large_values": [facts_of(value) for value in after.too_large_values],
        "max_value_bytes": after.max_value_bytes,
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


def run_fleet(args: argparse.Namespace) -> int:
    with connect(args) as channel:
        facts = facts_of(AdminServiceStub(channel).ListMembers(ListMembersRequest(), args.timeout))
    silent = [member for member in facts["members"] if member["lag_seconds"] is None]
    if args.json:
        print(json.dumps(facts))
    else:
        rows = [("MEMBER", "LAG", "TRUSTED FOR")]
        for member in facts["members"]:
            name, lag, trust = member["name"], member["lag_seconds"], member["trust_seconds"]
            who = f"{name} (asked)" if name == facts["member"] else name
            behind = "no answer" if lag is None else show_seconds(lag)
            trusted_for = "ran out" if trust is not None and trust <= 0 else show_seconds(trust)
            rows.append((who, behind, trusted_for))
        print("\n".join(table(rows)))
        if not facts["has_redis"]:
            say("this sidecar has no `redis`, so it is alone")
    return Exit.UNKNOWN if silent else Exit.OK
