"""Finds the server that holds a fleet's log: standalone, through Sentinel, or in a Cluster."""

import asyncio
import random
import ssl
from binascii import crc_hqx
from collections.abc import Callable, Coroutine, Iterable
from contextlib import closing, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.credentials import (
    RedisTlsSettings,
    UnreadablePassword,
    read_password,
)
from pannier_sidecar.config.fields import split_host_port
from pannier_sidecar.config.redis_settings import (
    RedisConnectionSettings,
    RedisServerSettings,
    RedisSettings,
    SentinelSettings,
)
from pannier_sidecar.fleet.redis.connection import (
    Address,
    Argument,
    Backoff,
    Connection,
    Refused,
    unheeded,
)
from pannier_sidecar.fleet.redis.keys import Keys

Login = list[tuple[Argument, ...]]
Result = TypeVar("Result")
AnyProtocol = TypeVar("AnyProtocol", bound=asyncio.Protocol)

REDIS_PORT = 6379
SENTINEL_PORT = 26379
# How many Cluster nodes are asked for the slot map at once, so that a dead one delays nothing.
NODES_ASKED = 3
SLOTS = 16384


def open_topology(settings: RedisServerSettings) -> "Topology":
    if settings.sentinel is not None:
        return Sentinels(settings, settings.sentinel)
    return Cluster(settings) if settings.cluster else Topology(settings)


class Topology:
    """A standalone server."""

    def __init__(self, settings: RedisServerSettings) -> None:
        self.settings = settings
        self.keys = Keys(
            settings.key_prefix if isinstance(settings, RedisConnectionSettings) else ""
        )
        self.has_hidden_shards = False
        """It has refused a script for its keys' slots, so later sessions need not ask."""
        self._url = url = urlsplit(settings.url.get_secret_value())
        default_port = SENTINEL_PORT if settings.sentinel else REDIS_PORT
        self._seed: Address = (url.hostname or unquote(url.path), url.port or default_port)
        self._tls = settings.tls or RedisTlsSettings()

    async def primary(self) -> Address:
        return self._seed

    async def confirm(self, primary: Address) -> None:
        """Checks that the server is still the primary.

        Raises Unavailable if another server may have taken the primary's place.
        """

    async def replicas(self) -> list[Address]:
        listed = self.settings.replicas if isinstance(self.settings, RedisSettings) else []
        return [split_host_port(address) for address in listed]

    @property
    def user(self) -> str:
        """It is empty for Redis's default user."""
        return self.settings.username or unquote(self._url.username or "")

    @property
    def database(self) -> int:
        return 0 if self._url.scheme == "unix" else int(self._url.path.strip("/") or 0)

    def login(self) -> Login:
        """The commands that make a new connection the user's, in its database."""
        login = _auth(self.settings, self.user, unquote(self._url.password or ""))
        return [*login, ("SELECT", self.database)] if self.database else login

    async def connect(self, address: Address, *, may_block: float = 0) -> Connection:
        return await self._connect(address, self.login(), may_block)

    async def open(self, protocol: Callable[[], AnyProtocol], address: Address) -> AnyProtocol:
        """Connects, with TLS if the URL says so, and sends nothing."""
        timeout = self.settings.timeout
        try:
            tls = self._tls_context()
            async with asyncio.timeout(timeout):
                return await self._open(protocol, address, tls)
        except OSError as error:
            reason = str(error) or f"no answer within {timeout:g} s"
            raise Unavailable(
                f"Redis at {self._name_of(address)}: cannot connect: {reason}"
            ) from None

    def close(self) -> None:
        pass

    def _name_of(self, address: Address) -> str:
        return address[0] if self._url.scheme == "unix" else f"{address[0]}:{address[1]}"

    async def _connect(self, address: Address, login: Login, may_block: float) -> Connection:
        protocol = partial(Connection, self._name_of(address), self.settings.timeout + may_block)
        connection = await self.open(protocol, address)
        try:
            for reply in [connection.call(*command) for command in (*login, ("PING",))]:
                await reply
        except BaseException as error:
            connection.close()
            if isinstance(error, Refused):
                # Callers take a refusal to mean that the connection still works.
                raise Unavailable(error.message) from None
            raise
        return connection

    async def _open(
        self, protocol: Callable[[], AnyProtocol], address: Address, tls: ssl.SSLContext | None
    ) -> AnyProtocol:
        loop = asyncio.get_running_loop()
        if self._url.scheme == "unix":
            return (await loop.create_unix_connection(protocol, address[0]))[1]

        async def connect(name: str | None) -> AnyProtocol:
            opening = loop.create_connection(protocol, *address, ssl=tls, server_hostname=name)
            return (await opening)[1]

        if tls is None:
            return await connect(None)
        name = self._tls.server_name or self._seed[0]
        if self._tls.server_name is None and address[0] != name:
            # Managed services announce IP addresses, and have one certificate for the URL's host.
            # Elsewhere each server has its own, and may refuse a handshake for another's name.
            with suppress(ssl.SSLError, ConnectionResetError):
                return await connect(name)
            name = address[0]
        return await connect(name)

    def _tls_context(self) -> ssl.SSLContext | None:
        if self._url.scheme != "rediss":
            return None
        files = self._tls.ca_file, self._tls.cert_file, self._tls.key_file
        return _load_tls(self._tls, tuple(file.stat().st_mtime_ns for file in files if file))


