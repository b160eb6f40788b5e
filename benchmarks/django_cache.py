"""python -m benchmarks.django_cache: PannierCache beside Django's RedisCache and LocMemCache."""

import argparse
import asyncio
import statistics
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import django
from django.conf import settings
from django.core.cache import BaseCache, caches

from benchmarks.support import processes
from benchmarks.support.processes import HOST, SERVER_CORE, BenchmarkError
from benchmarks.support.results import Targets, print_table

REDIS, LOCMEM = "RedisCache", "LocMemCache"
HOT, SIDECAR, TCP = "Pannier, hot", "Pannier, from the sidecar", "Pannier, from the sidecar by TCP"
TURN_SECONDS = 0.03
KEYS = [f"key{number}" for number in range(20)]
VALUES = {
    "session, 200 B": {"_auth_user_id": "42", "_auth_user_hash": "f" * 64, "theme": "d" * 80},
    "fragment, 10 KB": "<li>tea</li>" * 833,
    "page, 100 KB": b"<li>tea</li>" * 8_333,
    "page, 900 KB": b"<li>tea</li>" * 75_000,
}
SMALL = next(iter(VALUES))
Work = Callable[[BaseCache, Any], float]
"""Takes a cache and the value that it holds, and returns the seconds that one call takes."""


def timed(call: Callable[[], Any], expected: Any) -> float:
    start, calls = perf_counter(), 0
    while (spent := perf_counter() - start) < TURN_SECONDS:
        for _ in range(4):
            result = call()
        calls += 4
    if result != expected:
        raise BenchmarkError("a cache gave a wrong reply")
    return spent / calls


def get(cache: BaseCache, value: Any) -> float:
    return timed(lambda: cache.get(KEYS[0]), value)


def get_many(cache: BaseCache, value: Any) -> float:
    return timed(lambda: cache.get_many(KEYS), dict.fromkeys(KEYS, value))


def set_(cache: BaseCache, value: Any) -> float:
    return timed(lambda: cache.set(KEYS[0], value), None)


def set_many(cache: BaseCache, value: Any) -> float:
    values = dict.fromkeys(KEYS, value)
    return timed(lambda: cache.set_many(values), [])


def incr(cache: BaseCache, value: Any) -> float:
    cache.set("count", 0)
    return timed(lambda: cache.incr("count") > 0, True)


def aget_on(runner: asyncio.Runner) -> Work:
    async def aget(cache: BaseCache, value: Any) -> float:
        start, calls = perf_counter(), 0
        while (spent := perf_counter() - start) < TURN_SECONDS:
            if await cache.aget(KEYS[0]) != value:
                raise BenchmarkError("a cache gave a wrong reply")
            calls += 1
        return spent / calls

    return lambda cache, value: runner.run(aget(cache, value))


def start_servers(stack: ExitStack) -> None:
    redis = stack.enter_context(processes.redis_server(SERVER_CORE))
    unix = f"unix://{stack.enter_context(tempfile.TemporaryDirectory())}/pannier.sock"
    tcp, url = f"{HOST}:{processes.free_port()}", f"redis://{redis.address}"
    stack.enter_context(processes.sidecar({"listen": [unix, tcp], "redis": {"url": url}}))
    pannier, no_near_cache = "pannier.django.PannierCache", {"near_cache_bytes": 0}
    settings.configure(
        CACHES={
            REDIS: {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url},
            LOCMEM: {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
            HOT: {"BACKEND": pannier, "LOCATION": unix},
            SIDECAR: {"BACKEND": pannier, "LOCATION": unix, "OPTIONS": no_near_cache},
            TCP: {"BACKEND": pannier, "LOCATION": tcp, "OPTIONS": no_near_cache},
        }
    )
    django.setup()


def measure(work: Work, value: Any, turns: int) -> dict[str, float]:
    """Times the caches in turns, so that a slow spell of the machine falls on all of them alike."""
    for name in (REDIS, LOCMEM, HOT):
        caches[name].set_many(dict.fromkeys(KEYS if work is get_many else KEYS[:1], value))
    times = [{name: work(caches[name], value) for name in caches} for _ in range(turns + 1)]
    return {name: statistics.median(turn[name] for turn in times[1:]) * 1e6 for name in caches}


def report(rows: Mapping[str, Mapping[str, float]]) -> None:
    cells = [[name, *(f"{each:,.1f}" for each in row.values())] for name, row in rows.items()]
    print_table("Microseconds a call", ["", *caches], cells)
    targets = Targets()
    for value in VALUES:
        row = rows[name := f"get, {value}"]
        targets.at_least(f"{name}: RedisCache / hot", row[REDIS] / row[HOT], 5)
        targets.at_most(f"{name}: sidecar / RedisCache", row[SIDECAR] / row[REDIS], 1.2)
    targets.at_most("set: sidecar / RedisCache", rows["set"][SIDECAR] / rows["set"][REDIS], 2.5)
    targets.print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15, help="of 30 ms for each figure")
    turns = parser.parse_args().turns
    print(processes.describe_machine())
    processes.take_client_core()
    try:
        with ExitStack() as stack:
            start_servers(stack)
            rows = {f"get, {name}": measure(get, value, turns) for name, value in VALUES.items()}
            aget = aget_on(stack.enter_context(asyncio.Runner()))
            others = {"aget": aget, "get_many of 20": get_many, "set": set_}
            others |= {"set_many of 20": set_many, "incr": incr}
            rows |= {name: measure(work, VALUES[SMALL], turns) for name, work in others.items()}
    except BenchmarkError as error:
        parser.exit(1, f"{error}\n")
    report(rows)


if __name__ == "__main__":
    main()
