"""The client inside servers that fork, or that patch the standard library."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

import pannier
from pannier.testing import Sidecar
from tests.support.waiting import eventually

APPS = Path(__file__).parent / "apps"
PROGRAMS = Path(sys.executable).parent
UWSGI = "uwsgi --module web --processes 4 --need-app --die-on-term --http-socket fd://{socket}"
GUNICORN = "gunicorn web --preload --workers 4 --no-control-socket --bind fd://{socket}"


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar({"namespaces": {"things": {"set_hold_off": 0, "lease_ttl": 0.6}}}) as sidecar:
        yield sidecar


@pytest.fixture(autouse=True)
def address(sidecar, monkeypatch):
    monkeypatch.setenv("PANNIER_ADDRESS", sidecar.address)


def run_app(name, *arguments):
    command = [sys.executable, "-W", "ignore", APPS / name, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")


@contextmanager
def serving(command, **env):
    """Yields a function that returns a path's body, and the worker that answered."""

    def get(path):
        with closing(HTTPConnection(*listener.getsockname(), timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read(), response.headers["Worker"]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        program, *options = command.format(socket=listener.fileno()).split()
        server = subprocess.Popen(
            [PROGRAMS / program, *options],
            cwd=APPS,
            env=os.environ | {"UWSGI_VIRTUALENV": sys.prefix} | env,
            pass_fds=[listener.fileno()],
            process_group=0,
        )
        try:
            yield get
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.mark.parametrize(
    ("command", "kinds"),
    [
        (f"{UWSGI} --master", ["sync", "async"]),
        (f"{UWSGI} --threads 3", ["sync", "async"]),
        (GUNICORN, ["sync", "async"]),
        (f"{GUNICORN} --worker-class gevent", ["sync"]),
    ],
    ids=["uwsgi", "uwsgi-threads", "gunicorn", "gunicorn-gevent"],
)
def test_workers_never_get_each_others_values(command, kinds):
    keys = [f"user{n}" for n in range(20)]
    with pannier.Client() as client:
        for key in keys:
            client.namespace("things").set(key, key.encode())

    def ask(n):
        key = keys[n % len(keys)]
        body, worker = get(f"/{kinds[n % len(kinds)]}/{key}")
        assert body == key.encode()
        return worker

    with serving(command) as get, ThreadPoolExecutor(8) as pool:
        workers = set()
        while len(workers) < 2:
            workers.update(pool.map(ask, range(300)))


@pytest.mark.parametrize("command", [UWSGI, f"{UWSGI} --master"], ids=["alone", "master"])
async def test_uwsgis_workers_send_what_was_kept_at_import(sidecar, command, tmp_path):
    with pannier.Client() as client, serving(command, LATE_SOCKET=str(tmp_path / "s")) as get:
        things = client.namespace("things")
        things.set("a", b"old")
        assert get("/threads/")[0] == b"1"
        (tmp_path / "s").symlink_to(sidecar.address.removeprefix("unix://"))
        await eventually(lambda: things.get("a") is None)


@pytest.mark.parametrize("fork", ["c", "python"])
def test_a_child_inherits_nothing_that_can_harm_it(fork, tmp_path):
    run_app("forking.py", fork, tmp_path / "s")


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_green_threads_share_a_client(library, order, tmp_path):
    run_app("green.py", library, order, tmp_path / "s")
