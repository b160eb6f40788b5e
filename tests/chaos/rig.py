"""Pods on one deployment of Redis, with their source and their history."""

import asyncio
import tempfile
from abc import ABC, abstractmethod
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from time import monotonic

from tests.chaos.history import History, Span, Wipe
from tests.chaos.judge import Judge, Violation
from tests.chaos.pod import Pod
from tests.chaos.source import Source
from tests.support.sidecar import settings_of
from tests.support.topologies import KINDS
from tests.support.world import World

CLOCK_SKEWS = {"a": 60, "b": -60, "c": 3600, "d": 0}


class Rig(ABC):
    """What the faults work on. A subclass brings the traffic, and says where and when they hit."""

    delay: float
    """D."""
    detection: float
    """How long a primary is silent before it is replaced, once a loss has begun."""
    acl = ""
    """What the pods' users may do beyond the manual's rule."""

    def __init__(self, world, kind, seed):
        self.world, self.kind = world, kind
        self.random = Random(f"{seed} {kind}")
        self.history = History()
        self.source = Source(self.history, self.random)
        self.pods = []
        self.violations = []
        self._until_recovered = []

    @classmethod
    @asynccontextmanager
    async def running(cls, kind, seed, **options):
        with tempfile.TemporaryDirectory(prefix="chaos-") as folder:
            async with World(Path(folder)) as world:
                rig = cls(world, kind, seed)
                await rig._start(**options)
                yield rig
            for pod in rig.pods:
                rig.violations += [Violation("crash", text) for text in pod.complaints]

    @abstractmethod
    def a_primary(self):
        """The server that a fault hits."""

    @abstractmethod
    async def lead_up(self):
        """The traffic that a fault is about to meet."""

    @abstractmethod
    async def meanwhile(self):
        """The traffic while a fault lasts."""

    @abstractmethod
    async def replace_primary(self, node):
        """Returns once the replica has taken the place of a dead primary."""

    async def begin_loss(self):
        """What is written from now until the fleet has recovered may be lost, and nothing else."""
        self._note(Span(monotonic()), self.history.losses)
        await self.redis.replicated()

    def begin_wipe(self, keys=None):
        """Redis is about to lose these keys, or else what all of its values depend on."""
        self._note(Wipe(monotonic(), keys=keys), self.history.wipes)
        if keys is None:
            self._note(Span(monotonic()), self.history.losses)

    def begin_outage(self, pods, *, is_their_own=False):
        for pod in pods:
            self._note(Span(monotonic()), self.history.outages[pod.name])
            if is_their_own:
                self._note(Span(monotonic()), self.history.partitions[pod.name])

    def pods_of(self, members):
        return {pod.name for pod in self.pods if pod.sidecar.member in members}

    @abstractmethod
    async def _start(self, **options):
        """Starts the servers, then the pods."""

    async def _start_servers(self):
        deployment = KINDS[self.kind](
            self.world, acl=self.acl, detection_ms=int(self.detection * 1000)
        )
        self.redis = await deployment.start()
        self._log_server = await self._identify_log_server()
        await self.source.start(self.world)

    async def _start_pods(self, versions, without):
        """`without` names a safeguard that the launcher takes out of every sidecar."""
        for (name, skew), version in zip(CLOCK_SKEWS.items(), versions, strict=False):
            settings = settings_of(
                max_invalidation_delay=self.delay,
                limits={"max_purges_per_second": 1000},
                **self._settings(name),
            )
            options = {"skew": skew, "without": without, "version": version}
            self.pods.append(Pod(name, settings, self.world.folder, self.history, **options))
            self.history.pods.append(name)
            self.world.push_async_callback(self.pods[-1].stop)
        await asyncio.gather(*(pod.start() for pod in self.pods))

    @abstractmethod
    def _settings(self, user):
        """The rest of one pod's settings."""

    async def _joined(self):
        """Waits until every pod is trusted on the server that has the log now."""
        if (server := await self._identify_log_server()) != self._log_server:
            self._log_server = server
            # Trust from the last server lasts for D, and would hide a roll call that is still open.
            await asyncio.sleep(self.delay)
        for pod in self.pods:
            await pod.sidecar.joined()

    async def _identify_log_server(self):
        return (await self.redis.primary().facts("INFO", "server"))["run_id"]

    def _note(self, span, spans):
        spans.append(span)
        self._until_recovered.append(span)

    def _end_trouble(self):
        while self._until_recovered:
            self._until_recovered.pop().ended = monotonic()

    def _judge(self):
        terms = {name: workload.terms for name, workload in self.source.workloads.items()}
        self.violations += Judge(self.history, self.delay, terms).judge()
