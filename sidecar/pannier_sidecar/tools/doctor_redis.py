"""Examines a Redis for `pannier doctor`: how it is set up, and whether it lets a sidecar work."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from itertools import count
from typing import Any, Literal, NamedTuple

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.origin_settings import RedisOriginSettings
from pannier_sidecar.config.redis_settings import RedisConnectionSettings, RedisSettings
from pannier_sidecar.config.settings import Settings
from pannier_sidecar.config.templates import fill, placeholders
from pannier_sidecar.fleet.l2 import READ_FOREIGN
from pannier_sidecar.fleet.log.trimming import bound_of, measure
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import (
    Address,
    Argument,
    Connection,
    Redirected,
    Refused,
)
from pannier_sidecar.fleet.redis.fitness import memory_findings, read_info
from pannier_sidecar.fleet.redis.keys import Keys
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import has_hidden_shards
from pannier_sidecar.fleet.redis.topology import Cluster, Topology, open_topology
from pannier_sidecar.fleet.write_queue.queue import PARTS
from pannier_sidecar.fleet.write_queue.server import server_settings, why_unfit

# Scripts have had flags since then.
OLDEST_MAJOR_VERSION = 7
# What a fleet loses with each command that it can do without.
_OPTIONAL = {
    "INFO": "Redis's settings cannot be checked",
    "MEMORY": "the log is bounded in entries, and not in bytes",
    "ROLE": "Invalidate does not wait for a replica",
    "SCAN": "`all` frees no memory, and a forgotten tag mark ends older originals that have tags",
    "TOUCH": "Redis evicts the keys that L1 answers as if nobody read them",
    "WAIT": "Invalidate does not wait for a replica",
}


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    message: str
    cure: str | None = None


class Checkup:
    """One Redis, in one of its uses. Call one `as_` method."""

    def __init__(self, settings: RedisConnectionSettings) -> None:
        self._settings = settings
        self._topology = open_topology(settings)
        self._keys = self._topology.keys
        self._rehearsal = Rehearsal(self._keys, is_cluster=settings.cluster)
        self._scratch = self._keys.control(self._rehearsal.name)
        self._optional = dict(_OPTIONAL)
        self._findings: list[Finding] = []

    async def as_cache(self, settings: Settings) -> list[Finding]:
        """Examines it as the holder of the fleet's values and its log."""
        redis, rehearsal, keys = settings.redis, self._rehearsal, self._keys
        assert redis is not None

        async def examine(primary: Address, log: Connection) -> None:
            self._judge_cache(await self._read_info(log))
            await rehearsal.commands(
                log, "GET MGET SCAN XREAD ZRANGE ZREM ZSCORE TIME", self._scratch
            )
            await rehearsal.send(log, "ROLE")
            await rehearsal.send(log, "WAIT", 0, 1)
            await self._try_channels(settings, primary, log)
            if redis.read_from == "replicas":
                await self._try_replicas()
            if not await rehearsal.can_run_scripts(log, keys.log):
                return
            with suppress(Refused):
                if not redis.cluster and await has_hidden_shards(log, keys):
                    self._findings.append(Finding("ok", "it is sharded behind this address"))
            own = (*keys.log_keys, *map(keys.control, ("facts", "past", "roll", "writes")))
            await rehearsal.in_script(log, commands_in_scripts(), self._scratch, own)
            self._findings += await _weigh_bookkeeping(log, self._topology, redis)
            await self._try_values(settings, primary, log)
            if isinstance(cluster := self._topology, Cluster):
                for address in sorted(cluster.primaries - {primary}):
                    async with self._connected(address) as shard:
                        self._judge_cache(await self._read_info(shard))
                        await self._try_values(settings, address, shard)

        return await self._run(examine)

    async def as_other_region(self) -> list[Finding]:
        """Examines it as another region's, whose log is read and whose purges are confirmed."""
        rehearsal, keys = self._rehearsal, self._keys

        async def examine(_: Address, log: Connection) -> None:
            await self._read_info(log)
            await rehearsal.commands(log, "XREAD", keys.log)
            await rehearsal.commands(log, "HEXISTS", keys.control("facts"))
            await rehearsal.send(log, "PUBLISH", keys.inbox(rehearsal.name), "")
            if await rehearsal.can_run_scripts(log, keys.log):
                reading = log.run(scripts.READ_LOG, keys.log_keys, 0, 1)
                await rehearsal.attempt("the script that reads the log", reading)

        return await self._run(examine)

    async def as_queue(self, settings: Settings, namespace: str) -> list[Finding]:
        """Examines it as the holder of the namespace's write-behind queue."""
        rehearsal, (_, durability) = self._rehearsal, server_settings(namespace, settings)
        self._optional = {}

        async def examine(_: Address, queue: Connection) -> None:
            info = await self._read_info(queue)
            if info and (reason := why_unfit(info, durability)):
                problem, _separator, cure = reason.partition(": ")
                elsewhere = "point `write_behind.redis` at another server"
                self._fail(problem, f"{cure}, or {elsewhere}" if cure else elsewhere)
            self._judge_replication(info)
            online = sum("state=online" in line for line in info.values())
            needed = durability.min_replicas or 0
            if "connected_slaves" in info and online < needed:
                problem = f"a write needs {needed} replicas, and {online} are online"
                self._fail(problem, "add replicas, or lower `write_behind.min_replicas`")
            if needed or (online and durability.min_replicas is None):
                await rehearsal.send(queue, "WAIT", 0, 1)
            prefix = self._keys.control(f"queue:{namespace}:")
            scratch, own = prefix + rehearsal.name, [prefix + part for part in PARTS]
            await rehearsal.commands(queue, "HGET HSCAN", scratch)
            if await rehearsal.can_run_scripts(queue, scratch):
                await rehearsal.in_script(queue, commands_in_scripts("write_queue"), scratch, own)

        return await self._run(examine)

    async def _run(
        self, examine: Callable[[Address, Connection], Awaitable[None]]
    ) -> list[Finding]:
        try:
            primary = await self._topology.primary()
            async with self._connected(primary) as connection:
                await examine(primary, connection)
        except Unavailable as failure:
            cure = "start Redis, or correct its `url`, credentials, `tls`, `sentinel` or `cluster`"
            self._fail(failure.message, cure)
        finally:
            self._topology.close()
        for what, reason in self._rehearsal.refused.items():
            rule = "as in the ACL rule of docs/redis.md"
            if "node of a Cluster" in reason:
                self._fail("this is one node of a Cluster", "set `cluster: true`")
                break
            if loss := self._optional.get(what):
                self._warn(f"{what} is refused, so {loss}", f"allow {what} if you can, {rule}")
            elif what.startswith("EVAL"):
                self._fail(f"{what} fails: {reason}", f"let the user run scripts, {rule}")
            else:
                self._fail(f"{what} fails: {reason}", f"allow it, {rule}")
        return self._findings

    async def _try_channels(self, settings: Settings, primary: Address, log: Connection) -> None:
        async with self._connected(primary, is_reported=False) as subscriber:
            await self._rehearsal.notify(log, subscriber, self._settings.timeout)
            for name, namespace in settings.namespaces.items():
                if channel := namespace.channel:
                    for each in (channel, self._keys.control(f"relay:{name}:{channel}")):
                        await self._rehearsal.subscribe(subscriber, each)

    async def _try_replicas(self) -> None:
        for address in await self._topology.replicas():
            try:
                async with self._connected(address) as replica:
                    await self._rehearsal.commands(replica, "XRANGE HMGET TIME", self._scratch)
            except Unavailable as failure:
                self._warn(failure.message, "bring the replica back, or correct `replicas`")

    async def _try_values(self, settings: Settings, address: Address, shard: Connection) -> None:
        rehearsal, topology = self._rehearsal, self._topology
        for name, namespace in settings.namespaces.items():
            names = (f"{self._keys.values(name)}{rehearsal.name}-{number}" for number in count())
            key = next(each for each in names if _is_on(topology, address, each))
            await rehearsal.in_script(shard, commands_in_scripts(), key)
            await rehearsal.commands(shard, "HMGET", key)
            if isinstance(origin := namespace.origin, RedisOriginSettings):
                key = fill(origin.key, dict.fromkeys(placeholders(origin.key), "0"))
                reading = shard.run(READ_FOREIGN, (key,), 0)
                await rehearsal.attempt(f"reading {key} for {name}'s origin", reading)
        if isinstance(topology, Cluster):
            await rehearsal.send(shard, "DBSIZE")
            await rehearsal.send(shard, "ASKING")
            await rehearsal.commands(shard, "HMGET", self._keys.watermark(0))

    async def _read_info(self, connection: Connection) -> dict[str, str]:
        await self._rehearsal.send(connection, "INFO", "server")
        info = await read_info(connection, "default")
        major = info.get("redis_version", "").partition(".")[0]
        if major.isdecimal() and int(major) < OLDEST_MAJOR_VERSION:
            cure = f"upgrade to Redis {OLDEST_MAJOR_VERSION}, or use Valkey"
            self._fail(f"Redis {info['redis_version']} cannot run the scripts", cure)
        if info.get("role") == "slave":
            self._fail("this is a replica", "point `url` at the primary, or set `sentinel`")
        return info

    def _judge_cache(self, info: dict[str, str]) -> None:
        for text in memory_findings(info):
            self._warn(*text.rsplit(": ", 1))
        self._judge_replication(info)

    def _judge_replication(self, info: dict[str, str]) -> None:
        can_fail_over = bool(info) and self._settings.sentinel is not None
        self._findings += _judge_replication(info, can_fail_over=can_fail_over)

    @asynccontextmanager
    async def _connected(
        self, address: Address, *, is_reported: bool = True
    ) -> AsyncIterator[Connection]:
        connection = await self._topology.connect(address)
        if is_reported:
            self._findings.append(Finding("ok", f"{connection.name} answers"))
        try:
            yield connection
        finally:
            connection.close()

    def _warn(self, message: str, cure: str) -> None:
        self._findings.append(Finding("warning", message, cure))

    def _fail(self, message: str, cure: str) -> None:
        self._findings.append(Finding("error", message, cure))


