"""What the client knows of database transactions. `pannier.django` and `.sqlalchemy` tell it.

A value that is read inside a transaction can be wrong for other callers in two ways:

1. The transaction has written, so the value may never be committed. It stays with its caller.
2. The transaction sees the database as it was when it began. The value goes to the sidecar with
   that moment, and is refused if its key has changed since.

A transaction concerns the threads and tasks that have used it, and their children. It also
concerns any load during which it is used, wherever it began.

A statement's text cannot tell whether a function that it calls writes. Postgres can, and is asked
only when the cache needs the answer. Until it has answered, the transaction counts as written.
"""

import itertools
import logging
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from threading import get_ident
from time import monotonic
from typing import Any

from pannier.commits import Deferred, send_after_commit, send_after_unanswered_commit, was_refused
from pannier.link import BEFORE_EVERYTHING, Moments, Wait
from pannier.statements import Effect, effect_of

log = logging.getLogger("pannier")

# The transactions of this thread or task. Only their connections keep them alive.
joined: "ContextVar[tuple[weakref.ref[Transaction], ...]]" = ContextVar("joined", default=())
_recording: "ContextVar[tuple[View, ...]]" = ContextVar("recording", default=())
# Orders the beginnings of transactions and views.
_serials = itertools.count()
# libpq's states of a connection that can run no query: it is busy, or its transaction has failed.
_ACTIVE, _IN_ERROR = 1, 3


