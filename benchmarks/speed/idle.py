"""How soon a sidecar is ready, and what it takes before anything is cached."""

import time

from .bench import HTTP, Bench, Fleet
from .table import Row, Sample

START = Row("From the start to serving", "seconds", at_most=1)
MEMORY = Row("Memory when idle", "MiB", at_most=75)


def start_and_idle(bench: Bench) -> None:
    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        origin = {"type": "http", "url": f"http://{bench.http_origin.address}/{{key}}"}
        began = time.perf_counter()
        with fleet.pod(namespaces={HTTP: {"origin": origin}}) as pod:
            seconds = time.perf_counter() - began
            return {START: Sample(seconds), MEMORY: Sample(pod.rss_bytes() / 2**20)}

    bench.compare(bench.fleets(), one_round)
