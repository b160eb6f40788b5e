"""Background tasks: a group that owns them, and a way to wake one that waits."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import structlog

log = structlog.get_logger()

Result = TypeVar("Result")


def _log_crash(error: BaseException) -> None:
    log.error("a background task failed", exc_info=error)


async def wait_at_most(work: Awaitable[Result], seconds: float) -> Result:
    """Is `asyncio.wait_for`, which on Python 3.11 loses a cancel that comes with the result."""
    async with asyncio.timeout(seconds):
        return await work


class TaskGroup:
    """Keeps tasks alive, and ends them together. One task's failure does not end the others."""

    def __init__(self, on_crash: Callable[[BaseException], object] = _log_crash) -> None:
        self.on_crash = on_crash
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, *works: Coroutine[Any, Any, object]) -> None:
        """Runs work that nobody awaits. Its failure goes to `on_crash`."""
        for work in works:
            self.start(work).add_done_callback(self._report)

    def start(
        self, work: Coroutine[Any, Any, Result], context: Context | None = None
    ) -> asyncio.Task[Result]:
        """Runs work whose result or failure is the caller's to await, or to ignore."""
        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        if self._is_closed:
            task.cancel()
        return task

    async def wait(self) -> None:
        """Waits for the tasks that are running now. Cancelling the wait leaves them running."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        """Cancels the tasks and waits until they have ended. The group can be used again."""
        for task in self._tasks:
            task.cancel()
        await self.wait()

    def close(self) -> None:
        """Cancels the tasks, and any that are started later, without waiting."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Marks it as seen, so that asyncio does not log it.

    def _report(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.on_crash(error)


class PromptTask:
    """Runs a coroutine as a task would, but `hurry` spares it the wait for the loop's next turn.

    The coroutine has no current task, so it cannot use `asyncio.timeout`.
    """

    def __init__(self) -> None:
        self.crashed = asyncio.Future[None]()
        """It gets the exception of a coroutine that has raised one."""
        self._loop = asyncio.get_running_loop()
        self._work: Coroutine[Any, Any, None] | None = None
        self._awaited: asyncio.Future[Any] | None = None
        self._is_running = False

    @property
    def is_idle(self) -> bool:
        return self._work is None

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._work = work
        self._loop.call_soon(self.hurry)

    def hurry(self, _: object = None) -> None:
        """Runs the coroutine on, unless what it awaits is still to come."""
        work, awaited = self._work, self._awaited
        if work is None or self._is_running or not (awaited is None or awaited.done()):
            return
        self._is_running = True
        try:
            self._awaited = awaited = work.send(None)
        except StopIteration:
            self._work = self._awaited = None
        except BaseException as error:
            self._awaited = asyncio.Future()
            self.crashed.set_exception(error)
        else:
            # This is how any task takes what a coroutine has yielded.
            if awaited is None:
                self._loop.call_soon(self.hurry)
            else:
                awaited._asyncio_future_blocking = False
                awaited.add_done_callback(self.hurry)
        finally:
            self._is_running = False

    def close(self) -> None:
        """Ends the coroutine. None is run after this."""
        self._is_running = True
        if self._work is not None:
            self._work.close()


class Wakeup(asyncio.Event):
    """Cuts a worker's sleep short. If it is set while the worker is busy, its next sleep."""

    async def sleep(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        self.clear()
