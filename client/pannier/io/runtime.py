"""The seam between the client's logic and how it waits.

The logic is written once, as coroutines that await only a Runtime. The blocking runtime never
suspends, so `finish` runs such a coroutine to its end with no event loop.
"""

import functools
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

from pannier.errors import DeadlineExceeded

if TYPE_CHECKING:
    from ssl import SSLContext

P = ParamSpec("P")
T = TypeVar("T")

Work: TypeAlias = Callable[[], Coroutine[Any, Any, None]]
Undo: TypeAlias = Callable[[Any], Coroutine[Any, Any, None]] | None
"""Takes the reply to a call whose task was cancelled while the reply was on its way."""
Watch: TypeAlias = Callable[[], float] | None
"""Is called while a call waits. It says how soon to call it again, or raises to end the call."""


class Target(NamedTuple):
    place: str | tuple[str, int]
    """A unix socket's path, or a host and port."""
    token: str
    tls: "SSLContext | None"


class NotConnected(Exception):
    """There is no connection to send on: call `connect`."""


class Runtime(Protocol):
    target: Target

    def __init__(self, target: Target) -> None: ...

    async def connect(self, timeout: float) -> None:
        """Makes one attempt, and raises OSError if it fails."""

    async def call(
        self, method: str, request: bytes, timeout: float, undo: Undo = None, watch: Watch = None
    ) -> Any:
        """Returns a Get's GetResponse, a GetMany's list of them, or any other reply's bytes."""

    def stream(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def resolve(self, result: T | Awaitable[T]) -> T:
        """What a loader returned, awaited if need be."""

    async def wait(self, future: Future[None], timeout: float) -> None:
        """Returns when the future is done or the time is up."""

    async def shield(self, work: Coroutine[Any, Any, None]) -> None:
        """Finishes the work even if the caller is cancelled."""

    def repeat(self, work: Work, interval: float) -> Callable[[], object]:
        """Does the work in the background, until the returned function is called."""

    def after_fork(self) -> None:
        """Lets go of the parent's connections without disturbing them."""

    async def close(self) -> None: ...


def parse_address(address: str) -> str | tuple[str, int]:
    if address.startswith("unix:"):
        if path := address.removeprefix("unix:").removeprefix("//"):
            return path
    elif (match := re.fullmatch(r"(?:\[(.+)\]|([^:/\s]+)):([0-9]+)", address)) and (
        0 < int(match[3]) < 65536
    ):
        return match[1] or match[2], int(match[3])
    raise ValueError(f"a sidecar's address is host:port or unix:///path, not {address!r}")


def too_late(method: str, timeout: float | None) -> DeadlineExceeded:
    return DeadlineExceeded(f"the sidecar did not finish {method} within {timeout:g} s")


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call tried to suspend")


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return finish(function(*args, **kwargs))

    return run
