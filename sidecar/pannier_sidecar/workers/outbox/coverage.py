"""Whether the triggers see every change, and name the keys and tags that it bears on."""

import asyncio
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.origin_settings import PostgresOriginSettings, RedisOriginSettings
from pannier_sidecar.config.templates import placeholders
from pannier_sidecar.origins.postgres_pool import PostgresPool, own_errors
from pannier_sidecar.origins.postgres_source import Row
from pannier_sidecar.workers.outbox.plans import Plan, explain
from pannier_sidecar.workers.outbox.schema import Feed

# A row for each followed table, and for each of its partitions and children at any depth.
# - Tables are found by the catalog, since a cast to regclass would need rights on their schema.
# - `stamp` changes with a trigger, with a parent and with a column. Where no trigger reports a
#   TRUNCATE, the table's new file does. It also changes with any view that reads the table, through
#   other views or not, and with the functions that those views call.
# - `inexact` has the columns whose text depends on the session, or differs between equal values.
TABLES = """
WITH RECURSIVE tree (feed, relid, link) AS (
  SELECT feed, tgrelid, NULL::text FROM unnest($1::text[], $2::text[]) AS wanted (feed, relation)
  JOIN pg_trigger ON tgname = feed
  JOIN pg_class ON pg_class.oid = tgrelid JOIN pg_namespace ON pg_namespace.oid = relnamespace
  WHERE relation IN (relname, nspname || '.' || relname)
  UNION
  SELECT feed, inhrelid, pg_inherits.xmin::text FROM tree JOIN pg_inherits ON inhparent = relid
), readers (base, relid, rule) AS (
  SELECT relid, relid, NULL::oid FROM tree
  UNION
  SELECT base, ev_class, pg_rewrite.oid FROM readers
  JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = relid
  JOIN pg_rewrite ON classid = 'pg_rewrite'::regclass AND pg_rewrite.oid = objid
  JOIN pg_class ON pg_class.oid = ev_class AND relkind = 'v' AND relpersistence <> 't'
), views (base, stamp) AS (
  SELECT base, string_agg(DISTINCT concat_ws('/', pg_rewrite.xmin, pg_proc.xmin), ',')
  FROM readers JOIN pg_rewrite ON pg_rewrite.oid = rule
  LEFT JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = rule
  LEFT JOIN pg_proc ON refclassid = 'pg_proc'::regclass AND pg_proc.oid = refobjid
  GROUP BY base
)
SELECT feed, nspname AS schema, relname AS name, relkind::text AS kind,
  each_row.tgenabled::text AS enabled,
  concat_ws(':', feed, relid, link, each_row.oid, each_row.xmin, whole.xmin, columns.stamp,
            CASE WHEN whole.tgenabled IS DISTINCT FROM 'A' THEN relfilenode END,
            views.stamp) AS stamp,
  columns.names AS columns, columns.inexact
FROM tree
JOIN pg_class ON pg_class.oid = relid AND relpersistence <> 't'
JOIN pg_namespace ON pg_namespace.oid = relnamespace
LEFT JOIN views ON base = relid
LEFT JOIN pg_trigger AS each_row ON each_row.tgrelid = relid AND each_row.tgname = feed::name
LEFT JOIN pg_trigger AS whole ON whole.tgrelid = relid AND whole.tgname = (feed || '_all')::name
CROSS JOIN LATERAL (
  SELECT string_agg(pg_attribute.xmin::text, ',' ORDER BY attnum) AS stamp,
    array_agg(attname::text) AS names,
    json_object_agg(attname, CASE WHEN NOT collisdeterministic THEN 'collation ' || collname
                                  ELSE 'type ' || typname END) FILTER (
      WHERE NOT collisdeterministic OR typtype <> 'e' AND coalesce(nullif(typbasetype, 0), atttypid)
        <> ALL ('{text,varchar,bpchar,name,int2,int4,int8,uuid,bool}'::regtype[])
    ) AS inexact
  FROM pg_attribute LEFT JOIN pg_type ON pg_type.oid = atttypid
  LEFT JOIN pg_collation ON pg_collation.oid = attcollation
  WHERE link IS NULL AND attrelid = relid AND attnum > 0
) AS columns
"""


@dataclass(frozen=True)
class Coverage:
    gaps: list[str]
    """Why changes may go unrecorded. While there is a gap, every poll invalidates the namespace."""
    inexact: dict[str, str]
    """By feed, why its names may not be the cache's. Each change invalidates the namespace."""
    key_feeds: set[str]
    tag_feeds: set[str]
    unfollowed: list[str]
    """The tables that the query reads and no feed follows."""
    stamp: str
    """Changes whenever rows may have changed with no trigger firing."""


