"""The Redis port's figures count only if the checks on redis-benchmark's runs can fail."""

import pytest

from benchmarks.support import processes
from benchmarks.support.processes import BenchmarkError
from benchmarks.support.redis_benchmark import Load, run, store

CALLS = 1600


@pytest.fixture(scope="module")
def servers():
    with processes.redis_server() as redis, processes.redis_port(redis, [Load.prefix]) as port:
        yield redis, port


@pytest.mark.parametrize(
    ("load", "is_hit"),
    [
        (Load(depth=16), True),
        (Load("MGET", keys_per_call=3), True),
        (Load(prefix="other:"), False),
        (Load("SET"), False),
    ],
)
def test_a_run_fails_if_the_other_server_answers(servers, load, is_hit):
    store(load, *servers)
    report = run(load, *servers, CALLS, from_l1=is_hit)
    assert report.calls == CALLS
    assert report.per_second > 0 < report.p99_us
    with pytest.raises(BenchmarkError, match="Redis got"):
        run(load, *servers, CALLS, from_l1=not is_hit)


def test_hits_of_absent_keys_fail_the_run(servers):
    with pytest.raises(BenchmarkError, match="do not exist"):
        run(Load(value_bytes=1), *servers, CALLS, from_l1=True)


def test_a_wrong_value_fails_the_run(servers):
    with processes.redis_server() as other, pytest.raises(BenchmarkError, match="wrong value"):
        store(Load(value_bytes=2), other, servers[1])
