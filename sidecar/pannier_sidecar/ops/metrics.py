"""Prometheus metrics, read from plain counters when they are scraped. No label holds a key.

They are written one line at a time in the text format, so that a scrape can pause between any two.
prometheus_client builds a whole family before it writes any, which stalls hits for too long.

A series that an alert watches exists from the start, or a rate would miss its first burst.
"""

import os
import resource
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import get_args

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.model import Served
from pannier_sidecar.cache.stats import DURATION_BOUNDS, Shed
from pannier_sidecar.cache.store import REFUSALS
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.server_stats import ServerStats
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.origin_queue import Cause
from pannier_sidecar.redis_proxy.forecast import Row
from pannier_sidecar.redis_proxy.proxy import RedisProxy
from pannier_sidecar.workers.runtime import NamespaceRuntime

VERSION = version("pannier")

SOURCES = ("api", "purge", "set", "pubsub", "postgres", "region", "roll_call")
# These series exist from the start, so that a rate counts their first read.
TIERS = (Served.L1.value, Served.L2.value, Served.ORIGIN.value)

# A name that ends in _total is a counter, and any other a gauge.
BY_NAMESPACE: dict[str, tuple[str, Callable[[NamespaceRuntime], float]]] = {
    "cache_near_hit_total": (
        "Reads that clients' near caches answered, as the clients report them",
        lambda n: n.store.stats.near_hits,
    ),
    "cache_l1_hit_total": (
        "Reads that L1 answered",
        lambda n: n.store.table.hits + n.store.stats.slow_l1_hits,
    ),
    "cache_l1_miss_total": ("Reads that L1 did not answer", lambda n: n.store.stats.l1_misses),
    "cache_l2_hit_total": ("Flights that Redis answered", lambda n: n.store.stats.l2_hits),
    "cache_l2_miss_total": (
        "Flights that Redis had no value for",
        lambda n: n.store.stats.l2_misses,
    ),
    "cache_coalesced_total": ("Reads that joined a flight", lambda n: n.store.stats.coalesced),
    "cache_stale_reply_total": ("Replies marked stale", lambda n: n.store.stats.stale_replies),
    "cache_refresh_total": ("Flights started ahead of need", lambda n: n.store.stats.refreshes),
    "cache_refused_key_total": (
        "Keys that the pattern or the Bloom filter ruled out",
        lambda n: n.store.stats.refused_keys,
    ),
    "cache_redis_full_total": (
        "Writes and leases that Redis refused for want of memory",
        lambda n: n.store.stats.refused_by_full_redis,
    ),
    "cache_l1_entries": ("Entries in L1", lambda n: len(n.store.table)),
    "cache_flights": ("Fetches under way", lambda n: len(n.namespace.reader.airborne)),
    "cache_leases_lent": (
        "Leases that applications hold",
        lambda n: len(n.namespace.client_leases),
    ),
    "cache_tag_marks": ("Tag invalidations remembered", lambda n: len(n.store.marks)),
    "cache_audit_checked_total": ("Keys compared with the origin", lambda n: n.audit.checked),
    "cache_audit_mismatch_total": (
        "Cached values that differed from the origin, with no invalidation",
        lambda n: n.audit.mismatches,
    ),
}
# These rows also name a second label, and read a count for each of its values.
BY_TWO_LABELS: dict[str, tuple[str, str, Callable[[NamespaceRuntime], Mapping[str, float]]]] = {
    "cache_invalidation_total": (
        "Keys, tags and namespaces invalidated, and entries that expired",
        "source",
        lambda n: (
            {source: n.store.stats.invalidations[source] for source in SOURCES}
            | {"ttl": n.store.table.expired + n.store.stats.expired_on_read}
        ),
    ),
    "cache_not_cached_total": (
        "Loaded records that were returned but not cached",
        "reason",
        lambda n: n.store.stats.not_cached,
    ),
    "cache_shed_total": (
        "Times that a full queue gave work up",
        "cause",
        lambda n: {cause: n.store.stats.shed[cause] for cause in get_args(Shed)},
    ),
    "cache_limit_refused_total": (
        "Calls and keys that were turned away at one of the limits",
        "limit",
        lambda n: {limit: n.store.stats.refused[limit] for limit in REFUSALS},
    ),
    "cache_origin_shed_total": (
        "Requests kept from the origin, by cause",
        "cause",
        lambda n: {c: n.backend.gateway.shed[c] for c in get_args(Cause) if n.backend.gateway},
    ),
}
BY_ORIGIN: dict[str, tuple[str, Callable[[Gateway], float]]] = {
    "cache_origin_request_total": ("Requests sent to the origin", lambda o: o.requests),
    "cache_origin_failure_total": ("Requests to the origin that failed", lambda o: o.failures),
    "cache_origin_refused_total": ("Loads refused to spare the origin", lambda o: o.refused),
    "cache_origin_in_flight": ("Requests under way to the origin", lambda o: o.in_flight),
    "cache_origin_concurrency_limit": (
        "The most requests that may be under way, which falls while the origin queues them",
        lambda o: o.concurrency_limit,
    ),
    "cache_origin_queued": ("Keys that wait their turn", lambda o: o.queued),
    "cache_origin_breaker_open": ("1 while the origin counts as down", lambda o: o.breaker_open),
}
BY_PREFIX: dict[str, tuple[str, Callable[[Row], float]]] = {
    "cache_proxy_read_total": ("Keys read by GET and MGET", lambda row: row.reads),
    "cache_proxy_miss_total": (
        "Reads that needed one of their own in Redis, or would if their prefix were cached",
        lambda row: row.misses,
    ),
    "cache_proxy_write_total": ("Keys written through this sidecar", lambda row: row.writes),
    "cache_proxy_hit_ratio": (
        "The share of all reads so far that L1 answered, or would have",
        lambda row: max(1 - row.misses / row.reads, 0) if row.reads else 0,
    ),
    "cache_proxy_memory_bytes": (
        "Memory that the prefix takes in L1, or would",
        lambda row: row.memory_bytes,
    ),
}
OF_REDIS = {
    "evicted_keys": "Keys that Redis evicted, by its own count",
    "keyspace_hits": "Look-ups that found their key, by Redis's own count",
    "keyspace_misses": "Look-ups that found no key, by Redis's own count",
}


