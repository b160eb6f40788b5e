import argparse
import asyncio
import json
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psycopg

import pannier
from pannier.testing import Sidecar
from tests.adapters.transactions import neighbours
from tests.adapters.transactions.support import Shop
from tests.support.postgres import PostgresServer
from tests.support.redis_server import RedisServer

# Each suite's function in run_suite.py, and its source distribution.
SUITES = {
    "cachalot": "*cachalot-*.tar.gz",
    "waffle": "*waffle-*.tar.gz",
    "ratelimit": "*ratelimit-*.tar.gz",
    "throttles": "djangorestframework-*.tar.gz",
}
BACKENDS = ("RedisCache", "PannierCache")
ALIASES = ("default", "other")
SUITE_SECONDS = 1800


def cache_of(backend, alias, server, sidecar):
    if backend == "RedisCache":
        url = f"{server.url}/{ALIASES.index(alias)}"
        return {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}
    return {
        "BACKEND": "pannier.django.PannierCache",
        "LOCATION": sidecar.address,
        "OPTIONS": {"namespace": alias},
    }


def run_suite(suite, backend, folder, postgres):
    """Returns each test's outcome, on a new Redis and a new sidecar."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (archive,) = (folder / "sources").glob(SUITES[suite])
        with tarfile.open(archive) as files:
            files.extractall(scratch / "source", filter="data")
        (source,) = (scratch / "source").iterdir()
        server = RedisServer(scratch)
        stack.callback(server.kill)
        asyncio.run(server.start())
        settings = {"redis": {"url": server.url}, "namespaces": {alias: {} for alias in ALIASES}}
        sidecar = stack.enter_context(Sidecar(settings))
        caches = {alias: cache_of(backend, alias, server, sidecar) for alias in ALIASES}
        servers = json.dumps(caches | {"postgres": postgres.port})
        script, output = Path(__file__).with_name("run_suite.py"), scratch / "outcomes.json"
        with (folder / f"{suite}-{backend}.log").open("w") as log:
            command = [sys.executable, script, suite, servers, output]
            subprocess.run(command, cwd=source, stdout=log, stderr=log, timeout=SUITE_SECONDS)
        if not output.exists():
            sys.exit(f"{suite} did not run on {backend}: see {log.name}")
        return json.loads(output.read_text())


def compare(suite, folder, postgres):
    """Prints the counts and the differences, and returns whether the backends agree."""
    stock, ours = both = [run_suite(suite, backend, folder, postgres) for backend in BACKENDS]
    for backend, outcomes in zip(BACKENDS, both, strict=True):
        counts = ", ".join(f"{n} {what}" for what, n in Counter(outcomes.values()).most_common())
        print(f"{suite:10} {backend:13} {counts}", flush=True)
    for test in sorted(stock.keys() | ours.keys()):
        if stock.get(test) != ours.get(test):
            print(f"  {test}: {stock.get(test)} on RedisCache, {ours.get(test)} on PannierCache")
    # A suite that is broken fails alike on both.
    if is_broken := list(stock.values()).count("passed") <= len(stock) / 2:
        print("  most of the suite does not pass on RedisCache")
    return stock == ours and not is_broken


def run_beside_opentelemetry(postgres):
    orders = neighbours.orders("opentelemetry")
    with (
        Sidecar({"namespaces": {"things": {"set_hold_off": 0}}}) as sidecar,
        pannier.Client(sidecar.address, timeout=30) as client,
        psycopg.connect(host="127.0.0.1", port=postgres.port, user="postgres") as connection,
    ):
        connection.autocommit = True
        for order in orders:
            (things := client.namespace("things")).invalidate(all=True)
            neighbours.run(sidecar, Shop(connection, things), order)
    print(f"Beside cachalot, the debug toolbar and OpenTelemetry: {len(orders)} orders passed")


def main():
    parser = argparse.ArgumentParser(prog="make django-suites")
    parser.add_argument("folder", type=Path, help="holds sources/, and takes the logs")
    parts = [*SUITES, "opentelemetry"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    with PostgresServer() as postgres:
        suites = [suite for suite in SUITES if suite in options.only]
        differing = [suite for suite in suites if not compare(suite, options.folder, postgres)]
        if "opentelemetry" in options.only:
            run_beside_opentelemetry(postgres)
    if differing:
        sys.exit(f"Failed: {', '.join(differing)}. The logs are in {options.folder}.")


main()
