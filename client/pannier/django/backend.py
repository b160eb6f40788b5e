"""The cache backend: Django's keys, values, timeouts and settings. store.py does the rest."""

import inspect
import os
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT, MEMCACHE_MAX_KEY_LENGTH, BaseCache
from django.core.exceptions import ImproperlyConfigured, SynchronousOnlyOperation
from django.core.signals import request_finished, request_started
from django.utils.module_loading import import_string

from pannier.async_client import AsyncClient
from pannier.client import Client
from pannier.django import misses
from pannier.django.store import Key, Store
from pannier.io.runtime import finish
from pannier.keys import shorten
from pannier.values import FOREVER, Stats

_CLIENT_OPTIONS = ("timeout", "load_timeout", "connect_wait", "near_cache_bytes", "token", "tls")
_OWN_OPTIONS = ("namespace", "serializer", "wait_for_fleet")
# Any backend is given these, and one that evicts by itself ignores them.
_CULLING_OPTIONS = ("MAX_ENTRIES", "CULL_FREQUENCY")
# Less than the client's own, since a page is better rendered than late.
TIMEOUT_SECONDS = 2
# No other key has this name: one that long is shortened, and ends in a hash.
_EMPTY_KEY = "#" * (MEMCACHE_MAX_KEY_LENGTH + 1)
_COUNTERS = range(-(2**63), 2**63)
_PICKLE_MARK = pickle.PROTO[0]

# A server's thread goes on to other requests, whose `set` has nothing to do with this one's miss.
request_started.connect(misses.forget_all)
request_finished.connect(misses.forget_all)


