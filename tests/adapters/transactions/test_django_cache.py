"""PannierCache inside Django's transactions."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.core.cache.utils import make_template_fragment_key
from django.db import DatabaseError, IntegrityError, transaction
from django.test import TestCase

from pannier.django import PannierCache, misses, store
from tests.adapters.transactions.support import Django, elsewhere, rolled_back
from tests.support.waiting import eventually

# What Django sets under this after a miss is a copy.
KEY = make_template_fragment_key("price")


@pytest.fixture
def app(django_app):
    return django_app


@pytest.fixture
def cache(app, sidecar):
    cache = PannierCache(sidecar.address, {"OPTIONS": {"namespace": "things", "timeout": 30}})
    cache.clear()
    yield cache
    cache.close()


def get_query_set(cache, load):
    if (value := cache.get(KEY)) is None:
        cache.set(KEY, value := load())
    return value


def async_get_query_set(cache, load):
    if (value := async_to_sync(cache.aget)(KEY)) is None:
        async_to_sync(cache.aset)(KEY, value := load())
    return value


@pytest.fixture(
    params=[get_query_set, async_get_query_set, lambda cache, load: cache.get_or_set(KEY, load)],
    ids=["set", "aset", "get_or_set"],
)
def read(request, cache, app):
    return lambda load=app.price: request.param(cache, load)


@pytest.fixture
def cached(cache):
    return lambda: elsewhere(cache.get, KEY)


def test_a_copy_that_takes_over_a_minute_is_still_a_copy(app, cache, cached, monkeypatch):
    monkeypatch.setattr(misses, "LIFETIME_SECONDS", 0)
    monkeypatch.setattr(store, "LIFETIME_SECONDS", 0)
    assert cache.get(KEY) is None
    elsewhere(cache.clear)
    cache.set(KEY, "old")
    assert cached() is None
    assert cache.get(KEY) is None
    with rolled_back(app.transaction()):
        app.reprice(2)
        cache.set(KEY, "rolled back")
    assert cached() is None
    assert get_query_set(cache, lambda: "slow") == cached() == "slow"


def test_counting_in_a_held_copy_does_not_undo_a_delete(app, cache, cached):
    with app.transaction():
        app.reprice(2)
        cache.get_or_set(KEY, 5)
        elsewhere(cache.delete, KEY)
        with pytest.raises(ValueError, match="not found"):
            cache.incr(KEY)
    assert cached() is None


def test_a_copy_waits_for_the_commit_but_its_caller_sees_it(app, cache, read, cached):
    with app.transaction():
        app.reprice(2)
        assert read() == cache.get(KEY) == cache.get_many([KEY])[KEY] == read(pytest.fail) == 2
        assert cached() is None
    assert cached() == 2


def test_a_copy_that_waits_for_the_commit_still_expires(app, cache, read, cached, monkeypatch):
    with app.transaction():
        app.reprice(2)
        assert read() == 2
        later = store.monotonic() + cache.default_timeout
        monkeypatch.setattr(store, "monotonic", lambda: later)
        assert cache.get_many([KEY]) == {}
    assert cached() is None


def test_a_copy_s_timeout_runs_while_it_waits(app, cache, cached, monkeypatch):
    with app.transaction():
        app.reprice(2)
        assert cache.get_or_set(KEY, app.price, 3600) == 2
        later = store.monotonic() + 3599.5
        monkeypatch.setattr(store, "monotonic", lambda: later)
    asyncio.run(eventually(lambda: cached() is None))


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
    assert cached() is cache.get(KEY) is None


def test_a_copy_goes_with_its_savepoint(app, cache, read, cached):
    with app.transaction():
        with rolled_back(app.savepoint()):
            app.reprice(2)
            assert read() == 2
        assert cache.get(KEY) is None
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
    assert cache.get(KEY) is None
    with rolled_back(app.transaction()):
        app.reprice(2)
        if sets_inside:
            cache.set(KEY, 2)
        elsewhere(cache.add, KEY, 7)
    if not sets_inside:
        cache.set(KEY, 2)
    assert cached() == 7


def test_a_copy_from_an_old_snapshot(app, shop, cache, read, cached):
    with app.transaction():
        app.price()
        shop.reprice(2)
        elsewhere(cache.delete, KEY)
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


def test_a_writer_s_copy_leaves_no_reader_s_old_one(app, cache, cached):
    with app.transaction():
        assert cache.get(KEY) is None
        elsewhere(get_query_set, cache, lambda: 1)
        app.reprice(2)
        cache.set(KEY, 2)
    assert cached() != 1


@pytest.mark.parametrize("sets_first", [True, False])
def test_a_writer_whose_copy_is_dropped_leaves_no_old_value(app, cache, cached, sets_first):
    def roll_back_part():
        with rolled_back(app.savepoint()):
            app.reprice(3)

    steps = [roll_back_part, lambda: cache.set(KEY, 2)]
    with app.transaction():
        assert cache.get(KEY) is None
        app.reprice(2)
        for step in steps[::-1] if sets_first else steps:
            step()
        elsewhere(get_query_set, cache, lambda: 1)
    assert cached() is None


@pytest.mark.parametrize("end", ["request", "time", "set"])
def test_a_miss_that_is_over_adds_no_query(app, shop, cache, end, monkeypatch):
    """During a load, Postgres is asked whether each call of an unknown function wrote."""
    if end == "time":
        monkeypatch.setattr(store, "LIFETIME_SECONDS", 0)
    with rolled_back(app.transaction()):
        app.reprice(2)
        assert cache.get(KEY) is None
        if end == "set":
            cache.set(KEY, 2)
    if end == "request":
        cache.close()
    with app.transaction():
        app.run("SELECT reprice(3)")
        last = "SELECT query FROM pg_stat_activity WHERE pid = %s"
        pid = app.driver_connection().info.backend_pid
        assert shop.connection.execute(last, [pid]).fetchone() == ("SELECT reprice(3)",)


def test_a_count_survives_every_rollback(app, cache):
    """DRF's throttle sets its history in a request that then fails validation."""
    for _ in range(5):
        count = cache.get("outside", 0)
        with rolled_back(app.transaction()):
            app.reprice(2)
            cache.set("inside", cache.get("inside", 0) + 1)
        cache.set("outside", count + 1)
    assert cache.get_many(["inside", "outside"]) == {"inside": 5, "outside": 5}