class Sentinels(Topology):
    def __init__(self, settings: RedisServerSettings, sentinel: SentinelSettings) -> None:
        super().__init__(settings)
        self._service = sentinel.service
        self._sentinel = sentinel
        self._addresses = list({self._seed, *map(split_host_port, sentinel.addresses)})
        self._connections: dict[Address, asyncio.Future[Connection]] = {}

    async def primary(self) -> Address:
        """The primary of the latest configuration that a majority's answers hold."""
        majority = len(self._addresses) // 2 + 1
        return max(await _first(majority, map(self._ask_primary, self._addresses)))[1]

    async def confirm(self, primary: Address) -> None:
        if await self.primary() != primary:
            raise Unavailable("the Sentinels name another primary")

    async def replicas(self) -> list[Address]:
        connection = await self._connection(random.choice(self._addresses))
        described = map(_pairs, await connection.call("SENTINEL", "REPLICAS", self._service))
        return [(r[b"ip"].decode(), int(r[b"port"])) for r in described if r[b"flags"] == b"slave"]

    def close(self) -> None:
        for opening in self._connections.values():
            if not opening.cancel() and (connection := _opened(opening)):
                connection.close()

    async def _ask_primary(self, sentinel: Address) -> tuple[int, Address]:
        connection = await self._connection(sentinel)
        # MASTER names the old primary until a failover has ended, but alone has the epoch.
        described = connection.call("SENTINEL", "MASTER", self._service)
        named = connection.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        config_epoch = int(_pairs(await described)[b"config-epoch"])
        host, port = await named
        return config_epoch, (host.decode(), int(port))

    async def _connection(self, sentinel: Address) -> Connection:
        opening = self._connections.get(sentinel)
        if opening is None or (opening.done() and _opened(opening) is None):
            connecting = self._connect(sentinel, _auth(self._sentinel), 0)
            self._connections[sentinel] = opening = unheeded(asyncio.create_task(connecting))
        return await asyncio.shield(opening)


def key_slot(key: bytes) -> int:
    """The key's slot in a Cluster. If its first braces hold anything, only that is hashed."""
    tag, brace, _ = key.partition(b"{")[2].partition(b"}")
    return crc_hqx(tag if tag and brace else key, 0) % SLOTS


