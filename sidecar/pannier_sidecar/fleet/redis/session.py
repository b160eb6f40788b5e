"""A sidecar's connections to one primary. They open together and end together.

So reads and invalidations never go to different primaries, and each new session begins by checking
that the log is still the one that this sidecar followed.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import (
    Address,
    Argument,
    Connection,
    CrossSlot,
    Redirected,
    Refused,
    Reply,
    Row,
)
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.keys import Keys
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.topology import Topology
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()

# How long one blocking read of the log lasts.
TAIL_BLOCK = 5.0


class Session:
    is_cluster = False
    """Values and the log may be on different shards, in a Cluster or behind one address."""
    main: Connection
    writer: Connection
    """Its own connection, because WAIT blocks one and covers only that one's writes."""
    tail: Connection
    """Blocks on the log."""
    inbox: Connection
    """Subscribed to this member's notifications."""

    def __init__(self, topology: Topology, address: Address) -> None:
        self.topology = topology
        self.address = address
        self.keys = topology.keys
        self.replica_count = 0
        self.server_id = f"{address[0]}:{address[1]}"
        """Differs after a failover; after a restart too, unless INFO is refused."""
        self.failure: Unavailable | None = None
        self.on_close: Callable[[], object] = lambda: None
        self._hidden_shards: HiddenShards | None = None
        self._connections: list[Connection] = []
        self._tasks = TaskGroup(self._task_failed)

    async def open(self) -> None:
        self.main, self.writer = await self._connect(0, 0)

    async def open_as_member(self, member: str, on_notification: Callable[[bytes], object]) -> None:
        """Opens the session for a member of the fleet.

        Also opens the two connections on which a member hears from the fleet.
        """
        self.main, self.writer, self.tail, self.inbox = await self._connect(0, 0, TAIL_BLOCK, 0)
        self.inbox.on_message = lambda _, message: on_notification(message)
        _, _, _, server = await asyncio.gather(
            self.inbox.call("SUBSCRIBE", self.keys.inbox(member)),
            self.look_for_replicas(),
            self.look_for_hidden_shards(),
            read_info(self.main, "server"),
        )
        self.server_id = server.get("run_id", self.server_id)

    async def look_for_replicas(self) -> None:
        with suppress(Refused):
            role = await self.main.call("ROLE")
            self.replica_count = len(role[2]) if role[0] == b"master" else 0

    async def look_for_hidden_shards(self) -> None:
        """Finds out whether the address hides several shards.

        Call it again now and then, because a database can be sharded while it is in use.
        """
        if self.is_cluster:
            return
        with suppress(Refused):
            if self.topology.has_hidden_shards or await has_hidden_shards(self.main, self.keys):
                self._use_hidden_shards()
        # Only now, so that the question itself cannot mistake a Cluster's node for such a Redis.
        self.main.on_cross_slot = self.writer.on_cross_slot = self._use_hidden_shards

    @property
    def has_replicas(self) -> bool:
        return self.replica_count > 0

    @property
    def keeps_order(self) -> bool:
        """Whether a connection's commands run in the order in which they were sent."""
        return self._hidden_shards is None

    async def wait_for_replicas(self, writes: Sequence[Reply], count: int, seconds: float) -> int:
        """How many replicas have these commands, which were sent on `writer`."""
        if not self.keeps_order:
            await asyncio.wait(writes)
        repeats, wait = self.writer.repeats, ("WAIT", count, int(seconds * 1000) + 1)
        replicas = await self.writer.call(*wait)
        if self.writer.repeats != repeats:
            replicas = await self.writer.call(*wait)  # A script was sent again after the first.
        return int(replicas)

    def primaries(self) -> list[Connection]:
        """A connection to each server that holds values. Raises Unavailable if one is away."""
        return [self.main]

    def shards_in_use(self) -> str:
        """A digest of the Cluster primaries that values are read from and deleted on."""
        return ""

    def recheck_shards(self) -> None:
        """Asks the Cluster for its primaries again, because another member uses others."""

    async def start(self) -> None:
        """Gets ready to serve values, once the log has been checked."""

    def read_hashes(
        self, keys: Sequence[str], fields: Sequence[str]
    ) -> asyncio.Future[list[Row | Unavailable]]:
        """Each key's fields and its server's clock in µs, or its failure. It never fails itself."""
        return (self._hidden_shards or self.main).read_hashes(keys, fields)

    def run_on_keys(
        self,
        script: Script,
        keys: Sequence[str],
        common: Sequence[Argument],
        each: Sequence[Sequence[Argument]],
    ) -> asyncio.Future[list[Any]]:
        """Each key's reply or its Unavailable, as from `Connection.run_on_keys`."""
        return (self._hidden_shards or self.main).run_on_keys(script, keys, common, each)

    async def run_on_key(self, script: Script, key: str, *arguments: Argument) -> Any:
        """Like `run_on_keys` for one key, but it raises that key's failure."""
        [reply] = await self.run_on_keys(script, [key], arguments, [()])
        if isinstance(reply, Unavailable):
            raise reply
        return reply

    def watch_shards(self, keys: Sequence[str]) -> Callable[[], Awaitable[set[str]]]:
        """Watches for a failure of the keys' shards.

        Call it before deleting the keys, and call what it returns after logging that.

        The result is the keys whose server may have failed in between. Their deletes may be lost
        with no replay to repeat them, so they must be deleted and logged again.
        """
        # On one server the log is lost along with the deletes, and a hidden shard shows nothing.
        return _no_keys

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a task until the session ends. If it fails, the session ends."""
        self._tasks.spawn(work)

    def close(self, failure: Unavailable | None = None) -> None:
        if self.failure is not None:
            return
        self.failure = failure or Unavailable("the connection to Redis was closed")
        for connection in self._connections:
            connection.close(self.failure.message.removeprefix(f"Redis at {connection.name}: "))
        self._tasks.close()
        self.on_close()

    async def flush(self) -> None:
        """Waits until Redis has run every command sent so far."""
        if self._hidden_shards is not None:
            await self._hidden_shards.flush()
        await self.main.call("PING")

    def _use_hidden_shards(self) -> None:
        if self._hidden_shards is None:
            log.info("Redis is sharded behind its address, so each key is sent on its own")
            self.is_cluster = self.topology.has_hidden_shards = True
            self._hidden_shards = HiddenShards(self.main)

    async def _connect(self, *may_block: float) -> list[Connection]:
        """Opens a connection for each number: the seconds for which its commands may block."""

        async def connect(seconds: float) -> Connection:
            connection = await self.topology.connect(self.address, may_block=seconds)
            self._connections.append(connection)
            connection.on_close = self.close
            if self.failure is not None:
                connection.close()
            return connection

        return await asyncio.gather(*map(connect, may_block))

    def _task_failed(self, error: BaseException) -> None:
        if not isinstance(error, Unavailable):
            log.error("a Redis task failed", exc_info=error)
        self.close(Unavailable(str(error)))


async def _no_keys() -> set[str]:
    return set()


# Shards behind one address, as in Redis Cloud and Redis Enterprise.
#
# A proxy passes each command to its key's shard, and returns the replies in order. So a script's
# keys must share a slot, commands for different keys run in any order, and a command with no key,
# such as TIME, is answered by any shard. Each shard also has its own cache of scripts.


# So many keys are all but sure to lie on more than one shard.
PROBES = 16


async def has_hidden_shards(connection: Connection, keys: Keys) -> bool:
    """Asks with a script that touches none of its keys."""
    probes = [keys.watermark(hash_tag) for hash_tag in range(PROBES)]
    try:
        await connection.run(scripts.READ_CLOCK, probes)
        return False
    except (CrossSlot, Redirected):
        alone = [connection.run(scripts.READ_CLOCK, (key,)) for key in probes]
    try:
        await asyncio.gather(*alone)
    except Redirected:
        message = f"Redis at {connection.name} is one node of a Cluster: set `cluster: true`"
        raise Unavailable(message) from None
    return True


class HiddenShards:
    """Sends each key on its own, and keeps one key's commands in order.

    A script that a shard does not know yet is sent again, after whatever was sent since. So a call
    waits for the earlier scripts on its keys.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last_call: dict[str, Reply] = {}
        """For each key, the last script that is still under way."""

    def read_hashes(
        self, keys: Sequence[str], fields: Sequence[str]
    ) -> asyncio.Future[list[Row | Unavailable]]:
        rows = asyncio.get_running_loop().create_future()

        def settle(replies: Reply) -> None:
            if not rows.done():
                rows.set_result([tuple(r) if type(r) is list else r for r in replies.result()])

        self._send(scripts.READ_HASH, keys, fields, [()] * len(keys)).add_done_callback(settle)
        return rows

    def run_on_keys(
        self,
        script: Script,
        keys: Sequence[str],
        common: Sequence[Argument],
        each: Sequence[Sequence[Argument]],
    ) -> asyncio.Future[list[Any]]:
        call = self._send(script, keys, common, each)
        self._last_call |= dict.fromkeys(keys, call)
        call.add_done_callback(partial(self._forget, keys))
        return asyncio.shield(call)

    async def flush(self) -> None:
        await asyncio.shield(asyncio.gather(*set(self._last_call.values())))

    def _send(
        self,
        script: Script,
        keys: Sequence[str],
        common: Sequence[Argument],
        each: Sequence[Sequence[Argument]],
    ) -> Reply:
        def send() -> Reply:
            in_full = len(set(keys)) < len(keys)
            return self._connection.run_on_keys(
                script, keys, common, each, one_by_one=True, in_full=in_full
            )

        if not (earlier := {self._last_call[key] for key in keys if key in self._last_call}):
            return send()
        replies = asyncio.get_running_loop().create_future()
        asyncio.gather(*earlier).add_done_callback(
            lambda _: send().add_done_callback(lambda sent: replies.set_result(sent.result()))
        )
        return replies

    def _forget(self, keys: Sequence[str], call: Reply) -> None:
        for key in keys:
            if self._last_call.get(key) is call:
                del self._last_call[key]
