import asyncio
import json
import os
import signal
import subprocess
import sys

import aiohttp
import grpc
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pannier.v1 import cache_pb2 as pb
from pannier.v1.cache_pb2_grpc import CacheServiceStub
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.daemon import Daemon
from tests.support.waiting import eventually

NAMESPACE = "things"
TIMEOUT = 30


def settings_of(redis=None, origin=None, namespace=None, **more):
    """`redis` and `origin` are servers, or their settings. `namespace` is the rest of "things"."""
    things = dict(namespace or {})
    if origin is not None:
        things["origin"] = origin if isinstance(origin, dict) else origin.settings()
    if redis is not None:
        # A long timeout keeps a busy test machine from looking like an outage.
        more["redis"] = {"timeout": 5} | (redis if isinstance(redis, dict) else {"url": redis.url})
    return {
        "listen": ["127.0.0.1:0"],
        "ops_listen": "127.0.0.1:0",
        "warm_start": {"max_keys": 0},
        "namespaces": {NAMESPACE: things},
        **more,
    }


class Sidecar:
    """A sidecar as its users see it: through a real gRPC client and its ops port."""

    def _connect(self, listening, ops_address):
        self.address, self.ops_address = listening[0], ops_address
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.aio.insecure_channel(self.address, options)
        self.stub = CacheServiceStub(self.channel)

    async def call(self, method, timeout=TIMEOUT, **fields):
        request = getattr(pb, f"{method}Request")(**{"namespace": NAMESPACE, **fields})
        return await getattr(self.stub, method)(request, timeout=timeout)

    async def get(self, key, **fields):
        return await self.call("Get", key=key, **fields)

    async def value(self, key, **fields):
        reply = await self.get(key, **fields)
        return reply.value if reply.outcome == pb.OUTCOME_FOUND else None

    async def get_many(self, keys, **fields):
        return (await self.call("GetMany", keys=keys, **fields)).results

    async def invalidate(self, *keys, **fields):
        return await self.call("Invalidate", keys=keys, **fields)

    async def fill(self, key, lease, value, **record):
        record = pb.CacheRecord(value=value, **record)
        return (await self.call("Fill", key=key, lease=lease, record=record)).stored

    async def prewarm(self, keys, namespace=NAMESPACE, **fields):
        request = pb.PrewarmRequest(namespace=namespace, keys=keys, **fields)
        return [message async for message in self.stub.Prewarm(request, timeout=TIMEOUT)]

    async def serves(self, key, value, **fields):
        """Waits until a Get returns the value."""

        async def is_served():
            return await self.value(key, **fields) == value

        await eventually(is_served)

    async def ops(self, path):
        async with aiohttp.request("GET", f"http://{self.ops_address}{path}") as response:
            return response.status, await response.text()

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        lines = (await self.ops("/metrics"))[1].split("\n")
        # The parser is slow, and a sidecar with many namespaces has thousands of lines.
        families = text_string_to_metric_families(
            "\n".join(line for line in lines if line.startswith(name))
        )
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    async def reaches(self, name, value, **labels):
        """Waits until a metric has the value."""

        async def is_reached():
            return await self.metric(name, **labels) == value

        await eventually(is_reached)

    async def joined(self):
        await self.reaches("cache_redis_connected", 1)
        await self.reaches("cache_trusted", 1)


class EmbeddedSidecar(Sidecar):
    """The whole daemon on the test's own event loop, which starts in milliseconds."""

    async def start(self, settings):
        self.daemon = Daemon(Settings.model_validate(settings))
        self.member = self.daemon.member
        self._running = asyncio.create_task(self.daemon.run())
        await asyncio.wait([self._running, self.daemon.addresses], return_when="FIRST_COMPLETED")
        if self._running.done():
            self._running.result()
        self._connect(*self.daemon.addresses.result())
        return self

    def drop_grace(self):
        """The next stop will not wait for a Redis that the test has left dead."""
        self.daemon.settings = self.daemon.settings.model_copy(update={"shutdown_grace": 0})

    async def stop(self):
        await self.channel.close()
        self.daemon.stop()
        await self._running
        cache = self.daemon.cache
        assert cache.context.waiting_calls.used == cache.context.waiting_bytes.used == 0
        for namespace in cache.namespaces.values():
            reader = namespace.reader
            assert not (reader.current or reader.airborne)


class SidecarProcess(Sidecar):
    """`pannier serve` in a process of its own, which can be signalled."""

    async def start(self, settings, folder, *, command=("-m", "pannier_sidecar"), env=None):
        name = os.urandom(4).hex()
        self.config_file, self.log_file = folder / f"{name}.yaml", folder / f"{name}.log"
        self.config_file.write_text(yaml.safe_dump(settings))
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *command, "serve", "--config", self.config_file],
                stderr=log,
                env=os.environ | (env or {}),
            )
        try:
            serving = await eventually(self._serving_line, within=60)
        except BaseException:
            self.kill()
            raise
        self.member = serving["member"]
        self._connect(serving["listen"], serving["ops_listen"])
        return self

    def logs(self):
        lines = self.log_file.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def terminate(self):
        """Returns its exit code."""
        self.process.terminate()
        await eventually(lambda: self.process.poll() is not None)
        return self.process.returncode

    async def stop(self):
        await self.channel.close()
        self.kill()

    def _serving_line(self):
        assert self.process.poll() is None, self.log_file.read_text()
        return next((line for line in self.logs() if line["event"] == "serving"), None)
