"""Follows Django's transactions.

An execute wrapper sees each statement. A transaction's first statement adds a commit hook, which
Django runs at a commit and drops at a rollback. Only what has no hook is wrapped:

- One connection's `commit`, once a transaction has work for it or is managed by hand. No hook
  runs when a COMMIT gets no answer, or after `transaction.commit()`.
- The cursor's `callproc` and bulk methods, which bypass execute wrappers.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet, ref

from django.conf import settings
from django.core.signals import request_started
from django.db import connections
from django.db import transaction as django_transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.backends.utils import CursorDebugWrapper, CursorWrapper
from django.dispatch import receiver

from pannier.client import Namespace
from pannier.commits import Deferred, send_after_commit
from pannier.link import take_moments
from pannier.transactions import Transaction, joined
from pannier.wrapping import around

# The drivers' own ways to write, which Django's cursor hands through.
_BULK_METHODS = frozenset({"copy", "copy_from", "copy_expert", "executescript"})

# Each connection's latest transaction, which may be over.
_transactions: "WeakKeyDictionary[BaseDatabaseWrapper, DjangoTransaction]" = WeakKeyDictionary()
# Django imports a cache backend on its first use. These were in a transaction from before that.
_followed_late: WeakSet[BaseDatabaseWrapper] = WeakSet()


class Pending(Protocol):
    """What the cache backend has left to do to a key when a transaction commits."""

    def undo(self) -> None:
        """Some of the transaction's writes were rolled back."""

    def send(self) -> None: ...


class DjangoTransaction(Transaction):
    def __init__(self, connection: Any) -> None:
        super().__init__(take_moments(None))
        self.pending: dict[tuple[str, str], Pending] = {}
        self._connection = ref(connection)
        # A TestCase commits nothing, and its tests may count the hooks.
        self.test_block = _outermost_block(connection) if _is_in_test_case(connection) else None
        if self.test_block is None:
            # `on_commit` would tie the hook to a savepoint, and put it behind the application's.
            connection.run_on_commit.insert(0, (set(), self._after_commit, False))
            if not (connection.in_atomic_block and connection.commit_on_exit):
                self.watch_commit()

    @property
    def is_open(self) -> bool:
        connection = self._connection()
        if self.has_ended or connection is None or not _is_in_transaction(connection):
            return False
        if self.test_block is not None:
            return self.test_block is _outermost_block(connection)
        # Closing drops the hooks, while the block and what it has read go on.
        return connection.closed_in_transaction or any(
            hook == self._after_commit for _, hook, _ in connection.run_on_commit
        )

    def driver_connection(self) -> Any:
        connection = self._connection()
        return connection.connection if connection and not connection.needs_rollback else None

    def note_rollback(self) -> None:
        super().note_rollback()
        for pending in self._due():
            pending.undo()

    def defer(self, deferred: Deferred) -> None:
        super().defer(deferred)
        self.watch_commit()

    def watch_commit(self) -> None:
        """Wraps its connection's `commit`, and leaves the class and other connections alone."""
        connection = self._connection()
        if connection is None or self.test_block is not None:
            return
        earlier = vars(connection).get("commit")
        if getattr(earlier, "func", None) is not _commit:
            connection.commit = partial(_commit, connection, earlier)

    def commit(self, commit: Callable[[], None], hooks: list[Any]) -> None:
        """Runs the COMMIT, and then what was waiting for it."""
        kept = {id(hook) for _, hook, _ in hooks}
        self.deferred = [
            each for each in self.deferred if id(each) in kept or not isinstance(each, _Hook)
        ]
        due = self._due()
        try:
            with self.committing():
                commit()
        finally:
            if self.has_ended:
                # A connection that is managed by hand may never run its hooks.
                hooks[:] = [entry for entry in hooks if entry[1] != self._after_commit]
            else:
                self.note_rollback()
            for pending in due:
                pending.send()

    def end_test_block(self) -> None:
        """Stands in for a commit, but leaves `invalidate_on_commit` to the test's capture."""
        due, self.deferred = self._due(), []
        self.note_commit()
        for pending in due:
            pending.send()

    def _due(self) -> list[Pending]:
        return list(self.pending.values()) if self.pending and self.is_dirty else []

    def _after_commit(self) -> None:
        # `captureOnCommitCallbacks` runs hooks with no commit.
        if not self.is_open:
            self.note_commit()


def open_transactions() -> list[DjangoTransaction]:
    """Those of this thread or task, also if they have run no statement yet."""
    for connection in connections.all(initialized_only=True):
        if transaction := _transaction_of(connection):
            transaction.join()
    return joined_transactions()


def joined_transactions() -> list[DjangoTransaction]:
    """Those that this thread or task has used, ready to take what is `pending`."""
    transactions = [
        transaction
        for each in joined.get()
        if isinstance(transaction := each(), DjangoTransaction) and transaction.is_open
    ]
    for transaction in transactions:
        transaction.watch_commit()
    return transactions


