"""Keeps Redis's memory for the values that are in use.

Redis evicts the keys that it has not been asked for, and L1 hides the reads of the hottest. So each
sidecar tells Redis, in a few commands, which keys its L1 has answered.

A mark ends values without removing them, and an original may have ten years left. So one elected
sidecar sweeps Redis for dead values: after an `all`, after an epoch has ended, and before a tag's
mark is forgotten, since an original that it ended would then be alive again. A sweep removes only
what every reader already takes for dead, so it is safe beside writes, and safe to repeat.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import structlog

from pannier_sidecar.cache.fleet import EVERY_NAMESPACE, Invalidation, Unavailable
from pannier_sidecar.config.namespace import NamespaceSettings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.log.marks import FleetMarks, read_marks, read_tag_marks
from pannier_sidecar.fleet.redis.connection import Connection, Refused
from pannier_sidecar.fleet.redis.scripts import Script
from pannier_sidecar.fleet.redis.session import Session
from pannier_sidecar.workers.election import Election

log = structlog.get_logger()

TOUCH = Script("touch")
SWEEP = Script("value", "record", "sweep")
END_SWEEP = Script("log", "end_sweep")

# Redis counts a key's idleness in whole seconds.
TOUCH_INTERVAL = 1.0
# About 15,000 short keys. Those that are read first in a round are noted, which favours the hot.
MAX_ANSWERED_BYTES = 2 << 20
# The most keys that are touched in one interval, by a sidecar and by the fleet.
MAX_TOUCHES, MAX_FLEET_TOUCHES = 2_000, 20_000
# Shards take one command for each key.
MAX_TOUCHES_ON_SHARDS = 250

# One script holds Redis up for about two milliseconds.
KEYS_PER_PAGE = 250
# A sweep pauses for this share of the time that each page took.
PAUSE_SHARE = 0.5
SWEEP_TERM = 5.0
# After a sweep, the next waits for as long as that one took, but no longer than this.
LONGEST_REST = 10.0


class Tagged(NamedTuple):
    """An original that has tags."""

    key: str
    position: int
    tags: list[str]


async def keep_warm(fleet: RedisFleet) -> None:
    """Touches in Redis the keys that L1 answers, for as long as Redis allows it."""
    cache, keys, names = fleet.cache, fleet.topology.keys, list[str]()
    while True:
        if not names:
            for name, namespace in cache.namespaces.items():
                names += [keys.values(name) + key for key in namespace.store.table.take_answered()]
            cache.context.l1.note_answered_keys(MAX_ANSWERED_BYTES)
        with suppress(Unavailable):
            session = fleet.connections.session()
            most = MAX_TOUCHES_ON_SHARDS if session.is_cluster else MAX_TOUCHES
            most = min(most, MAX_FLEET_TOUCHES // max(fleet.follower.member_count, 1) + 1)
            some, names = names[:most], names[most:]
            for reply in await session.run_on_keys(TOUCH, some, (), [()] * len(some)):
                if isinstance(reply, Refused) and reply.is_forbidden:
                    message = "Redis refuses TOUCH, so it may evict the most read keys first"
                    log.warning(message, reason=reply.message)
                    cache.context.l1.note_answered_keys(0)
                    return
        await asyncio.sleep(TOUCH_INTERVAL)


class Sweeper:
    def __init__(self, fleet: RedisFleet) -> None:
        self._fleet = fleet
        self._election = Election(fleet, "role:sweep", SWEEP_TERM)
        self._clock = fleet.cache.context.clock
        self._renew_at = 0.0
        self._has_warned = False

    async def run(self) -> None:
        wanted = self._fleet.follower.sweep_wanted
        while await wanted.wait():
            began_at = self._clock()
            try:
                if not (rest := await self._election.hold()):
                    self._renew_at = began_at + SWEEP_TERM / 3
                    await self._sweep(self._fleet.connections.session())
                    rest = min(self._clock() - began_at, LONGEST_REST)
                    await asyncio.sleep(min(rest, SWEEP_TERM / 3))
                    await self._election.resign()
            except Unavailable:
                rest = SWEEP_TERM / 3
            await asyncio.sleep(rest)
            wanted.clear()

    async def _sweep(self, session: Session) -> None:
        epoch, position, _ = self._fleet.follower.applied
        marks = await read_marks(session, epoch, position, position)
        if marks is None or not (wanted := marks.positions["w"].keys() - {""}):
            return
        is_done = True
        try:
            for server in session.primaries():
                await self._sweep_server(session, server, epoch, marks)
        except Refused as refusal:
            if not refusal.is_forbidden:
                raise
            if not self._has_warned:
                message = "Redis refuses SCAN, so invalidated values stay until they expire"
                log.warning(message, reason=refusal.message)
            is_done, self._has_warned = False, True
        await session.main.run(
            END_SWEEP, session.keys.log_keys, epoch, position, int(is_done), *wanted
        )

    async def _sweep_server(
        self, session: Session, server: Connection, epoch: str, marks: FleetMarks
    ) -> None:
        prefix, wanted, cursor = session.keys.all_values, marks.positions["w"], b"0"
        while True:
            began_at = self._clock()
            if began_at >= self._renew_at:
                if await self._election.hold():
                    raise Unavailable("another sidecar sweeps")
                self._renew_at = began_at + SWEEP_TERM / 3
            cursor, page = await server.call(
                "SCAN", cursor, "MATCH", f"{prefix}*", "COUNT", KEYS_PER_PAGE
            )
            by_namespace = defaultdict[str, list[str]](list)
            for name in map(_text, page):
                by_namespace[name[len(prefix) :].partition(":")[0]].append(name)
            for namespace, names in by_namespace.items():
                if namespace in wanted or EVERY_NAMESPACE in wanted:
                    await self._sweep_keys(session, epoch, marks, namespace, names)
            if cursor == b"0":
                return
            await asyncio.sleep(PAUSE_SHARE * (self._clock() - began_at))

    async def _sweep_keys(
        self, session: Session, epoch: str, marks: FleetMarks, namespace: str, names: list[str]
    ) -> None:
        settings = self._fleet.settings.namespaces.get(namespace) or NamespaceSettings()
        own, positions = marks.of(namespace), marks.positions
        common = epoch, positions["e"][epoch], own.copies, own.originals
        options = int(settings.min_version_ttl * 1000), int(EVERY_NAMESPACE in positions["w"])
        replies = await session.run_on_keys(SWEEP, names, (*common, *options), [()] * len(names))
        tagged, start = list[Tagged](), len(session.keys.values(namespace))
        for name, reply in zip(names, replies, strict=True):
            if isinstance(reply, Unavailable):
                raise reply
            for position, tags in reply:
                tagged.append(Tagged(name[start:], position, [*map(_text, tags)]))
        if tagged:
            await self._remove_ended(session, epoch, namespace, tagged)

    async def _remove_ended(
        self, session: Session, epoch: str, namespace: str, originals: list[Tagged]
    ) -> None:
        """Removes the originals that one of their tags has ended.

        They go through the log, so that a shard which loses the deletes has them replayed.
        """
        marks = await read_tag_marks(session, epoch, namespace, [each.tags for each in originals])
        logged = []
        for (key, position, _), mark in zip(originals, marks, strict=True):
            if position < mark:
                # It holds off no Set, and goes to no other region.
                ended = Invalidation(
                    namespace, (key,), source="set", relayed=True, spared_from=mark
                )
                logged.append(asyncio.shield(self._fleet.submit(ended)))
        await asyncio.gather(*logged)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
