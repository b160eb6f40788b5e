"""A throwaway PostgreSQL server. The tests and the benchmarks use it too."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

reservations = []


def free_port():
    """Reserves a port, which refuses connections whenever no server listens on it.

    Linux never picks a port that a socket is bound to, for a listener or an outgoing connection.
    That socket does not listen, so a server can still name the port if it sets SO_REUSEADDR, as
    servers do.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("0.0.0.0", 0))
    reservations.append(reservation)
    return reservation.getsockname()[1]


def binary(name):
    """From PANNIER_TEST_POSTGRES (a folder), or Debian's newest version, or the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
    folders = [os.environ.get("PANNIER_TEST_POSTGRES"), *map(str, debian), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    if found is None:
        raise FileNotFoundError(f"PostgreSQL's {name} is not installed")
    return found


class LocalPostgres:
    """On a free loopback port. `config` is lines of postgresql.conf."""

    def __init__(self, *config, durable=False):
        self.port = free_port()
        self.process = None
        self._folder = Path(tempfile.mkdtemp(prefix="pannier-postgres-"))
        # Postgres refuses to run as root.
        self._as_owner = {"cwd": self._folder}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
            self._as_owner["user"] = "nobody"
        initdb = [
            binary("initdb"),
            "-Ddata",
            "-Upostgres",
            "-Atrust",
            "-EUTF8",
            "--no-locale",
            "-N",
        ]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._as_owner)
        lines = [
            f"port = {self.port}",
            "listen_addresses = '127.0.0.1'",
            "unix_socket_directories = ''",
            f"fsync = {durable}",
            *config,
        ]
        with (self._folder / "data" / "postgresql.conf").open("a") as file:
            file.write("\n".join(lines) + "\n")

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def start(self):
        log = self._folder / "postgres.log"
        with log.open("a") as file:
            command = [binary("postgres"), "-Ddata"]
            self.process = subprocess.Popen(command, stderr=file, **self._as_owner)
        is_ready = [binary("pg_isready"), "-q", "-h127.0.0.1", f"-p{self.port}", "-Upostgres"]
        while subprocess.run(is_ready).returncode:
            if self.process.poll() is not None:
                raise ChildProcessError(f"Postgres did not start:\n{log.read_text()}")
            time.sleep(0.02)
        return self

    def stop(self, *, crash=False):
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()
