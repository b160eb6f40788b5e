import asyncio

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections, transaction
from django.test import TestCase

import pannier
from tests.adapters.transactions.support import Django, elsewhere, rolled_back


@pytest.fixture
def app(django_app):
    return django_app


@pytest.fixture
def sqlite(tmp_path):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"}
    with Django(None, "sqlite", **database) as app:
        app.run("PRAGMA journal_mode = WAL")
        app.run("CREATE TABLE prices AS SELECT 'a' AS sku, 1 AS price")
        yield app


def test_sqlite_s_snapshot_does_not_restore_the_old_value(sqlite, things):
    with sqlite.transaction():
        sqlite.price()
        elsewhere(lambda: (sqlite.reprice(2), sqlite.disconnect()))
        things.invalidate("a")
        assert things.get_or_load("a", sqlite.price) == 1
    assert things.get_or_load("a", sqlite.price) == 2


def test_each_database_invalidates_at_its_own_commit(app, sqlite, shop, things):
    shop.warm("a")
    shop.warm("b")
    with rolled_back(app.transaction()):
        app.reprice(2)
        app.invalidate_on_commit(things, "a")
        with sqlite.transaction():
            sqlite.invalidate_on_commit(things, "b")
        assert things.get_or_load("c", lambda key: app.price()) == 2
    assert [shop.cached(key) for key in "abc"] == [1, None, None]


def test_a_savepoint_takes_its_invalidations_with_it(app, shop, things):
    shop.warm()
    with app.transaction(), rolled_back(app.savepoint()):
        app.invalidate_on_commit(things, "a")
    assert shop.cached() == 1


def test_a_transaction_that_is_managed_by_hand(app, shop, things):
    transaction.set_autocommit(False, app.alias)
    app.reprice(2)
    assert (things.get_or_load("a", app.price), shop.cached()) == (2, None)
    transaction.rollback(app.alias)
    assert things.get_or_load("a", app.price) == shop.cached() == 1
    with app.transaction():
        app.invalidate_on_commit(things, "a")
    transaction.commit(app.alias)
    assert shop.cached() is None


@pytest.mark.parametrize("is_debug", [False, True])
def test_copy_and_procedures_count_as_writes(app, shop, things, is_debug):
    connections[app.alias].force_debug_cursor = is_debug

    def copy(cursor):
        with cursor.copy("COPY prices (sku, price) FROM STDIN") as rows:
            rows.write_row(["c", 2])

    for write in (copy, lambda cursor: cursor.callproc("reprice", [2])):
        with rolled_back(app.transaction()), connections[app.alias].cursor() as cursor:
            write(cursor)
            most = things.get_or_load("a", lambda key: app.run("SELECT max(price) FROM prices"))
        assert (most, shop.cached()) == (2, None)


def test_a_connection_that_closes_in_a_block_ends_its_transaction(app, shop, things):
    with app.transaction():
        app.reprice(2)
        connections[app.alias].close()
    assert things.get_or_load("a", shop.price) == shop.cached() == 1


def test_a_test_case_caches_as_the_site_does(app, shop, things):
    class Case(TestCase):
        databases = frozenset({app.alias})

    blocks = Case._enter_atomics()
    try:
        app.reprice(2)
        assert things.get_or_load("a", app.price) == shop.cached() == 2
        with Case.captureOnCommitCallbacks(using=app.alias, execute=True), app.transaction():
            app.reprice(3)
            app.invalidate_on_commit(things, "a")
        assert things.get_or_load("a", app.price) == shop.cached() == 3
    finally:
        Case._rollback_atomics(blocks)


def test_async_views(app, shop, things, client):
    """Async code reaches the connection, and its transaction, in another thread."""
    awaited_client = pannier.AsyncClient(client.address, timeout=30)
    awaited = awaited_client.namespace("things", things.codec)

    @async_to_sync
    async def view(key):
        load = sync_to_async(lambda key: app.price())
        async with awaited_client:
            return await asyncio.create_task(awaited.get_or_load(key, load))

    with rolled_back(app.transaction()):
        app.reprice(2)
        assert (view("a"), shop.cached()) == (2, None)
    with app.transaction():
        app.price()
        shop.reprice(3)
        assert (view("a"), view("b")) == (1, 1)
    assert (shop.cached("a"), shop.cached("b")) == (None, 1)
    with app.transaction():
        app.reprice(4)
        async_to_sync(awaited.set)("a", 4)
        shop.warm()
    assert shop.cached() is None
