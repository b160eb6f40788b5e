"""Connections to Postgres, their pools and NOTIFY listeners, and its errors as our own.

A pooler may give each transaction to another session, so nothing here outlives a transaction:
no named statement, no setting and no lock.
"""

import asyncio
import os
import re
import socket
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import ClassVar

import asyncpg

from pannier_sidecar.cache.model import Code
from pannier_sidecar.config.credentials import UnreadablePassword, read_password
from pannier_sidecar.config.postgres_settings import PostgresLogin, parse_dsn
from pannier_sidecar.origins.source import SourceError, connection_lifetime, outage
from pannier_sidecar.tasks import TaskGroup

# Seconds, unless the dsn has its own. A caller with less time gives up sooner.
_CONNECT_TIMEOUT = 60
_MODE = re.compile(r"(default_)?transaction_(isolation|read_only|deferrable)")
# Classes of SQLSTATE, from appendix A of the Postgres manual.
_WRONG_QUERY = ("0A", "3F", "42")
_REFUSED_LOGIN = ("28", "3D")
_BUSY = ("53",)
_DOWN = ("08", "57", "58")
_ROLLED_BACK = ("40",)
_DAMAGED = ("XX",)
# Any other class is taken for one record's fault, since users' functions make up their own.
_SERVERS_FAULT = (*_REFUSED_LOGIN, *_BUSY, *_DOWN, *_DAMAGED, "25", "26", "55", "72", "F0", "HV")
# Their messages name objects. The others may quote a value.
_QUOTABLE = (*_WRONG_QUERY, *_REFUSED_LOGIN, *_BUSY, *_DOWN, "25")
# libpq's options for a TCP socket. As there, one that the system lacks has no effect.
_SOCKET_OPTIONS = {
    "keepalives": (socket.SOL_SOCKET, "SO_KEEPALIVE"),
    "keepalives_idle": (socket.IPPROTO_TCP, "TCP_KEEPIDLE"),
    "keepalives_interval": (socket.IPPROTO_TCP, "TCP_KEEPINTVL"),
    "keepalives_count": (socket.IPPROTO_TCP, "TCP_KEEPCNT"),
    "tcp_user_timeout": (socket.IPPROTO_TCP, "TCP_USER_TIMEOUT"),
}


class _PooledConnection(asyncpg.Connection):  # type: ignore[misc]
    retires_at: float

    def is_retired(self) -> bool:
        return monotonic() >= self.retires_at

    async def _introspect_types(self, *arguments: object) -> object:
        # asyncpg turns `jit` off for the session, looks up a type, and turns it on again. Outside
        # a transaction, a pooler may give each of the three to another session.
        async with nullcontext() if self.is_in_transaction() else self.transaction():
            return await super()._introspect_types(*arguments)

    def tune_socket(self, numbers: Mapping[str, int]) -> None:
        own = self._transport.get_extra_info("socket")
        for option, (level, name) in _SOCKET_OPTIONS.items():
            if value := numbers.get(option):
                with suppress(AttributeError, OSError):
                    own.setsockopt(level, getattr(socket, name), value)


async def connect(login: PostgresLogin) -> asyncpg.Connection:
    dsn = parse_dsn(login.dsn.get_secret_value())
    timeout = dsn.numbers.get("connect_timeout", _CONNECT_TIMEOUT) or None
    try:
        # With no cache, statements have no name, and each Bind is sent along with its own Parse.
        connection = await asyncpg.connect(
            dsn.url,
            password=read_password(login.password, login.password_file),
            timeout=timeout,
            statement_cache_size=0,
            connection_class=_PooledConnection,
        )
    except UnreadablePassword as error:
        raise outage(f"cannot log in to Postgres: {error}") from None
    except asyncpg.PostgresError as error:
        raise _translate(error, "logging in") from None
    except ssl.SSLError as error:
        reason = getattr(error, "verify_message", error.reason)
        raise outage(f"the TLS handshake with Postgres failed: {reason}") from None
    except socket.gaierror:
        raise outage("the host of the Postgres dsn was not found") from None
    except TimeoutError:
        limit = f"connect_timeout ({timeout} s)" if timeout else "the system's limit"
        raise outage(f"cannot connect to Postgres: no answer within {limit}") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise outage(f"cannot connect to Postgres: {reason}", error) from None
    except ValueError:
        # Its message could quote a part of the password.
        message = "the Postgres dsn is malformed: check its port, its options and its escapes"
        raise SourceError(Code.FAILED_PRECONDITION, message) from None
    connection.tune_socket(dsn.numbers)
    connection.retires_at = monotonic() + connection_lifetime()
    return connection


