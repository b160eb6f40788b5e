"""The origin as the cache sees it: writes go to the queue, and reads ask the queue first.

The order of a read matters. With the origin first:

1. A read finds v1 at the origin.
2. A delivery writes v2 there, and takes it out of the queue.
3. The read finds nothing queued, and returns v1.

With the queue first, a write that is no longer there has already reached the origin.
"""

from collections.abc import AsyncIterator, Callable

from pannier_sidecar.cache.model import Record
from pannier_sidecar.cache.origin import Load, Written
from pannier_sidecar.fleet.write_queue.queue import WriteQueue
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.origins.layered import LayeredOrigin


class QueuedOrigin(LayeredOrigin):
    def __init__(self, queue: WriteQueue, origin: Gateway, on_queued: Callable[[], None]) -> None:
        super().__init__(origin)
        self._check_key = origin.check_key
        self._queue = queue
        self._on_queued = on_queued

    async def write(self, key: str, record: Record) -> Written:
        self._check_key(key)
        await self._queue.add(key, record)
        self._on_queued()
        return Written(0, None)

    async def list_keys(self) -> AsyncIterator[list[str]]:
        async for page in self._queue.pending_keys():
            yield page
        async for page in self._origin.list_keys():
            yield page

    async def _read_layer(self, load: Load) -> Record | None:
        return await self._queue.pending(load.key)
