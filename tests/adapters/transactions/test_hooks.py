"""The adapters leave alone a program that does not use them, and the libraries beside them."""

import subprocess
import sys
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy
from django.db import DatabaseError, connections, transaction
from django.test import TestCase

from pannier.django import PannierCache
from tests.adapters.transactions import neighbours
from tests.adapters.transactions.support import Django, elsewhere, rolled_back

UNKNOWN_READ = "SELECT now(), md5('a')"


@pytest.fixture
def statements(monkeypatch):
    """What reaches the driver, also past the framework."""
    seen, execute = [], psycopg.Cursor.execute

    def record(cursor, sql, *args, **kwargs):
        seen.append(sql)
        return execute(cursor, sql, *args, **kwargs)

    monkeypatch.setattr(psycopg.Cursor, "execute", record)
    return seen


def test_a_transaction_that_never_uses_the_cache_gets_no_query(app, statements):
    with app.transaction():
        app.price()
    statements.clear()
    with app.transaction():
        app.run("SELECT now()")
        app.run(UNKNOWN_READ)
        app.run("SELECT reprice(2)")
    assert statements == ["SELECT now()", UNKNOWN_READ, "SELECT reprice(2)"]


def test_postgres_is_asked_once_when_the_cache_is_used(app, shop, things, statements):
    with app.transaction():
        app.price()
        statements.clear()
        for _ in range(3):
            app.run(UNKNOWN_READ)
        assert things.set("a", 1).applied and things.get_or_load("b", lambda key: 1)
        assert len(statements) == 4
    assert shop.cached("a") == shop.cached("b") == 1


def test_a_loader_s_own_transaction_is_asked_before_it_ends(app, shop, things):
    def load(sql):
        with rolled_back(app.transaction()):
            app.run(sql)
        return 2

    things.get_or_load("a", lambda key: load("SELECT reprice(2)"))
    things.get_or_load("b", lambda key: load(UNKNOWN_READ))
    assert (shop.cached("a"), shop.cached("b")) == (None, 2)


def test_a_failed_transaction_is_not_asked_and_caches_nothing(app, shop, things, statements):
    with rolled_back(app.transaction()):
        app.run("SELECT reprice(2)")
        with pytest.raises((DatabaseError, sqlalchemy.exc.DBAPIError)):
            app.run("SELECT 1 / 0")
        assert (things.get_or_load("a", lambda key: 2), shop.cached()) == (2, None)
        assert statements[-1] == "SELECT 1 / 0"


def test_a_commit_that_postgres_turns_into_a_rollback_caches_nothing(django_app, shop, things):
    def load(key):
        with django_app.transaction():
            django_app.reprice(2)
            with suppress(DatabaseError):
                django_app.run("SELECT 1 / 0")
        return 2

    assert (things.get_or_load("a", load), shop.cached(), shop.price()) == (2, None, 1)


@pytest.mark.parametrize("is_rolled_back", [True, False])
def test_each_run_of_one_atomic_block_is_a_new_transaction(
    django_app, shop, things, is_rolled_back
):
    block = django_app.transaction()
    with rolled_back(block) if is_rolled_back else block:
        django_app.reprice(2)
    with block:
        assert things.get_or_load("a", django_app.price) == shop.cached() == shop.price()
    assert "commit" not in vars(connections[django_app.alias])


def test_the_application_s_execute_wrapper_may_be_open_as_django_connects(django_app, shop, things):
    def wrapper(execute, *args):
        return execute(*args)

    connection = connections[django_app.alias]
    with connection.execute_wrapper(wrapper):
        django_app.price()
    assert wrapper not in connection.execute_wrappers
    with rolled_back(django_app.transaction()):
        django_app.reprice(2)
        assert (things.get_or_load("a", django_app.price), shop.cached()) == (2, None)


def test_a_test_case_captures_only_the_application_s_hooks(django_app):
    alias = django_app.alias
    case = type("Case", (TestCase,), {"databases": frozenset({alias})})
    blocks = case._enter_atomics()
    with case.captureOnCommitCallbacks(using=alias) as hooks, django_app.transaction():
        django_app.reprice(2)
        transaction.on_commit(print, alias)
    case._rollback_atomics(blocks)
    assert hooks == [print]


def test_hooks_do_not_pile_up_on_a_connection_that_is_managed_by_hand(django_app):
    transaction.set_autocommit(False, django_app.alias)
    for price in (2, 3):
        django_app.reprice(price)
        transaction.commit(django_app.alias)
    assert connections[django_app.alias].run_on_commit == []


def test_django_s_cache_in_a_sqlalchemy_transaction_that_wrote(sqlalchemy_app, shop, sidecar):
    fragment = "template.cache.prices.1"
    with Django(shop.port), rolled_back(sqlalchemy_app.transaction()):
        cache = PannierCache(sidecar.address, {"OPTIONS": {"namespace": "things", "timeout": 30}})
        sqlalchemy_app.reprice(2)
        for key in ("status", fragment):
            assert cache.get(key) is None
            cache.set(key, 2)
        assert cache.get_or_set("copy", sqlalchemy_app.price) == 2
        assert elsewhere(cache.get_many, ["status", fragment, "copy"]) == {"status": 2}


PATCHED = """
import django.db.backends.postgresql.base, django.db.transaction, django.test, sqlalchemy.orm, sys

def methods():
    return {
        f"{owner.__name__}.{name}@{owner.__module__}": value
        for module in modules
        for owner in list(vars(module).values()) if issubclass(type(owner), type)
        for name, value in vars(owner).items() if type(value) is type(methods)
    }

modules = [each for name, each in sys.modules.items() if name.startswith(("django", "sqlalchemy"))]
before = methods()
import pannier.django, pannier.sqlalchemy
after = methods()
print(*sorted(name.split("@")[0] for name in after if after[name] is not before.get(name)))
"""


def test_only_the_methods_that_the_manual_names_are_wrapped():
    assert subprocess.check_output([sys.executable, "-c", PATCHED], text=True).split() == [
        "CursorDebugWrapper.debug_sql",
        "CursorWrapper.__getattr__",
        "CursorWrapper.callproc",
        "RootTransaction.__exit__",
        "RootTransaction.commit",
        "Session.__init__",
        "Session.get",
    ]


@pytest.mark.parametrize("order", neighbours.orders(), ids="-".join)
def test_beside_cachalot_and_the_debug_toolbar(sidecar, shop, order):
    neighbours.run(sidecar, shop, order)
