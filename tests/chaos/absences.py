"""Workloads whose keys are absent, created and deleted."""

from time import monotonic

from pannier.v1 import cache_pb2 as pb
from tests.chaos.history import Value
from tests.chaos.workloads import COLOURS, KEYS, CacheAside, ReadThrough, group_tag


class ComingAndGoing(ReadThrough):
    name = "coming-and-going"
    weight = 1

    async def start(self):
        self._absent = set(KEYS[::2])

    def common_settings(self):
        return super().common_settings() | {"negative_ttl": self.ttl}

    def absence_tags(self, key):
        """An origin's "not found" has only the tags of the settings."""
        return (group_tag(key),)

    def load(self, key):
        if key not in self._absent:
            return super().load(key)
        self.history.add_absence(Value(self.name, key, monotonic(), self.absence_tags(key)))
        self.history.counts["loads that found nothing"] += 1
        return None

    async def change(self, pod):
        key = self.hot_key()
        self._absent ^= {key}
        if self.random.random() < 0.7:
            return await self.invalidate_one(pod, "key", key)
        if self.random.random() < 0.5:
            return await self.invalidate_one(pod, "tag", self.random.choice(self.absence_tags(key)))
        return await self.invalidate(pod)


class ComingAndGoingAside(ComingAndGoing, CacheAside):
    """A loader that finds nothing names its tags, or leaves them unknown."""

    name = "coming-and-going-aside"
    terms = CacheAside.terms

    def absence_tags(self, key):
        # The judge cannot tell one "not found" from another, so a key's always have the same tags.
        return group_tag(key), COLOURS[KEYS.index(key) // len(COLOURS)]

    def load_result(self, pod, key):
        if (record := self.load(key)) is not None:
            return {"record": record}
        if self.random.random() < 0.5:
            return {"not_found": True}
        return {"absent": pb.Absence(tags=self.absence_tags(key)[1:])}