def invalidate_on_commit(
    namespace: Namespace[Any],
    *keys: str | Iterable[str],
    tags: Iterable[str] = (),
    all: bool = False,
    wait_for_fleet: bool = False,
    using: str | None = None,
) -> None:
    """Runs after the outermost `atomic` block commits, which raises if this fails."""
    hook = _Hook(namespace, keys, tags, all, wait_for_fleet)
    if hook.is_async:
        raise TypeError("Django awaits no commit hook: pass a namespace of pannier.Client")
    connection = django_transaction.get_connection(using)
    connection.on_commit(hook)
    if transaction := _transaction_of(connection):
        transaction.defer(hook)


class _Hook(Deferred):
    """It is also a commit hook, so Django drops it with its savepoint and tests can capture it."""

    _is_sent = False

    def __call__(self) -> None:
        if not self._is_sent:
            send_after_commit([self], None)

    async def send(self) -> None:
        self._is_sent = True
        await super().send()


def _transaction_of(connection: BaseDatabaseWrapper) -> DjangoTransaction | None:
    """The transaction that a connection is in. It is noted the first time that it is seen."""
    _follow(connection)
    if transaction := _transactions.get(connection):
        if transaction.is_open:
            return transaction
        _transactions.pop(connection).end()
    if not _is_in_transaction(connection):
        return None
    transaction = _transactions[connection] = DjangoTransaction(connection)
    if connection in _followed_late:
        _followed_late.remove(connection)
        transaction.note_write()
        # Above Django's default level, it may also read from a snapshot of unknown age.
        if "isolation_level" in connection.settings_dict["OPTIONS"]:
            transaction.moments = {}
    return transaction


def _is_in_transaction(connection: Any) -> bool:
    """The blocks that TestCase puts around a test do not count, so a test caches as a site does."""
    if blocks := connection.atomic_blocks[-1:]:
        return not blocks[0]._from_testcase
    return connection.connection is not None and not connection.autocommit


def _is_in_test_case(connection: Any) -> bool:
    return any(block._from_testcase for block in connection.atomic_blocks)


def _outermost_block(connection: Any) -> object:
    return next((block for block in connection.atomic_blocks if not block._from_testcase), None)


def _follow(connection: BaseDatabaseWrapper) -> None:
    if _execute not in connection.execute_wrappers:
        # The application's `execute_wrapper` block may be open, and will remove the last one.
        connection.execute_wrappers.insert(0, _execute)
        if _is_in_transaction(connection):
            _followed_late.add(connection)


@receiver(connection_created)
def _follow_new_connection(connection: BaseDatabaseWrapper, **_: object) -> None:
    _follow(connection)
    _followed_late.discard(connection)


@receiver(request_started)
def _follow_older_connections(**_: object) -> None:
    """Follows the connections that this thread made before this module was imported."""
    for connection in connections.all(initialized_only=True):
        _follow(connection)


def _execute(
    execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    connection = context["connection"]
    latest = _transactions.get(connection)
    # In a TestCase, a block ends by releasing its savepoint, unless it has rolled back.
    if latest and latest.test_block and not latest.is_open and str(sql).startswith("RELEASE"):
        latest.end_test_block()
    if (transaction := _transaction_of(connection)) is None:
        return execute(sql, params, many, context)
    transaction.note_statement(sql, connection.vendor == "postgresql")
    try:
        result = execute(sql, params, many, context)
    except BaseException:
        # After an error, Postgres answers a COMMIT by rolling back.
        transaction.note_rollback()
        raise
    transaction.note_result()
    return result


def _commit(connection: Any, earlier: Callable[[], None] | None) -> None:
    # The class's method is looked up now, since another library may have patched it meanwhile.
    commit = earlier or partial(type(connection).commit, connection)
    transaction = _transactions.get(connection)
    # Django refuses to commit inside an atomic block.
    if transaction and transaction.is_open and not connection.in_atomic_block:
        transaction.commit(commit, connection.run_on_commit)
    else:
        commit()


def _note_write(connection: BaseDatabaseWrapper) -> None:
    if transaction := _transaction_of(connection):
        transaction.note_write()


@around(CursorWrapper, "callproc")
def _callproc(callproc: Callable[..., Any], cursor: Any, *args: Any, **kwargs: Any) -> Any:
    _note_write(cursor.db)
    return callproc(cursor, *args, **kwargs)


@around(CursorWrapper, "__getattr__")
def _hand_through(get_attribute: Callable[..., Any], cursor: Any, name: str) -> Any:
    if name in _BULK_METHODS:
        _note_write(cursor.db)
    return get_attribute(cursor, name)


@around(CursorDebugWrapper, "debug_sql")
def _log(log: Callable[..., Any], cursor: Any, sql: Any = None, *args: Any, **kwargs: Any) -> Any:
    """With DEBUG on, COPY has a method of its own, and passes only through here."""
    # A block that has just ended is left for the execute wrapper, which comes after this.
    if _is_in_transaction(cursor.db) and (transaction := _transaction_of(cursor.db)):
        transaction.note_statement(sql, cursor.db.vendor == "postgresql")
    return log(cursor, sql, *args, **kwargs)


if settings.configured:
    _follow_older_connections()
