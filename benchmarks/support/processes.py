"""Starts the servers of a benchmark on loopback, each on a chosen core, and ends them."""

import os
import platform
import re
import resource
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from examples.shortener.local_postgres import free_port
from pannier_sidecar.build import describe_build

from .versions import WORKING_TREE, Version, interpreter

HOST = "127.0.0.1"
_START_SECONDS = 30
_STOP_SECONDS = 15
# Linux makes the id of a process's CPU clock from this and the pid: see clock_getcpuclockid(3).
_CPUCLOCK_SCHED = 2

_CORES = sorted(os.sched_getaffinity(0))
# The server under test has a core to itself. The load, and whatever else runs, has another.
SERVER_CORE, CLIENT_CORE = _CORES[-1], _CORES[0]


class BenchmarkError(Exception):
    """The run cannot give honest figures."""


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def cpu_seconds(self) -> float:
        """Reads the process's CPU clock, since /proc counts only in hundredths of a second."""
        return time.clock_gettime(~self.process.pid << 3 | _CPUCLOCK_SCHED)

    def rss_bytes(self) -> int:
        return int(self.process.memory_info().rss)


def take_client_core() -> None:
    """Moves this process, and the load generators that it starts, off the server's core."""
    if SERVER_CORE == CLIENT_CORE:
        raise BenchmarkError("this needs two cores: one for the server and one for the load")
    os.sched_setaffinity(0, {CLIENT_CORE})


def require(**packages: str) -> None:
    """Takes each program that is needed, with the Debian packages that provide it."""
    missing = [names for tool, names in packages.items() if not shutil.which(tool)]
    if missing:
        raise BenchmarkError(f"programs are missing: apt-get install {' '.join(missing)}")


def output_of(command: Sequence[object], **options: Any) -> str:
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if run.returncode:
        raise BenchmarkError(f"{command[0]} failed:\n{run.stdout}{run.stderr}")
    return run.stdout


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def describe_machine() -> str:
    fields = dict(line.split(":", 1) for line in output_of(["lscpu"]).splitlines() if ":" in line)
    model = fields.get("Model name", "").strip()
    python, build = interpreter()
    return (
        f"{model} ({platform.machine()}), {len(_CORES)} cores. "
        f"Sidecars run on {output_of([python, '-V']).strip()}: {python}, {build}. "
        f"Pannier is {describe_build()}."
    )


def watch_steal() -> Callable[[], float]:
    """Returns a function that gives the share of CPU time that other guests have taken since."""
    before = psutil.cpu_times()

    def stolen() -> float:
        after = psutil.cpu_times()
        return float((after.steal - before.steal) / (sum(after) - sum(before)))

    return stolen


@contextmanager
def serving(
    command: Sequence[object],
    port: int,
    *,
    core: int = SERVER_CORE,
    probe: Callable[[], Any] | None = None,
    environment: dict[str, str] | None = None,
) -> Iterator[Server]:
    """Runs a server. It is ready once `probe` raises no OSError, or else once `port` is open."""
    pinned = ["taskset", "--cpu-list", str(core), *map(str, command)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(pinned, stdout=log, stderr=log, env=environment)
        try:
            if not _becomes_ready(
                process, probe or (lambda: socket.create_connection((HOST, port)))
            ):
                log.seek(0)
                raise BenchmarkError(f"{' '.join(pinned)} did not start:\n{log.read()}")
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            finally:
                process.kill()


def _becomes_ready(process: subprocess.Popen[bytes], probe: Callable[[], Any]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            probe().close()
        except OSError:
            time.sleep(0.02)
        else:
            return True
    return False


@contextmanager
def redis_server(core: int = CLIENT_CORE) -> Iterator[Server]:
    require(**{"redis-server": "redis-server"})
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        command = ["redis-server", "--bind", HOST, "--port", port, "--save", "", "--dir", directory]
        with serving(command, port, core=core) as server:
            yield server


@contextmanager
def sidecar(
    settings: dict[str, Any],
    core: int = SERVER_CORE,
    version: Version = WORKING_TREE,
    also_listen: Sequence[str] = (),
) -> Iterator[Server]:
    """Runs `pannier serve` with these settings, on free ports, and waits until it is trusted."""
    port, ops = free_port(), f"{HOST}:{free_port()}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def probe() -> Any:
        direct.open(f"http://{ops}/healthz", timeout=5).close()
        metrics = direct.open(f"http://{ops}/metrics", timeout=5)
        if not re.search(rb"^cache_trusted\S* 1", metrics.read(), re.MULTILINE):
            raise ConnectionError("the sidecar has not joined the fleet yet")
        return metrics

    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "pannier.yaml")
        listen = [f"{HOST}:{port}", *also_listen]
        file.write_text(yaml.dump({"listen": listen, "ops_listen": ops, **settings}))
        command = [interpreter()[0], "-m", "pannier_sidecar", "serve", "--config", file]
        environment = version.environment()
        with serving(command, port, core=core, probe=probe, environment=environment) as server:
            yield server


@contextmanager
def redis_port(
    redis: Server, prefixes: list[str], version: Version = WORKING_TREE
) -> Iterator[Server]:
    """Runs a sidecar in front of `redis`, and gives the port that Redis clients connect to."""
    port = free_port()
    proxy = {"listen": [f"{HOST}:{port}"], "url": f"redis://{redis.address}", "cache": prefixes}
    with sidecar({"redis_proxy": proxy}, version=version) as server:
        yield Server(server.process, port)
