"""Fault proxies that tell clients apart by their ACL user.

Sentinel and Cluster hand every client the same addresses, so a proxy for each client cannot work.
"""

import asyncio
import re
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# On the Cluster bus, the sender's node ID stands for the user.
LOGIN = re.compile(rb"AUTH\r\n\$\d+\r\n(\w+)\r\n\$|^RCmb.{36}([0-9a-f]{40})", re.DOTALL)
# A replica sends a PING before it logs in.
CHUNKS_BEFORE_LOGIN = 2


@dataclass(eq=False)
class Rule:
    user: str
    port: int | None
    delay: float = 0
    is_silent: bool = False
    is_cut: bool = False


class Hold:
    """Keeps back some connections' requests, from the first that has the marker.

    What it keeps outlives the sender's connection, as a packet that is stuck on its way does. So a
    request can arrive after it has timed out, and after those of the sender's new connections.
    """

    def __init__(self, ends, marker):
        self.caught = asyncio.Event()
        self._watched, self._marker = set(ends), marker
        self._kept = set()
        for end in ends:
            end.holds.append(self)

    @property
    def requests(self):
        """All that it keeps now."""
        return b"".join(end.waiting_bytes for end in self._kept)

    def inspect(self, end, data):
        if data and end in self._watched and self._marker in data:
            self._kept.add(end)
            self.caught.set()

    def keeps(self, end):
        return end in self._kept

    def step(self):
        """Delivers what it keeps, and catches those connections' next request with the marker."""
        self._watched = self._kept
        self._pass_on()

    async def deliver(self):
        """Ends the hold. Returns once Redis has run the requests of every closed connection."""
        closed = [end for end in self._kept if end.lost.is_set()]
        self._watched = set()
        self._pass_on()
        for end in closed:
            await end.other.lost.wait()

    def _pass_on(self):
        kept, self._kept = self._kept, set()
        self.caught.clear()
        for end in kept:
            end.pump()


class Network:
    """Each fault lasts for a `with` block, between one user and one proxy's port or all of them."""

    def __init__(self):
        self.rules = []
        self.ends = set()
        self._servers = []

    async def front(self, target_port):
        """Returns the port of a new proxy."""
        server = await asyncio.get_running_loop().create_server(
            lambda: ClientEnd(self, target_port), "127.0.0.1", 0
        )
        self._servers.append(server)
        return server.sockets[0].getsockname()[1]

    def delay(self, user, seconds, port=None):
        return self._apply(Rule(user, port, delay=seconds))

    def silence(self, user, port=None):
        """Nothing passes either way, and nothing is closed."""
        return self._apply(Rule(user, port, is_silent=True))

    def cut(self, user, port=None):
        return self._apply(Rule(user, port, is_cut=True))

    def hold(self, user, marker=b"", port=None):
        """Holds requests on the user's open connections until `deliver`. Later ones are free."""
        ends = [end for end in self.ends if end.user == user and port in (None, end.port)]
        return Hold(ends, marker)

    def reset(self, port):
        """Ends a proxy's connections, and loses whatever they still held."""
        for end in [end for end in self.ends if end.port == port]:
            end.abort()

    def close(self):
        for server in self._servers:
            server.close()
        for end in list(self.ends):
            end.abort()

    @contextmanager
    def _apply(self, rule):
        self.rules.append(rule)
        self._pump()
        try:
            yield
        finally:
            self.rules.remove(rule)
            self._pump()

    def _pump(self):
        for end in list(self.ends):
            end.pump()
            end.other.pump()


class End(asyncio.Protocol):
    """One socket, and what waits to be passed from it to the other. No bytes stand for its end."""

    def __init__(self, client):
        self.client = client
        self.transport = self.other = None
        self.holds = []
        self.lost = asyncio.Event()
        self._waiting = deque()

    @property
    def waiting_bytes(self):
        return b"".join(data for _, data in self._waiting)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        delay = max((rule.delay for rule in self.client.rules()), default=0)
        loop = asyncio.get_running_loop()
        due = loop.time() + delay
        self._waiting.append((due, data))
        for hold in self.holds:
            hold.inspect(self, data)
        if delay:
            loop.call_later(delay, self.pump, due)
        self.pump()

    def connection_lost(self, error):
        self.lost.set()
        self.data_received(b"")

    def pump(self, due_by=0):
        rules, target = self.client.rules(), self.other.transport
        if any(rule.is_cut for rule in rules):
            self.client.abort()
        if target is None or any(rule.is_silent for rule in rules):
            return
        if any(hold.keeps(self) for hold in self.holds):
            return
        due_by = max(due_by, asyncio.get_running_loop().time())
        while self._waiting and (self._waiting[0][0] <= due_by or not any(r.delay for r in rules)):
            if not (data := self._waiting.popleft()[1]):
                self._pass_end(target)
            elif not target.is_closing():
                # uvloop shuts a lost socket a moment before it says so.
                with suppress(RuntimeError):
                    target.write(data)

    def _pass_end(self, target):
        self.client.network.ends.discard(self.client)
        target.close()


class ClientEnd(End):
    def __init__(self, network, target_port):
        super().__init__(self)
        self.network = network
        self.other = End(self)
        self.other.other = self
        self.user = None
        self._target_port = target_port
        self._chunks = 0

    def connection_made(self, transport):
        super().connection_made(transport)
        self.port = transport.get_extra_info("sockname")[1]
        self.network.ends.add(self)
        self._connecting = asyncio.create_task(self._connect())

    def data_received(self, data):
        self._chunks += 1
        if self._chunks <= CHUNKS_BEFORE_LOGIN and (login := LOGIN.search(data)):
            self.user = login[login.lastindex].decode()
        super().data_received(data)

    def rules(self):
        return [
            r for r in self.network.rules if r.user == self.user and r.port in (None, self.port)
        ]

    def abort(self):
        self.network.ends.discard(self)
        self._connecting.cancel()
        for end in (self, self.other):
            if end.transport is not None:
                end.transport.abort()

    def _pass_end(self, target):
        # A full close would answer Redis's replies with a reset, and it would read no further.
        if not target.is_closing():
            with suppress(RuntimeError):
                target.write_eof()

    async def _connect(self):
        try:
            await asyncio.get_running_loop().create_connection(
                lambda: self.other, "127.0.0.1", self._target_port
            )
        except OSError:
            self.abort()
        else:
            self.pump()