@dataclass
class Reloads:
    applied: int = 0
    refused: int = 0
    is_refused: bool = False
    """The latest one was."""
    needs_restart: bool = False


@dataclass
class SidecarCollector:
    context: Context
    runtimes: Mapping[str, NamespaceRuntime]
    fleet: RedisFleet | None
    server: ServerStats | None
    reloads: Reloads
    region: str | None
    shed_counts: Mapping[str, int]
    proxy: RedisProxy | None = None

    def lines(self) -> Iterator[str]:
        identity = f"{_label('region', self.region or '')},{_label('version', VERSION)}"
        yield from _family("cache_info", "Always 1", [(identity, 1)])
        for name, text, value in self._unlabelled():
            yield from _family(name, text, [("", value)])
        shed = [(_label("cause", cause), count) for cause, count in self.shed_counts.items()]
        text = "Calls refused and connections dropped for want of memory or CPU"
        yield from _family("cache_transport_shed_total", text, shed)
        reloads = self.reloads
        outcomes = [('outcome="applied"', reloads.applied), ('outcome="refused"', reloads.refused)]
        yield from _family("cache_reload_total", "Reloads of the settings", outcomes)
        # This is a copy, since a reload may change the namespaces while a scrape is paused.
        runtimes = {_label("namespace", name): its for name, its in self.runtimes.items()}
        yield from _of_namespaces(runtimes)
        yield from _durations(runtimes)
        if self.proxy is not None:
            yield from _of_proxy(self.proxy)
        with suppress(OSError):  # Only Linux has /proc, and reading it takes a free descriptor.
            for name, text, value in _of_process():
                yield from _family(name, text, [("", value)])

    def _unlabelled(self) -> Iterator[tuple[str, str, float]]:
        """Yields the name, description and value of each metric that has a single series."""
        context, l1 = self.context, self.context.l1
        yield "cache_l1_memory_bytes", "Memory that L1 uses", l1.used_bytes
        yield "cache_l1_max_bytes", "Memory that L1 may use", l1.max_bytes
        yield "cache_l1_eviction_total", "Entries evicted for room", l1.evictions
        yield "cache_waiting_calls", "Calls that wait for a flight", context.waiting_calls.used
        yield "cache_waiting_bytes", "Memory that waiting calls hold", context.waiting_bytes.used
        text = "Memory that tag marks, hold-offs and versions take"
        yield "cache_history_bytes", text, context.history.used_bytes
        text = "1 while the sidecar is known to be current with the fleet's invalidations"
        yield "cache_trusted", text, context.clock() < context.trust.until
        text = "1 while the settings file is refused, or has changes that need a restart"
        yield "cache_settings_outdated", text, self.reloads.is_refused or self.reloads.needs_restart
        if (fleet := self.fleet) is None:
            return
        follower, trimmer = fleet.follower, fleet.follower.trimmer
        text = "0 while reads go around Redis"
        yield "cache_redis_connected", text, fleet.connections.is_connected
        yield "cache_fleet_members", "Sidecars that share this Redis", follower.member_count
        yield "cache_log_lag_seconds", "How far behind the last heartbeat was", follower.lag
        yield "cache_log_break_total", "Times that the log broke off", follower.restarts
        yield "cache_trust_lost_total", "Times that trust ran out", follower.alarm.losses
        text = "Memory that the log and the tag marks take in Redis"
        yield "cache_redis_bookkeeping_bytes", text, trimmer.used_bytes
        yield "cache_redis_bookkeeping_max_bytes", "Memory that they may take", trimmer.max_bytes
        yield "cache_pending_invalidations", "Keys and tags not logged yet", fleet.writer.pending
        for name, count in self.server.counts.items() if self.server else ():
            yield f"cache_redis_{name}_total", OF_REDIS[name], count
        if self.server and (memory := self.server.fullest):
            text = "Memory that counts against maxmemory, on the fullest primary"
            yield "cache_redis_memory_bytes", text, memory.used_bytes
            yield "cache_redis_max_memory_bytes", "That primary's maxmemory, or 0", memory.max_bytes