def _is_on(topology: Topology, address: Address, key: str) -> bool:
    return not isinstance(topology, Cluster) or topology.slots.owner(key) == address


async def _weigh_bookkeeping(
    connection: Connection, topology: Topology, settings: RedisSettings
) -> list[Finding]:
    info = await read_info(connection, "memory")
    try:
        used, most = await measure(connection, topology.keys), bound_of(settings, info)
    except Refused:
        return []  # Another finding says why scripts cannot run.
    message = f"the log and the tag marks take {used:,} of the {most:,} bytes that they may"
    if used > most:
        return [Finding("warning", message, "give every sidecar the same `max_bookkeeping_bytes`")]
    if 0 < int(info.get("maxmemory", 0)) < 2 * most:
        cure = "they could crowd out the values: lower `max_bookkeeping_bytes`, or raise maxmemory"
        return [Finding("warning", message, cure)]
    return [Finding("ok", message)]


def _judge_replication(info: dict[str, str], *, can_fail_over: bool) -> Iterator[Finding]:
    # INFO has this field only while min-replicas-to-write is in force.
    good_replicas = info.get("min_slaves_good_slaves")
    if good_replicas == "0":
        yield Finding(
            "error",
            "min-replicas-to-write is set and no replica is in step, so Redis refuses every write",
            "bring a replica back, or set min-replicas-to-write 0",
        )
    elif good_replicas is None and (can_fail_over or info.get("connected_slaves", "0") != "0"):
        yield Finding(
            "warning",
            "min-replicas-to-write is not set, so a primary that is cut off goes on taking "
            "invalidations, which a failover then loses",
            "set min-replicas-to-write 1 and min-replicas-max-lag 2, on the replicas too",
        )


