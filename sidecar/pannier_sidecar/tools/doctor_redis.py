"""Examines a Redis for `pannier doctor`: how it is set up, and whether it lets a sidecar work."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from importlib.resources import files
from itertools import count
from typing import Any, Literal, NamedTuple

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.origin_settings import RedisOriginSettings
from pannier_sidecar.config.redis_settings import (
    RedisProxySettings,
    RedisServerSettings,
    RedisSettings,
)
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
from pannier_sidecar.fleet.redis.fitness import Memory, memory_findings, read_info
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import has_hidden_shards
from pannier_sidecar.fleet.redis.topology import Cluster, Topology, open_topology
from pannier_sidecar.fleet.write_queue.queue import PARTS
from pannier_sidecar.fleet.write_queue.server import server_settings, why_unfit
from pannier_sidecar.redis_proxy.tracker import CLUSTER_REFUSAL
from pannier_sidecar.tasks import wait_at_most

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
# The same for the Redis proxy.
_OPTIONAL_FOR_PROXY = {
    "INFO": "an address that moves to another server is noticed only when the old one hangs up",
    "MGET": "L1 answers no MGET",
    "ROLE": "a primary that becomes a replica goes unnoticed",
    "STRLEN": "the forecast takes every value for too large to cache",
    "TOUCH": _OPTIONAL["TOUCH"],
}


# A checkup tries what a sidecar does in Redis, in a way that no fleet can notice.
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


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    message: str
    cure: str | None = None


class Checkup:
    """One Redis, in one of its uses. Call one `as_` method."""

    def __init__(self, settings: RedisServerSettings) -> None:
        self._settings = settings
        self._topology = open_topology(settings)
        self._keys = self._topology.keys
        self._name = f"doctor-{secrets.token_hex(8)}"
        self._scratch = self._keys.control(self._name)
        self._optional = dict(_OPTIONAL)
        self._manual = "docs/redis.md"
        self._findings: list[Finding] = []
        self._refused: dict[str, str] = {}
        """Redis's reason, by the command, key or channel that it refused."""

    async def as_cache(self, settings: Settings) -> list[Finding]:
        """Examines it as the holder of the fleet's values and its log."""
        redis, keys = settings.redis, self._keys
        assert redis is not None

        async def examine(primary: Address, log: Connection) -> None:
            self._judge_cache(log.name, await self._read_info(log))
            await self._try_commands(
                log, "GET MGET SCAN XREAD ZRANGE ZREM ZSCORE TIME", self._scratch
            )
            await self._try(log, "ROLE")
            await self._try(log, "WAIT", 0, 1)
            await self._try_channels(settings, primary, log)
            if redis.read_from == "replicas":
                await self._try_replicas()
            if not await self._can_run_scripts(log, keys.log):
                return
            with suppress(Refused):
                if not redis.cluster and await has_hidden_shards(log, keys):
                    self._findings.append(Finding("ok", "it is sharded behind this address"))
            own = (
                *keys.log_keys,
                *map(keys.control, ("facts", "past", "roll", "roster", "writes")),
            )
            await self._try_in_script(log, commands_in_scripts(), self._scratch, own)
            await self._weigh_bookkeeping(log, redis)
            await self._try_values(settings, primary, log)
            if isinstance(cluster := self._topology, Cluster):
                for address in sorted(cluster.primaries - {primary}):
                    with closing(await self._connect(address)) as shard:
                        self._judge_cache(shard.name, await self._read_info(shard))
                        await self._try_values(settings, address, shard)

        return await self._run(examine)

    async def as_other_region(self) -> list[Finding]:
        """Examines it as another region's, whose log is read and whose purges are confirmed."""
        keys = self._keys

        async def examine(_: Address, log: Connection) -> None:
            await self._read_info(log)
            await self._try_commands(log, "XREAD", keys.log)
            await self._try_commands(log, "HEXISTS", keys.control("facts"))
            await self._try(log, "PUBLISH", keys.inbox(self._name), "")
            if await self._can_run_scripts(log, keys.log):
                reading = log.run(scripts.READ_LOG, keys.log_keys, 0, 1)
                await self._attempt("the script that reads the log", reading)

        return await self._run(examine)

    async def as_queue(self, settings: Settings, namespace: str) -> list[Finding]:
        """Examines it as the holder of the namespace's write-behind queue."""
        _, durability = server_settings(namespace, settings)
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
                await self._try(queue, "WAIT", 0, 1)
            prefix = self._keys.control(f"queue:{namespace}:")
            scratch, own = prefix + self._name, [prefix + part for part in PARTS]
            await self._try_commands(queue, "HGET HSCAN", scratch)
            if await self._can_run_scripts(queue, scratch):
                await self._try_in_script(queue, commands_in_scripts("write_queue"), scratch, own)

        return await self._run(examine)

    async def as_proxied(self) -> list[Finding]:
        """Examines it as the application's own, behind the Redis proxy. It writes nothing."""
        proxy = self._settings
        assert isinstance(proxy, RedisProxySettings)
        self._optional, self._manual = _OPTIONAL_FOR_PROXY, "docs/redis-proxy.md"

        async def examine(_: Address, connection: Connection) -> None:
            await self._try(connection, "INFO", "server")
            await self._try(connection, "ROLE")
            for prefix in proxy.cache or [""]:
                key = prefix + self._name
                await self._try_commands(connection, "GET MGET PTTL STRLEN TOUCH", key)
                if not proxy.cache:
                    # The user may be allowed only the application's keys, which are not known yet.
                    self._refused.pop(f"using keys such as {key}", None)
            info = await read_info(connection, "server")
            mode = info.get("redis_mode", info.get("server_mode"))
            try:
                hello = await connection.call("HELLO", 3)
                mode = mode or hello.get(b"mode", b"").decode()
                await connection.call("CLIENT", "TRACKING", "ON")
            except Refused as refusal:
                problem = f"keys cannot be tracked, so nothing is cached: {refusal.message}"
                cure = f"allow HELLO and CLIENT TRACKING, as in the ACL rule of {self._manual}"
                # Measuring still gives an upper bound.
                (self._fail if proxy.cache else self._warn)(problem, cure)
            else:
                self._findings.append(Finding("ok", "it tracks keys"))
            if mode == "cluster":
                self._refused.clear()
                self._fail(CLUSTER_REFUSAL, "let the application connect straight to the Cluster")

        return await self._run(examine)

    async def _run(
        self, examine: Callable[[Address, Connection], Awaitable[None]]
    ) -> list[Finding]:
        try:
            primary = await self._topology.primary()
            with closing(await self._connect(primary)) as connection:
                await examine(primary, connection)
        except Unavailable as failure:
            cure = "start Redis, or correct its `url`, credentials, `tls`, `sentinel` or `cluster`"
            self._fail(failure.message, cure)
        finally:
            self._topology.close()
        for what, reason in self._refused.items():
            rule = f"as in the ACL rule of {self._manual}"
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
        """Waits for a message that it publishes, and subscribes to the namespaces' channels."""
        with closing(await self._topology.connect(primary)) as subscriber:
            heard, inbox = asyncio.Event(), self._keys.inbox(self._name)
            subscriber.on_message = lambda *_: heard.set()
            await self._subscribe(subscriber, inbox)
            await self._try(log, "PUBLISH", inbox, "")
            if not self._refused.keys() & {"PUBLISH", f"SUBSCRIBE to {inbox}"}:
                try:
                    await wait_at_most(heard.wait(), self._settings.timeout)
                except TimeoutError:
                    self._refused["PUBLISH"] = "it was accepted, but the subscriber heard nothing"
            for name, namespace in settings.namespaces.items():
                if channel := namespace.channel:
                    for each in (channel, self._keys.control(f"relay:{name}:{channel}")):
                        await self._subscribe(subscriber, each)

    async def _try_replicas(self) -> None:
        for address in await self._topology.replicas():
            try:
                with closing(await self._connect(address)) as replica:
                    await self._try_commands(replica, "XRANGE HMGET TIME", self._scratch)
            except Unavailable as failure:
                self._warn(failure.message, "bring the replica back, or correct `replicas`")

    async def _try_values(self, settings: Settings, address: Address, shard: Connection) -> None:
        topology = self._topology
        for name, namespace in settings.namespaces.items():
            names = (f"{self._keys.values(name)}{self._name}-{number}" for number in count())
            key = next(each for each in names if _is_on(topology, address, each))
            await self._try_in_script(shard, commands_in_scripts(), key)
            await self._try_commands(shard, "HMGET", key)
            if isinstance(origin := namespace.origin, RedisOriginSettings):
                key = fill(origin.key, dict.fromkeys(placeholders(origin.key), "0"))
                reading = shard.run(READ_FOREIGN, (key,), 0)
                await self._attempt(f"reading {key} for {name}'s origin", reading)
        if isinstance(topology, Cluster):
            await self._try(shard, "DBSIZE")
            await self._try(shard, "ASKING")
            await self._try_commands(shard, "HMGET", self._keys.watermark(0))

    async def _read_info(self, connection: Connection) -> dict[str, str]:
        await self._try(connection, "INFO", "server")
        info = await read_info(connection, "default")
        major = info.get("redis_version", "").partition(".")[0]
        if major.isdecimal() and int(major) < OLDEST_MAJOR_VERSION:
            cure = f"upgrade to Redis {OLDEST_MAJOR_VERSION}, or use Valkey"
            self._fail(f"Redis {info['redis_version']} cannot run the scripts", cure)
        if info.get("role") == "slave":
            self._fail("this is a replica", "point `url` at the primary, or set `sentinel`")
        return info

    def _judge_cache(self, server: str, info: dict[str, str]) -> None:
        self._judge_room(Memory.of(server, info))
        for text in memory_findings(info):
            self._warn(*text.rsplit(": ", 1))
        self._judge_replication(info)

    def _judge_room(self, memory: Memory) -> None:
        server, facts = memory.server, memory.describe()
        cure = "raise maxmemory, or store less: shorten TTLs, or cache fewer or smaller values"
        loss = "an evicted value is a miss, and an evicted session or counter is lost"
        if memory.takes_no_writes:
            self._fail(f"{server} is full, and refuses every new value: it {facts}", cure)
        elif memory.is_full and memory.evicted:
            self._warn(f"{server} is full, and evicts: it {facts}", f"{cure}; {loss}")
        elif memory.is_full and memory.refused:
            self._warn(f"{server} is full, and has refused new values: it {facts}", cure)
        elif memory.is_full:
            self._warn(f"{server} is nearly full: it {facts}", cure)
        elif memory.evicted or memory.refused:
            self._warn(
                f"{server} has run out of memory since its counts began: it now {facts}",
                f"if the counts still rise, {cure}; if not, CONFIG RESETSTAT clears them",
            )
        elif memory.used_bytes:
            self._findings.append(Finding("ok", f"{server} {facts}"))

    def _judge_replication(self, info: dict[str, str]) -> None:
        can_fail_over = bool(info) and self._settings.sentinel is not None
        # INFO has this field only while min-replicas-to-write is in force.
        good_replicas = info.get("min_slaves_good_slaves")
        if good_replicas == "0":
            self._fail(
                "min-replicas-to-write is set and no replica is in step, so Redis refuses every "
                "write",
                "bring a replica back, or set min-replicas-to-write 0",
            )
        elif good_replicas is None and (can_fail_over or info.get("connected_slaves", "0") != "0"):
            self._warn(
                "min-replicas-to-write is not set, so a primary that is cut off goes on taking "
                "invalidations, which a failover then loses",
                "set min-replicas-to-write 1 and min-replicas-max-lag 2, on the replicas too",
            )

    async def _weigh_bookkeeping(self, log: Connection, settings: RedisSettings) -> None:
        info = await read_info(log, "memory")
        try:
            used, most = await measure(log, self._keys), bound_of(settings, info)
        except Refused:
            return  # Another finding says why scripts cannot run.
        message = f"the log and the tag marks take {used:,} of the {most:,} bytes that they may"
        if used > most:
            self._warn(message, "give every sidecar the same `max_bookkeeping_bytes`")
        elif 0 < int(info.get("maxmemory", 0)) < 2 * most:
            cure = "lower `max_bookkeeping_bytes`, or raise maxmemory"
            self._warn(message, f"they could crowd out the values: {cure}")
        else:
            self._findings.append(Finding("ok", message))

    async def _connect(self, address: Address) -> Connection:
        connection = await self._topology.connect(address)
        self._findings.append(Finding("ok", f"{connection.name} answers"))
        return connection

    def _warn(self, message: str, cure: str) -> None:
        self._findings.append(Finding("warning", message, cure))

    def _fail(self, message: str, cure: str) -> None:
        self._findings.append(Finding("error", message, cure))

    async def _attempt(self, what: str, reply: Awaitable[Any], key: str = "") -> Any:
        """Returns the reply, or notes its refusal and returns None. Any other failure is raised."""
        try:
            return await reply
        except Refused as refusal:
            if key and re.search(r"NOPERM .*\bkeys?\b", refusal.message):
                what = f"using keys such as {key}"
            # A Cluster node checks permissions before it redirects.
            if not (self._settings.cluster and isinstance(refusal, Redirected)):
                self._refused.setdefault(what, refusal.message)
            return None

    async def _try(self, connection: Connection, *command: Argument) -> None:
        await self._attempt(str(command[0]), connection.call(*command))

    async def _try_commands(self, connection: Connection, names: str, key: str) -> None:
        """Tries commands that write nothing while their key does not exist."""
        for name in names.split():
            command = [key if word == "KEY" else word for word in _sample(name).split()]
            await self._attempt(name, connection.call(*command), key)

    async def _can_run_scripts(self, connection: Connection, key: str) -> bool:
        # The first call carries the source, and the second only its digest.
        for command in ("EVAL", "EVALSHA"):
            if (
                await self._attempt(command, connection.run(scripts.READ_CLOCK, (key,)), key)
                is None
            ):
                # Every script begins by reading the clock.
                await self._try(connection, "TIME")
                return False
        return True

    async def _try_in_script(
        self, connection: Connection, names: Iterable[str], key: str, others: Sequence[str] = ()
    ) -> None:
        """Tries commands inside a script.

        `key` must be a made-up one, and `others` are the fleet's own keys in its slot.
        """
        # `_try_channels` tries PUBLISH.
        samples = [_sample(name) for name in names if name != "PUBLISH"]
        reply = connection.run(TRY_COMMANDS, (key, *others), *samples)
        for what, reason in await self._attempt(f"a script that writes {key}", reply, key) or ():
            self._refused.setdefault(what.decode(), reason.decode(errors="replace")[:200])

    async def _subscribe(self, connection: Connection, channel: str) -> None:
        await self._attempt(f"SUBSCRIBE to {channel}", connection.call("SUBSCRIBE", channel))


def _is_on(topology: Topology, address: Address, key: str) -> bool:
    return not isinstance(topology, Cluster) or topology.slots.owner(key) == address
