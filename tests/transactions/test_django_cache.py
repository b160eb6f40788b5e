"""PannierCache inside Django's transactions."""

import subprocess
import sys
from contextlib import nullcontext, suppress

import pytest
from asgiref.sync import async_to_sync
from django.core.signals import request_finished
from django.db import DatabaseError, IntegrityError, connections, transaction
from django.test import TestCase
from psycopg.sql import SQL

from pannier.django import PannierCache
from tests.transactions.support import Django, elsewhere, rolled_back


@pytest.fixture
def app(django_app):
    return django_app


@pytest.fixture
def cache(app, sidecar):
    cache = PannierCache(sidecar.address, {"OPTIONS": {"namespace": "things", "timeout": 30}})
    cache.clear()
    return cache


def get_query_set(cache, load):
    if (value := cache.get("a")) is None:
        cache.set("a", value := load())
    return value


def async_get_query_set(cache, load):
    if (value := async_to_sync(cache.aget)("a")) is None:
        async_to_sync(cache.aset)("a", value := load())
    return value


@pytest.fixture(
    params=[get_query_set, async_get_query_set, lambda cache, load: cache.get_or_set("a", load)],
    ids=["set", "aset", "get_or_set"],
)
def read(request, cache, app):
    return lambda load=app.price: request.param(cache, load)


@pytest.fixture
def cached(cache):
    return lambda: elsewhere(cache.get, "a")


def test_a_copy_waits_for_the_commit_but_its_caller_sees_it(app, cache, read, cached):
    with app.transaction():
        app.reprice(2)
        assert read() == cache.get("a") == cache.get_many("a")["a"] == read(pytest.fail) == 2
        assert cached() is None
    assert cached() == 2


def test_a_copy_is_cached_at_once_by_a_transaction_that_only_reads(app, read, cached):
    with app.transaction():
        assert app.price() == read() == cached() == 1


def test_a_loader_that_writes_is_cached_at_the_commit(app, read, cached):
    with app.transaction():
        assert read(lambda: app.reprice(2) or app.price()) == 2
        assert cached() is None
    assert cached() == 2


def test_a_copy_goes_with_its_rollback(app, cache, read, cached):
    with rolled_back(app.transaction()):
        app.reprice(2)
        assert read() == 2
        cache.set("a", 3)
    assert cached() is cache.get("a") is None


def test_a_copy_goes_with_its_savepoint(app, cache, read, cached):
    with app.transaction():
        with rolled_back(app.savepoint()):
            app.reprice(2)
            assert read() == 2
        assert cache.get("a") is None
    assert cached() is None


def test_a_copy_goes_with_a_commit_that_fails(app, read, cached):
    with pytest.raises(IntegrityError), app.transaction():
        app.run("UPDATE prices SET price = 2, code = 1")
        assert read() == 2
    with app.transaction():
        app.reprice(2)
        assert read() == 2
        with suppress(DatabaseError):
            app.run("SELECT 1 / 0")
    assert (app.price(), cached()) == (1, None)


def test_a_copy_from_a_transaction_that_has_been_rolled_back(app, read, cached):
    seen = []

    def load():
        with rolled_back(app.transaction()):
            app.reprice(2)
            seen.append(app.price())
        return seen[0]

    assert (read(load), cached()) == (2, None)


@pytest.mark.parametrize("sets_inside", [True, False])
def test_a_copy_that_a_rollback_drops_takes_no_original_with_it(app, cache, cached, sets_inside):
    assert cache.get("a") is None
    with rolled_back(app.transaction()):
        app.reprice(2)
        if sets_inside:
            cache.set("a", 2)
        elsewhere(cache.add, "a", 7)
    if not sets_inside:
        cache.set("a", 2)
    assert cached() == 7


def test_a_copy_from_an_old_snapshot(app, shop, cache, read, cached):
    with app.transaction():
        app.price()
        shop.reprice(2)
        elsewhere(cache.delete, "a")
        assert read() == 1
    assert cached() is None


def test_a_copy_waits_for_each_database(app, read, cached, tmp_path):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db"}
    sqlite = Django(None, "sqlite", **database)
    with sqlite, rolled_back(app.transaction()), sqlite.transaction():
        sqlite.run("CREATE TABLE prices (price int)")
        app.reprice(2)
        assert read() == 2
    assert cached() is None


@pytest.mark.parametrize("is_atomic", [True, False])
def test_a_writer_that_missed_leaves_no_reader_s_old_value(app, cache, cached, is_atomic):
    with app.transaction() if is_atomic else nullcontext():
        assert cache.get("a") is None
        elsewhere(get_query_set, cache, lambda: 1)
        app.reprice(2)
        cache.set("a", 2)
    assert cached() != 1