def begin_sql(settings: Mapping[str, str]) -> str:
    """Opens a transaction with settings that end with it."""
    statements = ["BEGIN"]
    # A transaction's own modes must be set before its first query, which set_config would be.
    modes = {name: name.removeprefix("default_") for name in settings if _MODE.fullmatch(name)}
    statements += (f"SET LOCAL {mode} = {literal(settings[name])}" for name, mode in modes.items())
    statements += (
        f"SELECT set_config({literal(name)}, {literal(value)}, true)"
        for name, value in settings.items()
        if name not in modes
    )
    return "; ".join(statements)


def literal(text: str) -> str:
    """Text as SQL, whatever standard_conforming_strings is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


@contextmanager
def own_errors(what: str) -> Iterator[None]:
    """Turns asyncpg's errors into our own. `what` is the setting or the job to blame."""
    try:
        yield
    except asyncpg.PostgresError as error:
        raise _translate(error, what) from None
    except TimeoutError:
        raise
    except (OSError, asyncpg.InterfaceError):
        raise outage("the connection to Postgres was lost") from None


def _translate(error: asyncpg.PostgresError, what: str) -> SourceError:
    state = error.sqlstate or ""
    # A RAISE may be about one row, and may quote it, whatever its state.
    is_raised = error.server_source_function == "exec_stmt_raise"
    if state.startswith(_QUOTABLE) and not is_raised:
        cause = error.args[0][:200]
    else:
        names = (error.constraint_name, error.column_name)
        cause = " on ".join((type(error).__name__, *filter(None, names)))
    message = f"{what} failed in Postgres: {cause} (SQLSTATE {state})"
    if state.startswith(_WRONG_QUERY):
        # A row's security policy refuses with the same state as a missing grant.
        is_by_row = error.server_source_function == "ExecWithCheckOptions"
        return SourceError(Code.FAILED_PRECONDITION, message, may_split=is_by_row or is_raised)
    if state.startswith(_ROLLED_BACK):
        return SourceError(Code.UNAVAILABLE, message, may_split=True)
    if not state.startswith(_SERVERS_FAULT):
        return SourceError(Code.INVALID_ARGUMENT, message, may_split=True)
    code = Code.RESOURCE_EXHAUSTED if state.startswith(_BUSY) else Code.UNAVAILABLE
    is_by_row = is_raised or state.startswith(_DAMAGED)
    return SourceError(code, message, is_outage=True, may_split=is_by_row)


# Hears NOTIFY on one connection, for all who follow a database.


# How often the connection is tested, since one that died silently would just hear nothing.
_CHECK_SECONDS = 10

Wake = Callable[[], None]


