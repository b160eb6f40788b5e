"""The blocking runtime. Each call under way has its own connection, so threads share none.

gevent and eventlet may patch the standard library at any time, so whatever blocks is looked up in
its module at each use.
"""

import inspect
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from time import monotonic
from types import BuiltinFunctionType
from typing import Any, TypeVar

from pannier.io import forks
from pannier.io.http2 import ClientCall, Http2Session
from pannier.io.messages import MessageReader
from pannier.io.runtime import NotConnected, Target, Undo, Watch, Work, finish, too_late

T = TypeVar("T")

_READ_BYTES = 256 << 10
# What a burst of threads leaves behind.
_MAX_IDLE_CONNECTIONS = 64
# poll() takes a C int of milliseconds.
_LONGEST_POLL_SECONDS = 3600
_JOIN_SECONDS = 0.05


class _Connection:
    def __init__(self, sock: socket.socket, target: Target) -> None:
        self.session = Http2Session(target)
        self._not_ready: tuple[type[OSError], ...] = (BlockingIOError,)
        if target.tls:
            import ssl

            self._not_ready = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        self.was_used = False
        self._socket = sock
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._unsent: bytes | memoryview = b""
        sock.setblocking(False)
        self._descriptor = forks.Descriptor.of(sock.fileno())
        self._readable: select.poll | None = None
        self.close = weakref.finalize(self, sock.close)
        self.close.atexit = False  # an application's own exit handlers may still call

    def flush(self) -> None:
        was_full = bool(self._unsent)
        while data := self._unsent or self.session.outgoing():
            try:
                sent = self._socket.send(data)
            except self._not_ready:
                sent = 0
            except OSError as error:
                self.session.fail(str(error))
                return
            if sent < len(data):
                self._unsent = memoryview(data)[sent:]
                return
            self._unsent = b""
            if not was_full:
                return

    def pump(self, seconds: float) -> bool:
        """Waits for the socket, and reads it once. Returns whether anything came."""
        if seconds > _LONGEST_POLL_SECONDS:
            seconds = _LONGEST_POLL_SECONDS
        if self._readable and not self._unsent and type(select.select) is BuiltinFunctionType:
            if not self._readable.poll(seconds * 1000):
                return False
        elif seconds:
            self._wait(seconds)
        try:
            if not (size := self._socket.recv_into(self._buffer)):
                raise ConnectionResetError("the sidecar closed the connection")
        except self._not_ready:
            self.flush()
            return False
        except OSError as error:
            self.session.fail(str(error))
        else:
            if self.session.receive(self._buffer[:size]) or self._unsent:
                self.flush()
        return True

    def abandon(self) -> None:
        """Lets go of a connection that belongs to the parent of this process."""
        self.session.fail("the process forked")
        if not self._descriptor.disconnect():
            self._socket.detach()

    def _wait(self, seconds: float) -> None:
        if not hasattr(select, "poll"):  # eventlet removes it.
            select.select([self._socket], [self._socket] if self._unsent else [], [], seconds)
        else:
            poll = select.poll()
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            poll.poll(seconds * 1000)
            # gevent's poll objects are tied to one thread, so only a real one is used again.
            if not self._unsent and type(select.select) is BuiltinFunctionType:
                self._readable = poll
        # A greenlet lives on in a forked child, and must not read its parent's reply.
        forks.notice()


class Threads:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._idle: list[_Connection] = []
        self._all: weakref.WeakSet[_Connection] = weakref.WeakSet()

    async def connect(self, timeout: float) -> None:
        timeout = min(timeout, _LONGEST_POLL_SECONDS)
        place, _, tls = self.target
        pid = os.getpid()
        if isinstance(place, str):
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.settimeout(timeout)
                sock.connect(place)
            except BaseException:
                sock.close()
                raise
        else:
            sock = socket.create_connection(place, timeout)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if tls:
                sock = tls.wrap_socket(sock, server_hostname=place[0])
        if os.getpid() != pid:
            sock.close()
            raise ConnectionAbortedError("the process forked")
        connection = _Connection(sock, self.target)
        self._all.add(connection)
        self._idle.append(connection)

    async def call(
        self, method: str, request: bytes, timeout: float, undo: Undo = None, watch: Watch = None
    ) -> Any:
        # A Get can simply be sent again, which is cheaper than asking if the sidecar has gone.
        connection = self._take(method != "Get")
        try:
            call = connection.session.start(method, request, timeout)
            connection.flush()
            deadline, left = monotonic() + timeout, timeout
            while not call.is_over:
                if left <= 0:
                    raise too_late(method, timeout)
                connection.pump(min(left, watch()) if watch else left)
                if not call.is_over:
                    left = deadline - monotonic()
        except BaseException:
            connection.close()
            raise
        if connection.session.is_usable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return call.reply()

    async def stream(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes]:
        connection = self._take(check=True)
        deadline = monotonic() + (float("inf") if timeout is None else timeout)
        reader = MessageReader()
        try:
            call: ClientCall = connection.session.start(method, request, timeout)
            connection.flush()
            while not call.is_over:
                if (left := deadline - monotonic()) <= 0:
                    raise too_late(method, timeout)
                connection.pump(left)
                for message in reader.feed(call.take_data()):
                    yield bytes(message)
        finally:
            connection.close()
        if call.error is not None:
            raise call.error

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def resolve(self, result: T | Awaitable[T]) -> T:
        if inspect.isawaitable(result):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError("an async loader needs pannier.AsyncClient")
        return result

    async def wait(self, future: futures.Future[None], timeout: float) -> None:
        futures.wait([future], min(timeout, _LONGEST_POLL_SECONDS))

    async def shield(self, work: Coroutine[Any, Any, None]) -> None:
        await work

    def repeat(self, work: Work, interval: float) -> Callable[[], object]:
        stopped, pid = threading.Event(), os.getpid()

        def run() -> None:
            # A greenlet lives on in a forked child, which must not renew its parent's leases.
            while not stopped.wait(interval) and os.getpid() == pid:
                finish(work())

        def stop() -> None:
            stopped.set()
            # A thread that is still ending during a fork in C could hang the child.
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)

        thread = threading.Thread(target=run, name="pannier-leases", daemon=True)
        thread.start()
        return stop

    def after_fork(self) -> None:
        for connection in list(self._all):
            connection.abandon()
        self._idle, self._all = [], weakref.WeakSet()

    async def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self, check: bool) -> _Connection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                raise NotConnected from None
            was_used, connection.was_used = connection.was_used, True
            while check and was_used and connection.session.is_usable and connection.pump(0):
                pass
            if connection.session.is_usable:
                return connection
            connection.close()