def test_a_task_s_progress_waits_for_no_commit(app, cache):
    assert cache.get("progress") is None
    with app.transaction():
        for step in range(3):
            app.reprice(step)
            cache.set("progress", step)
            assert elsewhere(cache.get, "progress") == step


def test_a_set_replaces_a_waiting_copy_at_once(app, cache, read, cached):
    with app.transaction():
        app.reprice(2)
        assert read() == 2
        cache.set(KEY, 3)
        assert cache.get(KEY) == cached() == 3
    assert cached() == 3


def test_the_repeat_of_a_delete_does_not_refuse_its_own_caller_s_set(app, cache):
    with app.transaction():
        app.reprice(2)
        cache.delete("b")
        assert cache.get("b") is None
    cache.set("b", 2)
    assert cache.get("b") == 2


def test_a_waiting_copy_answers_every_call(app, cache, cached):
    with app.transaction():
        app.reprice(2)
        cache.get_or_set("b", 0)
        assert cache.touch("b") and not cache.add("b", 1) and cache.delete("b")
        assert cache.get_or_set("c", 1) and cache.clear() and "c" not in cache
        assert (cache.get_or_set(KEY, 0), cache.incr(KEY), cached()) == (0, 1, 1)
    assert cache.get_many([KEY, *"bc"]) == {KEY: 1}


@pytest.mark.parametrize("deletes_first", [True, False])
def test_a_delete_is_repeated_at_the_commit(app, cache, cached, deletes_first):
    steps = [lambda: app.reprice(2), lambda: cache.delete(KEY)]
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
        assert cache.add(KEY, "mine") and cache.delete(KEY)
        assert elsewhere(cache.add, KEY, "theirs")
    assert cache.get_many([KEY, "b"]) == {KEY: "theirs", "b": 2}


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
    assert cache.get_or_set(sys.argv[2], 2) == cache.get(sys.argv[2]) == 2
    transaction.set_rollback(True)
"""


def test_the_backend_may_be_imported_in_the_middle_of_one(sidecar, cached):
    subprocess.run([sys.executable, "-c", FIRST_USE, sidecar.address, KEY], check=True)
    assert cached() is None
