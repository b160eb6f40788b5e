"""Real standalone, Sentinel and Cluster deployments, with a fault proxy before every server.

Sidecars log in as users that have only the ACL rules printed in docs/redis.md.
"""

import asyncio
import re
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ResponseError

from tests.support.network import Network
from tests.support.redis_server import RedisServer
from tests.support.waiting import eventually, free_port

MANUAL = (Path(__file__).parents[2] / "docs" / "redis.md").read_text()
SERVER_RULE, SENTINEL_RULE = re.findall(r"^ACL SETUSER pannier (.*)$", MANUAL, re.MULTILINE)
PASSWORD = "PASSWORD"
USERS = ("a", "b", "c", "d")
REPLICATION = "replication"
LOG_KEY, MARKS_KEY = "pannier:{pannier}:log", "pannier:{pannier}:marks"
SERVICE = "cache"
FAILING = re.compile(r",fail\b")
# So long that only a test's own command starts a failover.
NEVER_MS = 600_000


class Node(RedisServer):
    """`public_port` is its proxy's, and the only one that sidecars and replicas are told."""

    async def join(self, network, *config):
        self.network = network
        self.public_port = await network.front(self.port)
        self.public_address = f"127.0.0.1:{self.public_port}"
        with (self.folder / "redis.conf").open("a") as file:
            file.writelines(line.replace("PUBLIC", str(self.public_port)) + "\n" for line in config)
        return await self.start()

    async def ask(self, *command):
        """The raw reply."""
        self.client.response_callbacks.clear()
        return await self.client.execute_command(*command)

    async def facts(self, *command):
        text = (await self.ask(*command)).decode()
        return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)

    async def calls(self, *commands):
        stats = await self.facts("INFO", "commandstats")
        lines = [stats.get(f"cmdstat_{name}", "calls=0") for name in commands]
        return sum(int(re.match(r"calls=(\d+)", line)[1]) for line in lines)

    async def is_primary(self):
        return (await self.ask("ROLE"))[0] == b"master"

    async def follows(self, primary):
        role = await self.ask("ROLE")
        return role[0] == b"slave" and role[2:4] == [primary.public_port, b"connected"]

    def lagging(self):
        """For a `with` block, its replica hears nothing from it."""
        return self.network.silence(REPLICATION, self.public_port)

    def kill(self):
        super().kill()
        self.network.reset(self.public_port)


class Standalone:
    """`shards` holds each primary followed by its replicas."""

    def __init__(self, world, *, acl="", detection_ms=NEVER_MS):
        """`acl` is added to the manual's rule. A silent server is down after `detection_ms`."""
        self.network = Network()
        self.shards = []
        self._world, self._acl, self._detection_ms = world, acl, detection_ms
        world.callback(self.network.close)

    async def start(self, *, replica=False):
        self.shards = [[await self._data_node()]]
        if replica:
            primary = self.primary()
            self.shards[0].append(
                await self._data_node(f"replicaof 127.0.0.1 {primary.public_port}")
            )
            await self.replicated()
        return self

    @property
    def nodes(self):
        return [node for shard in self.shards for node in shard]

    def settings(self, user, **more):
        return {"url": self.url(self.primary(), user), **more}

    def primary(self, key=LOG_KEY):
        return self.shards[0][0]

    def shard_of(self, node):
        return next(shard for shard in self.shards if node in shard)

    async def allow_failovers(self, is_allowed):
        """Sentinels heed `detection_ms` only while this allows it. A Cluster always does."""

    async def settled(self):
        """Waits until each server has its role, whatever failovers have happened."""
        await self.replicated()

    async def replicated(self):
        """Waits until every replica has all that its primary has now."""
        for primary, *replicas in self.shards:
            for replica in replicas:
                await eventually(lambda p=primary, r=replica: r.follows(p), within=30)
                offset = (await primary.ask("ROLE"))[1]

                async def has_caught_up(replica=replica, offset=offset):
                    return (await replica.ask("ROLE"))[4] >= offset

                await eventually(has_caught_up)

    def url(self, node, user):
        return f"redis://{user}:{PASSWORD}@{node.public_address}"

    async def _node(self, rule, *config, sentinel=False):
        node = Node(self._world.folder, sentinel=sentinel)
        self._world.push_async_callback(node.close)
        users = [f"user {user} {rule}" for user in USERS]
        return await node.join(self.network, *users, *config)

    async def _data_node(self, *config):
        return await self._node(
            f"{SERVER_RULE} {self._acl}",
            f"user {REPLICATION} on >{PASSWORD} +@all",
            f"masteruser {REPLICATION}",
            f"masterauth {PASSWORD}",
            "replica-announce-port PUBLIC",
            # A diskless replica hears nothing until its first acknowledgement, a second later.
            "repl-diskless-sync no",
            *config,
        )


