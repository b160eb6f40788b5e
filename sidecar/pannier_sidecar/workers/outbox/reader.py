"""Reads the outbox from a follower's position, which is a snapshot and not a row number.

A row number would lose changes:

1. A inserts row 1. B inserts row 2, and commits.
2. The drainer reads row 2, and moves on to 3.
3. A commits.

The snapshot of step 2 lists A as running, so the next read asks for A's rows by name. No read
takes a lock or removes a row, so any number of fleets can follow, and a frozen one blocks nobody.
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.config.postgres_settings import OutboxSettings
from pannier_sidecar.origins.postgres_pool import PostgresPool, own_errors
from pannier_sidecar.origins.postgres_source import Row
from pannier_sidecar.workers.outbox.coverage import TABLES, Coverage, judge
from pannier_sidecar.workers.outbox.plans import Plan
from pannier_sidecar.workers.outbox.schema import FORMAT, feeds_of

SETUP_HINT = "run the SQL that `pannier postgres setup` prints"
_PRUNED_AT_ONCE = 50_000

# While its position is NULL, nothing is pruned.
_REGISTER = """
INSERT INTO pannier_outbox.followers (name, expires_at) VALUES ($1, now() + $2)
ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at
"""
# ORDER BY keeps the planner on the index, here and in _PRUNE. $5 names the inexact feeds.
_READ = """
SELECT me.position::text AS since, pg_current_snapshot()::text AS until, me.triggers AS stamp,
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


@dataclass(slots=True)
class Changes:
    follower: str
    since: str | None
    until: str
    stamp: str
    keys: list[str]
    tags: list[str]
    why_all: str | None
    """Why the whole namespace must be invalidated, if it must."""


class OutboxReader:
    def __init__(self, pool: PostgresPool, settings: OutboxSettings) -> None:
        self._pool = pool
        self._settings = settings
        self._feeds = list(feeds_of(settings))
        self._names = [feed.name for feed in self._feeds]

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
        tables = await self.fetch(TABLES, self._names, [feed.table for feed in self._feeds])
        return judge(self._feeds, tables, plan)

    async def register(self, follower: str) -> None:
        await self.fetch(_REGISTER, follower, timedelta(seconds=self._settings.retention))

    async def read(
        self, follower: str, coverage: Coverage, max_key_bytes: int, max_names: int
    ) -> Changes | None:
        """None if the follower is not registered."""
        rows = await self.fetch(
            _READ, follower, self._names, max_key_bytes, max_names + 1, list(coverage.inexact)
        )
        if not rows:
            return None
        row = rows[0]
        why_all = None
        if row["since"] is None:
            why_all = "this fleet has no position in the outbox"
        elif row["stamp"] != coverage.stamp:
            why_all = "the tables or their triggers have changed"
        elif None in row["names"]:
            why_all = "a table was truncated, or a changed row's key is not known"
        elif len(row["names"]) > max_names:
            why_all = "more rows changed than limits.max_pending_invalidations"
        keys, tags = (
            [] if why_all else _names_from(row, feeds)
            for feeds in (coverage.key_feeds, coverage.tag_feeds)
        )
        return Changes(follower, row["since"], row["until"], coverage.stamp, keys, tags, why_all)

    async def advance(self, done: Changes) -> None:
        await self.fetch(_ADVANCE, done.follower, done.since, done.until, done.stamp)

    async def prune(self, follower: str) -> None:
        """Deletes the changes that every follower has passed."""
        await self.fetch(_EXPIRE, follower)
        await self.fetch(_PRUNE)

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        pool, timeout = self._pool, self._settings.timeout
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