class PannierCache(BaseCache):
    """Django makes one for each thread or ASGI request. They share the process's clients."""

    def __init__(self, location: str, params: dict[str, Any]) -> None:
        super().__init__(params)
        options = params.get("OPTIONS", {})
        if unknown := options.keys() - {*_OWN_OPTIONS, *_CLIENT_OPTIONS, *_CULLING_OPTIONS}:
            raise ImproperlyConfigured(
                f"PannierCache has no option {min(unknown)!r}."
                f" Its OPTIONS are {', '.join(_OWN_OPTIONS + _CLIENT_OPTIONS)}."
            )
        if not isinstance(wait_for_fleet := options.get("wait_for_fleet"), bool | None):
            raise ImproperlyConfigured("PannierCache's wait_for_fleet is True or False.")
        # A Redis URL can hold a password, so the message does not quote it.
        if location and (not isinstance(location, str) or re.match("rediss?://", location)):
            raise ImproperlyConfigured(
                "PannierCache's LOCATION is one sidecar's address: host:port or unix:///path."
                " Redis's URL goes in the sidecar's settings."
            )
        address = location or os.environ.get("PANNIER_ADDRESS")
        client_options = tuple((name, options[name]) for name in _CLIENT_OPTIONS if name in options)
        self._clients = _clients(address, client_options)
        self._store, self._async_store = _stores(
            *self._clients, options.get("namespace", "default"), wait_for_fleet
        )
        self._dumps, self._loads = _codec_of(options.get("serializer"))

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        name, store = self._name(key, version), self._store
        if (data := store.get_near(name)) is None:
            data = finish(store.get(Key(name, str(key))))
        return default if data is None else self._loads(data)

    async def aget(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        name, store = self._name(key, version), self._async_store
        if (data := store.get_near(name)) is None:
            data = await store.get(Key(name, str(key)))
        return default if data is None else self._loads(data)

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return finish(self._store.has(self._key(key, version)))

    async def ahas_key(self, key: Any, version: int | None = None) -> bool:
        return await self._async_store.has(self._key(key, version))

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        return finish(self._get_many(self._store, keys, version))

    async def aget_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        return await self._get_many(self._async_store, keys, version)

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        """On a miss, `default` is called once across the fleet, and the other callers wait."""

        def load() -> bytes:
            return self._dumps(default() if callable(default) else default)

        name, store = self._name(key, version), self._store
        if (data := store.get_near(name)) is None:
            data = finish(store.get_or_set(Key(name, str(key)), load, self._ttl(timeout)))
        return self._loads(data)

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        """`default` may also be an async function."""

        async def load() -> bytes:
            value = default() if callable(default) else default
            return await self._adumps(await value if inspect.isawaitable(value) else value)

        name, store = self._name(key, version), self._async_store
        if (data := store.get_near(name)) is None:
            data = await store.get_or_set(Key(name, str(key)), load, self._ttl(timeout))
        return self._loads(data)

    def set(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        finish(self._store.set(self._key(key, version), self._dumps(value), self._ttl(timeout)))

    async def aset(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        key = self._key(key, version)
        await self._async_store.set(key, await self._adumps(value), self._ttl(timeout))

    def set_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        encoded = {key: self._dumps(value) for key, value in data.items()}
        return finish(self._set_many(self._store, encoded, timeout, version))

    async def aset_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        encoded = {key: await self._adumps(value) for key, value in data.items()}
        return await self._set_many(self._async_store, encoded, timeout, version)

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        key = self._key(key, version)
        return finish(self._store.add(key, self._dumps(value), self._ttl(timeout)))

    async def aadd(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        key = self._key(key, version)
        return await self._async_store.add(key, await self._adumps(value), self._ttl(timeout))

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        return finish(self._incr(self._store, key, delta, version))

    async def aincr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        try:
            return await self._incr(self._async_store, key, delta, version)
        except TypeError:
            # RedisCache's `aincr` is BaseCache's, which takes any number in older Djangos.
            return await super().aincr(key, delta, version)

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        return finish(self._store.touch(self._key(key, version), self._ttl(timeout)))

    async def atouch(
        self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        return await self._async_store.touch(self._key(key, version), self._ttl(timeout))

    def delete(self, key: Any, version: int | None = None) -> bool:
        return finish(self._store.delete(self._key(key, version)))

    async def adelete(self, key: Any, version: int | None = None) -> bool:
        return await self._async_store.delete(self._key(key, version))

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        finish(self._store.delete_many([self._key(key, version) for key in keys]))

    async def adelete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        await self._async_store.delete_many([self._key(key, version) for key in keys])

    def clear(self) -> bool:  # type: ignore[override]
        return finish(self._store.clear())

    async def aclear(self) -> bool:  # type: ignore[override]
        return await self._async_store.clear()

    def stats(self) -> Stats:
        """The process's counts, for all the caches that have this one's address and options."""
        blocking, awaited = (client.stats() for client in self._clients)
        return blocking._replace(
            near_hits=blocking.near_hits + awaited.near_hits,
            sidecar_hits=blocking.sidecar_hits + awaited.sidecar_hits,
            loads=blocking.loads + awaited.loads,
            fallbacks=blocking.fallbacks + awaited.fallbacks,
            errors=blocking.errors + awaited.errors,
            connected=blocking.connected,
        )

    def close(self, **kwargs: Any) -> None:
        """Ends a unit of work, such as a Celery task. The connections stay open."""
        misses.forget_all()

    async def aclose(self, **kwargs: Any) -> None:
        misses.forget_all()

    async def _get_many(
        self, store: Store, keys: Iterable[Any], version: int | None
    ) -> dict[Any, Any]:
        given = {self._name(key, version): key for key in keys}
        found = {name: data for name in given if (data := store.get_near(name)) is not None}
        if rest := [Key(name, str(key)) for name, key in given.items() if name not in found]:
            found |= await store.get_many(rest)
        return {key: self._loads(found[name]) for name, key in given.items() if name in found}

    async def _set_many(
        self, store: Store, data: Mapping[Any, bytes], timeout: Any, version: int | None
    ) -> list[Any]:
        keys = {given: self._key(given, version) for given in data}
        values = {key: data[given] for given, key in keys.items()}
        failed = set(await store.set_many(values, self._ttl(timeout)))
        return [given for given, key in keys.items() if key in failed]

    async def _incr(self, store: Store, key: Any, delta: int, version: int | None) -> int:
        key = self._key(key, version)
        if (value := await store.increment(key, delta)) is None:
            raise ValueError(f"Key '{key.name}' not found.")
        return value

    async def _adumps(self, value: Any) -> bytes:
        try:
            return self._dumps(value)
        except SynchronousOnlyOperation:
            # Pickling a QuerySet runs its query, which Django allows only in a thread.
            return await sync_to_async(self._dumps)(value)

    def _key(self, key: Any, version: int | None) -> Key:
        return Key(self._name(key, version), str(key))

    def _name(self, key: Any, version: int | None) -> str:
        """Redis takes keys of any length, and the sidecar neither long nor empty ones."""
        made: str = self.make_key(key, version)
        self.validate_key(made)
        return shorten(made) if len(made) > MEMCACHE_MAX_KEY_LENGTH else made or _EMPTY_KEY

    def _ttl(self, timeout: Any) -> float:
        """Whole seconds, as on RedisCache. 0 means that the value has expired already."""
        if timeout is DEFAULT_TIMEOUT:
            timeout = self.default_timeout
        return FOREVER if timeout is None else max(int(timeout), 0)


@cache
def _stores(
    client: Client, async_client: AsyncClient, name: str, wait: bool | None
) -> tuple[Store, Store]:
    blocking = Store(client._link, name, wait, None)
    return blocking, Store(async_client._link, name, wait, blocking)


@cache
def _clients(
    address: str | None, options: tuple[tuple[str, Any], ...]
) -> tuple[Client, AsyncClient]:
    settings: dict[str, Any] = {"timeout": TIMEOUT_SECONDS, **dict(options)}
    try:
        client, async_client = Client(address, **settings), AsyncClient(address, **settings)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"PannierCache: {error}") from None
    # What one of them learns of the sidecar holds for the other.
    async_client._link.health = client._link.health
    return client, async_client


def _codec_of(serializer: Any) -> tuple[Callable[[Any], bytes], Callable[[bytes], Any]]:
    """Takes what RedisCache takes: an object with `dumps` and `loads`, its class, or a path."""
    if serializer is None:
        return _dumps, _loads
    if isinstance(serializer, str):
        serializer = import_string(serializer)
    if callable(serializer):
        serializer = serializer()

    def dumps(value: Any) -> bytes:
        data = serializer.dumps(value)
        is_binary = isinstance(data, bytes | bytearray | memoryview)
        return bytes(data) if is_binary else str(data).encode()

    return dumps, serializer.loads


def _dumps(value: Any) -> bytes:
    """An integer is stored as text, which the sidecar can increment."""
    if type(value) is int and value in _COUNTERS:
        return b"%d" % value
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _loads(data: bytes) -> Any:
    return pickle.loads(data) if data[0] == _PICKLE_MARK else int(data)
