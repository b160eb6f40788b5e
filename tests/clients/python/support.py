import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

import pannier
from tests.support.sidecar import NAMESPACE

# Long enough that only a stamp can end a copy's life during a test.
LONG_REUSE = {"near_cache": {"max_reuse": 600}, "max_invalidation_delay": 600}


class Threaded:
    """A blocking namespace whose calls run in threads. Async loaders run on the test's loop."""

    def __init__(self, namespace, pool):
        self._namespace, self._pool = namespace, pool
        self._loop = asyncio.get_running_loop()

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            args = [self._blocking(a) if inspect.iscoroutinefunction(a) else a for a in args]
            work = partial(getattr(self._namespace, name), *args, **kwargs)
            return await self._loop.run_in_executor(self._pool, work)

        return call

    async def watch(self):
        changes = self._namespace.watch()
        try:
            while True:
                yield await self._loop.run_in_executor(self._pool, next, changes)
        finally:
            changes.close()

    def _blocking(self, load):
        return lambda key: asyncio.run_coroutine_threadsafe(load(key), self._loop).result(60)


class Clients(AsyncExitStack):
    def __init__(self, kind):
        super().__init__()
        self._kind = kind
        self._pool = ThreadPoolExecutor(32)
        self.callback(self._pool.shutdown, wait=False)

    def connect(self, sidecar, codec=pannier.codecs.BYTES, name=NAMESPACE, **options):
        address = getattr(sidecar, "address", sidecar)
        client = getattr(pannier, self._kind)(address, **{"timeout": 30} | options)
        namespace = client.namespace(name, codec)
        if self._kind == "Client":
            self.callback(client.close)
            namespace = Threaded(namespace, self._pool)
        else:
            self.push_async_callback(client.close)
        namespace.client = client
        return namespace


class Loader:
    """Counts its loads, and holds them until it is opened."""

    def __init__(self, value=b"loaded", *, held=False):
        self.value, self.keys = value, []
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        if not held:
            self.opened.set()

    async def load(self, key):
        self.keys.append(key)
        value = self.value
        self.reached.set()
        await self.opened.wait()
        if isinstance(value, Exception):
            raise value
        return value


async def hold_near(things, key):
    """Reads until the near cache answers, and returns the value."""
    for _ in range(5):
        if (reply := await things.read(key)).tier == "near":
            return reply.value
    raise AssertionError(f"{key} never reached the near cache")
