"""Keeps the tracking connection open, and says until when the copies can be trusted.

A PING that is sent at time t is answered after the report of every change before t. So the copies
are trusted until t + D, on this sidecar's own clock, as they are with the fleet's log.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic
from typing import Any

import hiredis
import structlog

from pannier_sidecar.cache.model import NEVER
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.config.redis_settings import RedisProxySettings
from pannier_sidecar.fleet.redis.connection import Address, Argument, Backoff
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.topology import Topology
from pannier_sidecar.redis_proxy.copies import Copies
from pannier_sidecar.redis_proxy.link import Link
from pannier_sidecar.tasks import wait_at_most

log = structlog.get_logger()

BEATS_PER_DELAY = 4
# A login that Redis no longer accepts, or an address that has moved, is noticed within this time.
LOGIN_CHECK_INTERVAL = 20.0
# Redis counts a key's idleness in whole seconds.
TOUCH_INTERVAL = 1.0
MAX_TOUCHES = 2_000
CLUSTER_REFUSAL = "redis_proxy.url is a Redis Cluster, which the Redis proxy does not support"
# Errors that pass by themselves, and say nothing about what Redis allows.
_PASSING = ("LOADING", "BUSY", "MASTERDOWN")


class Tracker:
    def __init__(
        self, settings: RedisProxySettings, topology: Topology, copies: Copies, delay: float
    ) -> None:
        self.attempted = asyncio.Event()
        """The first attempt to connect has ended, one way or the other."""
        self.address: Address | None = None
        """The server whose keys L1 holds."""
        self.on_moved: Callable[[Address], None] = lambda _: None
        self.is_cluster = False
        self._timeout = settings.timeout
        self._topology = topology
        self._copies = copies
        self._delay = delay
        self._warnings: set[str] = set()
        copies.on_refusal = self._on_refusal

    async def run(self) -> None:
        backoff, reported = Backoff(), ""
        while True:
            try:
                await self._attempt()
            except Unavailable as failure:
                if self._copies.link is not None:
                    reported = ""
                    backoff.reset()
                if reported != failure.message:
                    reported = failure.message
                    log.warning("the Redis proxy answers nothing from L1", reason=reported)
            finally:
                self._copies.attach(None)
            self.attempted.set()
            await asyncio.sleep(backoff.pause())

    async def keep_warm(self) -> None:
        """Touches in Redis the keys that L1 answers, and keeps the forecast's sample in bounds."""
        copies, keys = self._copies, list[str]()
        while True:
            await asyncio.sleep(TOUCH_INTERVAL)
            copies.forecast.adjust(monotonic())
            keys = keys or copies.take_answered()
            some, keys = keys[:MAX_TOUCHES], keys[MAX_TOUCHES:]
            if some and copies.link is not None:
                names = [key.encode("latin-1") for key in some]
                copies.link.ask(("TOUCH", *names), self._on_touched)

    def follow(self, primary: Address) -> None:
        """Takes note of where the primary is. If it has moved, no copy is trusted from now on."""
        if primary != self.address:
            self.address = primary
            if self._copies.link is not None:
                self._copies.link.close()
            self.on_moved(primary)

    def warn_once(self, message: str, **facts: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, **facts)

    async def _attempt(self) -> None:
        address, copies = await self._topology.primary(), self._copies
        self.follow(address)
        server_id = await self._log_in(address)
        with closing(
            await self._topology.open(lambda: Link(copies.max_value_bytes), address)
        ) as link:
            for command in self._topology.login():
                if isinstance(reply := await self._call(link, *command), hiredis.ReplyError):
                    raise Unavailable(f"Redis refused the login: {reply}")
            is_tracking = await self._begin_tracking(link)
            link.on_invalidated, link.on_close = copies.invalidate, self._distrust
            copies.attach(link)
            copies.forecast.is_upper_bound = not is_tracking
            role = await self._role(link)
            while True:
                prefixes = copies.forecast.cached_prefixes()
                copies.may_answer_mget = is_tracking and await self._allows_mget(link, prefixes)
                check_at = monotonic() + LOGIN_CHECK_INTERVAL
                while monotonic() < check_at and prefixes == copies.forecast.cached_prefixes():
                    await self._beat(link, address, role, is_tracking)
                if await self._log_in(address) != server_id:
                    raise Unavailable("its address now leads to another server")
                if not is_tracking and await self._begin_tracking(link):
                    raise Unavailable("Redis now allows tracking, so the sidecar connects anew")

    async def _log_in(self, address: Address) -> str | None:
        """Logs in on a new connection, as a client would. Returns the server's ID, if told."""
        with closing(await self._topology.connect(address)) as connection:
            server = await read_info(connection, "server")
        self.is_cluster = server.get("redis_mode", server.get("server_mode")) == "cluster"
        if self.is_cluster:
            raise Unavailable(CLUSTER_REFUSAL)
        return server.get("run_id")

    async def _begin_tracking(self, link: Link) -> bool:
        for command in ("HELLO", "3"), ("CLIENT", "TRACKING", "ON"):
            reply = await self._call(link, *command)
            if isinstance(reply, dict) and reply.get(b"mode") == b"cluster":
                self.is_cluster = True
                raise Unavailable(CLUSTER_REFUSAL)
            if isinstance(reply, hiredis.ReplyError):
                if str(reply).startswith(_PASSING):
                    raise Unavailable(str(reply))
                message = (
                    "Redis refuses to track keys, so the Redis proxy passes everything through"
                )
                self.warn_once(message, reason=str(reply).partition(", with args")[0])
                return False
        return True

    async def _beat(self, link: Link, address: Address, role: bytes, is_tracking: bool) -> None:
        sent_at = monotonic()
        reply = await self._call(link, "PING")
        if isinstance(reply, hiredis.ReplyError):
            message = "while Redis refuses a PING, the Redis proxy answers nothing from L1"
            self.warn_once(message, reason=str(reply).split()[0])
        if role and await self._role(link) not in (role, b""):
            raise Unavailable("the server's role has changed")
        await self._topology.confirm(address)
        if address != self.address:
            raise Unavailable("the primary has moved")
        if is_tracking and reply == b"PONG" and not link.closed.is_set():
            self._copies.trusted_until = sent_at + self._delay
        self.attempted.set()
        with suppress(TimeoutError):
            next_at = sent_at + self._delay / BEATS_PER_DELAY
            await wait_at_most(link.closed.wait(), next_at - monotonic())

    async def _role(self, link: Link) -> bytes:
        """It is empty where Redis refuses to tell."""
        reply = await self._call(link, "ROLE")
        return bytes(reply[0]) if isinstance(reply, list) else b""

    async def _allows_mget(self, link: Link, prefixes: list[bytes]) -> bool:
        """Asks for a key of each prefix, since the user may be allowed only some."""
        keys = [prefix + b"\0" for prefix in prefixes]
        return bool(keys) and all(
            [isinstance(await self._call(link, "MGET", key), list) for key in keys]
        )

    async def _call(self, link: Link, *command: Argument) -> Any:
        """Returns the parsed reply. It waits for as long as the link goes on bringing others."""
        replies, ended, sent_at = list[bytes](), asyncio.Event(), monotonic()
        if not link.closed.is_set():
            link.ask(command, replies.append)
            link.after_replies(ended.set)
        while not (replies or link.closed.is_set()):
            if monotonic() > max(link.heard_at, sent_at) + self._timeout:
                raise Unavailable(f"Redis gave no answer within {self._timeout:g} s")
            with suppress(TimeoutError):
                await wait_at_most(ended.wait(), self._timeout / 4)
        if not replies:
            raise Unavailable("the tracking connection was closed")
        reader = hiredis.Reader()
        reader.feed(replies[0])
        return reader.gets()

    def _distrust(self) -> None:
        self._copies.trusted_until = NEVER

    def _on_refusal(self, reply: bytes) -> None:
        if not (reason := reply[1:200].decode(errors="replace").strip()).startswith(_PASSING):
            # The reason may name the key.
            self.warn_once(
                "Redis refuses a GET or a PTTL, so that key is not cached", reason=reason.split()[0]
            )

    def _on_touched(self, reply: bytes) -> None:
        if reply.startswith((b"-NOPERM", b"-ERR")):
            self.warn_once("Redis refuses TOUCH, so it may evict the most read keys first")
