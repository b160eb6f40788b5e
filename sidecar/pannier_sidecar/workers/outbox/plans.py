"""Finds out from its plan whether a query spells keys as the triggers do.

A trigger records a column's text. If the query finds that row under another key, as with
`lower(sku) AS key` or `id = asked::int`, the wrong key is invalidated. In a plan, views are
expanded and every cast is written out. A table passes if its key is the query's column `key`, or
is joined to it by plain equality. Whatever is not understood here fails, which is the safe side.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import asyncpg

from pannier_sidecar.config.templates import fill, placeholders
from pannier_sidecar.origins.postgres_source import prepare_query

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
    """`has_own_tags` says that the namespace's settings tag every record."""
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
    """An Append has no output of its own, and passes on that of each member."""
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
    """None unless the expression only concatenates the text of columns and constants."""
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