class Transaction:
    def __init__(self, moments: Moments | None, wait: Wait | None = None) -> None:
        self.moments = moments
        """Taken before its first statement, and so before its snapshot. None: it reads nothing."""
        self.began_at = monotonic()
        self.serial = next(_serials)
        self.has_ended = False
        self.deferred: list[Deferred] = []
        self._wait = wait
        self._has_written = False
        self._has_undone_writes = False
        self._calling_thread: int | None = None
        """The thread that called a function about which Postgres has not been asked."""
        self._marked: set[tuple[str, str | None]] = set()

    @property
    def is_open(self) -> bool:
        return not self.has_ended

    @property
    def is_dirty(self) -> bool:
        """Whether what it read may not have been committed. That stays so after a rollback."""
        return self.is_surely_dirty or self._calling_thread is not None

    @property
    def is_surely_dirty(self) -> bool:
        """Like `is_dirty`, without the calls about which Postgres cannot be asked from here."""
        if self._calling_thread == get_ident() and self._wait is None:
            self._ask_postgres()
        return self._has_written or self._has_undone_writes

    def sources(self) -> Iterable["Transaction"]:
        """The transactions whose reads can be reached through this one now."""
        return (self,) if self.is_open else ()

    def join(self) -> None:
        """Notes that the current thread or task uses it."""
        refs, own = joined.get(), weakref.ref(self)
        if own not in refs:
            joined.set((*(ref for ref in refs if (other := ref()) and other.is_open), own))
        for view in _recording.get():
            view.add(self)

    def note_statement(self, sql: object, is_postgres: bool) -> None:
        """Call it before the statement runs."""
        self.join()
        if isinstance(sql, str) and sql[:8].lower() == "rollback":
            self.note_rollback()
        if not self._has_written:
            effect = effect_of(sql) if isinstance(sql, str) else Effect.CALLS
            if effect is Effect.WRITES:
                self.note_write()
            elif effect is Effect.CALLS and is_postgres:
                self._calling_thread = get_ident()

    def note_result(self) -> None:
        """Call it after a statement. A loader's transaction may be over before the load is."""
        if self._calling_thread and any(view._is_recording for view in _recording.get()):
            self._ask_postgres()

    def note_write(self) -> None:
        self.join()
        self._has_written, self._calling_thread = True, None

    def note_rollback(self) -> None:
        """Notes that some of its statements were undone."""
        self._has_undone_writes |= self._has_written or self._calling_thread is not None

    def driver_connection(self) -> Any:
        """The DB-API connection on which it runs, or None if that is gone."""
        return None

    def _ask_postgres(self) -> None:
        """Finds out whether its calls wrote. Postgres gives a transaction an id when it writes."""
        if not self.is_open or (connection := self.driver_connection()) is None:
            return
        info = getattr(connection, "info", None)
        if getattr(info, "transaction_status", None) in (_ACTIVE, _IN_ERROR):
            return
        try:
            with closing(connection.cursor()) as cursor:
                cursor.execute("SELECT 1 WHERE txid_current_if_assigned() IS NOT NULL")
                self._has_written = cursor.fetchone() is not None
        except Exception:
            # The application hears of a broken connection from its own next statement.
            log.warning("cannot tell whether a transaction wrote; it caches nothing", exc_info=True)
            self._has_written = True
        self._has_undone_writes &= self._has_written
        self._calling_thread = None

    def defer(self, deferred: Deferred) -> None:
        """Marks keys as changed by this transaction, which invalidates them when it commits."""
        self.note_write()
        self.deferred.append(deferred)
        name = deferred.namespace.name
        self._marked.update((name, key) for key in deferred.keys)
        if deferred.tags or deferred.all:
            # Only the sidecar knows all the tags of a cached value.
            self._marked.add((name, None))

    def has_marked(self, namespace: str, key: str) -> bool:
        return (namespace, key) in self._marked or (namespace, None) in self._marked

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Goes around the COMMIT itself, so that invalidations come before any commit hook."""
        try:
            yield
        except BaseException as error:
            if not was_refused(error):
                send_after_unanswered_commit(self.deferred, self._wait)
            raise
        self.note_commit()

    def note_commit(self) -> None:
        """Ends it, and sends its invalidations."""
        due, self._has_written, self._calling_thread = self.deferred, False, None
        self.end()
        send_after_commit(due, self._wait)

    def end(self) -> None:
        self.has_ended = True
        self.deferred, self._marked = [], set()


class View:
    """The transactions through which a value may have been read."""

    def __init__(self) -> None:
        self._serial = next(_serials)
        self._transactions: set[Transaction] = set()
        self._is_recording = False
        self._add_joined()

    @property
    def is_dirty(self) -> bool:
        return any(transaction.is_dirty for transaction in list(self._transactions))

    @property
    def is_surely_dirty(self) -> bool:
        """If only `is_dirty` holds, a loader's statement may still show that nothing wrote."""
        return any(transaction.is_surely_dirty for transaction in list(self._transactions))

    def as_of(self, address: str) -> int:
        """The oldest moment, or 0 if no transaction is older than this view."""
        return min(
            (
                transaction.moments.get(address, BEFORE_EVERYTHING)
                for transaction in list(self._transactions)
                if transaction.moments is not None and transaction.serial < self._serial
            ),
            default=0,
        )

    def age(self) -> float:
        """The seconds since the oldest of the transactions began."""
        now = monotonic()
        return now - min((each.began_at for each in list(self._transactions)), default=now)

    def defer(self, deferred: Deferred) -> None:
        for transaction in self._transactions:
            if transaction.is_open and transaction.is_dirty:
                transaction.defer(deferred)

    def add(self, transaction: Transaction) -> None:
        if self._is_recording:
            self._transactions.update(transaction.sources())

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Adds the transactions that are used meanwhile, here and in child tasks."""
        self._is_recording = True
        _recording.set((*(view for view in _recording.get() if view._is_recording), self))
        try:
            yield
        finally:
            self._is_recording = False
            self._add_joined()

    def _add_joined(self) -> None:
        for transaction in _joined_transactions():
            self._transactions.update(transaction.sources())


def marked_among(namespace: str, keys: Iterable[str]) -> list[str]:
    """The keys whose cached values are old to this thread or task, until it commits."""
    marking = [each for each in _joined_transactions() if each.deferred and each.is_open]
    if not marking:
        return []
    return [key for key in keys if any(each.has_marked(namespace, key) for each in marking)]


def _joined_transactions() -> list[Transaction]:
    return [transaction for ref in joined.get() if (transaction := ref())]
