"""Loads keys ahead of their traffic."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Final, NamedTuple

from pannier_sidecar.cache.flight import Call
from pannier_sidecar.cache.model import Answer, CacheError, Code, ReadOptions, Served
from pannier_sidecar.cache.read import Reader
from pannier_sidecar.cache.store import Store

# Enough keys under way to fill an origin's batches, in slices short enough not to hold hits up.
SLICE_KEYS: Final = 100
SLICES_AHEAD: Final = 4
_NO_ORIGIN: Final = CacheError(Code.FAILED_PRECONDITION, "it is not cached, and there is no origin")


class Warmed(NamedTuple):
    key: str
    found: bool
    error: CacheError | None


class _Slice(Call):
    """It keeps no values, so that a prewarm holds next to no memory."""

    def __init__(self, store: Store, options: ReadOptions, keys: Sequence[str]) -> None:
        super().__init__(store, options, store.context.clock(), float("inf"), is_bulk=True)
        self.keys = keys
        self.distinct_keys = list(dict.fromkeys(keys))
        self.unanswered = len(self.distinct_keys)
        self.outcomes: dict[str, Warmed] = {}
        self.done = asyncio.Event()

    def take(self, key: str, answer: Answer) -> None:
        error = _NO_ORIGIN if answer.served is Served.MISS else answer.error
        self.outcomes[key] = Warmed(key, answer.entry is not None and answer.entry.found, error)
        if not self.unanswered:
            self.done.set()


class Prewarm:
    """Yields what came of every key, a slice at a time. Closing it stops the work."""

    def __init__(
        self, store: Store, reader: Reader, keys: Sequence[str], *, load: bool = True
    ) -> None:
        self._store = store
        self._reader = reader
        self._keys = keys
        self._options = ReadOptions(background=True, when_loading="wait", load=load)
        self._next_key = 0
        self._ahead: deque[_Slice] = deque()

    def __aiter__(self) -> "Prewarm":
        return self

    async def __anext__(self) -> list[Warmed]:
        ahead = self._ahead
        while len(ahead) < SLICES_AHEAD and (start := self._next_key) < len(self._keys):
            self._next_key += SLICE_KEYS
            ahead.append(_Slice(self._store, self._options, self._keys[start : self._next_key]))
            self._reader.read_many(ahead[-1], ahead[-1].distinct_keys)
        if not ahead:
            raise StopAsyncIteration
        try:
            # A slice that L1 answers whole must still let other work run.
            await (asyncio.sleep(0) if ahead[0].done.is_set() else ahead[0].done.wait())
        except asyncio.CancelledError:
            self._cancel()
            raise
        ended = ahead.popleft()
        return [ended.outcomes[key] for key in ended.keys]

    async def aclose(self) -> None:
        self._cancel()

    def _cancel(self) -> None:
        while self._ahead:
            self._reader.cancel(self._ahead.popleft())
