"""python -m benchmarks.clients [LANGUAGE ...]: a hit from each language, beside a Redis GET."""

import argparse
import importlib
import json
import pkgutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import redis

import pannier
from benchmarks.clients.distance import added_microseconds, far_away
from benchmarks.clients.python import value_of
from benchmarks.support import processes
from benchmarks.support.processes import HOST, SERVER_CORE, BenchmarkError
from benchmarks.support.results import Targets, print_table

DISTANCE_MICROSECONDS = 300
TURN_SECONDS = 0.04
REDIS, FAR_REDIS = "Redis GET on loopback", "Redis GET, 0.3 ms away"
SIDECAR, SIDECAR_TCP, NEAR = "Sidecar hit", "Sidecar hit over TCP", "Near hit"
RATIOS = [(NEAR, REDIS), (SIDECAR, REDIS), (NEAR, FAR_REDIS), (SIDECAR, FAR_REDIS)]


class Case(NamedTuple):
    client: str
    address: str


class Load(NamedTuple):
    size: int
    callers: int

    def __str__(self) -> str:
        return f"{self.size:,} B x {self.callers}"


Times = dict[Load, dict[str, float]]
"""Microseconds a call, for each case."""


@contextmanager
def servers(sizes: list[int]) -> Iterator[dict[str, Case]]:
    """The sidecar's own Redis is the far one, so a read that was no hit would show."""
    with ExitStack() as stack:
        near_redis = stack.enter_context(processes.redis_server(SERVER_CORE))
        far_redis = stack.enter_context(far_away(near_redis, DISTANCE_MICROSECONDS))
        unix = f"unix://{stack.enter_context(tempfile.TemporaryDirectory())}/pannier.sock"
        tcp = f"{HOST}:{processes.free_port()}"
        settings = {"listen": [unix, tcp], "redis": {"url": f"redis://{far_redis.address}"}}
        stack.enter_context(processes.sidecar(settings))
        with pannier.Client(unix) as client, redis.Redis(HOST, near_redis.port) as plain:
            for size in sizes:
                key, value = f"value:{size}", value_of(size)
                plain.set(key, value)
                client.namespace("default").get_or_load(key, {key: value}.get, ttl=3600)
        added = added_microseconds(near_redis, far_redis)
        print(f"The proxy adds {added:.0f} microseconds to a round trip, and shares Redis's core.")
        yield {
            REDIS: Case("redis", near_redis.address),
            FAR_REDIS: Case("redis", far_redis.address),
            SIDECAR: Case("sidecar", unix),
            SIDECAR_TCP: Case("sidecar", tcp),
            NEAR: Case("near", unix),
        }


def measure(
    command: list[str], cases: Mapping[str, Case], loads: list[Load], args: argparse.Namespace
) -> Times:
    """Times the cases in turns, so that a slow spell of the machine falls on all of them alike."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as program:

        def run(case: Case, load: Load, seconds: float) -> float:
            turn = case._asdict() | load._asdict() | {"key": f"value:{load.size}"}
            print(json.dumps(turn | {"seconds": seconds}), file=program.stdin, flush=True)
            if not (line := program.stdout.readline()):
                raise BenchmarkError(f"{command[0]} failed at {turn}")
            result = json.loads(line)
            return result["seconds"] / result["calls"] * 1e6

        for load in loads:
            for case in cases.values():
                run(case, load, args.warm_up)
        times = {}
        for load in loads:
            turns = [
                {name: run(case, load, TURN_SECONDS) for name, case in cases.items()}
                for _ in range(args.turns)
            ]
            times[load] = {name: statistics.median(turn[name] for turn in turns) for name in cases}
        return times


def report(language: str, times: Times, targets: Targets) -> None:
    columns, each = ["Value x callers", *map(str, times)], list(times.values())
    rows = [[name, *(f"{t[name]:,.2f}" for t in each)] for name in each[0]]
    print_table(f"{language}: microseconds a call (time divided by all calls)", columns, rows)
    rows = [[f"{a} / {b}", *(f"{t[a] / t[b]:.3g}" for t in each)] for a, b in RATIOS]
    print_table(f"{language}: ratios of time", columns, rows)
    for load, t in times.items():
        name = f"{language}, {load}:"
        targets.at_most(f"{name} sidecar hit / far GET", t[SIDECAR] / t[FAR_REDIS], 1)
        if load.callers == 1:
            targets.at_least(f"{name} GET / near hit", t[REDIS] / t[NEAR], 10)
            targets.at_most(f"{name} sidecar hit / GET", t[SIDECAR] / t[REDIS], 2)


def main() -> None:
    modules = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
    languages = sorted(modules - {"__main__", "distance"})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("languages", nargs="*", help=f"of {', '.join(languages)}; by default all")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 32_768], help="of values")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--turns", type=int, default=11, help="of 40 ms for each figure")
    parser.add_argument("--warm-up", type=float, default=0.4, help="seconds for each figure")
    args = parser.parse_args()
    if unknown := set(args.languages) - set(languages):
        parser.error(f"there is no program for {', '.join(unknown)}")
    loads = [Load(size, callers) for size in args.sizes for callers in args.callers]
    targets = Targets()
    try:
        commands = {
            name: importlib.import_module(f"{__package__}.{name}").command()
            for name in args.languages or languages
        }
        print(processes.describe_machine())
        processes.take_client_core()
        with servers(args.sizes) as cases:
            for language, command in commands.items():
                report(language, measure(command, cases, loads, args), targets)
    except BenchmarkError as error:
        parser.exit(1, f"{error}\n")
    targets.print()


if __name__ == "__main__":
    main()
