"""A client's tie to its sidecar: its calls, its present moment, and what it still has to send.

A call first sends the invalidations that were kept, and those are sent by calls. So the link and
the Resender stand together here.
"""

import atexit
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Literal, TypeAlias, overload
from weakref import WeakSet, WeakValueDictionary

from pannier.backlog import Backlog, Entry, request_of
from pannier.errors import (
    INVALID_ARGUMENT,
    UNAUTHENTICATED,
    DeadlineExceeded,
    InvalidRequest,
    PannierError,
    Unavailable,
    Unreachable,
)
from pannier.fallback import LocalLoads
from pannier.health import HOUSEKEEPING, NEEDS_ANSWER, Caller, Counts, Health
from pannier.io import forks
from pannier.io.http2 import Broken, Refused
from pannier.io.runtime import NotConnected, Runtime, Target, Undo, finish
from pannier.io.threads import Threads
from pannier.near import NearCache
from pannier.stamps import AS_OF_WORD, ID_WORD, map_stamps
from pannier.v1 import cache_pb2 as pb

log = logging.getLogger("pannier")

Moments: TypeAlias = dict[str, int]
"""One for each sidecar's address, since sidecars may belong to different fleets."""
Wait: TypeAlias = Callable[[Awaitable[Any]], Any]
"""Runs an AsyncClient's coroutine to its end from plain code, as SQLAlchemy can."""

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
_AT_MOST_ONCE = ("Set", "SetMany", "Add", "Increment", "Touch", "Delete")

BEFORE_EVERYTHING = 1
# A sidecar that is away must not slow the database's work: a transaction waits this long for its
# moment, and after a failure no transaction asks for a while.
ASK_TIMEOUT_SECONDS = 0.25
ASK_AGAIN_SECONDS = 5

# How often the Resender's thread looks for the sidecar.
POLL_SECONDS = 0.05
# How often it repeats what a sidecar could not record. Each repeat makes that sidecar load again.
REPEAT_SECONDS = 2
# How long a read waits for another caller's send, which may be stuck on a stopped event loop.
TURN_SECONDS = 1
# How long `close`, and the end of the process, wait for the sidecar.
LAST_TRY_SECONDS = 2
THREAD_TIMEOUT_SECONDS = 5

_last_seen: Moments = {}
_clocks: "WeakValueDictionary[int, Clock]" = WeakValueDictionary()
_resenders: "dict[object, Resender]" = {}


