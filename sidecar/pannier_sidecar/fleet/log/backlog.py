"""The invalidations that did not reach Redis, merged and bounded, until they are tried again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from pannier_sidecar.cache.fleet import Invalidation
from pannier_sidecar.fleet.log.batch import Needs


class _Group(NamedTuple):
    namespace: str
    source: str
    relayed: bool
    needs: Needs


@dataclass(slots=True)
class _Names:
    keys: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each with its `min_version` and its version."""
    tags: dict[str, None] = field(default_factory=dict)
    all: bool = False

    def __len__(self) -> int:
        return len(self.keys) + len(self.tags) + self.all


class Backlog:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._groups: dict[_Group, _Names] = {}

    def __len__(self) -> int:
        return sum(map(len, self._groups.values()))

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def has_unlogged(self) -> bool:
        return any(group.needs != "deletes" for group in self._groups)

    def holds(self, namespace: str, key: str) -> bool:
        """Whether Redis may still have a value of the key that is to go."""
        return any(
            group.namespace == namespace and (names.all or key in names.keys)
            for group, names in self._groups.items()
            if group.needs != "entry"
        )

    def add(self, new: Invalidation, needs: Needs) -> None:
        group = _Group(new.namespace, new.source, new.relayed, needs)
        names = self._groups.setdefault(group, _Names())
        names.all |= new.all
        names.tags.update(dict.fromkeys(new.tags))
        if names.all:
            names.tags.clear()
        for key in new.keys:
            least, version = names.keys.get(key, (0, 0))
            least = max(least, new.min_versions.get(key, 0))
            names.keys[key] = least, max(version, new.versions.get(key, 0))

    def overflow(self) -> Iterator[Invalidation]:
        """Trades the largest groups for their whole namespaces, so that no name is ever dropped."""
        while len(self) > self._limit:
            group = max(self._groups, key=lambda group: len(self._groups[group]))
            if len(self._groups[group]) == 1:
                return
            del self._groups[group]
            everything = Invalidation(group.namespace, all=True, source=group.source)
            everything.relayed = group.relayed
            self.add(everything, "both")
            yield everything

    def take(
        self, most: int, concerning: tuple[str, str] | None = None
    ) -> Iterator[tuple[Invalidation, Needs]]:
        """The oldest names of each group; or only those that may concern a namespace's key."""
        for group, names in list(self._groups.items()):
            if concerning is None:
                chosen = list(islice(names.keys, most))
            else:
                namespace, key = concerning
                chosen = [key] if key in names.keys else []
                if group.namespace != namespace or not (chosen or names.tags or names.all):
                    continue
            keys = {key: names.keys.pop(key) for key in chosen}
            tags = list(islice(names.tags, most))
            for tag in tags:
                del names.tags[tag]
            part = Invalidation(group.namespace, list(keys), tags, names.all)
            part.source, part.relayed, names.all = group.source, group.relayed, False
            part.min_versions = {key: least for key, (least, _) in keys.items() if least}
            part.versions = {key: version for key, (_, version) in keys.items() if version}
            if not names:
                del self._groups[group]
            yield part, group.needs
