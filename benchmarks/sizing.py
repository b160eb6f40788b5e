"""The CPU that a sidecar takes to start, to be probed, and to serve a pod's steady traffic.

Calls arrive one by one and at random, as an application's do. So each wakes the sidecar, and costs
more than it would in a saturated run.
"""

import argparse
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from .support import go, processes
from .support.processes import CLIENT_CORE, BenchmarkError, Server
from .support.results import print_table
from .support.versions import WORKING_TREE, interpreter

READ, WRITTEN = "read", "written"
# Each as a share of the reads.
FROM_L1, FROM_REDIS, FROM_ORIGIN, SETS, OTHERS_INVALIDATIONS = 0.95, 0.04, 0.01, 0.01, 0.05
HOT = {"first_key": 0, "keys": 1000}
VALUE_BYTES = 1000
PROBES = 20
MIB = 2**20


class Traffic:
    def __init__(self, pod: Server, other: Server) -> None:
        self._pod, self._other = pod, other
        self._next_key = HOT["keys"]
        self._read_once(pod, HOT)

    def measure(self, rate: int, seconds: float) -> tuple[float, int]:
        """Returns the cores that the sidecar took, and the reads that it answered."""
        in_redis, unseen = self._new_keys(rate * seconds), self._new_keys(rate * seconds)
        # Twice what the load is likely to reach.
        in_redis["keys"] = int(2 * FROM_REDIS * rate * seconds) + 50
        self._read_once(self._other, in_redis)
        reads = [
            (self._pod, FROM_L1, {"tiers": "l1", "connections": 4, **HOT}),
            (self._pod, FROM_REDIS, {"tiers": "l2", **in_redis}),
            (self._pod, FROM_ORIGIN, {"tiers": "origin", **unseen}),
        ]
        writes = [
            (self._pod, SETS, {"method": "Set", "namespace": WRITTEN, **HOT}),
            (
                self._other,
                OTHERS_INVALIDATIONS,
                {"method": "Invalidate", **self._new_keys(0)},
            ),
        ]

        def offer(load: tuple[Server, float, dict[str, Any]]) -> int:
            server, share, flags = load
            return _load(server, rate=share * rate, seconds=seconds, **flags).calls

        began, before = time.monotonic(), self._pod.cpu_seconds()
        with ThreadPoolExecutor(len(reads + writes)) as pool:
            calls = pool.map(offer, reads + writes if rate else [])
            time.sleep(seconds)
            answered = sum(list(calls)[: len(reads)])
        return (self._pod.cpu_seconds() - before) / (time.monotonic() - began), answered

    def _new_keys(self, count: float) -> dict[str, int]:
        first, self._next_key = self._next_key, self._next_key + int(count) + 100
        return {"first_key": first, "keys": self._next_key - first}

    def _read_once(self, pod: Server, keys: dict[str, int]) -> None:
        _load(pod, tiers="origin", streams=8, calls=keys["keys"], **keys)


def _load(server: Server, **flags: Any) -> go.Report:
    return go.load(server, **{"namespace": READ, "value_bytes": VALUE_BYTES} | flags)


def measure_probe(path: Path) -> list[str]:
    command = [interpreter()[0], "-m", "pannier_sidecar.probe"]
    environment = WORKING_TREE.environment()
    began, before = time.monotonic(), processes.cpu_seconds_of_children()
    for _ in range(PROBES):
        processes.output_of([*command, path], env=environment)
    cpu, seconds = processes.cpu_seconds_of_children() - before, time.monotonic() - began

    # A socket that never answers holds the probe still while its memory is read.
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(silent_path := f"{path}.silent")
        silent.listen()
        with (
            subprocess.Popen([*command, silent_path], env=environment) as probe,
            silent.accept()[0],
        ):
            own_bytes = psutil.Process(probe.pid).memory_full_info().uss
            probe.kill()
    return [*(f"{each / PROBES * 1000:.0f}" for each in (cpu, seconds)), f"{own_bytes / MIB:.1f}"]


def run(stack: ExitStack, rates: list[int], seconds: float) -> None:
    redis = stack.enter_context(processes.redis_server())
    origin = stack.enter_context(go.origin())
    http = {"type": "http", "url": f"http://{origin.address}/{{key}}"}
    settings = {
        "redis": {"url": f"redis://{redis.address}"},
        "warm_start": {"max_keys": 0},
        "namespaces": {READ: {"ttl": "1h", "l1_ttl": "1h", "origin": http}, WRITTEN: {}},
    }
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pannier.sock")
    other = stack.enter_context(processes.sidecar(settings, CLIENT_CORE))
    began = time.monotonic()
    pod = stack.enter_context(processes.sidecar(settings, also_listen=[f"unix://{path}"]))
    start = [f"{each * 1000:.0f}" for each in (pod.cpu_seconds(), time.monotonic() - began)]
    print_table(
        "Once",
        ["", "CPU ms", "ms", "own MiB"],
        [["A start", *start, f"{pod.rss_bytes() / MIB:.1f}"], ["A probe", *measure_probe(path)]],
    )

    traffic, rows = Traffic(pod, other), []
    idle, _ = traffic.measure(0, seconds)
    for rate in rates:
        cores, reads = traffic.measure(rate, seconds)
        per_read = (cores - idle) * seconds / reads
        rows.append([f"{reads / seconds:,.0f}", f"{cores * 1000:.0f}", f"{per_read * 1e6:.0f}"])
    columns = ["reads a second", "millicores", "CPU µs a read, above idle"]
    print_table("Steadily", columns, [["0", f"{idle * 1000:.0f}", ""], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=int, nargs="+", default=[100, 500, 1000, 5000])
    parser.add_argument("--seconds", type=float, default=8, help="for each rate")
    args = parser.parse_args()
    if min(*args.rates, args.seconds) < 1:
        parser.error("rates and seconds must be at least 1")
    print(processes.describe_machine())
    try:
        processes.take_client_core()
        with ExitStack() as stack:
            run(stack, args.rates, args.seconds)
    except BenchmarkError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
