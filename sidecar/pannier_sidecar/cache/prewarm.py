"""Loads keys ahead of their traffic."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from pannier_sidecar.cache.flight import Call
from pannier_sidecar.cache.model import Answer, CacheError, Code, ReadOptions, Served
from pannier_sidecar.cache.read import Reader
from pannier_sidecar.cache.store import Store

# Enough keys under way to fill an origin's batches, in slices short enough not to hold hits up.
SLICE_KEYS = 100
SLICES_AHEAD = 4
_NO_ORIGIN = CacheError(Code.FAILED_PRECONDITION, "it is not cached, and there is no origin")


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


async def prewarm(
    store: Store, reader: Reader, keys: Sequence[str], *, load: bool = True
) -> AsyncGenerator[list[Warmed]]:
    """Yields what came of every key, a slice at a time. Closing it stops the work."""
    options = ReadOptions(background=True, when_loading="wait", load=load)
    starts = iter(range(0, len(keys), SLICE_KEYS))
    ahead: deque[_Slice] = deque()
    try:
        while True:
            while len(ahead) < SLICES_AHEAD and (start := next(starts, None)) is not None:
                ahead.append(_Slice(store, options, keys[start : start + SLICE_KEYS]))
                reader.read_many(ahead[-1], ahead[-1].distinct_keys)
            if not ahead:
                return
            # A slice that L1 answers whole must still let other work run.
            await (asyncio.sleep(0) if ahead[0].done.is_set() else ahead[0].done.wait())
            ended = ahead.popleft()
            yield [ended.outcomes[key] for key in ended.keys]
    finally:
        for call in ahead:
            reader.cancel(call)
