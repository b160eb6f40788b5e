"""A sidecar that is frozen or restarting, as the blocking client sees it.

tests/clients/every_language has the same for AsyncClient.
"""

import asyncio
import os
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from time import monotonic

import pytest

import pannier
from pannier.testing import Sidecar
from tests.support.waiting import eventually

TIMEOUT = 0.4


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar({"namespaces": {"default": {"lease_ttl": 600, "lease_takeover": 600}}}) as sidecar:
        yield sidecar


@contextmanager
def frozen(sidecar):
    sidecar._process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, sidecar._process.pid, os.WSTOPPED)
        yield
    finally:
        sidecar._process.send_signal(signal.SIGCONT)


def errors_of(call, count):
    errors = []
    for _ in range(count):
        with pytest.raises(pannier.PannierError) as error:
            call()
        errors.append(error.type)
    return errors


def test_a_waiter_outlasts_a_slow_load_but_not_a_frozen_sidecar(sidecar):
    loading, go_on = Event(), Event()

    def slow(key):
        loading.set()
        go_on.wait(30)
        return b"slow"

    holder, client = pannier.Client(sidecar.address), pannier.Client(sidecar.address, timeout=1)
    with holder, client, ThreadPoolExecutor() as pool:
        pool.submit(holder.namespace("default").get_or_load, "slow", slow)
        loading.wait(30)
        waiter = pool.submit(client.namespace("default").get_or_load, "slow", lambda _: b"own")
        with pytest.raises(TimeoutError):
            waiter.result(1.2)
        with frozen(sidecar):
            assert waiter.result(10) == b"own"
        go_on.set()
        assert client.stats()[2:5] == (1, 1, 1)


def test_only_the_first_calls_wait_and_a_probe_ends_the_outage(sidecar):
    with pannier.Client(sidecar.address, timeout=TIMEOUT) as client:
        things = client.namespace("default")
        things.get_or_load("a", lambda _: b"old", timeout=30)
        with frozen(sidecar):
            errors = errors_of(lambda: things.get("b"), 20)
            assert errors == [pannier.DeadlineExceeded] * 3 + [pannier.Unreachable] * 17
            assert things.get_or_load_many(["b", "c"], lambda _: {"b": b""}) == {"b": b""}
            assert errors_of(lambda: things.invalidate("a"), 1) == [pannier.Unreachable]
            assert not client.stats().connected
        asyncio.run(eventually(lambda: client.stats().connected))
        assert things.get("a", timeout=30) is None


def test_a_sidecar_that_ends_no_tls_handshake_is_frozen_too():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address, tls = f"127.0.0.1:{silent.getsockname()[1]}", ssl.create_default_context()
        with pannier.Client(address, timeout=0.1, tls=tls) as client:

            def is_frozen():
                with pytest.raises(pannier.Unreachable) as error:
                    client.namespace("default").get("a")
                return "frozen" in str(error.value)

            asyncio.run(eventually(is_frozen))


FORKING = """
import os, sys, pannier
client = pannier.Client(sys.argv[1], timeout=0.05)
def until_frozen():
    timeouts = 0
    while True:
        try:
            client.namespace("default").get("a")
        except pannier.DeadlineExceeded:
            timeouts += 1
        except pannier.Unreachable:
            return timeouts
until_frozen()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
assert client.stats().errors == 0 and until_frozen() >= 3
assert not any(name.startswith("opentelemetry") for name in sys.modules)
"""


def test_a_forked_child_probes_for_itself_and_no_probe_delays_an_exit(sidecar):
    with frozen(sidecar):
        command = [sys.executable, "-W", "ignore", "-c", FORKING, sidecar.address]
        subprocess.run(command, check=True, timeout=30)


def test_a_sidecar_that_has_stopped_is_waited_for_only_briefly():
    with Sidecar() as sidecar, pannier.Client(sidecar.address, connect_wait=4) as client:
        things = client.namespace("default")
        things.get("a")
        sidecar.stop()
        began_at = monotonic()
        assert things.get_or_load("a", lambda _: b"loaded") == b"loaded"
        assert monotonic() - began_at < 1.9
        with pytest.raises(pannier.Unreachable):
            things.get("a")
        assert 1.9 < monotonic() - began_at < 3.9
