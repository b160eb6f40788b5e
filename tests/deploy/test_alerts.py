from itertools import accumulate

import yaml

from tests.deploy.tools import EVERYTHING, render, succeed

POD = 'namespace="shop", pannier_fleet="cache", pod="app-0"'
LINKS = f'{POD}, cache_namespace="links"'


def steady(value):
    return f"{value}+0x30"


def per_second(rate):
    return f"0+{rate * 60}x30"


def reads(rate):
    return near_hits(0) | {
        f"cache_l1_hit_total{{{LINKS}}}": per_second(rate / 2),
        f"cache_l1_miss_total{{{LINKS}}}": per_second(rate / 2),
    }


def l1(percent, evictions):
    return reads(1000) | {
        f"cache_l1_memory_bytes{{{POD}}}": steady(percent),
        f"cache_l1_max_bytes{{{POD}}}": steady(100),
        f"cache_l1_eviction_total{{{POD}}}": per_second(evictions),
    }


def loads(rate, of):
    return reads(of) | {f"cache_origin_request_total{{{LINKS}}}": per_second(rate)}


def near_hits(rate):
    return {f"cache_near_hit_total{{{LINKS}}}": per_second(rate)}


def shed(values):
    return loads(100, of=100_000) | {
        f'cache_origin_shed_total{{{LINKS}, cause="overload"}}': values
    }


def bookkeeping(percent):
    return {
        f"cache_redis_bookkeeping_bytes{{{POD}}}": steady(percent),
        f"cache_redis_bookkeeping_max_bytes{{{POD}}}": steady(100),
    }


def on_two_pods(metric, value):
    return {f"{metric}{{{LINKS.replace('app-0', pod)}}}": steady(value) for pod in "ab"}


def redis_memory(used, of):
    return {
        f"cache_redis_memory_bytes{{{POD}}}": steady(used),
        f"cache_redis_max_memory_bytes{{{POD}}}": steady(of),
    }


def misses(percents, rate=100, pod="app-0", start=0):
    """A pod's reads, of which each minute has its own percentage of misses."""
    labels = LINKS.replace("app-0", pod)

    def counter(shares):
        totals = accumulate((share * rate * 0.6 for share in shares), initial=0)
        return " ".join(["_"] * start + [f"{total:.1f}" for total in totals])

    # Redis answers half of the rest.
    half = [(100 - percent) / 2 for percent in percents]
    return {
        f"cache_near_hit_total{{{labels}}}": counter([0] * len(percents)),
        f"cache_l1_hit_total{{{labels}}}": counter(half),
        f"cache_l1_miss_total{{{labels}}}": counter(100 - share for share in half),
        f'cache_read_duration_seconds_count{{{labels}, tier="l1"}}': counter(half),
        f'cache_read_duration_seconds_count{{{labels}, tier="l2"}}': counter(half),
        f'cache_read_duration_seconds_count{{{labels}, tier="miss"}}': counter(percents),
    }


HALVED = [10] * 10 + [55] * 20
EVICTED = f"cache_redis_evicted_keys_total{{{POD}}}"
FULL = f"cache_redis_full_total{{{LINKS}}}"
BURST = "0+0x19 9000+0x10"
REFUSED = f'cache_limit_refused_total{{{LINKS}, limit="max_flights"}}'
DROPPED = f'cache_transport_shed_total{{{POD}, cause="stalled_client"}}'

