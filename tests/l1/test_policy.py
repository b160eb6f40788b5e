"""What L1 keeps, by the hit ratios that its users would see."""

from functools import cache
from itertools import islice
from random import Random

import pytest

from benchmarks.l1 import shapes
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.tools.simulate import (
    Trace,
    lru_hit_ratio,
    optimal_hit_ratio,
    pannier_hit_ratio,
)
from tests.l1.support import MIB, put, read, sweep_all

ROOM = 10_000
MINUTE = 60_000  # reads, at 1,000 a second
HOT_SETS = [(10_000, 0.9), (100_000, 1.0)]


def warm_table(keys, skew):
    table = L1(256 * MIB, ROOM).table()
    traffic = shapes.zipf(Random(1), keys, skew)
    hit_points(table, traffic, 2 * MINUTE)
    return table, traffic


def hit_points(table, traffic, reads, intruders=(), *, burst=True):
    """The traffic's hit ratio in points. The intruders come first, or spread evenly."""
    hits = sent = 0
    for number, key in enumerate(islice(traffic, reads)):
        due = len(intruders) if burst else len(intruders) * (number + 1) // reads
        for intruder in intruders[sent:due]:
            read(table, intruder)
        sent = due
        hits += read(table, key)
    return 100 * hits / reads


@cache
def undisturbed_minutes(keys, skew):
    table, traffic = warm_table(keys, skew)
    return [hit_points(table, traffic, MINUTE) for _ in range(3)]


@pytest.mark.parametrize("burst", [True, False])
@pytest.mark.parametrize("hot_set", HOT_SETS)
def test_a_scan_costs_the_hot_set_under_two_points(hot_set, burst):
    scan = [f"scan{number}" for number in range(50_000)]
    points = hit_points(*warm_table(*hot_set), MINUTE, scan, burst=burst)
    assert undisturbed_minutes(*hot_set)[0] - points < 2


@pytest.mark.parametrize(("hot_set", "burst"), [(HOT_SETS[0], False), (HOT_SETS[1], True)])
def test_a_monitors_sweep_costs_the_hot_set_under_two_points(hot_set, burst):
    table, traffic = warm_table(*hot_set)
    sweep = [f"sweep{number}" for number in range(18_000)]
    for undisturbed in undisturbed_minutes(*hot_set):
        assert undisturbed - hit_points(table, traffic, MINUTE, sweep, burst=burst) < 2


@pytest.mark.parametrize("scanned_per_second", [0, 1000])
def test_a_key_that_turns_hot_is_served_by_its_third_request(scanned_per_second):
    table, traffic = warm_table(100_000, 0.9)
    for second, (before, after) in enumerate([(500, 499), (1, 998), (998, 1)] * 5):
        key = f"rising{second}"
        for pause in (before, after):
            read(table, key)
            scan = [f"{key}/{pause}/{n}" for n in range(scanned_per_second * pause // 1000)]
            hit_points(table, traffic, pause, scan, burst=False)
        assert read(table, key)


@pytest.mark.parametrize("max_entries", [None, 1000])
def test_negative_entries_cannot_push_out_real_ones(max_entries):
    l1 = L1(100 * MIB if max_entries else 250_000, max_entries)
    real, made_up = l1.table(), l1.table()
    for number in range(2000):
        read(real, f"{number}")
    held = len(real)
    for number in range(20_000):
        read(made_up, f"{number}", found=False)
        assert read(made_up, f"{number}", found=False)
    assert 0 < len(made_up) <= 0.06 * held
    assert len(real) >= 0.94 * held


def test_a_negative_entry_in_demand_outlives_a_flood():
    table = L1(MIB, 1000).table()
    read(table, "deleted", found=False)
    for number in range(2000):
        assert read(table, "deleted", found=False)
        read(table, f"{number}", found=False)


@pytest.mark.parametrize("how", ["drop", "expiry", "replacement", "clear"])
def test_popularity_survives(how):
    l1 = L1(MIB, 200)
    table, others = l1.table(), l1.table()
    for number in range(1000):
        read(others, f"old{number}")
        read(table, "popular")
    if how == "drop":
        table.drop("popular")
    elif how == "clear":
        table.clear()
    else:
        put(table, "popular", b"new" * 20, keep_until=1 if how == "expiry" else 9)
    sweep_all(l1, 2)
    assert read(table, "popular") == (how == "replacement")
    read(table, "unknown")
    for number in range(600):
        read(others, f"new{number}")
    assert table.peek("popular")
    assert not table.peek("unknown")


def test_peeks_and_unanswered_hits_leave_no_trace():
    def survivors(snoop):
        table = L1(MIB, 100).table()
        for number, key in enumerate(islice(shapes.zipf(Random(1), 1000), 5000)):
            read(table, key)
            if snoop:
                table.peek(f"z{number % 1000}")
                table.hit(f"z{number % 900}", float("inf"))
        return table.hits, [number for number in range(1000) if table.peek(f"z{number}")]

    assert survivors(snoop=True) == survivors(snoop=False)


def test_small_values_are_kept_before_large_ones_that_are_read_as_often():
    table, random = L1(MIB).table(), Random(1)
    for _ in range(20_000):
        number = random.randrange(1000)
        read(table, f"small{number}", bytes(200))
        read(table, f"large{number}", bytes(20_000))
    assert sum(bool(table.peek(f"small{number}")) for number in range(1000)) > 700


def trace_of(keys, reads=100_000):
    return Trace.of(islice(keys, reads))


@pytest.mark.parametrize("shape", ["sessions", "read twice", "latest", "database, recency"])
def test_recency_biased_traffic_is_within_a_point_of_lru(shape):
    trace = trace_of(shapes.SHAPES[shape](Random(3)))
    assert pannier_hit_ratio(trace, 1000) > lru_hit_ratio(trace, 1000) - 0.01


@pytest.mark.parametrize("shape", ["zipf 1.0", "database", "three loops", "recency, loop"])
def test_frequency_biased_traffic_is_well_ahead_of_lru(shape):
    trace = trace_of(shapes.SHAPES[shape](Random(3)))
    assert pannier_hit_ratio(trace, 1000) > lru_hit_ratio(trace, 1000) + 0.06


@pytest.mark.parametrize("keys", [1050, 1500, 4000])
def test_a_loop_comes_near_the_optimum(keys):
    trace = trace_of(shapes.loop(keys), 50_000)
    assert pannier_hit_ratio(trace, 1000) > 0.95 * optimal_hit_ratio(trace, 1000)


def test_the_simulator_agrees_with_the_store_to_the_last_hit():
    keys = [key.ljust(10) for key in islice(shapes.database(Random(1)), 20_000)]
    table = L1(256 * MIB, 500).table()
    assert sum(read(table, key) for key in keys) / 20_000 == pannier_hit_ratio(Trace.of(keys), 500)