def _of_namespaces(runtimes: Mapping[str, NamespaceRuntime]) -> Iterator[str]:
    for name, (text, read) in BY_NAMESPACE.items():
        yield from _family(name, text, ((label, read(n)) for label, n in runtimes.items()))
    for name, (text, second_label, read_each) in BY_TWO_LABELS.items():
        samples = (
            (f"{label},{_label(second_label, value)}", count)
            for label, runtime in runtimes.items()
            for value, count in list(read_each(runtime).items())
        )
        yield from _family(name, text, samples)
    origins = {label: runtime.backend.gateway for label, runtime in runtimes.items()}
    for name, (text, of_origin) in BY_ORIGIN.items():
        samples = ((label, of_origin(origin) if origin else 0) for label, origin in origins.items())
        yield from _family(name, text, samples)
    # A backend describes further metrics by itself, such as those of its outbox.
    readers: dict[tuple[str, str], dict[str, Callable[[], float]]] = {}
    for label, runtime in runtimes.items():
        for described, reader in runtime.backend.metrics.items():
            readers.setdefault(described, {})[label] = reader
    for (name, text), by_label in readers.items():
        yield from _family(name, text, ((label, read()) for label, read in by_label.items()))


def _of_proxy(proxy: RedisProxy) -> Iterator[str]:
    forecast = proxy.copies.forecast
    for name, text, value in (
        ("cache_proxy_connections", "Clients of the Redis proxy", len(proxy.clients)),
        ("cache_proxy_trusted", "1 while the Redis proxy may answer from L1", proxy.is_trusted),
        (
            "cache_proxy_upper_bound",
            "1 while Redis refuses to track keys, so that hit ratios are upper bounds",
            forecast.is_upper_bound,
        ),
    ):
        yield from _family(name, text, [("", value)])
    rows = {
        f"{_label('prefix', row.prefix)},{_label('cached', str(row.is_cached).lower())}": row
        for row in forecast.busiest()
    }
    for name, (text, read) in BY_PREFIX.items():
        yield from _family(name, text, [(labels, read(row)) for labels, row in rows.items()])


def _durations(runtimes: Mapping[str, NamespaceRuntime]) -> Iterator[str]:
    name = "cache_read_duration_seconds"
    text = "How long a key's read took inside the sidecar. L1's times are sampled"
    yield f"# HELP {name} {text}\n# TYPE {name} histogram\n"
    bounds = [*map(str, DURATION_BOUNDS), "+Inf"]
    for label, runtime in runtimes.items():
        by_tier = runtime.namespace.durations()
        for tier in dict.fromkeys([*TIERS, *by_tier]):
            labels = f'{label},tier="{tier}"'
            counts, seconds = list(accumulate(by_tier[tier].counts)), by_tier[tier].total_seconds
            for bound, count in zip(bounds, counts, strict=True):
                yield f'{name}_bucket{{le="{bound}",{labels}}} {count}.0\n'
            yield f"{name}_count{{{labels}}} {counts[-1]}.0\n"
            yield f"{name}_sum{{{labels}}} {float(seconds)}\n"


def _of_process() -> Iterator[tuple[str, str, float]]:
    """Yields the metrics that Prometheus's own clients have for a process."""
    # proc(5) counts the fields from 1. The second is the program's name, which may hold spaces.
    fields = dict(enumerate(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split(), 3))
    user, system, started, virtual, pages = (int(fields[n]) for n in (14, 15, 22, 23, 24))
    booted_at = int(Path("/proc/stat").read_bytes().partition(b"\nbtime ")[2].split()[0])
    ticks = os.sysconf("SC_CLK_TCK")
    yield "process_virtual_memory_bytes", "Address space that is mapped", virtual
    yield "process_resident_memory_bytes", "Resident memory", pages * resource.getpagesize()
    yield "process_start_time_seconds", "The Unix time of the start", booted_at + started / ticks
    yield "process_cpu_seconds_total", "CPU time, user and system", (user + system) / ticks
    yield "process_open_fds", "Open file descriptors", len(os.listdir("/proc/self/fd"))
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield "process_max_fds", "File descriptors that may be open", most


def _family(name: str, text: str, samples: Iterable[tuple[str, float]]) -> Iterator[str]:
    """Writes one metric.

    Each sample is its labels, as they stand between the braces, and its value.
    """
    kind = "counter" if name.endswith("_total") else "gauge"
    yield f"# HELP {name} {text}\n# TYPE {name} {kind}\n"
    for labels, value in samples:
        yield f"{name}{{{labels}}} {float(value)}\n" if labels else f"{name} {float(value)}\n"


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'
