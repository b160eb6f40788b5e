"""Runs the user's statements. Each is prepared anew, so its types follow a migration at once."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final
from uuid import UUID

from asyncpg import Connection
from asyncpg.prepared_stmt import PreparedStatement

from pannier_sidecar.cache.model import Code, Record
from pannier_sidecar.cache.ports import OnPage, Written
from pannier_sidecar.config.origin_settings import PostgresOriginSettings
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.origins.postgres_pool import Borrower, PostgresPool, own_errors
from pannier_sidecar.origins.source import (
    Results,
    Source,
    SourceError,
    Versions,
    largest_value,
    too_large,
)

_LISTING_PAGE_KEYS: Final = 2000


# What the user's statements must take and return, and how keys become their parameters.


Row = Mapping[str, Any]

_INTEGER_BOUNDS: Final = {"int2": 2**15, "int4": 2**31, "int8": 2**63}
_TEXTS: Final = ("text", "varchar", "bpchar", "name")
_TYPES: Mapping[str, Sequence[str]] = {
    "key": (*_TEXTS, *_INTEGER_BOUNDS, "uuid"),
    "value": ("bytea", *_TEXTS, "json", "jsonb"),
    "version": tuple(_INTEGER_BOUNDS),
    "tags": ("text[]", "varchar[]"),
}
_INTEGER: Final = re.compile(r"[+-]?[0-9]{1,64}")
_UUID: Final = re.compile(r"(?:-?[0-9a-fA-F]{4}){8}")
_PRINTED_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Shape:
    """A prepared statement's types, by the role of each parameter and column."""

    def __init__(self, setting: str, statement: PreparedStatement) -> None:
        self._setting = setting
        self._parameters = [_name(kind) for kind in statement.get_parameters()]
        self._columns = [(each.name, _name(each.type)) for each in statement.get_attributes()]

    def has_column(self, name: str) -> bool:
        return any(each == name for each, _ in self._columns)

    def check_columns(self, required: Collection[str], optional: Collection[str] = ()) -> None:
        names = [name for name, _ in self._columns]
        for name in required:
            if name not in names:
                found = ", ".join(names) or "none"
                raise self.wrong(f"must return a column named {name}; it returns {found}")
        for name, kind in self._columns:
            if name not in required and name not in optional:
                allowed = ", ".join((*required, *optional))
                raise self.wrong(f"returns the unknown column {name}; allowed: {allowed}")
            if names.count(name) > 1:
                raise self.wrong(f"returns the column {name} twice")
            self._check_type(f"the column {name}", kind, name)

    def type_of_keys(self) -> str:
        if len(self._parameters) != 1 or not self._parameters[0].endswith("[]"):
            raise self.wrong("must take one parameter, an array of keys, as in id = ANY($1)")
        kind = self._parameters[0].removesuffix("[]")
        self._check_type("each key of $1", kind, "key")
        return kind

    def types_of_record(self) -> list[str]:
        if not 2 <= len(self._parameters) <= len(_TYPES):
            raise self.wrong("must take the key, the value, and at most the version and the tags")
        for number, (role, kind) in enumerate(zip(_TYPES, self._parameters, strict=False), 1):
            self._check_type(f"${number} (the {role})", kind, role)
        return self._parameters

    def position_of(self, name: str) -> int:
        return [each for each, _ in self._columns].index(name)

    def keys_of(self, rows: Sequence[Row]) -> list[str]:
        keys = [row["key"] for row in rows]
        if None in keys:
            raise self.wrong("returned NULL in the column key")
        if ("key", "bpchar") in self._columns:
            return [key.rstrip(" ") for key in keys]
        return list(map(str, keys))

    def version_of(self, row: Row) -> int | SourceError:
        version: int = row.get("version") or 0
        return version if version >= 0 else self.wrong("returned a version below 0")

    def tags_of(self, row: Row) -> tuple[str, ...] | SourceError:
        tags = tuple(filter(None, row.get("tags") or ()))
        if tags and not isinstance(tags[0], str):
            return self.wrong("returned an array of arrays in the column tags")
        return tags

    def wrong(self, problem: str, *, may_split: bool = False) -> SourceError:
        message = f"origin.{self._setting} {problem}"
        return SourceError(Code.FAILED_PRECONDITION, message, may_split=may_split)

    def _check_type(self, what: str, kind: str, role: str) -> None:
        if kind not in _TYPES[role]:
            raise self.wrong(f"has {what} as {kind}; cast it to one of {', '.join(_TYPES[role])}")


def spell(key: str, kind: str) -> str | None:
    """The key as Postgres prints it. None if no value of the type is written so."""
    if kind == "uuid":
        if _PRINTED_UUID.fullmatch(key):
            return key
        return str(UUID(key)) if _UUID.fullmatch(key) and key[0] != "-" else None
    if bound := _INTEGER_BOUNDS.get(kind):
        fits = _INTEGER.fullmatch(key) and -bound <= (number := int(key)) < bound
        return str(number) if fits else None
    if "\0" in key:
        return None
    return key.rstrip(" ") if kind == "bpchar" else key


def parameters_of(spellings: Iterable[str], kind: str) -> list[str] | list[int]:
    return list(map(int, spellings)) if kind in _INTEGER_BOUNDS else list(spellings)


def _name(kind: Any) -> str:
    # asyncpg names an array that it has not looked up as the catalog does.
    name: str = kind.name
    return f"{name[1:]}[]" if name.startswith("_") else name


