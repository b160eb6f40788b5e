"""Keeps the invalidations that did not get through, and sends them when the sidecar is back.

All the clients of one sidecar in a process share one Resender. Whoever is about to read sends
first. So does a thread, which lives only while something is kept and needs no event loop.
"""

import _thread
import atexit
import logging
import os
import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from weakref import WeakSet

from pannier.backlog import Backlog, Entry, request_of
from pannier.errors import (
    NOT_FOUND,
    UNAUTHENTICATED,
    InvalidRequest,
    PannierError,
    Unavailable,
    Unreachable,
)
from pannier.io import forks
from pannier.io.runtime import Target, finish
from pannier.io.threads import Threads
from pannier.link import SidecarLink, split_names, time_until
from pannier.near import NearCache
from pannier.v1 import cache_pb2 as pb

log = logging.getLogger("pannier")

# How often the thread looks for the sidecar.
POLL_SECONDS = 0.05
# How often it repeats what a sidecar could not record. Each repeat makes that sidecar load again.
REPEAT_SECONDS = 2
# How long a read waits for another caller's send, which may be stuck on a stopped event loop.
TURN_SECONDS = 1
# How long `close`, and the end of the process, wait for the sidecar.
LAST_TRY_SECONDS = 2
THREAD_TIMEOUT_SECONDS = 5


class Resender:
    def __init__(self) -> None:
        self.backlog = Backlog()
        self.links: WeakSet[SidecarLink] = WeakSet()
        self.fails_exit_for: set[str] = set()
        """The namespaces whose callers are not told of a failure, so the exit status must tell."""
        self._route: tuple[str, Target]
        """How the client that last kept something reaches the sidecar."""
        self._sending: Future[None] | None = None
        self._thread_pid: int | None = None
        forks.register(self)

    def keep(
        self, link: SidecarLink, request: pb.InvalidateRequest, *, may_drop_copies: bool = True
    ) -> tuple[list[Entry], bool]:
        """Returns what `Backlog.add` does."""
        forks.notice()
        self._route = link.address, link.runtime.target
        added = self.backlog.add(request, may_drop_copies=may_drop_copies)
        # After the backlog has it: a read that starts from here on sends it first.
        keys = None if request.all or request.tags else request.keys
        for each in list(self.links):
            each.near.expire(request.namespace, keys)
            each.local_loads.forget()
        if self._start_thread():
            time.sleep(0.001)  # The thread gets to its own sleep, where a fork in C is safe.
        return added

    async def send(self, link: SidecarLink, deadline: float, *, with_held: bool = False) -> None:
        """Returns when the sidecar has applied all that was kept before the call."""
        # This also keeps a caller from taking its turn while the sidecar is away.
        described = await link.call("Describe", b"", time_until(deadline))
        limits = pb.DescribeResponse.FromString(described)
        # If every waiting read sent the same, each would revoke the loads of those before it.
        if (other := self._sending) is not None:
            await link.runtime.wait(other, min(TURN_SECONDS, time_until(deadline)))
        mine: Future[None] = Future()
        self._sending = mine
        try:
            for entries in self.backlog.due(with_held=with_held):
                start = 0
                for run in split_names([entry.name.text for entry in entries], limits, copies=2):
                    await self._send_part(link, entries[start : start + len(run)], limits, deadline)
                    start += len(run)
        finally:
            if self._sending is mine:
                self._sending = None
            mine.set_result(None)

    def after_fork(self) -> None:
        """The child sends them too, since its parent may be about to exit."""
        self.backlog.after_fork()
        self._sending = None
        self._start_thread()

    async def _send_part(
        self, link: SidecarLink, entries: list[Entry], limits: pb.DescribeResponse, deadline: float
    ) -> None:
        request, reconnects = request_of(entries), self.backlog.reconnects
        try:
            if request.ByteSize() > limits.max_message_bytes:
                raise InvalidRequest("a key or tag is past limits.max_message_bytes")
            await link.call("Invalidate", request.SerializeToString(), time_until(deadline))
        except Unreachable:
            raise
        except Unavailable:
            self.backlog.hold(entries, reconnects)
            return
        except InvalidRequest as error:
            if error.status == UNAUTHENTICATED:
                raise
            if error.status != NOT_FOUND and (half := len(entries) // 2):
                # One bad name refuses the whole request, and must not take the others with it.
                await self._send_part(link, entries[:half], limits, deadline)
                await self._send_part(link, entries[half:], limits, deadline)
                return
            log.warning("a kept invalidation in %r was refused: %s", request.namespace, error)
        self.backlog.settle(entries)

    def _start_thread(self) -> bool:
        """Returns whether it started one."""
        pid = os.getpid()
        if not self.backlog or self._thread_pid == pid:
            return False
        if forks.defer_to_workers(self._start_thread):
            return False
        self._thread_pid = pid
        try:
            # Thread.start waits, and under gevent would run other greenlets inside a fork.
            _thread.start_new_thread(self._run, (pid,))
        except RuntimeError:  # The process is ending, or has too many threads.
            self._thread_pid = None
        return self._thread_pid == pid

    def _run(self, pid: int) -> None:
        link, repeat_at = self._own_link(), monotonic() + REPEAT_SECONDS
        try:
            # A greenlet lives on in a forked child, which has started its own.
            while self.backlog and os.getpid() == pid:
                time.sleep(POLL_SECONDS)
                if with_held := monotonic() >= repeat_at:
                    repeat_at = monotonic() + REPEAT_SECONDS
                with suppress(PannierError):
                    deadline = monotonic() + THREAD_TIMEOUT_SECONDS
                    finish(self.send(link, deadline, with_held=with_held))
        finally:
            if self._thread_pid == pid:
                self._thread_pid = None
        finish(link.runtime.close())
        self._start_thread()  # Something may have been kept since the loop last looked.

    def _own_link(self, connect_wait: float = 0) -> SidecarLink:
        address, target = self._route
        timeout = THREAD_TIMEOUT_SECONDS
        link = SidecarLink(address, Threads(target), NearCache(0), self, timeout, 0, connect_wait)
        link.clock.stop_asking()
        return link

    def _send_at_exit(self, deadline: float) -> None:
        if self.backlog:
            with suppress(PannierError):
                finish(self.send(self._own_link(LAST_TRY_SECONDS), deadline, with_held=True))
        if count := len(self.backlog.unsent):
            log.warning("exiting with invalidations that %s never got: %d", self._route[0], count)
        left = [entry.name for entries in self.backlog.due(with_held=True) for entry in entries]
        if lost := sum(n.namespace in self.fails_exit_for and not n.copies_only for n in left):
            _fail_at_exit(
                f"pannier: the cache may still hold old values, since the sidecar at"
                f" {self._route[0]} or its Redis is away. Invalidations not recorded: {lost}"
            )


def _fail_at_exit(message: str) -> None:
    """Makes the exit status 1, from an exit handler.

    Python ignores SystemExit there, and `os._exit` would skip the other handlers and lose what
    files have buffered. So the C library calls `_exit(1)`, once the interpreter has ended.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    print(message, file=sys.stderr)


def resender_of(target: Target) -> Resender:
    shared_by = target.place, target.token
    return _resenders.get(shared_by) or _resenders.setdefault(shared_by, Resender())


# Registered at import, so that it runs after the application's own exit handlers.
@atexit.register
def _send_all_at_exit() -> None:
    forks.notice()
    deadline = monotonic() + LAST_TRY_SECONDS
    for resender in list(_resenders.values()):
        resender._send_at_exit(deadline)


_resenders: dict[object, Resender] = {}
