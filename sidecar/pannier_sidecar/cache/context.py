"""What all namespaces share, and each one's share of the limits on waiting."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from pannier_sidecar.cache.absences import Notes
from pannier_sidecar.cache.history import Budget
from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.l1.table import Table
from pannier_sidecar.cache.ports import Invalidation
from pannier_sidecar.cache.provenance import LoadIds
from pannier_sidecar.cache.validity import OlderChanges, Trust
from pannier_sidecar.config.settings import LimitSettings

# Shares a limit on waiting calls among namespaces, so that a slow origin harms only its own.
#
# While there is room, any namespace may take it. Once there is none, a namespace is still let in
# until it has an equal share with the others that use some.


class SharedLimit:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.users = 0


class Share:
    """One namespace's use of a shared limit."""

    __slots__ = ("_shared", "used")

    def __init__(self, shared: SharedLimit) -> None:
        self.used = 0
        self._shared = shared

    def take(self, amount: int, held: int = 0) -> bool:
        """Takes an amount of the limit, and returns whether there was room.

        `held` is what the same call has taken before. A lone call may pass the limit.
        """
        shared, is_new_user = self._shared, not self.used
        if shared.used + amount > shared.limit and shared.used > held:
            fair_share = max(shared.limit // (shared.users + is_new_user), 1)
            if self.used + amount > fair_share:
                return False
        shared.users += is_new_user
        shared.used += amount
        self.used += amount
        return True

    def give_back(self, amount: int) -> None:
        self._shared.used -= amount
        self.used -= amount
        self._shared.users -= not self.used


# What all of a sidecar's namespaces share.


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
    load_ids: LoadIds
    older_changes: OlderChanges = field(default_factory=OlderChanges)
    listeners: list[Listener] = field(default_factory=list)
    waiting_calls: SharedLimit = field(init=False)
    waiting_bytes: SharedLimit = field(init=False)
    history: Budget = field(init=False)
    displaced: Table = field(init=False)
    """Values that were replaced because some callers could not decode them."""
    absence_notes: Notes = field(default_factory=Notes)

    def __post_init__(self) -> None:
        self.displaced = self.l1.table()
        self.history = Budget(self.limits.max_history_bytes)
        self.waiting_calls = SharedLimit(self.limits.max_waiting_calls)
        self.waiting_bytes = SharedLimit(self.limits.max_waiting_bytes)
