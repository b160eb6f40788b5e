"""Notices that this process is the child of a fork.

A server that forks in C, as uWSGI does, runs none of Python's hooks. So a client also calls
`notice` before it touches a socket or a lock, which compares process ids.
"""

import _thread
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, Self
from weakref import WeakSet


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, where the parent's other threads are gone but their locks are held."""


class Descriptor(NamedTuple):
    """A socket's number. The inode shows if a child has closed it and reused the number."""

    number: int
    inode: int

    @classmethod
    def of(cls, number: int) -> Self:
        return cls(number, os.fstat(number).st_ino)

    def disconnect(self) -> bool:
        """Swaps this process's copy of the socket for a dead one. False if it was closed already.

        Unlike closing it, that is safe while a greenlet or an event loop of the parent, which
        lives on in the child, still uses the number.
        """
        with suppress(OSError):
            if self.of(self.number) == self:
                with socket.socket(socket.AF_UNIX) as dead:
                    dead.setblocking(False)
                    os.dup2(dead.fileno(), self.number, inheritable=False)
                return True
        return False


def register(watcher: ForkAware) -> None:
    notice()
    _watchers.add(watcher)


def start_thread(run: Callable[..., object], *args: object) -> bool:
    """Starts a thread that keeps no process alive. Returns False if this one can have none."""
    if _is_uwsgi_master():
        return False
    try:
        # Thread.start waits, and under gevent would run other greenlets inside a fork.
        _thread.start_new_thread(run, args)
    except RuntimeError:  # The process is ending, or has too many threads.
        return False
    return True


def defer_to_workers(start: Callable[[], object]) -> bool:
    """In the process that uWSGI forks, has each worker call `start`, and returns True."""
    if not _is_uwsgi_master():
        return False
    uwsgi: Any = sys.modules["uwsgi"]
    if start not in _deferred:
        _deferred.add(start)
        earlier = getattr(uwsgi, "post_fork_hook", lambda: None)

        def in_worker() -> None:
            notice()
            start()
            earlier()

        uwsgi.post_fork_hook = in_worker
    return True


def _is_uwsgi_master() -> bool:
    """Whether this is the process that uWSGI forks, which must run no thread.

    If one holds or awaits the interpreter's lock during a fork in C, the child hangs.
    """
    uwsgi: Any = sys.modules.get("uwsgi")
    if not hasattr(uwsgi, "worker_id") or uwsgi.worker_id():
        return False
    return uwsgi.masterpid() in (0, os.getpid())  # Otherwise it is a mule or a spooler.


def notice() -> None:
    global _pid
    if (pid := os.getpid()) != _pid:
        with _locks.setdefault(pid, threading.RLock()):
            if pid != _pid:
                for watcher in list(_watchers):
                    watcher.after_fork()
                _pid = pid


_pid = os.getpid()
_watchers: WeakSet[ForkAware] = WeakSet()
_deferred: set[Callable[[], object]] = set()
# Several of a child's threads may notice at once. Each process has its own lock, since one that
# it inherited could be held.
_locks: "dict[int, threading.RLock]" = {}
os.register_at_fork(after_in_child=notice)