# A rehearsal tries what a sidecar does in Redis, in a way that no fleet can notice.
#
# It writes only inside one script, to a key of its own that the script removes, and it publishes
# only to an inbox of its own.


TRY_COMMANDS = Script("try_commands")

# Arguments with which each command succeeds while KEY does not exist. The rest take KEY alone.
_ARGUMENTS = {
    "": "TIME",
    "0 MATCH KEY": "SCAN",
    "KEY a": "HDEL HEXISTS HGET HMGET HSTRLEN SET ZREM ZSCORE",
    "KEY 0": "HSCAN PEXPIRE",
    "KEY 0 1": "HINCRBY HSET HSETNX ZADD ZCOUNT ZINCRBY ZRANGE ZREMRANGEBYRANK ZREMRANGEBYSCORE",
    "KEY - +": "XRANGE XREVRANGE",
    "KEY * a a": "XADD",
    "KEY MAXLEN 0": "XTRIM",
    "KEY 1 KEY": "ZUNIONSTORE",
    "USAGE KEY": "MEMORY",
    "COUNT 1 BLOCK 1 STREAMS KEY 0-0": "XREAD",
}
_SAMPLES = {name: words for words, names in _ARGUMENTS.items() for name in names.split()}


def commands_in_scripts(*folder: str) -> list[str]:
    """Lists the commands that the scripts call, from their text, so that it cannot fall behind."""
    scripts_at = files("pannier_sidecar.fleet").joinpath("/".join(("lua", *folder)))
    texts = [each.read_text("utf-8") for each in scripts_at.iterdir() if each.is_file()]
    return sorted({"TIME", *re.findall(r"redis\.p?call\('([A-Z]+)'", "".join(texts))})


