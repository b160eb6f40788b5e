"""What all of a sidecar's namespaces share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from pannier_sidecar.cache.absences import Notes
from pannier_sidecar.cache.fleet import Invalidation
from pannier_sidecar.cache.history import Budget
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.validity.recent import OlderChanges
from pannier_sidecar.cache.validity.trust import Trust
from pannier_sidecar.cache.waiting import SharedLimit
from pannier_sidecar.config.settings import LimitSettings


class Listener(Protocol):
    """Keeps copies outside L1. It is told before any invalidation is acknowledged or confirmed."""

    def invalidated(self, invalidation: Invalidation) -> None: ...

    def missed(self, namespace: str) -> None:
        """Invalidations of the namespace may have been missed."""

    def advanced(self, as_of: int) -> None:
        """The present moment is now this one."""


@dataclass(slots=True)
class Context:
    l1: L1
    trust: Trust
    limits: LimitSettings
    clock: Callable[[], float]
    random: Random
    encode: Callable[[bytes | None, int], bytes]
    """Turns a value and its version into the reply to a hit."""
    version_of: Callable[[bytes], int]
    """Reads the version back out of such a reply."""
    value_of: Callable[[bytes], bytes]
    """Reads the value back out of such a reply."""
    older_changes: OlderChanges = field(default_factory=OlderChanges)
    listeners: list[Listener] = field(default_factory=list)
    waiting_calls: SharedLimit = field(init=False)
    waiting_bytes: SharedLimit = field(init=False)
    history: Budget = field(init=False)
    absence_notes: Notes = field(default_factory=Notes)

    def __post_init__(self) -> None:
        self.history = Budget(self.limits.max_history_bytes)
        self.waiting_calls = SharedLimit(self.limits.max_waiting_calls)
        self.waiting_bytes = SharedLimit(self.limits.max_waiting_bytes)

    def new_load_id(self) -> int:
        return self.random.getrandbits(62) + 1
