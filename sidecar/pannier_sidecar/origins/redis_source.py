"""An origin that is another program's keys in Redis, with a second origin for what it lacks."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import Load, OnPage, Origin, Unavailable, load_one
from pannier_sidecar.config.origin_settings import RedisOriginSettings
from pannier_sidecar.config.settings import LimitSettings
from pannier_sidecar.config.templates import KeyTemplate, fill
from pannier_sidecar.origins.layered import LayeredOrigin
from pannier_sidecar.origins.source import (
    Results,
    Source,
    SourceError,
    largest_value,
    parse_version,
    too_large,
)

Read = Callable[[str, int], Awaitable[Record | None]]
"""Takes a Redis key and the most bytes to return. None means that the value is longer."""

_AWAY_OR_BUSY = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED)


class RedisSource(Source):
    def __init__(
        self,
        read: Read,
        settings: RedisOriginSettings,
        template: KeyTemplate,
        limits: LimitSettings,
    ) -> None:
        self.batch_keys = settings.max_batch_keys
        self.hits = 0
        self._read = read
        self._settings = settings
        self._template = template
        self._limits = limits

    async def fetch(self, keys: Sequence[str]) -> Results:
        return dict(zip(keys, await asyncio.gather(*map(self._fetch_one, keys)), strict=True))

    async def close(self) -> None:
        """Does nothing. The connections are the fleet's."""

    async def _fetch_one(self, key: str) -> Record | SourceError:
        name = fill(self._settings.key, self._template.parts(key) or {})
        try:
            record = await self._read(name, largest_value(self._limits))
        except CacheError as error:
            return SourceError(error.code, error.message, is_outage=isinstance(error, Unavailable))
        if record is None:
            return too_large(self._limits)
        if record.value is None:
            return record
        self.hits += 1
        if (field := self._settings.version_field) is not None:
            if (version := _version_in(record.value, field)) is None:
                message = f"the value in Redis is not a JSON object with a whole number as {field}"
                return SourceError(Code.FAILED_PRECONDITION, message)
            record.version = version
        return record


def _version_in(value: bytes, field: str) -> int | None:
    try:
        return parse_version(str(json.loads(value)[field]))
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


class WithFallback(LayeredOrigin):
    """Each of the two origins keeps its own limits and its own breaker."""

    def __init__(self, redis: Origin, fallback: Origin) -> None:
        super().__init__(fallback)
        self._redis = redis

    async def list_keys(self, on_page: OnPage) -> None:
        await self._origin.list_keys(on_page)

    async def _read_layer(self, load: Load) -> Record | None:
        try:
            record = await load_one(self._redis, load.key, background=load.is_background)
        except CacheError as error:
            if error.code not in _AWAY_OR_BUSY:
                raise
            load.on_end = partial(_end_as_in_redis, load.on_end)
            return None
        return None if record.value is None else record


def _end_as_in_redis(
    on_end: Callable[[Load, Record | CacheError], None], load: Load, result: Record | CacheError
) -> None:
    """Redis could not be asked and may hold the key, so L2 must not keep the fallback's value."""
    on_end(load, replace(result, is_in_redis=True) if isinstance(result, Record) else result)
