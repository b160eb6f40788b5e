"""Bounds the bytes that the log and the marks take in Redis.

They have no TTL, so Redis would evict every value to make room for them. Each sidecar reads every
entry, and so knows when they have grown enough to be measured and trimmed again.
"""

import asyncio
import random
from collections.abc import Callable, Mapping
from contextlib import suppress

from pannier_sidecar.config.redis_settings import RedisSettings
from pannier_sidecar.fleet.log.entries import MICROSECONDS
from pannier_sidecar.fleet.redis import scripts
from pannier_sidecar.fleet.redis.connection import Connection, Refused
from pannier_sidecar.fleet.redis.fitness import read_info
from pannier_sidecar.fleet.redis.keys import Keys
from pannier_sidecar.fleet.redis.session import Session

MAXMEMORY_SHARE = 0.05
MIN_DEFAULT_BYTES, MAX_DEFAULT_BYTES = 1 << 20, 32 << 20
# Trimming is due whenever the log has grown by this share of the bound.
GROWTH_SHARE = 1 / 16
# It also runs this often, or less in a fleet that would measure more than ten times a second.
INTERVAL, INTERVAL_PER_MEMBER = 10.0, 0.1
# Entries younger than this share of D stay. A sidecar that had not read one would empty its L1.
MIN_AGE_SHARE = 1 / 8
# While the bound is passed, the members take turns to trim, about this often between them.
STEP_PAUSE = 0.05


def bound_of(settings: RedisSettings, info: Mapping[str, str]) -> int:
    """The most bytes for the log and the marks together, given the server's INFO."""
    share = int(int(info.get("maxmemory", 0)) * MAXMEMORY_SHARE) or MAX_DEFAULT_BYTES
    return settings.max_bookkeeping_bytes or min(max(share, MIN_DEFAULT_BYTES), MAX_DEFAULT_BYTES)


async def measure(connection: Connection, keys: Keys) -> int:
    """The bytes that the log and the marks take. It changes nothing."""
    return int(sum(await connection.run(scripts.TRIM, keys.log_keys, 0, 0)))


class Trimmer:
    def __init__(
        self,
        settings: RedisSettings,
        delay: float,
        member_count: Callable[[], int],
        is_roll_called: Callable[[], bool],
    ) -> None:
        self.used_bytes = 0
        self.max_bytes = bound_of(settings, {})
        self._settings = settings
        self._min_age_us = int(delay * MIN_AGE_SHARE * MICROSECONDS)
        self._member_count = member_count
        self._is_roll_called = is_roll_called
        self._growth = 0
        self._is_due = asyncio.Event()

    def note_growth(self, size: int) -> None:
        self._growth += size
        if self._growth > self.max_bytes * GROWTH_SHARE:
            self._is_due.set()

    async def run(self, session: Session) -> None:
        while True:
            self.max_bytes = bound_of(self._settings, await read_info(session.main, "memory"))
            with suppress(Refused):
                await self._trim(session)
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    max(INTERVAL, self._member_count() * INTERVAL_PER_MEMBER)
                ):
                    await self._is_due.wait()

    async def _trim(self, session: Session) -> None:
        each = max(self.max_bytes // 2, 1)
        while True:
            # A member that has yet to check in needs the log from before the failover.
            while self._is_roll_called():
                await asyncio.sleep(STEP_PAUSE)
            self._growth = 0
            self._is_due.clear()
            sizes = await session.main.run(
                scripts.TRIM, session.keys.log_keys, each, self._min_age_us
            )
            self.used_bytes = sum(sizes)
            if max(sizes) <= each:
                return
            await asyncio.sleep(random.uniform(0, 2 * STEP_PAUSE * max(self._member_count(), 1)))