class SidecarLink:
    """Makes calls that wait for the sidecar, and holds what is known about it."""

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
        self.health = Health(address, runtime.target, self.timeout, self._connect_wait)
        self.undecodable_in: set[str] = set()
        """The namespaces whose values have been warned of."""
        self._reset_counts()
        self._backlog = resender.backlog
        resender.links.add(self)

    @overload
    async def call(  # type: ignore[overload-overlap]
        self,
        method: Literal["Get"],
        request: bytes,
        timeout: float | None,
        caller: Caller = NEEDS_ANSWER,
        undo: Undo = None,
    ) -> pb.GetResponse: ...
    @overload
    async def call(  # type: ignore[overload-overlap]
        self,
        method: Literal["GetMany"],
        request: bytes,
        timeout: float | None,
        caller: Caller = NEEDS_ANSWER,
        undo: Undo = None,
    ) -> list[pb.GetResponse]: ...
    @overload
    async def call(
        self,
        method: str,
        request: bytes,
        timeout: float | None,
        caller: Caller = NEEDS_ANSWER,
        undo: Undo = None,
    ) -> bytes: ...
    async def call(
        self,
        method: str,
        request: bytes,
        timeout: float | None,
        caller: Caller = NEEDS_ANSWER,
        undo: Undo = None,
    ) -> Any:
        left = timeout = self.timeout if timeout is None else timeout
        health, began_at, failures = self.health, monotonic(), 0
        watch = partial(health.watch, began_at) if caller.waits_for_load else None
        try:
            while True:
                forks.notice()
                if not health.is_well:
                    health.refuse_if_frozen()
                if self._backlog.unsent and method not in _IN_ANY_ORDER:
                    await self.resender.send(self, began_at + timeout, caller)
                    left = time_until(began_at + timeout)
                try:
                    reply = await self.runtime.call(method, request, left, undo, watch)
                except (NotConnected, Broken) as error:
                    if method in _AT_MOST_ONCE and type(error) is Broken:
                        health.note_away(monotonic(), caller)
                        raise health.unreachable(error) from None
                    failures += isinstance(error, Broken)
                    await self._recover(error, failures, began_at + timeout, caller)
                    left = time_until(began_at + timeout)
                except PannierError as error:
                    if error.status is not None:
                        health.note_answer()
                    elif isinstance(error, DeadlineExceeded):
                        health.note_timeout()
                    raise
                else:
                    if not health.is_well:
                        health.note_answer()
                    return reply
        except PannierError:
            self.counts.errors += caller.counts_errors
            raise

    async def stream(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes]:
        try:
            async with aclosing(self._stream(method, request, timeout)) as messages:
                async for message in messages:
                    yield message
        except PannierError:
            # A Watch is opened again and again, and its caller sees no error.
            self.counts.errors += method != "Watch"
            raise

    async def _stream(
        self, method: str, request: bytes, timeout: float | None
    ) -> AsyncGenerator[bytes]:
        deadline, failures = monotonic() + self.timeout, 0
        while True:
            forks.notice()
            self.health.refuse_if_frozen()
            if self._backlog.unsent and method == "Prewarm":
                await self.resender.send(self, deadline, NEEDS_ANSWER)
            try:
                async with aclosing(self.runtime.stream(method, request, timeout)) as messages:
                    async for message in messages:
                        self.health.note_answer()
                        yield message
                return
            except (NotConnected, Refused) as error:
                failures += isinstance(error, Broken)
                await self._recover(error, failures, deadline, NEEDS_ANSWER)
            except Broken as error:
                raise self.health.unreachable(error) from None

    async def describe(
        self, timeout: float | None, caller: Caller = NEEDS_ANSWER, *, anew: bool = False
    ) -> pb.DescribeResponse:
        if (description := self.description) is None or anew:
            deadline = monotonic() + (self.timeout if timeout is None else timeout)
            reply = await self.call("Describe", b"", timeout, caller)
            description = pb.DescribeResponse.FromString(reply)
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
        self.health.forget_trouble()
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.counts = Counts()
        self.warn_of_size_at: dict[str, float] = {}
        """When each namespace may next warn of a value that is too large."""
        self.near.reset_hits()

    def _has_stamps_of(self, file: pb.StampFile) -> bool:
        return (stamps := self.stamps) is not None and stamps[ID_WORD] == file.id

    async def _recover(
        self, error: Exception, failures: int, deadline: float, caller: Caller
    ) -> None:
        """Connects, or lets the next connection be tried. One failure is only an old connection."""
        # Another thread may take the new connection at once, so this is noted before it too.
        self._backlog.note_reconnect()
        if failures > 1:
            await self._pause(error, monotonic(), deadline, caller)
        while isinstance(error, NotConnected):
            tried_at = monotonic()
            # A waiter's deadline is for the load that it waits for.
            left = min(deadline - tried_at, self.timeout if caller.waits_for_load else inf)
            try:
                await self.runtime.connect(max(left, RETRY_SECONDS))
            except OSError as refusal:
                if isinstance(refusal, TimeoutError):  # A frozen sidecar ends no TLS handshake.
                    self.health.note_timeout()
                await self._pause(refusal, tried_at, deadline, caller)
            else:
                self.description = None
                self._backlog.note_reconnect()
                return
        # The other idle connections are as old as this one.
        await self.runtime.close()

    async def _pause(
        self, error: Exception, tried_at: float, deadline: float, caller: Caller
    ) -> None:
        """Waits before the next try. Once the sidecar has been away for too long, it raises."""
        if monotonic() + RETRY_SECONDS >= min(deadline, self.health.note_away(tried_at, caller)):
            raise self.health.unreachable(error) from None
        await self.runtime.sleep(RETRY_SECONDS)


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
    """Splits items of these sizes into runs that each fit a request.

    An item that is too large for any request is left alone in one, for the sidecar to refuse.
    """
    most, room = limits.max_keys_per_call, limits.max_message_bytes - ENVELOPE_BYTES
    start = used = 0
    for index, size in enumerate(sizes):
        used += size + BYTES_PER_NAME
        if index - start == most or (used > room and index > start):
            yield slice(start, index)
            start, used = index, size + BYTES_PER_NAME
    yield slice(start, None)


