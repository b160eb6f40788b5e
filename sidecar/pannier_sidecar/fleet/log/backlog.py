"""The invalidations that did not reach Redis, merged and bounded, until they are tried again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from pannier_sidecar.cache.fleet import COPIES_ONLY, Invalidation
from pannier_sidecar.fleet.log.batch import Needs


class _Group(NamedTuple):
    namespace: str
    source: str
    relayed: bool
    spared_from: int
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
        self._count = 0

    def __len__(self) -> int:
        return self._count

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

    def has_room_for(self, new: Invalidation, needs: Needs) -> bool:
        """Invalidations of copies get half of it, since `all` can stand in for them at no loss."""
        names = self._groups.get(_group_of(new, needs)) or _Names()
        count = sum(key not in names.keys for key in new.keys)
        count += sum(tag not in names.tags for tag in new.tags)
        limit = self._limit // 2 if new.spared_from == COPIES_ONLY else self._limit
        return not count or self._count + count <= limit

    def add(self, new: Invalidation, needs: Needs) -> None:
        names = self._groups.setdefault(_group_of(new, needs), _Names())
        self._count -= len(names)
        names.all |= new.all
        names.tags.update(dict.fromkeys(new.tags))
        if names.all:
            names.tags.clear()
        for key in new.keys:
            least, version = names.keys.get(key, (0, 0))
            least = max(least, new.min_versions.get(key, 0))
            names.keys[key] = least, max(version, new.versions.get(key, 0))
        self._count += len(names)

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
            part.spared_from = group.spared_from
            self._count -= len(keys) + len(tags) + part.all
            part.min_versions = {key: least for key, (least, _) in keys.items() if least}
            part.versions = {key: version for key, (_, version) in keys.items() if version}
            if not names:
                del self._groups[group]
            yield part, group.needs


def _group_of(change: Invalidation, needs: Needs) -> _Group:
    return _Group(change.namespace, change.source, change.relayed, change.spared_from, needs)
