"""A sidecar process that can be killed and started again at the same address."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic

import aiohttp
import yaml

from benchmarks.support.versions import UNCOMPILED, WORKING_TREE
from tests.chaos.history import Span
from tests.support.sidecar import SidecarProcess
from tests.support.waiting import eventually

LAUNCHER = str(Path(__file__).with_name("launcher.py"))
LOST_AT_THE_STOP = "stopping with invalidations that never reached Redis"
RETRY_POLL_SECONDS = 0.1


class Pod:
    def __init__(self, name, settings, folder, history, *, skew, without, version=WORKING_TREE):
        self.name, self.version = name, version
        self.address = f"unix://{folder}/{name}.sock"
        self.sidecar = None
        self.is_up = asyncio.Event()
        self.unrecorded = []
        """Changes that the running process has promised to retry."""
        self.complaints = []
        # Closing a dead process's channel would cancel the tasks that still use it.
        self._channels = []
        self._settings = settings | {"listen": [self.address]}
        self._folder, self._history = folder, history
        self._env = {"CHAOS_SKEW": str(skew), "CHAOS_WITHOUT": without}

    @property
    def is_release(self):
        return self.version != WORKING_TREE

    async def start(self):
        # A safeguard cannot be taken out of compiled code.
        version = UNCOMPILED if self._env["CHAOS_WITHOUT"] and not self.is_release else self.version
        env = version.environment() | self._env | {"CHAOS_TREE": str(version.tree)}
        self.sidecar = await SidecarProcess().start(
            self._settings, self._folder, command=("-P", LAUNCHER), env=env
        )
        self._channels.append(self.sidecar.channel)
        self.unrecorded = []
        self.is_up.set()

    @asynccontextmanager
    async def down(self, *, gracefully=False):
        """Ends the sidecar, and starts another after the block."""
        self._history.deaths[self.name].append(death := Span(monotonic()))
        if gracefully:
            self.is_up.clear()
            await self.sidecar.terminate()
            has_lost = any(line["event"] == LOST_AT_THE_STOP for line in self.sidecar.logs())
            self._collect_complaints(expected_code=4 if has_lost else 0)
        else:
            self._kill()
        yield
        await self.start()
        death.ended = monotonic()

    async def restart(self, *, gracefully=False):
        async with self.down(gracefully=gracefully):
            pass

    async def replace(self, version):
        async with self.down(gracefully=True):
            self.version = version

    async def follow_retries(self):
        """A retried change is known to be in Redis once its sidecar has nothing pending."""
        while True:
            await asyncio.sleep(RETRY_POLL_SECONDS)
            await self.is_up.wait()
            unrecorded, count = self.unrecorded, len(self.unrecorded)
            with suppress(aiohttp.ClientError):
                if count and not await self.sidecar.metric("cache_pending_invalidations"):
                    for change in unrecorded[:count]:
                        change.recorded = monotonic()
                    del unrecorded[:count]

    async def reload(self, **changes):
        """Applies its first settings, with these changes to their sections."""
        settings = self._settings | {k: self._settings[k] | v for k, v in changes.items()}
        applied = partial(self.sidecar.metric, "cache_reload_total", outcome="applied")
        before = await applied()

        async def is_applied():
            return await applied() > before

        self.sidecar.config_file.write_text(yaml.safe_dump(settings))
        self.sidecar.process.send_signal(signal.SIGHUP)
        await eventually(is_applied)

    def step_clock(self):
        self.sidecar.process.send_signal(signal.SIGUSR2)

    async def stop(self):
        self._kill()
        for channel in self._channels:
            await channel.close()

    def _kill(self):
        if not self.is_up.is_set():
            return
        self.is_up.clear()
        self.sidecar.kill()
        self._collect_complaints(expected_code=-signal.SIGKILL)

    def _collect_complaints(self, expected_code):
        if (code := self.sidecar.process.returncode) != expected_code:
            self.complaints.append(
                f"exited with {code}: {self.sidecar.log_file.read_text()[-2000:]}"
            )
        self.complaints += [
            line["exception"] for line in self.sidecar.logs() if "exception" in line
        ]
