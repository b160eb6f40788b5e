"""A client's tie to its sidecar: calls that wait for it, and what is known about it."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, overload

from pannier.errors import PannierError, Unreachable
from pannier.fallback import LocalLoads
from pannier.io import forks
from pannier.io.http2 import Broken, Refused
from pannier.io.runtime import NotConnected, Runtime, Undo
from pannier.moments import Clock
from pannier.near import NearCache
from pannier.stamps import ID_WORD, map_stamps
from pannier.v1 import cache_pb2 as pb

if TYPE_CHECKING:
    from pannier.resending import Resender

RETRY_SECONDS = 0.01
REPORT_SECONDS = 0.25
# Each name in a request also has a tag, a length and perhaps a version, hits or a lease.
BYTES_PER_NAME = 32
# For a request's namespace, token and flags.
ENVELOPE_BYTES = 512
MAX_BYTES_PER_CHARACTER = 4
# These calls neither read nor store a value, so they need not wait for kept invalidations.
_IN_ANY_ORDER = ("Describe", "Invalidate", "RenewLeases")
# Any other call does no harm if it is carried out twice.
_AT_MOST_ONCE = ("Set", "Add", "Increment", "Touch", "Delete")


class SidecarLink:
    def __init__(
        self,
        address: str,
        runtime: Runtime,
        near: NearCache,
        resender: "Resender",
        timeout: float,
        load_timeout: float,
        connect_wait: float,
    ) -> None:
        self.near = near
        self.timeout = timeout
        self.load_timeout = load_timeout
        self._connect_wait = connect_wait
        self.point_at(address, runtime, resender)
        forks.register(self)

    def point_at(self, address: str, runtime: Runtime, resender: "Resender") -> None:
        """Starts afresh with this sidecar. `pannier.testing` does so between tests."""
        self.address = address
        self.runtime = runtime
        self.resender = resender
        self.stamps: memoryview | None = None
        self.near.attach(None)
        self.local_loads = LocalLoads(runtime)
        self.clock = Clock(self)
        self.description: pb.DescribeResponse | None = None
        """None until the sidecar is asked, after each new connection."""
        self._away_since: float | None = None
        self._backlog = resender.backlog
        resender.links.add(self)

    @overload
    async def call(  # type: ignore[overload-overlap]
        self, method: Literal["Get"], request: bytes, timeout: float | None, undo: Undo = None
    ) -> pb.GetResponse: ...
    @overload
    async def call(
        self, method: str, request: bytes, timeout: float | None, undo: Undo = None
    ) -> bytes: ...
    async def call(
        self, method: str, request: bytes, timeout: float | None, undo: Undo = None
    ) -> Any:
        left = timeout = self.timeout if timeout is None else timeout
        began_at = monotonic()
        failures = 0
        while True:
            forks.notice()
            if self._backlog.unsent and method not in _IN_ANY_ORDER:
                await self.resender.send(self, began_at + timeout)
                left = time_until(began_at + timeout)
            try:
                reply = await self.runtime.call(method, request, left, undo)
            except (NotConnected, Broken) as error:
                if method in _AT_MOST_ONCE and type(error) is Broken:
                    raise self._unreachable(error) from None
                failures += isinstance(error, Broken)
                await self._recover(error, failures, began_at + timeout)
                left = time_until(began_at + timeout)
            else:
                self._away_since = None
                return reply

    async def stream(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes]:
        deadline, failures = monotonic() + self.timeout, 0
        while True:
            forks.notice()
            if self._backlog.unsent and method == "Prewarm":
                await self.resender.send(self, deadline)
            try:
                async with aclosing(self.runtime.stream(method, request, timeout)) as messages:
                    async for message in messages:
                        self._away_since = None
                        yield message
                return
            except (NotConnected, Refused) as error:
                failures += isinstance(error, Broken)
                await self._recover(error, failures, deadline)
            except Broken as error:
                raise self._unreachable(error) from None

    async def describe(self, timeout: float | None) -> pb.DescribeResponse:
        if (description := self.description) is None:
            deadline = monotonic() + (self.timeout if timeout is None else timeout)
            description = pb.DescribeResponse.FromString(await self.call("Describe", b"", timeout))
            if not self._has_stamps_of(file := description.stamp_file):
                stamps = await map_stamps(file, deadline, self.runtime.sleep)
                # Another call may have mapped them meanwhile, and kept copies.
                if not self._has_stamps_of(file):
                    self.stamps = stamps
                    self.near.attach(stamps)
            self.description = description
        return description

    async def report_near_hits(self) -> None:
        """Sends what no later read will. A count is not worth a new connection, or a long wait."""
        with suppress(NotConnected, Broken, PannierError):
            for name, hits in self.near.take_dropped_hits().items():
                report = pb.GetManyRequest(namespace=name, want_reuse=True, other_near_hits=hits)
                await self.runtime.call("GetMany", report.SerializeToString(), REPORT_SECONDS)

    def after_fork(self) -> None:
        self.runtime.after_fork()
        self.near.after_fork()
        self.local_loads.forget()

    def _has_stamps_of(self, file: pb.StampFile) -> bool:
        return (stamps := self.stamps) is not None and stamps[ID_WORD] == file.id

    async def _recover(self, error: Exception, failures: int, deadline: float) -> None:
        """Connects, or lets the next connection be tried. One failure is only an old connection."""
        # Another thread may take the new connection at once, so this is noted before it too.
        self._backlog.note_reconnect()
        if failures > 1:
            await self._pause(error, deadline)
        while isinstance(error, NotConnected):
            try:
                await self.runtime.connect(max(deadline - monotonic(), RETRY_SECONDS))
            except OSError as refusal:
                await self._pause(refusal, deadline)
            else:
                self.description = None
                self._backlog.note_reconnect()
                return
        # The other idle connections are as old as this one.
        await self.runtime.close()

    async def _pause(self, error: Exception, deadline: float) -> None:
        """Once the sidecar has been away for `connect_wait`, calls fail with no wait at all."""
        now = monotonic()
        self._away_since = away_since = self._away_since or now
        if now + RETRY_SECONDS >= min(deadline, away_since + self._connect_wait):
            raise self._unreachable(error) from None
        await self.runtime.sleep(RETRY_SECONDS)

    def _unreachable(self, error: Exception) -> Unreachable:
        return Unreachable(f"no sidecar answers at {self.address}: {str(error) or 'timed out'}")


def time_until(deadline: float) -> float:
    """A timeout for the next request, in whole milliseconds so that its headers are reused."""
    return max(round(deadline - monotonic(), 3), 0.001)


def split_names(
    names: Sequence[str], limits: pb.DescribeResponse, copies: int = 1
) -> Iterator[Sequence[str]]:
    """Runs of keys or tags that each fit a request which holds `copies` of every one."""
    most = limits.max_keys_per_call
    for start in range(0, len(names), most):
        run = names[start : start + most]
        at_most = len("".join(run)) * MAX_BYTES_PER_CHARACTER + len(run) * BYTES_PER_NAME
        if at_most * copies <= limits.max_message_bytes - ENVELOPE_BYTES:
            yield run
        else:
            sizes = [len(name.encode()) * copies for name in run]
            yield from (run[part] for part in split_sizes(sizes, limits))


def split_sizes(sizes: Sequence[int], limits: pb.DescribeResponse) -> Iterator[slice]:
    """An item that is too large for any request is left alone in one, for the sidecar to refuse."""
    start = used = 0
    for index, size in enumerate(sizes):
        used += size + BYTES_PER_NAME
        if used > limits.max_message_bytes - ENVELOPE_BYTES and index > start:
            yield slice(start, index)
            start, used = index, size + BYTES_PER_NAME
    yield slice(start, None)
