"""A Bloom filter of the keys that exist, so that made-up keys never reach Redis or the origin.

A key that is not in the filter is like a cached "not found" whose load was the listing, and it
passes the same validity check. An invalidated key may have been created, so it joins the filter.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from rbloom import Bloom

from pannier_sidecar.config.namespace_settings import BloomSettings


class KnownKeys:
    def __init__(self, settings: BloomSettings) -> None:
        self.settings = settings
        self.listed_at = 0.0
        self.position = 0
        """The log position that was known when the listing began."""
        self.was_discarded = asyncio.Event()
        self._filter: Bloom | None = None
        self._next_filter: Bloom | None = None

    def lacks(self, key: str) -> bool:
        return self._filter is not None and key not in self._filter

    def add(self, keys: Sequence[str]) -> None:
        for bloom in (self._filter, self._next_filter):
            if bloom is not None:
                bloom.update(keys)

    def discard(self) -> None:
        """Any key may have been created. That spoils a listing under way too."""
        self._filter = self._next_filter = None
        self.was_discarded.set()

    async def rebuild(self, pages: AsyncIterator[list[str]], position: int, now: float) -> int:
        """Returns how many keys were listed."""
        self.was_discarded.clear()
        self._next_filter = bloom = Bloom(self.settings.capacity, self.settings.error_rate)
        count = 0
        try:
            async for page in pages:
                bloom.update(page)
                count += len(page)
            if self._next_filter is bloom:
                self._filter, self.position, self.listed_at = bloom, position, now
            return count
        finally:
            self._next_filter = None