# Series of one sample a minute, and the one alert that fires after 25 minutes.
CASES = {
    "full and evicting": (l1(91, 50), "PannierL1Thrashing"),
    "full and calm": (l1(99, 5), None),
    "evicting with room": (l1(89, 50), None),
    "many loads": (loads(11, of=1000), "PannierOriginShareHigh"),
    "evicting, but mostly near hits": (l1(91, 50) | near_hits(9000), None),
    "many loads, but mostly near hits": (loads(11, of=1000) | near_hits(9000), None),
    "many loads, even with near hits": (
        loads(110, of=1000) | near_hits(9000),
        "PannierOriginShareHigh",
    ),
    "a hit rate that halves": (misses(HALVED), "PannierHitRateFell"),
    "a hit rate that halves with new pods": (
        misses([10] * 10) | misses([55] * 20, pod="app-1", start=10),
        "PannierHitRateFell",
    ),
    "a hit rate that halves behind near hits": (misses(HALVED) | near_hits(9000), None),
    "a hit rate that halves while nearly idle": (misses(HALVED, rate=0.5), None),
    "a hit rate that dips": (misses([10] * 10 + [20] * 20), None),
    "a hit rate that was always low": (misses([55] * 30), None),
    "a cold start": (misses([10] * 14 + [90] * 3 + [10] * 13), None),
    "Redis evicting": ({EVICTED: per_second(0.1)}, "PannierRedisEvicting"),
    "Redis evicted long ago": ({EVICTED: steady(143)}, None),
    "a failover to a Redis that once evicted": ({EVICTED: "0+0x21 9000+0x8"}, None),
    "a full Redis": (redis_memory(91, of=100), "PannierRedisFull"),
    "a Redis with room": (redis_memory(89, of=100), None),
    "a Redis with no maxmemory": (redis_memory(91, of=0), None),
    "Redis refusing": ({FULL: per_second(1)}, "PannierRedisRefusingWrites"),
    "Redis refusing a burst": ({FULL: BURST}, None),
    "shedding": (shed(per_second(2)), "PannierOriginShedding"),
    "shedding little": (shed(per_second(0.5)), None),
    "shedding a burst": (shed(BURST), None),
    "refusing": ({REFUSED: per_second(1)}, "PannierCallsRefused"),
    "refusing a burst": ({REFUSED: BURST}, None),
    "dropping": ({DROPPED: per_second(1)}, "PannierTransportShedding"),
    "dropping a burst": ({DROPPED: BURST}, None),
    "trust lost often": ({f"cache_trust_lost_total{{{POD}}}": "0+1x30"}, "PannierTrustFlapping"),
    "trust lost once": ({f"cache_trust_lost_total{{{POD}}}": "0+0x19 1+0x10"}, None),
    "a log past its budget": (bookkeeping(150), "PannierRedisBookkeepingFull"),
    "a log at its budget": (bookkeeping(101), None),
    "few loads": (loads(9, of=1000), None),
    "nearly idle": (loads(0.1, of=0.2), None),
    "only scheduled loads": (loads(1, of=0), None),
    "untrusted": ({f"cache_trusted{{{POD}}}": steady(0)}, "PannierTrustLost"),
    "untrusted for a moment": ({f"cache_trusted{{{POD}}}": "1+0x24 0 1"}, None),
    "another fleet": ({f"cache_trusted{{{POD.replace('cache', 'cached')}}}": steady(0)}, None),
    "old writes": (
        on_two_pods("cache_write_behind_oldest_seconds", 61),
        "PannierWriteBehindBacklog",
    ),
    "recent writes": (on_two_pods("cache_write_behind_oldest_seconds", 59), None),
    "lost writes": (
        on_two_pods("cache_write_behind_dead_letters", 1),
        "PannierWriteBehindDeadLetters",
    ),
    "no lost writes": (on_two_pods("cache_write_behind_dead_letters", 0), None),
    "no queue": (on_two_pods("cache_write_behind_reachable", 0), "PannierWriteBehindUnreachable"),
    "a queue": (on_two_pods("cache_write_behind_reachable", 1), None),
    "no drainer": (on_two_pods("cache_outbox_draining", 0), "PannierOutboxStalled"),
    "one drainer": (
        on_two_pods("cache_outbox_draining", 0) | {f"cache_outbox_draining{{{LINKS}}}": steady(1)},
        None,
    ),
    "refused file": ({f"cache_settings_outdated{{{POD}}}": steady(1)}, "PannierSettingsOutdated"),
    "current file": ({f"cache_settings_outdated{{{POD}}}": steady(0)}, None),
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    rules = render(EVERYTHING).one("PrometheusRule")["spec"]
    names = {rule["alert"] for group in rules["groups"] for rule in group["rules"]}
    assert names == {alert for _, alert in CASES.values() if alert}
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [{"series": each, "values": series[each]} for each in series],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing", namespace="shop"})',
                    "eval_time": "25m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
                    * bool(alert),
                }
            ],
        }
        for name, (series, alert) in CASES.items()
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "tests.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests})
    )
    succeed("promtool", "check", "rules", tmp_path / "rules.yaml")
    succeed("promtool", "test", "rules", tmp_path / "tests.yaml")