WRITES = {
    "text": lambda cursor: cursor.execute("UPDATE prices SET price = 2"),
    "composed": lambda cursor: cursor.execute(SQL("UPDATE prices SET price = 2")),
    "procedure": lambda cursor: cursor.callproc("reprice", [2]),
    "copy": lambda cursor: cursor.copy("COPY prices FROM STDIN"),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("writes_first", [True, False])
def test_any_write_of_a_request_makes_it_a_writer(app, cache, cached, write, writes_first):
    request_finished.send(None)
    with connections[app.alias].cursor() as cursor:
        steps = [lambda: cache.get("a"), lambda: write(cursor)]
        for step in steps[::-1] if writes_first else steps:
            step()
    elsewhere(get_query_set, cache, lambda: 1)
    cache.set("a", 2)
    assert cached() is None

    request_finished.send(None)
    assert cache.get("a") is None
    elsewhere(get_query_set, cache, lambda: 3)
    cache.set("a", 2)
    assert cached() == 3


@pytest.mark.parametrize("sets_first", [True, False])
def test_a_writer_whose_copy_is_dropped_leaves_no_old_value(app, cache, cached, sets_first):
    def roll_back_part():
        with rolled_back(app.savepoint()):
            app.reprice(3)

    steps = [roll_back_part, lambda: cache.set("a", 2)]
    with app.transaction():
        assert cache.get("a") is None
        app.reprice(2)
        for step in steps[::-1] if sets_first else steps:
            step()
        elsewhere(get_query_set, cache, lambda: 1)
    assert cached() is None


def test_the_truth_itself_waits_for_no_commit(app, cache, cached):
    with rolled_back(app.transaction()):
        app.reprice(2)
        assert "a" not in cache and cache.add("a", {})
        cache.set("a", {"user": 1})
        assert cached() == {"user": 1}
    assert cached() == {"user": 1}


def test_a_waiting_copy_answers_every_call(app, cache, cached):
    with app.transaction():
        app.reprice(2)
        cache.get_or_set("b", 0)
        assert cache.touch("b") and not cache.add("b", 1) and cache.delete("b")
        assert cache.get_or_set("c", 1) and cache.clear() is None and "c" not in cache
        assert (cache.get_or_set("a", 0), cache.incr("a"), cached()) == (0, 1, 1)
    assert cache.get_many("abc") == {"a": 1}


@pytest.mark.parametrize("deletes_first", [True, False])
def test_a_delete_is_repeated_at_the_commit(app, cache, cached, deletes_first):
    steps = [lambda: app.reprice(2), lambda: cache.delete("a")]
    with app.transaction():
        for step in steps[::-1] if deletes_first else steps:
            step()
        assert elsewhere(get_query_set, cache, lambda: 1) == cached() == 1
    assert cached() is None


def test_a_delete_is_not_repeated_over_a_later_set_or_another_s_lock(app, cache, cached):
    with app.transaction():
        app.reprice(2)
        cache.delete("b")
        cache.set("b", 2)
        assert cache.add("a", "mine") and cache.delete("a")
        assert elsewhere(cache.add, "a", "theirs")
    assert cache.get_many("ab") == {"a": "theirs", "b": 2}


def test_a_transaction_that_is_managed_by_hand(app, cache, cached):
    transaction.set_autocommit(False, app.alias)
    app.reprice(2)
    cache.delete("b")
    get_query_set(cache, app.price)
    transaction.commit(app.alias)
    assert cached() == 2
    elsewhere(cache.set, "b", 1)
    app.reprice(3)
    transaction.commit(app.alias)
    assert cache.get("b") == 1


def test_a_block_in_a_test_case_caches_as_it_would_in_a_site(app, cache, cached):
    class Case(TestCase):
        databases = frozenset({app.alias})

    atomics = Case._enter_atomics()
    with app.transaction():
        app.reprice(2)
        get_query_set(cache, app.price)
    Case._rollback_atomics(atomics)
    assert cached() == 2


FIRST_USE = """
import django, django.conf, sys
from django.core.cache import cache
from django.db import connection, transaction
django.conf.settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHES={"default": {"BACKEND": "pannier.django.PannierCache", "LOCATION": sys.argv[1],
                        "OPTIONS": {"namespace": "things"}}},
)
with transaction.atomic():
    connection.cursor().execute("CREATE TABLE prices (price int)")
    cache.get_or_set("a", 2)
    transaction.set_rollback(sys.argv[2] == "rollback")
"""


@pytest.mark.parametrize(("end", "expected"), [("rollback", None), ("commit", 2)])
def test_the_backend_may_be_imported_in_the_middle_of_one(sidecar, cached, end, expected):
    subprocess.run([sys.executable, "-c", FIRST_USE, sidecar.address, end], check=True)
    assert cached() == expected
