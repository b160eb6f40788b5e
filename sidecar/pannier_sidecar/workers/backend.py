"""What stands behind one namespace: its origin, where its writes go, and the workers they bring."""

from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from pannier_sidecar.cache.namespace import Namespace
from pannier_sidecar.cache.ports import Origin, Sink
from pannier_sidecar.origins.gateway import Gateway
from pannier_sidecar.workers.audit import Audit


@dataclass
class Backend:
    origin: Origin | None = None
    sink: Sink | None = None
    gateway: Gateway | None = None
    workers: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)
    """Each runs until it is cancelled."""
    resignations: list[Callable[[], Coroutine[Any, Any, None]]] = field(default_factory=list)
    """Each hands a fleet-wide worker over, once it has been cancelled for a stop."""
    metrics: dict[tuple[str, str], Callable[[], float]] = field(default_factory=dict)
    """By name and description."""
    closing: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Closed once the workers have ended."""


class Running(Protocol):
    """A namespace that the sidecar runs, as metrics and the admin API see it."""

    namespace: Namespace
    backend: Backend
    audit: Audit
