import asyncio

import pytest

from pannier_sidecar.cache.model import CacheError
from pannier_sidecar.cache.ports import Load


def load(gateway, key, background=False, **fields):
    """Submits at once. The future's `load` is what the origin was given."""
    ended = asyncio.Future()

    def on_end(_, result):
        if ended.cancelled():
            return
        if isinstance(result, CacheError):
            ended.set_exception(CacheError(result.code, result.message))
        else:
            ended.set_result(result)

    ended.load = Load(key, on_end, background)
    for name, value in fields.items():
        setattr(ended.load, name, value)
    gateway.submit([ended.load])
    return ended


def load_all(gateway, keys):
    return asyncio.gather(*(load(gateway, key) for key in keys), return_exceptions=True)


async def failure_of(awaitable):
    with pytest.raises(CacheError) as raised:
        await awaitable
    return raised.value


async def listing(gateway):
    keys = []

    async def add(page):
        keys.extend(page)

    await gateway.list_keys(add)
    return keys


async def load_once_it_works(gateway, key):
    async with asyncio.timeout(10):
        while isinstance(result := (await load_all(gateway, [key]))[0], CacheError):
            await asyncio.sleep(0.01)
    return result
