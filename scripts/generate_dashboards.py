"""Writes the Grafana dashboards in helm/pannier/dashboards.

Queries use the labels that the chart's PodMonitor gives: `namespace` is Kubernetes', and a cache's
namespace is `cache_namespace`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent.parent / "helm" / "pannier" / "dashboards"
SOURCE = {"type": "prometheus", "uid": "${source}"}
COLUMNS, PANEL_WIDTH, PANEL_HEIGHT = 3, 8, 8
# A counter has a series for each namespace and cause, and those that stay at 0 would fill a legend.
HIDE_ZEROS = {
    "matcher": {"id": "byValue", "options": {"reducer": "allIsZero", "op": "gte", "value": 0}},
    "properties": [
        {"id": "custom.hideFrom", "value": {"legend": True, "tooltip": True, "viz": False}}
    ],
}
RATE_UNITS = "ops", "reqps"
FLEET = 'namespace=~"$namespace", pannier_fleet=~"$fleet"'


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    queries: dict[str, str]
    """By legend."""
    description: str = ""
    is_logarithmic: bool = False


@dataclass(frozen=True)
class View:
    """Which sidecars a dashboard shows, and the label by which it tells their series apart."""

    selector: str
    split: str | None = None

    def legend(self, text: str = "") -> str:
        return f"{{{{{self.split}}}}} {text}".strip() if self.split else text

    def gauge(self, metric: str, *labels: str, how: str = "sum") -> str:
        return self._aggregate(how, f"{metric}{{{self.selector}}}", labels)

    def rate(self, metric: str, *labels: str, how: str = "sum") -> str:
        return self._aggregate(how, f"rate({metric}{{{self.selector}}}[$__rate_interval])", labels)

    def increase(self, metric: str) -> str:
        """For events so rare that their rate a second would be a tiny fraction."""
        return self._aggregate("sum", f"round(increase({metric}{{{self.selector}}}[5m]))", ())

    def reads(self, *labels: str) -> str:
        kinds = "near_hit", "l1_hit", "l1_miss"
        return f"({' + '.join(self.rate(f'cache_{kind}_total', *labels) for kind in kinds)})"

    def hits(self, *labels: str) -> str:
        """Reads that a near cache, L1 or Redis answered."""
        cached = f'cache_read_duration_seconds_count{{{self.selector}, tier=~"l1|l2"}}'
        in_sidecar = self._aggregate("sum", f"rate({cached}[$__rate_interval])", labels)
        return f"({self.rate('cache_near_hit_total', *labels)} + {in_sidecar})"

    def _aggregate(self, how: str, series: str, labels: tuple[str, ...]) -> str:
        if self.split == "region":
            # Only cache_info has the region, and only where one is set.
            info = f'label_replace(cache_info{{{self.selector}}}, "region", "none", "region", "")'
            regions = f"group by (instance, pod, region) ({info})"
            series = f"{series} * on (instance, pod) group_left (region) {regions}"
        return f"{how} by ({', '.join(filter(None, (self.split, *labels)))}) ({series})"


def reads(view: View) -> list[Panel]:
    shares = {
        "near": "cache_near_hit_total",
        "L1": "cache_l1_hit_total",
        "Redis": "cache_l2_hit_total",
        "coalesced": "cache_coalesced_total",
        "origin": "cache_origin_request_total",
    }
    buckets = view.rate("cache_read_duration_seconds_bucket", "tier", "le")
    hit_rate = f"{view.hits('cache_namespace')} / ({view.reads('cache_namespace')} > 0)"
    return [
        Panel(
            "Reads", "reqps", {view.legend("{{cache_namespace}}"): view.reads("cache_namespace")}
        ),
        Panel(
            "Hit rate",
            "percentunit",
            {view.legend("{{cache_namespace}}"): hit_rate},
            "As the application sees it: reads that a near cache, L1 or Redis answered.",
        ),
        Panel(
            "Share of reads by tier",
            "percentunit",
            {
                view.legend(tier): f"{view.rate(name)} / {view.reads()}"
                for tier, name in shares.items()
            },
            "The origin's share counts requests, each of which may carry several keys.",
        ),
        Panel(
            "Latency by tier",
            "s",
            {
                view.legend(
                    f"{{{{tier}}}} p{percent}"
                ): f"histogram_quantile(0.{percent}, {buckets})"
                for percent in (50, 99)
            },
            is_logarithmic=True,
        ),
        _rate(view, "Stale replies", "cache_stale_reply_total", "cache_namespace"),
        _rate(view, "Replies not cached", "cache_not_cached_total", "cache_namespace", "reason"),
        Panel(
            "Waiting",
            "short",
            {
                view.legend("calls"): view.gauge("cache_waiting_calls"),
                view.legend("flights"): view.gauge("cache_flights"),
            },
        ),
        _rate(view, "Refused at a limit", "cache_limit_refused_total", "cache_namespace", "limit"),
        _rate(view, "Shed by the transport", "cache_transport_shed_total", "cause"),
    ]


def memory(view: View) -> list[Panel]:
    return [
        Panel(
            "Memory",
            "bytes",
            {
                view.legend("L1"): view.gauge("cache_l1_memory_bytes"),
                view.legend("L1's budget"): view.gauge("cache_l1_max_bytes"),
                view.legend("resident"): view.gauge("process_resident_memory_bytes"),
            },
        ),
        _rate(view, "L1 evictions", "cache_l1_eviction_total"),
        Panel("CPU cores", "short", {view.legend("cores"): view.rate("process_cpu_seconds_total")}),
    ]


def invalidation(view: View) -> list[Panel]:
    return [
        _rate(view, "Invalidations", "cache_invalidation_total", "source"),
        Panel(
            "Sidecars",
            "short",
            {
                view.legend("running"): view.gauge("cache_trusted", how="count"),
                view.legend("trusted"): view.gauge("cache_trusted"),
                view.legend("connected"): view.gauge("cache_redis_connected"),
            },
            "A sidecar is trusted while it is known to be current with the fleet's invalidations.",
        ),
        _events(view, "Trust lost", "cache_trust_lost_total"),
        _largest(view, "Log lag", "s", "cache_log_lag_seconds"),
        _largest(view, "Invalidations not logged yet", "short", "cache_pending_invalidations"),
        _events(view, "L1 emptied by a log break", "cache_log_break_total"),
        Panel(
            "Audit",
            "ops",
            {
                view.legend("checked"): view.rate("cache_audit_checked_total"),
                view.legend("differed"): view.rate("cache_audit_mismatch_total"),
            },
            "A cached value that differs from the origin's means a missing invalidation.",
        ),
    ]


def backends(view: View) -> list[Panel]:
    origin = {"sent": "request", "failed": "failure", "refused": "refused"}
    redis = {"hits": "keyspace_hits", "misses": "keyspace_misses", "evictions": "evicted_keys"}
    return [
        Panel(
            "Origin requests",
            "reqps",
            {
                view.legend(f"{{{{cache_namespace}}}} {word}"): view.rate(
                    f"cache_origin_{name}_total", "cache_namespace"
                )
                for word, name in origin.items()
            },
        ),
        Panel(
            "Origin queues",
            "short",
            {
                view.legend(f"{{{{cache_namespace}}}} {name.replace('_', ' ')}"): view.gauge(
                    f"cache_origin_{name}", "cache_namespace"
                )
                for name in ("in_flight", "concurrency_limit", "queued")
            },
            "The concurrency limit falls while requests queue inside the origin.",
        ),
        Panel(
            "Sidecars whose breaker is open",
            "short",
            {
                view.legend("{{cache_namespace}}"): view.gauge(
                    "cache_origin_breaker_open", "cache_namespace"
                )
            },
        ),
        _rate(view, "Kept from the origin", "cache_origin_shed_total", "cache_namespace", "cause"),
        Panel(
            "The log and tag marks in Redis",
            "bytes",
            {
                view.legend(word): view.gauge(f"cache_redis_bookkeeping_{name}", how="max")
                for word, name in (("used", "bytes"), ("budget", "max_bytes"))
            },
        ),
        Panel(
            "Redis's own figures",
            "ops",
            {
                view.legend(word): view.rate(f"cache_redis_{name}_total", how="max")
                for word, name in redis.items()
            },
            "For the whole server, with its other users. Every sidecar reports the same.",
        ),
    ]


def write_behind(view: View) -> list[Panel]:
    return [
        _largest(view, title, unit, f"cache_write_behind_{name}", "cache_namespace")
        for title, unit, name in (
            ("Writes queued", "short", "queued"),
            ("Oldest queued write", "s", "oldest_seconds"),
            ("Dead letters", "short", "dead_letters"),
        )
    ]


def outliers() -> list[Panel]:
    pods = View(FLEET, "pod")
    used = f"{pods.gauge('cache_l1_memory_bytes')} / {pods.gauge('cache_l1_max_bytes')}"
    missed = f"{pods.rate('cache_l1_miss_total')} / ({pods.reads()} > 0)"
    return [
        Panel(title, unit, {pods.legend(): f"topk(5, {query})"})
        for title, unit, query in (
            ("Most reads", "reqps", pods.reads()),
            ("Most reads that go past L1", "percentunit", missed),
            ("Fullest L1", "percentunit", used),
        )
    ]


def _rate(view: View, title: str, metric: str, *labels: str) -> Panel:
    return Panel(title, "ops", {view.legend(_named(labels, "all")): view.rate(metric, *labels)})


def _events(view: View, title: str, metric: str) -> Panel:
    return Panel(f"{title}, in 5 minutes", "short", {view.legend("times"): view.increase(metric)})


def _largest(view: View, title: str, unit: str, metric: str, *labels: str) -> Panel:
    legend = view.legend(_named(labels, "most"))
    return Panel(title, unit, {legend: view.gauge(metric, *labels, how="max")})


def _named(labels: tuple[str, ...], otherwise: str) -> str:
    return " ".join(f"{{{{{label}}}}}" for label in labels) or otherwise


def render() -> dict[Path, str]:
    one_pod = _variable("pod", "pod", FLEET) | {"multi": False, "includeAll": False}
    dashboards = {
        "fleet": _dashboard("fleet", _rows(View(FLEET)) | {"Pods that stand out": outliers()}),
        "regions": _dashboard("regions", _rows(View(FLEET, "region"))),
        "pod": _dashboard("pod", _rows(View(f'{FLEET}, pod="$pod"')), one_pod),
    }
    return {
        FOLDER / f"pannier-{name}.json": json.dumps(dashboard, indent=1) + "\n"
        for name, dashboard in dashboards.items()
    }


def _rows(view: View) -> dict[str, list[Panel]]:
    return {
        "Reads": reads(view),
        "Memory and CPU": memory(view),
        "Invalidation": invalidation(view),
        "Origins and Redis": backends(view),
        "Write-behind": write_behind(view),
    }


def _dashboard(name: str, rows: dict[str, list[Panel]], *more: dict[str, Any]) -> dict[str, Any]:
    panels: list[dict[str, Any]] = []
    top = 0
    for title, row in rows.items():
        place = {"x": 0, "y": top, "w": COLUMNS * PANEL_WIDTH, "h": 1}
        panels.append({"type": "row", "title": title, "collapsed": False, "gridPos": place})
        for index, panel in enumerate(row):
            line, column = divmod(index, COLUMNS)
            place = {"x": column * PANEL_WIDTH, "y": top + 1 + line * PANEL_HEIGHT}
            panels.append(
                _graph(panel) | {"gridPos": place | {"w": PANEL_WIDTH, "h": PANEL_HEIGHT}}
            )
        top = place["y"] + PANEL_HEIGHT
    variables = [
        {"name": "source", "type": "datasource", "query": "prometheus"},
        _variable("namespace", "namespace", 'pannier_fleet!=""'),
        _variable("fleet", "pannier_fleet", 'namespace=~"$namespace"'),
        *more,
    ]
    return {
        "uid": f"pannier-{name}",
        "title": f"Pannier / {name.capitalize()}",
        "tags": ["pannier"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [
            {"type": "dashboards", "tags": ["pannier"], "includeVars": True, "keepTime": True}
        ],
        "templating": {"list": variables},
        "panels": [{"id": number} | panel for number, panel in enumerate(panels, 1)],
    }


def _graph(panel: Panel) -> dict[str, Any]:
    axis: dict[str, Any] = {"min": 0}
    if panel.is_logarithmic:
        axis = {"custom": {"scaleDistribution": {"type": "log", "log": 10}}}
    elif panel.unit == "percentunit":
        axis["custom"] = {"axisSoftMax": 1}
    return {
        "type": "timeseries",
        "title": panel.title,
        "description": panel.description,
        "datasource": SOURCE,
        "fieldConfig": {
            "defaults": {"unit": panel.unit, **axis},
            "overrides": [HIDE_ZEROS] if panel.unit in RATE_UNITS else [],
        },
        "options": {"tooltip": {"mode": "multi", "sort": "desc"}},
        "targets": [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
            for index, (legend, query) in enumerate(panel.queries.items())
        ],
    }


def _variable(name: str, label: str, selector: str) -> dict[str, Any]:
    return {
        "name": name,
        "type": "query",
        "datasource": SOURCE,
        "query": f"label_values(cache_info{{{selector}}}, {label})",
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
    }


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