class NotifyListener:
    """Behind a pooler it hears nothing: LISTEN would stay on a session that others then use."""

    def __init__(self, login: PostgresLogin) -> None:
        self._login = login
        self._lock = asyncio.Lock()
        self._connection: asyncpg.Connection | None = None
        self._is_pooled = False
        self._check_at = 0.0
        self._channels: dict[str, set[Wake]] = {}

    async def listen(self, channels: Iterable[str], wake: Wake) -> None:
        """Listens on the channels.

        Call it again now and then, which replaces a connection that was lost or is old.
        """
        async with self._lock:
            try:
                if (connection := await self._connect()) is None:
                    return
                for channel in channels:
                    # asyncpg sends LISTEN only for a channel that is new to the connection.
                    await connection.add_listener(channel, self._heard)
                    self._channels.setdefault(channel, set()).add(wake)
            except BaseException:
                self._disconnect()
                raise

    def forget(self, wake: Wake) -> None:
        for wakes in self._channels.values():
            wakes.discard(wake)
        if not any(self._channels.values()) and not self._lock.locked():
            self.close()

    def close(self) -> None:
        self._channels.clear()
        self._disconnect()

    async def _connect(self) -> asyncpg.Connection | None:
        if self._is_pooled:
            return None
        now = asyncio.get_running_loop().time()
        old = self._connection
        if old is None or old.is_closed() or old.is_retired():
            self._connection = await connect(self._login)
            try:
                if await self._check(now):
                    # The old one listens until the new one does, so that nothing goes unheard.
                    for channel in [name for name, wakes in self._channels.items() if wakes]:
                        await self._connection.add_listener(channel, self._heard)
            finally:
                if old is not None:
                    old.terminate()
        elif now >= self._check_at:
            await self._check(now)
        return self._connection

    async def _check(self, now: float) -> bool:
        """Returns whether the connection can listen, and closes it if not."""
        self._check_at = now + _CHECK_SECONDS
        self._is_pooled = await is_pooled(self._connection)
        if self._is_pooled:
            self._disconnect()
        return not self._is_pooled

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None

    def _heard(self, _connection: object, _pid: int, channel: str, _payload: str) -> None:
        for wake in self._channels.get(channel, ()):
            wake()


async def is_pooled(connection: asyncpg.Connection) -> bool:
    """Whether a pooler is in between.

    A pooler greets its clients with a process ID of its own making.
    """
    return bool(connection.get_server_pid() != await connection.fetchval("SELECT pg_backend_pid()"))


# One pool of connections for each DSN, which all namespaces share.
#
# A borrower may take another connection only while it holds fewer than are left. So each leaves
# room for the others however slow its queries are, and the last connection goes only to one that
# has none. Switches share their buffers by this rule (Choudhury and Hahne's dynamic threshold).


# With the default `max_concurrency`, it takes seven stalled namespaces to use them all.
_LEAST_SIZE = 20
_IDLE_SECONDS = 60
# One borrower stands for all of a pool's listings, and one for all of its outboxes.
_WORKER_CONNECTIONS = 4


@dataclass(eq=False)
class Borrower:
    limit: int
    held: int = 0


class PostgresPool:
    """Connects on demand, and replaces connections that have broken or grown old."""

    _open: ClassVar[dict[tuple[asyncio.AbstractEventLoop, PostgresLogin], "PostgresPool"]] = {}

    @classmethod
    def join(cls, login: PostgresLogin, limit: int = 0) -> "PostgresPool":
        """Returns the login's shared pool.

        Call `leave` with the same `limit`, which is the most that the caller will borrow.
        """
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
        if self._has_room_for(borrower):
            self._grant(borrower)
            return
        turn = self._loop.create_future()
        self._waiting[turn] = borrower
        try:
            await turn
        except asyncio.CancelledError:
            if self._waiting.pop(turn, None) is None:
                self._end_turn(borrower)
            raise

    def _has_room_for(self, borrower: Borrower) -> bool:
        left = max(_LEAST_SIZE, 2 * max(self._limits, default=0)) - self._held
        return borrower.held < min(borrower.limit, left)

    def _grant(self, borrower: Borrower) -> None:
        borrower.held += 1
        self._held += 1

    def _end_turn(self, borrower: Borrower) -> None:
        borrower.held -= 1
        self._held -= 1
        # Those who hold the fewest go first, and among them the one that has waited longest.
        for turn, waiter in sorted(self._waiting.items(), key=lambda each: each[1].held):
            if self._has_room_for(waiter) and not turn.cancelled():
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
    """Ends the transaction.

    Even a statement that was only prepared holds its locks, and a pooler's server.
    """
    async with asyncio.timeout(patience):
        await connection.execute("ROLLBACK")