class Sentinel(Standalone):
    async def start(self, *, sentinels=3):
        await super().start(replica=True)
        self.sentinels = [
            await self._node(
                SENTINEL_RULE,
                f"sentinel monitor {SERVICE} 127.0.0.1 {self.primary().public_port} "
                f"{sentinels // 2 + 1}",
                f"sentinel down-after-milliseconds {SERVICE} {NEVER_MS}",
                f"sentinel failover-timeout {SERVICE} 3000",
                sentinel=True,
            )
            for _ in range(sentinels)
        ]
        for sentinel in self.sentinels:
            periods = "info-period", 200, "ping-period", 200, "publish-period", 500
            await sentinel.ask("SENTINEL", "DEBUG", *periods, "ask-period", 100, "tilt-period", 500)
        await eventually(self._are_acquainted)
        return self

    def settings(self, user, **more):
        first, *others = self.sentinels
        sentinel = {
            "service": SERVICE,
            "addresses": [other.public_address for other in others],
            "username": user,
            "password": PASSWORD,
        }
        return {"url": self.url(first, user), "sentinel": sentinel, **more}

    async def allow_failovers(self, is_allowed):
        """Sentinels watch through the proxies, so a pause of the test's loop looks like a death."""
        after_ms = self._detection_ms if is_allowed else NEVER_MS
        for sentinel in self.sentinels:
            await sentinel.ask("SENTINEL", "SET", SERVICE, "down-after-milliseconds", after_ms)

    async def promote_replica(self, primary, *, gracefully=False):
        """The old primary may be alive or not, and goes on taking writes for a moment."""
        await _once_accepted(self.sentinels[0], "SENTINEL", "FAILOVER", SERVICE)
        await self.replaced(primary)

    async def replaced(self, primary):
        """Waits until a failover has ended."""
        await eventually(lambda: self._all_name(self.shards[0][1]), within=30)
        self.shards[0].reverse()

    async def settled(self):
        async def is_settled():
            for primary, replica in (self.nodes, self.nodes[::-1]):
                if await self._all_name(primary) and await replica.follows(primary):
                    self.shards = [[primary, replica]]
                    return await self._are_acquainted()
            return False

        await eventually(is_settled, within=30)

    async def _all_name(self, node):
        question = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE
        return all([int((await s.ask(*question))[1]) == node.public_port for s in self.sentinels])

    async def _are_acquainted(self):
        for sentinel in self.sentinels:
            others = await sentinel.ask("SENTINEL", "SENTINELS", SERVICE)
            replicas = await sentinel.ask("SENTINEL", "REPLICAS", SERVICE)
            is_fit = any(b"slave" in r[r.index(b"flags") :][:2] and b"ok" in r for r in replicas)
            if len(others) < len(self.sentinels) - 1 or not is_fit:
                return False
        return True


