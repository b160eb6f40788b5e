"""The proxy as the daemon sees it: it listens, connects each client to Redis, and stops."""

import asyncio
from functools import partial
from time import monotonic

import structlog

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.redis_settings import RedisProxySettings
from pannier_sidecar.episodes import Episodes
from pannier_sidecar.fleet.redis.connection import Address
from pannier_sidecar.fleet.redis.topology import open_topology
from pannier_sidecar.redis_proxy.client import Client, Port, Upstream
from pannier_sidecar.redis_proxy.conversation import DEFAULT_USER
from pannier_sidecar.redis_proxy.copies import Copies
from pannier_sidecar.redis_proxy.tracker import CLUSTER_REFUSAL, Tracker
from pannier_sidecar.rpc.transport.listeners import BACKLOG, BoundAddress, listen
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()


class RedisProxy:
    def __init__(self, settings: RedisProxySettings, context: Context, tasks: TaskGroup) -> None:
        """Sets the proxy up. `tasks` runs its background work, from `start` on."""
        self.copies = copies = Copies(context.l1, context.limits, settings.cache)
        self.clients: set[Client] = set()
        self.addresses: list[str] = []
        self._settings = settings
        self._tasks = tasks
        self._topology = topology = open_topology(settings)
        self._tracker = tracker = Tracker(settings, topology, copies, context.trust.delay)
        user, max_bytes = topology.user.encode() or DEFAULT_USER, context.limits.max_message_bytes
        self._port = port = Port(copies, user, topology.database, max_bytes)
        self._episodes = Episodes()
        self._connecting = TaskGroup()
        self._listeners: list[BoundAddress] = []
        self._acceptors: list[asyncio.Server] = []
        tracker.on_moved = self._on_moved
        port.on_dropped = partial(self._warn, "dropped a Redis client that reads no replies")
        port.on_stranger = partial(
            tracker.warn_once,
            "a connection has another user or database than redis_proxy.url, so it passes through",
        )

    @property
    def is_trusted(self) -> bool:
        return monotonic() < self.copies.trusted_until

    async def start(self) -> None:
        """Listens. Raises an OSError that names the address."""
        loop, accept = asyncio.get_running_loop(), partial(Client, self._port, self._add)
        self._listeners = listen(self._settings.listen)
        self.addresses = [listener.address for listener in self._listeners]
        self._tasks.spawn(self._tracker.run(), self._tracker.keep_warm())
        for listener in self._listeners:
            serve = loop.create_unix_server if listener.path else loop.create_server
            for sock in listener.sockets:
                self._acceptors.append(await serve(accept, sock=sock, backlog=BACKLOG))

    async def stop(self, grace: float) -> None:
        """Delivers the replies that are under way, for up to `grace` seconds."""
        while self._acceptors:
            self._acceptors.pop().close()
        while self._listeners:
            self._listeners.pop().close()
        for client in list(self.clients):
            client.drain()
        if self.clients:
            await asyncio.wait([client.closed for client in self.clients], timeout=grace)
        for client in list(self.clients):
            client.abort()
        await self._connecting.cancel()
        self._topology.close()

    def _add(self, client: Client) -> None:
        self.clients.add(client)
        client.closed.add_done_callback(lambda _: self.clients.discard(client))
        if len(self.clients) > self._settings.max_connections:
            self._warn("refused a Redis client, at redis_proxy.max_connections")
            client.refuse("max number of clients reached (redis_proxy.max_connections)")
        else:
            self._connecting.spawn(self._connect(client))

    async def _connect(self, client: Client) -> None:
        # Until then, it is not known whether the server is one of a Cluster.
        await self._tracker.attempted.wait()
        if self._tracker.is_cluster:
            client.refuse(CLUSTER_REFUSAL)
            return
        try:
            # This client may learn of a failover first, and write where the copies are not from.
            self._tracker.follow(address := await self._topology.primary())
            client.address = address
            await self._topology.open(partial(Upstream, client), address)
        except Unavailable as failure:
            # Clients take a closed connection for an outage, and an error for their command's.
            self._warn("the Redis proxy cannot connect a client", reason=failure.message)
            client.finish()

    def _on_moved(self, primary: Address) -> None:
        """Closes the connections to a former primary, so that their clients connect anew."""
        for client in list(self.clients):
            if client.address not in (None, primary):
                client.finish()

    def _warn(self, message: str, **facts: object) -> None:
        if self._episodes.begins(message, monotonic()):
            log.warning(message, **facts)
