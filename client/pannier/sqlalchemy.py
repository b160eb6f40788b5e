"""Keeps the cache right around SQLAlchemy's transactions. Importing it is enough to follow them.

Transactions belong to connections, since a session that joins one does not decide when it commits.

SQLAlchemy's events tell nearly everything. Four methods are wrapped, at the end of this file, since
no event follows a connection's COMMIT, a session's creation or a read of its identity map.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet, ref

from sqlalchemy import Connection, Engine, RootTransaction, event, inspect
from sqlalchemy.orm import Session, SessionTransaction, scoped_session
from sqlalchemy.util import await_only

from pannier.commits import Deferred, send_after_commit
from pannier.errors import PannierError
from pannier.link import Moments, Wait, take_moments
from pannier.transactions import Transaction
from pannier.wrapping import around

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session

    from pannier.async_client import AsyncNamespace
    from pannier.client import Namespace

_transactions: "WeakKeyDictionary[Connection, _ConnectionTransaction]" = WeakKeyDictionary()
_states: "WeakKeyDictionary[Session, _SessionState]" = WeakKeyDictionary()
# The failures of invalidations, which are raised once a connection's `with` block has ended.
_failures: ContextVar[list[PannierError] | None] = ContextVar("failures", default=None)


def invalidate_on_commit(
    session: "Session | scoped_session[Any] | AsyncSession | async_scoped_session[Any]",
    namespace: "Namespace[Any] | AsyncNamespace[Any]",
    *keys: str | Iterable[str],
    tags: Iterable[str] = (),
    all: bool = False,
    wait_for_fleet: bool = False,
) -> None:
    """Runs after the database's outermost transaction commits, which raises if this fails.

    An AsyncClient's namespace needs an AsyncSession.
    """
    deferred = Deferred(namespace, keys, tags, all, wait_for_fleet)
    plain: Any = session() if callable(session) else session
    is_async = hasattr(plain, "sync_session")
    if deferred.is_async and not is_async:
        raise TypeError("an AsyncClient's namespace needs an AsyncSession")
    plain = plain.sync_session if is_async else plain
    if not plain.in_transaction():
        plain.begin()
    state = _state_of(plain)
    state.wait = await_only if is_async else state.wait
    if isinstance(plain.bind, Connection) and plain.bind.in_transaction():
        # The session joins that transaction only at its first statement, and there may be none.
        unseen = _ConnectionTransaction(plain.bind, {}, state.wait)
        state.enlist(_transactions.setdefault(plain.bind, unseen))
    state.defer(deferred)


class _ConnectionTransaction(Transaction):
    def __init__(self, connection: Connection, moments: Moments, wait: Wait | None) -> None:
        super().__init__(moments, wait)
        self.is_lasting = False
        """Whether no rollback undoes its writes, because of AUTOCOMMIT or a COMMIT in plain SQL."""
        self.sessions: WeakSet[_SessionState] = WeakSet()
        self._connection = ref(connection)

    def driver_connection(self) -> Any:
        if (connection := self._connection()) is None or connection.invalidated:
            return None
        return connection.connection.dbapi_connection


class _SessionState(Transaction):
    """What a session adds to its connections' transactions: the rows and changes that it holds."""

    def __init__(self, session: Session) -> None:
        super().__init__(None)
        self.wait: Wait | None = None
        self.has_committed = False
        self.failure: PannierError | None = None
        self._session = ref(session)
        self._enlisted: list[Transaction] = []
        self._row_sources: list[Transaction] = []
        """The transactions in which the rows that it holds may have been read."""
        self._unplaced: list[Deferred] = []
        """The invalidations that no connection's commit will send."""

    @property
    def is_surely_dirty(self) -> bool:
        session = self._session()
        return super().is_surely_dirty or bool(
            session and (session.identity_map.check_modified() or session.new or session.deleted)
        )

    @property
    def is_committing(self) -> bool:
        """Ask during a connection's commit. A session is inactive while it commits its own."""
        session = self._session()
        return session is not None and not session.is_active

    def sources(self) -> Iterable[Transaction]:
        holds_rows = any(not each.is_open for each in self._row_sources) and self._holds_rows()
        return [self, *(each for each in self._row_sources if holds_rows or each.is_open)]

    def enlist(self, transaction: _ConnectionTransaction) -> None:
        """Takes a connection's transaction that the session has begun or joined."""
        if transaction in self._enlisted:
            return
        self._enlisted.append(transaction)
        transaction.sessions.add(self)
        # Of those that have ended, only the oldest and one that was not committed can matter.
        earlier = [each for each in self.sources() if each is not self]
        ended = [each for each in earlier if not each.is_open]
        telling = sorted(ended, key=lambda each: each.serial)[:1]
        telling += [each for each in ended if each.is_dirty][:1]
        self._row_sources = [*{*telling, *(each for each in earlier if each.is_open), transaction}]
        for deferred in self.deferred:
            transaction.defer(deferred)
        self._unplaced = []

    def adopt_row(self) -> None:
        """Takes a row that another session read, at a moment that is unknown."""
        if not any(each.serial < 0 for each in self._row_sources):
            unknown = Transaction({})
            unknown.serial = -1
            unknown.end()
            self._row_sources.append(unknown)

    def defer(self, deferred: Deferred) -> None:
        """A rolled-back savepoint's invalidations stay: one too many costs only a reload."""
        super().defer(deferred)
        committers = [transaction for transaction in self._enlisted if transaction.is_open]
        for transaction in committers:
            transaction.defer(deferred)
        if not committers:
            self._unplaced.append(deferred)
        if self.has_committed:
            # It is sent during that event, which is too late to add a listener.
            self._listen_for_end()

    def send_unplaced(self) -> None:
        due = self._unplaced
        self.reset()
        try:
            send_after_commit(due, self.wait)
        except PannierError as error:
            self.raise_at_end(error)

    def raise_at_end(self, error: PannierError) -> None:
        """Raises once the session's commit is over, and every other listener has heard of that.

        An exception halfway would leave other databases uncommitted, and the session unusable.
        """
        self.failure = self.failure or error
        self._listen_for_end()

    def _listen_for_end(self) -> None:
        event.listen(self._session(), "after_transaction_end", self._raise_failure)

    def _raise_failure(self, session: Session, transaction: SessionTransaction) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def reset(self) -> None:
        """Forgets what belongs to one transaction of the session. Its rows may outlive that."""
        self.end()
        self.has_ended = self._has_written = False
        self._enlisted, self._unplaced = [], []

    def _holds_rows(self) -> bool:
        session = self._session()
        rows = session.identity_map.all_states() if session else ()
        return any(not row.expired for row in rows)


