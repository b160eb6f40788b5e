"""Connections to Postgres, and its errors as our own.

A pooler may give each transaction to another session, so nothing here outlives a transaction:
no named statement, no setting and no lock.
"""

import os
import re
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from time import monotonic

import asyncpg

from pannier_sidecar.cache.model import Code
from pannier_sidecar.config.dsn import parse_dsn
from pannier_sidecar.config.passwords import UnreadablePassword, read_password
from pannier_sidecar.config.postgres import PostgresLogin
from pannier_sidecar.origins.source import SourceError, connection_lifetime, outage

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


class _Connection(asyncpg.Connection):  # type: ignore[misc]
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
            connection_class=_Connection,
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
    """`what` is the setting or the job to blame."""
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
