"""One pool of connections for each DSN, which all namespaces share.

A borrower may take another connection only while it holds fewer than are left. So each leaves
room for the others however slow its queries are, and the last connection goes only to one that
has none. Switches share their buffers by this rule (Choudhury and Hahne's dynamic threshold).
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import ClassVar

import asyncpg

from pannier_sidecar.config.dsn import parse_dsn
from pannier_sidecar.config.postgres import PostgresLogin
from pannier_sidecar.origins.postgres.connections import begin_sql, connect
from pannier_sidecar.origins.postgres.listener import NotifyListener
from pannier_sidecar.tasks import TaskGroup

# With the default `max_concurrency`, it takes seven stalled namespaces to use them all.
_LEAST_SIZE = 20
_IDLE_SECONDS = 60
# One borrower stands for all of a pool's listings, and one for all of its outboxes.
_WORKER_CONNECTIONS = 4


class Borrower:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.slots = asyncio.Semaphore(limit)


class PostgresPool:
    """Connects on demand, and replaces connections that have broken or grown old."""

    _open: ClassVar[dict[tuple[asyncio.AbstractEventLoop, PostgresLogin], "PostgresPool"]] = {}

    @classmethod
    def join(cls, login: PostgresLogin, limit: int = 0) -> "PostgresPool":
        """Call `leave` with the same `limit`, which is the most that the caller will borrow."""
        key = asyncio.get_running_loop(), login
        pool = cls._open[key] = cls._open.get(key) or cls(login)
        pool._limits[limit] += 1
        return pool

    def __init__(self, login: PostgresLogin) -> None:
        parsed = parse_dsn(login.dsn.get_secret_value())
        self.listings = Borrower(_WORKER_CONNECTIONS)
        self.outboxes = Borrower(_WORKER_CONNECTIONS)
        self.listener = NotifyListener(login)
        self._loop = asyncio.get_running_loop()
        self._login = login
        self._begin = begin_sql(parsed.settings) if parsed.settings else None
        self._begin_reading = begin_sql(parsed.settings | {"transaction_read_only": "on"})
        self._limits: Counter[int] = Counter()
        self._held = 0
        self._waiting: dict[asyncio.Future[None], Borrower] = {}
        self._idle: dict[asyncpg.Connection, asyncio.TimerHandle] = {}
        self._recoveries = TaskGroup()

    async def leave(self, limit: int = 0) -> None:
        self._limits -= Counter([limit])
        if self._limits:
            return
        del self._open[self._loop, self._login]
        self.listener.close()
        self._close_idle()
        await self._recoveries.cancel()

    @asynccontextmanager
    async def connection(
        self, borrower: Borrower, patience: float, *, read_only: bool = False
    ) -> AsyncIterator[asyncpg.Connection]:
        """Only with `read_only` are its statements sure to share a transaction.

        `patience` is how long Postgres may take to abandon a statement that was given up.
        """
        await self._take_turn(borrower)
        try:
            connection = self._take_idle() or await connect(self._login)
        except BaseException:
            self._end_turn(borrower)
            raise
        try:
            if begin := self._begin_reading if read_only else self._begin:
                await connection.execute(begin)
            yield connection
            if begin:
                await connection.execute("COMMIT")
        except BaseException as error:
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
                # After a failover, the dsn may lead to another server.
                connection.terminate()
                self._close_idle()
            # After a cancellation this waits for Postgres, which the caller must not.
            recovery = self._recoveries.start(_roll_back(connection, patience))
            recovery.add_done_callback(partial(self._recovered, connection, borrower))
            raise
        self._give_back(connection, borrower)

    async def _take_turn(self, borrower: Borrower) -> None:
        await borrower.slots.acquire()
        if borrower.held < self._left():
            self._grant(borrower)
            return
        turn = self._loop.create_future()
        self._waiting[turn] = borrower
        try:
            await turn
        except asyncio.CancelledError:
            if self._waiting.pop(turn, None) is None:
                self._end_turn(borrower)
            else:
                borrower.slots.release()
            raise

    def _left(self) -> int:
        return max(_LEAST_SIZE, 2 * max(self._limits, default=0)) - self._held

    def _grant(self, borrower: Borrower) -> None:
        borrower.held += 1
        self._held += 1

    def _end_turn(self, borrower: Borrower) -> None:
        borrower.held -= 1
        self._held -= 1
        borrower.slots.release()
        # Those who hold the fewest go first, and among them the one that has waited longest.
        for turn, waiter in sorted(self._waiting.items(), key=lambda each: each[1].held):
            if not (left := self._left()):
                return
            if waiter.held < left and not turn.cancelled():
                self._grant(self._waiting.pop(turn))
                turn.set_result(None)

    def _recovered(
        self, connection: asyncpg.Connection, borrower: Borrower, recovery: asyncio.Task[None]
    ) -> None:
        if recovery.cancelled() or recovery.exception():
            connection.terminate()
        self._give_back(connection, borrower)

    def _give_back(self, connection: asyncpg.Connection, borrower: Borrower) -> None:
        self._idle[connection] = self._loop.call_later(_IDLE_SECONDS, self._close, connection)
        if not self._limits:
            self._close(connection)
        self._end_turn(borrower)

    def _take_idle(self) -> asyncpg.Connection | None:
        """Takes the one that was used last, so that those which are not needed time out."""
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if connection.is_retired():
                connection.terminate()
            elif not connection.is_closed():
                return connection
        return None

    def _close_idle(self) -> None:
        for connection in list(self._idle):
            self._close(connection)

    def _close(self, connection: asyncpg.Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.terminate()


async def _roll_back(connection: asyncpg.Connection, patience: float) -> None:
    """Even a statement that was only prepared holds its locks, and a pooler's server."""
    async with asyncio.timeout(patience):
        await connection.execute("ROLLBACK")
