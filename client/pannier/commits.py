"""Invalidations that wait for a commit.

Sent any earlier, they would let another reader cache the old row again before the commit.
"""

import inspect
import itertools
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pannier.errors import InvalidRequest
from pannier.io.runtime import Runtime, finish
from pannier.link import Wait
from pannier.values import CallKey, names_of

# A COMMIT that got no answer may still take effect, so its invalidations are sent again after
# these numbers of ticks. The repeats are for copies of the old rows, and spare later originals.
REPEAT_TICK_SECONDS = 1.0
REPEAT_AT_TICKS = (1, 2, 4, 8, 16, 32)

# The event loop holds its tasks only weakly.
_background: set[object] = set()


class Deferred:
    """One invalidation. It reads its names at once, while a mistake can still be rolled back."""

    def __init__(
        self,
        namespace: Any,
        keys: tuple[str | Iterable[str], ...],
        tags: Iterable[str] = (),
        all: bool = False,
        wait_for_fleet: bool = False,
        copies_only: bool = False,
    ) -> None:
        self.namespace = namespace
        self.keys = names_of(key for group in keys for key in names_of(group))
        self.tags = names_of(tags)
        self.all = all
        self.wait_for_fleet = wait_for_fleet
        self.copies_only = copies_only
        self.is_async = inspect.iscoroutinefunction(namespace.invalidate)
        if not (keys or self.tags or all):
            raise InvalidRequest("nothing to invalidate: give keys, tags or all")
        if "" in self.keys + self.tags:
            raise InvalidRequest("a key or tag is empty")

    async def send(self) -> None:
        if self.copies_only:
            await self.namespace._invalidate_copies(self.keys, all=self.all)
            return
        sending = self.namespace.invalidate(
            self.keys, tags=self.tags, all=self.all, wait_for_fleet=self.wait_for_fleet
        )
        if self.is_async:
            await sending

    def repeats(self) -> Iterator["Deferred"]:
        """What to send again while its commit is in doubt. A tag cannot spare originals."""
        # A cached call's key stands for a tag too.
        calls = [key for key in self.keys if type(key) is CallKey]
        if calls or self.tags:
            yield Deferred(self.namespace, (calls,), self.tags)
        if self.keys or self.all:
            yield Deferred(self.namespace, (self.keys,), all=self.all, copies_only=True)


def send_after_commit(due: Sequence[Deferred], wait: Wait | None) -> None:
    """Sends them all, and then raises the first failure."""
    _run(_send_all(due), due, wait)


def send_after_unanswered_commit(due: Sequence[Deferred], wait: Wait | None) -> None:
    """Raises no failure of its own, since the caller is about to hear the database's."""

    async def send_and_repeat() -> None:
        by_runtime: dict[Runtime, list[Deferred]] = {}
        for deferred in due:
            by_runtime.setdefault(deferred.namespace._link.runtime, []).extend(deferred.repeats())
        for runtime, group in by_runtime.items():
            _repeat(runtime, group)
        with suppress(Exception):
            await _send_all(due)

    _run(send_and_repeat(), due, wait)


def was_refused(error: BaseException) -> bool:
    """Whether the database answered a COMMIT by rolling back, for a constraint or a conflict."""
    cause = error.__cause__
    sqlstate = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""
    return type(error).__name__ == "IntegrityError" or sqlstate in ("40001", "40P01")


async def _send_all(due: Sequence[Deferred]) -> None:
    failure = None
    for deferred in due:
        try:
            await deferred.send()
        except Exception as error:
            failure = failure or error
    if failure is not None:
        raise failure


def _repeat(runtime: Runtime, due: Sequence[Deferred]) -> None:
    ticks = itertools.count(1)

    async def tick() -> None:
        if (count := next(ticks)) in REPEAT_AT_TICKS:
            with suppress(Exception):
                await _send_all(due)
        if count == REPEAT_AT_TICKS[-1]:
            stop()

    stop = runtime.repeat(tick, REPEAT_TICK_SECONDS)


def _run(sending: Coroutine[Any, Any, None], due: Sequence[Deferred], wait: Wait | None) -> None:
    """Runs a coroutine from the plain code in which every framework commits."""
    if not any(deferred.is_async for deferred in due):
        finish(sending)
        return
    import asyncio

    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None
    if loop is None:
        asyncio.run(sending)
        return
    # A task of its own finishes even if the committing task is cancelled, or cannot wait for it.
    task = loop.create_task(sending)
    _background.add(task)
    task.add_done_callback(_background.discard)
    if wait is not None:
        wait(asyncio.shield(task))
