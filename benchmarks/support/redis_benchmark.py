"""Runs redis-benchmark, which checks no value, and has Redis's own counters check the run."""

import csv
from dataclasses import dataclass

from redis import Redis

from .processes import HOST, BenchmarkError, Server, cpu_seconds_of_children, output_of, require

KEYS = 1000
# The Redis port asks now and then for a key that does not exist, to see whether it may MGET.
_STRAY_MISSES = 10
_MOST_PASSED_SHARE = 0.01


@dataclass(frozen=True)
class Load:
    """One command, on keys that are drawn evenly from `KEYS`."""

    command: str = "GET"
    prefix: str = "cached:"
    connections: int = 50
    depth: int = 1
    value_bytes: int = 200
    keys_per_call: int = 1

    def key(self, number: str) -> str:
        return f"{self.prefix}{self.value_bytes}:{number}"


@dataclass(frozen=True)
class Report:
    calls: int
    per_second: float
    p99_us: float
    cpu_seconds: float


def store(load: Load, redis: Server, front: Server) -> None:
    """Sets the load's keys in Redis, and reads each back through `front`, which warms a cache."""
    # redis-benchmark writes its numbers with 12 digits.
    keys = [load.key(f"{number:012}") for number in range(KEYS)]
    values = [key.encode().ljust(load.value_bytes, b".") for key in keys]
    with _connect(redis) as direct, _connect(front) as client:
        direct.mset(dict(zip(keys, values, strict=True)))
        for key, value in zip(keys, values, strict=True):
            if client.get(key) != value:
                raise BenchmarkError(f"{key} has the wrong value")


def run(load: Load, redis: Server, front: Server, calls: int, *, from_l1: bool) -> Report:
    """Sends the load to `front`. Raises BenchmarkError unless the right server had its keys."""
    require(**{"redis-benchmark": "redis-tools"})
    # It sends whole pipelines.
    calls -= calls % load.depth
    flags = "-h", HOST, "-p", front.port, "-c", load.connections, "-P", load.depth, "-n", calls
    words = [load.command, *[load.key("__rand_int__")] * load.keys_per_call]
    words += ["." * load.value_bytes] if load.command == "SET" else []
    with _connect(redis) as direct:
        direct.config_resetstat()
        cpu_before = cpu_seconds_of_children()
        output = output_of(["redis-benchmark", *flags, "-r", KEYS, "--csv", *words])
        cpu_seconds = cpu_seconds_of_children() - cpu_before
        info = direct.info("all")
    if info["keyspace_misses"] > _STRAY_MISSES:
        raise BenchmarkError(f"the keys of {load} do not exist")
    names = {"get", load.command.lower()}
    passed = sum(info.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in names)
    # A copy lasts a minute, so each key may be read anew in a run.
    if passed > KEYS + _MOST_PASSED_SHARE * calls if from_l1 else passed < calls:
        raise BenchmarkError(f"Redis got {passed:,} commands for {calls:,} calls of {load}")
    [row] = csv.DictReader(output.splitlines())
    return Report(calls, float(row["rps"]), float(row["p99_latency_ms"]) * 1000, cpu_seconds)


def _connect(server: Server) -> Redis:
    # twemproxy hangs up at a HELLO or a CLIENT SETINFO.
    return Redis(HOST, server.port, protocol=2, driver_info=None)
