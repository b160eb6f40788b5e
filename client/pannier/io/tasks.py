"""The asyncio runtime. All the calls of one event loop share one connection."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar, cast
from weakref import WeakSet

from pannier.io import forks
from pannier.io.http2 import ClientCall, Http2Session, Refused
from pannier.io.messages import MessageReader
from pannier.io.runtime import NotConnected, Target, Undo, Watch, Work, too_late

T = TypeVar("T")

_READ_BYTES = 256 << 10
# How long a cancelled call waits for a reply that may need undoing.
_UNDO_SECONDS = 0.5
# A child never closes an inherited transport, whose event loop shares the parent's epoll set.
_inherited: list[object] = []


class _Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport
    descriptor: forks.Descriptor | None = None

    def __init__(self, target: Target) -> None:
        self.session = Http2Session(target)
        self.loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(_READ_BYTES))
        # One timer serves every deadline: a timer for each call would cost a tenth of a hit.
        self._waiting: dict[asyncio.Future[None], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = float("inf")
        self._is_flush_due = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        with suppress(AttributeError, OSError):  # The sidecar has hung up already.
            self.descriptor = forks.Descriptor.of(transport.get_extra_info("socket").fileno())

    def get_buffer(self, sizehint: int) -> memoryview:
        forks.notice()  # A child that runs its parent's loop must not read its parent's replies.
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.session.receive(self._buffer[:nbytes]) or not self.session.is_usable:
            self.flush()

    def eof_received(self) -> None:
        self.session.fail("the sidecar closed the connection")

    def connection_lost(self, exc: Exception | None) -> None:
        self.session.fail(str(exc or "the sidecar closed the connection"))
        if self._timer:
            self._timer.cancel()

    def send(self) -> None:
        """A lone call leaves at once. Those that follow it in a turn of the loop share a write."""
        if len(self.session.calls) == 1:
            self.flush()
        elif not self._is_flush_due:
            self._is_flush_due = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        self._is_flush_due = False
        if self.transport.is_closing():
            return
        if data := self.session.outgoing():
            self.transport.write(data)
        if not self.session.is_usable and not self.session.calls:
            self.transport.abort()

    async def progress(self, call: ClientCall, deadline: float) -> None:
        """Returns when the call has moved, or at the deadline."""
        future = self.loop.create_future()
        call.wake = lambda: None if future.done() else future.set_result(None)
        self._waiting[future] = deadline
        if deadline < self._timer_at:
            self._set_timer(deadline)
        try:
            await future
        finally:
            del self._waiting[future]

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = at
        if at < float("inf"):
            # No sooner than 5 ms, so that many deadlines in a row are met in few passes.
            self._timer = self.loop.call_later(max(at - monotonic(), 0.005), self._wake_overdue)

    def _wake_overdue(self) -> None:
        now = monotonic()
        for future, deadline in self._waiting.items():
            if deadline <= now and not future.done():
                future.set_result(None)
        self._set_timer(
            min((at for at in self._waiting.values() if at > now), default=float("inf"))
        )


class _LoopState(threading.local):
    """What belongs to the event loop that a thread is running."""

    loop: asyncio.AbstractEventLoop | None = None
    connection: _Connection | None = None
    connecting: asyncio.Lock
    closer: AsyncGenerator[None] | None = None


class Tasks:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._local = _LoopState()
        self._connections: WeakSet[_Connection] = WeakSet()
        self._background: set[asyncio.Task[None]] = set()

    async def connect(self, timeout: float) -> None:
        local, loop = self._local, asyncio.get_running_loop()
        if local.loop is not loop:
            local.loop, local.connection, local.connecting = loop, None, asyncio.Lock()
        async with asyncio.timeout(timeout), local.connecting:
            if local.connection is None or not local.connection.session.is_usable:
                local.connection = connection = await self._open()
                local.closer = _close_with_loop(connection)
                await anext(local.closer)
                if not connection.session.is_usable:
                    raise ConnectionResetError("the connection was closed at once")

    async def call(
        self, method: str, request: bytes, timeout: float, undo: Undo = None, watch: Watch = None
    ) -> Any:
        connection = self._current()
        if method in ("Set", "SetMany"):
            # It cannot be sent twice, so the loop first gets to see whether the sidecar has gone.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            if not connection.session.is_usable:
                raise Refused("the sidecar closed the connection")
        call = connection.session.start(method, request, timeout)
        connection.send()
        deadline = monotonic() + timeout
        try:
            while not call.is_over:
                until = min(deadline, monotonic() + watch()) if watch else deadline
                await connection.progress(call, until)
                if not call.is_over and monotonic() >= deadline:
                    raise too_late(method, timeout)
        except BaseException as error:
            try:
                if undo and isinstance(error, asyncio.CancelledError):
                    await self._undo(connection, call, undo)
            finally:
                connection.session.cancel(call)
                connection.flush()
            raise
        return call.reply()

    async def stream(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes]:
        """On a connection of its own, which is not read while its consumer is busy."""
        self._current()
        deadline = monotonic() + (float("inf") if timeout is None else timeout)
        reader = MessageReader()
        try:
            connection = await self._open()
        except OSError as error:
            raise Refused(str(error)) from None
        try:
            call = connection.session.start(method, request, timeout)
            connection.flush()
            while not call.is_over:
                if monotonic() >= deadline:
                    raise too_late(method, timeout)
                connection.transport.resume_reading()
                await connection.progress(call, deadline)
                connection.transport.pause_reading()
                for message in reader.feed(call.take_data()):
                    yield bytes(message)
        finally:
            connection.transport.abort()
        if call.error is not None:
            raise call.error

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def resolve(self, result: T | Awaitable[T]) -> T:
        return await result if inspect.isawaitable(result) else result

    async def wait(self, future: Future[None], timeout: float) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout)

    async def shield(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.shield(self._spawn(work))

    def repeat(self, work: Work, interval: float) -> Callable[[], object]:
        async def run() -> None:
            pid = os.getpid()
            await asyncio.sleep(interval)
            while os.getpid() == pid:
                await work()
                await asyncio.sleep(interval)

        return self._spawn(run()).cancel

    def after_fork(self) -> None:
        for connection in self._connections:
            if connection.descriptor:
                connection.descriptor.disconnect()
        _inherited.extend([*self._connections, dict(vars(self._local))])
        self._local, self._connections = _LoopState(), WeakSet()

    async def close(self) -> None:
        with suppress(NotConnected):
            connection = self._current()
            connection.session.is_usable = False
            connection.flush()
            await asyncio.sleep(0)

    async def _undo(
        self,
        connection: _Connection,
        call: ClientCall,
        undo: Callable[[Any], Coroutine[Any, Any, None]],
    ) -> None:
        deadline = monotonic() + _UNDO_SECONDS
        while not call.is_over and monotonic() < deadline:
            await connection.progress(call, deadline)
        if call.is_over and call.error is None:
            await self.shield(undo(call.reply()))

    def _current(self) -> _Connection:
        connection = self._local.connection
        if (
            connection is None
            or connection.loop is not asyncio.get_running_loop()
            or not connection.session.is_usable
        ):
            raise NotConnected
        return connection

    async def _open(self) -> _Connection:
        loop = asyncio.get_running_loop()
        place = self.target.place

        def create() -> _Connection:
            self._connections.add(connection := _Connection(self.target))
            return connection

        if isinstance(place, str):
            return (await loop.create_unix_connection(create, place))[1]
        return (await loop.create_connection(create, *place, ssl=self.target.tls))[1]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task


async def _close_with_loop(connection: _Connection) -> AsyncGenerator[None]:
    """A loop closes its suspended generators as it ends, and when they are collected."""
    try:
        yield
    finally:
        connection.session.is_usable = False
        connection.flush()
