"""The servers that are compared, and the turns in which they are measured."""

import argparse
import shlex
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from benchmarks.support import go, processes
from benchmarks.support.processes import SERVER_CORE, Server
from benchmarks.support.versions import UNCOMPILED, WORKING_TREE, Version
from pannier.v1 import cache_pb2 as pb

from .table import BASELINE, GO, PANNIER, SOURCE, Row, Sample, Table

# The namespaces. The Go peer ignores a call's namespace, and always loads over HTTP.
HTTP, BATCHING, TAGGED, ASIDE = "http", "batching", "tagged", "aside"
LASTING = {"ttl": "1h", "l1_ttl": "1h"}
ONE_CALLER = {"connections": 1, "streams": 1}
MANY_CALLERS = {"connections": 4, "streams": 16}
ANY_TIER = "l1,l2,origin"
# More keys than any round can use up.
_KEYS_IN_RANGE = 1_000_000
_PROFILER_START_SECONDS = 0.5


@dataclass(frozen=True)
class Measurement:
    report: go.Report
    cpu_seconds: float
    redis_cpu_seconds: float

    def cpu_per_call(self) -> Sample:
        return self.sample(self.cpu_seconds * 1e6 / self.report.calls)

    def rate(self) -> Sample:
        return self.sample(self.report.calls / self.report.seconds)

    def sample(self, figure: float) -> Sample:
        """The note shows which core was the limit: the server's, or the one of Redis and load."""
        report = self.report
        shares = (
            f"{name} {seconds / report.seconds:.0%}"
            for name, seconds in (
                ("server", self.cpu_seconds),
                ("load", report.cpu_seconds),
                ("Redis", self.redis_cpu_seconds),
            )
        )
        return Sample(
            figure,
            f"{report.calls / report.seconds:,.0f}/s, "
            f"{self.cpu_seconds * 1e6 / report.calls:.1f} µs of CPU a call, "
            f"p99 {report.p99_us:,.0f} µs, {report.by_tier[pb.TIER_L1] / report.calls:.0%} L1; "
            f"busy: {', '.join(shares)}",
        )


@dataclass
class Fleet:
    """One kind of server, with a Redis of its own."""

    name: str
    version: Version | None
    """None for a peer."""
    redis: Server
    bench: "Bench"
    _next_key: int = 0

    def pod(self, core: int = SERVER_CORE, **settings: Any) -> AbstractContextManager[Server]:
        if self.version is None:
            return go.peer(self.redis, self.bench.http_origin, core, stock=self.bench.args.stock_go)
        http = {"type": "http", "url": f"http://{self.bench.http_origin.address}/{{key}}"}
        batching = {"type": "grpc", "target": self.bench.batching_origin.address}
        defaults = {
            "redis": {"url": f"redis://{self.redis.address}"},
            # The peer has no warm start, and a row must know what L1 holds.
            "warm_start": {"max_keys": 0},
            "namespaces": {
                HTTP: {**LASTING, "origin": http},
                BATCHING: {**LASTING, "origin": batching},
                TAGGED: {**LASTING, "origin": batching, "tags": ["product:{key}"]},
                ASIDE: LASTING,
            },
        }
        return processes.sidecar(defaults | settings, core, self.version)

    def new_keys(self, count: int = _KEYS_IN_RANGE) -> dict[str, int]:
        """The load's flags for keys that this fleet has never seen."""
        first, self._next_key = self._next_key, self._next_key + count
        return {"first_key": first, "keys": count}

    def measure(self, pod: Server, **flags: object) -> Measurement:
        with self.profiled(pod):
            before = pod.cpu_seconds(), self.redis.cpu_seconds()
            report = go.load(pod, **flags)
            cpu, redis_cpu = pod.cpu_seconds() - before[0], self.redis.cpu_seconds() - before[1]
        return Measurement(report, cpu, redis_cpu)

    @contextmanager
    def profiled(self, pod: Server) -> Iterator[None]:
        template = self.bench.args.profile
        if not template or self.name != PANNIER:
            yield
            return
        command = shlex.split(template.replace("{pid}", str(pod.process.pid)))
        with subprocess.Popen(command) as profiler:
            try:
                time.sleep(_PROFILER_START_SECONDS)
                yield
            finally:
                profiler.send_signal(signal.SIGINT)


@dataclass
class Bench:
    args: argparse.Namespace
    table: Table
    baseline: Version | None
    http_origin: Server
    batching_origin: Server
    stack: ExitStack = field(default_factory=ExitStack)
    """Holds the servers of the row that is being measured."""

    def fleets(self, *, has_go: bool = True) -> list[Fleet]:
        versions: dict[str, Version | None] = {GO: None} if has_go else {}
        if self.baseline:
            versions[BASELINE] = self.baseline
        if self.args.uncompiled:
            versions[SOURCE] = UNCOMPILED
        versions[PANNIER] = WORKING_TREE
        return [
            Fleet(name, version, self.stack.enter_context(processes.redis_server()), self)
            for name, version in versions.items()
        ]

    def start_pods(self, fleets: Sequence[Fleet], **options: Any) -> dict[str, Server]:
        return {fleet.name: self.stack.enter_context(fleet.pod(**options)) for fleet in fleets}

    def compare(
        self, fleets: Sequence[Fleet], one_round: Callable[[Fleet], dict[Row, Sample]]
    ) -> None:
        """The fleets take turns, so that a noisy moment falls on all of them."""
        samples: dict[Row, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(self.args.rounds):
            for fleet in fleets:
                for row, sample in one_round(fleet).items():
                    samples[row][fleet.name].append(sample)
        for row, by_fleet in samples.items():
            self.table.add(row, by_fleet)


def read_once(pod: Server, tiers: str, keys: dict[str, Any], **flags: object) -> go.Report:
    return go.load(pod, **keys, **MANY_CALLERS, calls=keys["keys"], tiers=tiers, **flags)


def warm(pod: Server, keys: dict[str, Any], **flags: object) -> None:
    """Reads the keys until L1 has them all. Ristretto stores in the background, or not at all."""
    for _ in range(20):
        if read_once(pod, ANY_TIER, keys, **flags).by_tier[pb.TIER_L1] == keys["keys"]:
            return
    raise processes.BenchmarkError(f"L1 does not keep {keys['keys']:,} keys")