class SlotMap:
    """One node's view of the Cluster."""

    def __init__(self, ranges: list[Any], asked_host: str) -> None:
        self.nodes: set[Address] = set()
        self.primaries: set[Address] = set()
        self._owners: list[Address | None] = [None] * SLOTS
        for first, last, *servers in ranges:
            # A node that does not know its own address sends none.
            addresses = [((host or b"").decode() or asked_host, port) for host, port, *_ in servers]
            self._owners[first : last + 1] = [addresses[0]] * (last + 1 - first)
            self.nodes.update(addresses)
            self.primaries.add(addresses[0])

    def owner(self, key: str) -> Address | None:
        return self._owners[key_slot(key.encode())]

    def move(self, key: str, address: Address) -> None:
        self._owners[key_slot(key.encode())] = address
        self.primaries.add(address)


class Cluster(Topology):
    def __init__(self, settings: RedisServerSettings) -> None:
        super().__init__(settings)
        self.slots = SlotMap([], "")

    @property
    def primaries(self) -> set[Address]:
        return self.slots.primaries

    async def primary(self) -> Address:
        await self.refresh()
        if (address := self.slots.owner(self.keys.log)) is None:
            raise Unavailable("no Cluster node serves the log's slot")
        return address

    async def refresh(self) -> None:
        known = list(self.slots.nodes)
        asked = {self._seed, *random.sample(known, min(len(known), NODES_ASKED - 1))}
        self.slots, *_ = await _first(1, map(self._ask_slots, asked))

    async def _ask_slots(self, node: Address) -> SlotMap:
        with closing(await self.connect(node)) as connection:
            slots = SlotMap(await connection.call("CLUSTER", "SLOTS"), node[0])
        if not slots.nodes:
            raise Unavailable(f"Redis at {connection.name} knows of no node that serves a slot")
        return slots


async def _first(count: int, questions: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """At least `count` answers, not waiting for the rest."""
    asking = {unheeded(asyncio.create_task(question)) for question in questions}
    answers: list[Result] = []
    try:
        while len(answers) < count:
            done, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            answers += [task.result() for task in done if task.exception() is None]
            if len(answers) + len(asking) < count:
                for task in done:
                    task.result()
        return answers
    finally:
        for task in asking:
            task.cancel()


def _opened(opening: asyncio.Future[Connection]) -> Connection | None:
    if opening.cancelled() or opening.exception() or opening.result().failure:
        return None
    return opening.result()


def _pairs(flat: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _auth(
    settings: RedisServerSettings | SentinelSettings, url_user: str = "", url_password: str = ""
) -> Login:
    try:
        password = read_password(settings.password, settings.password_file) or url_password
    except UnreadablePassword as error:
        raise Unavailable(f"cannot log in to Redis: {error}") from None
    if username := settings.username or url_user:
        return [("AUTH", username, password)]
    return [("AUTH", password)] if password else []


@lru_cache(maxsize=16)
def _load_tls(tls: RedisTlsSettings, _changed_at: object) -> ssl.SSLContext:
    """Loads the TLS files.

    Loading is slow, so it is done again only when a file has changed, as in a rotation.
    """
    return tls.context()


# Keeps a connection to one replica, for the reads that it can show to be current.


# Choosing again now and then spreads the fleet over replicas that were added or came back.
CHOOSE_EVERY = 60.0
PING_EVERY = 1.0


class Replica:
    def __init__(self, topology: Topology) -> None:
        self.connection: Connection | None = None
        self._topology = topology

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            with suppress(Unavailable):
                if addresses := await self._topology.replicas():
                    await self._use(await self._topology.connect(random.choice(addresses)))
                    backoff.reset()
            await asyncio.sleep(backoff.pause())

    async def _use(self, connection: Connection) -> None:
        self.connection = connection
        try:
            for _ in range(int(CHOOSE_EVERY / PING_EVERY)):
                await asyncio.sleep(PING_EVERY)
                await connection.call("PING")
        finally:
            self.connection = None
            connection.close()
