"""The Watch streams. A watcher that falls behind is told so, and costs no more memory."""

import asyncio
from collections.abc import AsyncGenerator

from pannier.v1 import cache_pb2 as pb
from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.namespace import Cache
from pannier_sidecar.cache.ports import Invalidation

MAX_BACKLOG_BYTES = 1 << 20
# For all the watchers of a namespace, in equal shares.
MAX_SHARED_BACKLOG_BYTES = 16 << 20
MISSED = pb.WatchResponse(missed=True).SerializeToString()


class _Watcher:
    def __init__(self) -> None:
        # Protobuf messages merge when they are joined, so any backlog is one message.
        self.backlog = bytearray(MISSED)
        self.has_news = asyncio.Event()


class Watchers:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._max_backlog_bytes = min(cache.context.limits.max_message_bytes, MAX_BACKLOG_BYTES)
        self._watchers: dict[str, set[_Watcher]] = {}
        self._is_closed = False

    async def watch(self, namespace: str) -> AsyncGenerator[bytes]:
        watcher, watchers = _Watcher(), self._watchers.setdefault(namespace, set())
        watchers.add(watcher)
        try:
            while not self._is_closed:
                message = bytes(watcher.backlog)
                watcher.backlog.clear()
                watcher.has_news.clear()
                yield message
                await watcher.has_news.wait()
        finally:
            watchers.remove(watcher)
        raise CacheError(Code.UNAVAILABLE, "the sidecar is stopping")

    def close(self) -> None:
        """Ends the streams, which would otherwise hold a stop up for its whole grace."""
        self._is_closed = True
        for namespace in self._watchers:
            self.missed(namespace)

    def invalidated(self, invalidation: Invalidation) -> None:
        if self._watchers.get(invalidation.namespace):
            news = pb.WatchResponse(
                keys=invalidation.keys, tags=invalidation.tags, all=invalidation.all
            )
            self._tell(invalidation.namespace, news.SerializeToString())

    def missed(self, namespace: str) -> None:
        self._tell(namespace, MISSED)

    def advanced(self, as_of: int) -> None:
        pass

    def _tell(self, namespace: str, news: bytes) -> None:
        watchers = self._watchers.get(namespace, ())
        most = min(self._max_backlog_bytes, MAX_SHARED_BACKLOG_BYTES // max(len(watchers), 1))
        for watcher in watchers:
            if len(watcher.backlog) + len(news) > most:
                watcher.backlog[:] = MISSED
                self._cache.note_shed(namespace, "watch_backlog")
            else:
                watcher.backlog += news
            watcher.has_news.set()