class Clock:
    """Tells one client's present moment.

    A moment is a position in the fleet's log, which says when a value was read from its source.
    A smaller moment is always safe, so the last one that was seen can stand in for the present.
    """

    def __init__(self, link: SidecarLink) -> None:
        self._link = link
        self._ask_again_at = 0.0
        self._may_ask = True
        _clocks[id(self)] = self

    async def now(self, timeout: float | None, caller: Caller) -> int:
        if not (moment := self._read_stamp_file()):
            if self._link.description is None:
                moment = (await self._link.describe(timeout, caller)).as_of
            else:
                reply = await self._link.call("Describe", b"", timeout, caller)
                moment = pb.DescribeResponse.FromString(reply).as_of
        self.note(moment)
        return moment or BEFORE_EVERYTHING

    def note(self, moment: int) -> None:
        """Takes a moment that the sidecar has just given, which also shows that it is there."""
        if moment:
            _last_seen[self._link.address] = moment
            self._ask_again_at, self._may_ask = 0, True

    def stop_asking(self) -> None:
        """Keeps transactions from connecting a closed client again."""
        self._may_ask = False

    def _read_stamp_file(self) -> int:
        """Reads the moment from the stamp file. Returns 0 if the file cannot tell."""
        if self._link.description is None or (words := self._link.stamps) is None:
            return 0
        return words[AS_OF_WORD]

    def _ask_briefly(self, wait: Wait | None) -> int:
        """Asks for the moment. Returns 0 if it cannot ask from here, or gets no answer."""
        run = finish if isinstance(self._link.runtime, Threads) else wait
        if run is None or not self._may_ask or monotonic() < self._ask_again_at:
            return 0
        try:
            return run(self.now(ASK_TIMEOUT_SECONDS, HOUSEKEEPING))
        except PannierError:
            self._ask_again_at = monotonic() + ASK_AGAIN_SECONDS
            return 0


def take_moments(wait: Wait | None) -> Moments:
    """The present moment of every client, since a new transaction may go on to use any."""
    clocks = [clock for ref in _clocks.valuerefs() if (clock := ref())]
    present = {c._link.address: moment for c in clocks if (moment := c._read_stamp_file())}
    for clock in clocks:
        if clock._link.address not in present and (moment := clock._ask_briefly(wait)):
            present[clock._link.address] = moment
    return _last_seen | present


class Resender:
    """Keeps the invalidations that did not get through, and sends them when the sidecar is back.

    All the clients of one sidecar in a process share one. Whoever is about to read sends first.
    So does a thread, which lives only while something is kept and needs no event loop.
    """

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
        """Keeps an invalidation and ends its near copies. Returns what `Backlog.add` does."""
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

    async def send(
        self, link: SidecarLink, deadline: float, caller: Caller, *, with_held: bool = False
    ) -> None:
        """Sends all that was kept before the call, and returns when the sidecar has applied it."""
        caller = caller.uncounted
        # This also keeps a caller from taking its turn while the sidecar is away.
        described = await link.call("Describe", b"", time_until(deadline), caller)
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
                    part = entries[start : start + len(run)]
                    await self._send_part(link, part, limits, deadline, caller)
                    start += len(run)
        finally:
            if self._sending is mine:
                self._sending = None
            mine.set_result(None)

    def after_fork(self) -> None:
        """Makes the child send them too, since its parent may be about to exit."""
        self.backlog.after_fork()
        self._sending = None
        self._start_thread()

    async def _send_part(
        self,
        link: SidecarLink,
        entries: list[Entry],
        limits: pb.DescribeResponse,
        deadline: float,
        caller: Caller,
    ) -> None:
        request, reconnects = request_of(entries), self.backlog.reconnects
        try:
            if request.ByteSize() > limits.max_message_bytes:
                raise InvalidRequest("a key or tag is past limits.max_message_bytes")
            reply = await link.call(
                "Invalidate", request.SerializeToString(), time_until(deadline), caller
            )
        except Unreachable:
            raise
        except Unavailable:
            self.backlog.hold(entries, reconnects)
        except InvalidRequest as error:
            if error.status == UNAUTHENTICATED:
                raise
            if error.status == INVALID_ARGUMENT and len(entries) > 1:
                # A 0.2.0 sidecar refuses them all for one bad name.
                for entry in entries:
                    await self._send_part(link, [entry], limits, deadline, caller)
            else:
                self.backlog.give_up(entries, error)
        else:
            skipped = set(pb.InvalidateResponse.FromString(reply).skipped)
            bad = [e for e in entries if e.name.text in skipped and e.name.kind != "all"]
            self.backlog.give_up(bad, "empty, or past limits.max_key_bytes")
            self.backlog.settle(entries)

    def _start_thread(self) -> bool:
        """Starts the sending thread if one is needed, and returns whether it did."""
        pid = os.getpid()
        if not self.backlog or self._thread_pid == pid:
            return False
        if forks.defer_to_workers(self._start_thread):
            return False
        self._thread_pid = pid
        if not forks.start_thread(self._run, pid):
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
                    finish(self.send(link, deadline, NEEDS_ANSWER, with_held=with_held))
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
                link = self._own_link(LAST_TRY_SECONDS)
                finish(self.send(link, deadline, NEEDS_ANSWER, with_held=True))
        for namespace, count in Counter(n.namespace for n in list(self.backlog.unsent)).items():
            text = "exiting: invalidations in %r are lost, since %s never got them: %d"
            log.warning(text, namespace, self._route[0], count)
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