def judge(feeds: Sequence[Feed], tables: Sequence[Row], plan: Plan | None) -> Coverage:
    """`tables` is the result of TABLES."""
    followed = {(table["schema"], table["name"]) for table in tables}
    unfollowed = {(scan.schema, scan.table) for scan in plan.scans} - followed if plan else set()
    gaps: list[str] = []
    inexact: dict[str, str] = {}
    for feed in feeds:
        tree = [table for table in tables if table["feed"] == feed.name]
        gaps += _gaps(feed, tree)
        siblings = [each for each in feeds if each.table == feed.table]
        if tree and (reason := _why_misspelled(feed, tree) or _why_missed(siblings, tree, plan)):
            inexact[feed.name] = reason
            gaps += (
                f"the triggers are on another {name} than {schema}.{name}, which the query reads"
                for schema, name in sorted(unfollowed)
                if name == feed.table
            )
    stamps = sorted([*(table["stamp"] for table in tables), *inexact])
    stamp = hashlib.sha256(" ".join(stamps).encode()).hexdigest()[:32]
    # Only a plan can show that a template of either kind is a key. Without one it is both.
    tag_kinds = ("tag",) if plan else ("tag", "either")
    return Coverage(
        list(dict.fromkeys(gaps)),
        inexact,
        {feed.name for feed in feeds if feed.kind != "tag"},
        {feed.name for feed in feeds if feed.kind in tag_kinds},
        sorted(map(".".join, unfollowed)),
        stamp,
    )


def origin_to_check(settings: NamespaceSettings) -> PostgresOriginSettings | None:
    origin = settings.origin
    if isinstance(origin, RedisOriginSettings):
        origin = origin.fallback
    is_trusted = settings.outbox is not None and settings.outbox.trust_keys
    return origin if isinstance(origin, PostgresOriginSettings) and not is_trusted else None


async def plan_of(origin: PostgresOriginSettings, has_own_tags: bool) -> Plan:
    """Asks where the loads go, which may be a replica, or a role with other rights."""
    pool, timeout = PostgresPool.join(origin.postgres_login), origin.timeout
    try:
        with own_errors("origin.query"):
            async with (
                asyncio.timeout(timeout),
                pool.connection(pool.outboxes, timeout) as borrowed,
            ):
                return await explain(borrowed, origin.query, has_own_tags)
    finally:
        await pool.leave()


def _gaps(feed: Feed, tree: Sequence[Row]) -> Iterator[str]:
    if not tree:
        yield f"the triggers on {feed.table} are missing or off"
    for table in tree:
        name = table["name"]
        if table["kind"] == "f":
            yield f"{name} is a foreign table, whose changes fire no trigger here"
        elif table["enabled"] == "O":
            yield f"the triggers on {name} are off while session_replication_role is replica"
        elif table["enabled"] != "A":
            yield f"the triggers on {name} are missing or off"


def _why_misspelled(feed: Feed, tree: Sequence[Row]) -> str | None:
    for table in tree:
        if feed.template in (table["columns"] or ()):
            return f"{feed.table}.{feed.template} is a column, but is listed with no braces"
        for column, cause in json.loads(table["inexact"] or "{}").items():
            if column in placeholders(feed.template):
                return f"{feed.table}.{column} has the {cause}, so a value has several spellings"
    return None


def _why_missed(feeds: Sequence[Feed], tree: Sequence[Row], plan: Plan | None) -> str | None:
    """Why the query may use a row for a record that none of its table's feeds names.

    No plan shows that a record has the right tags, so they are trusted with what keys do not cover.
    """
    if plan is None:
        return None
    name, keys = feeds[0].table, [feed.template for feed in feeds if feed.kind != "tag"]
    tables = {(table["schema"], table["name"]) for table in tree}
    scans = [scan for scan in plan.scans if (scan.schema, scan.table) in tables]
    are_keyed = [any(plan.is_keyed_by(scan, key) for key in keys) for scan in scans]
    is_tagged = plan.has_tags and any(feed.kind == "tag" for feed in feeds)
    if not keys:
        return None if is_tagged else f"{name} names only tags, and origin.query returns none"
    if not scans:
        return f"origin.query is not seen to read {name}"
    if all(are_keyed) or (is_tagged and any(are_keyed)):
        return None
    return f"the key in origin.query is not plainly {' or '.join(keys)} of {name}"
