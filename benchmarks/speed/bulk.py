"""The rows of calls with many keys. The Go peer has no such calls."""

import time
from collections.abc import Callable
from typing import TypeVar

import grpc
import psycopg

from benchmarks.support.data import make_key, value_of
from benchmarks.support.processes import HOST, BenchmarkError, Server
from examples.shortener.local_postgres import LocalPostgres
from pannier.v1 import cache_pb2 as pb
from pannier.v1.cache_pb2_grpc import CacheServiceStub

from .bench import BATCHING, LASTING, Bench, Fleet, read_once
from .reads import FILL_SECONDS
from .table import Row, Sample

T = TypeVar("T")
PREWARM_KEYS_PER_SECOND = 20_000
GET_MANY_KEYS = 10_000
POSTGRES = "postgres"
QUERY = "SELECT key, value FROM products WHERE key = ANY($1)"
_TIMEOUT_SECONDS = 60


def prewarm(bench: Bench) -> None:
    row = Row("Prewarm from a batching origin", "µs a key")
    fleets = bench.fleets(has_go=False)
    pods = bench.start_pods(fleets)
    count = int(PREWARM_KEYS_PER_SECOND * bench.args.seconds)

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        pod, keys = pods[fleet.name], fleet.new_keys(count)
        request = pb.PrewarmRequest(namespace=BATCHING, keys=_names(**keys))
        reports, sample = _timed(
            fleet, pod, count, lambda stub: list(stub.Prewarm(request, timeout=_TIMEOUT_SECONDS))
        )
        if reports[-1].loaded != count:
            raise BenchmarkError(f"Prewarm loaded {reports[-1].loaded:,} of {count:,} keys")
        read_once(pod, "l1", keys, namespace=BATCHING)
        return {row: sample}

    bench.compare(fleets, one_round)


def cold_get_many(bench: Bench) -> None:
    row = Row("A cold GetMany of 10,000 keys from Postgres", "µs a key")
    postgres = bench.stack.enter_context(LocalPostgres())
    dsn = f"postgresql://postgres@{HOST}:{postgres.port}/postgres"
    _create_table(dsn, _names(0, GET_MANY_KEYS * (bench.args.rounds + 1)))
    fleets = bench.fleets(has_go=False)
    origin = {"type": "postgres", "dsn": dsn, "query": QUERY}
    pods = bench.start_pods(fleets, namespaces={POSTGRES: {**LASTING, "origin": origin}})
    for fleet in fleets:  # Opens the connections to Postgres.
        read_once(pods[fleet.name], "origin", fleet.new_keys(1000), namespace=POSTGRES)

    def one_round(fleet: Fleet) -> dict[Row, Sample]:
        keys = _names(**fleet.new_keys(GET_MANY_KEYS))
        request = pb.GetManyRequest(namespace=POSTGRES, keys=keys)
        reply, sample = _timed(
            fleet,
            pods[fleet.name],
            len(keys),
            lambda stub: stub.GetMany(request, timeout=_TIMEOUT_SECONDS),
        )
        for key, result in zip(keys, reply.results, strict=True):
            if (result.tier, result.value) != (pb.TIER_ORIGIN, value_of(key)):
                raise BenchmarkError(f"{key} was not loaded from Postgres: {result}")
        return {row: sample}

    bench.compare(fleets, one_round)


def _names(first_key: int, keys: int) -> list[str]:
    return [make_key(200, first_key + number) for number in range(keys)]


def _create_table(dsn: str, keys: list[str]) -> None:
    with psycopg.connect(dsn, autocommit=True) as connection:
        connection.execute("CREATE TABLE products (key text PRIMARY KEY, value bytea)")
        with connection.cursor().copy("COPY products FROM STDIN") as copy:
            for key in keys:
                copy.write_row((key, value_of(key)))
        connection.execute("VACUUM ANALYZE products")


def _timed(
    fleet: Fleet, pod: Server, keys: int, call: Callable[[CacheServiceStub], T]
) -> tuple[T, Sample]:
    """The figure is the caller's wait. The CPU time includes the fills that follow the reply."""
    with grpc.insecure_channel(pod.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = CacheServiceStub(channel)
        stub.Describe(pb.DescribeRequest())
        with fleet.profiled(pod):
            cpu_before, began = pod.cpu_seconds(), time.perf_counter()
            result = call(stub)
            seconds = time.perf_counter() - began
            time.sleep(FILL_SECONDS)
            cpu_us = (pod.cpu_seconds() - cpu_before) * 1e6 / keys
    return result, Sample(seconds * 1e6 / keys, f"{cpu_us:.1f} µs of CPU a key")
