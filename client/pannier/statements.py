"""Tells from a statement's text whether it writes. What is not known to be a read is a write."""

import re
from enum import IntEnum


class Effect(IntEnum):
    READS = 0
    CALLS = 1
    """It looks like a read, but calls a function that might write."""
    WRITES = 2


_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"[^"]*"|`[^`]*`)|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_FIRST_WORDS = re.compile(r"(?:^|;)[^\w;]*(\w+)")
_READING_COMMANDS = frozenset(
    {"select", "with", "values", "table", "show", "explain", "describe", "pragma", "set", "reset"}
    | {"begin", "start", "savepoint", "release", "rollback", "lock", "declare", "fetch", "close"}
)
# A write inside a read, as in `WITH moved AS (DELETE ...)` and `SELECT ... INTO`.
_WRITING_WORDS = frozenset({"insert", "update", "delete", "merge", "into"})
_ROW_LOCK = re.compile(r"\bfor\s+(?:no\s+key\s+)?update\b")
_WORDS = re.compile(r"\w+")
_WORDS_BEFORE_BRACKETS = re.compile(r"\b(\w++)\s*\(")
# What ordinary queries put before a bracket. A missing word can cost a query to Postgres.
_HARMLESS_WORDS = frozenset(
    {"select", "from", "join", "on", "using", "where", "and", "or", "not", "in", "exists", "any"}
    | {"as", "by", "having", "union", "all", "distinct", "values", "when", "then", "else", "like"}
    | {"over", "filter", "count", "sum", "min", "max", "avg", "cast", "coalesce", "lower", "upper"}
    | {"now", "statement_timestamp", "date_trunc", "extract", "length", "concat", "nullif", "round"}
    | {"abs", "greatest", "least", "array_agg", "string_agg", "row_number", "rank", "unnest"}
)


def effect_of(sql: str) -> Effect:
    code = _QUOTED_OR_COMMENT.sub(lambda match: " quoted " if match[1] else " ", sql).lower()
    if not _READING_COMMANDS.issuperset(_FIRST_WORDS.findall(code)):
        return Effect.WRITES
    if not _WRITING_WORDS.isdisjoint(_WORDS.findall(_ROW_LOCK.sub("", code))):
        return Effect.WRITES
    if _HARMLESS_WORDS.issuperset(_WORDS_BEFORE_BRACKETS.findall(code)):
        return Effect.READS
    return Effect.CALLS
