"""Looks for the keys that end with a text, as those do to which an adapter has given a prefix."""

import asyncio
import re

from pannier.v1 import admin_pb2 as pb
from pannier_sidecar.cache.ports import Unavailable
from pannier_sidecar.cache.store import Store
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.redis.connection import Connection
from pannier_sidecar.rpc.key_stats import secrets_in, shown

MAX_KEYS = 20
MAX_SECONDS = 2.0
# L1 is searched for this long, and then hits get their turn.
SECONDS_PER_TURN = 0.0005
# One SCAN holds Redis up for under a millisecond.
KEYS_PER_PAGE = 1_000
_GLOB_SIGNS = re.compile(r"[*?\[\]\\]")


class Search:
    """Goes through L1 and each of Redis's primaries at once, so that none uses up the time."""

    def __init__(self, store: Store, suffix: str) -> None:
        self._store = store
        self._suffix = suffix
        self._clock = store.context.clock
        self._ends_at = self._clock() + MAX_SECONDS
        self._found: set[str] = set()
        self._reply = pb.FindKeysResponse()

    async def run(self, fleet: RedisFleet | None) -> pb.FindKeysResponse:
        walks = [self._walk_l1()]
        if fleet is not None:
            prefix = fleet.topology.keys.values(self._store.name)
            try:
                servers = fleet.connections.session().primaries()
                walks += [self._walk_redis(server, prefix) for server in servers]
            except Unavailable as failure:
                self._reply.redis_error = failure.message
        await asyncio.gather(*walks)
        self._reply.keys.extend(sorted(self._found, key=lambda key: (len(key), key))[:MAX_KEYS])
        self._reply.is_partial |= len(self._found) > MAX_KEYS or bool(self._reply.redis_error)
        return self._reply

    def _note(self, key: str) -> None:
        """Offers the key, but no part of a secret that was not typed."""
        typed_from = len(key) - len(self._suffix)
        if all(start >= typed_from for start, _ in secrets_in(key)):
            self._found.add(key)
        # One session in 36 ends with any one letter, and they would crowd out the other keys.
        elif (safe := shown(key)).endswith(self._suffix):
            self._found.add(safe)

    def _must_stop(self) -> bool:
        if must_stop := len(self._found) > MAX_KEYS or self._clock() >= self._ends_at:
            self._reply.is_partial = True
        return must_stop

    async def _walk_l1(self) -> None:
        pause_at = self._clock() + SECONDS_PER_TURN
        for row in self._store.table.scan("", self._suffix):
            if row is not None:
                self._note(row[0])
            if self._clock() >= pause_at:
                await asyncio.sleep(0)
                if self._must_stop():
                    return
                pause_at = self._clock() + SECONDS_PER_TURN

    async def _walk_redis(self, server: Connection, prefix: str) -> None:
        pattern, cursor = f"{_literal(prefix)}*{_literal(self._suffix)}", b"0"
        while True:
            began_at = self._clock()
            try:
                cursor, names = await server.call(
                    "SCAN", cursor, "MATCH", pattern, "COUNT", KEYS_PER_PAGE
                )
            except Unavailable as failure:
                self._reply.redis_error = failure.message
                return
            for name in names:
                self._note(name.decode(errors="replace")[len(prefix) :])
            if cursor == b"0" or self._must_stop():
                return
            # This leaves Redis at least half of its time.
            await asyncio.sleep(min(self._clock() - began_at, self._ends_at - self._clock()))


def _literal(text: str) -> str:
    return _GLOB_SIGNS.sub(r"\\\g<0>", text)
