"""Keeps Redis's memory for the values that are in use.

Redis evicts the keys that it has not been asked for, and L1 hides the reads of the hottest. So each
sidecar tells Redis, in a few commands, which keys its L1 has answered.

A mark ends values without removing them, and an original may have ten years left. So one elected
sidecar sweeps Redis for dead values: after a clear, after an epoch has ended, and before a tag's
mark is forgotten, since an original that it ended would then be alive again. A sweep removes only
what every reader already takes for dead, so it is safe beside writes, and safe to repeat.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import structlog

from pannier_sidecar.cache.ports import EVERY_NAMESPACE, Invalidation, Unavailable
from pannier_sidecar.config.namespace_settings import NamespaceSettings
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
RENEWAL_INTERVAL = SWEEP_TERM / 3
# After a sweep, the fleet rests for some times as long as it took, so constant clears spare Redis.
REST_FACTOR, LONGEST_REST = 4, 20.0
_LATER = 0
_DEFAULTS = NamespaceSettings()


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
    """Sweeps whenever the heartbeats say that it is wanted, and no other sidecar is at it."""

    def __init__(self, fleet: RedisFleet) -> None:
        self._fleet = fleet
        self._election = Election(fleet, "role:sweep", SWEEP_TERM)
        self._clock = fleet.cache.context.clock
        self._renew_at = 0.0
        self._warnings: set[str] = set()

    async def run(self) -> None:
        wanted = self._fleet.follower.sweep_wanted
        while await wanted.wait():
            try:
                await self._keep_role()
                began_at = self._clock()
                await self._sweep(self._fleet.connections.session())
                rest = min(REST_FACTOR * (self._clock() - began_at), LONGEST_REST)
                rests_until = self._clock() + rest
                while (left := rests_until - self._clock()) > 0:
                    await self._keep_role()
                    await asyncio.sleep(min(left, RENEWAL_INTERVAL))
                self._renew_at = 0
                await self._election.resign()
            except Unavailable:
                await asyncio.sleep(RENEWAL_INTERVAL)
            wanted.clear()

    async def _keep_role(self) -> None:
        if (now := self._clock()) >= self._renew_at:
            if await self._election.hold():
                raise Unavailable("another sidecar sweeps")
            self._renew_at = now + RENEWAL_INTERVAL

    async def _sweep(self, session: Session) -> None:
        epoch, position, _ = self._fleet.follower.applied
        marks = await read_marks(session, epoch, position, position)
        if marks is None or not (wanted := marks.positions["w"].keys() - {""}):
            return
        if marks.were_forgotten_early:
            self._warn_once("tags outran the sweeps, which ended older originals that have tags")
        sweep, is_done = Sweep(self._fleet, session, epoch, marks), True
        try:
            for server in session.primaries():
                await sweep.walk(server, self._keep_role)
        except Refused as refusal:
            if not refusal.is_forbidden:
                raise
            is_done = False
            self._warn_once(
                "Redis refuses SCAN, so invalidated values stay until they expire, and forgetting "
                "a tag's mark ends the older originals that have any tags"
            )
        results = int(is_done), int(sweep.has_met_tagged_originals)
        await session.main.run(END_SWEEP, session.keys.log_keys, epoch, position, *results, *wanted)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)


class Tagged(NamedTuple):
    """A value that has tags."""

    key: str
    position: int
    is_original: bool
    tags: list[str]


class Sweep:
    """One walk through the keys, by the marks as they were when it began."""

    def __init__(self, fleet: RedisFleet, session: Session, epoch: str, marks: FleetMarks) -> None:
        self.has_met_tagged_originals = False
        self._fleet = fleet
        self._session = session
        self._epoch = epoch
        self._marks = marks

    async def walk(self, server: Connection, after_page: Callable[[], Awaitable[None]]) -> None:
        """Sweeps one server's keys."""
        prefix, wanted, cursor = self._session.keys.all_values, self._marks.positions["w"], b"0"
        clock = self._fleet.cache.context.clock
        while True:
            began_at = clock()
            cursor, page = await server.call(
                "SCAN", cursor, "MATCH", f"{prefix}*", "COUNT", KEYS_PER_PAGE
            )
            by_namespace = defaultdict[str, list[str]](list)
            for name in map(_text, page):
                namespace, _, key = name[len(prefix) :].partition(":")
                by_namespace[namespace].append(key)
            for namespace, keys in by_namespace.items():
                is_wanted = namespace in wanted or EVERY_NAMESPACE in wanted
                if is_wanted and (tagged := await self._remove(namespace, dict.fromkeys(keys, 0))):
                    await self._remove_by_tags(namespace, tagged)
            if cursor == b"0":
                return
            await after_page()
            await asyncio.sleep(PAUSE_SHARE * (clock() - began_at))

    async def _remove(self, namespace: str, tags_from: dict[str, int]) -> list[Tagged]:
        """Removes the keys' dead values, and returns those whose tags have yet to be judged.

        `tags_from` has, for each key, the position from which its tags leave it alive, or 0.
        """
        settings = self._fleet.settings.namespaces.get(namespace) or _DEFAULTS
        own, began = self._marks.of(namespace), self._marks.positions["e"][self._epoch]
        prefix = self._session.keys.values(namespace)
        common = self._epoch, began, own.copies, own.originals, int(settings.min_version_ttl * 1000)
        keys, tagged = list(tags_from), list[Tagged]()
        while keys:
            names, each = [prefix + key for key in keys], [(tags_from[key],) for key in keys]
            replies = await self._session.run_on_keys(SWEEP, names, common, each)
            later = []
            for key, reply in zip(keys, replies, strict=True):
                if isinstance(reply, Unavailable):
                    raise reply
                if reply == _LATER:
                    later.append(key)
                for position, is_original, tags in reply or ():
                    tagged.append(Tagged(key, position, bool(is_original), [*map(_text, tags)]))
            keys = later
        return tagged

    async def _remove_by_tags(self, namespace: str, values: list[Tagged]) -> None:
        session, ended, logged = self._session, dict[str, int](), []
        marks = await read_tag_marks(session, self._epoch, namespace, [v.tags for v in values])
        for (key, position, is_original, _), mark in zip(values, marks, strict=True):
            self.has_met_tagged_originals |= is_original
            if position < mark and is_original and session.is_cluster:
                # Its mark will be forgotten, so a shard that loses the delete must find it in the
                # log. The entry holds off no Set, and goes to no other region.
                delete = Invalidation(
                    namespace, (key,), source="set", relayed=True, spared_from=mark
                )
                logged.append(asyncio.shield(self._fleet.writer.submit(delete)))
            elif position < mark:
                ended[key] = mark
        await asyncio.gather(self._remove(namespace, ended), *logged)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