class PostgresSource(Source):
    def __init__(self, settings: PostgresOriginSettings, limits: LimitSettings) -> None:
        self.batch_keys = self.write_batch_keys = settings.max_batch_keys
        self._settings = settings
        self._limits = limits
        self._borrower = Borrower(settings.max_concurrency)
        self._pool = PostgresPool.join(settings.postgres_login, settings.max_concurrency)
        self._is_closed = False
        self._loads_tags: bool | None = None

    async def fetch(self, keys: Sequence[str]) -> Results:
        with own_errors("origin.query"):
            async with self._pool.connection(self._borrower, self._settings.timeout) as connection:
                statement, shape = await prepare_query(connection, self._settings.query)
                kind = shape.type_of_keys()
                spellings = [spell(key, kind) for key in keys]
                asked = {spelling for spelling in spellings if spelling is not None}
                rows = await statement.fetch(parameters_of(asked, kind))
        self._loads_tags = shape.has_column("tags")
        found = self._records(rows, shape, asked)
        if found.keys() == set(keys):
            return found
        results: dict[str, Record | SourceError] = {}
        for key, spelling in zip(keys, spellings, strict=True):
            result = found.get(key if spelling is None else spelling) or Record(None)
            # An invalidation of the row names only Postgres's own spelling.
            if spelling not in (key, None) and isinstance(result, Record):
                cause = "Postgres spells the key in another way"
                result = replace(result, no_store=True, no_store_cause=cause)
            results[key] = result
        return results

    async def store(self, records: Mapping[str, Record]) -> Versions:
        # A `*` may gain a column in a migration.
        if self._loads_tags is None or "*" in self._settings.query:
            with suppress(SourceError):
                await self.fetch([])
        results: dict[str, Written | SourceError] = {}
        with own_errors("origin.write_query"):
            async with self._pool.connection(self._borrower, self._settings.timeout) as connection:
                statement = await connection.prepare(self._settings.write_query, name="")
                shape = Shape("write_query", statement)
                shape.check_columns(("key",), ("version", "tags"))
                kinds, arguments = shape.types_of_record(), []
                # In one order everywhere, so that two batches cannot deadlock.
                for key in sorted(records):
                    try:
                        arguments.append(_arguments(key, records[key], kinds))
                    except SourceError as error:
                        results[key] = error
                # A statement that was only prepared keeps its locks until another one has run.
                rows = await (statement.fetchmany(arguments) if arguments else _nothing(connection))
        for key, row in zip(shape.keys_of(rows), rows, strict=True):
            results[key] = self._written(row, shape)
        no_row = shape.wrong("returned no row for the key, so it was not written")
        if not results.keys() <= records.keys():
            no_row = shape.wrong("returned another key than $1, and may have written that row")
        return {key: results.get(key, no_row) for key in records}

    async def list_keys(self, on_page: OnPage) -> None:
        if self._settings.keys_query is None:
            raise SourceError(Code.FAILED_PRECONDITION, "origin.keys_query is not set")
        pool, timeout = self._pool, self._settings.timeout
        with own_errors("origin.keys_query"):
            async with pool.connection(pool.listings, timeout, read_only=True) as connection:
                statement = await connection.prepare(self._settings.keys_query, name="")
                shape = Shape("keys_query", statement)
                shape.check_columns(("key",))
                cursor = await statement.cursor()
                while rows := await cursor.fetch(_LISTING_PAGE_KEYS):
                    await on_page(shape.keys_of([row for row in rows if row["key"] is not None]))

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await self._pool.leave(self._borrower.limit)

    def _written(self, row: Row, shape: Shape) -> Written | SourceError:
        if isinstance(version := shape.version_of(row), SourceError):
            return version
        if self._loads_tags is False:
            return Written(version, ())
        tags = shape.tags_of(row) if shape.has_column("tags") else None
        return tags if isinstance(tags, SourceError) else Written(version, tags)

    def _records(
        self, rows: Sequence[Row], shape: Shape, asked: set[str]
    ) -> dict[str, Record | SourceError]:
        keys = shape.keys_of(rows)
        if not asked.issuperset(keys):
            # The row answers one of the keys, which must not be cached as "not found".
            problem = "returned a row whose column key is none of the keys in $1"
            raise shape.wrong(problem, may_split=True)
        largest, has_tags = largest_value(self._limits), shape.has_column("tags")
        found: dict[str, Record | SourceError] = {}
        for key, row in zip(keys, rows, strict=True):
            value, version = row["value"], shape.version_of(row)
            tags = shape.tags_of(row) if has_tags else ()
            if isinstance(value, str):
                value = value.encode()
            if key in found:
                found[key] = shape.wrong("returned several rows for the key")
            elif not isinstance(version, int):
                found[key] = version
            elif not isinstance(tags, tuple):
                found[key] = tags
            elif value is not None and len(value) > largest:
                found[key] = too_large(self._limits)
            else:
                found[key] = Record(value, version, tags)
        return found


async def prepare_query(connection: Connection, query: str) -> tuple[PreparedStatement, Shape]:
    statement = await connection.prepare(query, name="")
    shape = Shape("query", statement)
    shape.check_columns(("key", "value"), ("version", "tags"))
    return statement, shape


async def _nothing(connection: Connection) -> list[Row]:
    await connection.execute("SELECT")
    return []


def _arguments(key: str, record: Record, kinds: Sequence[str]) -> tuple[object, ...]:
    value = record.value or b""
    # Under another spelling, the write would leave the row's usual key cached.
    if spell(key, kinds[0]) != key:
        message = f"the key is not a value of type {kinds[0]}, spelled as Postgres prints it"
        raise SourceError(Code.INVALID_ARGUMENT, message)
    try:
        typed = value if kinds[1] == "bytea" else value.decode()
    except UnicodeDecodeError:
        message = f"the value is not UTF-8, which the type {kinds[1]} needs"
        raise SourceError(Code.INVALID_ARGUMENT, message) from None
    return (*parameters_of([key], kinds[0]), typed, record.version, record.tags)[: len(kinds)]
