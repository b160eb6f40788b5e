"""All of a sidecar's namespaces: what the API calls, and what the fleet's log is applied to."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pannier_sidecar.cache.context import Context
from pannier_sidecar.cache.fleet import EVERY_NAMESPACE, Invalidation, Notification
from pannier_sidecar.cache.model import CacheError, Code
from pannier_sidecar.cache.namespace import Namespace
from pannier_sidecar.cache.read.prewarm import prewarm
from pannier_sidecar.cache.stats import Shed
from pannier_sidecar.cache.validity.marks import MarksSnapshot

SWEEP_INTERVAL = 0.25
NAMESPACES_PER_TURN = 100
# Other sidecars' prewarms that may queue here: about 60 MB of short keys.
MAX_QUEUED_PREWARM_KEYS = 1_000_000


class Cache:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.namespaces: dict[str, Namespace] = {}
        self._prewarms: deque[tuple[Namespace, Sequence[str]]] = deque()
        self._queued_prewarm_keys = 0
        self._has_prewarms = asyncio.Event()

    def namespace(self, name: str) -> Namespace:
        if (namespace := self.namespaces.get(name)) is None:
            known = ", ".join(sorted(self.namespaces))
            raise CacheError(Code.NOT_FOUND, f"unknown namespace {name[:200]!r}; known: {known}")
        return namespace

    def begin(self, invalidation: Invalidation) -> None:
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.begin(invalidation)

    def apply(self, invalidation: Invalidation, position: int, *, has_begun: bool) -> None:
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.apply(invalidation, position, has_begun=has_begun)
        elif invalidation.namespace == EVERY_NAMESPACE:
            for name, namespace in self.namespaces.items():
                namespace.apply(replace(invalidation, namespace=name), position, has_begun=False)
        self._advance(max(self.context.trust.position, position))

    def settle(self, invalidation: Invalidation, begun_by: float) -> None:
        """The invalidation is logged and applied, so it no longer needs a mark on the clock."""
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.store.marks.settle(invalidation, begun_by)

    def restart(self, position: int, marks: Mapping[str, MarksSnapshot]) -> None:
        """Starts over at this position, because invalidations may have been missed."""
        self.context.trust.remembers_from = position
        self._advance(position)
        for name, namespace in self.namespaces.items():
            namespace.restart(marks.get(name) or MarksSnapshot([]))

    def adopt_marks(self, name: str, marks: MarksSnapshot) -> None:
        """Gives a namespace that was just added the marks from before."""
        self.namespaces[name].restart(marks)

    def recall(self, invalidation: Invalidation, position: int, age_seconds: float) -> None:
        """Remembers an invalidation that was not applied, such as one from before `restart`."""
        if namespace := self.namespaces.get(invalidation.namespace):
            namespace.recall(invalidation, position, self.context.clock() - age_seconds)

    def remembers_from(self, position: int) -> None:
        """Every entry after this position has been applied or recalled."""
        self.context.trust.remembers_from = position

    def notify(self, name: str, key: str, notification: Notification) -> None:
        if namespace := self.namespaces.get(name):
            namespace.reader.notify(key, notification)

    def note_shed(self, name: str, cause: Shed) -> None:
        if namespace := self.namespaces.get(name):
            namespace.store.stats.note_shed(cause, self.context.clock())

    def queue_prewarm(self, name: str, keys: Sequence[str]) -> None:
        if (namespace := self.namespaces.get(name)) is None:
            return
        if self._queued_prewarm_keys + len(keys) > MAX_QUEUED_PREWARM_KEYS:
            self.note_shed(name, "prewarm_backlog")
            return
        self._prewarms.append((namespace, keys))
        self._queued_prewarm_keys += len(keys)
        self._has_prewarms.set()

    async def run_prewarms(self) -> None:
        while True:
            await self._has_prewarms.wait()
            while self._prewarms:
                namespace, keys = self._prewarms.popleft()
                async for warmed in prewarm(namespace.store, namespace.reader, keys):
                    self._queued_prewarm_keys -= len(warmed)
            self._has_prewarms.clear()

    async def run_sweeps(self) -> None:
        while True:
            is_due = self.context.l1.sweep(self.context.clock())
            for count, namespace in enumerate(list(self.namespaces.values()), 1):
                is_due |= namespace.sweep(self.context.clock())
                if count % NAMESPACES_PER_TURN == 0:
                    await asyncio.sleep(0)
            await asyncio.sleep(0 if is_due else SWEEP_INTERVAL)

    def _advance(self, position: int) -> None:
        trust = self.context.trust
        trust.position = position
        for listener in self.context.listeners:
            listener.advanced(trust.as_of)
