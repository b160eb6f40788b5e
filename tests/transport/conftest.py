import json
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.waiting import free_port

ROOT = Path(__file__).parents[2]


@contextmanager
def running(kind):
    """Runs the interop server as the daemon runs: in its own process, on uvloop."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        addresses = [f"127.0.0.1:{free_port()}", f"unix://{directory}/interop.sock"]
        command = [sys.executable, "-m", "tests.transport.interop", kind, *addresses]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
            yield dict(zip(["tcp", "unix"], json.loads(process.stdout.readline()), strict=True))
        log.seek(0)
        output = log.read()
    assert process.returncode == 0, output
    if kind == "nghttp2":
        # Nothing that a client does may raise inside the server, unless it asks for a crash.
        assert output.count("Traceback") == output.count("ValueError: asked to crash"), output


@pytest.fixture(scope="package")
def servers():
    """Addresses by transport and socket kind."""
    with running("nghttp2") as ours, running("grpcio") as oracle:
        yield {"nghttp2": ours, "grpcio": oracle}


@pytest.fixture(params=["nghttp2", "grpcio"])
def kind(request):
    return request.param


@pytest.fixture(params=["tcp", "unix"])
def address(request, servers, kind):
    return servers[kind][request.param]


@pytest.fixture
def ours(servers):
    return servers["nghttp2"]["tcp"]


@pytest.fixture
def gate():
    return uuid.uuid4().hex


@pytest.fixture
def socket_path():
    """pytest's own directories can be too long for a socket's address."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "test.sock")
