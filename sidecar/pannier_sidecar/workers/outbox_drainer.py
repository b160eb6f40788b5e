"""Invalidation from commits: triggers record changed keys and tags, and one sidecar drains them.

Two drainers at once only repeat work, so the election can be a role that lapses in Redis. A lock
in Postgres would stay with a frozen process. With no Redis, each sidecar is a fleet, and drains.

The outbox is read from a follower's position, which is a snapshot. A row number would lose changes:

1. A inserts row 1. B inserts row 2, and commits.
2. The drainer reads row 2, and moves on to 3.
3. A commits.

The snapshot of step 2 lists A as running, so the next read asks for A's rows by name. No read
takes a lock or removes a row, so any number of fleets can follow, and a frozen one blocks nobody.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import structlog

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.ports import COPIES_ONLY, Fleet, Invalidation, Unavailable
from pannier_sidecar.cache.store import Store
from pannier_sidecar.config.postgres_settings import OutboxSettings, PostgresLogin
from pannier_sidecar.fleet.fleet import RedisFleet
from pannier_sidecar.fleet.log.entries import slices
from pannier_sidecar.origins.postgres_pool import PostgresPool, own_errors
from pannier_sidecar.origins.postgres_source import Row
from pannier_sidecar.tasks import TaskGroup, wait_at_most
from pannier_sidecar.workers.election import Election
from pannier_sidecar.workers.outbox_coverage import (
    TABLES,
    Coverage,
    Plan,
    judge,
    origin_to_check,
    plan_of,
)
from pannier_sidecar.workers.outbox_schema import FORMAT, feeds_of

log = structlog.get_logger()

SETUP_HINT = "run the SQL that `pannier postgres setup` prints"
_PRUNED_AT_ONCE = 50_000

# While its position is NULL, nothing is pruned.
_REGISTER = """
INSERT INTO pannier_outbox.followers (name, expires_at) VALUES ($1, now() + $2)
ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at
"""
# ORDER BY keeps the planner on the index, here and in _PRUNE. $5 names the inexact feeds.
_READ = """
SELECT me.position::text AS since, pg_current_snapshot()::text AS until, me.triggers AS digest,
  coalesce(feeds, '{}') AS feeds, coalesce(names, '{}') AS names
FROM pannier_outbox.followers AS me, LATERAL (
  SELECT array_agg(feed) AS feeds, array_agg(key) AS names FROM (
    SELECT feed, key FROM (
      SELECT running, running FROM pg_snapshot_xip(me.position) AS running
      UNION ALL SELECT pg_snapshot_xmax(me.position), pg_snapshot_xmax(pg_current_snapshot())
    ) AS unseen (first, last), LATERAL (
      SELECT feed, CASE WHEN feed <> ALL($5) THEN key END AS key FROM pannier_outbox.changes
      WHERE xid BETWEEN first AND last AND feed = ANY($2)
        AND (key IS NULL OR feed = ANY($5) OR octet_length(key) BETWEEN 1 AND $3)
      ORDER BY xid LIMIT $4
    ) AS changed LIMIT $4
  ) AS bounded
) AS waiting WHERE name = $1
"""
# Only from where the read began, in case another drainer has moved on meanwhile.
_ADVANCE = """
UPDATE pannier_outbox.followers SET position = $3::text::pg_snapshot, triggers = $4
WHERE name = $1 AND position::text IS NOT DISTINCT FROM $2
"""
_EXPIRE = "DELETE FROM pannier_outbox.followers WHERE expires_at < now() AND name <> $1"
# Rows from the future came with a dump of another server.
_PRUNE = f"""
DELETE FROM pannier_outbox.changes WHERE ctid = ANY(ARRAY(
  (SELECT ctid FROM pannier_outbox.changes
   WHERE xid < (SELECT coalesce(pg_snapshot_xmin(position), '0') AS oldest
                FROM pannier_outbox.followers ORDER BY oldest LIMIT 1)
   ORDER BY xid LIMIT {_PRUNED_AT_ONCE})
  UNION ALL
  (SELECT ctid FROM pannier_outbox.changes WHERE xid >= pg_snapshot_xmax(pg_current_snapshot())
   ORDER BY xid LIMIT {_PRUNED_AT_ONCE})
))
"""


class OutboxReader:
    """Asks the outbox's database, for a drainer or the doctor. Leave its pool when done."""

    def __init__(self, login: PostgresLogin, settings: OutboxSettings) -> None:
        self.pool = PostgresPool.join(login)
        self._timeout = settings.timeout
        self._feeds = list(feeds_of(settings))
        self.feed_names = [feed.name for feed in self._feeds]

    async def check_format(self) -> None:
        try:
            (row,) = await self.fetch("SELECT max(version) AS found FROM pannier_outbox.format")
        except CacheError as error:
            if error.code is not Code.FAILED_PRECONDITION:
                raise
            raise CacheError(error.code, f"{error.message}: {SETUP_HINT}") from None
        if (found := row["found"]) != FORMAT:
            message = f"the outbox has format {found}, and this sidecar reads format {FORMAT}"
            raise CacheError(Code.FAILED_PRECONDITION, message)

    async def coverage(self, plan: Plan | None) -> Coverage:
        tables = await self.fetch(TABLES, self.feed_names, [feed.table for feed in self._feeds])
        return judge(self._feeds, tables, plan)

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        pool, timeout = self.pool, self._timeout
        with own_errors("reading the outbox"):
            async with (
                asyncio.timeout(timeout),
                pool.connection(pool.outboxes, timeout) as borrowed,
            ):
                rows: list[Row] = await borrowed.fetch(sql, *arguments)
        return rows