def _sample(command: str) -> str:
    return f"{command} {_SAMPLES.get(command, 'KEY')}"


class Rehearsal:
    """Notes each refusal and goes on. Any other failure is raised."""

    def __init__(self, keys: Keys, *, is_cluster: bool) -> None:
        self.refused: dict[str, str] = {}
        """Redis's reason, by the command, key or channel that it refused."""
        self.name = f"doctor-{secrets.token_hex(8)}"
        self._keys = keys
        self._is_cluster = is_cluster

    async def attempt(self, what: str, reply: Awaitable[Any], key: str = "") -> Any:
        try:
            return await reply
        except Refused as refusal:
            if key and re.search(r"NOPERM .*\bkeys?\b", refusal.message):
                what = f"using keys such as {key}"
            # A Cluster node checks permissions before it redirects.
            if not (self._is_cluster and isinstance(refusal, Redirected)):
                self.refused.setdefault(what, refusal.message)
            return None

    async def send(self, connection: Connection, *command: Argument) -> None:
        await self.attempt(str(command[0]), connection.call(*command))

    async def commands(self, connection: Connection, names: str, key: str) -> None:
        """Tries commands that write nothing while their key does not exist."""
        for name in names.split():
            command = [key if word == "KEY" else word for word in _sample(name).split()]
            await self.attempt(name, connection.call(*command), key)

    async def can_run_scripts(self, connection: Connection, key: str) -> bool:
        # The first call carries the source, and the second only its digest.
        for command in ("EVAL", "EVALSHA"):
            if await self.attempt(command, connection.run(scripts.READ_CLOCK, (key,)), key) is None:
                # Every script begins by reading the clock.
                await self.send(connection, "TIME")
                return False
        return True

    async def in_script(
        self, connection: Connection, names: Iterable[str], key: str, others: Sequence[str] = ()
    ) -> None:
        """Tries commands inside a script.

        `key` must be a made-up one, and `others` are the fleet's own keys in its slot.
        """
        samples = [_sample(name) for name in names if name != "PUBLISH"]  # `notify` tries that.
        reply = connection.run(TRY_COMMANDS, (key, *others), *samples)
        for what, reason in await self.attempt(f"a script that writes {key}", reply, key) or ():
            self.refused.setdefault(what.decode(), reason.decode(errors="replace")[:200])

    async def subscribe(self, connection: Connection, channel: str) -> None:
        await self.attempt(f"SUBSCRIBE to {channel}", connection.call("SUBSCRIBE", channel))

    async def notify(self, connection: Connection, subscriber: Connection, timeout: float) -> None:
        """Subscribes, publishes, and waits for the message."""
        heard, inbox = asyncio.Event(), self._keys.inbox(self.name)
        subscriber.on_message = lambda *_: heard.set()
        await self.subscribe(subscriber, inbox)
        await self.send(connection, "PUBLISH", inbox, "")
        if not self.refused.keys() & {"PUBLISH", f"SUBSCRIBE to {inbox}"}:
            try:
                await asyncio.wait_for(heard.wait(), timeout)
            except TimeoutError:
                self.refused["PUBLISH"] = "it was accepted, but the subscriber heard nothing"
