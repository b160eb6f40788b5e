"""The rows of Set and Invalidate. Each call names another key."""

import time
from collections.abc import Callable

from benchmarks.support import go
from benchmarks.support.processes import CLIENT_CORE, Server

from .bench import ASIDE, BATCHING, MANY_CALLERS, ONE_CALLER, Bench, Fleet, Measurement, read_once
from .reads import FILL_SECONDS
from .table import RATE, Row, Sample

# After each round, this many of its keys are read, to check that the calls had their effect.
CHECKED_KEYS = 50
FOLLOWED_RATE = 3000

Write = Callable[[Fleet, Server, dict[str, object]], Measurement]


def sets(bench: Bench) -> None:
    def write(fleet: Fleet, pod: Server, flags: dict[str, object]) -> Measurement:
        keys = fleet.new_keys()
        measured = fleet.measure(pod, method="Set", namespace=ASIDE, **keys, **flags)
        read_once(pod, "l1,l2", keys | {"keys": CHECKED_KEYS}, namespace=ASIDE)
        return measured

    _compare(bench, "Set", write, floor=0.9)


def invalidations(bench: Bench) -> None:
    def write(fleet: Fleet, pod: Server, flags: dict[str, object]) -> Measurement:
        keys = fleet.new_keys()
        cached = keys | {"keys": CHECKED_KEYS}
        read_once(pod, "origin", cached, namespace=BATCHING)
        time.sleep(FILL_SECONDS / 3)
        measured = fleet.measure(pod, method="Invalidate", namespace=BATCHING, **keys, **flags)
        read_once(pod, "origin", cached, namespace=BATCHING)
        return measured

    _compare(bench, "Invalidate", write, floor=1.1)


def following(bench: Bench) -> None:
    row = Row(f"A pod that follows {FOLLOWED_RATE:,} Sets a second", "% of a core")
    fleets = bench.fleets()
    followers, issuers = bench.start_pods(fleets), bench.start_pods(fleets, core=CLIENT_CORE)
    flags = {"method": "Set", "namespace": ASIDE, "rate": FOLLOWED_RATE}

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        pod = followers[fleet.name]
        with fleet.profiled(pod):
            before = pod.cpu_seconds()
            report = go.load(
                issuers[fleet.name], **fleet.new_keys(), **flags, seconds=bench.args.seconds
            )
            share = (pod.cpu_seconds() - before) / report.seconds
        return {row: Sample(100 * share, f"{report.calls / report.seconds:,.0f}/s")}

    bench.compare(fleets, one_round)


def _compare(bench: Bench, method: str, write: Write, floor: float) -> None:
    alone = Row(f"{method}, one caller", "µs a call", over_peer=0.6)
    together = Row(f"{method}, 64 callers", f"calls {RATE}", over_peer=floor)
    fleets = bench.fleets()
    pods = bench.start_pods(fleets)

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        one, many = (
            write(fleet, pods[fleet.name], {**callers, "seconds": bench.args.seconds})
            for callers in (ONE_CALLER, MANY_CALLERS)
        )
        return {alone: one.sample(1e6 / one.rate().figure), together: many.rate()}

    bench.compare(fleets, one_round)