def _state_of(session: Session) -> _SessionState:
    if (state := _states.get(session)) is None:
        state = _states[session] = _SessionState(session)
    state.has_ended = False
    state.join()
    return state


def _transaction_of(connection: Connection) -> _ConnectionTransaction:
    if (transaction := _transactions.get(connection)) is None:
        wait = await_only if connection.dialect.is_async else None
        transaction = _ConnectionTransaction(connection, take_moments(wait), wait)
        _transactions[connection] = transaction
    return transaction


@event.listens_for(Engine, "before_cursor_execute")
def _before_statement(connection: Connection, cursor: Any, sql: str, *_: object) -> None:
    if connection.in_transaction():
        transaction = _transaction_of(connection)
        transaction.note_statement(sql, connection.dialect.name == "postgresql")
        if connection._is_autocommit_isolation() or sql.lstrip()[:6].lower() == "commit":
            transaction.is_lasting = True


@event.listens_for(Engine, "after_cursor_execute")
def _after_statement(connection: Connection, *_: object) -> None:
    if transaction := _transactions.get(connection):
        transaction.note_result()


@event.listens_for(Engine, "rollback")
@event.listens_for(Engine, "rollback_twophase")
def _end(connection: Connection, *_: object) -> None:
    if transaction := _transactions.pop(connection, None):
        due = transaction.deferred if transaction.is_lasting else []
        transaction.end()
        if due:
            # A rollback must not raise. The client keeps an invalidation that fails.
            with suppress(PannierError):
                send_after_commit(due, await_only if connection.dialect.is_async else None)


@event.listens_for(Session, "do_orm_execute")
def _before_query(query: Any) -> None:
    _state_of(query.session)


@event.listens_for(Session, "detached_to_persistent")
def _after_attach(session: Session, row: Any) -> None:
    if not inspect(row).expired:
        _state_of(session).adopt_row()


@event.listens_for(Session, "after_transaction_create")
def _after_create(session: Session, transaction: SessionTransaction) -> None:
    _state_of(session)


@event.listens_for(Session, "after_begin", insert=True)
def _after_begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    state = _state_of(session)
    state.wait = await_only if connection.dialect.is_async else state.wait
    state.enlist(_transaction_of(connection))


@event.listens_for(Session, "after_commit", insert=True)
def _after_commit(session: Session) -> None:
    if not session.in_nested_transaction():
        state = _state_of(session)
        state.has_committed = True
        state.send_unplaced()


@event.listens_for(Session, "after_transaction_end", insert=True)
def _after_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        state = _state_of(session)
        has_committed, state.has_committed = state.has_committed, False
        if has_committed:
            state.send_unplaced()  # An `after_commit` hook may have added some.
        else:
            state.failure = None  # Its caller has heard the database's error.
            state.reset()
        # Threads and tasks forget a closed session, until it is used again.
        state.has_ended = not session.identity_map


@around(RootTransaction, "commit")
def _commit(commit: Callable[..., None], root: RootTransaction) -> None:
    if not root.is_active or (transaction := _transactions.get(root.connection)) is None:
        return commit(root)
    try:
        with transaction.committing():
            commit(root)
    except PannierError as error:
        if transaction.is_open:
            raise  # It came from a listener, before the COMMIT.
        if committer := next((each for each in transaction.sessions if each.is_committing), None):
            committer.raise_at_end(error)
        elif (failures := _failures.get()) is not None:
            failures.append(error)
        else:
            raise
    finally:
        _end(root.connection)


@around(RootTransaction, "__exit__")
def _leave_block(leave: Callable[..., None], *args: Any) -> None:
    """Raises a failed invalidation after the block, which would try to roll its commit back."""
    failures: list[PannierError] = []
    token = _failures.set(failures)
    try:
        leave(*args)
    finally:
        _failures.reset(token)
    if failures:
        raise failures[0]


@around(Session, "__init__")
def _create(create: Callable[..., None], session: Session, *args: Any, **kwargs: Any) -> None:
    """A session concerns its maker, even if only child tasks run its statements."""
    create(session, *args, **kwargs)
    _state_of(session)


@around(Session, "get")
def _get(get: Callable[..., Any], session: Session, *args: Any, **kwargs: Any) -> Any:
    """No event tells of a row that comes from the identity map."""
    _state_of(session)
    return get(session, *args, **kwargs)