def _names_from(row: Row, feeds: set[str]) -> list[str]:
    changes = zip(row["feeds"], row["names"], strict=True)
    return list(dict.fromkeys(name for feed, name in changes if feed in feeds))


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
        self._retention = timedelta(seconds=settings.retention)
        self._namespace_settings = store.settings
        checked = origin_to_check(store.settings)
        self._plan = _NO_PLAN if checked else None
        # Sidecars with other tables or another query, as during a deploy, each need a drainer.
        described = "".join(feed.name + feed.kind for feed in feeds_of(settings))
        described += checked.query if checked else ""
        self._role = f"outbox:{store.name}:{hashlib.sha256(described.encode()).hexdigest()[:8]}"
        self.election = Election(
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
        reader = OutboxReader(self._login, self._settings)
        try:
            while True:
                await self._stand(reader)
        finally:
            await reader.pool.leave()

    async def _stand(self, reader: OutboxReader) -> None:
        interval, was_healthy = self._settings.poll_interval, self._problem is None
        try:
            if wait := await self.election.hold():
                await asyncio.sleep(min(wait, interval))
            else:
                await self._serve_term(reader)
        except Unavailable:
            await asyncio.sleep(interval)  # The fleet reports trouble in Redis.
        except Exception as error:
            self._report(_describe(error))
            if not was_healthy:
                # Another sidecar may be able to reach Postgres.
                await self.election.resign()
                await asyncio.sleep(2 * interval)

    async def _serve_term(self, reader: OutboxReader) -> None:
        """Polls and drains until another sidecar has the role."""
        explaining = TaskGroup()
        try:
            if self._plan is _NO_PLAN:
                await self._explain()
            explaining.spawn(self._keep_explaining())
            while not await self.election.hold():
                next_poll_at = self._clock() + self._settings.poll_interval
                coverage = await self._poll(reader)
                while await self._hears_news(next_poll_at):
                    await self._drain(reader, coverage)
        except CacheError as error:
            if error.code is Code.FAILED_PRECONDITION:
                # Postgres takes writes, and there is no outbox to learn of them from.
                await self._flush(error.message)
            raise
        finally:
            self._is_draining = False
            reader.pool.listener.forget(self._has_news.set)
            await explaining.cancel()

    async def _poll(self, reader: OutboxReader) -> Coverage:
        await reader.check_format()
        await reader.fetch(_REGISTER, follower := self._follower(), self._retention)
        coverage = await reader.coverage(self._plan)
        # An inexact feed wakes nobody, so that its changes cost one flush for each poll at most.
        channels = [name for name in reader.feed_names if name not in coverage.inexact]
        with own_errors("listening to the outbox"):
            async with asyncio.timeout(self._settings.timeout):
                await reader.pool.listener.listen(channels, self._has_news.set)
        await self._drain(reader, coverage)
        # These delete the changes that every follower has passed.
        await reader.fetch(_EXPIRE, follower)
        await reader.fetch(_PRUNE)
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
        # Until the query has a plan, no table's keys pass.
        self._plan = await plan_of(self._namespace_settings) or self._plan

    async def _keep_explaining(self) -> None:
        """Renews the plan beside the polls, so that a locked table or silent replica stops none."""
        while True:
            await asyncio.sleep(_POLLS_PER_PLAN * self._settings.poll_interval)
            await self._explain()

    async def _drain(self, reader: OutboxReader, coverage: Coverage) -> None:
        """Invalidates what has changed since the follower's position, and moves that on."""
        self._has_news.clear()
        follower, most = self._follower(), self._limits.max_pending_invalidations
        wanted = reader.feed_names, self._limits.max_key_bytes, most + 1, list(coverage.inexact)
        while not (rows := await reader.fetch(_READ, follower, *wanted)):
            await reader.fetch(_REGISTER, follower, self._retention)
        row = rows[0]
        if row["since"] is None:
            await self._flush("this fleet has no position in the outbox")
        elif row["digest"] != coverage.digest:
            await self._flush("the tables or their triggers have changed")
        elif None in row["names"]:
            await self._flush("a table was truncated, or a changed row's key is not known")
        elif len(row["names"]) > most:
            await self._flush("more rows changed than limits.max_pending_invalidations")
        else:
            namespace, writer = self._namespace, self._fleet.writer
            # Keys go first, since a tagged page may be built from their cached values.
            for keys in slices(_names_from(row, coverage.key_feeds)):
                await writer.invalidate(Invalidation(namespace, keys, source="postgres"))
                self._keys += len(keys)
            for tags in slices(_names_from(row, coverage.tag_feeds)):
                await writer.invalidate(Invalidation(namespace, (), tags, source="postgres"))
                self._tags += len(tags)
        await reader.fetch(_ADVANCE, follower, row["since"], row["until"], coverage.digest)

    async def _flush(self, reason: str) -> None:
        copies = Invalidation(self._namespace, all=True, source="postgres", spared_from=COPIES_ONLY)
        await self._fleet.writer.invalidate(copies)
        self._flushes += 1
        if reason != self._flush_reason:
            log.info("invalidated the namespace", namespace=self._namespace, reason=reason)
        self._flush_reason = reason

    def _follower(self) -> str:
        """Names this fleet by its log's epoch, which needs no setting and dies with its cache."""
        return f"{self._role}:{self._redis.follower.epoch if self._redis else self._own_name}"

    async def _hears_news(self, until: float) -> bool:
        with suppress(TimeoutError):
            if (seconds := until - self._clock()) > 0:
                return await wait_at_most(self._has_news.wait(), seconds)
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
