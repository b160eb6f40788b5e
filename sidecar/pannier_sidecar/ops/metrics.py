"""Prometheus metrics, read from plain counters when they are scraped. No label holds a key.

They are written one line at a time in the text format, so that a scrape can pause between any two.
prometheus_client builds a whole family before it writes any, which stalls hits for too long.

A series that an alert watches exists from the start, or a rate would miss its first burst.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate, islice
from typing import TypeVar, get_args

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from pannier_sidecar.cache.model import Served
from pannier_sidecar.cache.namespace import Cache, Namespace
from pannier_sidecar.cache.stats import DURATION_BOUNDS, Shed
from pannier_sidecar.cache.store import REFUSALS
from pannier_sidecar.config.fields import split_host_port
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.inspection import ServerStats
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.origin_calls import Cause
from pannier_sidecar.workers.backend import Running

T = TypeVar("T")

SOURCES = ("api", "purge", "set", "pubsub", "postgres", "region", "roll_call")
# These series exist from the start, so that a rate counts their first read.
TIERS = (Served.L1.value, Served.L2.value, Served.ORIGIN.value)

# A name that ends in _total is a counter, and any other a gauge.
BY_NAMESPACE: dict[str, tuple[str, Callable[[Namespace], float]]] = {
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
    "cache_l1_entries": ("Entries in L1", lambda n: len(n.store.table)),
    "cache_flights": ("Fetches under way", lambda n: len(n.reader.airborne)),
    "cache_leases_lent": ("Leases that applications hold", lambda n: len(n.client_leases)),
    "cache_tag_marks": ("Tag invalidations remembered", lambda n: len(n.store.marks)),
}
# These rows also name a second label, and read a count for each of its values.
BY_NAMESPACE_AND_LABEL: dict[str, tuple[str, str, Callable[[Namespace], Mapping[str, float]]]] = {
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
OF_CACHE: dict[str, tuple[str, Callable[[Cache], float]]] = {
    "cache_l1_memory_bytes": ("Memory that L1 uses", lambda c: c.context.l1.used_bytes),
    "cache_l1_max_bytes": ("Memory that L1 may use", lambda c: c.context.l1.max_bytes),
    "cache_l1_eviction_total": ("Entries evicted for room", lambda c: c.context.l1.evictions),
    "cache_waiting_calls": ("Calls that wait for a flight", lambda c: c.context.waiting_calls.used),
    "cache_waiting_bytes": (
        "Memory that waiting calls hold",
        lambda c: c.context.waiting_bytes.used,
    ),
    "cache_history_bytes": (
        "Memory that tag marks, hold-offs and versions take",
        lambda c: c.context.history.used_bytes,
    ),
    "cache_trusted": (
        "1 while the sidecar is known to be current with the fleet's invalidations",
        lambda c: c.context.clock() < c.context.trust.until,
    ),
}
OF_FLEET: dict[str, tuple[str, Callable[[RedisFleet], float]]] = {
    "cache_redis_connected": (
        "0 while reads go around Redis",
        lambda f: f.connections.is_connected,
    ),
    "cache_fleet_members": ("Sidecars that share this Redis", lambda f: f.follower.member_count),
    "cache_log_lag_seconds": ("How far behind the last heartbeat was", lambda f: f.follower.lag),
    "cache_log_break_total": ("Times that the log broke off", lambda f: f.follower.restarts),
    "cache_trust_lost_total": ("Times that trust ran out", lambda f: f.follower.alarm.losses),
    "cache_redis_bookkeeping_bytes": (
        "Memory that the log and the tag marks take in Redis",
        lambda f: f.follower.trimmer.used_bytes,
    ),
    "cache_redis_bookkeeping_max_bytes": (
        "Memory that they may take",
        lambda f: f.follower.trimmer.max_bytes,
    ),
    "cache_pending_invalidations": ("Keys and tags not logged yet", lambda f: f.writer.pending),
}
BY_RUNTIME: dict[str, tuple[str, Callable[[Running], float]]] = {
    "cache_audit_checked_total": ("Keys compared with the origin", lambda m: m.audit.checked),
    "cache_audit_mismatch_total": (
        "Cached values that differed from the origin, with no invalidation",
        lambda m: m.audit.mismatches,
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


class SidecarCollector:
    def __init__(
        self,
        cache: Cache,
        runtimes: Mapping[str, Running],
        fleet: RedisFleet | None,
        server: ServerStats | None,
        reloads: Reloads,
        region: str | None,
        shed_counts: Mapping[str, int],
    ) -> None:
        self._cache = cache
        self._runtimes = runtimes
        self._fleet = fleet
        self._server = server
        self._reloads = reloads
        self._shed_counts = shed_counts
        self._identity = f"{_label('region', region or '')},{_label('version', version('pannier'))}"
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)

    def lines(self) -> Iterator[str]:
        yield from self._of_sidecar()
        # These are copies, since a reload may change the namespaces while a scrape is paused.
        namespaces, runtimes = _by_label(self._cache.namespaces), _by_label(self._runtimes)
        yield from _of_namespaces(namespaces)
        yield from _of_runtimes(runtimes)
        yield from _durations(runtimes)
        yield generate_latest(self._process).decode()

    def _of_sidecar(self) -> Iterator[str]:
        yield from _family("cache_info", "Always 1", [(self._identity, 1)])
        for name, (text, of_cache) in OF_CACHE.items():
            yield from _family(name, text, [("", of_cache(self._cache))])
        for name, (text, of_fleet) in OF_FLEET.items():
            if self._fleet is not None:
                yield from _family(name, text, [("", of_fleet(self._fleet))])
        for name, count in list(self._server.counts.items()) if self._server else ():
            yield from _family(f"cache_redis_{name}_total", OF_REDIS[name], [("", count)])
        shed = [(_label("cause", cause), count) for cause, count in self._shed_counts.items()]
        text = "Calls refused and connections dropped for want of memory or CPU"
        yield from _family("cache_transport_shed_total", text, shed)
        reloads = self._reloads
        outcomes = [('outcome="applied"', reloads.applied), ('outcome="refused"', reloads.refused)]
        yield from _family("cache_reload_total", "Reloads of the settings", outcomes)
        text = "1 while the settings file is refused, or has changes that need a restart"
        is_outdated = reloads.is_refused or reloads.needs_restart
        yield from _family("cache_settings_outdated", text, [("", is_outdated)])


def _of_namespaces(namespaces: Mapping[str, Namespace]) -> Iterator[str]:
    for name, (text, read) in BY_NAMESPACE.items():
        yield from _family(name, text, ((label, read(n)) for label, n in namespaces.items()))
    for name, (text, second_label, read_each) in BY_NAMESPACE_AND_LABEL.items():
        samples = (
            (f"{label},{_label(second_label, value)}", count)
            for label, namespace in namespaces.items()
            for value, count in list(read_each(namespace).items())
        )
        yield from _family(name, text, samples)


def _of_runtimes(runtimes: Mapping[str, Running]) -> Iterator[str]:
    origins = {label: runtime.backend.gateway for label, runtime in runtimes.items()}
    for name, (text, of_origin) in BY_ORIGIN.items():
        samples = ((label, of_origin(origin) if origin else 0) for label, origin in origins.items())
        yield from _family(name, text, samples)
    shed = (
        (f"{label},{_label('cause', cause)}", origin.shed[cause])
        for label, origin in origins.items()
        if origin
        for cause in get_args(Cause)
    )
    yield from _family("cache_origin_shed_total", "Requests kept from the origin, by cause", shed)
    for name, (text, of_runtime) in BY_RUNTIME.items():
        yield from _family(name, text, ((label, of_runtime(m)) for label, m in runtimes.items()))
    # A backend describes further metrics by itself, such as those of its outbox.
    readers: dict[tuple[str, str], dict[str, Callable[[], float]]] = {}
    for label, runtime in runtimes.items():
        for described, read in runtime.backend.metrics.items():
            readers.setdefault(described, {})[label] = read
    for (name, text), by_label in readers.items():
        yield from _family(name, text, ((label, read()) for label, read in by_label.items()))


def _durations(runtimes: Mapping[str, Running]) -> Iterator[str]:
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


def _family(name: str, text: str, samples: Iterable[tuple[str, float]]) -> Iterator[str]:
    """Writes one metric.

    Each sample is its labels, as they stand between the braces, and its value.
    """
    kind = "counter" if name.endswith("_total") else "gauge"
    yield f"# HELP {name} {text}\n# TYPE {name} {kind}\n"
    for labels, value in samples:
        yield f"{name}{{{labels}}} {float(value)}\n" if labels else f"{name} {float(value)}\n"


def _by_label(by_namespace: Mapping[str, T]) -> dict[str, T]:
    return {_label("namespace", name): each for name, each in by_namespace.items()}


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


# The read-only HTTP port: /metrics and /healthz.


# A scrape writes this many lines in one turn of the loop, which takes about a millisecond.
LINES_PER_TURN = 1000


class OpsServer:
    def __init__(self, metric_lines: Callable[[], Iterator[str]]) -> None:
        self._metric_lines = metric_lines
        self._turn = asyncio.Lock()
        app = web.Application()
        app.add_routes([web.get("/healthz", self._health), web.get("/metrics", self._metrics)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start(self, address: str) -> str:
        """Starts to listen, and returns the address that it is bound to."""
        await self._runner.setup()
        await web.TCPSite(self._runner, *split_host_port(address)).start()
        return f"{address.rpartition(':')[0]}:{self._runner.addresses[0][1]}"

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _health(self, request: web.Request) -> web.Response:
        # Asking Redis or an origin here would let their outage take every pod out of service.
        return web.Response(text="ok\n")

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        await response.prepare(request)
        lines = self._metric_lines()
        with suppress(ConnectionError):  # The scraper gave up.
            while request.method == "GET" and (text := await self._take_slice(lines)):
                await response.write(text.encode())
        return response

    async def _take_slice(self, lines: Iterator[str]) -> str:
        """Renders the next lines: one slice in a turn of the loop, however many scrapes run."""
        async with self._turn:
            await asyncio.sleep(0)
            return "".join(islice(lines, LINES_PER_TURN))
