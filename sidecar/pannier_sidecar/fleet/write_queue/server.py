"""The Redis that holds a queue: reaching it, judging whether it is safe, and confirming writes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import structlog

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.redis_settings import RedisConnectionSettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.fleet.redis.connection import Address, Argument, Redirected
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.reconnector import Reconnector
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.fleet.redis.topology import Topology, open_topology
from pannier_sidecar.tasks import TaskGroup, Wakeup

log = structlog.get_logger()

# Settings, replicas and roles all change under a connection that stays open.
INSPECT_EVERY = 1.0
UNREACHABLE = "the write-behind queue is unreachable"


class Durability(NamedTuple):
    """What must hold before a write is acknowledged."""

    needs_aof: bool
    min_replicas: int | None
    """None means one, while any is online."""


def server_settings(
    namespace: str, settings: Settings
) -> tuple[RedisConnectionSettings, Durability]:
    """The arguments for the `QueueServer` of a namespace's queue."""
    own = settings.namespaces[namespace].write_behind
    redis = own.redis or settings.redis
    assert redis is not None, "the settings refuse write-behind with no Redis"
    if own.durability == "replica":
        return redis, Durability(False, own.min_replicas or 1)
    return redis, Durability(True, own.min_replicas)


def why_unfit(info: dict[str, str], durability: Durability) -> str | None:
    """Why this Redis could lose a queue. No key of one has a TTL, so volatile-* evicts none."""
    policy, has_aof = info.get("maxmemory_policy"), info.get("aof_enabled")
    if policy is None or (durability.needs_aof and has_aof is None):
        return "its INFO does not show maxmemory_policy and aof_enabled"
    if policy != "noeviction" and not policy.startswith("volatile-"):
        return f"its maxmemory-policy, {policy}, could evict the queue: set volatile-lru"
    if durability.needs_aof and has_aof != "1":
        return "it does not persist the queue: set appendonly yes, or `durability: replica`"
    return None


class SharedCheck:
    """Shares one run of a check among all who asked for it before that run began."""

    def __init__(self, check: Callable[[], Awaitable[None]]) -> None:
        self._check = check
        self._turn = asyncio.Lock()
        self._next: asyncio.Future[None] | None = None
        self._runs = TaskGroup()

    async def __call__(self) -> None:
        if self._next is None:
            self._next = self._runs.start(self._run())
        await asyncio.shield(self._next)

    async def _run(self) -> None:
        async with self._turn:
            self._next = None
            await self._check()


class QueueSession(Session):
    def __init__(self, topology: Topology, address: Address, durability: Durability) -> None:
        super().__init__(topology, address)
        self.why_unfit: str | None = None
        self.confirm_primary = SharedCheck(lambda: topology.confirm(address))
        self.confirm_replicated = SharedCheck(self._wait_for_replicas)
        self._durability = durability

    async def inspect(self) -> None:
        self.writer.call("PING")  # Otherwise only a Set would find that connection dead.
        info = await read_info(self.main, "default")
        if info.get("role") == "slave":
            raise Unavailable(f"Redis at {self.main.name} is a replica")
        await self.confirm_primary()
        self.replica_count = sum("state=online" in line for line in info.values())
        reason = why_unfit(info, self._durability)
        if reason and reason != self.why_unfit:
            log.error("write-behind refuses writes", redis=self.main.name, reason=reason)
        self.why_unfit = reason

    async def _wait_for_replicas(self) -> None:
        if (needed := self._durability.min_replicas) is None:
            needed = int(self.has_replicas)
        wait_ms = max(1, round(self.topology.settings.timeout * 1000 / 2))
        if needed and (count := await self.writer.call("WAIT", needed, wait_ms)) < needed:
            raise Unavailable(f"the write reached {count} of the {needed} replicas that it needs")


class QueueServer(Reconnector[QueueSession]):
    """Connects when it is first needed. Once an attempt has failed, calls fail at once."""

    def __init__(self, settings: RedisConnectionSettings, durability: Durability) -> None:
        super().__init__(open_topology(settings), UNREACHABLE)
        self.keys = self._topology.keys
        self._durability = durability
        self._running = TaskGroup()

    async def call(self, *command: Argument) -> Any:
        session = await self._connected()
        return await _answer(session, session.main.call(*command))

    async def evaluate(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Any:
        session = await self._connected()
        return await _answer(session, session.main.run(script, keys, *arguments))

    async def commit(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Any:
        """Runs a script only on a Redis that will keep its effect, and waits for the replicas."""
        session = await self._connected()
        if session.why_unfit:
            message = f"write-behind cannot use Redis at {session.main.name}: {session.why_unfit}"
            raise CacheError(Code.FAILED_PRECONDITION, message)
        result = await _answer(session, session.writer.run(script, keys, *arguments))
        await session.confirm_replicated()
        return result

    async def close(self) -> None:
        await self._running.cancel()
        self._topology.close()
        self._is_away = True
        self._announce()

    async def _connected(self) -> QueueSession:
        while not (self.is_connected or self._is_away):
            if not self._running:
                self._running.spawn(self.run())
            await self._changed.wait()
        try:
            return self.session()
        except Unavailable as failure:
            raise Unavailable(f"{UNREACHABLE}: {failure.message}") from None

    async def _attempt(self) -> None:
        address, wakeup = await self._topology.primary(), Wakeup()
        with closing(QueueSession(self._topology, address, self._durability)) as session:
            session.on_close = wakeup.set
            await session.open()
            while True:
                await session.inspect()
                self._offer(session)
                await wakeup.sleep(INSPECT_EVERY)


async def _answer(session: QueueSession, reply: Awaitable[Any]) -> Any:
    try:
        result = await reply
    except Redirected as redirect:
        session.close(redirect)
        raise
    # A deposed primary lacks the latest writes, and loses those that it takes.
    await session.confirm_primary()
    return result
