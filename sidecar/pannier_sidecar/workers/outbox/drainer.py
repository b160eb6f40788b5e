"""Turns the outbox's rows into invalidations, on one sidecar of the fleet.

Two drainers at once only repeat work, so the election can be a role that lapses in Redis. A lock
in Postgres would stay with a frozen process. With no Redis, each sidecar is a fleet, and drains.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress

import structlog

from pannier_sidecar.cache.fleet import COPIES_ONLY, Fleet, Invalidation, Unavailable
from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.log.entries import slices
from pannier_sidecar.origins.postgres_pool import NotifyListener, PostgresPool, own_errors
from pannier_sidecar.tasks import TaskGroup
from pannier_sidecar.workers.election import Election
from pannier_sidecar.workers.outbox.coverage import Coverage, origin_to_check, plan_of
from pannier_sidecar.workers.outbox.plans import Plan
from pannier_sidecar.workers.outbox.reader import SETUP_HINT, OutboxReader
from pannier_sidecar.workers.outbox.schema import feeds_of

log = structlog.get_logger()

POLLS_PER_TERM = 4
# The query is explained again this often, since a view in it may be redefined.
_POLLS_PER_PLAN = 10
_NO_PLAN = Plan({})
_PROCESS = secrets.token_hex(8)


class Drainer:
    def __init__(
        self, store: Store, settings: OutboxSettings, fleet: Fleet, redis: RedisFleet | None
    ) -> None:
        origin = store.settings.origin
        login = settings.postgres_login or (origin and origin.postgres_login)
        assert login, "the settings refuse an outbox with no dsn"
        self._login = login
        self._namespace = store.name
        self._limits = store.context.limits
        self._clock = store.context.clock
        self._settings = settings
        self._fleet = fleet
        self._redis = redis
        self._feeds = list(feeds_of(settings))
        self._origin = origin_to_check(store.settings)
        self._has_own_tags = bool(store.settings.tags)
        self._plan = _NO_PLAN if self._origin else None
        # Sidecars with other tables or another query, as during a deploy, each need a drainer.
        described = "".join(feed.name + feed.kind for feed in self._feeds)
        described += self._origin.query if self._origin else ""
        self._role = f"outbox:{store.name}:{hashlib.sha256(described.encode()).hexdigest()[:8]}"
        self._election = Election(
            redis, f"role:{self._role}", POLLS_PER_TERM * settings.poll_interval
        )
        # The same after a reload of the settings, which must not empty the cache.
        self._own_name = f"{_PROCESS}-{id(fleet):x}"
        self._has_news = asyncio.Event()
        self._problem: str | None = None
        self._flush_reason: str | None = None
        self._warnings: set[str] = set()
        self._is_draining = False
        self._keys = self._tags = self._flushes = self._failures = 0

    def metrics(self) -> dict[tuple[str, str], Callable[[], float]]:
        metrics: dict[tuple[str, str], Callable[[], float]] = {
            ("draining", "1 on the sidecar that follows every table"): lambda: self._is_draining,
            ("keys_total", "Keys invalidated by commits"): lambda: self._keys,
            ("tags_total", "Tags invalidated by commits"): lambda: self._tags,
            ("flushes_total", "Invalidations of the whole namespace"): lambda: self._flushes,
            ("failures_total", "Attempts that found a fault"): lambda: self._failures,
        }
        return {(f"cache_outbox_{name}", text): read for (name, text), read in metrics.items()}

    async def run(self) -> None:
        pool = PostgresPool.join(self._login)
        try:
            while True:
                await self._stand(pool)
        finally:
            await pool.leave()

    async def resign(self) -> None:
        """Lets another sidecar take over at its next poll."""
        await self._election.resign()

    async def _stand(self, pool: PostgresPool) -> None:
        interval, was_healthy = self._settings.poll_interval, self._problem is None
        try:
            if wait := await self._election.hold():
                await asyncio.sleep(min(wait, interval))
            else:
                await self._serve_term(pool)
        except Unavailable:
            await asyncio.sleep(interval)  # The fleet reports trouble in Redis.
        except Exception as error:
            self._report(_describe(error))
            if not was_healthy:
                # Another sidecar may be able to reach Postgres.
                await self.resign()
                await asyncio.sleep(2 * interval)

    async def _serve_term(self, pool: PostgresPool) -> None:
        """Returns once another sidecar has the role."""
        reader, explaining = OutboxReader(pool, self._settings), TaskGroup()
        try:
            if self._plan is _NO_PLAN:
                await self._explain()
            explaining.spawn(self._keep_explaining())
            while not await self._election.hold():
                next_poll_at = self._clock() + self._settings.poll_interval
                coverage = await self._poll(reader, pool.listener)
                while await self._hears_news(next_poll_at):
                    await self._drain(reader, coverage)
        except CacheError as error:
            if error.code is Code.FAILED_PRECONDITION:
                # Postgres takes writes, and there is no outbox to learn of them from.
                await self._flush(error.message)
            raise
        finally:
            self._is_draining = False
            pool.listener.forget(self._has_news.set)
            await explaining.cancel()

    async def _poll(self, reader: OutboxReader, listener: NotifyListener) -> Coverage:
        await reader.check_format()
        await reader.register(follower := self._follower())
        coverage = await reader.coverage(self._plan)
        # An inexact feed wakes nobody, so that its changes cost one flush for each poll at most.
        channels = [feed.name for feed in self._feeds if feed.name not in coverage.inexact]
        with own_errors("listening to the outbox"):
            async with asyncio.timeout(self._settings.timeout):
                await listener.listen(channels, self._has_news.set)
        await self._drain(reader, coverage)
        await reader.prune(follower)
        for reason in set(coverage.inexact.values()) - self._warnings:
            self._warnings.add(reason)
            message = "each change of a table invalidates the whole namespace"
            log.warning(message, namespace=self._namespace, reason=reason)
        self._is_draining = not coverage.gaps
        if coverage.gaps:
            self._report(problem := f"{coverage.gaps[0]}: {SETUP_HINT}")
            await self._flush(problem)
        elif self._problem is not None:
            self._problem = None
            log.info("following commits again", namespace=self._namespace)
        return coverage

    async def _explain(self) -> None:
        if self._origin is not None:
            # The loads report a query that fails. Until it has a plan, no table's keys pass.
            with suppress(CacheError, TimeoutError):
                self._plan = await plan_of(self._origin, self._has_own_tags)

    async def _keep_explaining(self) -> None:
        """Runs beside the polls, which a locked table or a silent replica must not hold up."""
        while True:
            await asyncio.sleep(_POLLS_PER_PLAN * self._settings.poll_interval)
            await self._explain()

    async def _drain(self, reader: OutboxReader, coverage: Coverage) -> None:
        self._has_news.clear()
        follower = self._follower()
        bounds = self._limits.max_key_bytes, self._limits.max_pending_invalidations
        while not (changes := await reader.read(follower, coverage, *bounds)):
            await reader.register(follower)
        if changes.why_all:
            await self._flush(changes.why_all)
        # Keys go first, since a tagged page may be built from their cached values.
        for keys in slices(changes.keys):
            await self._fleet.invalidate(Invalidation(self._namespace, keys, source="postgres"))
            self._keys += len(keys)
        for tags in slices(changes.tags):
            await self._fleet.invalidate(Invalidation(self._namespace, (), tags, source="postgres"))
            self._tags += len(tags)
        await reader.advance(changes)

    async def _flush(self, reason: str) -> None:
        copies = Invalidation(self._namespace, all=True, source="postgres", spared_from=COPIES_ONLY)
        await self._fleet.invalidate(copies)
        self._flushes += 1
        if reason != self._flush_reason:
            log.info("invalidated the namespace", namespace=self._namespace, reason=reason)
        self._flush_reason = reason

    def _follower(self) -> str:
        """A log's epoch names a fleet with no setting to get wrong, and dies with its cache."""
        return f"{self._role}:{self._redis.follower.epoch if self._redis else self._own_name}"

    async def _hears_news(self, until: float) -> bool:
        with suppress(TimeoutError):
            if (seconds := until - self._clock()) > 0:
                return await asyncio.wait_for(self._has_news.wait(), seconds)
        return False

    def _report(self, problem: str) -> None:
        self._failures += 1
        if problem != self._problem:
            log.error("not following commits", namespace=self._namespace, reason=problem)
        self._problem = problem


def _describe(error: Exception) -> str:
    if isinstance(error, CacheError):
        return error.message
    if isinstance(error, TimeoutError):
        return "Postgres took longer than outbox.timeout"
    # Only its type: a library's message may quote the dsn.
    return f"reading the outbox failed with {type(error).__name__}"
