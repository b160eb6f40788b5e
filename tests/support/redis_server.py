import os
import signal
import subprocess

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tests.support.sidecar import NAMESPACE
from tests.support.waiting import eventually, free_port

# Set it to valkey-server, or to another version's binary, to run the tests against that.
BINARY = os.environ.get("PANNIER_TEST_REDIS", "redis-server")
ROSTER = "pannier:{pannier}:roster"


class RedisServer:
    """A real server on a free loopback port. `config` is lines of redis.conf."""

    def __init__(self, folder, *config, sentinel=False, binary=BINARY):
        self.port = free_port()
        self.folder = folder / f"redis-{self.port}"
        self.folder.mkdir()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}"
        self.client = redis.asyncio.Redis(
            host="127.0.0.1", port=self.port, protocol=2, retry=Retry(NoBackoff(), 1)
        )
        self.process = None
        self._command = [binary, "redis.conf", *(["--sentinel"] if sentinel else [])]
        data = [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        lines = [f"port {self.port}", "bind 127.0.0.1", "logfile redis.log", *data, *config]
        (self.folder / "redis.conf").write_text("\n".join(lines) + "\n")

    async def start(self):
        self.process = subprocess.Popen(self._command, cwd=self.folder)
        await eventually(self._answers)
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    async def restart(self):
        """Comes back empty, or from its last SAVE."""
        self.kill()
        await self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def calls(self, *commands):
        """How often these commands have run, those inside scripts included."""
        stats = await self.client.info("commandstats")
        return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in commands)

    async def waiters(self, key):
        """The fields that name the sidecars which wait for the key's lease."""
        fields = await self.client.hkeys(f"pannier:@{NAMESPACE}:{key}")
        return [field for field in fields if field.startswith(b"1w")]

    async def has_waiter(self, sidecar, key):
        """Waits until the sidecar has asked for the key's lease, and found that another has it."""

        async def is_listed():
            return any(sidecar.member.encode() in field for field in await self.waiters(key))

        await eventually(is_listed)

    async def has_swept(self):
        """Waits for the end of the sweep that a new fleet begins with."""
        await eventually(lambda: self.client.zscore("pannier:{pannier}:marks", "r:"))

    async def has_on_roster(self, sidecar):
        """Waits until the sidecar has signed the roster, which it does after it has joined."""
        await eventually(lambda: self.client.zscore(ROSTER, sidecar.member))

    async def close(self):
        self.kill()
        await self.client.aclose()

    async def _answers(self):
        assert self.process.poll() is None, (self.folder / "redis.log").read_text()
        try:
            return await self.client.ping()
        except redis.ConnectionError:
            return False