class Cluster(Standalone):
    async def start(self, *, shards=3, replicas=1, bus_proxies=False):
        self.shards = [
            [await self._cluster_node(bus_proxies) for _ in range(1 + replicas)]
            for _ in range(shards)
        ]
        slots = REDIS_CLUSTER_HASH_SLOTS
        self._shard_of_slot = [self.shards[slot * shards // slots] for slot in range(slots)]
        for shard in self.shards:
            own = [slot for slot in range(slots) if self._shard_of_slot[slot] is shard]
            await shard[0].ask("CLUSTER", "ADDSLOTSRANGE", own[0], own[-1])
        # Nodes that start at one epoch race to raise it. A replica could then tie with its primary,
        # which may undo its takeover.
        for epoch, node in enumerate(reversed(self.nodes), start=1):
            await node.ask("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for index, node in enumerate(self.nodes):
            for other in self.nodes[:index]:
                await node.ask("CLUSTER", "MEET", "127.0.0.1", other.public_port, other.bus_port)
        for primary, *others in self.shards:
            for replica in others:
                await _once_accepted(replica, "CLUSTER", "REPLICATE", primary.id)
        await self.settled()
        return self

    def settings(self, user, **more):
        return super().settings(user, cluster=True, **more)

    def primary(self, key=LOG_KEY):
        return self._shard_of_slot[key_slot(key.encode())][0]

    async def promote_replica(self, primary, *, gracefully=False):
        how = () if gracefully else ("TAKEOVER",)
        await self.shard_of(primary)[1].ask("CLUSTER", "FAILOVER", *how)
        await self.replaced(primary)

    async def replaced(self, primary):
        shard = self.shard_of(primary)
        await eventually(shard[1].is_primary, within=30)
        shard.reverse()

    async def settled(self):
        async def is_settled():
            for shard in self.shards:
                if not await shard[0].is_primary():
                    shard.reverse()
                if not all([await replica.follows(shard[0]) for replica in shard[1:]]):
                    return False
            primaries = {shard[0].id for shard in self.shards}
            for node in self.nodes:
                lines = (await node.ask("CLUSTER", "NODES")).decode().splitlines()
                named = {line.split()[0] for line in lines if "master" in line.split()[2]}
                is_up = (await node.facts("CLUSTER", "INFO"))["cluster_state"] == "ok"
                if not is_up or named != primaries or any(FAILING.search(ln) for ln in lines):
                    return False
            return True

        await eventually(is_settled, within=30)

    @asynccontextmanager
    async def isolated(self, node):
        """Silences the Cluster bus around a node, which never stops serving its slots."""
        await node.ask("CONFIG", "SET", "cluster-node-timeout", NEVER_MS)
        with ExitStack() as faults:
            faults.enter_context(self.network.silence(node.id))
            for other in self.nodes:
                faults.enter_context(self.network.silence(other.id, node.bus_port))
            yield

    async def begin_migration(self, key, target):
        """Moves the keys of the key's slot, which for now still belongs to its old node."""
        slot, source = key_slot(key.encode()), self.primary(key)
        await target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        await source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        while keys := await source.ask("CLUSTER", "GETKEYSINSLOT", slot, 100):
            await source.ask("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *keys)

    async def end_migration(self, key, target):
        slot, source = key_slot(key.encode()), self.primary(key)
        for node in dict.fromkeys([target, source, *(shard[0] for shard in self.shards)]):
            await node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        self._shard_of_slot[slot] = self.shard_of(target)

    async def _cluster_node(self, has_bus_proxy):
        own_port = free_port()
        bus_port = await self.network.front(own_port) if has_bus_proxy else own_port
        node = await self._data_node(
            "cluster-enabled yes",
            f"cluster-port {own_port}",
            f"cluster-announce-bus-port {bus_port}",
            "cluster-announce-ip 127.0.0.1",
            "cluster-announce-port PUBLIC",
            # Nodes also gossip by it, so it stays short, and `no-failover` holds them back instead.
            f"cluster-node-timeout {min(self._detection_ms, 2000)}",
            f"cluster-replica-no-failover {'yes' if self._detection_ms == NEVER_MS else 'no'}",
            "cluster-replica-validity-factor 0",
            "cluster-require-full-coverage no",
            "cluster-allow-replica-migration no",
        )
        node.bus_port, node.id = bus_port, (await node.ask("CLUSTER", "MYID")).decode()
        return node


class Sharded(Standalone):
    """Refuses keys of different slots in one command, at an address that sidecars take for one
    server's: a Cluster of one node, with `cluster` unset."""

    async def start(self):
        node = await self._data_node("cluster-enabled yes", f"cluster-port {free_port()}")
        await node.ask("CLUSTER", "ADDSLOTSRANGE", 0, REDIS_CLUSTER_HASH_SLOTS - 1)
        self.shards = [[node]]

        async def is_up():
            return (await node.facts("CLUSTER", "INFO"))["cluster_state"] == "ok"

        await eventually(is_up)
        return self


async def _once_accepted(node, *command):
    async def is_accepted():
        with suppress(ResponseError):
            return await node.ask(*command)
        return await asyncio.sleep(0.02, False)

    await eventually(is_accepted)


KINDS = {"standalone": Standalone, "sentinel": Sentinel, "cluster": Cluster}
