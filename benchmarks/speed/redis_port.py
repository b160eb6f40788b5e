"""The rows of the Redis port: its hits beside Redis, and what passes through beside twemproxy."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import yaml

from benchmarks.clients.distance import far_away
from benchmarks.support import processes, redis_benchmark
from benchmarks.support.processes import HOST, SERVER_CORE, Server, free_port
from benchmarks.support.redis_benchmark import Load

from .bench import Bench, Fleet
from .table import RATE, Row, Sample

NEAR, FAR, TWEMPROXY = "Redis", "far Redis", "twemproxy"
FAR_MICROSECONDS = 300
ONE, FIFTY, DEEP = Load(connections=1), Load(), Load(depth=16)
LARGE, MGET = Load(value_bytes=32 << 10), Load("MGET", keys_per_call=10)
SHAPES = {"1 connection": ONE, "50 connections": FIFTY, "50 connections x 16": DEEP}
NUTCRACKER = "/usr/sbin/nutcracker"
# A first run, which is not counted, shows how many calls fill a round. None has fewer.
FEWEST_CALLS = 3200


def hits(bench: Bench) -> None:
    rows = {
        Row(f"Port hits, {name}", RATE, NEAR, 0.7 if load is DEEP else 0.85): load
        for name, load in SHAPES.items()
    }
    rows[Row("Port hits of 32 KiB, 50 connections", RATE, NEAR)] = LARGE
    rows[Row("Port MGETs of 10 hits, 50 connections", RATE, NEAR)] = MGET
    peer, fleets = _peer(bench, NEAR, SERVER_CORE), _fleets(bench)
    fronts = {fleet.name: _start_port(fleet, fleet.redis) for fleet in fleets}
    _compare(bench, [peer, *fleets], {NEAR: peer.redis, **fronts}, rows, are_hits=True)


def far_hits(bench: Bench) -> None:
    rows = {Row("Port hits, 1 connection, Redis 0.3 ms away", RATE, FAR, 4): ONE}
    fleets, fronts = [_peer(bench, FAR), *_fleets(bench)], {}
    for fleet in fleets:
        far = bench.stack.enter_context(far_away(fleet.redis, FAR_MICROSECONDS))
        fronts[fleet.name] = far if fleet.name == FAR else _start_port(fleet, far)
    _compare(bench, fleets, fronts, rows, are_hits=True)


def passing_through(bench: Bench) -> None:
    reads = {f"GETs, {name}": load for name, load in SHAPES.items()}
    reads |= {"GETs of 32 KiB, 50 connections": LARGE, "MGETs of 10, 50 connections": MGET}
    loads = {f"SETs, {name}": replace(load, command="SET") for name, load in SHAPES.items()}
    loads |= {f"uncached {name}": replace(load, prefix="other:") for name, load in reads.items()}
    rows = {Row(f"Port {name}", RATE, TWEMPROXY, 0.75): load for name, load in loads.items()}
    peer, fleets = _peer(bench, TWEMPROXY), _fleets(bench)
    fronts = {fleet.name: _start_port(fleet, fleet.redis) for fleet in fleets}
    fronts[TWEMPROXY] = bench.stack.enter_context(_twemproxy(peer.redis))
    _compare(bench, [peer, *fleets], fronts, rows, are_hits=False)


def _peer(bench: Bench, name: str, redis_core: int = processes.CLIENT_CORE) -> Fleet:
    return Fleet(name, None, bench.stack.enter_context(processes.redis_server(redis_core)), bench)


def _fleets(bench: Bench) -> list[Fleet]:
    """Leaves out a baseline from before the port."""
    return [
        fleet
        for fleet in bench.fleets(has_go=False)
        if fleet.version and (fleet.version.tree / "sidecar/pannier_sidecar/redis_proxy").exists()
    ]


def _start_port(fleet: Fleet, upstream: Server) -> Server:
    assert fleet.version is not None
    port = processes.redis_port(upstream, [Load.prefix], fleet.version)
    return fleet.bench.stack.enter_context(port)


@contextmanager
def _twemproxy(redis: Server) -> Iterator[Server]:
    """One connection to Redis carries all of its clients, which lets it batch their commands."""
    processes.require(**{NUTCRACKER: "nutcracker"})
    port = free_port()
    pool = {"listen": f"{HOST}:{port}", "servers": [f"{redis.address}:1"], "redis": True}
    pool |= {"preconnect": True, "server_connections": 1, "distribution": "modula"}
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "nutcracker.yml")
        file.write_text(yaml.dump({"pool": pool}))
        command = [NUTCRACKER, "--conf-file", file, "--output", "/dev/stderr"]
        command += ["--pid-file", file.with_suffix(".pid"), "--mbuf-size", str(64 << 10)]
        command += ["--stats-addr", HOST, "--stats-port", str(free_port())]
        with processes.serving(command, port) as server:
            yield server


def _compare(
    bench: Bench,
    fleets: list[Fleet],
    fronts: dict[str, Server],
    rows: dict[Row, Load],
    *,
    are_hits: bool,
) -> None:
    """`fronts` has the server that each fleet's load is sent to."""

    def run(fleet: Fleet, load: Load, calls: int) -> redis_benchmark.Report:
        from_l1 = are_hits and fleet.version is not None
        return redis_benchmark.run(load, fleet.redis, fronts[fleet.name], calls, from_l1=from_l1)

    calls: dict[tuple[str, Load], int] = {}
    for fleet in fleets:
        for load in rows.values():
            redis_benchmark.store(load, fleet.redis, fronts[fleet.name])
            rate = run(fleet, load, FEWEST_CALLS * load.depth).per_second
            calls[fleet.name, load] = max(int(rate * bench.args.seconds), FEWEST_CALLS)

    def measure(fleet: Fleet, load: Load) -> Sample:
        front = fronts[fleet.name]
        with fleet.profiled(front):
            before = front.cpu_seconds()
            report = run(fleet, load, calls[fleet.name, load])
            cpu_seconds = front.cpu_seconds() - before
        seconds = report.calls / report.per_second
        return Sample(
            report.per_second,
            f"{cpu_seconds * 1e6 / report.calls:.1f} µs of CPU a call, "
            f"p99 {report.p99_us:,.0f} µs; "
            f"busy: server {cpu_seconds / seconds:.0%}, load {report.cpu_seconds / seconds:.0%}",
        )

    bench.compare(fleets, lambda fleet: {row: measure(fleet, load) for row, load in rows.items()})
