"""An origin with a layer in front of it, which is asked first."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from typing import Any

import structlog

from pannier_sidecar.cache.model import CacheError, Code, Record
from pannier_sidecar.cache.ports import Load, Origin
from pannier_sidecar.tasks import TaskGroup

log = structlog.get_logger()


class LayeredOrigin(ABC):
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._in_layer: set[Load] = set()
        self._tasks = TaskGroup()

    @abstractmethod
    async def _read_layer(self, load: Load) -> Record | None:
        """Asks the layer. None sends the load on to the origin. May raise CacheError."""

    def submit(self, loads: Sequence[Load]) -> None:
        self._in_layer.update(loads)
        trace = next((load.trace for load in loads if load.trace is not None), Context())
        trace.copy().run(self._tasks.spawn, self._load(list(loads)))

    def promote(self, load: Load) -> None:
        self._origin.promote(load)

    def withdraw(self, load: Load) -> bool:
        if load not in self._in_layer:
            return self._origin.withdraw(load)
        self._in_layer.remove(load)
        return True

    def pause_until(self, done: asyncio.Future[Any]) -> None:
        self._origin.pause_until(done)

    async def _load(self, loads: list[Load]) -> None:
        await asyncio.gather(*map(self._ask_layer, loads))
        missing = [load for load in loads if load in self._in_layer]
        self._in_layer.difference_update(missing)
        for load in missing:
            load.recheck = partial(self._is_still_missing, load)
        self._origin.submit(missing)

    async def _ask_layer(self, load: Load) -> None:
        if (result := await self._result_in_layer(load)) is not None and load in self._in_layer:
            self._in_layer.remove(load)
            load.on_end(load, result)

    async def _is_still_missing(self, load: Load) -> bool:
        if (result := await self._result_in_layer(load)) is not None:
            load.on_end(load, result)
        return result is None

    async def _result_in_layer(self, load: Load) -> Record | CacheError | None:
        try:
            return await self._read_layer(load)
        except CacheError as error:
            return error
        except Exception:
            log.exception("a load failed")
            return CacheError(Code.INTERNAL, "the load failed: see the sidecar's log")
