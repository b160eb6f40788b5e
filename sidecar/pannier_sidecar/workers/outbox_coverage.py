"""Whether the triggers see every change, and name the keys and tags that it bears on.

A query's plan shows whether it spells keys as the triggers do.

A trigger records a column's text. If the query finds that row under another key, as with
`lower(sku) AS key` or `id = asked::int`, the wrong key is invalidated. In a plan, views are
expanded and every cast is written out. A table passes if its key is the query's column `key`, or
is joined to it by plain equality. Whatever is not understood here fails, which is the safe side.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import asyncpg

from pannier_sidecar.cache.model import CacheError
from pannier_sidecar.config.namespace_settings import NamespaceSettings
from pannier_sidecar.config.origin_settings import PostgresOriginSettings, RedisOriginSettings
from pannier_sidecar.config.templates import fill, placeholders
from pannier_sidecar.origins.postgres_pool import PostgresPool, own_errors
from pannier_sidecar.origins.postgres_source import Row, prepare_query
from pannier_sidecar.workers.outbox_schema import Feed

_CONDITIONS = ("Filter", "Join Filter", "Hash Cond", "Merge Cond", "Index Cond", "Recheck Cond")
_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|[\w$]+|::|[-+*/<>=~!@#%^&|`?]+|\S""")
_TO_TEXT = (["::", "text"], ["::", "character", "varying"])


class Column(NamedTuple):
    alias: str
    name: str


Node = dict[str, Any]
# An expression's tokens, with a list for each pair of parentheses.
Expression = list["str | Expression"]
# Columns and single characters, whose texts are concatenated.
Spelling = tuple[Column | str, ...]


@dataclass(frozen=True)
class Scan:
    schema: str
    table: str
    alias: str
    is_member: bool
    """It is one of the tables of a UNION, or a partition or a child that stands for its parent."""


async def explain(connection: asyncpg.Connection, query: str, has_own_tags: bool) -> "Plan":
    """Returns the query's plan. `has_own_tags` says that the settings tag every record."""
    _, shape = await prepare_query(connection, query)
    # Keys that the planner cannot know, so that it prunes no partition.
    keys = f"(ARRAY(SELECT NULL::{shape.type_of_keys()} FROM pg_catalog.pg_am))"
    explained = "EXPLAIN (VERBOSE, COSTS OFF, FORMAT JSON) " + re.sub(r"\$1\b", keys, query)
    (only,) = json.loads(await connection.fetchval(explained))
    has_tags = has_own_tags or shape.has_column("tags")
    # A plan does not show which collation a comparison uses.
    return Plan(only["Plan"], shape.position_of("key"), "collate" in query.lower(), has_tags)


class Plan:
    def __init__(
        self, root: Node, key_position: int = 0, has_collation: bool = False, has_tags: bool = False
    ) -> None:
        self.has_tags = has_tags
        nodes = list(_walk(root, is_member=False))
        self.scans = [
            Scan(node["Schema"], node["Relation Name"], node["Alias"], is_member)
            for node, is_member in nodes
            if "Relation Name" in node and node["Schema"] != "pg_catalog"
        ]
        branches = list(_branches(root))
        self._keys = [_spelling(_parse(each["Output"][key_position])) for each in branches]
        self._key_by_alias = {
            alias: key
            for branch, key in zip(branches, self._keys, strict=True)
            for alias in _aliases_in(branch)
        }
        self._equals: dict[Spelling, Spelling] = {}
        for node, _ in () if has_collation else nodes:
            for condition in filter(None, map(node.get, _CONDITIONS)):
                self._learn(_parse(condition))

    def is_keyed_by(self, scan: Scan, template: str) -> bool:
        """Whether each row of the scan bears only on the key that it gives the template."""
        if not placeholders(template):
            # A fixed key names no alias, so it covers only the scans in its own branch of a UNION.
            return self._key_by_alias.get(scan.alias) == tuple(template)
        aliases = [scan.alias]
        # The partitions of `things` are things_1, things_2 and so on.
        parent = re.sub(r"_\d+$", "", scan.alias)
        if scan.is_member and all(each.alias != parent for each in self.scans):
            aliases.append(parent)
        return any(
            self._are_equal(_filled(template, alias), key)
            for alias in aliases
            for key in self._keys
            if key
        )

    def _learn(self, condition: Expression) -> None:
        condition = _unwrapped(condition)
        if "AND" in condition:
            for term in _split(condition, "AND"):
                self._learn(term)
        elif len(sides := _split(condition, "=")) == 2:
            left, right = map(_spelling, sides)
            if left and right and (left := self._root(left)) != (right := self._root(right)):
                self._equals[left] = right

    def _root(self, spelling: Spelling) -> Spelling:
        """The one spelling that stands for all that are known to equal this one."""
        while spelling in self._equals:
            spelling = self._equals[spelling]
        return spelling

    def _are_equal(self, one: Spelling, other: Spelling) -> bool:
        parts, others = ([self._root((part,)) for part in each] for each in (one, other))
        return self._root(one) == self._root(other) or parts == others


def _walk(node: Node, is_member: bool) -> Iterator[tuple[Node, bool]]:
    is_member = is_member or node.get("Parent Relationship") == "Member"
    yield node, is_member
    for child in node.get("Plans", ()):
        yield from _walk(child, is_member)


def _branches(node: Node) -> Iterator[Node]:
    """Yields the nodes that give its output. An Append passes on that of each member."""
    if "Output" in node:
        yield node
        return
    for child in node.get("Plans", ()):
        if child["Parent Relationship"] == "Member":
            yield from _branches(child)


