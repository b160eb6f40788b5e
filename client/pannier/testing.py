"""Pytest fixtures that run a real sidecar. In conftest.py: `pytest_plugins = ["pannier.testing"]`.

They need the daemon: the `pannier` distribution, or its command on the PATH.
Outside those fixtures the application's clients are off, so no test reaches a developer's sidecar.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import pytest

from pannier import base
from pannier.client import Client
from pannier.link import SidecarLink
from pannier.off import OFF

START_SECONDS = 60
STOP_SECONDS = 15

_DEFAULT_ADDRESSES = (base.DEFAULT_ADDRESS, "localhost:7420", "[::1]:7420")
_started_addresses: set[str] = set()


class Sidecar:
    """`pannier serve` on a unix socket of its own. It keeps its address across a restart."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        # Not pytest's tmp_path, which can be too long for a socket's address.
        self._folder = tempfile.TemporaryDirectory(prefix="pannier-")
        self._process: subprocess.Popen[bytes] | None = None
        self.log_file = Path(self._folder.name, "log")
        self.settings = {
            "listen": [f"unix://{self._folder.name}/sock"],
            "ops_listen": "127.0.0.1:0",
            **(settings or {}),
        }
        self.address = ""
        self.ops_address = ""

    def start(self) -> None:
        file = Path(self._folder.name, "pannier.yaml")
        file.write_text(
            json.dumps(self.settings | {"log_level": "info"}, ensure_ascii=False), "utf-8"
        )
        # The developer's own overrides could point the tests at a real Redis.
        env = {name: text for name, text in os.environ.items() if not name.startswith("PANNIER_")}
        with self.log_file.open("wb") as log:
            command = [*_daemon_command(), "serve", "--config", str(file)]
            self._process = process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        deadline = time.monotonic() + START_SECONDS
        while (serving := self._serving_line()) is None:
            if process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"the sidecar did not start:\n{self.log_file.read_text()}")
            time.sleep(0.01)
        self.address, self.ops_address = serving["listen"][0], serving["ops_listen"]
        _started_addresses.update(serving["listen"])

    @contextmanager
    def serving_application(self) -> Iterator[Self]:
        """Meanwhile the application's clients use this sidecar, also those made at import."""
        before = _application.address
        with pytest.MonkeyPatch.context() as patch:
            _application.lead_to(self.address)
            _application.is_importing = False
            patch.setenv("PANNIER_ADDRESS", self.address)
            try:
                yield self
            finally:
                _application.lead_to(before)

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            finally:
                process.kill()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._folder.cleanup()

    def _serving_line(self) -> Any:
        lines = self.log_file.read_text("utf-8").split("\n")[:-1]
        events = (json.loads(line) for line in lines if line.startswith("{"))
        return next((event for event in events if event.get("event") == "serving"), None)


class _Application:
    """The clients that the code under test makes, as opposed to those that a test aims itself.

    They are those made before the tests run, and later ones with an address that those had or
    that the developer's settings give.
    """

    def __init__(self) -> None:
        self.address = OFF
        self.is_importing = True
        self._links: WeakSet[SidecarLink] = WeakSet()
        self._own_addresses = set(_DEFAULT_ADDRESSES)

    def lead_to(self, address: str) -> None:
        self.address = address
        if self._adopt not in base.on_new_link:
            self._own_addresses.add(os.environ.get("PANNIER_ADDRESS", "").strip())
            base.on_new_link.append(self._adopt)
            for link in list(base.links):
                self._adopt(link)
        for link in list(self._links):
            self._lead(link)

    def _adopt(self, link: SidecarLink) -> None:
        if link.address != self.address:
            if link.address in _started_addresses or link.address == OFF:
                return
            if self.is_importing:
                self._own_addresses.add(link.address)
            elif link.address not in (*self._own_addresses, *_django_locations()):
                return
        self._links.add(link)
        self._lead(link)

    def _lead(self, link: SidecarLink) -> None:
        if link.address != self.address:
            link.resender.links.discard(link)
            link.point_at(self.address, *base.route_to(self.address, base.links[link]))


_application = _Application()


def _django_locations() -> list[object]:
    """Django makes a cache's client at its first use, which may be inside a test."""
    settings: Any = getattr(sys.modules.get("django.conf"), "settings", None)
    caches = settings.CACHES if settings is not None and settings.configured else {}
    return [cache.get("LOCATION") for cache in caches.values()]


def _daemon_command() -> list[str]:
    if importlib.util.find_spec("pannier_sidecar"):
        return [sys.executable, "-m", "pannier_sidecar"]
    if command := shutil.which("pannier"):
        return [command]
    raise RuntimeError("pannier.testing needs the daemon: see Pannier's docs/installing.md")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Runs only with `-p pannier.testing`, and then before anything imports the application."""
    pytest_configure(early_config)


def pytest_configure(config: pytest.Config) -> None:
    _application.lead_to(OFF)
    patch = pytest.MonkeyPatch()
    patch.setenv("PANNIER_ADDRESS", OFF)
    config.add_cleanup(patch.undo)


def pytest_collection_finish() -> None:
    _application.is_importing = False


@pytest.fixture
def pannier_settings() -> dict[str, Any]:
    """Override this with what pannier.yaml would hold. Without it, the namespace is `default`."""
    return {}


@pytest.fixture
def pannier_sidecar(pannier_settings: dict[str, Any]) -> Iterator[Sidecar]:
    """A new sidecar for each test, which serves the application. $PANNIER_ADDRESS names it."""
    with Sidecar(pannier_settings) as sidecar, sidecar.serving_application():
        yield sidecar


@pytest.fixture
def pannier_client(pannier_sidecar: Sidecar) -> Iterator[Client]:
    with Client(pannier_sidecar.address) as client:
        yield client