def _aliases_in(branch: Node) -> Iterator[str]:
    """Leaves out a further UNION, since the output above it shows only its first member's."""
    if "Alias" in branch:
        yield branch["Alias"]
    for child in branch.get("Plans", ()):
        # Other branches may read a CTE too.
        is_shared = child.get("Subplan Name", "").startswith("CTE")
        if child["Parent Relationship"] != "Member" and not is_shared:
            yield from _aliases_in(child)


def _filled(template: str, alias: str) -> Spelling:
    # A template is printable, so NUL can mark where its columns are.
    pieces = fill(template, {name: f"\0{name}\0" for name in placeholders(template)}).split("\0")
    spelling: list[Column | str] = []
    for number, piece in enumerate(pieces):
        spelling += [Column(alias, piece)] if number % 2 else piece
    return tuple(spelling)


def _spelling(expression: Expression) -> Spelling | None:
    """Returns the columns and constants that it concatenates, or None if it does more."""
    expression = _unwrapped(expression)
    if len(terms := _split(expression, "||")) > 1:
        spellings = [_spelling(term) for term in terms]
        return None if None in spellings else sum(filter(None, spellings), ())
    match expression:
        case [operand, *cast] if cast in _TO_TEXT:
            return _spelling([operand])
        case [str(alias), ".", str(name)] if not alias[0].isdigit():
            return (Column(_unquoted(alias), _unquoted(name)),)
        case [str(constant)] if constant.startswith("'"):
            return tuple(_unquoted(constant))
    return None


def _parse(text: str) -> Expression:
    open_groups: list[Expression] = [[]]
    for token in _TOKEN.findall(text):
        if token == "(":
            open_groups.append([])
        elif token == ")":
            closed = open_groups.pop()
            open_groups[-1].append(closed)
        else:
            open_groups[-1].append(token)
    return open_groups[0]


def _unwrapped(expression: Expression) -> Expression:
    while len(expression) == 1 and isinstance(expression[0], list):
        expression = expression[0]
    return expression


def _split(expression: Expression, operator: str) -> list[Expression]:
    terms: list[Expression] = [[]]
    for token in expression:
        if token == operator:
            terms.append([])
        else:
            terms[-1].append(token)
    return terms


def _unquoted(token: str) -> str:
    quote = token[0]
    return token[1:-1].replace(quote * 2, quote) if quote in "'\"" else token


# A row for each followed table, and for each of its partitions and children at any depth.
# - Tables are found by the catalog, since a cast to regclass would need rights on their schema.
# - `digest` changes with a trigger, with a parent and with a column. Where no trigger reports a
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
), views (base, digest) AS (
  SELECT base, string_agg(DISTINCT concat_ws('/', pg_rewrite.xmin, pg_proc.xmin), ',')
  FROM readers JOIN pg_rewrite ON pg_rewrite.oid = rule
  LEFT JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = rule
  LEFT JOIN pg_proc ON refclassid = 'pg_proc'::regclass AND pg_proc.oid = refobjid
  GROUP BY base
)
SELECT feed, nspname AS schema, relname AS name, relkind::text AS kind,
  each_row.tgenabled::text AS enabled,
  concat_ws(':', feed, relid, link, each_row.oid, each_row.xmin, whole.xmin, columns.digest,
            CASE WHEN whole.tgenabled IS DISTINCT FROM 'A' THEN relfilenode END,
            views.digest) AS digest,
  columns.names AS columns, columns.inexact
FROM tree
JOIN pg_class ON pg_class.oid = relid AND relpersistence <> 't'
JOIN pg_namespace ON pg_namespace.oid = relnamespace
LEFT JOIN views ON base = relid
LEFT JOIN pg_trigger AS each_row ON each_row.tgrelid = relid AND each_row.tgname = feed::name
LEFT JOIN pg_trigger AS whole ON whole.tgrelid = relid AND whole.tgname = (feed || '_all')::name
CROSS JOIN LATERAL (
  SELECT string_agg(pg_attribute.xmin::text, ',' ORDER BY attnum) AS digest,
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
    digest: str
    """Changes whenever rows may have changed with no trigger firing."""


def judge(feeds: Sequence[Feed], tables: Sequence[Row], plan: Plan | None) -> Coverage:
    """Finds what the triggers cover and miss. `tables` is the result of TABLES."""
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
    digests = sorted([*(table["digest"] for table in tables), *inexact])
    digest = hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]
    # Only a plan can show that a template of either kind is a key. Without one it is both.
    tag_kinds = ("tag",) if plan else ("tag", "either")
    return Coverage(
        list(dict.fromkeys(gaps)),
        inexact,
        {feed.name for feed in feeds if feed.kind != "tag"},
        {feed.name for feed in feeds if feed.kind in tag_kinds},
        sorted(map(".".join, unfollowed)),
        digest,
    )


def origin_to_check(settings: NamespaceSettings) -> PostgresOriginSettings | None:
    origin = settings.origin
    if isinstance(origin, RedisOriginSettings):
        origin = origin.fallback
    is_trusted = settings.outbox is not None and settings.outbox.trust_keys
    return origin if isinstance(origin, PostgresOriginSettings) and not is_trusted else None


async def plan_of(settings: NamespaceSettings) -> Plan | None:
    """Returns the plan of the query to check, or None if there is no such query or it fails.

    It asks where the loads go, which may be a replica, or a role with other rights.
    """
    if (origin := origin_to_check(settings)) is None:
        return None
    pool, timeout = PostgresPool.join(origin.postgres_login), origin.timeout
    try:
        with own_errors("origin.query"):
            async with (
                asyncio.timeout(timeout),
                pool.connection(pool.outboxes, timeout) as borrowed,
            ):
                return await explain(borrowed, origin.query, bool(settings.tags))
    except (CacheError, TimeoutError):
        return None  # The loads, and the doctor's check of the origin, report a query that fails.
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
